"""Evaluation during a run, and its best agent."""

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
from recurl.storage import trees
from tests.envs import CueRecall, Scripted
from tests.runs.helpers import (
    CARTPOLE,
    files,
    run,
    small,
    train,
)


def ppo(env=CARTPOLE, **changes):
    return recurl.PPO(env, **small(**changes))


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


@pytest.mark.slow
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


def test_evaluation_keeps_the_best_agent_and_disturbs_nothing(tmp_path):
    options = {"learning_rate": 0.02, "steps": 400}
    train(plain := tmp_path / "plain", **options)
    train(out := tmp_path / "evaluated", eval_every=50, eval_episodes=3, **options)
    weights = [dict(recurl.load(path).state_dict()) for path in (plain, out)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)

    scores = {row["steps"]: row["eval_return"] for row in read_metrics(out) if "eval_return" in row}
    best = recurl.load(out, best=True)
    assert len(scores) == 8
    assert min(scores.values()) < scores[best.steps] == max(scores.values())
    assert recurl.evaluate(best, episodes=3).mean == pytest.approx(scores[best.steps])
    with pytest.raises(recurl.RecurlError, match="--eval-every"):
        recurl.load(plain, best=True)


def test_a_better_agent_from_before_a_kill_is_not_replaced(tmp_path):
    train(tmp_path, eval_every=100, eval_episodes=1)
    best = tmp_path / "best" / "agent.json"
    trees.write(best, trees.read(best) | {"evaluation": {"return": 500, "episodes": 1}})
    before = files(best.parent)
    run("resume", tmp_path, "--steps", 300)
    assert files(best.parent) == before
