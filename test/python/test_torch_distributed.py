"""TrainStep, Module and the Trainers on several ranks, against eager PyTorch, DDP and DeepSpeed.

A launch is slow, so each test starts this file as a job, whose ranks run several checks.
"""

import contextlib
import copy
import gc
import io
import math
import os
import subprocess
import sys
import warnings
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import distributed, nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch_models import Net, assert_close, move, regressor, rows

from headwater import Error
from headwater.torch import FallbackWarning, Module, TrainStep, Unsupported, whole_optimizer_state

pytestmark = pytest.mark.usefixtures("package")
VOCABULARY, TOLERANCE = 23, 1e-5


def launch(ranks, device, *checks):
    from launchers import AS_HOSTS, get_launch_line

    folders = [Path(__file__).parents[2] / folder for folder in ("tools/python", "test/acceptance")]
    environment = os.environ | dict(PYTHONPATH=os.pathsep.join(map(str, folders)), OMP_NUM_THREADS="1")
    environment |= dict(GLOO_SOCKET_IFNAME="lo") | (dict(CUDA_VISIBLE_DEVICES="") if device == "cpu" else {})
    script = [sys.executable, __file__, device, *(check.__name__ for check in checks)]
    command = [*get_launch_line("torchrun", ranks), "sh", "-c", AS_HOSTS, "sh", *script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert len(list(Path().glob("passed-*"))) == ranks * len(checks)


def test_train_step(torch_device):
    checks = steps_equal_one_on_all_batches, ranks_that_need_other_programs, a_part_of_the_ranks, steps_that_are_refused
    checks += statistics_are_averaged_and_masks_differ, other_buffers_are_the_first_ranks, a_rank_without_labels
    checks += (updates_in_pytorch_share_what_was_written,)
    launch(3, torch_device, *checks, a_ddps_settings_count, edits_of_the_whole_state_last)


def test_modules_and_trainers():
    pytest.importorskip("deepspeed")
    checks = module_under_ddp, step_under_accelerate, trainers_under_ddp
    launch(2, "cpu", *checks, module_under_deepspeed, trainers_under_deepspeed)


@pytest.mark.sweep
def test_half_precision_and_other_loops():
    pytest.importorskip("deepspeed")
    launch(2, "cpu", steps_in_half_precision, trainers_of_other_kinds, deepspeed_in_half_precision)


# What follows runs on each rank.


def predict(net, ids, labels, factor=1):
    words = net.embedding(ids)
    hidden = torch.cat([net.layers(words), net.dropped(words)], -1)[..., :9]
    loss = nn.functional.cross_entropy((hidden @ net.embedding.weight.T).flatten(0, 1), labels.flatten())
    return loss * factor, net.pooler(hidden)


def language_model(function=predict, seed=0):
    """Its embedding is tied, its pooler gets no gradient, `dropped` gets zeros, and a matrix is too small to shard."""
    torch.manual_seed(seed)
    layers = nn.Sequential(nn.Linear(9, 3), nn.Tanh(), nn.Linear(3, 9), nn.LayerNorm(9))
    parts = dict(embedding=nn.Embedding(VOCABULARY, 9), layers=layers, pooler=nn.Linear(9, 2), dropped=nn.Linear(9, 4))
    return Net(function, **parts).to(DEVICE)


def padded(index, rank=None, rows=2):
    """Each rank's batch has another length, and another share of padding."""
    rank = RANK if rank is None else rank
    generator = torch.Generator().manual_seed(100 * index + rank)
    ids = torch.randint(3, VOCABULARY, (rows, 5 + index % 3 + 2 * rank), generator=generator)
    ids[-1, 2 + index % 2 :] = 0
    return move(dict(ids=ids, labels=ids.roll(1, 1).where(ids != 0, -100)), DEVICE)


def sgd(model):
    """Adam and clipping would both hide a gradient of the wrong scale."""
    return optim.SGD(model.parameters(), 0.1, momentum=0.5)


def adamw(model):
    return optim.AdamW(model.parameters(), 0.01, eps=1e-4)


class Pair:
    """A TrainStep on the ranks, and one eager model that sees all of their batches."""

    def __init__(self, make_optimizer=sgd, function=predict, members=None, **options):
        self.members = members or range(RANKS)
        self.eager, self.model = language_model(function, self.members[0]), language_model(function, RANK)
        self.optimizer = make_optimizer(self.eager)
        self.step = TrainStep(self.model, make_optimizer(self.model), **dict(precision="fp32", strict=True) | options)

    def train(self, *batches, tolerance=TOLERANCE):
        """Takes, for each micro-batch, a function from a rank to its part."""
        self.optimizer.zero_grad()
        losses = [torch.stack([self.eager(**batch(rank))[0] for rank in self.members]).mean() for batch in batches]
        torch.stack(losses).mean().backward()
        norm = nn.utils.clip_grad_norm_(self.eager.parameters(), self.step.clip_norm or math.inf)
        self.optimizer.step()
        actual = [self.step(batch(RANK)).item() for batch in batches]
        assert actual == pytest.approx([loss.item() for loss in losses], rel=tolerance)
        assert self.step.grad_norm.item() == pytest.approx(norm.item(), rel=tolerance)
        assert_close(self.model.state_dict(), self.eager.state_dict(), tolerance)


def batch(index, rows=lambda rank: 2):
    return lambda rank: padded(index, rank, rows(rank))


def get_moments(state_dict):
    return {(index, key): t.cpu() for index, state in state_dict["state"].items() for key, t in state.items()}


def steps_equal_one_on_all_batches():
    cases = [(stage, count, sgd, None) for stage in (0, 1, 2) for count in (1, 2)] + [(2, 1, adamw, 0.3)]
    for stage, count, make_optimizer, clip_norm in cases:
        pair = Pair(make_optimizer, zero_stage=stage, accumulate=count, clip_norm=clip_norm)
        optimizer = pair.step.optimizer
        for index in range(4):
            pair.train(*(batch(index * count + part) for part in range(count)))
            if index == 1:
                with whole_optimizer_state(optimizer):
                    saved = optimizer.state_dict()
                assert_close(get_moments(saved), get_moments(pair.optimizer.state_dict()), TOLERANCE)
            if index == 2:
                optimizer.load_state_dict(copy.deepcopy(pair.optimizer.state_dict()))
        if stage:
            for key, shard in optimizer.state[pair.model.embedding.weight].items():
                assert key == "step" or shard.elements.untyped_storage().nbytes() == 4 * [64, 64, 79][RANK]
            with pytest.raises(Error, match="whole_optimizer_state"):
                torch.save(optimizer.state_dict(), io.BytesIO())

        # A gradient that is not finite on one rank skips the step on all.
        for _ in range(count):
            assert pair.step(
                padded(0) | dict(factor=torch.tensor(math.nan if RANK == 1 else 1, device=DEVICE).float())
            ).isnan()
        pair.train(*map(batch, range(count)))


def a_rank_without_labels():
    def classifies(net, x, y):
        logits = net.layers(x)
        return nn.functional.cross_entropy(logits, y) + logits.square().sum()

    def recomputes(net, x, y):
        return checkpoint(classifies, net, x.i0(), y, use_reentrant=False)

    x = rows(4, RANK, DEVICE)["x"]
    y = torch.full((len(x),), -100 if RANK == 1 else 1, device=DEVICE)
    for function, kind, options in [
        (classifies, optim.SGD, dict(strict=True, check=True)),
        (classifies, optim.SGD, dict(strict=True, accumulate=2)),
        (classifies, optim.ASGD, {}),
        (recomputes, optim.SGD, {}),
    ]:
        eager, model = (Net(function, layers=regressor().layers).to(DEVICE) for _ in range(2))
        parallel, step = DistributedDataParallel(eager), TrainStep(model, kind(model.parameters(), 0.1), **options)
        parallel(x, y).backward()
        kind(eager.parameters(), 0.1).step()
        with warnings.catch_warnings(action="ignore", category=FallbackWarning):
            for _ in range(step.accumulate):
                step(x, y)
        assert_close(dict(model.named_parameters()), dict(eager.named_parameters()))


def edits_of_the_whole_state_last():
    pair = Pair(adamw, zero_stage=1)
    pair.train(batch(0))
    for optimizer, model in (pair.optimizer, pair.eager), (pair.step.optimizer, pair.model):
        with whole_optimizer_state(optimizer):
            for state in optimizer.state.values():
                state["exp_avg"].mul_(-2)
                state["exp_avg_sq"] = state["exp_avg_sq"] + 1e-3
            del optimizer.state[model.layers[0].weight]
    pair.train(batch(1))


def depends_on_rows(net, ids, labels):
    """One row takes a trace of its own, three an op that cannot be compiled, and four other parameters."""
    loss, pooled = predict(net, ids, labels)
    return (loss + (pooled.mean().i0() if len(ids) == 3 else pooled.mean() if len(ids) == 4 else 0),)


def ranks_that_need_other_programs():
    def with_rows(rows, on):
        return batch(rows + on, lambda rank: rows if rank == on else 2)

    pair = Pair(function=depends_on_rows, zero_stage=2, accumulate=2, strict=False)
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        pair.train(batch(0), with_rows(1, on=2))
        pair.train(with_rows(1, on=0), with_rows(1, on=2))
    with pytest.warns(FallbackWarning, match="the op aten.i0" if RANK == 1 else "rank 1, because of the op aten.i0"):
        pair.train(batch(1), with_rows(3, on=1))
    pair.train(batch(2), batch(3))
    with pytest.warns(FallbackWarning, match="the ranks use different parameters"):
        pair.train(with_rows(4, on=0), batch(4))
    pair.train(batch(5), batch(6))


def a_part_of_the_ranks():
    # A group that takes only a GPU's memory, as NCCL's do.
    members = [0, 2]
    group = distributed.new_group(members, backend="cuda:gloo")
    pair = Pair(members=members, process_group=group) if RANK in members else Pair(members=[1], process_group=False)
    for index in range(2):
        pair.train(batch(index))


def steps_that_are_refused():
    model = language_model()
    with pytest.raises(ValueError, match="ZeRO stage 3"):
        TrainStep(model, sgd(model), zero_stage=3)
    with pytest.raises(ValueError, match=r"rank 0 has weight of shape \[1, 2\] .* rank 1 has weight of shape \[2, 2\]"):
        TrainStep(nn.Linear(2, 1 + RANK), sgd(model))
    with pytest.raises(TypeError, match="weights are sharded"):
        TrainStep(fully_shard(language_model(), mesh=init_device_mesh(DEVICE, (RANKS,))), sgd(model))
    with pytest.raises(Unsupported, match="i0"):
        Pair(function=depends_on_rows).step(padded(0, rows=3 if RANK == 2 else 2))
    with pytest.raises(Unsupported, match="the ranks differ in `zero_stage`"):
        Pair(zero_stage=RANK).step(padded(0))
    with pytest.raises(Error, match="only 1 of 3 ranks"):
        Pair(accumulate=2).step.run((), padded(0), weight=1, updates=RANK == 0)


def statistics_are_averaged_and_masks_differ():
    model, batches = regressor(nn.BatchNorm1d(8)).to(DEVICE), [rows(4 + rank, rank, DEVICE) for rank in range(RANKS)]
    copies = [copy.deepcopy(model) for _ in batches]
    for eager, each in zip(copies, batches):
        eager(**each)
    TrainStep(model, sgd(model), zero_stage=1, strict=True)(batches[RANK])
    expected = torch.stack([eager.layers[1].running_var for eager in copies]).mean(0)
    torch.testing.assert_close(model.layers[1].running_var, expected)

    # Each weight falls by the share of the ranks that have kept it, although all have the same seed.
    model = Net(lambda net, x: nn.functional.dropout(net.weight * x).sum() / 2, weight=nn.Parameter(torch.zeros(4000)))
    TrainStep(model.to(DEVICE), optim.SGD(model.parameters(), 1), strict=True)(torch.ones(1, device=DEVICE))
    assert (model.weight == 0).float().mean().item() == pytest.approx(0.5**RANKS, abs=0.02)


def remembers(net, x, y):
    hidden = net.layers(x)
    loss = nn.functional.mse_loss(hidden @ net.queue.clone(), y) * (1 + net.seen.clone() / 9)
    with torch.no_grad():
        net.queue.copy_(torch.stack([net.queue[1], hidden[0]]))
        net.largest = net.largest.maximum(hidden.max())
        net.seen += (y > 0).sum()
        net.flags |= y[0] > 0
    return loss


def with_memory(*extra):
    model = Net(remembers, layers=regressor(*extra).layers)
    buffers = dict(queue=torch.eye(2), largest=torch.zeros(()), seen=torch.tensor(0), flags=torch.zeros(2).bool())
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)
    return model.to(DEVICE)


