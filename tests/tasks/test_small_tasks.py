"""The control tasks against Gymnasium's; Counter and TMaze against values worked out by hand."""

import gymnasium as gym
import numpy as np
import pytest

from recurl.tasks.tmaze import DOWN, LEFT, RIGHT, UP


@pytest.mark.parametrize(("name", "visible"), [("CartPole", [0, 2]), ("Pendulum", [0, 1])])
def test_control_task_is_gymnasiums_without_velocities(name, visible):
    ours, full = gym.make(f"recurl/{name}NoVel-v0"), gym.make(f"{name}-v1")
    assert ours.spec.max_episode_steps == full.spec.max_episode_steps
    np.testing.assert_array_equal(ours.observation_space.high, full.observation_space.high[visible])
    full.action_space.seed(0)
    for seed in range(6):
        options = {"low": -0.1, "high": 0.15, "x_init": 0.5, "y_init": 3} if seed == 1 else None
        if seed == 4:
            for key, value in {"gravity": 3, "g": 3, "kinematics_integrator": "other"}.items():
                setattr(ours.unwrapped, key, value)
                setattr(full.unwrapped, key, value)
        got, expected = (env.reset(seed=seed, options=options) for env in (ours, full))
        while True:
            np.testing.assert_array_equal(got[0], expected[0][visible])
            assert got[1:] == expected[1:]
            if any(got[2:4]):
                break
            action = full.action_space.sample()
            got, expected = ours.step(action), full.step(action)


@pytest.mark.parametrize("name", ["CartPole", "Pendulum"])
def test_control_task_draws_as_gymnasiums(name):
    frames = []
    for env_id in (f"recurl/{name}NoVel-v0", f"{name}-v1"):
        env = gym.make(env_id, render_mode="rgb_array")
        env.reset(seed=0)
        env.action_space.seed(0)
        first = env.render()
        env.step(env.action_space.sample())
        frames.append([first, env.render()])
    np.testing.assert_array_equal(*frames)


@pytest.mark.parametrize(
    ("actions", "rewards"),
    [([0] * 5 + [1] * 5, [1] * 10), ([1] * 10, [0] * 5 + [1] * 5), ([0] * 10, [1] * 5 + [0] * 5)],
)
def test_counter_counts_to_eleven(actions, rewards):
    env = gym.make("recurl/Counter-v0")
    for _ in range(2):
        first, _ = env.reset()
        counts, paid, terminated, truncated, infos = zip(*map(env.step, actions), strict=True)
        assert np.concatenate([first, *counts]).tolist() == list(range(1, 12))
        assert list(paid) == rewards
        assert terminated == (False,) * 9 + (True,)
        assert not any(truncated)
        assert infos == ({},) * 9 + ({"is_success": all(rewards)},)


@pytest.mark.parametrize("length", [1, 10, 250])
def test_tmaze_pays_for_the_cued_arm_alone(length):
    env = gym.make("recurl/TMaze-v0", length=length)
    seen = set()
    for seed in range(12):
        (at_junction, cue), _ = env.reset(seed=seed)
        walk = [env.step(RIGHT) for _ in range(length)]
        assert at_junction == 0
        assert [step[0].tolist() for step in walk] == [[0, 0]] * (length - 1) + [[1, 0]]
        assert all(step[1:] == (0, False, False, {}) for step in walk)
        turn, y = [(UP, 1), (DOWN, -1)][seed % 2]
        observation, *outcome = env.step(turn)
        assert observation.tolist() == [1, y]
        assert outcome == [y == cue, True, False, {"is_success": y == cue}]
        seen.add((cue, y))
    assert len(seen) == 4


@pytest.mark.parametrize(
    ("actions", "rewards", "junction"),
    [
        ([LEFT] * 5, [-0.25] * 4 + [0], [0, 0, 0, 0, 0]),
        ([LEFT] + [RIGHT] * 4, [-0.25] * 4 + [0], [0, 0, 0, 0, 1]),
        ([RIGHT, RIGHT, UP, RIGHT, RIGHT], [0, 0, -0.25, -0.25, 0], [0, 0, 0, 0, 1]),
        ([RIGHT, LEFT, RIGHT, RIGHT, RIGHT], [0, -0.25, -0.25, -0.25, 0], [0, 0, 0, 0, 0]),
        ([RIGHT] * 5, [0] * 5, [0, 0, 0, 1, 1]),
        ([RIGHT] * 4 + [LEFT], [0] * 5, [0, 0, 0, 1, 0]),
    ],
)
def test_tmaze_charges_for_lagging_and_never_repeats_the_cue(actions, rewards, junction):
    env = gym.make("recurl/TMaze-v0", length=4)
    env.reset(seed=0)
    steps = [env.step(action) for action in actions]
    assert [step[0].tolist() for step in steps] == [[flag, 0] for flag in junction]
    assert [step[1] for step in steps] == rewards
    assert steps[-1][2:] == (True, False, {"is_success": False})
