"""The source in which a student acts on envs, and a teacher labels its steps."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from recurl.envs import masks
from recurl.envs.spaces import Spaces
from recurl.errors import BadValue, RecurlError
from recurl.experience.demonstrations import check_allowed
from recurl.experience.source import Source, SourceWrapper
from recurl.experience.teachers import Teacher
from recurl.experience.trajectory import Trajectory
from recurl.policy.policy import Policy
from recurl.stateful import CannotRestore


class Labelled(SourceWrapper):
    """The rollouts of `source`, with the teacher's actions as the extra "label" [T, B, K]."""

    def __init__(self, source: Source, teacher: Teacher, spaces: Spaces) -> None:
        super().__init__(source)
        self._teacher, self._spaces = teacher, spaces

    def around(self, policy: Policy, collect: Callable[[], Trajectory]) -> Trajectory:
        rollout = collect()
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

    def state_dict(self) -> dict[str, Any] | None:
        saved = self.source.state_dict()
        return saved and saved | {"teacher": self._teacher.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        has_begun = saved.get("position") is not None
        if has_begun and not self._teacher.load_state_dict(saved.get("teacher")):
            raise CannotRestore("the teacher's memory was not saved")
        self.source.load_state_dict(saved)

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
