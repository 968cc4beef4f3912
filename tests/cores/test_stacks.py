"""Each fast path against the loop over `step`, and the properties that each core promises."""

import copy
import functools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import recurl
from recurl import cores
from recurl.cores import Core, check_core
from recurl.errors import RecurlError
from recurl.ops import backend as ops_backend
from recurl.ops.delta import delta_step

SHORT_WINDOW = functools.partial(cores.Transformer, window=6)
modern = pytest.mark.parametrize(
    "make",
    [cores.MinGRU, cores.LRU, SHORT_WINDOW, cores.Delta, cores.Mixed],
    ids=["mingru", "lru", "transformer", "delta", "mixed"],
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["kernels", "pytorch"])
def backend(request, monkeypatch):
    if request.param == "pytorch":
        monkeypatch.setattr(ops_backend, "available", lambda: False)


def shaken(core):
    """Away from the initial weights, whose zeros and ones could hide a fault."""
    for parameter in core.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return core


def outputs(core, x, first=None):
    first = torch.zeros(x.shape[:2]) if first is None else first
    return core.unroll(x, core.initial_state(x.shape[1]), first)[0]


@modern
@pytest.mark.parametrize("sizes", [(3, 11, 2), (68, 68, 1)])
@pytest.mark.parametrize("learned", [False, True])
def test_contract(make, sizes, learned, backend):
    check_core(shaken(make(*sizes, learn_initial_state=learned)))


@modern
def test_contract_where_the_products_are_compiled_too(make):
    check_core(shaken(make(70, 68)), steps=9, batch=100)


@modern
def test_contract_in_float64(make):
    check_core(shaken(make(3, 12, 2, learn_initial_state=True)).double(), tolerance=1e-11)


@pytest.mark.parametrize("make", [cores.GRU, cores.LSTM, cores.RNN])
def test_classic_cores_with_a_learned_initial_state(make, backend):
    check_core(shaken(make(3, 11, 2, learn_initial_state=True)))


@pytest.mark.parametrize(("window", "steps"), [(2, 9), (70, 9), (70, 270)])
def test_windows_shorter_and_longer_than_the_sequence(window, steps, backend):
    core = cores.Transformer(3, 8, window=window, learn_initial_state=True)
    check_core(shaken(core), steps=steps, batch=2)


@modern
def test_a_subclass_may_start_from_any_state(make, backend):
    core = shaken(make(3, 8))
    start = {k: torch.rand_like(v[0]) + 3 for k, v in core.initial_state(1).items()}
    core.initial_state = lambda batch: {k: torch.stack([v] * batch) for k, v in start.items()}
    check_core(core)


@pytest.mark.parametrize("base", [cores.MinGRU, cores.LRU, cores.Transformer, cores.Delta])
def test_a_subclass_with_its_own_step_runs_the_loop(base):
    class Doubled(base):
        def step(self, x, state):
            return super().step(2 * x, state)

    core = Doubled(3, 8)
    check_core(core, steps=5)
    assert core.backend == "step loop, as Doubled has a step of its own"


@modern
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nothing_crosses_an_episode_start(make, poison, backend):
    core, x, first = make(3, 8, 2), torch.randn(11, 2, 3), torch.zeros(11, 2)
    x[2, 0], first[5, 0] = poison, 1
    got = outputs(core, x, first)
    assert got[2:5, 0].isnan().all()
    torch.testing.assert_close(got[:2], outputs(core, x[:2]))
    torch.testing.assert_close(got[5:, :1], outputs(core, x[5:, :1]))


@modern
@pytest.mark.parametrize("scale", [1, 1000])
@pytest.mark.slow
def test_ten_thousand_steps_agree_with_float64(make, scale):
    core, x = make(4, 8), (scale * torch.randn(10_000, 1, 4)).requires_grad_()
    got = outputs(core, x)
    exact = outputs(copy.deepcopy(core).double(), x.detach().double())
    gradients = torch.autograd.grad(got[..., 0].sum(), [x, *core.parameters()])
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert (got - exact).abs().mean() < 1e-4


@pytest.mark.parametrize("make", [cores.MinGRU, cores.LRU, cores.LSTM])
def test_untrained_cores_pass_gradient_over_a_thousand_steps(make):
    x = torch.randn(1000, 1, 32, requires_grad=True)
    (gradient,) = torch.autograd.grad(outputs(make(32, 32), x)[-1, 0, 0], x)
    sizes = gradient.norm(dim=(1, 2))
    assert sizes[:20].mean() > 1e-5 * sizes[-1]


