"""`warm_start`, `critic_warmup` and `max_kl`."""

import functools
import shutil

import numpy as np
import pytest
import torch
from gymnasium.wrappers import TransformObservation
from torch import nn

import recurl
from recurl.algorithms import by_name
from tests.agents.test_roles import Robot
from tests.runs.helpers import assert_same_run, small

SEEN = {"sensor": np.random.default_rng(0).normal(size=(64, 2))}
NETWORK = {"core": "lstm", "hidden_size": 8, "head_sizes": 8, "activation": "tanh"}


@pytest.fixture(scope="module")
def clone():
    agent = recurl.BC(
        Robot,
        teacher=lambda obs: obs["sensor"] / 2,
        actor_inputs="sensor",
        prev_action=True,
        rollout_length=8,
        epochs=2,
        seed=0,
        **NETWORK,
    )
    return agent.learn(3000)


def actions(agent, seen=SEEN):
    return agent.predict(seen, deterministic=True)[0]


@pytest.mark.parametrize("name", ["ppo", "a2c", "reinforce", "sac"])
def test_the_policy_is_carried_and_stands_until_the_critic_is_fitted(name, clone):
    agent = by_name(name)(Robot, warm_start=clone, critic_warmup=100, **small(name))
    start = actions(agent)
    assert np.abs(actions(clone)).max() > 0.5
    assert np.abs(start - actions(clone)).mean() <= (0.03 if name == "sac" else 0)
    whole = Robot().reset(seed=0)[0]
    value = agent.inspect(whole).value
    assert all(metrics["critic_warmup"] for metrics in agent.updates(100))
    assert np.array_equal(actions(agent), start)
    assert agent.inspect(whole).value != value
    assert not next(agent.updates(1))["critic_warmup"]
    assert not np.array_equal(actions(agent), start)


def test_a_policy_comes_back_from_sac(clone):
    soft = recurl.SAC(Robot, warm_start=clone, seed=0)
    agent = recurl.PPO(Robot, warm_start=soft, seed=0)
    assert np.abs(actions(agent) - actions(soft)).mean() < 0.03
    assert agent.inspect(SEEN).std.mean() == pytest.approx(soft.inspect(SEEN).std.mean(), rel=0.2)


def test_max_kl_bounds_an_update_whatever_the_learning_rate(clone):
    def kl_of_an_update(rollouts=100, **settings):
        agent = recurl.PPO(
            Robot, warm_start=clone, critic_warmup=0, learning_rate=0.03, seed=0, **settings
        )
        agent.steps = rollouts * agent.settings.num_envs * agent.settings.rollout_length
        before, after = agent.inspect(SEEN), agent.learn(1).inspect(SEEN)
        old, new = (
            torch.distributions.Normal(*map(torch.tensor, (x.mean, x.std))) for x in (before, after)
        )
        return torch.distributions.kl_divergence(old, new).sum(1).mean()

    assert 0.002 < kl_of_an_update() < 0.04 < 0.2 < kl_of_an_update(max_kl=None)
    assert 0.00002 < kl_of_an_update(rollouts=9) < 0.0004  # a tenth of the step


def test_a_run_goes_on_without_the_agent_that_it_started_from(clone, tmp_path):
    clone.save(tmp_path / "clone")
    for name, callback in ("whole", None), ("cut", lambda metrics: metrics["steps"] < 40):
        agent = recurl.PPO(Robot, warm_start=tmp_path / "clone", critic_warmup=80, **small())
        recurl.train(agent, tmp_path / name, 150, callback=callback)
    shutil.rmtree(tmp_path / "clone")
    recurl.resume(tmp_path / "cut", env=Robot)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_a_plain_observation_may_become_a_key_and_the_users_modules_are_copied():
    def plain():
        env = Robot()
        return TransformObservation(env, lambda obs: obs["sensor"], env.observation_space["sensor"])

    source = recurl.A2C(plain, **small("a2c", core=recurl.cores.GRU(4, 4))).learn(50)
    before = actions(source, SEEN["sensor"])
    with pytest.raises(recurl.RecurlError, match="as actor_inputs"):
        recurl.PPO(Robot, warm_start=source)
    agent = recurl.PPO(Robot, warm_start=source, actor_inputs="sensor", critic_warmup=0)
    assert np.array_equal(actions(agent), before)
    assert not np.array_equal(actions(agent.learn(1)), before)
    assert np.array_equal(actions(source, SEEN["sensor"]), before)


def test_what_cannot_be_carried_is_refused(clone):
    for make, message in [
        (functools.partial(recurl.PPO, Robot, warm_start=clone, hidden_size=9), "hidden_size=8"),
        (functools.partial(recurl.PPO, Robot, warm_start=clone, actor_inputs="touch"), "made for"),
        (
            functools.partial(recurl.PPO, Robot, warm_start=nn.Linear(1, 1)),
            "one of recurl's agents",
        ),
        (functools.partial(recurl.DRQN, "CartPole-v1", warm_start=clone), "is for PPO"),
        (
            functools.partial(recurl.PPO, "CartPole-v1", warm_start=recurl.DRQN("CartPole-v1")),
            "Distil",
        ),
    ]:
        with pytest.raises(recurl.RecurlError, match=message):
            make()
