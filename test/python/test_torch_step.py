"""headwater.torch.TrainStep and the optimizers, against loops in eager PyTorch."""

import contextlib
import copy
import math
import warnings

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from torch_models import Net, assert_close, half_read, regressor, rows

from headwater import OutOfMemoryError
from headwater.torch import AdamWMode, FallbackWarning, FP16Optimizer, FusedAdam, TrainStep

pytestmark = pytest.mark.usefixtures("package")


def groups(model):
    matrices, vectors = ([weight for weight in model.parameters() if weight.ndim == rank] for rank in (2, 1))
    return [dict(params=matrices, weight_decay=0.1), dict(params=vectors, weight_decay=0.0)]


def eager_step(model, optimizer, batches, clip_norm=math.inf):
    optimizer.zero_grad()
    losses = [model(**batch) for batch in batches]
    (sum(losses) / len(losses)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
    optimizer.step()
    return [loss.item() for loss in losses]


def case(name, make, accumulate=1, sweep=True):
    return pytest.param(make, accumulate, id=name, marks=[pytest.mark.sweep] * sweep)


@pytest.mark.parametrize(
    ("make", "accumulate"),
    [
        case("adamw", lambda weights: optim.AdamW(weights, betas=(0.8, 0.99), eps=1e-4), sweep=False),
        case("nesterov", lambda weights: optim.SGD(weights, momentum=0.9, nesterov=True), 2, sweep=False),
        case("adam", lambda weights: optim.Adam(weights, fused=True), 3),
        case("momentum", lambda weights: optim.SGD(weights, momentum=0.9)),
        case("fused", lambda weights: FusedAdam(weights, eps=1e-3)),
        case("rmsprop", lambda weights: optim.RMSprop(weights, momentum=0.9), 2),
    ],
)
def test_steps_follow_pytorch(make, accumulate, torch_device):
    eager = regressor(nn.Tanh(), nn.BatchNorm1d(8)).to(torch_device)
    model = copy.deepcopy(eager)
    optimizers = [make(groups(each)) for each in (model, eager)]
    # This schedule changes the momentum too.
    schedulers = [optim.lr_scheduler.OneCycleLR(each, [0.02, 0.05], total_steps=12) for each in optimizers]
    step = TrainStep(model, optimizers[0], schedulers[0], clip_norm=0.5, accumulate=accumulate)
    is_compiled = not isinstance(optimizers[0], optim.RMSprop)
    with contextlib.nullcontext() if is_compiled else pytest.warns(FallbackWarning, match="the optimizer RMSprop"):
        for index in range(10):
            batches = [rows(6 + (index + part) % 3, 10 * index + part, torch_device) for part in range(accumulate)]
            expected = eager_step(eager, optimizers[1], batches, 0.5)
            schedulers[1].step()
            if index == 6:
                # The optimizer's own step and the compiled one share their state.
                eager_step(model, optimizers[0], batches, 0.5)
                schedulers[0].step()
                continue
            assert [step(batch).item() for batch in batches] == pytest.approx(expected, rel=1e-4)
            if index == 3:
                optimizers[0].load_state_dict(copy.deepcopy(optimizers[1].state_dict()))
    assert_close(model.state_dict(), eager.state_dict())

    before = copy.deepcopy((model.state_dict(), optimizers[0].state_dict()["state"]))
    for _ in range(accumulate):
        step(batches[0] | {"y": batches[0]["y"] * math.nan})
    torch.testing.assert_close(dict(model.named_parameters()), {n: before[0][n] for n, _ in model.named_parameters()})
    torch.testing.assert_close(optimizers[0].state_dict()["state"], before[1], rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.sweep)])
def test_working_copies_follow_the_weights(precision, torch_device):
    model, batch = regressor().layers.to(torch_device), rows(16, device=torch_device)
    step = TrainStep(model, optim.SGD(model.parameters(), 0.1), loss=nn.MSELoss(), precision=precision, strict=True)
    for change in None, None, lambda: model[2].weight.mul_(-3), lambda: (model[0].weight.data.neg_(), step.refresh()):
        with torch.no_grad():
            if change:
                change()
            expected = nn.functional.mse_loss(model(batch["x"]), batch["y"]).item()
        assert step(batch["x"], batch["y"]).item() == pytest.approx(expected, rel=0.02)


