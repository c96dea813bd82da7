"""What a PyTorch model keeps or reaches beside its own parameters, against eager PyTorch."""

import collections
import copy
import dataclasses
import functools
import warnings

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.nn.utils import prune
from torch_models import Net, assert_agrees, assert_close, rows

import headwater as hw
from headwater.torch import FallbackWarning, FusedAdam, Module, TrainStep, _export

pytestmark = pytest.mark.usefixtures("package")


def layer():
    torch.manual_seed(0)
    return nn.Linear(4, 4)


def fit(model, compiled, device, extra=lambda: 0, steps=3):
    """The losses of a few steps, and all that the model holds after them."""
    optimizer, seen = optim.SGD(model.parameters(), 0.1), {}
    for step in range(steps):
        optimizer.zero_grad()
        loss = compiled(rows(5, step, device)["x"]).square().mean() + extra()
        loss.backward()
        optimizer.step()
        seen[step] = loss.detach()
    return seen | model.state_dict()


def with_buffers(net, **buffers):
    for name, buffer in buffers.items():
        net.register_buffer(name, buffer)
    return net


# What a forward pass leaves behind.


def averages(net, x):
    hidden, old = net.layer(x), net.mean
    net.count = net.count + 1
    net.mean, net.earlier = net.mean + (hidden.data.mean(0) - net.mean) / net.count, net.mean
    return hidden * old + net.mean - net.earlier


@functools.cache
def triangle(device):
    return torch.ones(4, 4, device=device).tril()


def caches(net, x):
    if net.mask is None:
        net.mask, net.size = x.new_ones(4, 4).triu(), 4
    if "ramp" not in net.tables:
        net.tables["ramp"] = torch.arange(4).type_as(x)
    return net.layer(x) @ net.mask @ triangle(x.device) + net.tables["ramp"]


def grows(net, x):
    if x.shape[0] > net.length:
        net.length, net.ramp = x.shape[0], torch.arange(x.shape[0], device=x.device)[:, None].cos()
    net.grid, net.skips = (2, 2), []
    net.skips.append(x)
    return net.layer(net.skips.pop()) * net.ramp[: x.shape[0]]


def pruned():
    return prune.l1_unstructured(nn.utils.spectral_norm(layer(), "weight"), "bias", 0.5)


COMPILED = {
    "assigned_buffers": lambda: with_buffers(
        Net(averages, layer=layer()), count=torch.zeros(()), mean=torch.ones(4), earlier=torch.zeros(4)
    ),
    "caches": lambda: Net(caches, layer=layer(), mask=None, tables={}),
    "growing_cache": lambda: Net(grows, layer=layer(), length=0, ramp=None, grid=(2, 2), skips=[]),
    "derived_weights": pruned,
}


@pytest.mark.parametrize("name", COMPILED)
def test_buffers_and_caches_are_compiled(name, torch_device, monkeypatch):
    monkeypatch.setenv("HEADWATER_CACHE_DIR", "")
    triangle.cache_clear()
    model, eager = (COMPILED[name]().to(torch_device) for _ in range(2))
    assert_close(fit(model, Module(model, strict=True), torch_device), fit(eager, eager, torch_device))
    # The trace has left nothing of its own in the model.
    assert_close(fit(model, model, torch_device), fit(eager, eager, torch_device))


def keeps_a_loss(net, x):
    net.extra = net.layer(x).abs().mean()
    return net.layer(x)


def keeps_its_state(net, x):
    hidden = net.layer(x if net.state is None else x + net.state)
    net.state = hidden.detach()
    return hidden


def keeps_its_noise(net, x):
    if net.state is None:
        net.state = torch.rand(4, device=x.device) * 0 + 2
    return net.layer(x) * net.state


def fills_a_view(net, x):
    if net.state is None:
        net.state = x.new_zeros(2, 4)
        net.state[0].copy_(x[0])
    return net.layer(x) * net.state.sum(0)


def starts_its_mean_at_zero(net, x):
    net.state = x.new_zeros(4) if net.state is None else (net.state + x.mean(0)) / 2
    return net.layer(x - net.state)


def decays_in_place(net, x):
    if net.state is None:
        net.state = x.new_ones(4)
    return net.layer(x * net.state.mul_(0.5).clone())


def counts_in_a_dictionary(net, x):
    net.counts["calls"] += 1
    return net.layer(x) * net.counts["calls"]


def starts_from_its_data(net, x):
    if not net.is_ready:
        net.shift.copy_(x.mean(0))
        net.is_ready = True
    return net.layer(x - net.shift)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (keeps_a_loss, "extra"),
        (keeps_its_state, "state"),
        (keeps_its_noise, "state"),
        (fills_a_view, "state"),
        (starts_its_mean_at_zero, "state"),
        (decays_in_place, "state"),
        (counts_in_a_dictionary, "counts"),
        (starts_from_its_data, "is_ready"),
    ],
)
def test_other_changes_run_in_pytorch(function, name, torch_device):
    model, eager = (
        with_buffers(
            Net(function, layer=layer(), state=None, counts={"calls": 0}, is_ready=False), shift=torch.zeros(4)
        ).to(torch_device)
        for _ in range(2)
    )
    with pytest.warns(FallbackWarning, match=f"changes Net.{name}"):
        actual = fit(model, Module(model), torch_device, lambda: getattr(model, "extra", 0))
    assert_close(actual, fit(eager, eager, torch_device, lambda: getattr(eager, "extra", 0)))


