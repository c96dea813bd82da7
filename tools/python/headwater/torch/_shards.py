"""An optimizer's moments, of which each rank may keep only a part.

In a weight's state, a `Shard` then takes the tensor's place. Loading a state dictionary puts whole tensors back, and
the next step cuts them again.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .._errors import Error
from ._ranks import Ranks


@dataclass
class Shard:
    """Consecutive elements of a flattened tensor. The other ranks have the rest."""

    elements: torch.Tensor
    start: int
    shape: torch.Size
    ranks: Ranks

    def data_ptr(self) -> int:
        return self.elements.data_ptr()

    def pad(self) -> torch.Tensor:
        """The whole, with zeros for what the others have."""
        whole = self.elements.new_zeros(self.shape)
        whole.view(-1)[self.start : self.start + len(self.elements)] = self.elements
        return whole

    def gather(self) -> torch.Tensor:
        return self.ranks.sum(self.pad())

    def assign(self, whole: torch.Tensor) -> None:
        self.elements.copy_(whole.detach().reshape(-1)[self.start : self.start + len(self.elements)])

    def __reduce__(self) -> tuple[Any, ...]:
        raise Error(
            "the optimizer's state is sharded between the ranks\n"
            "note: save it inside `with headwater.torch.whole_optimizer_state(optimizer):`, on every rank"
        )


def list_shards(optimizer: Any) -> list[tuple[dict[str, Any], str, Shard]]:
    """In the same order on every rank."""
    states = (optimizer.state.get(weight, {}) for group in optimizer.param_groups for weight in group["params"])
    return [(state, key, state[key]) for state in states for key in sorted(state) if isinstance(state[key], Shard)]


def join_shards(optimizer: Any) -> None:
    """Readies the optimizer for a step of its own. Every rank calls this."""
    for state, key, shard in list_shards(optimizer):
        state[key] = shard.gather()


def cut_again(state: dict[str, Any], whole: dict[str, Any]) -> dict[str, Any]:
    """Makes a weight's sharded state what its whole one has become."""
    new = dict(whole)
    for key, shard in state.items():
        moment = whole.get(key)
        if isinstance(shard, Shard) and isinstance(moment, torch.Tensor) and moment.shape == shard.shape:
            shard.assign(moment)
            new[key] = shard
    state.clear()
    state.update(new)
    return state


@contextlib.contextmanager
def whole_optimizer_state(optimizer: torch.optim.Optimizer, keep: bool = True) -> Iterator[None]:
    """Inside, `optimizer.state_dict()` is PyTorch's own, although a `zero_stage` has sharded the state.

    Every rank enters this. The shards are gathered one at a time into the host's memory, and a rank that will save
    nothing can do without them by passing `keep=False`. At the end, each rank takes its part of what it has changed.
    """
    states, sharded = optimizer.state, dict(optimizer.state)
    # A state dictionary that is taken inside refers to these copies, and so stays whole.
    states.update({weight: dict(state) for weight, state in sharded.items()})
    try:
        for state, key, shard in list_shards(optimizer):
            whole = shard.gather()
            state[key] = whole.cpu() if keep else shard
        yield
    finally:
        for weight, state in sharded.items():
            if weight in states:
                states[weight] = cut_again(state, states[weight])
