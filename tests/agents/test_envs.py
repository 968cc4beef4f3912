"""`agent.envs`: reaching into envs of every kind, and what a run remembers of it."""

import copy
import functools

import gymnasium as gym
import numpy as np
import pytest
import torch

import recurl
from recurl import RecurlError
from recurl.envs.changes import Change, compacted
from tests.probes import collect, same, weights

SMALL = dict(core="gru", num_envs=2, rollout_length=4, hidden_size=4, seed=0)


class Levels(gym.Env):
    """Shows the level at which its episode began, and pays the present one."""

    observation_space, action_space = gym.spaces.Box(0, 99, (2,)), gym.spaces.Discrete(2)

    def __init__(self, level=1, shaping=None):
        self.level, self.shaping = level, shaping

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.began_at, self.left = self.level, self.np_random.integers(3, 11)
        return np.float32([self.began_at, self.left]), {}

    def step(self, action):
        self.left -= 1
        return np.float32([self.began_at, self.left]), self.level, self.left == 0, False, {}

    def promote(self, by=1):
        self.level += by
        return self.level

    def progress(self):
        return self.began_at


def wrapped(**kwargs):
    return gym.wrappers.TimeLimit(Levels(**kwargs), 99)


class Pair:
    """A parallel env of two agents."""

    possible_agents, metadata = ("a", "b"), {}
    level, promote = 1, Levels.promote
    observation_space, action_space = (lambda self, agent: gym.spaces.Discrete(2),) * 2
    unwrapped = property(lambda self: self)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.each(0), self.each({})

    def step(self, actions):
        return tuple(map(self.each, (0, self.level, False, False, {})))

    def each(self, value):
        return dict.fromkeys(self.agents, value)

    def close(self):
        pass


def pairs():
    pettingzoo = pytest.importorskip("pettingzoo")
    kind = type("Pair", (Pair, pettingzoo.ParallelEnv), {})
    return lambda: pettingzoo.utils.BaseParallelWrapper(kind())


def vec_env():
    return pytest.importorskip("stable_baselines3.common.vec_env").DummyVecEnv([wrapped] * 2)


KINDS = {
    "serial": lambda: (wrapped, {}),
    "trials": lambda: (wrapped, {"trial_episodes": 2}),
    "workers": lambda: (wrapped, {"workers": 2}),
    "sync": lambda: (gym.vector.SyncVectorEnv([wrapped] * 2), {}),
    "async": lambda: (gym.vector.AsyncVectorEnv([wrapped] * 2), {}),
    "VecEnv": lambda: (vec_env(), {}),
    "parallel": lambda: (pairs(), {}),
    "parallel in workers": lambda: (pairs(), {"workers": 1}),
}


def paid(agent):
    """The reward of each env in a new rollout."""
    rollout = collect(agent)
    rewards = (rollout.reward * rollout.valid).amax(0)
    return rewards.reshape(agent.settings.num_envs, -1)[:, 0].tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_batch_is_reached(kind):
    env, settings = KINDS[kind]()
    envs = (agent := recurl.PPO(env, **SMALL | settings)).envs
    envs.set_attr("level", 3)
    assert paid(agent) == [3, 3]
    envs.set_attr("level", [4, 7])
    assert envs.call("promote", by=2) == envs.get_attr("level") == (6, 9)
    for mistake, message in [
        (lambda: envs.set_attr("levle", 2), "levle"),
        (lambda: envs.get_attr("levle"), "levle"),
        (lambda: envs.set_attr("level", [1, 2, 3]), "each of 2 envs"),
        (lambda: envs.call("reset"), "Only the agent"),
    ]:
        with pytest.raises(RecurlError, match=message):
            mistake()
    assert paid(agent) == [6, 9]
    agent.close()


class Robots:
    """A tensor env, as rsl_rl has them."""

    num_envs, num_actions, device, max_episode_length, level = 2, 1, "cpu", 9, 1.0
    promote = Levels.promote

    def get_observations(self):
        return torch.zeros(2, 1)

    def step(self, actions):
        return self.get_observations(), torch.full((2,), self.level), torch.zeros(2), {}


def test_a_tensor_env_is_one_object(tmp_path):
    agent = recurl.PPO(Robots(), **SMALL)
    agent.envs.set_attr("level", 3.0)
    assert agent.envs.call("promote") == (4, 4)
    assert paid(agent) == [4, 4]
    recurl.train(agent, tmp_path, 1, callback=lambda _: agent.envs.call("promote"))
    assert paid(recurl.resume(tmp_path, env=Robots(), steps=16)) == [5, 5]


def start(env, obs, rng):
    obs[0] = 0


def pay(env, action, obs, rng):
    return env.level, False, False


def compiled(where):
    spaces = dict(observation_space=gym.spaces.Box(0, 9, (1,)), action_space=gym.spaces.Discrete(2))
    return recurl.CompiledEnv(start, pay, **spaces, **{"state": {}, where: {"level": 1.0}})


