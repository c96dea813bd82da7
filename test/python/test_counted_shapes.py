"""Tensors whose lengths the data decides."""

import check_cases
import numpy as np
import onnx
import pytest
import torch
from small_models import random_floats, write_model

CHOSEN_ROWS = """model (float[1, n, 4] x, bool[1, n] keep) => (float[1, ?, 3] y) <int64[1] first = {0}> {
    flat = Squeeze (keep, first)
    rows = Compress <axis = 1> (x, flat)
    y = MatMul (rows, w)
}"""
X, KEEP, W = random_floats(1, 5, 4), np.array([[1, 0, 1, 1, 0]], bool), random_floats(4, 3)
LOSSES = {
    "mse": ("target", random_floats(1, 3, 3), torch.nn.functional.mse_loss),
    "cross-entropy": ("labels", np.array([[2, 0, 1]]), torch.nn.functional.cross_entropy),
}


@pytest.mark.parametrize(("loss", "more"), [("mse", ""), ("mse", "float[1, t, 3] target, "), ("cross-entropy", "")])
def test_a_loss_attaches_to_them(headwater, device, loss, more):
    name, wanted, criterion = LOSSES[loss]
    w = torch.tensor(W, requires_grad=True)
    criterion(torch.tensor(X[KEEP]) @ w, torch.tensor(wanted[0])).backward()
    model, data = (
        write_model(CHOSEN_ROWS.replace("bool", more + "bool"), {"w": W}),
        {"x": X, "keep": KEEP, name: wanted},
    )
    headwater("grad", model, "--loss", loss, "-o", "grad.onnx")
    (gradient,) = check_cases.session(onnx.load("grad.onnx")).run(["w_grad"], data)
    np.testing.assert_allclose(gradient, w.grad.numpy(), atol=1e-5)

    flags = ["--loss", loss, "--optimizer", "sgd", "--clip-norm", 0, "--lr", 1, "--steps", 1]
    np.testing.assert_allclose(headwater.train(model, data, *flags).weights["w"], W - w.grad.numpy(), atol=1e-5)
    np.savez("data.npz", **data | {name: wanted[:, :2]})
    headwater.refuses("train", model, "--data", "data.npz", "-o", "short.onnx", *flags, saying=[f"axis 1 of '{name}'"])


def test_one_mask_is_counted_once(headwater, device):
    text = """model (float[n] a, float[n] b, bool[n] mask) => (float[1, ?] y) {
        here = NonZero (mask) there = NonZero (mask)
        left = Gather (a, here) right = Gather (b, there) y = Mul (left, right)
    }"""
    inputs = {"a": X[0, :, 0], "b": X[0, :, 1], "mask": KEEP[0]}
    expected = {"y": (X[KEEP][:, 0] * X[KEEP][:, 1])[None]}
    check_cases.compare("run", headwater.run(write_model(text), inputs), expected)
    headwater("optimize", "model.onnx", "-o", "optimized.onnx")
    assert sorted(node.op_type for node in onnx.load("optimized.onnx").graph.node).count("NonZero") == 1
    check_cases.compare("optimize", headwater.run("optimized.onnx", inputs), expected)


def write_suppression(limit):
    """NonZero hides how many boxes there are."""
    text = f"""model (float[2, n, 4] boxes, float[2, 3, n] scores, bool[n] keep) => (int64[?, 3] y)
        <int64[1] limit = {{{limit}}}, float overlap = {{0.3}}, float least = {{0.15}}> {{
        some = Compress <axis = 1> (boxes, keep) ranked = Compress <axis = 2> (scores, keep)
        y = NonMaxSuppression (some, ranked, limit, overlap, least)
    }}"""
    return write_model(text)


@pytest.mark.parametrize("limit", [0, 7, 2**63 - 1])
def test_suppression_among_any_count_of_boxes(headwater, device, limit):
    rng, model = np.random.default_rng(0), write_suppression(limit)
    for share in (0, 0.8):
        # Many of the scores are equal.
        scores = rng.integers(10, size=(2, 3, 200)).astype(np.float32) / 10
        inputs = {"boxes": rng.random((2, 200, 4), np.float32), "scores": scores, "keep": rng.random(200) < share}
        (expected,) = check_cases.session(onnx.load(model)).run(None, inputs)
        np.testing.assert_array_equal(headwater.run(model, inputs)["y"], expected)


