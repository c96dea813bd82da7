"""--memory-budget: the step fits, and computes what it did before."""

import re

import numpy as np
import pytest
from programs import read_log
from small_models import random_floats, write_model

MIB = 2**20
SGD = ["--optimizer", "sgd", "--lr", 0.1, "--steps", 2, "--no-shuffle"]


def write_blocks(layers=4, width=32, classes=4):
    """Residual blocks with a norm, an activation and dropout, and a head."""
    blocks = "".join(
        f"""n{i} = LayerNormalization (h{i}, scale{i})
            u{i} = MatMul (n{i}, up{i})
            a{i} = Tanh (u{i})
            d{i} = MatMul (a{i}, down{i})
            k{i} = Dropout (d{i}, ratio, training)
            h{i + 1} = Add (h{i}, k{i})
        """
        for i in range(layers)
    )
    text = f"""blocks (float[n, {width}] h0, int64[n] labels) => (float loss) {{
        ratio = Constant <value = float {{0.2}}> ()
        training = Constant <value = bool {{1}}> ()
        {blocks}
        logits = Gemm (h{layers}, head, bias)
        loss = SoftmaxCrossEntropyLoss <ignore_index = -100> (logits, labels)
    }}"""
    weights = {"head": random_floats(width, classes) / 4, "bias": random_floats(classes)}
    for i in range(layers):
        weights[f"scale{i}"] = 1 + random_floats(width, seed=i) / 4
        weights[f"up{i}"] = random_floats(width, 4 * width, seed=i) / 6
        weights[f"down{i}"] = random_floats(4 * width, width, seed=i) / 12
    return write_model(text, weights)


def write_data(rows, classes=4):
    labels = np.arange(rows) % classes
    labels[::9] = -100
    np.savez("data.npz", h0=random_floats(rows, 32), labels=labels)
    return ["--batch-size", rows]


def find_least(headwater, *flags):
    command = ["train", "model.onnx", "--data", "data.npz", "-o", "out.onnx", *flags, "--memory-budget", "1kB"]
    message = headwater(*command, status=1).stderr
    return float(re.search(r"the least possible is ([\d.]+)MiB", message)[1])


def assert_same_training(actual, expected):
    assert actual.column("loss") == pytest.approx(expected.column("loss"), rel=1e-5)
    for name, value in expected.weights.items():
        np.testing.assert_allclose(actual.weights[name], value, atol=1e-5, err_msg=name)


def test_every_budget_down_to_the_least_is_kept(headwater, device):
    rows = 2**17 if device == "cuda" else 2**10
    model, flags = write_blocks(), [*SGD, *write_data(rows)]
    free = headwater.train(model, "data.npz", *flags)
    least, most = find_least(headwater, *flags), free.log[-1]["peak_bytes"] / MIB
    assert least < 0.7 * most

    launches = []
    for budget in (least, (least + most) / 2):
        run = headwater.train(model, "data.npz", *flags, "--memory-budget", f"{budget}MiB")
        assert run.log[-1]["peak_bytes"] <= budget * MIB
        assert_same_training(run, free)
        launches.append(int(re.search(r"for (\d+) more launches", run.stderr)[1]))
    assert launches[0] > launches[1] > 0
    assert "recomputing" not in headwater.train(model, "data.npz", *flags, "--memory-budget", "80G").stderr


def test_large_logits_are_made_in_chunks(headwater, device):
    rows, classes = 7001, 8192 if device == "cuda" else 1024
    model, flags = write_blocks(layers=1, classes=classes), [*SGD, *write_data(rows, classes)]
    free = headwater.train(model, "data.npz", *flags)
    least = find_least(headwater, *flags)
    run = headwater.train(model, "data.npz", *flags, "--memory-budget", f"{least}MiB")
    assert least < find_least(headwater, *flags, "--disable-pass", "chunk-loss") - 0.25 * rows * classes * 4 / MIB
    assert run.log[-1]["peak_bytes"] <= least * MIB
    assert_same_training(run, free)


def test_evaluation_keeps_the_budget(headwater, device):
    rows, classes = 8001, 8192 if device == "cuda" else 2048
    model, flags = write_blocks(layers=1, classes=classes), [*SGD, *write_data(rows, classes)]
    least = find_least(headwater, *flags)
    flags += ["--eval-data", "data.npz", "--eval-every", 1]
    free = headwater.train(model, "data.npz", *flags)
    run = headwater.train(model, "data.npz", *flags, "--memory-budget", f"{least}MiB")
    assert run.log[-1]["peak_bytes"] <= least * MIB
    assert run.column("eval_loss") == pytest.approx(free.column("eval_loss"), rel=1e-5)


