"""Compiled models that run and train on arrays."""

import ctypes
import math
import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Mapping, Sequence
from ctypes import byref
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from . import _native
from ._errors import Error
from ._native import Runtime, Tensors, View
from ._programs import Model, StrPath, as_file, run_compiler, scratch_folder, warn_if_none_chosen

#: NumPy arrays, anything with `__dlpack__` that can be copied to the host, or what `numpy.asarray` takes.
Batch = Mapping[str, Any]


def to_array(name: str, value: Any) -> np.ndarray:
    if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
        is_on_host = value.__dlpack_device__()[0] == 1
        value = np.from_dlpack(value) if is_on_host else np.from_dlpack(value, device="cpu")
    array = np.asarray(value)
    if array.dtype.name not in _native.DTYPES:
        raise Error(f"'{name}' holds {array.dtype}, which is not a type that a model can take")
    return np.require(array, array.dtype.newbyteorder("="), ["C_CONTIGUOUS", "ALIGNED"])


def view_arrays(arrays: Mapping[str, np.ndarray]) -> Tensors:
    return Tensors.of(View(name, _native.DTYPES[a.dtype.name], a.shape, a.ctypes.data) for name, a in arrays.items())


def copy_array(view: View) -> np.ndarray:
    """NumPy has no bfloat16, so that becomes float32, which is exact."""
    name = _native.DTYPE_NAMES[view.dtype]
    array = np.empty(view.shape, "uint16" if name == "bfloat16" else name)
    ctypes.memmove(array.ctypes.data, view.address, array.nbytes)
    return np.asarray(array.astype(np.uint32) << 16).view(np.float32) if name == "bfloat16" else array


class _Compiled:
    """A model, compiled with these flags of `headwater compile` and loaded; or a stored `.hwp` program."""

    def __init__(self, model: Model, entry: str, example: Batch | None, seed: int, options: dict[str, Any]) -> None:
        folder = Path(tempfile.mkdtemp(prefix="headwater-"))
        self._remove_files = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._model = program = as_file(model, folder)
        self._sharing = {name: options.get(name) for name in ("tie", "untie")}
        with scratch_folder() as scratch:
            if program.suffix != ".hwp":
                program = scratch / "program.hwp"
                if example is not None:
                    arrays: dict[str, Any] = {name: to_array(name, value) for name, value in example.items()}
                    np.savez(scratch / "example.npz", **arrays)
                    rows = max([1, *(len(array) for array in arrays.values() if array.ndim)])
                    options |= dict(data=scratch / "example.npz", batch_size=rows)
                run_compiler("compile", self._model, output=program, **options)
            self._runtime = Runtime(program, program.with_suffix(".safetensors"))
        self._runtime.call("seed", seed, 0)
        inputs = [view.name for view in self._runtime.list("list_inputs", entry.encode())]
        #: What a batch must hold. Other arrays are ignored.
        self.input_names = [name for name in inputs if not name.startswith("headwater.")]

    def _convert(self, batch: Batch) -> dict[str, np.ndarray]:
        if not isinstance(batch, Mapping):
            raise TypeError(f"a batch maps the names of inputs to arrays; this is a {type(batch).__name__}")
        if missing := [name for name in self.input_names if name not in batch]:
            raise Error(f"input '{missing[0]}' is missing; the batch has {', '.join(map(repr, batch)) or 'nothing'}")
        return {name: to_array(name, batch[name]) for name in self.input_names}

    @property
    def peak_bytes(self) -> int:
        """The most device memory held so far."""
        return self._runtime.count("peak_bytes")

    def close(self) -> None:
        """Frees the device's memory now, rather than when the session is collected."""
        self._runtime.close()
        self._remove_files()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Session(_Compiled):
    """Evaluates a model, for inputs of any shape that it accepts.

    Args:
        model: A path, an `onnx.ModelProto` or its bytes.
        device: "cpu" or "cuda"; by default the GPU, if there is one.
        example: Inputs whose shapes settle what the file leaves open, such as the length of an LSTM.
        seed: For random ops.
        options: Further flags of `headwater compile`, such as `precision="bf16"`.
    """

    def __init__(
        self, model: Model, device: str | None = None, *, example: Batch | None = None, seed: int = 0, **options: Any
    ) -> None:
        super().__init__(model, "run", example, seed, dict(inference=True, device=device) | options)

    def run(self, inputs: Batch | None = None, /, **named: Any) -> dict[str, np.ndarray]:
        """Returns each output under its name."""
        arrays = self._convert({**(inputs or {}), **named})
        with self._runtime.lock:
            return {view.name: copy_array(view) for view in self._runtime.list("run", b"run", view_arrays(arrays))}

    __call__ = run


class StepResult(NamedTuple):
    """If either is not finite, the step has changed no weight."""

    loss: float
    #: Before clipping.
    grad_norm: float

    def __float__(self) -> float:
        return self.loss


