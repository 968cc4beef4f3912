"""Callbacks, progress bars, evaluation during a run, and carrying on."""

import contextlib
import io
import os
import signal
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import torch

import recurl
from recurl import RecurlError
from recurl.runs import folder
from recurl.runs.evaluator import record_of
from recurl.runs.logs import read_metrics
from tests.envs import CueRecall, Scripted
from tests.runs.helpers import (
    CARTPOLE,
    assert_same_run,
    finished,
    fork,
    run,
    small,
    steps_saved,
    train,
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


def paying(pay=1.0):
    return Scripted([0], rewards=[[pay]])


@pytest.mark.parametrize(
    "options",
    [
        {"eval_env": lambda: paying(7)},
        {"eval_env": paying(7)},
        {"eval_env": gym.vector.SyncVectorEnv([lambda: paying(7)] * 2)},
        {"eval_env": f"{__name__}:paying", "eval_env_kwargs": {"pay": 7}},
        {"eval_env_kwargs": {"pay": np.float32(7)}},
    ],
    ids=["function", "env", "vector", "id", "kwargs"],
)
def test_eval_env_takes_every_form_and_is_not_forgotten(tmp_path, options):
    recurl.train(ppo(paying), tmp_path, 30, eval_episodes=2, **options)
    if not isinstance(options.get("eval_env", ""), str):
        with pytest.raises(RecurlError, match="Pass eval_env again"):
            recurl.resume(tmp_path, env=paying, steps=60)
    else:
        options = {}
    recurl.resume(tmp_path, env=paying, steps=60, **options)
    assert {(row["return"], row["eval_return"]) for row in read_metrics(tmp_path)} == {(1, 7)}


def test_an_unfit_eval_env_is_refused_before_training(tmp_path):
    agent = ppo(paying)
    with pytest.raises(RecurlError, match=r"eval_env.*observations"):
        recurl.train(agent, tmp_path / "run", 30, eval_env=CueRecall)
    assert (agent.steps, list(tmp_path.iterdir())) == (0, [])


def test_a_record_from_another_eval_env_does_not_stand(tmp_path):
    recurl.train(ppo(paying), tmp_path, 30, eval_env_kwargs={"pay": 9})
    agent = recurl.resume(tmp_path, env=paying, steps=60, eval_env_kwargs={"pay": 2})
    assert record_of(tmp_path) == (2, agent.steps)


def test_no_score_from_another_training_env_stands(tmp_path):
    plan, seen = dict(eval_every=20, eval_episodes=1), []
    recurl.train(ppo(lambda: paying(9)), tmp_path, 60, **plan)
    agent = recurl.resume(
        tmp_path, env=lambda: paying(2), steps=120, stop_at_return=3, on_start=seen.append
    )
    assert (seen, record_of(tmp_path)) == ([agent], (2, agent.steps))
    assert agent.steps >= 120
    assert read_metrics(tmp_path)[-1]["best_eval_return"] == 2


def test_the_terminal_shows_evaluations_and_the_result(tmp_path, capsys):
    options = "--eval-env-kwargs", "max_episode_steps=2", "--keep-checkpoints", 4
    train(tmp_path, *options, eval_every=100, checkpoint_every=1, eval_episodes=1)
    out, err = capsys.readouterr()
    first, second = (line for line in err.splitlines() if line.startswith("Evaluation at"))
    assert first.endswith("return 2 +- 0 over 1 episode (new best)")
    assert second.endswith("episode")
    assert "best evaluation 2," in out
    assert len(folder.checkpoints(tmp_path)) == 4


class Trader(CueRecall):
    def step(self, action):
        return *super().step(action)[:4], {"profit": self.reward}


def test_the_envs_figures_reach_the_log_the_evaluation_and_the_report(tmp_path):
    agent = recurl.train(
        ppo(Trader, log_info="profit"), tmp_path, 30, eval_env_kwargs={"reward": 4}
    )
    last = read_metrics(tmp_path)[-1]
    assert (last["info/profit"], last["eval_info/profit"]) == (1, 4)
    assert str(recurl.evaluate(agent)).endswith(", profit 1")
    assert run("report", tmp_path, "--no-audit") == 0
    overview, _, rest = (tmp_path / "report.html").read_text().partition("<h1>")
    assert "Overview of 1 run" in overview
    assert "eval_info/profit" in rest.partition("own figures")[2].partition("Losses")[0]
    shown, _, folded = rest.partition("<h2>Settings")[2].partition("<details>")
    assert "hidden_size" in shown
    assert "gamma" not in shown
    assert "gamma" in folded


def test_a_file_cannot_import_an_eval_env(tmp_path, capsys):
    (config := tmp_path / "c.yaml").write_text("eval_env: this:Env")
    assert train(tmp_path / "run", "--config", config) == 2
    assert "--allow-import this" in capsys.readouterr().err


class Licensed(CueRecall):
    """Closing one shuts the library down for all."""

    open: ClassVar[list] = []

    def __init__(self, delay=1):
        super().__init__(delay)
        self.open.append(self)

    def step(self, action):
        assert self in self.open
        return super().step(action)

    def close(self):
        self.open.clear()


def test_evaluation_reuses_as_few_envs_as_training_has_and_closes_them_last():
    agent = ppo(Licensed).learn(1)
    first = recurl.evaluate(agent, episodes=9, deterministic=False)
    recurl.evaluate(agent, episodes=1), recurl.record(agent)
    assert recurl.evaluate(agent, episodes=9, deterministic=False) == first
    assert len(Licensed.open) == 3 + 3

    def make():
        return Licensed(delay)

    for delay in 1, 1, 2, 3, 4, 5:
        assert recurl.evaluate(agent, make, episodes=1).lengths == [delay + 1]
    assert len(Licensed.open) == 6 + 5
    agent.learn(1).close()
    assert not Licensed.open


def test_wrappers_with_statistics_are_named(tmp_path, caplog):
    agent = ppo(lambda: gym.wrappers.NormalizeReward(CueRecall()))
    for use in lambda: recurl.evaluate(agent, episodes=1), lambda: agent.save(tmp_path):
        caplog.clear(), use(), use()
        assert caplog.text.count("NormalizeReward") == 1


def test_exploration_carries_on_and_an_empty_replay_is_mentioned(tmp_path, caplog):
    settings = dict(rollout_length=10, learning_starts=999, epsilon_fraction=1, epsilon_end=0)
    recurl.DRQN(Scripted([0] * 999), **settings).learn(20).save(tmp_path)
    agent = recurl.load(tmp_path, env=Scripted([0] * 999))
    assert [metrics["epsilon"] for metrics in agent.updates(20)] == [0.5, 0.25]
    assert "replay is empty" in caplog.text


def test_too_few_steps_and_long_replays_are_announced(tmp_path, caplog, monkeypatch):
    recurl.train(ppo().learn(50), tmp_path / "short", 10)
    assert "steps is the total" in caplog.text
    monkeypatch.setattr("recurl.agents.state._LONG_REPLAY", 20)
    recurl.train(ppo(CueRecall, env_kwargs={"delay": 99}), tmp_path / "long", 42)
    recurl.resume(tmp_path / "long", env=CueRecall, steps=43)
    assert "takes 42 steps" in caplog.text


@pytest.mark.parametrize("handler", [signal.SIG_IGN, lambda *_: None], ids=["ignored", "handled"])
def test_sigterm_that_the_program_survives_returns_no_unfinished_agent(tmp_path, handler):
    before = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(SystemExit, match="143"):
            recurl.train(ppo(), tmp_path, 99, callback=lambda _: signal.raise_signal(15))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert 0 < steps_saved(tmp_path) < 99


class Interrupting(CueRecall):
    """In the middle of its 20th step, signals its process group, as a terminal does."""

    total = 0

    def __init__(self, number):
        super().__init__()
        self.number = number

    def step(self, action):
        self.total += 1
        if self.total == 20:
            os.killpg(0, self.number)
        return super().step(action)


def in_a_group_of_its_own(number):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    makers = [lambda: Interrupting(number), CueRecall]
    return ppo(gym.vector.AsyncVectorEnv(makers, context="fork"), num_envs=2)


def test_learn_carries_on_after_ctrl_c_has_reached_the_workers():
    def child():
        agent = in_a_group_of_its_own(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            agent.learn(999)
        steps = agent.steps
        assert agent.learn(30).steps >= steps + 30
        assert all(torch.isfinite(weight).all() for weight in agent.parameters())
        agent.close()

    assert finished(fork(child)) == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_workers_too_saves_what_was_learned(tmp_path, number):
    def child():
        with contextlib.suppress(KeyboardInterrupt):
            recurl.train(in_a_group_of_its_own(number), tmp_path, 999)

    assert finished(fork(child)) == (0 if number == signal.SIGINT else -number)
    assert steps_saved(tmp_path) == read_metrics(tmp_path)[-1]["steps"] > 0
    assert run("report", tmp_path, "--no-audit") == 0
