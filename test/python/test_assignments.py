"""Assignments to slices, which every exporter spells as a scatter, against PyTorch."""

import copy
import random
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from test_convolutions import TOLERANCES, check_step
from torch import nn

SHAPE = (3, 6, 12)


def rotate_pairs(x):
    y = torch.empty_like(x)
    y[..., ::2], y[..., 1::2] = -x[..., 1::2], x[..., ::2]
    return y


def fill_in_thirds(x):
    y = x.new_zeros(x.shape)
    for start in 0, 4, 8:
        y[..., start : start + 4] = x[..., :4] ** (1 + start // 4)
    return y


def add_to_a_corner(x):
    y = x.sin()
    y[:, 1:, 8:] += x[:, :-1, 2:6]
    return y


def clear_columns(x):
    y = x.sin()
    y[..., -3:], y[..., 1] = 0, 2
    return y


def pick_evenly(x):
    return x[..., [9, 7, 5, 3]].repeat(1, 1, 3)


WRITES = [rotate_pairs, fill_in_thirds, add_to_a_corner, clear_columns, pick_evenly]


class Layer(nn.Linear):
    def __init__(self, write):
        super().__init__(SHAPE[-1], SHAPE[-1])
        self.write = write

    def forward(self, x):
        return self.write(super().forward(x))


@pytest.mark.parametrize("write", WRITES)
def test_step_matches_pytorch(headwater, device, write):
    torch.manual_seed(0)
    check_step(headwater, [Layer(write)], torch.randn(SHAPE), TOLERANCES["fp32"], dynamic=(0, 1))


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_nothing_is_scattered_or_transposed(headwater, write, dynamo):
    layer, options = Layer(write), {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 1: "length"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(layer, (torch.randn(SHAPE),), "model.onnx", dynamo=dynamo, verbose=False, **options)
    headwater("optimize", "model.onnx", "-o", "small.onnx")
    kinds = {node.op_type for node in onnx.load("small.onnx").graph.node}
    assert not kinds & {"ScatterND", "ScatterElements", "GatherND"}
    session = onnxruntime.InferenceSession("small.onnx")
    for shape in (2, 1, 12), (5, 9, 12):
        x = torch.randn(shape)
        np.testing.assert_allclose(session.run(None, {"x": x.numpy()})[0], layer(x).detach(), atol=1e-5)


def draw_write(generator):
    """Assigns through a few random views, a few times."""

    def draw_view():
        axis, start, end = generator.randrange(3), generator.randrange(2), generator.choice([None, None, -1])
        index = (slice(None),) * axis + (slice(start, end, generator.choice([1, 1, 2])),)
        return generator.choice([lambda x: x[index]] * 3 + [lambda x: x.transpose(axis, 2)])

    chains = [[draw_view() for _ in range(generator.randint(1, 3))] for _ in range(3)]

    def write(x):
        y = x.sin()
        for chain in chains:
            target, source = y, x * y.clone()
            for view in chain:
                target, source = view(target), view(source)
            target.copy_(source)
        return y

    return write


def fill_early_rows(x):
    """The trace takes this slice to have two rows, where ONNX's depends on the length."""
    y = x.sin()
    y[:, :4:2, 1:-1] = 0.5
    return y


@pytest.mark.parametrize("seed", [*range(8), None])
def test_random_views_in_a_module(package, torch_device, seed):
    from headwater.torch import Module

    torch.manual_seed(0)
    layer = Layer(fill_early_rows if seed is None else draw_write(random.Random(seed))).to(torch_device)
    own = copy.deepcopy(layer)
    compiled = Module(own, strict=True)
    for length in 40, 17:
        x = torch.randn(9, length, SHAPE[-1], device=torch_device)
        results = [layer(x), compiled(x)]
        for result in results:
            result.square().mean().backward()
        torch.testing.assert_close(results[1], results[0])
        torch.testing.assert_close(own.weight.grad, layer.weight.grad)
