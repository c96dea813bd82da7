"""What Accelerate, DeepSpeed and FSDP do to a model. None is imported here."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch


@contextlib.contextmanager
def replace_forward(module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """A call of the module then runs its hooks around another function."""
    attributes = vars(module)
    own, attributes["forward"] = attributes.get("forward"), forward
    try:
        yield
    finally:
        attributes.pop("forward") if own is None else attributes.update(forward=own)


def without_accelerate(model: torch.nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
    """Accelerate wraps a model's forward method in autocast, whose place the compiler takes."""
    return vars(model).get("_original_forward", function)


def outside_accelerate(model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
    """Inside, a call of the model runs its hooks, but not that autocast. Any other model is left alone."""
    original = vars(model).get("_original_forward")
    return replace_forward(model, original) if original else contextlib.nullcontext()


def find_accelerate_precision(model: torch.nn.Module) -> str | None:
    """That of the autocast."""
    if "_original_forward" not in vars(model):
        return None
    return {"bf16": "bf16", "fp16": "fp16"}.get(sys.modules["accelerate.state"].AcceleratorState().mixed_precision)


def is_deepspeed_engine(item: Any) -> bool:
    return isinstance(item, getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", ()))


def check_zero_stage(stage: Any) -> None:
    if stage == 3:
        raise ValueError("Headwater does not support ZeRO stage 3, which shards the weights; use stage 1 or 2")
    if stage not in (0, 1, 2):
        raise ValueError(f"there is no ZeRO stage {stage!r}; use 0, 1 or 2")


def refuse_sharded_weights(model: torch.nn.Module) -> None:
    """Ranks that reduce gradients together must each have all of every weight."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    has_fsdp = any(vars(part).get("_is_fsdp_managed_module") for part in model.modules())
    if has_fsdp or any(isinstance(weight, kind) for weight in model.parameters()):
        raise TypeError(
            "TrainStep cannot train a model whose weights are sharded, as by FSDP or tensor parallelism\n"
            "note: give it the whole model, and a `zero_stage`"
        )
