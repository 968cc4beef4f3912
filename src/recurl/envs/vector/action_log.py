"""Where envs stand, with no pickle: the random state at each reset, and the actions since."""

import itertools
import logging
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from gymnasium import Env
from numpy import ndarray

from recurl.envs.spaces import Spaces
from recurl.stateful import CannotRestore

logger = logging.getLogger("recurl")

LONGEST_EPISODE = 100_000  # steps; a longer one is not kept, and starts anew on resuming
_LONG_REPLAY = 5_000  # env steps
_TRIM_EVERY = 256


class ActionLog:
    """Notes enough to bring new copies of `size` envs, reset with `seed`, to the same place."""

    def __init__(self, seed: int, size: int) -> None:
        self._seed = seed
        self._actions: list[ndarray] = []  # each [B, ...]
        self._begins = np.zeros(size, np.int64)  # each episode's first row of `_actions`
        self._at_reset: list[Any] = [None] * size  # None: the reset was given `_seed`

    @classmethod
    def of(cls, saved: dict[str, Any]) -> Self:
        log = cls(saved["seed"], 0)
        log._actions, log._begins = list(saved["actions"]), saved["begins"]
        log._at_reset = saved["random_at_reset"]
        return log

    def add(self, actions: ndarray, envs: Sequence[Env], ended: list[bool]) -> None:
        """Before a step, which will reset the envs that have `ended`."""
        self._actions.append(actions.copy())  # an env may write to the one it gets
        rows = len(self._actions)
        for index in itertools.compress(range(len(envs)), ended):
            self._at_reset[index], self._begins[index] = _random_state(envs[index]), rows
        if rows % _TRIM_EVERY == 0:
            self._trim()

    def state_dict(self, envs: Sequence[Env], ended: list[bool]) -> dict[str, Any]:
        self._trim()
        return {
            "seed": self._seed,
            "actions": np.array(self._actions),
            "begins": self._begins,
            "random_at_reset": self._at_reset,
            "random_now": [_random_state(env) for env in envs],
            "ended": ended,
        }

    def length(self, index: int) -> int:
        """The steps of that env since its reset."""
        return len(self._actions) - int(self._begins[index])

    def is_first(self, index: int) -> bool:
        return self._at_reset[index] is None

    def rewind(self, env: Env, index: int) -> bool:
        """Sets the generator as it was before the episode's reset; false in the first episode."""
        if (state := self._at_reset[index]) is not None:
            env.np_random.bit_generator.state = state  # an error if it could not be noted
        return state is not None

    def episode(self, index: int, spaces: Spaces) -> Iterable[Any]:
        """The actions of that env since its reset."""
        own = [actions[index] for actions in self._actions[self._begins[index] :]]
        return spaces.one_by_one(np.array(own)) if own else ()

    @staticmethod
    def stands_at(env: Env, random_state: dict[str, Any]) -> bool:
        return str(_random_state(env)) == str(random_state)

    def _trim(self) -> None:
        """Drops the actions of episodes that are over, or too long; those begin below 0."""
        begins, rows = self._begins, len(self._actions)
        oldest = int(begins[begins >= max(0, rows - LONGEST_EPISODE)].min(initial=rows))
        del self._actions[:oldest]
        begins -= oldest


def check_replay(saved: dict[str, Any]) -> None:
    """Before a `state_dict` is played again."""
    if "begins" not in saved:
        raise CannotRestore("they were compiled, and now are not")
    if (saved["begins"] < 0).any():
        raise CannotRestore(f"an episode has lasted over {LONGEST_EPISODE:,} steps")
    if (steps := int((len(saved["actions"]) - saved["begins"]).sum())) > _LONG_REPLAY:
        logger.warning(
            "Bringing the envs back to where they stood takes %s steps: the running episodes are "
            "played again.",
            f"{steps:,}",
        )


def joined(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """The `state_dict` of one log, from those of its consecutive shares."""
    rows = max(len(part["actions"]) for part in parts)
    like = next(part["actions"] for part in parts if len(part["actions"]) == rows)
    whole = {
        key: [entry for part in parts for entry in part[key]]
        for key in ("random_at_reset", "random_now", "ended")
    }
    actions = np.zeros((rows, len(whole["ended"]), *like.shape[2:]), like.dtype)
    begins: list[int] = []
    for part in parts:  # all end at the present step
        missing, first = rows - len(part["actions"]), len(begins)
        begins += [begin + missing if begin >= 0 else begin for begin in part["begins"]]
        if missing < rows:
            actions[missing:, first : len(begins)] = part["actions"]
    return whole | {"seed": parts[0]["seed"], "actions": actions, "begins": np.array(begins)}


def share(saved: dict[str, Any], envs: slice) -> dict[str, Any]:
    """The part of a `state_dict` that is about these envs."""
    part = {key: saved[key][envs] for key in ("begins", "random_at_reset", "random_now", "ended")}
    actions = saved["actions"][:, envs] if len(saved["actions"]) else saved["actions"]
    return part | {"seed": saved["seed"] + envs.start, "actions": actions}


def _random_state(env: Env) -> dict[str, Any]:
    """Empty if the env has swapped its generator for something else."""
    generator = env.unwrapped.np_random
    return dict(generator.bit_generator.state) if isinstance(generator, np.random.Generator) else {}
