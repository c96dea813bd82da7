"""What ONNX's own tests leave out: dynamic shapes, rare attributes and ONNX Runtime's ops, against onnxruntime."""

import check_cases
import numpy as np
import onnx
import onnx.parser
import pytest

HEADER = '<ir_version: 10, opset_import: ["" : 20, "com.microsoft" : 1]>'
SIZES = [{"n": 3, "m": 5, "k": 5}, {"n": 1, "m": 2, "k": 1}, {"n": 2, "m": 9, "k": 9}]

# The inputs and initializers of each model, and its nodes. The output is `y`, and integer inputs are 1 or 2.
MODELS = {
    "broadcast_from_one_or_all": ("(float[n, m] a, float[k] b)", "", "y = Mul (a, b)"),
    "batched_product_from_one_or_all": ("(float[m, n, 2] a, float[k, 2, 3] b)", "", "y = MatMul (a, b)"),
    "slice_past_both_ends": (
        "(float[n, m] x)",
        "int64[2] s = {-2, 7}, int64[2] e = {9223372036854775807, -4}, int64[2] a = {0, 1}, int64[2] d = {1, -2}",
        "y = Slice (x, s, e, a, d)",
    ),
    "slice_from_the_data": (
        "(float[n, m] x, int64[1] k)",
        "int64[1] e = {100}, int64[1] a = {1}",
        "s = Neg (k) y = Slice (x, s, e, a)",
    ),
    "reshape_from_the_data": (
        "(float[n, m, 2] x, int64[1] k)",
        "int64[1] zero = {0}, int64[1] rest = {-1}",
        "s = Concat <axis = 0> (zero, k, rest) y = Reshape (x, s)",
    ),
    "pad_to_a_multiple": (
        "(float[m] x)",
        "int64[1] four = {4}, int64[1] zero = {0}",
        "s = Shape (x) t = Neg (s) r = Mod (t, four) p = Concat <axis = 0> (zero, r) y = Pad (x, p)",
    ),
    "pad_that_cuts": ("(float[n, m] x)", "int64[4] p = {1, -1, 0, 2}", 'y = Pad <mode = "edge"> (x, p)'),
    "range_backward": (
        "(float[m] x)",
        "int64 end = {-1}, int64 step = {-2}",
        "s = Size (x) r = Range (s, end, step) y = Cast <to = 1> (r)",
    ),
    "mask_selects_rows": (
        "(float[m, 2] x, float[m] key)",
        "float zero = {0}",
        "c = Less (key, zero) i = NonZero (c) t = Transpose (i) y = GatherND (x, t)",
    ),
    "pools_that_round_up": (
        "(float[n, 2, m] x)",
        "",
        """a = MaxPool <kernel_shape = [3], strides = [2], pads = [1, 1], ceil_mode = 1> (x)
        b = AveragePool <kernel_shape = [3], strides = [2], pads = [1, 1], ceil_mode = 1> (x) y = Add (a, b)""",
    ),
    "conv_with_same_pads": (
        "(float[n, 2, m] x, float[4, 1, 2] w)",
        "",
        'y = Conv <auto_pad = "SAME_LOWER", strides = [2], group = 2> (x, w)',
    ),
    "resize_by_a_fraction": (
        "(float[n, 1, m, 4] x)",
        "float[4] s = {1, 1, 1.5, 0.75}",
        'y = Resize <mode = "linear"> (x, "", s)',
    ),
    "resize_by_a_fraction_with_aligned_corners": (
        "(float[n, 1, m, 5] x)",
        "float[4] s = {1, 1, 1.5, 0.5}",
        'y = Resize <mode = "linear", coordinate_transformation_mode = "align_corners"> (x, "", s)',
    ),
    "unpool_to_an_odd_size": (
        "(float[n, 2, m, 5] x)",
        "",
        """p, i = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x) s = Shape (x)
        y = MaxUnpool <kernel_shape = [2, 2], strides = [2, 2]> (p, i, s)""",
    ),
    "pool_that_rounds_up_without_padding": (
        "(float[n, 1, m, 7] x)",
        "",
        'y = MaxPool <kernel_shape = [2, 3], strides = [2, 3], auto_pad = "VALID", ceil_mode = 1> (x)',
    ),
    "transposed_kernel_shorter_than_its_stride": (
        "(float[n, 2, m] x, float[2, 3, 2] w)",
        "",
        'y = ConvTranspose <strides = [3], auto_pad = "SAME_UPPER"> (x, w)',
    ),
    "slice_back_to_the_largest_integer": (
        "(float[n, m] x)",
        "int64[1] back = {-1}, int64[1] end = {9223372036854775807}",
        "y = Slice (x, back, end, back, back)",
    ),
    "resize_to_another_tensor": (
        "(float[1, 1, n, 4] x, float[1, 1, m, 8] like)",
        "",
        "s = Shape (like) "
        'y = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> (x, "", "", s)',
    ),
    "lstm_both_ways_with_lengths": (
        "(float[3, n, 2] x, float[2, 12, 2] w, float[2, 12, 3] r, float[2, 24] b, int32[n] l, float[2, 9] p)",
        "",
        """all, h, c = LSTM <hidden_size = 3, direction = "bidirectional", clip = 1.5> (x, w, r, b, l, "", "", p)
        y = Sum (all, h, c)""",
    ),
    "gru_backward_in_time": (
        "(float[3, n, 2] x, float[1, 9, 2] w, float[1, 9, 3] r, float[1, 18] b, float[1, n, 3] h)",
        "",
        'y = GRU <hidden_size = 3, direction = "reverse", linear_before_reset = 1> (x, w, r, b, "", h)',
    ),
    "sequence_of_columns": (
        "(float[n, m] x)",
        "",
        "s = SplitToSequence <axis = 1> (x) y = ConcatFromSequence <axis = 0> (s)",
    ),
    "loop_that_stops_early": (
        "(float[2] x)",
        "int64 trips = {6}, bool yes = {1}, float limit = {9}",
        """y = Loop (trips, yes, x) <body = b (int64 i, bool c, float[2] v) => (bool more, float[2] next) {
            next = Add (v, v) size = ReduceL1 <keepdims = 0> (next) more = Less (size, limit)
        }>""",
    ),
    "branch_that_would_fault": (
        "(float[1] x, int64[1] i)",
        "int64[1] one = {1}",
        """c = Less (i, one) y = If (c) <
            then_branch = a () => (float[1] p) { p = Gather (x, i) }, else_branch = b () => (float[1] q) { q = Neg (x) }
        >""",
    ),
    "largest_of_each_region": (
        "(float[1, 2, 6, 7] x)",
        "float[2, 5] r = {0, 1, 0, 5, 4, 0, 2, 2, 9, 3}",
        "y = MaxRoiPool <pooled_shape = [2, 3]> (x, r)",
    ),
    "regions_with_adaptive_sampling": (
        "(float[2, 2, 6, 7] x)",
        "float[2, 4] r = {0.5, 0, 6, 4.5, 2, 2, 3, 9}, int64[2] i = {1, 0}",
        "y = RoiAlign <output_height = 2, output_width = 2> (x, r, i)",
    ),
    "fused_gelus": (
        "(float[n, m, 4] x, float[4] b)",
        "",
        "p = com.microsoft.BiasGelu (x, b) q = com.microsoft.FastGelu (p, b) y = com.microsoft.QuickGelu (q)",
    ),
    "fused_norms": (
        "(float[n, m, 4] x, float[n, m, 4] s, float[4] g, float[4] b)",
        "",
        """p, "", "", t = com.microsoft.SkipLayerNormalization (x, s, g, b, g)
        y = com.microsoft.SkipSimplifiedLayerNormalization (p, t, b, g)""",
    ),
    "fused_embedding": (
        "(int32[n, m] i, int32[n, m] s, float[3, 4] w, float[9, 4] p, float[3, 4] e, float[4] g, float[4] b)",
        "",
        "y, lengths = com.microsoft.EmbedLayerNormalization (i, s, w, p, e, g, b)",
    ),
    "fused_product": (
        "(float[3, n, 2] a, float[n, m, 3] b)",
        "",
        "y = com.microsoft.FusedMatMul <alpha = 0.5, transA = 1, transBatchA = 1, transB = 1> (a, b)",
    ),
    "fused_attention": (
        "(float[n, m, 4] x, float[4, 12] w, float[12] b, int32[n] l)",
        "",
        "y = com.microsoft.Attention <num_heads = 2, unidirectional = 1> (x, w, b, l)",
    ),
    "fused_cross_attention": (
        "(float[n, k, 4] q, float[n, m, 4] key, float[n, m, 6] v, float[14] b, float[1, 2, k, m] bias)",
        "",
        'y = com.microsoft.MultiHeadAttention <num_heads = 2> (q, key, v, b, "", bias)',
    ),
    "fused_rotation": (
        "(float[n, m, 8] x, int64[n, m] p, float[9, 2] c, float[9, 2] s)",
        "",
        "y = com.microsoft.RotaryEmbedding <interleaved = 1> (x, p, c, s)",
    ),
}


