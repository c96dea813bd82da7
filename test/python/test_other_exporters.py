"""Spellings from tf2onnx, jax2onnx and skl2onnx, whose files say nothing of what was trained."""

import check_cases
import numpy as np
import onnx
import pytest
import torch
from small_models import random_floats, write_model

X, W = random_floats(4, 3), random_floats(3, 3)
ZEROS = np.zeros((4, 3), np.float32)


def find_parameters(headwater, nodes, producer="", **weights):
    """The messages, and the weights with a gradient. `nodes` compute y."""
    text = f"model (float[4, 3] x) => (float loss) {{ {nodes} loss = ReduceL2 <keepdims = 0> (y) }}"
    model = onnx.load(write_model(text, {name: np.asarray(value) for name, value in weights.items()}))
    model.producer_name = producer
    onnx.save(model, "model.onnx")
    said = headwater("grad", "model.onnx", "-o", "grad.onnx").stderr
    return said, {output.name.removesuffix("_grad") for output in onnx.load("grad.onnx").graph.output} - {"loss"}


@pytest.mark.parametrize("is_learned", [False, True])
def test_the_zero_state_of_a_recurrent_layer_is_a_buffer(headwater, is_learned):
    nodes = 'steps = Unsqueeze (x, axes) y = GRU <hidden_size = 3> (steps, w, r, "", "", state)'
    weights = {"w": random_floats(1, 9, 3), "r": random_floats(1, 9, 3, seed=1), "axes": [0]}
    said, found = find_parameters(headwater, nodes, state=(X if is_learned else ZEROS)[None], **weights)
    assert ("state" in found, "taken for a buffer" in said) == (is_learned, not is_learned)


