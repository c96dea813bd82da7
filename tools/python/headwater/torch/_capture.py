"""A model's trace in ONNX, and the inputs for which it is right."""

import functools
import io
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch

from ._fallback import Unsupported
from ._process import Premises


@functools.lru_cache(maxsize=4096)
def compile_expression(expression: str) -> CodeType:
    return compile(expression, "<sizes>", "eval")


def evaluate(expression: str, symbols: Mapping[str, int]) -> Any:
    """The value of one of PyTorch's expressions in the sizes of the inputs."""
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    return eval(compile_expression(expression), SYMPY_INTERP, symbols)


class Skeleton(pickle.Pickler):
    """What a model returns, pickled with references in place of its tensors and symbolic sizes."""

    def __init__(self, result: Any) -> None:
        self.tensors: list[torch.Tensor] = []
        self.sizes: list[Any] = []
        #: Classes that pickle cannot find by name.
        self.classes: list[type] = []
        file = io.BytesIO()
        super().__init__(file)
        try:
            self.dump(result)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise Unsupported(f"a result that cannot be rebuilt ({error})") from None
        self.data = file.getvalue()

    def persistent_id(self, item: Any) -> tuple[str, int] | None:
        if isinstance(item, torch.Tensor):
            kind = "tensors"
        elif isinstance(item, torch.SymInt | torch.SymFloat | torch.SymBool):
            kind = "sizes"
        elif isinstance(item, type) and "<locals>" in item.__qualname__:
            kind = "classes"
        else:
            return None
        listed = getattr(self, kind)
        if not any(item is known for known in listed):
            listed.append(item)
        return kind, next(index for index, known in enumerate(listed) if item is known)


class Rebuilder(pickle.Unpickler):
    def __init__(self, skeleton: bytes, **parts: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self.parts = parts

    def persistent_load(self, reference: tuple[str, int]) -> Any:
        return self.parts[reference[0]][reference[1]]


@dataclass(eq=False)
class Capture:
    #: The ONNX model. Its weights are inputs that are marked as such, so it holds none of their elements.
    model: bytes
    inputs: list[str]
    #: The size of each axis of each input, as an expression; and what else must hold of their symbols.
    shapes: list[list[str]]
    guards: list[str]
    #: For each output, the inputs and weights that a gradient would flow back to.
    outputs: dict[str, frozenset[str]]
    scalar_outputs: set[str]
    #: The output that holds the new value of each input that the model writes in place.
    written_inputs: dict[int, str]
    #: The elements of the constants that the compiler may take for weights.
    tables: dict[str, bytes]
    is_random: bool
    #: The weights, in the order of their first uses.
    weight_order: list[str]
    skeleton: bytes
    skeleton_sizes: list[str]
    skeleton_classes: list[type]
    #: The stamps of the files whose code ran.
    sources: dict[str, Any] = field(default_factory=dict)
    #: The names in that code; empty if it may have used any.
    used_names: frozenset[str] = frozenset()
    #: What that code has learnt about its process.
    premises: Premises | None = None
    #: Whether the model asks for gradient checkpointing, of which the trace holds nothing.
    has_checkpoints: bool = False
    #: Globs for the nodes that run where autocast is turned off.
    float32_nodes: tuple[str, ...] = ()
    written_buffers: list[str] = field(default_factory=list)
    #: The module and the name of each buffer that the model assigns to, and that a program writes in place.
    assigned_buffers: list[tuple[str, str]] = field(default_factory=list)
    #: What makes the capture slower than PyTorch, if anything is known to.
    handicap: str = ""

    def bind_symbols(self, tensors: Sequence[torch.Tensor]) -> dict[str, int]:
        axes = (pair for shape, tensor in zip(self.shapes, tensors) for pair in zip(shape, tensor.shape))
        return {name: size for name, size in axes if name.isidentifier()}

    def accepts(self, tensors: Sequence[torch.Tensor]) -> bool:
        symbols = self.bind_symbols(tensors)
        shapes = "[" + ", ".join(f"[{', '.join(shape)}]" for shape in self.shapes) + "]"
        try:
            fits = evaluate(shapes, symbols) == [list(tensor.shape) for tensor in tensors]
            fits = fits and evaluate(" and ".join(["True", *self.guards]), symbols)
        except ZeroDivisionError:
            return False
        return fits and (not self.premises or self.premises.hold())

    def rebuild(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> Any:
        """What the model would have returned."""
        sizes = [evaluate(size, self.bind_symbols(inputs)) for size in self.skeleton_sizes]
        return Rebuilder(self.skeleton, tensors=outputs, sizes=sizes, classes=self.skeleton_classes).load()
