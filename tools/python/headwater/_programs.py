"""Finds Headwater's programs, and runs the compiler as a child process."""

import os
import subprocess
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeAlias

from ._errors import Error, UsageError

if TYPE_CHECKING:
    import onnx

StrPath: TypeAlias = str | os.PathLike[str]
Model: TypeAlias = "StrPath | bytes | onnx.ModelProto"


def find_programs() -> Path:
    """The folder `bin` that HEADWATER_BIN names, else the wheel's, else that of the checkout's build."""
    package = Path(__file__).resolve().parent
    named = os.environ.get("HEADWATER_BIN")
    candidates = [Path(named).resolve()] if named else [package / "native/bin", package / "../../../build/bin"]
    for folder in candidates:
        if (folder / "headwater").is_file():
            return folder.resolve()
    raise Error(f"{candidates[0]} holds no program `headwater`\nnote: install the wheel, or set HEADWATER_BIN")


def spell_flags(options: Mapping[str, Any]) -> list[str]:
    """`loss_only=True, wrt=["a", "b"], lr=None` is `--loss-only --wrt=a --wrt=b`."""
    words = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, bool):
            words += [flag] * value
        elif isinstance(value, Iterable) and not isinstance(value, str):
            words += [f"{flag}={item}" for item in value]
        elif value is not None:
            words.append(f"{flag}={os.fspath(value) if isinstance(value, os.PathLike) else value}")
    return words


def warn_if_none_chosen(keyword: str, names: object) -> None:
    """A list that a filter has left empty gives no `--wrt`, which means the opposite."""
    if isinstance(names, Sized) and not isinstance(names, str) and len(names) == 0:
        warnings.warn(f"{keyword} is empty, so every parameter that is not frozen gets a gradient", stacklevel=3)


def run_compiler(command: str, *files: StrPath, **options: Any) -> None:
    """Runs `headwater COMMAND FILES --OPTIONS`. Its errors are raised, and its warnings are Python's."""
    arguments = [str(find_programs() / "headwater"), command, *map(os.path.abspath, files), *spell_flags(options)]
    done = subprocess.run(arguments, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        message = done.stderr[max(done.stderr.find("error: "), 0) :].removeprefix("error: ").strip()
        kind = UsageError if done.returncode == 2 else Error
        raise kind(message or f"`headwater {command}` ended with status {done.returncode}")
    for line in done.stderr.splitlines():
        if line.startswith("warning: "):
            warnings.warn(line.removeprefix("warning: "), stacklevel=3)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with TemporaryDirectory(prefix="headwater-") as folder:
        yield Path(folder)


def as_file(model: Model, folder: Path) -> Path:
    """The model's own file, or else one that is written into `folder`."""
    if isinstance(model, str | os.PathLike):
        return Path(model).absolute()
    if not isinstance(model, bytes) and not hasattr(model, "SerializeToString"):
        raise TypeError(f"a model is a path, an onnx.ModelProto or its bytes, not {type(model).__name__}")
    path = folder / "model.onnx"
    path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    return path
