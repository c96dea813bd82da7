"""ONNX Runtime's training artifacts, written and read. Its own API takes part with --ort-training-python."""

import json
import shutil
from pathlib import Path

import check_cases
import numpy as np
import onnx
import pytest
from programs import read_weights
from small_models import random_floats, regression_data, write_model, write_regressor

STEPS, LR = 10, 0.01
STORED = Path(__file__).parent / "stored" / "ort-artifacts"
IMAGES = {"x": random_floats(6, 2, 5, 5), "labels": np.arange(6) % 3}
HEAD = ["--loss", "cross-entropy"]


def write_network(dropout=0.0):
    text = f"""network (float[n, 2, 5, 5] x) => (float[n, 3] logits) {{
        ratio = Constant <value = float {{{dropout}}}> ()
        training = Constant <value = bool {{1}}> ()
        maps = Conv (x, kernel)
        normal, new_mean, new_variance = BatchNormalization <training_mode = 1> (maps, scale, shift, mean, variance)
        active = Relu (normal)
        pooled = MaxPool <kernel_shape = [2, 2]> (active)
        flat = Flatten (pooled)
        kept = Dropout (flat, ratio, training)
        logits = Gemm (kept, w, b)
    }}"""
    shapes = {"kernel": (4, 2, 3, 3), "scale": (4,), "shift": (4,), "mean": (4,), "w": (16, 3), "b": (3,)}
    weights = {name: random_floats(*shape, seed=len(name)) for name, shape in shapes.items()}
    return write_model(text, weights | {"variance": np.ones(4, np.float32)})


def train(headwater, model, data, *flags):
    rows = len(next(iter(data.values())))
    return headwater.train(model, data, "--steps", STEPS, "--lr", LR, "--batch-size", rows, "--no-shuffle", *flags)


