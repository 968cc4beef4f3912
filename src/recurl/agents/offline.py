"""What learning from logged episodes takes: the data in place of envs, and a held-out part."""

import logging
import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch

from recurl.agents import references
from recurl.agents.base import Agent
from recurl.agents.metrics import Metrics
from recurl.envs.factory import EnvLike
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError
from recurl.experience.offline.dataset import Dataset
from recurl.experience.offline.playback import Playback
from recurl.experience.offline.table import ColumnNames, Table
from recurl.experience.offline.validation import Validation
from recurl.experience.source import Source, SourceWrapper
from recurl.experience.trajectory import Trajectory
from recurl.policy.policy import Policy
from recurl.settings import OfflineSettings
from recurl.settings.fields import Recorded, Rule, convert

logger = logging.getLogger("recurl")

_STD_RATE = 10  # times the learning rate: log std has far to go, and no layers to help it


class Offline(Agent):
    """Its rollouts are logged episodes, which the policy reads with its memory as it would on envs.

    They have `Playback`'s extras. `env` gives only the spaces, and may be left out if the data
    has its own.
    """

    settings_class: ClassVar[type[OfflineSettings]] = OfflineSettings
    settings: OfflineSettings
    learns_values: ClassVar[bool] = False

    def __init__(
        self, env: EnvLike | Spaces | None = None, *stray: object, **settings: Any
    ) -> None:
        if stray:
            name = type(self).__name__
            raise TypeError(f"{name} takes the env, and then keywords: {name}(env, data=episodes).")
        name, given = self._lesson_in(settings)
        if not isinstance(given, Recorded):
            given = references.opened(name, given, settings)
        if "rollout_length" not in settings:  # or it would cut a longer bptt_length short
            length = convert("bptt_length", settings.get("bptt_length"), int | None, Rule()) or 0
            usual = self.settings_class.rollout_length
            settings |= {"rollout_length": length} if length > usual else {}
        super().__init__(_spaces_of(given) if env is None else env, **settings)
        self.columns, self.validation = ColumnNames(), Validation()
        self._lesson = _Shared({})
        if isinstance(given, Recorded):  # a loaded agent acts without it
            self.collector = _OnDemand(self._reopened, self.collector)
            return
        self.collector = self._source_of(name, given, self.collector)
        if self.columns.actions and settings.get("warm_start") is not None:
            start = references.given(settings, "warm_start")
            start = references.agent_at("warm_start", start) if isinstance(start, str) else start
            if isinstance(start, Offline):
                self.columns.require_same_as(start.columns)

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

    def episode_weights(self, data: Dataset) -> np.ndarray:
        """One for each episode, which its steps bring as the extra "weight"."""
        return np.ones(len(data), np.float32)

    def add_std_to_optimizer(self) -> None:
        """For `build`: the standard deviation of continuous actions, at a higher rate."""
        if log_std := list(self.distribution.parameters()):
            rate = _STD_RATE * self.settings.learning_rate
            self.optimizer.add_param_group({"params": log_std, "lr": rate})

    @torch.no_grad()
    def limit_std(self) -> None:
        """After each step, or deterministic actions would drive it to 0."""
        for log_std in self.distribution.parameters():
            log_std.clamp_(min=math.log(self.settings.min_std))

    def _lesson_in(self, keywords: dict[str, Any]) -> tuple[str, Any]:
        """The name and the value of the setting that it learns from."""
        if (data := references.given(keywords, "data")) is None:
            raise RecurlError(f"{type(self).__name__} learns from logs: pass them as data=.")
        return "data", data

    def _source_of(self, name: str, given: Any, envs: Source | None) -> Source:
        settings, spaces = self.settings, self.spaces if self.learns_values else self.actor_spaces
        data = references.dataset_for(self, given, spaces, self.learns_values)
        if isinstance(given, Table):
            self.columns.take(given, spaces.observation, spaces.action)
        self._lesson = _Shared({name: given if isinstance(given, Table) else data})
        order = np.random.default_rng([settings.seed or 0, 3]).permutation(len(data))
        count = min(int(settings.validation_share * len(data) + 0.5), len(data) - 1)
        held_out, episodes = order[:count], np.sort(order[count:])
        logger.info("Data: %d episodes to learn from, and %d to validate on.", len(episodes), count)
        self.validation.hold_out(data, held_out)
        if not self.steps:
            self._fit_statistics(data, episodes)
        self.preprocessor.hold(spaces)
        playback = Playback(data, episodes, settings.batch_size, spaces, self.rng, envs)
        playback.weights = self.episode_weights(data)
        return playback

    def _fit_statistics(self, data: Dataset, episodes: np.ndarray) -> None:
        """Once, on all the data. Those that a warm start has brought stand."""
        rows, history = data.rows_of(episodes), self.policy().history
        for part in np.array_split(rows, -(-len(rows) // 2048)):
            inputs = data.inputs(part[None], history)
            tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
            self.preprocessor.update(tensors, torch.ones(1, len(part), dtype=torch.bool))

    def _reopened(self, envs: Source | None) -> Source:
        keywords = dict(vars(self.settings))
        name, given = self._lesson_in(keywords)
        return self._source_of(name, references.opened(name, given, keywords), envs)

    def _references(self) -> dict[str, Any]:
        return dict(self._lesson)

    def train_step(self, rollout: Trajectory, holds_weights: bool = False) -> Metrics:
        self.reward_scale.returns = None  # a checkpoint keeps those of envs, not of data
        before, metrics = self.steps, super().train_step(rollout, holds_weights)
        if self.validation.is_due(before, self.steps):
            policy = self.greedy_policy()
            self.validation.measure(policy, self.settings.batch_size, self.settings.rollout_length)
        return metrics | self.validation.figures


class _Shared(dict[str, Any]):
    """A copy of the agent refers to the same data or teacher."""

    def __deepcopy__(self, memo: object) -> "_Shared":
        return self


class _OnDemand(SourceWrapper):
    """The data or the teacher of a loaded agent, which is opened once training asks for it."""

    def __init__(self, reopen: Callable[[Source | None], Source], envs: Source | None) -> None:
        self._reopen, self._envs = reopen, envs

    @cached_property
    def source(self) -> Source:  # type: ignore[override]
        return self._reopen(self._envs)

    def backend(self, policy: Policy) -> str:
        return super().backend(policy) if "source" in vars(self) else "not opened yet"

    def close(self) -> None:
        if self._envs:
            self._envs.close()


def _spaces_of(data: Any) -> Spaces:
    if not (isinstance(data, Table) or hasattr(data, "iterate_episodes")):
        raise RecurlError(
            "Pass the env, for its spaces. Only a table and a Minari data set have their own."
        )
    return Spaces.of(data)
