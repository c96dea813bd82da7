"""The DistributedDataParallel that a step takes the place of. It still runs if it does more than a step would."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from ._engines import replace_forward


class Parallel:
    """Unless the wrapper is needed, only its owner keeps it alive, since its buckets are as large as the gradients."""

    def __init__(self, wrapper: DistributedDataParallel, may_reduce: bool = True) -> None:
        self.ignored, self.copies_buffers = frozenset(wrapper.parameters_to_ignore), wrapper.broadcast_buffers
        self._own = {name: weight for name, weight in wrapper.module.named_parameters() if name in self.ignored}
        self._find_wrapper: Callable[[], Any] = weakref.ref(wrapper)
        self._may_reduce = may_reduce
        # A parameter that is frozen now may be trained later.
        if self._own or self.find_extra():
            self._find_wrapper = lambda: wrapper

    def find_own_reduction(self) -> str:
        """Names what changes the exchange between the ranks. That is the same on all of them."""
        if not self._may_reduce or (wrapper := self._find_wrapper()) is None:
            return ""
        if wrapper._comm_hooks or "buffer_hook" in vars(wrapper):
            return "the communication hook of a DDP"
        if type(wrapper).forward is not DistributedDataParallel.forward:
            return f"the forward method of {type(wrapper).__name__}"
        return next((f"{name}, which DDP is told to ignore" for name, w in self._own.items() if w.requires_grad), "")

    def find_extra(self) -> str:
        """Names anything that only the wrapper can do. Hooks may come and go at any time."""
        if (wrapper := self._find_wrapper()) is None:
            return ""
        has_hooks = wrapper._forward_pre_hooks or wrapper._forward_hooks
        has_hooks = has_hooks or wrapper._backward_pre_hooks or wrapper._backward_hooks
        if extra := self.find_own_reduction() or ("the hooks on a DDP" if has_hooks else ""):
            self._find_wrapper = lambda: wrapper
        return extra

    @contextlib.contextmanager
    def running(self, updates: bool) -> Iterator[DistributedDataParallel]:
        """The wrapper, for one forward pass. One that has only hooks reduces nothing, as other ranks' may have none."""
        wrapper = self._find_wrapper()
        with contextlib.ExitStack() as stack:
            if not self.find_own_reduction():
                stack.enter_context(replace_forward(wrapper, wrapper.module))
            elif not updates:
                stack.enter_context(wrapper.no_sync())
            yield wrapper
