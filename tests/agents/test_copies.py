"""An agent and its actor can be changed, copied, sent away and used in threads."""

import copy
import gc
import multiprocessing
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch

import recurl
from recurl import RecurlError, algorithms
from recurl.settings.common import CORES
from tests.probes import same, weights
from tests.runs.helpers import env_for, small

PENDULUM = "Pendulum-v1"


def play(actor, batch=1):
    actor.reset()
    return np.stack([actor(np.full((batch, 3), x)) for x in (1.0, -1.0, 0.5)])


def fine_tuned(agent):
    return agent.learn(50)


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("batch", [1, 9])
@pytest.mark.parametrize("in_place", [True, False])
def test_the_actor_follows_changes_that_leave_no_trace(core, batch, in_place):
    agent, other = (recurl.PPO(PENDULUM, core=core, **small(seed=seed)) for seed in range(2))
    actor = agent.actor()
    before = play(actor, batch)
    other.learn(1)
    for ours, theirs in zip(
        agent.state_dict(keep_vars=True).values(), other.state_dict().values(), strict=True
    ):
        ours.data = ours.data.copy_(theirs) if in_place else theirs.clone()
    np.testing.assert_array_equal(play(actor, batch), play(other.actor(), batch))
    assert not np.allclose(play(actor, batch), before)


@pytest.mark.parametrize("name", ["ppo", "sac"])
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_autograd_mode_changes_nothing(name, mode, tmp_path):
    def outcome():
        algorithms.by_name(name)(PENDULUM, **small(name)).learn(50).save(tmp_path)
        agent = recurl.load(tmp_path, env=PENDULUM).learn(50)
        return weights(agent), play(agent.actor())

    expected = outcome()
    with mode():
        found = outcome()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_pool_gets_copies():
    agent = recurl.PPO(PENDULUM, **small()).learn(1)
    actor, before = agent.actor(), weights(agent)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        theirs, played = pool.apply(fine_tuned, [agent]), pool.apply(play, [actor])
    assert same(before, weights(agent))
    assert not any(weight.is_shared() for weight in agent.parameters())
    np.testing.assert_array_equal(played, play(actor))
    assert same(weights(theirs), weights(fine_tuned(agent)))


@pytest.mark.parametrize("name", algorithms.ONLINE)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda agent: pickle.loads(pickle.dumps(agent))])
def test_a_copy_trains_as_the_original_would(name, clone):
    agent = algorithms.by_name(name)(env_for(name), **small(name)).learn(50)
    twin, before = clone(agent), weights(agent)
    twin.learn(50)
    assert same(before, weights(agent))
    assert same(weights(twin), weights(agent.learn(50)))


def test_a_copy_leaves_envs_in_other_processes_to_the_original():
    agent = recurl.PPO(gym.make_vec(PENDULUM, 2, "async"), rollout_length=4).learn(1)
    twin = copy.deepcopy(agent)
    np.testing.assert_array_equal(play(twin.actor()), play(agent.actor()))
    with pytest.raises(RecurlError, match="give it an env"):
        twin.learn(1)
    del twin
    gc.collect()
    assert agent.learn(1).steps == 16
    agent.close()


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_seeds_hold_in_threads(name):
    def trained(seed):
        return weights(algorithms.by_name(name)(PENDULUM, **small(name, seed=seed)).learn(100))

    with ThreadPoolExecutor(3) as pool:
        assert all(map(same, pool.map(trained, range(3)), map(trained, range(3))))


def test_training_leaves_another_threads_streams_alone():
    def seed():
        torch.manual_seed(1), np.random.seed(1), random.seed(1)

    def draw():
        return torch.rand(()).item(), np.random.rand(), random.random()

    def keep_drawing():
        while not done.wait(0.0005):
            drawn.append(draw())

    seed()
    drawn, done, thread = [], threading.Event(), threading.Thread(target=keep_drawing)
    thread.start()
    recurl.evaluate(recurl.SAC(PENDULUM, **small("sac")).learn(200), episodes=1)
    done.set(), thread.join(), seed()
    assert len(drawn) > 3
    assert drawn == [draw() for _ in drawn]
