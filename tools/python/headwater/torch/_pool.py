"""The programs of a training step, one for each binary that it has needed.

A rank's batch may need another trace than those of the others, or have none. But ranks open a program together, and
must then all run that one. So before each call they vote, on the host, and their pools change in step.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from .._errors import Error
from ._fallback import Unsupported
from ._program import Binary, Program
from ._ranks import Ranks

OTHER_PARAMETERS = "use different parameters, or use them in another order"
#: The flags that decide what the ranks exchange, and what it means if they differ.
COMMON_FLAGS = {
    "zero_stage": "differ in `zero_stage`",
    "precision": "differ in `precision`",
    "clip_norm": "differ in `clip_norm`",
    "optimizer": "have different optimizers",
    "wrt": OTHER_PARAMETERS,
    "group": "have different parameter groups, or have taken different numbers of steps",
    "accumulate": "differ in `accumulate`",
}


class Member(NamedTuple):
    binary: Binary
    device: torch.device
    #: If it does not fit the binaries that the other ranks had, why not.
    program: Program | str


class ProgramPool:
    def __init__(self, ranks: Ranks | None) -> None:
        self._ranks, self.capacity = ranks, 1
        self._members: list[Member] = []

    def __iter__(self) -> Iterator[Program]:
        return (member.program for member in self._members if isinstance(member.program, Program))

    def choose(self, binary: Binary, device: torch.device, updates: bool) -> Program:
        """The program for this call. It raises Unsupported on every rank or on none."""
        fits = [member.binary is binary and member.device == device for member in self._members]
        if self._ranks:
            fits = self._vote(self._ranks, fits, updates, None)
        member = self._members[fits.index(True)] if any(fits) else self._add(binary, device)
        if isinstance(member.program, str):
            raise Unsupported(f"a step in which the ranks {member.program}")
        return member.program

    def decline(self, reason: Unsupported, updates: bool) -> None:
        """Takes the place of `choose` on a rank that has no binary."""
        if self._ranks:
            self._vote(self._ranks, [False] * len(self._members), updates, reason)

    @staticmethod
    def _vote(ranks: Ranks, fits: list[bool], updates: bool, failure: Unsupported | None) -> list[bool]:
        failures, updaters, *votes = ranks.count([failure is not None, updates, *fits])
        if 0 < updaters < ranks.size:
            raise Error(f"only {updaters} of {ranks.size} ranks are at the end of an accumulation")
        if failures:
            reasons = ranks.collect(failure and (failure.what, failure.source))
            rank, (what, source) = next((rank, reason) for rank, reason in enumerate(reasons) if reason)
            if not failure:
                raise Unsupported(f"the batch of rank {rank}, because of {what}", source)
        return [count == ranks.size for count in votes]

    def _add(self, binary: Binary, device: torch.device) -> Member:
        while len(self._members) >= self.capacity:
            if isinstance(oldest := self._members.pop(0).program, Program):
                oldest.close()
        self._members.append(Member(binary, device, self._open(binary, device)))
        return self._members[-1]

    def _open(self, binary: Binary, device: torch.device) -> Program | str:
        if not self._ranks:
            return Program(binary, device)
        # The order of the weights decides that of the gradients' messages.
        trained = set(binary.flags["wrt"])
        order = [name for name in binary.weight_order if name in trained]
        facts = [("write different buffers", binary.written_buffers)]
        facts += [*((meaning, binary.flags[name]) for name, meaning in COMMON_FLAGS.items()), (OTHER_PARAMETERS, order)]
        for own, *others in zip(*self._ranks.collect(facts)):
            if any(other != own for other in others):
                return own[0]
        try:
            return Program(binary, device, self._ranks.as_peers())
        except Error as error:
            if "the ranks differ" not in str(error):
                raise
        return OTHER_PARAMETERS
