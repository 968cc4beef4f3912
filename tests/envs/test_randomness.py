"""Envs whose randomness escapes their seed, that are one and the same, or that break the rules."""

import random
from types import SimpleNamespace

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


def seen(seed, make, form):
    """The observations of each of three envs."""
    kind, rollouts = {"sync": SyncVectorEnv, "async": AsyncVectorEnv}.get(form), []
    env, workers = kind([make] * 3) if kind else make, {"workers": 3} if form == "workers" else {}
    agent = recurl.A2C(env, num_envs=3, rollout_length=2, hidden_size=2, seed=seed, **workers)
    agent.update = rollouts.append
    agent.learn(1).close()
    return [tuple(column) for column in real(rollouts[-1].inputs["obs"], rollouts[-1])]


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

    first = seen(0, make, form)
    assert first == seen(0, make, form) != seen(1, make, form)
    assert len(set(first)) == 3


GENERATORS = {
    "NumPy": (lambda env: np.random.default_rng(42), lambda env: env.own.random()),
    "unseeded": (lambda env: np.random.default_rng(), lambda env: env.own.random()),
    "RandomState": (lambda env: np.random.RandomState(0), lambda env: env.own.rand()),
    "np_random": (
        lambda env: setattr(env, "np_random", np.random.default_rng(42)),
        lambda env: env.np_random.random(),
    ),
    "held": (lambda env: SimpleNamespace(rng=random.Random(0)), lambda env: env.own.rng.random()),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("kind", "form"),
    [(kind, "serial") for kind in GENERATORS]
    + [("NumPy", form) for form in ("sync", "async", "workers")],
)
def test_an_envs_own_generator_is_set_apart_and_seeded(kind, form):
    first = seen(0, make := lambda: Random(*GENERATORS[kind][::-1]), form)
    assert first == seen(0, make, form) != seen(1, make, form)
    assert len(set(first)) == 3
    assert form != "workers" or first == seen(0, make, "serial")


def test_evaluation_plays_different_episodes_and_the_same_again():
    class Market(Random):
        def step(self, action):
            return self.reset()[0], self.own.random(), True, False, {}

    agent = recurl.A2C(lambda: Market(lambda env: 0, GENERATORS["NumPy"][0]), hidden_size=2)
    recurl.evaluate(agent, episodes=1)
    returns = recurl.evaluate(agent).returns
    assert len(set(returns)) == 20
    assert recurl.evaluate(agent).returns == returns


def test_a_generator_that_envs_share_is_left_alone():
    shared, expected = np.random.default_rng(1), np.random.default_rng(1)
    collect(recurl.A2C(lambda: Random(lambda env: 0, lambda env: shared), num_envs=2))
    assert shared.random() == expected.random()


def remake(env):
    env.own = np.random.default_rng(0)
    return 0


@pytest.mark.parametrize(
    ("look", "make", "warning"),
    [
        (remake, lambda env: None, "Random.own is the same in every env"),
        (lambda env: 0, lambda env: env.observation_space.sample(), "draws random numbers in"),
    ],
)
def test_randomness_out_of_reach_gets_a_warning(look, make, warning):
    with pytest.warns(UserWarning, match=warning):
        collect(recurl.A2C(lambda: Random(look, make), num_envs=2, rollout_length=1))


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
