"""Hugging Face's Trainers, on compiled steps. Change the import, and nothing else:

    from headwater.transformers import Trainer, TrainingArguments

Evaluation and generation run in PyTorch, on the same parameters.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from .torch import TrainStep, Unsupported, release_memory, whole_optimizer_state
from .torch._ddp import Parallel
from .torch._engines import check_zero_stage
from .torch._fallback import Options
from .torch._module import compile_in_place
from .torch._shards import join_shards
from .torch._tracing import is_in_place
from .torch._update import find_method

__all__ = ["Seq2SeqTrainer", "Seq2SeqTrainingArguments", "Trainer", "TrainingArguments"]


def check_zero_stages(args: transformers.TrainingArguments, deepspeed_plugin: Any) -> None:
    check_zero_stage(own_stage := getattr(args, "headwater_zero_stage", 0))
    if deepspeed_plugin:
        check_zero_stage(deepspeed_plugin.deepspeed_config.get("zero_optimization", {}).get("stage", 0))
        if own_stage:
            raise ValueError("a DeepSpeed configuration has a ZeRO stage of its own, so leave out headwater_zero_stage")


@dataclass
class TrainingArguments(transformers.TrainingArguments):
    """The stock arguments and four more. `optim="adamw_ort_fused"` is taken as PyTorch's fused AdamW."""

    headwater_strict: bool = field(
        default=False, metadata={"help": "Raise an error rather than run in PyTorch what cannot be compiled."}
    )
    headwater_check: bool = field(
        default=False, metadata={"help": "Compare the loss and the gradients of each new trace with PyTorch's."}
    )
    headwater_memory_budget: str | None = field(
        default=None, metadata={"help": "Recompute as little as it takes to fit the step in, say, 20GiB."}
    )
    headwater_zero_stage: int = field(
        default=0, metadata={"help": "Without DeepSpeed: 1 shards the optimizer's state, and 2 the gradients as well."}
    )

    def __post_init__(self) -> None:
        self.optim: Any = "adamw_torch_fused" if self.optim == "adamw_ort_fused" else self.optim
        super().__post_init__()
        check_zero_stages(self, self.deepspeed_plugin)


@dataclass
class Seq2SeqTrainingArguments(TrainingArguments, transformers.Seq2SeqTrainingArguments):
    """The same, for `Seq2SeqTrainer`."""


class WriteWatch(TorchFunctionMode):
    """Notices writes in place. PyTorch does not record one that goes through `.data`."""

    has_written = False

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self.has_written |= is_in_place(function) or "out" in (kwargs or {})
        return function(*args, **(kwargs or {}))


