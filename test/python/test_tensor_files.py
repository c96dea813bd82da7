"""`headwater run` reads what NumPy and safetensors write, and writes what they read."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper
from programs import assert_identical
from safetensors.numpy import load_file, save_file
from small_models import random_floats, write_model, write_probe

TYPES = [np.dtype(code).name for code in "?bhilBHILefd"]


def write_copier(arrays):
    """A model that returns each input under its name and a prime."""

    def declare(suffix):
        return [
            helper.make_tensor_value_info(name + suffix, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]

    nodes = [helper.make_node("Identity", [name], [name + "'"]) for name in arrays]
    graph = helper.make_graph(nodes, "copier", declare(""), declare("'"))
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), "model.onnx")
    return "model.onnx"


def primed(arrays):
    return {name + "'": array for name, array in arrays.items()}


@pytest.fixture
def arrays():
    values = np.arange(24).reshape(2, 3, 4) * 5 % 7
    odd = {"scalar": np.array(1.5), "/layers.0/a b:0": np.ones(3, np.int8), 'größe "ü"': np.ones((1, 1), np.float32)}
    return {name: values.astype(name) for name in TYPES} | odd


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed], ids=lambda save: save.__name__)
@pytest.mark.parametrize(("byte_order", "axis_order"), [("<", "C"), (">", "F")])
def test_npz_to_npz(headwater, arrays, save, byte_order, axis_order):
    save("in.npz", **{name: a.astype(a.dtype.newbyteorder(byte_order), axis_order) for name, a in arrays.items()})
    headwater("run", write_copier(arrays), "--inputs", "in.npz", "-o", "out.npz")
    assert_identical(dict(np.load("out.npz")), primed(arrays))


def test_safetensors_to_safetensors(headwater, arrays):
    save_file(arrays, "in.safetensors", metadata={"format": "np"})
    headwater("run", write_copier(arrays), "--inputs", "in.safetensors", "-o", "out.safetensors")
    assert_identical(load_file("out.safetensors"), primed(arrays))


def test_an_array_large_enough_to_be_mapped(headwater):
    arrays = {"first": np.ones(3, np.int8), "large": np.arange(17 << 20, dtype=np.int32)}
    assert_identical(headwater.run(write_copier(arrays), arrays), primed(arrays))


def test_data_is_converted_where_nothing_is_lost(headwater):
    wanted = {"x": np.float32([0.1, 2]), "ids": np.int64([-3, 7]), "mask": np.array([True, False])}
    given = {"x": np.float64([0.1, 2]), "ids": np.int32([-3, 7]), "mask": np.int64([1, 0]), "unused": np.array(["a"])}
    assert_identical(headwater.run(write_copier(wanted), given), primed(wanted))


def test_bfloat16_leaves_in_an_npz_as_float32(headwater):
    values = np.float32([1.5, -(2.0**100)])
    arrays = {"x": values.astype(ml_dtypes.bfloat16)}
    assert_identical(headwater.run(write_copier(arrays), arrays), {"x'": values})


@pytest.mark.parametrize(("shape", "end"), [(2.5, 8), (1e89, 8), (2, 8.5), (2, 1e89)])
def test_sizes_in_a_safetensors_header_must_be_integers(headwater, shape, end):
    header = json.dumps({"x": {"dtype": "F32", "shape": [shape, 1], "data_offsets": [0, end]}}).encode()
    Path("data.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    command = ["run", write_probe(), "--inputs", "data.safetensors", "-o", "out.npz"]
    headwater.refuses(*command, saying=["data.safetensors", "header is damaged"])


def test_bfloat16_weights_come_back_from_an_npz(headwater):
    text = """scaled (float[n, 4] x) => (float loss) {
        wide = Cast <to = 1> (frozen)
        scales = Mul (wide, w)
        y = Mul (x, scales)
        loss = ReduceMean <keepdims = 0> (y)
    }"""
    model = write_model(text, {"frozen": random_floats(4).astype(ml_dtypes.bfloat16), "w": random_floats(4)})
    np.savez("data.npz", x=random_floats(8, 4))
    headwater("compile", model, "--freeze", "frozen", "-o", "step.hwp")
    run = ["headwater-run", "step.hwp", "--data", "data.npz", "--lr", 0.1]
    results = []
    for saved in "first.safetensors", "first.npz":
        headwater(*run, "-o", saved)
        headwater(*run, "--weights", saved, "-o", "second.npz")
        results.append(dict(np.load("second.npz")))
    assert_identical(*results)

    np.savez("finer.npz", frozen=random_floats(4), w=random_floats(4))
    headwater.refuses(*run, "--weights", "finer.npz", "-o", "out.npz", saying=["'frozen'", "cannot hold"])
