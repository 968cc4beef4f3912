"""Whole episodes of an agent, as arrays."""

import copy
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Wrapper
from numpy import ndarray

from recurl.agents.base import Agent
from recurl.agents.evaluation import playing
from recurl.agents.inspection import core_output
from recurl.envs.compiled import CompiledEnv
from recurl.envs.factory import EnvLike
from recurl.envs.leaves import Arrays
from recurl.envs.spaces import Spaces
from recurl.envs.trials import EPISODE_START, INNER_END
from recurl.errors import RecurlError
from recurl.experience.collector import Transition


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
    played: list[Recording] = []
    with playing(agent, env, episodes, deterministic, seed, max_length, _in_python) as game:
        if game.collector.envs.agent_names:
            raise RecurlError("record needs an env of one agent.")
        game.collector.envs.gives_infos = True
        recorders = [EpisodeRecorder(game.spaces, index) for index in range(len(game.quota))]
        while game.quota.any():
            transition = game.advance()
            inputs, state, first = transition.before[:3]
            tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
            with torch.no_grad():
                memory = core_output(game.policy, tensors, state, torch.from_numpy(first))
            for index in np.flatnonzero(transition.flags.valid & (game.quota > 0)):
                if episode := recorders[index].add(transition, memory.numpy(force=True)):
                    under_way = game.collector.envs.under_way
                    if under_way is None or not under_way[index] or recorders[index].episodes > 1:
                        played.append(episode)
                        game.quota[index] -= 1
    return played


class EpisodeRecorder:
    """Takes one env's part of each step in which it played."""

    def __init__(self, spaces: Spaces, env: int) -> None:
        self._spaces, self._env, self.episodes = spaces, env, 0
        self._steps: list[tuple[Any, ...]] = []

    def add(self, transition: Transition, memory: ndarray) -> Recording | None:
        """Returns the episode, if this step ends it."""
        step, env = transition.step, self._env
        assert step.infos is not None
        final = self._own(step.final or step.observations)
        terminated, truncated, info = step.terminated[env], step.truncated[env], step.infos[env]
        if INNER_END in info:
            observation, terminated, truncated, info = info[INNER_END]
            final = {
                name: rows[0] for name, rows in self._spaces.flatten(observation, None).items()
            }
        info = _copied({key: value for key, value in info.items() if key != EPISODE_START})
        seen, action = self._own(transition.before.inputs), transition.action[env]
        self._steps.append(
            (seen, action, step.reward[env], terminated, truncated, info, memory[env])
        )
        return self._finish(final) if terminated or truncated else None

    def _own(self, observations: Arrays) -> Arrays:
        return {
            leaf.name: observations[leaf.name][self._env].copy() for leaf in self._spaces.leaves
        }

    def _finish(self, final: Arrays) -> Recording:
        seen, actions, rewards, terminations, truncations, infos, memory = zip(
            *self._steps, strict=True
        )
        self._steps, self.episodes = [], self.episodes + 1
        observations = {
            leaf.name: np.array([row[leaf.name] for row in (*seen, final)], leaf.space.dtype)
            for leaf in self._spaces.leaves
        }
        return Recording(
            observations=self._spaces.nest(observations),
            actions=self._spaces.to_env(np.array(actions)),
            rewards=np.array(rewards),
            terminations=np.array(terminations, bool),
            truncations=np.array(truncations, bool),
            infos=_column(infos),
            memory=np.array(memory),
        )


def _in_python(env: Any) -> Any:
    """Compiled code makes no infos, and any wrapper keeps an env out of it."""
    return Wrapper(env) if isinstance(getattr(env, "unwrapped", None), CompiledEnv) else env


def _copied(value: Any) -> Any:
    """Of containers and arrays only: an info may hold the whole simulator."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return copy.copy(value) if isinstance(value, ndarray | list) else value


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