def refresh_after_callbacks(handler: Any, step: TrainStep) -> Callable[[], None]:
    """Returns a function that undoes this."""
    call_event = handler.call_event

    def call_watched(*args: Any, **kwargs: Any) -> Any:
        with WriteWatch() as watch:
            control = call_event(*args, **kwargs)
        if watch.has_written:
            step.refresh()
        return control

    handler.call_event = call_watched
    return lambda: delattr(handler, "call_event")


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, whose training step is one compiled program. It takes the stock arguments too.

    On several processes, that program also reduces the gradients. Under DeepSpeed, or if the step has parts of its own
    such as an overridden `compute_loss`, the stock loop runs instead, around compiled forward and backward passes.
    """

    model_wrapped: torch.nn.Module
    _step: TrainStep | None = None
    _restore: Callable[[], None] | None = None

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        check_zero_stages(self.args, getattr(self.accelerator.state, "deepspeed_plugin", None))
        if self.args.device.type == "cpu":
            # Accelerate puts CPU ranks on "cpu:0", onto which torch.load cannot map a checkpoint.
            self.args._setup_devices = torch.device("cpu")

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            result = super().train(*args, **kwargs)
            # This waits for the last step, and so reports any bad index in its batch.
            release_memory()
            return result
        finally:
            self._tear_down()

    def _tear_down(self) -> None:
        if self._restore:
            self._restore()
        if self._step:
            self.args.logging_nan_inf_filter = self._filters_losses
        self._step, self._restore = None, None

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> tuple[torch.nn.Module, Any]:
        """The optimizer exists only from here on, and each trial of a search has a new one."""
        self._tear_down()
        if not getattr(self.model_wrapped, "_is_accelerate_prepared", False):
            # Accelerate is about to add its autocast, which an earlier run without DDP may have left in place.
            self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        model, loader = super()._prepare_for_training(*args, **kwargs)
        self._set_up(model)
        if self._step:
            # DDP's buckets are as large as the gradients.
            model = self.model_wrapped = self.model
        return model, loader

    def _has_stock_step(self, model: torch.nn.Module) -> bool:
        own = "compute_loss", "training_step"
        is_stock = all(getattr(getattr(self, name), "__func__", None) is getattr(Trainer, name) for name in own)
        reads_gradients = any(
            getattr(type(callback), event) is not getattr(transformers.TrainerCallback, event)
            for callback in self.callback_handler.callbacks
            for event in ("on_pre_optimizer_step", "on_optimizer_step")
        )
        has_own_loss = self.compute_loss_func is not None or self.label_smoother is not None
        if isinstance(model, DistributedDataParallel) and not Parallel(model).find_extra():
            model = model.module
        is_plain = model is self.model
        return is_stock and is_plain and not (reads_gradients or has_own_loss or self._clips_others())

    def _clips_others(self) -> bool:
        """The stock loop clips by the gradients of all parameters, updated or not."""
        updated = {id(weight) for group in self.optimizer.param_groups for weight in group["params"]}
        has_others = any(weight.requires_grad and id(weight) not in updated for weight in self.model.parameters())
        return has_others and (self.args.max_grad_norm or 0) > 0

    def _find_other_parallelism(self, model: torch.nn.Module) -> str:
        if isinstance(model, torch.nn.DataParallel):
            return "DataParallel (torchrun gives each GPU a process)"
        if self.is_fsdp_enabled:
            return "FSDP"
        config = self.accelerator.parallelism_config
        return "tensor or sequence parallelism" if config and config.non_data_parallel_size > 1 else ""

    def _set_up(self, model: torch.nn.Module) -> None:
        args, optimizer = self.args, getattr(self.optimizer, "optimizer", self.optimizer)
        # Accelerate ignores fp16 on a CPU.
        is_mixed = self.accelerator.native_amp or self.is_deepspeed_enabled
        precision = {"bf16": "bf16", "fp16": "fp16"}.get(self.accelerator.mixed_precision) if is_mixed else None
        strict, check = getattr(args, "headwater_strict", False), getattr(args, "headwater_check", False)
        options, is_whole = Options(precision, strict, check), self._has_stock_step(model)
        if parallelism := self._find_other_parallelism(model):
            options.fall_back(Unsupported(f"a model under {parallelism}"))
            return
        try:
            if is_whole:
                find_method(optimizer)
        except Unsupported as reason:
            options.fall_back(reason)
            is_whole = False
        zero_stage, budget = getattr(args, "headwater_zero_stage", 0), getattr(args, "headwater_memory_budget", None)
        if not is_whole:
            if zero_stage and args.world_size > 1:
                options.fall_back(Unsupported("the sharded update of headwater_zero_stage in the stock loop"))
            if budget is not None:
                options.fall_back(Unsupported("headwater_memory_budget into the stock loop"), "the budget is ignored")
            if not self.is_deepspeed_enabled:
                join_shards(optimizer)
            self._restore = compile_in_place(self.model, options, only_in_training=True)
            return

        self._step = TrainStep(
            model,
            optimizer,
            clip_norm=max(args.max_grad_norm or 0, 0),
            accumulate=args.gradient_accumulation_steps,
            memory_budget=budget,
            process_group=None if args.world_size > 1 else False,
            zero_stage=zero_stage,
            precision=precision,
            strict=strict,
            check=check,
        )
        self._restore = refresh_after_callbacks(self.callback_handler, self._step)
        if self.accelerator.scaler:
            self._step.loss_scale = self.accelerator.scaler.get_scale()
            self.optimizer.scaler = None
        # The stock filter waits for the GPU after every step. This class has one that does not.
        self._filters_losses, args.logging_nan_inf_filter = args.logging_nan_inf_filter, False

    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        if not self._step:
            return super().training_step(model, inputs, num_items_in_batch)

        model.train()
        inputs, weight = dict(self._prepare_inputs(inputs)), 1 / self.current_gradient_accumulation_steps
        if self.model_accepts_loss_kwargs and num_items_in_batch is not None:
            inputs["num_items_in_batch"] = torch.as_tensor(num_items_in_batch)
            # A count of all ranks' items makes their losses the terms of a sum, and the step takes their mean.
            weight = self.args.world_size if self.args.average_tokens_across_devices else 1
        loss = self._step.run((), inputs, weight=weight, updates=self.accelerator.sync_gradients, averages=False)
        if self.accelerator.scaler and self.accelerator.sync_gradients:
            # The stock schedule waits for a skipped step, unless a fused optimizer has skipped it by itself.
            is_fused = getattr(self._step.optimizer, "_step_supports_amp_scaling", False)
            self.optimizer._is_overflow = not is_fused and not self._get_grad_norm(model).isfinite()
        if not self._filters_losses:
            return loss
        return loss.where(loss.isfinite(), self._tr_loss / (1 + self.state.global_step - self._globalstep_last_logged))

    def _clip_grad_norm(self, model: torch.nn.Module) -> Any:
        return self._step.grad_norm if self._step else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> Any:
        return self._step.grad_norm if self._step else super()._get_grad_norm(model, grad_norm=grad_norm)

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        # The next batch is then collated and copied while the GPU is still at work on this one.
        if self.args.dataloader_pin_memory and "dataloader_config" in kwargs:
            kwargs["dataloader_config"].non_blocking = True
        return super()._build_accelerator_args(**kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._step:
            return super()._save_optimizer_and_scheduler(output_dir)
        with whole_optimizer_state(self.optimizer, keep=self.args.should_save):
            return super()._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if self._step and (scaler := self.accelerator.scaler):
            scaler.load_state_dict(scaler.state_dict() | {"scale": self._step.loss_scale})
        super()._save_scaler(output_dir)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        release_memory()
        return super().evaluation_loop(*args, **kwargs)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, with the training step of `Trainer`."""
