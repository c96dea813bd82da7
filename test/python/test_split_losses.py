"""A loss that is put together from parts of a batch, against PyTorch's for the whole."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from launchers import on_ranks
from torch import nn


def each(logits, labels):
    return F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")


def size(rows):
    """A tensor, as it is while a model is traced."""
    return rows.shape[0] if torch.jit.is_tracing() else torch.tensor(len(rows))


def add_classes(y, labels, kept):
    loss = y.mean()
    for i in range(12):
        chosen = kept & (labels == i % 4)
        term = (y[..., 0] * chosen * i).sum() / chosen.sum().clamp(min=1)
        loss = torch.where(chosen.sum() > 0, loss + term, loss)
    return loss


LOSSES = {
    "mean_of_picked": lambda y, labels, kept: each(y, labels)[kept].mean(),
    "squares_of_picked": lambda y, labels, kept: F.mse_loss(y[..., 0][kept], labels[kept].to(y.dtype)),
    "sum_of_means": lambda y, labels, kept: (each(y, labels) * kept).mean(0).sum(),
    "mean_of_sums": lambda y, labels, kept: (each(y, labels) * kept).sum(1).mean(),
    "normalized_weights": lambda y, labels, kept: (each(y, labels) * (kept / kept.float().sum().clamp(min=1e-9))).sum(),
    "clamped_count": lambda y, labels, kept: (each(y, labels) * kept).sum() / kept.sum().clamp(min=1),
    "sum_of_each_rows_mean": lambda y, labels, kept: ((each(y, labels) * kept).sum(1) / (1 + kept.sum(1))).sum(),
    "sum": lambda y, labels, kept: (each(y, labels) * kept).sum(),
    "count_of_positives": lambda y, labels, kept: each(y, labels).sum() / kept.sum().clamp(min=1),
    "smoothed_count": lambda y, labels, kept: ((each(y, labels) * kept).sum() + 1) / (kept.sum() + 3),
    "root_of_count": lambda y, labels, kept: each(y, labels).sum() / (kept.sum() + 1e-3).sqrt(),
    "ratio_of_means": lambda y, labels, kept: (each(y, labels) * kept).mean() / kept.float().mean(),
    "stacked_means": lambda y, labels, kept: torch.stack([each(y, labels)[kept].mean(), y.square().mean()]).sum(),
    "mean_of_means": lambda y, labels, kept: torch.stack([each(y, labels).mean(), y.square().mean()]).mean(),
    "weighted_stack": lambda y, labels, kept, s: (
        torch.stack([each(y, labels).mean(), each(y, labels)[kept].sum(), s[0] ** 2]) * (s + torch.arange(3))
    ).sum(),
    "product_with_means": lambda y, labels, kept: each(y, labels).mean(0) @ torch.arange(5.0),
    "product_over_rows": lambda y, labels, kept: each(y, labels)[:, 0] @ kept[:, 1].float(),
    "slice_of_means": lambda y, labels, kept: each(y, labels).mean(0)[1:4].sum(),
    "picked_means": lambda y, labels, kept: each(y, labels).mean(0)[torch.tensor([4, 0, 0])].sum(),
    "repeated_means": lambda y, labels, kept: (each(y, labels).mean(0)[:, None] * torch.arange(3.0)).sum(),
    "transposed_means": lambda y, labels, kept: each(y, labels).T.mean(1).sum(),
    "count_by_axes": lambda y, labels, kept: (each(y, labels) * kept).sum(0).sum() / kept.sum(0).sum().clamp(min=1),
    "all_but_padding": lambda y, labels, kept: (each(y, labels) * kept).sum() / (kept.numel() - (~kept).sum()),
    "share_without_padding": lambda y, labels, kept: (each(y, labels) * kept).mean() / (1 - (~kept).float().mean()),
    "count_less_rows": lambda y, labels, kept: each(y, labels).sum() / ((labels + 2).sum() - y.shape[0]),
    "many_terms": lambda y, labels, kept: sum((y[..., i % 3] * i).sum() for i in range(40)) + y.square().mean(),
    "many_penalties": lambda y, labels, kept, s: sum(((s * i).square().sum() for i in range(40)), y[kept].mean()),
    "learned_weight": lambda y, labels, kept, s: each(y, labels)[kept].mean() * (-s).exp() + s,
    "reciprocal": lambda y, labels, kept: 1 / kept.sum() * each(y, labels)[kept].sum(),
    "scaled_reciprocal": lambda y, labels, kept: each(y, labels).sum() * (-0.5 / (kept.sum() + 1) * 3) / 2,
    "negative_power": lambda y, labels, kept: each(y, labels)[kept].sum() * kept.float().sum() ** -0.5,
    "reciprocal_root": lambda y, labels, kept: each(y, labels)[kept].sum() * kept.float().sum().rsqrt(),
    "guarded_mean": lambda y, labels, kept: torch.where(kept.sum() > 0, each(y, labels)[kept].sum() / kept.sum(), 0),
    "guarded_by_zero": lambda y, labels, kept: torch.where(kept.sum() == 0, 2, each(y, labels)[kept].mean()) + y.mean(),
    "guard_of_the_whole": lambda y, labels, kept: torch.where(kept.sum() > 12, y.square().mean(), y.sum()),
    "failing_guard": lambda y, labels, kept: torch.where(kept.sum() > 40, y.square().mean(), y.sum()),
    "guard_as_a_factor": lambda y, labels, kept: each(y, labels).mean() * (kept.sum() > 12),
    "guard_on_a_shape": lambda y, labels, kept: torch.where(size(y[kept]) > 0, y[kept].square().mean(), 0),
    "guard_on_emptiness": lambda y, labels, kept: torch.where(size(y[kept]) == 0, 0, y[kept].square().mean()),
    "count_as_a_guard": lambda y, labels, kept: torch.where(kept.sum().bool(), y[kept].square().sum() / kept.sum(), 0),
    "count_as_a_flag": lambda y, labels, kept: each(y, labels).mean() * kept.sum().bool(),
    "smoothed_shape": lambda y, labels, kept: 1 / (size(y[kept]) + 1) * y[kept].square().sum(),
    "clamped_shape": lambda y, labels, kept: y[kept].square().sum() / size(y[kept]).clamp(min=1),
    "halved_shape": lambda y, labels, kept: y[kept].square().sum() / (3 * (size(y[kept]) // 2) + 1),
    "guarded_rows": lambda y, labels, kept: torch.where(kept.sum() > 0, each(y, labels) * kept / kept.sum(), 0).sum(),
    "guarded_weights": lambda y, labels, kept: (
        each(y, labels) * torch.where(kept.sum() > 0, kept / kept.sum(), 0)
    ).sum(),
    "guarded_reciprocal": lambda y, labels, kept: torch.where(kept.sum() > 0, 1 / kept.sum(), 0) * y[kept].sum(),
    "chosen_rows": lambda y, labels, kept: torch.where(kept, each(y, labels) / (kept.sum() + 1) / 2, 0).sum(),
    "scaled_weights": lambda y, labels, kept: (each(y, labels) * kept * (0.5 / (kept.sum() + 1e-3))).sum(),
    "weights_by_a_power": lambda y, labels, kept: (each(y, labels) * (kept.sum() + 1.0) ** -0.5).sum(),
    "sum_over_positives": lambda y, labels, kept: each(y, labels).sum() / kept.sum(),
    "learned_variance": lambda y, labels, kept, s: (y[kept].square().sum() / (2 * s.exp() * kept.sum())).sum(),
    "learned_variance_of_rows": lambda y, labels, kept, s: (y.square() * (0.3 / (kept.sum() * s.exp()))).sum(),
    "two_divisors_of_rows": lambda y, labels, kept: (each(y, labels) / (kept.sum() + 1) / labels.sum()).sum(),
    "two_divided_factors": lambda y, labels, kept: (y / (kept.sum() + 1) * (y.tanh() / labels.sum())).sum(),
    "learned_divisor": lambda y, labels, kept, s: (y.square() / (s.exp() * kept.sum() + 1e-3)).sum(),
    "learned_reciprocal": lambda y, labels, kept, s: (1 / (s.exp() * kept.sum()) * y.square().sum()).sum(),
    "balanced_classes": lambda y, labels, kept: (
        torch.where(kept, 0.5 / kept.sum(), 0.5 / (~kept).sum()) * (each(y, labels) / labels.sum())
    ).sum(),
    "a_guard_for_each_class": lambda y, labels, kept: add_classes(y, labels, kept),
    "two_counts_and_a_sum": lambda y, labels, kept: (
        F.cross_entropy(y.transpose(1, 2), labels.masked_fill(~kept, -100)) + y.square().mean() + y.tanh().sum() / 8
    ),
}
# In a batch of fixed size, these divide by constants.
OVER_ROWS = {
    "mean_over_rows": lambda y, labels, kept: each(y, labels).mean() / y.shape[0],
    "over_rows_of_labels": lambda y, labels, kept: y.square().sum() / labels.shape[0],
    "mean_over_count": lambda y, labels, kept: each(y, labels).mean() / kept.sum(),
    "count_and_rows": lambda y, labels, kept: (each(y, labels) * kept).sum() / kept.sum() / y.shape[0] + y.mean(),
    "mean_with_normalized_weights": lambda y, labels, kept: (each(y, labels) * (labels / (labels + 1).sum())).mean(),
    "one_row_less_in_each_place": lambda y, labels, kept: (each(y, labels).sum(0) / (y.shape[0] - 1)).sum(),
    "mean_times_rows": lambda y, labels, kept: each(y, labels).mean() * y.shape[0],
    "mean_times_count": lambda y, labels, kept: each(y, labels).mean() * kept.sum(),
    "mean_times_reward": lambda y, labels, kept: each(y, labels).mean() * labels.float().mean(),
    "means_by_their_counts": lambda y, labels, kept: (
        (each(y, labels).mean() * labels.numel() + y[kept].mean() * kept.sum()) / (labels.numel() + kept.sum())
    ),
    "reciprocal_of_rows": lambda y, labels, kept: 1 / y.shape[0] * each(y, labels).sum(),
    "reciprocal_of_one_row_less": lambda y, labels, kept: 1 / (y.shape[0] - 1) * each(y, labels).sum(),
    "corrected_mean": lambda y, labels, kept: each(y, labels).mean() * y.shape[0] / (y.shape[0] - 1),
    "one_row_less_inside": lambda y, labels, kept: (each(y, labels) / (y.shape[0] - 1)).sum(),
    "over_picked_and_rows": lambda y, labels, kept: y[kept].square().sum() / (size(y[kept]) * size(y)),
    "one_row_less": lambda y, labels, kept: each(y, labels).sum() / (y.shape[0] - 1),
}
OF_PAIRS = {
    "all_pairs": lambda y, labels, kept: (y[:, 0] @ y[:, 1].T).square().sum() / (y.shape[0] * (y.shape[0] - 1)),
    "neighbours": lambda y, labels, kept: (y[1:] - y[:-1]).square().mean(),
    "halves": lambda y, labels, kept: (y[: y.shape[0] // 2] - y[y.shape[0] // 2 :]).sigmoid().mean(),
}
WITH_STATISTICS = {
    "baseline": lambda y, labels, kept: (each(y, labels) * (labels - labels.float().mean())).sum(),
    "baseline_of_each_place": lambda y, labels, kept: (each(y, labels) * (labels - labels.float().mean(0))).sum(),
    "relative_weights": lambda y, labels, kept: (each(y, labels) * (labels / labels.float().mean())).sum(),
}
INEXACT = {
    "root": lambda y, labels, kept: each(y, labels).mean().sqrt(),
    "largest_over_count": lambda y, labels, kept: each(y, labels).max() / labels.sum(),
    "over_largest": lambda y, labels, kept: each(y, labels).sum() / labels.max(),
    "largest": lambda y, labels, kept: each(y, labels).max(),
    "dice": lambda y, labels, kept: 1 - (y[..., 0].sigmoid() * kept).sum() / (y[..., 0].sigmoid() + kept).sum(),
    "dice_of_each_class": lambda y, labels, kept: (1 - y.softmax(2).sum((0, 1)) / (y.sigmoid() + 1).sum((0, 1))).sum(),
    "largest_of_each_place": lambda y, labels, kept: each(y, labels).amax(0).sum(),
    "root_of_each_place": lambda y, labels, kept: each(y, labels).mean(0).sqrt().sum(),
    "count_of_each_place": lambda y, labels, kept: ((each(y, labels) * labels).sum(0) / (labels + 1).sum(0)).mean(),
    "product_of_means": lambda y, labels, kept: (y.softmax(2).mean((0, 1)) * y.sigmoid().mean((0, 1))).sum(),
    "hardest": lambda y, labels, kept: each(y, labels).flatten().topk(3)[0].mean(),
    "largest_times_count": lambda y, labels, kept: each(y, labels).max() * labels.sum(),
    "guarded_largest": lambda y, labels, kept: torch.where(labels.sum() > 0, y.max(), 0),
    "hardest_over_count": lambda y, labels, kept: each(y, labels).flatten().topk(3)[0].sum() / labels.sum(),
    "variance": lambda y, labels, kept: y.var(),
    "covariance": lambda y, labels, kept: (y[:, 0].T @ y[:, 1] / y.shape[0]).square().sum(),
}


class Model(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.linear, self.loss = nn.Linear(6, 3), loss
        self.own = nn.ParameterList([torch.tensor([0.3])] * (loss.__code__.co_argcount - 3))

    def forward(self, table, x, labels, kept):
        return self.loss(self.linear(x) + table.sum(0), labels, kept, *self.own)


def export(loss, rows, is_dynamic=True, dtype=torch.float32, traced=2, name_axis=lambda name: "batch"):
    """Gives the data, and its loss and gradient's norm. The second batch of two keeps nothing."""
    torch.manual_seed(0)
    model = Model((LOSSES | OVER_ROWS | OF_PAIRS | WITH_STATISTICS | INEXACT)[loss]).to(dtype)
    data = {"x": torch.randn(rows, 5, 6, dtype=dtype), "labels": torch.randint(3, (rows, 5))}
    data["kept"] = torch.rand(rows, 5) < 0.6
    data["kept"][2:4] = False
    table = torch.randn(2 if is_dynamic else rows, 3, dtype=dtype) * is_dynamic
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (table[:traced], *(value[:traced] for value in data.values())),
            "model.onnx",
            input_names=["table", *data],
            dynamic_axes={name: {0: name_axis(name)} for name in data if is_dynamic},
            do_constant_folding=False,
            dynamo=False,
        )
    whole = model(table, *data.values())
    whole.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1e9)
    return {name: value.numpy() for name, value in (data | {"table": table}).items()}, whole.item(), norm.item()


