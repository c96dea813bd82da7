"""The translation of PyTorch's ops. Each case is traced once, and compared with eager PyTorch at other sizes too."""

import copy

import pytest
import torch
import transformers.integrations.moe  # noqa: F401
from torch import nn
from torch.nn import functional as F
from torch_models import Net, assert_agrees

from headwater.torch import FallbackWarning, Module

pytestmark = pytest.mark.usefixtures("package")


def in_place(net, x, ids):
    y = x * 2
    row, flat = y[:, 0], y.view(-1)
    y[:, 1:] = y[:, :-1].clone()
    y.transpose(0, 1)[2].add_(1)
    row.mul_(3)
    y[ids > 2] = 0.5
    shifted = ids.new_zeros(ids.shape)
    shifted[:, 1:] = ids[:, :-1]
    shifted.masked_fill_(shifted == 1, 4)
    with torch.no_grad():
        scale = x.abs().mean()
        net.calls += 1
        net.average.mul_(0.9).add_(scale, alpha=0.1)
    return y, row + flat.sum(), shifted, x * scale * net.average, x * x.detach(), net.table(shifted) @ net.tied.weight.T


def pointwise(net, x, ids):
    small, positive = x * 1e-4, x.abs() + 0.5
    return [
        *(f(x) for f in (F.gelu, F.silu, F.softplus, F.elu, F.logsigmoid, F.relu6, F.hardsigmoid, F.mish, torch.trunc)),
        *(f(positive) for f in (torch.rsqrt, torch.log2, torch.log1p, torch.expm1, torch.erfc, torch.reciprocal)),
        *(
            torch.log1p(small),
            torch.expm1(small),
            F.glu(x),
            2**x,
            positive**x,
            1 - x,
            x % 0.7,
            x.detach() // 0.7,
            x.lerp(small, 0.3),
        ),
        *(x.clamp(-0.5, 0.5), x.clamp(max=small), torch.where(x > 0, x, 0.0), x.nan_to_num(), x.addcmul(x, x, value=2)),
        *(
            (ids - 3) // 2,
            (ids - 3) % 2,
            ids / 2,
            (ids > 1) & ~(ids == 3),
            ids > 1.5,
            x.to(torch.int32),
            x.half() * 0.1,
        ),
        x * x.shape[1] ** -0.5 + torch.arange(0, 1, 1 / 6, device=x.device),
    ]


def movement(net, x, ids):
    rows = torch.arange(x.shape[0], device=x.device)
    return [
        *(x.flip(1), x.roll(2, 1), x[:, 1::2], x[:, -2:], x.narrow(1, -2, 2), x.mT, x.movedim(0, 2), x.repeat(2, 1, 2)),
        *(
            *x.chunk(2, -1),
            *x.split([1, 5], -1),
            x.unbind(-1)[3],
            x.repeat_interleave(2, 1),
            x.unfold(2, 3, 2),
            x.tril(1),
        ),
        *(F.pad(x, (1, -2, 0, 1), value=2), F.pad(x, (2, 1), "reflect"), torch.stack([x, -x], 2), x.diagonal(1, 1, 2)),
        *(x[rows, -1], x[rows[:, None], :, ids], x[..., ids[0]], x.gather(2, ids[..., None]), F.one_hot(ids, 6)),
        *(x.scatter_add(2, ids[..., None], x[..., :1]), x.scatter(2, ids[..., None], 1.0), x.index_add(0, rows * 0, x)),
        *(x[ids > 2].sum(0), x.masked_scatter((ids > 2)[..., None], x * 2), x.masked_select(x > 0).sum()),
        *(x.masked_fill((ids == 0)[..., None], -1), x.expand(2, -1, -1, -1)),
    ]