def test_suppression_refuses_a_chain_that_does_not_settle(headwater):
    def get_chain(count):
        boxes = np.float32([0, 0, 3, 1]) + np.arange(count, dtype=np.float32)[:, None] * np.float32([1, 0, 1, 0])
        scores = np.linspace(1, 0.5, count, dtype=np.float32)
        return {"boxes": np.stack([boxes] * 2), "scores": np.tile(scores, (2, 3, 1)), "keep": np.ones(count, bool)}

    model = write_suppression(1000)
    np.testing.assert_array_equal(headwater.run(model, get_chain(64))["y"][:32, 2], range(0, 64, 2))
    np.savez("inputs.npz", **get_chain(70))
    headwater.refuses("run", model, "--inputs", "inputs.npz", "-o", "y.npz", saying=["NonMaxSuppression", "64 rounds"])


def test_suppression_keeps_a_box_of_the_lowest_score(headwater, device):
    text = """model (float[1, 3, 4] boxes, float[1, 1, 3] scores) => (int64[?, 3] y) <int64[1] limit = {9}> {
        y = NonMaxSuppression (boxes, scores, limit)
    }"""
    inputs = {"boxes": np.arange(12, dtype=np.float32).reshape(1, 3, 4), "scores": np.float32([[[0.9, -np.inf, 0.5]]])}
    assert headwater.run(write_model(text), inputs)["y"][:, 2].tolist() == [0, 2, 1]


def test_a_branch_keeps_a_recurrent_layer_from_no_steps(headwater, device):
    text = """model (float[n, 1, 4] x, bool[n] keep) => (float[?, 1, 3] y) <int64 zero = {0}> {
        steps = Compress <axis = 0> (x, keep) size = Size (steps) some = Greater (size, zero)
        y = If (some) <then_branch = a () => (float[1, 1, 3] h) { all, h = RNN <hidden_size = 3> (steps, w, r) },
            else_branch = b () => (float[1, 1, 3] q) { q = ReduceMean <axes = [1]> (r) }>
    }"""
    model = write_model(text, {"w": W.T[None].copy(), "r": random_floats(1, 3, 3)})
    for keep in (KEEP[0], np.zeros(5, bool)):
        inputs = {"x": X.reshape(5, 1, 4), "keep": keep}
        (expected,) = check_cases.session(onnx.load(model)).run(None, inputs)
        check_cases.compare("run", headwater.run(model, inputs), {"y": expected})


def test_training_does_not_wait_for_a_costly_count(headwater):
    """The report of savings would have to interpret all the pairs."""
    text = """model (float[1, n] x) => (float loss) <int64[1] first = {0}, int64[1] second = {1}> {
        row = Squeeze (x, first) column = Unsqueeze (row, second) gaps = Sub (x, column) sizes = Abs (gaps)
        totals = ReduceSum <keepdims = 0> (sizes, second) mean = ReduceMean (totals) isFar = Less (mean, totals)
        far = Compress (row, isFar) y = Mul (far, w) loss = ReduceSum <keepdims = 0> (y)
    }"""
    x = np.linspace(0, 1, 16384, dtype=np.float32)[None]
    result = headwater.train(write_model(text, {"w": W[0, :1]}), {"x": x}, "--steps", 1)
    assert "fuse removed" in result.stderr
    assert "of the memory traffic" not in result.stderr


def test_the_places_of_ones_need_no_count(headwater):
    text = """model (float[n, 3] x) => (int64[2, ?] y) {
        shape = Shape (x)
        ones = ConstantOfShape <value = int64[1] {1}> (shape)
        y = NonZero (ones)
    }"""
    inputs, expected = {"x": random_floats(2, 3)}, {"y": np.array(np.ones((2, 3)).nonzero())}
    check_cases.compare("run", headwater.run(write_model(text), inputs), expected)
    headwater("optimize", "model.onnx", "-o", "optimized.onnx")
    assert "NonZero" not in {node.op_type for node in onnx.load("optimized.onnx").graph.node}
    check_cases.compare("optimize", headwater.run("optimized.onnx", inputs), expected)