def repeat(data, is_dynamic):
    return {
        name: array if name == "table" and is_dynamic else np.concatenate([array] * 4) for name, array in data.items()
    }


def assert_whole(headwater, data, loss, norm, *flags, batch_size=2, accumulate=4):
    flags = [*flags, "--no-shuffle", "--lr", 0, "--eval-data", "data.npz"]
    flags += ["--batch-size", batch_size, "--accumulate", accumulate]
    result = headwater.train("model.onnx", data, *flags)
    (step,) = result.log
    assert "warning" not in result.stderr
    assert [step["loss"], step["eval_loss"], step["grad_norm"]] == pytest.approx([loss, loss, norm], rel=1e-5)


@pytest.mark.parametrize("loss", LOSSES | OVER_ROWS)
def test_batches_of_unequal_sizes(headwater, device, loss):
    assert_whole(headwater, *export(loss, rows=7))


@pytest.mark.parametrize("loss", [name for name in LOSSES if name != "two_counts_and_a_sum"])
def test_batches_of_a_fixed_size(headwater, loss):
    """There, a sum over a constant looks like a mean."""
    assert_whole(headwater, *export(loss, rows=8, is_dynamic=False))


@pytest.mark.parametrize("is_dynamic", [True, False])
@pytest.mark.parametrize("loss", WITH_STATISTICS)
def test_each_batch_keeps_its_own_statistics(headwater, loss, is_dynamic):
    """Equal batches have those of the whole."""
    data, value, norm = export(loss, rows=2, is_dynamic=is_dynamic)
    assert_whole(headwater, repeat(data, is_dynamic), 4 * value, 4 * norm)


