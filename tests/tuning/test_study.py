import functools
import json
import os
import signal
import sys
from pathlib import Path

import pytest
import torch

import recurl
from recurl.runs import folder
from recurl.tuning.study import Study
from tests.runs.helpers import assert_same_run, at_call, files, finished, fork, run
from tests.tuning.helpers import BRIEF, PAID, TINY, Paid, flags, trials_of, wages

RATES = {"learning_rate": {"low": 1e-4, "high": 1e-2, "log": True}}


@pytest.fixture(scope="module", autouse=True)
def _kernels_loaded_before_the_workers_fork():
    recurl.evaluate(recurl.PPO(Paid, **TINY).learn(1), episodes=1)


@pytest.fixture
def config(tmp_path):
    def write(**content):
        (path := tmp_path / "config.json").write_text(json.dumps(content))
        return f"--config={path}"

    return write


def tune(env, out, **keywords):
    return recurl.tune(env, out, **TINY | BRIEF | keywords)


@pytest.mark.slow
def test_a_study_prunes_survives_failures_and_finds_the_best(tmp_path, capsys):
    out, space = tmp_path / "study", wages(0, 1, 2, 3, "<b>raise", "crash")
    tuned = tune(Paid, out, trials=24, space=space)
    assert (tuned.score, tuned.default_score) == (3, 1)
    assert tuned.settings == TINY | {"env_kwargs": {"wage": 3}}
    assert recurl.evaluate(recurl.load(tuned.runs[0]), Paid, 1).mean == 3
    assert tuned.trials[0].settings == {"env_kwargs": {}}
    by_wage = {trial.settings["env_kwargs"].get("wage"): trial for trial in tuned.trials}
    assert "no <b>wage" in by_wage["<b>raise"].error
    assert "exit code 3" in by_wage["crash"].error
    pruned = [trial for trial in tuned.trials if trial.state == "pruned"]
    assert pruned
    assert all(len(trial.scores) < 4 and trial.scores[-1] < 3 for trial in pruned)
    assert capsys.readouterr().err.count("Traceback") == 1

    assert run("report", out, "--no-audit") == 0
    page = (out / "report.html").read_text()
    assert "returns 3 (3), and the defaults 1 (1)" in page
    assert "env_kwargs: 100%" in page
    assert "Return in evaluation" in page
    assert "no &lt;b&gt;wage" in page
    assert "<b>" not in page
    assert run("resume", out) == 2
    assert "came from Python" in capsys.readouterr().err


@pytest.mark.slow
def test_best_json_trains_the_winners_run_again_with_what_was_fixed(tmp_path, config):
    out, given = tmp_path / "study", ["--gamma=0.7", "--env-kwargs", "luck=1", "shape=(2,3)"]
    searched = config(space=RATES | {"gamma": [0.1, 0.2]})
    assert run("tune", PAID, searched, "--out", out, *flags(trials=3, jobs=2), *given) == 0
    study, best = Study.read(out), json.loads((out / "best.json").read_text())
    winner, (seed,) = study.standings[0], study.rerun_seeds
    assert (best["env"], best["algo"], best["steps"], best["gamma"]) == (PAID, "ppo", 64, 0.7)
    assert {"learning_rate": best["learning_rate"]} == winner.settings
    again = "--seed", seed, "--eval-every=16", "--eval-episodes=2", "--workers=0"
    assert run("train", "--config", out / "best.json", "--out", tmp_path / "again", *again) == 0
    assert_same_run(tmp_path / "again", study.run_of(winner, seed))
    agent = recurl.load(tmp_path / "again")
    assert study.fresh_score(winner) == recurl.evaluate(agent, episodes=2, seed=seed).mean
    assert study.fresh_score(winner) != winner.scores[-1]


@pytest.mark.slow
def test_trials_are_scored_on_eval_env_and_may_have_the_users_modules(tmp_path):
    space, other = {"core": ["gru", recurl.cores.LSTM]}, functools.partial(Paid, wage=7)
    encoder = torch.nn.Linear(1, 8)
    before = encoder.weight.clone()
    tuned = tune(Paid, tmp_path, trials=4, space=space, eval_env=other, encoder=encoder)
    assert {trial.scores[-1] for trial in tuned.trials} == {tuned.score} == {7}
    assert "No trial beat the defaults" in str(tuned)
    assert torch.equal(encoder.weight, before)


