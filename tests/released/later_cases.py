"""The runs in `later/`: what the second release could store, and the first could not."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

import recurl
from tests.released import observe
from tests.released.cases import CARTPOLE, COUNTER, MASKED, PENDULUM, small

LATER = observe.HERE / "later"
_PAIR = spaces.Box(-50, 50, (2,))


class Walkers(ParallelEnv):
    """Two random walks, which share a reward."""

    metadata = {}  # noqa: RUF012
    possible_agents = ("left", "right")
    state_space = spaces.Box(-50, 50, (4,))

    def observation_space(self, agent):
        return _PAIR

    def action_space(self, agent):
        return spaces.Discrete(3)

    def state(self):
        return self.places.flatten()

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "np_random"):
            self.np_random = np.random.default_rng(seed)
        self.agents, self.time = list(self.possible_agents), 0
        self.places = self.np_random.integers(-2, 3, (2, 2)).astype(np.float32)
        return dict(zip(self.agents, self.places, strict=True)), {name: {} for name in self.agents}

    def step(self, actions):
        names, self.time = self.agents, self.time + 1
        self.places = self.places + np.float32([[actions[name] - 1, 1] for name in names])
        self.agents = [] if self.time == 11 else names
        shared = float(self.places[:, 0].sum()), self.time == 11, False, {}
        observations = dict(zip(names, self.places, strict=True))
        return observations, *(dict.fromkeys(names, value) for value in shared)


class Masses:
    """A tensor env with a group of observations for each role."""

    num_envs, num_actions, device = 3, 2, "cpu"

    def reset(self):
        self.at, self.time = torch.ones(3, 2), torch.arange(3)
        return self._groups()

    def step(self, actions):
        self.at, self.time = self.at + 0.1 * actions, self.time + 1
        reward, done = -self.at.norm(dim=1), self.time == 9
        self.at[done], self.time[done] = 1.0, 0
        return self._groups(), reward, done, {"time_outs": done}

    def _groups(self):
        return {"policy": self.at.clone(), "critic": torch.cat([self.at, self.time[:, None]], 1)}


def episodes():
    """Demonstrations for the pendulum."""
    return [
        {
            "observations": observe.wave((10, 2), phase).astype(np.float32),
            "actions": observe.wave((9, 1), phase + 0.5).astype(np.float32),
            "rewards": observe.wave(9, phase),
            "terminations": np.zeros(9, bool),
            "truncations": np.arange(9) == 8,
        }
        for phase in range(10)
    ]


def teacher(observation):
    return int(observation[1] > 0)


def _converted():
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    from recurl.sb3 import convert

    env = VecNormalize(make_vec_env(lambda: gym.make("Pendulum-v1"), 3))
    network = dict(lstm_hidden_size=4, net_arch=[4])
    sizes = dict(n_steps=8, batch_size=12, n_epochs=1)
    model = RecurrentPPO("MlpLstmPolicy", env, policy_kwargs=network, seed=0, **sizes)
    return convert(model.learn(24), "Pendulum-v1", seed=0)


def _with_defaults(algorithm, env):
    sizes = dict(hidden_size=4, head_sizes=(4,), num_envs=2, buffer_size=200, learning_starts=64)
    sizes |= dict(critic_sizes=(4,)) if algorithm is recurl.SAC else {}
    return algorithm(env, seed=0, **sizes)


class Case(NamedTuple):
    agent: Callable[[], Any]
    steps: int = 50
    again: Callable[[], dict] = dict  # what a run does not store, and `resume` is given
    plan: dict | None = None
    predict: dict | None = None  # keywords of `observe.played`


_PLACE = spaces.Dict(place=_PAIR, barred=spaces.Discrete(3))
_MUON = dict(optimizer="muon", hidden_size=16, core="rnn")  # narrower matrices are left to Adam
_MEMORY = dict(preset="memory", hidden_size=8, head_sizes=(), num_envs=4, seed=0)
_ROLES = dict(actor_inputs=["policy"], critic_inputs=["critic"], critic_core="none")
_GRID = dict(env_kwargs=dict(agent_view_size=3, max_steps=12), cnn=False, hidden_size=2)

CASES = {
    "ppo-muon-core-rate": Case(lambda: small(recurl.PPO, core_learning_rate=0.005, **_MUON)),
    "ppo-memory-preset-growth": Case(
        lambda: recurl.PPO("recurl/TMaze-v0", **_MEMORY),
        steps=700,
    ),
    "ppo-delta-adaptive-rate": Case(
        lambda: small(recurl.PPO, core="delta", learning_rate_schedule="adaptive", epochs=2)
    ),
    "ppo-roles": Case(
        lambda: small(recurl.PPO, MASKED, actor_inputs=["place"], critic_core="lstm"),
        predict=dict(masked=True, space=_PLACE),
    ),
    "ppo-warm-start": Case(
        lambda: small(recurl.PPO, warm_start=small(recurl.PPO).learn(50), critic_warmup=30)
    ),
    "ppo-team": Case(
        lambda: small(recurl.PPO, Walkers, agent_ids=True, centralized_critic=True),
        again=lambda: dict(env=Walkers),
        predict=dict(space=_PAIR, agent_id=["left", "right"]),
    ),
    "ppo-tensor-env": Case(
        lambda: small(recurl.PPO, Masses(), **_ROLES), again=lambda: dict(env=Masses())
    ),
    "ppo-minigrid": Case(lambda: small(recurl.PPO, "MiniGrid-Empty-Random-5x5-v0", **_GRID)),
    "ppo-best-agent": Case(
        lambda: small(recurl.PPO, PENDULUM, learning_rate=0.1),
        steps=200,
        plan=dict(eval_every=40, eval_episodes=2),
    ),
    "converted-vec-normalize": Case(_converted),
    "bc-data": Case(
        lambda: small(recurl.BC, PENDULUM, data=episodes()), again=lambda: dict(data=episodes())
    ),
    "bc-teacher": Case(
        lambda: small(recurl.BC, CARTPOLE, teacher=teacher), again=lambda: dict(teacher=teacher)
    ),
    "sac-defaults": Case(lambda: _with_defaults(recurl.SAC, "Pendulum-v1"), steps=150),
    "r2d2-defaults": Case(lambda: _with_defaults(recurl.R2D2, "CartPole-v1"), steps=150),
}

STUDY = dict(
    env=COUNTER,
    space={"gamma": [0.5, 0.9], "learning_rate": {"low": 1e-3, "high": 1e-1, "log": True}},
    steps=40,
    finalists=1,
    reruns=1,
    eval_episodes=2,
    jobs=1,
    verbose=False,
    seed=0,
    num_envs=2,
    rollout_length=6,
    hidden_size=2,
    head_sizes=(),
    minibatches=1,
)


def observed(name, run, scratch):
    """What today's code makes of a run, as {part: {key: array}}."""
    case, agent = CASES[name], recurl.load(run)
    return {
        "played": observe.played(agent, **case.predict or {}),
        "restored": observe.restored(run, type(agent), scratch, **case.again()),
    }
