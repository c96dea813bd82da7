"""What must hold over time: memory stays flat, and stored files keep working."""

import ctypes
import shutil
from pathlib import Path

import numpy as np
import pytest
from programs import read_log
from safetensors.numpy import load_file

import headwater as hw

STORED = Path(__file__).parent / "stored" / "training"


class HeapInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t) for name in ("arena", "_1", "_2", "_3", "mapped", "_5", "_6", "used", "_8", "_9")
    ]


def get_allocated_bytes():
    """What malloc has handed out. The resident size would also count the gaps that it has not given back."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = HeapInfo
    heap = mallinfo()
    return heap.used + heap.mapped


@pytest.mark.usefixtures("package")
def test_2000_steps_of_changing_shapes_take_no_more_memory(zoo, device):
    if device == "emulated":
        pytest.skip("its memory is the CPU device's, and its steps are slow")
    random = np.random.default_rng(0)
    # There are more shapes than the runtime keeps plans for.
    shapes = [(rows, length) for rows in range(1, 9) for length in range(2, 27)]
    order = shapes + [shapes[index] for index in random.integers(len(shapes), size=1000 - len(shapes))]
    usage = []
    with hw.TrainingSession(zoo("gpt2-torchscript") / "model.onnx", device) as session:
        # Each round ends with the same shapes in the caches.
        for _ in range(2):
            for shape in order:
                ids = random.integers(0, 20, shape)
                result = session.step({"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids})
                assert np.isfinite(result.loss)
            usage.append((session.peak_bytes, get_allocated_bytes()))
    (device_before, host_before), (device_after, host_after) = usage
    assert device_after <= 1.01 * device_before
    assert host_after <= host_before + 4 * 2**20


@pytest.mark.parametrize("program", ["probe.hwp", *(f"probe-version-{number}.hwp" for number in (2, 3, 4))])
def test_a_stored_program_resumes_a_stored_checkpoint(headwater, program):
    """They come from `compile --arch x86-64-v2` of small_models.write_probe(), and from two steps of this run."""
    if headwater.device != "cpu":
        pytest.skip("the stored program is for the CPU")
    import torch

    shutil.copytree(STORED, "saved")
    Path("saved", program).rename("saved/probe.hwp")
    np.savez("data.npz", x=np.arange(1, 6, dtype=np.float32)[:, None] / 10)
    flags = ["--data", "data.npz", "--batch-size", 1, "--no-shuffle", "--lr", 0.1, "--steps", 5, "--log", "log.jsonl"]
    headwater("headwater-run", "saved/probe.hwp", *flags, "--checkpoint", "saved", "--resume", "-o", "out.safetensors")

    weight = torch.ones((), requires_grad=True)
    optimizer = torch.optim.AdamW([weight], lr=0.1, weight_decay=0)
    for step in range(1, 6):
        weight.grad = torch.tensor(step / 10)
        optimizer.step()
    assert [record["step"] for record in read_log()] == [3, 4, 5]
    assert load_file("out.safetensors")["w"].item() == pytest.approx(weight.item(), rel=1e-5)
