"""A synthetic direct-mail campaign: the kind of problem in Li et al. 2015 (arXiv 1509.03044)."""

from typing import Any

import gymnasium as gym
import numpy as np

from recurl.errors import RecurlError
from recurl.tasks._task import (
    BLUE,
    DARK,
    GREEN,
    GREY,
    LIGHT,
    ORANGE,
    Outcome,
    Task,
    tiles,
    whole_number,
)

WAIT, NEWSLETTER, APPEAL = range(3)  # APPEAL + k asks for a gift to cause k

_POSTAGE = 0.1
_READS = 0.8  # the chance that a newsletter is read
_GIVES = 0.9  # the chance that an appeal for the favourite cause brings a gift
_GIFTS = (0.25, 1.0, 2.5, 5.0)  # by goodwill


def _reset(env: Any, obs: np.ndarray, rng: np.random.Generator) -> None:
    env.favourite = APPEAL + int(rng.integers(env.causes))
    env.goodwill = 0
    _report(env, obs, env.favourite, True)


def _step(env: Any, action: int, obs: np.ndarray, rng: np.random.Generator) -> Outcome:
    reward, responded = 0.0 if action == WAIT else -_POSTAGE, False
    if action == NEWSLETTER:
        responded = rng.random() < _READS
        env.goodwill = min(env.goodwill + responded, len(_GIFTS) - 1)
    elif action >= APPEAL:
        responded = action == env.favourite and rng.random() < _GIVES
        reward += responded * _GIFTS[env.goodwill]
        env.goodwill = 0
    _report(env, obs, action, responded)
    return reward, False, False


def _report(env: Any, obs: np.ndarray, action: int, responded: bool) -> None:
    env.last_action, env.responded = action, responded
    obs[action], obs[-1] = 1, responded


class Mailing(Task):
    """Can the agent track a customer's hidden state, and pay now for a larger gift later?

    One customer, one action a month: wait, send a newsletter, or appeal for one of `causes`
    causes. Any letter costs 0.1. The customer hides a favourite cause and a goodwill of 0 to 3.
    A newsletter is read with probability 0.8, which adds 1 to goodwill. An appeal for the
    favourite brings, with probability 0.9, a gift of 0.25, 1, 2.5 or 5 by goodwill; other appeals
    bring nothing. Every appeal resets goodwill to 0. The numbers are invented, not fitted to data.

    The observation [causes + 3] is last month's action, one-hot, then 1 if the customer read or
    gave. The first one shows the gift that put the customer on the list, so the hidden state is a
    function of the history. The difficulty knob is `causes`. Random actions return 2.3 of 29.7.
    """

    def __init__(self, causes: int = 2, render_mode: str | None = None) -> None:
        causes = whole_number("causes", causes, at_least=1)
        self._actions = APPEAL + causes
        super().__init__(
            _reset,
            _step,
            gym.spaces.Box(0.0, 1.0, (self._actions + 1,)),
            gym.spaces.Discrete(self._actions),
            state={"favourite": APPEAL, "goodwill": 0, "last_action": WAIT, "responded": False},
            constants={"causes": causes},
            render_mode=render_mode,
        )

    def _expected_reward(self, action: int) -> float:
        gift = _GIVES * _GIFTS[self.goodwill] if action == self.favourite else 0.0
        return gift if action == WAIT else gift - _POSTAGE

    def _draw(self) -> np.ndarray:
        """Rows: the last action, green if answered; the favourite's appeal; goodwill."""
        board = np.full((3, self._actions, 3), DARK)
        board[0] = GREY
        board[0, self.last_action] = GREEN if self.responded else LIGHT
        board[1, self.favourite] = BLUE
        board[2, : self.goodwill] = ORANGE
        return tiles(board, side=48)


def myopic_action(env: gym.Env[Any, Any]) -> int:
    """The action with the greatest expected immediate reward in `env`, wrapped or not.

    It reads the hidden state, so it lacks foresight alone, not memory.
    """
    task = env.unwrapped
    if not isinstance(task, Mailing):
        raise RecurlError(f"myopic_action needs one recurl/Mailing-v0 env, not {task}.")
    return max(range(task._actions), key=task._expected_reward)
