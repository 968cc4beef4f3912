"""The compiled operators, against autograd on torch's own modules in float64."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from recurl.agents.optim import Adam, descend
from recurl.losses import masked_mean
from recurl.networks.layers import MLP, Dueling
from recurl.ops import network
from recurl.ops.categorical import FORBIDDEN, score
from recurl.ops.fusion import NotFusable
from recurl.ops.means import masked_means, mean_loss
from recurl.ops.program import Program

widths = st.sampled_from([1, 2, 4, 5, 9, 64, 70, 130])
flags = st.booleans()


def is_compiled(output):
    return output.grad_fn.name() in ("_CompiledBackward", "_WithGradientBackward")


def in_float64(mlp):
    return copy.deepcopy(nn.Sequential(*mlp)).double()


def assert_same_with_gradients(outputs, inputs, expected_outputs, expected_inputs):
    seeds = [torch.randn_like(output) for output in outputs]
    found = [*outputs, *torch.autograd.grad(outputs, inputs, seeds)]
    gradients = torch.autograd.grad(expected_outputs, expected_inputs, [s.double() for s in seeds])
    for value, expected in zip(found, [*expected_outputs, *gradients], strict=True):
        atol = 1e-5 * max(1, expected.abs().max().item())
        torch.testing.assert_close(value.double(), expected.double(), rtol=0, atol=atol)


@given(widths, st.lists(widths, max_size=2), widths, st.sampled_from([8, 33, 67]), flags, flags)
def test_a_stack_equals_linear_layers(width, hidden, size, steps, is_transposed, is_head):
    torch.manual_seed(0)
    mlp = MLP(width, hidden, size) if is_head else MLP(width, [*hidden, size])
    for parameter in mlp.parameters():
        nn.init.normal_(parameter, std=0.3)
    x = torch.randn(width, 4, steps).permute(2, 1, 0)
    x = (x if is_transposed else x.contiguous()).requires_grad_()
    output, plain = mlp(x), in_float64(mlp)
    assert is_compiled(output)
    expected = [plain(x.double())]
    assert_same_with_gradients([output], [x, *mlp.parameters()], expected, [x, *plain.parameters()])


@pytest.mark.parametrize("width", [5, 300])
def test_a_layers_gradients_do_not_depend_on_the_thread_count(width):
    mlp, x, results = MLP(width, [300], 3), torch.randn(9000, width), []
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append(torch.autograd.grad(mlp(x), [*mlp.parameters()], x[:, :3]))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@given(widths, widths)
def test_a_dueling_head_equals_its_equation(width, size):
    head, x = Dueling(MLP(width, [7], size), width, [5]), torch.randn(9, 5, width).requires_grad_()
    output, plain = (
        network.compile(lambda m, p, at: p.output("q", p.module(m, at)), [head], x)(
            x, {}, {}, None
        )[0]["q"],
        copy.deepcopy(head).double(),
    )
    assert is_compiled(output)
    expected = [plain(x.double())]
    assert_same_with_gradients(
        [output], [x, *head.parameters()], expected, [x, *plain.parameters()]
    )


def test_a_frozen_layer_gets_no_gradient_and_keeps_no_input():
    mlp, x = MLP(3, [4], 3), torch.randn(40, 3, requires_grad=True) + 1
    mlp[0].requires_grad_(False)
    x += mlp(x)
    x.sum().backward()
    assert [p.grad is None for p in mlp.parameters()] == [True, True, False, False]


def test_hooks_and_added_layers_still_run():
    mlp, x, seen = MLP(3, [4], 2), torch.randn(40, 3), []
    everywhere = nn.modules.module.register_module_forward_hook
    for register in (mlp[1].register_forward_hook, mlp.register_forward_hook, everywhere):
        with register(lambda module, *_: seen.append(type(module))):
            mlp(x)
    assert seen == [nn.ReLU, MLP, nn.Linear, nn.ReLU, nn.Linear, MLP]
    before = mlp(x)
    torch.testing.assert_close(mlp.append(nn.Tanh())(x), before.tanh())
    replaced = MLP(3, [4], 2)
    replaced.forward = torch.neg
    assert replaced(x).equal(-x)


def test_tools_of_pytorch_see_through_a_layer():
    mlp, x = MLP(3, [], 2), torch.randn(40, 3)
    run, weight = mlp, mlp[0].weight
    slopes = torch.func.grad(lambda x: run(x).sum())(x)
    torch.testing.assert_close(slopes, weight.sum(0).expand(40, 3))
    jacobian = torch.autograd.functional.jacobian(lambda x: run(x)[0], x, vectorize=True)
    torch.testing.assert_close(jacobian[:, 0], weight)
    with torch.autocast("cpu"):
        assert run(x).dtype is torch.bfloat16
    with FlopCounterMode(display=False) as counter:
        run(x)
    assert counter.get_total_flops() == 2 * 40 * 3 * 2


def test_second_derivatives_through_all_operators():
    head, x = MLP(3, [5], 4), torch.randn(20, 2, 3)
    action, valid = torch.randint(4, (20, 2, 1)), torch.rand(20, 2) < 0.7

    def curvature(module, x):
        loss = masked_mean(sum(score([4], action, module(x))), valid)
        slopes = torch.autograd.grad(loss, [*module.parameters()], create_graph=True)
        return torch.autograd.grad(sum(s.square().sum() for s in slopes), [*module.parameters()])

    expected = curvature(in_float64(head), x.double())
    torch.testing.assert_close(curvature(head, x), expected, check_dtype=False, atol=1e-5, rtol=0)


@given(st.lists(st.integers(1, 70), min_size=1, max_size=3), st.sampled_from([0.01, 1, 100]))
def test_scores_equal_torch_distributions(counts, scale):
    torch.manual_seed(0)
    action = torch.stack([torch.randint(count, (7, 3)) for count in counts], -1)
    chosen = torch.cat([nn.functional.one_hot(action[..., k], n) for k, n in enumerate(counts)], -1)
    allowed = chosen.bool() | (torch.rand(chosen.shape) < 0.7)
    raw = (scale * torch.randn(chosen.shape)).requires_grad_()
    scores = score(counts, action, torch.where(allowed, raw, FORBIDDEN))
    assert all(map(is_compiled, scores))
    parts = torch.where(allowed, raw.double(), -1e9).split(counts, -1)
    choices = [torch.distributions.Categorical(logits=part) for part in parts]
    log_prob = sum(choice.log_prob(action[..., k]) for k, choice in enumerate(choices))
    entropy = sum(choice.entropy() for choice in choices)
    assert_same_with_gradients(scores, [raw], [log_prob, entropy], [raw])


def test_a_logit_of_minus_infinity_gets_no_gradient():
    logits = torch.tensor([[[0.0, 0.0, -torch.inf]]], requires_grad=True)
    sum(score([3], torch.zeros(1, 1, 1, dtype=torch.int64), logits)).backward()
    assert logits.grad.flatten().tolist() == pytest.approx([0.5, -0.5, 0])


def test_a_gradient_without_memory_is_not_read():
    weight = nn.Parameter(torch.ones(100))
    with pytest.raises(RuntimeError):  # PyTorch's own answer to the gradient of sgn
        descend(Adam([weight], 0.1), [weight.sgn().sum()], 1, 0.5)


def test_a_nan_logit_shows_and_a_foreign_action_is_refused():
    logits = torch.tensor([[[0.0, torch.nan], [0.0, 0.0]]])
    log_prob, entropy = score([2], torch.zeros(1, 2, 1, dtype=torch.int64), logits)
    assert log_prob.isnan().tolist() == entropy.isnan().tolist() == [[True, False]]
    with pytest.raises(IndexError):
        score([2], torch.full((1, 2, 1), 2), logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_means_count_only_valid_steps(dtype):
    valid = torch.tensor([[True, False], [True, True]])
    a = torch.tensor([[1, torch.nan], [2, 6]], dtype=dtype, requires_grad=True)
    b = torch.tensor([[3, torch.inf], [0, 0]], dtype=dtype, requires_grad=True)
    loss, means = mean_loss([a, b], valid, 6)
    assert torch.is_tensor(loss) == (dtype is torch.float64)
    assert means == masked_means([a, b], valid) == [3, 1]
    loss.backward()
    assert a.grad.tolist() == b.grad.tolist() == [[2, 0], [2, 2]]
    assert masked_means([a, a > 1], valid) == pytest.approx([3, 2 / 3])
    assert masked_means([a], torch.zeros_like(valid)) == [0]


@pytest.mark.parametrize("is_contiguous", [True, False])
@pytest.mark.parametrize("max_norm", [None, 0.5])
def test_a_step_equals_torchs_adam_after_its_clipping(is_contiguous, max_norm):
    values = [torch.randn(70, 3), torch.randn(()), torch.randn(5)]
    values[0] = values[0] if is_contiguous else values[0].T
    ours, theirs = ([nn.Parameter(v.clone().to(t)) for v in values] for t in (torch.float32, float))
    optimizer, reference = Adam(ours, 0.1), torch.optim.Adam(theirs, 0.1, eps=1e-5)

    def loss(weights, step):  # the last weight has a gradient only now and then
        return sum((weight - step).square().sum() for weight in weights[: 2 + step % 2])

    for step in range(6):
        version = ours[0]._version
        norm = descend(optimizer, [loss(ours, step)], 1, max_norm)
        reference.zero_grad()
        loss(theirs, step).backward()
        expected = nn.utils.clip_grad_norm_(theirs, max_norm or torch.inf)
        reference.step()
        assert norm == pytest.approx(expected.item(), rel=1e-5)
        assert ours[0]._version > version or not is_contiguous
    torch.testing.assert_close(ours, theirs, check_dtype=False, atol=1e-5, rtol=0)


@pytest.mark.parametrize("activation", ["relu", "tanh", "elu"])
def test_compiled_activations_equal_torchs_in_float64(activation):
    mlp = MLP(5, (19, 7), 3, activation=activation)
    plain = nn.Sequential(*copy.deepcopy(mlp).double())
    Program(5).module(mlp, 0)  # raises unless all of it is compiled
    x = torch.randn(40, 5) * torch.logspace(-3, 2, 40)[:, None]
    ours, theirs = mlp(x), plain(x.double())
    torch.testing.assert_close(ours, theirs.float(), rtol=1e-4, atol=1e-5)
    ours.sum().backward(), theirs.sum().backward()
    for weight, exact in zip(mlp.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(weight.grad, exact.grad.float(), rtol=1e-4, atol=1e-4)


def test_an_elu_of_another_alpha_is_left_to_torch():
    with pytest.raises(NotFusable):
        Program(2).module(nn.Sequential(nn.Linear(2, 2), nn.ELU(0.5)), 0)
