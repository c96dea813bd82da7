"""Weights that a file keeps in its subgraphs train as those of the main graph do."""

import check_cases
import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from small_models import random_floats, write_model

SGD = ["--optimizer", "sgd", "--clip-norm", 0, "--lr", 0.5, "--steps", 1]
WEIGHTS = [random_floats(3, 3, seed=seed) for seed in range(3)]

# Both branches call their weight `w`, and a loop in the second has one more.
BRANCHES = """model (float[n, 3] x, bool[1] first) => (float loss) {
    y = If (first) <then_branch = a () => (float[n, 3] p) { p = MatMul (x, w) },
        else_branch = b () => (float[n, 3] q) {
            two = Constant <value = int64 {2}> ()
            q = Loop (two, "", x) <body = c (int64 i, bool go, float[n, 3] h) => (bool on, float[n, 3] next) {
                on = Identity (go) once = MatMul (h, w) twice = MatMul (once, v) next = Tanh (twice)
            }>
        }>
    waves = Sin (y)
    loss = ReduceSum <keepdims = 0> (waves)
}"""


def get_subgraphs(graph):
    inner = [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
    return inner + [nested for subgraph in inner for nested in get_subgraphs(subgraph)]


def write_branches(weights, in_nodes, path="model.onnx"):
    model = onnx.load(write_model(BRANCHES))
    for graph, name, value in zip(get_subgraphs(model.graph), "wwv", weights, strict=True):
        tensor = numpy_helper.from_array(value, name)
        if in_nodes:
            graph.node.insert(0, helper.make_node("Constant", [], [name], value=tensor))
        else:
            graph.initializer.append(tensor)
    onnx.save(model, path)
    return model


def evaluate(model, inputs):
    session = check_cases.session(model)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs)))


def get_gradients(inputs):
    weights = [torch.tensor(value, requires_grad=True) for value in WEIGHTS]
    x = torch.tensor(inputs["x"])
    for _ in range(0 if inputs["first"] else 2):
        x = (x @ weights[1] @ weights[2]).tanh()
    loss = (x @ weights[0] if inputs["first"] else x).sin().sum()
    return [value.numpy() for value in torch.autograd.grad(loss, weights, materialize_grads=True)]


every_form = pytest.mark.parametrize("in_nodes", [False, True])
every_branch = pytest.mark.parametrize("first", [True, False])


@every_form
@every_branch
def test_gradients_and_optimize(headwater, in_nodes, first):
    model, inputs = write_branches(WEIGHTS, in_nodes), {"x": random_floats(2, 3), "first": np.array([first])}
    expected = evaluate(model, inputs)
    for command in ("optimize", "grad"):
        headwater(command, "model.onnx", "-o", f"{command}.onnx")
        onnx.checker.check_model(f"{command}.onnx", full_check=True)
    check_cases.compare("optimize", evaluate(onnx.load("optimize.onnx"), inputs), expected)
    expected |= dict(zip(["w.1_grad", "w.2_grad", "v_grad"], get_gradients(inputs)))
    check_cases.compare("grad", evaluate(onnx.load("grad.onnx"), inputs), expected)


@every_form
@every_branch
def test_training_writes_them_back_where_they_were(headwater, device, in_nodes, first):
    write_branches(WEIGHTS, in_nodes)
    inputs = {"x": random_floats(1, 3), "first": np.array([first])}
    headwater.train("model.onnx", inputs, *SGD)
    trained, found = onnx.load("trained.onnx"), []
    for graph in get_subgraphs(trained.graph):
        found.append(numpy_helper.to_array(graph.node[0].attribute[0].t if in_nodes else graph.initializer[0]))
    np.testing.assert_allclose(found, np.array(WEIGHTS) - 0.5 * np.array(get_gradients(inputs)), atol=1e-5)
    assert trained.graph == write_branches(found, in_nodes).graph


