"""A module that runs compiled, and is otherwise the model that it wraps."""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch.nn.parallel import DistributedDataParallel

from ._autograd import Differentiable
from ._engines import is_deepspeed_engine, without_accelerate
from ._fallback import Options

#: Where a module keeps its contents. The wrapper shares these with the model, so that both have the same names.
CONTENTS = "_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"


class Module(torch.nn.Module):
    """Runs a model's forward and backward passes as compiled programs, in place of ONNX Runtime's `ORTModule`.

    It has the model's own parameters, `state_dict` and attributes, and works with any optimizer. The model is traced
    on the first call, and again when its mode, its attributes, or the kind of its arguments change.

    Args:
        precision: "fp32", "tf32", "bf16" or "fp16". By default, it follows `torch.autocast` and the TF32 setting.
        strict: Whether to raise `Unsupported` rather than warn and run in PyTorch, as `HEADWATER_STRICT=1` does.
        check: Whether to compare each new trace's outputs and gradients with PyTorch's, and raise `MismatchError`.
        flags: Further flags of `headwater compile`, such as `disable_pass=["pack-tokens"]`.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        precision: str | None = None,
        strict: bool | None = None,
        check: bool = False,
        **flags: Any,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"expected a torch.nn.Module, not a {type(model).__name__}")
        if isinstance(model, DistributedDataParallel) or is_deepspeed_engine(model):
            raise TypeError(f"wrap the model in a Module first, and then give that to {type(model).__name__}")
        super().__init__()
        compiled = Differentiable(model, model, Options(precision, strict, check, flags))
        self.__dict__.update({name: vars(model)[name] for name in CONTENTS})
        del self.__dict__["training"]
        self.__dict__.update(_model=model, forward=Forward(compiled, model.forward))

    @property
    def module(self) -> torch.nn.Module:
        """The model that it wraps."""
        return self._model

    def __getattr__(self, name: str) -> Any:
        if "_model" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Libraries keep private notes on the module that they were given.
        is_models = "_model" in vars(self) and (not name.startswith("_") or hasattr(self._model, name))
        if is_models and name not in vars(self):
            setattr(self._model, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._model, name) if name not in vars(self) else super().__delattr__(name)

    def train(self, mode: bool = True) -> Self:
        self._model.train(mode)
        return self

    def apply(self, function: Callable[[torch.nn.Module], None]) -> Self:
        self._model.apply(function)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._model._apply(*args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._model._load_from_state_dict(*args, **kwargs)


class Forward:
    """A compiled forward method with the signature of the original, by which callers choose what to pass."""

    is_headwater_wrapper = True

    def __init__(self, compiled: Differentiable, original: Callable[..., Any], only_in_training: bool = False) -> None:
        functools.update_wrapper(self, original, updated=())
        self.compiled, self.original, self.only_in_training = compiled, original, only_in_training

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_wanted = self.compiled.specializer.module.training or not self.only_in_training
        return (self.compiled if is_wanted else self.original)(*args, **kwargs)


def compile_in_place(model: torch.nn.Module, options: Options, only_in_training: bool = False) -> Callable[[], None]:
    """Compiles a model that others hold references to. Returns a function that undoes this."""
    own = vars(model).get("forward")
    compiled = Differentiable(model, without_accelerate(model, model.forward), options)
    model.forward = Forward(compiled, model.forward, only_in_training)

    def restore() -> None:
        del model.forward
        if own:
            model.forward = own

    return restore
