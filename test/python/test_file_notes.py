"""What a file has lost or leaves open is said, and flags settle it."""

import check_cases
import numpy as np
import onnx
import pytest
from programs import read_weights
from small_models import classification_data, random_floats, write_classifier, write_model

TABLE = random_floats(11, 8)
TOKENS = {"ids": np.arange(6), "labels": np.arange(6)[::-1]}


def grad(headwater, model, inputs, *flags):
    """The messages, and the outputs on onnxruntime."""
    said = headwater("grad", model, "-o", "grad.onnx", *flags).stderr
    session = check_cases.session(onnx.load("grad.onnx"))
    return said, dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs)))


def write_language_model(weights, head="", path="model.onnx"):
    text = f"""model (int64[n] ids, int64[n] labels) => (float loss) {{
        hidden = Gather (table, ids)
        {head}
        logits = MatMul (hidden, head)
        loss = SoftmaxCrossEntropyLoss (logits, labels)
    }}"""
    return write_model(text, weights, path)


def write_tied():
    return write_language_model({"table": TABLE}, "head = Transpose (table)", "tied.onnx")


def write_split():
    return write_language_model({"table": TABLE, "head": TABLE.T.copy()}, path="split.onnx")


def test_a_plain_model_gets_no_message(headwater):
    assert grad(headwater, write_classifier(), classification_data())[0] == ""


def test_a_transposed_copy_is_noted_only_for_training(headwater):
    assert "equals the transpose of 'table'" in grad(headwater, write_split(), TOKENS)[0]
    assert headwater("optimize", "split.onnx", "-o", "out.onnx").stderr == ""


def test_a_matrix_that_differs_in_one_element_is_no_copy(headwater):
    other = TABLE.T.copy()
    other[5, 9] += 1
    model = write_language_model({"table": TABLE, "head": other})
    assert grad(headwater, model, TOKENS)[0] == ""
    headwater.refuses("grad", model, "--tie", "head", "-o", "out.onnx", saying=["cannot tie 'head'"])


def test_tie_trains_as_the_tied_model_does(headwater):
    expected = headwater.train(write_tied(), TOKENS, "--steps", 3, "--lr", 0.1)
    actual = headwater.train(write_split(), TOKENS, "--steps", 3, "--lr", 0.1, "--tie", "head")
    assert actual.weights.keys() == {"table"}
    np.testing.assert_allclose(actual.weights["table"], expected.weights["table"], rtol=1e-6)
    onnx.checker.check_model("trained.onnx", full_check=True)


def test_untie_trains_as_the_split_model_does(headwater):
    expected = headwater.train(write_split(), TOKENS, "--steps", 3, "--lr", 0.1).weights
    actual = headwater.train(write_tied(), TOKENS, "--steps", 3, "--lr", 0.1, "--untie", "table").weights
    np.testing.assert_allclose(actual["table"], expected["table"], atol=1e-6)
    np.testing.assert_allclose(actual["table.1"].T, expected["head"], atol=1e-6)
    onnx.checker.check_model("trained.onnx", full_check=True)


def test_weights_that_the_exporter_merged_can_be_parted(headwater):
    text = """model (float[3] x) => (float loss) {
        second = Identity (first)
        scaled = Mul (x, first)
        shifted = Add (scaled, second)
        loss = ReduceSum <keepdims = 0> (shifted)
    }"""
    model, x = write_model(text, {"first": np.ones(3, np.float32)}), random_floats(3)
    said, merged = grad(headwater, model, {"x": x})
    assert "('second'); --untie" in said
    np.testing.assert_allclose(merged["first_grad"], x + 1)
    said, parted = grad(headwater, model, {"x": x}, "--untie", "*")
    assert said == ""
    np.testing.assert_allclose([parted["first_grad"], parted["second_grad"]], [x, np.ones(3)])


def test_inert_dropout_is_noted_and_can_be_turned_on(headwater):
    text = """model (float[400] x) => (float loss) <float ratio = {0.5}> {
        scaled = Mul (x, w)
        [drop] kept = Dropout (scaled, ratio)
        loss = ReduceSum <keepdims = 0> (kept)
    }"""
    model, inputs = write_model(text, {"w": random_floats(400)}), {"x": np.ones(400, np.float32)}
    said, outputs = grad(headwater, model, inputs)
    assert "drops nothing ('drop'); --dropout" in said
    assert set(outputs["w_grad"]) == {1}
    said, outputs = grad(headwater, model, inputs, "--dropout")
    assert said == ""
    assert set(outputs["w_grad"]) == {0, 2}