STEP = "p = MatMul (h, w) q = Add (p, b) s = Add (q, x) next = Tanh (s) same = Identity (b)"
LOOPS = {
    "loop": f"""y, kept = Loop (two, "", state, bias) <body = trip (int64 i, bool go, float[4, 3] h, float[3] b)
        => (bool again, float[4, 3] next, float[3] same) {{ again = Identity (go) {STEP} }}>""",
    "stopped": f"""yes = Equal (two, two) y, kept = Loop (two, yes, state, bias)
        <body = trip (int64 i, bool go, float[4, 3] h, float[3] b) => (bool again, float[4, 3] next, float[3] same) {{
            {STEP} top = ReduceMax <keepdims = 0> (next) again = Greater (top, top) }}>""",
    "scan": f"""y, kept = Scan (state, bias, x) <num_scan_inputs = 1,
        body = trip (float[4, 3] h, float[3] b, float[3] row) => (float[4, 3] next, float[3] same) {{ {STEP} }}>""",
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_starts_from_a_buffer_but_may_carry_a_new_bias(headwater, loop):
    assert find_parameters(headwater, LOOPS[loop], w=W, state=ZEROS, bias=ZEROS[0], two=2)[1] == {"w", "bias"}
    assert headwater.train("model.onnx", {"x": X}).weights["bias"].any()


@pytest.mark.parametrize(("shape", "parameters"), [([1, 4, 3, 1], {"w"}), ([1, 4, 1, 3], {"w", "ones", "zeros"})])
def test_a_batch_norm_with_computed_statistics(headwater, shape, parameters):
    """With a channel for each row, it is a layer norm."""
    nodes = """h = MatMul (x, w) image = Reshape (h, shape)
        mean = ReduceMean <axes = [0, 2, 3], keepdims = 0> (image)
        variance = ReduceSumSquare <axes = [0, 2, 3], keepdims = 0> (image)
        y = BatchNormalization (image, ones, zeros, mean, variance)"""
    said, found = find_parameters(headwater, nodes, w=W, shape=shape, ones=ZEROS[:, 0] + 1, zeros=ZEROS[:, 0])
    assert found == parameters
    assert "inference mode" not in said


@pytest.mark.parametrize(
    ("nodes", "shape", "fill", "is_buffer"),
    [
        ("sum = ReduceSum (h, axes) y = Div (sum, number)", (4, 1), 3, True),
        ("sum = ReduceSum (h, axes) y = Div (sum, number)", (4, 1), 2, False),
        ("y = Div (h, number)", (3,), 3, False),
        ("valid = Equal (h, h) y = Where (valid, h, number)", (4, 3), np.nan, True),
        ("y = Max (h, number)", (4, 3), 0, True),
        ("y = Max (h, number)", (1, 3), 0, False),
        ("e = Exp (h) y = Div (number, e)", (4, 3), 1, True),
        ("row = ReduceMax <axes = [0], keepdims = 0> (h) y = ScatterND (number, axes, row)", (4, 3), 0, True),
        ("y = Add (h, number)", (1, 1, 1, 1), 3, True),
        ("y = Mul (h, number)", (1, 1, 1, 1), 1 / 6, True),
        ("y = Max (h, number)", (1, 1, 1, 1), 0, True),
        ("y = Add (h, number)", (1, 1, 1, 1), 0, False),
        ("y = Mul (h, number)", (1, 1, 1, 1), 1, False),
        ("y = Mul (h, number)", (1, 1, 1, 1), 0.8437212, False),
    ],
)
def test_a_formulas_number_with_axes_is_a_buffer(headwater, nodes, shape, fill, is_buffer):
    number = np.full(shape, fill, np.float32)
    found = find_parameters(headwater, f"h = MatMul (x, w) {nodes}", w=W, axes=[1], number=number)[1]
    assert found == ({"w"} if is_buffer else {"w", "number"})


@pytest.mark.parametrize(
    ("nodes", "are_buffers"),
    [
        ("h = Sub (x, shift) normal = Mul (h, scale)", True),
        ("h = Add (shift, x) normal = Mul (scale, h)", True),
        ("h = Mul (x, scale) normal = Add (h, shift)", False),
        ("p = MatMul (x, w) h = Add (p, shift) normal = Mul (h, scale)", False),
    ],
)
def test_what_standardizes_an_input_is_a_buffer(headwater, nodes, are_buffers):
    found = find_parameters(headwater, f"{nodes} y = MatMul (normal, w)", w=W, shift=X[0], scale=X[1])[1]
    assert found == ({"w"} if are_buffers else {"w", "shift", "scale"})


@pytest.mark.parametrize(
    ("nodes", "weight"),
    [
        ("h = Add (x, weight) normal = Mul (h, other)", X[0]),
        ("mask = Less (x, other) normal = Where (mask, weight, x)", ZEROS),
        ("normal = Mul (x, weight)", np.full((1, 1, 1), 0.1, np.float32)),
    ],
)
def test_pytorch_stores_no_formulas_numbers(headwater, nodes, weight):
    for producer in ("pytorch", "tf2onnx"):
        found = find_parameters(headwater, f"{nodes} y = MatMul (normal, w)", producer, w=W, weight=weight, other=X[1])
        assert ("weight" in found[1]) == (producer == "pytorch")
        headwater("optimize", "model.onnx", "-o", "optimized.onnx")
        headwater("grad", "optimized.onnx", "-o", "again.onnx")
        outputs = {output.name for output in onnx.load("again.onnx").graph.output}
        assert ("weight_grad" in outputs) == (producer == "pytorch")


def make_waves(wave, window):
    angles = 2 * np.pi * np.arange(17)[:, None] * np.arange(32) / 32
    return wave(angles) * np.pad(window, (32 - len(window)) // 2)


def make_filters():
    edges = np.geomspace(1, 31, 14)
    return np.array([np.interp(np.arange(32), edges[start : start + 3], [0, 1, 0]) for start in range(12)])


FIXED_MATRICES = {
    "cosines": make_waves(np.cos, np.hanning(32)),
    "sines_in_a_short_window": make_waves(np.sin, np.hamming(20)) / 16,
    "both_waves": np.linalg.pinv(np.concatenate([make_waves(wave, np.ones(32)) for wave in (np.cos, np.sin)])).T,
    "filters": make_filters(),
    "filters_by_column": make_filters().T,
}
LEARNED_MATRICES = {
    "trained_cosines": FIXED_MATRICES["cosines"] + 0.01 * random_floats(17, 32),
    "trained_filters": make_filters() + 1e-3 * random_floats(12, 32),
    "a_few_cosines": np.concatenate([FIXED_MATRICES["cosines"][:5], random_floats(12, 32)]),
    "interpolation": np.array([np.interp(np.linspace(0, 11, 32), range(12), row) for row in np.eye(12)]),
    "identity": np.eye(12, 32),
    "pruned": abs(random_floats(12, 32)) * (random_floats(12, 32, seed=1) > 0.8),
}


@pytest.mark.parametrize("name", FIXED_MATRICES | LEARNED_MATRICES)
def test_a_spectrograms_matrices_are_buffers(headwater, name):
    matrix = (FIXED_MATRICES | LEARNED_MATRICES)[name].astype(np.float32)
    nodes = "h = MatMul (x, w) y = MatMul (h, matrix)"
    found = find_parameters(headwater, nodes, "pytorch", w=random_floats(3, len(matrix)), matrix=matrix)[1]
    assert ("matrix" in found) == (name in LEARNED_MATRICES)


@pytest.mark.parametrize(
    ("name", "is_buffer"),
    [("/a/Constant_output_0", True), ("/Constant_12_output_0", True), ("/Constant_a/Transpose_output_0", False)],
)
def test_a_constant_node_that_became_an_initializer_is_a_buffer(headwater, name, is_buffer):
    text = (
        "model (float[4, 3] x) => (float loss) { h = MatMul (x, w) y = Mul (h, c) loss = ReduceL2 <keepdims = 0> (y) }"
    )
    model = onnx.load(write_model(text, {"w": W, "c": random_floats(3)}))
    model.graph.node[1].input[1] = next(tensor for tensor in model.graph.initializer if tensor.name == "c").name = name
    onnx.save(model, "model.onnx")
    said = headwater("grad", "model.onnx", "-o", "grad.onnx").stderr
    assert len(onnx.load("grad.onnx").graph.output) == 3 - is_buffer and ("taken for a buffer" in said) == is_buffer


def test_zeros_that_nothing_reads_stay_a_parameter(headwater):
    assert find_parameters(headwater, "y = MatMul (x, w)", w=W, spare=ZEROS)[1] == {"w", "spare"}


def test_a_run_that_has_trained_a_buffer_is_resumed(headwater):
    text = """model (float[n, 3] x) => (float loss) {
        h = Sub (x, shift) normal = Mul (h, scale) y = MatMul (normal, w) loss = ReduceL2 <keepdims = 0> (y)
    }"""
    model = write_model(text, {"w": W, "shift": X[0], "scale": X[1]})
    expected = headwater.train(model, {"x": X}, "--steps", 4, "--parameter", "s*")
    headwater.train(model, {"x": X}, "--steps", 2, "--parameter", "s*", "--checkpoint", "run")
    actual = headwater.train(model, {"x": X}, "--steps", 4, "--checkpoint", "run", "--resume")
    check_cases.compare("weights", actual.weights, expected.weights)


def test_floats_that_only_bound_a_slice_are_buffers(headwater):
    nodes = """shape = Shape (x) floats = Cast <to = 1> (shape) most = Max (floats, bounds) ends = Cast <to = 7> (most)
        rows = Slice (table, starts, ends) y = Add (x, rows)"""
    weights = {"table": random_floats(8, 3), "bounds": np.float32([-1e9, 1e9]), "starts": [0, 0]}
    assert find_parameters(headwater, nodes, **weights)[1] == {"table"}


@pytest.mark.parametrize(("gain", "is_noted"), [(ZEROS[0] + 1, True), (X[0], False)])
def test_new_norms_that_were_stored_once_are_noted(headwater, gain, is_noted):
    said = find_parameters(headwater, "a = MatMul (x, w) b = Mul (a, gain) y = Mul (b, gain)", w=W, gain=gain)[0]
    assert ("('gain'); --untie NAME" in said) == is_noted


@pytest.mark.parametrize("number", [0.3388731, 0.044715, (2 / np.pi) ** 0.5, 32**0.5, 1 / 255, 2 * np.pi, np.log(2)])
def test_a_scalar_is_noted_if_it_looks_learned(headwater, number):
    said = find_parameters(headwater, "h = MatMul (x, w) y = Mul (h, number)", w=W, number=np.float32(number))[0]
    assert ("--parameter NAME" in said) == (number == 0.3388731)


@pytest.mark.parametrize(
    "choice", ["none = Equal (n, zero) y = Where (none, zero, q)", "some = Greater (n, zero) y = Where (some, q, zero)"]
)
def test_a_guarded_division_has_a_finite_gradient(headwater, choice):
    text = f"""model (float[4, 3] x, float[4, 3] mask) => (float loss) <float zero = {{0}}, int64[1] axes = {{1}}> {{
        h = MatMul (x, w) e = Exp (h) k = Mul (e, mask) m = Mul (x, k)
        s = ReduceSum (m, axes) n = ReduceSum (k, axes) q = Div (s, n) {choice}
        loss = ReduceSum <keepdims = 0> (y)
    }}"""
    headwater("grad", write_model(text, {"w": W}), "-o", "grad.onnx")
    mask = ZEROS + np.float32([[1], [1], [0], [1]])
    gradient = check_cases.session(onnx.load("grad.onnx")).run(["w_grad"], {"x": X, "mask": mask})[0]
    x = X[[0, 1, 3]]
    shares = np.exp(x @ W) / np.exp(x @ W).sum(1, keepdims=True)
    np.testing.assert_allclose(gradient, x.T @ (shares * (x - (shares * x).sum(1, keepdims=True))), atol=1e-5)


def test_class_weights_after_a_spelled_out_softmax_are_buffers(headwater):
    nodes = """h = MatMul (x, w) e = Exp (h) hot = Mul (e, x) top = ReduceSum (hot, axes) all = ReduceSum (e, axes)
        p = Div (top, all) logs = Log (p) each = Gather (classes, labels) terms = Mul (logs, each)
        loss = ReduceSum <keepdims = 0> (terms)"""
    text = f"model (float[4, 3] x, int64[4, 1] labels) => (float loss) {{ {nodes} }}"
    model = write_model(text, {"w": W, "classes": abs(X[0]), "axes": np.array([1])})
    assert "is not trained ('classes')" in headwater("grad", model, "-o", "grad.onnx").stderr


def write_pipeline(nodes, element="float", outputs="float[] y", **weights):
    header = '<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 1]>'
    model = onnx.parser.parse_model(f"{header} model ({element}[n, 3] x) => ({outputs}) {{ {nodes} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
    onnx.save(model, "model.onnx")
    return model


ROWS = np.float32([[1, -2, 0.5], [0, 0, 0], [-1, -3, -2], [4, 0, 2]])
FEATURES = {
    "scaler": ("Scaler <offset = [1.0, 2.0, -3.0], scale = [0.5, 0.25, 2.0]> (x)", ROWS),
    "one_scale": ("Scaler <offset = [1.5], scale = [0.5]> (x)", ROWS.astype(np.int64)),
    **{norm: (f'Normalizer <norm = "{norm}"> (x)', ROWS) for norm in ("MAX", "L1", "L2")},
    "nan": (
        "Imputer <imputed_value_floats = [7.0, 8.0, 9.0], replaced_value_float = nan> (x)",
        np.where(ROWS == 0, np.nan, ROWS),
    ),
    "missing": ("Imputer <imputed_value_floats = [7.0], replaced_value_float = -2.0> (x)", ROWS),
    "integers": ("Imputer <imputed_value_int64s = [7, 8, 9], replaced_value_int64 = -2> (x)", ROWS.astype(np.int64)),
    "binarizer": ("Binarizer <threshold = 0.5> (x)", ROWS),
    "columns": ("ArrayFeatureExtractor (x, columns)", ROWS),
}


@pytest.mark.parametrize("name", FEATURES)
def test_features_are_prepared_as_onnxruntime_does(headwater, device, name):
    node, x = FEATURES[name]
    element, output = "float" if x.dtype == np.float32 else "int64", "int64" if name == "integers" else "float"
    model = write_pipeline(f"y = ai.onnx.ml.{node}", element, f"{output}[] y", columns=np.array([[2], [0]]))
    expected = {"y": check_cases.session(model).run(None, {"x": x})[0]}
    check_cases.compare(name, headwater.run("model.onnx", {"x": x}), expected)
    headwater("optimize", "model.onnx", "-o", "out.onnx")
    check_cases.compare(name, {"y": check_cases.session(onnx.load("out.onnx")).run(None, {"x": x})[0]}, expected)


def test_a_pipeline_trains_its_network(headwater):
    nodes = f"s = ai.onnx.ml.{FEATURES['scaler'][0]} h = MatMul (s, w) p = Sigmoid (h) q = Sub (one, p)"
    write_pipeline(f"{nodes} y = Concat <axis = 1> (q, p)", w=W[:, :1].copy(), one=np.array(1, np.float32))
    data, flags = {"x": X, "labels": np.arange(4) % 2}, ["--loss", "cross-entropy", "--steps", 5]
    result = headwater.train("model.onnx", data, *flags)
    assert result.log[-1]["loss"] < result.log[0]["loss"]
    assert "holds probabilities" in result.stderr


@pytest.mark.parametrize("flags", [[], ["--loss", "mse"]])
@pytest.mark.parametrize("rest", ["y = Identity (s)", "c = Relu (s) h = MatMul (c, w) y = Relu (h)"])
def test_a_refusal_names_the_first_opaque_node(headwater, rest, flags):
    nodes = f"s = ai.onnx.ml.LinearRegressor <coefficients = [1.0, 2.0, 3.0]> (x) {rest}"
    write_pipeline(nodes, **({"w": W[:1]} if "MatMul" in rest else {}))
    headwater.refuses("grad", "model.onnx", *flags, "-o", "out.onnx", saying=["LinearRegressor"])


STATISTICS = """mean = ReduceMean <axes = [2]> (x) d = Sub (x, mean) squares = Mul (d, d)
    second = ReduceMean <axes = [2]> (squares) first = ReduceMean <axes = [2]> (d) less = Mul (first, first)
    rest = Sub (second, less) variance = Max (rest, zero) padded = Add (variance, epsilon) root = Sqrt (padded)
    inverse = Reciprocal (root) scale = Mul (inverse, gain) scaled = Mul (x, scale)"""
SCORES = """keys = Transpose <perm = [0, 2, 1]> (x) scores = MatMul (x, keys) hidden = Not (mask)
    ones = Cast <to = 1> (mask) a = Mul (ones, scores) b0 = Cast <to = 1> (hidden) b = Mul (low, b0)"""
LAYERS = {
    "norm": (
        f"{STATISTICS} moved = Mul (mean, scale) shift = Sub (gain, moved) y = Add (scaled, shift)",
        "recognize-norms",
        lambda x, mask, gain: torch.layer_norm(x, [8], gain, gain, 1e-3),
    ),
    "norm_without_bias": (
        f"{STATISTICS} moved = Mul (mean, scale) shift = Neg (moved) y = Add (shift, scaled)",
        "recognize-norms",
        lambda x, mask, gain: torch.layer_norm(x, [8], gain, None, 1e-3),
    ),
    "norm_with_negated_mean": (
        f"{STATISTICS} m = Neg (mean) moved = Mul (m, scale) shift = Add (moved, gain) y = Add (scaled, shift)",
        "recognize-norms",
        lambda x, mask, gain: torch.layer_norm(x, [8], gain, gain, 1e-3),
    ),
    "attention": (
        f"{SCORES} masked = Add (a, b) p = Softmax (masked) mixed = MatMul (p, x) y = Mul (mixed, gain)",
        "recognize-attention",
        lambda x, mask, gain: (x @ x.mT).where(mask, -1e9).softmax(2) @ x * gain,
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_layers_of_keras_are_recognized(headwater, name):
    nodes, recognizer, function = LAYERS[name]
    text = f"""model (float[n, 5, 8] x, bool[5, 5] mask) => (float loss)
        <float zero = {{0}}, float epsilon = {{1e-3}}, float low = {{-1e9}}> {{
        {nodes} loss = ReduceL2 <keepdims = 0> (y)
    }}"""
    inputs = {"x": random_floats(2, 5, 8), "mask": np.tri(5, dtype=bool)}
    model = write_model(text, {"gain": random_floats(8)})
    assert recognizer in headwater("inspect", model, "--arch", "sm_90").stdout

    x = torch.tensor(inputs["x"], requires_grad=True)
    loss = function(x, torch.tensor(inputs["mask"]), torch.tensor(random_floats(8))).norm()
    loss.backward()
    headwater("grad", model, "--wrt", "x", "-o", "grad.onnx")
    check_cases.compare(
        name, headwater.run("grad.onnx", inputs), {"loss": loss.detach().numpy(), "x_grad": x.grad.numpy()}
    )
