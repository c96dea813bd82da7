"""ONNX Runtime's ops on weights of a few bits, against onnxruntime."""

import check_cases
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from small_models import random_floats

# The depth ends inside the third block.
DEPTH, WIDTH, BLOCK, BLOCKS = 40, 6, 16, 3


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(256, size=shape, dtype=np.uint8)


def write_node(op, inputs, given, **attributes):
    """`inputs` are weights, apart from `x`, which is like `given`. None leaves one out."""
    weights = [numpy_helper.from_array(value, name) for name, value in inputs.items() if isinstance(value, np.ndarray)]
    names = ["" if value is None else name for name, value in inputs.items()]
    node = helper.make_node(op, names, ["y"], domain="com.microsoft", **attributes)
    x = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(given.dtype), ["n", *given.shape[1:]])
    graph = helper.make_graph([node], "model", [x], [helper.make_tensor_value_info("y", 1, None)], weights)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), "model.onnx")


def evaluate(path, output, **inputs):
    return check_cases.session(onnx.load(path)).run([output], inputs)[0]


def assert_runs_and_stays(headwater, x):
    expected = {"y": evaluate("model.onnx", "y", x=x)}
    check_cases.compare("run", headwater.run("model.onnx", {"x": x}), expected)
    headwater("optimize", "model.onnx", "-o", "optimized.onnx")
    assert [node.domain for node in onnx.load("optimized.onnx").graph.node] == ["com.microsoft"]
    check_cases.compare("optimize", {"y": evaluate("optimized.onnx", "y", x=x)}, expected)


def assert_passes_gradients(headwater, x):
    """The product is linear, so its matrix is what it makes of unit vectors."""
    units, y_grad = np.repeat(np.eye(DEPTH, dtype=np.float32)[:, None], 3, 1), random_floats(2, 3, WIDTH)
    matrix = (evaluate("model.onnx", "y", x=units) - evaluate("model.onnx", "y", x=0 * units))[:, 0]
    headwater("grad", "model.onnx", "--wrt", "x", "-o", "grad.onnx")
    np.testing.assert_allclose(evaluate("grad.onnx", "x_grad", x=x, y_grad=y_grad), y_grad @ matrix.T, atol=1e-5)


def write_product(x, bits=4, zeros=None, **attributes):
    inputs = dict(
        x="x", b=random_bytes(WIDTH, BLOCKS, BLOCK * bits // 8), scales=random_floats(WIDTH, BLOCKS) / 2**bits
    )
    inputs |= dict(zeros=zeros, groups=None, bias=random_floats(WIDTH))
    write_node("MatMulNBits", inputs, x, **dict(K=DEPTH, N=WIDTH, bits=bits, block_size=BLOCK) | attributes)


@pytest.mark.parametrize(
    ("bits", "zeros"),
    [
        (2, None),
        (2, random_bytes(WIDTH, 1)),
        (4, None),
        (4, random_bytes(WIDTH, 2)),
        (4, random_floats(WIDTH, BLOCKS)),
        (8, None),
        (8, random_bytes(WIDTH, BLOCKS)),
    ],
)
def test_a_product_passes_gradients_and_stays_frozen(headwater, device, bits, zeros):
    x = random_floats(2, 3, DEPTH)
    write_product(x, bits, zeros)
    assert_runs_and_stays(headwater, x)
    assert_passes_gradients(headwater, x)
    headwater("grad", "model.onnx", "-o", "grad.onnx")
    assert [output.name for output in onnx.load("grad.onnx").graph.output] == ["y", "bias_grad"]


@pytest.mark.parametrize("kind", [0, 1], ids=["fp4", "nf4"])
def test_a_product_in_a_format_of_bitsandbytes(headwater, device, kind):
    """The blocks run across rows, and the last is short."""
    x = random_floats(2, 3, DEPTH)
    inputs = dict(x="x", b=random_bytes(DEPTH * WIDTH // 2), scales=random_floats(8))
    write_node("MatMulBnb4", inputs, x, K=DEPTH, N=WIDTH, block_size=32, quant_type=kind, training_mode=0)
    assert_runs_and_stays(headwater, x)
    assert_passes_gradients(headwater, x)
    headwater.refuses("grad", "model.onnx", "-o", "frozen.onnx", saying=["no parameter"])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_a_lookup(headwater, device, bits, has_zeros):
    x = np.array([[0, 5], [-1, 2]])
    inputs = dict(table=random_bytes(WIDTH, 4 * BLOCK * bits // 8), x="x", scales=random_floats(WIDTH, 4))
    inputs["zeros"] = random_bytes(WIDTH, 4 * bits // 8) if has_zeros else None
    write_node("GatherBlockQuantized", inputs, x, bits=bits, block_size=BLOCK)
    assert_runs_and_stays(headwater, x)


@pytest.mark.parametrize(("attributes", "cause"), [({"block_size": 24}, "block size is 24"), ({"N": 7}, "cannot take")])
def test_sizes_that_do_not_fit_are_refused(headwater, attributes, cause):
    write_product(random_floats(2, DEPTH), **attributes)
    headwater.refuses("optimize", "model.onnx", "-o", "out.onnx", saying=["MatMulNBits", cause])
