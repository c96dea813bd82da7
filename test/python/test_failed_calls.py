"""What a session of the C API is left with after a call that fails, or that comes in an unusual order."""

from pathlib import Path

import numpy as np
import pytest
from programs import assert_identical
from safetensors.numpy import load_file, save_file
from small_models import random_floats, regression_data, write_model, write_regressor

import headwater as hw
from headwater import _native
from headwater._sessions import copy_array, view_arrays

pytestmark = pytest.mark.usefixtures("package")

GOOD = {"x": random_floats(5, 4), "labels": np.arange(5) % 3}


@pytest.fixture
def session(device):
    text = """normed (float[n, 4] x, int64[n] labels) => (float loss) {
        y = MatMul (x, w)
        logits, new_mean, new_variance = BatchNormalization <training_mode = 1> (y, scale, shift, mean, variance)
        loss = SoftmaxCrossEntropyLoss (logits, labels)
    }"""
    vectors = {name: np.full(3, 1 + i / 4, np.float32) for i, name in enumerate(["scale", "shift", "mean", "variance"])}
    model = write_model(text, vectors | {"w": random_floats(4, 3)})
    with hw.TrainingSession(model, device, accumulate=True, precision="fp32", lr=0.1) as session:
        yield session


def test_a_step_that_is_not_finite_leaves_the_statistics_alone(session):
    before = session.get_weights()
    assert np.isnan(session.step(GOOD | {"x": GOOD["x"] * np.nan}).loss)
    with pytest.raises(hw.Error, match="the learning rate is -1"):
        session.step(GOOD, lr=-1)
    assert_identical(session.get_weights(), before)


@pytest.mark.parametrize("rows", [0, 1])
def test_a_tiny_micro_batch_leaves_finite_statistics(session, rows):
    session.step([GOOD, {name: array[:rows] for name, array in GOOD.items()}])
    assert all(np.isfinite(value).all() for value in session.get_weights().values())


def test_gradients_that_failed_halfway_are_not_used(session):
    expected = session.gradients(GOOD)
    with pytest.raises(hw.Error, match="out of range"):
        session.gradients([GOOD, GOOD | {"labels": GOOD["labels"] + 9}])
    with pytest.raises(hw.Error, match="has failed"):
        session.update()
    assert_identical(session.gradients(GOOD), expected)


def test_a_backward_run_draws_the_masks_of_the_forward_run(headwater):
    text = """dropped (float[n] x) => (float[n] y) {
        ratio = Constant <value = float {0.5}> ()
        training = Constant <value = bool {1}> ()
        y = Dropout (x, ratio, training)
    }"""
    headwater("compile", write_model(text), "--backward-of", "y", "--wrt", "x", "-o", "passes.hwp")
    runtime, ones = _native.Runtime("passes.hwp", "passes.safetensors"), np.ones(64, np.float32)

    def run(entry, arrays):
        return {view.name: copy_array(view) for view in runtime.list("run", entry, view_arrays(arrays))}

    masks = []
    for _ in range(2):
        outputs = run(b"forward", {"x": ones})
        masks.append(run(b"backward", outputs | {"x": ones, "y_grad": ones})["x_grad"])
        np.testing.assert_array_equal(masks[-1], outputs["y"])
    assert (masks[0] != masks[1]).any()


def test_backward_lists_what_the_last_forward_saved(headwater, device):
    """A mask with holes sends both passes to another variant, which saves other tensors."""
    text = """attend (float[n, 2, s, 16] x, bool[n, 1, 1, s] seen) => (float[n, 2, s, 16] y) {
        zero = Constant <value = float {0}> ()
        hidden = Constant <value = float {-1e9}> ()
        bias = Where (seen, zero, hidden)
        keys = Transpose <perm = [0, 1, 3, 2]> (x)
        scores = MatMul (x, keys)
        masked = Add (scores, bias)
        weights = Softmax (masked)
        y = MatMul (weights, x)
    }"""
    flags = ["--backward-of", "y", "--wrt", "x", "--precision", "bf16", "--device", device]
    headwater("compile", write_model(text), *flags, "-o", "passes.hwp")
    runtime, lists = _native.Runtime("passes.hwp", "passes.safetensors"), set()
    for seen in ([1, 1, 1, 0], [1, 0, 1, 1], [0, 0, 0, 0], [1, 1, 0, 0]):
        inputs = {"x": random_floats(1, 2, 4, 16), "seen": np.array(seen, bool).reshape(1, 1, 1, 4)}
        saved = {view.name for view in runtime.list("run", b"forward", view_arrays(inputs))} - {"y"}
        listed = {view.name for view in runtime.list("list_inputs", b"backward")}
        assert listed - {"x", "seen", "y", "y_grad"} == saved
        lists.add(frozenset(listed))
    assert len(lists) > 1 or device == "cpu"


def test_an_open_session_does_not_read_its_file_again(headwater):
    headwater("compile", write_regressor(), "--freeze", "w1", "-o", "step.hwp")
    weights, path = load_file("step.safetensors"), Path("step.safetensors")
    # A weight could be used where it lies if the header's length aligns it.
    for padding in range(0, 256, 8):
        save_file(weights, path, {"padding": " " * padding})
        with hw.TrainingSession("step.hwp") as session:
            before = session.evaluate(regression_data())
            path.write_bytes(bytes(path.stat().st_size))
            assert session.evaluate(regression_data()) == before


def test_weights_with_an_adapter_need_a_program_with_it(headwater):
    headwater("compile", write_regressor(), "-o", "plain.hwp")
    headwater("compile", "model.onnx", "--lora-rank", 2, "-o", "adapted.hwp")
    with pytest.raises(hw.Error, match="which the program lacks"):
        _native.Runtime("plain.hwp", "adapted.safetensors")


def test_states_are_bound_all_together_or_not_at_all(headwater):
    headwater("compile", write_regressor(), "-o", "step.hwp", "--device", "cpu")
    with hw.TrainingSession("step.hwp") as session:
        before, room = session.get_weights(), np.zeros(64, np.float32)
        aligned = room[-room.ctypes.data % 64 // 4 :]
        with pytest.raises(hw.Error, match="'w2' is float32"):
            session._runtime.call("bind_states", view_arrays({"b1": aligned[:8], "w2": aligned[:8]}))
        assert_identical(session.get_weights(), before)
