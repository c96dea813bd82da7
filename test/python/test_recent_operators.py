"""The ops and attributes of opsets 27 to 29, which the pinned onnx has no tests for, against PyTorch."""

import check_cases
import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from torch.nn import functional

HEADER = '<ir_version: 13, opset_import: ["" : 29]>'
SIZES = {"n": 2, "t": 5}


def causal_conv(x, w, b, past):
    joined = torch.cat([past, x], 2)
    return functional.silu(torch.conv1d(joined, w, b, dilation=2, groups=3)).sum() + joined[..., -4:]


def linear_attention(q, k, v, past, decay, beta):
    """Two key heads of width 3 serve four value heads of width 2. Gives the outputs, and every state's sum."""
    q, k = (x.unflatten(2, (2, 3)).repeat_interleave(2, 2) for x in (q, k))
    state, outputs = past, []
    for t in range(q.shape[1]):
        state = state * decay[:, t, :, None, None].exp()
        change = beta[:, t, :, None] * (v[:, t].unflatten(1, (4, 2)) - torch.einsum("bhkv,bhk->bhv", state, k[:, t]))
        state = state + k[:, t, :, :, None] * change[:, :, None]
        outputs.append(
            torch.einsum("bhkv,bhk->bhv", state, q[:, t]).flatten(1) / 3**0.5 + state.sum((1, 2, 3))[:, None]
        )
    return torch.stack(outputs, 1)


# The inputs, the nodes that give y, and the same as a function. Integer inputs are 0, 1 or 2.
MODELS = {
    "expm1": ("float[n, 3] x", "y = Expm1 (x)", torch.expm1),
    "log1p": ("float[n, 3] x", "a = Abs (x) y = Log1p (a)", lambda x: x.abs().log1p()),
    "swiglu": (
        "float[n, 3] a, float[n, 3] b",
        "y = SwiGLU <alpha = 2.0> (a, b)",
        lambda a, b: a * (2 * a).sigmoid() * b,
    ),
    "geglu": (
        "float[n, 3] a, float[n, 3] b",
        'y = GeGLU <approximate = "tanh"> (a, b)',
        lambda a, b: functional.gelu(a, approximate="tanh") * b,
    ),
    "logcumsumexp": ("float[n, 7] x", "y = LogCumSumExp <axis = 1> (x)", lambda x: x.logcumsumexp(1)),
    "gemm_of_a_vector": ("float[3] a, float[3, 4] b", "y = Gemm <transA = 1> (a, b)", lambda a, b: a @ b),
    "gemm_of_a_batch": (
        "float[n, 3, t] a, float[4, 3] b, float[4] c",
        "y = Gemm <transA = 1, transB = 1> (a, b, c)",
        lambda a, b, c: a.mT @ b.T + c,
    ),
    "grouped_product": (
        "float[t, 4] x, float[3, 6, 4] w, int64[t, 2] groups, float[3, 6] b",
        "y = GroupedMatMul <transB = 1> (x, w, groups, b)",
        lambda x, w, groups, b: torch.einsum("tk,tsnk->tsn", x, w[groups]) + b[groups],
    ),
    "scatter_of_means": (
        "float[3, 4] x, int64[t, 4] i, float[t, 4] u",
        'y = ScatterElements <reduction = "mean"> (x, i, u)',
        lambda x, i, u: x.scatter_reduce(0, i, u, "mean"),
    ),
    "space_to_depth": (
        "float[n, 3, 4, 6] x",
        'y = SpaceToDepth <blocksize = 2, mode = "CRD"> (x)',
        lambda x: functional.pixel_unshuffle(x, 2),
    ),
    "hamming_window": (
        "float[6] x",
        """s = Size (x) w = HammingWindow (s) v = HammingWindow <alpha = 0.7, beta = 0.3> (s)
        p = Mul (w, v) y = Mul (x, p)""",
        lambda x: x * torch.hamming_window(6) * torch.hamming_window(6, True, 0.7, 0.3),
    ),
    "norm_with_epsilon": (
        "float[n, 4] x",
        "y = MeanVarianceNormalization <axes = [1], epsilon = 0.5> (x)",
        lambda x: (x - x.mean(1, True)) / (x.std(1, correction=0, keepdim=True) + 0.5),
    ),
    "pad_that_cuts_past_the_data": (
        "float[3] x",
        "p = Constant <value_ints = [-4, 2]> () c = Constant <value_float = 7.0> () z = Pad (x, p, c) y = Mul (x, z)",
        lambda x: 7 * x,
    ),
    "causal_conv": (
        "float[n, 3, t] x, float[3, 1, 3] w, float[3] b, float[n, 3, 4] past",
        """out, state = CausalConvWithState <dilation = 2, activation = "silu"> (x, w, b, past)
        total = ReduceSum (out) y = Add (total, state)""",
        causal_conv,
    ),
    "linear_attention": (
        "float[n, t, 6] q, float[n, t, 6] k, float[n, t, 8] v, float[n, 4, 3, 2] past, float[n, t, 4] decay, "
        "float[n, t, 4] beta",
        """out, last, states = LinearAttention <q_num_heads = 2, kv_num_heads = 2, v_num_heads = 4>
            (q, k, v, past, decay, beta)
        axes = Constant <value_ints = [2, 3, 4]> () end = Constant <value_ints = [2]> ()
        sums = ReduceSum <keepdims = 0> (states, axes) column = Unsqueeze (sums, end) y = Add (out, column)""",
        linear_attention,
    ),
}