CAUSAL = np.tril(np.ones((4, 4)))
ANGLES = np.arange(4)[:, None] * np.array([1, 0.01])


@pytest.mark.parametrize(
    ("op", "elements", "is_buffer"),
    [
        ("Mul", CAUSAL, True),
        ("Add", np.where(CAUSAL, 0, -np.inf), True),
        ("Add", (1 - CAUSAL) * -1e4, True),
        ("Add", np.hstack([np.sin(ANGLES), np.cos(ANGLES)]), True),
        ("Mul", np.tile(np.cos(ANGLES), 2), True),
        ("MatMul", np.eye(4), False),
        ("Add", CAUSAL, False),
        ("Mul", np.ones((4, 4)), False),
        ("Add", np.zeros((4, 4)), False),
        ("Add", np.vstack([np.zeros(4), random_floats(3, 4)]), False),
    ],
)
def test_masks_and_sinusoids_are_buffers(headwater, op, elements, is_buffer):
    text = f"""model (float[4, 4] x) => (float loss) {{
        scores = MatMul (x, w)
        masked = {op} (scores, table)
        p = Softmax (masked)
        loss = ReduceL2 <keepdims = 0> (p)
    }}"""
    model = write_model(text, {"w": random_floats(4, 4), "table": elements.astype(np.float32)})
    inputs = {"x": random_floats(4, 4, seed=1)}
    said, outputs = grad(headwater, model, inputs)
    assert ("table_grad" not in outputs, "taken for a buffer" in said) == (is_buffer, is_buffer)
    if is_buffer:
        assert grad(headwater, model, inputs, "--parameter", "table")[1].keys() == {"loss", "w_grad", "table_grad"}


RELATIVE = np.arange(5, -6, -1)[:, None] * 0.1 ** np.arange(4)
SINUSOIDS = np.stack([np.sin(RELATIVE), np.cos(RELATIVE)], -1).reshape(11, 8)
GRID = np.stack(np.meshgrid(np.arange(-1, 2), np.arange(4) / 3, indexing="ij"), -1)


@pytest.mark.parametrize(
    ("elements", "is_buffer"),
    [
        (SINUSOIDS[None], True),
        (SINUSOIDS * (np.arange(11) != 1)[:, None], True),
        (SINUSOIDS + 0.02 * random_floats(11, 8), False),
        (GRID[None], True),
        (GRID[..., ::-1], True),
        (GRID + 0.02 * random_floats(3, 4, 2), False),
        (0 * GRID, False),
    ],
    ids=["relative", "padded", "tuned", "grid", "swapped_grid", "tuned_grid", "zeros"],
)
def test_positions_that_are_projected_are_buffers(headwater, elements, is_buffer):
    text = """model (float x) => (float loss) {
        projected = MatMul (table, w) scaled = Mul (projected, x) loss = ReduceLogSumExp <keepdims = 0> (scaled)
    }"""
    model = write_model(text, {"table": elements.astype(np.float32), "w": random_floats(elements.shape[-1], 3)})
    assert ("table_grad" not in grad(headwater, model, {"x": np.array(2, np.float32)})[1]) == is_buffer


@pytest.mark.parametrize(("shape", "is_buffer"), [((1, 11), True), ((11,), False), ((1, 1), False)])
def test_a_row_that_shifts_the_logits_is_a_buffer(headwater, shape, is_buffer):
    text = """model (int64[n, m] ids) => (float loss) {
        hidden = Gather (table, ids)
        scores = MatMul (hidden, head)
        logits = Add (scores, shift)
        loss = ReduceLogSumExp <keepdims = 0> (logits)
    }"""
    model = write_model(text, {"table": TABLE, "head": random_floats(8, 11), "shift": random_floats(*shape)})
    assert ("shift_grad" not in grad(headwater, model, {"ids": np.arange(6).reshape(2, 3)})[1]) == is_buffer


