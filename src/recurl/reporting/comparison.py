"""Scores runs, and compares agents by them: on each task, and over all tasks."""

import itertools
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from recurl import stats
from recurl.errors import RecurlError, unknown
from recurl.reporting.groups import OF_THE_TASK, Group, Record, differences, shown

ALL_TASKS = "All tasks"
_MOST_PAIRED = 6  # agents; of more, only the best is set against each other


class Score(NamedTuple):
    record: Record
    steps: int
    value: float


@dataclass(frozen=True)
class Task:
    """Runs whose scores compare: the same env, arguments and env of evaluation."""

    name: str
    metric: str
    steps: int  # at which the runs are scored: as far as all of them got
    scores: dict[str, list[Score]]  # by agent, one for each seed
    bounds: tuple[float, float]  # what counts as 0 and as 1 beside other tasks

    def values(self, agent: str) -> list[float]:
        return [score.value for score in self.scores[agent]]

    def normalized(self, agent: str) -> list[float]:
        low, high = self.bounds
        return [(value - low) / (high - low or 1) for value in self.values(agent)]


@dataclass(frozen=True)
class Comparison:
    """Of the agents that ran on each of these `tasks`."""

    tasks: Sequence[Task]

    @property
    def name(self) -> str:
        return ALL_TASKS if self.tasks[1:] else self.tasks[0].name

    @cached_property
    def scores(self) -> dict[str, dict[int, list[float]]]:
        """By agent and task; over several tasks, normalised."""
        read = Task.normalized if self.tasks[1:] else Task.values
        agents = [a for a in self.tasks[0].scores if all(a in task.scores for task in self.tasks)]
        return {a: {i: read(task, a) for i, task in enumerate(self.tasks)} for a in agents}

    @cached_property
    def means(self) -> dict[str, stats.Estimate]:
        """Each agent's interquartile mean, the highest first."""
        found = {agent: stats.interquartile_mean(scores) for agent, scores in self.scores.items()}
        return dict(sorted(found.items(), key=lambda item: -item[1].value))

    @cached_property
    def improvements(self) -> dict[tuple[str, str], stats.Estimate]:
        """For pairs of agents, the probability that a run of the first scores higher."""
        pairs = list(itertools.combinations(self.means, 2))
        pairs = pairs[: len(self.means) - 1] if len(self.means) > _MOST_PAIRED else pairs
        return {
            (a, b): stats.probability_of_improvement(self.scores[a], self.scores[b])
            for a, b in pairs
        }


def compare(
    groups: Sequence[Group], metric: str | None, bounds: Mapping[str, tuple[float, float]]
) -> list[Comparison]:
    """One for each task, and one over all if some agent ran on each; none for a single run.

    The `metric` is by default the return in evaluation, or in training if a run has no other.
    `bounds` are by the name of a task or of its env.
    """
    known = {name for group in groups for record in group.records for name in record.series}
    if metric is not None and metric not in known:
        raise unknown("metric", metric, known)
    alike = defaultdict(list)
    for group in groups:
        task = {key: group.identity.get(key) for key in OF_THE_TASK}
        alike[json.dumps(task, sort_keys=True)].append(group)
    firsts, tasks, names = [rivals[0] for rivals in alike.values()], [], set()
    for rivals in alike.values():
        env = rivals[0].env
        others = [group for group in firsts if group.env == env]
        name = ", ".join([env, *differences(rivals[0], others, OF_THE_TASK.__contains__)])
        names |= {env, name}
        if found := _task(name, rivals, metric, bounds.get(name, bounds.get(env))):
            tasks.append(found)
    for name in bounds.keys() - names:
        raise RecurlError(f"In --score-range: {unknown('task', name, names)}")
    if sum(len(scores) for task in tasks for scores in task.scores.values()) < 2:
        return []
    overall = [Comparison(tasks)] if tasks[1:] and Comparison(tasks).scores else []
    return overall + [Comparison([task]) for task in tasks]


def _task(
    name: str, groups: list[Group], metric: str | None, bounds: tuple[float, float] | None
) -> Task | None:
    records = [record for group in groups for record in group.records]
    if metric is None:
        begun = [record for record in records if record.series.keys() & {"return", "eval_return"}]
        metric = "eval_return" if all("eval_return" in r.series for r in begun) else "return"
    if not (curves := [record.series[metric] for record in records if metric in record.series]):
        return None
    budget, scores = min(steps[-1] for steps, _ in curves), {}
    for group in groups:
        algo = group.identity.get("algo")
        rivals = [other for other in groups if other.identity.get("algo") == algo]
        label = ", ".join([shown(algo), *differences(group, rivals)])
        # Two runs of one seed are one sample.
        seeds = {shown(r.config.get("seed")): r for r in group.records if metric in r.series}
        if seeds:
            scores[label] = [_score(record, metric, budget) for record in seeds.values()]
    seen = np.concatenate([values for _, values in curves])
    return Task(name, metric, int(budget), scores, bounds or (seen.min(), seen.max()))


def _score(record: Record, metric: str, budget: float) -> Score:
    """The value nearest to `budget`: runs round their steps up differently."""
    steps, values = record.series[metric]
    nearest = np.abs(steps - budget).argmin()
    return Score(record, int(steps[nearest]), float(np.clip(values[nearest], -1e30, 1e30)))
