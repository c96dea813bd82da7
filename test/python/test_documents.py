"""Rows that hold several documents, each of which a GPU's library takes as a sequence."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from test_windows import WIDTH, compare, get_distance
from torch import nn
from torch_models import assert_same_gradients_in_half

SEPARATOR = 7
ROWS = [[9, 1, 17, 13], [40], [20, 2, 18]]


def count_positions(rows):
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])


def number_documents(rows):
    return (count_positions(rows) == 0).cumsum(1)


def separate(rows):
    return torch.where(count_positions(rows) == 0, SEPARATOR, 3)


def agree(numbers):
    return numbers[:, :, None] == numbers[:, None]


#: How a batch marks its documents, and which tokens a model then takes to share one.
MARKS = {
    "numbers": (number_documents, agree),
    "positions": (count_positions, lambda marks: agree((marks == 0).long().cumsum(1))),
    "origins": (count_positions, lambda marks: agree(torch.arange(marks.shape[1]) - marks)),
    "first_tokens": (separate, lambda marks: agree((marks == SEPARATOR).long().cumsum(1))),
    "last_tokens": (
        lambda rows: separate(rows).roll(-1, 1),
        lambda marks: agree((marks == SEPARATOR).long().cumsum(1) - (marks == SEPARATOR).long()),
    ),
}
BANDS = {
    "causal": lambda distance: distance <= 0,
    "whole": lambda distance: distance == distance,
    "causal_window": lambda distance: (distance <= 0) & (distance > -5),
    "window": lambda distance: distance.abs() <= 6,
}


class Model(nn.Module):
    def __init__(self, marks="numbers", band="causal", shifts=False):
        super().__init__()
        self.together, self.band, self.shifts = MARKS[marks][1], BANDS[band], shifts
        self.layers, self.head = nn.ModuleList(nn.Linear(WIDTH, 2 * WIDTH) for _ in range(2)), nn.Linear(WIDTH, 5)

    def forward(self, x, marks, labels):
        visible = self.together(marks) & self.band(get_distance(x.shape[1]))
        bias = torch.where(visible[:, None], 0.0, torch.finfo(torch.float32).min)
        for layer in self.layers:
            query, key, value = layer(x).unflatten(2, (4, -1)).transpose(1, 2).split([2, 1, 1], 1)
            key, value = (part.repeat_interleave(2, 1) for part in (key, value))
            x = 3 * ((query @ key.transpose(2, 3) / 4 + bias).softmax(-1) @ value).transpose(1, 2).flatten(2)
        logits = self.head(x)
        if self.shifts:
            logits, labels = logits[:, :-1], labels[:, 1:]
        # The whole loss would overflow float16 at the first scale.
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()) / 8


def check(headwater, model, marks, dynamic=True):
    """Gives the names of the attention calls, after checking the step."""
    labels = torch.randint(5, marks.shape).masked_fill(torch.rand(marks.shape) < 0.3, -100)
    data = {"x": torch.randn(*marks.shape, WIDTH), "marks": marks, "labels": labels}
    calls = compare(headwater, model, data, dynamic)
    assert len(calls) == 4 and not any("fallback" in call for call in calls)
    return calls


@pytest.fixture(autouse=True)
def seeded_gpu(device):
    if device == "cpu":
        pytest.skip("a CPU decomposes attention")
    torch.manual_seed(0)


@pytest.mark.parametrize("band", BANDS)
@pytest.mark.parametrize("marks", MARKS)
def test_each_document_is_a_sequence(headwater, marks, band):
    for call in check(headwater, Model(marks, band), MARKS[marks][0](ROWS)):
        assert "batch=8 " in call and "packed" in call and ("windowed" in call) == ("window" in band)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shifts", [False, True])
@pytest.mark.parametrize("rows", [[[3, 130, 4, 9, 2]], [[50], [50]], [[1] * 60], [[70] + [3] * 20] * 2], ids=str)
def test_any_number_of_documents(headwater, rows, shifts, dynamic):
    assert all("packed" in call for call in check(headwater, Model(shifts=shifts), number_documents(rows), dynamic))


@pytest.mark.parametrize("band", ["causal", "whole"])
def test_a_document_in_two_pieces_needs_the_mask(headwater, band):
    marks = number_documents(ROWS)
    marks[0, -3:] = marks[0, 0]
    assert not any("packed" in call for call in check(headwater, Model(band=band), marks))


def test_a_model_that_also_hides_padding_still_packs_it(headwater):
    model, marks = Model("first_tokens"), torch.where(torch.arange(40) < torch.tensor([[40], [9], [25]]), 3, 0)
    together = model.together
    model.together = lambda marks: together(marks) & (marks[:, None] != 0)
    assert all("batch=3 " in call and "packed" in call for call in check(headwater, model, marks))


def test_many_tiny_documents_beside_a_long_one_keep_the_mask(headwater):
    assert not any("packed" in call for call in check(headwater, Model(), number_documents([[130] + [1] * 130])))


@pytest.mark.parametrize("settings", [{"model_type": "llama"}, {"model_type": "mistral", "sliding_window": 8}], ids=str)
def test_the_flattening_collator(package, device, settings):
    if device != "cuda":
        pytest.skip("PyTorch's tensors are on a real device")
    sizes = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, vocab_size=50)
    config = transformers.AutoConfig.for_model(**settings, **sizes, num_key_value_heads=2, use_cache=False)
    collate = transformers.DataCollatorWithFlattening()
    batches = [
        collate([{"input_ids": torch.randint(50, (length,)).tolist()} for length in lengths])
        for lengths in ([30, 5, 200], [17], [9] * 11)
    ]
    assert_same_gradients_in_half(transformers.AutoModelForCausalLM.from_config(config), batches)
