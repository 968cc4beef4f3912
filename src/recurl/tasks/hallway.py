"""MiniGrid's Memory task with a 3x3 view and three actions, as table look-ups."""

import functools
import itertools
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from recurl.errors import RecurlError
from recurl.tasks._task import (
    BLUE,
    DARK,
    GREY,
    LIGHT,
    ORANGE,
    RED,
    UNDECIDED,
    Outcome,
    Task,
    tiles,
    whole_number,
)

UNSEEN, EMPTY, WALL, KEY, BALL = range(5)
TURN_LEFT, TURN_RIGHT, FORWARD = range(3)

_HEADINGS = ((1, 0), (0, 1), (-1, 0), (0, -1))  # clockwise from east; y grows downwards
_AHEAD = 4  # the cell of a view that lies just in front of the agent
_PLAIN = 6  # the first x from which the room cannot be seen
_LONGEST = 11  # a longer maze adds only more views like that from `_PLAIN`
_COLOURS = np.array([DARK, LIGHT, GREY, ORANGE, BLUE])


class _Maze(NamedTuple):
    """One episode's map. x counts from the left wall and y down from the hallway. At size 9:

    #######.#
    #######u#      u: upper
    #c..###.#      c: cue
    #.......#      y = 0
    #...###.#
    #######l#      l: the other object
    #######.#
    """

    size: int
    cue: int
    upper: int

    def cell(self, x: int, y: int) -> int:
        """What lies at (x, y). Whatever the agent can neither reach nor see counts as wall."""
        if x == self.size - 2 and abs(y) < self.size // 2:
            return {-2: self.upper, 2: KEY + BALL - self.upper}.get(y, EMPTY)
        if (x, y) == (1, -1):
            return self.cue
        in_room = 1 <= x <= 3 and abs(y) <= 1
        in_hallway = 1 <= x < self.size - 2 and y == 0
        return EMPTY if in_room or in_hallway else WALL


def _spread(lit: set[int], row: list[int]) -> set[int]:
    """The columns that light reaches from the `lit` cells of `row`: walls alone stop it."""
    return {to for at in lit if row[at] != WALL for to in range(3) if abs(at - to) <= 1}


def _view(maze: _Maze, x: int, y: int, heading: int) -> np.ndarray:
    """The cells [9] that the agent sees, from the far row to its own, each from left to right."""
    dx, dy = _HEADINGS[heading]
    view = np.full((3, 3), UNSEEN, np.int64)
    lit = {1}
    for ahead in range(3):
        mid_x, mid_y = x + ahead * dx, y + ahead * dy
        row = [maze.cell(mid_x - side * dy, mid_y + side * dx) for side in (-1, 0, 1)]
        for _ in range(2):  # enough to cross the row
            lit |= _spread(lit, row)
        for column in lit:
            view[2 - ahead, column] = row[column]
        lit = _spread(lit, row)
    return view.ravel()


@functools.cache
def _views() -> np.ndarray:
    """Every view [9], by (size - 7) / 2, cue - KEY, upper - KEY, x, y + 1 and heading."""
    views = np.zeros((3, 2, 2, _LONGEST, 3, 4, 9), np.int64)
    for size, cue, upper in itertools.product((7, 9, _LONGEST), (KEY, BALL), (KEY, BALL)):
        maze = _Maze(size, cue, upper)
        for x, y, heading in itertools.product(range(size), (-1, 0, 1), range(4)):
            if maze.cell(x, y) == EMPTY:
                place = (size - 7) // 2, cue - KEY, upper - KEY, x, y + 1, heading
                views[place] = _view(maze, x, y, heading)
    return views


def _reset(env: Any, obs: np.ndarray, rng: np.random.Generator) -> None:
    env.x = int(rng.integers(1, env.size - 2))  # in MiniGrid's order
    env.cue = KEY + int(rng.integers(2))
    env.upper = BALL - int(rng.integers(2))
    env.fork = env.size - 2
    env.y = env.heading = env.time = 0
    _look(env, obs)


def _step(env: Any, action: int, obs: np.ndarray, rng: np.random.Generator) -> Outcome:
    if action != FORWARD:
        env.heading = (env.heading + (1 if action == TURN_RIGHT else -1)) % 4
    elif env.is_free_ahead:
        dx, dy = _HEADINGS[env.heading]
        env.x += dx
        env.y += dy
    env.time += 1
    _look(env, obs)

    in_arm, is_late = env.x == env.fork and env.y != 0, env.time >= env.limit
    if in_arm or is_late:
        env.is_success = in_arm and (env.upper == env.cue) == (env.y < 0)
    reward = 1 - 0.9 * (env.time / env.limit) if in_arm and env.is_success else 0.0
    return reward, in_arm, is_late


def _look(env: Any, obs: np.ndarray) -> None:
    cut = max(0, env.fork + 2 - _LONGEST)
    x = env.x if env.x < _PLAIN else max(_PLAIN, env.x - cut)
    maze = (env.fork - cut - 5) // 2
    view = env.views[maze, env.cue - KEY, env.upper - KEY, x, env.y + 1, env.heading]
    obs += view  # to zeros; `obs[:] = view` takes Numba seconds longer to compile
    env.is_free_ahead = view[_AHEAD] == EMPTY


class Hallway(Task):
    """Will the agent go and look at a cue, and still know it at the far end of a hallway?

    A room holds a key or a ball. The hallway from it forks, with a key in one arm and a ball in
    the other. The agent starts anywhere along the way, facing the fork. Entering an arm ends the
    episode; the arm that matches the room pays 1 - 0.9 t / limit, and limit = 5 size^2 steps.
    The observation [9] holds unseen, empty, wall, key or ball (0 to 4) for each cell of a 3x3
    view. Actions: turn left, turn right, forward.

    The difficulty knob is `size`, odd and at least 7. Guessing an arm succeeds half the time.
    A seed gives the same episodes as it does in MiniGrid's `MemoryEnv(size, agent_view_size=3)`.
    """

    def __init__(self, size: int = 9, render_mode: str | None = None) -> None:
        size = whole_number("size", size, at_least=7)
        if size % 2 == 0:
            raise RecurlError(f"size must be odd, not {size}. Try {size - 1} or {size + 1}.")
        pose = {"x": 1, "y": 0, "heading": 0, "time": 0, "is_free_ahead": True}
        super().__init__(
            _reset,
            _step,
            gym.spaces.MultiDiscrete([5] * 9),
            gym.spaces.Discrete(3),
            state={**pose, "cue": KEY, "upper": KEY, "fork": size - 2, "is_success": UNDECIDED},
            constants={"size": size, "limit": 5 * size**2, "views": _views()},
            render_mode=render_mode,
        )

    def _draw(self) -> np.ndarray:
        maze = _Maze(self.fork + 2, self.cue, self.upper)
        cells = [[maze.cell(x, y) for x in range(maze.size)] for y in range(-3, 4)]
        colours = tiles(_COLOURS[cells], side=3)
        dx, dy = _HEADINGS[self.heading]
        row, column = 3 * (self.y + 3) + 1, 3 * self.x + 1
        colours[row, column] = RED
        colours[row + dy, column + dx] = DARK
        return tiles(colours, side=8)