def assert_same_losses(actual, expected):
    assert expected[-1] < expected[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


SETTINGS = [
    [],
    ["--optimizer", "adamw-hf", "--weight-decay", "0.3", "--clip-norm", "0"],
    ["--optimizer", "sgd", "--clip-norm", "0.5", "--freeze", "kernel"],
]


@pytest.mark.parametrize("flags", SETTINGS, ids=" ".join)
def test_a_folder_trains_as_its_model_does(headwater, flags):
    expected = train(headwater, write_network(), IMAGES, *HEAD, *flags)
    headwater("grad", "model.onnx", *HEAD, *flags, "--format", "ort", "-o", "artifacts")
    actual = train(headwater, "artifacts", IMAGES)
    assert_same_losses(actual.column("loss"), expected.column("loss"))
    for name, weight in expected.weights.items():
        np.testing.assert_allclose(actual.weights[name], weight, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("flags", SETTINGS, ids=" ".join)
def test_onnxruntime_trains_from_our_artifacts(headwater, ort_api, flags):
    expected = train(headwater, write_network(), IMAGES, *HEAD, *flags)
    headwater("grad", "model.onnx", *HEAD, *flags, "--format", "ort", "-o", "artifacts")
    actual = ort_api(train="artifacts", data="data.npz", lr=LR, steps=STEPS, inference=["logits"])
    assert_same_losses(actual["losses"], expected.column("loss"))

    # The model for inference uses the running statistics, so those were updated too.
    trained = onnx.load("trained.onnx")
    (norm,) = (node for node in trained.graph.node if node.op_type == "BatchNormalization")
    del norm.output[1:], norm.attribute[:]
    models = (onnx.load("inference.onnx"), trained)
    cut_out, (logits,) = (check_cases.session(model).run(None, {"x": IMAGES["x"]}) for model in models)
    np.testing.assert_allclose(cut_out[0], logits, atol=1e-3)
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(6), IMAGES["labels"]]
    assert actual["evaluation"] == pytest.approx(losses.mean(), rel=1e-3)


@pytest.mark.parametrize("optimizer", ["AdamW", "SGD"])
def test_we_train_from_onnxruntimes_artifacts(headwater, ort_api, optimizer):
    roles = dict(trained=["kernel", "scale", "shift", "w"], frozen=["b", "mean", "variance"])
    ort_api(generate=write_network(), folder="artifacts", loss="CrossEntropyLoss", optimizer=optimizer, **roles)
    actual = train(headwater, "artifacts", IMAGES)
    onnx.checker.check_model("trained.onnx", full_check=True)
    # It cannot load the evaluation model that it writes for a BatchNormalization.
    expected = ort_api(train="artifacts", data="data.npz", lr=LR, steps=STEPS, evaluation=None)
    assert_same_losses(actual.column("loss"), expected["losses"])
    np.testing.assert_array_equal(actual.weights["b"], read_weights("model.onnx")["b"])


def test_a_transformer_trains_alike_both_ways(headwater, ort_api, zoo):
    model, data = zoo("gpt2-torchscript") / "model.onnx", dict(np.load(zoo("gpt2-torchscript") / "inputs.npz"))
    ort_api(generate=str(model), folder="theirs", trained=list(read_weights(model)))
    headwater("grad", model, "--optimizer", "adamw-hf", "--clip-norm", 0, "--format", "ort", "-o", "ours")
    losses = train(headwater, "theirs", data).column("loss")
    for folder in ("theirs", "ours"):
        assert_same_losses(losses, ort_api(train=folder, data="data.npz", lr=LR, steps=STEPS)["losses"])


def test_stored_artifacts_train_as_they_did_in_onnxruntime(headwater):
    """onnxruntime-training 1.19.2 wrote the folder from `write_regressor`, and gave these losses."""
    expected = json.loads((STORED / "losses.json").read_text())
    assert_same_losses(train(headwater, STORED, regression_data()).column("loss"), expected)


def test_training_goes_on_from_onnxruntimes_moments(headwater):
    """It saved this checkpoint after the first four of the stored steps."""
    shutil.copy(STORED.with_name("ort-checkpoint-at-4"), Path(shutil.copytree(STORED, "artifacts"), "checkpoint"))
    expected = json.loads((STORED / "losses.json").read_text())[4:]
    assert_same_losses(train(headwater, "artifacts", regression_data()).column("loss")[:6], expected)
    assert "artifacts: Adam's moments" in train(headwater, "artifacts", regression_data(), "--freeze", "w2").stderr
    for flags in ["--optimizer", "sgd"], ["--lora-rank", 2]:
        assert "moments are left out" in train(headwater, "artifacts", regression_data(), *flags).stderr


def test_onnxruntimes_sample_artifacts_train(request, headwater):
    files = request.config.getoption("onnxruntime_files")
    if not files:
        pytest.skip("no --onnxruntime-files")
    folder = request.config.invocation_params.dir / files / "artifacts"
    data = {"input-0": random_floats(4, 784) / 10, "labels": np.arange(4, dtype=np.int32)}
    losses = train(headwater, folder, data).column("loss")
    assert losses[-1] < losses[0] / 10
    if request.config.getoption("ort_training_python"):
        names = dict(checkpoint="checkpoint.ckpt", optimizer="adamw.onnx")
        theirs = request.getfixturevalue("ort_api")(train=str(folder), data="data.npz", lr=LR, steps=STEPS, **names)
        np.testing.assert_allclose(losses, theirs["losses"], rtol=1e-4, atol=1e-6)


def test_only_the_training_model_drops(headwater):
    headwater("grad", write_network(dropout=0.5), *HEAD, "--keep-output", "logits", "--format", "ort", "-o", "out")
    training, evaluation = (onnx.load(f"out/{kind}_model.onnx").graph for kind in ("training", "eval"))
    assert "Dropout" in {node.op_type for node in training.node} - {node.op_type for node in evaluation.node}
    for graph in (training, evaluation):
        assert [output.name for output in graph.output][:2] == ["loss", "logits"]


def test_training_can_write_a_folder_again(headwater):
    whole = train(headwater, STORED, regression_data(), "--optimizer", "sgd").column("loss")
    flags = ["--data", "data.npz", "--optimizer", "sgd", "--lr", LR, "--batch-size", 10]
    headwater("train", STORED, *flags, "--steps", 4, "-o", "later")
    rest = train(headwater, "later", regression_data(), "--optimizer", "sgd").column("loss")
    assert_same_losses(rest[:6], whole[4:])


@pytest.mark.parametrize(
    ("flags", "saying"),
    [
        ([], "'logits' is no loss"),
        ([*HEAD, "--wrt", "x"], "no gradient by an input"),
        ([*HEAD, "--optimizer", "sgd", "--weight-decay", "0.1"], "no sgd with weight decay"),
    ],
)
def test_what_the_api_cannot_do_is_refused(headwater, flags, saying):
    headwater.refuses("grad", write_network(), *flags, "--format", "ort", "-o", "artifacts", saying=[saying])


def cut(path):
    path.write_bytes(path.read_bytes()[:200])


@pytest.mark.parametrize(
    ("name", "damage", "saying"),
    [
        ("checkpoint", Path.unlink, "no file 'checkpoint'"),
        ("checkpoint", cut, "checkpoint: the file is damaged"),
        ("training_model.onnx", Path.unlink, "a folder with one training_model.onnx"),
        ("training_model.onnx", cut, "training_model.onnx: the file is truncated"),
        ("eval_model.onnx", cut, "eval_model.onnx: the file is truncated"),
        ("optimizer_model.onnx", cut, "choose one with --optimizer"),
    ],
)
def test_a_damaged_folder_is_refused(headwater, name, damage, saying):
    damage(Path(shutil.copytree(STORED, "artifacts"), name))
    np.savez("data.npz", **regression_data())
    headwater.refuses("train", "artifacts", "--data", "data.npz", "--log", "log", "-o", "out.onnx", saying=[saying])


def test_a_frozen_weight_comes_through_from_the_checkpoint(headwater):
    merged = train(headwater, STORED, regression_data(), "--freeze", "w2").weights
    np.testing.assert_array_equal(merged["w2"], read_weights(write_regressor())["w2"])
    onnx.checker.check_model("trained.onnx", full_check=True)


@pytest.mark.parametrize(
    ("flags", "saying"),
    [
        (["--wrt", "half", "-o", "later"], "'half' is a part of them"),
        (["--tie", "w", "-o", "later"], "which --tie would change"),
        (["--untie", "w", "-o", "out.onnx"], "untie it when the artifacts are made"),
        (["-o", "out.safetensors"], "must end in .onnx"),
    ],
)
def test_a_result_that_cannot_be_written_is_refused_before_training(headwater, flags, saying):
    text = """mixed (float[n, 4] x) => (float loss) {
        wide = Cast <to = 1> (half)
        first = MatMul (x, wide)
        second = MatMul (first, w)
        third = MatMul (second, w)
        fourth = MatMul (third, copy)
        loss = ReduceMean <keepdims = 0> (fourth)
    }"""
    w = random_floats(4, 4)
    model = write_model(text, {"half": w.astype(np.float16), "w": w, "copy": w})
    headwater("grad", model, "--freeze", "half", "--format", "ort", "-o", "artifacts")
    np.savez("data.npz", **regression_data())
    headwater.refuses("train", "artifacts", "--data", "data.npz", "--log", "log.jsonl", *flags, saying=[saying])

    np.savez("same.npz", half=w.astype(np.float16), w=-w)
    headwater("merge", "artifacts", "same.npz", "-o", "kept")
    np.savez("changed.npz", half=-w)
    headwater.refuses("merge", "artifacts", "changed.npz", "-o", "lost", saying=["'half' is a part of them"])


def test_a_folder_without_an_evaluation_model_gives_standard_onnx(headwater):
    headwater("grad", write_network(), *HEAD, "--format", "ort", "-o", "artifacts")
    Path("artifacts/eval_model.onnx").unlink()
    train(headwater, "artifacts", IMAGES)
    assert np.isfinite(check_cases.session(onnx.load("trained.onnx")).run(["loss"], IMAGES)[0])


@pytest.mark.parametrize("command", ["grad", "train"])
def test_a_folder_is_replaced_whole_or_not_at_all(headwater, command):
    headwater("grad", write_regressor(), "--format", "ort", "-o", "old")
    headwater("grad", write_network(), *HEAD, "--format", "ort", "-o", "new")
    np.savez("data.npz", **IMAGES)
    Path("old/eval_model.onnx").unlink()
    Path("old/eval_model.onnx").symlink_to("/dev/full")

    def read():
        return {path: path.read_bytes() for path in Path("old").iterdir() if not path.is_symlink()}

    before = read()
    source = ["model.onnx", *HEAD, "--format", "ort"] if command == "grad" else ["new", "--data", "data.npz"]
    headwater.refuses(command, *source, "-o", "old", saying=["eval_model.onnx", "No space left"])
    assert read() == before
