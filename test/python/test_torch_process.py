"""What a forward pass asks about its process, against eager PyTorch. One process plays each rank in turn."""

import contextlib
import importlib
import os
import sys
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch_models import Net

from headwater.torch import Module, Unsupported, _export

pytestmark = pytest.mark.usefixtures("package")


@pytest.fixture
def traces(package, monkeypatch, tmp_path):
    """Grows with each trace. The cache starts empty."""
    monkeypatch.setenv("HEADWATER_CACHE_DIR", str(tmp_path))
    made, capture = [], _export.Exporter.capture
    monkeypatch.setattr(_export.Exporter, "capture", lambda *arguments: made.append(1) or capture(*arguments))
    return made


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    def write(name, text, folder="site-packages"):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / f"{name}.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path / folder)
        # This has it forgotten after the test.
        monkeypatch.setitem(sys.modules, name, None)
        del sys.modules[name]

    return write


@contextlib.contextmanager
def as_rank(rank, size):
    distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        distributed.destroy_process_group()


@contextlib.contextmanager
def setting(read, write, value):
    old = read()
    write(value)
    try:
        yield
    finally:
        write(old)


def assert_follows(ask, states, traces):
    """One wrapper lives through all states, and a new one in each has only the disk."""
    net, x = Net(lambda net, x: x * ask()), torch.ones(2)
    lasting, answers = Module(net, strict=True), set()
    for state in states:
        with state:
            answers.add(ask())
            for compiled in Module(net, strict=True), lasting:
                torch.testing.assert_close(compiled(x), net(x))
    assert len(traces) == len(answers) > 1


def get_rank():
    return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else -1


def with_rank(rank):
    return mock.patch.dict(os.environ, LOCAL_RANK=rank)


def with_determinism(mode):
    return setting(torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, mode)


QUESTIONS = {
    "rank": (get_rank, lambda: [contextlib.nullcontext(), as_rank(0, 2), as_rank(1, 2), as_rank(0, 2)]),
    "size": (lambda: distributed.group.WORLD.size(), lambda: [as_rank(0, 1), as_rank(0, 2)]),
    "initialized": (
        lambda: int(distributed.is_initialized()),
        lambda: [as_rank(0, 2), contextlib.nullcontext(), as_rank(1, 3)],
    ),
    "environment": (lambda: int(os.getenv("LOCAL_RANK", "0")), lambda: map(with_rank, "121")),
    "setting": (
        lambda: int(torch.are_deterministic_algorithms_enabled()),
        lambda: map(with_determinism, (False, True)),
    ),
    "default_type": (
        lambda: torch.zeros(()).element_size(),
        lambda: [setting(torch.get_default_dtype, torch.set_default_dtype, t) for t in (torch.float, torch.double)],
    ),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_trace_holds_for_the_answers_that_it_got(name, traces):
    ask, make_states = QUESTIONS[name]
    assert_follows(ask, make_states(), traces)


def test_a_librarys_globals_are_watched(traces, write_module, monkeypatch):
    write_module("parallel_state", "RANK = None\nSCALE = 1\ndef get_rank(): return RANK or 0")
    library = importlib.import_module("parallel_state")
    states = [mock.patch.multiple(library, **values) for values in (dict(SCALE=1), dict(RANK=1), dict(SCALE=3))]
    monkeypatch.setitem(globals(), "parallel_state", library)
    assert_follows(lambda: parallel_state.get_rank() + parallel_state.SCALE, states, traces)  # noqa: F821


@pytest.mark.parametrize("folder", ["site-packages", "project"])
def test_a_module_that_the_forward_pass_imports_is_watched(folder, traces, write_module):
    def forward(net, x):
        import late_settings
        from late_settings import OFFSET

        return x * late_settings.SCALE + OFFSET + late_settings.get_rank()

    write_module("late_settings", "RANK, SCALE, OFFSET = 0, 1, 0\ndef get_rank(): return RANK", folder)
    compiled, x = Module(net := Net(forward), strict=True), torch.ones(2)
    torch.testing.assert_close(compiled(x), net(x))
    for name in "RANK", "SCALE", "OFFSET":
        setattr(sys.modules["late_settings"], name, 5)
        torch.testing.assert_close(compiled(x), net(x))
    assert len(traces) == 4


def test_a_librarys_global_is_not_taken_for_an_attribute(traces, write_module):
    write_module("loop", "size = 0\ndef forward(net, x): return x * x.size(0)")
    library = importlib.import_module("loop")
    compiled, x = Module(Net(library.forward), strict=True), torch.ones(2)
    for library.size in range(3):
        torch.testing.assert_close(compiled(x), x * 2)
    assert len(traces) == 1


def count_ranks():
    return distributed.get_world_size() if distributed.is_initialized() else 1


class Replicate(torch.autograd.Function):
    """Only its backward method knows of the other ranks, as at the entrance to a tensor-parallel layer."""

    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return gradient * count_ranks()


@pytest.mark.filterwarnings("ignore::headwater.torch.FallbackWarning")
def test_a_backward_methods_questions_count(traces):
    net, x = Net(lambda net, x: Replicate.apply(x).sum()), torch.ones(2, requires_grad=True)
    Module(net, strict=True)(x)
    with as_rank(0, 3):
        assert torch.autograd.grad(Module(net)(x), x)[0].tolist() == [3, 3]


def test_accelerates_state_is_watched(traces):
    accelerate = pytest.importorskip("accelerate")
    known = dict(accelerate.PartialState(cpu=True)._shared_state)
    states = [mock.patch.dict(accelerate.PartialState._shared_state, known, process_index=index) for index in (0, 1)]
    assert_follows(lambda: accelerate.PartialState().process_index, states, traces)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_a_group_among_the_attributes_is_told_apart(traces):
    for rank in 0, 1:
        with as_rank(rank, 2):
            net = Net(lambda net, x: x * net.group.rank(), group=distributed.group.WORLD)
            assert Module(net, strict=True)(torch.ones(2))[0] == rank


def test_a_collective_is_not_lost_to_a_lone_process(traces):
    def reduces(net, x):
        if distributed.is_initialized():
            distributed.all_reduce(x := x.clone())
        return x * 2

    Module(Net(reduces), strict=True)(torch.ones(2))
    with as_rank(0, 2), pytest.raises(Unsupported, match=r"all_?reduce"):
        Module(Net(reduces), strict=True)(torch.ones(2))


def test_ranks_share_the_trace_of_a_model_that_never_asks(traces):
    for state in contextlib.nullcontext(), as_rank(0, 2), as_rank(1, 3), with_rank("1"):
        with state:
            Module(torch.nn.BatchNorm1d(2), strict=True)(torch.ones(3, 2))
    assert len(traces) == 1
