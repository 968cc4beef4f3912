"""An agent's episodes as pictures: the env on the left, and its memory over time on the right."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from numpy import ndarray

from recurl.agents.base import Agent
from recurl.envs.adapters.pettingzoo.reading import is_multi_agent
from recurl.envs.factory import EnvFactory, EnvLike
from recurl.errors import RecurlError, optional
from recurl.wording import counted

logger = logging.getLogger("recurl")

_SCENE, _PANEL, _MARGIN, _LINE = (420, 256), (320, 256), 12, 24  # pixels
_UNITS, _COLUMNS = 64, 160  # of the memory, and steps, that the panel shows at most
_KEPT = 4096  # values of a step's state, among which the units are chosen
_BLIND_DRIVERS = ("dummy", "offscreen")
_PAPER, _INK = (24, 26, 32), (226, 228, 232)
_NEGATIVE, _POSITIVE = np.array([(86, 180, 233), (230, 159, 0)])


class Moment(NamedTuple):
    scene: Any  # a PIL image, or None if the env draws none
    memory: ndarray  # the state after reading this scene, flat
    first: bool
    caption: str


def play(
    agent: Agent, env: EnvLike | None, episodes: int, steps: int, seed: int, deterministic: bool
) -> tuple[list[Moment], float]:
    """Up to `episodes` episodes or `steps` steps, and the env's frames a second."""
    rng = np.random.default_rng([seed, 1])
    moments: list[Moment] = []
    with contextlib.closing(_drawing_env(agent.envs.factory_for(env))) as shown:
        collector = agent.envs.open_for_playing(agent.envs.maker_of(shown), rng)
        policy, scene, ended = agent.test_policy(deterministic, rng), None, 0

        def look(*_: Any) -> None:  # between the env's answer and the next action
            nonlocal scene
            scene = _scene(shown)

        policy.register_forward_pre_hook(look)
        while len(moments) < steps and ended < episodes:
            before = collector.position
            if finished := collector.take_episodes():
                ended, (episode,) = ended + 1, finished
                caption = f"episode {ended} ended after {counted(episode.length, 'step')}, "
                caption += f"return {episode.reward:.4g}"
            else:
                (total,), (time,) = collector.stats.returns, collector.stats.lengths
                caption = f"episode {ended + 1}, step {time:.0f}, return {total:.4g}"
            state = collector.advance(policy).after.state
            flat = np.concatenate([[], *(v.numpy(force=True).ravel() for v in state.values())])
            first = before is None or bool(before.first.all())
            moments.append(Moment(scene, flat[:: 1 + len(flat) // _KEPT].copy(), first, caption))
    return moments, getattr(shown, "metadata", {}).get("render_fps") or 10


def pictures(moments: list[Moment]) -> Iterator[Any]:
    """A PIL image for each moment. The panel has a row for each unit and a column for each step."""
    image, draw, fonts = (optional(f"PIL.Image{part}", "watch") for part in ("", "Draw", "Font"))
    font, colours = fonts.load_default(14), _colours(np.array([m.memory for m in moments]))
    left = max(m.scene.width + _MARGIN if m.scene else 0 for m in moments) + _MARGIN
    size = left + _PANEL[0] + _MARGIN, _PANEL[1] + 2 * _LINE + _MARGIN
    columns, top = min(len(moments), _COLUMNS), _LINE + _MARGIN // 2
    title = "memory: units down, time across" if len(colours) else "no memory"
    for now, moment in enumerate(moments):
        picture, start = image.new("RGB", size, _PAPER), max(0, now + 1 - columns)
        pen = draw.Draw(picture)
        if moment.scene:
            picture.paste(moment.scene, (_MARGIN, top + (_PANEL[1] - moment.scene.height) // 2))
        if len(colours):
            width = max(1, _PANEL[0] * (now + 1 - start) // columns)
            panel = image.fromarray(colours[:, start : now + 1])
            picture.paste(panel.resize((width, _PANEL[1]), image.Resampling.NEAREST), (left, top))
        for step in range(start + 1, now + 1):
            if moments[step].first:
                x = left + _PANEL[0] * (step - start) // columns
                pen.line([x, top, x, top + _PANEL[1] - 1], _INK)
        pen.text((left, _MARGIN // 2 + 2), title, _INK, font)
        pen.text((_MARGIN, top + _PANEL[1] + 6), moment.caption, _INK, font)
        yield picture


def show(frames: Iterable[Any], rate: float) -> bool:
    """Plays `frames` in a window, until it is closed; false if there is no screen."""
    screens = {"DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"}
    if sys.platform == "linux" and not any(map(os.environ.get, screens)):
        return False
    pygame = optional("pygame", "watch")
    try:
        pygame.display.init()
        if pygame.display.get_driver() in _BLIND_DRIVERS:
            return False
        pygame.display.set_caption("recurl watch")
        clock, window = pygame.time.Clock(), None
        for frame in frames:
            window = window or pygame.display.set_mode(frame.size)
            window.blit(pygame.image.frombytes(frame.tobytes(), frame.size, "RGB"), (0, 0))
            pygame.display.flip()
            if any(event.type == pygame.QUIT for event in pygame.event.get()):
                break
            clock.tick(rate)
        return True
    except pygame.error:
        return False
    finally:
        pygame.display.quit()


def _drawing_env(factory: EnvFactory) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # Gymnasium's, of a mode the env lacks
            env = factory(render_mode="rgb_array")
    except (TypeError, RecurlError):
        logger.warning("This env draws no rgb_array frames, so only the memory is shown.")
        env = factory()
    if not (isinstance(env, gym.Env) or is_multi_agent(env)):
        raise RecurlError("Watching takes a single env, not a vector env. Name one with --env.")
    return env


def _scene(env: Any) -> Any:
    image, operations = (optional(f"PIL.Image{part}", "watch") for part in ("", "Ops"))
    try:
        frame: Any = env.render() if getattr(env, "render_mode", None) == "rgb_array" else None
    except NotImplementedError:
        return None
    except gym.error.DependencyNotInstalled as error:
        raise RecurlError(f"The env cannot draw: {error}") from error
    if frame is None:
        return None
    scene = image.fromarray(np.asarray(frame, np.uint8)).convert("RGB")
    grows = scene.width < _SCENE[0] and scene.height < _SCENE[1]
    method = image.Resampling.NEAREST if grows else image.Resampling.BOX
    return operations.contain(scene, _SCENE, method)


def _colours(memory: ndarray) -> ndarray:
    """[T, S] -> uint8 [units, T, 3], for the units that vary most, each on its own scale."""
    memory = np.nan_to_num(memory, posinf=0, neginf=0)
    memory = memory[:, np.sort(np.argsort(-memory.std(0))[:_UNITS])].T[..., None]
    strength = memory / np.abs(memory).max(1, keepdims=True).clip(min=1e-12)
    full = np.where(strength < 0, _NEGATIVE, _POSITIVE)
    return (np.abs(strength) * np.subtract(full, _PAPER) + _PAPER).astype(np.uint8)
