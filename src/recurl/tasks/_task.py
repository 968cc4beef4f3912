"""What the tasks written here share: checks on their input, and drawing."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import gymnasium as gym
import numpy as np

from recurl.envs.compiled import CompiledEnv
from recurl.errors import RecurlError, unknown

Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]
Start = tuple[np.ndarray, dict[str, Any]]
Outcome = tuple[Any, Any, Any]  # reward, terminated, truncated

UNDECIDED = -1  # as is_success, which is then not reported

DARK = (24, 26, 32)
GREY = (110, 114, 124)
LIGHT = (226, 228, 232)
BLUE = (0, 114, 178)
ORANGE = (230, 159, 0)
GREEN = (0, 158, 115)
RED = (213, 60, 40)


class Drawn(gym.Env[np.ndarray, Any]):
    """An env that renders what `_draw` returns."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012

    def render(self) -> Any:
        return self._draw() if self.render_mode else None

    def _draw(self) -> np.ndarray:
        """The present state as a uint8 image [height, width, 3]."""
        raise NotImplementedError

    def _checked_mode(self, render_mode: str | None) -> str | None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise unknown("render mode", render_mode, self.metadata["render_modes"])
        return render_mode


class Task(CompiledEnv, Drawn):
    """A compiled env that draws itself."""

    def __init__(self, *definition: Any, render_mode: str | None, **variables: Any) -> None:
        super().__init__(*definition, render_mode=self._checked_mode(render_mode), **variables)


def whole_number(name: str, value: object, at_least: int) -> int:
    """The setting `name` as a Python int, or an error that says what it must be."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < at_least:
        raise RecurlError(f"{name} must be a whole number of at least {at_least}, not {value!r}.")
    return int(value)


def tiles(colours: np.ndarray | Sequence[Any], side: int = 24) -> np.ndarray:
    """Colours [rows, columns, 3] as a uint8 image with a square of `side` pixels for each."""
    return np.asarray(colours, np.uint8).repeat(side, axis=0).repeat(side, axis=1)
