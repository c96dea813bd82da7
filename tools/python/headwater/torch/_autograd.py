"""A function whose forward and backward passes are compiled, as one node of PyTorch's autograd."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._errors import Error
from ._capture import Capture
from ._check import check_against_eager
from ._fallback import Options, Unsupported
from ._pass import Pass
from ._program import Program, draw_seed
from ._specializer import Call, Specializer
from ._tracing import is_tracing

IGNORED_CHECKPOINTS = (
    "gradient checkpointing saves no memory in a compiled model; to recompute, give a TrainStep a `memory_budget`, "
    "or set `headwater_memory_budget` in a Trainer's arguments"
)


class HeadwaterFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, run: Pass, *sources: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = run.forward()
        context.run = run
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*(t for t, reads in zip(outputs, run.capture.outputs.values()) if not reads))
        # The backward pass reads the parameters where they lie, so autograd must refuse it once they have changed.
        context.save_for_backward(*(tensor for name, tensor in run.sources.items() if name not in run.capture.inputs))
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        _, run = context.saved_tensors, context.run
        if run is None:
            raise Error("a second backward pass through the same graph needs retain_graph=True in the first")
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            context.run = None
        gradients = {name: gradient for name, gradient in zip(run.capture.outputs, given) if gradient is not None}
        if not gradients:
            return (None,) * (1 + len(run.sources))
        try:
            if torch.is_grad_enabled():
                raise Unsupported("a backward pass with create_graph=True")
            return None, *run.backward(gradients)
        except Unsupported as reason:
            run.specializer.options.fall_back(reason)
        return None, *run.backward_in_pytorch(gradients)


class Differentiable:
    """Stands in for `function`, whose weights are those of `module`."""

    is_headwater_wrapper = True

    def __init__(self, module: torch.nn.Module, function: Callable[..., Any], options: Options) -> None:
        self.specializer = Specializer(module, function, options)
        #: The outputs that got a gradient last time.
        self.seeded: dict[Capture, tuple[str, ...]] = {}
        self.checked: set[Capture] = set()
        #: What the last call ran, or None if that was PyTorch.
        self.last_capture: Capture | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Differentiable, self.specializer.__reduce__()[1]

    def find(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        call = self.specializer.find(args, kwargs)
        if self.specializer.options.check and call.capture not in self.checked:
            check_against_eager(self.specializer, call, Differentiable)
            self.checked.add(call.capture)
        return call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        specializer = self.specializer
        if is_tracing() or torch.compiler.is_dynamo_compiling():
            return specializer.function(*args, **kwargs)
        try:
            call = self.find(args, kwargs)
            if call.capture.has_checkpoints:
                specializer.options.warn(IGNORED_CHECKPOINTS)
            run = Pass(specializer, call, self.seeded) if any(call.capture.outputs.values()) else None
            program = run.program if run else specializer.get_program(call, inference=True)
        except Unsupported as reason:
            self.last_capture = None
            specializer.options.fall_back(reason)
        else:
            self.last_capture = call.capture
            outputs = HeadwaterFunction.apply(run, *run.sources.values()) if run else self.infer(program, call)
            for index, name in call.capture.written_inputs.items():
                call.tensors[index].copy_(outputs[list(call.capture.outputs).index(name)])
            return call.capture.rebuild(call.tensors, outputs)
        with specializer.options.autocast(find_device(specializer.module)):
            return specializer.function(*args, **kwargs)

    @staticmethod
    def infer(program: Program, call: Call) -> list[torch.Tensor]:
        outputs = program.launch("run", call.inputs, seed=draw_seed(call.device) if call.capture.is_random else None)
        program.note_updates()
        return [outputs[name] for name in call.capture.outputs]


def find_device(module: torch.nn.Module) -> torch.device:
    return next((parameter.device for parameter in module.parameters()), torch.device("cpu"))
