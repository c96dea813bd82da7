"""Objects whose state lies outside of Python's containers: generators of random numbers, counters and arrays."""

import contextlib
import itertools
import pickle
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ._fallback import SideEffect, Unsupported


def read_state(item: Any) -> Any:
    if isinstance(item, np.ndarray):
        return item.tobytes()
    if isinstance(item, itertools.count | random.SystemRandom):
        return repr(item)
    if isinstance(item, random.Random):
        return item.getstate()
    if isinstance(item, np.random.Generator):
        return pickle.dumps(item.bit_generator.state)
    return pickle.dumps(item.get_state(legacy=False))


def write_state(item: Any, state: Any) -> None:
    """A counter cannot be set back."""
    if isinstance(item, np.ndarray):
        if not item.dtype.hasobject:
            item[...] = np.frombuffer(state, item.dtype).reshape(item.shape)
    elif isinstance(item, random.Random):
        item.setstate(state)
    elif isinstance(item, np.random.Generator):
        item.bit_generator.state = pickle.loads(state)
    elif not isinstance(item, itertools.count):
        item.set_state(pickle.loads(state))


@contextlib.contextmanager
def refuse_foreign_state(items: Sequence[Any]) -> Iterator[None]:
    """Surrounds a call that must leave these objects as they are, and the global generators too."""
    items = [*items, random._inst, np.random]
    before = list(map(read_state, items))
    try:
        yield
    finally:
        changed = [(item, old) for item, old in zip(items, before) if read_state(item) != old]
        for item, old in changed:
            write_state(item, old)
    if changed and isinstance(item := changed[0][0], np.ndarray | itertools.count):
        raise SideEffect(f"a forward pass that changes an object of type {type(item).__name__}")
    if changed:
        raise Unsupported("a forward pass that draws random numbers from Python or NumPy")
