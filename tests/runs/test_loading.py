"""Files that are cut, altered or hostile give a `RecurlError`, and never run code."""

import math
import os
import shutil
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import recurl
from recurl import RecurlError
from recurl.runs import folder
from recurl.runs.run import Run
from recurl.storage import trees
from tests.runs.helpers import CARTPOLE, files, finished, fork, run, small, train

ODD_VALUES = [None, True, -1, 0, 30_000, 10**30, 0.5, math.nan, "", "os:system", [], [[1]], {}]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A run with one checkpoint, so that there is none to fall back to."""
    path = tmp_path_factory.mktemp("original")
    recurl.train(recurl.R2D2(CARTPOLE, **small("r2d2")), path, 60)
    shutil.rmtree(folder.checkpoints(path)[1])
    return path


def copied(original, factory):
    return folder.checkpoints(shutil.copytree(original, factory.mktemp("copy") / "run"))[0]


def places(tree):
    """(container, key) of every value; of the many weights and moments, only the first."""
    keys = list(tree) if isinstance(tree, dict) else range(min(len(tree), 2))
    for key in keys:
        yield tree, key
        if isinstance(tree[key], dict | list) and key != "weights":
            yield from places(tree[key])


@given(st.data())
def test_cut_or_flipped_bytes_are_noticed(original, tmp_path_factory, data):
    checkpoint = copied(original, tmp_path_factory)
    victim = data.draw(st.sampled_from(sorted(checkpoint.iterdir())))
    content = bytearray(victim.read_bytes())
    place = data.draw(st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        del content[place:]
    else:
        content[place] ^= 0x40  # never from one kind of JSON's white space to another
    victim.write_bytes(content)
    with pytest.raises(RecurlError, match="damaged"):
        Run.resume(checkpoint.parents[1], {})


@settings(max_examples=60)
@given(st.sampled_from(["agent.json", "training.json"]), st.randoms(use_true_random=False))
@pytest.mark.slow
def test_nonsense_with_right_checksums_opens_or_is_refused(original, tmp_path_factory, name, rng):
    checkpoint = copied(original, tmp_path_factory)
    tree = trees.read(checkpoint / name)
    container, key = rng.choice(list(places(tree)))
    container[key] = rng.choice([*ODD_VALUES, torch.zeros(3)])
    if key == "num_envs" or rng.random() < 0.1:  # 30,000 envs would be valid, and slow
        del container[key]
    trees.write(checkpoint / name, tree)
    try:
        recurl.load(checkpoint).predict(np.zeros(2))
        with Run.resume(checkpoint.parents[1], {"steps": 100}) as resumed:
            assert resumed.agent.steps >= 0 or key == "steps"
    except RecurlError as error:
        assert str(error)  # noqa: PT017


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 2}', "newer than this recurl"),
        ("[" * 100_000, "nested deeper"),
        (" " * (trees.MAX_JSON_BYTES + 1), "larger than the limit"),
    ],
    ids=["newer", "deep", "large"],
)
def test_limits_and_newer_formats_are_named(tmp_path, text, message):
    (tmp_path / "agent.json").write_text(text)
    with pytest.raises(RecurlError, match=message):
        recurl.load(tmp_path)


def test_a_newer_checkpoint_is_not_passed_over_for_an_older(tmp_path):
    train(tmp_path)
    (folder.checkpoints(tmp_path)[0] / "agent.json").write_text('{"format_version": 2}')
    with pytest.raises(RecurlError, match="Upgrade recurl"):
        recurl.resume(tmp_path)


def test_a_pipe_in_place_of_a_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "agent.json")
    with pytest.raises(RecurlError, match="not a plain file"):
        recurl.load(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        lambda saved: saved["settings"].update(hidden_size=8000),
        lambda saved: saved["settings"].update(head_sizes=[1] * 100_000),
        lambda saved: saved["spaces"]["observation"].update(shape=[10**5, 10**5]),
        lambda saved: saved["spaces"]["action"].update(n=[10**9]),
    ],
)
def test_sizes_beyond_the_saved_weights_are_refused_before_building(original, tmp_path, change):
    saved = recurl.load(original).state()
    change(saved)
    trees.write(tmp_path / "agent.json", saved)
    with pytest.raises(RecurlError, match="more weights than it holds"):
        recurl.load(tmp_path)


MODULE = """
import recurl
from tests.envs import CueRecall

