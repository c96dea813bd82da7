"""Keeps the buffers of the ranks' models alike: running statistics by their mean, and others as DDP does."""

import collections
from collections.abc import Callable, Collection, Iterable

import torch

from ._capture import Capture
from ._ranks import Ranks
from ._specializer import Call
from ._tensors import is_plain

STATISTICS = "running_mean", "running_var", "num_batches_tracked"
#: A larger buffer has a message of its own, so that no copy of them all is made.
MAX_JOINED_BYTES = 1 << 20


def is_statistic(name: str) -> bool:
    return name.rpartition(".")[2] in STATISTICS


@torch.no_grad()
def change_together(tensors: Iterable[torch.Tensor], change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Has a function make new elements for all small tensors of one type at a time, and so with one message."""
    groups = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[index if tensor.nbytes > MAX_JOINED_BYTES else (tensor.device, tensor.dtype)].append(tensor)
    for group in groups.values():
        joined = change(torch.cat([tensor.reshape(-1) for tensor in group]))
        # An evaluation may have left a cache that can be written only in this mode.
        with torch.inference_mode():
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
        #: Since the last update: the traces that have run, with None for PyTorch; and what `save` has to keep.
        self._captures: set[Capture | None] = set()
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
        """Follows a launch of a compiled step."""
        self._written |= self._select(call)
        self.note_pass(call.capture)

    def note_pass(self, capture: Capture | None) -> None:
        """Follows any other forward pass. One in PyTorch has no capture, and may have written any buffer."""
        self._captures.add(capture)

    def save(self) -> dict[str, torch.Tensor]:
        """What the noted calls have written, before a compiled update."""
        self._captures.clear()
        return {name: buffer.clone() for name, buffer in self._written.items()}

    def restore(self, saved: dict[str, torch.Tensor]) -> None:
        change_together((buffer for name, buffer in saved.items() if self._is_shared(name)), self._take_first)
        for name, buffer in saved.items():
            self._written.pop(name).copy_(buffer)

    def share(self) -> None:
        """For an update in PyTorch. A cache that has another size on each rank stays so."""
        buffers = {name: b for name, b in self._module.named_buffers() if self._is_shared(name) and is_plain(b)}
        written = buffers.keys() & {name for c in self._captures for name in (c.written_buffers if c else buffers)}
        self._captures, self._written = set(), {}
        if self._ranks.count([bool(written)]) == [0]:
            return
        reports = self._ranks.collect((written, {name: (b.shape, b.dtype) for name, b in buffers.items()}))
        written, kinds = set().union(*(names for names, _ in reports)), [kind for _, kind in reports]
        names = [name for name, kind in kinds[0].items() if all(other.get(name) == kind for other in kinds)]
        names = [name for name in names if name in written]
        averaged = [name for name in names if is_statistic(name) and buffers[name].is_floating_point()]
        change_together((buffers[name] for name in averaged), self._average)
        change_together((buffers[name] for name in names if name not in averaged), self._take_first)

    def _average(self, tensor: torch.Tensor) -> torch.Tensor:
        # Statistics that are frozen come out as they were.
        return self._ranks.sum(tensor.double()) / self._ranks.size

    def _take_first(self, tensor: torch.Tensor) -> torch.Tensor:
        self._ranks.copy_from(0, tensor)
        return tensor
