"""Several ranks train as one rank does on their joined batch."""

import json
import os
import shutil

import numpy as np
import pytest
from launchers import on_ranks
from programs import read_log, read_weights
from safetensors.numpy import load_file
from small_models import (
    classification_data,
    random_floats,
    regression_data,
    write_classifier,
    write_model,
    write_regressor,
)

# Adam and clipping would both hide a gradient of the wrong scale.
PLAIN_SGD = ["--optimizer", "sgd", "--clip-norm", 0]
every_stage = pytest.mark.parametrize("stage", [0, 1, 2])


def assert_same_run(actual, expected, tolerance=1e-5):
    for key in ("loss", "grad_norm", "rows"):
        columns = (np.array(run.column(key), float) for run in (actual, expected))
        np.testing.assert_allclose(*columns, rtol=tolerance, err_msg=key)
    assert actual.weights.keys() == expected.weights.keys()
    for name, value in expected.weights.items():
        np.testing.assert_allclose(actual.weights[name], value, rtol=0, atol=tolerance, err_msg=name)


def uneven_text(rows, length=12):
    """Rows that get shorter, so that each rank has another count of tokens and of labels."""
    random = np.random.default_rng(0)
    mask = np.arange(length) < np.resize(np.linspace(length, 3, 6).round(), rows)[:, None]
    ids = np.where(mask, random.integers(3, 100, mask.shape), 0)
    labels = np.where(mask & (random.random(mask.shape) < 0.8), ids, -100)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "labels": labels}


