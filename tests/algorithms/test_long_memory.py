"""The cores inside agents."""

import itertools

import numpy as np
import pytest
import torch

import recurl
from recurl import algorithms
from tests.envs import CueRecall

MODERN = ["mingru", "lru", "transformer", "delta", "mixed"]
SMALL = dict(hidden_size=8, attention_window=5, num_envs=2, rollout_length=12, seed=0)


@pytest.mark.parametrize(("name", "core"), [*zip(algorithms.ONLINE, itertools.cycle(MODERN))])
@pytest.mark.slow
def test_the_audit_is_clean_with_each_algorithm_and_core(name, core):
    env = "recurl/PendulumNoVel-v0" if name == "sac" else CueRecall
    options = {"env_kwargs": {"max_episode_steps": 7}} if name == "sac" else {}
    if name not in ("ppo", "a2c", "reinforce"):
        options |= dict(learning_starts=24, batch_size=2, bptt_length=8)
    agent = algorithms.by_name(name)(env, core=core, **SMALL, **options)
    report = recurl.audit(agent, updates=3, episodes=4, seconds=600)
    assert report.verdict == "clean", report
    assert report.gradient_reach >= 5


@pytest.mark.parametrize("core", MODERN)
def test_learning_sees_what_acting_saw_and_stores_state_only_at_chunk_starts(core):
    options = SMALL | dict(core=core, num_layers=2, bptt_length=4, learning_rate=0)
    agent = recurl.PPO(CueRecall, learn_initial_state=True, **options)
    assert max(abs(metrics["kl"]) for metrics in agent.updates(60)) < 1e-7
    rollout = agent.collect(agent.collector)
    assert {len(part) for part in rollout.states.values()} == {3}
    sequences = rollout.sequences()
    recomputed = agent.unroll(agent.network, sequences)["value"]
    valid = sequences.valid
    torch.testing.assert_close(recomputed[valid], sequences.extras["value"][valid])


@pytest.mark.parametrize("core", ["gru", "lstm", "rnn", *MODERN])
def test_the_initial_state_is_learned_only_if_asked_and_is_saved(core, tmp_path):
    def start(agent):
        parts = agent.network.initial_state(1).values()
        return torch.cat([part.flatten() for part in parts if part.ndim > 1])

    assert not start(recurl.PPO(CueRecall, core=core, **SMALL).learn(1)).any()
    agent = recurl.PPO(CueRecall, core=core, learn_initial_state=True, **SMALL).learn(1)
    assert start(agent).any()
    agent.save(tmp_path / "agent")
    loaded, observation = recurl.load(tmp_path / "agent"), np.ones(6, np.float32)
    torch.testing.assert_close(loaded.predict(observation)[1], agent.predict(observation)[1])


def test_the_window_setting_reaches_the_transformer():
    for core in ("transformer", recurl.cores.Transformer):
        assert recurl.PPO(CueRecall, core=core, **SMALL).network.core.window == 5