@pytest.mark.parametrize(
    ("nodes", "elements", "is_buffer"),
    [
        ("logs = LogSoftmax (h) terms = Mul (logs, c)", [1, 2, 0, 3], True),
        ("p = Sigmoid (h) logs = Log (p) terms = Mul (c, logs)", [1, 2, 0, 3], True),
        ("logs = LogSoftmax (h) terms = Mul (logs, c)", [1, 2, -1, 3], False),
        ("p = Exp (h) logs = Log (p) terms = Mul (c, logs)", [1, 2, 1, 3], False),
        ("logs = LogSoftmax (h) a = Mul (logs, c) price = Log (c) terms = Add (a, price)", [1, 2, 1, 3], False),
        ("logs = LogSoftmax (h) scaled = Mul (logs, c) terms = Tanh (scaled)", [1, 2, 1, 3], False),
        ("logs = LogSoftmax (h) a = Mul (logs, c) b = Mul (c, c) terms = Sub (b, a)", [1, 2, 1, 3], False),
        ("logs = LogSoftmax (h) a = Mul (logs, c) b = ReduceSum (c) terms = Div (a, b)", [1, 2, 1, 3], True),
    ],
    ids=["classes", "positives", "signed", "no_probability", "learned_variance", "inner", "penalized", "normalized"],
)
def test_the_weights_of_a_spelled_out_loss_are_buffers(headwater, nodes, elements, is_buffer):
    text = f"""model (float[n, 4] x) => (float loss) {{
        h = MatMul (x, w) {nodes} loss = ReduceMean <keepdims = 0> (terms)
    }}"""
    model = write_model(text, {"w": random_floats(4, 4), "c": np.array(elements, np.float32)})
    assert ("c_grad" not in grad(headwater, model, {"x": random_floats(2, 4)})[1]) == is_buffer


ROOT = "sum = Add (spread, epsilon) root = Sqrt (sum)"


@pytest.mark.parametrize(
    ("nodes", "are_buffers"),
    [
        ("centered = Sub (x, mean) normal = Div (centered, spread)", True),
        (f"h = MatMul (x, w) {ROOT} centered = Sub (h, mean) normal = Div (centered, root)", True),
        (f"{ROOT} s = Div (gain, root) m = Mul (mean, s) b = Sub (gain, m) h = Mul (x, s) normal = Add (h, b)", True),
        ("h = MatMul (x, w) centered = Sub (h, mean) normal = Div (centered, spread)", False),
    ],
    ids=["input", "batch_norm", "folded_batch_norm", "learned"],
)
def test_the_statistics_of_a_spelled_out_norm_are_buffers(headwater, nodes, are_buffers):
    text = f"""model (float[n, 4] x) => (float loss) <float epsilon = {{1e-5}}> {{
        {nodes} y = MatMul (normal, w) loss = ReduceL2 <keepdims = 0> (y)
    }}"""
    weights = dict(zip(["mean", "spread", "gain"], abs(random_floats(3, 4))), w=random_floats(4, 4))
    outputs = grad(headwater, write_model(text, weights), {"x": random_floats(2, 4)})[1]
    assert {"mean_grad", "spread_grad"} & outputs.keys() == (set() if are_buffers else {"mean_grad", "spread_grad"})
    assert "gain" not in nodes or "gain_grad" in outputs


def test_a_stored_scalar_is_noted_and_can_be_trained(headwater):
    text = """model (float x) => (float loss) <float temperature = {3}> {
        two = Constant <value = float {2}> ()
        scaled = Mul (x, temperature)
        loss = Pow (scaled, two)
    }"""
    model, inputs = write_model(text), {"x": np.array(1, np.float32)}
    headwater.refuses("grad", model, "-o", "out.onnx", saying=["('temperature'); --parameter"])
    headwater.refuses("grad", model, "--parameter", "heat", "-o", "out.onnx", saying=["matches 'heat'"])
    assert grad(headwater, model, inputs, "--parameter", "temperature")[1]["temperature_grad"] == 6


