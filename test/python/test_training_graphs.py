"""Graphs that other tools have differentiated or fused."""

import check_cases
import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
import pytest
from small_models import random_floats

HEADER = '<ir_version: 10, opset_import: ["" : 20, "com.microsoft" : 1, "ai.onnx.preview.training" : 1]>'


def write(text):
    onnx.save(onnx.parser.parse_model(HEADER + text), "model.onnx")
    return "model.onnx"


def evaluate(path, inputs):
    session = check_cases.session(onnx.load(path))
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs)))


def test_gradient_nodes_become_standard_ones(headwater, device):
    """By an input, again by that, by an inner tensor, and at a point that is not the graph's own."""
    model = write("""m (float[n] x, float[n] w, float[n] p) => (float[n] dx, float[n] ddx, float[n] dh, float[n] dp) {
        h = Mul (x, w)
        s = Sin (h)
        y = ReduceSum <keepdims = 0> (s)
        dx = ai.onnx.preview.training.Gradient <xs = ["x"], zs = ["w"], y = "y"> (x, w)
        ddx = ai.onnx.preview.training.Gradient <xs = ["x"], zs = ["w"], y = "dx"> (x, w)
        dh = ai.onnx.preview.training.Gradient <xs = ["h"], y = "y"> (h)
        unused, dp = ai.onnx.preview.training.Gradient <xs = ["w", "x"], y = "y"> (p, p)
    }""")
    x, w, p = random_floats(3, 5)
    inputs = {"x": x, "w": w, "p": p}
    expected = {"dx": w * np.cos(x * w), "ddx": -w * w * np.sin(x * w), "dh": np.cos(x * w), "dp": p * np.cos(p * p)}
    check_cases.compare("run", headwater.run(model, inputs), expected)
    headwater("optimize", model, "-o", "optimized.onnx")
    check_cases.compare("optimize", evaluate("optimized.onnx", inputs), expected)


@pytest.mark.parametrize(
    ("attributes", "saying"),
    [('xs = ["x"], y = "z"', "`y` is 'z'"), ('xs = ["x", "y"], y = "y"', "name 2"), ('xs = ["x"], y = "dx"', "nested")],
)
def test_a_malformed_gradient_node_is_refused(headwater, attributes, saying):
    node = f"dx = ai.onnx.preview.training.Gradient <{attributes}> (x)"
    model = write(f"m (float[2] x) => (float[2] dx) {{ y = Exp (x) {node} }}")
    headwater.refuses("optimize", model, "-o", "out.onnx", saying=[saying])


def test_an_accumulator_runs_and_is_written_back(headwater):
    model = write("""m (float[3] buffer, float[3] x, bool[1] reset) => (bool[1] flag, float[3] sum) {
        flag, sum = com.microsoft.InPlaceAccumulatorV2 (buffer, x, reset)
    }""")
    buffer, x = random_floats(2, 3)
    for reset, expected in [(False, buffer + x), (True, x)]:
        outputs = headwater.run(model, {"buffer": buffer, "x": x, "reset": np.array([reset])})
        np.testing.assert_array_equal(outputs["sum"], expected)
    headwater("optimize", model, "-o", "optimized.onnx")
    assert [node.op_type for node in onnx.load("optimized.onnx").graph.node] == ["InPlaceAccumulatorV2"]


def test_a_graph_that_onnxruntime_has_differentiated(headwater, ort_api):
    model = write("""m (float[4, 2, 9, 9] x, float[3, 2, 2, 2] k, float[3] scale, float[3] shift, float[1, 8, 9] w,
            float[1, 8, 2] r, float[1, 6, 2] w2, float[1, 6, 2] r2, float[1, 16] b, float[1, 12] b2,
            float[1, 3, 2] h0, float[1, 3, 2] c0) => (float loss)
        <float[3] old = {1, 1, 1}, int64[3] rows = {4, 3, 9}, int64[3] steps = {4, 3, 2}> {
        maps = Conv (x, k)
        normal, mean, variance = BatchNormalization <training_mode = 1> (maps, scale, shift, old, old)
        active = LeakyRelu (normal)
        largest = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (active)
        smooth = AveragePool <kernel_shape = [2, 2]> (largest)
        tokens = Reshape (smooth, rows)
        all, h, c = LSTM <hidden_size = 2> (tokens, w, r, b, "", h0, c0)
        states = Reshape (all, steps)
        y, last = GRU <hidden_size = 2> (states, w2, r2, b2, "", h)
        bound = Exp (c)
        ratios = Div (y, bound)
        loss = ReduceSum <keepdims = 0> (ratios)
    }""")
    shapes = {value.name: value.type.tensor_type.shape.dim for value in onnx.load(model).graph.input}
    inputs = {name: random_floats(*(dim.dim_value for dim in dims), seed=len(name)) for name, dims in shapes.items()}
    np.savez("data.npz", **inputs)
    ort_api(differentiate=model, data="data.npz", by=list(inputs), graph="theirs.onnx", results="expected.npz")
    expected = dict(np.load("expected.npz"))
    assert len(expected) > 1 + len(inputs)
    check_cases.compare("run", headwater.run("theirs.onnx", inputs), expected)
    headwater("optimize", "theirs.onnx", "-o", "optimized.onnx")
    check_cases.compare("optimize", evaluate("optimized.onnx", inputs), expected)


