"""Loops that reduce slices with bounds of their own, as exports of EmbeddingBag do."""

import warnings

import check_cases
import numpy as np
import onnx
import pytest
import torch
from small_models import random_floats, write_model
from test_convolutions import ONE_SGD_STEP
from torch import nn


class Bags(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.bags = nn.EmbeddingBag(11, 4, **options)

    def forward(self, ids, offsets=None, factors=None):
        rows = self.bags(ids, offsets, factors)
        return (rows * torch.arange(1, rows.shape[0] + 1)[:, None]).sin().sum()


def draw(form, bags):
    if form == "matrix":
        return {"ids": torch.randint(11, (bags, 1 + bags % 4))}
    sizes = torch.randint(1, 5, (bags,))
    if form == "with_empty_bags":
        sizes[1::2] = 0
    inputs = {"ids": torch.randint(11, (int(sizes.sum()),)), "offsets": sizes.cumsum(0) - sizes}
    if form == "with_last_offset":
        inputs["offsets"] = torch.cat([inputs["offsets"], sizes.sum()[None]])
    return inputs | ({"factors": torch.randn(len(inputs["ids"]))} if form == "weighted" else {})


FORMS = [
    ("matrix", "mean"),
    ("weighted", "sum"),
    ("with_empty_bags", "mean"),
    ("with_last_offset", "sum"),
    ("plain", "max"),
]


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(("form", "mode"), FORMS)
def test_one_graph_takes_any_bags_without_a_loop(headwater, device, form, mode, dynamo):
    torch.manual_seed(0)
    model = Bags(mode=mode, include_last_offset=form == "with_last_offset").eval()
    example = draw(form, 6)
    axes = {name: {i: f"{name}{i}" for i in range(tensor.ndim)} for name, tensor in example.items()}
    options = dict(dynamic_shapes=list(axes.values()), verbose=False) if dynamo else dict(dynamic_axes=axes)
    with warnings.catch_warnings(action="ignore"):
        names = dict(input_names=list(example), output_names=["loss"])
        torch.onnx.export(model, tuple(example.values()), "model.onnx", dynamo=dynamo, **names, **options)
    headwater("grad", "model.onnx", "-o", "grad.onnx")
    assert "Loop" not in {node.op_type for node in onnx.load("grad.onnx").graph.node}
    session, table = check_cases.session(onnx.load("grad.onnx")), model.bags.weight

    for bags in 1, 4, 5000:
        inputs = draw(form, bags)
        arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
        expected = torch.autograd.grad(model(**inputs), table)[0].numpy()
        limit = (1e-5 if bags < 10 else 1e-2) * abs(expected).max()
        np.testing.assert_allclose(session.run(["bags.weight_grad"], arrays)[0], expected, atol=limit)
        trained = headwater.train("model.onnx", arrays, *ONE_SGD_STEP, "--batch-size", 10**5).weights["bags.weight"]
        np.testing.assert_allclose(table.detach().numpy() - trained, expected, atol=limit)


def unless(condition, nodes):
    """Gives `t` in the trips where the condition fails, and else the sum of the rows."""
    return f"""skips = {condition} y = If (skips) <
        then_branch = plain () => (float[] sum) {{ sum = ReduceSum (rows, zero) }},
        else_branch = other () => (float[] t) {{ {nodes} }}>"""


BODIES = {
    "sum": "y = ReduceSum <keepdims = 0> (rows, zero)",
    "least": "scaled = Mul (rows, scale) y = ReduceMin <axes = [0]> (scaled)",
    "two_lengths": """others = Slice (long, start, end, zero) a = ReduceSum (others, zero)
        b = ReduceMean <axes = [0]> (rows) y = Mul (a, b)""",
    "rows_not_due": "twice = Add (rows, rows) " + unless("Less (i, two)", "r = Sqrt (twice) t = ReduceSum (r, zero)"),
    "never_due": unless("Less (i, four)", "r = Sqrt (long) p = Gather (r, most) t = Unsqueeze (p, zero)"),
    # These have to be taken trip by trip.
    "two_passes": "all = ReduceSum (rows, zero) less = Sub (rows, all) y = ReduceMax <axes = [0]> (less)",
    "all_axes": "y = ReduceSum (rows)",
}


def write_loop(body):
    return write_model(f"""model (float[n, 3] x, float[m, 3] long, int64[4] starts, int64[4] ends) => (float loss)
    <int64 two = {{2}}, int64 four = {{4}}, int64 most = {{{2**63 - 1}}}, int64[1] zero = {{0}}, bool yes = {{1}}> {{
        scale = Constant <value = float[3] {{1, -2, 3}}> ()
        z = Loop (four, yes) <body = body (int64 i, bool more) => (bool still, float[] y) {{
            still = Less (i, most)
            at = Unsqueeze (i, zero)
            start = Gather (starts, at)
            end = Gather (ends, at)
            rows = Slice (x, start, end, zero)
            {body}
        }}>
        waves = Sin (z)
        loss = ReduceSum <keepdims = 0> (waves)
    }}""")


@pytest.mark.parametrize("name", BODIES)
def test_slices_may_overlap_and_count_from_the_end(headwater, device, name):
    model = write_loop(BODIES[name])
    x = abs(random_floats(7, 3)) + 1
    x[6] *= -1
    inputs = {"x": x, "long": -abs(random_floats(9, 3)), "starts": np.array([0, -4, 2, -99])}
    inputs["ends"] = np.array([5, 99, 3, -1])
    oracle = check_cases.session(onnx.load(model))
    np.testing.assert_allclose(headwater.run(model, inputs)["loss"], oracle.run(None, inputs)[0], rtol=1e-5)
    if name in ("two_passes", "all_axes"):
        return

    headwater("grad", model, "--wrt", "x", "--wrt", "long", "-o", "grad.onnx")
    assert "Loop" not in {node.op_type for node in onnx.load("grad.onnx").graph.node}
    gradients = check_cases.session(onnx.load("grad.onnx")).run(["x_grad", "long_grad"], inputs)
    for source, gradient in zip(("x", "long"), gradients):
        step = 2e-3 * random_floats(*gradient.shape, seed=3)
        above, below = (oracle.run(None, inputs | {source: inputs[source] + sign * step})[0] for sign in (1, -1))
        assert (gradient * step).sum() == pytest.approx((above - below) / 2, rel=0.02, abs=1e-5)


def test_a_malformed_body_is_refused(headwater):
    model = write_loop('bad = Add (i, "") y = ReduceSum (rows, zero)')
    headwater.refuses("grad", model, "--wrt", "x", "-o", "grad.onnx", saying=["(Add)"])
