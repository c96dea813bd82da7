"""The runtime's C API, as include/headwater/headwater.h declares it."""

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

from ._errors import Error, OutOfMemoryError
from ._programs import StrPath, find_programs

#: ONNX's number for each element type, under the name that NumPy and PyTorch share.
DTYPES = {"float32": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7, "bool": 9}
DTYPES |= {"float16": 10, "float64": 11, "uint32": 12, "uint64": 13, "bfloat16": 16}
DTYPE_NAMES = {number: name for name, number in DTYPES.items()}

FIXED_WEIGHTS, UPDATED_WEIGHTS, OPTIMIZER_STATE = 1, 2, 4
WEIGHTS = FIXED_WEIGHTS | UPDATED_WEIGHTS
OUT_OF_MEMORY = 3


class View(NamedTuple):
    """Dense elements that something else owns."""

    name: str
    dtype: int
    shape: Sequence[int]
    address: int


class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("shape", POINTER(c_int64)),
        ("data", c_void_p),
    )

    def view(self) -> View:
        return View(self.name.decode(), self.dtype, tuple(self.shape[: self.rank]), self.data or 0)


class Tensors(ctypes.Structure):
    _fields_ = (("items", POINTER(Tensor)), ("count", c_size_t))

    @classmethod
    def of(cls, views: Iterable[View]) -> "Tensors":
        items = [
            Tensor(name.encode(), dtype, len(shape), (c_int64 * len(shape))(*shape), address)
            for name, dtype, shape, address in views
        ]
        return cls((Tensor * len(items))(*items), len(items))

    def views(self) -> list[View]:
        return [self.items[i].view() for i in range(self.count)]


class StepResult(ctypes.Structure):
    _fields_ = (("loss", c_float), ("grad_norm", c_float))


class Peers(NamedTuple):
    """Connected processes. The functions work in place on host memory, as those of `headwater_group` do."""

    rank: int
    size: int
    #: Takes an address, a count of elements and the number of their type.
    sum: Callable[[int, int, int], None]
    #: Takes an address, a count of bytes and the rank that has them.
    broadcast: Callable[[int, int, int], None]


EXCHANGE = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_int64, c_int32)


class Group(ctypes.Structure):
    _fields_ = (
        ("rank", c_int32),
        ("size", c_int32),
        ("device", c_int32),
        ("context", c_void_p),
        ("sum", EXCHANGE),
        ("broadcast", EXCHANGE),
    )


def as_exchange(function: Callable[[int, int, int], None], failures: list[BaseException]) -> Any:
    """An exception cannot pass through C, so it waits in `failures`."""

    def exchange(context: int | None, address: int, count: int, detail: int) -> int:
        try:
            function(address, count, detail)
        except BaseException as failure:
            failures.append(failure)
            return 1
        return 0

    return EXCHANGE(exchange)


