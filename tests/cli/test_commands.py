"""What the commands make of their words, and what they print."""

import json
import os
import subprocess
import sys

import pytest

import recurl
from recurl.runs import folder
from tests.runs.helpers import CARTPOLE, flags, run, small, steps_saved, train

UNSEEDED = [flag for flag in flags() if not flag.startswith("--seed=")]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--prev-action"], {"prev_action": True}),
        (["--prev_action", "no"], {"prev_action": False}),
        (["--head-sizes", 4, "1e1"], {"head_sizes": [4, 10]}),
        (["--head-sizes"], {"head_sizes": []}),
        (["--env-kwargs", "max_episode_steps=9"], {"env_kwargs": {"max_episode_steps": 9}}),
        (["--allow-import", "json", "os.path"], {}),
    ],
    ids=str,
)
def test_no_flag_swallows_the_env(tmp_path, words, expected):
    assert run("train", *flags(), "--out", tmp_path, *words, CARTPOLE, "--steps", 1) == 0
    config = json.loads((tmp_path / "config.json").read_text())
    assert config == config | expected | {"env": CARTPOLE}


def test_no_flag_swallows_a_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train("mine", steps=1)
    assert (
        run("resume", "--tensorboard", "off", "--allow-import", "json", "mine", "--steps=50") == 0
    )
    assert steps_saved(tmp_path / "mine") >= 50
    capsys.readouterr()
    assert run("eval", "--env-kwargs", "max_episode_steps=2", "mine", "./mine") == 0
    assert capsys.readouterr().out.count("return 2 ") == 2


def test_a_bad_value_after_the_env_is_still_the_flags(tmp_path, capsys):
    assert train(tmp_path, "--prev-action", "maybe") == 2
    assert "must be true or false" in capsys.readouterr().err


@pytest.mark.slow
def test_one_of_a_thing_is_singular(tmp_path, capsys):
    assert run("train", *UNSEEDED, "--out", tmp_path, "--steps=1", "--seeds", 4, CARTPOLE) == 0
    assert run("eval", tmp_path / "seed-4", "--episodes", 1) == 0
    out = capsys.readouterr().out
    assert "Saved 1 run in" in out
    assert out.endswith("over 1 episode\n")


@pytest.mark.parametrize("options", [[], ["--best"]], ids=str)
@pytest.mark.slow
def test_eval_takes_a_folder_of_seeds(tmp_path, options, capsys):
    for seed in 2, 10:
        agent = recurl.PPO(CARTPOLE, **small(seed=seed))
        recurl.train(agent, tmp_path / f"seed-{seed}", 1, eval_every=1, eval_episodes=1)
    assert run("eval", *folder.seeds(tmp_path), *options) == 0
    one_by_one = capsys.readouterr().out
    assert run("eval", tmp_path, *options) == 0
    assert capsys.readouterr().out == one_by_one
    assert run("export", tmp_path, *options) == 2
    assert "a run for each seed" in capsys.readouterr().err


def test_a_tilde_in_a_config_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "c.yaml").write_text("out: ~/run\nsteps: 1")
    assert run("train", CARTPOLE, *flags(), "--config", "c.yaml") == 0
    assert folder.checkpoints(tmp_path / "home" / "run")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere file names are always Unicode")
def test_text_that_the_locale_lacks_is_no_crash(tmp_path):
    (tmp_path / "c.yaml").write_text("out: café", "utf-8")
    script = f"""
import sys
from recurl import cli
print(cli.main(["train", {CARTPOLE!r}, "--config", "c.yaml"]))
cli.main = lambda: print("\\N{{FULL BLOCK}}")
cli.run()
"""
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONIOENCODING": "ascii"}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=tmp_path, env=ascii_only, capture_output=True, text=True)
    assert done.stdout == "2\n\\u2588\n", done.stderr
    assert "Choose another --out" in done.stderr
