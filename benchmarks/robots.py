"""Distillation, warm starts and privileged critics, on tasks whose velocities the actor lacks.

python benchmarks/robots.py teacher student warm_start critic --out FOLDER [--seeds 0 1 2]

`teacher` saves into FOLDER the agents that `student` and `warm_start` read.
"""

import functools

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict

import recurl

EPISODES = 16
TEACHER = dict(
    core="none",
    shared_core=False,
    activation="tanh",
    num_envs=8,
    rollout_length=256,
    bptt_length=1,
    epochs=10,
    minibatches=32,
    learning_rate=3e-4,
    gae_lambda=0.95,
    entropy_coef=0,
    initial_std=1,
)


def split(env_id, positions):
    """The env with a Dict observation: the entries `positions`, and the rest as "velocity"."""
    env = gym.make(env_id, disable_env_checker=True)
    velocities = np.delete(np.arange(env.observation_space.shape[0]), positions)
    parts = {"position": np.array(positions), "velocity": velocities}
    space = Dict({key: Box(-np.inf, np.inf, index.shape, float) for key, index in parts.items()})
    return gym.wrappers.TransformObservation(
        env, lambda obs: {key: obs[index] for key, index in parts.items()}, space
    )


hopper = functools.partial(split, "Hopper-v5", [0, 1, 2, 3, 4])
pendulum = functools.partial(split, "Pendulum-v1", [0, 1])


def score(agent, episodes=EPISODES):
    return recurl.evaluate(agent, hopper, episodes, seed=1000).mean


def teacher(seed, out):
    """PPO without memory on Hopper's full state."""
    agent = recurl.PPO(hopper, seed=seed, **TEACHER)
    agent.learn(300_000).save(out / f"teacher-{seed}")
    return f"return {score(agent):.0f}"
