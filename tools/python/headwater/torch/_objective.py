"""What a training step differentiates."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ._engines import outside_accelerate
from ._tracing import is_tracing


class ZeroWithoutLabels(TorchFunctionMode):
    """Makes a mean over no labels 0 rather than NaN. Its gradient is zero either way."""

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        # These pass on their first two arguments by position, and all others by name.
        if function not in (functional.cross_entropy, functional.nll_loss) or kwargs["reduction"] != "mean":
            return result
        labels = args[1]
        return result if labels.is_floating_point() else result.where((labels != kwargs["ignore_index"]).any(), 0)


class Objective(torch.nn.Module):
    """A model reduced to its loss, times a weight."""

    def __init__(self, model: torch.nn.Module, criterion: Callable[[Any, Any], torch.Tensor] | None) -> None:
        super().__init__()
        self.model, self.criterion = model, criterion

    def forward(self, *arguments: Any) -> torch.Tensor:
        with outside_accelerate(self.model):
            return self.compute(self.model, *arguments)

    def compute(
        self,
        run: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        weight: torch.Tensor | None,
        is_summed: bool,
    ) -> torch.Tensor:
        """If the loss `is_summed` over the ranks by the program that updates, one NaN would have all of them skip."""
        # In PyTorch, a mode would slow every op, and be missing when a checkpoint is recomputed.
        with ZeroWithoutLabels() if is_summed and is_tracing() else contextlib.nullcontext():
            result = self.criterion(run(*args[:-1], **kwargs), args[-1]) if self.criterion else run(*args, **kwargs)
        if isinstance(result, Mapping | tuple | list) and not hasattr(result, "loss"):
            result = result.get("loss") if isinstance(result, Mapping) else result[0]
        loss = getattr(result, "loss", result)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise ValueError("the model has returned no scalar loss; pass it labels, or give TrainStep a `loss`")
        return loss.reshape(()) if weight is None else loss.reshape(()) * weight
