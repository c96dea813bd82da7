"""Describes all that a trace may depend on, apart from its inputs and the values of the weights.

That is the attributes of every module, the code of their classes, and the globals and closures of the user's functions.
The same walk lists what to look at before each call, in order to notice a change.
"""

import collections
import dis
import enum
import functools
import hashlib
import itertools
import logging
import operator
import os
import random
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ._cache import stamp
from ._engines import check_zero_stage, is_deepspeed_engine
from ._fallback import Unsupported, is_machinery
from ._places import Place
from ._process import describe_group
from ._tensors import is_plain, to_bytes

ATOMS = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    slice,
    enum.Enum,
    torch.dtype,
    torch.device,
    np.generic,
)
#: A model that reaches more than this is still watched, but its capture is not kept on disk.
MAX_OBJECTS = 500_000
#: A larger tensor that is not one of the model's weights would be copied into the program.
MAX_CONSTANT_ELEMENTS = 1 << 22
#: A larger NumPy array takes too long to compare before each call.
MAX_WATCHED_ELEMENTS = 1 << 16
#: Where Lightning keeps the loop that runs a module.
IGNORED_ATTRIBUTES = {"_trainer", "_fabric", "_current_fx_name", "_metric_attributes", "_param_requires_grad_state"}
#: A hash that a GenerationConfig keeps of itself, which is another in every process.
IGNORED_ATTRIBUTES |= {"_original_object_hash"}
#: What Python itself keeps in classes.
IGNORED_ATTRIBUTES |= {"_abc_impl", "__slotnames__"}
MODULE_ATTRIBUTES = {"forward", *vars(torch.nn.Module())}
#: The hooks that PyTorch calls for every module.
GLOBAL_HOOKS = torch.nn.modules.module._global_forward_pre_hooks, torch.nn.modules.module._global_forward_hooks


def is_library(path: str | None) -> bool:
    return not path or "-packages" + os.sep in path or is_machinery(path)


def get_file(owner: Any) -> str | None:
    if isinstance(owner, types.FunctionType):
        return owner.__code__.co_filename
    module = owner if isinstance(owner, types.ModuleType) else sys.modules.get(getattr(owner, "__module__", ""))
    return getattr(module, "__dict__", {}).get("__file__", "<main>" if module is sys.modules["__main__"] else None)


def list_names(code: types.CodeType, operations: Collection[str]) -> list[str]:
    """The names that these instructions use, in a function and in those inside it."""
    names = [instruction.argval for instruction in dis.get_instructions(code) if instruction.opname in operations]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += list_names(constant, operations)
    return sorted(set(names))


