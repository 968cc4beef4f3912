"""The source that steps a tensor env. Within a rollout, the host never waits for the device."""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recurl.cores.base import State
from recurl.envs.adapters.tensor import OnHost, TensorEnvs, TensorStep
from recurl.envs.adapters.tensor.values import to_numpy
from recurl.envs.checks import ValueChecker, check_finite, check_observed_mask
from recurl.envs.spaces import Spaces
from recurl.errors import BadValue, RecurlError
from recurl.experience.collector import Collector
from recurl.experience.source import Episode, Source, Totals
from recurl.experience.tensor_recorder import TensorRecorder
from recurl.experience.trajectory import Trajectory
from recurl.networks.distributions import Categorical, Gaussian
from recurl.networks.preprocessing import Tensors
from recurl.ops.network import holding_weights
from recurl.ops.program import is_stock
from recurl.policy.policy import Policy, Sampler

logger = logging.getLogger("recurl")


def on_device(source: Source, log_info: tuple[str, ...]) -> Source:
    """`source`; if it steps a tensor env through the host, one that does not."""
    if type(source) is Collector and isinstance(env := getattr(source.envs, "env", None), OnHost):
        return TensorCollector(env.tensors, source.spaces, source.rng, log_info)
    return source


class _Position(NamedTuple):
    """`Position` in tensors."""

    inputs: Tensors
    state: State
    first: Tensor
    ended: Tensor
    reward: Tensor
    length: Tensor
    is_partial: Tensor  # the episode began before the first rollout, so it is not reported


class TensorCollector(Source):
    """What `Collector` does, in tensors on the policy's device. Values are checked afterwards."""

    def __init__(
        self, envs: TensorEnvs, spaces: Spaces, rng: np.random.Generator, log_info: tuple[str, ...]
    ) -> None:
        self.envs, self.spaces, self.rng = envs, spaces, rng
        self.position: _Position | None = None
        self.steps = 0  # of each env
        self._episodes: list[Episode] = []
        self._figures, self._is_new = _Figures(log_info), True
        self._to_env = _ActionScale(envs)

    @torch.no_grad()
    def collect(self, policy: Policy, length: int, stride: int | None = None) -> Trajectory:
        now, self.position = self.position, None  # after an error the envs must start anew
        now, held = now or self._start(policy), dict[Any, Any]()

        def read(inputs: Tensors, state: State, first: Tensor) -> tuple[Tensors, State]:
            with holding_weights(held):
                return policy(inputs, state, first)

        recorder = TensorRecorder(now.state, now.first, length, stride)
        choose, totals = _chooser(policy, length, self.envs.size), []
        for _ in range(length):
            outputs, state = read(now.inputs, now.state, now.first)
            action = choose(outputs)
            self.steps += 1
            step = self._step(action)
            valid = ~now.ended
            terminated, truncated = step.terminated & valid, step.truncated & valid
            reward, done = torch.where(valid, step.reward, 0), terminated | truncated
            fields = dict(first=now.first, action=action, reward=reward, valid=valid)
            fields |= dict(terminated=terminated, truncated=truncated)
            recorder.add(now.inputs, outputs, fields, now.state)

            first, ended, previous = now.ended, done, self._history(policy, action, reward)
            if not self.envs.resets_next_step:
                final = now.inputs, outputs
                if step.final is not None:
                    inputs = self._finals(step.final, step.observations, truncated) | previous
                    final = inputs, read(inputs, state, torch.zeros_like(done))[0]
                recorder.add_final(*final, state, truncated)
                first, ended = done, now.ended
                previous = self._history(policy, action, torch.where(done, 0, reward))

            sums = now.reward + reward, now.length + valid
            success = torch.full_like(now.length, -1) if step.success is None else step.success
            totals.append((done & ~now.is_partial, *sums, success.to(now.length)))
            carried = (*(torch.where(done, 0, x) for x in sums), now.is_partial & ~done)
            now = _Position(step.observations | previous, state, first, ended, *carried)

        self._check(recorder, now.inputs)
        rollout = recorder.finish(now.inputs, read(now.inputs, now.state, now.first)[0], now.first)
        self._count(*map(torch.stack, zip(*totals, strict=True)))
        self.position = now
        return rollout

    def take_episodes(self) -> list[Episode]:
        episodes, self._episodes = self._episodes, []
        return episodes

    def take_info(self) -> Totals:
        return self._figures.take()

    def restart(self) -> None:
        self.position = None

    def state_dict(self) -> dict[str, Any] | None:
        """A simulator cannot be brought back, except to before its first step."""
        return {"steps": 0, "position": None, "envs": None} if self._is_new else None

    def load_state_dict(self, saved: dict[str, Any] | None, policy: Policy) -> bool:
        return saved is not None

    def close(self) -> None:
        self.envs.close()

    def _start(self, policy: Policy) -> _Position:
        """Episodes that the user has staggered before training are left as they are."""
        envs, seed = self.envs, int(self.rng.integers(2**30))
        self._device = device = policy.network.device
        partial, self._is_new = envs.under_way() if self._is_new else None, False
        observations = self._moved(envs.reset(seed) if partial is None else envs.current())
        none = torch.zeros(envs.size, dtype=torch.bool, device=device)
        action = torch.as_tensor(self.spaces.no_action(envs.size), device=device)
        inputs = observations | self._history(policy, action, none.float())
        state = {name: value.clone() for name, value in policy.initial_state(envs.size).items()}
        partial = none if partial is None else partial.to(device)
        return _Position(inputs, state, ~none, none, none.float(), none.long(), partial)

    def _step(self, action: Tensor) -> TensorStep:
        try:
            step = self.envs.step(self._to_env(action.to(self.envs.device)))
        except RecurlError as error:
            raise RecurlError(f"Step {self.steps}: {error}") from None
        self._figures.add(step)
        return TensorStep._make([*map(self._moved, step[:6]), *step[6:]])

    def _moved(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: part.to(self._device) for name, part in value.items()}
        return None if value is None else value.to(self._device)

    def _history(self, policy: Policy, action: Tensor, reward: Tensor) -> Tensors:
        return policy.history.inputs(action, reward, self.spaces.is_unit_box)

    def _finals(self, final: Tensors, current: Tensors, truncated: Tensor) -> Tensors:
        """The other envs' rows of a final observation may hold anything."""
        return {
            name: torch.where(truncated.view(-1, *[1] * (rows.ndim - 1)), rows, current[name])
            for name, rows in final.items()
        }

    def _check(self, recorder: TensorRecorder, last: Tensors) -> None:
        """The host sees the values only if one is not finite, or the spaces restrict them."""
        spaces, rewards = self.spaces, [row["reward"] for row in recorder.fields]
        given = [*recorder.inputs, last]
        finals = [x for x, y in zip(recorder.final_inputs, given, strict=False) if x is not y]
        sums = [rows[leaf.name].sum() for rows in given + finals for leaf in spaces.leaves]
        is_restricted = spaces.mask_leaves or any(x.dtype.kind == "i" for x in spaces.leaves)
        if not is_restricted and torch.stack([*sums, *map(torch.sum, rewards)]).isfinite().all():
            return
        checker, is_late = ValueChecker(spaces), self.envs.resets_next_step
        for t, inputs in enumerate(map(to_numpy, given)):
            try:
                checker.check(inputs)
                check_observed_mask(inputs, spaces, np.full(self.envs.size, is_late))
                if t:
                    check_finite("the reward", to_numpy(rewards[t - 1]))
                if t and not is_late:
                    checker.check(to_numpy(recorder.final_inputs[t - 1]))
            except BadValue as error:
                step = self.steps - len(rewards) + t
                raise RecurlError(f"Env {error.index}, step {step}: {error}.") from None

    def _count(self, done: Tensor, reward: Tensor, length: Tensor, success: Tensor) -> None:
        """From the running totals [T, B], the episodes that have ended, in the order of time."""
        t, env = done.nonzero(as_tuple=True)
        flags = [None if flag < 0 else bool(flag) for flag in success[t, env].tolist()]
        columns = (x.tolist() for x in (env, reward[t, env], length[t, env]))
        self._episodes += map(Episode, *columns, flags)