@pytest.mark.parametrize("place", ["main", "branch"])
def test_scales_and_statistics_that_a_branch_reads_are_not_trained(headwater, place):
    text = """model (float[n, 2, 3] x, bool[1] first) => (float loss) {
        y = If (first) <else_branch = b () => (float[n, 2, 6] q) { q = Concat <axis = 2> (x, x) },
            then_branch = a () => (float[n, 2, 6] p) {
                normal = BatchNormalization (x, gain, shift, mean, variance) p = Resize (normal, "", scales)
            }>
        waves = Sin (y)
        loss = ReduceSum <keepdims = 0> (waves)
    }"""
    values = dict(gain=[0.7, 1.3], shift=[0.1, 0.2], mean=[0.3, -0.2], variance=[0.8, 1.9], scales=[1, 1, 2])
    model = onnx.load(write_model(text))
    owner = model.graph if place == "main" else get_subgraphs(model.graph)[1]
    owner.initializer.extend(numpy_helper.from_array(np.float32(value), name) for name, value in values.items())
    onnx.save(model, "model.onnx")
    headwater("grad", "model.onnx", "-o", "grad.onnx")
    inputs = {"x": random_floats(2, 2, 3), "first": np.array([True])}
    actual = evaluate(onnx.load("grad.onnx"), inputs)
    assert actual.keys() == {"loss", "gain_grad", "shift_grad"}
    check_cases.compare("grad", actual, evaluate(model, inputs))


def write_branch(nodes, initializers, ir_version=8):
    """`nodes` make `p` of `h`, which the main graph makes with a weight in a Constant node."""
    text = f"""model (float[n, 3] x, bool[1] first) => (float loss) {{
        w = Constant <value = float[3] {{0.31872, -1.20417, 0.77215}}> () h = Mul (x, w)
        y = If (first) <then_branch = a () => (float[?, 3] p) {{ {nodes} }},
            else_branch = b () => (float[?, 3] q) {{ q = Identity (h) }}>
        waves = Sin (y)
        loss = ReduceSum <keepdims = 0> (waves)
    }}"""
    model = onnx.load(write_model(text))
    model.ir_version, branch = ir_version, get_subgraphs(model.graph)[0]
    for name, value in initializers.items():
        branch.initializer.append(numpy_helper.from_array(np.float32(value), name))
        if ir_version < 4:
            branch.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, np.shape(value)))
    onnx.save(model, "model.onnx")
    return model


V, ROW = WEIGHTS[0], WEIGHTS[1][0]
# The branch, its initializers, flags, and what is trained beside `w`.
ROLES = {
    "round_number": ("a = MatMul (h, v) p = Div (a, six)", {"v": V, "six": [6]}, [], {"v"}),
    "round_number_on_request": ("p = Div (h, six)", {"six": [6]}, ["--parameter", "six"], {"six"}),
    "gate": ("a = Sigmoid (g) p = Mul (h, a)", {"g": 0.3}, [], {"g"}),
    "scalar": ("p = Mul (h, g)", {"g": 0.371234}, [], set()),
    "limit": ('p = Clip (h, "", high)', {"high": [0.371234]}, [], set()),
    "output": ("", {"p": V}, [], {"p.1"}),
    "standardized": ("a = Sub (x, m) b = Div (a, s) p = MatMul (b, v)", {"m": ROW, "s": ROW**2, "v": V}, [], {"v"}),
}


@pytest.mark.parametrize("ir_version", [3, 8])
@pytest.mark.parametrize("name", ROLES)
def test_what_is_trained(headwater, name, ir_version):
    nodes, initializers, flags, trained = ROLES[name]
    model, inputs = write_branch(nodes, initializers), {"x": random_floats(2, 3), "first": np.array([True])}
    write_branch(nodes, initializers, ir_version)
    headwater("grad", "model.onnx", "-o", "grad.onnx", *flags)
    actual = evaluate(onnx.load("grad.onnx"), inputs)
    assert actual.keys() == {"loss", "w_grad", *(f"{weight}_grad" for weight in trained)}
    check_cases.compare("grad", actual, evaluate(model, inputs))
