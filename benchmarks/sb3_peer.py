"""sb3-contrib's side of the PPO benchmarks. As a script, it solves CartPole without velocities.

python benchmarks/sb3_peer.py SEED THREADS
"""

import statistics
import sys

import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn
from workloads import EPOCHS, LEARNING_RATE, MINIBATCHES, masked_cartpole


class LinearReLU(BaseFeaturesExtractor):
    def __init__(self, space, width):
        super().__init__(space, width)
        self.layers = nn.Sequential(nn.Linear(space.shape[0], width), nn.ReLU())

    def forward(self, observations):
        return self.layers(observations)


def workload(envs, steps, width, algorithm=RecurrentPPO):
    network = dict(
        features_extractor_class=LinearReLU,
        features_extractor_kwargs=dict(width=width),
        lstm_hidden_size=width,
        shared_lstm=True,
        enable_critic_lstm=False,
        net_arch=[],
    )
    return algorithm(
        "MlpLstmPolicy",
        DummyVecEnv([masked_cartpole] * envs),
        n_steps=steps,
        batch_size=envs * steps // MINIBATCHES,
        n_epochs=EPOCHS,
        learning_rate=LEARNING_RATE,
        policy_kwargs=network,
        seed=0,
        device="cpu",
    )


class StopAt475(BaseCallback):
    def _on_step(self):
        recent = [episode["r"] for episode in self.model.ep_info_buffer][-20:]
        return len(recent) < 20 or statistics.fmean(recent) < 475


def zoo_model(seed, algorithm=RecurrentPPO):
    """With the settings of RL Baselines3 Zoo's hyperparams/ppo_lstm.yml for CartPoleNoVel-v1."""
    network = dict(
        ortho_init=False,
        activation_fn=nn.ReLU,
        lstm_hidden_size=64,
        enable_critic_lstm=True,
        net_arch=dict(pi=[64], vf=[64]),
    )
    return algorithm(
        "MlpLstmPolicy",
        VecNormalize(make_vec_env(masked_cartpole, 8, seed), gamma=0.98),
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        ent_coef=0.0,
        learning_rate=lambda left: 1e-3 * left,
        clip_range=lambda left: 0.2 * left,
        policy_kwargs=network,
        seed=seed,
        device="cpu",
    )


def solve(seed):
    print(f"{zoo_model(seed).learn(100_000, StopAt475()).num_timesteps:,} steps")


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[2]))
    solve(int(sys.argv[1]))
