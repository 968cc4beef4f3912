"""Carries a study to its end: the trials, the finalists' reruns, and the best config."""

import functools
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

from recurl.errors import RecurlError
from recurl.pools.base import Failure, Job, Pool, Progress, Result
from recurl.runs import folder, records
from recurl.runs.config import read_config
from recurl.runs.plan import Plan
from recurl.storage.files import write_atomically, writing
from recurl.tuning import sampling, wording
from recurl.tuning.space import Range, Space
from recurl.tuning.study import COMPLETE, FAILED, PRUNED, RUNNING, Study, Trial
from recurl.tuning.training import Recipe
from recurl.wording import counted

_HOPELESS = 8  # failures before any success: then the cause is not in the searched settings
_SECONDS_OF_SILENCE = 30.0
_NOT_IN_CONFIG = {"seed", "workers", *vars(Plan())} - {"steps", "eval_env", "eval_env_kwargs"}


class Search:
    """`defaults` are the values that the settings of `space` take if they are not given."""

    def __init__(
        self,
        study: Study,
        recipe: Recipe,
        space: Space,
        defaults: dict[str, Any],
        say: Callable[[str], None],
    ) -> None:
        self._study, self._recipe, self._space, self._defaults = study, recipe, space, defaults
        self._say, self._tracebacks = say, set[str]()

    def run(self, pool: Pool) -> Trial:
        """The winner. The study is on disk after each result."""
        study = self._study
        for number, outcome in self._outcomes(pool, self._trials()):
            trial = study.trials[number]
            if isinstance(outcome, Failure):
                trial.state, trial.error = FAILED, outcome.cause
            else:
                trial.scores, trial.seconds = outcome.value.scores, round(outcome.value.seconds, 2)
                trial.state = COMPLETE if len(trial.scores) == sampling.STAGES else PRUNED
            study.write_trials()
            self._say(wording.of_trial(study, trial))
        if not study.finalists:
            raise RecurlError(
                f"No trial has ended well, of {len(study.trials)}. The first: "
                f"{study.trials[0].error.rstrip('.')}. Fix that, and start the study again."
            )
        for (number, seed), outcome in self._outcomes(pool, self._reruns()):
            trial = study.trials[number]
            if isinstance(outcome, Failure):
                trial.reruns[str(seed)], trial.error = None, outcome.cause
            else:
                trial.reruns[str(seed)] = outcome.value
                trial.error = trial.error if None in trial.reruns.values() else ""
            study.write_trials()
            self._say(wording.of_rerun(trial, seed))
        if not study.standings:
            cause = study.finalists[0].error.rstrip(".")
            raise RecurlError(f"All reruns have failed: {cause}. Resuming tries them again.")
        self._write_config(study.standings[0])
        return study.standings[0]

    def keywords(self, trial: Trial) -> dict[str, Any]:
        """Its searched settings, as an agent takes them, and the defaults that are pinned."""
        pinned = self._study.definition[folder.PINNED]
        if not (trial.number or pinned):
            return {}
        recorded, found = self._study.space, pinned | trial.settings
        for name, dimension in self._space.items():
            if not isinstance(dimension, Range) and found[name] in recorded[name]:
                found[name] = dimension[recorded[name].index(found[name])]
        return found

    def _trials(self) -> Iterator[Job]:
        """First those that were cut short. Each is made when a worker is free for it."""
        study = self._study
        yield from map(self._job, [trial for trial in study.trials if trial.state == RUNNING])
        while len(study.trials) < study.plan.trials:
            if len(study.ranking) >= _HOPELESS and not study.finalists:
                return
            shown = records.shown(self._defaults)
            trial = Trial(len(study.trials), sampling.propose(study) if study.trials else shown)
            study.trials.append(trial)
            study.write_trials()
            yield self._job(trial)

    def _job(self, trial: Trial) -> Job:
        study, is_default = self._study, not trial.number
        bars = sampling.bars(study) if study.plan.prune and not is_default else []
        settings = self.keywords(trial) | {"seed": study.seed_of(trial)}
        return Job(trial.number, functools.partial(self._recipe.trial, settings, bars, is_default))

    def _reruns(self) -> Iterator[Job]:
        for trial in self._study.finalists:
            for seed in self._study.rerun_seeds:
                if trial.reruns.get(str(seed)) is None:
                    settings = self.keywords(trial) | {"seed": seed}
                    work = functools.partial(self._recipe.rerun, settings)
                    yield Job((trial.number, seed), work, self._study.run_of(trial, seed))

    def _outcomes(self, pool: Pool, jobs: Iterator[Job]) -> Iterator[tuple[Any, Result | Failure]]:
        """How each job ends. Meanwhile it says now and then how far they are."""
        shares, spoken = dict[Any, float](), time.monotonic()
        for key, event in pool.run(jobs):
            if isinstance(event, Progress):
                shares[key] = event.value
                if time.monotonic() < spoken + _SECONDS_OF_SILENCE:
                    continue
                done = ", ".join(f"{share:.0%}" for share in sorted(shares.values())[::-1][:10])
                self._say(f"{counted(len(shares), 'training')} under way: {done}")
            else:
                shares.pop(key, None)
                if isinstance(event, Failure) and event.traceback:
                    self._show_once(event.traceback)
                yield key, event
            spoken = time.monotonic()

    def _show_once(self, traceback: str) -> None:
        place = traceback.rpartition("\n  File ")[2].partition("\n")[0]
        if place not in self._tracebacks:
            self._tracebacks.add(place)
            self._say(traceback.rstrip())

    def _write_config(self, winner: Trial) -> None:
        """With every setting, so that it means the same whatever the defaults and presets are."""
        study = self._study
        seed = next(seed for seed in study.rerun_seeds if winner.reruns[str(seed)] is not None)
        path, source = study.path / folder.BEST_CONFIG, study.run_of(winner, seed) / folder.CONFIG
        if path.exists() and not source.exists():  # the runs were cleared away
            return
        config = {k: v for k, v in read_config(source).items() if k not in _NOT_IN_CONFIG}
        with writing(path):
            write_atomically(path, json.dumps(config, indent=2).encode() + b"\n")
