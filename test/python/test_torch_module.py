"""headwater.torch.Module, and the backend of torch.compile."""

import copy
import inspect
import os
import pickle
import random
import subprocess
import sys
import warnings
from collections import UserDict
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_models import Net, assert_agrees, assert_close, half_read, regressor, rows

import headwater as hw
from headwater.torch import FallbackWarning, MismatchError, Module, TrainStep, Unsupported, _export
from headwater.torch._onnx.graph import RULES

pytestmark = pytest.mark.usefixtures("package")
SETTINGS = {"scale": 2.0}


@dataclass
class Result:
    loss: torch.Tensor
    parts: dict


def two_heads(net, x, *, pair, name):
    hidden = net.norm(net.first(x)).tanh()
    return Result(hidden.square().mean(), {name: (net.second(hidden) * pair[0] + pair[1], None)})


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


@pytest.fixture
def traces(monkeypatch):
    """Grows by one with each trace."""
    made, export = [], _export.Exporter.export
    monkeypatch.setattr(_export.Exporter, "export", lambda *arguments: made.append(1) or export(*arguments))
    return made


def test_a_module_is_its_model_and_follows_autograd(torch_device):
    torch.manual_seed(0)
    eager = Net(two_heads, first=nn.Linear(4, 8), norm=nn.BatchNorm1d(8), second=nn.Linear(8, 2)).to(torch_device)
    eager.first.bias.requires_grad_(False)
    inner = copy.deepcopy(eager)
    addresses = [weight.data_ptr() for weight in inner.parameters()]
    compiled = Module(inner, strict=True)
    assert compiled.module is inner
    assert inspect.signature(compiled.forward) == inspect.signature(inner.forward)
    assert list(nn.Sequential(compiled).state_dict()) == list(nn.Sequential(eager).state_dict())

    def call(model, count):
        batch = rows(count, count, torch_device)
        return model(batch["x"], pair=[batch["y"], 1.5], name="head")

    # Several passes are pending at once. The last has an output that the first backward pass did not reach.
    for model in compiled, eager:
        first, second, third = (call(model, count) for count in (3, 5, 4))
        (first.loss * 2 + second.loss).backward()
        assert model.second.weight.grad is None
        third.loss.backward(retain_graph=True)
        third.parts["head"][0].sum().backward()
    assert_close(gradients(compiled), gradients(eager))
    assert_close(compiled.state_dict(), eager.state_dict())
    assert [weight.data_ptr() for weight in inner.parameters()] == addresses

    pending = call(compiled, 3)
    with torch.no_grad():
        compiled.first.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pending.loss.backward()

    revived = pickle.loads(pickle.dumps(compiled)).eval()
    eager.load_state_dict(revived.state_dict())
    with torch.inference_mode():
        torch.testing.assert_close(call(revived, 6).parts, call(eager.eval(), 6).parts)


def test_weights_stay_in_their_flat_buffer(torch_device):
    eager = regressor().to(torch_device)
    model, batch = copy.deepcopy(eager), rows(3, device=torch_device)
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    compiled = Module(model, strict=True)
    for _ in range(2):
        assert_agrees(compiled, eager, **batch)
        nn.utils.vector_to_parameters(flat.mul_(-2).clone(), eager.parameters())
    TrainStep(model, torch.optim.SGD(model.parameters(), 0.1), strict=True)(**batch)
    eager.zero_grad()
    eager(**batch).backward()
    torch.optim.SGD(eager.parameters(), 0.1).step()
    torch.testing.assert_close(flat, nn.utils.parameters_to_vector(eager.parameters()))


