"""What `headwater train` does with its data, its flags and its user."""

import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import check_cases
import numpy as np
import onnx
import pytest
from programs import assert_identical, read_log, read_weights
from safetensors.numpy import load_file, save_file
from small_models import (
    classification_data,
    numbered_rows,
    random_floats,
    regression_data,
    write_classifier,
    write_model,
    write_probe,
    write_regressor,
)

EXAMPLES = Path(__file__).parents[2] / "utils" / "examples"


def test_rows_come_in_order_end_short_and_start_over(headwater):
    result = headwater.train(
        write_probe(), numbered_rows(7), "--lr", 0, "--batch-size", 3, "--steps", 5, "--no-shuffle"
    )
    assert result.column("loss") == pytest.approx([1, 4, 6, 1, 4])
    assert result.column("step") == [1, 2, 3, 4, 5]
    assert result.column("epoch") == [1, 1, 1, 2, 2]
    assert result.column("rows") == [3, 3, 1, 3, 3]
    assert all(record["step_ms"] > 0 and record["peak_bytes"] > 0 for record in result.log)


def test_each_epoch_is_a_new_order_that_the_seed_decides(headwater):
    def order(seed):
        flags = ["--lr", 0, "--batch-size", 1, "--epochs", 2, "--seed", seed]
        return headwater.train(write_probe(), numbered_rows(12), *flags).column("loss")

    rows = order(1)
    assert sorted(rows[:12]) == sorted(rows[12:]) == list(range(12))
    assert rows[:12] != rows[12:]
    assert order(1) == rows != order(2)


def test_a_graph_trains_as_one_batch(headwater, device):
    import torch

    text = """graph (float[nodes, 4] x, int64[edges] source, float[edges, 2] target) => (float loss) {
        features = MatMul (x, w)
        messages = Gather (features, source)
        errors = Sub (messages, target)
        loss = ReduceSumSquare <keepdims = 0> (errors)
    }"""
    model = write_model(text, {"w": random_floats(4, 2)})
    data = {"x": random_floats(9, 4), "source": np.arange(20) % 9, "target": random_floats(20, 2)}
    flags = ["--optimizer", "sgd", "--clip-norm", 0, "--lr", 0.01, "--steps", 3]
    losses = headwater.train(model, data, "--batch-size", 20, *flags).column("loss")

    w = torch.tensor(random_floats(4, 2), requires_grad=True)
    x, source, target = map(torch.tensor, data.values())
    for actual in losses:
        loss = ((x @ w)[source] - target).square().sum()
        assert actual == pytest.approx(loss.item(), rel=1e-5)
        w = w - 0.01 * torch.autograd.grad(loss, w)[0]

    command = ["train", model, "--data", "data.npz", "-o", "out.onnx"]
    headwater.refuses(*command, "--batch-size", 19, saying=["'source' has 20 rows", "--batch-size 20"])
    np.savez("data.npz", **data | {"target": random_floats(19, 2)})
    headwater.refuses(*command, "--batch-size", 20, saying=["'target'", "edges"])


def test_a_fixed_batch_size_is_used_and_the_rest_is_reported(headwater):
    result = headwater.train(write_probe(rows=3), numbered_rows(7), "--lr", 0, "--no-shuffle")
    assert result.column("loss") == pytest.approx([1, 4])
    assert "leaves out 1" in result.stderr


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_adamw_with_a_schedule_follows_pytorch(headwater, device, schedule):
    import torch
    from transformers import get_scheduler

    model, data = write_regressor(), regression_data(rows=10)
    flags = ["--lr", 0.01, "--weight-decay", 0.1, "--steps", 50, "--batch-size", 4, "--no-shuffle"]
    result = headwater.train(model, data, *flags, "--schedule", schedule, "--warmup-steps", 7)

    weights = {name: torch.tensor(value, requires_grad=True) for name, value in read_weights(model).items()}
    optimizer = torch.optim.AdamW(weights.values(), lr=0.01, weight_decay=0.1)
    rates = get_scheduler("constant_with_warmup" if schedule == "constant" else schedule, optimizer, 7, 50)
    for step, record in enumerate(result.log):
        x, target = (torch.tensor(data[name]).split(4)[step % 3] for name in ("x", "target"))
        loss = torch.nn.functional.mse_loss(torch.tanh(x @ weights["w1"] + weights["b1"]) @ weights["w2"], target)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        expected = {"loss": loss.item(), "grad_norm": norm.item(), "lr": rates.get_last_lr()[0]}
        assert {key: record[key] for key in expected} == pytest.approx(expected, rel=1e-5)
        optimizer.step()
        rates.step()
    assert len(result.log) == 50
    for name, weight in weights.items():
        np.testing.assert_allclose(result.weights[name], weight.detach(), atol=1e-5)


