"""What a forward pass asks about its process: its rank, the environment, and the settings of libraries.

A trace has the answers built in. So the questions are noted while it is made, and are put again before each use of it.
"""

import contextlib
import dis
import importlib
import importlib.util
import operator
import os
import sys
import threading
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import distributed

from ._cache import digest
from ._fallback import MACHINERY, is_machinery

#: A function of this file, and its arguments.
Question = tuple[Any, ...]

PLAIN = frozenset({type(None), bool, int, float, str, torch.dtype})
LAYERS, DISTRIBUTED = (os.path.join(MACHINERY[0], folder, "") for folder in ("nn", "distributed"))
#: The tracer runs these for its sizes.
SOLVERS = "sympy.", "mpmath."
READ_ENVIRONMENT = type(os.environ).__getitem__.__code__
#: PyTorch's settings, as functions and attributes below `torch`.
SETTINGS = [
    *("get_default_device", "get_num_threads", "initial_seed", "get_float32_matmul_precision", "is_anomaly_enabled"),
    "are_deterministic_algorithms_enabled",
    *("cuda.is_available", "cuda.device_count", "cuda.current_device", "cuda.get_device_capability"),
    *("backends.cuda.matmul.allow_tf32", "backends.cuda.flash_sdp_enabled", "backends.cuda.mem_efficient_sdp_enabled"),
    *("backends.cudnn.allow_tf32", "backends.cudnn.benchmark", "backends.cudnn.deterministic"),
]


def ask_torch(path: str) -> Any:
    try:
        setting = operator.attrgetter(path)(torch)
        return setting() if callable(setting) else setting
    except (AssertionError, RuntimeError):
        # There is no GPU, or TF32 has been set in two ways.
        return None


def ask_autocast_types() -> Any:
    return torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda")


def ask_environment(name: str) -> str | None:
    return os.environ.get(name)


def ask_whether_distributed() -> bool:
    return distributed.is_initialized()


def ask_groups() -> Any:
    if not distributed.is_initialized():
        return None
    members = distributed.distributed_c10d._world.pg_group_ranks
    return distributed.get_rank(), str(distributed.get_backend()), list(members.values())


def ask_accelerate() -> Any:
    module = importlib.import_module("accelerate.state")
    states = module.PartialState._shared_state, module.AcceleratorState._shared_state
    return [{name: value for name, value in state.items() if isinstance(value, int | str)} for state in states]


def ask_global(module: str, name: str) -> Any:
    """Of an object, only the type counts. A module that is missing is one that the forward pass would import."""
    try:
        value = vars(sys.modules.get(module) or importlib.import_module(module)).get(name)
    except ImportError:
        return None
    return value if type(value) in PLAIN else [type(value).__name__]


def answer(question: Question) -> Any:
    return question[0](*question[1:])


def describe_group(item: Any) -> Any:
    """This process's place in a group, or None for any other object."""
    if not distributed.is_available() or not isinstance(item, distributed.ProcessGroup):
        return None
    return item.rank(), item.size(), distributed.distributed_c10d._world.pg_group_ranks.get(item)


