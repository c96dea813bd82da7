"""One compiled forward pass, and what its backward pass needs."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.stateless import _reparametrize_module
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from .._errors import Error
from ._capture import Capture, Skeleton
from ._check import keep_buffers
from ._program import Frame, draw_seed
from ._specializer import Call, Specializer

#: A larger buffer is copied for the backward pass only at first, and once it has been seen to change.
MAX_SAVED_BYTES = 64 << 10
FIRST_PASSES = 3


def guess_seeded(capture: Capture) -> tuple[str, ...]:
    """The loss if there seems to be one, and otherwise the main output."""
    candidates = [name for name, sources in capture.outputs.items() if sources]
    scalars = [name for name in candidates if name in capture.scalar_outputs]
    return tuple((scalars or candidates)[:1])


def copy_all(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    masks = {name: tensor.clone() for name, tensor in tensors.items() if tensor.dtype == torch.bool}
    others = {name: tensor for name, tensor in tensors.items() if name not in masks}
    return masks | dict(zip(others, torch._foreach_mul(list(others.values()), 1) if others else ()))


def get_version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Substitution(TorchFunctionMode):
    """Replaces tensors, by their ids, wherever the code has found them."""

    def __init__(self, others: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self.others = others

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, lambda x: self.others.get(id(x), x), (args, kwargs or {}))
        return function(*args, **kwargs)


class Pass:
    """A program is compiled for the outputs that get a gradient, which are not known until the backward pass. If the
    guess was wrong, the forward pass is repeated in the right program, with the same random numbers.

    `history` has the outputs of each capture that got one last time.
    """

    def __init__(self, specializer: Specializer, call: Call, history: dict[Capture, tuple[str, ...]]) -> None:
        self.specializer, self.capture, self.history = specializer, call.capture, history
        # An input that the model writes gets its new value afterwards.
        tensors = [x.clone() if index in self.capture.written_inputs else x for index, x in enumerate(call.tensors)]
        self.call = dataclasses.replace(call, tensors=tensors)
        self.tensors = call.fingerprint.weights | self.call.inputs
        needed = frozenset().union(*self.capture.outputs.values())
        self.sources = {name: tensor for name, tensor in self.tensors.items() if name in needed}
        self.seed = draw_seed(call.device) if self.capture.is_random else None
        self.choose_program(history.get(self.capture) or guess_seeded(self.capture))
        self.versions = {name: get_version(self.tensors[name]) for name in self.list_read()}
        # Buffers are written between the two passes: by this one, by a later one, or by hand, as a queue is.
        names = [name for name in self.program.backward_names if self.may_change(name)]
        self.program.passes += 1
        self.saved = copy_all({name: self.tensors[name] for name in (*self.program.updated_names, *names)})

    def may_change(self, name: str) -> bool:
        tensor, version = self.tensors[name], self.versions[name]
        if isinstance(tensor, torch.nn.Parameter):
            return False
        has_changed = self.program.first_versions.setdefault(name, version) != version
        return has_changed or tensor.nbytes <= MAX_SAVED_BYTES or self.program.passes < FIRST_PASSES

    def list_read(self) -> list[str]:
        return [*self.program.weight_names, *self.capture.inputs]

    def find_reached(self) -> frozenset[str]:
        """The sources that PyTorch would give a gradient."""
        return frozenset().union(*(self.capture.outputs[name] for name in self.seeded))

    def choose_program(self, seeded: tuple[str, ...]) -> None:
        self.seeded = seeded
        self.frame: Frame | None = None
        self.program = self.specializer.get_program(
            self.call, backward_of=seeded, wrt=tuple(sorted(self.find_reached()))
        )

    def forward(self) -> list[torch.Tensor]:
        self.frame = self.program.new_frame()
        outputs = self.program.launch("forward", self.call.inputs, self.frame, self.seed)
        self.program.note_updates()
        return [outputs[name] for name in self.capture.outputs]

    def backward(self, gradients: Mapping[str, torch.Tensor]) -> list[torch.Tensor | None]:
        if tuple(gradients) != self.seeded:
            self.history[self.capture] = tuple(gradients)
            self.choose_program(tuple(gradients))
            with self.rewinding(self.list_read()):
                self.forward()
        seeds = {f"{name}_grad": gradient for name, gradient in gradients.items()}
        with self.rewinding(self.program.backward_names):
            results = self.program.launch("backward", seeds, self.frame)
        # A program omits what it knows to be zero. Given None, an optimizer would skip the weight and DDP wait for it.
        for name in self.find_reached():
            if f"{name}_grad" not in results:
                results[f"{name}_grad"] = torch.zeros_like(self.sources[name])
        return [results.get(f"{name}_grad") for name in self.sources]

    def backward_in_pytorch(self, gradients: Mapping[str, torch.Tensor]) -> Sequence[torch.Tensor | None]:
        if self.capture.is_random:
            raise Error("Headwater cannot differentiate twice through dropout or other random ops")
        module, keeps_graph = self.specializer.module, torch.is_grad_enabled()
        with keep_buffers(module), self.rewinding(self.list_read()), torch.enable_grad():
            # The gradient of a view leaves out the ways in which one source depends on another.
            views = {name: source.view_as(source) for name, source in self.sources.items()}
            inputs = [views.get(name, tensor) for name, tensor in self.call.inputs.items()]
            inputs = [x.clone() if index in self.capture.written_inputs else x for index, x in enumerate(inputs)]
            own = {name: views[name] for name, _ in module.named_parameters() if name in views}
            # This graph may outlive the rewinding.
            own |= {name: buffer.clone() for name, buffer in module.named_buffers() if name in self.saved}
            others = {id(self.sources[name]): view for name, view in views.items()}
            with _reparametrize_module(module, own, tie_weights=True), Substitution(others):
                results = Skeleton(self.call.arguments.call(self.specializer.function, inputs)).tensors
            outputs = [result for name, result in zip(self.capture.outputs, results) if name in gradients]
        seeds = list(gradients.values())
        found = torch.autograd.grad(outputs, list(views.values()), seeds, create_graph=keeps_graph, allow_unused=True)
        outside = frozenset().union(*(self.capture.outputs[name] for name in gradients)) - {*own, *self.call.inputs}
        if any(gradient is None and name in outside for name, gradient in zip(views, found)):
            raise Error("Headwater cannot differentiate twice by a parameter outside the model, in a custom Function")
        return found

    @contextlib.contextmanager
    def rewinding(self, names: Iterable[str]) -> Iterator[None]:
        """Gives these tensors, for a while, the values that the forward pass found."""
        written = [name for name in names if name in self.versions and self.was_written(name)]
        if lost := [name for name in written if name not in self.saved]:
            raise Error(f"the backward pass needs {lost[0]}, which has been modified in place since the forward pass")
        present = copy_all({name: self.tensors[name] for name in written})
        try:
            for name in written:
                self.tensors[name].data.copy_(self.saved[name])
            yield
        finally:
            for name in written:
                self.tensors[name].data.copy_(present[name])

    def was_written(self, name: str) -> bool:
        return get_version(self.tensors[name]) != self.versions[name]
