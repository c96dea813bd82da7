"""Convolutional layers, and the layers around them, against PyTorch in float64."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from programs import read_weights
from small_models import random_floats, write_model
from test_zoo import assert_step_was_near_the_gradient
from torch import nn

TOLERANCES = {"fp32": 1e-4, "bf16": 6e-2}
ONE_SGD_STEP = ["--optimizer", "sgd", "--clip-norm", 0, "--lr", 1, "--steps", 1]


class Apply(nn.Module):
    """A function of the input and of the given layers."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def residual(*layers):
    return Apply(lambda x, path: x + path(x), nn.Sequential(*layers))


def conv(inputs, outputs, size=3, **options):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, **options)


def through_tokens(x, linear):
    n, c, h, w = x.shape
    return linear(x.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(n, c, h, w)


def conditioned(x, first, norm, linear):
    shift = linear(x.mean((2, 3)))[:, :, None, None]
    return F.silu(norm(first(x) + shift) * (1 + shift))


def grown(x, norm, layer):
    return torch.cat([x, layer(norm(x).tanh())], 1)


def shuffled(x, branch):
    kept, changed = x.chunk(2, 1)
    return torch.cat([kept, branch(changed)], 1).unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def skip(x, down, up):
    return up(torch.cat([x, F.interpolate(down(x), scale_factor=2.0)], 1))


def over_channels(layer):
    return Apply(lambda x, inner: inner(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), layer)


def through_patches(x, norm):
    """Each place in a patch of 2 x 2 makes a sequence."""
    n, c, h, w = x.shape
    tokens = x.reshape(n * c * h // 2, 2, w // 2, 2).transpose(1, 2).reshape(n, c, -1, 4).transpose(1, 3)
    tokens = norm(tokens).transpose(1, 3).reshape(n * c * h // 2, w // 2, 2, 2)
    return tokens.transpose(1, 2).reshape(n, c, h, w)


def gated(x, gate):
    return torch.tanh(x) + x.mean((2, 3), keepdim=True) * gate(x)


def gated_over_time(x, projection, layer):
    """As in state-space models, the tokens' channels are last but for a causal convolution."""
    gate, value = projection(x).transpose(1, 2).chunk(2, 1)
    return (gate * F.silu(layer(value)[..., : x.shape[1]])).transpose(1, 2)


#: The shape of an input, and the layers. Activations are smooth, so that bf16 flips no gradient.
NETS = {
    "one_axis": (
        (3, 4, 37),
        lambda: [nn.Conv1d(4, 6, 4, 2, 3, 2, groups=2), nn.BatchNorm1d(6), nn.ConvTranspose1d(6, 5, 3, 3, 1, 2)],
    ),
    "three_axes": (
        (2, 2, 5, 6, 7),
        lambda: [nn.Conv3d(2, 8, (1, 3, 2), (1, 2, 1), (0, 1, 1)), nn.GroupNorm(2, 8), nn.Conv3d(8, 3, 2, 2)],
    ),
    "overlapping_patches": ((2, 1, 41, 57), lambda: [nn.Conv2d(1, 12, 16, 10), nn.Tanh(), conv(12, 4, 1)]),
    "dense_block": (
        (3, 3, 16, 12),
        lambda: [
            *(conv(3, 32), nn.AvgPool2d(2)),
            *(Apply(grown, nn.BatchNorm2d(width), conv(width, 16)) for width in (32, 48, 64, 80)),
            *(nn.AvgPool2d(3, 2, 1), conv(96, 4, 1)),
        ],
    ),
    "batch_norms": (
        (5, 3, 18, 14),
        lambda: [
            *(conv(3, 16, 7, stride=2, bias=False), nn.BatchNorm2d(16), nn.SiLU()),
            residual(conv(16, 8, 1), nn.BatchNorm2d(8), nn.Tanh(), conv(8, 16, groups=8), nn.BatchNorm2d(16)),
            *(conv(16, 24, 1, stride=2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 5)),
        ],
    ),
    "group_norms": (
        (3, 4, 12, 10),
        lambda: [
            conv(4, 24),
            residual(Apply(conditioned, conv(24, 24), nn.GroupNorm(4, 24), nn.Linear(24, 24))),
            residual(nn.GroupNorm(8, 24), conv(24, 24, 1), Apply(through_tokens, nn.Linear(24, 24)), conv(24, 24, 1)),
            Apply(skip, conv(24, 16, stride=2), conv(40, 4)),
        ],
    ),
    "large_enough_for_tiles_and_parts": (
        (3, 32, 21, 19),
        lambda: [conv(32, 64), Apply(conditioned, conv(64, 64), nn.GroupNorm(4, 64), nn.Linear(64, 64)), conv(64, 8)],
    ),
    "depthwise_with_layer_norms": (
        (2, 3, 11, 9),
        lambda: [
            *(conv(3, 24), over_channels(nn.LayerNorm(24))),
            residual(nn.Conv2d(24, 24, (3, 5), 1, (2, 2), (2, 1), groups=24), over_channels(nn.Linear(24, 24))),
            *(nn.Conv2d(24, 24, (4, 2), 1, (1, 0), groups=24), nn.Conv2d(24, 24, 3, 2, 3, groups=24)),
        ],
    ),
    "short_depthwise": (
        (3, 16, 37),
        lambda: [
            *(nn.Conv1d(16, 16, 7, padding=3, groups=16), nn.Conv1d(16, 16, 3, 2, 4, 3, groups=16)),
            *(nn.Conv1d(16, 16, 2, 3, groups=16), nn.Conv1d(16, 16, 1, groups=16), nn.Unflatten(2, (-1, 1))),
            nn.Conv2d(16, 16, (3, 2), (1, 2), (1, 2), groups=16),
        ],
    ),
    "gated_over_time": (
        (3, 19, 16),
        lambda: [Apply(gated_over_time, nn.Linear(16, 48), nn.Conv1d(24, 24, 4, padding=3, groups=24))],
    ),
    "pairs_of_channels": (
        (3, 4, 5, 18),
        lambda: [conv(4, 16), Apply(lambda x: (x[:, :, None] * x.tanh()[:, None]).mean((3, 4)).square())],
    ),
    "square_depthwise": (
        (3, 3, 29, 26),
        lambda: [
            *(conv(3, 24), conv(24, 24, 7, groups=24), conv(24, 24, 5, stride=2, groups=24), nn.Tanh()),
            *(conv(24, 24, groups=24), conv(24, 24, stride=2, groups=24), conv(24, 24, 5, groups=24)),
        ],
    ),
    "norms_of_whole_images": (
        (2, 3, 24, 22),
        lambda: [conv(3, 40), nn.GroupNorm(1, 40), nn.Tanh(), conv(40, 32), nn.LayerNorm((32, 24, 22)), conv(32, 4)],
    ),
    "patches_as_tokens": (
        (3, 3, 8, 12),
        lambda: [conv(3, 16, 1), Apply(through_patches, nn.LayerNorm(16)), conv(16, 8), Apply(gated, conv(8, 1))],
    ),
    "long_grouped_kernels": (
        (2, 16, 70),
        lambda: [
            *(nn.Conv1d(16, 32, 40, 1, 20, groups=2), Apply(lambda x: x[..., :-1]), nn.Tanh()),
            *(nn.Conv1d(32, 16, 33, 1, 3, 2, groups=2), nn.Conv1d(16, 16, 34, 1, 40, groups=2)),
        ],
    ),
    "average_pools": (
        (3, 3, 23, 30),
        lambda: [
            *(conv(3, 8), nn.AvgPool2d(2, ceil_mode=True), nn.AvgPool2d(3, 1, 1, count_include_pad=False)),
            *(nn.AvgPool2d((9, 2), (1, 2), (3, 1)), nn.AvgPool2d((1280, 3), (1280, 1), ceil_mode=True), conv(8, 4, 1)),
            nn.AvgPool2d(1280, ceil_mode=True),
        ],
    ),
    "patches": (
        (2, 3, 15, 17),
        lambda: [nn.Conv2d(3, 16, (3, 4), (3, 4)), nn.Conv2d(16, 12, 2, 2), nn.Conv2d(12, 8, 1), nn.Flatten()],
    ),
    "shuffles": (
        (3, 3, 5, 6),
        lambda: [
            *(conv(3, 24), Apply(shuffled, conv(12, 12, 1)), Apply(shuffled, conv(12, 12, groups=12))),
            *(nn.PixelShuffle(2), nn.GroupNorm(2, 6), nn.Tanh(), conv(6, 4), nn.PixelUnshuffle(2), conv(16, 4, 1)),
        ],
    ),
    "movement": (
        (2, 3, 9, 8),
        lambda: [
            *(conv(3, 16), nn.PixelShuffle(2), nn.ReflectionPad2d(1), nn.Conv2d(4, 8, 3), nn.AvgPool2d(3, 2, 1)),
            *(nn.InstanceNorm2d(8, affine=True), nn.Upsample(scale_factor=2.0, mode="bilinear"), nn.Softmax(1)),
            Apply(lambda x, last: last(F.pad(x[:, 2:, ::2], (1, 0))), nn.ConvTranspose2d(6, 2, 2, 2)),
        ],
    ),
}


class Regression(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.net = nn.Sequential(*layers)

    def forward(self, x, target):
        return (self.net(x) * target).sum() / x.shape[0]


def check_step(headwater, layers, x, tolerance, *flags, dynamic=(0,)):
    """One step of SGD changes every weight and running statistic as it does in PyTorch."""
    model = Regression(layers).train()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:  # The exporter would merge those that are equal.
                weight.add_(0.1 * torch.randn_like(weight))
    reference = copy.deepcopy(model).double()
    target = torch.randn_like(copy.deepcopy(model).net(x))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            copy.deepcopy(model),
            (x, target),
            "model.onnx",
            input_names=["x", "target"],
            output_names=["loss"],
            dynamic_axes={
                name: {axis: f"{name}{axis}" if axis else "n" for axis in dynamic if axis < value.ndim}
                for name, value in {"x": x, "target": target}.items()
            },
            dynamo=False,
            training=torch.onnx.TrainingMode.TRAINING,
            do_constant_folding=False,
            opset_version=17,
        )
    before = read_weights("model.onnx")
    reference.load_state_dict({name: torch.tensor(value) for name, value in before.items()}, strict=False)
    result = headwater.train("model.onnx", {"x": x.numpy(), "target": target.numpy()}, *ONE_SGD_STEP, *flags)

    reference(x.double(), target.double()).backward()
    torch.optim.SGD(reference.parameters(), lr=1).step()
    expected = {name: value.numpy() for name, value in reference.state_dict().items() if name in before}
    changes = {name: np.linalg.norm(value - before[name]) for name, value in expected.items()}
    # A bias before a norm has no gradient but for rounding, so it is measured against a typical one.
    typical = np.median(list(changes.values()))
    errors = {
        name: np.linalg.norm(result.weights[name] - value) / (changes[name] if changes[name] > 1e-6 else typical)
        for name, value in expected.items()
    }
    assert {name: error for name, error in errors.items() if not error <= tolerance} == {}
    return result


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", NETS)
def test_step_matches_pytorch(headwater, device, name, precision):
    torch.manual_seed(0)
    shape, make_layers = NETS[name]
    flags = ["--precision", precision, "--profile"]
    result = check_step(headwater, make_layers(), torch.randn(shape), TOLERANCES[precision], *flags)
    assert "reference" not in result.stdout and "fallback" not in result.stdout


@pytest.mark.parametrize("name", ["batch_norms", "group_norms", "average_pools"])
def test_images_may_have_any_size(headwater, device, name):
    torch.manual_seed(0)
    shape, make_layers = NETS[name]
    check_step(
        headwater, make_layers(), torch.randn(shape), TOLERANCES["bf16"], "--precision", "bf16", dynamic=(0, 2, 3)
    )


@pytest.mark.parametrize("dynamic", [(0,), (0, 2, 3)])
def test_a_maximum_sends_its_gradient_to_the_first_of_a_tie(headwater, device, dynamic):
    """The second channel has no weight, so it makes no difference to a maximum, but does to the gradient."""
    torch.manual_seed(0)
    first = conv(2, 8, 1)
    first.weight.data[:, 1] = 0
    pools = [nn.MaxPool2d(3, 2, 1), nn.MaxPool2d((2, 3), 1, (1, 0), (2, 1)), nn.MaxPool2d(2, ceil_mode=True)]
    x = torch.stack([torch.randint(0, 3, (3, 13, 11)), torch.randn(3, 13, 11)], 1)
    check_step(headwater, [first, nn.ReLU(), *pools, conv(8, 4)], x, TOLERANCES["fp32"], dynamic=dynamic)


@pytest.mark.parametrize("pool", [nn.AvgPool2d(4), nn.AvgPool2d(3, 1, 1), nn.AvgPool2d((1, 4))], ids=str)
def test_an_average_in_fp16_bears_a_large_sum(headwater, device, pool):
    torch.manual_seed(0)
    first = conv(3, 8)
    first.bias.data += 20000
    layers = [first.requires_grad_(False), pool, Apply(lambda x: x / 20000), conv(8, 4)]
    model = Regression(layers)
    x = torch.randn(2, 3, 8, 8)
    target = torch.rand_like(model.net(x))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x, target), "model.onnx", input_names=["x", "target"], dynamo=False)
    result = headwater.train("model.onnx", {"x": x.numpy(), "target": target.numpy()}, "--precision", "fp16")
    assert result.log[0]["loss"] == pytest.approx(model(x, target).item(), rel=1e-2)


@pytest.mark.parametrize("stride", [1, 5])
@pytest.mark.parametrize("length", ["4", "w"])
def test_a_window_that_does_not_fit_is_refused(headwater, length, stride):
    text = f"""pool (float[n, 2, {length}] x) => (float loss) {{
        scaled = Mul (x, scale)
        y = AveragePool <kernel_shape = [5], strides = [{stride}]> (scaled)
        loss = ReduceSum <keepdims = 0> (y)
    }}"""
    np.savez("data.npz", x=random_floats(3, 2, 4))
    model = write_model(text, {"scale": random_floats(1)})
    headwater.refuses("train", model, "--data", "data.npz", "-o", "out.onnx", saying=["the window's span"])


def test_a_norm_in_float32_bears_a_large_mean(headwater, device):
    torch.manual_seed(0)
    layers = [conv(3, 8), Apply(lambda x: x + 300), nn.BatchNorm2d(8), conv(8, 4)]
    check_step(headwater, layers, torch.randn(4, 3, 8, 8), 1e-3)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", ["resnet", "sd_unet", "vit"])
def test_real_architectures_get_pytorchs_gradient(headwater, device, zoo, name, precision):
    """Rounding flips some Relus and maxima, so in bf16 the yardstick is the error of PyTorch's own autocast."""
    import export_zoo

    if name == "sd_unet":
        pytest.importorskip("diffusers")
    folder = zoo(f"{name}-torchscript")
    result = headwater.train(folder / "model.onnx", folder / "inputs.npz", *ONE_SGD_STEP, "--precision", precision)
    assert_step_was_near_the_gradient(folder, result.weights, export_zoo.ZOO[name] if precision == "bf16" else None)
