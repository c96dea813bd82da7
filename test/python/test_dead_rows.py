"""Rows that packing leaves out do no harm, in models that look at them before they mask them."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn


def attend(model, x, mask, fill):
    """A second mask, which the model computes, may hide all the real keys of a row."""
    query, key, value = (part.unflatten(-1, (2, 4)).transpose(1, 2) for part in model.mix(x).chunk(3, -1))
    gate = (x @ model.mix.weight[0] < 0)[:, None, None] * fill
    scores = query @ key.transpose(2, 3) + (1 - mask[:, None, None].float()) * -1e4 + gate
    return model.body((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))[:, 1:].square().sum(-1)


def after_each(y, measure):
    return measure(y[:, 1:], y[:, :-1])


TERMS = {
    "length": lambda model, x, mask: after_each(model.body(x), lambda a, b: (a - b).square().sum(-1).sqrt()),
    "angle": lambda model, x, mask: after_each(model.body(x), lambda a, b: F.cosine_similarity(a, b, -1).acos()),
    "logarithms": lambda model, x, mask: after_each(model.body(x), lambda a, b: (a - b).abs().log().sum(-1)),
    "quotient": lambda model, x, mask: after_each(model.body(x), lambda a, b: 1 / (a - b).abs().sum(-1)),
    "bare_norm": lambda model, x, mask: after_each(model.body(x), lambda a, b: F.layer_norm(a - b, [8], eps=0)[..., 0]),
    "hard_gate": lambda model, x, mask: attend(model, x, mask, -1e9),
    "mild_gate": lambda model, x, mask: attend(model, x, mask, -1e4),
}


class Model(nn.Module):
    def __init__(self, term):
        super().__init__()
        self.body, self.mix = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8)), nn.Linear(8, 24)
        self.term = term

    def forward(self, x, mask):
        return (self.term(self, x, mask) * mask[:, 1:]).sum() / mask[:, 1:].sum()


@pytest.mark.parametrize("term", TERMS)
def test_the_loss_and_gradient_are_pytorchs(headwater, device, term):
    torch.manual_seed(0)
    model, x = Model(TERMS[term]).double(), torch.randn(16, 10, 8, dtype=torch.float64)
    mask = (torch.arange(10) < 2 + torch.arange(16)[:, None] % 5).long()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x, mask), "model.onnx", input_names=["x", "mask"], dynamo=False)
    loss = model(x, mask)
    loss.backward()
    expected = [loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 1e9).item()]
    (step,) = headwater.train("model.onnx", {"x": x.numpy(), "mask": mask.numpy()}, "--batch-size", 16).log
    assert [step["loss"], step["grad_norm"]] == pytest.approx(expected, rel=1e-5)