def test_a_chunked_program_takes_batches_of_any_size(headwater):
    model, flags = write_blocks(layers=1, classes=256), write_data(7001, 256)
    budget = ["--data", "data.npz", *flags, "--memory-budget", f"{find_least(headwater, *SGD, *flags)}MiB"]
    losses = []
    for options in ([], budget):
        headwater("compile", model, "-o", "step.hwp", "--optimizer", "sgd", *options)
        steps = ["--batch-size", 2, "--steps", 3, "--no-shuffle", "--lr", 0.1, "--log", "log.jsonl"]
        headwater("headwater-run", "step.hwp", "--data", "data.npz", "-o", "out.npz", *steps)
        losses.append([record["loss"] for record in read_log()])
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


def test_a_budget_needs_a_size_and_a_batch(headwater):
    command = ["compile", write_blocks(layers=1), "-o", "step.hwp", "--memory-budget"]
    headwater.refuses(*command, "1GiB", saying=["'n'", "--data"])
    for size in ("much", "0", "-1G", "1 parsec", "nan", "1e30"):
        headwater.refuses(*command[:-1], f"--memory-budget={size}", saying=["--memory-budget", "8GiB"], status=2)


def write_segmenter(width, classes, scale):
    text = f"""segmenter (float[n, {width}, h, w] x, int64[n, rows, columns] labels) => (float loss) {{
        scales = Constant <value = float[4] {{1, 1, {scale}, {scale}}}> ()
        maps = Conv <pads = [1, 1, 1, 1]> (x, kernel)
        active = Relu (maps)
        coarse = Conv (active, head)
        logits = Resize <mode = "linear"> (coarse, , scales)
        loss = SoftmaxCrossEntropyLoss (logits, labels)
    }}"""
    shapes = {"kernel": (width, width, 3, 3), "head": (classes, width, 1, 1)}
    return write_model(text, {name: random_floats(*shape) / width for name, shape in shapes.items()})


@pytest.mark.parametrize(("width", "precision"), [(16, "fp32"), (64, "fp32"), (64, "bf16")])
def test_the_budget_covers_the_libraries_workspace(headwater, device, width, precision):
    model, flags = write_segmenter(width, classes=4, scale=1), [*SGD, "--precision", precision]
    np.savez("data.npz", x=random_floats(8, width, 32, 32), labels=np.zeros((8, 32, 32), np.int64))
    least = find_least(headwater, *flags)
    run = headwater.train(model, "data.npz", *flags, "--memory-budget", f"{least}MiB")
    assert run.log[-1]["peak_bytes"] <= least * MIB


@pytest.mark.parametrize(("channels", "groups", "size"), [(1, 1, 11), (3, 3, 11), (3, 1, 9), (6, 2, 3), (20, 1, 5)])
def test_the_budget_covers_the_padding_of_few_channels(headwater, channels, groups, size):
    text = f"""filters (float[n, {channels}, h, w] x) => (float loss) {{
        maps = Conv <group = {groups}> (x, first)
        active = Tanh (maps)
        y = Conv <group = {groups}> (active, second)
        loss = ReduceL2 <keepdims = 0> (y)
    }}"""
    kernel = random_floats(channels, channels // groups, size, size)
    model = write_model(text, {"first": kernel, "second": -kernel})
    np.savez("data.npz", x=random_floats(24 // channels, channels, 256, 256))
    least = find_least(headwater, *SGD)
    run = headwater.train(model, "data.npz", *SGD, "--memory-budget", f"{least}MiB")
    assert run.log[-1]["peak_bytes"] <= least * MIB


def test_the_least_budget_is_taken_where_logits_are_resized(headwater):
    model = write_segmenter(width=4, classes=150, scale=16)
    np.savez("data.npz", x=random_floats(8, 4, 32, 32), labels=np.zeros((8, 512, 512), np.uint8))
    least = find_least(headwater)
    for budget in least, 2 * least:
        headwater("compile", model, "--data", "data.npz", "-o", "step.hwp", "--memory-budget", f"{budget}MiB")
