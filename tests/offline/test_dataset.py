"""Logged episodes in other libraries' containers, conventions and units, and their playback."""

import warnings
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import recurl
from recurl.envs.spaces import Spaces
from recurl.experience.offline.dataset import Dataset, Needs
from recurl.experience.offline.weighting import episode_weights
from tests.envs import Scripted

SPACES = Spaces(spaces.Box(0, 9, (1,)), spaces.Discrete(2))
STEPS = {"obs": [1, 2, 4, 5], "acts": [0, 1, 1, 0], "rews": [1, 2, 3, 4]}
VALUES = Needs(True, True, True)


@pytest.mark.parametrize(
    "flags",
    [
        {"terminals": [0, 0, 0, 1], "timeouts": [0, 1, 0, 0]},
        {"terminated": [0, 0, 0, 1], "truncated": [0, 1, 0, 1]},
        {"dones": [0, 1, 0, 1], "timeouts": [0, 1, 0, 0]},
        {"terminations": [0, 0, 0, 1], "episode_starts": [1, 0, 1, 0]},
        {"terminals": [0, 0, 0, 1], "next_obs": [2, 3, 5, 6]},
    ],
)
def test_every_convention_gives_a_time_limit_and_then_a_termination(flags):
    data = Dataset(STEPS | flags, SPACES, VALUES)
    seen = [1, 2, 3, 4, 5, 6] if "next_obs" in flags else [1, 2, 2, 4, 5, 5]
    assert data.observations["obs"].ravel().tolist() == seen
    assert data.terminated.tolist() == [0, 0, 0, 0, 1, 0]
    assert data.reward.tolist() == [1, 2, 0, 3, 4, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dones": [0, 1, 0, 1]}, "does not tell a termination from a time limit"),
        ({"episode_starts": [1, 0, 1, 0]}, "does not tell a termination from a time limit"),
        ({"dones": [1, 0, 1, 0]}, "as if it marked the episodes' starts"),
        ({"terminals": [0.99, 0, 0.99, 0]}, "terminations holds 0.99"),
        ({"terminals": [0, 0, 0, 1], "obs": [57, 90, 180, 5]}, "far outside the env's"),
        (
            {key: [1] * 20 for key in STEPS} | {"next_obs": [2] * 20, "terminals": [0] * 20},
            "they are shuffled",
        ),
    ],
)
def test_what_could_be_misread_is_refused(changes, message):
    with pytest.raises(recurl.RecurlError, match=message):
        Dataset(STEPS | changes, SPACES, VALUES)


class DictObs:
    """As in the library imitation, whose pins rule it out here: indexed by step, not by key."""

    def __init__(self, **arrays):
        self.items = arrays.items

    def __getitem__(self, steps):
        return DictObs(**{key: array[steps] for key, array in self.items()})


def test_imitations_trajectories():
    seen = DictObs(goal=np.float32([1, 2, 3]))
    episodes = [
        SimpleNamespace(obs=seen, acts=[0, 1], rews=[0, 1], terminal=x) for x in (True, False)
    ]
    data = Dataset(episodes, Spaces(spaces.Dict(goal=SPACES.observation), SPACES.action), VALUES)
    assert data.observations["obs['goal']"].ravel().tolist() == [1, 2, 3] * 2
    assert data.terminated.tolist() == [0, 1, 0, 0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1)),
        gym.wrappers.NormalizeObservation,
    ],
)
def test_a_minari_data_set_in_other_units_is_refused(wrap, tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    from minari.data_collector import EpisodeBuffer

    flags = dict(rewards=[0], terminations=[False], truncations=[True])
    buffer = EpisodeBuffer(observations=np.zeros((2, 3)), actions=np.float32([[0.8]]), **flags)
    with warnings.catch_warnings(action="ignore"):
        env = wrap(gym.make("Pendulum-v1"))
        dataset = minari.create_dataset_from_buffers("pendulum/steady-v0", [buffer], env=env)
    with pytest.raises(recurl.RecurlError, match="Wrap the env as it was for recording"):
        recurl.BC("Pendulum-v1", data=dataset, num_envs=1)
    assert recurl.IQL(data=dataset, batch_size=2).learn(1).steps


@pytest.mark.parametrize("lengths", [[600], [500, 7, 93], [20] * 32])
def test_every_step_is_read_equally_often(lengths):
    steps = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    data = [{"observations": own, "actions": own % 2} for own in steps]
    settings = dict(hidden_size=4, validation_share=0, num_envs=1, rollout_length=8, seed=0)
    agent, read = recurl.BC(lambda: Scripted([0]), data=data, **settings), []
    while len(read) < 10 * sum(lengths):
        rollout = agent.collect(agent.collector)
        read += rollout.inputs["obs"][rollout.valid].ravel().tolist()
    counts = np.bincount(np.int64(read), minlength=sum(lengths))
    assert 8 <= counts.min() <= counts.max() <= 12


def test_episodes_are_weighted_for_skill_and_not_for_luck_or_an_easy_start():
    rng = np.random.default_rng(0)
    start, is_skilled = rng.uniform(0, 9, 400), np.arange(400) % 5 == 0

    def weights(rewards, share=0.1):
        pairs = zip(start, rewards, strict=True)
        data = [{"obs": [x] * 4, "acts": [0] * 4, "rews": paid} for x, paid in pairs]
        return episode_weights(Dataset(data, SPACES, VALUES), share)

    rewards = rng.normal(size=(400, 4)) + (5 * start + 3 * is_skilled)[:, None]
    found = weights(rewards)
    assert found[is_skilled].sum() > 0.95 * found.sum()  # though they are a fifth
    assert found.sum() ** 2 / (found**2).sum() == pytest.approx(40, abs=2)
    assert (weights(rewards, share=1) == 1).all()
    assert (weights(rng.exponential(size=(400, 4)) * [0, 0, 0, 1]) == 1).all()
