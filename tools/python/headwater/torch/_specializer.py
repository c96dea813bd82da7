"""Finds the capture that is right for a call: in memory, on disk, or by tracing."""

import functools
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ._arguments import Arguments
from ._cache import DiskCache, digest, stamp
from ._capture import Capture
from ._fallback import Options, SideEffect, Unsupported
from ._fingerprint import Fingerprint
from ._program import Binary, Program

#: A model that needs more is taken to change on every call.
MAX_CAPTURES = 24
#: How many states of a model, such as training and evaluation, are told apart without describing it again.
MAX_FINGERPRINTS = 4


@functools.cache
def describe_software() -> str:
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return digest(sys.version, torch.__version__, *sources)


@dataclass
class Family:
    """The captures for one state of the model and one signature."""

    captures: list[Capture] = field(default_factory=list)
    shapes: list[list[torch.Size]] = field(default_factory=list)
    failure: Unsupported | None = None

    def choose_dynamic_axes(self, tensors: Sequence[torch.Tensor]) -> set[tuple[int, int]]:
        """The batch, the axes of tokens and masks, and any other whose size has been seen to change."""
        self.shapes.append([tensor.shape for tensor in tensors])
        token_axes = {axis for tensor in tensors if not tensor.is_floating_point() for axis in enumerate(tensor.shape)}
        return {
            (index, axis)
            for index, tensor in enumerate(tensors)
            for axis, size in enumerate(tensor.shape)
            if size > 1
            and (axis == 0 or (axis, size) in token_axes or any(seen[index][axis] != size for seen in self.shapes))
        }


@dataclass
class Pause:
    """A side effect may end, as after a first call. While it lasts, the model is looked at ever more rarely."""

    reason: SideEffect
    length: int = 0
    remaining: int = 0


@dataclass
class Call:
    """A call that a capture is right for."""

    arguments: Arguments
    capture: Capture
    fingerprint: Fingerprint
    device: torch.device
    precision: str
    #: The tensors as the capture takes them.
    tensors: list[torch.Tensor]

    @property
    def inputs(self) -> dict[str, torch.Tensor]:
        return dict(zip(self.capture.inputs, self.tensors))


