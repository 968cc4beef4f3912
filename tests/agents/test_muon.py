import pytest
import torch

import recurl
from recurl.agents.optim import Muon
from recurl.ops.muon import orthogonal

ENV = "recurl/CartPoleNoVel-v0"
SMALL = dict(seed=0, hidden_size=16, num_envs=4, rollout_length=16, optimizer="muon")


def by_svd(matrix):
    """Four rounds of the quintic, on each singular value alone."""
    u, s, v = torch.linalg.svd(matrix.double(), full_matrices=False)
    s = s / s.norm()
    for _ in range(4):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (u * s @ v).float()


@pytest.mark.parametrize("shape", [(16, 16), (16, 40), (40, 16)])
@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_only_the_singular_values_change(shape, scale):
    matrices = torch.randn(3, *shape)
    expected = torch.stack([by_svd(matrix) for matrix in matrices])
    torch.testing.assert_close(orthogonal(matrices * scale), expected, atol=1e-4, rtol=0)


def test_a_gradient_of_zero_takes_no_step():
    assert not orthogonal(torch.zeros(1, 16, 16)).any()


def test_gates_follow_the_equation_and_the_rest_follows_adam():
    gates, bias, head = (torch.zeros(s, requires_grad=True) for s in [(32, 16), (32,), (2, 16)])
    twins = [weight.detach().clone().requires_grad_() for weight in (bias, head)]
    ours, adam = Muon([gates, bias, head], 0.1), torch.optim.Adam(twins, 0.1, eps=1e-5)
    mean, expected = torch.zeros(32, 16), torch.zeros(32, 16)
    for _ in range(3):
        gates.grad = torch.randn(32, 16)
        for weight, twin in zip((bias, head), twins, strict=True):
            weight.grad = twin.grad = torch.randn_like(weight)
        mean = 0.9 * mean + 0.1 * gates.grad
        ahead = 0.9 * mean + 0.1 * gates.grad
        expected -= 0.1 * 0.2 * 4 * torch.cat([by_svd(gate) for gate in ahead.chunk(2)])
        ours.step(), adam.step()
    torch.testing.assert_close([gates, bias, head], [expected, *twins], atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(16, 16), (17, 40), (45, 19), (63, 21), (96, 130)])
@pytest.mark.parametrize("scale", [0, 1e-20, 1, 1e18])
def test_the_kernel_steps_as_the_definition_does_in_float64(shape, scale):
    torch.manual_seed(0)
    weights = [torch.zeros(shape, dtype=dtype) for dtype in (torch.float32, torch.float64)]
    optimizers = [Muon([weight], 0.1) for weight in weights]
    for _ in range(3):
        gradient = torch.randn(shape) * scale
        for weight, optimizer in zip(weights, optimizers, strict=True):
            weight.grad = gradient.to(weight.dtype)
            optimizer.step()
    torch.testing.assert_close(weights[0], weights[1].float(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", ["PPO", "A2C", "REINFORCE"])
def test_the_setting_changes_the_steps_and_survives_saving(name, tmp_path):
    muon, adam = (getattr(recurl, name)(ENV, **SMALL | {"optimizer": o}) for o in ("muon", "adam"))
    hidden = [dict(agent.learn(1).network.core.named_parameters()) for agent in (muon, adam)]
    assert not any(
        torch.allclose(hidden[0][key], hidden[1][key]) for key in hidden[0] if "w" in key
    )
    muon.save(tmp_path)
    loaded = recurl.load(tmp_path).optimizer
    assert isinstance(loaded, Muon)
    torch.testing.assert_close(loaded.state_dict(), muon.optimizer.state_dict())


def test_an_algorithm_with_another_optimiser_refuses_it():
    class Own(recurl.PPO):
        def build(self):
            super().build()
            self.optimizer = torch.optim.SGD(self.parameters(), 0.1)

    with pytest.raises(recurl.RecurlError, match="optimiser, which Muon cannot replace"):
        Own(ENV, **SMALL)
