"""CartPole without velocities."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

from recurl.envs.compiled import CompiledEnv
from recurl.tasks._task import Outcome

_PHYSICS = (
    *("gravity", "masspole", "total_mass", "length", "polemass_length", "force_mag", "tau"),
    *("x_threshold", "theta_threshold_radians", "is_euler"),
)


def _reset(env: Any, obs: np.ndarray, rng: np.random.Generator) -> None:
    for index in range(4):
        env.state[index] = env.low + (env.high - env.low) * rng.random()
    env.has_fallen = False
    obs[0], obs[1] = env.state[0], env.state[2]


def _step(env: Any, action: int, obs: np.ndarray, rng: np.random.Generator) -> Outcome:
    """The equations of Barto, Sutton and Anderson (1983), rounded as Gymnasium rounds them."""
    state, tau = env.state, env.tau
    x, speed, angle, spin = state[0], state[1], state[2], state[3]
    cos, sin = math.cos(angle), math.sin(angle)
    force = env.force_mag if action == 1 else -env.force_mag
    push = (force + env.polemass_length * (spin * spin) * sin) / env.total_mass
    inertia = env.length * (4 / 3 - env.masspole * (cos * cos) / env.total_mass)
    spin_rate = (env.gravity * sin - cos * push) / inertia
    state[1] = speed + tau * (push - env.polemass_length * spin_rate * cos / env.total_mass)
    state[3] = spin + tau * spin_rate
    if not env.is_euler:
        speed, spin = state[1], state[3]
    obs[0] = state[0] = x = x + tau * speed
    obs[1] = state[2] = angle = angle + tau * spin

    is_down = abs(x) > env.x_threshold or abs(angle) > env.theta_threshold_radians
    reward = 0.0 if is_down and env.has_fallen else 1.0
    env.has_fallen |= is_down
    return reward, is_down, False


class CartPoleNoVel(CompiledEnv, CartPoleEnv):
    """Can the agent infer velocities from successive positions?

    Gymnasium's CartPole-v1, observing [cart position, pole angle]. There is no difficulty knob.
    Random actions return about 22 of a possible 500.
    """

    def __init__(self, render_mode: str | None = None) -> None:
        CartPoleEnv.__init__(self, render_mode=render_mode)  # for its constants, and its picture
        high = np.array([2 * self.x_threshold, 2 * self.theta_threshold_radians], np.float32)
        physics = {name: getattr(self, name) for name in _PHYSICS}
        super().__init__(
            _reset,
            _step,
            gym.spaces.Box(-high, high),
            self.action_space,
            state={"state": np.zeros(4), "has_fallen": False},
            constants={**physics, "low": -0.05, "high": 0.05},
            render_mode=render_mode,
        )

    @property
    def kinematics_integrator(self) -> str:
        return "euler" if self.is_euler else "semi-implicit euler"

    @kinematics_integrator.setter
    def kinematics_integrator(self, name: str) -> None:
        self.is_euler = name == "euler"
