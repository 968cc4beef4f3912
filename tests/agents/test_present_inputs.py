"""The settings `observation_change` and `skip_connection`."""

import copy
import math

import pytest
import torch
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st

import recurl
from recurl.networks.change import Change
from recurl.networks.network import as_one_program
from tests.envs import CueRecall, Scripted
from tests.objectives.helpers import shaken

BOTH = {"observation_change": True, "skip_connection": True, "core": "gru", "seed": 0}


def test_the_change_is_0_at_a_start_and_goes_on_from_a_state():
    change, x = Change(1), torch.tensor([1.0, 3, 50, 49, 49.5])[:, None, None]
    change.gain.fill_(2)
    first = torch.tensor([False, False, True, False, False])[:, None]
    early, state = change(x[:4], change.initial_state(1), first[:4])
    late, _ = change(x[4:], state, first[4:])
    expected = [4 * math.tanh(2 * step / 4) for step in (0, 2, 0, -1, 0.5)]
    assert torch.cat([early, late]).flatten().tolist() == pytest.approx(expected)


def test_the_gain_brings_a_small_change_to_1_and_ignores_resets():
    def env():
        return Scripted([0, 0.01, 0.02], [50, 50.01, 50.02], final=25)

    change, x = Change(2), torch.tensor([[0, 7], [0.01, 7], [0.02, 7], [9, 7]])[:, None]
    first, valid = torch.tensor([[1, 0, 0, 1], [1, 1, 1, 0]]).bool()[..., None]
    change.update(x, first, valid)
    assert change.gain.tolist() == pytest.approx([100, 1])
    agent = recurl.DRQN(env, learning_starts=999, **BOTH).learn(1)
    assert agent.network.change.count == agent.steps


@given(
    st.sampled_from([1, 8, 19]),
    st.sampled_from([(1, 1), (7, 3), (4, 40)]),
    st.booleans(),
    st.sampled_from(["gru", "lstm"]),
)
def test_the_kernel_has_the_values_and_gradients_of_float64(size, shape, has_history, core):
    torch.manual_seed(0)
    space = Box(-9, 9, (size,))
    settings = BOTH | {"core": core, "hidden_size": 5, "prev_action": has_history}
    env = CueRecall(space=space, draw=lambda *_: space.sample())
    network = shaken(recurl.PPO(env, **settings)).network
    network.change.gain.uniform_(0.5, 3)
    as_one_program(network)
    widths, first = network.encoder.widths, torch.rand(shape) < 0.2
    features = {name: torch.randn(math.prod(shape), width) for name, width in widths.items()}
    state = {name: torch.randn_like(x) for name, x in network.initial_state(shape[1]).items()}
    state["has_previous_input"] = (state["has_previous_input"] > 0).float()

    def results(network, dtype):
        own, before = ({k: x.to(dtype).clone() for k, x in d.items()} for d in (features, state))
        leaves = [x.requires_grad_() for x in (*own.values(), before["previous_input"])]
        memory, after = network.remember(own, before, first)
        loss = memory.sin().sum() + after["previous_input"].square().sum()
        gradients = torch.autograd.grad(loss, [*leaves, network.encoder.mlp[0].weight])
        return [x.double() for x in (memory, *map(after.get, state), *gradients)]

    exact = results(copy.deepcopy(network).double(), torch.float64)
    torch.testing.assert_close(results(network, torch.float32), exact, atol=2e-4, rtol=1e-3)


def test_the_heads_read_the_core_the_inputs_and_their_change():
    network = recurl.PPO(CueRecall, hidden_size=5, **BOTH).network
    x, first = torch.randn(2, 6), torch.zeros(2, 1, dtype=torch.bool)
    memory, state = network.remember({"obs": x}, network.initial_state(1), first)
    expected = torch.cat([state["h"].flatten(), x[1], 4 * ((x[1] - x[0]) / 4).tanh()])
    torch.testing.assert_close(memory[1, 0], expected)


def test_ppo_learns_on_what_it_acted_on():
    agent = recurl.PPO(CueRecall, learning_rate=0, num_envs=2, rollout_length=12, **BOTH)
    assert max(abs(metrics["kl"]) for metrics in agent.updates(60)) < 1e-7
    assert "loss: compiled" in agent.backend


def test_a_warm_start_keeps_the_gain():
    source = recurl.PPO(CueRecall, num_envs=2, **BOTH).learn(1)
    agent = recurl.PPO(CueRecall, warm_start=source, num_envs=2, seed=1).learn(1)
    assert torch.equal(agent.policy_network.change.gain, source.network.change.gain)
    assert not source.network.change.gain.eq(1).any()
