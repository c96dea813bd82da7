"""Attention in which each head has one more score, whose value is zero."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from test_documents import ROWS, number_documents
from test_windows import WIDTH, compare, get_distance
from torch import nn
from torch_models import assert_same_gradients_in_half

LENGTH, HEADS = 40, 4

#: Which keys a query sees, given the batch's marks.
MASKS = {
    "whole": lambda marks: get_distance(marks.shape[1]).abs() >= 0,
    "causal": lambda marks: get_distance(marks.shape[1]) <= 0,
    "padded": lambda marks: (get_distance(marks.shape[1]) <= 0) & (marks[:, None, None] > 0),
    "window": lambda marks: (get_distance(marks.shape[1]) <= 0) & (get_distance(marks.shape[1]) > -9),
    "documents": lambda marks: (get_distance(marks.shape[1]) <= 0) & (marks[..., None] == marks[:, None])[:, None],
}


def pad(rows):
    begin, end = torch.tensor(rows).T[..., None]
    return ((begin <= torch.arange(LENGTH)) & (torch.arange(LENGTH) < end)).long()


class Model(nn.Module):
    def __init__(self, mask, is_first=False, shape=(HEADS, 1, 1), alibi=False):
        super().__init__()
        self.mask, self.is_first, self.alibi = MASKS[mask], is_first, alibi
        self.layers, self.head = nn.ModuleList(nn.Linear(WIDTH, 2 * WIDTH) for _ in range(2)), nn.Linear(WIDTH, 5)
        self.sinks = nn.Parameter(2 * torch.randn(2, *shape) + 1)

    def weigh(self, scores, sinks):
        sinks = sinks.expand(scores.shape[0], HEADS, scores.shape[2], 1)
        if self.is_first:
            return torch.cat([sinks, scores], -1).softmax(-1)[..., 1:]
        scores = torch.cat([scores, sinks], -1)
        return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1]

    def forward(self, x, marks, labels):
        bias = torch.where(self.mask(marks), 0.0, torch.finfo(torch.float32).min)
        for number, layer in enumerate(self.layers):
            query, key, value = layer(x).unflatten(2, (2 * HEADS, -1)).transpose(1, 2).split([HEADS, 2, 2], 1)
            key, value = (part.repeat_interleave(2, 1) for part in (key, value))
            scores = query @ key.transpose(2, 3) / 4 + bias
            if self.alibi:
                scores = scores + 4.0 ** -torch.arange(1, HEADS + 1)[:, None, None] * torch.arange(x.shape[1])
            weights = self.weigh(scores, self.sinks[number])
            x = x + 3 * (weights @ value).transpose(1, 2).flatten(2)
        # The whole loss would overflow float16 at the first scale.
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten()) / 8


def check(headwater, model, marks, labelled=None):
    labelled = marks > 0 if labelled is None else labelled
    labels = torch.randint(5, marks.shape).masked_fill(~labelled, -100)
    data = {"x": torch.randn(*marks.shape, WIDTH), "marks": marks, "labels": labels}
    calls = compare(headwater, model, data)
    assert not any("fallback" in call for call in calls)
    return calls


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("mask", "marks"),
    [
        *((name, pad([(0, LENGTH)] * 3)) for name in ("whole", "causal", "window")),
        ("padded", pad([(0, 40), (0, 5), (0, 23)])),
        ("padded", pad([(3, 40), (0, 5), (20, 23)])),
        ("documents", number_documents(ROWS)),
    ],
    ids=["whole", "causal", "window", "padded", "padded on the left", "documents"],
)
def test_a_library_takes_it(headwater, device, mask, marks):
    assert len(check(headwater, Model(mask), marks)) == (0 if device == "cpu" else 4)


@pytest.mark.parametrize("settings", [{"is_first": True}, {"shape": (1,)}], ids=["in front", "one for all heads"])
def test_other_sinks(headwater, device, settings):
    calls = check(headwater, Model("causal", **settings), pad([(0, LENGTH)] * 3))
    assert len(calls) == (0 if device == "cpu" else 4)


def test_a_sink_for_each_query_stays_as_it_is_written(headwater):
    assert not check(headwater, Model("causal", shape=(LENGTH, 1)), pad([(0, LENGTH)] * 3))


def test_a_sink_notices_where_alibi_starts(headwater, device):
    calls = check(headwater, Model("causal", alibi=True), pad([(0, LENGTH)] * 3))
    assert len(calls) == (0 if device == "cpu" else 4)


@pytest.mark.parametrize("has_hole", [False, True])
def test_a_query_without_a_key_gives_all_to_the_sink(headwater, device, has_hole):
    marks = pad([(3, 40), (0, 5), (20, 23)])
    marks[0, 9] = not has_hole
    calls = check(headwater, Model("padded"), marks, labelled=torch.ones_like(marks).bool())
    assert ["packed" in call for call in calls] == ([] if device == "cpu" else [not has_hole] * 4)


def test_gpt_oss(package, device):
    if device != "cuda":
        pytest.skip("PyTorch's tensors are on a real device")
    sizes = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, vocab_size=50)
    experts = dict(num_local_experts=2, num_experts_per_tok=2)
    config = transformers.GptOssConfig(**sizes, **experts, num_key_value_heads=2, sliding_window=32, use_cache=False)
    masks = [pad([(0, 40), (0, 15), (0, 23)]), pad([(3, 40), (0, 15)])]
    batches = []
    for mask in masks:
        words = torch.randint(50, mask.shape)
        batches.append({"input_ids": words, "attention_mask": mask, "labels": words.where(mask > 0, -100)})
    assert_same_gradients_in_half(transformers.GptOssForCausalLM(config), batches)
