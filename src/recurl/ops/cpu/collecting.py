"""Allocates a rollout's arrays, and describes them to the kernels of `rollout`."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from numpy import ndarray

from recurl.envs.leaves import codes
from recurl.envs.spaces import Spaces
from recurl.envs.vector.base import Native
from recurl.ops.cpu import features, network, rollout, tuning
from recurl.ops.cpu.features import as_bytes
from recurl.ops.cpu.threads import share_out
from recurl.ops.rollout import DTYPE_CODES, FrozenPolicy
from recurl.ops.state import State

_WIDEST_SHARD = 64
_WORK_PER_THREAD = 400_000  # multiply-adds in a call
_WORK_BESIDE_WORKERS = (
    50_000_000  # after a call a thread spins for milliseconds, on a worker's core
)


class Collecting:
    """A rollout of `length` steps that begins at the collector's `position`.

    `arrays` are [length + 1, B, ...], by the fields of the collector's `Row`.
    """

    def __init__(
        self,
        policy: FrozenPolicy,
        spaces: Spaces,
        envs: Native,
        position: Any,
        noise: ndarray,
        stride: int | None,
        shares_cores: bool,
    ) -> None:
        length, B = noise.shape[:2]
        stride = stride or length
        self._policy, self._spaces, self._envs, self._shape = policy, spaces, envs, (length + 1, B)
        self.arrays: dict[str, Any] = {"inputs": {}, "outputs": {}}
        for name, array in position.inputs.items():
            self._rows("inputs", name, array.dtype, *array.shape[1:])[0] = array
        self._rows("first", "", bool)[0] = position.first
        self.exact_reward, self.success = (np.empty(self._shape, t) for t in (float, np.int8))
        self.ended, self.failed = position.ended.copy(), np.zeros(B, np.int64)
        self.state: State = {
            k: v.clone(memory_format=torch.contiguous_format) for k, v in position.state.items()
        }
        self.stored = {
            k: v.new_empty(-(-length // stride), *v.shape) for k, v in self.state.items()
        }
        job, glance = self._jobs(
            length if envs.entry else 1, _WORK_BESIDE_WORKERS if shares_cores else _WORK_PER_THREAD
        )
        self._groups, self._record = job.groups, rollout.Rollout.of(job=job, glance=glance)
        record, answers = self._record, self._answers()
        inputs = self.arrays["inputs"]
        reading, actions = (
            features.reading(job, policy.frozen.features, inputs),
            self._actions(noise),
        )
        if name := policy.frozen.selected:
            selected = reading.owners[list(policy.frozen.features).index(name)]
            actions.set(selected=selected, most=inputs[name].shape[2])
        kept = [
            (v.data_ptr(), self.stored[k].data_ptr(), v[0].numel()) for k, v in self.state.items()
        ]
        record.set(envs=B, length=length, stride=stride, reading=reading, actions=actions)
        record.set(answers=answers, answer_count=len(answers), ended=self.ended, failed=self.failed)
        record.set(kept=rollout.Kept.array(kept), kept_count=len(kept))
        record.set(exact_reward=self.exact_reward, success=self.success)
        record.set(step_envs=envs.entry, envs_data=envs.data, success_answer=envs.success)
        record.set(valid=self._rows("valid", "", bool))
        record.set(previous_reward=inputs.get("prev_reward"))
        for name, dtype in ("reward", np.float32), ("terminated", bool), ("truncated", bool):
            record.set(**{name: self._rows(name, "", dtype), f"{name}_answer": getattr(envs, name)})

    def advance(self, start: int, stop: int) -> bool:
        """Fills the rows `start:stop`, from the envs' answers. If false, see `failed`."""
        self._record.start, self._record.stop = start, stop
        share_out(rollout.advance, self._record, self._groups)
        return not np.count_nonzero(self.failed)

    def _rows(self, field: str, name: str, dtype: Any, *shape: int) -> ndarray:
        """The last row holds no step, and stays 0."""
        array = np.empty((*self._shape, *shape), dtype)
        (self.arrays[field] if name else self.arrays)[name or field] = array
        array[-1] = 0
        return array

    def _answers(self) -> Any:
        spaces, self._owners = {leaf.name: leaf.space for leaf in self._spaces.leaves}, []
        for name in self._envs.observations.keys() - {"action_mask"}:
            rows, answer = self.arrays["inputs"][name], self._envs.observations[name]
            assert (answer.dtype, answer.shape) == (rows.dtype, rows.shape[1:])
            record = rollout.Answer.of(answer=as_bytes(answer), rows=as_bytes(rows))
            record.set(dtype=DTYPE_CODES[rows.dtype], size=answer[0].size, bytes=answer[0].nbytes)
            if rows.dtype.kind == "f":
                largest = np.full(record.size, np.finfo(float).max)
                record.set(low=-largest, high=largest)
            elif name in spaces and not isinstance(space := spaces[name], Box):
                counts, start = codes(space)
                record.set(low=start.astype(float), high=(start + counts - 1).astype(float))
            self._owners.append(record)
        return rollout.Answer.array(self._owners)

    def _actions(self, noise: ndarray) -> Any:
        spaces, sampling, for_env = self._spaces, self._policy.sampling, self._envs.actions
        entries, parameters = spaces.action_size, self.arrays["outputs"]["action"]
        if isinstance(space := spaces.action, Box):
            kind, to_env = (
                "numbers",
                [spaces.center, spaces.radius, space.low.ravel(), space.high.ravel()],
            )
        else:
            kind, to_env = "choices", [spaces.start, *np.full((entries, 3), [1, -np.inf, np.inf]).T]
        record = rollout.Actions.of(kind=sampling.kind, entries=entries, counts=spaces.choices)
        record.set(parameters=parameters, size=parameters.shape[-1])
        record.set(noise=noise.astype(float, copy=False), noise_size=noise.shape[-1])
        record.set(
            spread=np.resize(np.array(sampling.spread, float), max(entries, len(for_env), 2))
        )
        record.set(for_env=as_bytes(for_env), dtype=DTYPE_CODES[for_env.dtype])
        record.set(to_env=np.stack(to_env, 1).astype(float))
        record.set(masks=self.arrays["inputs"].get("action_mask"))
        record.set(mask_answer=self._envs.observations.get("action_mask"))
        record.set(**{kind: self._rows("action", "", spaces.no_action(0).dtype, entries)})
        record.set(**{f"previous_{kind}": self.arrays["inputs"].get("prev_action")})
        return record

    def _jobs(self, steps_per_call: int, least_work: int) -> list[Any]:
        compiled, B = self._policy.frozen.network, self._shape[1]
        layout, first = compiled.layout, self.arrays["first"]
        state = [self.state[name] for name in layout.states]
        initial = [self._policy.frozen.initial[name].contiguous() for name in layout.states]
        x = network.floats(1, B, sum(part.width for part in self._policy.frozen.features.values()))
        network.check(layout, x, [*state, *initial], torch.from_numpy(first[:1]))
        heads = [
            torch.from_numpy(self._rows("outputs", k, np.float32, n))
            for k, n in layout.outputs.items()
        ]
        # Acting treats rows apart, so here the division may follow the number of threads.
        work = steps_per_call * B * layout.work
        groups = max(1, min(tuning.thread_count(), work // least_work, B // 2))
        division = min(_WIDEST_SHARD, -(-B // groups)), groups
        jobs = [network.new_job(layout, 1, B, 1, division) for _ in range(2)]
        slots, scratch = (
            network.floats(groups, n) for n in (jobs[0].slots_size, jobs[0].scratch_size)
        )
        for job, after in zip(
            jobs, (state, [torch.empty_like(part) for part in state]), strict=True
        ):
            job.set(values=[*compiled.weights, None, *state, *initial, *after, *heads])
            job.set(slots=slots, scratch=scratch, first=first, packed=compiled.packed())
        return jobs
