"""Products, norms, attention, losses, convolutions and pools."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from .graph import Graph, Operand, Size, Value, rule
from .reductions import take_extreme
from .shapes import transpose

rule("matmul", "mm", "bmm", "mv", "dot")(lambda g, x, y: g.tensor(x) @ y)
rule("einsum")(lambda g, formula, operands, path=None: g.op("Einsum", *map(g.tensor, operands), equation=formula))


@rule("linear")
def linear(g: Graph, x: Value, weight: Value, bias: Value | None) -> Value:
    product = g.tensor(x) @ transpose(g, weight, 0, -1)
    return product + bias if bias else product


@rule("bilinear")
def bilinear(g: Graph, x: Value, y: Value, weight: Value, bias: Value | None) -> Value:
    halfway = g.tensor(x)("Einsum", g.tensor(weight), equation="...i,oij->...oj")
    product = (halfway * y.unsqueeze(-2)).reduce("ReduceSum", [-1])
    return product + bias if bias else product


@rule("addmm", "baddbmm", "addmv")
def add_product(g: Graph, addend: Value, x: Value, y: Value, beta: Operand = 1, alpha: Operand = 1) -> Value:
    product = g.tensor(x) @ y
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + (addend if beta == 1 else addend * beta)


@rule("dropout")
def dropout(g: Graph, x: Value, rate: float, is_training: bool = True) -> Value:
    if not is_training or rate == 0:
        return x
    return x * 0 if rate == 1 else x("Dropout", g.tensor(rate, torch.float32), g.tensor(True, torch.bool))


@rule("scaled_dot_product_attention")
def attention(
    g: Graph,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    rate: float,
    is_causal: bool,
    scale: "Operand | None" = None,
    enable_gqa: bool = False,
) -> Value:
    def repeat_heads(x: Value) -> Value:
        if not enable_gqa or x.shape[-3] == query.shape[-3]:
            return x
        *batch, heads, length, size = x.shape
        shape = (*batch, query.shape[-3], length, size)
        repeated = x.unsqueeze(-3).expand([*batch, heads, query.shape[-3] // heads, length, size])
        return replace(repeated.reshape(shape), shape=shape)

    scores = g.tensor(query) @ transpose(g, repeat_heads(key), -1, -2)
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = g.where(g.iota(key.shape[-2]) <= g.iota(query.shape[-2]).unsqueeze(1), scores, -math.inf)
    if mask:
        scores = g.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights = scores("Softmax", axis=-1)
    if mask:
        # A query that sees no key gives zeros.
        weights = g.where(weights("IsNaN", dtype=torch.bool), 0, weights)
    return dropout(g, weights, rate) @ repeat_heads(value)


@rule("cross_entropy_loss")
def cross_entropy(
    g: Graph, logits: Value, labels: Value, weight: Value | None, reduction: int, ignored: Size, smoothing: float
) -> Any:
    if labels.dtype.is_floating_point or smoothing or logits.rank < 2:
        return NotImplemented
    labels = labels.to(torch.int64)
    if not isinstance(ignored, int):
        # Question answering ignores the position past the end.
        labels, ignored = g.where(labels.equals(ignored), -1, labels, torch.int64), -1
    operands = labels, weight and g.tensor(weight)
    reductions = "none", "mean", "sum"
    return g.tensor(logits)("SoftmaxCrossEntropyLoss", *operands, reduction=reductions[reduction], ignore_index=ignored)


def get_affine(g: Graph, shape: Sequence[Size], weight: Value | None, bias: Value | None) -> tuple[Value, Value]:
    return g.tensor(weight or g.full(shape, 1)), g.tensor(bias or g.full(shape, 0))


@rule("layer_norm")
def layer_norm(g: Graph, x: Value, shape: Sequence[Size], weight: Any, bias: Any, epsilon: float, *_: Any) -> Value:
    scale, shift = get_affine(g, shape, weight, bias)
    return g.tensor(x)("LayerNormalization", scale, bias and shift, axis=-len(shape), epsilon=float(epsilon))


@rule("rms_norm")
def rms_norm(g: Graph, x: Value, shape: Sequence[Size], weight: Value | None, epsilon: float | None) -> Value:
    epsilon = torch.finfo(x.widen().dtype).eps if epsilon is None else epsilon
    scale = get_affine(g, shape, weight, None)[0]
    return g.tensor(x)("RMSNormalization", scale, axis=-len(shape), epsilon=float(epsilon))


@rule("group_norm")
def group_norm(g: Graph, x: Value, groups: int, weight: Any, bias: Any, epsilon: float, *_: Any) -> Value:
    affine = get_affine(g, x.shape[1:2], weight, bias)
    return g.tensor(x)("GroupNormalization", *affine, num_groups=groups, epsilon=float(epsilon))


@rule("batch_norm", "native_batch_norm")
def batch_norm(
    g: Graph,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    is_training: bool,
    momentum: float,
    epsilon: float,
    *_: Any,
) -> Any:
    wide = x.widen()
    affine = [part.to(wide.dtype) for part in get_affine(g, x.shape[1:2], weight, bias)]
    if not is_training:
        return wide("BatchNormalization", *affine, mean, variance, epsilon=float(epsilon))
    # With no momentum, ONNX's new statistics are the batch's own. Its variance is biased, and PyTorch's is not.
    zeros = g.full(x.shape[1:2], 0, wide.dtype)
    options: dict[str, Any] = dict(epsilon=float(epsilon), momentum=0.0, training_mode=1)
    result, own_mean, own_variance = g.ops(
        "BatchNormalization", [wide, *affine, zeros, zeros], [wide.dtype] * 3, **options
    )
    if not mean or not variance or 0 in x.shape:
        return result
    count = g.tensor(math.prod(x.shape[:1] + x.shape[2:]), wide.dtype)
    fresh = {3: (mean, own_mean), 4: (variance, own_variance * (count / (count - 1)))}
    return result, {index: new * momentum + old.widen() * (1 - momentum) for index, (old, new) in fresh.items()}


def per_axis(numbers: int | Sequence[int], rank: int) -> list[int]:
    listed = [numbers] if isinstance(numbers, int) else list(numbers)
    return listed * rank if len(listed) == 1 else listed


def slide(g: Graph, op: str, x: Value, rank: int, *operands: Value | None, **attributes: Any) -> Value:
    """Applies a window op over the last `rank` axes, to a tensor that may lack the batch axis."""
    if x.rank > rank + 1:
        return g.tensor(x)(op, *operands, **attributes)
    return g.tensor(x).unsqueeze(0)(op, *operands, **attributes)("Squeeze", g.sizes([0]))


@rule("convolution")
def convolution(
    g: Graph,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    extra: Sequence[int],
    groups: int,
) -> Value:
    rank = weight.rank - 2
    options: dict[str, Any] = dict(strides=per_axis(stride, rank), dilations=per_axis(dilation, rank), group=groups)
    options |= dict(pads=per_axis(padding, rank) * 2, output_padding=per_axis(extra, rank) if is_transposed else None)
    op = "ConvTranspose" if is_transposed else "Conv"
    return slide(g, op, x, rank, g.tensor(weight), bias and g.tensor(bias), **options)


def pool(
    g: Graph, op: str, rank: int, x: Value, size: Any, stride: Any, padding: Any, ceil: bool, **options: Any
) -> Value:
    options |= dict(kernel_shape=per_axis(size, rank), strides=per_axis(stride or size, rank), ceil_mode=int(ceil))
    return slide(g, op, x, rank, pads=per_axis(padding, rank) * 2, **options)


def resize(g: Graph, x: Value, scales: Sequence[float] | None, aligns_corners: bool = False, **options: Any) -> Value:
    if aligns_corners:
        options |= dict(coordinate_transformation_mode="align_corners")
    if aligns_corners or not scales:
        return x("Resize", None, None, g.sizes(g.shape), **options)
    factors = g.op("Concat", *(g.tensor(scale, torch.float32).unsqueeze(0) for scale in (1.0, 1.0, *scales)), axis=0)
    return x("Resize", None, factors, **options)


def add_window_rules(rank: int) -> None:
    @rule(f"conv{rank}d.default")
    def conv(
        g: Graph, x: Value, weight: Value, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
    ) -> Value:
        return convolution(g, x, weight, bias, stride, padding, dilation, False, [0], groups)

    @rule(f"max_pool{rank}d")
    def max_pool(g: Graph, x: Value, size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> Value:
        return pool(g, "MaxPool", rank, x, size, stride, padding, ceil, dilations=per_axis(dilation, rank))

    @rule(f"avg_pool{rank}d")
    def average_pool(
        g: Graph, x: Value, size: Any, stride: Any, padding: Any, ceil: bool, counts_padding: bool, divisor: Any = None
    ) -> Any:
        if divisor is not None:
            return NotImplemented
        return pool(g, "AveragePool", rank, x, size, stride, padding, ceil, count_include_pad=int(counts_padding))

    @rule(f"adaptive_avg_pool{rank}d", f"_adaptive_avg_pool{rank}d")
    def adaptive_pool(g: Graph, x: Value, _: Any) -> Value:
        if set(g.shape[-rank:]) == {1}:
            return x.reduce("ReduceMean", range(-rank, 0), keep=True)
        # Along each axis, a product with the matrix of the windows' weights.
        result = x
        for old, new in zip(x.shape[-rank:], g.shape[-rank:]):
            window, position = g.iota(new), g.iota(old).unsqueeze(1)
            start, end = window * old / new, ((window + 1) * old + (new - 1)) / new
            weights = g.tensor((position >= start)("And", position < end)) / (end - start)
            result = result.permute([*range(x.rank - rank), *range(x.rank - rank + 1, x.rank), x.rank - rank]) @ weights
        return result

    @rule(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(g: Graph, x: Value, _: Any) -> Any:
        if set(g.shape[-rank:]) == {1}:
            return take_extreme(g, "ArgMax", x.reshape([*x.shape[:-rank], -1]), -1, True)
        axes = list(zip(x.shape[-rank:], g.shape[-rank:]))
        if not all(isinstance(old, int) and isinstance(new, int) and old % new == 0 for old, new in axes):
            return NotImplemented
        return pool(g, "MaxPool", rank, x, [old // new for old, new in axes], None, 0, False)

    @rule(f"upsample_nearest{rank}d.vec")
    def nearest(g: Graph, x: Value, sizes: Any, scales: Any) -> Value:
        return resize(g, x, scales, mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor")

    @rule(f"upsample_{['', 'bi', 'tri'][rank - 1]}linear{rank}d.vec")
    def interpolate(g: Graph, x: Value, sizes: Any, aligns_corners: bool, scales: Any) -> Value:
        return resize(g, x, scales, aligns_corners, mode="linear")


for spatial_rank in 1, 2, 3:
    add_window_rules(spatial_rank)

rule("upsample_bicubic2d.vec")(lambda g, x, sizes, aligns, scales: resize(g, x, scales, aligns, mode="cubic"))


@rule("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sample(g: Graph, x: Value, grid: Value, mode: int, padding: int, aligns_corners: bool) -> Value:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return x("GridSample", grid, mode=modes[mode], padding_mode=paddings[padding], align_corners=int(aligns_corners))
