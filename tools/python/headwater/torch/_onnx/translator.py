"""Walks an ATen graph. It follows views, in-place ops, no_grad and vmap, and decomposes what has no rule."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.node import map_aggregate, map_arg
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .._fallback import Unsupported, find_source_in_text
from .._tensors import SYMBOLIC
from .graph import RULES, Graph, Shape, Value
from .pairs import PAIR_RULES, Pair, store
from .shapes import KEEP_ORDER
from .slots import Slot

#: Keyword arguments that the type of the result already shows, or that do not change its elements.
IGNORED_ARGUMENTS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit"}
IGNORED_ARGUMENTS |= {"output_dtype"}
#: These change running statistics, although their schemas do not say so.
NORMS = {"batch_norm", "native_batch_norm", "instance_norm"}
NATIVE = "aten", "prims"
MAX_DECOMPOSITION_DEPTH = 16


def to_size(number: Any) -> Any:
    if not isinstance(number, SYMBOLIC):
        return number
    expression = number.node.expr
    if expression.free_symbols:
        return expression
    return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(number)](expression)


def get_shape(fake: torch.Tensor) -> Shape:
    return tuple(map(to_size, fake.shape))


def find_live_nodes(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    """Leaves out the checks of what the trace has assumed, and all that only they need."""
    live: set[torch.fx.Node] = set()
    for node in reversed(graph.nodes):
        if isinstance(node.target, torch._ops.OpOverload):
            has_effect = node.target._schema.is_mutable or node.target.overloadpacket.__name__ in NORMS
        else:
            has_effect = getattr(node.target, "__module__", "") not in ("_operator", "torch", "math")
        if has_effect or not live.isdisjoint(node.users):
            live.add(node)
    return [node for node in graph.nodes if node in live]


class Translator(TorchDispatchMode):
    """Tensors go by the fake ones that stand for them. As a dispatch mode, it sees the parts of a decomposition."""

    def __init__(self, graph: Graph, fake_mode: Any, sources: Mapping[str, str]) -> None:
        super().__init__()
        self.graph, self.fake_mode, self.sources = graph, fake_mode, sources
        self.slots: dict[int, tuple[torch.Tensor, Slot]] = {}
        self.grad_enabled = True
        self.autocasts = [True]
        self.depth = self.vmap_depth = 0

    def bind(self, fake: torch.Tensor, slot: Slot) -> Slot:
        self.slots[id(fake)] = fake, slot
        value = slot.value.halves[0] if isinstance(slot.value, Pair) else slot.value
        self.graph.learn_sizes(replace(value, shape=get_shape(fake)))
        return slot

    def define(self, fake: torch.Tensor, value: Value) -> Slot:
        return self.bind(fake, Slot(replace(value.to(fake.dtype), shape=get_shape(fake))))

    def define_constant(self, fake: torch.Tensor, known: torch.Tensor) -> Slot:
        return self.define(fake, store(self.graph, known))

    def find(self, fake: torch.Tensor) -> Slot:
        if id(fake) not in self.slots:
            # A decomposition has made a tensor of numbers.
            known = fake.constant if isinstance(fake, torch._subclasses.FakeTensor) else fake
            if known is None:
                raise Unsupported("a result that Headwater does not compute")
            self.define_constant(fake, known)
        return self.slots[id(fake)][1]

    def read(self, argument: Any) -> Any:
        if not isinstance(argument, torch.Tensor):
            return to_size(argument)
        value = self.find(argument).read()
        return value if self.grad_enabled else value.detach()

    def translate(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> list[Value]:
        try:
            values = [self.find(fake).read() for fake in self.run(module, inputs)]
        finally:
            for _ in range(self.vmap_depth):
                torch._C._functorch._vmap_decrement_nesting()
        if any(isinstance(value, Pair) for value in values):
            raise Unsupported("a complex result")
        return values

    def run(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        """Translates a graph, given what stands for its inputs. Returns what stands for its outputs."""
        results: dict[torch.fx.Node, Any] = {}
        remaining = iter(inputs)
        for node in find_live_nodes(module.graph):
            args, kwargs = map_arg((node.args, node.kwargs), results.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "placeholder":
                results[node] = next(remaining)
            elif node.op == "get_attr":
                results[node] = operator.attrgetter(node.target)(module)
            else:
                try:
                    results[node] = self.run_node(node, args, kwargs)
                except Unsupported as error:
                    name = getattr(node.target, "__name__", "").partition(".")[0].strip("_")
                    error.source = (
                        error.source
                        or self.sources.get(name)
                        or find_source_in_text(node.meta.get("stack_trace") or "")
                    )
                    raise
        raise AssertionError("a graph ends with its outputs")

    def run_node(self, node: torch.fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        op, result = node.target, node.meta.get("val")
        name = getattr(op, "__name__", str(op))
        if op is operator.getitem:
            return args[0][args[1]]
        if name == "wrap_with_set_grad_enabled":
            outer, self.grad_enabled = self.grad_enabled, args[0]
            results = self.run(args[1], args[2:])
            self.grad_enabled = outer
            return results
        if name == "wrap_with_autocast":
            self.switch_autocast(args[2])
            results = self.run(args[4], args[5:])
            self.switch_autocast(None)
            return results
        if name == "_set_grad_enabled":
            self.grad_enabled = args[0]
            return None
        if name in ("_enter_autocast", "_exit_autocast"):
            self.switch_autocast(args[2] if name == "_enter_autocast" else None)
            return None
        if self.vmap_depth or getattr(op, "__module__", "") == "torch._functorch.predispatch":
            return self.run_mapped(op, name, args, kwargs)
        if isinstance(op, torch._ops.OpOverload):
            modules = list(node.meta.get("nn_module_stack", {}).values())
            path = modules[-1][0].partition(".")[2] if modules else ""
            self.graph.scope = path and f"/{path}"
            return self.apply(op, args, kwargs, result)
        if isinstance(result, (*SYMBOLIC, int, float)):
            return result
        raise Unsupported(f"the op {name}")

    def switch_autocast(self, enabled: bool | None) -> None:
        """Enters a region with autocast on or off, or leaves the last one."""
        self.autocasts.pop() if enabled is None else self.autocasts.append(enabled)
        self.graph.keeps_float32 = not self.autocasts[-1]

    def run_mapped(self, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Under vmap, a node is run again, and PyTorch's batching rules turn it into ops on whole tensors."""
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        if isinstance(op, torch._ops.HigherOrderOperator) and any(tensor.is_floating_point() for tensor in tensors):
            raise Unsupported("an autograd.Function under vmap")
        with self.watching():
            result = op(*args, **kwargs)
        self.vmap_depth += {"_vmap_increment_nesting": 1, "_vmap_decrement_nesting": -1}.get(name, 0)
        return result

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Translates the ops that are called on fake tensors."""
        with self.fake_mode, enable_python_dispatcher(), torch.no_grad(), self:
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.apply(op, args, kwargs or {}, op(*args, **(kwargs or {})))

    def apply(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        """Translates one op, whose fake result is known, and returns that."""
        name, fakes = op.overloadpacket.__name__, tree_leaves(result)
        if name in ("item", "_local_scalar_dense"):
            self.graph.learn_number(to_size(result), self.read(args[0]).reshape([]))
            return result
        if result is not None and not any(isinstance(fake, torch.Tensor) for fake in fakes):
            return result

        schema = op._schema
        is_in_place = schema.is_mutable and name.endswith("_")
        if is_in_place:
            name = f"__{name[3:]}" if name.startswith("__i") else name[:-1]
        key = name if op.namespace in NATIVE else f"{op.namespace}::{name}"
        is_complex = any(isinstance(x, torch.Tensor) and x.is_complex() for x in tree_leaves((args, fakes)))
        rules = PAIR_RULES if is_complex else RULES
        rule = rules.get(f"{key}.{op._overloadname}") or rules.get(key)
        if not rule or any(argument.is_out for argument in schema.arguments):
            return self.decompose(op, args, kwargs, result)

        positional, keywords = list(args), {}
        for argument in schema.arguments[len(args) :]:
            given = kwargs.get(argument.name, argument.default_value)
            if not argument.kwarg_only:
                positional.append(given)
            elif argument.name not in IGNORED_ARGUMENTS:
                keywords[argument.name] = given
        operands, options = map_aggregate((positional, keywords), self.read)

        def evaluate(*first: Value) -> list[Any]:
            self.graph.dtype, self.graph.shape = fakes[0].dtype, get_shape(fakes[0])
            values = rule(self.graph, *first, *operands[len(first) :], **options)
            return list(values) if isinstance(values, list | tuple) else [values]

        def derive(index: int, grad_enabled: bool, parent: Value) -> Value:
            return evaluate(parent if grad_enabled else parent.detach())[index]

        values = evaluate()
        if values[0] is NotImplemented:
            return self.decompose(op, args, kwargs, result)
        # A rule returns the new values of arguments in a dictionary, after its results.
        for index, value in (values.pop() if isinstance(values[-1], dict) else {}).items():
            self.write_statistic(positional[index], value)
        if is_in_place:
            self.write(args[0], values[0], result)
            return result
        for index, (fake, value) in enumerate(zip(fakes, values)):
            source = self.find(args[0]) if self.is_view(op, args, fake) else None
            slot = self.define(fake, value)
            if source:
                keeps_order = name in KEEP_ORDER or (name == "slice" and slot.value.shape == source.value.shape)
                slot.become_view(source, functools.partial(derive, index, self.grad_enabled), keeps_order)
        return result

    @staticmethod
    def is_view(op: Any, args: Sequence[Any], result: torch.Tensor) -> bool:
        return op.is_view and result is not args[0] and torch._C._is_alias_of(result, args[0])

    def write(self, target: torch.Tensor, value: Value, result: torch.Tensor) -> None:
        slot = self.find(target)
        if get_shape(result) != slot.value.shape:
            # An op such as `unsqueeze_` changes the tensor, and not its memory.
            self.define(result, value)
            return
        if not self.grad_enabled and slot.read().varies:
            raise Unsupported("writing in place, under no_grad, to a tensor that needs a gradient")
        slot.write(value.to(target.dtype))
        self.bind(result, slot)

    def write_statistic(self, target: torch.Tensor, value: Value) -> None:
        slot = self.find(target)
        slot.write(value.to(target.dtype))
        slot.root.is_frozen = True

    def decompose(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        # A custom op may have a gradient that is not that of its decomposition.
        listed = decomposition_table.get(op) if op.namespace in NATIVE else None
        decomposition = op.decompose if op._can_decompose() else listed
        if not decomposition or self.depth > MAX_DECOMPOSITION_DEPTH:
            raise Unsupported(f"the op {op}")
        self.depth += 1
        try:
            with self.watching():
                parts = decomposition(*args, **kwargs)
        except Unsupported as error:
            raise Unsupported(f"the op {op}") from error
        finally:
            self.depth -= 1
        if parts is NotImplemented:
            raise Unsupported(f"the op {op}")
        for fake, part in zip(tree_leaves(result), tree_leaves(parts)):
            if isinstance(fake, torch.Tensor) and id(part) in self.slots:
                slot = self.find(part)
                self.bind(fake, slot) if part.dtype == fake.dtype else self.define(fake, slot.read())
        return result