def train_both(wrap, make_optimizer=sgd, count=1, reason=None, make_model=with_memory, **options):
    """Returns the states of a model that its wrapper has trained, and of one that a TrainStep has."""
    eager, model = make_model(), make_model()
    parallel, optimizer = wrap(eager), make_optimizer(eager)
    step = TrainStep(wrap(model), make_optimizer(model), accumulate=count, strict=not reason, **options)
    with pytest.warns(FallbackWarning, match=reason) if reason else contextlib.nullcontext():
        for index in range(3 * count):
            batch, updates = rows(4, RANKS * index + RANK, DEVICE).values(), (index + 1) % count == 0
            with contextlib.nullcontext() if updates else parallel.no_sync():
                (parallel(*batch) / count).backward()
            step(*batch)
            if updates:
                optimizer.step()
                optimizer.zero_grad()
    return [{name: tensor.float() for name, tensor in each.state_dict().items()} for each in (eager, model)]


def of_first_rank(state):
    distributed.broadcast_object_list(states := [move(state, "cpu")])
    return move(states[0], DEVICE)


def other_buffers_are_the_first_ranks():
    for options in {}, dict(count=2, zero_stage=2), dict(precision="bf16", zero_stage=1):
        expected, actual = train_both(DistributedDataParallel, **options)
        assert_close(actual, of_first_rank(expected), 0.05 if "precision" in options else TOLERANCE)

    def asgd(model):
        return optim.ASGD(model.parameters(), 0.1)

    def make_model():
        return with_memory(nn.BatchNorm1d(8))

    expected, actual = train_both(DistributedDataParallel, asgd, reason="ASGD", make_model=make_model)
    torch.testing.assert_close(actual, of_first_rank(actual), rtol=0, atol=0)
    statistics = {name: tensor for name, tensor in actual.items() if "running" in name}
    assert_close(actual, of_first_rank(expected) | statistics, 1e-4)


