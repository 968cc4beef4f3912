"""How many threads an update gets. The times here are made up: nothing is timed."""

import torch

import recurl
from recurl.ops.cpu.tuning import Threads, thread_count


def share_of_updates_on_threads(threads, shared_seconds, updates=200):
    choices = []
    for _ in range(updates):
        choices.append(threads.shares_next)
        threads.record(shared_seconds if choices[-1] else 1.0)
    return sum(choices) / updates


def test_threads_are_used_while_they_pay():
    threads = Threads()
    assert share_of_updates_on_threads(threads, 0.7) > 0.95
    assert share_of_updates_on_threads(threads, 5.0, updates=20) <= 0.25  # the machine is busy
    assert share_of_updates_on_threads(threads, 5.0) < 0.03
    assert share_of_updates_on_threads(threads, 0.7) > 0.6


def test_a_small_network_shares_only_its_kernels_and_learns_the_same():
    seen, weights = [], []

    class Watched(recurl.PPO):
        def update(self, rollout):
            seen.append((torch.get_num_threads(), thread_count()))
            super().update(rollout)

    agents = [Watched("CartPole-v1", core="lstm", hidden_size=128, seed=0) for _ in range(2)]
    for count, agent in enumerate(agents, 1):
        torch.set_num_threads(count)
        agent.learn(1)
        assert torch.get_num_threads() == thread_count() == count
        weights.append(agent.state_dict())
    assert seen == [(1, 1), (1, 2)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_tuning_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("RECURL_CPU_TUNING", "0")
    torch.set_num_threads(2)
    agent, seen = recurl.A2C("CartPole-v1", num_envs=2, rollout_length=2), set()
    agent.update = lambda rollout: seen.add((torch.get_num_threads(), thread_count()))
    agent.learn(100)
    assert seen == {(2, 2)}
