"""Runs, the commands and the audit, on parallel envs."""

import dataclasses

import pytest
import torch

import recurl
from recurl.reporting.watching import play
from tests.runs import helpers
from tests.teams.envs import Shifts
from tests.teams.test_training import small

SHIFTS = "tests.teams.envs:Shifts"


@pytest.mark.parametrize(("algorithm", "workers"), [("ppo", 0), ("ppo", 2), ("r2d2", 0)])
def test_a_resumed_run_is_the_run_that_never_stopped(algorithm, workers, tmp_path, caplog):
    def train(name, steps):
        changes = dict(workers=workers, agent_ids=True, learning_rate_schedule="constant")
        agent = small(SHIFTS, algorithm, **changes)
        recurl.train(agent, tmp_path / name, steps=steps).close()

    train("whole", 200)
    train("parts", 90)
    recurl.resume(tmp_path / "parts", steps=200).close()
    helpers.assert_same_run(tmp_path / "parts", tmp_path / "whole")
    assert "cannot be brought back" not in caplog.text


def test_the_commands_work_on_an_env_of_mpe2(tmp_path, capsys):
    run, env = tmp_path / "run", "mpe2.simple_spread_v4:parallel_env"
    words = "--env-kwargs", "N=2", "max_cycles=4", "--eval-every=50", "--workers=0"
    words += "--agent-ids", "--centralized-critic"
    assert helpers.train(run, *words, "--eval-episodes=2", env=env, steps=60) == 0
    assert helpers.run("resume", run, "--steps=120") == 0
    assert helpers.run("eval", run, "--episodes=3", "--best") == 0
    assert "over 3 episodes" in capsys.readouterr().out
    assert {row["length"] for row in helpers.read_metrics(run)} == {4}
    moments, _ = play(recurl.load(run), None, episodes=1, steps=99, seed=0, deterministic=True)
    assert [moment.first for moment in moments] == [True, False, False, False, False]
    assert moments[-1].caption.startswith("episode 1 ended after 4 steps")
    assert moments[0].scene is not None


def audited(algorithm):
    sizes = dict(core="gru", num_envs=2, rollout_length=16, hidden_size=8, epochs=1, minibatches=1)
    agent = algorithm(Shifts, seed=0, **sizes)
    return recurl.audit(agent, updates=4, episodes=10, seconds=600)


def test_the_audit_follows_state_and_rewards_of_agents_that_come_and_go():
    report = audited(recurl.PPO)
    assert (report.verdict, report.findings, report.rewards_unchecked) == ("clean", [], [])


def test_the_audit_sees_a_learner_that_hands_memory_to_the_next_in_a_seat():
    class Leaky(recurl.PPO):
        def losses(self, batch):
            return super().losses(dataclasses.replace(batch, first=torch.zeros_like(batch.first)))

    assert "episode-leak" in [finding.code for finding in audited(Leaky).faults]
