"""Traces through an autograd.Function, and checks that this loses nothing."""

import contextlib
import inspect
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from types import CodeType
from typing import Any, TypeAlias

import torch
from torch.autograd.function import Function, FunctionCtx, _is_setup_context_defined, _SingleLevelFunction
from torch.utils.checkpoint import CheckpointFunction

from ._fallback import Unsupported, find_caller

#: In later versions of PyTorch, a reference to `Function.apply` that was taken earlier cannot be intercepted.
IS_APPLY_NATIVE = inspect.isbuiltin(Function.apply)

Draw: TypeAlias = Callable[[Sequence[int]], torch.Tensor]
#: What an autograd.Function is checked on. Small positive numbers lie in the domain of logarithms, roots and arcs.
DRAWS: tuple[Draw, ...] = (
    torch.randn,
    lambda shape: (0.1 + 0.8 * torch.rand(shape)) / max(1, math.prod(shape[-1:])) ** 0.5,
)

WIDE_DRAWS, WIDE_SEED = 8, 1000


def draw_wide(shape: Sequence[int]) -> torch.Tensor:
    """Numbers that reach beyond the bounds at which functions clip. Integers that go with them are zero."""
    return torch.randn(shape) * 10 ** (2 * torch.rand(shape))


def run_forward(kind: Any, args: Sequence[Any]) -> Any:
    """Runs the forward method of an autograd.Function as ordinary code, which autograd sees."""
    if _is_setup_context_defined(kind.setup_context):
        return kind.forward(*args)
    context: Any = FunctionCtx()
    context.needs_input_grad = tuple(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args)
    return kind.forward(context, *args)


def list_subclasses(kind: Any) -> list[Any]:
    return [each for child in kind.__subclasses__() for each in (child, *list_subclasses(child))]


def get_forward_code(kind: Any) -> CodeType | None:
    return getattr(inspect.unwrap(kind.forward), "__code__", None)


class CustomFunctions:
    """A trace holds only the forward method of an autograd.Function, so its backward one must be the derivative."""

    def __init__(self) -> None:
        self.calls: dict[str, tuple[Any, list[Callable[[Draw], Any]], str]] = {}
        self.intercepted: set[CodeType | None] = set()

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        # Where it is written in Python, Function.apply ends up in its base class.
        owner: Any = Function if IS_APPLY_NATIVE else _SingleLevelFunction
        original = vars(owner).get("apply")
        owner.apply = classmethod(lambda kind, *args: self.apply(kind, *args))
        try:
            yield
        finally:
            del owner.apply
            if original:
                owner.apply = original

    def refuse_unseen(self, codes: Collection[CodeType]) -> None:
        for kind in list_subclasses(Function) if IS_APPLY_NATIVE else ():
            if (code := get_forward_code(kind)) and code in codes and code not in self.intercepted:
                source = f"{code.co_filename}:{code.co_firstlineno}"
                raise Unsupported(f"{kind.__name__}, whose backward cannot be checked through a stored `apply`", source)

    def apply(self, kind: Any, *args: Any) -> Any:
        self.intercepted.add(get_forward_code(kind))
        if kind is CheckpointFunction:
            return args[0](*args[2:])
        # A custom op stays whole in the trace, where only a rule of ours can translate it.
        is_torchs = kind.forward.__module__ in (CheckpointFunction.__module__, torch._library.autograd.__name__)
        is_checked = torch.is_grad_enabled() and not is_torchs
        if is_checked and any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args):
            key = repr([id(kind), *(arg.requires_grad if isinstance(arg, torch.Tensor) else arg for arg in args)])
            self.calls.setdefault(key, (kind, list(map(self.imitate, args)), find_caller()))
        return run_forward(kind, args)

    @staticmethod
    def imitate(arg: Any) -> Callable[[Draw], Any]:
        """A function that makes a real argument like this one."""
        if not isinstance(arg, torch.Tensor):
            return lambda _: arg.node.hint if isinstance(arg, torch.SymInt) else arg
        shape = [size.node.hint or 2 if isinstance(size, torch.SymInt) else size for size in arg.shape]
        if not arg.is_floating_point():
            return lambda draw: torch.randint(2 - (draw is draw_wide), shape, device=arg.device).to(arg.dtype)
        return lambda draw: draw(shape).to(arg.device, arg.dtype).requires_grad_(arg.requires_grad)

    def verify(self, device: torch.device) -> None:
        for kind, makers, source in self.calls.values():
            with torch.random.fork_rng([device] * (device.type == "cuda")):
                verdicts = (self.agrees(kind, [make(draw) for make in makers]) for draw in DRAWS)
                verdict = next((verdict for verdict in verdicts if verdict is not None), None)
                if verdict and not self.agrees_widely(kind, makers):
                    verdict = False
            if verdict is None:
                raise Unsupported(f"{kind.__name__}, whose backward cannot be checked on random numbers", source)
            if not verdict:
                raise Unsupported(f"{kind.__name__}, whose backward is not the derivative of its forward", source)

    @classmethod
    def agrees_widely(cls, kind: Any, makers: Sequence[Callable[[Draw], Any]]) -> bool:
        """Small arguments are drawn several times, so that some element is large."""
        draws = ([make(draw_wide) for make in makers] for _ in range(WIDE_DRAWS))
        for args in draws:
            # Large numbers make rounding errors large.
            precise = [x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in args]
            verdict = cls.agrees(kind, precise, is_wide=True)
            if (cls.agrees(kind, args, is_wide=True) if verdict is None else verdict) is False:
                return False
            if any(isinstance(arg, torch.Tensor) and arg.numel() > 100 for arg in args):
                break
        return True

    @staticmethod
    def agrees(kind: Any, args: list[Any], is_wide: bool = False) -> bool | None:
        """None if the arguments show nothing, as when they lie outside the function's domain."""
        sources = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
        gradients, seed, scale = [], int(torch.randint(2**31, ())), WIDE_SEED if is_wide else 1
        for run in kind.apply, lambda *copies: run_forward(kind, copies):
            torch.default_generator.manual_seed(seed)
            try:
                results = run(*(arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args))
                results = results if isinstance(results, tuple) else [results]
                results = [r for r in results if isinstance(r, torch.Tensor) and r.requires_grad]
                seeds = [(scale * torch.randn(r.shape[-1:])).to(r).expand(r.shape) for r in results]
                gradients.append(torch.autograd.grad(results, sources, seeds, materialize_grads=True))
            except Exception:
                return None
        is_telling = True
        for own, derived in zip(*gradients):
            is_finite = own.isfinite() & derived.isfinite()
            tolerance = max(1e-2 if is_wide else 1e-4, 4 * torch.finfo(own.dtype).eps)
            error, size = (float(part[is_finite].double().norm()) for part in (own - derived, own))
            # Where a function is flat, both gradients are nothing but rounding.
            if error > tolerance * max(size, is_wide * WIDE_SEED):
                return False
            is_telling &= bool(is_finite.any()) or not own.numel()
        return is_telling or None