@pytest.mark.parametrize("loss", OF_PAIRS)
def test_only_the_pairs_within_each_batch_count(headwater, loss):
    data, value, norm = export(loss, rows=2)
    assert_whole(headwater, repeat(data, True), value, norm)


@pytest.mark.parametrize("loss", LOSSES | OVER_ROWS)
def test_ranks_of_which_the_last_has_no_rows(headwater, loss):
    assert_whole(on_ranks(headwater, 3), *export(loss, rows=7), batch_size=4, accumulate=1)


@pytest.mark.parametrize("loss", INEXACT)
def test_a_loss_that_cannot_be_put_together_gets_a_warning(headwater, loss):
    data = export(loss, rows=8)[0]
    assert "warning" not in headwater.train("model.onnx", data, "--eval-data", "data.npz").stderr
    assert headwater.train("model.onnx", data, "--accumulate", 2).stderr.count("no sum or mean over the rows") == 1


@pytest.mark.parametrize("is_dynamic", [True, False])
@pytest.mark.parametrize("loss", ["dice_of_each_class", "largest_of_each_place", "product_of_means", "covariance"])
def test_an_inexact_loss_is_averaged(headwater, loss, is_dynamic):
    """Over equal batches that gives the loss of one."""
    data, value, norm = export(loss, rows=2, is_dynamic=is_dynamic)
    result = headwater.train(
        "model.onnx", repeat(data, is_dynamic), "--no-shuffle", "--batch-size", 2, "--accumulate", 4
    )
    assert "no sum or mean over the rows" in result.stderr
    assert [result.log[0]["loss"], result.log[0]["grad_norm"]] == pytest.approx([value, norm], rel=1e-5)