def test_a_loss_attaches_to_an_inner_tensor(headwater):
    text = """model (int64[n] ids) => (float[n, 11] probabilities, int64[n] choice) {
        hidden = Gather (table, ids)
        logits = MatMul (hidden, head)
        probabilities = Softmax (logits)
        choice = ArgMax <axis = 1, keepdims = 0> (logits)
    }"""
    weights = {"table": TABLE, "head": random_floats(8, 11)}
    expected = grad(headwater, write_language_model(weights, path="whole.onnx"), TOKENS)[1]
    flags = ["--loss", "cross-entropy", "--loss-only", "--of"]
    check_cases.compare("inner", grad(headwater, write_model(text, weights), TOKENS, *flags, "logits")[1], expected)
    check_cases.compare("replaced", grad(headwater, "whole.onnx", TOKENS, *flags, "logits")[1], expected)
    assert "holds probabilities" in grad(headwater, "model.onnx", TOKENS, *flags, "probabilities")[0]

    trained = headwater.train("model.onnx", TOKENS, *flags, "logits", "--steps", 2)
    assert trained.column("loss")[0] == pytest.approx(expected["loss"], rel=1e-5)
    assert not np.array_equal(trained.weights["head"], read_weights("model.onnx")["head"])


def write_formula(numbers, in_nodes):
    """x @ w, times each of `numbers` in turn."""
    weights = {"w": TABLE} | {f"c{i}": np.float32([number]) for i, number in enumerate(numbers)}
    steps = " ".join(f"y{i + 1} = Mul (y{i}, c{i})" for i in range(len(numbers)))
    text = f"""model (float[n, 11] x) => (float loss) {{
        y0 = MatMul (x, w) {steps} loss = ReduceSum <keepdims = 0> (y{len(numbers)})
    }}"""
    model = onnx.load(write_model(text, weights))
    while in_nodes and model.graph.initializer:
        tensor = model.graph.initializer.pop()
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
    onnx.save(model, "model.onnx")
    return "model.onnx", {"x": random_floats(2, 11)}


def test_round_numbers_in_constant_nodes_are_not_trained(headwater):
    formula = write_formula([0.8437212, 3, -0.4, 1 / 6, 15**-0.5, 1e-5], in_nodes=True)
    said, outputs = grad(headwater, *formula)
    assert outputs.keys() == {"loss", "w_grad", "c0_grad"}
    assert "one round number, and is not trained ('c1' and 4 more)" in said
    assert "c2_grad" in grad(headwater, *formula, "--parameter", "c2")[1]
    assert grad(headwater, *formula, "--freeze", "c2")[1].keys() == outputs.keys()


def test_round_numbers_are_known_in_half_precision(headwater):
    model = onnx.load(write_formula([0.8437212, 0.2, 1 / 6, 1e-5], in_nodes=True)[0])
    for tensor in (node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"):
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype(np.float16)))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    onnx.save(model, "model.onnx")
    assert "is not trained ('c1' and 2 more)" in headwater("grad", "model.onnx", "-o", "grad.onnx").stderr


def test_a_round_number_in_an_initializer_is_trained_and_noted(headwater):
    said, outputs = grad(headwater, *write_formula([0.8437212, 0, 1.5], in_nodes=False))
    assert outputs.keys() == {"loss", "w_grad", "c0_grad", "c1_grad", "c2_grad"}
    assert "may belong to a formula ('c2'); --freeze" in said


@pytest.mark.parametrize(
    "nodes",
    [
        "q, scale, zero = DynamicQuantizeLinear (y)",
        "scale = Constant <value = float {0.1}> () zero = Constant <value = uint8 {9}> () "
        "q = QuantizeLinear (y, scale, zero)",
    ],
)
def test_quantized_activations_are_noted(headwater, nodes):
    text = f"""model (float[n, 11] x) => (float loss) {{
        y = MatMul (x, w) {nodes} z = DequantizeLinear (q, scale, zero)
        sum = Add (y, z) loss = ReduceSum <keepdims = 0> (sum)
    }}"""
    said = headwater("grad", write_model(text, {"w": TABLE}), "-o", "grad.onnx").stderr
    assert "QuantizeLinear rounds to integers, so no gradient passes through it" in said


def test_a_tie_reaches_the_merged_model(headwater, package):
    import headwater as hw

    session = hw.TrainingSession(write_split(), "cpu", lr=0.1, tie="*")
    session.step(TOKENS)
    session.export("tied.onnx")
    assert check_cases.session(onnx.load("tied.onnx")).run(None, TOKENS)[0] == pytest.approx(session.evaluate(TOKENS))
    session.export("weights.safetensors")
    said = headwater("merge", "split.onnx", "weights.safetensors", "-o", "split_again.onnx").stderr
    assert "'head' stays a copy of the old 'table'" in said
