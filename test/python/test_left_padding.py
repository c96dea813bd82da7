"""Causal attention over rows that are padded on the left, which a GPU's library takes as packed sequences."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from test_windows import WIDTH, compare, export, get_distance
from torch import nn
from torch_models import assert_same_gradients_in_half

LENGTH, HEADS = 40, 4
#: Where the tokens of each row begin and end.
LEFT = [(0, 40), (35, 40), (17, 40), (38, 40)]
BOTH_SIDES = [(3, 40), (0, 9), (21, 30), (12, 14)]


class Model(nn.Module):
    """A query without a key attends evenly under the style `least`, gives zeros under `zeros`, and sees every key
    under `unmasked`."""

    def __init__(self, style="zeros", windows=(None, None), alibi=False, kept=slice(None)):
        super().__init__()
        self.style, self.windows, self.alibi, self.kept = style, windows, alibi, kept
        self.layers = nn.ModuleList(nn.Linear(WIDTH, 2 * WIDTH) for _ in windows)
        self.head = nn.Linear(WIDTH, 5)

    def attend(self, layer, x, mask, window):
        distance = get_distance(x.shape[1])
        visible = (distance <= 0) & mask.bool()[:, None, None]
        if window:
            visible = visible & (distance > -window)
        if self.style == "unmasked":
            visible = visible | (visible.sum(-1, keepdim=True) == 0)
        query, key, value = layer(x).unflatten(2, (2 * HEADS, -1)).transpose(1, 2).split([HEADS, 2, 2], 1)
        key, value = (part.repeat_interleave(2, 1) for part in (key, value))
        if self.style == "zeros":
            return F.scaled_dot_product_attention(query, key, value, visible)
        scores = query @ key.transpose(2, 3) / 4
        if self.alibi:
            slopes = 4.0 ** -torch.arange(1, HEADS + 1)
            scores = scores + slopes[:, None, None] * ((mask.cumsum(1) - 1) * mask)[:, None, None]
        return (scores + torch.where(visible, 0.0, torch.finfo(torch.float32).min)).softmax(-1) @ value

    def forward(self, x, mask, labels):
        for layer, window in zip(self.layers, self.windows):
            x = x + 3 * self.attend(layer, x, mask, window).transpose(1, 2).flatten(2)
        # The whole loss would overflow float16 at the first scale.
        return F.cross_entropy(self.head(x)[:, self.kept].flatten(0, 1), labels[:, self.kept].flatten()) / 8


def make_mask(rows):
    begin, end = torch.tensor(rows).T[..., None]
    return (begin <= torch.arange(LENGTH)) & (torch.arange(LENGTH) < end)


def check(headwater, model, mask, labelled=None, dynamic=True):
    """Gives, for each attention call, whether it is packed."""
    labels = torch.randint(5, mask.shape).masked_fill(~(mask if labelled is None else labelled), -100)
    data = {"x": torch.randn(*mask.shape, WIDTH), "mask": mask.long(), "labels": labels}
    calls = compare(headwater, model, data, dynamic)
    assert not any("fallback" in call for call in calls)
    return ["packed" in call for call in calls]


@pytest.fixture(autouse=True)
def seeded_gpu(device):
    if device == "cpu":
        pytest.skip("a CPU decomposes attention")
    torch.manual_seed(0)


@pytest.mark.parametrize("rows", [[*BOTH_SIDES, (39, 40), (0, 40)], [(7, 33)]], ids=["several rows", "one row"])
@pytest.mark.parametrize("style", ["zeros", "least", "unmasked"])
def test_each_row_is_a_sequence(headwater, style, rows):
    assert check(headwater, Model(style), make_mask(rows)) == [True] * 4


@pytest.mark.parametrize("rows", [LEFT, [(7, 33)]], ids=str)
def test_fixed_shapes(headwater, rows):
    assert check(headwater, Model(), make_mask(rows), dynamic=False) == [True] * 4


@pytest.mark.parametrize(("style", "expected"), [("zeros", [True] * 4), ("least", []), ("unmasked", [False] * 4)])
def test_the_last_padding_may_predict_the_first_token(headwater, style, expected):
    mask = make_mask(BOTH_SIDES)
    assert check(headwater, Model(style), mask, labelled=F.pad(mask[:, 1:], (0, 1))) == expected


def test_all_padding_may_have_labels(headwater):
    mask = make_mask(BOTH_SIDES)
    assert check(headwater, Model(), mask, labelled=torch.ones_like(mask)) == [True] * 4


def test_a_row_may_have_labels_in_its_padding_alone(headwater):
    mask = make_mask(LEFT)
    assert check(headwater, Model(), mask, labelled=(torch.arange(LENGTH) < 20).expand_as(mask)) == [True] * 4


@pytest.mark.parametrize("style", ["zeros", "least"])
def test_layers_that_take_turns_with_a_window(headwater, style):
    assert check(headwater, Model(style, windows=(9, None, 9)), make_mask(BOTH_SIDES)) == [True] * 6


def test_alibi_counts_from_the_first_token(headwater):
    assert check(headwater, Model("least", alibi=True), make_mask(BOTH_SIDES)) == [True] * 4


@pytest.mark.parametrize("kept", [slice(-8, None), slice(-1, None)], ids=str)
def test_a_loss_on_some_positions(headwater, kept):
    packed = check(headwater, Model(kept=kept), make_mask(LEFT))
    assert len(packed) == 4 and packed[0] and packed[-1]


@pytest.mark.parametrize("kept", [slice(None, -1), slice(None, 39)], ids=str)
def test_a_loss_on_the_first_positions_leaves_the_mask_causal(headwater, kept):
    assert check(headwater, Model("least", alibi=True, kept=kept), make_mask(BOTH_SIDES)) == [True] * 4


def test_two_passes_with_a_padding_each(headwater):
    class Pair(Model):
        def forward(self, x, mask, labels, other):
            return super().forward(x, mask, labels) + super().forward(-x, other, labels)

    x, labels = torch.randn(4, LENGTH, WIDTH), torch.randint(5, (4, LENGTH))
    data = {"x": x, "mask": make_mask(LEFT).long(), "labels": labels, "other": make_mask(BOTH_SIDES).long()}
    assert ["packed" in call for call in compare(headwater, Pair(), data)] == [True] * 8


@pytest.mark.parametrize("hidden", [slice(25, 27), slice(None)], ids=["a hole", "a whole row"])
def test_other_padding_is_a_bias(headwater, hidden):
    mask = make_mask(LEFT)
    mask[2, hidden] = False
    assert check(headwater, Model(), mask) == [False] * 4


@pytest.mark.parametrize("kept", [slice(-8, None), slice(None, 8), slice(-50, None)], ids=str)
def test_padding_on_the_right_stays_packed_under_a_loss_on_one_end(headwater, kept):
    assert check(headwater, Model(kept=kept), make_mask([(0, 40), (0, 5), (0, 36)])) == [True] * 4


@pytest.mark.parametrize(
    "settings", [{"model_type": "llama"}, {"model_type": "mistral", "sliding_window": 32}], ids=str
)
def test_a_collator_that_pads_on_the_left(package, device, settings):
    if device != "cuda":
        pytest.skip("PyTorch's tensors are on a real device")
    sizes = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, vocab_size=50)
    config = transformers.AutoConfig.for_model(**settings, **sizes, num_key_value_heads=2, use_cache=False)
    batches = []
    for mask in map(make_mask, (LEFT, [(0, 40), (0, 20)], BOTH_SIDES)):
        words = torch.randint(50, mask.shape)
        batches.append({"input_ids": words, "attention_mask": mask.long(), "labels": words.where(mask, -100)})
    assert_same_gradients_in_half(transformers.AutoModelForCausalLM.from_config(config), batches)


@pytest.mark.parametrize(("style", "expected"), [("zeros", [True] * 4), ("least", [])])
def test_a_layer_that_needs_all_rows(headwater, style, expected):
    """A mixture of experts does, since it sorts them."""
    model = Model(style)
    model.head.register_forward_pre_hook(lambda _, inputs: inputs[0] - inputs[0].mean((0, 1)))
    assert check(headwater, model, make_mask(BOTH_SIDES)) == expected


@pytest.mark.parametrize("style", ["zeros", "least", "unmasked"])
def test_inference_is_right_in_the_padding_too(headwater, style):
    class Outputs(Model):
        def forward(self, x, mask):
            return self.attend(self.layers[0], x, mask, None)

    model, data = Outputs(style), {"x": torch.randn(4, LENGTH, WIDTH), "mask": make_mask(BOTH_SIDES).long()}
    export(model, data)
    np.savez("data.npz", **{name: value.numpy() for name, value in data.items()})
    headwater(
        "run", "model.onnx", "--inputs", "data.npz", "--device", headwater.device, "--precision", "fp16", "-o", "y.npz"
    )
    (actual,) = np.load("y.npz").values()
    np.testing.assert_allclose(actual, model(**data).detach().numpy(), atol=5e-3)
