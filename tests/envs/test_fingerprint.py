"""Telling one env from another."""

import dataclasses
import os
import subprocess
import sys
import time
import types

import gymnasium as gym
import numpy as np
import pytest
import torch

import recurl
from recurl.envs.fingerprint import surroundings
from recurl.envs.maker import EnvMaker
from tests.envs import CueRecall


@dataclasses.dataclass
class Config:
    gravity: float


class Holding(CueRecall):
    def __init__(self, held=None, api_key=None):
        super().__init__()
        self.held, self.login = held, api_key


def fingerprint(env, **kwargs):
    maker = EnvMaker(env, kwargs)
    maker.make_ahead(4, 0)
    return maker.fingerprint()


HELD = {
    "number": float,
    "array": lambda n: np.arange(9) == n,
    "tensor": lambda n: torch.arange(9) == n,
    "config": Config,
    "nested": lambda n: {"levels": [types.SimpleNamespace(size=n)]},
    "set": lambda n: {"a", "b", str(n)},
    "closure": lambda n: lambda reward: n * reward,
}


@pytest.mark.parametrize("kind", HELD)
def test_what_an_env_holds_tells_it_apart(kind):
    one, again, other = (fingerprint(lambda n=n: Holding(HELD[kind](n))) for n in (1, 1, 2))
    assert one == again != other


def test_an_ids_arguments_and_an_envs_code_count():
    assert (
        fingerprint("Pendulum-v1") == fingerprint("Pendulum-v1") != fingerprint("Pendulum-v1", g=1)
    )
    steps = (lambda self, action: 1), (lambda self, action: 1), (lambda self, action: 2)
    one, again, other = (fingerprint(type("Own", (CueRecall,), {"step": s})) for s in steps)
    assert one == again != other


def test_credentials_and_what_differs_between_copies_do_not_count():
    assert fingerprint(Holding, api_key="first one") == fingerprint(Holding, api_key="a later one")
    assert len({fingerprint(lambda: Holding(time.perf_counter_ns())) for _ in "12"}) == 1


@pytest.mark.parametrize(("held", "num_envs"), [(time.time, 1), (time.perf_counter_ns, 4)])
def test_a_runs_evaluation_envs_are_known_again(held, num_envs):
    def of_evaluation(env):
        agent = recurl.PPO(CueRecall, core="gru", hidden_size=2, num_envs=num_envs)
        kept = agent.envs.evaluation.open(env, {})
        assert len(recurl.evaluate(agent, kept, 5).returns) == 5
        assert len(kept.envs) == num_envs
        return kept.fingerprint

    first, again = (of_evaluation(lambda: Holding(held())) for _ in "12")
    assert first == again != of_evaluation(None) == fingerprint(CueRecall)


def test_the_code_of_installed_packages_is_not_read():
    assert not surroundings(gym.make("CartPole-v1"))


def holding_all():
    return Holding([make(1) for make in HELD.values()])


@pytest.mark.slow
def test_it_is_the_same_in_another_process():
    code = f"from {__name__} import *; print(fingerprint(holding_all))"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.strip() == fingerprint(holding_all)


@pytest.mark.filterwarnings("ignore:builtin type .* has no __module__")
@pytest.mark.parametrize("is_made", [False, True])
@pytest.mark.parametrize("name", ["LunarLander-v3", "BipedalWalker-v3"])
def test_box2d_envs_train_in_any_form(name, is_made):
    pytest.importorskip("Box2D")

    def make():
        return gym.make(name, max_episode_steps=6)

    agent = recurl.PPO(make() if is_made else make, core="gru", num_envs=1, rollout_length=8)
    assert recurl.evaluate(agent.learn(16), make, 1).lengths == [6]


def test_an_env_may_hold_a_tensordict():
    tensordict = pytest.importorskip("tensordict")

    def holding(n):
        return lambda: Holding(tensordict.TensorDict({"x": torch.full((8, 3), n)}, [8]))

    assert fingerprint(holding(1)) == fingerprint(holding(1)) != fingerprint(holding(2))