def test_a_buffer_may_come_from_inference_mode(torch_device):
    eager = Net(lambda net, x, y: net.inner(x + net.table, y), inner=regressor()).to(torch_device)
    model, batch = copy.deepcopy(eager), rows(3, device=torch_device)
    step = TrainStep(model, optim.SGD(model.parameters(), 0.1), strict=True)
    with torch.inference_mode():
        for each in eager, model:
            each.register_buffer("table", torch.ones(4, device=torch_device))
    for _ in range(2):
        expected = eager_step(eager, optim.SGD(eager.parameters(), 0.1), [batch])
        assert [step(batch).item()] == pytest.approx(expected, rel=1e-4)


@pytest.mark.sweep
def test_an_accumulation_can_end_in_pytorch(torch_device):
    eager, batches = regressor().to(torch_device), [rows(count, device=torch_device) for count in (4, 1)]
    inner = eager.function
    eager.function = lambda net, x, y: inner(net, x.i0() if len(x) == 1 else x, y)
    model = copy.deepcopy(eager)
    step, optimizer = (
        TrainStep(model, optim.SGD(model.parameters(), 0.1), accumulate=2),
        optim.SGD(eager.parameters(), 0.1),
    )
    with pytest.warns(FallbackWarning, match="i0"):
        for order in batches, batches[::-1], batches[:1] * 2:
            assert [step(**batch).item() for batch in order] == pytest.approx(
                eager_step(eager, optimizer, order), rel=1e-5
            )
    assert_close(model.state_dict(), eager.state_dict())


def checkpointed(net, x, y):
    for layer in net.layers:
        x = checkpoint(layer, x, use_reentrant=False)
    return nn.functional.mse_loss(x[:, :2], y)


def test_a_budget_takes_the_place_of_checkpoints(torch_device):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(4, 128), nn.GELU(), nn.Linear(128, 4)) for _ in range(4))
    eager = Net(checkpointed, layers=nn.ModuleList(blocks)).to(torch_device)
    # On a GPU, a budget sets 40 MiB aside for the libraries, whether they use it or not.
    scale, reserve = (1, 0) if torch_device == "cpu" else (16, 40)
    budget = (12 * scale + reserve) * 2**20

    def train(batches, **options):
        model = copy.deepcopy(eager)
        step = TrainStep(model, optim.SGD(model.parameters(), 0.1), strict=True, **options)
        losses = [step(batch).item() for batch in batches]
        return losses, sum(program.runtime.count("peak_bytes") for program in step._programs)

    batches = [rows(count * scale, device=torch_device) for count in (100, 4096, 4000)]
    with pytest.warns(UserWarning, match="gradient checkpointing saves no memory"):
        _, plain_peak = train(batches)
    losses, peak = train(batches, memory_budget=budget)
    assert peak <= budget < plain_peak
    with pytest.raises(OutOfMemoryError, match="the least possible is"):
        train(batches, memory_budget="1KiB")
    with pytest.raises(ValueError, match="expected a size"):
        train(batches, memory_budget="ample")
    optimizer = optim.SGD(eager.parameters(), 0.1)
    assert losses == pytest.approx([eager_step(eager, optimizer, [batch])[0] for batch in batches], rel=1e-4)


