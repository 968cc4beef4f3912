"""Tensor envs in each of the conventions that recurl takes, round one simulation."""

import numpy as np
import torch
from gymnasium import Env
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv


class Clocks:
    """In rsl_rl's convention. Env i's episodes last i + 2 steps; those of odd envs time out.

    "policy" holds the time and the env's number; "critic" the last action. A step pays the time
    that it ends at. Like a simulator, it writes every answer into the same buffers.
    """

    num_actions = 2

    def __init__(self, num_envs=4, device="cpu", gives_finals=False):
        self.num_envs, self.device, self.gives_finals = num_envs, device, gives_finals
        self.number = torch.arange(num_envs, device=device)
        self.max_episode_length = self.number + 2
        self.episode_length_buf = torch.zeros_like(self.number)
        self.groups = {k: torch.zeros(num_envs, 2, device=device) for k in ("policy", "critic")}
        self.reward = torch.zeros(num_envs, device=device)

    def get_observations(self):
        self.groups["policy"].copy_(torch.stack([self.episode_length_buf, self.number], 1))
        return self.groups

    def step(self, actions):
        assert actions.device == self.number.device
        self.episode_length_buf += 1
        self.reward.copy_(self.episode_length_buf)
        self.groups["critic"].copy_(actions.view(self.num_envs, -1))
        done = self.episode_length_buf >= self.max_episode_length
        extras = {"time_outs": done & (self.number % 2 == 1), "log": {"/size": self.number * 1.0}}
        if self.gives_finals:
            extras["final_obs"] = {k: v.clone() for k, v in self.get_observations().items()}
        self.episode_length_buf *= ~done
        return self.get_observations(), self.reward, done.long(), extras


class RslRl2(Clocks):
    def get_observations(self):
        groups = super().get_observations()
        return groups["policy"], {"observations": groups}

    def step(self, actions):
        (policy, groups), reward, done, extras = super().step(actions)
        return policy, reward, done, extras | groups


class LeggedGym(Clocks):
    def get_observations(self):
        return super().get_observations()["policy"]

    def get_privileged_observations(self):
        return self.groups["critic"]

    def step(self, actions):
        policy, *rest = super().step(actions)
        return policy, self.groups["critic"], *rest


class IsaacLab(Env):
    single_action_space = Box(-np.inf, np.inf, (2,))

    def __init__(self, **options):
        self.clocks = Clocks(**options)
        self.num_envs, self.device = self.clocks.num_envs, self.clocks.device

    def reset(self, *, seed=None, options=None):
        self.clocks.episode_length_buf.zero_()
        return self.clocks.get_observations(), {}

    def step(self, actions):
        observations, reward, done, extras = self.clocks.step(actions)
        truncated = extras.pop("time_outs")
        return observations, reward, done.bool() & ~truncated, truncated, extras


class NextStep(VectorEnv):
    """Gymnasium's default autoreset, in tensors. Episodes last 3 steps."""

    single_observation_space, single_action_space = Box(0, 3, (1,)), Box(-1, 3, (1,))
    num_envs, device, autoreset_mode = 2, "cpu", AutoresetMode.NEXT_STEP

    def reset(self, *, seed=None, options=None):
        self.time = torch.tensor([0.0, 1.0])
        return self.time[:, None], {}

    def step(self, actions):
        assert ((actions >= -1) & (actions <= 3)).all()
        self.time = (self.time + 1) % 4
        return self.time[:, None], self.time, self.time < 0, self.time == 3, {}


class Cue:
    """Shows -1 or 1, and two steps later pays for an action near it. Without memory: -1 at best."""

    num_envs, num_actions, device = 64, 1, "cpu"

    def reset(self):
        self.time, self.cue = 0, torch.randint(2, (self.num_envs, 1)) * 2.0 - 1
        return self.cue

    def step(self, actions):
        self.time += 1
        done = torch.full((self.num_envs,), self.time == 3)
        reward = -(actions - self.cue).square()[:, 0] * done
        return self.reset() if self.time == 3 else self.cue * 0, reward, done, {}
