"""Copies of an algorithm's file, and the methods that a subclass may override."""

import importlib
import inspect
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import recurl
from tests.probes import collect
from tests.released import observe
from tests.released.cases import ALGORITHMS, CARTPOLE, COUNTER, small


def weights(agent):
    return {name: value.detach().clone() for name, value in agent.named_parameters()}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_copy_of_an_algorithm_trains_saves_loads_and_resumes(name, tmp_path, caplog, monkeypatch):
    shutil.copy(inspect.getfile(getattr(recurl, name)), tmp_path / f"my_{name}.py")
    monkeypatch.syspath_prepend(tmp_path)
    copied = getattr(importlib.import_module(f"my_{name}"), name)
    settings = {"PPO": dict(target_kl=10.0), "R2D2": dict(priority_exponent=1.0)}.get(name, {})
    agent = small(copied, **settings)
    untrained = weights(agent)
    recurl.train(agent, tmp_path / "run", steps=50)
    trained = weights(agent)
    for part in "encoder", "core", "heads":
        keys = [key for key in trained if key.startswith(f"network.{part}.")]
        assert any(not torch.equal(trained[key], untrained[key]) for key in keys), part

    agent.save(tmp_path / "agent")
    loaded = recurl.load(tmp_path / "agent")
    assert type(loaded) is copied
    np.testing.assert_equal(observe.played(loaded), observe.played(agent))

    total = agent.steps + 40
    resumed = recurl.resume(tmp_path / "run", steps=total)
    assert type(resumed) is copied
    assert resumed.steps >= total
    assert any(not torch.equal(value, trained[key]) for key, value in weights(resumed).items())
    assert "new episodes" not in caplog.text


def rollouts_of(algorithm, env, **settings):
    """The agent after two updates, and the rollouts that they were given."""
    rollouts = []

    class Watched(algorithm):
        def update(self, rollout):
            rollouts.append(rollout)
            super().update(rollout)

    agent = small(Watched, env, **settings).learn(1).learn(1)
    assert len(rollouts) == 2
    return agent, rollouts


def test_a_subclass_overrides_collect():
    class Doubled(recurl.PPO):
        def collect(self, collector):
            rollout = super().collect(collector)
            rollout.reward.mul_(2)
            return rollout

    class Short(recurl.PPO):
        def collect(self, collector):
            return collector.collect(self.policy(), 3, self.stride)

    for rollout in rollouts_of(Doubled, CARTPOLE)[1]:
        assert rollout.reward[rollout.valid].unique().tolist() == [2]
    agent, rollouts = rollouts_of(Short, COUNTER)
    assert agent.steps == 2 * 3 * 3
    assert rollouts[1].inputs["obs"][:, 0, 0].tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize("algorithm", [recurl.PPO, recurl.DRQN])
def test_a_subclass_overrides_explore(algorithm):
    chosen = []

    class Contrary(algorithm):
        def explore(self, outputs):
            assert isinstance(outputs["action"], np.ndarray)
            chosen.append(outputs["action"].argmin(-1)[:, None])
            return chosen[-1]

    rollout = rollouts_of(Contrary, COUNTER)[1][0]
    np.testing.assert_array_equal(rollout.action[:7], chosen[:7])
    assert torch.equal(rollout.action[:7, :, 0], rollout.extras["action_parameters"][:7].argmin(-1))


def test_explore_is_called_through_its_class_and_replaced_on_an_agent():
    agent = small(recurl.PPO, "recurl/TMaze-v0")
    logits = {"action": np.float32([[-99, -99, 99, -99]])}
    assert recurl.PPO.explore(agent, logits).tolist() == [[2]]
    agent.explore = lambda outputs: np.ones((len(outputs["action"]), 1), np.int64)
    rollout = collect(agent)
    assert rollout.action[rollout.valid].unique().tolist() == [1]


@pytest.mark.parametrize("action", [0, 1])
def test_a_subclass_overrides_test_policy(action):
    class Stubborn(recurl.PPO):
        def test_policy(self, deterministic, rng):
            policy = super().test_policy(deterministic, rng)
            policy.chooser = lambda out: np.full((len(out["action"]), 1), action)
            return policy

    agent = small(Stubborn, "recurl/TMaze-v0")
    assert agent.predict(np.zeros(2))[0] == agent.actor()(np.zeros(2)) == action
    assert recurl.evaluate(agent, episodes=2).mean == pytest.approx(-action)  # walks, or stands


def test_a_subclass_reads_the_actors_logits():
    differences = []

    class ReadsLogits(recurl.PPO):
        def update(self, rollout):
            again = self.unroll(self.network, rollout)
            for name, head in ("action_parameters", "action"), ("value", "value"):
                assert rollout.extras[name].shape == again[head].shape
                differences.append((rollout.extras[name] - again[head])[rollout.valid].abs().max())
            super().update(rollout)

    small(ReadsLogits).learn(50)
    assert max(differences) < 1e-5


def test_a_subclass_reads_the_kl_after_the_inherited_losses():
    pairs = []

    class ReadsKL(recurl.PPO):
        def losses(self, batch):
            losses = super().losses(batch)
            log_ratio = (self.evaluate_actions(batch)[0] - batch.extras["log_prob"])[batch.valid]
            kl = (log_ratio.exp() - 1 - log_ratio).mean().item()
            pairs.append((self.mean_kl(batch, losses), kl))
            return losses

    small(ReadsKL, epochs=3, learning_rate=0.1, target_kl=None).learn(1)
    logged, expected = zip(*pairs, strict=True)
    assert len(logged) == 3 * 2
    assert max(expected) > 1e-4
    assert logged == pytest.approx(expected, abs=1e-6)


def test_a_subclass_adds_a_head_to_the_optimizer():
    class PredictsReward(recurl.PPO):
        def build(self):
            super().build()
            self.reward_head = nn.Linear(self.network.memory_size, 1)
            self.optimizer.add_param_group({"params": self.reward_head.parameters()})

        def losses(self, batch):
            memory, _ = self.network.remember(self.features(batch), batch.state, batch.first)
            error = self.reward_head(memory).squeeze(-1) - batch.reward
            return super().losses(batch) | {"reward": error.square()}

    agent = small(PredictsReward)
    before = agent.reward_head.bias.item()
    assert next(agent.updates(1))["reward_loss"] > 0
    assert agent.reward_head.bias.item() > before  # every reward is 1