def updates_in_pytorch_share_what_was_written():
    def counts(net, x, y):
        if len(x) > 3:
            net.seen += len(x)
        return nn.functional.mse_loss(net.layers(x.i0() if len(x) == 2 else x) + net.table, y)

    model = Net(counts, layers=regressor().layers)
    model.register_buffer("seen", torch.tensor(0))
    model.register_buffer("table", torch.zeros(2))
    step = TrainStep(model.to(DEVICE), optim.ASGD(model.parameters()))
    model.table += RANK
    with pytest.warns(FallbackWarning, match="ASGD|i0"):
        # The first rank alone leaves its count as it was.
        step(rows(3 + RANK, device=DEVICE))
        assert (model.seen.item(), model.table.tolist()) == (0, [RANK] * 2)
        with torch.inference_mode():
            model.table = model.table + 1
        step(rows(2, device=DEVICE))
        assert model.table.tolist() == [1, 1]


def ignoring(*names):
    def wrap(model):
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
        with torch.no_grad():
            for name in names:
                model.state_dict()[name].add_(RANK)
        return DistributedDataParallel(model)

    return wrap


def add_gradients(_, bucket):
    return distributed.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


def with_communication_hook(model):
    (parallel := DistributedDataParallel(model)).register_comm_hook(None, add_gradients)
    return parallel


