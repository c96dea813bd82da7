"""Stands guard while a model is traced, over what a trace would silently get wrong."""

import contextlib
import inspect
import io
import logging
import operator
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, ClassVar

import torch
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from ._fallback import SideEffect, Unsupported, find_caller
from ._functions import CustomFunctions
from ._tensors import is_plain

#: Tracing changes the state of the whole process.
LOCK = threading.RLock()
CURRENT = threading.local()
RUN_SCRIPT = torch.jit.ScriptFunction.__call__
RECURRENT = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu


def is_tracing() -> bool:
    return getattr(CURRENT, "is_tracing", False)


class SizeTensors:
    """Follows `torch.tensor(size)` through sums and products, so that it can be the bound of a slice."""

    FORMULAS: ClassVar[dict[str, Callable[..., Any]]] = dict(
        tensor=lambda size: size, add=operator.add, sub=operator.sub, mul=operator.mul, rsub=lambda x, y: y - x
    )

    def __init__(self) -> None:
        self.sizes: dict[int, tuple[torch.Tensor, int, Any]] = {}

    def find(self, item: Any) -> Any:
        """The size that a tensor holds, in place of the tensor and wherever it lies in an index."""
        if isinstance(item, slice):
            return slice(*self.find((item.start, item.stop, item.step)))
        if type(item) is tuple:
            return tuple(map(self.find, item))
        tensor, version, size = self.sizes.get(id(item), (None, 0, item))
        return size if tensor is None or tensor._version == version else item

    def note(self, name: str, args: Sequence[Any], result: Any) -> None:
        if name in self.FORMULAS:
            sizes = self.find(tuple(args))
            if all(type(size) in (int, torch.SymInt) for size in sizes):
                self.sizes[id(result)] = result, result._version, self.FORMULAS[name](*sizes)


def recur_by_layers(function: Any, x: torch.Tensor, start: Any, weights: Sequence[Any], *settings: Any) -> Any:
    """Traced as a whole, recurrent layers lose the dropout between them, and an LSTM's last state gains an axis."""
    has_biases, count, rate, is_training, is_bidirectional, *rest = settings
    starts = [start] if isinstance(start, torch.Tensor) else list(start)
    size, directions, ends = len(weights) // count, 1 + is_bidirectional, []
    for layer in range(count):
        own = [state[layer * directions : (layer + 1) * directions] for state in starts]
        x = torch.dropout(x, rate, is_training) if layer else x
        operands = x, own if function is torch.lstm else own[0], weights[layer * size : (layer + 1) * size]
        x, *states = function(*operands, has_biases, 1, 0.0, is_training, is_bidirectional, *rest)
        ends.append([state.reshape(first.shape) for state, first in zip(states, own)])
    return x, *(torch.cat(states) for states in zip(*ends))


def locate(tensor: torch.Tensor) -> tuple[Any, ...]:
    """What a tensor has in common with itself when it is detached."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def is_in_place(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name.startswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and hasattr(torch.Tensor, f"__{name[3:]}"))
    return name.endswith("_") and name != "requires_grad_"


class Interceptor(TorchFunctionMode):
    """Decides LayerDrop's `torch.rand([]) < 0`, refuses hooks on gradients, and notes what torch.export overlooks."""

    def __init__(self) -> None:
        super().__init__()
        self.draw: torch.Tensor | None = None
        self.size_tensors = SizeTensors()
        #: Where each function was first called. A graph knows only the lines of methods named `forward`.
        self.sources: dict[str, str] = {}
        #: Those that were reached other than as attributes of the model. They come out of the trace as constants.
        self.parameters: dict[int, torch.Tensor] = {}

    def refuse_real_writes(self, targets: Sequence[Any]) -> None:
        """torch.export would really make them, and PyTorch then once more."""
        for target in targets:
            if isinstance(target, torch.Tensor) and is_plain(target):
                raise SideEffect("writing to a tensor that is no buffer of the model", find_caller())

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "").strip("_")
        if name not in self.sources:
            self.sources[name] = find_caller()
        if name in ("register_hook", "retain_grad", "backward"):
            raise Unsupported(f"a call of Tensor.{name}", find_caller())
        if getattr(function, "__self__", None) is torch._C.TensorBase.data:
            if name == "set":
                raise Unsupported("an assignment to Tensor.data", find_caller())
            function = torch.Tensor.detach
        for arg in (*args, *(kwargs or {}).values()):
            items = arg if isinstance(arg, list | tuple) else [arg]
            self.parameters |= {id(item): item for item in items if type(item) is torch.nn.Parameter}
        if args and is_in_place(function):
            self.refuse_real_writes(args[0] if isinstance(args[0], list | tuple) else args[:1])
        is_comparison = name in ("lt", "le", "gt", "ge") and len(args) == 2 and type(args[1]) in (int, float)
        if is_comparison and args[0] is self.draw and not 0 < args[1] < 1:
            return (args[1] >= 1) == (name in ("lt", "le"))
        # NEFTune gives its bounds as tensors, which PyTorch would read as numbers.
        if name == "uniform" and len(args) == 3 and any(isinstance(bound, torch.Tensor) for bound in args[1:]):
            return args[0].uniform_().mul_(args[2] - args[1]).add_(args[1])
        # A packed sequence comes with one more argument in front.
        if function in RECURRENT and isinstance(args[3], bool):
            return recur_by_layers(function, *args)
        if name == "getitem":
            args = args[0], self.size_tensors.find(args[1])
        result = function(*args, **(kwargs or {}))
        # An op in place would pass for its plain namesake.
        if not kwargs and not any(result is arg for arg in args):
            self.size_tensors.note(name, args, result)
        if function is torch.rand and all(type(size) is int and size == 1 for size in result.shape):
            self.draw = result
        return result


