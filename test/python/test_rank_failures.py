"""A job ends when one of its ranks does, and its checkpoint resumes on any number of them."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from launchers import find_ranks, on_ranks
from programs import assert_identical, read_log
from safetensors import safe_open
from safetensors.numpy import load_file
from small_models import classification_data, regression_data, write_classifier, write_regressor

STORED = Path(__file__).parent / "stored" / "ranks"
FILES = ["--data", "data.npz", "--log", "log.jsonl", "-o", "out.safetensors"]
RESUME = ["--checkpoint", "saved", "--resume"]


def get_runner(headwater, stage, dropout=0.0):
    np.savez("data.npz", **regression_data(rows=20))
    headwater("compile", write_regressor(dropout), "--zero-stage", stage, "-o", "step.hwp")
    return ["headwater-run", "step.hwp", *FILES, "--lr", 0.01]


def saved_step():
    with safe_open("saved/checkpoint.safetensors", "numpy") as file:
        return int(file.metadata()["step"])


def signal_a_rank(job, command, how, steps=30):
    """Waits for some steps to be logged, and then for the job to end. Returns its status and messages."""
    program, log = job.folder / "headwater-run", Path("log.jsonl")
    with subprocess.Popen(
        job.command_line(*command), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as run:
        try:
            while run.poll() is None and not (log.exists() and log.read_text().count("\n") >= steps):
                time.sleep(0.01)
            os.kill(find_ranks(program)[-1], how)
            messages = run.communicate(timeout=120)[0]
        finally:
            for rank in find_ranks(program):
                os.kill(rank, signal.SIGKILL)
    return run.returncode, messages


@pytest.mark.parametrize(
    "first, second", [((3, 1), (2, 1)), ((3, 2), (2, 0)), ((2, 0), (3, 2)), ((3, 1), (1, 0)), ((1, 1), (2, 2))], ids=str
)
def test_a_checkpoint_resumes_on_other_ranks_and_stages(headwater, first, second):
    headwater(*get_runner(headwater, 0), "--batch-size", 6, "--steps", 9)
    expected, expected_losses = load_file("out.safetensors"), [record["loss"] for record in read_log()]
    for steps, (ranks, stage) in (5, first), (9, second):
        flags = [*RESUME, "--checkpoint-every", 2, "--batch-size", 6 // ranks, "--steps", steps]
        on_ranks(headwater, ranks)(*get_runner(headwater, stage), *flags)
        assert len(list(Path("saved").glob("shard-*"))) == (ranks if stage and ranks > 1 else 0)
    assert [record["loss"] for record in read_log()] == pytest.approx(expected_losses, rel=1e-5)
    for name, value in load_file("out.safetensors").items():
        np.testing.assert_allclose(value, expected[name], rtol=0, atol=1e-5, err_msg=name)


def test_a_stored_program_resumes_stored_shards(headwater):
    """They come from `compile --arch x86-64-v2 --zero-stage 2` of mean(x @ w), and two steps of this run on 3 ranks."""
    if headwater.device != "cpu":
        pytest.skip("the stored program is for the CPU")
    import torch

    shutil.copytree(STORED, "saved")
    x = torch.arange(24 * 50.0).sin().reshape(24, 50)
    np.savez("data.npz", x=x.numpy())
    flags = [*FILES, *RESUME, "--no-shuffle", "--lr", 0.1, "--batch-size", 3]
    on_ranks(headwater, 2)("headwater-run", "saved/step.hwp", *flags)

    weight = torch.ones(50, 1, requires_grad=True)
    optimizer = torch.optim.AdamW([weight], lr=0.1, weight_decay=0)
    for batch in x.split(6):
        optimizer.zero_grad()
        (batch @ weight).mean().backward()
        torch.nn.utils.clip_grad_norm_(weight, 1)
        optimizer.step()
    assert [record["step"] for record in read_log()] == [3, 4]
    np.testing.assert_allclose(load_file("out.safetensors")["w"], weight.detach(), rtol=0, atol=1e-5)


def test_fewer_ranks_go_on_from_the_same_row(headwater):
    runner = [*get_runner(headwater, 1), *RESUME, "--batch-size", 2]
    on_ranks(headwater, 3)(*runner, "--steps", 2)
    messages = on_ranks(headwater, 2)(*runner, "--epochs", 1).stderr
    assert "a step had 6 rows on 3 ranks, and now has 4" in messages
    assert [record["rows"] for record in read_log()] == [6, 6, 4, 4]

    first, second = sorted(Path("saved").glob("shard-*"))
    shutil.copy(first, second)
    on_ranks(headwater, 2).refuses(*runner, "--epochs", 2, saying=[f"{second}: it was saved as {first.name}"])
    second.unlink()
    on_ranks(headwater, 2).refuses(*runner, "--epochs", 2, saying=["needs the shards of all 2 ranks"])


@pytest.mark.parametrize(
    "how, saying",
    [(signal.SIGKILL, ""), (signal.SIGSTOP, "has waited 3 seconds"), (signal.SIGTERM, "add --resume to go on")],
    ids=["killed", "hung", "interrupted"],
)
def test_a_lost_rank_ends_the_job_and_the_checkpoint_stays_good(headwater, how, saying):
    job, runner = on_ranks(headwater, 3), [*get_runner(headwater, 2, dropout=0.3), "--batch-size", 2]
    endless = [*runner, *RESUME, "--checkpoint-every", 1, "--steps", 10**9]
    status, messages = signal_a_rank(job, endless + ["--timeout", 3] * (how == signal.SIGSTOP), how)
    assert status != 0
    assert saying in messages
    assert not Path("out.safetensors").exists()

    total = saved_step() + 3
    job(*runner, *RESUME, "--steps", total)
    resumed = load_file("out.safetensors")
    job(*runner, "--steps", total)
    assert_identical(resumed, load_file("out.safetensors"))


def test_bad_data_on_one_rank_is_named(headwater):
    job, flags = on_ranks(headwater, 2), ["--batch-size", 2, "--no-shuffle", *RESUME, "--checkpoint-every", 1]
    data = regression_data(rows=8)
    data["x"][7, 0] = np.nan
    np.savez("data.npz", **data)
    messages = job("train", write_regressor(), "--data", "data.npz", "-o", "out.onnx", *flags, status=1).stderr
    assert messages.count("still holds step 1") == 1
    assert "'x'" in messages

    data = classification_data(rows=8)
    data["ids"][7] = 1000
    np.savez("data.npz", **data)
    command = job.command_line("train", write_classifier(), "--data", "data.npz", "-o", "out.onnx", *flags[:3])
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode != 0
    assert "rank 1: " in done.stderr
    assert "lookup" in done.stderr
    assert not Path("out.onnx").exists()


@pytest.mark.parametrize("launcher", ["mpich", "openmpi"])
def test_a_rank_that_cannot_start_ends_the_job_with_one_message(headwater, launcher):
    """MPICH's launcher would leave the others waiting for a rank that never meets them."""
    job, runner = on_ranks(headwater, 3, launcher), get_runner(headwater, 1)
    np.savez("other.npz", x=np.zeros((4, 4), np.float32))

    def get_errors(*arguments):
        return [line for line in job(*arguments, status=1).stderr.splitlines() if line.startswith("error: ")]

    for output, data, cause in ("nowhere/out.onnx", "data.npz", "no folder"), ("out.onnx", "other.npz", "'target'"):
        assert cause in get_errors("train", "model.onnx", "--data", data, "-o", output)[0]
    job.launch_line += ["sh", "-c", '[ "$PMI_RANK$OMPI_COMM_WORLD_RANK" = 0 ] || cd /; exec "$@"', "sh"]
    errors = [error for error in get_errors(*runner) if "interrupted" not in error]
    assert errors == ["error: rank 1: step.hwp: cannot open: No such file or directory"]
