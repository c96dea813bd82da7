"""Attention within a sliding window, which a GPU's library takes without a mask."""

import json
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

WIDTH, LENGTH = 32, 40
PADDED = [40, 5, 23, 1]


def get_distance(length):
    return torch.arange(length) - torch.arange(length)[:, None]


#: Which keys a query sees. The probe that guesses a mask's form is shorter than most of these.
WINDOWS = {
    "causal": lambda n: (get_distance(n) <= 0) & (get_distance(n) > -9),
    "narrow": lambda n: (get_distance(n) <= 0) & (get_distance(n) > -2),
    "both_sides": lambda n: get_distance(n).abs() <= 8,
    "narrow_both_sides": lambda n: get_distance(n).abs() <= 1,
    "lookahead": lambda n: get_distance(n) <= 7,
    "triangles": lambda n: torch.ones(n, n).tril(11).triu(-7) > 0,
    "table": lambda n: torch.from_numpy(np.tri(64, dtype=bool) ^ np.tri(64, k=-12, dtype=bool))[:n, :n],
}
OTHERS = {
    "first_key_too": lambda n: (get_distance(n) <= 0) & ((get_distance(n) > -9) | (torch.arange(n) == 0)),
    "blocks": lambda n: torch.arange(n) // 8 == torch.arange(n)[:, None] // 8,
    "dilated": lambda n: (get_distance(n).abs() < 7) | (get_distance(n).abs() == 9),
}


class Model(nn.Module):
    def __init__(self, window, uses_mask=True):
        super().__init__()
        self.window, self.uses_mask = window, uses_mask
        self.layers, self.head = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(2)), nn.Linear(WIDTH, 5)

    def forward(self, x, mask, labels):
        visible = self.window(x.shape[1])
        if self.uses_mask:
            visible = visible & mask.bool()[:, None, None]
        bias = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
        for layer in self.layers:
            query, key, value = (part.unflatten(2, (2, -1)).transpose(1, 2) for part in layer(x).chunk(3, -1))
            x = 3 * ((query @ key.transpose(2, 3) / 4 + bias).softmax(-1) @ value).transpose(1, 2).flatten(2)
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


def check(headwater, model, lengths, labels_padding=False):
    mask = torch.arange(LENGTH) < torch.tensor(lengths)[:, None]
    labels = torch.randint(5, mask.shape).masked_fill(~(mask | labels_padding), -100)
    return compare(headwater, model, {"x": torch.randn(*mask.shape, WIDTH), "mask": mask.long(), "labels": labels})


def export(model, data, dynamic=True):
    with warnings.catch_warnings(action="ignore"):
        axes = {name: {0: "batch", 1: "sequence"} for name in data}
        torch.onnx.export(
            model,
            tuple(data.values()),
            "model.onnx",
            input_names=list(data),
            dynamic_axes=axes if dynamic else None,
            dynamo=False,
            do_constant_folding=False,
        )


def compare(headwater, model, data, dynamic=True):
    """Compares a step with PyTorch's, and gives the names of its attention calls."""
    export(model, data, dynamic)
    model(**data).backward()
    flags = ["--precision", "fp16", "--check"]
    step = ["--optimizer", "sgd", "--lr", 1, "--clip-norm", 0]
    trained = headwater.train(
        "model.onnx", {name: value.numpy() for name, value in data.items()}, *flags, *step
    ).weights
    for name, weight in model.named_parameters():
        error = weight.detach().numpy() - trained[name] - weight.grad.numpy()
        assert np.linalg.norm(error) < 5e-3 * weight.grad.norm(), name
    arguments = ["model.onnx", "--data", "data.npz", "--device", headwater.device, "--json", "--profile", *flags]
    commands = json.loads(headwater("inspect", *arguments).stdout)["profile"]["commands"]
    return [command["name"] for command in commands if command["kind"] == "attention"]


@pytest.fixture(autouse=True)
def seeded_gpu(device):
    if device == "cpu":
        pytest.skip("a CPU decomposes attention")
    torch.manual_seed(0)


@pytest.mark.parametrize("uses_mask", [True, False])
@pytest.mark.parametrize("name", WINDOWS)
def test_a_window_needs_no_bias(headwater, name, uses_mask):
    calls = check(headwater, Model(WINDOWS[name], uses_mask), PADDED if uses_mask else [LENGTH] * 3)
    assert len(calls) == 4
    assert all("windowed" in call and "fallback" not in call for call in calls)
    assert not uses_mask or all("packed" in call for call in calls)


def test_a_window_that_no_row_fills_is_none(headwater):
    calls = check(headwater, Model(lambda n: get_distance(n).abs() < LENGTH), PADDED)
    assert len(calls) == 4 and not any("windowed" in call for call in calls)


@pytest.mark.parametrize("name", OTHERS)
def test_another_pattern_is_a_bias(headwater, name):
    calls = check(headwater, Model(OTHERS[name]), [LENGTH] * 3)
    assert len(calls) == 4 and not any("windowed" in call for call in calls)


@pytest.mark.parametrize("name", ["causal", "both_sides"])
@pytest.mark.parametrize(("shortest", "is_fused"), [(32, True), (31, False)])
def test_a_labelled_query_whose_window_is_all_padding_attends_evenly(headwater, name, shortest, is_fused):
    assert bool(check(headwater, Model(WINDOWS[name]), [LENGTH, shortest], labels_padding=True)) == is_fused