@pytest.mark.slow
@pytest.mark.parametrize("where", ["state", "constants"])
def test_a_compiled_env_sees_the_change(where):
    agent = recurl.PPO(lambda: compiled(where), **SMALL)
    assert agent.collector.envs.is_compiled
    assert paid(agent) == [1, 1]
    agent.envs.set_attr("level", [2, 5])
    assert paid(agent) == list(agent.envs.get_attr("level")) == [2, 5]


def test_new_workers_and_copies_have_had_each_change_once():
    agent = recurl.PPO(wrapped, workers=1, **SMALL)
    agent.envs.call("promote")
    twin = copy.deepcopy(agent)
    agent.close()
    for one in agent, twin:
        assert one.envs.get_attr("level") == (2, 2)
        one.close()


def test_evaluation_envs_change_only_on_request():
    def level(env=None, episodes=2):
        result = recurl.evaluate(agent, env, episodes)
        return {total / steps for total, steps in zip(result.returns, result.lengths, strict=True)}

    agent = recurl.PPO(wrapped, **SMALL)
    agent.envs.set_attr("level", 5)
    assert level(episodes=1) == {1}
    assert agent.envs.evaluation.call("promote") == (2, 2)
    assert (level(), level(), level(Levels), paid(agent)) == ({2}, {2}, {1}, [5, 5])
    agent.envs.evaluation.close()
    assert level() == {2}


def test_a_change_to_the_one_env_does_not_end_its_episode(caplog):
    agent = recurl.PPO(wrapped(), **SMALL | {"num_envs": 1}).learn(1)
    agent.envs.set_attr("level", 5)
    recurl.evaluate(agent, Levels, 1)
    agent.learn(1)
    assert "new episodes" not in caplog.text


def curriculum(agent, way):
    def raise_level(metrics):
        agent.envs.call("progress")  # which fails before a reset
        if way == "call":
            agent.envs.call("promote")
        else:
            agent.envs.set_attr("level", [metrics["steps"] % 7, metrics["steps"] % 5])

    return raise_level


@pytest.mark.parametrize(
    ("way", "steps", "workers"), [("set", 1, 0), ("set", 60, 0), ("call", 30, 0), ("set", 30, 2)]
)
def test_a_resumed_run_equals_one_that_never_stopped(way, steps, workers, tmp_path, caplog):
    agent = recurl.PPO(wrapped, workers=workers, **SMALL)
    agent.envs.set_attr("level", 2)
    agent.envs.evaluation.set_attr("level", 8)
    recurl.train(agent, tmp_path, steps, callback=curriculum(agent, way))
    resumed = recurl.resume(tmp_path, env=wrapped, steps=agent.steps + 20)
    assert same(weights(resumed), weights(agent.learn(20)))
    assert resumed.envs.get_attr("level") == agent.envs.get_attr("level")
    assert resumed.envs.evaluation.get_attr("level") == (8, 8)
    assert not caplog.text
    agent.close(), resumed.close()


def test_envs_that_start_new_episodes_on_resuming_still_get_the_changes(tmp_path):
    make = functools.partial(gym.vector.SyncVectorEnv, [wrapped] * 2)
    agent = recurl.PPO(make, **SMALL)
    recurl.train(agent, tmp_path, 20, callback=curriculum(agent, "call"))
    resumed = recurl.resume(tmp_path, env=make, steps=40)
    assert resumed.envs.get_attr("level") == agent.envs.get_attr("level") == (4, 4)


def test_a_value_that_cannot_be_saved_is_asked_for(tmp_path):
    agent = recurl.PPO(wrapped, **SMALL)
    agent.envs.set_attr("shaping", abs)
    recurl.train(agent, tmp_path, 1)
    with pytest.raises(RecurlError, match="gave to shaping is not saved"):
        recurl.resume(tmp_path, env=wrapped, steps=20)
    for steps, again in [
        (20, {"on_start": lambda agent: agent.envs.set_attr("shaping", abs)}),
        (40, {"env_kwargs": {"shaping": abs}}),
    ]:
        resumed = recurl.resume(tmp_path, env=wrapped, steps=steps, **again)
        assert resumed.envs.get_attr("shaping") == (abs, abs)
        assert resumed.steps >= steps


def test_a_checkpoint_does_not_grow_with_values_that_were_replaced():
    agent = recurl.PPO(wrapped, **SMALL)
    for metrics in agent.updates(160):
        agent.envs.set_attr("level", metrics["steps"] % 7)
    assert len(agent.envs.state_dict()["training"]) < 8
    first, other, call, last = (
        Change(*x) for x in [("a", (1,)), ("a", (2,)), ("f", None), ("a", (3,))]
    )
    assert compacted([first, other, call, last]) == [other, call, last]
