"""What export writes runs on stock onnxruntime, in every type, and with the nodes that are quick there."""

import os
import subprocess
from pathlib import Path

import check_cases
import numpy as np
import onnx
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator
from small_models import random_floats, write_model

FLOATS = ["FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16"]
INTEGERS = [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
ANY_TYPE = [
    *(f"{op} (x, y)" for op in ("Add", "Sub", "Mul", "Div", "Max", "Min", "MatMul", "Equal", "Less", "LessOrEqual")),
    *(f"{op} (x)" for op in ("Abs", "Sign", "Transpose", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd")),
    "Where (c, x, y)",
    "CumSum (x, zero)",
    "Pad (x, pads)",
    "Expand (x, shape)",
    "Gather (x, zero)",
    "Concat <axis = 0> (x, y)",
]
FLOATS_ONLY = [
    *(f"{op} (x)" for op in ("Neg", "Exp", "Log", "Sqrt", "Tanh", "Sigmoid", "Sin", "Cos", "Atan", "Erf", "Relu")),
    *(f"{op} (x)" for op in ("Floor", "Ceil", "Round", "IsNaN", "Softmax", "LogSoftmax", "ReduceLogSumExp")),
    "Pow (x, y)",
    "Conv (image, image)",
]


def build_every_op(nodes, dtype, opset):
    """Float32 comes in and goes out, since onnxruntime's Python takes no bfloat16."""
    to = onnx.TensorProto.DataType.Value(dtype)
    body = "".join(f"r{i} = {node} o{i} = Cast <to = 1> (r{i})\n" for i, node in enumerate(nodes))
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : {opset}]>
        m (float[2, 2] a, float[2, 2] b, bool[2, 2] c) => ({", ".join(f"float[] o{i}" for i in range(len(nodes)))})
        <int64 zero = {{0}}, int64[4] pads = {{1, 0, 0, 1}}, int64[3] shape = {{2, 2, 2}}, int64[1] first = {{0}}> {{
            x = Cast <to = {to}> (a) y = Cast <to = {to}> (b) image = Unsqueeze (x, first) {body}
        }}""")


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_every_op_runs_in_every_type(headwater, dtype, opset):
    nodes = ANY_TYPE + (FLOATS_ONLY if dtype in FLOATS else [])
    inputs = {"a": np.float32([[4, 2], [3, 1]]), "b": np.float32([[2, 2], [1, 1]]), "c": np.eye(2, dtype=bool)}
    onnx.save(build_every_op(nodes, dtype, opset), "model.onnx")
    headwater("optimize", "model.onnx", "-o", "optimized.onnx")
    actual = check_cases.session(onnx.load("optimized.onnx")).run(None, inputs)
    expected = ReferenceEvaluator(build_every_op(nodes, "FLOAT", opset)).run(None, inputs)
    for node, got, want in zip(nodes, actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-2 if "FLOAT16" in dtype else 1e-5, err_msg=node, strict=True)


def test_random_graphs_run_on_onnxruntime(headwater):
    program = headwater.folder.parent / "unittests" / "PropertyTests"
    if not program.exists():
        pytest.skip("the unit tests are not built")
    settings = {"HEADWATER_KEEP_GRAPHS": str(Path("graphs").resolve()), "HEADWATER_GRAPHS": "40"}
    subprocess.run([program, "--gtest_filter=*SurviveExport*"], env=os.environ | settings, check=True)
    paths = sorted(Path("graphs").glob("*/model.onnx"))
    assert len(paths) >= 40
    for case in map(check_cases.load_case, paths):
        onnx.checker.check_model(case.model, full_check=True)
        actual = check_cases.session(case.model).run(list(case.expected), case.inputs)
        if any(node.op_type in ("Dropout", "RandomUniformLike") for node in case.model.graph.node):
            continue
        for (name, want), got in zip(case.expected.items(), actual):
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-3, err_msg=f"{case.path}: {name}")


def count_nodes(path, op_type):
    return sum(node.op_type == op_type for node in onnx.load(path).graph.node)


@pytest.mark.parametrize(("tail", "wheres"), [("MatMul (active, w)", 0), ("Sqrt (active)", 1)])
def test_a_relu_gradient_is_a_product_unless_it_must_hide_an_infinity(headwater, tail, wheres):
    text = f"""m (float[n, 3] x) => (float[n, 3] y) {{ active = Relu (x) y = {tail} }}"""
    x = random_floats(4, 3)
    headwater("grad", write_model(text, {"w": random_floats(3, 3)}), "--wrt", "x", "-o", "grad.onnx")
    assert count_nodes("grad.onnx", "Where") == wheres
    (gradient,) = check_cases.session(onnx.load("grad.onnx")).run(["x_grad"], {"x": x, "y_grad": x})
    np.testing.assert_array_equal(gradient != 0, x > 0)


@pytest.mark.parametrize(("stride", "transposed"), [(1, 0), (2, 1)])
def test_a_convolutions_gradient_is_a_convolution_unless_it_strides(headwater, stride, transposed):
    text = f"""m (float[n, 2, h, 7] x) => (float[n, 3, ?, ?] y) {{
        y = Conv <dilations = [2, 1], pads = [1, 3, 0, 1], strides = [1, {stride}]> (x, w)
    }}"""
    headwater("grad", write_model(text, {"w": random_floats(3, 2, 2, 3)}), "--wrt", "x", "-o", "grad.onnx")
    assert count_nodes("grad.onnx", "ConvTranspose") == transposed

    # The gradient of a linear map is its adjoint.
    x, forward = random_floats(2, 2, 6, 7), check_cases.session(onnx.load("model.onnx"))
    (y,) = forward.run(None, {"x": x})
    y_grad = random_floats(*y.shape)
    (x_grad,) = check_cases.session(onnx.load("grad.onnx")).run(["x_grad"], {"x": x, "y_grad": y_grad})
    assert np.vdot(x_grad, x) == pytest.approx(np.vdot(y, y_grad), rel=1e-4)


def test_a_batch_norm_and_a_max_pool_train_without_a_where(headwater):
    """Whole numbers make ties, in which the first element of a window must win."""
    import torch
    from torch.nn import functional

    text = """m (float[n, 2, 7, 6] x) => (float[n, 3, 4, 3] y) {
        normal, a, b = BatchNormalization <training_mode = 1> (x, scale, shift, mean, variance)
        active = Relu (normal)
        pooled = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (active)
        y = Conv (pooled, w)
    }"""
    weights = dict(zip(["scale", "shift", "mean", "variance"], random_floats(4, 2)), w=random_floats(3, 2, 1, 1))
    inputs = {"x": random_floats(2, 2, 7, 6).round(), "y_grad": random_floats(2, 3, 4, 3)}
    headwater("grad", write_model(text, weights), "--wrt", "x", "--wrt", "s*", "-o", "grad.onnx")
    assert count_nodes("grad.onnx", "Where") == 0

    t = {name: torch.tensor(value, requires_grad=True) for name, value in (weights | inputs).items()}
    normal = functional.batch_norm(t["x"], None, None, t["scale"], t["shift"], training=True)
    y = functional.conv2d(functional.max_pool2d(normal.relu(), 3, 2, 1), t["w"])
    y.backward(t["y_grad"])
    expected = {"y": y.detach().numpy()} | {f"{name}_grad": t[name].grad.numpy() for name in ("x", "scale", "shift")}
    actual = check_cases.session(onnx.load("grad.onnx")).run(list(expected), inputs)
    check_cases.compare("grad", dict(zip(expected, actual)), expected)


@pytest.mark.parametrize("window, stride, pad", [(2, 2, 0), (3, 2, 1), (3, 3, 1), (5, 2, 2), (4, 3, 0), (2, 3, 0)])
@pytest.mark.parametrize("channels, taps", [(3, 3), (6, 3), (6, 1)])
def test_the_gradients_of_a_convolution_and_a_max_pool(headwater, window, stride, pad, channels, taps):
    import torch
    from torch.nn import functional

    text = f"""m (float[n, {channels}, 21, 18] x) => (float[n, 4, ?, ?] y) {{
        z = Conv <strides = [1, {min(taps, 2)}], pads = [{taps // 2}, 0, {taps // 2}, 0]> (x, w)
        y = MaxPool <kernel_shape = [{window}, {window}], strides = [{stride}, {stride}], pads = {4 * [pad]}> (z)
    }}"""
    x, w = random_floats(2, channels, 21, 18), random_floats(4, channels, taps, taps, seed=1)
    headwater("grad", write_model(text, {"w": w}), "-o", "grad.onnx")
    weight = torch.tensor(w, requires_grad=True)
    z = functional.conv2d(torch.tensor(x), weight, None, (1, min(taps, 2)), (taps // 2, 0))
    y = functional.max_pool2d(z, window, stride, pad)
    y_grad = random_floats(*y.shape)
    y.backward(torch.tensor(y_grad))
    (actual,) = check_cases.session(onnx.load("grad.onnx")).run(["w_grad"], {"x": x, "y_grad": y_grad})
    check_cases.compare("grad", {"w_grad": actual}, {"w_grad": weight.grad.numpy()})


@pytest.mark.parametrize("size", [(9,), (7, 6), (18, 21), (4, 5, 3)], ids=str)
@pytest.mark.parametrize("channels", [5, 40])
@pytest.mark.parametrize(
    "taps, stride, pad, dilation", [(1, 1, 0, 1), (1, 2, 0, 1), (1, 2, 1, 1), (3, 1, 1, 1), (3, 1, 0, 1), (2, 2, 2, 2)]
)
def test_each_way_to_a_kernels_gradient(headwater, size, channels, taps, stride, pad, dilation):
    import torch

    rank, axes = len(size), ", ".join("hwd"[: len(size)])
    settings = f"strides = {rank * [stride]}, pads = {2 * rank * [pad]}, dilations = {rank * [dilation]}"
    x, w = random_floats(3, channels, *size), random_floats(48, channels, *rank * [taps], seed=1)
    weight = torch.tensor(w, requires_grad=True)
    y = getattr(torch, f"conv{rank}d")(torch.tensor(x), weight, None, stride, pad, dilation)
    y_grad = random_floats(*y.shape)
    y.backward(torch.tensor(y_grad))
    for lengths in axes, ", ".join(map(str, size)):
        signature = f"(float[n, {channels}, {lengths}] x) => (float[n, 48{rank * ', ?'}] y)"
        model = write_model(f"m {signature} {{ y = Conv <{settings}> (x, w) }}", {"w": w})
        headwater("grad", model, "-o", "grad.onnx")
        expected = {"y": y.detach().numpy(), "w_grad": weight.grad.numpy()}
        actual = check_cases.session(onnx.load("grad.onnx")).run(list(expected), {"x": x, "y_grad": y_grad})
        check_cases.compare("grad", dict(zip(expected, actual)), expected)
        by_winograd = (rank, channels, taps) == (2, 40, 3)
        assert count_nodes("grad.onnx", "Conv") == (not by_winograd)


@pytest.mark.parametrize("centre", [0, 50])
@pytest.mark.parametrize("side", [20, 24])
def test_a_batch_norms_gradient_takes_two_nodes_and_bears_a_large_mean(headwater, centre, side):
    import torch

    text = f"""m (float[n, 4, {side}, {side}] x) => (float[n, 4, {side}, {side}] y) {{
        y, a, b = BatchNormalization <training_mode = 1> (x, scale, shift, mean, variance)
    }}"""
    weights = dict(zip(["scale", "shift", "mean", "variance"], random_floats(4, 4)))
    inputs = {"x": random_floats(8, 4, side, side) + centre, "y_grad": random_floats(8, 4, side, side, seed=1)}
    headwater("grad", write_model(text, weights), "--wrt", "x", "--wrt", "s*", "-o", "grad.onnx")
    assert count_nodes("grad.onnx", "BatchNormalization") == 2
    assert count_nodes("grad.onnx", "MatMul") == (side == 24)

    t = {name: torch.tensor(value).double().requires_grad_() for name, value in (weights | inputs).items()}
    torch.nn.functional.batch_norm(t["x"], None, None, t["scale"], t["shift"], training=True).backward(t["y_grad"])
    expected = {f"{name}_grad": t[name].grad.float().numpy() for name in ("x", "scale", "shift")}
    actual = check_cases.session(onnx.load("grad.onnx")).run(list(expected), inputs)
    check_cases.compare("grad", dict(zip(expected, actual)), expected)


def check_against_pytorch(function, weights, inputs):
    """Checks y and the gradients in grad.onnx, where `function` computes y from all but y_grad."""
    import torch

    t = {name: torch.tensor(value).double().requires_grad_() for name, value in (weights | inputs).items()}
    y_grad = t.pop("y_grad")
    y = function(**t)
    y.backward(y_grad)
    expected = {"y": y.detach().float().numpy()} | {f"{name}_grad": v.grad.float().numpy() for name, v in t.items()}
    actual = check_cases.session(onnx.load("grad.onnx")).run(list(expected), inputs)
    check_cases.compare("grad", dict(zip(expected, actual)), expected)


@pytest.mark.parametrize("rows", [0, 5])
@pytest.mark.parametrize("widths", [(128, 128), (128, 160), (16, 16)], ids=str)
@pytest.mark.parametrize("as_gemm", [False, True])
def test_a_gated_product_is_cut_at_its_weight(headwater, rows, widths, as_gemm):
    import torch

    whole, half = sum(widths), widths[0]
    lead, shape = ("n", (rows,)) if as_gemm else ("n, 3", (rows, 3))
    text = f"""m (float[{lead}, 8] x) => (float[{lead}, {half}] y) {{
        {"h = Gemm <transB = 1> (x, w, b)" if as_gemm else "p = MatMul (x, w) h = Add (p, b)"}
        sizes = Constant <value_ints = {list(widths)}> ()
        gate, rest = Split <axis = -1> (h, sizes)
        s = Sigmoid (gate)
        active = Mul (gate, s)
        last = Constant <value_ints = [-1]> ()
        total = ReduceSum (rest, last)
        y = Mul (active, total)
    }}"""
    weights = {"w": random_floats(*((whole, 8) if as_gemm else (8, whole))), "b": random_floats(whole, seed=1)}
    model = write_model(text, weights)
    headwater("grad", model, "--wrt", "x", "--wrt", "w", "--wrt", "b", "-o", "grad.onnx")
    graph = onnx.load("grad.onnx").graph
    shapes = [value.type.tensor_type.shape.dim for value in graph.value_info]
    has_whole_rows = any(len(s) > 1 and s[0].dim_param and s[-1].dim_value == whole for s in shapes)
    assert has_whole_rows == (half < 128)

    def gated(x, w, b):
        gate, rest = (x @ (w.T if as_gemm else w) + b).split(widths, -1)
        return torch.nn.functional.silu(gate) * rest.sum(-1, keepdim=True)

    inputs = {"x": random_floats(*shape, 8, seed=2), "y_grad": random_floats(*shape, half, seed=3)}
    check_against_pytorch(gated, weights, inputs)
    headwater("optimize", model, "-o", "optimized.onnx")
    assert count_nodes("optimized.onnx", "MatMul") + count_nodes("optimized.onnx", "Gemm") == 1


@pytest.mark.parametrize("rows", [0, 5])
def test_a_norms_gradient_multiplies_long_rows_as_vectors(headwater, rows):
    import torch

    text = "m (float[n, 3, 512] x) => (float[n, 3, 512] y) { y = LayerNormalization (x, w) }"
    weights = {"w": random_floats(512)}
    headwater("grad", write_model(text, weights), "--wrt", "x", "--wrt", "w", "-o", "grad.onnx")
    assert count_nodes("grad.onnx", "MatMul") == 1
    inputs = {"x": random_floats(rows, 3, 512, seed=1), "y_grad": random_floats(rows, 3, 512, seed=2)}
    check_against_pytorch(lambda x, w: torch.nn.functional.layer_norm(x, [512], w), weights, inputs)


@pytest.mark.parametrize("ratio", [0.0, 0.5])
def test_attentions_gradient_sums_over_a_head_and_not_over_the_keys(headwater, ratio):
    """A softmax ignores a shift of a whole row. So under any mask, the gradient of each row adds up to zero."""
    text = f"""m (float[n, 3, 5, 40] scores, float[n, 3, 40, 2] values) => (float[n, 5, 3, 2] y) {{
        ratio = Constant <value = float {{{ratio}}}> ()
        training = Constant <value = bool {{1}}> ()
        weights = Softmax (scores)
        kept = Dropout (weights, ratio, training)
        heads = MatMul (kept, values)
        y = Transpose <perm = [0, 2, 1, 3]> (heads)
    }}"""
    headwater("grad", write_model(text), "--wrt", "scores", "-o", "grad.onnx")
    graph = onnx.shape_inference.infer_shapes(onnx.load("grad.onnx")).graph
    lengths = {value.name: value.type.tensor_type.shape.dim[-1:] for value in graph.value_info}
    assert [lengths[node.input[0]][0].dim_value for node in graph.node if node.op_type == "ReduceSum"] == [2]

    shapes = {"scores": (4, 3, 5, 40), "values": (4, 3, 40, 2), "y_grad": (4, 5, 3, 2)}
    inputs = {name: random_floats(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    (gradient,) = check_cases.session(onnx.load("grad.onnx")).run(["scores_grad"], inputs)
    assert np.abs(gradient).sum(-1).min() > 1e-2
    np.testing.assert_allclose(gradient.sum(-1), 0, atol=1e-6)


def test_upsampling_and_slices_with_steps_keep_their_elements(headwater):
    text = """m (float[n, 40, 30] x) => (float[n, 40, 90] thrice, float[n, 40, 14] even, float[n, 40, 9] third) {
        scales = Constant <value = float[3] {1, 1, 3}> ()
        last = Constant <value = int64[1] {2}> ()
        step = Constant <value = int64[1] {3}> ()
        four = Constant <value = int64[1] {4}> ()
        end = Constant <value = int64[1] {30}> ()
        scaled = Mul (x, w)
        thrice = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> (scaled, , scales)
        even = Slice (x, last, end, last, last)
        third = Slice (x, four, end, last, step)
    }"""
    headwater("grad", write_model(text, {"w": np.ones(30, np.float32)}), "--of", "thrice", "-o", "grad.onnx")
    x = random_floats(2, 40, 30)
    session = check_cases.session(onnx.load("grad.onnx"))
    actual = session.run(["thrice", "even", "third"], {"x": x, "thrice_grad": random_floats(2, 40, 90)})
    for value, expected in zip(actual, [x.repeat(3, 2), x[..., 2::2], x[..., 4::3]], strict=True):
        np.testing.assert_array_equal(value, expected)


def test_a_max_pool_in_a_training_graph_keeps_what_is_not_finite(headwater):
    text = "m (float[1, 1, 8] x) => (float[1, 1, 4] y) { y = MaxPool <kernel_shape = [2], strides = [2]> (x) }"
    headwater("grad", write_model(text, {}), "--wrt", "x", "-o", "grad.onnx")
    x = np.float32([[[-np.inf, 1, -np.inf, -np.inf, np.nan, 2, 3, np.nan]]])
    (y,) = check_cases.session(onnx.load("grad.onnx")).run(["y"], {"x": x, "y_grad": np.ones((1, 1, 4), np.float32)})
    np.testing.assert_array_equal(y.ravel(), [1, -np.inf, np.nan, np.nan])


@pytest.mark.parametrize("length", [2, 7])
def test_the_gradient_of_an_empty_slice_can_be_read_again(headwater, length):
    """Of two elements, x[::3][1:] takes none, and would start beyond the end."""
    text = """m (float[n] x) => (float loss)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[1] three = {3}, int64[1] end = {1000}> {
        thirds = Slice (x, zero, end, zero, three)
        rest = Slice (thirds, one, end)
        loss = ReduceSumSquare <keepdims = 0> (rest)
    }"""
    headwater("grad", write_model(text, {}), "--wrt", "x", "-o", "grad.onnx")
    x, expected = random_floats(length), np.zeros(length, np.float32)
    expected[3::3] = 2 * x[3::3]
    np.testing.assert_array_equal(headwater.run("grad.onnx", {"x": x})["x_grad"], expected)
