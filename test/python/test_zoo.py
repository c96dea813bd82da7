"""Real architectures, from both of PyTorch's exporters, against PyTorch's losses and gradients."""

import re

import check_cases
import numpy as np
import onnxruntime as ort
import pytest
from programs import assert_identical, read_log, read_weights

MODELS = ["bloom", "bloom_shifted", "gpt2", "llama", "bert_mlm"]
ONE_SGD_STEP = ["--optimizer", "sgd", "--clip-norm", 0, "--lr", 1, "--steps", 1]
TOLERANCES = {"fp32": 1e-3, "bf16": 5e-2}

# The exporter fails on LayerDrop, and on BatchNorm in training mode.
BROKEN_EXPORTS = {"bart_classify-dynamo", "resnet-dynamo"}


def list_exports(models):
    names = [f"{model}-{exporter}" for exporter in ("torchscript", "dynamo") for model in models]
    return [name for name in names if name not in BROKEN_EXPORTS]


every_export = pytest.mark.parametrize("name", list_exports(MODELS))


def pytest_generate_tests(metafunc):
    """With --all-architectures, `export` is each of the whole zoo."""
    if "export" in metafunc.fixturenames:
        models = MODELS
        if metafunc.config.getoption("all_architectures"):
            from export_zoo import ZOO as models
        metafunc.parametrize("export", list_exports(models))


def assert_step_was_the_gradient(before, after, expected, tolerance):
    """A gradient that is zero but for rounding, as a key's bias has, is measured against a typical one."""
    gradients = {name.removesuffix("_grad"): value for name, value in expected.items() if name != "loss"}
    sizes = {name: np.linalg.norm(value) for name, value in gradients.items()}
    typical = np.median(list(sizes.values()))
    errors = {
        name: np.linalg.norm(before[name] - after[name] - value)
        / (sizes[name] if sizes[name] > 1e-4 * typical else typical)
        for name, value in gradients.items()
    }
    assert {name: error for name, error in errors.items() if not error <= tolerance} == {}
    untrained = before.keys() - gradients.keys()
    assert_identical({name: after[name] for name in untrained}, {name: before[name] for name in untrained})


def run_under_autocast(build, weights, inputs):
    """Gives the loss and the gradients."""
    import torch

    model, _ = build()
    model.train().load_state_dict({name: torch.tensor(value) for name, value in weights.items()}, strict=False)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(*(torch.tensor(value) for value in np.load(inputs).values()))
    loss.backward()
    gradients = {name: weight.grad.numpy() for name, weight in model.named_parameters() if weight.grad is not None}
    return loss.item(), gradients


def assert_step_was_near_the_gradient(folder, after, build=None):
    """Takes all weights together. Given a way to `build` the model, the yardstick is its error under autocast."""
    before, expected = read_weights(folder / "model.onnx"), dict(np.load(folder / "expected.npz"))
    exact = {weight: expected[f"{weight}_grad"] for weight in before if f"{weight}_grad" in expected}

    def get_error(gradients):
        return np.linalg.norm([np.linalg.norm(gradients[weight] - value) for weight, value in exact.items()])

    allowed = 1e-3 * get_error(dict.fromkeys(exact, 0))
    if build:
        allowed = 1.5 * get_error(run_under_autocast(build, before, folder / "inputs.npz")[1])
    assert get_error({weight: before[weight] - after[weight] for weight in exact}) <= allowed


def test_run_optimize_and_grad(headwater, device, zoo, export, tmp_path):
    case = check_cases.load_case(zoo(export) / "model.onnx")
    check_cases.check(case, check_cases.Headwater(str(headwater.folder / "headwater"), device, tmp_path))


@every_export
def test_one_training_graph_is_right_for_any_mask_and_size(headwater, zoo, name):
    folder = zoo(name)
    headwater("grad", folder / "model.onnx", "-o", "grad.onnx")
    session = check_cases.session(check_cases.onnx.load("grad.onnx"))
    for kind in ("left_padding", "holes", "one_row", "long_rows"):
        inputs, expected = (dict(np.load(folder / f"{part}-{kind}.npz")) for part in ("inputs", "expected"))
        check_cases.compare(kind, dict(zip(expected, session.run(list(expected), inputs))), expected)


@every_export
def test_the_training_graph_survives_onnxruntimes_own_fusions(headwater, zoo, name):
    headwater("grad", zoo(name) / "model.onnx", "-o", "grad.onnx")
    inputs, expected = (dict(np.load(zoo(name) / f"{part}.npz")) for part in ("inputs", "expected"))
    actual = ort.InferenceSession("grad.onnx").run(list(expected), inputs)
    check_cases.compare("fused", dict(zip(expected, actual)), expected)


@every_export
@pytest.mark.parametrize("precision", TOLERANCES)
def test_sgd_step_changes_every_weight_by_its_gradient(headwater, device, zoo, name, precision):
    model, expected = zoo(name) / "model.onnx", dict(np.load(zoo(name) / "expected.npz"))
    result = headwater.train(model, zoo(name) / "inputs.npz", *ONE_SGD_STEP, "--precision", precision, "--profile")
    assert result.column("loss") == pytest.approx([expected["loss"].item()], rel=TOLERANCES[precision] / 10)
    assert_step_was_the_gradient(read_weights(model), result.weights, expected, TOLERANCES[precision])
    if (device, precision) == ("cuda", "bf16"):
        for direction in ("forward", "backward"):
            assert re.search(rf"attention (cuDNN|tiled).*{direction}", result.stdout)