def _chooser(policy: Policy, length: int, size: int) -> Callable[[Tensors], Tensor]:
    """The heads' outputs -> actions [B, K]. A rollout's noise goes to the device at once."""
    sampler, device = policy.chooser, policy.network.device
    if (
        isinstance(sampler, Sampler)
        and type(distribution := sampler.distribution) in (Categorical, Gaussian)
        and is_stock(distribution, "sample")
        and is_stock(sampler, "__call__")
        and is_stock(policy, "choose")
    ):
        noise = torch.from_numpy(distribution.noise(sampler.rng, length, size))
        rows = iter(noise.float().to(device))
        return lambda outputs: distribution.draw(outputs["action"], next(rows))
    return lambda outputs: torch.as_tensor(policy.choose(to_numpy(outputs)), device=device)


class _ActionScale:
    """`Spaces.to_env` in tensors."""

    def __init__(self, envs: TensorEnvs) -> None:
        spaces, self._shape = envs.spaces, (envs.size, *envs.spaces.parts[0].leaf.shape)
        self._dtype = envs.tensor(np.empty(0, spaces.action.dtype)).dtype
        self._start = envs.tensor(spaces.start)
        limits = np.stack([spaces.center, spaces.radius, spaces.low, spaces.high])
        self._limits = envs.tensor(limits.astype(spaces.action.dtype)) if spaces.floats else None

    def __call__(self, action: Tensor) -> Tensor:
        if self._limits is None:
            return (action + self._start).to(self._dtype).reshape(self._shape)
        center, radius, low, high = self._limits
        return (center + radius * action).clamp(low, high).to(self._dtype).reshape(self._shape)


class _Figures:
    """Each step's mean of what the env logs, and of the extras that `log_info` names."""

    def __init__(self, keys: tuple[str, ...]) -> None:
        self._keys, self._unseen = keys, set(keys)
        self._means: defaultdict[str, list[Tensor]] = defaultdict(list)

    def add(self, step: TensorStep) -> None:
        named = {key: step.extras[key] for key in self._keys if key in step.extras}
        for key, value in (step.log | named).items():
            try:
                self._means[key].append(torch.as_tensor(value).detach().float().mean())
            except (TypeError, ValueError, RuntimeError):
                if key in self._keys:
                    problem = f"extras[{key!r}] must be numbers for log_info, not {value!r:.80}."
                    raise RecurlError(problem) from None

    def take(self) -> Totals:
        totals = {}
        for key, means in self._means.items():
            parts = [x for x in means if x.is_cpu], [x for x in means if not x.is_cpu]
            found = np.array([x for part in parts if part for x in torch.stack(part).tolist()])
            totals[key] = float(np.nansum(found)), int(np.count_nonzero(~np.isnan(found)))
        self._means.clear()
        for key in sorted(self._unseen - totals.keys()):
            logger.warning("log_info has %r, but the extras have not had it so far.", key)
        self._unseen.clear()
        return totals
