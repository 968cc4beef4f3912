"""What SAC does beyond the other algorithms that learn from replay."""

import dataclasses
import math

import gymnasium as gym
import numpy as np
import pytest
import torch

import recurl
from recurl.returns import n_step_returns
from recurl.settings import SACSettings
from recurl.settings.presets import under
from tests.exporting.helpers import BOX, Sampled
from tests.off_policy.helpers import QUICK, cue_task, pairs, sample, scripted, summing, targets
from tests.probes import batches_of

CUE = cue_task(recurl.SAC)


def test_a_trace_mixes_the_next_value_with_the_next_return():
    reward, value, trace = torch.tensor([[1.0, 2, 4], [10, 20, 40], [0, 0.25, 0.5]])[..., None]
    never = torch.zeros(3, 1, dtype=torch.bool)
    returns = n_step_returns(reward, value, never, never, 0.5, 3, trace=trace)[:, 0].tolist()
    last = 4 + 0.5 * 40
    second = 2 + 0.5 * (0.5 * 20 + 0.5 * last)
    assert returns == [1 + 0.5 * (0.75 * 10 + 0.25 * second), second, last]


def test_a_trace_over_a_whole_window_gives_what_a_long_sum_gives():
    reward, value, trace = torch.rand(3, 9, 40, dtype=torch.float64)
    terminated, truncated, gap = torch.rand(3, 9, 40) < 0.15
    gap[-1] = True  # so no sum has more than 8 rewards
    value[terminated] = reward[gap] = math.nan
    steps = reward, value, terminated, truncated, 0.9
    torch.testing.assert_close(*(n_step_returns(*steps, n, ~gap, trace) for n in (8, 9)))


@pytest.mark.parametrize(
    ("noise", "share"), [(0, 0.8), (1, 0.8), (2, 0.8 * math.exp(-1.5)), (9, 0)]
)
def test_a_target_follows_a_stored_action_as_far_as_the_policy_would_take_it(noise, share):
    env = scripted(recurl.SAC, [1, 2], rewards=[[0, 100]])
    agent = summing(recurl.SAC, env, gamma=1, n_step=2, trace_lambda=0.8).learn(8)
    head, batch = agent.network.heads["action"][0], sample(agent)
    head.weight.data[:], head.bias.data[:] = 0, torch.tensor([0.3, math.log(0.1)])
    batch.action[:] = math.tanh(0.3 + 0.1 * noise)
    first = {value for x, value in pairs(batch, targets(agent, batch)) if x == 1}
    # A return that the window cuts short is less.
    assert max(first) == pytest.approx((1 - share) * 3 + share * 100, abs=1e-2)


def test_long_and_short_windows_take_turns_with_as_many_rows():
    sizes = dict(bptt_length=8, short_length=2, long_interval=3, burn_in=1, train_every=20)
    batches = batches_of(recurl.SAC(CUE, **QUICK | sizes))
    shapes = [tuple(batch.valid.shape) for batch in batches[:4]]
    assert shapes == [(1 + 8 + 1, 4), (1 + 2 + 1, 16), (1 + 2 + 1, 16), (1 + 8 + 1, 4)]


@pytest.mark.parametrize(
    "settings", [{"shared_core": False}, {"core": "transformer"}, {"critic_core": "none"}]
)
def test_without_a_state_to_start_from_all_windows_are_long(settings):
    agent = recurl.SAC(CUE, **QUICK | {"bptt_length": 8} | settings)
    agent.learn_from = lambda batch: lengths.add(len(batch.valid))
    lengths = set()
    agent.learn(1)
    assert lengths == {agent.settings.burn_in + 8 + 1}


