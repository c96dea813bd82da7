"""Accumulation, loss scaling and adapters."""

import numpy as np
import onnxruntime as ort
import pytest
from programs import assert_identical, read_weights
from small_models import (
    classification_data,
    random_floats,
    regression_data,
    write_classifier,
    write_model,
    write_regressor,
)

# Without clipping or Adam's normalisation, a wrong scale cannot hide.
PLAIN_SGD = ["--optimizer", "sgd", "--clip-norm", 0, "--lr", 0.05]


def assert_same_run(actual, expected, tolerance=1e-5):
    assert actual.column("rows") == expected.column("rows")
    assert actual.column("loss") == pytest.approx(expected.column("loss"), rel=tolerance)
    for name, value in expected.weights.items():
        np.testing.assert_allclose(actual.weights[name], value, atol=tolerance, err_msg=name)


def assert_accumulation_equals_the_large_batch(headwater, model, data, *flags):
    large = headwater.train(model, data, *flags, "--epochs", 2, "--batch-size", 6)
    assert_same_run(headwater.train(model, data, *flags, "--epochs", 2, "--batch-size", 2, "--accumulate", 3), large)


@pytest.mark.parametrize("flags", [PLAIN_SGD, ["--lr", 0.01, "--no-shuffle"]], ids=["sgd", "adamw"])
def test_accumulation_weighs_micro_batches_by_their_labels(headwater, device, flags):
    data = classification_data(rows=15)
    data["labels"][[0, 1, 2, 7]] = -100
    assert_accumulation_equals_the_large_batch(headwater, write_classifier(), data, *flags)


def test_accumulation_of_a_mean_a_sum_and_a_penalty(headwater):
    text = """terms (float[n, 4] x, float[n, 2] target) => (float loss) {
        y = MatMul (x, w)
        error = Sub (y, target)
        squares = Mul (error, error)
        mean = ReduceMean <keepdims = 0> (squares)
        bent = Tanh (y)
        sum = ReduceSum <keepdims = 0> (bent)
        penalty = ReduceL2 <keepdims = 0> (w)
        tenth = Constant <value = float {0.1}> ()
        small = Mul (sum, tenth)
        loss = Sum (mean, small, penalty)
    }"""
    model = write_model(text, {"w": random_floats(4, 2)})
    assert_accumulation_equals_the_large_batch(headwater, model, regression_data(rows=15), *PLAIN_SGD)


def test_accumulation_keeps_working_copies_current(headwater, device):
    model, data, flags = write_regressor(), regression_data(rows=12), [*PLAIN_SGD, "--precision", "bf16", "--epochs", 5]
    large = headwater.train(model, data, *flags, "--batch-size", 6)
    assert large.log[-1]["loss"] < 0.7 * large.log[0]["loss"]
    assert_same_run(headwater.train(model, data, *flags, "--batch-size", 3, "--accumulate", 2), large, 3e-2)


def test_a_program_without_accumulation_refuses_the_flag(headwater):
    headwater("compile", write_regressor(), "-o", "step.hwp")
    np.savez("data.npz", **regression_data())
    command = ["headwater-run", "step.hwp", "--data", "data.npz", "-o", "out.safetensors", "--accumulate", 2]
    headwater.refuses(*command, saying=["compiled with --accumulate"])


def test_float16_skips_steps_until_the_loss_scale_fits(headwater, device):
    model, data, flags = write_regressor(), regression_data(), [*PLAIN_SGD, "--batch-size", 10]
    half = headwater.train(model, data, *flags, "--steps", 12, "--precision", "fp16")
    overflows = half.column("grad_norm").count(None)
    assert 0 < overflows < 12
    assert half.log[-1]["loss_scale"] == 2.0 ** (16 - overflows)
    full = headwater.train(model, data, *flags, "--steps", 12 - overflows)
    for name, value in full.weights.items():
        np.testing.assert_allclose(half.weights[name], value, atol=2e-3, err_msg=name)


