"""What a forward pass changes outside of its tensors. A trace runs Python's part once, and would lose that."""

import contextlib
import functools
import gc
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_leaves

from ._fallback import SideEffect, is_machinery
from ._fingerprint import ATOMS, IGNORED_ATTRIBUTES, is_library
from ._places import Place
from ._tensors import SYMBOLIC

ABSENT = object()


def find_traced(item: Any, depth: int = 3) -> list[Any]:
    """The tensors and sizes in an object that have no meaning outside the trace."""
    found = []
    for leaf in tree_leaves(item):
        if isinstance(leaf, (FakeTensor, *SYMBOLIC)):
            found.append(leaf)
        elif depth and not callable(leaf):
            found += find_traced(list(getattr(leaf, "__dict__", {}).values()), depth - 1)
    return found


def is_same(old: Any, new: Any) -> bool:
    """A trace then holds only for the sizes that make it so."""
    if old is new:
        return True
    if type(old) is int and isinstance(new, torch.SymInt):
        return new.node.hint == old and bool(new == old)
    if type(old) is type(new) and isinstance(old, tuple | list):
        return len(old) == len(new) and all(map(is_same, old, new))
    return type(old) is type(new) and isinstance(old, ATOMS) and repr(old) == repr(new)


def list_derived_weights(module: Any) -> list[str]:
    """The attributes that PyTorch computes again before each use, as it does for pruning."""
    if not isinstance(module, torch.nn.Module):
        return []
    hooks = [hook for hook in module._forward_pre_hooks.values() if type(hook).__module__.startswith("torch.")]
    hooks += [hook for hook in module._forward_pre_hooks.values() if hasattr(hook, "_tensor_name")]
    return ["_flat_weights", *(getattr(hook, name, "") for hook in hooks for name in ("name", "_tensor_name"))]


@dataclass
class Change:
    place: Place
    #: All that the place held.
    before: dict[Any, Any]
    key: Any
    old: Any
    new: Any
    #: The attribute or variable that was set or that leads to the place, if one is known, and what has it.
    name: str
    owner: Any

    def refuse(self) -> SideEffect:
        prefix = f"{type(self.owner).__name__}." if isinstance(self.owner, torch.nn.Module) else ""
        what = f"{prefix}{self.name}" if self.name else f"a {type(self.place.holder).__name__}"
        return SideEffect(f"a forward pass that changes {what}")

    @property
    def may_be_of_a_cache(self) -> bool:
        """A flag that changes stands for work that is done only once."""
        return isinstance(self.place.holder, dict) and type(self.old) is not bool

    @property
    def updates_a_buffer(self) -> bool:
        old, new = self.old, self.new
        if self.name != "_buffers" or not isinstance(old, FakeTensor) or not isinstance(new, FakeTensor):
            return False
        return (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device) and not new.requires_grad


