"""Drives ONNX Runtime's training API. It runs on the interpreter that --ort-training-python names, with a job as JSON.

{"generate": MODEL, "folder": DIR, ...}: writes artifacts; the other keys are those of `generate` below.
{"differentiate": MODEL, ...}: writes a gradient graph, and what it gives.
{"train": DIR, ...}: trains, and prints what `train` returns.
"""

import json
import sys
import types
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

# The package's own __init__ imports torch, which the API does not need.
package = sys.modules["onnxruntime.training"] = onnxruntime.training = types.ModuleType("onnxruntime.training")
package.__path__ = [str(Path(onnxruntime.__file__).parent / "training")]
from onnxruntime.training import api, artifacts  # noqa: E402

onnxruntime.set_default_logger_severity(3)


def generate(generate, folder, trained, frozen=(), loss=None, optimizer="AdamW"):
    # Its gradient builder fails unless the optional outputs that it reads are there.
    model, needed = onnx.load(generate), {"LayerNormalization": 3, "SoftmaxCrossEntropyLoss": 2}
    for node in model.graph.node:
        node.output.extend([f"{node.output[0]}.{i}" for i in range(len(node.output), needed.get(node.op_type, 0))])
    Path(folder).mkdir()
    artifacts.generate_artifacts(
        model,
        requires_grad=trained,
        frozen_params=list(frozen),
        loss=loss and artifacts.LossType[loss],
        optimizer=artifacts.OptimType[optimizer],
        artifact_directory=folder,
    )


def differentiate(differentiate, data, by, graph, results):
    """Every tensor that a recurrent layer keeps for its gradient is an output too."""
    options, native = onnxruntime.SessionOptions(), onnxruntime.capi._pybind_state
    forward = native.get_optimized_model(Path(differentiate).read_bytes(), set(by), options)
    builder = native.GradientGraphBuilder(forward, {"loss"}, set(by), "loss", options)
    builder.build()
    model = onnx.load_from_string(builder.get_model())
    kept = [name for node in model.graph.node if node.op_type.endswith("Training") for name in node.output if name]
    model.graph.output.extend(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in kept)
    onnx.save(model, graph)
    session = onnxruntime.InferenceSession(graph)
    values = session.run(None, dict(np.load(data)))
    np.savez(results, **{output.name: value for output, value in zip(session.get_outputs(), values)})


def train(train, data, lr, steps, inference=(), save=None, **names):
    """Each step takes all of `data`. With `inference`, those outputs are exported as inference.onnx.

    With `save`, the new weights and moments go into that checkpoint.
    """
    names = dict(checkpoint="checkpoint", optimizer="optimizer_model.onnx", evaluation="eval_model.onnx") | names
    paths, arrays = {kind: name and Path(train, name) for kind, name in names.items()}, np.load(data)
    state = api.CheckpointState.load_checkpoint(paths["checkpoint"])
    module = api.Module(Path(train, "training_model.onnx"), state, paths["evaluation"])
    update = api.Optimizer(paths["optimizer"], module)
    update.set_learning_rate(lr)
    inputs, losses = [arrays[name] for name in module.input_names()], []
    for _ in range(steps):
        losses.append(float(module(*inputs)))
        update.step()
        module.lazy_reset_grad()
    if save:
        api.CheckpointState.save_checkpoint(state, save, include_optimizer_state=True)
    evaluation = paths["evaluation"] and float(module.eval()(*inputs))
    if inference:
        module.export_model_for_inferencing("inference.onnx", inference)
    return {"losses": losses, "evaluation": evaluation}


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    (action,) = (action for action in (generate, differentiate, train) if action.__name__ in job)
    print(json.dumps(action(**job)))
