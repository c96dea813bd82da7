"""Builds an ONNX graph so that a rule reads like its formula."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import onnx
import sympy
import torch
from onnx import helper
from torch.utils._python_dispatch import _disable_current_modes

from .._fallback import Unsupported
from .._tensors import get_dtype_number, to_bytes

OPSET = 23

#: The ops that half precision would change, and what marks the names of those that it must not.
PRODUCTS = {"MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "Attention", "RNN", "GRU", "LSTM"}
FLOAT32_MARK = "/float32"

#: A number, or an expression in the sizes of tensors.
Size: TypeAlias = int | sympy.Expr
Shape: TypeAlias = tuple[Size, ...]
Operand: TypeAlias = "Value | bool | float | Size"

#: The ONNX ops for sympy's functions and PyTorch's additions to them, by the names of their classes.
SIZE_OPS = {"Add": "Add", "Mul": "Mul", "Max": "Max", "Min": "Min", "Abs": "Abs", "Mod": "Mod", "PythonMod": "Mod"}
REAL_OPS = {"FloatTrueDiv": "Div", "IntTrueDiv": "Div", "FloatPow": "Pow", "Pow": "Pow", "PowByNatural": "Pow"}
REAL_OPS |= {"OpaqueUnaryFn_sqrt": "Sqrt", "OpaqueUnaryFn_log": "Log", "FloorToInt": "Floor", "CeilToInt": "Ceil"}
REAL_OPS |= {"RoundToInt": "Round", "ToFloat": "Identity", "TruncToInt": "Identity", "Identity": "Identity"}


def binary(op: str, reflected: bool = False, dtype: torch.dtype | None = None) -> Callable[..., "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        operands = self, self.graph.tensor(other, self.dtype)
        return self.graph.op(op, *(operands[::-1] if reflected else operands), dtype=dtype)

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """An ONNX value. The right operand of an operator is converted to the type of the left."""

    graph: "Graph"
    name: str
    dtype: torch.dtype
    #: A bit for each of the graph's inputs that a gradient would flow back to.
    varies: int = 0
    #: Known for the operands that a rule is given, but not for what it builds.
    shape: Shape = ()

    @property
    def rank(self) -> int:
        return len(self.shape)

    __add__, __radd__ = binary("Add"), binary("Add", reflected=True)
    __sub__, __rsub__ = binary("Sub"), binary("Sub", reflected=True)
    __mul__, __rmul__ = binary("Mul"), binary("Mul", reflected=True)
    __truediv__, __rtruediv__ = binary("Div"), binary("Div", reflected=True)
    __lt__, __gt__ = binary("Less", dtype=torch.bool), binary("Greater", dtype=torch.bool)
    __le__, __ge__ = binary("LessOrEqual", dtype=torch.bool), binary("GreaterOrEqual", dtype=torch.bool)
    __matmul__, equals = binary("MatMul"), binary("Equal", dtype=torch.bool)

    def __call__(self, op: str, *operands: "Value | None", **attributes: Any) -> "Value":
        """Applies an op to this value and the others."""
        return self.graph.op(op, self, *operands, **attributes)

    def __invert__(self) -> "Value":
        return self("Not" if self.dtype == torch.bool else "BitwiseNot")

    def to(self, dtype: torch.dtype) -> "Value":
        return self if dtype == self.dtype else self("Cast", to=get_dtype_number(dtype), dtype=dtype)

    def widen(self) -> "Value":
        return self.to(torch.float32) if self.dtype in (torch.float16, torch.bfloat16) else self

    def reshape(self, shape: Sequence[Size]) -> "Value":
        return self("Reshape", self.graph.sizes(shape), allowzero=int(0 in shape))

    def expand(self, shape: Sequence[Size]) -> "Value":
        return self("Expand", self.graph.sizes(shape))

    def unsqueeze(self, *axes: int) -> "Value":
        return self("Unsqueeze", self.graph.sizes(axes)) if axes else self

    def permute(self, order: Sequence[int]) -> "Value":
        return self if list(order) == sorted(order) else self("Transpose", perm=list(order))

    def reduce(self, op: str, axes: Sequence[int], keep: bool = False) -> "Value":
        return self(op, self.graph.sizes(axes), keepdims=int(keep)) if axes else self

    def detach(self) -> "Value":
        if not self.varies:
            return self
        return Value(self.graph, self("Detach", domain="headwater").name, self.dtype, 0, self.shape)


class Graph:
    def __init__(self) -> None:
        self.proto = onnx.GraphProto(name="torch")
        #: What new nodes are named after, and the type and shape of what the current op returns.
        self.scope = ""
        self.dtype: Any = None
        self.shape: Shape = ()
        self.is_random = False
        #: Whether the model has turned autocast off here, and globs for the nodes where it has.
        self.keeps_float32 = False
        self.float32_nodes: tuple[str, ...] = ()
        #: Names a translation that does more work than PyTorch.
        self.handicap = ""
        #: The elements of each constant that has axes. The compiler takes some of them for weights.
        self.tables: dict[str, bytes] = {}
        self._constants: dict[tuple[torch.dtype, str], Value] = {}
        self._axes: dict[sympy.Expr, tuple[Value, int | None]] = {}
        self._numbers: dict[sympy.Expr, Value] = {}

    def ops(
        self,
        op: str,
        operands: Sequence[Value | None],
        dtypes: Sequence[torch.dtype],
        domain: str = "",
        **attributes: Any,
    ) -> list[Value]:
        """Adds a node with one result of each of `dtypes`."""
        name = f"{self.scope}/{op}_{len(self.proto.node)}"
        if self.keeps_float32 and op in PRODUCTS:
            name, self.float32_nodes = name + FLOAT32_MARK, (f"*{FLOAT32_MARK}",)
        varies = functools.reduce(operator.or_, (operand.varies for operand in operands if operand), 0)
        results = [Value(self, f"{name}:{i}", t, varies * t.is_floating_point) for i, t in enumerate(dtypes)]
        inputs = ["" if operand is None else operand.name for operand in operands]
        self.proto.node.append(
            helper.make_node(op, inputs, [r.name for r in results], name, None, domain, **attributes)
        )
        self.is_random |= op == "Dropout" or op.startswith("Random")
        return results

    def op(self, op: str, first: Value, *others: Value | None, dtype: Any = None, **attributes: Any) -> Value:
        return self.ops(op, [first, *others], [dtype or first.dtype], **attributes)[0]

    def constant(self, tensor: torch.Tensor) -> Value:
        with _disable_current_modes():
            data = to_bytes(tensor)
        proto = onnx.TensorProto(data_type=get_dtype_number(tensor.dtype), dims=tensor.shape, raw_data=data)
        value = replace(self.ops("Constant", [], [tensor.dtype], value=proto)[0], shape=tuple(tensor.shape))
        if value.rank:
            self.tables[value.name] = data
        return value

    def _literal(self, numbers: Any, dtype: torch.dtype) -> Value:
        key = dtype, repr(numbers)
        if key not in self._constants:
            with _disable_current_modes():
                wide = torch.float64 if isinstance(numbers, float) else torch.int64
                self._constants[key] = self.constant(torch.tensor(numbers, dtype=wide, device="cpu").to(dtype))
        return self._constants[key]

    def tensor(self, operand: Operand, dtype: torch.dtype | None = None) -> Value:
        """An operand as a value of this type; by default, that of the current op's result."""
        dtype = dtype or self.dtype
        if isinstance(operand, sympy.Basic):
            operand = self._evaluate(operand)
        return operand.to(dtype) if isinstance(operand, Value) else self._literal(operand, dtype)

    def full(self, shape: Sequence[Size], fill: Operand, dtype: torch.dtype | None = None) -> Value:
        return self.tensor(fill, dtype).expand(shape)

    def iota(self, length: Size) -> Value:
        return self.op("Range", *(self.tensor(bound, torch.int64) for bound in (0, length, 1)))

    def where(self, condition: Value, chosen: Operand, otherwise: Operand, dtype: torch.dtype | None = None) -> Value:
        first, second = self.tensor(chosen, dtype), self.tensor(otherwise, dtype)
        return self.op("Where", condition.to(torch.bool), first, second, dtype=first.dtype)

    def sizes(self, sizes: Sequence[Size]) -> Value:
        if all(isinstance(size, int) for size in sizes):
            return self._literal(list(sizes), torch.int64)
        return self.op("Concat", *(self.tensor(size, torch.int64).unsqueeze(0) for size in sizes), axis=0)

    def learn_sizes(self, value: Value) -> None:
        """A size is read from the first tensor that has it, so that the compiler need prove nothing about it."""
        for axis, size in enumerate(value.shape):
            if not isinstance(size, int):
                self._axes.setdefault(size, (value, axis))

    def learn_number(self, symbol: sympy.Expr, value: Value) -> None:
        self._axes.setdefault(symbol, (value, None))

    def knows(self, size: Size) -> bool:
        return isinstance(size, int) or size in self._axes

    def _evaluate(self, expression: sympy.Basic) -> Value:
        if expression not in self._numbers:
            self._numbers[expression] = self._build_number(expression)
        return self._numbers[expression]

    def _build_number(self, expression: Any) -> Value:
        if expression in self._axes:
            value, axis = self._axes[expression]
            if axis is not None:
                value = value("Shape", dtype=torch.int64)("Gather", self._literal(axis, torch.int64))
            return value
        dtype = torch.int64 if expression.is_integer else torch.float64
        if expression.is_Number:
            return self._literal(int(expression) if expression.is_integer else float(expression), dtype)
        kind = type(expression).__name__
        if kind in SIZE_OPS:
            operands = [self.tensor(argument, dtype) for argument in expression.args]
            if len(operands) == 1:
                return operands[0](SIZE_OPS[kind])
            return functools.reduce(lambda total, operand: total(SIZE_OPS[kind], operand), operands)
        if kind == "Pow" and expression.exp.is_Integer and expression.exp > 0:
            return functools.reduce(Value.__mul__, [self.tensor(expression.base, dtype)] * int(expression.exp))
        if kind in ("FloorDiv", "CleanDiv"):
            dividend, divisor = (self.tensor(argument, torch.int64) for argument in expression.args)
            # ONNX divides towards zero.
            return (dividend if expression.args[0].is_nonnegative else dividend - dividend("Mod", divisor)) / divisor
        if kind in REAL_OPS:
            return self.op(REAL_OPS[kind], *(self.tensor(item, torch.float64) for item in expression.args)).to(dtype)
        raise Unsupported(f"the expression {expression} in the sizes of tensors")

    def declare(self, value: Value, into: Any, **metadata: str) -> None:
        """Lists a value among the graph's inputs or outputs."""
        shape = [size if isinstance(size, int) else str(size) for size in value.shape]
        into.append(helper.make_tensor_value_info(value.name, get_dtype_number(value.dtype), shape))
        for key, text in metadata.items():
            into[-1].metadata_props.add(key=f"headwater.{key}", value=text)

    def add_input(self, value: Value, **metadata: str) -> None:
        self.declare(value, self.proto.input, **metadata)
        self.learn_sizes(value)

    def add_output(self, name: str, value: Value, **metadata: str) -> None:
        self.proto.node.append(helper.make_node("Identity", [value.name], [name]))
        self.declare(Value(self, name, value.dtype, shape=value.shape), self.proto.output, **metadata)

    def serialize(self) -> bytes:
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("headwater", 1)]
        return helper.make_model(self.proto, opset_imports=opsets, ir_version=11).SerializeToString()


#: A rule takes the graph and the op's arguments. It returns NotImplemented to have the op decomposed.
RULES: dict[str, Callable[..., Any]] = {}


def rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a rule for ATen ops: "add" stands for every overload and for `add_`, "max.dim" for one overload.

    An op of another library goes by "library::name".
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register
