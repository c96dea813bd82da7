"""One of PyTorch's optimizers as the compiled update sees it. Its state stays its own, and is updated in place."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ._fallback import Unsupported
from ._fingerprint import is_library
from ._optimizers import AdamWMode, FP16Optimizer, FusedAdam
from ._ranks import Ranks
from ._shards import Shard

FUSED_ADAM_METHODS = dict(zip(AdamWMode, ["adam", "adamw-hf", "adamw"]))
MOMENTS = {"sgd": [], "sgd-momentum": ["momentum_buffer"], "sgd-nesterov": ["momentum_buffer"]}
ADAM_MOMENTS = ["exp_avg", "exp_avg_sq"]


def unwrap(optimizer: Any) -> Any:
    if type(optimizer).__name__ == "AcceleratedOptimizer":
        return unwrap(optimizer.optimizer)
    return optimizer.optimizer if isinstance(optimizer, FP16Optimizer) and not optimizer.masters else optimizer


def name_method(optimizer: Any, group: dict[str, Any]) -> str:
    kind = type(optimizer)
    for option in "amsgrad", "maximize", "differentiable", "dampening":
        if group.get(option):
            raise Unsupported(f"the option {option} of {kind.__name__}")
    if kind is FusedAdam:
        return FUSED_ADAM_METHODS[optimizer.get_setting(group, "adam_w_mode")]
    if kind in (torch.optim.Adam, torch.optim.AdamW):
        return "adamw" if kind is torch.optim.AdamW or group.get("decoupled_weight_decay") else "adam"
    if kind is torch.optim.SGD:
        has_momentum = any(other["momentum"] for other in optimizer.param_groups)
        return "sgd-nesterov" if group["nesterov"] else "sgd-momentum" if has_momentum else "sgd"
    raise Unsupported(f"the optimizer {kind.__name__}")


def is_stock(function: Any) -> bool:
    """Whether it is a library's, as PyTorch's profiler and schedulers add, and wraps nothing of the user's."""
    path = getattr(getattr(function, "__code__", None), "co_filename", None)
    return bool(path) and is_library(path) and (not hasattr(function, "__wrapped__") or is_stock(function.__wrapped__))


def find_method(optimizer: Any) -> str:
    """The optimizer's name as `--optimizer` takes it."""
    methods = {name_method(optimizer, group) for group in optimizer.param_groups}
    if len(methods) > 1:
        raise Unsupported("an optimizer whose groups follow different formulas")
    shared = *_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values()
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or not all(map(is_stock, shared)):
        raise Unsupported("the hooks of an optimizer")
    if "step" in vars(optimizer) and not is_stock(optimizer.step):
        raise Unsupported("an optimizer whose method `step` has been replaced")
    return methods.pop()


class Update:
    """The next update of those of `weights` that are the optimizer's."""

    def __init__(self, optimizer: Any, weights: Mapping[str, torch.Tensor]) -> None:
        self.optimizer, self.method = optimizer, find_method(optimizer)
        self.is_adam = self.method not in MOMENTS
        groups = {id(w): index for index, group in enumerate(optimizer.param_groups) for w in group["params"]}
        self.weights = {name: weight for name, weight in weights.items() if id(weight) in groups}
        if not self.weights:
            raise ValueError("the loss depends on none of the optimizer's parameters")
        #: The weight, and the key in its state, of each of the program's moments.
        self.moments: dict[str, tuple[torch.Tensor, str]] = {}
        self.counts: dict[str, torch.Tensor] = {}
        for name, weight in self.weights.items():
            self.add_state(name, weight)
        self.addresses = self.list_addresses()

        # Weights share their settings if they are in one group, and have had equally many steps. Reading the counts
        # waits for the last step.
        counts = torch.stack([*self.counts.values()]).tolist() if self.is_adam else [0] * len(self.weights)
        self.classes: dict[tuple[int, float], int] = {}
        self.numbers = [
            self.classes.setdefault((groups[id(weight)], count), len(self.classes))
            for weight, count in zip(self.weights.values(), counts)
        ]

    def add_state(self, name: str, weight: torch.Tensor) -> None:
        if weight._backward_hooks or weight._post_accumulate_grad_hooks:
            raise Unsupported(f"the hook on the gradient of {name}")
        if weight.element_size() < 4 and self.method != "sgd":
            raise Unsupported(f"an optimizer whose state is in {weight.dtype}, as {name} is")
        state = self.optimizer.state[weight]
        for moment in MOMENTS.get(self.method, ADAM_MOMENTS):
            self.moments[f"{name}.{moment}"] = weight, moment
        if self.is_adam:
            count = state.get("step", 0)
            if not isinstance(count, torch.Tensor) or count.device != weight.device:
                count = torch.full((), float(count), dtype=torch.float32, device=weight.device)
                # The step may yet fall back, and PyTorch fills only a state that is empty.
                if state:
                    state["step"] = count
            self.counts[name] = count

    def list_addresses(self) -> list[int | None]:
        moments = (self.optimizer.state[weight].get(key) for weight, key in self.moments.values())
        return [None if moment is None else moment.data_ptr() for moment in moments]

    def describe(self) -> list[Any]:
        """All that decides the program."""
        return [self.method, list(self.weights), self.numbers]

    def get_moment(self, name: str, shape: Sequence[int], start: int, ranks: Ranks | None) -> torch.Tensor:
        """A moment in the form that a program has it: whole, or as a shard. At first it is zero."""
        weight, key = self.moments[name]
        state, is_whole = self.optimizer.state[weight], tuple(shape) == weight.shape
        if self.is_adam:
            state["step"] = self.counts[name.removesuffix(f".{key}")]
        moment = state.get(key)
        if isinstance(moment, Shard):
            if not is_whole and ranks and moment.ranks.group is ranks.group:
                return moment.elements
            moment = moment.gather()
        if moment is None:
            moment = weight.new_zeros(shape)
        elif not is_whole:
            moment = moment.reshape(-1)[start : start + shape[0]].clone()
        state[key] = Shard(moment, start, weight.shape, ranks) if ranks and not is_whole else moment
        return moment

    def get_flags(self) -> dict[str, Any]:
        groups = tuple(f"{number}={name}" for name, number in zip(self.weights, self.numbers))
        return dict(optimizer=self.method, wrt=tuple(self.weights), group=groups, update_all=True)

    def get_settings(self) -> dict[str, torch.Tensor]:
        """Each group's, in the order of GroupSetting in Entries.h."""
        settings = {}
        for (index, count), number in self.classes.items():
            group = self.optimizer.param_groups[index]
            betas = [float(beta) for beta in (group["betas"] if self.is_adam else (group["momentum"], 0))]
            corrections = [1 - beta ** (count + 1) if group.get("bias_correction", True) else 1 for beta in betas]
            numbers = [float(group["lr"]), group["weight_decay"], *betas, group.get("eps", 0)]
            numbers += [1 - beta for beta in betas] + corrections
            settings[f"headwater.group{number}"] = torch.tensor(numbers, dtype=torch.float32, device="cpu")
        return settings

    def finish(self, was_taken: torch.Tensor) -> None:
        if self.is_adam:
            torch._foreach_add_([*self.counts.values()], was_taken.float(), alpha=1)
        # A scheduler warns unless the optimizer's own step has come before its.
        self.optimizer._opt_called = True
