"""Collects a rollout with one compiled call a step, or with one in all if the envs are compiled.

It does what `Collector`'s own loop does, for a policy of stock parts that reads no images.
"""

from typing import Any

import numpy as np

from recurl.envs.checks import ValueChecker, check_finite, read_mask
from recurl.envs.spaces import Spaces
from recurl.envs.vector.base import EnvBatch, Native, Step
from recurl.errors import BadValue
from recurl.experience.figures import Figures
from recurl.experience.position import Position
from recurl.experience.recorder import as_trajectory
from recurl.experience.source import Episode
from recurl.experience.trajectory import Trajectory
from recurl.ops.rollout import FrozenPolicy, collecting

_CARRIED = ("prev_action", "prev_reward")


class FusedRollout:
    """`length` steps from `position`. `steps` counts those taken, also when one of them fails."""

    def __init__(
        self,
        policy: FrozenPolicy,
        envs: EnvBatch,
        spaces: Spaces,
        position: Position,
        length: int,
        stride: int | None,
    ) -> None:
        self._envs, self._spaces, self._length, self._stride = envs, spaces, length, stride
        self._answers = envs.native() if hasattr(envs, "native") else _blank(spaces, position)
        noise = policy.noise(length, envs.size)
        self._rows = collecting(policy, spaces, self._answers, position, noise, stride)
        self.steps, self._was_ended = 0, position.ended.copy()
        self._own_fields: dict[int, dict[int, dict[str, Any]]] = {}  # by step and env

    def run(self, figures: Figures) -> Trajectory:
        rows, answers, length = self._rows, self._answers, self._length
        if not rows.advance(0, length + 1 if answers.entry else 1):
            self._explain()
        while self.steps < length and not answers.entry:
            self.steps += 1
            step = self._envs.step(answers.actions.copy())
            if step.has_figures:
                ended = (
                    answers.terminated | answers.truncated if self.steps > 1 else self._was_ended
                )
                self._own_fields[self.steps - 1] = figures.add(step, ~ended)
            if step.absent is not None:
                rows.ended |= step.absent
            _copy(step, answers)
            if not rows.advance(self.steps, self.steps + 1):
                self._explain()
        self.steps = length
        padding = np.zeros(rows.returns.shape, bool)
        padding[-1] = True
        return as_trajectory(rows.arrays, padding, rows.stored, self._stride)

    def position(self) -> Position:
        rows = self._rows
        inputs = {k: v[-1].copy() for (field, k), v in rows.arrays.items() if field == "inputs"}
        totals = (np.where(rows.ended, 0, total[-1]) for total in (rows.returns, rows.lengths))
        return Position(
            inputs, rows.state, rows.arrays["first", ""][-1].copy(), rows.ended, *totals
        )

    def episodes(self) -> list[Episode]:
        rows = self._rows
        t, env = (rows.arrays["terminated", ""] | rows.arrays["truncated", ""]).nonzero()
        success = [None if flag < 0 else bool(flag) for flag in rows.success[t, env].tolist()]
        totals = rows.returns[t + 1, env].tolist(), rows.lengths[t + 1, env].tolist()
        episodes = list(map(Episode, env.tolist(), *totals, success))
        if not (own := self._own_fields):
            return episodes
        pairs = zip(t.tolist(), episodes, strict=True)
        return [e._replace(**own.get(step, {}).get(e.env, {})) for step, e in pairs]

    def _explain(self) -> None:
        """The kernel has stopped. The checks of the readable loop say why."""
        failed, answers = self._rows.failed, self._answers
        env = int(failed.nonzero()[0][0])
        self.steps = abs(int(failed[env]))
        if failed[env] < 0:
            self._envs.explain_failure()  # type: ignore[attr-defined]
        is_other = np.arange(len(failed)) != env  # these may stand at another step
        check_finite(
            "the reward", np.where(is_other, 0, self._rows.arrays["reward", ""][self.steps - 1])
        )
        ValueChecker(self._spaces).check(answers.observations)
        read_mask(answers.observations["action_mask"], self._spaces, is_other)
        raise BadValue("the env's answer is not valid", env)


def _blank(spaces: Spaces, position: Position) -> Native:
    """Arrays into which the answers of envs in Python are copied."""
    size = len(position.first)
    observations = {
        k: np.empty(v.shape, v.dtype) for k, v in position.inputs.items() if k not in _CARRIED
    }
    rest: Any = (np.empty(size, dtype) for dtype in (float, bool, bool, np.int8))
    return Native(0, 0, spaces.to_env(spaces.no_action(size)), observations, *rest)


def _copy(step: Step, answers: Native) -> None:
    for name, array in answers.observations.items():
        array[...] = step.observations[name]
    answers.reward[...] = step.reward
    answers.terminated[...] = step.terminated
    answers.truncated[...] = step.truncated
    answers.success.fill(-1)
    for env, success in step.success.items():
        answers.success[env] = success
