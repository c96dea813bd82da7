"""Attention that a GPU's libraries take only once it is rewritten."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from test_convolutions import TOLERANCES, check_step
from torch import nn


class Attention(nn.Module):
    """Only every `reduction`th position gives a key."""

    def __init__(self, width, heads, size, value_size, reduction=1, temperature=None):
        super().__init__()
        self.heads, self.reduction, self.temperature = heads, reduction, temperature
        self.query, self.key = nn.Linear(width, heads * size), nn.Linear(width, heads * size, bias=False)
        self.value, self.output = nn.Linear(width, heads * value_size), nn.Linear(heads * value_size, width)
        self.scale = nn.Parameter(torch.linspace(0.5, 1.5, heads).reshape(heads, 1, 1))

    def forward(self, x):
        def split(rows):
            return rows.unflatten(2, (self.heads, -1)).transpose(1, 2)

        few = x[:, :: self.reduction]
        query, key, value = split(self.query(x)), split(self.key(few)), split(self.value(few))
        if self.temperature:
            query, key = F.normalize(query, dim=-1), F.normalize(key, dim=-1)
        scores = query @ key.transpose(2, 3)
        scores = self.temperature(scores, self.scale, x) if self.temperature else scores / 4
        return self.output((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))


#: The positions, and the arguments of the layer.
LAYERS = {
    "odd_heads": (20, (24, 3, 12, 5)),
    "latent_heads": (70, (24, 2, 192, 128)),
    "large_unequal_heads": (70, (24, 2, 72, 132)),
    "few_keys": (768, (16, 2, 8, 16, 24)),
    "learned_temperature": (90, (32, 3, 32, 32, 1, lambda scores, scale, x: scale.exp() * scores)),
    "temperature_of_each_query": (20, (16, 2, 8, 8, 1, lambda s, scale, x: s / (scale + x[:, None, :, :1] ** 2))),
}


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", LAYERS)
def test_step_matches_pytorch(headwater, device, name, precision):
    torch.manual_seed(0)
    positions, arguments = LAYERS[name]
    x = torch.randn(3, positions, arguments[0])
    flags = ["--precision", precision]
    check_step(headwater, [Attention(*arguments)], x, TOLERANCES[precision], *flags)
    if device != "cpu" and precision == "bf16":
        runs = 3 if name == "few_keys" else 1
        (call,) = [name for name in list_calls(headwater, *flags) if "attention backward" in name]
        assert f"queries={positions // runs} " in call and "fallback" not in call


def looked_up(scores, query, key, table):
    """As in DeBERTa, queries and keys each meet a row of the table for their distance."""
    places = torch.arange(scores.shape[-1])
    rows = ((places[:, None] - places + 40).clamp(0, 79) // 2).expand_as(scores)
    return (query @ table.T).gather(-1, rows) + (key @ table.T).gather(-1, rows).transpose(2, 3)


def shifted(scores, query, key, table):
    """As in XLNet, a reshape shifts each row by its position."""
    batch, heads, length, _ = scores.shape
    wide = query @ table[torch.arange(2 * length) % 40].T
    return wide.reshape(batch, heads, -1, length)[:, :, 1:].reshape(batch, heads, length, -1)[..., :length]


class Relative(Attention):
    def __init__(self, bias):
        super().__init__(64, 8, 8, 8)
        self.bias, self.table = bias, nn.Parameter(torch.randn(40, 8))

    def forward(self, x):
        query, key, value = (
            part(x).reshape(*x.shape[:2], 8, 8).transpose(1, 2) for part in (self.query, self.key, self.value)
        )
        scores = query @ key.transpose(2, 3)
        scores = (scores + self.bias(scores, query, key, self.table)) / 4
        return self.output((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("length", [37, 136])
@pytest.mark.parametrize("bias", [looked_up, shifted])
def test_relative_positions_at_any_length(headwater, device, bias, length, precision):
    torch.manual_seed(0)
    x = torch.randn(3, length, 64)
    check_step(headwater, [Relative(bias)], x, TOLERANCES[precision], "--precision", precision, dynamic=(0, 1))


class Rotary(nn.Module):
    """One projection gives queries, keys and values, perhaps head by head. The first `width` channels are rotated."""

    def __init__(self, by_head, width, bias):
        super().__init__()
        self.by_head, self.width = by_head, width
        self.all, self.output = nn.Linear(64, 3 * 128, bias=bias), nn.Linear(128, 64)
        self.register_buffer("angles", torch.randn(72, width))

    def rotate(self, x):
        part, half = x[..., : self.width], self.width // 2
        turned = torch.cat([-part[..., half:], part[..., :half]], -1)
        return torch.cat([part * self.angles.cos() + turned * self.angles.sin(), x[..., self.width :]], -1)

    def forward(self, x):
        if self.by_head:
            query, key, value = self.all(x).reshape(-1, 72, 2, 192).transpose(1, 2).chunk(3, -1)
        else:
            query, key, value = (part.reshape(-1, 72, 2, 64).transpose(1, 2) for part in self.all(x).chunk(3, -1))
        scores = self.rotate(query) @ self.rotate(key).transpose(2, 3) / 8
        return self.output((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))


@pytest.mark.parametrize(("by_head", "width", "bias"), [(False, 64, False), (False, 16, True), (True, 16, True)])
def test_rotated_gradients_are_written_beside_that_of_the_values(headwater, device, monkeypatch, by_head, width, bias):
    torch.manual_seed(0)
    monkeypatch.setenv("HEADWATER_DUMP_KERNELS", "kernels")
    layer = Rotary(by_head, width, bias)
    check_step(headwater, [layer], torch.randn(3, 72, 64), TOLERANCES["bf16"], "--precision", "bf16")
    kernels = [path.read_text() for path in Path("kernels").glob("*.fusion")]
    assert device == "cpu" or any("plan.place" in text and "graph.neg" in text for text in kernels)


class Blind(Attention):
    """A query sees only earlier keys, so the first sees none and attends evenly."""

    def forward(self, x):
        query, key, value = (part(x)[:, None] for part in (self.query, self.key, self.value))
        positions = torch.arange(x.shape[1])
        scores = (query @ key.transpose(2, 3)).masked_fill(positions[:, None] <= positions, self.fill)
        return self.output((scores.softmax(-1) @ value)[:, 0])


@pytest.mark.parametrize("fill", [-1e4, -3e4, -1e9])
def test_a_query_without_keys_ignores_its_scores(headwater, device, fill):
    torch.manual_seed(0)
    layer = Blind(8, 1, 8, 8)
    layer.fill = fill
    check_step(headwater, [layer], 2 * torch.randn(5, 3, 8), TOLERANCES["bf16"], "--precision", "bf16")


def test_named_nodes_stay_in_float32(headwater, device):
    torch.manual_seed(0)
    flags = ["--precision", "bf16", "--keep-float32", "/net/*", "--keep-float32", "/other"]
    result = check_step(headwater, [Attention(16, 2, 8, 8)], torch.randn(3, 9, 16), TOLERANCES["fp32"], *flags)
    assert "nothing is kept in float32 for '/other'" in result.stderr
    assert "'/net/*'" not in result.stderr


def list_calls(headwater, *flags):
    arguments = ["model.onnx", "--data", "data.npz", "--device", headwater.device, "--json", "--profile"]
    report = headwater("inspect", *arguments, *flags).stdout
    return [command["name"] for command in json.loads(report)["profile"]["commands"]]


@pytest.mark.parametrize("head_size, flags", [(16, ["--deterministic"]), (72, [])])
def test_a_classifiers_one_query_is_kept_from_cudnn(headwater, device, head_size, flags):
    """With dropout, its gradients there do not fit its result."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 2 * head_size, "num_attention_heads": 2, "intermediate_size": 32, "vocab_size": 50}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(num_hidden_layers=2, **sizes))
    mask = torch.arange(12) < torch.tensor([[4], [12], [7]])
    data = {"input_ids": torch.randint(50, (3, 12)), "attention_mask": mask.long()}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model.train(),
            tuple(data.values()),
            "model.onnx",
            input_names=list(data),
            dynamic_axes={name: {0: "batch", 1: "sequence"} for name in data},
            dynamo=False,
            training=torch.onnx.TrainingMode.TRAINING,
            do_constant_folding=False,
        )
    np.savez("data.npz", **data, labels=np.array([0, 1, 1]))
    calls = list_calls(headwater, "--loss", "cross-entropy", "--precision", "bf16", "--dropout", "--check", *flags)
    attention = [call for call in calls if "attention" in call]
    assert len(attention) == (0 if device == "cpu" else 2)
    assert not any("queries=1 " in call for call in attention)
