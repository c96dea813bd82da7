"""Keeps the buffers of the ranks' models alike: running statistics by their mean, and others as DDP does."""

import collections
from collections.abc import Callable, Collection, Iterable

import torch

from ._capture import Capture
from ._ranks import Ranks
from ._specializer import Call
from ._tensors import is_plain

STATISTICS = "running_mean", "running_var", "num_batches_tracked"


def is_statistic(name: str) -> bool:
    return name.rpartition(".")[2] in STATISTICS


@torch.no_grad()
def change_together(tensors: Iterable[torch.Tensor], change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Has a function make new elements for all tensors of one type at a time, and so with one message."""
    groups = collections.defaultdict(list)
    for tensor in tensors:
        groups[tensor.device, tensor.dtype].append(tensor)
    for group in groups.values():
        joined = change(torch.cat([tensor.reshape(-1) for tensor in group]))
        for tensor, part in zip(group, joined.split([tensor.numel() for tensor in group])):
            tensor.copy_(part.view_as(tensor))


class SharedBuffers:
    """After each update, the ranks have the first one's buffers, but for those that are `ignored`.

    A program averages all the floats that it writes, which is right only for statistics. The others are saved between
    its backward pass and its update, and are then put back.
    """

    def __init__(self, module: torch.nn.Module, ranks: Ranks, ignored: Collection[str], copies: bool) -> None:
        self._module, self._ranks, self._ignored, self._copies = module, ranks, ignored, copies
        self._names: dict[Capture, list[str]] = {}
        self._written: dict[str, torch.Tensor] = {}

    def _is_shared(self, name: str) -> bool:
        return name not in self._ignored and (self._copies or is_statistic(name))

    def _select(self, call: Call) -> dict[str, torch.Tensor]:
        """Those that a program does not leave as they should be."""
        if call.capture not in self._names:
            written = call.capture.written_buffers
            self._names[call.capture] = [name for name in written if name in self._ignored or not is_statistic(name)]
        return {name: call.fingerprint.weights[name] for name in self._names[call.capture]}

    def needs_own_update(self, call: Call) -> bool:
        """Whether the update must be a launch of its own."""
        return any(buffer.is_floating_point() for buffer in self._select(call).values())

    def note(self, call: Call) -> None:
        self._written |= self._select(call)

    def save(self) -> dict[str, torch.Tensor]:
        """What the noted calls have written."""
        return {name: buffer.clone() for name, buffer in self._written.items()}

    def restore(self, saved: dict[str, torch.Tensor]) -> None:
        change_together((buffer for name, buffer in saved.items() if self._is_shared(name)), self._take_first)
        for name, buffer in saved.items():
            self._written.pop(name).copy_(buffer)

    def share_all(self) -> None:
        """For a step in PyTorch, which may have written any. A cache that has another size on each rank stays so."""
        self._written = {}
        buffers = {name: b for name, b in self._module.named_buffers() if self._is_shared(name) and is_plain(b)}
        kinds = self._ranks.collect({name: (buffer.shape, buffer.dtype) for name, buffer in buffers.items()})
        names = [name for name, kind in kinds[0].items() if all(other.get(name) == kind for other in kinds)]
        averaged = [name for name in names if is_statistic(name) and buffers[name].is_floating_point()]
        change_together((buffers[name] for name in averaged), self._average)
        change_together((buffers[name] for name in names if name not in averaged), self._take_first)

    def _average(self, tensor: torch.Tensor) -> torch.Tensor:
        # Statistics that are frozen come out as they were.
        return self._ranks.sum(tensor.double()) / self._ranks.size

    def _take_first(self, tensor: torch.Tensor) -> torch.Tensor:
        self._ranks.copy_from(0, tensor)
        return tensor