def test_the_runtime_loads_after_pytorch():
    script = "import torch, headwater.torch as ours; ours.Module(torch.nn.Linear(2, 2), strict=True)(torch.ones(2, 2))"
    environment = os.environ | {"PYTHONPATH": str(Path(hw.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def drops(net, x):
    heads = x[:, None]
    mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device)
    attended = F.scaled_dot_product_attention(heads * 0, heads * 0, heads, mask, dropout_p=0.25)
    return (F.dropout(x + 1, 0.4) if torch.rand([]) >= net.layer_drop else x), attended


def test_dropout_has_its_rate_and_one_mask_for_both_passes(torch_device):
    compiled = Module(Net(drops, layer_drop=0.0), strict=True)
    # With an identity as its values, attention returns its weights.
    x = torch.eye(64, device=torch_device).repeat(8, 1, 1).requires_grad_()
    torch.manual_seed(1)
    (dropped, weights), (later, _) = compiled(x), compiled(x)
    assert (dropped == 0).float().mean().item() == pytest.approx(0.4, abs=0.01)
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert not torch.equal(dropped, later)
    (dropped.sum() + weights.sum()).backward()
    torch.testing.assert_close(x.grad, (dropped != 0) / 0.6 + weights[:, 0].sum(1)[..., None])
    torch.manual_seed(1)
    assert torch.equal(compiled(x)[0], dropped)


def test_recurrent_layers_keep_their_dropout_and_their_shapes(torch_device):
    # Both layers pass their input on.
    stack = nn.RNN(64, 64, 2, "relu", bias=False, dropout=0.3)
    for name, weight in stack.named_parameters():
        (nn.init.eye_ if "_ih_" in name else nn.init.zeros_)(weight)
    model = Net(lambda net, x: (net.stack(x)[0], *net.lstm(x)[1]), stack=stack, lstm=nn.LSTM(64, 4)).to(torch_device)
    torch.manual_seed(0)
    passed, *states = Module(model, strict=True, check=True)(torch.ones(2, 200, 64, device=torch_device))
    assert (passed == 0).float().mean().item() == pytest.approx(0.3, abs=0.01)
    assert [state.shape for state in states] == [(1, 200, 4)] * 2


def scaled(net, x):
    return x * SETTINGS["scale"] * net.factor * net.table + (1 if x.shape[0] > 4 else 0)


def test_no_capture_goes_stale(torch_device, traces, monkeypatch, tmp_path):
    monkeypatch.setenv("HEADWATER_CACHE_DIR", str(tmp_path))
    net, x = Net(scaled, factor=3, table=torch.ones(2, device=torch_device)), torch.randn(3, 2, device=torch_device)
    compiled = Module(net, strict=True)

    def expect(total, x=x):
        torch.testing.assert_close(compiled(x), net(x))
        assert len(traces) == total

    expect(1)
    # What the forward pass does not read may change: another attribute, or a global that is named like one.
    net.steps_so_far = 1
    monkeypatch.setitem(globals(), "factor", 1)
    expect(1, x[:2])
    del net.steps_so_far
    expect(2, x.repeat(2, 1))
    compiled = Module(copy.deepcopy(net), strict=True)
    expect(2)
    compiled = Module(net, strict=True)
    for total, change in enumerate(
        [lambda: setattr(net, "factor", 4), lambda: monkeypatch.setitem(SETTINGS, "scale", 5.0), net.table.neg_], 3
    ):
        expect(total - 1)
        change()
        expect(total)
    for file in tmp_path.glob("captures/*"):
        file.write_bytes(file.read_bytes()[:-9])
    compiled = Module(net, strict=True)
    expect(6)


def test_a_gradient_is_none_only_where_pytorchs_is(torch_device):
    gradients = []
    for model in Module(half_read().to(torch_device), strict=True), half_read().to(torch_device):
        model(**rows(3, device=torch_device))[0].backward()
        gradients.append({name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None})
    assert "dropped.weight" in gradients[1]
    assert_close(*gradients)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return -gradient


class DampedLog(torch.autograd.Function):
    """Gives only NaNs on normal numbers."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(y := x.log().sum() * x)
        return y

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0]


class Clip(torch.autograd.Function):
    """Passes small gradients as they are."""

    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-10, 10)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clamp(-6, 6)

    @staticmethod
    def backward(context, gradient):
        return gradient


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor, None


def seeds_itself(net, x):
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        return x * torch.rand(3)


def assigns_data(net, x):
    y = x * 1
    y.data = y.data.sign()
    return y


def write_through_complex(net, x):
    pairs = torch.stack([x, x], -1)
    torch.view_as_complex(pairs).mul_(2j)
    return pairs


def counts(net, x):
    net.calls += 1
    return x * net.calls


reverse = Reversal.apply
UNSUPPORTED = {
    r"the op aten.i0.default, at .*test_torch_module.py:\d+": lambda net, x: x.i0(),
    r"depends on the elements of a tensor, at .*test_torch_module.py:\d+": lambda net, x: x if x.sum() > 0 else -x,
    "Reversal, whose backward is not the derivative": lambda net, x: Reversal.apply(x),
    "Reversal, whose backward (is not the derivative|cannot be checked)": lambda net, x: reverse(x),
    "DampedLog, whose backward is not the derivative": lambda net, x: DampedLog.apply(x.exp().repeat(9)),
    "Clip, whose backward is not the derivative": lambda net, x: Clip.apply(x),
    "StraightThrough, whose backward is not the derivative": lambda net, x: StraightThrough.apply(x),
    "ScaledGradient, whose backward is not": lambda net, x: ScaledGradient.apply(x, torch.tensor(-1)),
    "seeds PyTorch's random numbers": seeds_itself,
    r"an assignment to Tensor.data, at .*test_torch_module.py:\d+": assigns_data,
    "writing in place to complex numbers": write_through_complex,
    "the op aten.angle": lambda net, x: torch.complex(x, x + 1).angle(),
    "the op aten.i0.default, at": lambda net, x: torch.vmap(torch.i0)(x),
    "changes Net.calls": counts,
    "random numbers from Python": lambda net, x: x * (random.random() < 2),
}


@pytest.mark.parametrize("reason", UNSUPPORTED, ids=range(len(UNSUPPORTED)))
def test_what_cannot_be_compiled_runs_in_pytorch(reason, monkeypatch):
    eager, x = Net(UNSUPPORTED[reason], calls=0), torch.randn(3, requires_grad=True)
    compiled = Module(copy.deepcopy(eager))
    with pytest.warns(FallbackWarning, match=reason):
        assert_agrees(compiled, eager, x)
    with warnings.catch_warnings(action="error"):
        assert_agrees(compiled, eager, x)
    monkeypatch.setenv("HEADWATER_STRICT", "1")
    with pytest.raises(Unsupported, match=reason):
        compiled(x)


@pytest.mark.sweep
def test_a_gradient_penalty_falls_back(torch_device):
    eager = regressor().to(torch_device)
    compiled = Module(copy.deepcopy(eager))
    with pytest.warns(FallbackWarning, match="create_graph"):
        for model in compiled, eager:
            batch = rows(3, device=torch_device)
            (slope,) = torch.autograd.grad(
                model(batch["x"].requires_grad_(), batch["y"]), batch["x"], create_graph=True
            )
            slope.square().sum().backward()
    assert_close(gradients(compiled), gradients(eager))


@pytest.mark.sweep
def test_the_check_finds_a_wrong_gradient(torch_device, monkeypatch):
    monkeypatch.setenv("HEADWATER_CACHE_DIR", "")
    Module(regressor(nn.Dropout()).to(torch_device), check=True, strict=True)(**rows(3, device=torch_device))
    monkeypatch.setitem(RULES, "tanh", lambda g, x: x("Tanh").detach() + (x - x.detach()))
    with pytest.raises(MismatchError, match=r"the gradient of layers\.0\.weight differs"):
        Module(regressor().to(torch_device), check=True)(**rows(3, device=torch_device))


@pytest.mark.sweep
def test_a_bad_index_names_its_module(torch_device):
    compiled = Module(nn.Sequential(nn.Embedding(5, 2)).to(torch_device), strict=True)
    with pytest.raises(hw.Error, match="out of range in node /0/Gather"):
        compiled(torch.tensor([1, 7], device=torch_device)).sum().backward()


@pytest.mark.parametrize("option", ["scale_grad_by_freq", "sparse"])
def test_an_embeddings_options_reach_its_gradient(option, torch_device):
    eager, ids = nn.Embedding(6, 3, 2, **{option: True}).to(torch_device), torch.tensor([[1, 1, 2], [3, 1, 5]])
    compiled = Module(copy.deepcopy(eager), strict=True)
    for model in compiled, eager:
        model(ids.to(torch_device)).sin().sum().backward()
    torch.testing.assert_close(compiled.weight.grad, eager.weight.grad.to_dense())


class Attend(torch.autograd.Function):
    """Its backward method is exact, but cancels large terms."""

    @staticmethod
    def forward(context, query, key, value):
        result = (query @ key.T).softmax(-1) @ value
        context.save_for_backward(query, key, value, result, (query @ key.T).logsumexp(-1, keepdim=True))
        return result

    @staticmethod
    def backward(context, gradient):
        query, key, value, result, total = context.saved_tensors
        weights = (query @ key.T - total).exp()
        scores = weights * (gradient @ value.T - (gradient * result).sum(-1, keepdim=True))
        return scores @ key, scores.T @ query, weights.T @ gradient


def test_a_function_with_a_true_derivative_is_compiled():
    torch.manual_seed(0)
    net, x = Net(lambda net, x: Attend.apply(x, x.cos(), x.sin())), torch.randn(12, 16, requires_grad=True)
    assert_agrees(Module(net, strict=True), net, x)


def in_part_exact(net, x):
    rough = net.layer(x)
    with torch.autocast(x.device.type, enabled=False):
        heads = net.layer(x.cos())[None, None]
        return rough.float(), F.scaled_dot_product_attention(heads, heads, heads)


def test_a_region_without_autocast_stays_in_float32(torch_device):
    torch.manual_seed(0)
    model, x = Net(in_part_exact, layer=nn.Linear(8, 8)).to(torch_device), torch.randn(5, 8, device=torch_device)
    with torch.autocast(torch_device, torch.bfloat16):
        rough, exact = Module(model, strict=True)(x)
    assert torch.equal(rough, rough.bfloat16().float())
    torch.testing.assert_close(exact, model(x)[1])


@dataclass(frozen=True, slots=True)
class Batch:
    fields: UserDict
    scale: float


def test_dataclasses_and_dictionaries_of_other_classes_are_arguments(torch_device):
    eager = Net(lambda net, batch: net.inner(**batch.fields) * batch.scale, inner=regressor()).to(torch_device)
    compiled = Module(copy.deepcopy(eager), strict=True)
    for count, scale in (3, 2.0), (4, 2.0), (4, 3.0):
        assert_agrees(compiled, eager, Batch(UserDict(rows(count, device=torch_device)), scale))


def test_an_input_that_needs_a_gradient_may_be_written(torch_device):
    eager = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4)).to(torch_device)
    found = []
    for model in Module(copy.deepcopy(eager), strict=True), eager:
        x = rows(3, device=torch_device)["x"].requires_grad_()
        hidden = x * 2
        (model(hidden) * hidden).sum().backward()
        found.append(gradients(model) | {"x": x.grad, "hidden": hidden.detach()})
    assert_close(*found)


def broken(net, x):
    hidden = net.norm(net.first(x))
    torch._dynamo.graph_break()
    return net.second(hidden.view(x.shape[0], 2, 4).flatten(1)) * (2 if hidden.sum() > 1e9 else 1)


def test_the_backend_leaves_a_graph_without_tensors_alone():
    """LayerDrop makes one, before it branches."""
    draw = torch.compile(lambda: torch.rand([]), backend="headwater", options={"strict": True})
    torch.manual_seed(0)
    expected = torch.rand([])
    torch.manual_seed(0)
    assert draw() == expected


def test_the_backend_serves_graph_breaks(torch_device, traces, monkeypatch):
    monkeypatch.setenv("HEADWATER_CACHE_DIR", "")
    torch.manual_seed(0)
    # Before a norm, a bias's gradient would be nothing but rounding.
    eager = Net(broken, first=nn.Linear(4, 8, bias=False), norm=nn.BatchNorm1d(8), second=nn.Linear(8, 2)).to(
        torch_device
    )
    compiled = copy.deepcopy(eager)
    compiled.compile(backend="headwater", dynamic=True, options={"strict": True})
    counts = []
    for count in 3, 5:
        assert_agrees(compiled, eager, rows(count, device=torch_device)["x"])
        counts.append(len(traces))
    assert counts[0] == counts[1] >= 2
