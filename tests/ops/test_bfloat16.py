import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import recurl
from recurl.networks.layers import MLP
from recurl.ops import backend

needs_it = pytest.mark.skipif(not backend.has_bfloat16(), reason="this CPU has no bfloat16")


def without_ties(x):
    return (x.view(torch.int32) | 1).view(torch.float32)


def rounded(x):
    return x.detach().bfloat16().double()


@needs_it
@settings(max_examples=25)
@given(st.integers(32, 63), st.integers(1, 150), st.integers(32, 300))
def test_backward_multiplies_rounded_factors_and_forward_is_exact(rows, inputs, outputs):
    module = MLP(inputs, (), outputs)
    layer = next(one for one in module.modules() if isinstance(one, nn.Linear))
    layer.weight.data = without_ties(torch.randn(outputs, inputs))
    x = without_ties(torch.randn(rows, inputs)).requires_grad_()
    d_y = without_ties(torch.randn(rows, outputs))
    with backend.bfloat16_gradients(True):
        y = module(x)
        y.backward(d_y)
    assert torch.equal(y, module(x))
    close = {"atol": 2e-4, "rtol": 0, "check_dtype": False}
    torch.testing.assert_close(x.grad, rounded(d_y) @ rounded(layer.weight), **close)
    torch.testing.assert_close(layer.weight.grad, rounded(d_y).T @ rounded(x), **close)


def gradient_of_one_step(threads=1, **given):
    torch.set_num_threads(1)
    agent = recurl.PPO("CartPole-v1", seed=0, hidden_size=96, epochs=1, minibatches=1, **given)
    torch.set_num_threads(threads)
    agent.learn(1)
    return torch.cat([x.grad.flatten() for x in agent.network.parameters()]), agent.backend


@needs_it
def test_the_setting_changes_gradients_a_little_and_alike_on_any_threads():
    (exact, _), (near, told) = gradient_of_one_step(), gradient_of_one_step(bfloat16=True)
    assert 0 < (near - exact).norm() < 0.01 * exact.norm()
    assert "gradients: bfloat16 in kernels" in told
    assert torch.equal(near, gradient_of_one_step(3, bfloat16=True)[0])


def test_another_cpu_stays_in_float32_and_says_so(monkeypatch):
    monkeypatch.setattr("recurl.ops.cpu.jit.HAS_BFLOAT16", False)
    found, told = gradient_of_one_step(bfloat16=True)
    assert torch.equal(found, gradient_of_one_step()[0])
    assert "gradients: float32" in told
