import gymnasium as gym
import numpy as np
import pytest

import recurl
from recurl.envs import registry

pytest.importorskip("ale_py")
PONG = "ALE/Pong-v5"
SMALL = dict(core="gru", hidden_size=8, num_envs=1, rollout_length=2, workers=0, seed=0)


def by_areas(frame):
    """210 x 160 to 420 x 3,360, of which 84 divides both sides."""
    return frame.repeat(2, 0).repeat(21, 1).reshape(84, 5, 84, 40).mean((1, 3))


def test_a_step_is_four_frames_and_shows_the_last_four_screens():
    env = registry.make(PONG, {}, preprocesses=True)
    raw = gym.make(PONG, obs_type="grayscale", frameskip=1)
    stack, screens, total = env.reset(seed=0)[0], [by_areas(raw.reset(seed=0)[0])] * 4, 0
    for step in range(70):
        assert np.abs(stack - np.array(screens[-4:])).max() <= 0.501
        stack, reward, *_ = env.step(step % 6)
        frames, rewards, *_ = zip(*(raw.step(step % 6) for _ in range(4)), strict=True)
        screens.append(by_areas(np.maximum(*frames[-2:])))
        assert reward == sum(rewards)
        total += reward
    assert total < 0


def test_a_time_limit_counts_steps_and_not_frames():
    env = registry.make(PONG, {"max_episode_steps": 5}, preprocesses=True)
    env.reset(seed=0)
    assert [env.step(0)[3] for _ in range(5)] == [False] * 4 + [True]


def test_a_game_without_sticky_actions_begins_at_random():
    env = registry.make("PongNoFrameskip-v4", {}, preprocesses=True)
    waits = [env.reset(seed=seed)[1]["episode_frame_number"] for seed in (0, 1, 2, 0)]
    assert len(set(waits)) == 3
    assert waits[0] == waits[3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "shape"),
    [
        ({}, (4, 84, 84)),
        ({"env_kwargs": {"obs_type": "ram"}}, (128,)),
        ({"space_rules": 3}, (210, 160, 3)),
    ],
)
def test_an_agent_is_loaded_with_the_frames_that_it_learned_on(given, shape, tmp_path):
    agent = recurl.PPO(PONG, **SMALL, **given)
    agent.save(tmp_path)
    assert agent.spaces.observation.shape == shape
    assert recurl.load(tmp_path, env=PONG).learn(1).spaces.observation.shape == shape
