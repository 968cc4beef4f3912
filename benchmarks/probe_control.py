"""Probes of control, with delays, unknown parameters and noisy sensors."""

import gymnasium as gym
import numpy as np

from benchmarks.probe_tasks import Probe, built_in, task

ONE, TWO = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Box(-1, 1, (2,))


def tank_reset(env, obs, rng):
    env.t, env.dead_time, env.element, env.power = 0, rng.integers(2, 9), 0.0, 0.0
    env.gain, env.inertia, env.lag = rng.uniform(70, 110), rng.uniform(20, 40), rng.uniform(2, 6)
    env.load, env.goal, env.water = rng.uniform(0, 15), rng.uniform(45, 68), rng.uniform(25, 45)
    for i in range(8):
        env.pipe[i] = 0
    obs[0], obs[1] = env.water + 0.3 * rng.normal(), env.goal


def tank_step(env, action, obs, rng):
    """Heat water to a set point, but not past 70, through a pipe of unknown length.

    The best return is that of a tuned PID controller, and can be beaten.
    """
    power, slot = (action[0] + 1) / 2, env.t % env.dead_time
    env.element += (env.pipe[slot] - env.element) / env.lag
    env.water += (20 + env.gain * env.element - env.load - env.water) / env.inertia
    cost = abs(env.water - env.goal) / 10 + 0.1 * abs(power - env.power) + (env.water > 70)
    env.pipe[slot] = env.power = power
    env.t += 1
    if rng.random() < 0.01:
        env.load = rng.uniform(0, 15)
    if env.t == 80:
        env.goal = rng.uniform(45, 68)
    obs[0], obs[1] = env.water + 0.3 * rng.normal(), env.goal
    return -cost, False, env.t == 160


def servo_reset(env, obs, rng):
    env.t, env.at, env.speed, env.queued = 0, 0.0, 0.0, 0.0
    env.gain = rng.uniform(0.02, 0.06) * (2 * rng.integers(2) - 1)
    obs[1] = env.goal = rng.uniform(-1, 1)


def servo_step(env, action, obs, rng):
    """Bring a mass to a goal with a motor that answers late, and may be wired backwards."""
    env.t += 1
    env.speed = 0.85 * env.speed + env.gain * env.queued
    env.at, env.queued = env.at + env.speed, action[0]
    obs[0], obs[1], obs[2] = env.at + 0.01 * rng.normal(), env.goal, rng.normal()
    return -min(2, abs(env.at - env.goal)) / 40 if env.t > 20 else 0.0, False, env.t == 60


def stock_reset(env, obs, rng):
    env.t, env.stock, env.rate = 0, 10, rng.uniform(1, 5)
    for i in range(3):
        env.ordered[i] = 0
    obs[0] = env.stock


def stock_step(env, action, obs, rng):
    """Orders come three days later, and demand has an unknown rate. Sales pay; storage costs."""
    env.stock += env.ordered[env.t % 3]
    env.ordered[env.t % 3] = 2 * action
    sold = min(env.stock, rng.poisson(env.rate))
    env.stock -= sold
    env.t += 1
    obs[0], obs[1] = env.stock, sold
    return sold - 0.1 * min(env.stock, 60), False, env.t == 60


def pool_reset(env, obs, rng):
    env.t, angle = 0, rng.uniform(0, 2 * np.pi)
    env.x = env.y = 0.0
    env.goal_x, env.goal_y = 0.6 * np.cos(angle), 0.6 * np.sin(angle)


def pool_step(env, action, obs, rng):
    """Morris's water maze: find a hidden platform somewhere on a ring, and stay on it."""
    env.t += 1
    obs[0] = env.x = min(1, max(-1, env.x + 0.2 * action[0]))
    obs[1] = env.y = min(1, max(-1, env.y + 0.2 * action[1]))
    obs[2] = is_on = np.hypot(env.x - env.goal_x, env.y - env.goal_y) < 0.3
    return is_on / 50, False, env.t == 50


def hill_reset(env, obs, rng):
    env.t, env.at, env.speed = 0, rng.uniform(-0.6, -0.4), 0.0
    obs[0] = env.at


def hill_step(env, action, obs, rng):
    """MountainCarContinuous with its speed hidden: force costs, so doing nothing is a trap."""
    env.t += 1
    env.speed += 0.0015 * action[0] - 0.0025 * np.cos(3 * env.at)
    env.speed = min(0.07, max(-0.07, env.speed))
    obs[0] = env.at = max(-1.2, env.at + env.speed)
    if env.at == -1.2:
        env.speed = max(0.0, env.speed)
    return 100 * (env.at >= 0.45) - 0.1 * action[0] ** 2, env.at >= 0.45, env.t == 400


def cards_reset(env, obs, rng):
    env.t, env.held = 0, -1
    for i in range(6):
        j = rng.integers(i + 1)
        env.faces[i], env.is_gone[i] = env.faces[j], False
        env.faces[j] = i // 2


def cards_step(env, action, obs, rng):
    """Concentration with three pairs, in twelve turns of a card."""
    env.t += 1
    held, face = env.held, env.faces[action]
    is_pair = held not in (-1, action) and env.faces[held] == face and not env.is_gone[action]
    if is_pair:
        env.is_gone[held] = env.is_gone[action] = True
    env.held = action if held < 0 else -1
    obs[face], obs[3] = 1, held < 0
    return is_pair / 3, env.t == 12, False


def floats(names):
    return dict.fromkeys(names.split(), 0.0)


_TANK = floats("element power gain inertia lag load goal water") | dict(dead_time=2)
_CARDS = dict(held=0, faces=np.zeros(6, int), is_gone=np.zeros(6, bool))
_STOCK = dict(stock=0, rate=0.0, ordered=np.zeros(3, int))
PROBES = {
    "tank": Probe(task(tank_reset, tank_step, 2, ONE, pipe=np.zeros(8), **_TANK), -172, -61.5),
    "pendulum": Probe(built_in("PendulumNoVel"), -1200, -150),
}
SET_ASIDE = {
    "servo": Probe(
        task(servo_reset, servo_step, 3, ONE, **floats("at speed queued gain goal")), -0.5, 0
    ),
    "stock": Probe(task(stock_reset, stock_step, 2, 4, **_STOCK), 56, 159),
    "pool": Probe(task(pool_reset, pool_step, 3, TWO, **floats("x y goal_x goal_y")), 0.08, 0.84),
    "hill": Probe(task(hill_reset, hill_step, 1, ONE, **floats("at speed")), 0, 93),
    "cards": Probe(task(cards_reset, cards_step, 4, 6, **_CARDS), 0.31, 1),
}
