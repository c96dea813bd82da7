"""ONNX's own backend tests, from the installed package: a seeded sample, or all with --all-onnx-tests."""

from pathlib import Path

import check_cases
import numpy as np
import onnx
import onnx_cases
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import DATA_DIR
from onnx_backend import Headwater, Refused

# The ops that must be refused by name. Every other test must give a result.
REFUSED = {
    "ai_onnx_ml_tree_ensemble": "TreeEnsemble",
    "image_decoder": "ImageDecoder",
    r"operator_add_(size1_(right_|singleton_)?)?broadcast": "Add",
}

# Tests whose recorded outputs no implementation of the specification is bound to give.
UNREPRODUCIBLE = {
    r"bernoulli|training_dropout(_default)?(_mask)?$": "the outputs come from NumPy's generator",
    r"adam_multiple": "the outputs use an epsilon that the node lacks",
    r"qlinearmatmul_.D_int8": "the outputs wrap around where they should saturate",
    r"dft_inverse(_opset19)?$": "the outputs hold a float32 FFT's rounding errors, which exceed the tolerance",
    r"attention_.*qk_matmul_(bias|softcap)(?!.*_expanded)": "ONNX 1.22 moved the soft cap before the mask",
    r"resize_downsample_scales_.*_align_corners": "by 1.24, ONNX aligns the corners of the size that is written",
    r"maxunpool_export_with_output_shape": "by 1.24, ONNX reads the indices in the output's shape",
}


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        onnx_cases.parametrize(metafunc, ["node", "simple", "pytorch-converted", "pytorch-operator"], 60)
        return
    pattern = "*.onnx" if metafunc.config.getoption("all_onnx_tests") else "light_squeezenet.onnx"
    metafunc.parametrize("light", sorted(Path(DATA_DIR, "light").glob(pattern)), ids=lambda path: path.stem)


def assert_outputs(actual, case):
    for got, want in zip(actual, case.read_tensors("output"), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if case.look_up(UNREPRODUCIBLE):
            continue
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-7)
        else:
            np.testing.assert_array_equal(got, want)


def test_run(request, headwater, package, device, case):
    prepared = Headwater.prepare(case.load(), programs=headwater, in_process=request.config.getoption("in_process"))
    if op_type := case.look_up(REFUSED):
        with pytest.raises(Refused, match=op_type):
            prepared.run(case.read_tensors("input"))
        return
    assert_outputs(prepared.run(case.read_tensors("input")), case)
    if reason := case.look_up(UNREPRODUCIBLE):
        pytest.skip(f"only types and shapes were compared: {reason}")


def test_optimize_keeps_what_onnxruntime_gets_right(headwater, case):
    def check(path):
        session = check_cases.session(onnx.load(path))
        names = [value.name for value in session.get_inputs()]
        assert_outputs(session.run(None, dict(zip(names, case.read_tensors("input"), strict=True))), case)

    if case.look_up(REFUSED) == "Add":
        pytest.skip("before opset 7, Add broadcasts in another way")
    onnx.save(case.load(), "model.onnx")
    headwater("optimize", "model.onnx", "-o", "optimized.onnx")
    try:
        check("model.onnx")
    except Exception:
        pytest.skip("onnxruntime fails on the original")
    check("optimized.onnx")


def test_light_model(headwater, device, light):
    """A real network whose weights are constants, on the ramp that ONNX's runner gives it."""
    prepared = Headwater.prepare(onnx.load(light), programs=headwater)
    (image,) = (value for value in prepared.model.graph.input if value.name in prepared.input_names)
    shape = [dim.dim_value for dim in image.type.tensor_type.shape.dim]
    (actual,) = prepared.run([(np.arange(np.prod(shape)).reshape(shape) / np.prod(shape)).astype(np.float32)])
    expected = numpy_helper.to_array(onnx.load_tensor(light.with_name(f"{light.stem}_output_0.pb")))
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=1e-7, strict=True)