def test_adamw_on_sequences_runs_and_is_written_back(headwater):
    import torch

    model = write("""m (float[3] w, float[3] g, float[3] m, float[3] v) => (float[3] w2, float[3] m2, float[3] v2)
        <float rate = {0.1}, int64 step = {3}, int64 first = {0}> {
        ws = SequenceConstruct (w) gs = SequenceConstruct (g) ms = SequenceConstruct (m) vs = SequenceConstruct (v)
        flag, ws2, ms2, vs2 = com.microsoft.AdamWOptimizer <weight_decay = 0.5> (rate, step, ws, gs, ms, vs)
        w2 = SequenceAt (ws2, first) m2 = SequenceAt (ms2, first) v2 = SequenceAt (vs2, first)
    }""")
    inputs = dict(zip("wgmv", abs(random_floats(4, 3))))
    w, g, m, v = map(torch.tensor, inputs.values())
    optimizer, w.grad = torch.optim.AdamW([w], lr=0.1, weight_decay=0.5), g
    optimizer.state[w] = {"step": torch.tensor(2.0), "exp_avg": m, "exp_avg_sq": v}
    optimizer.step()
    check_cases.compare("run", headwater.run(model, inputs), {"w2": w.numpy(), "m2": m.numpy(), "v2": v.numpy()})
    headwater("optimize", model, "-o", "optimized.onnx")
    assert "AdamWOptimizer" in {node.op_type for node in onnx.load("optimized.onnx").graph.node}


@pytest.mark.parametrize(
    ("rows", "past", "new", "lengths", "attributes"),
    [
        (2, 0, 4, [4, 4], "do_rotary = 1"),
        (2, 6, 1, [7, 4], "do_rotary = 1, rotary_interleaved = 1, softcap = 2.0"),
        (1, 3, 3, [6], "local_window_size = 2, scale = 0.5"),
    ],
    ids=["prompt", "next_token", "later_prompt"],
)
def test_grouped_query_attention(headwater, rows, past, new, lengths, attributes):
    model = write(f"""m (float[b, s, 96] x, float[b, 1, p, 16] k, float[b, 1, p, 16] v, int32[b] last, int32 total,
            float[9, 8] cos, float[9, 8] sin)
        => (float[b, s, 64] y, float[b, 1, t, 16] keys, float[b, 1, t, 16] values) {{
        y, keys, values = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 1, {attributes}>
            (x, "", "", k, v, last, total, cos, sin)
    }}""")
    inputs = dict(zip(["k", "v", "cos", "sin"], [*random_floats(2, rows, 1, past, 16), *random_floats(2, 9, 8)]))
    inputs |= {
        "x": random_floats(rows, new, 96),
        "last": np.int32(lengths) - 1,
        "total": np.array(past + new, np.int32),
    }
    check_cases.compare("run", headwater.run(model, inputs), evaluate(model, inputs))


FUSIBLE = """m (float[n, 1, 3, 3] x) => (float loss)
    <float[2, 1, 2, 2] k = {1, -2, 3, 1, -1, 2, 0.5, -1}, float[8, 1] w = {1, -2, 3, 1, -1, 2, 0.5, -1},
     float[1] b = {1}> {
    maps = Conv (x, k)
    active = LeakyRelu <alpha = 0.2> (maps)
    flat = Flatten (active)
    sums = Gemm <alpha = 0.1> (flat, w, b)
    y = Tanh (sums)
    loss = ReduceSum <keepdims = 0> (y)
}"""


@pytest.mark.parametrize("name", ["layers", "bert_mlm-torchscript"])
def test_what_onnxruntime_has_fused_has_the_same_gradients(headwater, zoo, name):
    if name == "layers":
        model, inputs, fusions = write(FUSIBLE), {"x": random_floats(2, 1, 3, 3)}, {"FusedConv", "FusedGemm"}
    else:
        model, inputs, fusions = zoo(name) / "model.onnx", dict(np.load(zoo(name) / "inputs.npz")), {"BiasGelu"}
    # Constant folding copies the embedding that the head transposes.
    ties = [] if name == "layers" else ["--tie", "*"]
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "fused.onnx"
    ort.InferenceSession(model, options)
    assert fusions <= {node.op_type for node in onnx.load("fused.onnx").graph.node}

    headwater("grad", model, "-o", "plain_grad.onnx")
    headwater("grad", "fused.onnx", *ties, "-o", "fused_grad.onnx")
    expected, actual = evaluate("plain_grad.onnx", inputs), evaluate("fused_grad.onnx", inputs)
    # Constant folding renames the weights that it transposes.
    shared = actual.keys() & expected.keys()
    assert len(shared) > len(expected) / 2
    check_cases.compare("grad", *({key: outputs[key] for key in shared} for outputs in (actual, expected)))
