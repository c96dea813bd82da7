"""Work that the loss never reads is not done, and no loss or gradient changes for it."""

import subprocess
from pathlib import Path

import check_cases
import numpy as np
import onnx
import pytest
from small_models import random_floats, write_model

IGNORED = -100
PASSES_OFF = [
    word for name in ("upstream-slices", "skip-ignored-labels", "pack-tokens") for word in ("--disable-pass", name)
]
MODELS = ["bert_mlm", "gpt2", "llama", "bloom", "bloom_shifted"]
EXPORTS = [f"{model}-{exporter}" for model in MODELS for exporter in ("torchscript", "dynamo")]

MASKS = {
    "dense": ["11111111", "11111111", "11111111"],
    "right_padding": ["11111111", "11100000", "10000000"],
    "left_padding": ["11111111", "00011111", "00000001"],
    "holes": ["10110111", "11100100", "01111110"],
    "empty_row": ["11111100", "00000000", "11000000"],
    "one_row": ["11100"],
    "two_positions": ["11", "10"],
}


def make_batch(rows, labelled):
    """`labelled` maps the mask, as booleans, to the positions that have a label."""
    mask = np.array([[int(bit) for bit in row] for row in rows])
    ids = np.random.default_rng(0).integers(3, 100, mask.shape)
    return {"input_ids": ids, "attention_mask": mask, "labels": np.where(labelled(mask == 1), ids, IGNORED)}


def evaluate(model, batches):
    session = check_cases.session(model)
    names = [value.name for value in model.graph.output]
    return [dict(zip(names, session.run(None, batch))) for batch in batches]


def differentiate(headwater, model, *flags):
    """The training graph with the passes on, and with them off."""
    headwater("grad", model, *flags, "-o", "on.onnx")
    headwater("grad", model, *flags, *PASSES_OFF, "-o", "off.onnx")
    return onnx.load("on.onnx"), onnx.load("off.onnx")


def count_flops(model, batch):
    return check_cases.matmul_flops(model, check_cases.Case(Path(), model, batch, {}))


def keep_only_logits(source):
    """Writes the model without its loss, as if it had been exported with no labels."""
    model = onnx.load(source)
    graph = model.graph
    producers = {output: node for node in graph.node for output in node.output}
    loss = next(node for node in graph.node if node.op_type == "SoftmaxCrossEntropyLoss")
    logits = producers[loss.input[0]].input[0]
    needed, nodes = {logits}, [onnx.helper.make_node("Identity", [logits], ["logits"])]
    for node in reversed(graph.node):
        if needed & set(node.output):
            needed |= set(node.input)
            nodes.append(node)
    inputs = [value for value in graph.input if value.name != "labels"]
    output = onnx.helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", "sequence", 101])
    graph.CopyFrom(onnx.helper.make_graph(nodes[::-1], graph.name, inputs, [output], graph.initializer))
    onnx.save(model, "logits.onnx")
    return "logits.onnx"


@pytest.mark.parametrize("name", EXPORTS)
def test_any_mask_and_labels_give_the_same_loss_and_gradients(headwater, zoo, name):
    labellings = {
        "tokens": lambda mask: mask,
        "padding too": np.ones_like,
        "sparse": lambda mask: np.arange(mask.size).reshape(mask.shape) % 3 == 1,
    }
    batches = {
        f"{kind}, labels on {where}": make_batch(rows, labelled)
        for kind, rows in MASKS.items()
        for where, labelled in labellings.items()
    }
    on, off = (evaluate(model, batches.values()) for model in differentiate(headwater, zoo(name) / "model.onnx"))
    for kind, actual, expected in zip(batches, on, off):
        assert np.isfinite(expected["loss"]), kind
        check_cases.compare(kind, actual, expected)


@pytest.mark.parametrize("name", ["bert_mlm-torchscript", "bloom_shifted-torchscript"])
def test_a_batch_without_labels_keeps_its_nan(headwater, zoo, name):
    on, _ = differentiate(headwater, zoo(name) / "model.onnx")
    (result,) = evaluate(on, [make_batch(MASKS["right_padding"], np.zeros_like)])
    assert np.isnan(result["loss"])


@pytest.mark.parametrize("only_logits", [False, True], ids=["loss", "logits"])
@pytest.mark.parametrize("name", ["bert_mlm-torchscript", "gpt2-torchscript", "llama-torchscript"])
def test_half_padding_saves_a_third_of_the_flops(headwater, zoo, name, only_logits):
    model, flags = zoo(name) / "model.onnx", []
    if only_logits:
        model, flags = keep_only_logits(model), ["--loss", "cross-entropy", "--loss-only"]
    on, off = differentiate(headwater, model, *flags)
    full = make_batch(4 * ["1" * 16], lambda mask: mask)
    half = make_batch([("1" * length).ljust(16, "0") for length in (16, 8, 5, 3)], lambda mask: mask)
    assert count_flops(on, half) <= 0.65 * count_flops(on, full)
    assert count_flops(on, full) <= count_flops(off, full)
    check_cases.compare(name, *evaluate(on, [half]), *evaluate(off, [half]))