class Env(CueRecall): ...
class Unimported(recurl.PPO): ...
"""


@pytest.mark.parametrize(
    "named", [{"env": "own_code:Env"}, {"algo": "own_code:Unimported"}], ids=str
)
@pytest.mark.slow
def test_no_command_imports_a_module_because_a_file_names_it(tmp_path, named, monkeypatch, capsys):
    (tmp_path / "own_code.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    out = tmp_path / "run"
    assert finished(fork(train, out, **named)) == 0
    config = ["train", "--config", out / "config.json", "--out", tmp_path / "again"]
    for command in *([name, out] for name in ("resume", "eval", "export", "watch")), config:
        assert run(*command) == 2
        assert "--allow-import" in capsys.readouterr().err
    assert run("report", out) == 0
    assert "--allow-import" in (out / "report.html").read_text()
    assert "own_code" not in sys.modules
    for command in ["resume", out, "--steps", 250], config:
        assert finished(fork(run, *command, "--allow-import", "own_code")) == 0


def test_replay_is_in_checkpoints_but_not_in_a_saved_agent(original, tmp_path):
    agent = recurl.resume(shutil.copytree(original, tmp_path / "run"), steps=120)
    assert agent.replay.transitions == agent.steps
    agent.save(tmp_path / "saved")
    assert recurl.load(tmp_path / "saved").replay.transitions == 0


def test_an_agent_saved_into_its_run_counts_until_the_run_passes_it(tmp_path):
    train(tmp_path)
    agent = recurl.load(tmp_path, env=CARTPOLE).learn(30)
    agent.save(tmp_path)
    assert recurl.load(tmp_path).steps == agent.steps
    assert recurl.resume(tmp_path, steps=400).steps == recurl.load(tmp_path).steps


def test_loading_changes_nothing(original):
    before = files(original)
    recurl.load(original)
    assert files(original) == before


@pytest.mark.parametrize(("before", "after"), [(3, 1), (1, 3), (3, 2)])
def test_a_replay_is_not_resumed_on_another_number_of_envs(tmp_path, before, after):
    recurl.train(recurl.DRQN(CARTPOLE, **small("drqn", num_envs=before)), tmp_path, 10)
    saved = files(tmp_path)
    with pytest.raises(RecurlError, match=rf"holds {before} env\(s\), not {after}"):
        recurl.resume(tmp_path, env=gym.make_vec(CARTPOLE, after), steps=100)
    assert files(tmp_path) == saved


def test_returns_from_another_env_do_not_count_towards_stop_at_return(tmp_path):
    recurl.PPO(CARTPOLE, **small()).learn(5000, stop_at_return=5).save(tmp_path)
    assert recurl.load(tmp_path, env=CARTPOLE).tracker.has_reached(5)
    agent = recurl.load(tmp_path, env=lambda: gym.make(CARTPOLE, max_episode_steps=4))
    start = agent.steps
    assert agent.learn(100, stop_at_return=5).steps >= start + 100


@pytest.mark.parametrize(
    "other",
    [
        lambda: recurl.PPO(CARTPOLE, **small(seed=1)),
        lambda: recurl.PPO(CARTPOLE, **small(learning_rate=0.1)),
        lambda: recurl.A2C(CARTPOLE, **small("a2c")),
        lambda: recurl.PPO("CartPole-v1", **small()),
    ],
    ids=["seed", "setting", "algorithm", "spaces"],
)
def test_another_agent_saved_into_a_run_does_not_hide_it(tmp_path, capsys, other):
    train(tmp_path, steps=1)
    own, agent = recurl.load(tmp_path), other().learn(100)
    agent.save(tmp_path)
    assert recurl.load(tmp_path).steps == agent.steps
    named = capsys.readouterr().err.partition("The run's own is in ")[2].removesuffix(".\n")
    assert recurl.load(named).steps == own.steps < agent.steps


def test_an_agent_trained_on_with_other_envs_is_still_its_runs(tmp_path, capsys):
    train(tmp_path, "--env-kwargs", "max_episode_steps=9", steps=1)
    agent = recurl.load(tmp_path, env=gym.make_vec(CARTPOLE, 2)).learn(30)
    agent.save(tmp_path)
    assert recurl.load(tmp_path).steps == agent.steps
    assert "The run's own" not in capsys.readouterr().err


@pytest.mark.parametrize("device", ["meta", "cuda:99", "abacus"])
def test_a_device_that_cannot_train_is_refused_but_loading_falls_back(original, tmp_path, device):
    with pytest.raises(RecurlError, match="cannot be used"):
        recurl.PPO(CARTPOLE, device=device)
    saved = recurl.load(original).state()
    saved["settings"]["device"] = device
    trees.write(tmp_path / "agent.json", saved)
    assert recurl.load(tmp_path).device.type == "cpu"
