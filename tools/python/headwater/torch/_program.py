"""A compiled capture, which runs on PyTorch's memory and in order with its stream."""

import ctypes
import functools
import heapq
import weakref
from collections.abc import Mapping
from ctypes import byref
from typing import Any

import torch

from .. import _native
from .._errors import Error, OutOfMemoryError, UsageError
from .._native import Peers, Runtime, Tensors
from .._programs import find_programs, run_compiler, scratch_folder, spell_flags
from ._cache import DiskCache, digest, stamp
from ._capture import Capture
from ._fallback import Unsupported
from ._tensors import DTYPES_BY_NUMBER, make_bindable, refuse_overlaps, view_of

PROGRAMS: "weakref.WeakSet[Program]" = weakref.WeakSet()


def release_memory() -> None:
    """Gives back the memory that compiled models keep for their temporaries, as `torch.cuda.empty_cache` does."""
    for program in list(PROGRAMS):
        program.release_memory()


class Binary:
    """What `headwater compile` makes of a capture. An `example` is an .npz file that stands for its inputs."""

    def __init__(self, capture: Capture, example: bytes = b"", **flags: Any) -> None:
        self.tables, self.flags = capture.tables, flags
        self.weight_order, self.written_buffers = capture.weight_order, capture.written_buffers
        cache, compiler = DiskCache("programs"), stamp(find_programs() / "headwater")
        self.key = digest(capture.model, example, spell_flags(flags), compiler, _native.probe(flags["device"]))
        if stored := cache.lookup(self.key):
            self.data = stored[0]
            return
        with scratch_folder() as folder:
            model, data, program = folder / "capture.onnx", folder / "example.npz", folder / "program.hwp"
            model.write_bytes(capture.model)
            data.write_bytes(example)
            try:
                run_compiler("compile", model, output=program, data=data if example else None, **flags)
            except UsageError:
                raise
            except Error as error:
                problem = str(error).replace(f"{model}: ", "").splitlines()[0]
                # PyTorch would need still more.
                if "does not fit in" in problem:
                    raise OutOfMemoryError(problem) from error
                raise Unsupported(f"its capture ({problem})") from error
            self.data = program.read_bytes()
        cache.store(self.key, self.data)

    def load(self, device: torch.device, peers: Peers | None) -> Runtime:
        with scratch_folder() as folder:
            (folder / "program.hwp").write_bytes(self.data)
            return Runtime(folder / "program.hwp", gpu=device.index or 0, peers=peers)


def draw_seed(device: torch.device) -> tuple[int, int]:
    """Draws from the device's generator, so that `torch.manual_seed` and a checkpoint's random state decide dropout."""
    if device.type != "cuda":
        return int(torch.randint(2**62, (), device="cpu")), 0
    generator = torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return (generator.initial_seed() + (offset >> 34)) % 2**64, offset >> 2


class Frame:
    """Holds what one forward pass has saved, for as long as it lives."""

    def __init__(self, free: list[int]) -> None:
        self.number = heapq.heappop(free)
        weakref.finalize(self, heapq.heappush, free, self.number)


