"""Small memory tasks of unlike kinds, as compiled envs, each with its chance and best return."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

import recurl


class Probe(NamedTuple):
    make: Any
    chance: float  # about the best return without memory
    best: float

    def score(self, mean_return):
        return (mean_return - self.chance) / (self.best - self.chance)


def task(reset, step, inputs, actions, constants=None, **state):
    space = gym.spaces.Discrete(actions) if isinstance(actions, int) else actions
    observations = gym.spaces.Box(-np.inf, np.inf, (inputs,))
    return lambda: recurl.CompiledEnv(
        reset, step, observations, space, state=dict(t=0, **state), constants=constants or {}
    )


def cue_reset(env, obs, rng):
    env.t, env.cue = 0, rng.integers(3)
    obs[env.cue] = 1


def cue_step(env, action, obs, rng):
    """One of three cues is asked for after `delay` steps of noise."""
    if env.t == env.delay:
        return float(action == env.cue), True, False
    env.t += 1
    obs[3], obs[4], obs[5] = env.t == env.delay, rng.normal(), rng.normal()
    return 0.0, False, False


def pairs_reset(env, obs, rng):
    env.t = 0
    for i in range(8):
        j = rng.integers(i + 1)
        env.keys[i], env.values[i] = env.keys[j], rng.integers(4)
        env.keys[j] = i
    env.asked = rng.integers(5)
    pairs_show(env, obs)


def pairs_show(env, obs):
    if env.t == 5 * env.pace:
        obs[env.keys[env.asked]] = obs[12] = 1
        return
    if env.t % env.pace == 0:
        obs[env.keys[env.t // env.pace]] = 1
    if env.t % env.pace == env.pace - 1:
        obs[8 + env.values[env.t // env.pace]] = 1


def pairs_step(env, action, obs, rng):
    """Five of eight keys get one of four values, at once or a step later. One key is asked for."""
    if env.t == 5 * env.pace:
        return float(action == env.values[env.asked]), True, False
    env.t += 1
    pairs_show(env, obs)
    return 0.0, False, False


def detour_reset(env, obs, rng):
    env.t, env.x, env.side = 0, 5, rng.integers(2)
    obs[0] = env.x / 10


def detour_step(env, action, obs, rng):
    """A sign at one end of a corridor says which door at the other end pays; the other costs."""
    env.t += 1
    if env.x == 10 and action > 1:
        return 1.0 if action - 2 == env.side else -1.0, True, False
    env.x = min(10, max(0, env.x + (action == 1) - (action == 0)))
    obs[0], obs[1], obs[2] = env.x / 10, env.x == 10, (env.x == 0) * (2 * env.side - 1)
    return -0.005, False, env.t == 50


def copy_reset(env, obs, rng):
    env.t = 0
    for i in range(6):
        env.symbols[i] = rng.integers(4)
    obs[env.symbols[0]] = 1


def copy_step(env, action, obs, rng):
    """Six symbols are shown, and ten steps later asked for in their order."""
    reward = (action == env.symbols[env.t - 16]) / 6 if env.t >= 16 else 0.0
    env.t += 1
    if env.t < 6:
        obs[env.symbols[env.t]] = 1
    obs[4] = env.t >= 16
    return reward, env.t == 22, False


def count_reset(env, obs, rng):
    env.t = env.count = 0


def count_step(env, action, obs, rng):
    """How many of 40 steps showed a flash, up to 7? Other lights distract."""
    if env.t == 41:
        return float(action == min(env.count, 7)), True, False
    env.t += 1
    flash = env.t < 41 and rng.random() < 0.1
    env.count += flash
    obs[0], obs[1], obs[2] = flash, rng.random() < 0.3, env.t == 41
    return 0.0, False, False


def back_reset(env, obs, rng):
    env.t, env.symbols[0] = 0, rng.integers(4)
    obs[env.symbols[0]] = 1


def back_step(env, action, obs, rng):
    """Each step asks for the symbol of 12 steps before."""
    reward = (action == env.symbols[env.t - 12]) / 60 if env.t >= 12 else 0.0
    env.t += 1
    env.symbols[env.t] = rng.integers(4)
    obs[env.symbols[env.t]] = 1
    return reward, env.t == 72, False


def reach_reset(env, obs, rng):
    env.t = 0
    for i in range(2):
        env.goal[i], env.at[i], env.speed[i] = rng.uniform(-1, 1), 0, 0
        obs[2 + i] = env.goal[i]


def reach_step(env, action, obs, rng):
    """A mass, whose speed is hidden, is to rest on a goal that only the first step showed."""
    env.t += 1
    for i in range(2):
        env.speed[i] = 0.9 * env.speed[i] + 0.05 * action[i]
        env.at[i] += env.speed[i]
        obs[i] = env.at[i]
    distance = np.hypot(env.at[0] - env.goal[0], env.at[1] - env.goal[1])
    return -distance / 20 if env.t > 20 else 0.0, env.t == 40, False


def match_reset(env, obs, rng):
    env.t, env.sample, env.delay = 0, rng.integers(4), rng.integers(20, 90)
    obs[env.sample] = obs[4] = 1


def match_step(env, action, obs, rng):
    """Is the last symbol the first one? Between them come 20 to 90 others."""
    if env.t == env.delay:
        return float(action == (env.shown == env.sample)), True, False
    env.t += 1
    env.shown = rng.integers(4)
    if env.t == env.delay:
        obs[5], env.shown = 1, (env.sample + rng.integers(2) * rng.integers(1, 4)) % 4
    obs[env.shown] = 1
    return 0.0, False, False


def door_reset(env, obs, rng):
    env.t, env.shown = 0, rng.integers(3)
    obs[env.shown] = obs[3] = 1


def door_step(env, action, obs, rng):
    """The first action takes a key that pays 40 steps later. In between, apples pay at once."""
    is_right = action == env.shown
    if env.t == 0:
        env.has_key = is_right
    if env.t == 40:
        return float(env.has_key), True, False
    env.t += 1
    env.shown = rng.integers(3)
    obs[env.shown], obs[4] = 1, env.t == 40
    return 0.02 * is_right if env.t > 1 else 0.0, False, False


def bandit_reset(env, obs, rng):
    env.t, env.good = 0, rng.integers(4)


def bandit_step(env, action, obs, rng):
    """One of four arms pays nine times in ten, the others once. It shows the last pull and pay."""
    env.t += 1
    paid = rng.random() < (0.9 if action == env.good else 0.1)
    obs[action], obs[4] = 1, paid
    return paid / 40, env.t == 40, False


def built_in(name, **arguments):
    return lambda: gym.make(f"recurl/{name}-v0", **arguments)  # a function gets no task's preset


def _pairs(pace):
    state = dict(asked=0, keys=np.zeros(8, int), values=np.zeros(8, int))
    return Probe(task(pairs_reset, pairs_step, 13, 4, {"pace": pace}, **state), 0.25, 1)


_PLANE = {name: np.zeros(2) for name in ("goal", "at", "speed")}
PROBES = {
    "cue": Probe(task(cue_reset, cue_step, 6, 3, {"delay": 150}, cue=0), 1 / 3, 1),
    "pairs": _pairs(1),
    "slow-pairs": _pairs(2),
    "detour": Probe(task(detour_reset, detour_step, 3, 4, x=0, side=0), 0, 0.925),
    "copy": Probe(task(copy_reset, copy_step, 5, 4, symbols=np.zeros(6, int)), 0.25, 1),
    "count": Probe(task(count_reset, count_step, 3, 8, count=0), 0.21, 1),
    "12-back": Probe(task(back_reset, back_step, 4, 4, symbols=np.zeros(73, int)), 0.25, 1),
    "reach": Probe(
        task(reach_reset, reach_step, 4, gym.spaces.Box(-1, 1, (2,)), **_PLANE), -0.77, 0
    ),
    "match": Probe(task(match_reset, match_step, 6, 2, sample=0, shown=0, delay=0), 0.5, 1),
    "door": Probe(task(door_reset, door_step, 5, 3, shown=0, has_key=False), 0.78 + 1 / 3, 1.78),
    "bandit": Probe(task(bandit_reset, bandit_step, 5, 4, good=0), 0.3, 0.85),
    "t-maze": Probe(built_in("TMaze", length=50), 0.5, 1),
    "hallway": Probe(built_in("Hallway"), 0.5, 0.96),
    "cartpole": Probe(built_in("CartPoleNoVel"), 40, 500),
}