class Specializer:
    """The captures of `function`, whose weights are those of `module`, and the programs that are made from them."""

    is_headwater_wrapper = True

    def __init__(self, module: torch.nn.Module, function: Callable[..., Any], options: Options) -> None:
        self.module, self.function, self.options = module, function, options
        #: Whether a capture for few sizes falls out of use once there is a later one that takes them too.
        self.prefers_general = False
        self._fingerprints: list[Fingerprint] = []
        self._families: dict[tuple[str, str], Family] = {}
        self._binaries: dict[tuple[Any, ...], Binary | Unsupported] = {}
        self._programs: dict[tuple[Binary, torch.device], Program] = {}
        self._attempts = 0
        self._own_buffers: dict[tuple[str, str], torch.Tensor] = {}
        self._pauses: dict[str, Pause] = {}
        #: The parameters and buffers that the function uses beside the module's.
        self._outside: dict[str, torch.Tensor] = {}
        self._used_names: list[frozenset[str]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Specializer, (self.module, self.function, self.options)

    def find(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        arguments = Arguments(args, kwargs)
        pause = self._pauses.pop(arguments.signature, None)
        if pause and pause.remaining:
            self._pauses[arguments.signature] = replace(pause, remaining=pause.remaining - 1)
            raise pause.reason.with_traceback(None)
        try:
            return self._find(arguments)
        except SideEffect as reason:
            length = 4 * pause.length + 3 if pause else 0
            self._pauses[arguments.signature] = Pause(reason, length, length)
            raise

    def _find(self, arguments: Arguments) -> Call:
        fingerprint = self._get_fingerprint()
        device = self._get_device(arguments, fingerprint)
        precision, tensors = self.options.get_precision(device), arguments.tensors
        if precision in ("bf16", "fp16") and any(w.dtype == torch.float32 for w in fingerprint.weights.values()):
            # The trace is in the types of the weights. Mixing precisions is left to the compiler.
            tensors = [
                tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor for tensor in tensors
            ]
            if any(new is not old for new, old in zip(tensors, arguments.tensors)):
                arguments = arguments.call(lambda *args, **kwargs: Arguments(args, kwargs), tensors)
        outside_count = len(self._outside)
        capture = self._find_capture(arguments, fingerprint, device)
        if len(self._outside) > outside_count:
            fingerprint = self._get_fingerprint()
        if self._separate_buffers(capture):
            return self._find(arguments)
        if capture.handicap and not self.options.is_strict:
            raise Unsupported(f"{capture.handicap}, which only strict mode accepts")
        return Call(arguments, capture, fingerprint, device, precision, tensors)

    def _separate_buffers(self, capture: Capture) -> bool:
        """An assignment leaves the old tensor alone, so a program may write only a copy that nothing else holds."""
        is_new = False
        for path, name in capture.assigned_buffers:
            buffers = self.module.get_submodule(path)._buffers
            if buffers[name] is not self._own_buffers.get((path, name)):
                with torch.inference_mode(False):
                    buffers[name] = self._own_buffers[path, name] = buffers[name].clone()
                is_new = True
        return is_new

    def _get_used_names(self) -> frozenset[str]:
        return frozenset().union(*self._used_names) if all(self._used_names) else frozenset()

    def _get_fingerprint(self) -> Fingerprint:
        current = next((known for known in self._fingerprints if known.is_current()), None)
        current = current or Fingerprint(self.module, self.function, self._outside, self._get_used_names())
        others = [known for known in self._fingerprints if known is not current]
        self._fingerprints = [current, *others][:MAX_FINGERPRINTS]
        return current

    @staticmethod
    def _get_device(arguments: Arguments, fingerprint: Fingerprint) -> torch.device:
        tensors = [*fingerprint.weights.values(), *arguments.tensors]
        devices = {tensor.device for tensor in tensors if tensor.ndim} or {tensor.device for tensor in tensors}
        # The runtime makes its GPU the current one, which PyTorch would notice.
        is_gpu = any(device.type == "cuda" for device in devices)
        if devices != {torch.device("cuda", torch.cuda.current_device()) if is_gpu else torch.device("cpu")}:
            places = " and ".join(sorted(map(str, devices))) or "no device"
            raise Unsupported(f"a call with tensors on {places}, rather than on the CPU or the current GPU")
        return devices.pop()

    def _find_capture(self, arguments: Arguments, fingerprint: Fingerprint, device: torch.device) -> Capture:
        family = self._families.get((fingerprint.digest, arguments.signature), Family())
        for capture in reversed(family.captures) if self.prefers_general else family.captures:
            if capture.accepts(arguments.tensors):
                return capture
        if family.failure:
            raise family.failure.with_traceback(None)
        if self._attempts == MAX_CAPTURES:
            causes = "attributes, constant arguments, shapes or questions about its process"
            raise Unsupported(f"a model whose {causes} need over {MAX_CAPTURES} traces")
        self._attempts += 1
        self._families[fingerprint.digest, arguments.signature] = family
        try:
            family.captures.append(self._load_or_trace(family, arguments, fingerprint, device))
        except Unsupported as failure:
            family.failure = failure
            raise
        known = self._get_used_names()
        self._used_names.append(family.captures[-1].used_names)
        if self._get_used_names() != known:
            self._fingerprints.clear()
        # A first call may also fill in attributes, such as a library's caches. It is still the model that was traced.
        self._families.setdefault((self._get_fingerprint().digest, arguments.signature), family)
        return family.captures[-1]

    def _load_or_trace(self, family: Family, arguments: Arguments, fingerprint: Fingerprint, device: Any) -> Capture:
        dynamic = family.choose_dynamic_axes(arguments.tensors)
        cache = DiskCache("captures")
        # Another process does not know yet which names matter.
        if self._get_used_names():
            fingerprint = Fingerprint(self.module, self.function, self._outside)
        key = digest(describe_software(), fingerprint.digest, arguments.signature, torch.get_default_dtype())
        for capture in map(pickle.loads, cache.lookup(key)):
            if all(stamp(path) == s for path, s in capture.sources.items()) and capture.accepts(arguments.tensors):
                return capture

        from ._export import Exporter

        exporter = Exporter(self.module, self.function, fingerprint, arguments)
        capture = exporter.capture(dynamic, device)
        if not capture.accepts(arguments.tensors):
            raise Unsupported("a model whose trace does not hold for the sizes that it was made with")
        if exporter.adopted:
            self._outside |= exporter.adopted
            self._fingerprints.clear()
        elif fingerprint.is_complete and not capture.skeleton_classes:
            cache.store(key, pickle.dumps(capture))
        return capture

    def compile(self, call: Call, **flags: Any) -> Binary:
        key = call.capture.model, call.device.type, call.precision, *flags.items()
        if key not in self._binaries:
            try:
                every_flag = dict(device=call.device.type, precision=call.precision) | flags | dict(self.options.flags)
                if call.precision in ("bf16", "fp16") and call.capture.float32_nodes:
                    own = every_flag.get("keep_float32", ())
                    every_flag["keep_float32"] = *call.capture.float32_nodes, *([own] if isinstance(own, str) else own)
                self._binaries[key] = Binary(call.capture, **every_flag)
            except Unsupported as failure:
                self._binaries[key] = failure
        binary = self._binaries[key]
        if isinstance(binary, Unsupported):
            raise binary.with_traceback(None)
        return binary

    def get_program(self, call: Call, **flags: Any) -> Program:
        """The capture, compiled with these flags and bound to the model's weights."""
        key = self.compile(call, **flags), call.device
        if key not in self._programs:
            self._programs[key] = Program(*key)
        self._programs[key].bind_weights(call.fingerprint.weights)
        return self._programs[key]
