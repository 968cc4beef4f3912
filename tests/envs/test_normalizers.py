"""Wrappers with running statistics: an agent reads raw values through them, or refuses."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers.utils import RunningMeanStd

import recurl
from recurl import RecurlError
from tests.probes import same, weights

SMALL = dict(core="gru", num_envs=2, rollout_length=8, hidden_size=8, seed=0)


class Far(gym.Env):
    """Its values lie beyond any clip."""

    observation_space, action_space = gym.spaces.Box(0, 999, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([100 + self.np_random.random()]), {}

    def step(self, action):
        self.time += 1
        observation = np.float32([100 + self.np_random.random()])
        return observation, 50.0 + action, self.time == 3, False, {}


def as_in_cleanrl():
    env = wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(Far()))
    env = wrappers.TransformObservation(env, lambda x: np.clip(x, -10, 10), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda r: np.clip(r, -10, 10))


def vector_wrappers():
    env = wrappers.vector.NormalizeObservation(SyncVectorEnv([Far] * 2))
    return wrappers.vector.ClipReward(wrappers.vector.NormalizeReward(env), -10, 10)


def vec_env(normalizes=True):
    vec = pytest.importorskip("stable_baselines3.common.vec_env")
    env = vec.DummyVecEnv([Far] * 2)
    return vec.VecMonitor(vec.VecNormalize(env) if normalizes else env)


@pytest.mark.parametrize(
    ("wrapped", "bare"),
    [
        (lambda: as_in_cleanrl, lambda: Far),
        (lambda: SyncVectorEnv([as_in_cleanrl] * 2), lambda: SyncVectorEnv([Far] * 2)),
        (lambda: AsyncVectorEnv([as_in_cleanrl] * 2), lambda: SyncVectorEnv([Far] * 2)),
        (vector_wrappers, lambda: SyncVectorEnv([Far] * 2)),
        (vec_env, lambda: vec_env(False)),
    ],
    ids=["function", "sync", "async", "vector wrappers", "VecNormalize"],
)
def test_training_and_evaluation_are_those_of_the_bare_env(wrapped, bare, tmp_path):
    off = dict(normalize_observations=False, normalize_rewards=False)
    ours, plain = recurl.PPO(wrapped(), **SMALL | off).learn(32), recurl.PPO(bare(), **SMALL)
    assert same(weights(ours), weights(plain.learn(32)))
    ours.save(tmp_path)
    ours.close()
    scores = recurl.evaluate(recurl.load(tmp_path), env := wrapped(), 4).returns
    assert scores == recurl.evaluate(plain, bare(), 4).returns
    assert min(scores) >= 150
    getattr(env, "close", lambda: None)()


def test_the_env_that_was_passed_gives_what_predict_takes():
    recurl.PPO(env := as_in_cleanrl(), **SMALL | {"num_envs": 1})
    assert env.reset()[0] >= 100


def test_a_vec_normalize_with_statistics_stays_as_it_is():
    (env := vec_env().venv).reset(), env.step(np.zeros(2, int))
    mean = env.obs_rms.mean.copy()
    assert next(recurl.PPO(env, **SMALL).updates(1))["return"] >= 150
    assert env.norm_obs
    assert env.obs_rms.mean == mean


class Bonus(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + 0.1, *rest


class OwnStatistics(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.moments = RunningMeanStd()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Bonus(wrappers.NormalizeReward(Far())), "Bonus lies outside"),
        (lambda: wrappers.TransformReward(wrappers.NormalizeReward(Far()), np.tanh), "outside"),
        (lambda: OwnStatistics(Far()), "OwnStatistics keeps running statistics"),
    ],
)
def test_what_cannot_be_taken_over_is_refused(make, message):
    with pytest.raises(RecurlError, match=message):
        recurl.PPO(make, **SMALL)


def test_wrappers_that_do_not_depend_on_the_scale_stay():
    def make():
        env = wrappers.NormalizeObservation(Bonus(Far()))
        return wrappers.FlattenObservation(wrappers.FrameStackObservation(env, 2))

    agent = recurl.PPO(make, **SMALL)
    assert agent.collect(agent.collector).inputs["obs"].min() >= 100


def test_an_older_agent_keeps_its_wrappers(caplog):
    agent = recurl.PPO(as_in_cleanrl, space_rules=2, **SMALL)
    assert agent.collect(agent.collector).inputs["obs"].max() <= 10
    assert "NormalizeReward and NormalizeObservation are not the agent's" in caplog.text
