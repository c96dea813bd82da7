"""The whole training step as one program."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ._autograd import IGNORED_CHECKPOINTS, Differentiable, find_device
from ._budget import Budget
from ._buffers import SharedBuffers
from ._ddp import Parallel
from ._engines import check_zero_stage, find_accelerate_precision, is_deepspeed_engine, refuse_sharded_weights
from ._fallback import FallbackWarning, Options, Unsupported
from ._objective import Objective
from ._optimizers import FP16Optimizer
from ._pool import ProgramPool
from ._program import Binary, Program, draw_seed
from ._ranks import Ranks, find_ranks
from ._shards import Shard, join_shards
from ._skips import SkipWatch
from ._specializer import MAX_CAPTURES, Call
from ._tensors import DTYPES_BY_NUMBER
from ._update import Update, unwrap

LOSS, SHARE = "output.0", "headwater.share"
#: The compiler's names for the state of an accumulation and of loss scaling.
GRADIENT_SUM, LOSS_SUM, LOSS_SCALE = "_grad.sum", f"{LOSS}.sum", "loss.scale"


def clip_gradients(weights: Sequence[torch.Tensor], limit: float) -> torch.Tensor:
    """As `clip_grad_norm_` does, but a gradient may be sparse if it is coalesced."""
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    gradients = [gradient.values() if gradient.is_sparse else gradient for gradient in gradients]
    norm = torch.nn.utils.get_total_norm(gradients)
    if gradients:
        torch._foreach_mul_(gradients, (limit / (norm + 1e-6)).clamp(max=1))
    return norm


class TrainStep:
    """Forward, backward, accumulation, clipping and the optimizer's update as one program: the fastest way to train.

        step = TrainStep(model, optimizer, scheduler, clip_norm=1.0, precision="bf16")
        for batch in loader:
            loss = step(**batch)

    The parameters and the optimizer's state are updated where they lie, so both are saved and loaded as usual, and
    changes to the optimizer's groups count from the next step. No `.grad` is set. A step whose gradient is not finite
    changes nothing. Nor does one on a single batch whose loss is not.

    Once torch.distributed is initialized, all ranks create the step and call it together. As under DDP, they start from
    the first one's weights, and the gradient is the mean of theirs. So is the loss that is returned.

    Args:
        model: Returns its loss: alone, first in a tuple, or under the name `loss`.
        optimizer: Adam, AdamW, SGD or `FusedAdam`. Any other runs in PyTorch, after a compiled backward pass.
        scheduler: Is stepped after each update.
        loss: For a model that returns no loss, a function of its output and of the call's last positional argument.
        clip_norm: The largest norm of all gradients together.
        accumulate: The weights are updated once in this many calls, by the mean of their gradients.
        memory_budget: Bytes, or a size such as "20GiB". The step recomputes as little as it must to fit, with the
            weights and the optimizer's state. It is compiled again for each batch that is the largest so far, and
            after one that has taken more than the budget.
        process_group: The ranks. By default, those of a DDP around the model, or else all. False trains alone.
        zero_stage: 1 shards the optimizer's state between the ranks, and 2 the gradients as well. Save that state
            inside `whole_optimizer_state`.
        precision, strict, check, flags: As for `Module`. With "fp16", the loss is scaled.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        scheduler: Any = None,
        *,
        loss: Callable[[Any, Any], torch.Tensor] | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
        memory_budget: int | str | None = None,
        process_group: Any = None,
        zero_stage: int = 0,
        precision: str | None = None,
        strict: bool | None = None,
        check: bool = False,
        **flags: Any,
    ) -> None:
        if accumulate < 1 or not (clip_norm or 0) >= 0:
            raise ValueError("accumulate must be at least 1, and clip_norm cannot be negative")
        check_zero_stage(zero_stage)
        if is_deepspeed_engine(model):
            raise TypeError("DeepSpeed has a step of its own: give it a Module, or give TrainStep a `zero_stage`")
        self._parallel: Parallel | None = None
        if isinstance(model, DistributedDataParallel):
            process_group = model.process_group if process_group is None else process_group
            model, self._parallel = model.module, Parallel(model, may_reduce=process_group is model.process_group)
        self.model, self.optimizer, self.scheduler, self.zero_stage = model, optimizer, scheduler, zero_stage
        self.clip_norm, self.accumulate = clip_norm, accumulate
        #: The norm of the last update's gradients, before clipping.
        self.grad_norm: torch.Tensor | None = None
        self._options = Options(precision or find_accelerate_precision(model), strict, check, flags)
        self._objective = Objective(model, loss)
        self._compiled = Differentiable(self._objective, self._objective, self._options)
        self._ranks = find_ranks(process_group)
        self._buffers: SharedBuffers | None = None
        if self._ranks:
            self._join(self._ranks)
            # Each mixture of captures among the ranks needs a program of its own.
            self._compiled.specializer.prefers_general = True
        self._calls = 0
        self._skips = SkipWatch()
        #: The programs' state that is not the optimizer's. All share it, whatever shapes they are for.
        self._states: dict[str, torch.Tensor] = {}
        #: The weights whose gradients the programs have begun to sum, and whether PyTorch has.
        self._summed: dict[str, torch.Tensor] = {}
        self._has_eager_gradients = False
        self._scaler: torch.amp.GradScaler | None = None
        self._programs = ProgramPool(self._ranks)
        self._budget: Budget | None = None
        self.memory_budget = memory_budget
        #: Where the sums that are sharded begin.
        self._starts: dict[str, int] = {}
        #: What decided the last binary, and what the last program was bound to.
        self._last: tuple[list[Any], Binary] | None = None
        self._binding: list[Any] = []

    def _join(self, ranks: Ranks) -> None:
        refuse_sharded_weights(self.model)
        ignored, copies = (self._parallel.ignored, self._parallel.copies_buffers) if self._parallel else ((), True)
        weights = dict(self.model.named_parameters()) | dict(self.model.named_buffers() if copies else ())
        ranks.copy_from_first({name: weight for name, weight in weights.items() if name not in ignored})
        self._buffers = SharedBuffers(self._objective, ranks, {f"model.{name}" for name in ignored}, copies)

    def __call__(self, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Trains on a batch, given as the model's arguments or as a dictionary of them. Returns its loss."""
        if len(args) == 1 and not kwargs and isinstance(args[0], Mapping) and self._takes_keywords(args[0]):
            kwargs = dict(args[0])
            args = ()
        updates = (self._calls + 1) % self.accumulate == 0
        loss = self.run(args, kwargs, weight=1 / self.accumulate, updates=updates)
        self._calls += 1
        if updates and self.scheduler:
            self.scheduler.step()
        return loss if self.accumulate == 1 else loss * self.accumulate

    def _takes_keywords(self, batch: Mapping[str, Any]) -> bool:
        """Whether a dictionary holds the model's arguments, and is not itself the first of them."""
        try:
            inspect.signature(self.model.forward).bind(**batch)
        except TypeError:
            return False
        return True

    def run(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], *, weight: float, updates: bool, averages: bool = True
    ) -> torch.Tensor:
        """Adds the gradients of `weight` times a batch's loss, and updates if told to. Returns that product.

        This is for a loop that decides by itself when to update, and that steps the scheduler. If it takes the mean of
        the ranks' losses by itself too, `averages=False` spares a message: a rank may then get its own loss.
        """
        is_first = not self._summed and not self._has_eager_gradients
        is_whole = self.accumulate == 1 and (weight == 1 or self._ranks is not None) and updates and is_first
        weight /= self._ranks.size if self._ranks else 1
        is_plain = is_whole and not self._ranks
        factor = None if is_plain else torch.tensor(weight, device="cpu")
        arguments = tuple(args), dict(kwargs), factor, is_whole and not is_plain
        with torch.enable_grad():
            try:
                prepared = None if self._has_eager_gradients else self._prepare(arguments, is_whole, updates)
            except Unsupported as reason:
                self._options.fall_back(reason)
                if self._budget:
                    self._options.warn("the memory budget is ignored in a step that falls back", FallbackWarning)
                prepared = None
            if prepared:
                program, call, update, is_whole = prepared
                loss = self._launch(program, call, update, is_whole, updates)
                if self._budget:
                    self._budget.review(program, call, lambda: self._compile(call, is_whole))
            else:
                loss, is_whole = self._run_with_autograd(arguments, is_plain, updates), False
        if is_whole or not self._ranks:
            return loss
        return self._ranks.sum(loss.clone()) if averages else loss * self._ranks.size

    def refresh(self) -> None:
        """Says that parameters were written through `.data`, which PyTorch does not record."""
        for program in self._programs:
            program.runtime.call("weights_changed")

    @property
    def memory_budget(self) -> int | str | None:
        return self._budget.limit if self._budget else None

    @memory_budget.setter
    def memory_budget(self, limit: int | str | None) -> None:
        if limit != self.memory_budget:
            self._budget = None if limit is None else Budget(limit)
        # Each has an arena of its own, and a budget has room for one.
        self._programs.capacity = MAX_CAPTURES if limit is None else 1

    @property
    def loss_scale(self) -> float:
        """With "fp16", the factor on the next backward pass."""
        return float(self._states.get(LOSS_SCALE, 0)) or 65536.0

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        self._binding = []
        self._states[LOSS_SCALE] = torch.full((), scale, dtype=torch.float32, device=find_device(self.model))

    def _prepare(self, arguments: Sequence[Any], is_whole: bool, updates: bool) -> tuple[Program, Call, Update, bool]:
        """Returns also whether the program does the whole step in one launch."""
        try:
            if self._parallel and (extra := self._parallel.find_extra()):
                raise Unsupported(extra)
            call = self._compiled.find(arguments, {})
            is_whole = is_whole and not (self._buffers and self._buffers.needs_own_update(call))
            binary, update = self._compile(call, is_whole)
        except Unsupported as reason:
            self._programs.decline(reason, updates)
            raise
        program = self._programs.choose(binary, call.device, updates)
        if self._binding != [program, call.fingerprint, update.addresses]:
            self._bind(program, call, update)
            self._binding = [program, call.fingerprint, update.list_addresses()]
        return program, call, update, is_whole

    def _compile(self, call: Call, is_whole: bool) -> tuple[Binary, Update]:
        sources = call.capture.outputs[LOSS]
        if call.capture.written_inputs or not sources.isdisjoint(call.capture.inputs):
            raise Unsupported("a step whose inputs need gradients, or are written in place")
        weights = {name: weight for name, weight in call.fingerprint.weights.items() if name in sources}
        update = Update(unwrap(self.optimizer), weights)
        if self._summed and self._summed.keys() != update.weights.keys():
            raise Unsupported("an accumulation whose batches train different parameters")
        flags = dict(of=LOSS, clip_norm=self.clip_norm or 0, accumulate=1 if is_whole else 2, sum_batches=not is_whole)
        if self._ranks:
            flags |= dict(zero_stage=self.zero_stage, ranks=self._ranks.size, sum_batches=True)
        if self._budget:
            flags |= self._budget.get_flags(call)
        elif call.capture.has_checkpoints:
            self._options.warn(IGNORED_CHECKPOINTS)
        # The GPU is idle from here on, so a step like the last one skips the search for its program.
        key = [call.capture, call.precision, call.device, flags, *update.describe()]
        if not self._last or self._last[0] != key:
            binary = self._compiled.specializer.compile(call, no_evaluate=True, **flags, **update.get_flags())
            self._last = key, binary
        return self._last[1], update

    def _bind(self, program: Program, call: Call, update: Update) -> None:
        program.bind_weights(call.fingerprint.weights)
        states = {}
        for name, dtype, shape, _ in program.optimizer_state:
            start = self._starts[name] = program.get_shard_start(name)
            if name in update.moments:
                states[name] = update.get_moment(name, shape, start, self._ranks)
                continue
            if name not in self._states:
                self._states[name] = torch.zeros(shape, dtype=DTYPES_BY_NUMBER[dtype], device=call.device)
            states[name] = self._states[name]
        program.bind(states)

    def _launch(self, program: Program, call: Call, update: Update, is_whole: bool, updates: bool) -> torch.Tensor:
        program.refresh_if_written()
        settings = update.get_settings() if updates else {}
        seed = draw_seed(call.device) if call.capture.is_random else None
        share = {SHARE: torch.ones((), dtype=torch.float32, device="cpu")} if self._ranks else {}
        results = program.launch("step", call.inputs | share | (settings if is_whole else {}), seed=seed)
        loss = results["loss" if is_whole else LOSS]
        self._summed = {} if updates else update.weights
        if self._buffers:
            self._buffers.note(call)
        saved = self._buffers.save() if self._buffers and updates else {}
        if updates:
            if not is_whole:
                # A batch without labels has a NaN for its loss, which must not cost the others their gradients.
                self._states[LOSS_SUM].zero_()
                results = program.launch("update", settings)
            self.grad_norm = results["grad_norm"]
            was_taken = (results["loss"] + self.grad_norm).isfinite()
            update.finish(was_taken)
        program.note_updates(records_versions=True)
        if self._buffers and saved:
            # These count as writes from outside, since a buffer may have a working copy.
            self._buffers.restore(saved)
        if updates:
            self._skips.note(was_taken)
        return loss

    def _run_with_autograd(self, arguments: Sequence[Any], heeds_loss: bool, updates: bool) -> torch.Tensor:
        """Returns this rank's share of the loss. Unless it `heeds_loss`, only the gradients can have it skip."""
        optimizer, device = unwrap(self.optimizer), find_device(self.model)
        has_masters = isinstance(optimizer, FP16Optimizer)
        is_scaled = self._options.get_precision(device) == "fp16" and not has_masters
        scaler = self._scaler = self._scaler or torch.amp.GradScaler(device.type, self.loss_scale, enabled=is_scaled)
        if not self._has_eager_gradients:
            optimizer.zero_grad()
            # The programs' sums, if they have begun any, go on in `.grad`.
            for name, weight in self._summed.items():
                if (total := self._states.get(name + GRADIENT_SUM)) is not None:
                    if self._ranks and total.shape != weight.shape:
                        total = Shard(total, self._starts[name + GRADIENT_SUM], weight.shape, self._ranks).pad()
                    weight.grad = scaler.scale(total).to(weight.dtype, copy=True)
            for total in (state for name, state in self._states.items() if name.endswith(".sum")):
                total.zero_()
        if self._parallel and self._parallel.find_extra():
            with self._options.autocast(device), self._parallel.running(updates) as wrapper:
                loss, capture = self._objective.compute(wrapper, *arguments), None
        else:
            loss, capture = self._compiled(*arguments), self._compiled.last_capture
        if self._buffers:
            self._buffers.note_pass(capture)
        # DDP takes the mean of the ranks' gradients, where a step takes the sum of their shares.
        is_reduced = self._parallel and self._parallel.find_own_reduction()
        root = loss * self._ranks.size if self._ranks and is_reduced else loss
        with torch.autocast(device.type, enabled=False):
            optimizer.backward(root) if has_masters else scaler.scale(root).backward()
        self._summed, self._has_eager_gradients = {}, not updates
        loss = loss.detach()
        if updates:
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            for weight in weights:
                if weight.grad is not None and weight.grad.is_sparse:
                    is_wanted = isinstance(optimizer, torch.optim.SparseAdam)
                    weight.grad = weight.grad.coalesce() if is_wanted else weight.grad.to_dense()
            if self._ranks and not is_reduced:
                originals = {master: weight for weight, master in optimizer.masters.items()} if has_masters else {}
                self._ranks.sum_gradients(originals.get(weight, weight) for weight in weights)
            if self._buffers and not is_reduced:
                self._buffers.share()
            join_shards(optimizer)
            scaler.unscale_(optimizer)
            limit = self.clip_norm or float("inf")
            self.grad_norm = optimizer.clip_master_grads(limit) if has_masters else clip_gradients(weights, limit)
            skips_by_itself = is_scaled or has_masters
            was_taken = (loss + self.grad_norm if heeds_loss and not skips_by_itself else self.grad_norm).isfinite()
            if skips_by_itself or was_taken:
                scaler.step(optimizer)
                scaler.update()
            optimizer.zero_grad()
            self._skips.note(was_taken)
        return loss