@pytest.mark.parametrize(("write", "way"), [(5, "tune"), (9, "resume")], ids=str)
@pytest.mark.slow
def test_a_killed_study_ends_as_one_left_alone(tmp_path, config, write, way):
    words = PAID, config(space=RATES), "--env-kwargs", "luck=1", "shape=(2,)", *flags(trials=4)

    def killed():
        def kill():
            os.kill(os.getpid(), signal.SIGKILL)

        at_call(Study, "write_trials", write + 1, kill)
        run("tune", *words, "--out", tmp_path / "killed")

    assert finished(fork(killed)) == -signal.SIGKILL
    assert run("report", tmp_path / "killed", "--no-audit") == 0
    assert "no result yet" in (tmp_path / "killed" / "report.html").read_text()
    assert run(way, *([*words, "--out"] if way == "tune" else []), tmp_path / "killed") == 0
    assert run("tune", *words, "--out", tmp_path / "alone") == 0
    assert trials_of(tmp_path / "killed") == trials_of(tmp_path / "alone")
    assert len({(tmp_path / name / "best.json").read_text() for name in ("killed", "alone")}) == 1


@pytest.mark.slow
def test_a_study_can_be_extended_but_not_changed(tmp_path, config, capsys, monkeypatch):
    out = tmp_path / "study"
    words = PAID, config(space=RATES), "--out", out
    assert run("tune", *words, *flags(trials=2, seed=None)) == 0
    first, before = trials_of(out), files(out)
    assert run("tune", *words, *flags(steps=128, seed=None)) == 2
    assert "steps is 64; here it is 128" in capsys.readouterr().err
    assert run("resume", out, "--gamma=0.5") == 2
    assert run("train", PAID, "--out", out) == 2
    with folder.locked(out):
        assert run("resume", out) == 2
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, Paid.__module__)
        assert run("resume", out) == 2
    assert "--allow-import" in capsys.readouterr().err
    assert files(out) == before
    assert run("resume", out, "--trials=3") == 0
    assert (trials_of(out)[:2], len(trials_of(out))) == (first, 3)
    (out / "trials.json").write_text('[{"number": 0}]')
    assert run("resume", out) == run("report", out) == 2


@pytest.mark.parametrize("name", ["env", "eval_env"])
def test_scores_from_another_env_are_not_kept(tmp_path, name):
    def study(wage, **more):
        envs = {"env": Paid, name: lambda: Paid(wage)}
        return tune(envs.pop("env"), tmp_path, space=RATES, trials=1, **envs, **more)

    assert study(5).score == study(5).score == 5
    with pytest.raises(recurl.RecurlError, match="same_env=True"):
        study(2)
    assert study(2, same_env=True).score == 5


class Simulator(Paid):
    """Only one can be open, among all processes."""

    def __init__(self, device):
        super().__init__()
        self.device = Path(device)
        self.device.touch(exist_ok=False)

    def close(self):
        self.device.unlink(missing_ok=True)


def test_a_simulator_that_opens_once_is_tuned(tmp_path):
    device = {"device": str(tmp_path / "busy")}
    small = dict(steps=64, eval_episodes=1, trials=2, finalists=1, reruns=1, hidden_size=8)
    tuned = recurl.tune(Simulator, tmp_path / "study", env_kwargs=device, space=RATES, **small)
    assert (tuned.score, [trial.error for trial in tuned.trials]) == (1, ["", ""])
    assert not (tmp_path / "busy").exists()


def test_a_study_in_which_all_fails_stops_and_can_start_anew(tmp_path):
    with pytest.raises(recurl.RecurlError, match=r"of 8\..*no <b>wage"):
        tune(Paid, tmp_path, space=RATES, env_kwargs={"wage": "<b>raise"})
    assert tune(Paid, tmp_path, space=RATES, trials=1).score == 1


@pytest.mark.parametrize(
    ("words", "content", "message"),
    [
        (["NoSuch-v0"], {}, "Unknown env"),
        (["--algo=iql", "--data=logs.csv"], {}, "Name the env"),
        ([PAID, "--trials=0"], {}, "at least 1"),
        ([PAID, "--eval-env=CartPole-v1"], {}, "eval_env"),
        ([PAID, "--ray=nonsense"], {}, "HOST:PORT"),
        ([PAID], {"space": {"core": ["strange:Core"]}}, "--allow-import"),
        ([PAID, "--gamma=0.5"], {"space": {"gamma": [0, 1]}}, "Nothing is left"),
    ],
)
def test_a_refused_call_leaves_no_folder(tmp_path, config, words, content, message, capsys):
    assert run("tune", *words, config(**content), "--out", tmp_path / "study") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "study").exists()
