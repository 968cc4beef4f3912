"""The source that steps envs. `_advance` defines a step; `compiled.py` is held to it by tests."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from recurl.cores.base import State, shapes, to_device
from recurl.envs.adapters.tensor.values import to_numpy
from recurl.envs.checks import ValueChecker, check_finite, check_observed_mask, read_mask
from recurl.envs.leaves import Arrays
from recurl.envs.spaces import Spaces
from recurl.envs.vector.base import EnvBatch, Step
from recurl.errors import BadValue, RecurlError
from recurl.experience import compiled
from recurl.experience.boundaries import Boundaries, Position, boundaries
from recurl.experience.buffer import RolloutBuffer, Row
from recurl.experience.episode_stats import EpisodeStats, outcome_of, over_time
from recurl.experience.source import Episode, Source, Totals
from recurl.experience.stepping import InArrays, InTensors
from recurl.experience.trajectory import Trajectory
from recurl.policy.policy import Policy
from recurl.stateful import CannotRestore

logger = logging.getLogger("recurl")


class Transition(NamedTuple):
    """One step of all columns."""

    before: Position
    action: ndarray
    step: Step
    flags: Boundaries
    after: Position


class Collector(Source):
    """Steps a batch of envs with a policy; episodes and memory carry on from call to call."""

    def __init__(
        self,
        envs: EnvBatch,
        spaces: Spaces,
        rng: np.random.Generator,
        log_info: tuple[str, ...] = (),
    ) -> None:
        self.envs, self.spaces = envs, spaces
        self.rng = rng  # seeds the envs
        self.position: Position | None = None
        self.num_agents = len(envs.agent_names) or 1  # the columns that each env takes
        self.num_envs = envs.size // self.num_agents
        self.stats = EpisodeStats(self.num_envs, log_info, envs.agent_names)
        self.steps = 0  # of each env
        self._checker, self._is_restored = ValueChecker(spaces), False

    def collect(self, policy: Policy, length: int, stride: int | None = None) -> Trajectory:
        corrections, steps = self.envs.corrections, length * self.envs.steps_per_action
        with self._stepping(policy, steps) as (loop, now):
            if kernel := compiled.rollout(policy, self.envs, self.spaces, now):
                try:
                    rollout, outcomes, now = kernel.run(steps, stride)
                finally:
                    self.steps += kernel.steps
            else:
                buffer, each = RolloutBuffer(stride), []
                for _ in range(steps):
                    *_, step, flags, now = self._advance(loop, now, buffer)
                    each.append(outcome_of(step, flags))
                rollout = buffer.finish(self._final_row(loop, now.inputs, now.state, now.first))
                outcomes = over_time(each)
            if self.envs.has_tensors:
                self._check_afterwards(rollout, steps)
            self.stats.add_totals(self.envs.synchronize())
        if self.envs.corrections != corrections:
            return Collector.collect(self, policy, length, stride)
        self.position = now
        self.stats.add(outcomes)
        return rollout

    def collect_episodes(
        self, policy: Policy, at_least: int, at_most: int, stride: int | None = None
    ) -> Trajectory:
        """No row is there to bootstrap from."""
        if self.envs.has_tensors:
            return super().collect_episodes(policy, at_least, at_most, stride)
        buffer, taken, corrections = (
            RolloutBuffer(stride),
            np.zeros(self.num_envs),
            self.envs.corrections,
        )
        self.position, waiting = None, np.zeros(self.envs.size, bool)
        with self._stepping(policy, 0) as (loop, now):
            while not waiting.all():
                *_, step, flags, now = self._advance(loop, now, buffer, waiting)
                if self.envs.corrections != corrections:
                    return self.collect_episodes(policy, at_least, at_most, stride)
                for episode in self.stats.add(over_time([outcome_of(step, flags)])):
                    taken[episode.env] += episode.length
                waiting = (taken >= at_least * self.envs.steps_per_action).repeat(self.num_agents)
                if self.stats.lengths.max() > at_most:
                    raise RecurlError(
                        f"An episode has not ended after {at_most:,} steps. Give the env a time "
                        "limit, raise max_episode_length, or use an algorithm that bootstraps, "
                        "such as PPO."
                    )
            return buffer.finish(self._final_row(loop, now.inputs, now.state, waiting))

    def advance(self, policy: Policy, waiting: ndarray | None = None) -> Transition:
        """One step, outside a rollout, of every env that is not `waiting` [envs]."""
        columns = None if waiting is None else waiting.repeat(self.num_agents)
        with self._stepping(policy, 1) as (loop, now):
            transition = self._advance(loop, now, None, columns)
        self.position = transition.after
        self.stats.add(over_time([outcome_of(transition.step, transition.flags)]))
        return transition

    def backend(self, policy: Policy) -> str:
        if reason := compiled.obstacle(policy, self.envs, self.spaces):
            return f"Python, as {reason}"
        return "compiled" if self.envs.is_compiled else "compiled, between the envs' steps"

    def take_episodes(self) -> list[Episode]:
        return self.stats.take_episodes()

    def take_info(self) -> Totals:
        return self.stats.take_info()

    def restart(self) -> None:
        self.position = None

    def expect_checkpoints(self) -> None:
        self.envs.expect_checkpoints()

    def state_dict(self) -> dict[str, Any] | None:
        if self.position is None:  # the next rollout begins with a seeded reset anyway
            return {"steps": self.steps, "position": None, "envs": None}
        if (envs := self.envs.state_dict()) is None:
            return None
        position = {k: v for k, v in self.position._asdict().items() if v is not None}
        position |= {"reward": self.stats.returns.copy(), "length": self.stats.lengths.astype(int)}
        return {"steps": self.steps, "position": position, "envs": envs}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.steps, self.position = saved["steps"], None
        if saved["position"] is None:
            return
        fields = dict(saved["position"])
        returns, lengths = fields.pop("reward"), fields.pop("length")
        if (len(fields["first"]), len(returns)) != (self.envs.size, self.num_envs):
            raise CannotRestore("their number has changed")
        try:
            self.envs.load_state_dict(saved["envs"], fields["inputs"], returns)
        except CannotRestore:
            raise
        except Exception as error:  # an env that has gone elsewhere may well refuse the old actions
            raise CannotRestore(f"playing their episodes again raised {error!r:.200}") from error
        self.stats.restart(None)
        self.stats.returns[:], self.stats.lengths[:] = returns, lengths
        self.position, self._is_restored = Position(**fields), True

    def close(self) -> None:
        self.envs.close()

    def _advance(
        self,
        loop: InArrays,
        now: Position,
        buffer: RolloutBuffer | None,
        waiting: ndarray | None = None,
    ) -> Transition:
        """Reads the observations, acts, steps the envs, and notes what came of it."""
        outputs, state = loop.read(now.inputs, now.state, now.first)
        action = loop.choose(outputs)
        if now.pending is not None:
            action = np.where(now.pending[:, None], now.action, action)  # type: ignore[arg-type]
        self.steps += 1
        step = loop.send(action, waiting)
        flags, idle = boundaries(now.ended, step, waiting), _either(waiting, step.pending)
        reward = loop.float32(loop.where(flags.valid, step.reward, 0))
        self._check(step.observations, _either(flags.ended, idle), reward)
        previous = self._history(loop, action, reward)

        if buffer is not None:
            row = Row(now.inputs, outputs, now.first, action, reward, *flags[1:3], flags.valid)
            buffer.add(row, now.state, None if idle is None else ~idle)
            if step.restarted is not None:
                # A termination needs no value. In tensors, its row is not worth a wider rollout.
                present = flags.truncated if self.envs.has_tensors else flags.done & step.restarted
                buffer.add(self._row_of_restart(loop, row, step, previous, state), state, present)
        if step.restarted is not None:  # or the last episode's reward would enter the statistics
            previous = self._history(loop, action, loop.where(flags.first, 0, reward))
        after = Position(step.observations | previous, state, flags.first, flags.ended)
        if step.pending is not None:
            after = _held(now, after, step.pending)._replace(pending=step.pending, action=action)
        return Transition(now, action, step, flags, after)

    def _row_of_restart(
        self, loop: InArrays, row: Row, step: Step, previous: Arrays, state: State
    ) -> Row:
        """The final observations. Where the env gave none, those before them stand in."""
        none, action, reward = self._blank
        if step.final is None:
            return Row(row.inputs, row.outputs, none, action, reward, none, none, none)
        self._check(step.final, ~none)
        return self._final_row(loop, step.final | previous, state, none)

    def _final_row(self, loop: InArrays, inputs: Arrays, state: State, first: ndarray) -> Row:
        """For observations that are read but not acted on; the state after them is dropped."""
        none, action, reward = self._blank
        return Row(
            inputs, loop.read(inputs, state, first)[0], first, action, reward, none, none, none
        )

    def _history(self, loop: InArrays, action: ndarray, reward: ndarray) -> Arrays:
        return loop.policy.history.inputs(action, reward, self.spaces.is_unit_box)

    @contextlib.contextmanager
    def _stepping(self, policy: Policy, steps: int) -> Iterator[tuple[InArrays, Position]]:
        """Takes the position away: after an error or Ctrl-C the envs must start anew."""
        position, self.position = self.position, None
        envs, spaces = self.envs, self.spaces
        loop = (
            InTensors(policy, envs, spaces, steps)
            if envs.has_tensors
            else InArrays(policy, envs, spaces)
        )
        if position is None or self._is_restored:
            blank = np.zeros(envs.size, bool), spaces.no_action(envs.size)
            self._blank = loop.own((*blank, np.zeros(envs.size, np.float32)))
            position, self._is_restored = position and self._fitted(position, policy), False
        try:
            yield loop, position or self._start(loop)
        except BadValue as error:
            env, agent = divmod(int(error.index), self.num_agents)
            name = f", {envs.agent_names[agent]}" if envs.agent_names else ""
            raise RecurlError(f"Env {env}{name}, step {self.steps}: {error}.") from None

    def _start(self, loop: InArrays) -> Position:
        observations = loop.own(self.envs.reset(int(self.rng.integers(2**30))))
        none, action, reward = self._blank
        self._check(observations, none)
        self.stats.restart(self.envs.under_way)
        with torch.no_grad():
            state = {k: v.clone() for k, v in loop.policy.initial_state(self.envs.size).items()}
        return Position(observations | self._history(loop, action, reward), state, ~none, none)

    def _fitted(self, restored: Position, policy: Policy) -> Position | None:
        if shapes(restored.state) == shapes(policy.initial_state(self.envs.size)):
            return restored._replace(state=to_device(restored.state, policy.network.device))
        logger.warning("The saved memory does not fit this network, so new episodes start.")
        return None

    def _check(self, observations: Arrays, unused: ndarray, reward: ndarray | None = None) -> None:
        """Nobody acts in the `unused` columns. Tensors are left to `_check_afterwards`."""
        if not isinstance(unused, ndarray):
            return
        if reward is not None:
            check_finite("the reward", reward)
        self._checker.check(observations)
        if (mask := observations.get("action_mask")) is not None:
            observations["action_mask"] = read_mask(mask, self.spaces, unused)
        check_observed_mask(observations, self.spaces, unused)

    def _check_afterwards(self, rollout: Trajectory, steps: int) -> None:
        """The host sees the values only if one is not finite, or the spaces restrict them."""
        spaces, inputs = self.spaces, rollout.inputs
        sums = [rollout.reward.sum(), *(inputs[leaf.name].sum() for leaf in spaces.leaves)]
        has_masks = spaces.mask_leaves or "action_mask" in inputs
        is_restricted = has_masks or any(leaf.dtype.kind == "i" for leaf in spaces.leaves)
        if not is_restricted and torch.stack(sums).isfinite().all():
            return
        flat = rollout.map(lambda value: value.flatten(0, 1))
        # Row t shows the answer to step t, but for the final observations that were put in.
        is_put_in = rollout.truncated.roll(1, 0) & (not self.envs.resets_next_step)
        late = 1
        try:
            check_finite("the reward", to_numpy(flat.reward))
            late = 0
            self._check(to_numpy(flat.inputs), to_numpy(~flat.valid))
        except BadValue as error:
            t, error.index = divmod(int(error.index), self.envs.size)
            self.steps += min(0, t + late - int(is_put_in[:t, error.index].sum()) - steps)
            raise


def _either(some: Any, others: Any) -> Any:
    return others if some is None else some if others is None else some | others


def _held(before: Position, after: Position, pending: ndarray) -> Position:
    """`after`, but for the `pending` columns. Their memory reads an observation only once."""

    def merged(old: Any, new: Any) -> Any:
        if isinstance(old, dict):
            return {name: merged(old[name], part) for name, part in new.items()}
        keeps = pending.reshape(-1, *[1] * (new.ndim - 1))
        if isinstance(new, ndarray):
            return np.where(keeps, old, new)
        return torch.where(torch.from_numpy(keeps).to(new.device), old, new)

    return Position(*map(merged, before[:4], after[:4]))