@pytest.mark.parametrize("loss", ["mean_times_count", "mean_times_reward"])
def test_a_fixed_batchs_count_as_a_factor_gets_a_warning(headwater, loss):
    data, value, norm = export(loss, rows=2, is_dynamic=False)
    result = headwater.train("model.onnx", repeat(data, False), "--no-shuffle", "--accumulate", 4)
    assert "no sum or mean over the rows" in result.stderr
    assert [result.log[0]["loss"], result.log[0]["grad_norm"]] == pytest.approx([value, norm], rel=1e-5)


def test_a_guard_holds_in_an_evaluation_without_labels(headwater):
    data = export("guarded_mean", rows=8)[0]
    np.savez("empty.npz", **data | {"kept": np.zeros_like(data["kept"])})
    (step,) = headwater.train("model.onnx", data, "--eval-data", "empty.npz").log
    assert step["eval_loss"] == 0


def test_a_check_takes_float64(headwater):
    assert_whole(headwater, *export("mean_of_sums", rows=7, dtype=torch.float64), "--check")


def test_only_one_rank_warns(headwater):
    data = export(next(iter(INEXACT)), rows=8)[0]
    assert on_ranks(headwater, 2).train("model.onnx", data).stderr.count("no sum or mean over the rows") == 1


@pytest.mark.parametrize("loss", ["hardest", "variance"])
def test_an_average_stays_that_of_the_parts(headwater, loss):
    data, value, norm = export(loss, rows=2)
    result = headwater.train("model.onnx", repeat(data, True), "--no-shuffle", "--batch-size", 2, "--accumulate", 4)
    assert [result.log[0]["loss"], result.log[0]["grad_norm"]] == pytest.approx([value, norm], rel=1e-5)


@pytest.mark.parametrize("loss", ["mean_of_sums", "over_rows_of_labels"])
def test_each_input_may_name_its_rows(headwater, loss):
    assert_whole(headwater, *export(loss, rows=7, name_axis="{}_rows".format))


def test_a_sum_over_one_fixed_row_is_taken_for_a_mean(headwater):
    data, value, norm = export("mean_of_sums", rows=4, is_dynamic=False, traced=1)
    result = headwater.train(
        "model.onnx", data, "--batch-size", 1, "--accumulate", 4, "--lr", 0, "--eval-data", "data.npz"
    )
    (step,) = result.log
    assert "is taken for the mean" in result.stderr
    assert [step["loss"], step["eval_loss"], step["grad_norm"]] == pytest.approx([value, value, norm], rel=1e-5)