@pytest.mark.parametrize("layers", [1, 2])
def test_each_transformer_layer_reaches_one_window_back(layers, backend):
    x = torch.randn(20, 1, 3, requires_grad=True)
    (gradient,) = torch.autograd.grad(outputs(SHORT_WINDOW(3, 8, layers), x)[-1, 0, 0], x)
    assert gradient.any(-1).flatten().tolist() == [t >= 19 - 5 * layers for t in range(20)]


def test_the_transformer_knows_order_and_not_the_time():
    core, x = SHORT_WINDOW(3, 8), torch.randn(30, 1, 3)
    last = outputs(core, x)[-1]
    torch.testing.assert_close(outputs(core, x[-6:])[-1], last)
    assert not torch.allclose(outputs(core, x[[24, 25, 26, 28, 27, 29]])[-1], last, atol=1e-3)


def test_mingru_follows_its_equation():
    memory, x = shaken(cores.MinGRU(4, 4)).blocks[0].memory, torch.randn(2, 4)
    h = torch.randn(2, 1, 4)
    expected = torch.lerp(memory.candidate(x), h[:, 0], memory.keep(x))
    torch.testing.assert_close(memory.step(x, {"h": h})[0], expected)


def test_lru_follows_its_equation_in_complex_numbers():
    memory, x = shaken(cores.LRU(4, 4)).double().blocks[0].memory, torch.randn(2, 4).double()
    h = torch.randn(2, 2, 4).double()
    factor = torch.complex(-memory.nu.exp(), memory.theta.exp()).exp()
    drive = (1 - factor.abs() ** 2).sqrt() * torch.complex(*memory.write(x).chunk(2, -1))
    after = memory.step(x, {"h": h})[1]["h"]
    torch.testing.assert_close(
        torch.complex(*after.unbind(1)), factor * torch.complex(*h.unbind(1)) + drive
    )


@modern
def test_a_traced_step_equals_the_step(make):
    core, x = shaken(make(3, 8)), torch.randn(9, 2, 3)
    with torch.no_grad():
        _, state = Core.unroll(core, x, core.initial_state(2), torch.zeros(9, 2))
    traced = make_fx(lambda *inputs: core.step(*inputs))(x[0], core.initial_state(2))
    torch.testing.assert_close(traced(x[1], state), core.step(x[1], state))


def test_bad_arguments_are_named():
    with pytest.raises(RecurlError, match="window"):
        cores.Transformer(3, 8, window=1)
    with pytest.raises(RecurlError, match="hidden_size"):
        cores.LRU(3, 0)
    with pytest.raises(RecurlError, match="Lower attention_window"):
        recurl.PPO("CartPole-v1", core="transformer", attention_window=10**12)
    with pytest.raises(RecurlError, match="return a parameter"):
        recurl.PPO("CartPole-v1", core=cores.GRU(3, 8), learn_initial_state=True)


def test_the_delta_rule_replaces_one_keys_value_and_fades_the_others():
    def step(matrix, query, key, value, decay=1.0, strength=1.0):
        terms = query, key, value, [decay, strength]
        read, matrix = delta_step(matrix, *(torch.tensor([x], dtype=torch.float64) for x in terms))
        return read[0].tolist(), matrix

    left, right = [3, 4], [-8, 6]  # at a right angle, and of any length
    _, matrix = step(torch.zeros(1, 1, 2, 2).double(), left, left, [1, 2])
    read, matrix = step(matrix, left, right, [5, 7])
    assert read == pytest.approx([1, 2])
    read, matrix = step(matrix, left, left, [9, 0], decay=0.5, strength=0.25)
    assert read == pytest.approx([0.75 * 0.5 + 0.25 * 9, 0.75 * 1])
    assert step(matrix, right, left, [0, 0], strength=0)[0] == pytest.approx([2.5, 3.5])


@pytest.mark.parametrize("heads", [1, 2, 5, 10])
def test_the_delta_rule_with_any_number_of_heads(heads):
    check_core(shaken(cores.Delta(3, 40, heads=heads, learn_initial_state=True)))