class TrainingSession(_Compiled):
    """Trains a model a step at a time, with the arithmetic and the defaults of `headwater train`.

    Args:
        model: A path, an `onnx.ModelProto` or its bytes; or a `.hwp` program, with its weights beside it.
        device: "cpu" or "cuda"; by default the GPU, if there is one.
        lr: The learning rate. The attribute of this name may be changed between steps.
        accumulate: Whether to keep the gradients, which steps of several batches and `gradients` need.
        example: A batch whose shapes settle what the file leaves open.
        seed: For dropout, and for the first values of adapters.
        options: Further flags of `headwater compile`: `loss`, `of`, `wrt`, `freeze`, `optimizer`, `weight_decay`,
            `clip_norm`, `precision`, `lora_rank` and so on.
    """

    def __init__(
        self,
        model: Model,
        device: str | None = None,
        *,
        lr: float = 5e-5,
        accumulate: bool = False,
        example: Batch | None = None,
        seed: int = 0,
        **options: Any,
    ) -> None:
        if not options.get("lora_rank"):
            warn_if_none_chosen("wrt", options.get("wrt"))
        flags = dict(device=device, accumulate=2 if accumulate else 1, seed=seed)
        super().__init__(model, "step", example, seed, flags | options)
        if options and self._model.suffix == ".hwp":
            warnings.warn(f"a stored program is compiled already, and ignores {', '.join(options)}", stacklevel=2)
        self.lr = lr

    def _call_on(self, batches: Batch | Sequence[Batch], method: str, *arguments: Any) -> None:
        arrays = [self._convert(batch) for batch in (batches if isinstance(batches, Sequence) else [batches])]
        self._runtime.call(method, (Tensors * len(arrays))(*map(view_arrays, arrays)), len(arrays), *arguments)

    def _read(self, method: str, name: str) -> np.ndarray:
        tensor = _native.Tensor()
        with self._runtime.lock:
            self._runtime.call(method, name.encode(), byref(tensor))
            return copy_array(tensor.view())

    def step(self, batches: Batch | Sequence[Batch], lr: float | None = None) -> StepResult:
        """Trains on one batch, or on several as if their rows were one batch."""
        result = _native.StepResult()
        self._call_on(batches, "step", self.lr if lr is None else lr, byref(result))
        return StepResult(result.loss, result.grad_norm)

    def gradients(self, batches: Batch | Sequence[Batch]) -> dict[str, np.ndarray]:
        """The gradient of each trained weight. No weight changes, unless `update` follows."""
        self._call_on(batches, "compute_gradients", byref(ctypes.c_float()))
        sums = {view.name for view in self._runtime.list("list_states", _native.OPTIMIZER_STATE)}
        weights = [view.name for view in self._runtime.list("list_states", _native.UPDATED_WEIGHTS)]
        return {name: self._read("read_gradient", name) for name in weights if f"{name}_grad.sum" in sums}

    def update(self, lr: float | None = None) -> StepResult:
        """Finishes the step that `gradients` began."""
        result = _native.StepResult()
        self._runtime.call("update", self.lr if lr is None else lr, byref(result))
        return StepResult(result.loss, result.grad_norm)

    def evaluate(self, batches: Batch | Sequence[Batch]) -> float:
        """The loss on the rows of all the batches, with dropout off. Nothing changes."""
        loss = ctypes.c_float(math.nan)
        self._call_on(batches, "evaluate", byref(loss))
        return loss.value

    @property
    def steps(self) -> int:
        """The steps so far, with those of a restored checkpoint."""
        return self._runtime.count("step_count")

    def get_weights(self) -> dict[str, np.ndarray]:
        """Copies of the weights that the step reads."""
        views = self._runtime.list("list_states", _native.WEIGHTS)
        return {view.name: self._read("read_state", view.name) for view in views}

    def set_weights(self, weights: Batch) -> None:
        """Replaces these weights. Each has the type and the shape that it has in the model."""
        for name, value in weights.items():
            array = {name: to_array(name, value)}
            self._runtime.call("write_state", view_arrays(array).items)

    def save(self, folder: StrPath) -> None:
        """Writes a checkpoint: the trained weights, the optimizer's state, the step count and the random state."""
        self._runtime.call("save", os.fsencode(folder))

    def restore(self, folder: StrPath) -> None:
        """Goes on from a checkpoint of `save` or of `headwater train`."""
        self._runtime.call("restore", os.fsencode(folder))

    def export(self, output: StrPath) -> None:
        """Writes the model with its new weights, or only those if `output` is a `.safetensors` or `.npz` file."""
        if Path(output).suffix in (".safetensors", ".npz"):
            self._runtime.call("save_weights", os.fsencode(output))
            return
        if self._model.suffix == ".hwp":
            raise Error("a stored program holds no model; export a .safetensors file, and give it to `headwater merge`")
        with scratch_folder() as folder:
            self.export(folder / "weights.safetensors")
            run_compiler("merge", self._model, folder / "weights.safetensors", output=output, **self._sharing)
