"""The oracle is Gymnasium's own vector env, on the same envs and seeds."""

import numpy as np
import pytest
import supersuit
import torch
from gymnasium.spaces import Dict, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from mpe2 import simple_spread_v4
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

import recurl
from tests.envs.test_infos import Shop
from tests.sb3.helpers import VECTOR, Noise, noise
from tests.teams.envs import Plain


class Masked(Noise):
    def __init__(self):
        super().__init__(Dict(kind=Discrete(4), position=VECTOR))

    def reset(self, **options):
        return super().reset(**options)[0], {"action_mask": np.array([1, 0, 0])}

    def step(self, action):
        *answer, _ = super().step(action)
        return *answer, {"action_mask": np.arange(3) != self.time % 3, "is_success": self.time > 4}


class MaskedByMethod(Noise):
    def action_masks(self):
        return np.arange(3) != self.time % 3


def agent_on(env):
    return recurl.PPO(env, hidden_size=8, rollout_length=60, minibatches=1, epochs=1, seed=0)


@pytest.mark.parametrize("kind", [Noise, Masked, MaskedByMethod])
def test_a_rollout_is_the_one_that_gymnasium_gives(kind):
    ours = agent_on(VecMonitor(DummyVecEnv([kind] * 3)))
    oracle = agent_on(SyncVectorEnv([kind] * 3, autoreset_mode=AutoresetMode.SAME_STEP))
    found, expected = (agent.collect(agent.collector) for agent in (ours, oracle))
    for name in ("inputs", "first", "action", "reward", "terminated", "valid"):
        torch.testing.assert_close(getattr(found, name), getattr(expected, name))
    assert torch.equal(found.truncated, expected.truncated & ~expected.terminated)
    assert found.truncated.any()
    assert found.terminated.any()
    successes = [[e.success for e in agent.collector.take_episodes()] for agent in (ours, oracle)]
    assert successes[0] == successes[1]


def test_a_time_limit_needs_its_last_observation():
    class Forgetful(DummyVecEnv):
        def step_wait(self):
            *answer, infos = super().step_wait()
            return *answer, [info | {"terminal_observation": None} for info in infos]

    with pytest.raises(recurl.RecurlError, match="terminal_observation"):
        agent_on(Forgetful([Noise] * 3)).learn(1)


def test_evaluating_on_the_training_env_is_noticed(caplog):
    agent = agent_on(env := VecMonitor(noise())).learn(1)
    assert len(recurl.evaluate(agent, noise(), episodes=4).returns) == 4
    agent.learn(1)
    assert not caplog.messages
    evaluate_policy(agent, env, 1)
    agent.learn(1)
    assert "used outside training" in caplog.text


@pytest.mark.slow
def test_vec_normalize_is_switched_off_and_the_audit_leaves_it_alone(caplog):
    agent = agent_on(env := VecNormalize(VecMonitor(noise())))
    assert recurl.audit(agent, updates=2, episodes=2, seconds=600).verdict == "clean"
    assert env.obs_rms.count < 1
    assert "VecNormalize is switched off" in caplog.text


@pytest.mark.parametrize("kind", [DummyVecEnv, pytest.param(SubprocVecEnv, marks=pytest.mark.slow)])
def test_nothing_that_the_info_holds_is_lost(kind):
    agent = recurl.A2C(VecMonitor(kind([Shop] * 2)), rollout_length=6, log_info=("profit", "bonus"))
    metrics = next(agent.updates(1))
    agent.close()
    assert (metrics["info/profit"], metrics["info/bonus"], metrics["env_return"]) == (3, 7, 3)
    (episode,) = recurl.record(agent, DummyVecEnv([Shop]), 1)
    np.testing.assert_equal(episode.infos["bonus"], [np.nan, np.nan, 7])


class Alternating(Plain):
    metadata, render_mode = {"name": "alternating"}, None

    def info(self, agent):
        return {"action_masks": np.arange(2) == self.time % 2}


def through_supersuit(env):
    envs = supersuit.pettingzoo_env_to_vec_env_v1(env)
    return VecMonitor(supersuit.concat_vec_envs_v1(envs, 2, base_class="stable_baselines3"))


def test_supersuits_envs_give_their_masks_and_final_observations():
    agent = agent_on(through_supersuit(Alternating()))
    rollout = agent.collect(agent.collector)
    assert rollout.inputs["obs"][:8, :, 0].T.tolist() == [[0, 1, 2, 3] * 2] * 4
    assert (
        rollout.action[:3, :, 0].T.tolist()
        == rollout.action[4:7, :, 0].T.tolist()
        == [[0, 1, 0]] * 4
    )
    assert {(e.reward, e.env_return) for e in agent.collector.take_episodes()} == {(3, 3)}
    assert rollout.truncated[2].all()


@pytest.mark.slow
def test_a_seed_reaches_supersuits_envs():
    agents = [agent_on(through_supersuit(simple_spread_v4.parallel_env(N=2))) for _ in range(2)]
    first, second = (agent.collector.collect(agent.policy(), 2).inputs["obs"] for agent in agents)
    assert torch.equal(first, second)
    assert not torch.equal(first[:, 0], first[:, 2])