def test_adapters_are_low_rank_and_merge_into_the_model(headwater, device):
    model, data = write_regressor(), regression_data()
    flags = ["--lora-rank", 2, "--lora-alpha", 4, "--lora-targets", "w1", "--batch-size", 10, "--lr", 0.01]
    longer = headwater.train(model, data, *flags, "--steps", 31)
    run, before = headwater.train(model, data, *flags, "--steps", 30), read_weights(model)

    assert np.linalg.matrix_rank(run.weights.pop("w1") - before.pop("w1"), tol=1e-5) == 2
    assert_identical(run.weights, before)
    assert run.log[0]["loss"] == pytest.approx(ort.InferenceSession(model).run(None, data)[0], rel=1e-5)
    assert longer.log[-1]["loss"] == pytest.approx(ort.InferenceSession("trained.onnx").run(None, data)[0], rel=1e-5)
    assert longer.log[-1]["loss"] < 0.8 * run.log[0]["loss"]


def test_merge_folds_the_adapters_that_headwater_run_trained(headwater):
    model, flags = write_classifier(), ["--steps", 5, "--lr", 0.01]
    adapters = ["--lora-rank", 2, "--lora-targets", "*"]
    expected = headwater.train(model, classification_data(), *flags, *adapters).weights
    assert all(np.any(expected[name] != value) for name, value in read_weights(model).items())
    headwater("compile", model, "-o", "step.hwp", *adapters)
    headwater("headwater-run", "step.hwp", "--data", "data.npz", "-o", "new.safetensors", *flags)
    headwater("merge", model, "new.safetensors", "-o", "merged.onnx")
    assert_identical(read_weights("merged.onnx"), expected)


def test_a_compiled_program_takes_the_seed_of_its_adapters(headwater):
    model, flags = write_classifier(), ["--steps", 3, "--lr", 0.01, "--seed", 3]
    expected = headwater.train(model, classification_data(), *flags, "--lora-rank", 2).weights
    headwater("compile", model, "-o", "step.hwp", "--lora-rank", 2, "--seed", 3)
    headwater("headwater-run", "step.hwp", "--data", "data.npz", "-o", "new.safetensors", *flags)
    headwater("merge", model, "new.safetensors", "-o", "merged.onnx")
    assert_identical(read_weights("merged.onnx"), expected)

    headwater("compile", model, "-o", "plain.hwp")
    command = ["headwater-run", "plain.hwp", "--weights", "new.safetensors", "--data", "data.npz", "-o", "o.npz"]
    headwater.refuses(*command, saying=["head.lora_left", "merge"])


def test_resuming_with_another_scale_is_refused(headwater):
    model, flags = write_classifier(), ["--lora-rank", 2, "--checkpoint", "run", "--resume"]
    headwater.train(model, classification_data(), *flags, "--lora-alpha", 8, "--steps", 2)
    headwater.refuses(
        "train", model, "--data", "data.npz", "-o", "other.onnx", *flags, "--steps", 4, saying=["--lora-alpha"]
    )
    assert headwater.train(model, "data.npz", *flags, "--lora-alpha", 8, "--steps", 4).column("step") == [1, 2, 3, 4]


@pytest.mark.parametrize("flags", [[], ["--lora-rank", 2], ["--precision", "fp16"]], ids=["full", "lora", "fp16"])
def test_merge_takes_a_checkpoint(headwater, flags):
    model = write_regressor()
    result = headwater.train(model, regression_data(), "--lr", 0.1, "--checkpoint", "run", *flags)
    headwater("merge", model, "run/checkpoint.safetensors", "-o", "merged.onnx")
    assert_identical(read_weights("merged.onnx"), result.weights)


def test_the_log_does_not_replace_weights(headwater):
    np.savez("data.npz", **regression_data())
    np.savez("weights.npz", w=np.zeros(4))
    arguments = [write_regressor(), "--data", "data.npz", "-o", "out.onnx", "--log", "weights.npz"]
    headwater.refuses("train", *arguments, saying=["weights.npz", "not text"])
    assert "w" in np.load("weights.npz")