def test_a_budget_follows_a_batch_with_more_labels():
    def predicts(net, ids, labels):
        hidden = net.blocks(net.embedding(ids))
        return nn.functional.cross_entropy(net.head(hidden).flatten(0, 1), labels.flatten())

    torch.manual_seed(0)
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 256), nn.GELU(), nn.Linear(256, 8)) for _ in range(4)))
    eager = Net(predicts, embedding=nn.Embedding(50, 8), blocks=blocks, head=nn.Linear(8, 50))
    full = dict(ids=torch.randint(50, (32, 128)), labels=torch.randint(50, (32, 128)))
    batches = [full | dict(labels=full["labels"].where(torch.arange(128) < 4, -100)), full, full]
    optimizer = optim.SGD((model := copy.deepcopy(eager)).parameters(), 0.1)
    step = TrainStep(model, optimizer, memory_budget="20MiB", strict=True)
    with pytest.warns(UserWarning, match="over its memory budget of 20MiB; it is now fitted"):
        losses = [step(batch).item() for batch in batches]
    assert sum(program.runtime.count("peak_bytes") for program in step._programs) <= 20 * 2**20
    optimizer = optim.SGD(eager.parameters(), 0.1)
    assert losses == pytest.approx([eager_step(eager, optimizer, [batch])[0] for batch in batches], rel=1e-4)

    step = TrainStep(model, optim.SGD(model.parameters(), 0.1), memory_budget="4MiB", strict=True)
    with pytest.warns(UserWarning, match="for that batch, .* the least possible is") as caught:
        for batch in batches:
            step(batch)
    assert len(caught) == 1


def test_a_budget_that_is_set_later_leaves_one_program():
    model = regressor()
    step = TrainStep(model, optim.SGD(model.parameters(), 0.1), strict=True)
    for count in 1, 3:
        step(rows(count))
    programs = []
    for count in 5, 4:
        step.memory_budget = "10MiB"
        step(rows(count))
        programs.append(list(step._programs))
    assert len(programs[0]) == 1
    assert programs[1] == programs[0]