class Effects:
    """Undoes the changes of a traced call, and refuses those that the trace cannot stand in for.

    It can for an assignment to a buffer, which becomes a write in place, and for a cache, which is left as it is.
    """

    def __init__(self, places: Sequence[Place], codes: Collection[CodeType]) -> None:
        self.places, self.codes = places, codes
        self.buffer_updates: list[Change] = []
        #: The tensors that may belong to a cache. They do if they turn out to be the same in every call.
        self.cached: list[tuple[torch.Tensor, Change]] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self.before = {place: place.read() for place in self.places}
        try:
            yield
        finally:
            changes = self._undo()
            self._clear_memos()
        self.buffer_updates = [change for change in changes if change.updates_a_buffer]
        changes = [c for c in changes if not c.updates_a_buffer and c.name not in list_derived_weights(c.owner)]
        changes = [change for change in changes if not is_same(change.old, change.new)]
        for change in changes:
            tensors = [tensor for tensor in find_traced(change.new) if isinstance(tensor, torch.Tensor)]
            # A single number is more likely a counter.
            self.cached += [(tensor, change) for tensor in tensors if any(str(size) != "1" for size in tensor.shape)]
        caches = [change.owner for _, change in self.cached]
        for change in changes:
            # Beside a cache, there may be a note of the sizes that it is for.
            if not change.may_be_of_a_cache or not any(change.owner is owner for owner in caches):
                raise change.refuse()

    def _list_changes(self) -> Iterator[Change]:
        for place, before in self.before.items():
            after = place.read()
            for key in before | after:
                old, new = before.get(key, ABSENT), after.get(key, ABSENT)
                if old is not new and key not in IGNORED_ATTRIBUTES:
                    yield Change(place, before, key, old, new, *self._find_name(place, key))

    def _undo(self) -> list[Change]:
        """A library may note what it likes in attributes of its own, unless it counts or keeps a result."""
        own = [code for code in self.codes if not is_library(code.co_filename)]
        words = {word for code in own for word in (*code.co_names, *code.co_freevars, *code.co_consts)}

        def matters(change: Change) -> bool:
            is_users = change.name in words if change.name else bool(own)
            return is_users or bool(find_traced(change.new)) or self._is_count_or_flag(change)

        changes = [(change, matters(change)) for change in self._list_changes()]
        important = [change for change, is_important in changes if is_important]
        may_repeat = any(not is_same(change.old, change.new) for change in important)
        for change, is_important in changes:
            # If PyTorch has to repeat the call, it must find the hooks that have removed themselves.
            if is_important or (may_repeat and isinstance(change.owner, torch.nn.Module)):
                change.place.restore(change.before, change.key)
        return important

    @staticmethod
    def _is_count_or_flag(change: Change) -> bool:
        if not isinstance(change.owner, torch.nn.Module) or change.name == "training":
            return False
        is_flag = type(change.old) is bool and not change.name.startswith("_")
        return is_flag or type(change.old) in (int, float) or isinstance(change.place.holder, list)

    def _find_name(self, place: Place, key: Any) -> tuple[str, Any]:
        passed = set()
        while place.owner is None:
            passed.add(place)
            ways = ((p, k) for p, items in self.before.items() for k, item in items.items() if item is place.holder)
            if not (way := next((way for way in ways if way[0] not in passed), None)):
                return "", None
            place, key = way
        return key, place.owner

    def _clear_memos(self) -> None:
        """Empties each `functools.cache` that the call has left a fake tensor in."""
        for memo in (item for item in gc.get_objects() if type(item) is functools._lru_cache_wrapper):
            code = getattr(memo.__wrapped__, "__code__", None)
            has_run = code and code in self.codes and not is_machinery(code.co_filename)
            if has_run and find_traced(gc.get_referents(memo)):
                memo.cache_clear()

    def finish(self, results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Writes the buffers. Returns the results, and after them what seems to be cached."""
        targets = [change.old for change in self.buffer_updates]
        results = [*results, *(tensor for tensor, _ in self.cached)]
        results = [r.clone() if any(torch._C._is_alias_of(r, target) for target in targets) else r for r in results]
        for target, value in zip(targets, [change.new.clone() for change in self.buffer_updates]):
            target.copy_(value)
        return results

    def verify_second_call(self, call: Callable[[], Any]) -> None:
        """Refuses a cache that changes again once it is filled: that is a state, such as a running mean."""
        first, second = (Effects(self.places, self.codes) for _ in range(2))
        with first.watching():
            call()
            stored = [(x, change) for change in first._list_changes() for x in find_traced(change.new)]
            versions = [getattr(x, "_version", 0) for x, _ in stored]
            with second.watching():
                call()
            expected = {(change.place, change.key) for change in self.buffer_updates}
            again = [change for change in second.buffer_updates if (change.place, change.key) not in expected]
            again += [change for _, change in second.cached]
            for (x, change), version in zip(stored, versions):
                again += [change] * (getattr(x, "_version", 0) != version and not change.updates_a_buffer)
        if again:
            raise again[0].refuse()

    def verify_caches(self, program: torch.export.ExportedProgram, written: Collection[str]) -> None:
        """Refuses what depends on the elements of an input, on a parameter, on a `written` buffer, or on chance."""
        kinds = {spec.arg.name: spec.kind for spec in program.graph_signature.input_specs}
        varying: set[torch.fx.Node] = set()
        for node in program.graph.nodes:
            is_source = kinds.get(node.name) in (InputKind.USER_INPUT, InputKind.PARAMETER)
            if is_source or node.name in written or is_random(node) or not varying.isdisjoint(list_read(node)):
                varying.add(node)
                # It may write through a view.
                writes = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
                while writes and node.all_input_nodes:
                    varying.add(node := node.all_input_nodes[0])
        outputs = program.graph.output_node().args[0]
        for (_, change), node in zip(reversed(self.cached), reversed(outputs)):
            if node in varying:
                raise change.refuse()


def is_random(node: torch.fx.Node) -> bool:
    if node.op == "get_attr":
        part = getattr(node.graph.owning_module, node.target)
        return isinstance(part, torch.fx.GraphModule) and any(map(is_random, part.graph.nodes))
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def list_read(node: torch.fx.Node) -> list[torch.fx.Node]:
    """The operands whose elements matter, and not only their shapes and types."""
    name, operands = getattr(node.target, "__name__", "").partition(".")[0], node.all_input_nodes
    if name.startswith(("sym_size", "new_")) or name.endswith("_like"):
        return operands[1:]
    return operands[:1] if name.endswith("_as") else operands