def test_an_assignment_leaves_the_old_buffer_alone(torch_device):
    def adds(net, x):
        net.total = net.total + x
        return net.total * 2

    start, x = torch.zeros(4, device=torch_device), torch.ones(4, device=torch_device)
    compiled = Module(with_buffers(Net(adds), total=start), strict=True)
    for _ in range(2):
        compiled.total = start
        assert [compiled(x)[0] for _ in range(2)] == [2, 4]
    assert not start.any()


def test_a_batch_without_rows_leaves_the_statistics_alone(torch_device):
    eager, x = nn.BatchNorm1d(4).to(torch_device), torch.ones(0, 4, device=torch_device)
    compiled = Module(copy.deepcopy(eager), strict=True)
    for model in compiled, eager:
        model(x)
    assert_close(compiled.state_dict(), eager.state_dict())


def draws(net, x):
    return x * net.state.random()


def counts_in_an_array(net, x):
    net.state[0] += 1
    return x * float(net.state[0])


@pytest.mark.parametrize(("function", "state"), [(draws, np.random.default_rng(0)), (counts_in_an_array, np.zeros(1))])
def test_state_in_numpy_runs_in_pytorch(function, state):
    eager, x = Net(function, state=copy.deepcopy(state)), torch.ones(1)
    compiled = Module(copy.deepcopy(eager))
    with pytest.warns(FallbackWarning, match="NumPy|ndarray"):
        assert [compiled(x) for _ in range(3)] == [eager(x) for _ in range(3)]


@pytest.mark.filterwarnings("ignore::headwater.torch.FallbackWarning")
def test_a_hook_collects_real_results_for_as_long_as_it_lasts(monkeypatch):
    traces, export = [], _export.Exporter.export
    monkeypatch.setattr(_export.Exporter, "export", lambda *arguments: traces.append(1) or export(*arguments))
    model, results, x = layer(), [], rows(3)["x"]
    hook = model.register_forward_hook(lambda _, inputs, result: results.append(result))
    compiled = Module(model)
    for _ in range(6):
        compiled(x)
    hook.remove()
    torch.testing.assert_close(results, [model(x)] * 6)
    assert len(traces) == 3
    later = [compiled(x) for _ in range(16)]
    assert later[-1].grad_fn.name() == "HeadwaterFunctionBackward"


# What it reads.


@dataclasses.dataclass(slots=True)
class Slots:
    factor: float = 2


def configured(net, x):
    return x * net.slots.factor * sum(net.queue) * len(net.names) * float(net.array[0]) * net.settings["factor"]


def test_each_kind_of_setting_is_watched():
    settings, x = {"factor": 2}, torch.ones(3)
    net = Net(configured, slots=Slots(), queue=collections.deque([1]), names={"a"}, array=np.ones(1), settings=settings)
    compiled, factor = Module(net, strict=True), 4
    for change in (
        lambda: setattr(net.slots, "factor", 4),
        lambda: net.queue.append(1),
        lambda: net.names.add("b"),
        lambda: net.array.fill(2),
        lambda: settings.update(factor=4),
        lambda: None,
    ):
        assert compiled(x)[0] == factor
        change()
        factor *= 2
    with nn.modules.module.register_module_forward_hook(lambda part, _, y: -y if part is net else y):
        assert compiled(x)[0] == -factor / 2


def test_parameters_outside_the_model_are_weights(torch_device):
    def train(is_compiled):
        model, teacher = layer().to(torch_device), nn.BatchNorm1d(4).to(torch_device).requires_grad_(False).eval()
        temperature, own = nn.Parameter(torch.ones((), device=torch_device)), model.weight

        def loss(result, x):
            return F.mse_loss(result * temperature, teacher(x).tanh()) + own.square().sum()

        optimizer = optim.AdamW([*model.parameters(), temperature], 0.1)
        step = TrainStep(model, optimizer, loss=loss, strict=True)
        for seed in range(3):
            x = rows(5, seed, torch_device)["x"]
            if is_compiled:
                step(x, x)
            else:
                optimizer.zero_grad()
                loss(model(x), x).backward()
                optimizer.step()
            for tensor in teacher.weight, teacher.running_mean:
                tensor.data.lerp_(model.bias.data, 0.5)
        return model.state_dict() | {"temperature": temperature.detach()}

    assert_close(train(True), train(False))


def test_a_tensor_that_is_given_twice_is_one(torch_device):
    eager = Net(lambda net, x, y: net.layer(x) * (2 if x is y else y), layer=layer()).to(torch_device)
    compiled, x = Module(copy.deepcopy(eager), strict=True), rows(3, device=torch_device)["x"].requires_grad_()
    for y in x, x.detach().cos().requires_grad_():
        assert_agrees(compiled, eager, x, y)


