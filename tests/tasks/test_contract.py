"""What every built-in task promises."""

import copy
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence

import recurl.tasks  # noqa: F401
from recurl.errors import RecurlError
from tests.tasks.digests import RELEASED, digest

TASKS = [name for name in gym.registry if name.startswith("recurl/")]
OWN_TASKS = [name for name in TASKS if "NoVel" not in name]


def play(env, actions):
    """Everything that `env` returns from a reset on, until `actions` or the episode ends."""
    results = [env.reset()]
    for action in actions:
        results.append(env.step(action))
        if any(results[-1][2:4]):
            break
    return results


def random_actions(env, count):
    env.action_space.seed(count)
    return [env.action_space.sample() for _ in range(count)]


def test_registering_loads_no_task():
    code = "import sys, recurl.tasks; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not [name for name in loaded if name.startswith(("recurl.tasks.", "torch", "ale_py"))]


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")  # Pendulum's torque is +-2
@pytest.mark.parametrize("name", TASKS)
def test_passes_gymnasiums_checker(name):
    check_env(gym.make(name).unwrapped, skip_render_check=True, skip_close_check=True)


@pytest.mark.parametrize("name", TASKS)
def test_generator_state_and_actions_determine_an_episode(name):
    used, fresh = gym.make(name), gym.make(name)
    used.reset(seed=0)
    play(used, random_actions(used, 70))
    fresh.unwrapped.np_random = copy.deepcopy(used.unwrapped.np_random)
    actions = random_actions(used, 120)
    episode = play(used, actions)
    assert data_equivalence(episode, play(fresh, actions), exact=True)
    assert all(result[0] in used.observation_space for result in episode)


@pytest.mark.parametrize(("name", "settings", "expected"), RELEASED)
def test_plays_and_draws_as_released(name, settings, expected):
    assert digest(name, settings) == expected


@pytest.mark.parametrize("name", TASKS)
def test_observations_belong_to_the_caller(name):
    kept, spoiled = gym.make(name), gym.make(name)
    actions = random_actions(kept, 8)
    kept.reset(seed=0)
    expected = [result[0] for result in play(kept, actions)]
    snapshot = copy.deepcopy(expected)
    spoiled.reset(seed=0)
    spoiled.reset()[0].fill(99)
    for action, observation in zip(actions, snapshot[1:], strict=False):
        seen = spoiled.step(action)[0]
        np.testing.assert_array_equal(seen, observation)
        seen.fill(99)
    np.testing.assert_array_equal(expected, snapshot)


@pytest.mark.parametrize("name", OWN_TASKS)
def test_frames_keep_their_shape_and_show_change(name):
    env = gym.make(name, render_mode="rgb_array")
    env.reset(seed=0)
    frames = [env.render()]
    for action in (0, 1, 1, 0, 1):
        env.step(action)
        frames.append(env.render())
    film = np.stack(frames)
    assert (film.dtype, film.ndim, film.shape[-1]) == (np.uint8, 4, 3)
    assert (film != film[0]).any()


@pytest.mark.parametrize("name", OWN_TASKS)
def test_actions_are_checked(name):
    env = gym.make(name)
    env.reset(seed=0)
    for action in (1, np.int8(1), np.array(1)):
        env.step(action)
    for action in (-1, env.action_space.n, 0.5, None, np.array([0, 1])):
        with pytest.raises(RecurlError, match="has no action"):
            env.step(action)


@pytest.mark.filterwarnings("ignore:.*render_mode")
@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("TMaze", {"length": 0}, "length must be a whole number of at least 1"),
        ("TMaze", {"length": 2.5}, "whole number"),
        ("TMaze", {"length": "10"}, "whole number"),
        ("TMaze", {"length": True}, "whole number"),
        ("Hallway", {"size": 5}, "at least 7"),
        ("Hallway", {"size": 8}, "Try 7 or 9"),
        ("Pong", {"difference": "no"}, "true or false"),
        ("Pong", {"repeat_action_probability": 1}, "below 1"),
        ("Pong", {"repeat_action_probability": float("nan")}, "below 1"),
        ("Mailing", {"causes": 0}, "at least 1"),
        ("Counter", {"render_mode": "rgb"}, "rgb_array"),
    ],
)
def test_impossible_settings_are_refused(name, settings, message):
    with pytest.raises(RecurlError, match=message):
        gym.make(f"recurl/{name}-v0", **settings)
