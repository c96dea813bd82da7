"""A file from either of PyTorch's exporters trains the model's parameters, and nothing else."""

import copy
import warnings

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_models import Net


def focal(net, h, x):
    classes = x.argmax(1)
    likelihood = h.log_softmax(1).gather(1, classes[:, None])[:, 0]
    return -(net.weights[classes, 0] * (1 - likelihood.exp()) ** 2 * likelihood).mean()


def attend(net, h, x):
    return F.scaled_dot_product_attention(h[:, None], h[:, None].cos(), x[:, None]).square().mean()


LOSSES = {
    "positive_weights": lambda net, h, x: F.binary_cross_entropy_with_logits(h, x.sigmoid(), pos_weight=net.weights[0]),
    "focal": focal,
    "distances": lambda net, h, x: torch.cdist(h * (x[..., :1] > 0), x * (x[..., :1] > 0)).mean(),
    "cosine_of_zeros": lambda net, h, x: F.cosine_similarity(h * (x[:, :1] > 0), x, 1).mean(),
}
#: Only the newer exporter says what these are.
RECORDED_LOSSES = {
    "group_norm": lambda net, h, x: F.mse_loss(F.group_norm(h, 2), x),
    "layer_norm": lambda net, h, x: F.mse_loss(F.layer_norm(h, [8]), x),
    "attention": attend,
    "constant_target": lambda net, h, x: F.mse_loss(h, torch.eye(8)[:4].expand_as(h)),
    "buffer_in_a_product": lambda net, h, x: F.mse_loss(h @ net.weights.T, x[..., :4]),
    "scalar_parameter": lambda net, h, x: F.mse_loss(h * net.scale, x),
    "bag": lambda net, h, x: F.mse_loss(F.embedding_bag((x[:, 0] > 0).long(), net.table), h[:, 0]),
}


def build(loss):
    torch.manual_seed(0)
    net = Net(lambda net, x: loss(net, net.layer(x), x), layer=nn.Linear(8, 8), scale=nn.Parameter(torch.tensor(0.7)))
    net.table = nn.Parameter(torch.randn(2, 8))
    net.register_buffer("weights", torch.rand(4, 8) + 1)
    return net.eval()


def export(net, x, dynamo):
    sizes = dict(dynamic_shapes=[({0: "n"},)], verbose=False) if dynamo else dict(dynamic_axes={"x": {0: "n"}})
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            copy.deepcopy(net), (x,), "model.onnx", input_names=["x"], output_names=["loss"], dynamo=dynamo, **sizes
        )


def train_in_pytorch(net, batches):
    optimizer, losses = torch.optim.SGD(net.parameters(), 0.5), []
    for x in batches:
        optimizer.zero_grad()
        losses.append(net(x))
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]


SGD = ["--optimizer", "sgd", "--clip-norm", 0, "--lr", 0.5, "--no-shuffle", "--batch-size", 6]


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [(name, False) for name in LOSSES] + [(name, True) for name in ("positive_weights", *RECORDED_LOSSES)],
)
def test_losses_fall_as_in_pytorch(headwater, name, dynamo):
    net = build((LOSSES | RECORDED_LOSSES)[name])
    x = torch.randn(6, 4, 8)
    export(net, x, dynamo)
    losses = headwater.train("model.onnx", {"x": x.numpy()}, *SGD, "--steps", 4).column("loss")
    np.testing.assert_allclose(losses, train_in_pytorch(net, [x] * 4), rtol=2e-5)


@pytest.mark.parametrize("name", ["group_norm", "scalar_parameter"])
def test_an_optimized_file_keeps_what_the_exporter_said(headwater, name):
    net, x = build(RECORDED_LOSSES[name]), torch.randn(6, 4, 8)
    export(net, x, dynamo=True)
    headwater("optimize", "model.onnx", "-o", "small.onnx")
    result = headwater.train("small.onnx", {"x": x.numpy()}, *SGD, "--steps", 4)
    np.testing.assert_allclose(result.column("loss"), train_in_pytorch(net, [x] * 4), rtol=2e-5)
    assert "note" not in result.stderr


def test_what_the_exporter_has_merged_or_folded_is_noted(headwater):
    net = build(
        lambda net, h, x: F.mse_loss(net.norms(h) * (net.scale * net.scale_mask.exp()) + net.scale_mask.sin(), x)
    )
    net.norms = nn.Sequential(nn.LayerNorm(8), nn.LayerNorm(8))
    net.register_buffer("scale_mask", torch.rand(8))
    export(net, torch.randn(6, 4, 8), dynamo=True)
    said = headwater("grad", "model.onnx", "-o", "grad.onnx").stderr
    assert "with an equal value, or folded it away ('norms.1.weight' and 1 more)" in said
    assert "was folded from several weights" in said
    # The layer and one norm have two each, and the sine of a buffer has none.
    assert sum(output.name.endswith("_grad") for output in onnx.load("grad.onnx").graph.output) == 5


def test_a_penalty_that_was_folded_is_noted_and_not_trained(headwater):
    export(build(lambda net, h, x: F.mse_loss(h, x) + net.layer.weight.square().sum()), torch.randn(6, 4, 8), True)
    said = headwater("grad", "model.onnx", "-o", "grad.onnx").stderr
    assert "folded from a parameter that stands elsewhere too" in said
    assert sum(output.name.endswith("_grad") for output in onnx.load("grad.onnx").graph.output) == 2
