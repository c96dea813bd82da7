"""What happens when something cannot be compiled."""

import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .._errors import Error

#: A line in one of these is not what the user would look for.
MACHINERY = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__), os.__file__))
PRECISIONS = "fp32", "tf32", "bf16", "fp16"


class Unsupported(Error):
    """Headwater cannot compile something, and strict mode forbids running it in PyTorch."""

    def __init__(self, what: str, source: str = "") -> None:
        super().__init__(what)
        self.what, self.source = what, source

    def __str__(self) -> str:
        return f"Headwater cannot compile {self.what}" + (f", at {self.source}" if self.source else "")


class SideEffect(Unsupported):
    """A forward pass changes something that a trace cannot. It may do so only once."""


class FallbackWarning(UserWarning):
    """Headwater cannot compile something, which therefore runs in PyTorch."""


def is_machinery(path: str) -> bool:
    torch_folder, own_folder, standard_library = MACHINERY
    is_standard = path.startswith(standard_library) and "-packages" + os.sep not in path
    return is_standard or path.startswith((torch_folder, own_folder, "<frozen", "<eval_with_key>", "<string>"))


def find_source(frames: Iterable[tuple[str, Any]]) -> str:
    """The first of these files and lines, from the innermost outwards, that is the model's own."""
    return next((f"{path}:{line}" for path, line in frames if not is_machinery(path)), "")


def find_caller() -> str:
    return find_source((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))


def find_source_in_text(stack: str) -> str:
    return find_source(re.findall(r'File "([^"]*)", line (\d+)', stack)[::-1])


def find_source_of(error: BaseException) -> str:
    return find_source((frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)[::-1])


@dataclass
class Options:
    """What `Module`, `TrainStep` and the backend have in common."""

    precision: str | None = None
    strict: bool | None = None
    check: bool = False
    #: Further flags of `headwater compile`.
    flags: Mapping[str, Any] = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        if self.precision not in (None, *PRECISIONS):
            raise ValueError(f"precision is {self.precision!r}, but must be one of {', '.join(PRECISIONS)}")

    @property
    def is_strict(self) -> bool:
        return bool(self.strict) or os.environ.get("HEADWATER_STRICT", "") not in ("", "0")

    def fall_back(self, reason: Unsupported, outcome: str = "it runs in PyTorch instead") -> None:
        """Warns, once for each reason; in strict mode, raises."""
        if self.is_strict:
            raise reason
        self.warn(f"{reason}; {outcome}", FallbackWarning)

    def warn(self, message: str, category: type[Warning] = UserWarning) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, category, stacklevel=4)

    def get_precision(self, device: torch.device) -> str:
        """The one that was asked for, else that in which PyTorch would multiply matrices now."""
        if self.precision:
            return self.precision
        if torch.is_autocast_enabled(device.type):
            return "bf16" if torch.get_autocast_dtype(device.type) == torch.bfloat16 else "fp16"
        matmul = torch.backends.cuda.matmul
        is_tf32 = matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
        return "tf32" if device.type == "cuda" and is_tf32 else "fp32"

    def autocast(self, device: torch.device) -> torch.autocast:
        """Has PyTorch work in that precision."""
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.get_precision(device))
        return torch.autocast(device.type, dtype, enabled=dtype is not None)
