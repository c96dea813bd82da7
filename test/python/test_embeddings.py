"""The gradients of large tables, of which a step keeps only the rows that it has read."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn

WORDS, WIDTH = 2**14 + 3, 256


class Words(nn.Module):
    """Looks words up twice, and scores a few of them, or with `tied` all."""

    def __init__(self, tied=False):
        super().__init__()
        self.table, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS if tied else 7, bias=False)
        nn.init.normal_(self.table.weight, std=0.1)
        if tied:
            self.head.weight = self.table.weight

    def forward(self, ids, topic, labels):
        hidden = torch.tanh(self.table(ids)).mean(1) * (1 + self.table(topic))
        return nn.functional.cross_entropy(self.head(hidden), labels)


def export(model, length):
    """Gives two batches, in which many words repeat."""
    ids = torch.randint(WORDS, (8, length))
    ids[:, ::2] = ids[:, ::2] % 5
    ids[0, 1] = WORDS - 1
    data = {"ids": ids, "topic": ids[:, 0] + 1, "labels": torch.arange(8) % 7}
    with warnings.catch_warnings(action="ignore"):
        axes = {"ids": {0: "batch", 1: "length"}, "topic": {0: "batch"}, "labels": {0: "batch"}}
        options = dict(input_names=list(data), dynamic_axes=axes, do_constant_folding=False, dynamo=False)
        torch.onnx.export(model, tuple(data.values()), "model.onnx", **options)
    return {name: value.numpy() for name, value in data.items()}


@pytest.mark.parametrize("length", [6, WORDS // 4 - 1, WORDS // 4], ids=["few", "nearly_a_row_each", "more"])
@pytest.mark.parametrize(
    "tied, precision, tolerance", [(False, "fp32", 1e-4), (False, "fp16", 1e-2), (True, "bf16", 3e-2)]
)
def test_steps_match_pytorch(headwater, device, tied, precision, tolerance, length):
    torch.manual_seed(0)
    model = Words(tied)
    data, before = export(model, length), model.table.weight.detach().numpy().copy()
    flags = ["--optimizer", "sgd-momentum", "--lr", 10, "--clip-norm", 0.1, "--batch-size", 4, "--no-shuffle"]
    result = headwater.train("model.onnx", data, *flags, "--precision", precision)

    optimizer, norms = torch.optim.SGD(model.double().parameters(), lr=10, momentum=0.9), []
    for rows in slice(4), slice(4, 8):
        optimizer.zero_grad()
        model(*(torch.tensor(value[rows]) for value in data.values())).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())
        optimizer.step()
    assert result.column("grad_norm") == pytest.approx(norms, rel=tolerance)
    expected = model.table.weight.detach().numpy()
    actual = next(value for value in result.weights.values() if value.shape == expected.shape)
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected - before)


def test_no_gradient_of_the_tables_size_is_kept(headwater, device):
    data = export(Words(), 6)

    def get_peak(*flags):
        log = headwater.train("model.onnx", data, "--precision", "bf16", "--batch-size", 4, *flags)
        return log.column("peak_bytes")[-1]

    assert get_peak() <= get_peak("--disable-pass", "compact-gradients") - 3.9 * WORDS * WIDTH


def test_a_word_out_of_range_is_named(headwater, device):
    data = export(Words(), 6)
    data["ids"][1, 2] = WORDS
    np.savez("data.npz", **data)
    headwater.refuses("train", "model.onnx", "--data", "data.npz", "-o", "trained.onnx", saying=["/table/Gather"])