def write_model(inputs, nodes):
    model = onnx.parser.parse_model(f"{HEADER} m ({inputs}) => (float[] y) {{ {nodes} }}")
    onnx.save(model, "model.onnx")
    return model


@pytest.mark.parametrize("name", MODELS)
def test_values_and_gradients_match_pytorch(headwater, device, name):
    signature, nodes, function = MODELS[name]
    torch.manual_seed(0)
    tensors = {}
    for value in write_model(signature, nodes).graph.input:
        shape = [dim.dim_value or SIZES[dim.dim_param] for dim in value.type.tensor_type.shape.dim]
        is_float = value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
        tensors[value.name] = (torch.randn(shape) / 2).requires_grad_() if is_float else torch.randint(3, shape)
    y = function(*tensors.values())
    y_grad = torch.randn_like(y)
    y.backward(y_grad)
    gradients = {key: tensor.grad.numpy() for key, tensor in tensors.items() if tensor.requires_grad}
    inputs = {key: tensor.detach().numpy() for key, tensor in tensors.items()}

    expected = {"y": y.detach().numpy()}
    check_cases.compare("run", headwater.run("model.onnx", inputs), expected)
    headwater("grad", "model.onnx", *(f"--wrt={key}" for key in gradients), "-o", "grad.onnx")
    expected |= {f"{key}_grad": gradient for key, gradient in gradients.items()}
    check_cases.compare("grad", headwater.run("grad.onnx", inputs | {"y_grad": y_grad.numpy()}), expected)


@pytest.mark.parametrize(("op", "function"), [("Expm1", np.expm1), ("Log1p", np.log1p)])
def test_small_and_special_values_survive(headwater, device, op, function):
    x = np.array([1e-30, -1e-8, 3e-7, -1e-4, 0.5, -0.999, -1, -2, 80, 1e30, np.inf, -np.inf, np.nan], np.float32)
    write_model("float[n] x", f"y = {op} (x)")
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(headwater.run("model.onnx", {"x": x})["y"], function(x), rtol=1e-6)


