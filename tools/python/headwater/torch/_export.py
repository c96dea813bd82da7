"""Makes a capture, through torch.export. Only a process that misses the cache imports this, and with it onnx."""

import inspect
import math
import os
from collections.abc import Callable, Collection, Sequence
from types import CodeType
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._sympy.printers import PythonPrinter
from torch.utils.checkpoint import checkpoint

from . import _tracing
from ._arguments import Arguments
from ._cache import stamp
from ._capture import Capture, Skeleton
from ._effects import Effects
from ._fallback import Unsupported, find_source_of, is_machinery
from ._fingerprint import MAX_CONSTANT_ELEMENTS, Fingerprint, is_library
from ._foreign import refuse_foreign_state
from ._functions import CustomFunctions
from ._onnx import Graph, Translator, Value
from ._onnx.slots import Slot
from ._onnx.translator import get_shape, to_size
from ._process import Inquiry
from ._tensors import is_plain

#: The number of an input, and of an axis.
Axis = tuple[int, int]
#: What the names of the weights start with that are not the module's own.
OUTSIDE = "headwater.outside."
Body = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]


class Root(torch.nn.Module):
    """A function from tensors to tensors, as torch.export wants it."""

    def __init__(self, model: torch.nn.Module, run: Body) -> None:
        super().__init__()
        self.model, self.run = model, run

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.run(tensors))


