"""The source in which a student acts on envs, and a teacher labels its steps."""

from typing import Any

import numpy as np
import torch

from recurl.envs import masks
from recurl.envs.spaces import Spaces
from recurl.errors import BadValue, RecurlError
from recurl.experience.demonstrations import check_allowed
from recurl.experience.source import Episode, Source, Totals
from recurl.experience.teachers import Teacher
from recurl.experience.trajectory import Trajectory
from recurl.policy.policy import Policy


class Labelled(Source):
    """The rollouts of `source`, with the teacher's actions as the extra "label" [T, B, K]."""

    def __init__(self, source: Source, teacher: Teacher, spaces: Spaces) -> None:
        self._source, self._teacher, self._spaces = source, teacher, spaces

    def collect(self, policy: Policy, length: int, stride: int | None = None) -> Trajectory:
        rollout = self._source.collect(policy, length, stride)
        try:
            with torch.no_grad():
                label = self._teacher.label(rollout)
            self._check_masks(label.reshape(-1, label.shape[2]), rollout)
        except BaseException as error:
            self.restart()  # the teacher's memory has fallen out of step
            if isinstance(error, BadValue):
                env = error.index % rollout.valid.shape[1]
                raise RecurlError(f"The teacher, on env {env}: {error}.") from None
            raise
        extra = torch.from_numpy(label).to(rollout.action.device)
        return rollout.with_extras(**rollout.extras, label=extra)

    def take_episodes(self) -> list[Episode]:
        return self._source.take_episodes()

    def take_info(self) -> Totals:
        return self._source.take_info()

    def restart(self) -> None:
        self._source.restart()

    def expect_checkpoints(self) -> None:
        self._source.expect_checkpoints()

    def state_dict(self) -> dict[str, Any] | None:
        saved = self._source.state_dict()
        return saved and saved | {"teacher": self._teacher.state_dict()}

    def load_state_dict(self, saved: dict[str, Any] | None, policy: Policy) -> bool:
        has_begun = saved and saved.get("position") is not None
        if saved and has_begun and not self._teacher.load_state_dict(saved.get("teacher")):
            return False
        return self._source.load_state_dict(saved, policy)

    def close(self) -> None:
        self._source.close()

    def _check_masks(self, label: np.ndarray, rollout: Trajectory) -> None:
        leaves = self._spaces.mask_leaves
        names = rollout.inputs.keys() & {"action_mask", *(leaf.name for leaf in leaves)}
        arrays = {name: rollout.inputs[name].flatten(0, 1).numpy(force=True) for name in names}
        if arrays:
            mask = arrays.get("action_mask", True) & (
                masks.observed(arrays, leaves) if leaves else True
            )
            check_allowed(
                label, mask | ~rollout.valid.numpy(force=True).reshape(-1, 1), self._spaces
            )
