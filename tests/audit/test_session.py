"""The context manager: what it measures, when it stops, and what it leaves behind."""

import builtins
import functools
import multiprocessing
import pickle
import signal
import subprocess
import sys
import time

import cloudpickle
import gymnasium as gym
import pytest
import torch
from torch import nn

import recurl
from tests.audit.corpus.worlds import Drift

audit_state = functools.partial(recurl.audit_training, only="state", sandbox=False)


class Ticks:
    """Episodes of a fixed length, in which no observation repeats."""

    def __init__(self, length):
        self.length = length

    def reset(self):
        self.t = 0
        return torch.randn(1)

    def step(self, action):
        self.t += 1
        return torch.randn(1), 1.0, self.t == self.length


def halving_rnn():
    """h' = x + h / 2 + 10, so gradient halves with each step back."""
    rnn = nn.RNN(1, 1, nonlinearity="relu")
    for weight, value in zip(rnn.parameters(), (1, 0.5, 10, 0), strict=True):
        nn.init.constant_(weight, value)
    return rnn


def train(rnn, env, episodes=10**9):
    optimizer = torch.optim.SGD(rnn.parameters(), 1e-7)
    for _ in range(episodes):
        obs, h, done, seen = env.reset(), None, False, []
        while not done:
            seen.append(obs)
            with torch.no_grad():
                _, h = rnn(obs[None], h)
            obs, _, done = env.step(0)
        optimizer.zero_grad()
        rnn(torch.stack(seen))[0].sum().backward()
        optimizer.step()


def test_the_map_holds_the_true_derivatives():
    with audit_state(updates=3, episodes=3) as report:
        train(halving_rnn(), Ticks(4))
    found = report.gradient_map
    assert found.size == [[1, 0, 0, 0], [0.5, 1, 0, 0], [0.25, 0.5, 1, 0], [0.125, 0.25, 0.5, 1]]
    assert (found.loss_steps, found.episode_starts) == ([0, 1, 2, 3], [0])
    assert found.by_distance() == [1, 0.5, 0.25, 0.125]
    assert (report.verdict, report.gradient_reach) == ("clean", 4)


def test_reach_does_not_end_where_float32_underflows():
    with audit_state() as report:
        train(halving_rnn(), Ticks(200), episodes=2)
    assert report.gradient_reach == 200
    assert report.to_dict()["useful_reach"] == 20  # 2**-19 > 1e-6 > 2**-20


def test_a_trainer_with_reset_and_step_is_not_taken_for_the_env():
    class Trainer:
        def reset(self):
            self.rnn = halving_rnn()

        def step(self):
            train(self.rnn, Ticks(4), episodes=3)

    with audit_state() as report:
        (trainer := Trainer()).reset()
        trainer.step()
    assert (report.verdict, report.env_steps, report.episodes) == ("clean", 12, 3)


def test_it_stops_by_itself_after_a_few_real_updates():
    rnn = halving_rnn()
    with audit_state() as report:
        train(rnn, Ticks(2))
    assert (report.updates, report.episodes) == (25, 25)
    # Each real update takes 1e-7 * (1 + 1.5) off a bias; the first 20 were undone.
    assert rnn.bias_hh_l0.item() == pytest.approx(-5 * 2.5e-7)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs SIGALRM")
def test_it_stops_a_program_that_hangs():
    with audit_state(seconds=0.2) as report:
        time.sleep(600)
    assert report.verdict == "unchecked"


def test_every_patch_is_removed_even_after_an_error():
    def patched():
        methods = (nn.GRU.forward, gym.Wrapper.step, Drift.step, recurl.cores.GRU.unroll)
        hooks = (
            len(nn.modules.module._global_forward_pre_hooks),
            torch._C._len_torch_function_stack(),
        )
        return *methods, *hooks, torch.autograd.backward, builtins.__build_class__

    before = patched()
    with pytest.raises(KeyError), recurl.audit_training(sandbox=False):  # noqa: PT012

        class Late(Ticks):
            def step(self, action):
                return 0.0, 0.0, True

        assert patched() != before
        raise KeyError
    assert patched() == before
    assert type(vars(Late)["step"]) is type(patched)


def test_no_child_process_is_left():
    with audit_state():
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        worker.start()
        program = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    assert not worker.is_alive()
    assert program.poll() is not None


def test_an_env_class_is_sent_to_a_worker_without_the_probes():
    with audit_state():

        class Local(Ticks):
            def step(self, action):
                return action

        sent = cloudpickle.dumps(Local)
    assert b"auditing" not in sent
    assert pickle.loads(sent)(1).step(7) == 7


def test_audits_cannot_be_nested_and_limits_are_checked():
    with audit_state(), pytest.raises(recurl.RecurlError, match="nested"):
        audit_state().__enter__()
    with pytest.raises(recurl.RecurlError, match="updates must be a positive number"):
        recurl.audit_training(updates=0)
