"""Branches and loops that only the data decides, against onnxruntime and finite differences."""

import check_cases
import numpy as np
import onnx
import onnx.parser
import pytest
from programs import read_weights
from slopes import assert_slopes

# `x` is [n, m, 3] and `w` is a weight of [3, 3]. Each model computes `y` from them.
SIZES = [(2, 5), (1, 1), (3, 2), (4, 7)]
CONSTANTS = """bool yes = {1}, int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 forty = {40},
    int64[1] first = {0}, int64[1] second = {1}, int64[1] rest = {-1}, double limit = {20}, double nought = {0}"""
START = "shape = Shape (x) m = Gather (shape, one) start = Gather <axis = 1> (x, zero)"
STEP = "mixed = MatMul (h, w) sum = Add (mixed, row) next = Tanh (sum)"
TRIP = f"row = Gather <axis = 1> (x, i) {STEP} go = Identity (c)"
HEAD = "(int64 i, bool c, double[?, 3] h)"
GROW = "mixed = MatMul (h, w) bent = Sin (mixed) more = Add (h, h) next = Add (more, bent)"
IS_SMALL = "size = ReduceL1 <keepdims = 0> (next) go = Less (size, limit)"
IS_NEGATIVE = "total = ReduceSum <keepdims = 0> (x) c = Less (total, nought)"
# The steps up to that with the greatest sum.
PREFIX = """across = Constant <value_ints = [0, 2]> () sums = ReduceSum <keepdims = 0> (x, across) peak = ArgMax (sums)
    end = Add (peak, one) prefix = Slice (x, first, end, second)"""

MODELS = {
    "scan_both_ways": f"""
        last, rows = Scan <num_scan_inputs = 2, scan_input_axes = [1, -2], scan_input_directions = [0, 1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = b (double[?, 3] h, double[?, 3] row, double[?, 3] back) => (double[?, 3] next, double[?, 3] out) {{
                {STEP} out = Mul (next, back)
            }}> (start, x, x)
        wide = Unsqueeze (last, second) y = Add (rows, wide)""",
    "scan_of_a_length_from_the_data": f"""
        {PREFIX}
        last, rows = Scan <num_scan_inputs = 2, scan_input_axes = [1, 1], scan_input_directions = [0, 1],
            body = b (double[?, 3] h, double[?, 3] row, double[?, 3] back) => (double[?, 3] next, double[?, 3] out) {{
                {STEP} ratio = Div (next, back) out = Tanh (ratio)
            }}> (start, prefix, prefix)
        y = Add (rows, last)""",
    "loop_over_an_axis": f"""
        y = Loop (m, yes, start) <body = b {HEAD} => (bool go, double[?, 3] next) {{ {TRIP} }}>""",
    "loop_that_may_make_no_trip": f"""
        count = Sub (m, one)
        last, rows = Loop (count, "", start) <body = b {HEAD} => (bool go, double[?, 3] next, double[?, 3] out) {{
            {TRIP} out = Sin (next)
        }}>
        wide = Unsqueeze (last, first) y = Concat <axis = 0> (rows, wide)""",
    "loop_without_a_bound": f"""
        y = Loop ("", yes, start) <body = b {HEAD} => (bool go, double[?, 3] next) {{ {GROW} {IS_SMALL} }}>""",
    "loop_that_stacks_until_it_stops": f"""
        last, y = Loop (forty, yes, start) <body = b {HEAD} => (bool go, double[?, 3] next, double[?, 3] out) {{
            {GROW} {IS_SMALL} out = Cos (next)
        }}>""",
    "loop_that_indexes_until_it_stops": f"""
        y = Loop ("", yes, start) <body = b {HEAD} => (bool go, double[?, 3] next) {{
            row = Gather <axis = 1> (x, i) {STEP} after = Add (i, one) size = ReduceL1 <keepdims = 0> (next)
            isInside = Less (after, m) isSmall = Less (size, limit) go = And (isInside, isSmall)
        }}>""",
    "loop_over_strides": f"""
        size = Size (x) places = Range (zero, size, m) count = Size (places) flat = Reshape (x, rest)
        y = Loop (count, yes, start) <body = b {HEAD} => (bool go, double[?, 3] next) {{
            place = Gather (places, i) row = Gather (flat, place) {STEP} go = Identity (c)
        }}>""",
    "loop_over_sequences": f"""
        rows = SplitToSequence <axis = 1, keepdims = 0> (x, one) count = SequenceLength (rows)
        none = SequenceEmpty <dtype = 11> ()
        last, all = Loop (count, yes, start, none) <
            body = b (int64 i, bool c, double[?, 3] h, seq(double[?, 3]) s)
                => (bool go, double[?, 3] next, seq(double[?, 3]) t) {{
                row = SequenceAt (rows, i) {STEP} go = Identity (c) t = SequenceInsert (s, next)
            }}>
        y = ConcatFromSequence <axis = 1, new_axis = 1> (all)""",
    "loop_in_a_loop": f"""
        y = Loop (m, yes, start) <body = outer (int64 j, bool d, double[?, 3] g) => (bool on, double[?, 3] f) {{
            on = Identity (d) count = Add (j, one)
            f = Loop (count, yes, g) <body = b {HEAD} => (bool go, double[?, 3] next) {{ {TRIP} }}>
        }}>""",
    "branches_of_two_shapes": f"""
        {IS_NEGATIVE}
        y = If (c) <then_branch = a () => (double[?, ?, 3] p) {{ p = MatMul (x, w) }},
            else_branch = b () => (double[?, ?, 3] q) {{ r = MatMul (x, w) q = Concat <axis = 1> (r, x) }}>""",
    "branch_that_fits_one_shape": """
        c = Equal (m, two)
        y = If (c) <else_branch = b () => (double[?, ?, 3] q) { q = MatMul (x, w) },
            then_branch = a () => (double[?, ?, 3] p) {
                pair = Constant <value = int64[3] {-1, 1, 6}> () flat = Reshape (x, pair)
                left, right = Split <axis = 2, num_outputs = 2> (flat) both = Mul (left, right)
                square = Constant <value = double[2, 2] {1, 2, 3, 4}> () swapped = MatMul (square, x)
                sum = Add (both, swapped) p = MatMul (sum, w)
            }>""",
    "lstm_with_lengths": """
        size = Constant <value = int64[3] {2, 4, 1}> () three = Unsqueeze (w, first) tiled = Tile (three, size)
        weights = Cast <to = 1> (tiled) input = Cast <to = 1> (x) n = Gather (shape, zero)
        rows = Range (zero, m, one) turns = Mod (rows, n) counts = Sub (n, turns) lengths = Cast <to = 6> (counts)
        all, h, c = LSTM <hidden_size = 3, direction = "bidirectional"> (input, weights, weights, "", lengths)
        sum = Sum (all, h, c) y = Cast <to = 11> (sum)""",
    "rnn_of_a_length_from_the_data": f"""
        {PREFIX} steps = Transpose <perm = [1, 0, 2]> (prefix) input = Cast <to = 1> (steps)
        three = Unsqueeze (w, first) weights = Cast <to = 1> (three)
        all, h = RNN <hidden_size = 3, direction = "reverse"> (input, weights, weights)
        sum = Add (all, h) y = Cast <to = 11> (sum)""",
}
IN_FLOAT32 = {"lstm_with_lengths", "rnn_of_a_length_from_the_data"}

