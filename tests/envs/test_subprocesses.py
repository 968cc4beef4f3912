"""Gymnasium's and Stable-Baselines3's vector envs in other processes, after an interrupt."""

import os
import signal
import sys

import gymnasium as gym
import pytest

import recurl
from tests.envs import Scripted
from tests.probes import collect, real

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")


class Interrupting(gym.Wrapper):
    """In its second step, it sends signals to its parent and to itself, as a terminal does."""

    def __init__(self, number):
        super().__init__(Scripted([1, 2, 3, 4, 5]))
        self.number, self.steps = number, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 2 and self.number:
            os.kill(os.getpid(), signal.SIGINT)
            os.kill(os.getppid(), self.number)
        return self.env.step(action)


def subproc_vec_env(makers):
    vec = pytest.importorskip("stable_baselines3.common.vec_env")
    return vec.SubprocVecEnv(makers, "fork")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
@pytest.mark.parametrize("kind", [gym.vector.AsyncVectorEnv, subproc_vec_env])
def test_training_carries_on_with_new_episodes(kind, number):
    envs = kind([lambda: Interrupting(None), lambda: Interrupting(number)])
    agent = recurl.PPO(envs, core="gru", rollout_length=4, hidden_size=4)
    before = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            agent.learn(1)
    finally:
        signal.signal(number, before)
    rollout = collect(agent)
    assert real(rollout.inputs["obs"], rollout) == [[1, 2, 3, 4]] * 2
    agent.close()
