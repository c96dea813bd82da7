"""The commands that turn a model into other files."""

import enum
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._programs import Model, StrPath, as_file, run_compiler, scratch_folder, warn_if_none_chosen

if TYPE_CHECKING:
    import onnx


def _export(command: str, model: Model, output: StrPath | None, options: dict[str, Any]) -> "onnx.ModelProto | None":
    with scratch_folder() as folder:
        path = output or folder / "result.onnx"
        run_compiler(command, as_file(model, folder), output=path, **options)
        if output:
            return None
        import onnx

        return onnx.load(path)


def optimize(model: Model, output: StrPath | None = None, **options: Any) -> "onnx.ModelProto | None":
    """A model with the same inputs and outputs, and less work. It is written to `output`, or else returned.

    `options` are further flags of `headwater optimize`, such as `disable_pass=["simplify"]`.
    """
    return _export("optimize", model, output, options)


def grad(
    model: Model,
    output: StrPath | None = None,
    *,
    of: str | None = None,
    wrt: str | Sequence[str] | None = None,
    freeze: str | Sequence[str] = (),
    loss: str | None = None,
    loss_only: bool = False,
    **options: Any,
) -> "onnx.ModelProto | None":
    """The training graph, with an output `<name>_grad` for each of `wrt`. It is written to `output`, or else returned.

    Args:
        of: The output to differentiate; by default the one named `loss`, else the only one.
        wrt: Names or globs of inputs and weights; by default every parameter.
        freeze: Those to leave out.
        loss: "cross-entropy", "mse", "bce" or "l1", to attach to that output.
        loss_only: Whether to drop the other outputs.
        options: Further flags of `headwater grad`, such as `optimizer="adamw"`.
    """
    if not options.get("lora_rank"):
        warn_if_none_chosen("wrt", wrt)
    return _export("grad", model, output, dict(of=of, wrt=wrt, freeze=freeze, loss=loss, loss_only=loss_only) | options)


class LossType(enum.Enum):
    """The losses of `generate_artifacts`, under ONNX Runtime's names."""

    MSELoss = "mse"
    CrossEntropyLoss = "cross-entropy"
    BCEWithLogitsLoss = "bce"
    L1Loss = "l1"


class OptimType(enum.Enum):
    """The optimizers of `generate_artifacts`, under ONNX Runtime's names."""

    AdamW = "adamw-hf"
    SGD = "sgd"


def _choose(choice: enum.Enum | str | None, choices: type[enum.Enum]) -> str | None:
    """Takes a member of ONNX Runtime's own enumeration too."""
    if choice is None or isinstance(choice, str):
        return choice
    if not isinstance(choice, enum.Enum) or choice.name not in choices.__members__:
        raise TypeError(f"expected one of {', '.join(map(str, choices))}, not {choice!r}")
    return choices[choice.name].value


def generate_artifacts(
    model: Model,
    requires_grad: Sequence[str] | None = None,
    frozen_params: Sequence[str] | None = None,
    loss: LossType | str | None = None,
    optimizer: OptimType | str | None = None,
    artifact_directory: StrPath | None = None,
    prefix: str = "",
    additional_output_names: Sequence[str] | None = None,
    loss_input_names: Sequence[str] | None = None,
) -> None:
    """Writes the files that ONNX Runtime's training API loads, as its function of this name does.

    They are `training_model.onnx`, `eval_model.onnx`, `checkpoint` and, with an `optimizer`, `optimizer_model.onnx`,
    each after `prefix`, in `artifact_directory` or the current folder.
    """
    if loss_input_names is not None and len(loss_input_names) != 1:
        raise ValueError(f"the loss reads one output, but loss_input_names has {len(loss_input_names)}")
    warn_if_none_chosen("requires_grad", requires_grad)
    target = Path(artifact_directory or os.curdir)
    with scratch_folder() as folder:
        run_compiler(
            "grad",
            as_file(model, folder),
            output=folder / "artifacts",
            format="ort",
            wrt=requires_grad,
            freeze=frozen_params,
            loss=_choose(loss, LossType),
            optimizer=_choose(optimizer, OptimType),
            clip_norm=0,
            of=loss_input_names,
            keep_output=additional_output_names,
        )
        target.mkdir(parents=True, exist_ok=True)
        for file in (folder / "artifacts").iterdir():
            if optimizer is not None or file.name != "optimizer_model.onnx":
                # A model names its external data, which therefore keeps its name.
                shutil.move(file, target / (file.name if file.name.endswith(".onnx.data") else prefix + file.name))
