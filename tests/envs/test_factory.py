"""Every env that an agent makes is the one that the user meant."""

import dataclasses
import itertools

import gymnasium as gym
import pytest

import recurl
from recurl import RecurlError
from recurl.envs.factory import EnvFactory
from tests.envs import CueRecall

SMALL = dict(core="gru", rollout_length=4, hidden_size=4, seed=0)
DELAY = 1


def length(agent, env=None):
    return recurl.evaluate(agent, env, episodes=1).lengths[0]


def test_a_registered_spec_is_its_id(tmp_path):
    recurl.PPO(gym.spec("CartPole-v1"), **SMALL).save(tmp_path)
    assert recurl.load(tmp_path).envs.id == "CartPole-v1"
    assert recurl.load(tmp_path, env=gym.spec("CartPole-v1")).settings.num_envs == 16


def test_an_edited_spec_keeps_its_edits_and_wrappers():
    spec = gym.wrappers.ClipReward(gym.make("CartPole-v1", max_episode_steps=3), 0, 0.5).spec
    agent = recurl.PPO(spec, **SMALL)
    assert next(agent.updates(1))["return"] == recurl.evaluate(agent).mean == 1.5
    assert length(agent, dataclasses.replace(spec, max_episode_steps=2)) == 2


def test_a_function_keeps_the_values_that_a_loop_has_moved_on_from(monkeypatch):
    agents = [recurl.PPO(lambda: CueRecall(delay + DELAY), **SMALL) for delay in (1, 2)]  # noqa: B023
    monkeypatch.setitem(globals(), "DELAY", 5)
    assert [length(agent) for agent in agents] == [3, 4]


def test_a_function_that_counts_its_calls_goes_on_counting():
    count = 0

    def make():
        nonlocal count
        count += 1
        return CueRecall(count)

    factory = EnvFactory(make, {})
    assert [factory().delay for _ in range(3)] == [1, 2, 3] == list(range(1, count + 1))


def test_a_function_that_is_passed_again_makes_what_it_would_now():
    agent, plan, made = recurl.PPO(CueRecall, **SMALL), {"delay": 1}, itertools.count()

    def make():
        next(made)
        return CueRecall(**plan)

    assert length(agent, make) == length(agent, make) == 2
    plan["delay"] = 3
    assert (length(agent, make), next(made)) == (4, 2)


@pytest.fixture
def simulator():
    class Simulator(CueRecall):
        is_open = False

        def __init__(self):
            if Simulator.is_open:
                raise OSError("the device is busy")
            Simulator.is_open = True
            super().__init__(delay=2)

        def close(self):
            Simulator.is_open = False

    return Simulator


def test_a_simulator_that_opens_once_trains_and_is_lent_to_evaluation(simulator, tmp_path):
    agent = recurl.PPO(simulator, workers="auto", **SMALL | {"rollout_length": 2}).learn(1)
    assert agent.settings.num_envs == 1
    assert recurl.evaluate(agent, episodes=3).lengths == [3] * 3
    assert length(agent, simulator) == 3
    metrics = []
    recurl.train(agent, tmp_path, 30, eval_every=10, eval_episodes=2, callback=metrics.append)
    assert {m["length"] for m in metrics if "length" in m} == {3}
    agent.close()
    assert recurl.evaluate(recurl.load(tmp_path), simulator, 3).lengths == [3] * 3
    assert not simulator.is_open


def test_more_envs_than_a_simulator_allows_are_refused_and_it_is_closed(simulator):
    with pytest.raises(RecurlError, match=r"the device is busy.*num_envs=1"):
        recurl.PPO(simulator, num_envs=4)
    assert not simulator.is_open


@pytest.mark.slow
def test_a_simulator_that_opens_once_a_process_runs_in_workers(simulator):
    agent = recurl.PPO(simulator, workers=2, **SMALL).learn(1)
    assert (agent.settings.num_envs, recurl.evaluate(agent, episodes=2).lengths) == (2, [3, 3])
    agent.close()
