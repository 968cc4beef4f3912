"""The source that steps envs."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from recurl.cores.base import State, shapes, to_device
from recurl.envs.checks import ValueChecker, check_finite, check_observed_mask, read_mask
from recurl.envs.spaces import Arrays, Spaces
from recurl.envs.vector.action_log import journaled
from recurl.envs.vector.base import EnvBatch, Step
from recurl.errors import BadValue, RecurlError
from recurl.experience.figures import Figures
from recurl.experience.fused import FusedRollout
from recurl.experience.position import Position
from recurl.experience.recorder import Recorder, Row
from recurl.experience.source import Episode, Source, Totals
from recurl.experience.trajectory import Trajectory
from recurl.ops import rollout as compiled
from recurl.ops.program import is_stock
from recurl.policy.policy import Policy

logger = logging.getLogger("recurl")


class Collector(Source):
    """Steps a batch of envs with a policy; episodes and memory carry on from call to call."""

    seats = 1  # columns that each env takes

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
        self._episodes: list[Episode] = []
        self._figures = Figures(log_info, envs.size)
        self.steps = 0  # of each env
        self._checker = ValueChecker(spaces)
        self._none = np.zeros(envs.size, bool)

    def collect(self, policy: Policy, length: int, stride: int | None = None) -> Trajectory:
        if rollout := self._collect_fused(policy, length, stride):
            return rollout
        recorder = Recorder(self.envs.size, length + 1, stride)
        for _ in range(length):
            position = self.advance(policy, recorder)
        last = self._glance(policy, position.inputs, position.state, position.first)
        return recorder.finish(last)

    def collect_episodes(
        self, policy: Policy, at_least: int, at_most: int, stride: int | None = None
    ) -> Trajectory:
        """No row is there to bootstrap from."""
        recorder = Recorder(self.envs.size, 2 * at_least, stride)
        waiting, taken, self.position = self._none, np.zeros(self.num_envs, int), None
        counted = len(self._episodes)
        while not waiting.all():
            position = self.advance(policy, recorder, waiting)
            for episode in self._episodes[counted:]:
                taken[episode.env] += episode.length
            waiting, counted = (taken >= at_least).repeat(self.seats), len(self._episodes)
            if self.running(position)[1].max() > at_most:
                raise RecurlError(
                    f"An episode has not ended after {at_most:,} steps. Give the env a time limit, "
                    "raise max_episode_length, or use an algorithm that bootstraps, such as PPO."
                )
        self.position = None
        return recorder.finish(self._glance(policy, position.inputs, position.state, waiting))

    def advance(
        self, policy: Policy, recorder: Recorder | None = None, waiting: ndarray | None = None
    ) -> Position:
        """One step of every column that is not `waiting`."""
        with self._stepping(policy) as position:
            self.position = self._advance(position, policy, recorder, waiting)
        return self.position

    @property
    def num_envs(self) -> int:
        return self.envs.size // self.seats

    def running(self, position: Position) -> tuple[ndarray, ndarray]:
        """The return and the length so far of each env's episode."""
        return position.reward, position.length

    def take_episodes(self) -> list[Episode]:
        episodes, self._episodes = self._episodes, []
        return episodes

    def take_info(self) -> Totals:
        return self._figures.take()

    def restart(self) -> None:
        self.position = None

    def expect_checkpoints(self) -> None:
        if self.position is None:
            self.envs = journaled(self.envs, self.spaces)

    def state_dict(self) -> dict[str, Any] | None:
        if self.position is None:  # the next rollout begins with a seeded reset anyway
            return {"steps": self.steps, "position": None, "envs": None}
        if not hasattr(self.envs, "state_dict") or (envs := self.envs.state_dict()) is None:
            return None
        return {"steps": self.steps, "position": self.position._asdict(), "envs": envs}

    def load_state_dict(self, saved: dict[str, Any] | None, policy: Policy) -> bool:
        if saved is None:
            return False
        self.steps = saved["steps"]
        if saved["position"] is None:
            return True
        position = Position(**saved["position"])
        fits = shapes(position.state) == shapes(policy.initial_state(self.envs.size))
        if not (fits and hasattr(self.envs, "replay") and len(position.first) == self.envs.size):
            return False
        try:
            if not self.envs.replay(saved["envs"], position.inputs, position.reward):
                return False
        except Exception as error:  # an env that has gone elsewhere may well refuse the old actions
            logger.debug("Replaying the episodes failed: %r", error)
            return False
        self.position = position._replace(state=to_device(position.state, policy.network.device))
        return True

    def close(self) -> None:
        self.envs.close()

    @contextlib.contextmanager
    def _stepping(self, policy: Policy) -> Iterator[Position]:
        """Takes the position away: after an error or Ctrl-C the envs must start anew."""
        position, self.position = self.position, None
        try:
            yield position or self._start(policy)
        except BadValue as error:
            raise RecurlError(f"{self._name(error.index)}, step {self.steps}: {error}.") from None

    def _name(self, column: int) -> str:
        return f"Env {column}"

    def _add_episodes(self, episodes: list[Episode]) -> None:
        self._episodes += episodes

    def _collect_fused(self, policy: Policy, length: int, stride: int | None) -> Trajectory | None:
        is_usual = self.envs.resets_next_step and is_stock(self, "advance")
        if not (is_usual and (frozen := policy.frozen(self.envs.size))):
            return None
        with self._stepping(policy) as position:
            if not compiled.accepts(frozen, self.spaces, position.inputs):
                self.position = position
                return None
            fused = FusedRollout(frozen, self.envs, self.spaces, position, length, stride)
            try:
                rollout = fused.run(self._figures)
            finally:
                self.steps += fused.steps
        self.position = fused.position()
        self._add_episodes(fused.episodes())
        return rollout

    def _start(self, policy: Policy) -> Position:
        size = self.envs.size
        observations = self.envs.reset(int(self.rng.integers(2**30)))
        self._check(observations, self._none)
        self._figures.restart()
        inputs = observations | self._history(policy, self.spaces.no_action(size), np.zeros(size))
        with torch.no_grad():
            state = {name: value.clone() for name, value in policy.initial_state(size).items()}
        return Position(inputs, state, ~self._none, self._none, np.zeros(size), np.zeros(size, int))

    def _advance(
        self, now: Position, policy: Policy, recorder: Recorder | None, waiting: ndarray | None
    ) -> Position:
        outputs, state = policy.read(now.inputs, now.state, now.first)
        action = policy.choose(outputs)
        self.steps += 1
        step = self.envs.step(self.spaces.packed(action), waiting)
        if step.absent is not None:
            now = now._replace(ended=now.ended | step.absent)

        valid = ~now.ended if waiting is None else ~(now.ended | waiting)
        terminated, truncated = step.terminated & valid, step.truncated & valid
        reward, done = np.where(valid, step.reward, 0), terminated | truncated
        first, ended = (now.ended, done) if self.envs.resets_next_step else (done, self._none)
        check_finite("the reward", reward32 := reward.astype(np.float32))
        self._check(step.observations, ended if waiting is None else ended | waiting)
        previous = self._history(policy, action, reward)

        if recorder is not None:
            row = Row(
                now.inputs, outputs, now.first, action, reward32, terminated, truncated, valid
            )
            recorder.add(row, now.state, None if waiting is None else ~waiting)
            if step.final is not None:
                self._check(step.final, ~self._none)
                recorder.add(
                    self._glance(policy, step.final | previous, state, self._none), state, done
                )

        totals = self._count(step, valid, done, now.reward + reward, now.length + valid)
        if step.final is not None:  # or the last episode's reward would enter the statistics
            previous = self._history(policy, action, np.where(done, 0, reward))
        return Position(step.observations | previous, state, first, ended, *totals)

    def _glance(self, policy: Policy, inputs: Arrays, state: State, first: ndarray) -> Row:
        """A row for observations that are read but not acted on; the state after it is dropped."""
        outputs, _ = policy.read(inputs, state, first)
        size, none = self.envs.size, self._none
        action, reward = self.spaces.no_action(size), np.zeros(size, np.float32)
        return Row(inputs, outputs, first, action, reward, none, none, none)

    def _history(self, policy: Policy, action: ndarray, reward: ndarray) -> Arrays:
        return policy.history.inputs(action, reward.astype(np.float32), self.spaces.is_unit_box)

    def _check(self, observations: Arrays, unused: ndarray) -> None:
        self._checker.check(observations)
        if "action_mask" in observations:
            observations["action_mask"] = read_mask(
                observations["action_mask"], self.spaces, unused
            )
        check_observed_mask(observations, self.spaces, unused)

    def _count(
        self, step: Step, valid: ndarray, done: ndarray, reward: ndarray, length: ndarray
    ) -> tuple[ndarray, ndarray]:
        own = self._figures.add(step, valid) if step.has_figures else {}
        episodes = []
        for env in done.nonzero()[0].tolist():
            episode = Episode(env, float(reward[env]), int(length[env]), step.success.get(env))
            episodes.append(episode._replace(**own[env]) if own else episode)
            reward[env] = length[env] = 0
        self._add_episodes(episodes)
        return reward, length
