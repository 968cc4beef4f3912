"""Starting a run, and what it leaves in its folder."""

import csv
import json
import signal
import subprocess
import sys

import pytest
import torch
from torch import nn

import recurl
from recurl.runs import folder
from recurl.runs.plan import Plan
from recurl.runs.run import Run
from tests.envs import CueRecall
from tests.runs.helpers import (
    CARTPOLE,
    assert_same_run,
    at_call,
    files,
    flags,
    register,
    run,
    small,
    steps_saved,
    train,
)


def test_the_folder_holds_settings_versions_and_each_step_once(tmp_path):
    train(tmp_path, num_envs=1, rollout_length=1, steps=80, checkpoint_every=10)
    with (tmp_path / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [int(row["steps"]) for row in rows] == list(range(1, 81))
    assert rows[0]["return"] == ""
    assert float(rows[-1]["return"]) > 5
    assert json.loads((tmp_path / "config.json").read_text())["hidden_size"] == 8
    assert json.loads((tmp_path / "versions.json").read_text())["torch"] == torch.__version__
    assert [folder.steps_of(path) for path in folder.checkpoints(tmp_path)] == [80, 70]


def test_a_used_folder_is_refused_and_untouched(tmp_path, capsys):
    train(tmp_path / "run")
    (tmp_path / "file").write_text("mine")
    before = files(tmp_path)
    for out, message in ("run", "already holds a run"), (".", "not an empty"), ("file", "not an"):
        capsys.readouterr()
        assert train(tmp_path / out) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    assert train(tmp_path / "file" / "below") == 2
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["NoSuchEnv-v0"], "Unknown env"),
        ([], "Name the env"),
        ([CARTPOLE, "--algo", "sac"], "Box"),
        ([CARTPOLE, "--algo", "json:loads"], "no subclass of recurl.Agent"),
        ([CARTPOLE, "--checkpoint-every", 0], "at least 1"),
        ([CARTPOLE, "--rollout-length", "1e12"], "GiB"),
        ([CARTPOLE, "--seeds", 1, 1], "each seed once"),
        ([CARTPOLE, "--seeds", 1, "--seed", 2], "not both"),
        (["NoSuchEnv-v0", "--seeds", 1, 2], "Unknown env"),
        ([CARTPOLE, "--config", "none.toml"], "No such file"),
    ],
    ids=str,
)
def test_a_refused_call_leaves_no_folder(tmp_path, words, message, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run("train", *words) == 2
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_seeds_train_side_by_side_as_they_would_alone(tmp_path, capsys):
    settings = [flag for flag in flags() if not flag.startswith("--seed=")]
    out = tmp_path / "all"
    assert run("train", CARTPOLE, "--out", out, "--steps", 200, *settings, "--seeds", 3, 10) == 0
    assert [path.name for path in folder.seeds(out)] == ["seed-3", "seed-10"]
    train(tmp_path / "alone", seed=10)
    assert_same_run(out / "seed-10", tmp_path / "alone")
    with pytest.raises(recurl.RecurlError, match="seed-3"):
        recurl.load(out)

    for victim in (out / "seed-3").rglob("agent.json"):
        victim.write_text("")
    assert run("resume", out, "--steps", 300) == 2
    assert "1 of 2 seeds failed" in capsys.readouterr().err
    assert steps_saved(out / "seed-10") >= 300


def test_a_run_from_python_with_own_modules_resumes_after_ctrl_c(tmp_path, monkeypatch):
    def make():
        torch.manual_seed(0)
        return recurl.PPO(CueRecall, **small(encoder=nn.Sequential(nn.Linear(6, 5), nn.Dropout())))

    alone = recurl.train(make(), tmp_path / "alone", 150)
    interrupt = lambda: signal.raise_signal(signal.SIGINT)  # noqa: E731
    at_call(recurl.Agent, "_update_once", 3, interrupt, monkeypatch.setattr)
    with pytest.raises(KeyboardInterrupt):
        recurl.train(make(), tmp_path / "stopped", 150)
    assert 0 < steps_saved(tmp_path / "stopped") < 150
    encoder = make().settings.encoder
    with pytest.raises(recurl.RecurlError, match="pass the env"):
        recurl.resume(tmp_path / "stopped", encoder=encoder)
    resumed = recurl.resume(tmp_path / "stopped", env=CueRecall, encoder=encoder)
    torch.testing.assert_close(resumed.state_dict(), alone.state_dict(), rtol=0, atol=0)


def test_a_background_job_does_not_take_an_interrupted_run_for_finished(tmp_path, monkeypatch):
    interrupt = lambda: signal.raise_signal(signal.SIGINT)  # noqa: E731
    at_call(recurl.Agent, "_update_once", 3, interrupt, monkeypatch.setattr)
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # as a shell script's `&` leaves it
    try:
        with pytest.raises(KeyboardInterrupt):
            recurl.train(recurl.PPO(CueRecall, **small()), tmp_path, 150)
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.slow
def test_help_needs_no_torch_and_training_nothing_optional(tmp_path):
    script = f"""
import contextlib, sys
from recurl import cli
for command in "train", "resume", "report", "watch", "export":
    with contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
assert "torch" not in sys.modules
assert cli.main(["train", {CARTPOLE!r}, "--steps=1", "--out", {str(tmp_path)!r}]) == 0
assert not {{"onnx", "tensorboard", "PIL", "pygame", "torch._dynamo"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class Stillborn(CueRecall):
    def step(self, action):
        raise recurl.RecurlError("no simulator")


@pytest.mark.slow
def test_a_run_that_fails_before_its_first_update_leaves_its_place_free(tmp_path):
    (empty := tmp_path / "empty").mkdir()
    for out in empty, tmp_path / "new":
        assert train(out, env=register(Stillborn)) == 2
        with pytest.raises(recurl.RecurlError, match="no simulator"):
            recurl.train(recurl.PPO(Stillborn, **small()), out, 100)
    seeds = "--out", tmp_path / "seeds", "--seeds", 0, "--num-envs", 2
    assert run("train", f"{__name__}:Stillborn", *seeds) == 2
    assert list(tmp_path.rglob("*")) == [empty]


def test_a_failed_run_stays_if_it_holds_training_or_was_there_before(tmp_path):
    recurl.PPO(CueRecall, **small()).learn(1).save(tmp_path / "trained")
    with pytest.raises(recurl.RecurlError, match="no simulator"):
        recurl.train(recurl.load(tmp_path / "trained", env=Stillborn), tmp_path / "more", 100)
    assert steps_saved(tmp_path / "more") > 0

    with Run.start(recurl.PPO(CueRecall, **small()), tmp_path / "unbegun", Plan()):
        pass
    assert run("resume", tmp_path / "unbegun", "--env", register(Stillborn)) == 2
    assert steps_saved(tmp_path / "unbegun") == 0