#: The functions that take a session and return an error, and their other parameters.
METHODS: dict[str, list[Any]] = {
    "list_inputs": [c_char_p, POINTER(Tensors)],
    "run": [c_char_p, Tensors, POINTER(Tensors)],
    "seed": [c_uint64, c_uint64],
    "step": [POINTER(Tensors), c_size_t, c_float, POINTER(StepResult)],
    "compute_gradients": [POINTER(Tensors), c_size_t, POINTER(c_float)],
    "update": [c_float, POINTER(StepResult)],
    "read_gradient": [c_char_p, POINTER(Tensor)],
    "evaluate": [POINTER(Tensors), c_size_t, POINTER(c_float)],
    "list_states": [c_int, POINTER(Tensors)],
    "list_used_states": [c_char_p, POINTER(Tensors)],
    "read_state": [c_char_p, POINTER(Tensor)],
    "write_state": [POINTER(Tensor)],
    "save_weights": [c_char_p],
    "save": [c_char_p],
    "restore": [c_char_p],
    "get_shard": [c_char_p, POINTER(c_int64), POINTER(c_int64)],
    "bind_states": [Tensors],
    "weights_changed": [],
    "set_stream": [c_void_p],
    "launch": [c_char_p, Tensors, c_int64, POINTER(Tensors)],
    "copy": [Tensors, POINTER(c_void_p)],
    "wait": [],
    "release_memory": [POINTER(c_int64), c_size_t],
}
FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "error_code": (c_int, [c_void_p]),
    "error_message": (c_char_p, [c_void_p]),
    "error_free": (None, [c_void_p]),
    "probe": (c_void_p, [c_char_p, POINTER(c_char_p)]),
    "open": (c_void_p, [c_char_p, c_char_p, POINTER(c_void_p)]),
    "open_in_group": (c_void_p, [c_char_p, c_char_p, POINTER(Group), POINTER(c_void_p)]),
    "close": (None, [c_void_p]),
    "peak_bytes": (c_int64, [c_void_p]),
    "step_count": (c_uint64, [c_void_p]),
}
FUNCTIONS |= {name: (c_void_p, [c_void_p, *parameters]) for name, parameters in METHODS.items()}


@functools.cache
def load() -> ctypes.CDLL:
    path = find_programs().parent / "lib/libheadwater.so"
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise Error(f"cannot load Headwater's runtime: {error}") from None
    for name, (result, parameters) in FUNCTIONS.items():
        function = getattr(library, f"headwater_{name}")
        function.restype, function.argtypes = result, parameters
    return library


def check(error: int | None) -> None:
    if not error:
        return
    library = load()
    code, message = library.headwater_error_code(error), library.headwater_error_message(error)
    library.headwater_error_free(error)
    raise (OutOfMemoryError if code == OUT_OF_MEMORY else Error)(message.decode(errors="replace"))


@functools.cache
def probe(device: str) -> str:
    """Names the device and its features, or raises an Error that says why it cannot be used."""
    description = c_char_p()
    check(load().headwater_probe(device.encode(), byref(description)))
    return (description.value or b"").decode()


def close(handle: c_void_p, owner: int) -> None:
    # A forked child, such as a data loader's, has no use of its parent's GPU.
    if os.getpid() == owner:
        load().headwater_close(handle)


class Runtime:
    """A `headwater_session`. Whoever reads what a call returns holds `lock` from before that call."""

    def __init__(
        self, program: StrPath, weights: StrPath | None = None, gpu: int = 0, peers: Peers | None = None
    ) -> None:
        self.lock = threading.RLock()
        self._handle = c_void_p()
        self._failures: list[BaseException] = []
        self._group = Group(size=1, device=gpu)
        if peers:
            exchanges = (as_exchange(function, self._failures) for function in (peers.sum, peers.broadcast))
            self._group = Group(peers.rank, peers.size, gpu, None, *exchanges)
        files = os.fsencode(program), weights and os.fsencode(weights)
        self._check(load().headwater_open_in_group(*files, byref(self._group), byref(self._handle)))
        self._close = weakref.finalize(self, close, self._handle, os.getpid())

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a loaded program cannot be copied or pickled")

    def close(self) -> None:
        with self.lock:
            self._close()

    def _invoke(self, function: str, *arguments: Any) -> Any:
        with self.lock:
            if not self._close.alive:
                raise Error("the session is closed")
            return getattr(load(), f"headwater_{function}")(self._handle, *arguments)

    def _check(self, error: int | None) -> None:
        if self._failures:
            load().headwater_error_free(error)
            raise self._failures.pop()
        check(error)

    def call(self, method: str, *arguments: Any) -> None:
        self._check(self._invoke(method, *arguments))

    def count(self, function: str) -> int:
        return self._invoke(function)

    def list(self, method: str, *arguments: Any) -> list[View]:
        """Calls a method whose last parameter receives tensors."""
        result = Tensors()
        with self.lock:
            self.call(method, *arguments, byref(result))
            return result.views()
