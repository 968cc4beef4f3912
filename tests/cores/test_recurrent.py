import copy

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from recurl import RecurlError, check_core
from recurl.cores import GRU, LSTM, RNN, Core, Memoryless
from tests.probes import Sum

TWINS = [
    (GRU, nn.GRU, {}),
    (LSTM, nn.LSTM, {}),
    (RNN, nn.RNN, {}),
    (RNN, nn.RNN, {"nonlinearity": "relu"}),
]
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]
any_backend = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def episode_by_episode(module, x, first):
    """The oracle: torch's module on each episode alone."""
    columns = []
    for b in range(x.shape[1]):
        cuts = [t for t in range(1, len(x)) if first[t, b]]
        columns.append(torch.cat([module(part)[0] for part in x[:, b].tensor_split(cuts)]))
    return torch.stack(columns, 1)


def assert_near(got, exact, tolerance=1e-4):
    for ours, theirs in zip(got, exact, strict=True):
        assert (ours.cpu() - theirs).abs().max() <= tolerance * theirs.abs().max() + 1e-9


@pytest.mark.parametrize(("core_class", "module_class", "options"), TWINS)
@any_backend
@given(
    T=st.integers(1, 9),
    B=st.integers(1, 7),
    D=st.sampled_from([1, 5, 131]),
    H=st.sampled_from([3, 11, 16, 64, 67, 130]),
    layers=st.integers(1, 3),
    bias=st.booleans(),
    resets=st.sampled_from([0, 0.3, 1]),
)
def test_outputs_and_gradients_equal_float64_torch(
    core_class, module_class, options, backend, T, B, D, H, layers, bias, resets
):
    torch.manual_seed(T * B)
    module = module_class(D, H, layers, bias=bias, **options)
    core, oracle = core_class.from_torch(module), copy.deepcopy(module).double()
    x, first, weights = (
        torch.randn(T, B, D, requires_grad=True),
        torch.rand(T, B) < resets,
        torch.randn(T, B, H),
    )
    ours = core.unroll(x, core.initial_state(B), first)[0]
    theirs = episode_by_episode(oracle, x.double(), first)
    assert_near(
        [ours, *torch.autograd.grad(ours, [x, *core.parameters()], weights)],
        [theirs, *torch.autograd.grad(theirs, [x, *oracle.parameters()], weights.double())],
    )


@pytest.mark.parametrize(("core_class", "module_class"), [(GRU, nn.GRU), (LSTM, nn.LSTM)])
@pytest.mark.parametrize("scale", [1e-6, 30, 1e30])
def test_tiny_and_saturating_inputs(core_class, module_class, scale):
    module = module_class(1, 20, bias=False)
    core, x = core_class.from_torch(module), scale * torch.randn(12, 3, 1)
    outputs, _ = core.unroll(x, core.initial_state(3), torch.zeros(12, 3))
    assert_near([outputs], [module.double()(x.double())[0]], 1e-5)


@pytest.mark.parametrize("core_class", [GRU, LSTM, RNN])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("device", DEVICES)
def test_every_back_end_equals_the_step_loop(core_class, dtype, device, backend):
    core = core_class(7, 11, 2).to(device, dtype)
    compiled = backend == "compiled" and dtype is torch.float32 and device == "cpu"
    assert core.backend == ("compiled kernels" if compiled else "PyTorch operators")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check_core(core)


class LearnedStart(LSTM):
    def __init__(self):
        super().__init__(4, 6, 2)
        self.start = nn.Parameter(torch.randn(2, 2, 6))

    def initial_state(self, batch):
        return {"c": self.start[0].expand(batch, 2, 6), "h": self.start[1].expand(batch, 2, 6)}


class Doubled(GRU):
    def step(self, x, state):
        output, state = super().step(x, state)
        return 2 * output, state


class Plain(nn.Module):
    """Not a subclass of Core."""

    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(5, 4)

    def initial_state(self, batch):
        return {"h": torch.zeros(batch, 4), "age": torch.zeros(batch, dtype=torch.int64)}

    def step(self, x, state):
        h = self.cell(x, state["h"])
        return h, {"h": h, "age": state["age"] + 1}


class Joined(Core):
    """The textbook form, with complex state."""

    def __init__(self):
        super().__init__()
        self.turn, self.linear = nn.Parameter(torch.full((4,), 0.9j)), nn.Linear(5 + 4, 4)

    def initial_state(self, batch):
        return {"z": torch.zeros(batch, 4, dtype=torch.complex64)}

    def step(self, x, state):
        z = self.turn * state["z"] + self.linear(torch.cat([x, state["z"].real], 1)).tanh()
        return z.imag, {"z": z}


@pytest.mark.parametrize(
    "make", [Joined, LearnedStart, lambda: Doubled(3, 4), Plain, Sum, Memoryless]
)
def test_sound_cores_pass(make, backend):
    assert check_core(make(), 1 if make is Sum else None) is None


