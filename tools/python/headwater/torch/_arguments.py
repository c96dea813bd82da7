"""The arguments of a call, taken apart into tensors and constants."""

import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ._fallback import Unsupported
from ._fingerprint import ATOMS, list_slots
from ._tensors import is_plain

MAX_RECORD_DEPTH = 8


def is_record(item: Any) -> bool:
    return isinstance(item, UserDict) or (dataclasses.is_dataclass(item) and not isinstance(item, type))


@dataclasses.dataclass
class Record:
    """Stands in a tree for a dataclass, or for a dictionary of another class, such as a tokenizer's result."""

    kind: type
    members: dict[str, Any]


def open_records(tree: Any, depth: int = 0) -> Any:
    def open_one(item: Any) -> Any:
        if not is_record(item) or depth == MAX_RECORD_DEPTH:
            return item
        slots = {name: getattr(item, name) for name in list_slots(type(item)) if hasattr(item, name)}
        members = getattr(item, "__dict__", {}) | slots
        # A tokenizer's result knows its text. A trace that asks for that fails, and PyTorch is given the original.
        if isinstance(item, UserDict) and "_encodings" in members:
            members["_encodings"] = None
        return Record(type(item), open_records(members, depth + 1))

    return pytree.tree_map(open_one, tree)


def rebuild_record(children: Iterable[Any], kind: Any) -> Any:
    (members,) = children
    record = object.__new__(kind)
    for name, member in members.items():
        object.__setattr__(record, name, member)
    return record


pytree.register_pytree_node(
    Record,
    lambda record: ([record.members], record.kind),
    rebuild_record,
    flatten_with_keys_fn=lambda record: ([(pytree.SequenceKey(0), record.members)], record.kind),
)


class Arguments:
    """The arguments of a call: tensors, which become inputs, and constants, which are part of the trace."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self._tree = tuple(args), dict(kwargs)
        self._leaves, self._structure = pytree.tree_flatten(self._tree)
        if any(map(is_record, self._leaves)):
            self._tree = open_records(self._tree)
            self._leaves, self._structure = pytree.tree_flatten(self._tree)
        #: One that is given twice is listed once.
        self.tensors = list({id(leaf): leaf for leaf in self._leaves if isinstance(leaf, torch.Tensor)}.values())
        self._numbers = {id(tensor): number for number, tensor in enumerate(self.tensors)}
        self.grad_enabled = torch.is_grad_enabled()
        #: Two calls with the same signature differ only in the sizes and the elements of their tensors.
        self.signature = repr((self._structure, self.grad_enabled, *map(self._describe, self._leaves)))

    def _describe(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and is_plain(leaf):
            needs_gradient = leaf.requires_grad and self.grad_enabled
            return self._numbers[id(leaf)], leaf.dtype, leaf.ndim, leaf.device.type, needs_gradient
        if not isinstance(leaf, ATOMS):
            raise Unsupported(f"a call with an argument of type {type(leaf).__name__}")
        return leaf

    def name_tensors(self) -> list[str]:
        paths = pytree.tree_leaves_with_path(self._tree)
        labels = {id(leaf): pytree.keystr(path[1:]).strip("[']") for path, leaf in reversed(paths)}
        return [f"input.{index}.{labels[id(tensor)]}" for index, tensor in enumerate(self.tensors)]

    def call(self, function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Any:
        """Calls the function with these tensors in place of the given ones."""
        leaves = [tensors[self._numbers[id(leaf)]] if isinstance(leaf, torch.Tensor) else leaf for leaf in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        return function(*args, **kwargs)