def with_hook_on_one_rank(model):
    parallel = DistributedDataParallel(model)
    if RANK == 1:
        parallel.register_forward_pre_hook(lambda _, batch: (batch[0] * 2, batch[1]))
    return parallel


class Halving(DistributedDataParallel):
    def forward(self, *batch):
        return super().forward(*batch) / 2


def a_ddps_settings_count():
    def make_model():
        return regressor().to(DEVICE)

    for wrap, reason in [
        (ignoring("layers.0.weight"), "layers.0.weight, which DDP is told to ignore"),
        (with_communication_hook, "communication hook"),
        (with_hook_on_one_rank, "the hooks on a DDP"),
        (Halving, "the forward method of Halving"),
    ]:
        assert_close(*train_both(wrap, count=2, reason=reason, make_model=make_model), TOLERANCE)
    for wrap in ignoring("queue", "largest", "seen"), lambda m: DistributedDataParallel(m, broadcast_buffers=False):
        expected, actual = train_both(wrap)
        assert_close(actual, expected | dict(flags=actual["flags"]), TOLERANCE)

    step = TrainStep(parallel := DistributedDataParallel(model := make_model()), sgd(model), strict=True)
    step(rows(4, device=DEVICE))
    with parallel.register_forward_hook(lambda *_: None), pytest.raises(Unsupported, match="the hooks on a DDP"):
        step(rows(4, device=DEVICE))
    wrapper = weakref.ref(parallel := DistributedDataParallel(model := make_model()))
    step = TrainStep(parallel, sgd(model))
    del parallel
    gc.collect()
    assert wrapper() is None