def broken(**methods):
    return type("Broken", (Sum,), methods)()


def keeps_state(self, x, state):
    self.start = self.start + 1
    return x + self.start, state


def multiplies(self, x, state, first):
    outputs = []
    for x_t, first_t in zip(x, first, strict=True):
        output, state = self.step(x_t, {"sum": state["sum"] * ~first_t[:, None]})
        outputs.append(output)
    return torch.stack(outputs), state


@pytest.mark.parametrize(
    ("core", "complaint"),
    [
        (broken(initial_state=lambda self, n: (torch.zeros(n, 1),)), "flat dict"),
        (broken(initial_state=lambda self, n: {"sum": torch.zeros(1, n, 1)}), "batch first"),
        (broken(step=lambda self, x, s: (s["sum"].add_(x), s)), "changes the state"),
        (broken(step=keeps_state), "no state on the module"),
        (broken(step=lambda self, x, s: (x - x.mean(), s)), "mixes the rows"),
        (broken(step=lambda self, x, s: Sum.step(self, x, {"sum": s["sum"].detach()})), "detach"),
        (broken(step=lambda self, x, s: (x, {"sum": (s["sum"] + x).detach()})), "detach"),
        (type("Duck", (Plain,), {"unroll": lambda self, x, s, f: (x * 0, s)})(), "unroll"),
        (broken(unroll=multiplies), "NaN"),
        (broken(unroll=lambda self, x, s, f: Core.unroll(self, x, s, f.roll(1, 0))), "reset"),
        (broken(unroll=lambda self, x, s, f: Core.unroll(self, x.detach(), s, f)), "gradient of x"),
        (nn.GRU(1, 1), "from_torch"),
    ],
)
def test_check_core_names_the_broken_rule(core, complaint):
    with pytest.raises(RecurlError, match=complaint):
        check_core(core, None if isinstance(core, Plain) else 1)


@pytest.mark.parametrize("core_class", [GRU, LSTM, RNN])
def test_a_nan_input_spoils_its_own_episode_only(core_class, backend):
    core, x, first = core_class(2, 5), torch.randn(6, 2, 2), torch.zeros(6, 2)
    x[1, 0], first[4, 0] = torch.nan, 1
    spoiled = core.unroll(x, core.initial_state(2), first)[0].isnan().any(2)
    assert spoiled.T.tolist() == [[False, True, True, True, False, False], [False] * 6]


def test_strided_and_broadcast_arguments(backend):
    core = LSTM(4, 6)
    x, first = (
        torch.randn(3, 8, 10).permute(2, 0, 1)[::2, :, ::2],
        torch.tensor([0, 1, 0]).expand(5, 3),
    )
    state = {name: torch.randn(6).expand(3, 1, 6) for name in ("c", "h")}
    torch.testing.assert_close(core.unroll(x, state, first), Core.unroll(core, x, state, first))


@pytest.mark.parametrize(
    ("x", "batch", "first"),
    [
        ((5, 2, 4), 2, (5, 2)),
        ((5, 3), 2, (5, 2)),
        ((0, 2, 3), 2, (0, 2)),
        ((5, 2, 3), 1, (5, 2)),
        ((5, 2, 3), 2, (2, 5)),
    ],
)
def test_wrong_shapes_are_refused(x, batch, first):
    core = GRU(3, 4)
    with pytest.raises(RecurlError, match="must be"):
        core.unroll(torch.zeros(x), core.initial_state(batch), torch.zeros(first))


@pytest.mark.parametrize(
    "module", [nn.LSTM(2, 3), nn.GRU(2, 3, bidirectional=True), nn.GRU(2, 3, 2, dropout=0.5)]
)
def test_from_torch_refuses_what_it_cannot_equal(module):
    with pytest.raises(RecurlError, match=r"from_torch needs an nn\.GRU"):
        GRU.from_torch(module)


def test_backward_can_be_repeated_but_not_after_the_weights_change():
    core, x = GRU(3, 4), torch.randn(5, 2, 3, requires_grad=True)
    loss = core.unroll(x, core.initial_state(2), torch.zeros(5, 2))[0].sum()
    once, twice = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(once, twice)
    with torch.no_grad():
        core.rnn.weight_hh_l0.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_second_derivative_is_refused_not_dropped():
    core, x = GRU(3, 4), torch.randn(5, 2, 3, requires_grad=True)
    outputs, _ = core.unroll(x, core.initial_state(2), torch.zeros(5, 2))
    with pytest.raises(RecurlError, match="no second derivative"):
        torch.autograd.grad(outputs.sum(), x, create_graph=True)


def test_a_reset_at_any_step_replaces_a_carried_state(backend):
    core, x, first = LSTM(3, 4, 2), torch.randn(5, 5, 3), torch.eye(5)
    state = {name: torch.randn(5, 2, 4) for name in ("h", "c")}
    torch.testing.assert_close(core.unroll(x, state, first), Core.unroll(core, x, state, first))