class Exporter:
    def __init__(
        self, module: torch.nn.Module, function: Callable[..., Any], fingerprint: Fingerprint, call: Arguments
    ) -> None:
        self.module, self.function, self.weights, self.call = module, function, dict(fingerprint.weights), call
        #: The parameters and buffers that the function uses, and that the fingerprint does not have among its weights.
        self.adopted: dict[str, torch.Tensor] = {}
        self.graph = Graph()
        self.interceptor = _tracing.Interceptor()
        self.codes: set[CodeType] = set()
        self.inquiry = Inquiry()
        self.effects = Effects(fingerprint.places, self.codes)
        self.foreign = fingerprint.foreign
        owners = (place.owner for place in fingerprint.places if isinstance(place.owner, torch.nn.Module))
        #: Those of every module that the function reaches, such as a teacher in a closure.
        self.buffers = [buffer for owner in owners for buffer in owner.buffers(recurse=False) if is_plain(buffer)]
        #: The inputs and weights that need a gradient, in the order of their bits in Value.varies.
        self.sources: list[str] = []

    def capture(self, dynamic: Collection[Axis], device: torch.device) -> Capture:
        modules = torch.nn.modules.module
        if self.call.grad_enabled and (modules._global_backward_hooks or modules._global_backward_pre_hooks):
            raise Unsupported("a backward hook for all modules")
        for part in self.module.modules():
            if self.call.grad_enabled and (part._backward_hooks or part._backward_pre_hooks):
                raise Unsupported(f"the backward hook of a {type(part).__name__}")
        functions = CustomFunctions()
        try:
            with (
                torch.inference_mode(False),
                torch.set_grad_enabled(self.call.grad_enabled),
                torch.autocast(device.type, enabled=False),
            ):
                with _tracing.tracing(functions):
                    capture = self.translate(self.export(dynamic, self.run))
                    if self.effects.cached:
                        self.export(dynamic, self.run_twice)
                if self.call.grad_enabled:
                    functions.refuse_unseen(self.codes)
                _tracing.refuse_hidden_state(self.codes)
                self.verify(functions, device)
        except Unsupported:
            raise
        except GuardOnDataDependentSymNode as error:
            raise Unsupported("a decision that depends on the elements of a tensor", find_source_of(error)) from error
        except Exception as error:
            problem = f"{type(error).__name__}: {(str(error).strip() or ' ').splitlines()[0]}"
            raise Unsupported(f"what torch.export cannot trace ({problem})", find_source_of(error)) from error
        files = {code.co_filename for code in self.codes}
        capture.sources = {path: stamp(path) for path in sorted(files) if not is_machinery(path)}
        capture.premises = self.inquiry.conclude(self.codes)
        capture.used_names = list_used_names(self.codes)
        capture.has_checkpoints = self.call.grad_enabled and inspect.unwrap(checkpoint).__code__ in self.codes
        return capture

    def verify(self, functions: CustomFunctions, device: torch.device) -> None:
        """What a backward method reads and asks decides whether it may be left out. Only this thread is heard."""
        if functions.calls:
            listening = _tracing.record_code(self.codes, self.inquiry.hear)
            with _tracing.LOCK, torch.autograd.set_multithreading_enabled(False), listening:
                functions.verify(device)

    def run(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        with (
            refuse_foreign_state(self.foreign),
            self.effects.watching(),
            _tracing.record_code(self.codes, self.inquiry.hear),
            self.interceptor,
        ):
            result = self.call.call(self.function, tensors)
        device_type = next(iter([*self.weights.values(), *tensors])).device.type
        if torch.is_grad_enabled() != self.call.grad_enabled or torch.is_autocast_enabled(device_type):
            raise Unsupported("code that leaves autograd or autocast switched")
        self.skeleton = Skeleton(result)
        return self.effects.finish(self.skeleton.tensors)

    def run_twice(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        def call() -> None:
            with _tracing.Interceptor():
                self.call.call(self.function, tensors)

        self.effects.verify_second_call(call)
        return []

    def export(self, dynamic: Collection[Axis], body: Body) -> torch.export.ExportedProgram:
        given = self.call.tensors

        def run(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
            # Axes at the same place and of the same size are taken to be one, as a mask's are with its tokens'.
            sizes: dict[tuple[int, int], Any] = {}
            for index, axis in sorted(dynamic):
                size = tensors[index].shape[axis]
                torch._check(size == sizes.setdefault((axis, given[index].shape[axis]), size))
            return body(tensors)

        examples = [torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device) for tensor in given]
        # No leaf that needs a gradient could be written in place.
        for index, tensor in enumerate(given):
            if tensor.requires_grad and self.call.grad_enabled:
                examples[index] = examples[index].requires_grad_().clone()
        shapes = [{axis: torch.export.Dim.AUTO for i, axis in dynamic if i == index} for index in range(len(given))]
        with _tracing.keep_attributes(self.module):
            root, dynamic_shapes = Root(self.module, run), (tuple(shapes),) if given else None
            return torch.export.export(root, tuple(examples), dynamic_shapes=dynamic_shapes, strict=False)

    def add_input(self, name: str, fake: torch.Tensor, needs_gradient: bool, **metadata: str) -> Slot:
        varies = needs_gradient and self.call.grad_enabled
        value = Value(self.graph, name, fake.dtype, varies << len(self.sources), get_shape(fake))
        self.sources += [name] * varies
        self.graph.add_input(value, **metadata)
        return Slot(value)

    def bind_placeholders(self, program: torch.export.ExportedProgram, translator: Translator, fakes: Any) -> None:
        names = {id(weight): name for name, weight in self.weights.items()}
        inputs = iter(zip(self.call.name_tensors(), self.call.tensors))
        self.slots: dict[str, Slot] = {}
        self.constants: list[Slot] = []
        #: The weight that each of the graph's placeholders stands for.
        self.placeholders: dict[str, str] = {}
        device = next(iter([*self.weights.values(), *self.call.tensors])).device
        reached = [
            *(b for b in self.buffers if b.device == device and b.numel()),
            *self.interceptor.parameters.values(),
        ]
        originals = {_tracing.locate(weight): weight for weight in reached}
        for spec, fake in zip(program.graph_signature.input_specs, fakes):
            if spec.kind == InputKind.USER_INPUT:
                name, tensor = next(inputs)
                self.slots[name] = translator.bind(fake, self.add_input(name, fake, tensor.requires_grad))
                continue
            tensor = program.state_dict.get(spec.target, program.constants.get(spec.target))
            if not isinstance(tensor, torch.Tensor):
                raise Unsupported(f"the object {spec.target}")
            is_weight = isinstance(tensor, torch.nn.Parameter)
            if spec.kind == InputKind.CONSTANT_TENSOR and is_plain(tensor) and _tracing.locate(tensor) in originals:
                tensor, is_weight = originals[_tracing.locate(tensor)], True
            if is_weight and id(tensor) not in names:
                names[id(tensor)] = name = f"{OUTSIDE}{len(self.weights)}"
                self.weights[name] = self.adopted[name] = tensor
            if name := names.get(id(tensor), ""):
                self.placeholders[spec.arg.name] = name
                role = "parameter" if tensor.requires_grad else "buffer"
                if name not in self.slots:
                    self.slots[name] = self.add_input(name, fake, tensor.requires_grad, role=role)
                translator.bind(fake, self.slots[name])
            elif tensor.requires_grad or tensor.numel() > MAX_CONSTANT_ELEMENTS:
                raise Unsupported(f"a tensor of shape {list(tensor.shape)} that is no parameter or buffer of the model")
            else:
                self.constants.append(translator.define_constant(fake, tensor))

    def translate(self, program: torch.export.ExportedProgram) -> Capture:
        fakes = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder", sort=False)]
        fake_mode = torch._guards.detect_fake_mode(fakes)
        translator = Translator(self.graph, fake_mode, self.interceptor.sources)
        self.bind_placeholders(program, translator, fakes)
        values = translator.translate(program.graph_module, fakes)[: len(self.skeleton.tensors)]
        written = {placeholder: name for placeholder, name in self.placeholders.items() if self.slots[name].version}
        self.effects.verify_caches(program, written)
        if any(slot.version for slot in self.constants) or any(name.startswith(OUTSIDE) for name in written.values()):
            raise Unsupported("writing to a tensor that is no buffer of the model")

        inputs, written_inputs = self.call.name_tensors(), {}
        for name, slot in self.slots.items():
            if slot.version and name in inputs:
                written_inputs[inputs.index(name)] = f"output.{len(values)}"
                values.append(slot.read())
        outputs = {f"output.{index}": value for index, value in enumerate(values)}
        for name, value in outputs.items():
            self.graph.add_output(name, value)
        for name, slot in self.slots.items():
            if slot.version and name in self.weights:
                if self.weights[name].requires_grad:
                    raise Unsupported(f"a forward pass that changes the parameter {name}")
                self.graph.add_output(f"{name}.next", slot.value, updates=name)

        shapes = [get_shape(fake) for fake in fakes[len(fakes) - len(inputs) :]]
        symbols = {size for shape in shapes for size in shape if getattr(size, "is_Symbol", False)}
        sizes = [to_size(size) for size in self.skeleton.sizes]
        if not all(getattr(size, "free_symbols", set()) <= symbols for size in sizes):
            raise Unsupported("a result that is a number which depends on the elements of a tensor")
        spell = PythonPrinter().doprint
        operands = dict.fromkeys(name for node in self.graph.proto.node for name in node.input)
        return Capture(
            model=self.graph.serialize(),
            inputs=inputs,
            shapes=[list(map(spell, shape)) for shape in shapes],
            guards=[f"({spell(guard)})" for guard in list_guards(fake_mode.shape_env, symbols)],
            outputs={
                name: frozenset(source for bit, source in enumerate(self.sources) if value.varies >> bit & 1)
                for name, value in outputs.items()
            },
            scalar_outputs={name for name, value in outputs.items() if math.prod(value.shape) == 1},
            written_inputs=written_inputs,
            tables=self.graph.tables,
            is_random=self.graph.is_random,
            float32_nodes=self.graph.float32_nodes,
            written_buffers=sorted(set(written.values())),
            assigned_buffers=[
                (path, change.key)
                for path, part in self.module.named_modules()
                for change in self.effects.buffer_updates
                if change.owner is part
            ],
            handicap=self.graph.handicap,
            weight_order=[name for name in operands if name in self.weights],
            skeleton=self.skeleton.data,
            skeleton_sizes=list(map(spell, sizes)),
            skeleton_classes=self.skeleton.classes,
        )


def list_used_names(codes: Collection[CodeType]) -> frozenset[str]:
    """The attributes that the model's code may have read; nothing if the user's own may compute their names."""
    layers = os.path.dirname(torch.nn.__file__)
    names = {"forward"}
    for code in codes:
        if not is_library(code.co_filename) and not {"getattr", "vars", "__dict__"}.isdisjoint(code.co_names):
            return frozenset()
        if not is_machinery(code.co_filename) or code.co_filename.startswith(layers):
            names.update(
                code.co_names, (text for text in code.co_consts if isinstance(text, str) and text.isidentifier())
            )
    return frozenset(names)


def list_guards(shape_env: Any, symbols: set[Any]) -> list[Any]:
    """All that the trace has assumed about the sizes of the inputs. It takes each to be neither 0 nor 1."""
    guards = [guard.expr for guard in shape_env.guards]
    guards += [check.expr for checks in shape_env.deferred_runtime_asserts.values() for check in checks]
    guards = [shape_env.replace(guard) for guard in guards]
    for symbol in symbols:
        bounds = shape_env.var_to_range[symbol]
        guards += [symbol >= max(bounds.lower, 2)] + [symbol <= bounds.upper] * bounds.upper.is_Integer
    return sorted({guard for guard in guards if set() < guard.free_symbols <= symbols}, key=str)
