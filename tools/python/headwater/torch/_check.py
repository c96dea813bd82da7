"""Compares a capture's outputs and gradients with eager PyTorch's."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._errors import Error
from ._capture import Skeleton
from ._fallback import Unsupported
from ._specializer import Call, Specializer
from ._tracing import RECURRENT

#: The largest error, relative to the norm of a tensor.
TOLERANCES = {"fp32": 1e-3, "tf32": 2e-2, "fp16": 2e-2, "bf16": 1e-1}
#: Which of their arguments is a rate of dropout.
RATE_POSITIONS = {functional.scaled_dot_product_attention: 4, functional.multi_head_attention_forward: 10}


class MismatchError(Error):
    """With `check=True`, a compiled model has disagreed with PyTorch."""


@contextlib.contextmanager
def keep_buffers(module: torch.nn.Module) -> Iterator[None]:
    """Undoes what a forward pass does to running statistics."""
    saved = [(buffer, buffer.clone()) for buffer in module.buffers()]
    assigned = [(part._buffers, dict(part._buffers)) for part in module.modules()]
    try:
        yield
    finally:
        for buffers, originals in assigned:
            buffers.update(originals)
        for buffer, old in saved:
            buffer.data.copy_(old)


class NoDropout(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if "dropout" in getattr(function, "__name__", ""):
            return args[0]
        position = RATE_POSITIONS.get(function)
        if function in RECURRENT:
            position = 5 if isinstance(args[3], bool) else 6
        if position and len(args) > position:
            args = [*args[:position], 0.0, *args[position + 1 :]]
        elif position:
            kwargs["dropout_p"] = 0.0
        return function(*args, **kwargs)


@dataclasses.dataclass
class WithoutDropout:
    function: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with NoDropout():
            return self.function(*args, **kwargs)


def observe(function: Callable[..., Any], module: torch.nn.Module, call: Call) -> list[dict[str, torch.Tensor]]:
    """The outputs, and the gradients of a weighted sum of them. The model stays as it was."""
    tensors = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in call.tensors]
    sources = call.fingerprint.weights | dict(zip(call.capture.inputs, tensors))
    sources = {f"the gradient of {name}": tensor for name, tensor in sources.items() if tensor.requires_grad}
    with keep_buffers(module):
        results = Skeleton(call.arguments.call(function, [tensor.clone() for tensor in tensors])).tensors
        outputs = {f"output {index}": result.detach() for index, result in enumerate(results)}
        varying = [result for result in results if result.requires_grad]
        if not varying:
            return [outputs, {}]
        seeds = [torch.arange(r.numel(), device=r.device).cos().view(r.shape).to(r.dtype) for r in varying]
        gradients = torch.autograd.grad(varying, list(sources.values()), seeds, materialize_grads=True)
    return [outputs, dict(zip(sources, gradients))]


def check_against_eager(specializer: Specializer, call: Call, differentiable: Callable[..., Any]) -> None:
    """Raises a MismatchError that names the first output or gradient that differs. Dropout is off on both sides."""
    module, options = specializer.module, dataclasses.replace(specializer.options, check=False, strict=True)
    function = WithoutDropout(specializer.function) if call.capture.is_random else specializer.function
    compiled = differentiable(module, function, options)
    if compiled.find(call.arguments.args, call.arguments.kwargs).capture.is_random:
        raise Unsupported("a check of a model with random ops other than dropout")
    found = observe(compiled, module, call)
    with options.autocast(call.device):
        expected = observe(function, module, call)
    # A loss over no labels is NaN, where a step on several ranks has 0.
    expected[0] = {name: output for name, output in expected[0].items() if output.ndim or not output.isnan()}

    is_half = any(weight.dtype in (torch.bfloat16, torch.float16) for weight in call.fingerprint.weights.values())
    tolerance = TOLERANCES["bf16" if is_half else call.precision]
    for ours, theirs in zip(found, expected):
        norms = {name: float(tensor.double().nan_to_num(0, 0, 0).norm()) for name, tensor in theirs.items()}
        for name, tensor in theirs.items():
            error = float((ours[name].double().nan_to_num() - tensor.double().nan_to_num()).norm())
            # A gradient that should be zero is all rounding, so the largest one sets a floor.
            if error > tolerance * max(norms[name], 1e-2 * max(norms.values())):
                raise MismatchError(f"{name} differs from PyTorch's by {error:.3g}, and its norm is {norms[name]:.3g}")
