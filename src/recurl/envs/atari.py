"""The usual preprocessing of Atari's frames (Mnih et al. 2015; Machado et al. 2018)."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box
from numpy import ndarray

RAW_FRAMES = {"obs_type": "grayscale", "frameskip": 1}  # what `Frames` needs of its env
_SIDE, _SKIP, _STACK, _MOST_NOOPS = 84, 4, 4, 30


def shows_raw_frames(spec: EnvSpec | None, kwargs: Mapping[str, Any]) -> bool:
    """Whether this is an id of ale-py's, and the `kwargs` leave open what it shows and when."""
    is_ale = spec is not None and spec.entry_point == "ale_py.env:AtariEnv"
    return bool(is_ale and spec.kwargs.get("obs_type") != "ram" and not RAW_FRAMES.keys() & kwargs)  # type: ignore[union-attr]


class Frames(gym.Wrapper):
    """A step lasts 4 frames. The observation is the last 4 steps' screens, grey and 84 x 84.

    A screen is the brighter of its step's last two frames, since sprites flicker. Without sticky
    actions a game is deterministic, so it then begins with up to 30 frames of doing nothing.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        height, width = env.observation_space.shape or ()
        self._rows, self._columns = _averaging(height), _averaging(width)
        self._stack = np.zeros((_STACK, _SIDE, _SIDE), np.uint8)
        self.observation_space = Box(0, 255, self._stack.shape, np.uint8)
        game: Any = env.unwrapped
        is_random = game.ale.getFloat("repeat_action_probability") > 0
        self._waits = not (is_random or game.continuous) and game.get_action_meanings()[0] == "NOOP"

    def reset(self, **options: Any) -> tuple[ndarray, dict[str, Any]]:
        frame, info = self.env.reset(**options)
        for _ in range(self.np_random.integers(1, _MOST_NOOPS + 1) if self._waits else 0):
            frame, _, terminated, truncated, info = self.env.step(0)
            if terminated or truncated:
                frame, info = self.env.reset()
        self._stack = np.stack([self._screen(frame)] * _STACK)
        return self._stack, info

    def step(self, action: Any) -> tuple[ndarray, float, bool, bool, dict[str, Any]]:
        frames, total = list[ndarray](), 0.0
        for _ in range(_SKIP):
            frame, reward, terminated, truncated, info = self.env.step(action)
            frames, total = [*frames[-1:], frame], total + float(reward)
            if terminated or truncated:
                break
        screen = self._screen(np.maximum(frames[0], frames[-1]))
        self._stack = np.concatenate([self._stack[1:], screen[None]])
        return self._stack, total, terminated, truncated, info

    def _screen(self, frame: ndarray) -> ndarray:
        # No matrix product, as BLAS would start a thread for each core in each worker.
        for pixels, shares in (self._rows, self._columns):
            frame = np.einsum("ok,okx->ox", shares, frame[pixels]).T
        return (frame + 0.5).astype(np.uint8)


def _averaging(size: int) -> tuple[ndarray, ndarray]:
    """Each [84, K]: which of `size` pixels lie in the area of each of 84, and their shares."""
    edges = np.linspace(0, size, _SIDE + 1)[:, None]
    pixels = edges[:-1].astype(int) + np.arange(size // _SIDE + 2)
    overlap = np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)
    return pixels.clip(max=size - 1), (overlap.clip(0) * _SIDE / size).astype(np.float32)
