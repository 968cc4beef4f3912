"""The passive T-maze of Ni et al. 2023 (arXiv 2307.03864)."""

from typing import Any

import gymnasium as gym
import numpy as np

from recurl.tasks._task import (
    DARK,
    GREEN,
    LIGHT,
    RED,
    UNDECIDED,
    Outcome,
    Task,
    tiles,
    whole_number,
)

RIGHT, UP, LEFT, DOWN = range(4)


def _reset(env: Any, obs: np.ndarray, rng: np.random.Generator) -> None:
    obs[1] = env.cue = 2 * int(rng.integers(2)) - 1
    env.x = env.y = env.time = 0


def _step(env: Any, action: int, obs: np.ndarray, rng: np.random.Generator) -> Outcome:
    # An arm is never left: it cannot be entered before the last step.
    if action == RIGHT:
        env.x += env.x < env.length
    elif action == LEFT:
        env.x -= env.x > 0
    elif env.x == env.length:
        env.y = 1 if action == UP else -1
    env.time += 1

    if env.x == env.length:
        obs[0], obs[1] = 1, env.y
    if env.time > env.length:
        env.is_success = env.y == env.cue
        return float(env.is_success), True, False
    return -1 / env.length if env.x < env.time else 0.0, False, False


class TMaze(Task):
    """Can the agent carry one bit for `length` steps?

    It starts at x = 0 of a corridor whose junction is at x = `length`, and has `length` + 1 steps:
    just enough to walk there and turn into the arm that the first observation named. The
    observation [2] is (0, cue) at first, with cue 1 for up and -1 for down; (0, 0) in the
    corridor; and (1, y) at the junction and in its arms. Actions: right, up, left, down.

        r_t = -1 / length if x_t < t, else 0      for t = 1 .. length
        r_t = 1 in the cued arm, else 0           for t = length + 1

    The difficulty knob is `length`. Walking and then guessing succeeds half the time and
    returns 0.5; the best return is 1 and the worst -1.
    """

    def __init__(self, length: int = 10, render_mode: str | None = None) -> None:
        super().__init__(
            _reset,
            _step,
            gym.spaces.Box(-1.0, 1.0, (2,)),
            gym.spaces.Discrete(4),
            state={"x": 0, "y": 0, "time": 0, "cue": 1, "is_success": UNDECIDED},
            constants={"length": whole_number("length", length, at_least=1)},
            render_mode=render_mode,
        )

    def _draw(self) -> np.ndarray:
        maze = np.full((3, self.length + 1, 3), DARK)
        maze[1] = maze[:, -1] = LIGHT
        maze[1 - self.cue, -1] = GREEN
        maze[1 - self.y, self.x] = RED
        return tiles(maze, side=min(24, max(2, 1024 // self.length)))
