"""Chooses the batches that a step's programs are fitted to, so that they stay within a memory budget."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._errors import OutOfMemoryError
from ._capture import Capture
from ._fallback import Unsupported
from ._program import Program
from ._specializer import Call
from ._tensors import to_npz

#: Batches of two kinds may each be too much for the other's program.
MAX_REFITS = 8
UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("", 1024))
}


def parse_size(size: int | str) -> float:
    """As `--memory-budget` does."""
    parts = re.fullmatch(r"\s*(\+?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]*)\s*", str(size).lower())
    if not parts or parts[2] not in UNITS:
        raise ValueError(f"memory_budget: expected a size such as 8GiB or 500MB, not {size!r}")
    return float(parts[1]) * UNITS[parts[2]]


@dataclass
class Fit:
    #: The most elements that a batch has had.
    size: int
    #: Those of the compiler, which name the batch.
    flags: dict[str, Any]
    refits: int = 0


class Budget:
    """A batch with more elements is known to need more. One with more labels, or longer rows, shows it when it runs."""

    def __init__(self, limit: int | str) -> None:
        self.limit, self._bytes = limit, parse_size(limit)
        self._fits: dict[Capture, Fit] = {}
        #: The last program, and the most that it has taken.
        self._peak: tuple[Program | None, int] = None, 0
        #: It warns once of an excess that it has mended, and once of one that it could not.
        self._warned: set[bool] = set()

    def _describe(self, call: Call) -> dict[str, Any]:
        rows = max([1, *(len(tensor) for tensor in call.tensors if tensor.ndim)])
        return dict(memory_budget=self.limit, example=to_npz(call.inputs), batch_size=rows)

    def get_flags(self, call: Call) -> dict[str, Any]:
        size = sum(tensor.numel() for tensor in call.tensors)
        if call.capture not in self._fits or size > self._fits[call.capture].size:
            self._fits[call.capture] = Fit(size, self._describe(call))
        return self._fits[call.capture].flags

    def review(self, program: Program, call: Call, compile_step: Callable[[], Any]) -> None:
        """Follows a call. If it took too much, later ones get a program that is fitted to its batch."""
        peak = program.runtime.count("peak_bytes")
        last, self._peak = self._peak, (program, peak)
        if peak <= self._bytes or self._peak == last:
            return
        problem = self._refit(call, compile_step)
        if bool(problem) not in self._warned:
            self._warned.add(bool(problem))
            excess = f"a step took {peak / 2**20:.2f}MiB, which is over its memory budget of {self.limit}"
            warnings.warn(f"{excess}; {problem or 'it is now fitted to that batch'}", stacklevel=4)

    def _refit(self, call: Call, compile_step: Callable[[], Any]) -> str:
        """Returns why it cannot. The call has been made, so that is no reason to end the training."""
        fit = self._fits[call.capture]
        if fit.refits == MAX_REFITS:
            return "no program was found that fits all batches"
        fit.refits += 1
        old, fit.flags = fit.flags, self._describe(call)
        if fit.flags == old:
            return "it was fitted to that very batch"
        try:
            compile_step()
        except (OutOfMemoryError, Unsupported) as error:
            fit.flags = old
            return f"for that batch, {error}"
        return ""