def reductions(net, x, ids):
    labels = ids.where(ids > 0, -100)
    return [
        *(
            x.sum(),
            x.mean((0, 2), keepdim=True),
            x.amax(1),
            *x.max(-1),
            x.argmin(1),
            (ids > 3).any(1),
            x.var(1),
            x.std(),
        ),
        *(x.logsumexp(1), x.cumsum(1), *x.topk(2), *x.sort(-1), x.norm(dim=-1), F.normalize(x, 1), x.log_softmax(1)),
        *(torch.einsum("bsd,btd->bst", x, x), F.cosine_similarity(x, x.flip(0), -1), F.rms_norm(x, [6]), x.prod(-1)),
        *(F.cross_entropy(x.mT, labels, label_smoothing=0.1), F.nll_loss(x.flatten(0, 1), labels.flatten())),
        *(F.cross_entropy(x[:, 0], x[:, 1].softmax(-1)), F.binary_cross_entropy_with_logits(x, x.sigmoid().detach())),
        *(F.smooth_l1_loss(x, x.flip(0)), F.kl_div(x, x.softmax(-1), reduction="batchmean"), F.l1_loss(x, x * 2)),
        F.scaled_dot_product_attention(x, x, x, (ids > 0)[:, None]),
        net.attention(x, x, x, need_weights=True)[0],
    ]


def windows(net, x, ids):
    image = net.norm(net.conv(x[:, :3, :, None] * x[:, :3, None]))
    return [
        *(F.max_pool2d(image, 3, 2, 1), F.avg_pool2d(image, 2), F.adaptive_avg_pool2d(image, (4, 3)), net.up(image)),
        *(
            F.interpolate(image, scale_factor=2.0),
            F.interpolate(image, (7, 9), mode="bilinear"),
            F.group_norm(image, 2),
        ),
        *(F.instance_norm(image), F.pixel_shuffle(image, 2), net.line(x.mT), F.unfold(image, 2)),
    ]


# Later versions of PyTorch have no TorchScript.
@getattr(torch.jit, "script", lambda function: function)
def count_tokens(x: torch.Tensor):
    return torch.tensor(min(x.size(1), 8))


def layers(net, x, ids):
    span, rows = count_tokens(x), ids[..., None].expand_as(x)
    offsets, prior = torch.arange(len(x), device=x.device) * 2, torch.distributions.Normal(x, x.exp())
    return [
        *(net.bag(ids), net.bag(ids.flatten(), offsets), net.bilinear(x, x.sin()), torch.cdist(x, x.cos())),
        F.embedding_bag(ids, net.bag.weight, mode="sum", per_sample_weights=x[..., 0]),
        *(x.scatter_reduce(1, rows, x.cos(), kind, include_self=kind != "mean") for kind in ("sum", "mean", "amax")),
        *(F.adaptive_max_pool1d(x, 1), F.adaptive_max_pool1d(x, 3), x.cumprod(-1), prior.log_prob(x * 2)),
        F.cross_entropy(x[..., 0], (ids[:, 0] * 3).clamp(0, x.shape[1]), ignore_index=x.shape[1], reduction="sum"),
        net.positions[8 - span : 8 + span] * x.sum(),
        torch.zeros_like(x).uniform_(span / 2, span / 2) * x,
    ]


def recurrent(net, x, ids):
    return net.lstm(x[:, :3]), net.gru(x[:, :3])


def rotary(net, x, ids):
    z = torch.view_as_complex(x.unflatten(-1, (3, 2)))
    turns = torch.polar(x[..., :3].abs(), ids[..., None] * x[..., 3:]) * 0.5
    joined = torch.cat([*turns.split([1, 2], -1), x[..., :1]], -1).transpose(0, 1)[1:]
    mixed = (1j * x).exp() - torch.complex(x, x[:1]).conj() * (2 - 3j) + 1
    products = z * turns, x[..., :3] * z, z * net.turns.to(x.device)[ids], z.to(torch.complex128).sum(1), joined
    return *map(torch.view_as_real, products), mixed.real, mixed.imag


def tiny_products(net, x, ids):
    matrices = x.unflatten(-1, (2, 3))
    return (
        matrices @ matrices.mT.sin(),
        matrices @ x[..., :3, None],
        torch.einsum("bsij,bski->sbkj", matrices, matrices.mT),
    )


