"""Envs that are stepped in turn, in this process."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Env
from numpy import ndarray

from recurl.envs import api_checks, layers, randomness
from recurl.envs.changes import Change
from recurl.envs.checks import scalars
from recurl.envs.infos import (
    FINAL_OBSERVATION,
    TIME_OUT,
    Infos,
    MaskReader,
    first_of,
    is_time_out,
    report,
)
from recurl.envs.leaves import Arrays
from recurl.envs.spaces import Spaces
from recurl.envs.trials import EPISODE_START
from recurl.envs.vector.action_log import ActionLog, check_replay
from recurl.envs.vector.base import EnvBatch, Step
from recurl.errors import BadValue, RecurlError
from recurl.stateful import CannotRestore

_ENDING_KEYS = frozenset(FINAL_OBSERVATION + TIME_OUT)
_DIVERGED = "the same actions did not lead to the same place"


class SerialEnvs(EnvBatch):
    """Steps envs in turn. Unlike `SyncVectorEnv` it merges no infos and copies only once."""

    def __init__(
        self,
        envs: Sequence[Env],
        spaces: Spaces,
        use_masks: bool,
        first: int = 0,
        log_info: tuple[str, ...] = (),
    ) -> None:
        self.envs, self.size, self._spaces = envs, len(envs), spaces
        self._first = first  # the index of `envs[0]`, if these are a share of more
        self._ended = [False] * self.size
        self._masks, self._log_info = MaskReader(spaces, use_masks), log_info
        self._answers: list[tuple[Any, ...]] = []
        self._log: ActionLog | None = None
        self._is_new, self._keeps_log = True, False
        self._due: list[deque[Change]] = [deque() for _ in envs]  # of `restore_changes`

    def reset(self, seed: int) -> Arrays:
        self._catch_up()
        return self._reset(seed)

    def _reset(self, seed: int) -> Arrays:
        self._log = ActionLog(seed, self.size) if self._keeps_log else None
        arrays, infos = self._allocate(), []
        for index, env in enumerate(self.envs):
            randomness.seed_env(env, seed + index)
            try:
                answer = env.reset(seed=seed + index)
            except Exception as error:
                api_checks.explain("reset", error)
                error.add_note(f"Raised by env {self._first + index}.")
                raise
            api_checks.check_answer("reset", answer)
            self._write(arrays, index, answer[0])
            infos.append(answer[1])
        self._ended, first = [False] * self.size, self.envs[0]
        self._masks.find(infos, first, lambda: first.has_wrapper_attr("action_masks"))
        if self._is_new:
            self._is_new = False
            randomness.warn_of_own_generators(self.envs)
        return arrays | self._signals(infos)

    def step(self, actions: ndarray, waiting: ndarray | None = None) -> Step:
        if self._log:
            self._log.add(actions, self.envs, self._ended)
        arrays, answers, leaf = self._allocate(), [], self._spaces.leaves[0]
        rows, shape, dtype = arrays[leaf.name], None if leaf.path else leaf.shape, leaf.dtype
        for index, (env, action, ended) in enumerate(
            zip(self.envs, self._spaces.one_by_one(actions), self._ended, strict=True)
        ):
            try:
                if waiting is not None and waiting[index]:
                    answer = self._answers[index]
                elif ended:
                    observation, info = env.reset()
                    answer = observation, 0.0, False, False, info
                else:
                    answer = env.step(action)
            except Exception as error:
                api_checks.explain("reset" if ended else "step", error)
                error.add_note(f"Raised by env {self._first + index}.")
                raise
            if type(answer) is not tuple or len(answer) != 5 or type(answer[4]) is not dict:
                api_checks.check_answer("step", answer)
            if answer[4]:
                answer = _in_gymnasiums_terms(answer)
            value = answer[0]  # copied at once: envs may share one array
            if type(value) is ndarray and value.shape == shape and value.dtype is dtype:
                rows[index] = value  # the usual case, with no call
            else:
                self._write(arrays, index, value)
            answers.append(answer)
        self._answers = answers
        _, rewards, terminations, truncations, infos = zip(*answers, strict=True)
        terminated = scalars("terminated", terminations, bool)
        truncated = scalars("truncated", truncations, bool)
        self._ended = (terminated | truncated).tolist()
        return Step(
            arrays | self._signals(infos),
            scalars("the reward", rewards, float),
            terminated,
            truncated,
            report(infos, self._ended, self._log_info),
            infos=infos if self.gives_infos else None,
        )

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def get_attr(self, name: str) -> list[Any]:
        self._catch_up()
        return [layers.get_attr(env, name) for env in self.envs]

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        self._catch_up()
        for env, value in zip(self.envs, values, strict=True):
            layers.set_attr(env, name, value)

    def restore_changes(self, changes: Sequence[Change]) -> None:
        for due in self._due:
            due.extend(changes)

    def expect_checkpoints(self) -> None:
        self._keeps_log = True

    def state_dict(self) -> dict[str, Any] | None:
        return self._log.state_dict(self.envs, self._ended) if self._log else None

    def load_state_dict(self, saved: dict[str, Any], inputs: Arrays, returns: ndarray) -> None:
        check_replay(saved)
        self.replay(saved, inputs, returns)

    def replay(self, saved: dict[str, Any], inputs: Arrays, returns: ndarray) -> list[str]:
        """Plays each env's episode again, and returns the names of a step's observations.

        Equal observations are not enough, as they may hide the state: the episode's rewards, its
        end and the env's generator must agree too.
        """
        log = ActionLog.of(saved)
        for index in filter(log.is_first, range(self.size)):
            self._catch_up(index, -log.length(index))
        arrays = self._reset(saved["seed"])
        self._log, self._ended = log, saved["ended"]
        for index, env in enumerate(self.envs):
            total, ended = 0.0, False
            self._catch_up(index, -log.length(index) - 1)
            if self._log.rewind(env, index):
                self._write(arrays, index, env.reset()[0])
            for step, action in enumerate(log.episode(index, self._spaces), -log.length(index)):
                self._catch_up(index, step)
                if ended:
                    raise CannotRestore(_DIVERGED)
                answer = _in_gymnasiums_terms(env.step(action))
                self._write(arrays, index, answer[0])
                total, ended = total + np.asarray(answer[1]).item(), bool(answer[2] or answer[3])
            self._catch_up(index)
            names = (leaf.name for leaf in self._spaces.leaves if leaf.name in inputs)
            if not (
                all(np.array_equal(arrays[k][index], inputs[k][index], True) for k in names)
                and ended == self._ended[index]
                and (ended or total == returns[index])
                and ActionLog.stands_at(env, saved["random_now"][index])
            ):
                raise CannotRestore(_DIVERGED)
        return list(arrays)

    def _catch_up(self, only: int | None = None, step: int = 0) -> None:
        """Makes the restored changes up to that step; in all envs, or `only` in that one."""
        for index in range(self.size) if only is None else [only]:
            while (due := self._due[index]) and due[0].step <= step:
                with due[0].repeated():
                    due[0].apply(self.envs[index], index)
                due.popleft()

    def _allocate(self) -> Arrays:
        leaves = self._spaces.leaves
        return {leaf.name: np.empty((self.size, *leaf.shape), leaf.dtype) for leaf in leaves}

    def _write(self, arrays: Arrays, index: int, observation: Any) -> None:
        try:
            for leaf in self._spaces.leaves:
                value = leaf.pick(observation)
                is_plain = type(value) is ndarray and value.shape == leaf.shape
                is_plain = is_plain and (value.dtype == leaf.dtype or leaf.dtype.kind == "f")
                arrays[leaf.name][index] = value if is_plain else leaf.read(value, leaf.shape)
        except RecurlError as error:
            raise BadValue(str(error).rstrip("."), index) from None

    def _own_masks(self, name: str) -> list[Any]:
        members = (env.get_wrapper_attr(name) for env in self.envs)  # faster than `call`
        return [own() if callable(own) else own for own in members]

    def _signals(self, infos: Infos) -> Arrays:
        signals = self._masks.read(infos, self._own_masks)
        if EPISODE_START in infos[0]:
            signals["episode_start"] = np.array([info[EPISODE_START] for info in infos])
        return signals


def _in_gymnasiums_terms(answer: tuple[Any, ...]) -> tuple[Any, ...]:
    """A step whose info may tell a time limit, or the final observation, as other libraries do."""
    observation, reward, terminated, truncated, info = answer
    if _ENDING_KEYS.isdisjoint(info):
        return answer
    if is_time_out(info, terminated):
        terminated, truncated = False, True
    if (terminated or truncated) and (final := first_of(info, FINAL_OBSERVATION)) is not None:
        observation = final
    return observation, reward, terminated, truncated, info