def steps_in_half_precision():
    pair = Pair(precision="bf16", zero_stage=2)
    for index in range(3):
        pair.train(batch(index), tolerance=0.05)

    pair = Pair(precision="fp16", zero_stage=1)
    pair.step.loss_scale = 2.0**40
    pair.step(padded(0))
    assert pair.step.loss_scale == 2.0**39
    pair.step.loss_scale = 64
    pair.train(batch(0), tolerance=0.01)


def assert_same_training(train):
    """`train` takes a model, and returns its losses."""
    eager, model = language_model(), language_model()
    assert train(Module(model, strict=True)) == pytest.approx(train(eager), rel=TOLERANCE)
    assert_close(model.state_dict(), eager.state_dict(), TOLERANCE)
    assert (model.embedding.weight - language_model().embedding.weight).abs().max() > 0.01


def module_under_ddp():
    def train(model):
        parallel, optimizer, losses = DistributedDataParallel(model, find_unused_parameters=True), sgd(model), []
        for index in range(0, 8, 2):
            optimizer.zero_grad()
            with parallel.no_sync():
                parallel(**padded(index))[0].backward()
            (loss := parallel(**padded(index + 1))[0]).backward()
            optimizer.step()
            losses.append(loss.item())
        with pytest.raises(TypeError, match="Module first"):
            Module(parallel)
        return losses

    assert_same_training(train)


def step_under_accelerate():
    import accelerate

    accelerator, results = accelerate.Accelerator(cpu=True), []
    for is_compiled in True, False:
        optimizer = sgd(inner := language_model(seed=RANK))
        model, optimizer, scheduler = accelerator.prepare(inner, optimizer, optim.lr_scheduler.StepLR(optimizer, 3))
        step = TrainStep(model, optimizer, scheduler, zero_stage=1, strict=True) if is_compiled else None
        for index in range(3):
            if step:
                step(padded(index))
                continue
            optimizer.zero_grad()
            loss, pooled = model(**padded(index))
            accelerator.backward(loss + 0 * pooled.sum())
            optimizer.step()
            scheduler.step()
        results.append(inner.state_dict())
    assert_close(*results, TOLERANCE)


