"""The audit of an agent holds its compiled code to its readable code."""

import pytest

import recurl
from recurl.auditing.compiled import check_compiled
from recurl.networks.preprocessing import Preprocessor
from recurl.ops import clipped_loss, soft_loss

SMALL = {"seed": 0, "num_envs": 4, "rollout_length": 16, "hidden_size": 16}
REPLAY = SMALL | {"learning_starts": 32, "batch_size": 4, "bptt_length": 4, "critic_sizes": (16,)}


def test_a_wrong_compiled_ppo_loss_is_a_fault(monkeypatch):
    agent, on = recurl.PPO("recurl/CartPoleNoVel-v0", **SMALL), clipped_loss.on
    assert recurl.audit(agent, updates=2, episodes=2).findings == []
    monkeypatch.setattr(clipped_loss, "on", lambda *given: on(*given[:-1], (0.2, 7.0, 0.0)))
    report = recurl.audit(agent, updates=2, episodes=2)
    assert [finding.code for finding in report.findings] == ["compiled-mismatch"]
    assert report.verdict == "faulty"


def test_a_wrong_compiled_sac_loss_is_a_fault(monkeypatch):
    agent, on = recurl.SAC("Pendulum-v1", **REPLAY).learn(128), soft_loss.on
    assert check_compiled(agent) == []
    monkeypatch.setattr(soft_loss, "on", lambda *given: on(*given[:-1], 0.0))
    assert ["SAC" in finding.message for finding in check_compiled(agent)] == [True]


@pytest.mark.parametrize("algorithm", [recurl.A2C, recurl.DRQN])
def test_compiled_acting_on_other_features_is_a_fault(algorithm, monkeypatch):
    agent, forward = algorithm("CartPole-v1", **SMALL), Preprocessor.forward
    assert check_compiled(agent) == []
    monkeypatch.setattr(Preprocessor, "is_stock", lambda self: True)
    monkeypatch.setattr(
        Preprocessor, "forward", lambda *given: {k: -v for k, v in forward(*given).items()}
    )
    assert ["acting" in finding.message for finding in check_compiled(agent)] == [True]
