"""How inputs are read where their space leaves room for doubt."""

import dataclasses
import logging

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import recurl
from recurl.storage import trees
from tests.envs import CueRecall

COLUMNS = np.broadcast_to(np.linspace(0.5, 1, 32, dtype=np.float32), (32, 32))


@pytest.mark.parametrize(
    ("space", "reading", "warns"),
    [
        (Box(-np.inf, np.inf, (32, 32)), "1,024 numbers", True),
        (Box(-1e10, 1e10, (64, 40)), "2,560 numbers", True),
        (Box(-COLUMNS, COLUMNS), "1,024 numbers", False),
        (Box(0, 1, (32, 32)), "an image [32, 32], by", True),
        (Box(0, 1, (8, 8, 12), np.int8), "an image [8, 8, 12] with channels on axis 2", True),
        (Box(0, 1, (17, 9, 9)), "an image [17, 9, 9] with channels on axis 0", True),
        (Box(0, 255, (16, 12, 3), np.uint8), "an image [16, 12, 3] with channels on axis 2", False),
        (Box(0, 255, (4, 84, 84), np.uint8), "an image [4, 84, 84] with channels on axis 0", False),
        (Box(-np.inf, np.inf, (10, 6)), "60 numbers", False),
    ],
)
def test_a_run_says_how_it_reads_an_input(space, reading, warns, caplog):
    caplog.set_level(logging.INFO, "recurl")
    agent = recurl.PPO(CueRecall(space=space), hidden_size=4, rollout_length=2)
    assert f"Inputs: obs as {reading}" in caplog.text
    assert ("cnn=False" in caplog.text) == warns
    planes = [
        cnn.layers[-6 if len(cnn.layers) > 4 else 0].in_channels
        for cnn in agent.network.encoder.cnns
    ]
    expected = (
        [space.shape[int(reading[-1])] if "axis" in reading else 1] if "image" in reading else []
    )
    assert planes == expected


@pytest.mark.parametrize("with_env", [False, True])
def test_an_older_agent_keeps_its_reading(with_env, tmp_path):
    env = CueRecall(space=Box(-np.inf, np.inf, (32, 32)), actions=Box(-1e10, 1e10, (1,)))
    old = recurl.PPO(env, space_rules=1, hidden_size=4, rollout_length=2, activation="tanh")
    old.save(tmp_path)
    saved = trees.read(tmp_path / "agent.json")
    del saved["settings"]["space_rules"]
    trees.write(tmp_path / "agent.json", saved)
    loaded, table = recurl.load(tmp_path, env=env if with_env else None), np.ones((32, 32))
    assert list(loaded.preprocessor.images) == ["obs"]
    action = loaded.predict(table, deterministic=True)[0]
    assert action == old.predict(table, deterministic=True)[0]
    assert abs(action) > 1000


def test_minigrids_pixels_are_not_taken_for_codes():
    wrappers = pytest.importorskip("minigrid.wrappers")
    pixels = wrappers.RGBImgPartialObsWrapper(gym.make("MiniGrid-Empty-5x5-v0"), tile_size=2)
    agent = recurl.A2C(pixels, rollout_length=2).learn(1)
    assert list(agent.preprocessor.images) == ["obs['image']"]
    codes = wrappers.FullyObsWrapper(gym.make("MiniGrid-Empty-5x5-v0", size=26))
    assert recurl.A2C(codes, hidden_size=2).preprocessor.shapes["obs['image']"] == (26 * 26 * 21,)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"core": "MIXED"}, {"optimizer": "muon", "prev_action": True, "num_envs": 32}),
        ({"core": "none"}, {"optimizer": "adam", "prev_action": False, "epochs": 4}),
        ({"core": "lstm"}, {"learning_rate": 1e-3, "learning_rate_schedule": "auto"}),
        ({"core": "lstm", "epochs": 3}, {"epochs": 3, "exploration_bonus": 1}),
        ({"core": "lru", "preset": "memory"}, {"optimizer": "muon", "prev_action": True}),
        ({"normalize_rewards": "false"}, {"exploration_bonus": 0, "advantage_floor": 0}),
    ],
)
def test_ppos_defaults_give_way_to_what_is_given(given, expected):
    settings = recurl.PPO("CartPole-v1", **given).settings
    assert {name: getattr(settings, name) for name in expected} == expected


def test_a_subclasss_own_defaults_and_optimiser_stand():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Slow(recurl.PPO.settings_class):
        learning_rate: float = 1e-5

    class Own(recurl.PPO):
        settings_class = Slow

        def build(self):
            super().build()
            self.optimizer = torch.optim.SGD(self.parameters(), self.settings.learning_rate)

    for core in "mixed", "gru":
        settings = Own("CartPole-v1", core=core).settings
        assert (settings.learning_rate, settings.learning_rate_schedule) == (1e-5, "constant")
        assert settings.optimizer == "adam"


@pytest.mark.parametrize(
    ("env", "given", "expected"),
    [
        ("Pendulum-v1", {}, True),
        ("Pendulum-v1", {"observation_change": False}, False),
        ("Pendulum-v1", {"core": "gru"}, False),
        ("CartPole-v1", {}, False),
    ],
)
def test_ppo_reads_the_change_in_continuous_control(env, given, expected, tmp_path):
    recurl.PPO(env, hidden_size=16, num_envs=4, **given).save(tmp_path)
    loaded = recurl.load(tmp_path)
    assert bool(loaded.network.change) == expected
    assert recurl.PPO(loaded.spaces, **given).settings.observation_change == expected