def mapped(net, x, ids):
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    def sees(row, query, key):
        return (key <= query) & (ids[row, key] > 0) | (ids[row, query] == ids[row, key])

    for axes in (None, None, 0), (None, 0, None), (0, None, None):
        sees = torch.vmap(sees, axes)
    rows, places = (torch.arange(size, device=x.device) for size in ids.shape)
    with TransformGetItemToIndex():
        mask = sees(rows, places, places)
    return mask, torch.vmap(lambda row: (row.sin() @ row.T).softmax(-1) * row.detach().sum(), 1)(x)


def groups(net, x, ids):
    def multiply(function, rows, weights, owners):
        ends = torch.histc(owners.float(), 6, 0, 5).cumsum(0, dtype=torch.int32)
        return function(rows, weights.mT, offs=ends)

    rows, fallback = F.pad(x, (0, 2)).flatten(0, 1), torch.ops.transformers.grouped_mm_fallback
    # Sums of these are exact in bfloat16, the only type that PyTorch's own op can be traced in.
    signs = [tensor.detach().sign().bfloat16() for tensor in (rows, net.experts)]
    spreads = {"even": ids, "all in one": ids * 0 + 4, "empty groups": ids % 2 * 3, "rows left over": ids + 1}
    return (
        *(multiply(fallback, rows, net.experts, owners) for owners in spreads.values()),
        multiply(F.grouped_mm, *signs, ids),
        *(torch.histc(x.detach(), 5, *limits) for limits in ((-1, 0.5), (0, 0))),
        torch.histc(x.detach() * 0, 3),
    )


def build_in_place():
    net = Net(in_place, table=nn.Embedding(6, 3, padding_idx=0), tied=nn.Linear(3, 6, bias=False))
    net.tied.weight = net.table.weight
    net.register_buffer("calls", torch.tensor(0))
    net.register_buffer("average", torch.ones(()))
    return net


CASES = {
    "in_place": build_in_place,
    "layers": lambda: Net(
        layers,
        bag=nn.EmbeddingBag(6, 3, padding_idx=1),
        bilinear=nn.Bilinear(6, 6, 2),
        positions=nn.Parameter(torch.randn(16)),
    ),
    "recurrent": lambda: Net(
        recurrent, lstm=nn.LSTM(6, 4, batch_first=True, bidirectional=True), gru=nn.GRU(6, 4, 2, batch_first=True)
    ),
    "rotary": lambda: Net(rotary, turns=torch.randn(6, 3, dtype=torch.complex64)),
    "tiny_products": lambda: Net(tiny_products),
    "mapped": lambda: Net(mapped),
    "groups": lambda: Net(groups, experts=nn.Parameter(torch.randn(6, 8, 8))),
    "pointwise": lambda: Net(pointwise),
    "movement": lambda: Net(movement),
    "reductions": lambda: Net(reductions, attention=nn.MultiheadAttention(6, 2, batch_first=True)),
    "windows": lambda: Net(
        windows,
        conv=nn.Conv2d(3, 4, 3, padding="same", bias=False).to(memory_format=torch.channels_last),
        norm=nn.BatchNorm2d(4),
        up=nn.ConvTranspose2d(4, 2, 3, 2, output_padding=1),
        line=nn.Conv1d(6, 4, 2, groups=2),
    ),
}


@pytest.mark.parametrize("case", [pytest.param(c, marks=[pytest.mark.sweep] * (c != "in_place")) for c in CASES])
def test_ops_agree_with_pytorch(case, torch_device):
    torch.manual_seed(0)
    eager = CASES[case]().to(torch_device)
    compiled = Module(copy.deepcopy(eager), strict=True)
    for batch, length in (3, 7), (4, 9):
        x = torch.randn(batch, length, 6, device=torch_device, requires_grad=True)
        assert_agrees(compiled, eager, x, torch.randint(6, (batch, length), device=torch_device))


def test_grouped_products_are_left_to_pytorch_unless_strict(torch_device):
    eager = CASES["groups"]().to(torch_device)
    x, ids = torch.randn(3, 7, 6, device=torch_device), torch.randint(6, (3, 7), device=torch_device)
    with pytest.warns(FallbackWarning, match="grouped products .* strict mode"):
        assert_agrees(Module(copy.deepcopy(eager)), eager, x, ids)
