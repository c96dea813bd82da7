"""However a run is stopped, resuming it ends where the unbroken run does."""

import random
import resource
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from programs import assert_identical, read_log, read_weights
from safetensors import safe_open
from safetensors.numpy import load_file
from small_models import (
    classification_data,
    random_floats,
    regression_data,
    write_classifier,
    write_model,
    write_regressor,
)

CHECKPOINT = Path("saved", "checkpoint.safetensors")
BATCHES = ["--lr", 0.01, "--batch-size", 4, "--seed", 3]
RESUME = ["--checkpoint", "saved", "--resume"]


@pytest.fixture
def runner(headwater):
    """A command that trains a compiled model with dropout on shuffled data."""
    np.savez("data.npz", **regression_data(rows=10))
    headwater("compile", write_regressor(dropout=0.3), "-o", "step.hwp")
    return ["headwater-run", "step.hwp", "--data", "data.npz", *BATCHES, "-o", "out.safetensors", "--log", "log.jsonl"]


def saved_step():
    with safe_open(CHECKPOINT, "numpy") as file:
        return int(file.metadata()["step"])


def logged_steps():
    return Path("log.jsonl").read_text().count("\n") if Path("log.jsonl").exists() else 0


def stop_after(command, steps, how):
    """Sends a signal to a run once it has logged some steps. Returns its exit status and messages."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        deadline = time.monotonic() + 300
        while process.poll() is None and logged_steps() < steps and time.monotonic() < deadline:
            time.sleep(0.001)
        process.send_signal(how)
        messages = process.communicate()[1]
    return process.returncode, messages


def history():
    return [(record["step"], record["loss"]) for record in read_log()]


def test_train_resumes_in_the_middle_of_an_epoch(headwater, device):
    model, data = write_regressor(dropout=0.3), regression_data(rows=10)
    expected = headwater.train(model, data, *BATCHES, "--steps", 9)
    headwater.train(model, data, *BATCHES, *RESUME, "--steps", 4)
    result = headwater.train(model, data, *BATCHES, *RESUME, "--steps", 9)
    assert "resuming after step 4" in result.stderr
    assert result.column("loss") == expected.column("loss")
    assert_identical(result.weights, expected.weights)


def test_a_run_killed_twenty_times_ends_bit_for_bit_the_same(headwater, runner):
    runner += ["--steps", 1500, "--schedule", "cosine", "--warmup-steps", 50]
    headwater(*runner)
    expected, expected_history = load_file("out.safetensors"), history()
    Path("log.jsonl").unlink()

    runner += [*RESUME, "--checkpoint-every", 7]
    moments = sorted(random.Random(0).sample(range(1, 1400), 20))
    statuses = [stop_after(headwater.command_line(*runner), moment, signal.SIGKILL)[0] for moment in moments]
    assert -signal.SIGKILL in statuses
    headwater(*runner)
    assert history() == expected_history
    assert_identical(load_file("out.safetensors"), expected)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda how: how.name)
def test_an_interrupt_finishes_the_step_and_saves(headwater, runner, how):
    endless = headwater.command_line(*runner, *RESUME, "--steps", 10**9, "--checkpoint-every", 10**9)
    status, messages = stop_after(endless, 5, how)
    assert (status, "--resume" in messages) == (1, True)
    assert not Path("out.safetensors").exists()
    assert saved_step() == logged_steps()

    total = saved_step() + 3
    headwater(*runner, *RESUME, "--steps", total)
    resumed = load_file("out.safetensors")
    headwater(*runner, "--steps", total)
    assert_identical(resumed, load_file("out.safetensors"))


def test_a_failed_write_keeps_the_earlier_checkpoint(headwater, runner):
    headwater(*runner, *RESUME, "--steps", 1)
    earlier = CHECKPOINT.read_bytes()

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(earlier) - 8,) * 2)

    headwater.refuses(*runner, *RESUME, "--steps", 2, saying=[str(CHECKPOINT), "cannot write"], preexec_fn=limit_files)
    assert list(CHECKPOINT.parent.iterdir()) == [CHECKPOINT]
    assert CHECKPOINT.read_bytes() == earlier


def test_a_non_finite_loss_keeps_the_last_good_checkpoint(headwater, runner):
    data = regression_data(rows=10)
    data["x"][9, 0] = np.nan
    np.savez("data.npz", **data)
    messages = headwater(*runner, *RESUME, "--no-shuffle", "--checkpoint-every", 1, status=1).stderr
    assert "still holds step 2" in messages
    assert saved_step() == 2
    assert all(np.isfinite(value).all() for value in load_file(CHECKPOINT).values())


def test_a_checkpoint_of_another_run_is_refused(headwater, runner):
    headwater(*runner, *RESUME, "--steps", 4)
    headwater.refuses(*runner, *RESUME, "--steps", 2, saying=["step 4", "--steps is the total"])
    headwater.refuses(*runner, *RESUME, "--steps", 8, "--no-shuffle", saying=[str(CHECKPOINT), "--no-shuffle"])
    headwater("compile", "model.onnx", "--optimizer", "sgd", "-o", "step.hwp")
    headwater.refuses(*runner, *RESUME, "--steps", 8, saying=[str(CHECKPOINT), "--optimizer"])
    CHECKPOINT.write_bytes(CHECKPOINT.read_bytes()[:-5])
    headwater.refuses(*runner, *RESUME, "--steps", 8, saying=[str(CHECKPOINT), "truncated"])


def test_a_checkpoint_needs_the_frozen_weights_that_it_had(headwater):
    """Otherwise a finished run that wrote over its model would add its adapters again."""
    np.savez("data.npz", **regression_data())
    command = ["train", write_regressor(), "--data", "data.npz", *BATCHES, *RESUME, "--lora-rank", 2]
    headwater(*command, "-o", "trained.onnx", "--steps", 2)
    headwater(*command, "-o", "model.onnx", "--steps", 4)
    trained = read_weights("model.onnx")
    headwater.refuses(*command, "-o", "model.onnx", "--steps", 4, saying=["trained with another 'w1'"])
    assert_identical(read_weights("model.onnx"), trained)


@pytest.mark.parametrize(("file", "step"), [("data.npz", 2), ("held.npz", 3)])
def test_the_steps_before_a_bad_label_are_saved(headwater, file, step):
    data = classification_data(rows=6)
    for name in "data.npz", "held.npz":
        np.savez(name, **data | {"labels": data["labels"] + 99 * (np.arange(6) == 5) * (name == file)})
    flags = ["--data", "data.npz", "--eval-data", "held.npz", "--batch-size", 2, "--no-shuffle", "--log", "log.jsonl"]
    messages = headwater("train", write_classifier(), *flags, *RESUME, "-o", "out.onnx", status=1).stderr
    assert file in messages and f"step {step} is saved" in messages
    assert saved_step() == logged_steps() == step


@pytest.mark.parametrize("flags", [[], ["--optimizer", "sgd-momentum", "--precision", "fp16", "--accumulate", 2]])
def test_merging_a_checkpoint_keeps_every_trained_weight(headwater, flags):
    text = """shared (float[n, 4] x) => (float loss) {
        once = MatMul (x, w)
        twice = MatMul (once, w)
        scaled = Mul (twice, scale)
        bounded = Tanh (scaled)
        loss = ReduceMean <keepdims = 0> (bounded)
    }"""
    model = write_model(text, {"w": random_floats(4, 4) / 4, "scale": np.array(1.5, np.float32)})
    flags = [*flags, *BATCHES, *RESUME, "--steps", 20, "--untie", "w", "--parameter", "scale"]
    trained = headwater.train(model, regression_data(), *flags).weights
    assert trained["scale"] != 1.5
    headwater("merge", model, CHECKPOINT, "--untie", "w", "-o", "merged.onnx")
    assert_identical(read_weights("merged.onnx"), trained)
    headwater.refuses("merge", model, CHECKPOINT, "-o", "other.onnx", saying=["no weight named 'w.1'"])


def test_a_run_from_a_checkpoints_weights_writes_only_weights(headwater, runner):
    headwater(*runner, *RESUME)
    headwater(*runner, "--weights", CHECKPOINT)
    assert load_file("out.safetensors").keys() == {"w1", "b1", "w2"}
