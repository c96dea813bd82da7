"""The backend of `torch.compile`, which serves models with graph breaks."""

import importlib.metadata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ._autograd import Differentiable
from ._fallback import Options

#: How many sets of weights one graph is kept bound to, as when equal layers share it.
MAX_BINDINGS = 256


@dataclass
class Number:
    """Takes the place of the tensor in which Dynamo passes a float."""

    value: float

    def item(self) -> float:
        return self.value


class Fragment:
    """One of Dynamo's graphs. Its inputs are weights, other tensors, sizes of either, and numbers."""

    is_headwater_wrapper = True

    def __init__(self, graph: torch.fx.GraphModule) -> None:
        self.graph = graph
        inputs = graph.graph.find_nodes(op="placeholder")
        #: The input and the axis that each size is of, by the size's position.
        self.sizes = find_sizes([node.meta.get("example_value") for node in inputs])
        self.numbers = {index for index, node in enumerate(inputs) if is_number(node)}

    def reduce(self, index: int, value: Any) -> Any:
        """An input as a trace takes it: nothing for what the trace finds by itself."""
        if isinstance(value, torch.nn.Parameter) or index in self.sizes:
            return None
        return value.item() if index in self.numbers else value

    def bind(self, holder: torch.nn.Module) -> Callable[..., Any]:
        # A fingerprint looks into closures, and these are all that a trace of the graph depends on.
        code = [part.code for part in self.graph.modules() if isinstance(part, torch.fx.GraphModule)]
        constants = self.graph.state_dict()

        def run(*given: Any) -> Any:
            _ = code, constants
            inputs = [getattr(holder, f"weight{index}", value) for index, value in enumerate(given)]
            for index, (source, axis) in self.sizes.items():
                inputs[index] = inputs[source].shape[axis]
            return self.graph(*(Number(value) if i in self.numbers else value for i, value in enumerate(inputs)))

        return run


def is_number(node: torch.fx.Node) -> bool:
    is_wrapped = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
    return is_wrapped and all(user.target == "item" for user in node.users)


def find_sizes(examples: Sequence[Any]) -> dict[int, tuple[int, int]]:
    axes = {
        str(size): (index, axis)
        for index, example in enumerate(examples)
        if isinstance(example, torch.Tensor)
        for axis, size in enumerate(example.shape)
    }
    sizes = {index: str(example) for index, example in enumerate(examples) if isinstance(example, torch.SymInt)}
    return {index: axes[size] for index, size in sizes.items() if size in axes}


def backend(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`torch.compile(model, backend="headwater", options={...})`, with the keyword arguments of `Module`."""
    flags = dict(options or {})
    settings = Options(flags.pop("precision", None), flags.pop("strict", None), flags.pop("check", False), flags)
    # Such a graph only makes a few numbers, as LayerDrop does to decide a branch.
    if not any(isinstance(value, torch.Tensor) for value in example_inputs):
        return graph.forward
    fragment = Fragment(graph)
    bindings: dict[tuple[int, ...], Differentiable] = {}

    def run(*inputs: Any) -> Any:
        weights = {index: value for index, value in enumerate(inputs) if isinstance(value, torch.nn.Parameter)}
        key = tuple(map(id, weights.values()))
        if key not in bindings:
            if len(bindings) == MAX_BINDINGS:
                del bindings[next(iter(bindings))]
            holder = torch.nn.Module()
            for index, weight in weights.items():
                holder.register_parameter(f"weight{index}", weight)
            bindings[key] = Differentiable(holder, fragment.bind(holder), settings)
        return bindings[key](*(fragment.reduce(index, value) for index, value in enumerate(inputs)))

    return run


def register_backend() -> None:
    """An installed package has an entry point. One that is only on the path has to say so."""
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="headwater"):
        torch._dynamo.register_backend(backend, name="headwater")