def test_a_module_passes_on_what_is_done_to_it():
    model = nn.BatchNorm1d(4)
    compiled = Module(model)
    compiled.apply(lambda part: part.eval() if isinstance(part, nn.BatchNorm1d) else None)
    compiled.label = "new"
    assert (model.training, compiled.training, model.label) == (False, False, "new")


# Between the two passes.


def test_a_buffer_may_change_before_the_backward_pass_and_a_weight_may_not(torch_device):
    net = Net(lambda net, x: net.frozen(net.layer(x) @ net.queue.clone()), layer=layer(), frozen=layer())
    eager = with_buffers(net, queue=torch.randn(4, 4)).to(torch_device)
    eager.frozen.requires_grad_(False)
    compiled, x = Module(copy.deepcopy(eager), strict=True), rows(3, device=torch_device)["x"]
    for model in compiled, eager:
        result = model(x)
        model.queue.neg_()
        result.sum().backward()
    torch.testing.assert_close((compiled.layer.bias.grad, compiled.queue), (eager.layer.bias.grad, eager.queue))

    result = compiled(x)
    compiled.frozen.bias.neg_()
    result.sum().backward(retain_graph=True)
    compiled.frozen.weight.neg_()
    with pytest.raises(hw.Error, match=r"needs frozen\.weight, which has been modified"):
        result.sum().backward()


def test_a_graph_of_the_backward_pass_counts_each_path_once(torch_device):
    eager = nn.Sequential(layer(), nn.BatchNorm1d(4), nn.Tanh()).to(torch_device)
    compiled, found = Module(copy.deepcopy(eager)), []
    with pytest.warns(FallbackWarning, match="create_graph"):
        for model in compiled, eager:
            weights = dict(model.named_parameters())
            loss = model(model(rows(6, device=torch_device)["x"])).exp().sum()
            slopes = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
            bends = torch.autograd.grad(sum(slope.square().sum() for slope in slopes), list(weights.values()))
            found.append([dict(zip(weights, slopes)), dict(zip(weights, bends)), dict(model.named_buffers())])
    for actual, expected in zip(*found):
        assert_close(actual, expected, 1e-3)


def two_results(net, x):
    hidden = net.norm(x * net.scale)
    return hidden.tanh(), hidden.exp()


def test_the_backend_repeats_a_pass_that_updates_statistics(torch_device):
    eager = Net(two_results, norm=nn.BatchNorm1d(4), scale=3).to(torch_device)
    compiled = copy.deepcopy(eager)
    compiled.compile(backend="headwater", options={"strict": True})
    assert_agrees(compiled, eager, rows(5, device=torch_device)["x"])


# Optimizers.


def test_a_fused_optimizer_finds_the_strides_that_its_moments_have(torch_device):
    torch.manual_seed(0)
    eager = nn.Conv2d(3, 4, 2).to(torch_device, memory_format=torch.channels_last)
    model, x = copy.deepcopy(eager), torch.randn(2, 3, 5, 5, device=torch_device)
    for first, later in (model, Module(model, strict=True)), (eager, eager):
        optimizer = FusedAdam(first.parameters(), 0.1)
        for run in first, later, later:
            optimizer.zero_grad()
            with torch.backends.cudnn.flags(allow_tf32=False):
                run(x).sin().sum().backward()
            optimizer.step()
    assert_close(model.state_dict(), eager.state_dict(), 1e-3)


def share_memory(model, optimizer):
    model[1].weight.data = model[0].weight.data


def replace_step(model, optimizer):
    step = optimizer.step
    optimizer.step = lambda: (step(), model[0].weight.data.clamp_(-0.1, 0.1))


def look_up_sparsely(model, optimizer):
    model[0] = Net(lambda net, x: net.table((x[:, 0] > 0).long()), table=nn.Embedding(5, 4, sparse=True))
    return optim.SparseAdam(model[0].to(model[1].weight.device).parameters(), 0.1)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (share_memory, "share their memory"),
        (replace_step, "`step` has been replaced"),
        (look_up_sparsely, "sparse gradient"),
    ],
)
def test_an_update_with_more_to_it_runs_in_pytorch(change, reason, torch_device):
    states, x = [], rows(5, device=torch_device)["x"]
    for is_compiled in True, False:
        model = nn.Sequential(layer(), layer()).to(torch_device)
        optimizer = optim.SGD(model.parameters(), 0.1, foreach=False)
        optimizer = change(model, optimizer) or optimizer
        step = TrainStep(model, optimizer, loss=F.mse_loss)
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(2):
                if is_compiled:
                    step(x, x)
                else:
                    optimizer.zero_grad()
                    F.mse_loss(model(x), x).backward()
                    optimizer.step()
        assert any(reason in str(warning.message) for warning in caught) == is_compiled
        states.append(model.state_dict())
    assert_close(*states)
