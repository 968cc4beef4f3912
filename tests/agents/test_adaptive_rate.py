"""The learning rate that follows the KL."""

import dataclasses

import pytest
import torch

import recurl
from recurl.agents.optim import Adam, follow_kl
from recurl.errors import RecurlError
from tests.runs.helpers import CARTPOLE, assert_same_run, small, train

ADAPTIVE = small(learning_rate_schedule="adaptive", epochs=3, desired_kl=1e-4)


@pytest.mark.parametrize(
    ("rate", "kl", "expected"),
    [
        (3e-3, 0.021, 2e-3),
        (3e-3, 0.019, 3e-3),
        (3e-3, 0.006, 3e-3),
        (3e-3, 0.004, 4.5e-3),
        (9e-3, 0.0, 1e-2),
        (1.2e-5, 1.0, 1e-5),
        (1e-6, 1.0, 1e-6),
        (0.1, 0.0, 0.1),
        (0.0, 0.0, 0.0),
    ],
)
def test_the_rule(rate, kl, expected):
    optimizer = Adam([torch.zeros(1)], rate)
    optimizer.add_param_group({"params": torch.zeros(1), "lr": rate / 10})
    follow_kl(optimizer, kl, 0.01)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(expected)
    assert [g["lr"] for g in optimizer.param_groups] == pytest.approx([expected, expected / 10])


class Reading(recurl.PPO):
    def losses(self, batch):
        losses = super().losses(batch)
        return losses | dict(losses)


def test_the_first_step_on_a_rollout_leaves_the_rate_alone():
    agent = recurl.PPO(CARTPOLE, **ADAPTIVE | dict(epochs=2, minibatches=1, desired_kl=1e-12))
    rate = agent.learn(1).optimizer.param_groups[0]["lr"]
    assert rate == pytest.approx(agent.settings.learning_rate / 1.5)


def test_a_loss_without_a_kl_is_refused():
    class Plain(recurl.PPO):
        def losses(self, batch):
            return dict(super().losses(batch))

    with pytest.raises(RecurlError, match=r"Losses\(terms, kl=kl\)"):
        Plain(CARTPOLE, **ADAPTIVE).learn(1)


def test_the_kernel_follows_as_the_definition_does():
    ours, theirs = (make(CARTPOLE, **ADAPTIVE) for make in (recurl.PPO, Reading))
    rates = [[m["learning_rate"] for m in agent.updates(80)] for agent in (ours, theirs)]
    assert rates[0] == pytest.approx(rates[1])
    assert len(set(rates[0])) > 2
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-3, atol=1e-4)


def test_it_holds_the_kl_near_the_desired_one():
    def late_kl(desired):
        settings = ADAPTIVE | dict(desired_kl=desired, num_envs=16)
        return sum(m["kl"] for m in list(recurl.PPO(CARTPOLE, **settings).updates(2000))[-10:]) / 10

    assert 2e-6 < late_kl(1e-5) < 5e-5
    assert 2e-4 < late_kl(1e-3) < 5e-3


def test_the_rate_is_resumed_and_another_schedule_leaves_it_behind(tmp_path):
    options = {name: ADAPTIVE[name] for name in ("learning_rate_schedule", "epochs", "desired_kl")}
    assert train(tmp_path / "alone", steps=100, **options) == 0
    assert train(tmp_path / "twice", steps=50, **options) == 0
    agent = recurl.resume(tmp_path / "twice", steps=100)
    assert_same_run(tmp_path / "twice", tmp_path / "alone")
    assert agent.optimizer.param_groups[0]["lr"] != agent.settings.learning_rate
    agent.settings = dataclasses.replace(agent.settings, learning_rate_schedule="constant")
    assert agent.learn(1).optimizer.param_groups[0]["lr"] == agent.settings.learning_rate


def test_it_needs_a_kl_to_follow():
    with pytest.raises(RecurlError, match="only one"):
        recurl.PPO(CARTPOLE, learning_rate_schedule="adaptive", epochs=1, minibatches=1)
    with pytest.raises(RecurlError, match="adaptive"):
        recurl.A2C(CARTPOLE, learning_rate_schedule="adaptive")
