"""The ops that only ONNX Runtime defines: against its kernels, or against PyTorch where it has none for a CPU."""

import check_cases
import numpy as np
import onnx
import pytest
import torch
from onnxruntime_ops import BACKWARD, FORWARD


def write(graph):
    onnx.save(graph.load(), "model.onnx")
    return graph.make_inputs()


def evaluate(model, inputs):
    session = check_cases.session(model)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs)))


def ask_oracle(graph, inputs):
    if graph.formula:
        return graph.formula(*map(torch.tensor, inputs.values())).numpy()
    return evaluate(graph.load(), inputs)["y"]


@pytest.mark.parametrize("name", FORWARD)
def test_values(headwater, device, name):
    inputs = write(FORWARD[name])
    expected = {"y": ask_oracle(FORWARD[name], inputs)}
    check_cases.compare("run", headwater.run("model.onnx", inputs), expected)
    headwater("optimize", "model.onnx", "-o", "optimized.onnx")
    check_cases.compare("optimize", headwater.run("optimized.onnx", inputs), expected)


@pytest.mark.parametrize("name", FORWARD)
def test_the_gradient_is_standard_and_follows_the_oracles_slope(headwater, name):
    graph, rng, step = FORWARD[name], np.random.default_rng(1), 1e-3
    inputs = write(graph)
    direction = {key: rng.normal(size=x.shape) for key, x in inputs.items() if x.dtype.kind == "f"}
    ahead, behind = (
        ask_oracle(graph, inputs | {key: np.float32(inputs[key] + size * along) for key, along in direction.items()})
        for size in (step, -step)
    )
    y_grad = rng.standard_normal(ahead.shape, np.float32)
    headwater("grad", "model.onnx", *(f"--wrt={key}" for key in direction), "-o", "grad.onnx")
    model = onnx.load("grad.onnx")
    assert not any(node.domain for node in model.graph.node)
    gradients = evaluate(model, inputs | {"y_grad": y_grad})
    slope = sum(np.vdot(gradients[f"{key}_grad"], along) for key, along in direction.items())
    terms = np.float64(y_grad) * (ahead - behind) / (2 * step)
    assert slope == pytest.approx(terms.sum(), abs=2e-3 * np.linalg.norm(terms))


@pytest.mark.parametrize("name", BACKWARD)
def test_a_gradient_op_runs_and_becomes_standard(headwater, device, name):
    graph = BACKWARD[name]
    inputs = write(graph)
    tensors = {key: torch.tensor(x, requires_grad=x.dtype.kind == "f") for key, x in inputs.items()}
    seeds = [tensors.pop(key) for key in inputs if key.startswith("dy")]
    torch.autograd.backward(graph.formula(*tensors.values()), seeds)
    expected = {output.name: tensors[output.name[1:]].grad.numpy() for output in graph.load().graph.output}
    check_cases.compare("run", headwater.run("model.onnx", inputs), expected)
    headwater("optimize", "model.onnx", "-o", "optimized.onnx")
    check_cases.compare("optimize", evaluate(onnx.load("optimized.onnx"), inputs), expected)


@pytest.mark.parametrize(
    ("name", "attribute", "value", "cause"),
    [
        ("grouped_query_prompt", "from_a_later_release", 0, "'from_a_later_release' is not known"),
        ("product_and_gelu", "from_a_later_release", 1, "'from_a_later_release' is not known"),
        ("grouped_query_prompt", "sliding_window_cache", 1, "slides"),
        ("grouped_query_prompt", "k_quant_type", "PER_TENSOR", "quantized"),
        ("grouped_query_prompt", "local_window_size", 0, "window is empty"),
        ("causal_convolution", "channels_last", 1, "channels_last"),
        ("lstm", "direction", "reverse", "plain LSTM"),
    ],
)
def test_an_attribute_that_would_be_ignored_leaves_the_node_opaque(headwater, name, attribute, value, cause):
    graph = (FORWARD | BACKWARD)[name]
    model = graph.load()
    node = model.graph.node[-1]
    kept = [given for given in node.attribute if given.name != attribute]
    node.ClearField("attribute")
    node.attribute.extend([*kept, onnx.helper.make_attribute(attribute, value)])
    onnx.save(model, "model.onnx")
    np.savez("inputs.npz", **graph.make_inputs())
    headwater.refuses("run", "model.onnx", "--inputs", "inputs.npz", "-o", "out.npz", saying=[node.op_type, cause])
    headwater("optimize", "model.onnx", "-o", "optimized.onnx")
    assert node.attribute in [written.attribute for written in onnx.load("optimized.onnx").graph.node]


@pytest.mark.parametrize("name", ["average_pool_0", "max_pool_0"])
@pytest.mark.parametrize(("height", "cause"), [({"dim_param": "height"}, "image"), ({"dim_value": 9}, "must be 5")])
def test_a_pools_gradient_needs_the_size_of_its_image(headwater, name, height, cause):
    model = BACKWARD[name].load()
    model.graph.output[0].type.tensor_type.shape.dim[2].CopyFrom(onnx.TensorShapeProto.Dimension(**height))
    onnx.save(model, "model.onnx")
    np.savez("inputs.npz", **BACKWARD[name].make_inputs())
    headwater.refuses("run", "model.onnx", "--inputs", "inputs.npz", "-o", "out.npz", saying=["PoolGrad", cause])


@pytest.mark.parametrize("name", BACKWARD)
def test_an_input_of_unknown_rank_leaves_a_gradient_op_opaque(headwater, name):
    for position, value in enumerate(BACKWARD[name].load().graph.input):
        model = BACKWARD[name].load()
        node = model.graph.node[-1]
        if value.name not in node.input:
            continue
        model.graph.input[position].type.tensor_type.ClearField("shape")
        onnx.save(model, "model.onnx")
        headwater("optimize", "model.onnx", "-o", "optimized.onnx")
        assert node.op_type in {written.op_type for written in onnx.load("optimized.onnx").graph.node}
