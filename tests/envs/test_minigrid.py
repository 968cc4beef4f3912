"""MiniGrid's grids and missions, with the real library."""

import functools
import itertools

import gymnasium as gym
import numpy as np
import pytest

import recurl
from recurl import RecurlError
from recurl.envs.leaves import Words
from recurl.envs.spaces import Spaces

minigrid = pytest.importorskip("minigrid")

SMALL = dict(core="gru", num_envs=2, rollout_length=4, hidden_size=8, seed=0)
DOORS = "MiniGrid-GoToDoor-5x5-v0"


def memories(agent, env):
    observation = gym.make(env).reset(seed=0)[0]
    texts = "go to the red door", "go to the blue door"
    return [agent.inspect(observation | {"mission": text}).memory for text in texts]


def test_a_grid_is_one_hot_and_a_mission_that_never_changes_is_no_input():
    shapes = recurl.PPO("MiniGrid-MemoryS7-v0", **SMALL).preprocessor.shapes
    assert shapes == {"obs['direction']": (4,), "obs['image']": (7 * 7 * 21,)}


@pytest.mark.parametrize("env", [DOORS, "BabyAI-GoToDoor-v0"])
def test_a_mission_that_varies_is_read_also_after_loading(env, tmp_path):
    (agent := recurl.PPO(env, **SMALL).learn(1)).save(tmp_path)
    red, blue = memories(agent, env)
    assert (red != blue).any()
    np.testing.assert_array_equal(memories(recurl.load(tmp_path), env), [red, blue])
    assert recurl.load(tmp_path, env=env).learn(1).steps > agent.steps


def test_an_older_agent_still_plays_without_the_mission(tmp_path):
    recurl.PPO(DOORS, space_rules=2, **SMALL).save(tmp_path)
    agent = recurl.load(tmp_path, env=DOORS).learn(1)
    np.testing.assert_array_equal(*memories(agent, DOORS))
    assert len(recurl.evaluate(recurl.load(tmp_path), episodes=1).returns) == 1


def test_a_vector_envs_missions_are_those_of_its_envs():
    envs = gym.vector.SyncVectorEnv([functools.partial(gym.make, DOORS)] * 3)
    spaces, (observations, _) = Spaces.of(envs), envs.reset(seed=0)
    for row, env in zip(spaces.flatten(observations, 3)["obs['mission']"], envs.envs, strict=True):
        np.testing.assert_array_equal(row, Words(5).encode(env.unwrapped.mission))


@pytest.mark.parametrize("name", ["Fetch-8x8-N3", "PutNear-6x6-N2", "LockedRoom"])
def test_all_missions_of_an_env_fit_and_differ(name):
    env = gym.make(f"MiniGrid-{name}")
    words, mission = Spaces.of(env).observation["mission"], env.observation_space["mission"]
    choices = itertools.product(*mission.ordered_placeholders)
    texts = set(itertools.starmap(mission.mission_func, choices))
    assert len({words.encode(text).tobytes() for text in texts}) == len(texts) > 50


def test_the_words_of_babyai_differ_and_a_longer_text_is_not_cut():
    text = """red green blue purple yellow grey ball box key door object go to pick up open put next
        a the and then after you in front of behind on your left right"""
    assert len({Words(1).encode(word).tobytes() for word in text.split()}) == len(text.split())
    with pytest.raises(RecurlError, match="more words"):
        Words(3).encode("go to the door")
