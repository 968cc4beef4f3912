"""A rollout with one compiled call a step, or with one in all if the envs are compiled too.

It does what `Collector._advance` does, for a policy of built-in parts.
"""

from typing import Any

import numpy as np
import torch

from recurl.envs.checks import ValueChecker, check_finite, read_mask
from recurl.envs.infos import native_report
from recurl.envs.spaces import Spaces
from recurl.envs.vector.base import EnvBatch, Native
from recurl.errors import BadValue
from recurl.experience.boundaries import Position
from recurl.experience.buffer import Row, as_trajectory
from recurl.experience.episode_stats import Outcomes, outcome_by_env, over_time, reports_over_time
from recurl.experience.trajectory import Trajectory
from recurl.ops import rollout as kernels
from recurl.ops.fusion import NotFusable
from recurl.policy.policy import Policy

_CARRIED = ("prev_action", "prev_reward")


def rollout(
    policy: Policy, envs: EnvBatch, spaces: Spaces, position: Position
) -> "CompiledRollout | None":
    """None if there is an `obstacle`."""
    frozen = _frozen(policy, envs, spaces)
    return None if isinstance(frozen, str) else CompiledRollout(frozen, envs, spaces, position)


def obstacle(policy: Policy, envs: EnvBatch, spaces: Spaces) -> str | None:
    """Why the kernel cannot collect here, as a clause."""
    return reason if isinstance(reason := _frozen(policy, envs, spaces), str) else None


def _frozen(policy: Policy, envs: EnvBatch, spaces: Spaces) -> kernels.FrozenPolicy | str:
    if envs.has_tensors:
        return "the env answers in tensors"
    if not envs.resets_next_step:
        return "the envs do not use next-step autoreset"
    if envs.defers_outcomes:
        return "the agents' rewards come after others have acted"
    try:
        frozen = policy.frozen(envs.size)
    except NotFusable as reason:
        return str(reason)
    return kernels.obstacle(frozen, spaces) or frozen


class CompiledRollout:
    """From `position`. `steps` counts those taken, also when one of them fails."""

    def __init__(
        self, policy: kernels.FrozenPolicy, envs: EnvBatch, spaces: Spaces, position: Position
    ) -> None:
        self._policy, self._envs, self._spaces, self._position = policy, envs, spaces, position
        self.steps = 0

    def run(self, length: int, stride: int | None) -> tuple[Trajectory, Outcomes, Position]:
        noise = self._policy.noise(length, self._envs.size)
        with self._envs.native(length) as native:
            answers = native or self._blank_answers()
            rows = kernels.collecting(
                self._policy,
                self._spaces,
                answers,
                self._position,
                noise,
                stride,
                self._envs.uses_cores,
            )
            by_env, reports = None, None
            if native:
                self.steps = length
                self._advance(rows, answers, 0, length + 1)
            else:
                by_env, reports = self._step_from_python(rows, answers, length)

        row = Row(**rows.arrays)
        done = (row.terminated | row.truncated)[:-1]
        report = native_report(rows.success[:-1], native.info) if native else reports
        outcomes = by_env or Outcomes(rows.exact_reward[:-1], row.valid[:-1], done, report)
        inputs = {name: array[-1].copy() for name, array in row.inputs.items()}
        position = Position(inputs, rows.state, row.first[-1].copy(), rows.ended)
        padding = torch.zeros(row.valid.shape, dtype=torch.bool)
        padding[-1] = True
        return as_trajectory(row.tensors(), padding, rows.stored, stride), outcomes, position

    def _step_from_python(self, rows: Any, answers: Native, length: int) -> tuple[Any, Any]:
        """Returns the `Outcomes` if the columns are agents; or else the envs' reports."""
        by_env, reports = [], []
        self._advance(rows, answers, 0, 1)
        while self.steps < length:
            self.steps += 1
            step = self._envs.step(answers.actions.copy())
            reports.append(step.report)
            if step.by_env is not None:
                by_env.append(outcome_by_env(step.by_env))
                rows.ended |= step.absent
            for name, array in answers.observations.items():
                array[...] = step.observations[name]
            answers.reward[...] = step.reward
            answers.terminated[...] = step.terminated
            answers.truncated[...] = step.truncated
            self._advance(rows, answers, self.steps, self.steps + 1)
        return over_time(by_env) if by_env else None, reports_over_time(reports)

    def _advance(self, rows: Any, answers: Native, start: int, stop: int) -> None:
        """If the kernel stops, the checks of the readable loop say why."""
        if rows.advance(start, stop):
            return
        env = int(rows.failed.nonzero()[0][0])
        self.steps = abs(int(rows.failed[env]))
        if rows.failed[env] < 0:  # a compiled env has raised, which its batch will tell
            return
        is_other = np.arange(len(rows.failed)) != env  # these may stand at another step
        check_finite("the reward", np.where(is_other, 0, rows.arrays["reward"][self.steps - 1]))
        ValueChecker(self._spaces).check(answers.observations)
        read_mask(answers.observations["action_mask"], self._spaces, is_other)
        raise BadValue("the env's answer is not valid", env)

    def _blank_answers(self) -> Native:
        """Arrays into which the answers of envs in Python are copied."""
        size, inputs = self._envs.size, self._position.inputs
        observations = {
            k: np.empty(v.shape, v.dtype) for k, v in inputs.items() if k not in _CARRIED
        }
        rest: Any = (np.zeros(size, dtype) for dtype in (float, bool, bool, np.int8))
        return Native(0, 0, self._spaces.to_env(self._spaces.no_action(size)), observations, *rest)
