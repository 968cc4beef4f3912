"""The cases that favour a peer: wide layers, images, and `predict` on one observation.

python benchmarks/hard_cases.py
"""

import gymnasium as gym
import numpy as np
import sb3_peer
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.vec_env import DummyVecEnv
from unroll import PAIRS, compare, median_seconds
from workloads import recurl_agent

import recurl

IMAGE_SETTINGS = dict(core="lstm", hidden_size=128, encoder_sizes=(512,), head_sizes=())
IMAGE_SETTINGS |= dict(num_envs=8, rollout_length=64, epochs=2, minibatches=4)


class Frames(gym.Env):
    """Noise of the size of an Atari frame, at almost no cost."""

    observation_space = gym.spaces.Box(0, 255, (1, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        frame = self.np_random.integers(256, size=(1, 84, 84), dtype=np.uint8)
        return frame, float(action == 0), self.np_random.random() < 0.005, False, {}


def show(case, ours, theirs):
    print(f"{case}: recurl {ours * 1e3:.2f} ms, peer {theirs * 1e3:.2f} ms, {theirs / ours:.2f}x")


def wide_layers():
    for core_class, module_class in PAIRS:
        for T, B, H in (32, 128, 512), (32, 64, 1024), (4, 4, 1024):
            module = module_class(H, H)
            seconds = compare(core_class.from_torch(module), module, T, B, H, (1, 2))
            show(f"{module_class.__name__} T={T} B={B} H={H}, beside torch.nn", *seconds)


def images():
    """Both sides: Mnih et al.'s CNN, Linear 512, LSTM 128; 8 envs, 64 steps, 2 epochs of 4."""
    agent = recurl.PPO(Frames, **IMAGE_SETTINGS)
    network = dict(lstm_hidden_size=128, shared_lstm=True, enable_critic_lstm=False, net_arch=[])
    sizes = dict(n_steps=64, batch_size=128, n_epochs=2)
    envs = DummyVecEnv([Frames] * 8)
    peer = RecurrentPPO("CnnLstmPolicy", envs, policy_kwargs=network, device="cpu", **sizes)
    updates = [lambda: agent.learn(1), lambda: peer.learn(1, reset_num_timesteps=False)]
    show("A PPO update on 84 x 84 frames, beside sb3-contrib", *median_seconds(updates))


def one_observation():
    observation = np.zeros(4, np.float32)
    for width in 64, 256, 512:
        agent, peer = recurl_agent(1, 8, width), sb3_peer.workload(1, 8, width)
        actor = agent.actor()
        calls = [
            lambda agent=agent: agent.predict(observation, deterministic=True),
            lambda actor=actor: actor(observation),
            lambda peer=peer: peer.predict(observation, deterministic=True),
        ]
        by_predict, by_actor, theirs = median_seconds(calls)
        show(f"predict, LSTM {width}, beside sb3-contrib", by_predict, theirs)
        show(f"the actor, LSTM {width}, beside sb3-contrib", by_actor, theirs)


if __name__ == "__main__":
    wide_layers()
    torch.set_num_threads(2)
    images()
    one_observation()
