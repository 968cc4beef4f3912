"""A study in words, for the terminal and the report."""

import json
from typing import Any

from recurl.tuning.sampling import STAGES
from recurl.tuning.space import Dimension, Range
from recurl.tuning.study import FAILED, PRUNED, Study, Trial
from recurl.wording import counted


def of_value(value: Any) -> str:
    if isinstance(value, dict) and "$python" in value:
        return str(value["$python"])
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def of_settings(trial: Trial) -> str:
    return ", ".join(f"{name}={of_value(value)}" for name, value in trial.settings.items())


def of_dimension(dimension: Dimension) -> str:
    if isinstance(dimension, Range):
        return f"from {dimension.low:g} to {dimension.high:g}{', log scale' * dimension.log}"
    return f"one of {', '.join(map(of_value, dimension))}"


def of_start(study: Study, jobs: int) -> str:
    plan, ended = study.plan, len(study.ranking)
    sizes = f"{counted(plan.trials, 'trial')} of {counted(plan.steps, 'step')}, {jobs} at a time"
    if ended:
        return f"Resuming {study.path}: {sizes}; {ended} done."
    space = (f"  {name}: {of_dimension(dimension)}" for name, dimension in study.space.items())
    return "\n".join([f"Starting {study.path}: {sizes}. Searching", *space])


def of_state(trial: Trial) -> str:
    return f"pruned at {len(trial.scores) / STAGES:.0%}" if trial.state == PRUNED else trial.state


def of_trial(study: Study, trial: Trial) -> str:
    start = f"[{len(study.ranking)}/{max(study.plan.trials, len(study.trials))}] {trial.name}"
    if trial.state == FAILED:
        return f"{start} failed: {trial.error}\n    {of_settings(trial)}"
    line = f"{start}: {trial.scores[-1]:.4g} in {trial.seconds:.1f} s"
    if trial.state == PRUNED:
        return f"{line}, {of_state(trial)}"
    is_best = trial is study.ranking[0]
    return f"{line}, the best so far\n    {of_settings(trial)}" if is_best else line


def of_rerun(trial: Trial, seed: int) -> str:
    score = trial.reruns[str(seed)]
    result = f" failed: {trial.error}" if score is None else f": {score:.4g}"
    return f"Rerun of {trial.name} on seed {seed}{result}"


def of_fresh_scores(study: Study, trial: Trial) -> str:
    if not (scores := study.fresh_scores(trial)):
        return "no score"
    missing = [f"{lack} missing"] if (lack := study.plan.reruns - len(scores)) else []
    each = ", ".join([*(f"{score:.4g}" for score in scores), *missing])
    return f"{study.fresh_score(trial):.4g} ({each})"


def of_result(study: Study) -> str:
    winner, defaults = study.standings[0], study.trials[0]
    seeds = counted(study.plan.reruns, "fresh seed")
    scores = of_fresh_scores(study, winner)
    if winner is defaults:
        return f"No trial beat the defaults, which return {scores} on {seeds}."
    text = f"On {seeds}, {winner.name} returns {scores}"
    if not (theirs := study.fresh_scores(defaults)):
        return f"{text}. The defaults failed."
    text += f", and the defaults {of_fresh_scores(study, defaults)}."
    if min(study.fresh_scores(winner)) <= max(theirs):
        text += " Their seeds overlap, so the gain may be chance."
    return text
