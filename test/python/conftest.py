"""Fixtures for the end-to-end tests, which use the built programs as a user would."""

import fcntl
import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DEVICES = ["cpu", "emulated", "cuda"]
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "headwater")

pytest.register_assert_rewrite("programs")

# The tests run side by side, so each takes just enough threads to share its work out.
os.environ.setdefault("OMP_NUM_THREADS", "2")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_addoption(parser):
    default_bin = os.environ.get("HEADWATER_BIN", ROOT / "build" / "bin")
    parser.addoption("--bin", type=Path, default=default_bin, help="the programs' folder, in a build or a bundle")
    parser.addoption("--device", action="append", choices=DEVICES, help="repeatable; by default, all")
    parser.addoption("--onnxruntime-files", type=Path, help="a folder of ONNX Runtime's test models")
    parser.addoption("--ort-training-python", help="an interpreter that has onnxruntime-training-cpu")
    parser.addoption("--all-onnx-tests", action="store_true", help="all of ONNX's backend tests, not a sample")
    parser.addoption("--in-process", action="store_true", help="run ONNX's backend tests through the Python package")
    parser.addoption(
        "--all-architectures", action="store_true", help="the whole zoo and all of architectures.py, not a few"
    )
    parser.addoption("--sweeps", action="store_true", help="also the slow tests of PyTorch's ops, models and trainers")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("sweeps"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("sweep")])
        items[:] = [item for item in items if not item.get_closest_marker("sweep")]


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs once for each. Only a GPU that was not asked for may be missing."""
    for fixture, known in ("device", DEVICES), ("torch_device", ["cpu", "cuda"]):
        if fixture in metafunc.fixturenames:
            asked = metafunc.config.getoption("device")
            has_gpu = Path("/dev/nvidiactl").exists()
            skip = pytest.mark.skipif(not asked and not has_gpu, reason="there is no GPU")
            names = [name for name in asked or DEVICES if name in known]
            metafunc.parametrize(fixture, [pytest.param(n, marks=[skip] if n == "cuda" else []) for n in names])


@pytest.fixture
def headwater(request, tmp_path, monkeypatch):
    """The programs, on the test's `device` or else the first one, with a fresh folder to work in."""
    from programs import Programs

    config = request.config
    first = (config.getoption("device") or DEVICES)[0]
    device = request.getfixturevalue("device") if "device" in request.fixturenames else first
    folder = (config.invocation_params.dir / config.getoption("bin")).resolve()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder.parent / "test" / "cache"))
    return Programs(folder, device)


@pytest.fixture
def package(headwater, monkeypatch):
    """Has the Python package use the same programs. PyTorch, as the oracle, gets no TF32 for its convolutions."""
    monkeypatch.setenv("HEADWATER_BIN", str(headwater.folder))
    if torch := sys.modules.get("torch"):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def ort_api(request, headwater):
    python = request.config.getoption("ort_training_python")
    if not python:
        pytest.skip("no --ort-training-python")

    def call(**job):
        command = [python, Path(__file__).with_name("ort_training.py"), json.dumps(job)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr[-2000:]
        return json.loads(done.stdout)

    return call


@pytest.fixture
def strict(monkeypatch):
    monkeypatch.setenv("HEADWATER_STRICT", "1")


def open_zoo(*modules):
    """Maps a name such as "gpt2-dynamo" to the folder of that export, which is made once per machine."""
    versions = [importlib.metadata.version(name) for name in ("torch", "transformers", "onnxscript")]
    recipe = "".join((ROOT / "test" / "acceptance" / f"{name}.py").read_text() for name in modules) + " ".join(versions)
    cache = USER_CACHE / "zoo" / hashlib.sha256(recipe.encode()).hexdigest()[:16]
    cache.mkdir(parents=True, exist_ok=True)

    def find(name):
        folder, partial = cache / name, cache / f"{name}.partial"
        with open(cache / f"{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                import export_zoo

                model, exporter = name.split("-")
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                export_zoo.write_case(importlib.import_module(modules[-1]).ZOO[model], exporter, partial)
                partial.rename(folder)
        return folder

    return find


@pytest.fixture(scope="session")
def zoo():
    return open_zoo("export_zoo")


@pytest.fixture(scope="session")
def architectures():
    return open_zoo("export_zoo", "architectures")
