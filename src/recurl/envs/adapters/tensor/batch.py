"""A tensor env as a batch that stays on its device."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray

from recurl.envs import api_checks, infos, masks
from recurl.envs.adapters.tensor.conventions import TensorAdapter, TensorStep
from recurl.envs.adapters.tensor.values import checked, is_tensor, loaded_torch, to_numpy
from recurl.envs.spaces import Spaces
from recurl.envs.vector.base import EnvBatch, Step, Totals
from recurl.errors import BadValue, RecurlError

if TYPE_CHECKING:
    from torch import Tensor


class TensorEnvs(EnvBatch):
    """It takes actions [B, K] as the policy gives them. Only `synchronize` waits for the device."""

    has_tensors = True

    def __init__(
        self, env: TensorAdapter, spaces: Spaces, use_masks: bool, log_info: tuple[str, ...]
    ) -> None:
        self.env, self.size, self.resets_next_step = env, env.size, env.resets_next_step
        self._spaces, self._use_masks, self._log_info = spaces, use_masks, log_info
        self._has_mask = False
        self._means: defaultdict[str, list[Tensor]] = defaultdict(list)  # of each step
        self._numeric_masks: list[Tensor] = []  # which may be no flags at all
        self._ended: Any = False
        self._misplaced: Any = False  # which envs paid or ended in what should have been a reset

        self._dtype = env.tensor(np.empty(0, spaces.action.dtype)).dtype
        self._start = env.tensor(spaces.start)
        limits = np.stack([spaces.center, spaces.radius, spaces.low, spaces.high])
        self._limits = (
            tuple(env.tensor(limits.astype(spaces.action.dtype))) if spaces.floats else ()
        )

    def reset(self, seed: int) -> Any:
        observations, extras, self.under_way = self.env.reset(seed)
        self._ended = self._misplaced = False
        self._has_mask = self._use_masks and infos.mask_key(extras) is not None
        if self._use_masks and not (self._has_mask or self._spaces.mask_leaves):
            infos.warn_of_other_masks(extras, self.env.env, self._spaces)
        return observations | self._mask(extras)

    def step(self, actions: Any, waiting: ndarray | None = None) -> Step:
        try:
            own = self.env.step(self._in_envs_terms(actions.to(self.env.device)))
            mask = self._mask(own.extras)
            self._note_log(own)
        except RecurlError as error:
            raise BadValue(str(error).rstrip(".")) from None
        if self.resets_next_step != self.env.resets_next_step:
            self.resets_next_step, self.corrections = False, self.corrections + 1
        ended = own.terminated | own.truncated
        if self.env.mode is None:
            self._misplaced = ((own.reward != 0) | ended) & self._ended | self._misplaced
            self._ended = ended
        step: Any = (
            own.observations | mask,
            own.reward,
            own.terminated,
            own.truncated,
            self._report(own),
        )
        if self.resets_next_step:
            return Step(*step)
        final: Any = (
            own.final
            and {  # the other envs' rows may hold anything
                name: rows.where(ended.view(-1, *[1] * (rows.ndim - 1)), own.observations[name])
                for name, rows in own.final.items()
            }
            | mask
        )
        return Step(*step)._replace(restarted=ended, final=final)  # type: ignore[arg-type]

    def synchronize(self) -> Totals:
        if self.env.mode is None and np.any(to_numpy(self._misplaced)):
            raise api_checks.undeclared_reset()
        given, self._numeric_masks = self._numeric_masks, []
        if given:
            for mask in to_numpy(loaded_torch().stack(given)):
                masks.of_batch(mask, self._spaces, self.size)
        totals = {}
        for key, means in self._means.items():
            parts = [x for x in means if x.is_cpu], [x for x in means if not x.is_cpu]
            found = np.array(
                [x for part in parts if part for x in loaded_torch().stack(part).tolist()]
            )
            totals[key] = float(np.nansum(found)), int(np.count_nonzero(~np.isnan(found)))
        self._means.clear()
        return totals

    def close(self) -> None:
        self.env.close()

    def _in_envs_terms(self, action: "Tensor") -> "Tensor":
        """`Spaces.to_env` in tensors."""
        if not self._limits:
            return (action + self._start).to(self._dtype)
        center, radius, low, high = self._limits
        return (center + radius * action).clamp(low, high).to(self._dtype)

    def _mask(self, extras: Mapping[str, Any]) -> dict[str, "Tensor"]:
        key = infos.mask_key(extras) if self._use_masks else None
        if key and not self._has_mask:
            raise infos.late_mask()
        if not self._has_mask:
            return {}
        shape = self.size, self._spaces.flags_under()
        mask = checked(f"extras[{key or 'action_mask'!r}]", extras.get(key or "action_mask"))
        if mask.shape[:1] != shape[:1] or mask[0].numel() != shape[1]:
            raise RecurlError(f"extras[{key!r}] must have shape {shape}, not {tuple(mask.shape)}.")
        mask = mask.detach().reshape(shape).to(self.env.device, copy=True)
        if mask.dtype is not loaded_torch().bool:
            self._numeric_masks.append(mask)
        return {"action_mask": mask != 0}

    def _report(self, step: TensorStep) -> "Tensor | None":
        """`infos.report` without the logged keys, of which only the means are kept."""
        episode = step.extras.get("episode")
        own = episode.get("r") if isinstance(episode, Mapping) else None
        parts = step.success, own if is_tensor(own) and own.shape == (self.size,) else None  # type: ignore[union-attr]
        if all(part is None for part in parts):
            return None
        none = step.reward.new_full([self.size], np.nan)
        return loaded_torch().stack([none if x is None else x.to(none) for x in parts], 1)

    def _note_log(self, step: TensorStep) -> None:
        named = {key: step.extras[key] for key in self._log_info if key in step.extras}
        for key, value in (step.log | named).items():
            try:
                self._means[key].append(loaded_torch().as_tensor(value).detach().float().mean())
            except (TypeError, ValueError, RuntimeError):
                if key in self._log_info:
                    problem = f"extras[{key!r}] must be numbers for log_info, not {value!r:.80}."
                    raise RecurlError(problem) from None
