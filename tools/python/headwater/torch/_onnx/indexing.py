"""Ops that read or write at computed positions."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from .graph import Graph, Operand, Size, Value, rule
from .shapes import cut, select

MASKS = torch.bool, torch.uint8

rule("index_select")(lambda g, x, axis, index: x("Gather", index.reshape([-1]), axis=axis))
rule("gather")(lambda g, x, axis, index, sparse_grad=False: x("GatherElements", index, axis=axis))
rule("nonzero")(lambda g, x: x("NonZero", dtype=torch.int64).permute([1, 0]))


def note_sparsity(g: Graph, table: Value, is_sparse: bool) -> None:
    if table.varies and is_sparse:
        g.handicap = "an embedding's sparse gradient without making it dense"


@rule("embedding")
def embedding(g: Graph, table: Value, ids: Value, padding: int, scales_by_frequency: bool, is_sparse: bool) -> Any:
    note_sparsity(g, table, is_sparse)
    rows = table("Gather", ids)
    if table.varies and scales_by_frequency:
        flat = ids.reshape([-1])
        ones = g.full([math.prod(ids.shape)], 1, torch.int64)
        counts = g.full(table.shape[:1], 0, torch.int64)("ScatterElements", flat, ones, reduction="add")
        rows = rows.detach() + (rows - rows.detach()) / counts("Gather", ids).unsqueeze(-1)
    if padding < 0 or not table.varies:
        return rows
    return g.where(ids.equals(padding).unsqueeze(-1), select(g, table, 0, padding).detach(), rows)


@rule("embedding_bag.padding_idx")
def embedding_bag(
    g: Graph,
    table: Value,
    ids: Value,
    offsets: Value,
    scales_by_frequency: bool,
    mode: int,
    is_sparse: bool,
    weights: Value | None,
    _: bool,
    padding: int | None,
) -> Any:
    summing, averaging = 0, 1
    if mode not in (summing, averaging) or (table.varies and scales_by_frequency):
        return NotImplemented
    note_sparsity(g, table, is_sparse)
    # An id's bag is the number of offsets up to its position, less one. Those past a last offset go into a spare bag.
    starts = g.full([ids.shape[0] + 1], 0, torch.int64)
    starts = starts("ScatterElements", offsets, g.full(offsets.shape, 1, torch.int64), reduction="add")
    bags = cut(g, starts("CumSum", g.tensor(0, torch.int64)), 0, 0, -1).unsqueeze(1) - 1

    def add_up(rows: Value, width: Size) -> Value:
        return cut(g, g.full([g.shape[0] + 1, width], 0)("ScatterND", bags, rows, reduction="add"), 0, 0, -1)

    counts = g.full(ids.shape, 1) if padding is None else g.tensor(~ids.equals(padding % table.shape[0]))
    sums = add_up(table("Gather", ids) * (counts * weights if weights else counts).unsqueeze(1), g.shape[1])
    return sums if mode == summing else sums / add_up(counts.unsqueeze(1), 1)("Max", g.tensor(1))


@rule("one_hot")
def one_hot(g: Graph, labels: Value, classes: int) -> Any:
    return NotImplemented if classes == -1 else labels.unsqueeze(-1).equals(g.iota(classes))


@rule("scatter")
def scatter(g: Graph, x: Value, axis: int, index: Value, source: Operand, reduce: str = "none") -> Value:
    updates = g.tensor(source) if isinstance(source, Value) else g.full(index.shape, source)
    return x("ScatterElements", index, updates, axis=axis, reduction="mul" if reduce == "multiply" else reduce)


rule("scatter_add")(lambda g, x, axis, index, source: scatter(g, x, axis, index, source, "add"))


@rule("scatter_reduce")
def scatter_reduce(g: Graph, x: Value, axis: int, index: Value, source: Value, kind: str, include_self: bool) -> Any:
    if kind == "prod" or not x.dtype.is_floating_point:
        return NotImplemented
    reduction, neutral = {"amax": ("max", -math.inf), "amin": ("min", math.inf)}.get(kind, ("add", 0))
    result = scatter(g, x if include_self else g.full(x.shape, neutral), axis, index, source, reduction)
    counts = scatter(g, g.full(x.shape, int(include_self)), axis, index, 1, "add")
    return g.where(counts > 0, result / counts("Max", g.tensor(1)) if kind == "mean" else result, x)


class Selection:
    """What `x[indices]` picks: coordinates into `x` once its indexed axes have been moved to the front."""

    def __init__(self, g: Graph, x: Value, indices: Sequence[Value | None]) -> None:
        columns: list[Value | None] = []
        self.rank = 0
        for index in indices:
            if index is not None and index.dtype in MASKS:
                found = index("NonZero", dtype=torch.int64)
                columns += [select(g, found, 0, axis) for axis in range(index.rank)]
                self.rank = max(self.rank, 1)
            else:
                columns.append(index and index.to(torch.int64))
                self.rank = max(self.rank, index.rank if index else 0)
        self.axes = [axis for axis, column in enumerate(columns) if column]
        self.columns = [column for column in columns if column]
        self.order = [*self.axes, *(axis for axis in range(x.rank) if axis not in self.axes)]

        # The axes of the indices take the place of those that they index, if these are adjacent.
        rest = list(range(self.rank, self.rank + x.rank - len(self.axes)))
        place = self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0
        self.result_order = [*rest[:place], *range(self.rank), *rest[place:]]

    def stack(self, g: Graph) -> Value:
        shape = functools.reduce(Value.__add__, self.columns)("Shape")
        return g.op("Concat", *(column("Expand", shape).unsqueeze(-1) for column in self.columns), axis=-1)


def invert(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@rule("index", "_unsafe_index")
def index(g: Graph, x: Value, indices: Sequence[Value | None]) -> Value:
    selection = Selection(g, x, indices)
    if len(selection.axes) == 1:
        return x("Gather", selection.columns[0], axis=selection.axes[0])
    return x.permute(selection.order)("GatherND", selection.stack(g)).permute(selection.result_order)


@rule("index_put", "_unsafe_index_put")
def index_put(g: Graph, x: Value, indices: Sequence[Value | None], values: Value, accumulates: bool) -> Value:
    *before, last = indices
    if last and last.dtype in MASKS and not any(before) and values.rank == 0 and not accumulates:
        return g.where(last.unsqueeze(*range(last.rank, x.rank - len(before))), values, x)
    selection = Selection(g, x, indices)
    moved, coordinates = x.permute(selection.order), selection.stack(g)
    shape = moved("GatherND", coordinates).permute(selection.result_order)("Shape", dtype=torch.int64)
    updates = g.tensor(values)
    if (spare := values.rank - len(selection.result_order)) > 0:
        updates = updates.reshape(values.shape[spare:])
    updates = updates("Expand", shape).permute(invert(selection.result_order))
    moved = moved("ScatterND", coordinates, updates, reduction="add" if accumulates else "none")
    return moved.permute(invert(selection.order))


@rule("masked_select")
def masked_select(g: Graph, x: Value, mask: Value) -> Value:
    elements, chosen = x.expand(mask.shape).reshape([-1]), mask.expand(x.shape).reshape([-1])
    return index(g, replace(elements, shape=(-1,)), [replace(chosen, shape=(-1,))])


@rule("masked_scatter")
def masked_scatter(g: Graph, x: Value, mask: Value, source: Value) -> Value:
    chosen = mask.expand(g.shape).reshape([-1])
    positions = chosen.to(torch.int64)("CumSum", g.tensor(0, torch.int64)) - 1
    picked = source.reshape([-1])("Gather", g.where(chosen, positions, 0, torch.int64))
    return g.where(mask, picked.reshape(g.shape), x)
