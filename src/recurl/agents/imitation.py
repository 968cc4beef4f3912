"""What learning from demonstrations takes: data or a teacher in place of rewards."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from recurl.agents import references
from recurl.agents.base import Agent
from recurl.agents.metrics import Metrics
from recurl.agents.validation import Validation
from recurl.envs.factory import EnvLike
from recurl.envs.minari import open_dataset
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError
from recurl.experience.demonstrations import Demonstrations
from recurl.experience.labelled import Labelled
from recurl.experience.playback import Playback
from recurl.experience.source import Source
from recurl.experience.teachers import FunctionTeacher, PolicyTeacher, Teacher
from recurl.experience.trajectory import Trajectory
from recurl.policy.acting import Actor
from recurl.policy.policy import Policy
from recurl.settings import BCSettings
from recurl.settings.fields import Recorded, Rule, convert

logger = logging.getLogger("recurl")


class Imitator(Agent):
    """Its rollouts have the extra "label" [T, B, K]: the action to imitate at each valid row."""

    settings_class = BCSettings
    settings: BCSettings

    def __init__(
        self, env: EnvLike | Spaces | None = None, *stray: object, **settings: Any
    ) -> None:
        if stray:
            name = type(self).__name__
            raise TypeError(f"{name} takes the env, and then keywords: {name}(env, data=episodes).")
        name, lesson = _lesson(settings)
        is_recorded = isinstance(lesson, Recorded)
        if not is_recorded:
            lesson = _opened(name, lesson)
        if "rollout_length" not in settings:  # or it would cut a longer bptt_length short
            length = convert("bptt_length", settings.get("bptt_length"), int | None, Rule()) or 0
            settings |= {"rollout_length": length} if length > BCSettings.rollout_length else {}
        super().__init__(_spaces_of(lesson) if env is None else env, **settings)
        self._validation: Validation | None = None
        self._lesson = _Shared({})
        self.validation_loss = 0.0
        if is_recorded and self.collector is None:
            return
        try:
            self._take(name, _opened(name, lesson) if is_recorded else lesson)
        except RecurlError as error:
            if not is_recorded:
                raise
            self.collector = _Unavailable(self.collector, str(error))  # it can still play

    @property
    def stride(self) -> int | None:
        length = self.settings.bptt_length
        return length if length and length < self.settings.rollout_length else None

    @property
    def batch_rows(self) -> int:
        settings = self.settings
        columns = settings.batch_size if settings.data else settings.num_envs
        return columns * settings.rollout_length // settings.minibatches

    def updates(
        self, steps: int, *, stop_at_return: float | None = None, since: int | None = None
    ) -> Iterator[Metrics]:
        if stop_at_return is not None and self.settings.data:
            raise RecurlError(
                "On data the agent plays no episode, so stop_at_return cannot be reached. "
                "Stop from a callback, or keep the best agent of a run with eval_every."
            )
        return super().updates(steps, stop_at_return=stop_at_return, since=since)

    def _references(self) -> dict[str, Any]:
        return dict(self._lesson)

    def _take(self, name: str, lesson: Any) -> None:
        if name == "data":
            lesson = self._take_data(lesson)
        elif self.collector is None:
            raise RecurlError("A student acts while it learns from a teacher, so it needs an env.")
        else:
            self.collector = Labelled(self.collector, self._teacher(lesson), self.spaces)
        self._lesson = _Shared({name: lesson})

    def _take_data(self, data: Any) -> Demonstrations:
        settings, spaces, history = self.settings, self.actor_spaces, self.policy().history
        if settings.trial_episodes > 1:
            raise RecurlError("Data does not say which episodes form a trial. Use a teacher.")
        if not isinstance(data, Demonstrations):
            data = Demonstrations(data, spaces, settings.prev_reward)
        order = np.random.default_rng([settings.seed or 0, 3]).permutation(len(data))
        count = min(int(settings.validation_share * len(data) + 0.5), len(data) - 1)
        held_out, episodes = order[:count], np.sort(order[count:])
        logger.info("Data: %d episodes to learn from, and %d to validate on.", len(episodes), count)
        self._validation = Validation(data, held_out) if count else None
        if not settings.warm_start:
            # Once, on all the data: a warm start goes on with these very statistics.
            rows = np.concatenate([data.starts[i] + np.arange(data.lengths[i]) for i in episodes])
            for part in np.array_split(rows, -(-len(rows) // 2048)):
                inputs = data.inputs(part[None], history)
                tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
                self.preprocessor.update(tensors, torch.ones(1, len(part), dtype=torch.bool))
        self.preprocessor.hold(spaces)
        idle, size = self.collector, settings.batch_size
        self.collector = Playback(data, episodes, size, spaces, self.rng, idle)
        return data

    def _teacher(self, teacher: Any) -> Teacher:
        owner = getattr(teacher, "__self__", teacher)  # as in teacher=agent.predict
        if isinstance(owner, Agent):
            policy = owner.test_policy(True, self.rng)
        elif isinstance(owner, Actor):
            policy = owner._policy
        else:
            return FunctionTeacher(teacher, self.spaces, self.settings.teacher_input)
        if (trials := policy.history.trial_episodes) != self.settings.trial_episodes:
            raise RecurlError(f"The student needs the teacher's trial_episodes={trials}.")
        return PolicyTeacher(policy, self.spaces, self.settings.teacher_input)

    def train_step(self, rollout: Trajectory, holds_weights: bool = False) -> Metrics:
        before, metrics = self.steps, super().train_step(rollout, holds_weights)
        if self._validation is None:
            return metrics
        if self._validation.is_due(before, self.steps):
            self.validation_loss = self._validation.loss(self)
        return metrics | {"validation_loss": self.validation_loss}


class _Shared(dict[str, Any]):
    """A copy of the agent refers to the same data or teacher."""

    def __deepcopy__(self, memo: object) -> "_Shared":
        return self


class _Unavailable(Source):
    """Stands in for the data or the teacher of a loaded agent, until training asks for them."""

    def __init__(self, idle: Source | None, reason: str) -> None:
        self._idle, self._reason = idle, reason

    def collect(self, policy: Policy, length: int, stride: int | None = None) -> Trajectory:
        raise RecurlError(self._reason)

    def state_dict(self) -> dict[str, Any] | None:
        raise RecurlError(self._reason)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        raise RecurlError(self._reason)

    def close(self) -> None:
        if self._idle:
            self._idle.close()


def _lesson(keywords: dict[str, Any]) -> tuple[str, Any]:
    """Which of `data` and `teacher` to learn from. A new one replaces a saved agent's other."""
    found = {k: v for k in ("data", "teacher") if (v := references.given(keywords, k)) is not None}
    new = {name: value for name, value in found.items() if not isinstance(value, Recorded)}
    if len(new or found) != 1:
        raise RecurlError(
            "BC learns from one of data= and teacher=. For both, learn from the data first, and "
            "then pass that agent as warm_start."
            if found
            else "BC needs something to imitate: pass data=episodes, or teacher=agent."
        )
    ((name, lesson),) = (new or found).items()
    keywords["teacher" if name == "data" else "data"] = None
    return name, lesson


def _opened(name: str, lesson: Any) -> Any:
    references.check_not_a_label(name, lesson)
    if not isinstance(lesson, str):
        return lesson
    return open_dataset(lesson) if name == "data" else references.agent_at(name, lesson)


def _spaces_of(lesson: Any) -> Spaces:
    if not hasattr(lesson, "iterate_episodes"):
        raise RecurlError("Pass the env, for its spaces. Only a Minari data set has its own.")
    return Spaces.of(lesson)