@pytest.mark.parametrize(
    ("node", "function", "x"),
    [
        ("Expm1 (x)", torch.exp, [-20, -1e-9, 0, 0.7, 100]),
        ("Log1p (x)", torch.log1p, [-1, -1e-9, 0, 0.7, 1e30]),
        ("LogCumSumExp (x)", lambda x: x.logcumsumexp(0), [1, -np.inf, -np.inf, -np.inf, 2]),
    ],
)
def test_gradients_at_the_edges(headwater, node, function, x):
    write_model("float[5] x", f"y = {node}")
    headwater("grad", "model.onnx", "--wrt", "x", "-o", "grad.onnx")
    tensor = torch.tensor(x, requires_grad=True)
    function(tensor).sum().backward()
    actual = headwater.run("grad.onnx", {"x": np.float32(x), "y_grad": np.ones(5, np.float32)})["x_grad"]
    np.testing.assert_allclose(actual, tensor.grad.numpy(), rtol=1e-5)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("order", [1, -1])
def test_equal_sizes_may_have_different_names(headwater, name, order):
    signature, nodes, _ = MODELS[name]
    model = write_model(signature, nodes)
    values = list(model.graph.input)[::order]
    for number, value in enumerate(values):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param += str(number)
    model.graph.CopyFrom(onnx.helper.make_graph(model.graph.node, "m", values, model.graph.output))
    onnx.save(model, "model.onnx")
    headwater("grad", "model.onnx", "--wrt", values[0 if order == 1 else -1].name, "-o", "grad.onnx")
    assert len(onnx.load("grad.onnx").graph.output) == 2


def test_a_mean_of_integers_rounds_down(headwater, device):
    nodes = 'm = ScatterND <reduction = "mean"> (x, i, u) y = Cast <to = 1> (m)'
    write_model("int8[3] x, int64[3, 1] i, int8[3] u", nodes)
    inputs = {"x": np.int8([-3, 120, 9]), "i": np.int64([[0], [1], [1]]), "u": np.int8([-4, 127, 127])}
    np.testing.assert_array_equal(headwater.run("model.onnx", inputs)["y"], [-4, 124, 9])


def test_heads_that_do_not_fit_are_refused(headwater):
    nodes = 'y, state = LinearAttention <q_num_heads = 3, kv_num_heads = 2, update_rule = "linear"> (x, x, x)'
    write_model("float[n, t, 6] x", nodes)
    headwater.refuses("optimize", "model.onnx", "-o", "out.onnx", saying=["3 query heads", "2 key heads"])


def pack(codes, radix, size, word):
    """One row, in Python's integers."""
    width = (radix**size - 1).bit_length()
    total = sum(int(code) * radix ** (i % size) << i // size * width for i, code in enumerate(codes))
    bits = -(-len(codes) // size) * width
    return [total >> start & 2**word - 1 for start in range(0, bits, word)]


@pytest.mark.parametrize(("radix", "size"), [(8, 1), (256, 1), (3, 5), (7, 22)])
@pytest.mark.parametrize("word", [8, 32])
def test_codes_are_packed_and_come_back(headwater, device, radix, size, word):
    form = f"bits = {radix.bit_length() - 1}" if size == 1 else f"radix = {radix}, group_size = {size}"
    text = f"""{HEADER} m (uint8[t, 2] x, int64 count) => (uint{word}[?, 2] words, uint8[?, 2] y) {{
        words = Pack <axis = 0, output_type = {2 if word == 8 else 12}, {form}> (x)
        y = Unpack <axis = -2, {form}> (words, count)
    }}"""
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
    x = np.random.default_rng(0).integers(radix, size=(47, 2), dtype=np.uint8)
    headwater("optimize", "model.onnx", "-o", "optimized.onnx")
    actual = headwater.run("optimized.onnx", {"x": x, "count": np.int64(47)})
    assert actual["words"].T.tolist() == [pack(row, radix, size, word) for row in x.T]
    np.testing.assert_array_equal(actual["y"], x, strict=True)


@pytest.mark.parametrize(
    ("form", "cause"),
    [("bits = 9", "from 1 to 8"), ("bits = 2, radix = 4", "either"), ("radix = 3, group_size = 40", "overflows")],
)
def test_codes_that_cannot_be_are_refused(headwater, form, cause):
    write_model("uint8[n] x", f"words = Pack <{form}> (x) y = Cast <to = 1> (words)")
    headwater.refuses("optimize", "model.onnx", "-o", "out.onnx", saying=["Pack", cause])