@every_stage
@pytest.mark.parametrize("name", ["gpt2-torchscript", "bert_mlm-dynamo"])
def test_one_program_on_any_number_of_ranks(headwater, device, zoo, name, stage):
    """Each epoch's last step has one row, which leaves a rank or two with none."""
    if device == "emulated" and (name, stage) != ("gpt2-torchscript", 2):
        pytest.skip("its collectives are the CPU device's, and its steps are slow")
    model, steps = zoo(name) / "model.onnx", ["--lr", 0.1, "--steps", 4, "--no-shuffle"]
    expected = headwater.train(model, uneven_text(rows=13), *PLAIN_SGD, *steps, "--batch-size", 6)
    before = read_weights(model)
    assert max(np.abs(value - before[name]).max() for name, value in expected.weights.items()) > 1e-2

    headwater("compile", model, *PLAIN_SGD, "--zero-stage", stage, "--bucket-size", "16KiB", "-o", "step.hwp")
    for ranks in 1, 2, 3:
        flags = ["--data", "data.npz", *steps, "--batch-size", 6 // ranks, "--log", "log.jsonl"]
        on_ranks(headwater, ranks)("headwater-run", "step.hwp", *flags, "-o", "new.safetensors")
        assert_same_run(type(expected)(before | load_file("new.safetensors"), read_log(), "", ""), expected)


@every_stage
@pytest.mark.parametrize("ranks, accumulate", [(2, 1), (3, 2)])
def test_adamw_with_clipping(headwater, device, stage, ranks, accumulate):
    model, data = write_regressor(), regression_data(rows=29)
    flags = ["--lr", 0.01, "--weight-decay", 0.1, "--no-decay-vectors", "--clip-norm", 0.5, "--epochs", 3]
    flags += ["--eval-data", "data.npz"]
    expected = headwater.train(model, data, *flags, "--batch-size", 12)
    assert min(expected.column("grad_norm")) > 0.5
    shares = ["--batch-size", 12 // ranks // accumulate, "--accumulate", accumulate, "--zero-stage", stage]
    result = on_ranks(headwater, ranks).train(model, data, *flags, *shares)
    assert_same_run(result, expected)
    assert result.log[-1]["eval_loss"] == pytest.approx(expected.log[-1]["eval_loss"], rel=1e-5)


@every_stage
def test_ranks_whose_masks_need_different_variants(headwater, device, zoo, stage):
    """The first rank's rows are padded on the right, and the second's on the left."""
    if device == "emulated" and stage != 1:
        pytest.skip("its collectives are the CPU device's, and its steps are slow")
    data = uneven_text(rows=4)
    for array in data.values():
        array[2:] = array[2:, ::-1].copy()
    model = zoo("bert_mlm-torchscript" if device == "cpu" else "bloom-torchscript") / "model.onnx"
    precision, tolerance = ("fp32", 1e-5) if device == "cpu" else ("bf16", 5e-3)
    flags = [*PLAIN_SGD, "--lr", 0.1, "--steps", 2, "--no-shuffle", "--precision", precision]
    expected = headwater.train(model, data, *flags, "--batch-size", 4)
    shares = ["--batch-size", 2, "--zero-stage", stage, "--bucket-size", "16KiB"]
    assert_same_run(on_ranks(headwater, 2).train(model, data, *flags, *shares), expected, tolerance)


@pytest.mark.parametrize(
    "feature", [["--lora-rank", 2], ["--freeze", "*embed*"], ["--precision", "bf16", "--deterministic"]], ids=str
)
def test_shards_with_other_features(headwater, device, zoo, feature):
    """In bf16, a stale working copy of another rank's shard would show in the later losses."""
    if (device == "emulated") != ("bf16" in feature) and device != "cuda":
        pytest.skip("the emulated device is slow, and is needed only for bf16")
    model, data = zoo("bert_mlm-torchscript") / "model.onnx", uneven_text(rows=4)
    flags = [*PLAIN_SGD, "--lr", 0.3, "--steps", 3, "--no-shuffle", "--batch-size", 2, *feature]
    expected = headwater.train(model, data, *flags, "--accumulate", 2)
    result = on_ranks(headwater, 2).train(model, data, *flags, "--zero-stage", 2)
    assert_same_run(result, expected, 5e-3 if "bf16" in feature else 1e-5)


@pytest.mark.parametrize("launcher", ["openmpi", "slurm", "torchrun"])
def test_each_launcher(headwater, launcher):
    model, data, flags = write_regressor(), regression_data(rows=12), ["--lr", 0.01, "--epochs", 2]
    expected = headwater.train(model, data, *flags, "--batch-size", 6)
    result = on_ranks(headwater, 3, launcher).train(model, data, *flags, "--batch-size", 2, "--zero-stage", 2)
    assert_same_run(result, expected)
    assert result.stderr.count("on each of 3 ranks") == result.stderr.count("device: ") == 1


def test_ranks_without_labels(headwater, device):
    """The first step has labels on one rank, and the second on none."""
    model, data = write_classifier(), classification_data(rows=12)
    data["labels"][2:8] = -100
    flags = [*PLAIN_SGD, "--lr", 0.1, "--no-shuffle"]
    expected = headwater.train(model, data, *flags, "--batch-size", 4)
    result = on_ranks(headwater, 2).train(model, data, *flags, "--batch-size", 2, "--zero-stage", 1)
    assert [record.get("skipped", False) for record in result.log] == [False, True, False]
    assert_same_run(result, expected)


def test_an_overflow_on_one_rank_is_one_on_all(headwater, device):
    if device == "cpu":
        pytest.skip("the CPU does not train in fp16")
    text = """product (float[n, 8] x) => (float loss) {
        y = MatMul (x, w)
        loss = ReduceMean <keepdims = 0> (y)
    }"""
    model = write_model(text, {"w": np.ones((8, 8), np.float32)})
    data = {"x": np.array([[2**-10], [2**-10], [2**-10], [64]], np.float32).repeat(8, axis=1)}
    flags = [*PLAIN_SGD, "--lr", 0.1, "--no-shuffle", "--steps", 8, "--precision", "fp16", "--zero-stage", 1]
    result = on_ranks(headwater, 2).train(model, data, *flags, "--batch-size", 1)
    expected = headwater.train(model, data, *flags, "--batch-size", 2)
    assert result.column("loss_scale") == expected.column("loss_scale")
    assert result.log[-1]["loss_scale"] < result.log[0]["loss_scale"]
    assert_same_run(result, expected, 1e-3)


def test_each_rank_has_its_own_dropout_masks(headwater, device):
    """The ranks have equal rows, so an element's gradient counts the ranks that have kept it."""
    text = """masks (float[n, 4000] x) => (float loss) {
        ratio = Constant <value = float {0.5}> ()
        training = Constant <value = bool {1}> ()
        scaled = Mul (x, w)
        kept = Dropout (scaled, ratio, training)
        loss = ReduceSum <keepdims = 0> (kept)
    }"""
    model = write_model(text, {"w": np.zeros(4000, np.float32)})
    flags = [*PLAIN_SGD, "--lr", 0.5, "--batch-size", 1]
    result = on_ranks(headwater, 2).train(model, {"x": np.ones((2, 4000), np.float32)}, *flags)
    assert np.bincount((-result.weights["w"]).astype(int)) / 4000 == pytest.approx([0.25, 0.5, 0.25], abs=0.04)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_running_statistics_are_the_mean_of_the_ranks(headwater, accumulate):
    text = """normed (float[n, 3] x) => (float loss) {
        y, new_mean, new_variance = BatchNormalization <training_mode = 1, momentum = 0.5> (x, g, b, mean, variance)
        cubes = Tanh (y)
        loss = ReduceMean <keepdims = 0> (cubes)
    }"""
    zeros, ones = np.zeros(3, np.float32), np.ones(3, np.float32)
    model, x = write_model(text, dict(g=ones, b=zeros, mean=zeros, variance=ones)), random_floats(8 * accumulate, 3)
    flags = ["--batch-size", 4, "--accumulate", accumulate, "--no-shuffle"]
    result = on_ranks(headwater, 2).train(model, {"x": x}, *flags)
    mean, variance = zeros, ones
    for batch in x.reshape(2, accumulate, 4, 3).swapaxes(0, 1):
        mean, variance = (mean + batch.mean(1)) / 2, (variance + batch.var(1, ddof=1)) / 2
    np.testing.assert_allclose(result.weights["mean"], mean.mean(0), atol=1e-6)
    np.testing.assert_allclose(result.weights["variance"], variance.mean(0), atol=1e-6)


def write_stack(layers, width):
    names = ["x", *(f"h{index}" for index in range(layers))]
    body = "\n".join(f"p{i} = MatMul ({names[i]}, w{i})\nh{i} = Tanh (p{i})" for i in range(layers))
    text = f"stack (float[n, {width}] x) => (float loss) {{\n{body}\nloss = ReduceMean <keepdims = 0> ({names[-1]}) }}"
    return write_model(text, {f"w{i}": random_floats(width, width, seed=i) / width**0.5 for i in range(layers)})


def test_memory_falls_as_each_stage_predicts(headwater, device):
    """In sizes of the weights: they take 1, their gradients 1, and AdamW's moments 2."""
    if device == "emulated":
        pytest.skip("its memory is the CPU device's")
    # A GPU maps memory in pieces of 2 MiB, which must be small beside a layer.
    layers, width, ranks = 16, 2048 if device == "cuda" else 512, 2
    model, data, layer = write_stack(layers, width), {"x": random_floats(4, width)}, 4 * width * width
    flags = ["--batch-size", 2, "--bucket-size", layer]
    peaks = [
        on_ranks(headwater, ranks).train(model, data, *flags, "--zero-stage", stage).log[0]["peak_bytes"] / layer
        for stage in (0, 1, 2)
    ]
    assert peaks[0] - peaks[1] == pytest.approx(2 * layers * (1 - 1 / ranks), abs=0.5)
    # Two buckets are whole at a time.
    assert peaks[1] - peaks[2] == pytest.approx(layers * (1 - 1 / ranks) - 2, abs=1)

    # The estimate leaves out the libraries' workspace, which is large on a GPU.
    inspect = ["inspect", model, *flags, "--data", "data.npz", "--ranks", ranks, "--device", device, "--json"]
    workspaces = []
    for stage, peak in enumerate(peaks):
        memory = json.loads(headwater(*inspect, "--zero-stage", stage, "--precision", "fp32").stdout)["memory"]
        workspaces.append(peak - (memory["state_bytes"] + memory["arena_bytes"]) / layer)
    assert workspaces == pytest.approx(3 * [0 if device == "cpu" else workspaces[0]], abs=0.5)


@every_stage
def test_accumulation_communicates_gradients_once_unless_they_are_sharded(headwater, stage):
    flags = ["--accumulate", 4, "--zero-stage", stage, "--bucket-size", 1, "--json"]
    collectives = json.loads(headwater("inspect", write_stack(layers=3, width=32), *flags).stdout)["collectives"]
    buckets = [each["entry"] for each in collectives if each["kind"] != "gather" and each["bytes"] == 4 * 32 * 32]
    assert buckets == 3 * ["step" if stage == 2 else "update"]


@every_stage
def test_work_goes_on_beside_a_bucket(headwater, stage):
    flags = ["--zero-stage", stage, "--bucket-size", 1, "--json"]
    collectives = json.loads(headwater("inspect", write_stack(layers=4, width=32), *flags).stdout)["collectives"]
    buckets = [each for each in collectives if each["kind"] != "gather" and each["bytes"] == 4 * 32 * 32]
    assert [each["end"]["flops"] > each["start"]["flops"] for each in buckets] == [True, True, True, False]


def test_ranks_do_not_take_one_weight_for_another(headwater):
    weights = {"v": random_floats(4, 4), "w": random_floats(4, 4)}
    for rank, (first, second) in enumerate(["vw", "wv"]):
        text = f"""swapped (float[n, 4] x) => (float loss) {{
            hidden = MatMul (x, {first})
            y = MatMul (hidden, {second})
            loss = ReduceMean <keepdims = 0> (y)
        }}"""
        os.rename(write_model(text, weights), f"{rank}.onnx")
    np.savez("data.npz", x=random_floats(4, 4))
    job = on_ranks(headwater, 2, "mpich")
    job.launch_line += ["sh", "-c", 'exec "$@" $PMI_RANK.onnx', "sh"]
    job.refuses("train", "--data", "data.npz", "-o", "new.onnx", saying=["the ranks differ in their model"])


def test_a_job_that_cannot_work_is_refused(headwater):
    np.savez("data.npz", **regression_data())
    train = ["train", write_regressor(), "--data", "data.npz", "-o", "trained.onnx"]
    headwater.refuses(*train, "--zero-stage", 3, saying=["stage 3", "not supported"], status=2)
    headwater.refuses(*train, saying=["RANK=2", "WORLD_SIZE=2"], env=os.environ | dict(RANK="2", WORLD_SIZE="2"))
    if headwater.device == "cuda":
        return
    headwater.refuses(*train, saying=["WORLD_SIZE is 2", "torchrun"], env=os.environ | dict(RANK="0", WORLD_SIZE="2"))

    job = on_ranks(headwater, 2)
    job.refuses(
        *train, saying=["cannot load MPI", "nowhere.so"], env=os.environ | dict(HEADWATER_MPI_LIBRARY="nowhere.so")
    )
    headwater("compile", "model.onnx", "-o", "step.hwp")
    run = ["headwater-run", "step.hwp", "--data", "data.npz", "-o", "new.npz"]
    job.refuses(*run, saying=["for one rank", "--zero-stage"])
    headwater("compile", "model.onnx", "-o", "step.hwp", "--zero-stage", 1)
    job.refuses(*run, "--zero-stage", 2, saying=["compiled with --zero-stage 2"])

    job.launch_line += [shutil.which("sh"), "-c", 'exec "$@" --seed $PMI_RANK', "sh"]
    job.refuses(*run, saying=["the ranks differ in their flags"])