def test_the_data_may_be_saved_in_any_way_that_numpy_saves_it(headwater):
    model, data = write_regressor(), regression_data()
    flags = ["--lr", 0.1, "--batch-size", 4]
    expected = headwater.train(model, data, *flags).weights

    unused = {"notes": np.array(["a", "b"]), "ragged": np.array([[1], [2, 3]], dtype=object)}
    np.savez_compressed("odd.npz", x=np.asfortranarray(data["x"]), target=data["target"].astype(">f8"), **unused)
    save_file(data, "plain.safetensors")
    for path in ("odd.npz", "plain.safetensors"):
        assert_identical(headwater.train(model, path, *flags).weights, expected)


def test_a_batch_without_labels_is_skipped_as_if_it_were_not_there(headwater, device):
    model, data = write_classifier(), classification_data(rows=6)
    flags = ["--lr", 0.1, "--batch-size", 2, "--no-shuffle"]
    expected = headwater.train(model, {name: value[[0, 1, 4, 5]] for name, value in data.items()}, *flags)

    data["labels"][2:4] = -100
    result = headwater.train(model, data, *flags)
    assert "step 2 is skipped" in result.stderr
    assert [record.get("skipped", False) for record in result.log] == [False, True, False]
    assert_identical(result.weights, expected.weights)
    assert "nothing was trained" not in result.stderr

    data["labels"][:] = -100
    assert "nothing was trained" in headwater.train(model, data, *flags).stderr


def test_a_diverged_run_stops_with_advice(headwater, device):
    np.savez("data.npz", **regression_data())
    flags = ["--optimizer", "sgd", "--clip-norm", 0, "--lr", 1e6, "--steps", 50]
    command = ["train", write_regressor(), "--data", "data.npz", "-o", "out.onnx", *flags]
    headwater.refuses(*command, saying=["not finite", "lower --lr"])


def test_nan_in_the_data_is_not_taken_for_a_missing_label(headwater, device):
    data = regression_data()
    data["target"][7, 1] = np.nan
    np.savez("data.npz", **data)
    command = ["train", write_regressor(), "--data", "data.npz", "-o", "out.onnx", "--batch-size", 4, "--no-shuffle"]
    headwater.refuses(*command, saying=["step 2", "'target' holds NaN"])


def test_compile_run_and_merge_equal_train(headwater, device):
    model, flags = write_regressor(dropout=0.3), ["--lr", 0.05, "--epochs", 3, "--batch-size", 4, "--seed", 5]
    expected = headwater.train(model, regression_data(), *flags, "--freeze", "b1")

    headwater("compile", model, "--freeze", "b1", "-o", "step.hwp")
    headwater("headwater-run", "step.hwp", "--data", "data.npz", *flags, "--log", "log.jsonl", "-o", "new.safetensors")
    headwater("merge", model, "new.safetensors", "-o", "merged.onnx")
    assert [record["loss"] for record in read_log()] == expected.column("loss")
    assert_identical(load_file("new.safetensors"), expected.weights)
    assert_identical(read_weights("merged.onnx"), expected.weights)
    assert onnx.load("merged.onnx").graph.node == onnx.load(model).graph.node


def test_headwater_run_links_no_compiler(headwater):
    libraries = subprocess.check_output(["ldd", headwater.folder / "headwater-run"], text=True)
    names = [line.split()[0] for line in libraries.splitlines()]
    assert "libheadwater-runtime.so" in names
    assert [name for name in names if re.search("LLVM|MLIR|protobuf|onnx|python", name)] == []


def test_profiling_leaves_the_result_alone(headwater, device):
    model, data = write_regressor(), regression_data()
    expected, profiled = headwater.train(model, data), headwater.train(model, data, "--profile")
    assert_identical(profiled.weights, expected.weights)
    assert "every matmul" in profiled.stdout


