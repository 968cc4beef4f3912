"""Callbacks, progress bars, and carrying on from Python."""

import contextlib
import io

import pytest

import recurl
from recurl import RecurlError
from recurl.runs.logs import read_metrics
from tests.envs import CueRecall, Scripted
from tests.runs.helpers import (
    CARTPOLE,
    assert_same_run,
    small,
    steps_saved,
)


def ppo(env=CARTPOLE, **changes):
    return recurl.PPO(env, **small(**changes))


def test_a_callback_sees_each_update_and_only_false_stops():
    seen = []
    agent = ppo().learn(total_timesteps=1e4, callback=[seen.append, lambda _: len(seen) < 3])
    assert [metrics["steps"] for metrics in seen][2:] == [agent.steps]
    assert ppo().learn(50, callback=lambda _: 0).steps >= 50
    with pytest.raises(RecurlError, match="function of the metrics"):
        agent.learn(1, callback=object())
    with pytest.raises(TypeError, match="once"):
        agent.learn(1, total_timesteps=1)


def test_the_bar_is_one_redrawn_line_in_a_notebook():
    class Notebook(io.StringIO):
        pub_thread, encoding = None, "UTF-8"

    with contextlib.redirect_stderr(Notebook()) as cell:
        agent = ppo().learn(60, progress_bar=True)
    assert cell.getvalue().count("\n") == 1
    assert f"\r100% |{'█' * 24}| {agent.steps} steps" in cell.getvalue()


def test_a_run_that_its_callback_stops_resumes_exactly_and_logs_what_it_adds(tmp_path, capsys):
    def note(metrics):
        metrics |= {"double": 2 * metrics["steps"], "words": "no number"}

    recurl.train(ppo(), tmp_path / "alone", 150, callback=note)
    recurl.train(ppo(), tmp_path / "run", 150, callback=[note, lambda m: m["steps"] < 50])
    assert 50 <= steps_saved(tmp_path / "run") < 75
    agent = recurl.resume(tmp_path / "run", callback=note, progress_bar=True)
    assert_same_run(tmp_path / "run", tmp_path / "alone")
    assert read_metrics(tmp_path / "run")[-1]["double"] == 2 * agent.steps
    assert f"{agent.steps} steps" in capsys.readouterr().err


def test_exploration_carries_on_and_an_empty_replay_is_mentioned(tmp_path, caplog):
    settings = dict(rollout_length=10, learning_starts=999, epsilon_fraction=1, epsilon_end=0)
    recurl.DRQN(Scripted([0] * 999), **settings).learn(20).save(tmp_path)
    agent = recurl.load(tmp_path, env=Scripted([0] * 999))
    assert [metrics["epsilon"] for metrics in agent.updates(20)] == [0.5, 0.25]
    assert "replay is empty" in caplog.text


def test_too_few_steps_and_long_replays_are_announced(tmp_path, caplog, monkeypatch):
    recurl.train(ppo().learn(50), tmp_path / "short", 10)
    assert "steps is the total" in caplog.text
    monkeypatch.setattr("recurl.envs.vector.action_log._LONG_REPLAY", 20)
    recurl.train(ppo(CueRecall, env_kwargs={"delay": 99}), tmp_path / "long", 42)
    recurl.resume(tmp_path / "long", env=CueRecall, steps=43)
    assert "takes 42 steps" in caplog.text
