"""What every side of the PPO comparison trains: the same env, network and update counts.

Linear + ReLU, one shared LSTM and linear heads, all of one width; 4 epochs of 4 minibatches.
"""

from typing import NamedTuple

import gymnasium as gym
import numpy as np

EPOCHS = MINIBATCHES = 4
LEARNING_RATE = 3e-4


class Workload(NamedTuple):
    envs: int
    steps: int
    width: int


WORKLOADS = {"A": Workload(16, 128, 128), "B": Workload(64, 64, 64)}
WIDE = {"C": Workload(1024, 32, 32)}  # too many envs for the peers that step them in Python


def masked_cartpole():
    """Gymnasium's own CartPole, with its velocities set to 0."""
    env, keep = gym.make("CartPole-v1"), np.float32([1, 0, 1, 0])
    return gym.wrappers.TransformObservation(env, lambda x: x * keep, env.observation_space)


def vector_env(envs):
    return gym.vector.SyncVectorEnv(
        [masked_cartpole] * envs, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP
    )


def recurl_agent(envs, steps, width, env=masked_cartpole, algorithm=None, **settings):
    import recurl  # here, so that a peer's process does not pay for it

    algorithm = algorithm or recurl.PPO
    if hasattr(
        algorithm.settings_class, "exploration_bonus"
    ):  # an earlier commit has none of these
        settings = {"exploration_bonus": 0, "advantage_floor": 0} | settings  # nor have the peers
    return algorithm(
        env,
        core="lstm",
        hidden_size=width,
        encoder_sizes=(width,),
        head_sizes=(),
        num_envs=envs,
        rollout_length=steps,
        epochs=EPOCHS,
        minibatches=MINIBATCHES,
        learning_rate=LEARNING_RATE,
        learning_rate_schedule="constant",
        target_kl=None,  # a preset's would end updates early
        entropy_coef=0,
        seed=0,
        **settings,
    )