def test_a_fallback_says_that_it_keeps_no_budget():
    model = regressor()
    with pytest.warns(FallbackWarning, match="Adagrad|the memory budget is ignored") as caught:
        TrainStep(model, optim.Adagrad(model.parameters()), memory_budget="1GiB")(rows(3))
    assert any("budget" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("mode", AdamWMode)
@pytest.mark.parametrize("corrects", [True, False])
def test_fused_adam_follows_its_formula(mode, corrects):
    weight = torch.randn(5, dtype=torch.float64, requires_grad=True)
    optimizer = FusedAdam([weight], 0.1, corrects, eps=0.01, adam_w_mode=mode, weight_decay=0.3)
    w, mean, variance = weight.detach().clone(), 0, 0
    for count in 1, 2, 3:
        weight.grad = torch.randn_like(w)
        g = weight.grad + 0.3 * w * (mode == AdamWMode.ADAM_L2_REGULARIZATION)
        optimizer.step()
        mean, variance = 0.9 * mean + 0.1 * g, 0.999 * variance + 0.001 * g * g
        first, second = (1 - beta**count * corrects for beta in (0.9, 0.999))
        if mode == AdamWMode.ADAMW_TRANSFORMERS:
            w = (w - 0.1 * second**0.5 / first * mean / (variance.sqrt() + 0.01)) * 0.97
        else:
            w = w * (0.97 if mode else 1) - 0.1 / first * mean / ((variance / second).sqrt() + 0.01)
    torch.testing.assert_close(weight.detach(), w)


def test_fp16_optimizer_keeps_small_updates_and_skips_overflows():
    weight = nn.Parameter(torch.ones(2, dtype=torch.float16))
    optimizer = FP16Optimizer(optim.SGD([weight], 1e-4))
    skipped = []
    for _ in range(21):
        optimizer.zero_grad()
        optimizer.backward(weight.sum())
        optimizer.step()
        skipped.append(optimizer.overflow)
    assert skipped == [True] + [False] * 20
    assert optimizer.state_dict()["loss_scale"] == 32768
    assert torch.equal(weight, torch.full((2,), 1 - 20e-4).half())


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_weight_decays_if_its_gradient_is_zero_but_not_if_it_has_none(accumulate, torch_device):
    eager = Net(lambda net, **batch: net.inner(**batch)[0], inner=half_read()).to(torch_device)
    model, batch = copy.deepcopy(eager), rows(3, device=torch_device)
    ours, theirs = (optim.AdamW(each.parameters(), 0.1, weight_decay=0.5) for each in (model, eager))
    step = TrainStep(model, ours, accumulate=accumulate, strict=True)
    for _ in range(accumulate):
        step(**batch)
    eager_step(eager, theirs, [batch])
    assert_close(model.state_dict(), eager.state_dict())
    keys = [{index: set(state) for index, state in each.state_dict()["state"].items()} for each in (ours, theirs)]
    assert keys[0] == keys[1]


@pytest.mark.parametrize("make", [optim.AdamW, FusedAdam])
def test_a_fallback_finds_no_state_that_is_half_made(make, torch_device):
    def chooses(net, x, y, head):
        return nn.functional.mse_loss(net.heads[head](x), y)

    eager = Net(chooses, heads=nn.ModuleList(nn.Linear(4, 2) for _ in range(2))).to(torch_device)
    model, batches = copy.deepcopy(eager), [rows(3, head, torch_device) | dict(head=head) for head in (0, 1)]
    step, optimizer = TrainStep(model, make(model.parameters(), 0.1), accumulate=2), make(eager.parameters(), 0.1)
    with pytest.warns(FallbackWarning, match="train different parameters"):
        for batch in batches * 2:
            step(**batch)
    for _ in range(2):
        eager_step(eager, optimizer, batches)
    assert_close(model.state_dict(), eager.state_dict())


@pytest.mark.filterwarnings("ignore::headwater.torch.FallbackWarning")
@pytest.mark.parametrize("make", [optim.SGD, optim.Adagrad])
def test_a_batch_without_labels_costs_the_others_nothing(make, torch_device):
    def classifies(net, x, y):
        return nn.functional.cross_entropy(net.layers(x), y) + net.layers(x).square().mean()

    eager = Net(classifies, layers=regressor().layers).to(torch_device)
    model, x = copy.deepcopy(eager), rows(3, device=torch_device)["x"]
    batches = [dict(x=x + index, y=torch.full((3,), y, device=torch_device)) for index, y in enumerate([1, -100])]
    step = TrainStep(model, make(model.parameters(), 0.1), accumulate=2)
    expected = eager_step(eager, make(eager.parameters(), 0.1), batches)
    assert [step(**batch).item() for batch in batches] == pytest.approx(expected, rel=1e-4, nan_ok=True)
    assert_close(model.state_dict(), eager.state_dict())


def test_a_models_hooks_run_inside_accelerates_autocast(torch_device):
    accelerate = pytest.importorskip("accelerate")
    model, batch = regressor(), rows(4, device=torch_device)
    model.register_forward_hook(lambda _, inputs, loss: loss * 3)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    try:
        model = accelerate.Accelerator(cpu=torch_device == "cpu", mixed_precision="bf16").prepare(model)
        expected = model(**batch).item()
        step = TrainStep(model, optim.SGD(model.parameters(), 0.1), strict=True)
        assert step(**batch).item() == pytest.approx(expected, rel=0.05)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_a_model_may_replace_its_own_forward_method():
    def first_call(net, x, y):
        net.forward = net.inner.forward
        return net.inner(x, y) * 3

    eager, model = (Net(first_call, inner=regressor()) for _ in range(2))
    step, optimizer = TrainStep(model, optim.SGD(model.parameters(), 0.1)), optim.SGD(eager.parameters(), 0.1)
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        losses = [step(**rows(3)).item() for _ in range(3)]
    assert losses == pytest.approx([eager_step(eager, optimizer, [rows(3)])[0] for _ in range(3)], rel=1e-4)


@pytest.mark.filterwarnings("ignore::headwater.torch.FallbackWarning")
@pytest.mark.parametrize("make", [optim.SGD, optim.Adagrad])
def test_only_a_long_run_of_skipped_steps_is_reported(make, torch_device):
    model, good = regressor().to(torch_device), rows(3, device=torch_device)
    step, bad = TrainStep(model, make(model.parameters(), 0.1)), good | dict(y=good["y"] * math.nan)
    for batches, count in ([*[bad] * 30, good] * 3, 0), ([bad] * 130, 1):
        with warnings.catch_warnings(record=True, action="always") as caught:
            for batch in batches:
                step(batch)
        assert sum("in a row were skipped" in str(warning.message) for warning in caught) == count