def list_slots(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def is_opaque(item: Any) -> bool:
    """Whether an object changes from call to call, and leaves no mark on a trace. An engine is reached by its hooks."""
    is_own = getattr(type(item), "is_headwater_wrapper", False)
    return is_own or isinstance(item, logging.Logger) or is_deepspeed_engine(item)


class Probe:
    """Iterates over what a function returns now."""

    def __init__(self, read: Callable[[], Iterable[Any]]) -> None:
        self.read = read

    def __iter__(self) -> Iterator[Any]:
        return iter(self.read())


class Fingerprint:
    """Of a module, and of a function that calls it, at one moment.

    Given the names that its traces have used, it leaves out the other attributes and methods of the user's classes,
    such as the counters and logs of a training loop. `outside` has the parameters that are not the module's own.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        function: Callable[..., Any],
        outside: Mapping[str, torch.Tensor],
        used: Collection[str] = (),
    ) -> None:
        self._used = used
        #: Parameters and buffers. One that is tied goes by its first name.
        self.weights: dict[str, torch.Tensor] = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
        known = set(map(id, self.weights.values()))
        self.weights |= {name: weight for name, weight in outside.items() if id(weight) not in known}
        for name, weight in self.weights.items():
            check_zero_stage(3 if hasattr(weight, "ds_status") else 0)
            if not is_plain(weight):
                raise Unsupported(f"the weight {name}, which is a {type(weight).__name__} or is not dense")
        self._names = {id(weight): name for name, weight in self.weights.items()}
        self._hash = hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}
        self._views: list[Iterable[Any]] = []
        self._constants: list[torch.Tensor] = []
        self._arrays: list[np.ndarray] = []
        #: Where a call could leave something behind.
        self.places: list[Place] = []
        #: The objects with a state that cannot be looked into or put back: generators, counters and small arrays.
        self.foreign: list[Any] = []
        self._pending: list[Any] = [GLOBAL_HOOKS, function, module]
        while self._pending and len(self._seen) < MAX_OBJECTS:
            self._visit(self._pending.pop())

        self.digest = self._hash.hexdigest()
        self.is_complete = not self._pending
        self._objects, self._tensors = self._list_objects(), self._list_tensors()
        del self._seen, self._hash, self._pending

    def _list_objects(self) -> list[Any]:
        return list(itertools.chain.from_iterable(self._views))

    def _list_tensors(self) -> list[Any]:
        weights = [(weight.data_ptr(), weight.shape, weight.requires_grad) for weight in self.weights.values()]
        return [weights, [constant._version for constant in self._constants], [a.tobytes() for a in self._arrays]]

    def is_current(self) -> bool:
        objects = self._list_objects()
        is_same = len(objects) == len(self._objects) and all(map(operator.is_, objects, self._objects))
        return is_same and self._list_tensors() == self._tensors

    def _note(self, *facts: Any, then: Iterable[Any] = ()) -> None:
        """Adds facts to the digest, and objects to those that are still to be described."""
        before = len(self._pending)
        self._pending.extend(then)
        self._hash.update(repr((facts, len(self._pending) - before)).encode())

    def _visit(self, item: Any) -> None:
        if isinstance(item, ATOMS):
            self._hash.update(f"{item!r},".encode())
        elif isinstance(item, tuple):
            self._note("tuple", then=item)
        elif id(item) in self._seen:
            self._note("again", self._seen[id(item)][0])
        else:
            self._seen[id(item)] = len(self._seen), item
            self._describe(item)

    def _describe(self, item: Any) -> None:
        if isinstance(item, dict | types.MappingProxyType):
            self._describe_mapping(item)
        elif isinstance(item, list | collections.deque):
            self._watch(Place(item), item)
            self._note("list", then=item)
        elif isinstance(item, set | frozenset):
            if isinstance(item, set):
                self._watch(Place(item), item)
            self._note(sorted(repr(member) for member in item if isinstance(member, ATOMS)))
        elif isinstance(item, torch.Tensor):
            self._describe_tensor(item)
        elif isinstance(item, np.ndarray):
            self._note(item.shape, item.dtype, item.size <= MAX_CONSTANT_ELEMENTS and item.tobytes())
            if item.size <= MAX_WATCHED_ELEMENTS:
                self._arrays.append(item)
                self.foreign.append(item)
        elif isinstance(item, np.random.Generator | np.random.RandomState | random.Random | itertools.count):
            self._note(type(item).__name__)
            self.foreign.append(item)
        elif isinstance(item, types.FunctionType):
            self._describe_function(item)
        elif isinstance(item, types.CodeType):
            self._note(item.co_code, item.co_names, then=item.co_consts)
        elif isinstance(item, type):
            self._describe_class(item)
        elif isinstance(item, types.ModuleType):
            self._note(item.__name__, stamp(get_file(item) or ""))
        elif isinstance(item, types.MethodType):
            self._note(then=(item.__func__, item.__self__))
        elif isinstance(item, functools.partial):
            self._note(then=(item.func, item.args, item.keywords))
        elif isinstance(item, staticmethod | classmethod | property):
            self._note(then=[item.fget if isinstance(item, property) else item.__func__])
        elif is_opaque(item):
            self._note("opaque")
        elif group := describe_group(item):
            self._note("group", group)
        elif isinstance(item, types.BuiltinFunctionType | torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            self._note(getattr(item, "__module__", ""), item.__name__)
        else:
            self._describe_object(item)

    def _watch(self, place: Place, view: Iterable[Any]) -> None:
        self.places.append(place)
        self._views.append(view)

    def _describe_object(self, item: Any) -> None:
        is_filtered = self._used and not is_library(get_file(type(item)))
        self._note(then=[type(item)])
        if names := [name for name in list_slots(type(item)) if not is_filtered or self._matters(name)]:
            slots = Place(item, names, item)
            self._watch(slots, Probe(lambda: slots.read().values()))
            self._note(then=slots.read().values())
        attributes = getattr(item, "__dict__", None)
        if not isinstance(attributes, dict) or id(attributes) in self._seen:
            self._note(then=[attributes])
        elif is_filtered:
            self._describe_members(attributes)
        else:
            self._seen[id(attributes)] = len(self._seen), attributes
            self._describe_mapping(attributes, item)

    def _describe_mapping(self, mapping: Mapping[Any, Any], owner: Any = None) -> None:
        self._watch(Place(mapping, owner=owner), mapping.values())
        kept = {key: value for key, value in mapping.items() if key not in IGNORED_ATTRIBUTES}
        self._note("dict", then=itertools.chain(kept, kept.values()))

    def _describe_tensor(self, tensor: torch.Tensor) -> None:
        name = self._names.get(id(tensor))
        self._note(name, tuple(tensor.shape), tensor.dtype, tensor.device.type, tensor.requires_grad)
        if name is None and is_plain(tensor) and tensor.numel() <= MAX_CONSTANT_ELEMENTS and not tensor.is_meta:
            self._hash.update(to_bytes(tensor))
            if not tensor.is_inference():
                self._constants.append(tensor)

    def _describe_class(self, kind: type) -> None:
        path = get_file(kind)

        if is_library(path):
            # A library's own code goes by its file, but the user may have replaced some of it.
            self._note(kind.__qualname__, then=(*kind.__bases__, sys.modules.get(kind.__module__)))
            if path and not is_machinery(path):
                self._describe_patches(vars(kind))
                self._describe_patches(vars(sys.modules[kind.__module__]))
            return
        self._note(kind.__qualname__, then=kind.__bases__)
        self.places.append(Place(kind, owner=kind))
        self._describe_members(vars(kind))

    def _describe_members(self, members: Mapping[str, Any]) -> None:
        def select() -> dict[str, Any]:
            return {name: member for name, member in members.items() if self._matters(name)}

        kept = select()
        self._views.append(members.values() if len(kept) == len(members) else Probe(lambda: select().values()))
        self._note(list(kept), then=kept.values())

    def _matters(self, name: str) -> bool:
        if name in IGNORED_ATTRIBUTES:
            return False
        return not self._used or name in self._used or name in MODULE_ATTRIBUTES or name.startswith("__")

    def _describe_patches(self, namespace: Mapping[str, Any]) -> None:
        if id(namespace) in self._seen:
            return
        self._seen[id(namespace)] = len(self._seen), namespace
        functions = {name: item for name, item in namespace.items() if isinstance(item, types.FunctionType)}
        files = {name: function.__code__.co_filename for name, function in functions.items()}
        self._note(files, then=(functions[name] for name, path in files.items() if not is_library(path)))

    def _describe_function(self, function: types.FunctionType) -> None:
        code, cells = function.__code__, function.__closure__ or ()

        def read_cells() -> Iterator[Any]:
            return (cell.cell_contents for cell in cells if cell != types.CellType())

        self.places += [Place(cell, [name], function) for name, cell in zip(code.co_freevars, cells)]
        if is_library(code.co_filename):
            self._note(function.__qualname__, stamp(code.co_filename), then=read_cells())
            return
        # The function reads its globals, and the attributes of any module of the user's among them.
        places = [(function.__globals__, name) for name in list_names(code, ("LOAD_GLOBAL", "LOAD_NAME"))]
        for module in [space.get(name) for space, name in places]:
            if isinstance(module, types.ModuleType) and not is_library(get_file(module)):
                places += [(vars(module), name) for name in list_names(code, ("LOAD_ATTR", "LOAD_METHOD"))]
        probe = Probe(lambda: itertools.chain(read_cells(), (space.get(name) for space, name in places)))
        names = [
            *list_names(code, ["STORE_GLOBAL"]),
            *(name for space, name in places if space is function.__globals__),
        ]
        self._watch(Place(function.__globals__, names, function), probe)
        self._note(then=(code, function.__defaults__, function.__kwdefaults__, *probe))
        self._describe_mapping(vars(function), function)