def write_model(name):
    inputs, initializers, nodes = MODELS[name]
    model = onnx.parser.parse_model(f"{HEADER} model {inputs} => (float[] y) <{initializers}> {{ {nodes} }}")
    onnx.save(model, "model.onnx")
    return model


def make_inputs(model, sizes):
    rng, inputs = np.random.default_rng(0), {}
    for value in model.graph.input:
        shape = [dim.dim_value or sizes[dim.dim_param] for dim in value.type.tensor_type.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        inputs[value.name] = (rng.normal(size=shape) if dtype.kind == "f" else rng.integers(1, 3, shape)).astype(dtype)
    return inputs


def evaluate(model, inputs):
    return {"y": check_cases.session(model).run(["y"], inputs)[0]}


@pytest.mark.parametrize("name", MODELS)
def test_run(headwater, device, name):
    model = write_model(name)
    for sizes in SIZES[:2]:
        inputs = make_inputs(model, sizes)
        check_cases.compare("run", headwater.run("model.onnx", inputs), evaluate(model, inputs))


@pytest.mark.parametrize("name", MODELS)
def test_one_optimized_graph_serves_every_size(headwater, name):
    model = write_model(name)
    headwater("optimize", "model.onnx", "-o", "optimized.onnx")
    for sizes in SIZES:
        inputs = make_inputs(model, sizes)
        check_cases.compare("optimize", evaluate(onnx.load("optimized.onnx"), inputs), evaluate(model, inputs))


# A forward node, and ONNX Runtime's node for its gradient by `x`. Only a training build of onnxruntime has those.
GRADIENTS = {
    "Relu": ("y = Relu (x)", "ReluGrad (y_grad, y)"),
    "Sigmoid": ("y = Sigmoid (x)", "SigmoidGrad (y_grad, y)"),
    "Tanh": ("y = Tanh (x)", "TanhGrad (y_grad, y)"),
    "Gelu": ("y = com.microsoft.BiasGelu (x, w)", "BiasGeluGrad_dX (y_grad, x, w)"),
    "FastGelu": ("y = com.microsoft.FastGelu (x)", "FastGeluGrad (y_grad, x)"),
    "Softmax": ("y = Softmax <axis = 0> (x)", "SoftmaxGrad_13 <axis = 0> (y_grad, y)"),
    "LogSoftmax": ("y = LogSoftmax (x)", "LogSoftmaxGrad (y_grad, y)"),
    "LayerNorm": (
        "y, mean, inverse = LayerNormalization (x, w)",
        "LayerNormalizationGrad (y_grad, x, w, mean, inverse)",
    ),
    "RmsNorm": (
        "y, inverse = SimplifiedLayerNormalization (x, w)",
        "SimplifiedLayerNormalizationGrad (y_grad, x, w, inverse)",
    ),
    "Gather": ("y = Gather (x, i) s = Shape (x)", "GatherGrad (s, i, y_grad)"),
    "Slice": ("y = Slice (x, one, end, one, two) s = Shape (x)", "SliceGrad (y_grad, s, one, end, one, two)"),
    "CrossEntropy": (
        "v = Abs (w) y, logs = SoftmaxCrossEntropyLoss <ignore_index = 2> (x, i, v)",
        "SoftmaxCrossEntropyLossGrad <ignore_index = 2> (y_grad, logs, i, v)",
    ),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradient_ops_give_the_slope_of_their_forward_op(headwater, name):
    def parse(inputs, output, nodes):
        constants = "int64[3] i = {1, 2, 1}, int64[1] one = {1}, int64[1] two = {2}, int64[1] end = {9}"
        return onnx.parser.parse_model(f"{HEADER} m ({inputs}) => (float[] {output}) <{constants}> {{ {nodes} }}")

    forward_nodes, gradient_node = GRADIENTS[name]
    forward = parse("float[3, 4] x, float[4] w", "y", forward_nodes)
    inputs, rng, step = make_inputs(forward, {}), np.random.default_rng(1), 1e-2
    y_grad = np.asarray(rng.normal(size=evaluate(forward, inputs)["y"].shape), np.float32)
    nodes = f"{forward_nodes} x_grad = com.microsoft.{gradient_node}"
    onnx.save(parse("float[3, 4] x, float[4] w, float[] y_grad", "x_grad", nodes), "model.onnx")
    actual = headwater.run("model.onnx", inputs | {"y_grad": y_grad})["x_grad"]

    def total(shift):
        return np.sum(evaluate(forward, inputs | {"x": inputs["x"] + shift})["y"] * y_grad, dtype=float)

    shifts = step * np.eye(12, dtype=np.float32).reshape(12, 3, 4)
    np.testing.assert_allclose(actual.ravel(), [(total(s) - total(-s)) / (2 * step) for s in shifts], atol=2e-3)


def parse_attention(attributes):
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 25]>
        m (float[2, 1, 3, 4] q, float[2, 1, 5, 4] k, int64[2] lengths) => (float[2, 1, 3, 4] y) {{
            y = Attention <{attributes}> (q, k, k, "", "", "", lengths)
        }}""")


@pytest.mark.parametrize(
    ("attributes", "youngest", "oldest"),
    [
        ("is_causal = 1", 0, 9),
        ("is_causal = 1, softcap = 1e3", 0, 9),
        ("left_window_size = 1, right_window_size = 2", -2, 1),
    ],
)
def test_queries_are_the_last_of_the_keys_that_are_not_padding(headwater, attributes, youngest, oldest):
    """The second row has fewer keys than queries, so under a causal mask its first query sees none."""
    import torch

    rng, lengths = np.random.default_rng(0), np.array([4, 2])
    inputs = {
        name: rng.standard_normal((2, 1, count, 4), np.float32) for name, count in dict(q=3, k=5, y_grad=3).items()
    }
    ends = lengths[:, None, None, None]
    age = (np.arange(3)[:, None] + ends - 3) - np.arange(5)
    mask = torch.tensor((youngest <= age) & (age <= oldest) & (np.arange(5) < ends))
    q, k = (torch.tensor(inputs[name], requires_grad=True) for name in "qk")
    y = torch.nn.functional.scaled_dot_product_attention(q, k, k, mask)
    y.backward(torch.tensor(inputs["y_grad"]))

    onnx.save(parse_attention(attributes), "model.onnx")
    headwater("grad", "model.onnx", "--wrt", "q", "--wrt", "k", "-o", "grad.onnx")
    expected = {"y": y.detach().numpy(), "q_grad": q.grad.numpy(), "k_grad": k.grad.numpy()}
    check_cases.compare("grad", headwater.run("grad.onnx", inputs | {"lengths": lengths}), expected)


def test_an_attribute_from_a_later_onnx_is_not_ignored(headwater):
    onnx.save(parse_attention("sinks = 2"), "model.onnx")
    headwater.refuses("grad", "model.onnx", "--wrt", "q", "-o", "grad.onnx", saying=["'sinks' is not known"])


def test_the_first_and_the_middle_bin_of_a_real_signal_are_real(headwater):
    text = "m (float[3, 20, 1] x) => (float[3, 11, 2] y) { y = DFT <onesided = 1> (x) }"
    onnx.save(onnx.parser.parse_model(HEADER + text), "model.onnx")
    x = np.random.default_rng(0).standard_normal((3, 20, 1), np.float32)
    y, expected = headwater.run("model.onnx", {"x": x})["y"], np.fft.rfft(x[..., 0])
    np.testing.assert_allclose(y[..., 0] + 1j * y[..., 1], expected, atol=1e-5)
    np.testing.assert_array_equal(y[:, [0, 10], 1], 0)
