"""A study's folder: what it searches, its trials so far, and their ranking."""

import dataclasses
import json
import math
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from recurl import credentials
from recurl.errors import RecurlError
from recurl.runs import folder, migrations
from recurl.storage import trees, values
from recurl.storage.files import write_atomically, writing
from recurl.tuning.plan import StudyPlan
from recurl.tuning.space import Range, Space

TRIALS = "trials.json"
RUNNING, COMPLETE, PRUNED, FAILED = "running", "complete", "pruned", "failed"
_PLACES = {COMPLETE: 2, PRUNED: 1, FAILED: 0}


@dataclass
class Trial:
    """One training with settings from the space. Number 0 has the defaults."""

    number: int
    settings: dict[str, Any]  # those that are searched, as a config file has them
    state: str = RUNNING  # running, complete, pruned or failed
    scores: list[float] = field(default_factory=list)  # of its evaluations, after each quarter
    seconds: float = 0.0  # of training and evaluation
    error: str = ""  # why it failed, or one of its reruns did
    reruns: dict[str, float | None] = field(default_factory=dict)  # scores by seed; None: failed

    @property
    def name(self) -> str:
        return f"trial {self.number}{'' if self.number else ' (defaults)'}"

    @property
    def merit(self) -> tuple[float, ...]:
        """Sorts by the last evaluation. Of equals, the trial that got there sooner is better."""
        return _PLACES[self.state], len(self.scores), *self.scores[-1:], sum(self.scores)


@dataclass
class Study:
    path: Path
    definition: dict[str, Any]  # env, algo, plan, settings, space, and what the env looked like
    trials: list[Trial] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> Self:
        study = cls(path, migrations.study(trees.read(path / folder.STUDY)))
        stored = credentials.found_in(study.definition)  # as an older study may have
        with trees.well_formed(path / folder.STUDY):
            _ = study.plan, study.space, study.rerun_seeds
        try:
            text = (path / TRIALS).read_bytes()
        except FileNotFoundError:
            return study
        except OSError as error:
            raise RecurlError(f"Cannot read {path / TRIALS}: {error.strerror}.") from error
        with trees.well_formed(path / TRIALS):
            study.trials = [_trial(row, at, stored) for at, row in enumerate(json.loads(text))]
            if any(trial.settings.keys() != study.space.keys() for trial in study.trials):
                raise ValueError("a trial has other settings than the space")
        return study

    def write_definition(self) -> None:
        trees.write(self.path / folder.STUDY, self.definition)

    def write_trials(self) -> None:
        rows = ",\n".join(json.dumps(dataclasses.asdict(trial)) for trial in self.trials)
        with writing(self.path / TRIALS):
            write_atomically(self.path / TRIALS, f"[\n{rows}\n]\n".encode())

    @property
    def plan(self) -> StudyPlan:
        return StudyPlan(**self.definition["plan"] | {"eval_env": None})

    @property
    def space(self) -> Space:
        """With its choices as the trials have them."""
        return {
            name: Range(**each) if isinstance(each, dict) else list(map(values.shown, each))
            for name, each in credentials.masked(self.definition["space"]).items()
        }

    def seed_of(self, trial: Trial) -> int:
        return self._first_seed + trial.number

    @property
    def rerun_seeds(self) -> list[int]:
        """The same for all finalists, and none that a trial has."""
        return [self._first_seed - count for count in range(self.plan.reruns, 0, -1)]

    def run_of(self, trial: Trial, seed: int) -> Path:
        return self.path / folder.STUDY_RUNS / f"trial-{trial.number}" / f"seed-{seed}"

    @property
    def ranking(self) -> list[Trial]:
        """The trials that have ended, best first."""
        ended = (trial for trial in self.trials if trial.state != RUNNING)
        return sorted(ended, key=lambda trial: trial.merit, reverse=True)

    @property
    def finalists(self) -> list[Trial]:
        """The defaults unless they failed, and the best other trials with settings of their own."""
        chosen = [trial for trial in self.trials[:1] if trial.state == COMPLETE]
        count = len(chosen) + self.plan.finalists
        for trial in self.ranking:
            is_new = all(trial.settings != other.settings for other in chosen)
            if trial.state == COMPLETE and is_new and len(chosen) < count:
                chosen.append(trial)
        return chosen

    def fresh_scores(self, trial: Trial) -> list[float]:
        """Of its reruns that have ended well."""
        scores = (trial.reruns.get(str(seed)) for seed in self.rerun_seeds)
        return [score for score in scores if score is not None]

    def fresh_score(self, trial: Trial) -> float | None:
        return statistics.fmean(scores) if (scores := self.fresh_scores(trial)) else None

    @property
    def standings(self) -> list[Trial]:
        """The finalists that were run again, best first; those with failed reruns come last."""

        def merit(trial: Trial) -> tuple[float, ...]:
            scores = self.fresh_scores(trial)
            return len(scores), statistics.fmean(scores), not trial.number, *trial.merit

        return sorted(filter(self.fresh_scores, self.finalists), key=merit, reverse=True)

    @property
    def _first_seed(self) -> int:
        """Far from the small seeds that people type, so that those are fresh too."""
        return 10_000 + int(self.definition["settings"]["seed"]) % 900 * 100


def _trial(row: dict[str, Any], number: int, secrets: list[str]) -> Trial:
    trial = Trial(**row)
    numbers = [trial.seconds, *trial.scores, *filter(None, trial.reruns.values())]
    has_score = trial.state in (RUNNING, FAILED) or (trial.state in _PLACES and trial.scores)
    if trial.number != number or not has_score or not all(map(math.isfinite, numbers)):
        raise ValueError(f"trial {number} is not as it was written")
    error = credentials.without(secrets, str(trial.error))
    return dataclasses.replace(trial, settings=credentials.masked(trial.settings), error=error)
