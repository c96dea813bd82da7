"""Small PyTorch models, and a comparison of a compiled model with the eager one."""

import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


class Net(torch.nn.Module):
    """A module made of a function, which gets the module first, and of the module's parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def regressor(*extra):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(4, 8), *extra, torch.nn.Tanh(), torch.nn.Linear(8, 2))
    return Net(lambda net, x, y: torch.nn.functional.mse_loss(net.layers(x), y), layers=layers)


def half_read():
    """The loss reads nothing of `dropped`, whose gradient is zero, and PyTorch never reaches `spare`."""

    def forward(net, x, y):
        joined = torch.cat([net.kept(x), net.dropped(x)], 1).tanh()
        return torch.nn.functional.mse_loss(joined[:, :2], y), net.spare(x)

    torch.manual_seed(0)
    layers = {name: torch.nn.Linear(4, 2) for name in ("kept", "dropped", "spare")}
    return Net(forward, **layers)


def rows(count, seed=0, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(count, width, generator=generator).to(device) for name, width in (("x", 4), ("y", 2))}


def move(tree, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)


def assert_close(actual, expected, tolerance=1e-4):
    """Compares dictionaries of tensors. Each is held to its own size, down to a hundredth of the largest."""
    assert actual.keys() == expected.keys()
    sizes = {
        name: float(t.detach().double().abs().nan_to_num(0, 0, 0).max()) for name, t in expected.items() if t.numel()
    }
    for name, size in sizes.items():
        limit = tolerance * max(size, 1e-2 * max(sizes.values()))
        torch.testing.assert_close(actual[name], expected[name], rtol=0, atol=limit, msg=lambda m, n=name: f"{n}: {m}")


def observe(model, args, kwargs):
    """The outputs, the gradients of a weighted sum of them, and the buffers afterwards."""
    args, kwargs = copy.deepcopy((args, kwargs))
    model.zero_grad()
    outputs = [leaf for leaf in tree_leaves(model(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]
    terms = [
        (t * torch.arange(t.numel(), device=t.device).cos().view(t.shape)).sum() for t in outputs if t.requires_grad
    ]
    if terms:
        sum(terms).backward()
    sources = dict(model.named_parameters()) | dict(enumerate(tree_leaves((args, kwargs))))
    gradients = {name: t.grad for name, t in sources.items() if getattr(t, "grad", None) is not None}
    return [{i: t} for i, t in enumerate(outputs)] + [gradients, dict(model.named_buffers())]


def assert_agrees(compiled, eager, *args, **kwargs):
    for actual, expected in zip(observe(compiled, args, kwargs), observe(eager, args, kwargs), strict=True):
        assert_close(actual, expected)


def assert_same_gradients_in_half(model, batches):
    """Compares a Hugging Face model on a GPU with a copy that is compiled for float16."""
    from headwater.torch import Module

    own = copy.deepcopy(model.cuda())
    compiled = Module(own, precision="fp16", strict=True)
    for batch in batches:
        for either in model, compiled:
            either.zero_grad()
            (64 * either(**move(dict(batch), "cuda")).loss).backward()
        for (name, weight), exact in zip(own.named_parameters(), model.parameters()):
            assert (weight.grad - exact.grad).norm() < 1e-2 * exact.grad.norm(), name