every_model = pytest.mark.parametrize("name", MODELS)


def write_model(name):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 18]>
        model (double[n, m, 3] x) => (double loss) <{CONSTANTS}> {{
            {START} {MODELS[name]} waves = Sin (y) loss = ReduceSum <keepdims = 0> (waves)
        }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(make_x((1, 3))[0] / 2, "w"))
    onnx.save(model, "model.onnx")
    return model


def make_x(sizes):
    return np.random.default_rng(sizes).standard_normal((*sizes, 3))


def evaluate(model, inputs):
    """`inputs` may replace initializers."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in model.graph.initializer:
        if tensor.name in inputs:
            tensor.CopyFrom(onnx.numpy_helper.from_array(inputs[tensor.name], tensor.name))
    session = check_cases.session(model)
    values = session.run(None, {value.name: inputs[value.name] for value in session.get_inputs()})
    return dict(zip((value.name for value in model.graph.output), values))


def assert_gradients(name, model, x, gradients):
    dtype = np.float32 if name in IN_FLOAT32 else np.float64
    inputs = {"x": x, "w": read_weights("model.onnx")["w"]}
    assert_slopes(
        {key: value.astype(dtype) for key, value in gradients.items()},
        lambda moved: evaluate(model, {key: value.astype(float) for key, value in moved.items()})["loss"],
        {key: value.astype(dtype) for key, value in inputs.items()},
    )


@every_model
def test_one_exported_graph_serves_all_data(headwater, name):
    model = write_model(name)
    for command, *flags in (["optimize"], ["grad", "--wrt", "x", "--wrt", "w", "--check"]):
        headwater(command, "model.onnx", *flags, "-o", f"{command}.onnx")
        onnx.checker.check_model(f"{command}.onnx", full_check=True)
    for x in map(make_x, SIZES):
        expected, actual = evaluate(model, {"x": x}), evaluate(onnx.load("grad.onnx"), {"x": x})
        check_cases.compare("optimize", evaluate(onnx.load("optimize.onnx"), {"x": x}), expected)
        check_cases.compare("grad", actual, expected)
        assert_gradients(name, model, x, {"x": actual["x_grad"], "w": actual["w_grad"]})


@every_model
def test_run_and_train(headwater, device, name):
    model, x = write_model(name), make_x(SIZES[2])
    check_cases.compare("run", headwater.run("model.onnx", {"x": x}), evaluate(model, {"x": x}))
    result = headwater.train("model.onnx", {"x": x}, "--optimizer", "sgd", "--clip-norm", 0, "--lr", 1, "--steps", 1)
    assert_gradients(name, model, x, {"w": read_weights("model.onnx")["w"] - result.weights["w"]})


@pytest.mark.parametrize("name", ["scan_both_ways", "loop_that_may_make_no_trip", "loop_without_a_bound"])
def test_gradient_of_a_loops_gradient(headwater, name):
    write_model(name)
    headwater("grad", "model.onnx", "--wrt", "x", "-o", "first.onnx")
    headwater("grad", "first.onnx", "--of", "x_grad", "--wrt", "w", "-o", "second.onnx")
    first, w = onnx.load("first.onnx"), read_weights("model.onnx")["w"]
    for x in map(make_x, SIZES[:2]):
        inputs = {"x": x, "x_grad_grad": np.cos(x)}
        gradient = evaluate(onnx.load("second.onnx"), inputs)["w_grad"]
        assert_slopes(
            {"w": gradient}, lambda v: np.sum(evaluate(first, v)["x_grad"] * v["x_grad_grad"]), inputs | {"w": w}
        )
        check_cases.compare("run", headwater.run("second.onnx", inputs), {"w_grad": gradient})


def test_dropout_in_a_loop_drops_the_same_elements_in_both_passes(headwater):
    text = """<ir_version: 10, opset_import: ["" : 18]>
    model (float[n, 64] x) => (float loss, float[n, 64] y) <float half = {0.5}, bool yes = {1}> {
        y = Scan <num_scan_inputs = 1, body = b (float[64] row) => (float[64] out) {
            out = Dropout (row, half, yes)
        }> (x)
        loss = ReduceSum <keepdims = 0> (y)
    }"""
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
    headwater("grad", "model.onnx", "--wrt", "x", "-o", "grad.onnx")
    outputs = evaluate(onnx.load("grad.onnx"), {"x": np.ones((3, 64), np.float32)})
    np.testing.assert_array_equal(outputs["x_grad"], outputs["y"])
    assert len(np.unique(outputs["y"], axis=0)) == 3


def test_training_refuses_more_trips_than_it_unrolled(headwater):
    write_model("loop_without_a_bound")
    np.savez("data.npz", x=np.full((2, 1, 3), 1e-200))
    arguments = ["model.onnx", "--data", "data.npz", "-o", "trained.onnx"]
    headwater.refuses("train", *arguments, saying=["(Loop)", "the count of its trips", "at most"])


def test_a_loop_over_the_rows_leaves_out_the_short_batch(headwater):
    text = """<ir_version: 9, opset_import: ["": 17]>
    model (float[n] x) => (float loss) <float[1] w = {2}> {
        y = Scan <num_scan_inputs = 1, body = body (float row) => (float[1] scaled) { scaled = Mul (row, w) }> (x)
        loss = ReduceSum <keepdims = 0> (y)
    }"""
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
    flags = ["--batch-size", 3, "--epochs", 2, "--no-shuffle", "--lr", 0]
    result = headwater.train("model.onnx", {"x": np.arange(8, dtype=np.float32)}, *flags)
    assert result.column("loss") == [6, 24] * 2
    assert "each epoch leaves out 2 of the rows" in result.stderr


def peaking_at(*steps):
    x = make_x((len(steps), 300))
    x[range(len(steps)), steps] = 10
    return x


def test_the_first_batch_makes_room_for_twice_its_steps(headwater):
    model, flags = write_model("scan_of_a_length_from_the_data"), ["--batch-size", 1, "--no-shuffle", "--lr", 0]
    x = peaking_at(69, 139, 0).astype(np.float32)  # Not the model's type.
    losses = headwater.train("model.onnx", {"x": x}, *flags).column("loss")
    np.testing.assert_allclose(
        losses, [evaluate(model, {"x": row[None]})["loss"] for row in x.astype(float)], rtol=1e-6
    )

    np.savez("data.npz", x=peaking_at(69, 140))
    arguments = ["model.onnx", "--data", "data.npz", "-o", "longer.onnx", *flags]
    headwater.refuses("train", *arguments, saying=["(Scan)", "the count of its steps", "at most 140"])
