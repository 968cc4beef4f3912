"""The exported file against `predict`, driven as a program outside Python would drive it."""

import json
import runpy
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import recurl
from recurl import algorithms
from recurl.settings.common import CORES
from tests.exporting.helpers import BOX, NESTED, Sampled, shaken
from tests.runs.helpers import ALGORITHMS, register, run, small, train

onnxruntime = pytest.importorskip("onnxruntime")

pytestmark = pytest.mark.slow


def assert_same_actions(agent, path, batch):
    session = onnxruntime.InferenceSession(path)
    inputs = {given.name: given for given in session.get_inputs()}
    space = gym.vector.utils.batch_space(agent.spaces.observation, batch)
    space.seed(1)
    rng, state, seen = np.random.default_rng(2), None, set()
    flat = np.zeros((batch, inputs["state"].shape[1]), np.float32)
    actions, tolerance = agent.spaces.action, 0
    if isinstance(actions, spaces.Box):  # as docs/export.md promises
        tolerance = 1e-4 * np.maximum((actions.high - actions.low) / 2, 1)
    for step in range(60):
        observation, start = space.sample(), (rng.random(batch) < 0.15) | (step == 0)
        optional = {
            "reward": rng.normal(size=batch).astype(np.float32),
            "action_mask": rng.permuted([[False, True, True]] * batch, axis=1),
        }
        optional = {name: value for name, value in optional.items() if name in inputs}
        feed = {
            ".".join(["observation", *map(str, leaf.path)]): leaf.pick(observation)
            for leaf in agent.spaces.leaves
        }
        theirs, flat = session.run(None, feed | optional | {"state": flat, "episode_start": start})
        ours, state = agent.predict(observation, state, start, deterministic=True, **optional)
        assert (theirs.shape, theirs.dtype) == (ours.shape, ours.dtype)
        assert (np.abs(theirs - ours) <= tolerance).all(), (theirs, ours)
        seen.add(str(ours))
    assert batch == 1 or len(seen) > 1


EXTRAS = [
    ({"masks": True}, {"prev_action": True, "prev_reward": True, "trial_episodes": 3}),
    ({"actions": BOX}, {"prev_action": True, "shared_core": False}),
    ({"observations": NESTED, "actions": spaces.MultiDiscrete([2, 4])}, {"prev_action": True}),
]


@pytest.mark.parametrize("index", range(max(len(ALGORITHMS), len(CORES))))
def test_every_algorithm_and_core_exports_for_any_batch(tmp_path, index):
    algorithm, core = ALGORITHMS[index % len(ALGORITHMS)], CORES[index % len(CORES)]
    env, settings = EXTRAS[index] if index < len(EXTRAS) else ({}, {})
    env = {"actions": BOX} if algorithm == "sac" else env
    layers = {} if core == "none" else {"num_layers": 1 + (index < 2), "learn_initial_state": True}
    make = algorithms.by_name(algorithm)
    agent = shaken(
        make(lambda: Sampled(**env), **small(algorithm, core=core, **layers, **settings))
    )
    agreement = recurl.export(agent, tmp_path / "policy.onnx")
    assert agreement.steps >= 1000
    assert agreement.episodes >= 5
    for batch in 1, 7:
        assert_same_actions(agent, tmp_path / "policy.onnx", batch)


class Counting(recurl.cores.Core):
    """A user's core, with a whole number in its state."""

    def __init__(self, fault=None):
        super().__init__()
        self.mix, self.fault = nn.Linear(8, 8), fault

    def initial_state(self, batch):
        return {"sum": torch.ones(batch, 8), "count": torch.zeros(batch, dtype=torch.int64)}

    def step(self, x, state):
        total, count = state["sum"] + self.mix(x), state["count"] + 1
        if self.fault == "branches" and total.sum() > 0:
            total = total / 2
        if self.fault == "differs" and torch.compiler.is_compiling():
            total = -total
        return (total / count[:, None]).sin(), {"sum": total, "count": count}


