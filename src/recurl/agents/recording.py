"""Whole episodes of an agent, as arrays."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Dict, Tuple
from numpy import ndarray

from recurl.agents.base import Agent
from recurl.agents.evaluation import playing
from recurl.agents.inspection import core_output
from recurl.envs.adapters.sb3 import adapted
from recurl.envs.diaries import Diary, Entry, with_diaries
from recurl.envs.factory import EnvLike
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError


class Recording(dict[str, Any]):
    """One episode of T steps, in the env's own terms. Each key is an attribute too.

    | Key | Value |
    |---|---|
    | `observations` | [T + 1, ...], ending with the final one. Dicts and tuples hold arrays. |
    | `actions` | [T, ...], likewise |
    | `rewards`, `terminations`, `truncations` | [T] |
    | `infos` | An array [T, ...] for each key of `step`'s info; NaN or None where it was absent |
    | `memory` | [T, H], the core's output from which each action was chosen |
    """

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"A recording has {', '.join(self)}, but no {name}.")
        return self[name]


def record(
    agent: Agent,
    env: EnvLike | None = None,
    episodes: int = 20,
    *,
    deterministic: bool = True,
    seed: int = 0,
    max_length: int = 100_000,
) -> list[Recording]:
    """Plays the episodes that `evaluate` plays with these arguments, and keeps all of them.

    With `trial_episodes`, each episode of a trial is a recording of its own.
    """
    diaries: list[Diary] = []
    calls: list[Any] = []
    arguments = agent, env, episodes, deterministic, seed, max_length
    with playing(*arguments, wrap=lambda env: with_diaries(adapted(env), diaries)) as game:
        if len(diaries) != len(game.quota):
            raise RecurlError("record needs a Gymnasium env or vector env.")
        played: list[Recording] = []
        memories: list[list[ndarray]] = [[] for _ in diaries]
        with game.policy.register_forward_pre_hook(lambda _, given: calls.append(given)):
            while game.quota.any():
                calls.clear()
                game.advance()
                with torch.no_grad():
                    memory = core_output(game.policy, *calls[0]).numpy(force=True)
                for index in np.flatnonzero(game.quota):
                    entry, own = diaries[index][0], memories[index]
                    if len(own) < len(entry.steps):
                        own.append(memory[index].copy())
                    if entry.has_ended and len(own) == len(entry.steps) > 0:
                        played.append(_recording(game.spaces, entry, own))
                        game.quota[index] -= 1
                        own.clear()
                        entry.steps.clear()
                    if entry.has_ended and len(diaries[index]) > 1:
                        del diaries[index][0]
    return played


def _recording(spaces: Spaces, entry: Entry, memory: list[ndarray]) -> Recording:
    actions, rewards, terminations, truncations, infos = zip(*entry.steps, strict=True)
    return Recording(
        observations=_stacked(spaces.observation, entry.observations),
        actions=_stacked(spaces.action, actions),
        rewards=np.array(rewards),
        terminations=np.array(terminations),
        truncations=np.array(truncations),
        infos=_column(infos),
        memory=np.array(memory),
    )


def _stacked(space: Space, values: Sequence[Any]) -> Any:
    if isinstance(space, Dict):
        return {key: _stacked(part, [v[key] for v in values]) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(_stacked(part, [v[i] for v in values]) for i, part in enumerate(space))
    return np.array(values, space.dtype)


def _column(values: Sequence[Any]) -> Any:
    """What one key of the infos held at each step; None stands for absent."""
    present = [value for value in values if value is not None]
    if present and all(isinstance(value, Mapping) for value in present):
        keys = dict.fromkeys(key for value in present for key in value)
        return {key: _column([(value or {}).get(key) for value in values]) for key in keys}
    is_numbers = all(isinstance(value, numbers.Real | np.bool_ | ndarray) for value in present)
    if is_numbers and len(shapes := {np.shape(value) for value in present}) == 1:
        absent = np.full(shapes.pop(), np.nan)
        return np.array([absent if value is None else value for value in values])
    return np.fromiter(values, object, len(values))
