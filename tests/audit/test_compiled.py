"""The audit of an agent holds its compiled code to its readable code."""

import pytest

import recurl
from recurl.auditing.compiled import check_compiled
from recurl.networks.preprocessing import Preprocessor
from recurl.ops import fusion, ppo_loss, sac_loss

SMALL = {"seed": 0, "num_envs": 4, "rollout_length": 16, "hidden_size": 16}
REPLAY = SMALL | {"learning_starts": 32, "batch_size": 4, "bptt_length": 4, "critic_sizes": (16,)}


@pytest.mark.slow
def test_a_wrong_compiled_ppo_loss_is_a_fault(monkeypatch):
    agent, run = recurl.PPO("recurl/CartPoleNoVel-v0", **SMALL), ppo_loss.run
    assert recurl.audit(agent, updates=2, episodes=2, seconds=600).findings == []
    monkeypatch.setattr(ppo_loss, "run", lambda *given: run(*given[:-1], (0.2, 7.0, 0.0)))
    report = recurl.audit(agent, updates=2, episodes=2, seconds=600)
    assert [finding.code for finding in report.findings] == ["compiled-mismatch"]
    assert report.verdict == "faulty"


def test_a_wrong_compiled_sac_loss_is_a_fault(monkeypatch):
    agent, run = recurl.SAC("Pendulum-v1", **REPLAY).learn(128), sac_loss.run
    assert check_compiled(agent) == []
    monkeypatch.setattr(
        sac_loss, "run", lambda *given: run(*given[:-1], given[-1]._replace(gamma=0))
    )
    assert ["gradient" in finding.message for finding in check_compiled(agent)] == [True]


@pytest.mark.parametrize("algorithm", [recurl.A2C, recurl.DRQN])
def test_compiled_acting_on_other_features_is_a_fault(algorithm, monkeypatch):
    agent, forward = algorithm("CartPole-v1", **SMALL), Preprocessor.forward
    assert check_compiled(agent) == []
    monkeypatch.setattr(Preprocessor, fusion._MIRRORED, {})
    monkeypatch.setattr(
        Preprocessor, "forward", lambda *given: {k: -v for k, v in forward(*given).items()}
    )
    assert ["acting" in finding.message for finding in check_compiled(agent)] == [True]