@every_export
@pytest.mark.parametrize("precision", TOLERANCES)
def test_one_program_is_right_for_any_mask_and_size(headwater, device, zoo, name, precision):
    """headwater-run has no compiler, so whatever it gets right needed no second compilation."""
    folder = zoo(name)
    headwater("compile", folder / "model.onnx", *ONE_SGD_STEP[:4], "--precision", precision, "-o", "step.hwp")
    before = read_weights(folder / "model.onnx")
    for kind in ("left_padding", "holes", "one_row", "long_rows"):
        data, expected = folder / f"inputs-{kind}.npz", dict(np.load(folder / f"expected-{kind}.npz"))
        headwater("headwater-run", "step.hwp", "--data", data, *ONE_SGD_STEP[4:], "--log", "log.jsonl", "-o", "new.npz")
        assert read_log()[0]["loss"] == pytest.approx(expected["loss"].item(), rel=TOLERANCES[precision] / 10), kind
        assert_step_was_the_gradient(before, before | dict(np.load("new.npz")), expected, TOLERANCES[precision])


@pytest.mark.parametrize("kind", ["left_padding", "holes"])
def test_train_compiles_the_general_variant_when_a_mask_needs_it(headwater, device, zoo, kind):
    folder = zoo("bloom-torchscript")
    result = headwater.train(folder / "model.onnx", folder / f"inputs-{kind}.npz", *ONE_SGD_STEP, "--precision", "bf16")
    expected = dict(np.load(folder / f"expected-{kind}.npz"))
    assert_step_was_the_gradient(read_weights(folder / "model.onnx"), result.weights, expected, TOLERANCES["bf16"])


@pytest.mark.parametrize("kind", ["left_padding", "holes"])
def test_any_mask_of_an_sdpa_export_stays_with_the_library(headwater, device, zoo, kind):
    folder = zoo("llama-torchscript")
    flags = [*ONE_SGD_STEP, "--precision", "bf16", "--profile"]
    result = headwater.train(folder / "model.onnx", folder / f"inputs-{kind}.npz", *flags)
    assert ("attention backward" in result.stdout) == (device != "cpu")


@pytest.mark.parametrize("name", ["gpt2", "bloom", "llama", "bert_mlm"])
@pytest.mark.parametrize("hidden", [0, 1])
def test_attention_takes_a_batch_without_padding_as_it_lies(headwater, device, zoo, name, hidden):
    """Every position has a label, so even one whose key is hidden is computed."""
    if device == "cpu":
        pytest.skip("no library runs its attention")
    model = zoo(f"{name}-torchscript") / "model.onnx"
    ids = np.random.default_rng(0).integers(3, 100, (3, 64))
    batch = {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids}
    batch["attention_mask"][1, 64 - hidden :] = 0
    headwater("grad", model, "--disable-pass", "skip-ignored-labels", "--disable-pass", "pack-tokens", "-o", "g.onnx")
    session = check_cases.session(check_cases.onnx.load("g.onnx"))
    expected = dict(zip((output.name for output in session.get_outputs()), session.run(None, batch)))

    result = headwater.train(model, batch, *ONE_SGD_STEP, "--precision", "bf16", "--profile")
    assert_step_was_the_gradient(read_weights(model), result.weights, expected, TOLERANCES["bf16"])
    assert "attention backward" in result.stdout
    assert ("packed" in result.stdout) == bool(hidden)


def test_batches_of_changing_size_in_one_run_match_onnxruntime(headwater, device, zoo):
    folder = zoo("gpt2-torchscript")
    data = dict(np.load(folder / "inputs-long_rows.npz"))
    flags = ["--lr", 0, "--batch-size", 2, "--epochs", 3, "--no-shuffle"]
    result = headwater.train(folder / "model.onnx", data, *flags)

    session = check_cases.session(check_cases.onnx.load(folder / "model.onnx"))
    batches = [{name: value[first : first + 2] for name, value in data.items()} for first in (0, 2, 4)]
    expected = [session.run(None, batch)[0].item() for batch in batches]
    assert result.column("loss") == pytest.approx(3 * expected, rel=1e-4)


@pytest.mark.parametrize("name", ["fuse", "schedule"])
def test_a_step_is_right_without_a_late_pass(headwater, device, zoo, name):
    folder = zoo("bert_mlm-torchscript")
    model, data = folder / "model.onnx", folder / "inputs.npz"
    with_it, without = (
        headwater.train(model, data, *ONE_SGD_STEP, "--profile", *off) for off in ([], ["--disable-pass", name])
    )
    assert_step_was_the_gradient(read_weights(model), without.weights, dict(np.load(folder / "expected.npz")), 1e-3)
    fewer, more = (int(re.search(r"its (\d+) commands", run.stdout)[1]) for run in (with_it, without))
    assert more > 1.3 * fewer
