"""Bad input gives a message that names the cause, exit status 1, and no output."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from small_models import (
    CLASSES,
    TOKENS,
    classification_data,
    numbered_rows,
    random_floats,
    regression_data,
    write_classifier,
    write_model,
    write_probe,
    write_regressor,
)

COMMANDS = {
    "optimize": ["-o", "out.onnx"],
    "grad": ["-o", "out.onnx"],
    "run": ["--inputs", "data.npz", "-o", "out.npz"],
    "train": ["--data", "data.npz", "-o", "out.onnx"],
    "compile": ["-o", "out.hwp"],
}
DAMAGE = {
    "missing": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "text": lambda path: path.write_text("Dear reader, this is some other kind of file.\n"),
    "folder": lambda path: (path.unlink(), path.mkdir()),
}

with_data = pytest.mark.parametrize("command", ["run", "train"])


@pytest.fixture
def regressor(headwater):
    np.savez("data.npz", **regression_data())
    return write_regressor()


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("command", COMMANDS)
def test_damaged_model(headwater, regressor, command, damage):
    DAMAGE[damage](Path(regressor))
    headwater.refuses(command, regressor, *COMMANDS[command], saying=[regressor])


@pytest.mark.parametrize("damage", DAMAGE)
@with_data
def test_damaged_data(headwater, regressor, command, damage):
    DAMAGE[damage](Path("data.npz"))
    headwater.refuses(command, regressor, *COMMANDS[command], saying=["data.npz"])


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["step.hwp", "step.safetensors"])
def test_damaged_program(headwater, regressor, name, damage):
    headwater("compile", regressor, "-o", "step.hwp")
    DAMAGE[damage](Path(name))
    headwater.refuses("headwater-run", "step.hwp", "--data", "data.npz", "-o", "out.safetensors", saying=[name])


@pytest.mark.parametrize("command", ["grad", "run", "train", "compile"])
def test_unsupported_op(headwater, command):
    text = """model (float[n, 1] x) => (float loss) <float[n, 1] z> {
        y = MatMul (x, w)
        [rope] z = custom.MyRope (y)
        loss = ReduceMean <keepdims = 0> (z)
    }"""
    model = write_model(text, {"w": random_floats(1, 1)})
    np.savez("data.npz", **numbered_rows(2))
    headwater.refuses(command, model, *COMMANDS[command], saying=["MyRope", "rope"])


@with_data
@pytest.mark.parametrize(
    ("change", "saying"),
    [
        pytest.param(lambda x: {"features": x}, ["'x'", "features"], id="name"),
        pytest.param(lambda x: {"x": x[:, :3]}, ["'x'", "3", "4"], id="extent"),
        pytest.param(lambda x: {"x": x[:, 0]}, ["'x'", "[10]"], id="rank"),
        pytest.param(lambda x: {"x": x[:7]}, ["'target'", "7", "10"], id="rows"),
        pytest.param(lambda x: {"x": x.astype(np.uint8)}, ["'x'", "uint8", "float32"], id="type"),
        pytest.param(lambda x: {"x": x.astype(str)}, ["'x'", "text"], id="text"),
        pytest.param(lambda x: {"x": x.astype(float) * 1e60}, ["'x'", "float32"], id="overflow"),
    ],
)
def test_wrong_data(headwater, regressor, command, change, saying):
    data = regression_data(rows=10)
    np.savez("data.npz", target=data["target"], **change(data["x"]))
    headwater.refuses(command, regressor, *COMMANDS[command], saying=saying)


@with_data
@pytest.mark.parametrize(
    ("name", "value", "node"),
    [("ids", TOKENS, "lookup"), ("ids", -TOKENS - 1, "lookup"), ("ids", 2**40, "lookup")]
    + [("labels", label, "criterion") for label in (CLASSES, -7, 2**32 + 1)],
)
def test_index_out_of_range(headwater, device, command, name, value, node):
    data = classification_data()
    data[name][3] = value
    np.savez("data.npz", **data)
    headwater.refuses(command, write_classifier(), *COMMANDS[command], saying=[node, "range"])


def test_too_little_memory(headwater, device):
    """The outer product of a million rows takes 4 TB."""
    text = """model (float[n, 16] x) => (float loss) {
        y = MatMul (x, w)
        yt = Transpose (y)
        outer = MatMul (y, yt)
        bent = Tanh (outer)
        back = MatMul (bent, y)
        loss = ReduceMean <keepdims = 0> (back)
    }"""
    model = write_model(text, {"w": random_floats(16, 16)})
    np.savez("data.npz", x=np.zeros((2**20, 16), np.float32))
    headwater.refuses("train", model, *COMMANDS["train"], "--batch-size", 2**20, saying=["memory", "batch"])


def test_a_batch_size_that_the_model_does_not_take(headwater):
    np.savez("data.npz", **numbered_rows(8))
    headwater.refuses("train", write_probe(rows=4), *COMMANDS["train"], "--batch-size", 2, saying=["'x'", "dynamic"])


def test_an_unusable_gpu_is_an_error(headwater, regressor):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    headwater.refuses("train", regressor, *COMMANDS["train"], "--device", "cuda", saying=["GPU"], env=hidden)


@pytest.mark.parametrize("flag", ["-o", "--log", "--checkpoint"])
def test_an_unwritable_path_is_reported_before_training(headwater, regressor, flag):
    paths = {"-o": "out.onnx", flag: "data.npz/inside.onnx"}
    command = ["train", regressor, "--data", "data.npz", "--steps", 10**9]
    headwater.refuses(*command, *(word for pair in paths.items() for word in pair), saying=[paths[flag]])


def test_a_failure_leaves_an_earlier_output_alone(headwater):
    np.savez("data.npz", ids=np.array([TOKENS]), labels=np.array([0]))
    Path("out.onnx").write_text("earlier")
    headwater.refuses("train", write_classifier(), *COMMANDS["train"], saying=["lookup"])
    assert Path("out.onnx").read_text() == "earlier"


@pytest.mark.parametrize(
    "flags",
    [["--steps", 0], ["--steps", "many"], ["--batch-size", -1], ["--lr", "nan"], ["--resume"], ["--no-such-flag"]],
    ids=lambda flags: " ".join(map(str, flags)),
)
def test_bad_usage_has_status_2(headwater, regressor, flags):
    headwater.refuses("train", regressor, *COMMANDS["train"], *flags, saying=flags[:1], status=2)


def test_compile_replaces_only_a_programs_weights(headwater):
    model, weights = write_regressor(), Path("step.safetensors")
    save_file(regression_data(), weights)
    kept = weights.read_bytes()
    headwater.refuses("compile", model, "-o", "step.hwp", saying=["step.safetensors", "would replace"])
    Path("step.hwp").touch()
    headwater.refuses("compile", model, "-o", "step.hwp", "--data", weights, saying=["would replace"])
    assert weights.read_bytes() == kept

    headwater("compile", model, "-o", "step.hwp")
    Path("step.hwp").unlink()
    headwater("compile", model, "-o", "step.hwp")

    np.savez("data.npz", **regression_data())
    headwater("headwater-run", "step.hwp", "--data", "data.npz", "-o", weights)
    headwater.refuses("compile", model, "-o", "step.hwp", saying=["would replace"])


@pytest.mark.parametrize(
    "command",
    [
        "headwater-run step.hwp --data data.npz -o ./data.npz",
        "compile model.onnxtxt -o model.onnxtxt",
        "compile model.onnxtxt --data data.npz -o data.npz",
        "inspect model.onnxtxt --html model.onnxtxt",
        "train model.onnxtxt --data data.npz --log model.onnxtxt -o out.onnx",
    ],
)
def test_no_output_replaces_an_input_of_another_kind(headwater, regressor, command):
    headwater("optimize", regressor, "-o", "model.onnxtxt")
    headwater("compile", regressor, "-o", "step.hwp")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    headwater.refuses(*command.split(), saying=["would overwrite the input"])
    assert {path: path.read_bytes() for path in before} == before


def test_a_log_on_standard_output_is_appended(headwater, regressor):
    Path("job.txt").write_text("earlier\n")
    with open("job.txt", "a") as output:
        command = ["train", regressor, "--data", "data.npz", "-o", "out.onnx", "--log", "/dev/stdout"]
        subprocess.run(headwater.command_line(*command), stdout=output, check=True)
    assert Path("job.txt").read_text().startswith('earlier\n{"step": 1')


def test_merge_refuses_a_weight_that_overflows_its_type(headwater):
    model = write_model("half (float16[2] x) => (float16[2] y) { y = Mul (x, w) }", {"w": np.ones(2, np.float16)})
    np.savez("weights.npz", w=np.float32([1, 1e6]))
    headwater.refuses("merge", model, "weights.npz", "-o", "out.onnx", saying=["'w' is float16, which cannot hold"])


@pytest.mark.parametrize("flag", ["--checkpoint", "--log", "--eval-data"])
def test_an_empty_path_gets_a_warning(headwater, regressor, flag):
    command = ["train", regressor, "--data", "data.npz", "-o", "out.onnx"]
    assert "warning" not in headwater(*command).stderr
    assert f"warning: {flag} is ignored" in headwater(*command, flag, "").stderr
