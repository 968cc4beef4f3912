"""recurl's agents are clean, and a fault planted in PPO is caught."""

import dataclasses
import gc
import multiprocessing
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import recurl
from recurl import algorithms
from recurl.cores import GRU

SMALL = {"hidden_size": 11, "seed": 0, "env_kwargs": {"max_episode_steps": 9}}
PPO = SMALL | {"core": "gru", "num_envs": 5, "rollout_length": 7, "epochs": 1, "minibatches": 2}
pytestmark = pytest.mark.slow


def audit(agent, only="state"):
    return recurl.audit(agent, updates=4, episodes=6, seconds=600, only=only)


@pytest.mark.parametrize("name", algorithms.ONLINE)
def test_every_algorithm_is_clean(name):
    env = "Pendulum-v1" if name == "sac" else "CartPole-v1"
    cls = algorithms.by_name(name)
    replay = {"learning_starts": 30, "batch_size": 4} if hasattr(cls, "make_replay") else {}
    report = audit(cls(env, **SMALL, **replay, num_envs=3, rollout_length=7), only=None)
    assert report.verdict == "clean", str(report)
    assert report.gradient_reach > 1


@pytest.mark.parametrize(
    ("settings", "reach"),
    [
        ({"core": "lstm", "num_layers": 2, "shared_core": False, "bptt_length": 3}, 3),
        ({"core": "transformer", "hidden_size": 16, "prev_action": True}, 7),
        ({"core": "lru", "trial_episodes": 2, "rollout_length": 30}, 18),
        ({"core": "none"}, 0),
    ],
)
def test_the_reach_is_what_the_settings_ask_for(settings, reach):
    report = audit(recurl.PPO("CartPole-v1", **PPO | settings))
    assert (report.verdict, report.gradient_reach) == ("clean", reach), str(report)


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
@pytest.mark.parametrize("name", ["ppo", "reinforce"])
def test_a_vector_env_is_clean_in_each_autoreset_mode(name, mode):
    envs = gym.make_vec("CartPole-v1", 3, "sync", {"autoreset_mode": mode})
    report = audit(algorithms.by_name(name)(envs, hidden_size=8, rollout_length=25, seed=0))
    assert report.verdict == "clean", str(report)


def test_an_agent_s_workers_outlive_its_audit():
    envs = gym.wrappers.vector.ClipReward(gym.make_vec("CartPole-v1", 2, "async"), 0, 0.5)
    agent = recurl.PPO(envs, hidden_size=8, rollout_length=25, epochs=1, seed=0).learn(1)
    workers = set(multiprocessing.active_children())
    assert audit(agent).verdict == "clean"
    gc.collect()
    assert set(multiprocessing.active_children()) == workers
    steps = agent.steps
    assert agent.learn(1).steps > steps
    envs.close()


def test_an_agent_with_workers_trains_in_an_audited_block_and_after_it():
    agent = recurl.PPO("CartPole-v1", **PPO, workers=1).learn(1)
    steps, workers = agent.steps, set(multiprocessing.active_children())
    with recurl.audit_training(updates=4, episodes=6, seconds=600, only="state") as report:
        agent.learn(10**6)
    assert report.verdict == "clean", str(report)
    assert (agent.steps, set(multiprocessing.active_children())) == (steps, workers)
    assert agent.learn(1).steps > steps
    agent.close()


def learning_on(change):
    class Planted(recurl.PPO):
        def losses(self, batch):
            return super().losses(dataclasses.replace(batch, **change(batch)))

    return Planted("CartPole-v1", **PPO)


def with_method(name, method):
    return type("Planted", (recurl.PPO,), {name: method})("CartPole-v1", **PPO)


def with_core(**methods):
    return recurl.PPO("CartPole-v1", **PPO | {"core": type("Planted", (GRU,), methods)(6, 11)})


def forgetful_collect(self, collector):
    if collector.position:
        state = self.network.initial_state(collector.envs.size)
        collector.position = collector.position._replace(state=state)
    return recurl.PPO.collect(self, collector)


