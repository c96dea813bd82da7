"""The Python package without PyTorch, and through it the C API."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from programs import assert_identical, read_weights
from small_models import classification_data, regression_data, write_classifier, write_model, write_regressor

import headwater as hw
from headwater import _native
from headwater._sessions import view_arrays

pytestmark = pytest.mark.usefixtures("package")


def run_onnxruntime(model, inputs):
    session = onnxruntime.InferenceSession(model if isinstance(model, str) else model.SerializeToString())
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs)))


def cut(data, start, end):
    return {name: array[start:end] for name, array in data.items()}


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_importing_loads_no_framework():
    script = "import sys, headwater; assert not {'torch', 'onnx'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": hw.__path__[0] + "/.."})


def test_an_empty_choice_of_weights_gets_a_warning():
    model = write_regressor()
    with pytest.warns(match="wrt is empty"):
        assert hw.grad(model, wrt=[]) == hw.grad(model)
    with pytest.warns(match="wrt is empty"):
        hw.TrainingSession(model, "cpu", wrt=()).close()
    with pytest.warns(match="requires_grad is empty"):
        hw.generate_artifacts(model, requires_grad=[])


def test_a_session_takes_any_array_and_shape(device):
    model = write_regressor()
    with hw.Session(hw.optimize(onnx.load(model)), device) as session:
        assert session.input_names == ["x", "target"]
        for rows in 3, 10:
            data = regression_data(rows)
            given = {
                "x": np.asfortranarray(data["x"].astype(">f8")),
                "target": OnlyDLPack(data["target"]),
                "unused": "",
            }
            np.testing.assert_allclose(session.run(given)["loss"], run_onnxruntime(model, data)["loss"], rtol=1e-5)
        with pytest.raises(hw.Error, match="input 'target' is missing"):
            session(x=data["x"])
        with pytest.raises(hw.Error, match="input 'x' has the wrong shape"):
            session(data, x=data["target"])
    with pytest.raises(hw.Error, match="closed"):
        session.run(data)


def test_a_training_session_follows_the_command_and_resumes(headwater, device):
    model, data = write_regressor(dropout=0.3), regression_data(12)
    expected = headwater.train(model, data, "--batch-size", 4, "--no-shuffle", "--lr", 0.01, "--seed", 7)
    first, second = (hw.TrainingSession(model, device, lr=0.01, seed=seed, precision="fp32") for seed in (7, 0))
    results = [first.step(cut(data, 0, 4))]
    first.save("checkpoint")
    second.restore("checkpoint")
    results += [second.step(cut(data, start, start + 4)) for start in (4, 8)]
    assert second.steps == 3
    np.testing.assert_allclose([result.loss for result in results], expected.column("loss"), rtol=1e-6)
    second.export("exported.onnx")
    assert_identical(read_weights("exported.onnx"), second.get_weights())
    assert_identical(second.get_weights(), expected.weights)
    with pytest.raises(hw.Error, match="--accumulate"):
        second.gradients(data)


def test_gradients_over_batches_are_those_of_all_their_rows(device):
    model, data = write_classifier(), classification_data(7)
    data["labels"][:2] = -100
    expected = run_onnxruntime(hw.grad(model), data)
    session = hw.TrainingSession(model, device, accumulate=True, optimizer="sgd", clip_norm=0, precision="fp32")
    before, batches = session.get_weights(), [cut(data, 0, 3), cut(data, 3, 7)]
    assert session.evaluate(batches) == pytest.approx(expected["loss"], rel=1e-5)

    # Neither a failed step nor gradients that were never used leave anything behind.
    with pytest.raises(hw.Error, match="out of range in node lookup"):
        session.step([batches[0], batches[1] | {"ids": np.full(4, 99)}])
    session.gradients(batches[1])
    gradients = session.gradients(batches)
    assert session.update(lr=0.5).loss == pytest.approx(expected["loss"], rel=1e-5)
    for name, weight in session.get_weights().items():
        np.testing.assert_allclose(gradients[name], expected[f"{name}_grad"], atol=1e-6)
        np.testing.assert_allclose(weight, before[name] - 0.5 * gradients[name], atol=1e-6)
    with pytest.raises(hw.Error, match="no gradients"):
        session.update()

    session.set_weights(before)
    hw.TrainingSession(write_regressor(), device).save("other")
    with pytest.raises(hw.Error, match=r"other/checkpoint\.safetensors: it lacks"):
        session.restore("other")
    assert_identical(session.get_weights(), before)


def test_the_compilers_errors_are_raised():
    with pytest.raises(hw.Error, match=r"absent\.onnx"):
        hw.optimize("absent.onnx")
    with pytest.raises(hw.Error, match="cannot differentiate 1 node"):
        hw.grad(write_model("g (float[2] x) => (float[2] y) { y = custom.Op (x) }"), wrt="x")
    with pytest.raises(hw.Error, match="--no-such-flag"):
        hw.grad(write_regressor(), no_such_flag=True)


def test_artifacts_take_their_prefix():
    model = write_model(
        "g (float[n, 2] x) => (float[n, 2] y) { y = MatMul (x, w) }", {"w": np.eye(2, dtype=np.float32)}
    )
    hw.generate_artifacts(model, ["w"], [], hw.LossType.MSELoss, hw.OptimType.AdamW, "out", prefix="a_")
    names = {"a_training_model.onnx", "a_eval_model.onnx", "a_optimizer_model.onnx", "a_checkpoint"}
    assert {path.name for path in Path("out").iterdir()} == names


def test_malformed_arguments_are_errors(headwater):
    headwater("compile", write_regressor(), "-o", "step.hwp")
    runtime, data = _native.Runtime("step.hwp"), regression_data()
    with pytest.raises(hw.Error, match="weight 'w1' is missing"):
        runtime.call("step", view_arrays(data), 1, 0.1, None)
    good = view_arrays(data).views()[0]
    for views, problem in [
        ([good._replace(dtype=8)], "unknown type 8"),
        ([good._replace(dtype=257)], "unknown type 257"),
        ([good._replace(shape=[-1, 4])], "negative axis"),
        ([good._replace(shape=[2**40, 2**40])], "too many elements"),
        ([good._replace(address=0)], "has no data"),
        ([good, good], "given twice"),
    ]:
        with pytest.raises(hw.Error, match=problem):
            runtime.list("run", b"step", _native.Tensors.of(views))
    with pytest.raises(hw.Error, match="64-byte boundary"):
        runtime.call("bind_states", _native.Tensors.of([good._replace(name="b1", shape=[8], address=4100)]))
    with pytest.raises(hw.Error, match="needs a forward pass"):
        runtime.list("launch", b"backward", _native.Tensors(), 3)
    with pytest.raises(hw.Error, match="NULL"):
        _native.check(_native.load().headwater_open(None, None, ctypes.byref(ctypes.c_void_p())))
    assert (
        ctypes.cast(ctypes.CFUNCTYPE(ctypes.c_void_p)(("headwater_version", _native.load()))(), ctypes.c_char_p).value
        == hw.__version__.encode()
    )
