"""Pendulum without velocity."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import PendulumEnv

from recurl.envs.compiled import CompiledEnv
from recurl.tasks._task import Outcome

# Gymnasium multiplies a float32 torque by Python floats, which gives a float32 from NumPy 2 on.
_IS_SINGLE = np.result_type(np.float32(1) * 1.0) == np.float32


def _reset(env: Any, obs: np.ndarray, rng: np.random.Generator) -> None:
    env.state[0] = -env.x_init + 2 * env.x_init * rng.random()
    env.state[1] = -env.y_init + 2 * env.y_init * rng.random()
    env.last_u = 0.0
    obs[0], obs[1] = math.cos(env.state[0]), math.sin(env.state[0])


def _step(env: Any, action: np.ndarray, obs: np.ndarray, rng: np.random.Generator) -> Outcome:
    angle, spin = env.state[0], env.state[1]
    env.last_u = torque = min(max(action[0], -env.max_torque), env.max_torque)
    leverage = 3 / (env.m * env.l**2)
    if _IS_SINGLE:
        effort = np.float64(np.float32(0.001) * np.float32(torque) ** 2)
        drive = np.float64(np.float32(leverage) * np.float32(torque))
    else:
        effort, drive = 0.001 * torque**2, leverage * torque
    from_upright = (angle + math.pi) % (2 * math.pi) - math.pi
    cost = from_upright**2 + 0.1 * spin**2 + effort

    spin += (3 * env.g / (2 * env.l) * math.sin(angle) + drive) * env.dt
    env.state[1] = spin = min(max(spin, -env.max_speed), env.max_speed)
    env.state[0] = angle = angle + spin * env.dt
    obs[0], obs[1] = math.cos(angle), math.sin(angle)
    return -cost, False, False


class PendulumNoVel(CompiledEnv, PendulumEnv):
    """Can the agent infer a velocity and use it for continuous control?

    Gymnasium's Pendulum-v1, observing [cos, sin] of the angle. There is no difficulty knob.
    Random actions return about -1,200.
    """

    def __init__(self, render_mode: str | None = None) -> None:
        PendulumEnv.__init__(self, render_mode=render_mode)  # for its constants, and its picture
        names = "max_speed", "max_torque", "dt", "g", "m", "l"
        physics = {name: float(getattr(self, name)) for name in names}
        super().__init__(
            _reset,
            _step,
            gym.spaces.Box(-1.0, 1.0, (2,)),
            self.action_space,
            state={"state": np.zeros(2), "last_u": 0.0},
            constants={**physics, "x_init": math.pi, "y_init": 1.0},
            render_mode=render_mode,
        )
