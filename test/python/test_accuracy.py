"""Accuracy on data that is not small and centred: many terms of one sign, large means and confident logits."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from small_models import write_model
from test_convolutions import Apply, Regression, check_step
from torch import nn


@pytest.mark.parametrize("layer", [nn.RNN, nn.GRU])
def test_a_recurrent_weight_sums_the_gradients_of_many_steps(headwater, device, layer):
    """The offset gives all steps' terms one sign, so that a running sum would stop growing."""
    torch.manual_seed(0)
    net = Apply(lambda x, recurrent: recurrent(x)[0] + 4, layer(4, 8, batch_first=True))
    check_step(headwater, [net], torch.randn(4, 400, 4) + 1, 0.01, "--precision", "bf16")


@pytest.mark.parametrize(
    "function",
    [
        lambda y: F.logsigmoid(200 * y) / 100,
        lambda y: F.binary_cross_entropy_with_logits(60 * y, torch.full_like(y, 0.25), reduction="none") / 30,
        lambda y: F.softplus(8 * y - 15).log() / 10,
    ],
    ids=["logsigmoid", "bce", "softplus"],
)
def test_a_logarithm_bears_confident_logits(headwater, device, function):
    torch.manual_seed(0)
    check_step(headwater, [nn.Linear(4, 8), Apply(function)], torch.randn(8, 4), 1e-4)


class Offset(nn.Module):
    """A mean that half precision cannot add without losing the rest."""

    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(2000 + torch.rand(8))

    def forward(self, x):
        return x + self.mean


@pytest.mark.parametrize("between", [nn.Identity, nn.Sigmoid])
def test_a_mean_that_follows_a_bias_is_added_in_float32(headwater, device, between):
    torch.manual_seed(0)
    shifted = nn.Sequential(nn.Linear(4, 8), between(), Offset())
    net = Apply(lambda x, first, second: (first(x) + second(x).tanh() - 2000).square(), shifted, nn.Linear(4, 8))
    check_step(headwater, [net], torch.randn(8, 4), 0.02, "--precision", "bf16")


def test_a_norm_sums_many_equal_positions(headwater, device):
    """In one long chain, each addition would round in the same way. PyTorch's own error in float32 is 6e-4."""
    torch.manual_seed(0)
    x = 255.0 * (torch.rand(8, 3, 256, 256) > 0.01)
    layers = [nn.Conv2d(3, 8, 1, bias=False), nn.BatchNorm2d(8), Apply(lambda y: y.tanh() / 10)]
    check_step(headwater, layers, x, 2e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_norm_does_not_blow_up_a_nearly_flat_image(headwater, device, precision):
    torch.manual_seed(0)
    x = torch.full((4, 3, 64, 64), 255.0)
    x[:, :, :8, :8] = 254
    model = Regression([nn.Conv2d(3, 8, 1), nn.InstanceNorm2d(8, affine=True), Apply(torch.square)])
    data = {"x": x, "target": torch.full((4, 8, 64, 64), 1 / (8 * 64 * 64))}
    torch.onnx.export(model, tuple(data.values()), "model.onnx", input_names=list(data), dynamo=False)
    arrays = {name: value.numpy() for name, value in data.items()}
    # The mean square of what a norm gives is at most 1.
    assert headwater.train("model.onnx", arrays, "--precision", precision).log[0]["loss"] < 2


@pytest.mark.parametrize(("op", "largest"), [("Asinh", 3e38), ("Atanh", 0.99)])
def test_an_inverse_hyperbolic_function_keeps_its_digits(headwater, device, op, largest):
    sizes = np.append(0, np.geomspace(1e-20, largest, 200)).astype(np.float32)
    x = np.concatenate([sizes, -sizes])
    np.savez("x.npz", x=x)
    model = write_model(f"model (float[n] x) => (float[n] y) {{ y = {op} (x) }}", {})
    headwater("run", model, "--inputs", "x.npz", "-o", "y.npz", "--device", device)
    np.testing.assert_allclose(np.load("y.npz")["y"], getattr(np, "arc" + op[1:])(x.astype(np.float64)), rtol=2e-6)