def import_deepspeed():
    import deepspeed

    # Its collectives in shared memory would first have to be compiled. Without them it uses gloo.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def configure(stage, **more):
    batches = dict(train_micro_batch_size_per_gpu=1, gradient_accumulation_steps=2, gradient_clipping=0)
    return dict(zero_optimization=dict(stage=stage, reduce_bucket_size=4096), **batches, **more)


def train_with_deepspeed(model, configuration):
    configuration, losses = configuration | dict(zero_allow_untested_optimizer=True), []
    engine, *_ = import_deepspeed().initialize(model=model, optimizer=sgd(model), config=configuration)
    for index in range(8):
        engine.backward(loss := engine(**padded(index))[0])
        engine.step()
        losses.append(loss.item())
    with pytest.raises(TypeError, match="zero_stage"):
        TrainStep(engine, engine.optimizer)
    return losses


def module_under_deepspeed():
    for stage in 1, 2:
        assert_same_training(lambda model, stage=stage: train_with_deepspeed(model, configure(stage)))
    with pytest.raises(ValueError, match="ZeRO stage 3"):
        train_with_deepspeed(Module(language_model()), configure(3))


def fine_tune(library, folder="out", name="gpt2", resume=None, trainer=None, **settings):
    """Returns the log and the weights. An item of the data set is a whole batch."""
    import transformers as hf

    import headwater.transformers as ours

    torch.manual_seed(0)
    tokens = dict(vocab_size=VOCABULARY, pad_token_id=0, bos_token_id=1, eos_token_id=2, use_cache=False)
    if name == "gpt2":
        sizes = dict(n_layer=1, n_embd=16, n_head=2, n_positions=16, embd_pdrop=0.0, attn_pdrop=0.0, resid_pdrop=0.0)
        model, kind = hf.GPT2LMHeadModel(hf.GPT2Config(**tokens, **sizes)), ""
    else:
        sizes = dict(num_layers=1, d_model=16, d_kv=8, num_heads=2, d_ff=16, dropout_rate=0.0, decoder_start_token_id=0)
        model, kind = hf.T5ForConditionalGeneration(hf.T5Config(**tokens, **sizes)), "Seq2Seq"
    batches = (padded(index, index % 3) for index in range(14))
    data = [dict(input_ids=b["ids"], attention_mask=(b["ids"] != 0).long(), labels=b["labels"]) for b in batches]
    for index, item in enumerate(data * (name == "t5")):
        item["labels"] = item["labels"][:, : 5 + index % 4].contiguous()

    defaults = dict(max_steps=6, per_device_train_batch_size=1, per_device_eval_batch_size=1, logging_steps=1)
    defaults |= dict(gradient_accumulation_steps=2, learning_rate=0.1, optim="sgd", max_grad_norm=0.0)
    defaults |= dict(save_steps=3, eval_strategy="steps", eval_steps=3, remove_unused_columns=False)
    defaults |= dict(use_cpu=True, disable_tqdm=True, report_to=[])
    defaults |= dict(headwater_strict=True) if library is ours else {}
    arguments = getattr(library, f"{kind}TrainingArguments")(folder, **defaults | settings)
    run = (trainer or getattr(library, f"{kind}Trainer"))(
        model, arguments, lambda items: dict(items[0]), data, data[:2]
    )
    nodes = set()
    if arguments.deepspeed:
        model.register_forward_hook(lambda _, inputs, output: nodes.add(type(output.loss.grad_fn).__name__))
    run.train(resume)
    distributed.barrier()
    if arguments.deepspeed:
        assert run.model_wrapped.zero_optimization_stage() == settings["deepspeed"]["zero_optimization"]["stage"]
        assert ("HeadwaterFunctionBackward" in nodes) == (library is ours)
    keys = "loss", "eval_loss", "grad_norm"
    return {(r["step"], key): r[key] for r in run.state.log_history for key in keys if key in r}, model.state_dict()


def assert_same_run(actual, expected, tolerance=TOLERANCE):
    assert actual[0] == pytest.approx(expected[0], rel=tolerance)
    assert_close(actual[1], expected[1], 10 * tolerance)


