"""Atari Pong from pixels, driving ale-py's emulator directly."""

from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np

from recurl.envs.compiled.env import checked_choice
from recurl.errors import RecurlError
from recurl.tasks._task import Drawn, Start, Step

_NOOP = 0
_JOYSTICK = (3, 4)  # ALE's RIGHT and LEFT, which move the paddle up and down
_FRAMES_PER_STEP = 4
_MAX_FRAMES = 108_000  # 30 minutes, as in ALE/Pong-v5
_COURT = np.s_[35:195:2, ::2]
_BACKGROUND = (10, 0)  # beside the score, where nothing is ever drawn


class Pong(Drawn):
    """Can the agent learn from pixels, with a reward that comes dozens of steps late?

    The court is cropped and halved to an int8 frame [80, 80]: 1 for ball and paddles, else 0.
    The observation is that frame less the one before (zeros before the first), or with
    `difference=False` the frame itself, so that memory must supply the motion. Actions: up, down.
    Each point pays 1 or -1; success is reaching 21 first.

    As in ALE/Pong-v5, a step lasts 4 frames, and on each the joystick stays where it was with
    probability `repeat_action_probability`; at 0, nothing in the game is random. The difficulty
    knob is `difference`. Random actions return about -20.
    """

    metadata = {**Drawn.metadata, "render_fps": 60 // _FRAMES_PER_STEP}  # noqa: RUF012

    def __init__(
        self,
        difference: bool = True,
        repeat_action_probability: float = 0.25,
        render_mode: str | None = None,
    ) -> None:
        self.render_mode = self._checked_mode(render_mode)
        self.action_space = gym.spaces.Discrete(len(_JOYSTICK))
        if difference not in (True, False):
            raise RecurlError(f"difference must be true or false, not {difference!r}.")
        sticky: Any = repeat_action_probability
        if not (isinstance(sticky, Real) and 0 <= float(sticky) < 1):
            raise RecurlError(
                f"repeat_action_probability must be at least 0 and below 1, not {sticky!r}."
            )
        self.difference = difference
        self.repeat_action_probability = repeat_action_probability
        self.observation_space = gym.spaces.Box(-1 if difference else 0, 1, (80, 80), np.int8)
        self._ale = _emulator()
        self._power_on = self._ale.cloneState(include_rng=True)
        self._screen = self._ale.getScreen()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=seed)
        self._ale.restoreState(self._power_on)  # so that no earlier game leaves a trace
        self._ale.reset_game()
        self._joystick, self._lead = _NOOP, 0
        self._frame = np.zeros((80, 80), np.int8)
        return self._look(), {}

    def step(self, action: Any) -> Step:
        wanted = _JOYSTICK[checked_choice(self, action, range(len(_JOYSTICK)))]
        points = 0
        for _ in range(_FRAMES_PER_STEP):
            # Drawn here, not by the emulator, whose generator a checkpoint cannot reach.
            if (
                self._joystick != wanted
                and self.np_random.random() >= self.repeat_action_probability
            ):
                self._joystick = wanted
            points += self._ale.act(self._joystick)
        self._lead += points
        over, late = self._ale.game_over(with_truncation=False), self._ale.game_truncated()
        info = {"is_success": over and self._lead > 0} if over or late else {}
        return self._look(), float(points), over, late, info

    def _look(self) -> np.ndarray:
        self._ale.getScreen(self._screen)  # palette indices: a plain copy, unlike grey or RGB
        frame = (self._screen[_COURT] != self._screen[_BACKGROUND]).view(np.int8)
        if not self.difference:
            return frame
        previous, self._frame = self._frame, frame
        return frame - previous

    def _draw(self) -> np.ndarray:
        return self._ale.getScreenRGB()


def _emulator() -> Any:
    """A quiet Atari with Pong loaded and no randomness of its own."""
    try:
        from ale_py import ALEInterface, LoggerMode, roms
    except ImportError as error:
        raise RecurlError(
            "recurl/Pong-v0 needs ale-py. Install it with: pip install 'recurl[envs]'"
        ) from error
    ALEInterface.setLoggerMode(LoggerMode.Error)
    ale = ALEInterface()
    ale.setInt("random_seed", 1)
    ale.setFloat("repeat_action_probability", 0.0)
    ale.setInt("max_num_frames_per_episode", _MAX_FRAMES)
    ale.loadROM(str(roms.get_rom_path("pong")))
    return ale