def keeping_losses(self, batch):
    losses = recurl.PPO.losses(self, batch)
    return losses | {
        "old": vars(self).setdefault("kept", losses["value"]).mean() + 0 * losses["value"]
    }


def changed_loss(name, change):
    def losses(self, batch):
        terms = recurl.PPO.losses(self, batch)
        return terms | {name: change(terms[name])}

    return with_method("losses", losses)


def detaching_step(self, x, state):
    return GRU.step(self, x, {"h": state["h"].detach()})


PLANTED = [
    ("no-bptt", lambda: with_core(step=detaching_step)),
    ("episode-leak", lambda: learning_on(lambda batch: {"first": batch.first & False})),
    ("episode-leak", lambda: learning_on(lambda batch: {"first": batch.first.roll(1, 0)})),
    ("episode-leak", lambda: with_core(unroll=lambda s, x, h, f: GRU.unroll(s, x, h, f & False))),
    ("state-dropped", lambda: with_method("collect", forgetful_collect)),
    (
        "scrambled-sequences",
        lambda: learning_on(
            lambda batch: {
                "inputs": {k: v.transpose(0, 1).reshape(v.shape) for k, v in batch.inputs.items()}
            }
        ),
    ),
    (
        "wrong-start-state",
        lambda: learning_on(
            lambda batch: {"states": {k: v.roll(1, 1) for k, v in batch.states.items()}}
        ),
    ),
    (
        "padding-in-loss",
        lambda: with_method(
            "optimize", lambda self, losses, valid: recurl.PPO.optimize(self, losses, valid | True)
        ),
    ),
    ("stale-graph", lambda: with_method("losses", keeping_losses)),
    ("no-gradient", lambda: changed_loss("value", torch.Tensor.detach)),
    ("nan-loss", lambda: changed_loss("policy", torch.log)),
]


@pytest.mark.parametrize(("code", "make"), PLANTED, ids=[code for code, _ in PLANTED])
def test_a_fault_planted_in_ppo_is_caught(code, make):
    report = audit(make())
    assert {fault.code for fault in report.faults} == {code}, str(report)


def test_an_audited_agent_trains_on_as_if_nothing_had_happened():
    def train(audited):
        torch.manual_seed(0)
        env, encoder = gym.make("CartPole-v1"), nn.Linear(4, 6)
        agent = recurl.PPO(env, encoder=encoder, hidden_size=8, rollout_length=16, seed=0).learn(32)
        for seed_with in (random.seed, np.random.seed):
            seed_with(0)
        if audited:
            assert audit(agent).verdict == "clean"
        draws = random.random(), np.random.rand(), torch.rand(1).item()
        return draws, [weight.tolist() for weight in agent.learn(32).parameters()]

    assert train(audited=True) == train(audited=False)


def test_an_agent_with_a_decaying_rate_is_audited():
    assert audit(
        recurl.PPO("CartPole-v1", **PPO, learning_rate_schedule="linear", schedule_steps=70)
    ).updates


def test_another_library_s_model_is_pointed_to_the_context_manager():
    with pytest.raises(recurl.RecurlError, match="audit_training"):
        recurl.audit(nn.GRU(1, 1))


def test_a_blank_image_is_no_fault():
    def make():
        env = gym.make("CartPole-v1", max_episode_steps=9)
        parts = {"pole": env.observation_space, "cam": gym.spaces.Box(0, 255, (8, 8, 3), np.uint8)}
        dark = np.zeros((8, 8, 3), np.uint8)
        return gym.wrappers.TransformObservation(
            env, lambda pole: {"pole": pole, "cam": dark}, gym.spaces.Dict(parts)
        )

    report = audit(recurl.PPO(make, **PPO | {"env_kwargs": {}}))
    assert report.verdict == "clean", str(report)
    assert "nothing but zeros" in report.findings[0].message
