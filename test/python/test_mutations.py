"""Seeded damage to ONNX's node tests and ONNX Runtime's ops. A command ends with a result or with a message."""

import contextlib
import random
import subprocess

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, numpy_helper
from onnx_cases import find_cases, is_ordinary
from onnxruntime_ops import BACKWARD, FORWARD

MUTANTS_PER_SEED = 25
NUMBERS = [0, 1, 2, 3, 5, -1, -2, -7, 64, 2**31 - 1, 2**32, 2**62, 2**63 - 1, -(2**63)]
CASES = [case for case in find_cases("node") if "expanded" not in case.name]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(400 if metafunc.config.getoption("all_onnx_tests") else 2))


def change_attribute(model, node, rng):
    if onnx.defs.has(node.op_type, node.domain):
        name, declared = rng.choice(sorted(onnx.defs.get_schema(node.op_type, domain=node.domain).attributes.items()))
        attribute = next((given for given in node.attribute if given.name == name), None)
        attribute = attribute or node.attribute.add(name=name, type=declared.type.value)
    else:
        attribute = rng.choice(node.attribute)
    if attribute.type == AttributeProto.INTS:
        change_list(attribute.ints, rng)
    attribute.i, attribute.f = rng.choice(NUMBERS), rng.choice([*NUMBERS, 0.3, np.nan, np.inf])


def change_list(numbers, rng):
    position = rng.randint(0, len(numbers))
    numbers[position : position + rng.randint(0, 1)] = rng.sample(NUMBERS, rng.choice([0, 1, 1]))


def change_constant(model, node, rng):
    tensor = rng.choice(model.graph.initializer)
    array = numpy_helper.to_array(tensor)
    numbers = array.ravel().tolist()
    change_list(numbers, rng)
    changed = np.array(numbers).astype(array.dtype)
    tensor.CopyFrom(
        numpy_helper.from_array(changed.reshape(array.shape) if changed.size == array.size else changed, tensor.name)
    )


def change_axis(model, node, rng):
    dim = rng.choice(rng.choice(model.graph.input).type.tensor_type.shape.dim)
    if rng.random() < 0.5:
        dim.dim_param = rng.choice("nm")
    else:
        dim.dim_value = rng.choice(NUMBERS)


def change_rank(model, node, rng):
    dims = rng.choice(model.graph.input).type.tensor_type.shape.dim
    if rng.random() < 0.5:
        dims.add(dim_value=2)
    else:
        dims.pop()


def change_type(model, node, rng):
    rng.choice(model.graph.input).type.tensor_type.elem_type = rng.randrange(18)


def change_wiring(model, node, rng):
    names, position = rng.choice([node.input, node.input, node.output]), rng.randint(0, len(node.input))
    names[position : position + rng.randint(0, 1)] = rng.sample(["", "new", *node.input], rng.randint(0, 1))


def change_op(model, node, rng):
    node.op_type = rng.choice(sorted({schema.name for schema in onnx.defs.get_all_schemas()}))


def change_opset(model, node, rng):
    model.opset_import[0].version = rng.randrange(28)


MUTATIONS = [change_op, change_opset, change_wiring, change_type, change_rank]
MUTATIONS += 3 * [change_attribute, change_constant, change_axis]


def pick_standard(rng):
    while not is_ordinary(case := rng.choice(CASES)):
        pass
    return case.load(), case.read_tensors("input")


def pick_private(rng):
    graph = rng.choice([*FORWARD.values(), *BACKWARD.values()])
    return graph.load(), graph.make_inputs().values()


def make_mutant(rng, pick):
    model, inputs = pick(rng)
    for value, data in zip(list(model.graph.input), inputs):
        if data.size <= 8 and (data.dtype.kind != "f" or rng.random() < 0.5):
            model.graph.initializer.append(numpy_helper.from_array(data, value.name))
            model.graph.input.remove(value)
    nodes = [*model.graph.node]
    nodes += [inner for node in nodes for attribute in node.attribute for inner in attribute.g.node]
    for mutate in rng.choices(MUTATIONS, k=rng.randint(1, 3)):
        # There may be nothing of that kind to change.
        with contextlib.suppress(IndexError, onnx.defs.SchemaError):
            mutate(model, rng.choice(nodes), rng)
    return model


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("pick", [pick_standard, pick_private])
def test_no_command_dies_or_hangs(headwater, pick, seed):
    rng, deaths = random.Random(seed), []
    for _ in range(MUTANTS_PER_SEED):
        model = make_mutant(rng, pick)
        onnx.save(model, "model.onnx")
        flags = rng.choice([["optimize"], ["grad", "--of", model.graph.output[0].name, "--wrt", "*"]])
        command = headwater.command_line(*flags, "model.onnx", "-o", "out.onnx")
        done = subprocess.run(["timeout", "20", *command], capture_output=True, text=True, errors="replace")
        if done.returncode not in (0, 1):
            deaths.append(
                f"{flags[0]} exited with {done.returncode}: {done.stderr[:400]}\n{onnx.printer.to_text(model)}"
            )
    assert not deaths, "\n".join(deaths)