class Premises:
    """The answers that a trace has built in. Only their digest is stored, since the environment may hold secrets."""

    def __init__(self, questions: Sequence[Question], answers: str) -> None:
        self.questions, self.digest = questions, answers
        self._known: list[Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Premises, (self.questions, self.digest)

    def hold(self) -> bool:
        answers = list(map(answer, self.questions))
        if answers != self._known and digest(answers) == self.digest:
            self._known = answers
        return answers == self._known


def is_models(code: types.CodeType) -> bool:
    return not is_machinery(code.co_filename) or code.co_filename.startswith(LAYERS)


def list_imports(steps: Sequence[dis.Instruction], package: str | None) -> Iterator[str]:
    """The modules that these instructions import, each with its outermost package."""
    for level, step in zip(steps, steps[2:]):
        if step.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                yield from (name, name.partition(".")[0])


class Reader:
    """A function that has run, and the variables of modules that it may have read."""

    def __init__(self, frame: types.FrameType) -> None:
        steps = [step for step in dis.get_instructions(frame.f_code) if step.opname != "EXTENDED_ARG"]
        self._namespace, self._names = frame.f_globals, frame.f_code.co_names
        self._globals = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
        self.imports = list(list_imports(steps, frame.f_globals.get("__package__")))

    def list_variables(self) -> Iterator[tuple[dict[str, Any], str]]:
        """Its own globals, and the attributes that it names of each module that it imports or reaches."""
        pending = [(self._namespace, self._globals), (sys.modules, self.imports)]
        seen: set[int] = set()
        while pending:
            namespace, names = pending.pop()
            for name in filter(namespace.__contains__, names):
                value = namespace[name]
                if not isinstance(value, types.ModuleType):
                    if not callable(value) and not name.startswith("__"):
                        yield namespace, name
                elif id(value) not in seen:
                    seen.add(id(value))
                    pending.append((vars(value), list(self._names)))


class Inquiry:
    """Notes the questions that the model's code puts during a trace. Those of PyTorch's tracer do not count."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._answers: dict[Question, Any] = {}
        #: The functions that have import statements, and what those name.
        self._importers: list[Reader] = []
        self._imported: set[str] = set()

    def _note(self, *question: Any) -> None:
        if question not in self._answers:
            self._answers[question] = answer(question)

    def _is_watched(self, namespace: dict[str, Any]) -> bool:
        """A fingerprint has the user's own modules, unless only an import inside a function leads to them."""
        path, name = namespace.get("__file__"), namespace.get("__name__", "")
        if not path or is_machinery(path) or getattr(sys.modules.get(name), "__dict__", None) is not namespace:
            return False
        return "-packages" + os.sep in path or name.partition(".")[0] in self._imported

    def _note_variables(self, reader: Reader) -> None:
        for namespace, name in reader.list_variables():
            if self._is_watched(namespace):
                self._note(ask_global, namespace["__name__"], name)

    def hear(self, frame: types.FrameType) -> bool:
        """Takes a function that is starting. Returns whether its later calls matter too."""
        code, caller, module = frame.f_code, frame.f_back, str(frame.f_globals.get("__name__"))
        if threading.get_ident() != self._thread:
            return True
        if code is READ_ENVIRONMENT:
            while caller and caller.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc"):
                caller = caller.f_back
            if caller and is_models(caller.f_code) and isinstance(name := frame.f_locals["key"], str):
                self._note(ask_environment, name)
            return True
        if code.co_filename.startswith(DISTRIBUTED):
            if caller and is_models(caller.f_code) and code.co_name != "is_available":
                self._note(ask_whether_distributed if code.co_name == "is_initialized" else ask_groups)
            return True
        if module == "accelerate.state" and code.co_name == "__init__":
            self._note(ask_accelerate)
        if not is_machinery(code.co_filename) and not module.startswith(SOLVERS) and code.co_name != "<module>":
            if (reader := Reader(frame)).imports:
                self._importers.append(reader)
                self._imported.update(reader.imports)
            self._note_variables(reader)
        return False

    def conclude(self, codes: Collection[types.CodeType]) -> Premises:
        """What has changed since it was asked is a library's own note, as of a warning that it has given."""
        # A module may not have been loaded yet when the function that imports it began.
        for reader in self._importers:
            self._note_variables(reader)
        questions = [question for question, old in self._answers.items() if answer(question) == old]
        # A function in C cannot be heard, so these go by their names.
        names = {name for code in codes if not is_machinery(code.co_filename) for name in code.co_names}
        # To ask about a GPU may start it, so that is done only after the model.
        started = {f"cuda.{code.co_name}" for code in codes if code.co_filename == torch.cuda.__file__}
        for path in SETTINGS:
            if path.rpartition(".")[2] in names and (path in started or not path.startswith("cuda.")):
                questions.append((ask_torch, path))
        if not names.isdisjoint(("get_autocast_dtype", "get_autocast_cpu_dtype", "get_autocast_gpu_dtype")):
            questions.append((ask_autocast_types,))
        questions.append((ask_torch, "get_default_dtype"))
        return Premises(questions, digest(list(map(answer, questions))))
