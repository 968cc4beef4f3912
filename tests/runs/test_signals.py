"""Ctrl-C and SIGTERM, also when they reach the envs' processes."""

import contextlib
import os
import signal

import gymnasium as gym
import pytest
import torch

import recurl
from recurl.runs.logs import read_metrics
from tests.envs import CueRecall
from tests.runs.helpers import (
    CARTPOLE,
    finished,
    fork,
    run,
    small,
    steps_saved,
)


def ppo(env=CARTPOLE, **changes):
    return recurl.PPO(env, **small(**changes))


@pytest.mark.parametrize("handler", [signal.SIG_IGN, lambda *_: None], ids=["ignored", "handled"])
def test_sigterm_that_the_program_survives_returns_no_unfinished_agent(tmp_path, handler):
    before = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(SystemExit, match="143"):
            recurl.train(ppo(), tmp_path, 99, callback=lambda _: signal.raise_signal(15))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert 0 < steps_saved(tmp_path) < 99


class Interrupting(CueRecall):
    """In the middle of its 20th step, signals its process group, as a terminal does."""

    total = 0

    def __init__(self, number):
        super().__init__()
        self.number = number

    def step(self, action):
        self.total += 1
        if self.total == 20:
            os.killpg(0, self.number)
        return super().step(action)


def in_a_group_of_its_own(number):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    makers = [lambda: Interrupting(number), CueRecall]
    return ppo(gym.vector.AsyncVectorEnv(makers, context="fork"), num_envs=2)


def test_learn_carries_on_after_ctrl_c_has_reached_the_workers():
    def child():
        agent = in_a_group_of_its_own(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            agent.learn(999)
        steps = agent.steps
        assert agent.learn(30).steps >= steps + 30
        assert all(torch.isfinite(weight).all() for weight in agent.parameters())
        agent.close()

    assert finished(fork(child)) == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_workers_too_saves_what_was_learned(tmp_path, number):
    def child():
        with contextlib.suppress(KeyboardInterrupt):
            recurl.train(in_a_group_of_its_own(number), tmp_path, 999)

    assert finished(fork(child)) == (0 if number == signal.SIGINT else -number)
    assert steps_saved(tmp_path) == read_metrics(tmp_path)[-1]["steps"] > 0
    assert run("report", tmp_path, "--no-audit") == 0