def test_own_modules_export_without_an_env(tmp_path):
    def modules():
        return {"core": Counting(), "encoder": nn.Sequential(nn.Linear(3, 8), nn.Dropout())}

    shaken(recurl.PPO(Sampled(), **small(num_envs=1, **modules()))).save(tmp_path)
    agent = recurl.load(tmp_path, **modules())
    recurl.export(agent, tmp_path / "policy.onnx", action_mask=True)
    assert_same_actions(agent, tmp_path / "policy.onnx", 5)


@pytest.mark.parametrize(
    ("fault", "message"), [("branches", "cannot express"), ("differs", "the export chose")]
)
def test_a_wrong_export_is_not_written(tmp_path, fault, message):
    agent = shaken(recurl.PPO(Sampled, **small(core=Counting(fault), encoder_sizes=(8,))))
    with pytest.raises(recurl.RecurlError, match=message):
        recurl.export(agent, tmp_path / "policy.onnx")
    assert not any(tmp_path.iterdir())


def test_the_command_writes_one_file_that_the_example_runs(tmp_path, capsys, monkeypatch):
    train(tmp_path)
    assert run("export", tmp_path) == 0
    assert "the same actions over 1,002 steps" in capsys.readouterr().out
    (file,) = tmp_path.glob("*onnx*")
    facts = onnxruntime.InferenceSession(file).get_modelmeta().custom_metadata_map["recurl"]
    assert json.loads(facts)["format_version"] == 1
    assert str(Path(recurl.__file__).parent).encode() not in file.read_bytes()

    monkeypatch.setattr(sys, "argv", ["onnx_policy.py", str(file)])
    runpy.run_path(Path(__file__).parents[2] / "examples/onnx_policy.py", run_name="__main__")
    assert "The poles stood for" in capsys.readouterr().out


def test_a_missing_package_or_folder_is_named(tmp_path, capsys, monkeypatch):
    train(tmp_path, env=register(Sampled))
    assert run("export", tmp_path, "--out", tmp_path / "nowhere" / "policy.onnx") == 2
    assert "a folder that exists" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert run("export", tmp_path) == 2
    assert 'pip install ".[onnx]"' in capsys.readouterr().err


@pytest.mark.parametrize("settings", [{}, {"trial_episodes": 2}])
def test_a_reading_that_is_not_finite_is_as_if_it_had_not_come(tmp_path, settings):
    settings = small(prev_action=True, prev_reward=True, learn_initial_state=True, **settings)
    agent = shaken(recurl.PPO(lambda: Sampled(actions=BOX), **settings))
    recurl.export(agent, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    rng, state = np.random.default_rng(0), None
    flat = np.zeros((2, session.get_inputs()[1].shape[1]), np.float32)
    for step in range(20):  # row 0 has a bad reading before each good one; row 1, after it
        seen, reward = rng.uniform(3, 50, 3).astype(np.float32), np.float32(rng.normal())
        ours, state = agent.predict(seen, state, step % 4 == 0, True, reward=reward)
        for bad in 0, 1:
            observation, rewards = np.stack([seen, seen]), np.stack([reward, reward])
            if step % 2:
                rewards[bad] = np.nan
            else:
                observation[bad, 1] = [np.nan, np.inf, -np.inf][step % 3]
            start = np.full(2, step % 4 == 0 and not bad)
            given = dict(observation=observation, reward=rewards, episode_start=start, state=flat)
            theirs, flat = session.run(None, given)
            assert np.isnan(theirs[bad]).all()
            assert theirs[1 - bad] == pytest.approx(ours, abs=1e-4)


def test_only_an_earlier_export_is_replaced(tmp_path):
    agent, path = recurl.PPO(Sampled, **small(core="none")), tmp_path / "policy.onnx"
    recurl.export(agent, path)
    recurl.export(agent, path)
    for foreign in path.read_bytes().replace(b"recurl", b"others"), b"my notes":
        path.write_bytes(foreign)
        with pytest.raises(recurl.RecurlError, match="export did not write it"):
            recurl.export(agent, path)
        assert path.read_bytes() == foreign