def run_as_python(script: Any, /, *args: Any, **kwargs: Any) -> Any:
    original = getattr(script, "_torchdynamo_inline", None)
    return original(*args, **kwargs) if original else RUN_SCRIPT(script, *args, **kwargs)


@contextlib.contextmanager
def record_code(codes: set[CodeType], hear: Callable[[FrameType], bool]) -> Iterator[None]:
    """Collects every function that runs. `hear` gets its frame, and says whether it wants those of later calls."""

    def note(frame: FrameType) -> bool:
        codes.add(frame.f_code)
        return hear(frame)

    monitoring: Any = getattr(sys, "monitoring", None)
    free = [tool for tool in (3, 4) if monitoring and monitoring.get_tool(tool) is None]
    with contextlib.ExitStack() as stack:
        if free:
            # This hears of most functions only once, and so costs nothing.
            def on_start(code: Any, offset: int) -> Any:
                return None if note(sys._getframe(1)) else monitoring.DISABLE

            monitoring.use_tool_id(free[0], "headwater")
            stack.callback(monitoring.free_tool_id, free[0])
            monitoring.register_callback(free[0], monitoring.events.PY_START, on_start)
            monitoring.restart_events()
            monitoring.set_events(free[0], monitoring.events.PY_START)
            stack.callback(monitoring.set_events, free[0], 0)
        else:
            finished: set[CodeType] = set()

            def on_call(frame: FrameType, *_: Any) -> None:
                if frame.f_code not in finished and not note(frame):
                    finished.add(frame.f_code)

            stack.callback(sys.settrace, sys.gettrace())
            sys.settrace(on_call)
        yield


@contextlib.contextmanager
def keep_attributes(module: torch.nn.Module) -> Iterator[None]:
    """torch.export leaves copies in place of lists and dictionaries, which their other holders would not share."""
    saved = [(vars(part), dict(vars(part))) for part in module.modules()]
    try:
        yield
    finally:
        for attributes, old in saved:
            attributes.update(old)


def refuse_hidden_state(codes: Collection[CodeType]) -> None:
    """Refuses code that reads or sets what no fingerprint sees."""
    if inspect.unwrap(torch.manual_seed).__code__ in codes:
        raise Unsupported("a forward pass that seeds PyTorch's random numbers")
    if any("_trainer" in code.co_names for code in codes):
        raise Unsupported("a forward pass that uses its trainer, as `current_epoch`, `global_step` and `log` do")


@contextlib.contextmanager
def tracing(functions: CustomFunctions) -> Iterator[None]:
    """Surrounds torch.export. What that would print about a failure goes into the one warning instead."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(LOCK)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        # Choosing a library for a convolution would put conditions on its sizes.
        stack.enter_context(torch.backends.nnpack.flags(enabled=False))
        # An LSTM then decomposes into plain ops.
        stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mkldnn.enabled = False
        # As under torch.compile, a distribution does not test the elements of its arguments.
        stack.callback(Distribution.set_default_validate_args, Distribution._validate_args)
        Distribution.set_default_validate_args(False)
        # TorchScript would fix every size that it reads.
        stack.callback(setattr, torch.jit.ScriptFunction, "__call__", RUN_SCRIPT)
        torch.jit.ScriptFunction.__call__ = run_as_python
        # When it fails, torch.export leaves a hook of its own here.
        hooks = torch.nn.modules.module._global_buffer_registration_hooks
        stack.callback(hooks.update, dict(hooks))
        stack.callback(hooks.clear)
        stack.enter_context(functions.intercepting())
        CURRENT.is_tracing = True
        stack.callback(setattr, CURRENT, "is_tracing", False)
        yield
