"""Envs whose randomness escapes their seed, that are one and the same, or that break the rules."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import recurl
from recurl import RecurlError
from tests.probes import collect, real


class Random(gym.Env):
    def __init__(self, look, make=lambda env: np.random.rand(1)):
        self.observation_space, self.action_space = Box(-1, 1, (1,)), Discrete(1000)
        self.look, self.own = look, make(self)

    def reset(self, *, seed=None, options=None):
        return np.float32(self.look(self)).reshape(1), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


LOOKS = {
    "observation_space": lambda env: env.observation_space.sample(),
    "action_space": lambda env: env.action_space.sample(),
    "np_random": lambda env: env.np_random.random(),
    "global": lambda env: np.random.rand(),
    "constructor": lambda env: env.own,
}


@pytest.mark.parametrize(
    ("look", "form"),
    [(look, "serial") for look in LOOKS]
    + [
        ("constructor", "workers"),
        ("action_space", "sync"),
        ("global", "async"),
        ("observation_space", "async"),
    ],
)
def test_a_seed_gives_the_same_envs_and_each_is_different(look, form):
    def make():
        return gym.wrappers.TimeLimit(Random(LOOKS[look]), 9)

    def seen(seed):
        kind = {"sync": SyncVectorEnv, "async": AsyncVectorEnv}.get(form)
        workers = {"workers": 2} if form == "workers" else {}
        env = kind([make] * 3) if kind else make
        agent = recurl.A2C(env, num_envs=3, rollout_length=2, hidden_size=2, seed=seed, **workers)
        agent.update = rollouts.append
        agent.learn(1).close()
        return [tuple(column) for column in real(rollouts[-1].inputs["obs"], rollouts[-1])]

    rollouts = []
    first = seen(0)
    assert first == seen(0) != seen(1)
    assert len(set(first)) == 3


@pytest.mark.parametrize(
    ("make", "warning"),
    [
        (lambda env: env.observation_space.sample(), "draws random numbers in __init__"),
    ],
)
def test_randomness_out_of_reach_gets_a_warning(make, warning):
    with pytest.warns(UserWarning, match=warning):
        collect(recurl.A2C(lambda: Random(lambda env: 0, make), num_envs=2, rollout_length=1))


def test_one_env_in_every_slot_is_refused():
    env = Random(LOOKS["global"])
    with pytest.raises(RecurlError, match="same env"):
        recurl.PPO(SyncVectorEnv([lambda: gym.wrappers.TimeLimit(env, 5)] * 2))


def test_a_reset_clears_the_autoreset_of_workers_without_shared_memory():
    options = {"vectorization_mode": "async", "vector_kwargs": {"shared_memory": False}}
    agent = recurl.REINFORCE(gym.make_vec("recurl/Counter-v0", 2, **options), rollout_length=1)
    for rollout in collect(agent), collect(agent):
        assert real(rollout.inputs["obs"], rollout) == [list(range(1, 11))] * 2
    agent.close()


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"step": lambda self, action: None}, "step must return"),
        ({"step": lambda self, action: ([0], 0, False, {})}, "step must return"),
        ({"step": lambda self, action: ([0], 0, False, False, None)}, "info is a dict, not None"),
        ({"reset": lambda self: ([0], {})}, "seed=None"),
        ({"reset": lambda self, **_: None}, "reset must return"),
        ({"__init__": lambda self, look: None}, "has no observation_space"),
    ],
)
def test_a_slip_in_an_env(members, message, is_wrapped):
    env = type("Slip", (Random,), members)(lambda env: 0)
    with pytest.raises(RecurlError, match=message):
        recurl.A2C(gym.wrappers.TimeLimit(env, 5) if is_wrapped else env).learn(1)


def test_slips_in_calls():
    with pytest.raises(RecurlError, match="missing a required argument: 'look'"):
        recurl.A2C(Random)
    agent = recurl.A2C(env := Random(lambda env: 0))
    for arguments, message in [
        ([env.reset()], r"obs, info = env\.reset"),
        ([[[0], [0, 1]]], "obs must be an array"),
        ([[0], None, {"a": 1}], "episode_start must be"),
        ([[0], True], "state must be"),
    ]:
        with pytest.raises(RecurlError, match=message):
            agent.predict(*arguments)
