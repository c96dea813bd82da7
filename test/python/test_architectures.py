"""Architectures beyond the zoo, against PyTorch: a few, or all with --all-architectures."""

import check_cases
import numpy as np
import pytest
from programs import read_weights
from test_zoo import (
    ONE_SGD_STEP,
    TOLERANCES,
    assert_step_was_near_the_gradient,
    assert_step_was_the_gradient,
    run_under_autocast,
)

FEW = ["deberta_v2", "gemma2", "wav2vec2", "dinov2", "gru", "scripted"]

# Exports that fail, or whose loss under onnxruntime is not PyTorch's.
BROKEN_EXPORTS = {"clip-torchscript", "torch_encoder-torchscript"}
BROKEN_EXPORTS |= {f"{model}-dynamo" for model in ("lstm", "gru", "scripted", "segformer")}

# The contrastive loss cancels so much that PyTorch's own autocast is off by a tenth.
ONLY_IN_FLOAT32 = {"clip-dynamo"}
# Cosine attention magnifies rounding, so that autocast's own loss and a third of its gradients miss the tolerance.
AGAINST_AUTOCAST = {"swinv2"}


def pytest_generate_tests(metafunc):
    names = [f"{model}-torchscript" for model in FEW]
    if metafunc.config.getoption("all_architectures"):
        from architectures import ZOO

        names = [f"{model}-{exporter}" for exporter in ("dynamo", "torchscript") for model in ZOO]
    metafunc.parametrize("name", [name for name in names if name not in BROKEN_EXPORTS])


def test_run_optimize_grad_and_train(headwater, device, architectures, name, tmp_path):
    folder, precision = architectures(name), "fp32" if device == "cpu" or name in ONLY_IN_FLOAT32 else "bf16"
    model, expected = folder / "model.onnx", dict(np.load(folder / "expected.npz"))
    if device != "emulated":
        program = check_cases.Headwater(str(headwater.folder / "headwater"), device, tmp_path)
        check_cases.check(check_cases.load_case(model), program)
    result = headwater.train(model, folder / "inputs.npz", *ONE_SGD_STEP, "--precision", precision)
    (loss,), exact = result.column("loss"), expected["loss"].item()
    if precision == "bf16" and (architecture := name.split("-")[0]) in AGAINST_AUTOCAST:
        from architectures import ZOO

        rounded, _ = run_under_autocast(ZOO[architecture], read_weights(model), folder / "inputs.npz")
        assert loss == pytest.approx(exact, rel=TOLERANCES[precision] / 10, abs=1.5 * abs(rounded - exact))
        assert_step_was_near_the_gradient(folder, result.weights, ZOO[architecture])
    else:
        assert loss == pytest.approx(exact, rel=TOLERANCES[precision] / 10)
        assert_step_was_the_gradient(read_weights(model), result.weights, expected, TOLERANCES[precision])
