"""The agents whose layouts and runs are pinned."""

import dataclasses

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import recurl

ALGORITHMS = ("PPO", "A2C", "REINFORCE", "DRQN", "R2D2", "HybridDQN", "SAC")
CORES = ("gru", "lstm", "rnn", "mingru", "lru", "transformer", "none")
CARTPOLE, PENDULUM = "recurl/CartPoleNoVel-v0", "recurl/PendulumNoVel-v0"
COUNTER = "recurl/Counter-v0"
MASKED = "tests/ReleasedMasked-v0"
_SMALL = dict(
    seed=0,
    num_envs=3,
    rollout_length=7,
    hidden_size=4,
    head_sizes=(4,),
    critic_sizes=(4,),
    attention_window=4,
    epochs=1,
    minibatches=2,
    batch_size=2,
    buffer_size=45,  # so that it wraps round
    learning_starts=16,
    train_every=8,
    learning_rate=0.02,
    learning_rate_schedule="constant",
)


def small(algorithm, env=None, **changes):
    """An agent whose update takes milliseconds."""
    names = {field.name for field in dataclasses.fields(algorithm.settings_class)}
    settings = {name: value for name, value in _SMALL.items() if name in names}
    if "burn_in" in names:
        settings |= dict(bptt_length=4, burn_in=2)
    env = env or (PENDULUM if algorithm.__name__ == "SAC" else CARTPOLE)
    return algorithm(env, **settings | changes)


class Masked(gym.Env):
    """A random walk, seen as a Dict, in which one of three actions is always forbidden."""

    observation_space = spaces.Dict(place=spaces.Box(-50, 50, (2,)), barred=spaces.Discrete(3))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = np.zeros(2, np.float32), 0
        return self._look()

    def step(self, action):
        self.place = self.place + np.float32([action - 1, self.np_random.integers(-1, 2)])
        self.time += 1
        observation, info = self._look()
        return observation, float(self.place.sum()), self.time == 11, False, info

    def _look(self):
        barred = int(self.np_random.integers(3))
        return {"place": self.place, "barred": barred}, {"action_mask": np.arange(3) != barred}


gym.register(MASKED, Masked)


class Shaped(gym.Env):
    """Only its spaces matter."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space


class Notes:
    checkpoint_only = True

    def __init__(self):
        self.lines = []

    def state_dict(self):
        return {"lines": self.lines}

    def load_state_dict(self, saved):
        self.lines = saved["lines"]


class KeepsAttributes(recurl.PPO):
    """Has one of each kind of attribute that docs/own-algorithm.md says a checkpoint keeps."""

    def build(self):
        super().build()
        self.count, self.array, self.tensor = 0, np.zeros(2), torch.zeros(2)
        self.generator, self.notes = np.random.default_rng(0), Notes()

    def update(self, rollout):
        self.count, self.array, self.tensor = self.count + 1, self.array + 2, self.tensor + 3
        self.notes.lines.append(self.generator.random())
        self.predict(np.zeros(3))  # moves the generator of predict
        super().update(rollout)


_HISTORY = dict(prev_action=True, prev_reward=True, trial_episodes=2)

RUNS = {
    "ppo-gru-cartpole": (recurl.PPO, CARTPOLE, dict(learn_initial_state=True)),
    "ppo-mingru-hallway": (recurl.PPO, "recurl/Hallway-v0", dict(core="mingru")),
    "ppo-lru-trials": (recurl.PPO, COUNTER, dict(core="lru", rollout_length=6, **_HISTORY)),
    "ppo-none-counter": (recurl.PPO, COUNTER, dict(core="none", rollout_length=6)),
    "a2c-lstm-tmaze": (recurl.A2C, "recurl/TMaze-v0", dict(core="lstm", shared_core=False)),
    "reinforce-gru-masks": (recurl.REINFORCE, MASKED, dict(num_layers=2)),
    "drqn-gru-mailing": (recurl.DRQN, "recurl/Mailing-v0", dict(bptt_length=None, burn_in=0)),
    "r2d2-lstm-masks": (recurl.R2D2, MASKED, dict(core="lstm")),
    "hybriddqn-transformer-gymnasium": (recurl.HybridDQN, "CartPole-v1", dict(core="transformer")),
    "sac-rnn-pendulum": (recurl.SAC, PENDULUM, dict(core="rnn")),
    "subclass-gru-gymnasium": (KeepsAttributes, "Pendulum-v1", {}),
}


def _on(observations, actions=None):
    return lambda: Shaped(observations, actions or spaces.Discrete(3))


_VECTOR, _IMAGE = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (12, 10, 3), np.uint8)
_MIXED = spaces.Dict(image=_IMAGE, kind=spaces.Discrete(4), vector=_VECTOR)
_DEEP = dict(num_layers=2, learn_initial_state=True)

LAYOUTS = {
    **{name: (getattr(recurl, name), None, {}) for name in ALGORITHMS},
    **{core: (recurl.PPO, None, dict(core=core)) for core in CORES[1:]},
    **{f"deep-{core}": (recurl.PPO, None, dict(core=core, **_DEEP)) for core in CORES[:-1]},
    "separate-critic": (recurl.PPO, None, dict(core="lstm", shared_core=False)),
    "no-baseline": (recurl.REINFORCE, None, dict(baseline=False)),
    "no-dueling": (recurl.R2D2, None, dict(dueling=False)),
    "layers": (recurl.PPO, None, dict(encoder_sizes=(5, 6), head_sizes=(3, 2))),
    "no-layers": (recurl.PPO, None, dict(encoder_sizes=(), head_sizes=())),
    "raw": (recurl.PPO, None, dict(normalize_observations=False, normalize_rewards=False)),
    "prev-action": (recurl.PPO, None, dict(prev_action=True)),
    "prev-reward": (recurl.PPO, None, dict(prev_reward=True)),
    "trials": (recurl.PPO, None, dict(trial_episodes=2)),
    "box-history": (recurl.PPO, _on(_VECTOR, spaces.Box(-2, 3, (2,))), _HISTORY),
    "multi-history": (recurl.PPO, _on(_VECTOR, spaces.MultiDiscrete([2, 3])), _HISTORY),
    "image": (recurl.PPO, _on(_IMAGE), {}),
    "large-image": (recurl.PPO, _on(spaces.Box(0, 255, (2, 64, 64), np.uint8)), {}),
    "flat-image": (recurl.PPO, _on(_IMAGE), dict(cnn=False)),
    "dict": (recurl.PPO, _on(_MIXED), _HISTORY),
    "dict-hybrid": (recurl.HybridDQN, _on(_MIXED), {}),
}
