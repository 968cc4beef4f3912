"""Where envs stand, with no pickle: the random state at each reset, and the actions since."""

from typing import Any

import numpy as np
from gymnasium import Env
from numpy import ndarray

from recurl.envs.spaces import Arrays, Spaces
from recurl.envs.vector.base import EnvBatch, Step
from recurl.envs.vector.serial import SerialEnvs

LONGEST_EPISODE = 100_000  # steps; a longer one is not kept, and starts anew on resuming
_TRIM_EVERY = 256


def journaled(batch: EnvBatch, spaces: Spaces) -> EnvBatch:
    """`batch` in a form whose position can be saved, if we are the ones who step its envs."""
    return Journal(batch, spaces) if isinstance(batch, SerialEnvs) else batch


class Journal:
    """A batch of envs that notes enough to bring new copies of them to the same place."""

    resets_next_step = True

    def __init__(self, batch: SerialEnvs, spaces: Spaces) -> None:
        self.batch, self.size, self._spaces = batch, batch.size, spaces
        self._seed = 0
        self._actions: list[ndarray] = []  # each [B, ...]
        self._begins = np.zeros(self.size, np.int64)  # each episode's first row of `_actions`
        self._at_reset: list[Any] = [None] * self.size  # None: the reset was given `_seed`

    def reset(self, seed: int) -> Arrays:
        self._seed, self._actions, self._at_reset = seed, [], [None] * self.size
        self._begins[:] = 0
        return self.batch.reset(seed)

    def step(self, actions: ndarray, waiting: ndarray | None = None) -> Step:
        self._actions.append(actions.copy())  # an env may write to the one it gets
        rows = len(self._actions)
        if any(self.batch.ended):
            for index, ended in enumerate(self.batch.ended):
                if ended:
                    self._at_reset[index] = _random_state(self.batch.envs[index])
                    self._begins[index] = rows
        if rows % _TRIM_EVERY == 0:
            self._trim()
        return self.batch.step(actions, waiting)

    def close(self) -> None:
        self.batch.close()

    def state_dict(self) -> dict[str, Any]:
        self._trim()
        return {
            "seed": self._seed,
            "actions": np.array(self._actions),
            "begins": self._begins,
            "random_at_reset": self._at_reset,
            "random_now": [_random_state(env) for env in self.batch.envs],
            "ended": self.batch.ended,
        }

    def replay(self, saved: dict[str, Any], observations: Arrays, returns: ndarray) -> bool:
        """Plays each env's episode again. True if all arrive where the saved ones stood.

        Equal `observations` are not enough, as they may hide the state: the episode's rewards, its
        end and the env's generator must agree too.
        """
        if (saved["begins"] < 0).any():
            return False
        firsts = self.reset(saved["seed"])
        self._actions, self._at_reset = list(saved["actions"]), saved["random_at_reset"]
        self._begins, self.batch.ended = saved["begins"], saved["ended"]
        for index, env in enumerate(self.batch.envs):
            observation, total, ended = None, 0.0, False
            if self._at_reset[index] is not None:
                if not self._at_reset[index]:
                    return False
                env.np_random.bit_generator.state = self._at_reset[index]
                observation, _ = env.reset()
            own = saved["actions"][self._begins[index] :, index].copy() if self._actions else None
            for action in self._spaces.one_by_one(own) if own is not None else ():
                if ended:
                    return False
                observation, reward, terminated, truncated, _ = env.step(action)
                total, ended = total + np.asarray(reward).item(), bool(terminated or truncated)
            if observation is None:
                seen = {leaf.name: firsts[leaf.name][index] for leaf in self._spaces.leaves}
            else:
                seen = {k: v[0] for k, v in self._spaces.flatten(observation, None).items()}
            if not (
                all(np.array_equal(array, observations[k][index]) for k, array in seen.items())
                and ended == self.batch.ended[index]
                and (ended or total == returns[index])
                and str(_random_state(env)) == str(saved["random_now"][index])
            ):
                return False
        return True

    def _trim(self) -> None:
        """Drops the actions of episodes that are over, or too long; those begin below 0."""
        begins, rows = self._begins, len(self._actions)
        oldest = int(begins[begins >= max(0, rows - LONGEST_EPISODE)].min(initial=rows))
        del self._actions[:oldest]
        begins -= oldest


def joined(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """The `state_dict` of one journal, from those of its consecutive shares."""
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