class Program:
    def __init__(self, binary: Binary, device: torch.device, peers: Peers | None = None) -> None:
        self.device, self.runtime = device, binary.load(device, peers)
        self.weight_names = []
        for view in self.runtime.list("list_states", _native.WEIGHTS):
            if view.name in binary.tables:
                table = ctypes.create_string_buffer(binary.tables[view.name])
                self.runtime.call("write_state", Tensors.of([view._replace(address=ctypes.addressof(table))]).items)
            else:
                self.weight_names.append(view.name)
        self.updated_names = [view.name for view in self.runtime.list("list_states", _native.UPDATED_WEIGHTS)]
        self._fixed_names = {*self.weight_names} - {*self.updated_names}
        self.optimizer_state = self.runtime.list("list_states", _native.OPTIMIZER_STATE)
        self._weights: Mapping[str, torch.Tensor] = {}
        #: For each state, the caller's elements and those that the runtime uses; and the states where these differ.
        self._bound: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self._copied: list[str] = []
        self._versions: list[object] = []
        #: How many forward passes it has made, and the versions of its buffers at the first.
        self.passes = 0
        self.first_versions: dict[str, int] = {}
        self._free_frames: list[int] = []
        self._frames = 0
        PROGRAMS.add(self)

    def close(self) -> None:
        PROGRAMS.discard(self)
        self.runtime.call("wait")
        self.runtime.close()

    @functools.cached_property
    def backward_names(self) -> list[str]:
        """The weights that the backward pass reads where they lie, and that the program does not update."""
        names = (view.name for view in self.runtime.list("list_used_states", b"backward"))
        return [name for name in names if name in self._fixed_names]

    def get_shard_start(self, state: str) -> int:
        start, total = ctypes.c_int64(), ctypes.c_int64()
        self.runtime.call("get_shard", state.encode(), byref(start), byref(total))
        return start.value

    def bind(self, states: Mapping[str, torch.Tensor]) -> None:
        """Has the program use these tensors in place. It keeps their memory alive."""
        moved = {
            name: tensor
            for name, tensor in states.items()
            if name not in self._bound or self._bound[name][0].data_ptr() != tensor.data_ptr()
        }
        for name, tensor in moved.items():
            if tensor.device != self.device:
                raise Unsupported(f"{name}, which is on {tensor.device} and not on {self.device}")
        if moved:
            refuse_overlaps({name: states[name] for name in states if name not in self._fixed_names})
            dense = {name: make_bindable(t, t.requires_grad and name in self._fixed_names) for name, t in moved.items()}
            self.runtime.call("wait")
            self.runtime.call("bind_states", Tensors.of(view_of(*state) for state in dense.items()))
            self._bound |= {name: (tensor.data, dense[name]) for name, tensor in moved.items()}
            self._copied = [name for name, (own, used) in self._bound.items() if own.data_ptr() != used.data_ptr()]

    def bind_weights(self, weights: Mapping[str, torch.Tensor]) -> None:
        if weights is not self._weights:
            self.bind({name: weights[name] for name in self.weight_names})
            self._weights = weights

    def _list_versions(self) -> list[object]:
        try:
            return [self._weights[name]._version for name in self.weight_names]
        except RuntimeError:
            # A tensor that was made in inference mode has none, and so always counts as written.
            return [object()]

    def refresh_if_written(self) -> None:
        """Renews the working copies if anything but this program has written a weight."""
        if self._list_versions() != self._versions:
            self.runtime.call("weights_changed")

    def note_updates(self, records_versions: bool = False) -> None:
        """Tells autograd, and the other programs, that this one has written weights."""
        torch.autograd.graph.increment_version([self._weights[name] for name in self.updated_names])
        if records_versions:
            self._versions = self._list_versions()

    def new_frame(self) -> Frame:
        if not self._free_frames:
            self._free_frames.append(self._frames)
            self._frames += 1
        return Frame(self._free_frames)

    def release_memory(self) -> None:
        kept = [number for number in range(self._frames) if number not in self._free_frames]
        self.runtime.call("release_memory", (ctypes.c_int64 * len(kept))(*kept), len(kept))

    def launch(
        self,
        entry: str,
        inputs: Mapping[str, torch.Tensor],
        frame: Frame | None = None,
        seed: tuple[int, int] | None = None,
    ) -> dict[str, torch.Tensor]:
        """On a GPU, this returns once the work is queued, as PyTorch's ops do."""
        dense = {name: tensor.contiguous() for name, tensor in inputs.items()}
        results = Tensors()
        arguments = entry.encode(), Tensors.of(view_of(*item) for item in dense.items()), frame.number if frame else 0
        with self.runtime.lock:
            for own, used in map(self._bound.__getitem__, self._copied):
                used.copy_(own)
            if self.device.type == "cuda":
                self.runtime.call("set_stream", torch.cuda.current_stream(self.device).cuda_stream)
            if seed:
                self.runtime.call("seed", *seed)
            try:
                self.runtime.call("launch", *arguments, byref(results))
            except OutOfMemoryError:
                # The runtime allocates before it writes any state.
                release_memory()
                torch.cuda.empty_cache()
                self.runtime.call("launch", *arguments, byref(results))
            outputs = {
                view.name: torch.empty(view.shape, dtype=DTYPES_BY_NUMBER[view.dtype], device=self.device)
                for view in results.views()
            }
            targets = [output.data_ptr() for output in outputs.values()]
            self.runtime.call("copy", results, (ctypes.c_void_p * len(targets))(*targets))
            if self.device.type != "cuda":
                self.runtime.call("wait")
            for own, used in (self._bound[name] for name in self._copied if name not in self._fixed_names):
                own.copy_(used)
        return outputs
