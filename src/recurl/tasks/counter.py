"""A task that counts, so that the order of steps can be read off any tensor."""

from typing import Any

import gymnasium as gym
import numpy as np

from recurl.tasks._task import BLUE, GREY, UNDECIDED, Outcome, Task, tiles

_FINAL = 11


def _reset(env: Any, obs: np.ndarray, rng: np.random.Generator) -> None:
    obs[0] = env.count = 1
    env.is_flawless = True


def _step(env: Any, action: int, obs: np.ndarray, rng: np.random.Generator) -> Outcome:
    is_right = action == (env.count > _FINAL // 2)
    env.is_flawless &= is_right
    obs[0] = env.count = env.count + 1
    is_over = env.count >= _FINAL
    if is_over:
        env.is_success = env.is_flawless
    return is_right, is_over, False


class Counter(Task):
    """Do the steps reach the learner in the order in which they happened?

    The observation [1] is the count: the agent acts on 1 to 10, and 11 is the final observation.
    Action 0 earns 1 on counts 1 to 5 and action 1 on counts 6 to 10, which takes no memory;
    success is all ten right. There is no difficulty knob. Random actions return 5 of 10.
    """

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(
            _reset,
            _step,
            gym.spaces.Box(1.0, _FINAL, (1,)),
            gym.spaces.Discrete(2),
            state={"count": 1, "is_flawless": True, "is_success": UNDECIDED},
            render_mode=render_mode,
        )

    def _draw(self) -> np.ndarray:
        return tiles([[BLUE if cell < self.count else GREY for cell in range(_FINAL)]])