def test_a_stored_state_gives_the_learner_the_actors_memory():
    still = {"learning_starts": 10**9, "normalize_observations": False, "num_envs": 1}
    agent = recurl.SAC(cue_task(recurl.SAC, delay=50), **QUICK | still, rollout_length=40)
    rollout = agent.collect(agent.collector)
    agent.train_step(rollout)
    acted, _ = agent.network.remember(agent.features(rollout), rollout.state, rollout.first)
    batch = agent.replay.sample_windows(30, 2, agent.rng)
    learned = agent.remember(agent.network, batch, agent.features(batch))[batch.valid]
    is_row = (batch.inputs["obs"][batch.valid][:, None] == rollout.inputs["obs"][:, 0]).all(-1)
    torch.testing.assert_close(learned, acted[is_row.int().argmax(1), 0])


def test_the_actor_and_the_temperature_take_every_third_step():
    agent = recurl.SAC(CUE, **QUICK, actor_interval=3).learn(1)
    optimizers = agent.critic_optimizer, agent.optimizer, agent.temperature_optimizer
    steps = [{int(state[2]) for state in one.state_dict()["moments"]} for one in optimizers]
    count = int(agent.gradient_steps)
    assert count > 6
    assert steps == [{count}, {count // 3}, {count // 3}]
    assert all(weight.requires_grad for weight in agent.network.parameters())


def test_the_action_gain_scales_the_critics_first_weights_on_the_action_alone():
    plain, gained = (recurl.SAC(CUE, seed=0, action_gain=gain) for gain in (1, 4))
    expected = plain.critic.state_dict()
    for twin in "01":
        expected[f"twins.{twin}.0.weight"][:, -1] *= 4
    torch.testing.assert_close(gained.critic.state_dict(), expected)
    torch.testing.assert_close(gained.target.module.state_dict(), expected)


def test_without_a_core_the_past_is_no_input():
    agent = recurl.SAC(CUE, core="none", **QUICK).learn(1)
    assert agent.predict(np.ones(6, np.float32))[1] == {}


def test_the_default_replay_gives_way_to_large_observations():
    def size(length, **settings):
        space = gym.spaces.Box(0, 1, (length,))
        agent = recurl.SAC(lambda: Sampled(space, actions=BOX), core="none", **settings)
        assert agent.replay.ring.rows == -(-agent.settings.buffer_size // 2) + 1
        return agent.settings.buffer_size

    assert size(10) == 1_000_000
    assert size(1024) == 500_000  # of the 524,288 that fit in 2 GiB
    assert size(6000) == 100_000
    assert size(1024, buffer_size=600_000) == 600_000


def test_defaults_give_way_to_a_learning_rate_and_to_workers():
    def rates(**settings):
        groups = recurl.SAC(CUE, **settings).critic_optimizer.param_groups
        return [group["lr"] for group in groups]

    assert (rates(), rates(learning_rate=0.01)) == ([2e-3, 1e-3], [0.01])
    assert under({"workers": "6"}, CUE, "sac", SACSettings) == {"num_envs": 6}


def test_the_rate_falls_with_the_root_of_the_steps_unless_it_is_given():
    def rates(agent):
        agent.steps = 30_000
        return [group["lr"] for group in agent.learn(1).critic_optimizer.param_groups]

    agent = recurl.SAC(CUE, **QUICK)
    assert rates(agent) == pytest.approx([1e-3, 5e-4])
    assert rates(recurl.SAC(CUE, **QUICK, learning_rate=0.01)) == [0.01]
    agent.settings = dataclasses.replace(agent.settings, learning_rate=0.01)
    assert rates(agent) == [0.01]


@pytest.mark.parametrize(
    ("saved", "rates"), [({}, [1e-4]), ({"core_learning_rate": 0.0}, [1e-4, 0])]
)
def test_a_rate_given_on_loading_holds_for_a_core_that_was_given_none(saved, rates, tmp_path):
    recurl.SAC(CUE, **QUICK, **saved).learn(1).save(tmp_path)
    agent = recurl.load(tmp_path, env=CUE, learning_rate=1e-4).learn(1)
    assert [group["lr"] for group in agent.critic_optimizer.param_groups] == rates


def test_a_subclasss_own_rate_counts_as_given():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Slower(SACSettings):
        learning_rate: float = 3e-4

    plain = {"core_learning_rate": None, "learning_rate_schedule": "constant"}
    assert under({}, CUE, "sac", Slower) == plain