@pytest.mark.parametrize("length, is_reported", [(64, True), (8192, False)])
def test_train_reports_a_saving_unless_counting_would_delay_it(headwater, length, is_reported):
    """The labels are ignored at the larger half of the keys, which takes length x length comparisons to find."""
    text = f"""ranked (float[1, {length}, 8] x, int64[1, {length}] keys, int64[1, {length}] labels) => (float loss) {{
        last = Constant <value = int64[1] {{-1}}> ()
        half = Constant <value = int64 {{{length // 2}}}> ()
        ignored = Constant <value = int64 {{{IGNORED}}}> ()
        column = Unsqueeze (keys, last)
        is_below = Less (keys, column)
        ones = Cast <to = 7> (is_below)
        rank = ReduceSum <keepdims = 0> (ones, last)
        counts = Less (rank, half)
        targets = Where (counts, labels, ignored)
        logits = MatMul (x, w)
        scores = Transpose <perm = [0, 2, 1]> (logits)
        loss = SoftmaxCrossEntropyLoss <ignore_index = {IGNORED}> (scores, targets)
    }}"""
    keys = np.arange(length)[None]
    data = {"x": random_floats(1, length, 8), "keys": keys, "labels": keys % 4}
    result = headwater.train(write_model(text, {"w": np.zeros((8, 4), np.float32)}), data, "--steps", 1)
    assert result.column("loss") == pytest.approx([np.log(4)], rel=1e-5)
    assert ("skip-ignored-labels removed 50.0% of the flops" in result.stderr) == is_reported


def test_shifted_logits_never_exist_unsliced(headwater, zoo):
    headwater("optimize", zoo("bloom_shifted-torchscript") / "model.onnx", "-o", "optimized.onnx")
    model = onnx.load("optimized.onnx")
    del model.graph.output[:]
    for node in model.graph.node:
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name)
    (values,) = evaluate(model, [make_batch(MASKS["dense"], np.ones_like)])
    sizes = {value.size for value in values.values()}
    assert 3 * 7 * 101 in sizes
    assert 3 * 8 * 101 not in sizes


SMALL_HEAD = """
<ir_version: 8, opset_import: ["": 17]>
head (float[rows,2] x, int64[rows] labels) => (float loss, float[rows,3] logits)
<float[2,3] w = {1, 2, 3, 4, 5, 6}>
{
  logits = MatMul(x, w)
  loss = SoftmaxCrossEntropyLoss<ignore_index = -100>(logits, labels)
}
"""


def test_grad_names_the_output_that_blocks_a_saving(headwater):
    Path("head.onnxtxt").write_text(SMALL_HEAD)
    assert "output 'logits' needs all of it" in headwater("grad", "head.onnxtxt", "-o", "grad.onnx").stderr
    assert headwater("grad", "head.onnxtxt", "--loss-only", "-o", "grad.onnx").stderr == ""
    assert "cutting the flops" in headwater("grad", "head.onnxtxt", "--loss-only", "--remarks", "-o", "g.onnx").stderr

    text = SMALL_HEAD.replace("3] logits", "3] p").replace("  loss =", "  p = Softmax(logits)\n  loss =")
    Path("head.onnxtxt").write_text(text)
    assert "output 'p' needs all of it" in headwater("grad", "head.onnxtxt", "-o", "grad.onnx").stderr


PICK_ROWS = """
<ir_version: 8, opset_import: ["": 17]>
pick (float[8,2] x, int64[2] rows) => (float[2,2] y)
{
  h = Tanh(x)
  [pick] y = Gather(h, rows)
}
"""


def test_a_gather_that_moved_still_wraps_and_faults(headwater, device):
    Path("pick.onnxtxt").write_text(PICK_ROWS)
    x = np.linspace(-1, 1, 16, dtype=np.float32).reshape(8, 2)
    rows = np.array([-1, 2])
    np.testing.assert_allclose(headwater.run("pick.onnxtxt", {"x": x, "rows": rows})["y"], np.tanh(x[rows]), rtol=1e-5)
    np.savez("bad.npz", x=x, rows=np.array([8, 2]))
    headwater.refuses("run", "pick.onnxtxt", "--inputs", "bad.npz", "-o", "out.npz", saying=["pick"])


@pytest.fixture
def upstream_files(request):
    folder = request.config.getoption("onnxruntime_files")
    if not folder:
        pytest.skip("no --onnxruntime-files")
    return request.config.invocation_params.dir / folder / "upstream"


def test_each_of_onnxruntimes_selections_moves_where_work_falls(headwater, upstream_files):
    """A gather of a reshape saves nothing by moving, and `optimize` skips no labels."""
    stays = {"gather_reshape_scalar_seqlen_dim", "mlm_bert_e2e"}
    for path in upstream_files.glob("*.onnx"):
        check = [] if path.stem in stays else ["--check"]
        remarks = headwater("optimize", path, *check, "--remarks", "-o", "optimized.onnx").stderr
        assert ("it reached input" in remarks) == (path.stem not in stays), path.stem
    flags = ["--wrt", "*weight", "--loss-only", "--remarks"]
    remarks = headwater("grad", upstream_files / "mlm_bert_e2e.onnx", *flags, "-o", "grad.onnx").stderr
    assert "(attention), which mixes tokens" in remarks


def test_roberta_computes_only_keys_and_values_for_every_token(headwater, upstream_files):
    passes = ["--simplify-stage", "--recognize-stage", "--upstream-slices", "--simplify"]
    command = [headwater.folder / "headwater-opt", upstream_files / "gather_roberta_e2e.onnx", *passes]
    products = [line for line in subprocess.check_output(command, text=True).splitlines() if "graph.matmul" in line]
    assert ["sequence_length" in line for line in products] == [True, False, True, False, False, False]


@pytest.mark.parametrize("name", ["llama-torchscript", "llama-dynamo"])
def test_only_an_embedding_gets_its_gradient_by_adding_up_rows(headwater, zoo, name):
    def count_sums(model):
        scatters = (node for node in model.graph.node if node.op_type == "ScatterElements")
        shapes = {
            value.name: value.type.tensor_type.shape.dim for value in [*model.graph.value_info, *model.graph.output]
        }
        return sum(len(shapes[node.output[0]]) > 1 for node in scatters)

    packed, plain = differentiate(headwater, zoo(name) / "model.onnx")
    assert count_sums(packed) == count_sums(plain) == 1
