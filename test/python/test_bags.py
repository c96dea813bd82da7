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


@pytest.mark.parametrize(
    "reduction",
    [
        "y = ReduceSum <keepdims = 0> (rows, zero)",
        "scaled = Mul (rows, scale) y = ReduceMin <axes = [0]> (scaled)",
        # These have to be taken trip by trip.
        "all = ReduceSum (rows, zero) less = Sub (rows, all) y = ReduceMax <axes = [0]> (less)",
        "y = ReduceSum (rows)",
    ],
)
def test_slices_may_overlap_and_count_from_the_end(headwater, device, reduction):
    text = f"""model (float[n, 3] x, int64[4] starts, int64[4] ends) => (float[] z)
    <int64 four = {{4}}, int64[1] zero = {{0}}, float[3] scale = {{1, -2, 3}}> {{
        z = Loop (four, "") <body = body (int64 i, bool more) => (bool still, float[] y) {{
            still = Identity (more)
            at = Unsqueeze (i, zero)
            start = Gather (starts, at)
            end = Gather (ends, at)
            rows = Slice (x, start, end, zero)
            {reduction}
        }}>
    }}"""
    model = write_model(text)
    inputs = {"x": random_floats(7, 3), "starts": np.array([0, -4, 2, -99]), "ends": np.array([5, 99, 3, -1])}
    (expected,) = check_cases.session(onnx.load(model)).run(None, inputs)
    np.testing.assert_allclose(headwater.run(model, inputs)["z"], expected, rtol=1e-5, atol=1e-6)
