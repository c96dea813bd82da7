"""Notices a model that does not train, without ever waiting for the GPU."""

import warnings
from typing import Any

import torch

#: fp16 skips its first steps, but half as many take its first loss scale down to 1.
WINDOW = 32


class SkipWatch:
    """Looks at the updates one window at a time, and warns of the first in which all were skipped."""

    def __init__(self) -> None:
        self._taken: list[torch.Tensor] = []
        #: Whether the last window had an update; and on a GPU, the event after which the host has that answer.
        self._pending: tuple[torch.Tensor, Any] | None = None
        self._has_warned = False

    def note(self, was_taken: torch.Tensor) -> None:
        if self._has_warned:
            return
        self._taken.append(was_taken)
        if len(self._taken) == WINDOW:
            answer = torch.stack([taken.to(was_taken.device) for taken in self._taken]).any()
            copy = answer.to("cpu", non_blocking=True)
            self._pending = copy, torch.cuda.current_stream(answer.device).record_event() if answer.is_cuda else None
            self._taken = []
        if self._pending and (self._pending[1] is None or self._pending[1].query()):
            self._has_warned, self._pending = not self._pending[0], None
            if self._has_warned:
                message = f"{WINDOW} steps in a row were skipped, because their loss or gradient was not finite"
                warnings.warn(f"{message}; the model is not training", stacklevel=5)