def trainers_under_ddp():
    import transformers as hf

    import headwater.transformers as ours

    class Checked(ours.Trainer):
        def log(self, *args, **kwargs):
            assert self._step and self.model_wrapped is self.model
            super().log(*args, **kwargs)

    assert_same_run(fine_tune(ours, trainer=Checked), fine_tune(hf))

    adam = dict(optim="adamw_torch", learning_rate=0.01, adam_epsilon=1e-4, max_grad_norm=0.5)
    expected = fine_tune(hf, "stock", **adam)
    assert_same_run(fine_tune(ours, "ours", headwater_zero_stage=2, **adam), expected)
    # Without this, the stock Trainer cannot resume on CPU ranks.
    with mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE="cpu"):
        assert_same_run(fine_tune(hf, resume="ours/checkpoint-3", **adam), expected)
    for source in "ours", "stock":
        assert_same_run(fine_tune(ours, resume=f"{source}/checkpoint-3", headwater_zero_stage=2, **adam), expected)


def trainers_of_other_kinds():
    import transformers as hf

    import headwater.transformers as ours

    alone = dict(gradient_accumulation_steps=1, average_tokens_across_devices=False)
    for settings in alone, dict(label_smoothing_factor=0.1), dict(name="t5"):
        assert_same_run(fine_tune(ours, **settings), fine_tune(hf, **settings))
    with mock.patch.object(
        hf.GPT2LMHeadModel, "_ddp_params_and_buffers_to_ignore", ["transformer.ln_f.bias"], create=True
    ):
        assert_same_run(fine_tune(ours), fine_tune(hf))
    assert_same_run(fine_tune(ours, bf16=True, headwater_zero_stage=1), fine_tune(hf, bf16=True), 0.02)
    with pytest.raises(Unsupported, match="headwater_zero_stage"):
        fine_tune(ours, label_smoothing_factor=0.1, headwater_zero_stage=1)


def trainers_under_deepspeed():
    import transformers as hf

    import headwater.transformers as ours

    import_deepspeed()
    for stage in 1, 2:
        settings = dict(deepspeed=configure(stage, zero_allow_untested_optimizer=True))
        expected = fine_tune(hf, **settings)
        assert_same_run(fine_tune(ours, f"stage{stage}", **settings), expected)
    assert_same_run(fine_tune(ours, resume="stage2/checkpoint-3", **settings), expected)

    with pytest.raises(ValueError, match="leave out headwater_zero_stage"):
        fine_tune(ours, headwater_zero_stage=1, **settings)
    with pytest.raises(ValueError, match="ZeRO stage 3"):
        fine_tune(ours, deepspeed=configure(3))
    gc.collect()
    with pytest.raises(ValueError, match="ZeRO stage 3"):
        fine_tune(hf, trainer=ours.Trainer, deepspeed=configure(3))


def deepspeed_in_half_precision():
    import transformers as hf

    import headwater.transformers as ours

    import_deepspeed()
    adam = dict(type="AdamW", params=dict(lr="auto", eps="auto", torch_adam=True))
    schedule = dict(type="WarmupLR", params=dict(warmup_min_lr=0, warmup_max_lr="auto", warmup_num_steps="auto"))
    configuration = configure(2, bf16=dict(enabled="auto"), optimizer=adam, scheduler=schedule)
    settings = dict(deepspeed=configuration, bf16=True, learning_rate=0.01, adam_epsilon=1e-2, warmup_steps=3)
    assert_same_run(fine_tune(ours, **settings), fine_tune(hf, **settings), 0.02)


if __name__ == "__main__":
    DEVICE = sys.argv[1]
    distributed.init_process_group("gloo" if DEVICE == "cpu" else "nccl")
    RANK, RANKS = distributed.get_rank(), distributed.get_world_size()
    for name in sys.argv[2:]:
        globals()[name]()
        Path(f"passed-{name}-{RANK}").touch()
    distributed.barrier()
    distributed.destroy_process_group()