def test_a_profile_charges_a_lookup_with_the_rows_that_it_reads(headwater, device):
    text = """lookup (int64[n] ids) => (float loss) {
        rows = Gather (table, ids)
        scaled = Mul (rows, w)
        loss = ReduceMean <keepdims = 0> (scaled)
    }"""
    model = write_model(text, {"table": random_floats(5000, 32), "w": random_floats(32)})
    np.savez("data.npz", ids=np.arange(8))
    flags = ["--freeze", "table", "--data", "data.npz", "--precision", "fp32", "--json", "--profile"]
    commands = json.loads(headwater("inspect", model, *flags).stdout)["profile"]["commands"]
    rows = 8 * 32 * 4
    assert rows < max(command["bytes"] for command in commands) < 3 * rows


def test_a_terminal_gets_a_bar_and_a_pipe_gets_lines(headwater):
    plain = headwater.train(write_regressor(), regression_data(), "--steps", 3).stderr
    assert len(re.findall(r"^step \d/3 +loss", plain, re.MULTILINE)) == 3
    assert "\033" not in plain

    screen, terminal = pty.openpty()
    command = headwater.command_line("train", "model.onnx", "--data", "data.npz", "-o", "out.onnx", "--steps", 3)
    subprocess.run(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}, check=True)
    assert re.search(r"\[=+ +\] 1/3 .* rows/s .* left", os.read(screen, 1 << 16).decode())


def test_the_quickstart_model_learns(headwater, device):
    subprocess.run([sys.executable, EXAMPLES / "tiny_lm.py", "."], check=True)
    losses = headwater.train("model.onnxtxt", "text.safetensors", "--steps", 20, "--lr", 0.01).column("loss")
    assert losses[-1] < 0.75 * losses[0]
    ids = load_file("text.safetensors")["input_ids"][:64]
    (loss,) = check_cases.session(onnx.load("trained.onnx")).run(None, {"input_ids": ids})
    assert loss < 0.75 * losses[0]


@pytest.mark.parametrize("flags", [[], ["--accumulate", 2], ["--eval-data", "data.npz"], ["--precision", "fp16"]])
@pytest.mark.parametrize("named", [[], ["--of", "cost"]])
def test_the_only_output_is_the_loss_whatever_its_name(headwater, named, flags):
    model, data = onnx.load(write_regressor()), regression_data()
    expected = headwater.train("model.onnx", data, "--batch-size", 4, *flags).weights
    model.graph.output[0].name = model.graph.node[-1].output[0] = "cost"
    onnx.save(model, "renamed.onnx")
    assert_identical(headwater.train("renamed.onnx", data, "--batch-size", 4, *named, *flags).weights, expected)


def test_a_deterministic_run_repeats_bit_for_bit(headwater, device):
    """Many rows add to each row of the embedding's gradient, in an order that a GPU does not keep."""
    model, rows = write_classifier(), 2**16 if device == "cuda" else 2**8
    data = {"ids": np.random.default_rng(0).integers(0, 11, rows), "labels": np.arange(rows) % 5}
    flags = ["--optimizer", "sgd", "--lr", 1, "--steps", 5, "--batch-size", rows]
    first, second = (headwater.train(model, data, *flags, "--deterministic").weights for _ in range(2))
    assert_identical(first, second)
    for name, value in headwater.train(model, data, *flags).weights.items():
        np.testing.assert_allclose(first[name], value, atol=1e-5, err_msg=name)


def test_an_attached_loss_reads_the_models_labels_whatever_their_axes_are_named(headwater):
    text = """own (float[n, 4] x, int64[m] labels) => (float[n, 2] logits, int64[m] copy) {
        logits = MatMul (x, w)
        copy = Identity (labels)
    }"""
    data, w = {"x": random_floats(6, 4), "labels": np.arange(6) % 2}, random_floats(4, 2)
    result = headwater.train(write_model(text, {"w": w}), data, "--of", "logits", "--loss", "cross-entropy")
    logits = data["x"] @ w
    expected = np.log(np.exp(logits).sum(1)) - logits[np.arange(6), data["labels"]]
    assert result.column("loss") == pytest.approx([expected.mean()], rel=1e-5)
