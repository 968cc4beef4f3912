"""A study's part of the report. Everything that comes from its files passes through `escape`."""

import math
from collections import Counter
from collections.abc import Sequence
from html import escape

import numpy as np

from recurl.errors import RecurlError
from recurl.reporting.chart import Dot, scatter
from recurl.reporting.groups import Group, read_record
from recurl.reporting.tables import table
from recurl.runs import folder
from recurl.tuning import sampling, wording
from recurl.tuning.space import Range
from recurl.tuning.study import COMPLETE, Study, Trial
from recurl.wording import counted

_BLUE, _ORANGE, _GREY = "#0072b2", "#e69f00", "#8c8c8c"


def section(study: Study) -> str:
    """The result, the progress, which settings mattered, and every trial."""
    env, algo = (wording.of_value(study.definition.get(key)) for key in ("env", "algo"))
    states = ", ".join(
        f"{n} {state}" for state, n in Counter(t.state for t in study.trials).items()
    )
    sizes = f"{counted(study.plan.trials, 'trial')} of {counted(study.plan.steps, 'step')}"
    parts = [
        f"<h1>{escape(f'Study of {algo} on {env}')}</h1>",
        f"<p>{escape(f'{study.path}: {sizes}; ' + (states or 'none has begun'))}.</p>",
        *_result(study),
    ]
    if scored := [trial for trial in study.trials if trial.scores]:
        parts += ["<h2>Progress</h2>", _progress(scored)]
        parts += ["<h2>Which settings mattered</h2>", *_settings(study, scored)]
    parts += ["<h2>Trials</h2>", _trials(study)]
    return "<section>" + "\n".join(parts) + "</section>\n"


def groups(study: Study) -> list[Group]:
    """The finalists' runs so far, the best first."""
    trials = [*study.standings, *(t for t in study.finalists if t not in study.standings)]
    found = []
    for trial in trials:
        runs = (study.run_of(trial, seed) for seed in study.rerun_seeds)
        if records := [read_record(run) for run in runs if folder.checkpoints(run)]:
            found.append(Group(trial.name, records))
    return found


def _result(study: Study) -> list[str]:
    has_ended = len(study.ranking) >= study.plan.trials and all(
        str(seed) in trial.reruns for trial in study.finalists for seed in study.rerun_seeds
    )
    if not (has_ended and study.standings):
        return ["<p>The study has no result yet.</p>"]
    standings = study.standings
    rows = [
        ["Return on fresh seeds", *(wording.of_fresh_scores(study, t) for t in standings)],
        ["Return in the search", *(f"{trial.scores[-1]:.4g}" for trial in standings)],
        *([key, *(wording.of_value(t.settings[key]) for t in standings)] for key in study.space),
    ]
    config = f"Its settings are in {study.path / folder.BEST_CONFIG}."
    return [
        f"<p><strong>{escape(wording.of_result(study))}</strong> {escape(config)}</p>",
        table(["", *(trial.name for trial in standings)], rows),
    ]


def _progress(trials: Sequence[Trial]) -> str:
    complete = [trial for trial in trials if trial.state == COMPLETE]
    numbers = np.array([*(trial.number for trial in complete), trials[-1].number])
    record = np.maximum.accumulate([trial.scores[-1] for trial in complete])
    steps = numbers.repeat(2)[1:-1], record.repeat(2)
    dots = [_dot(trial, trial.number) for trial in trials]
    return (
        f"<figure>{scatter('Return by trial', 'trial', dots, 980, 300, line=steps)}<figcaption>"
        "The last evaluation of each trial, and the best so far. The defaults are orange, and "
        "pruned trials grey.</figcaption></figure>"
    )


def _settings(study: Study, trials: Sequence[Trial]) -> list[str]:
    try:
        shares = sampling.importances(study)
        note = (
            "Each percentage is that setting's share in what sets the best quarter of the trials "
            "apart (PED-ANOVA). From a few dozen trials it is a rough guide."
            if shares
            else "Too few trials differ in their scores to say how much each setting matters."
        )
    except RecurlError as error:
        shares, note = {}, f"How much each setting matters is not shown. {error}"
    figures = (
        f"<figure><figcaption>{escape(name)}{f': {shares[name]:.0%}' if name in shares else ''}"
        f"</figcaption>{_by_setting(study, name, trials)}</figure>"
        for name in sorted(study.space, key=lambda name: -shares.get(name, 0))
    )
    return [f'<p class="note">{escape(note)}</p>', f'<div class="grid">{"".join(figures)}</div>']


def _by_setting(study: Study, name: str, trials: Sequence[Trial]) -> str:
    dimension = study.space[name]
    if isinstance(dimension, Range):
        scale = math.log if dimension.log else float
        low, high = scale(dimension.low), scale(dimension.high)
        marks = (np.geomspace if dimension.log else np.linspace)(dimension.low, dimension.high, 4)
        labels = [f"{mark:.3g}" for mark in marks]
        dots = [
            _dot(trial, 3 * (scale(value) - low) / (high - low))
            for trial in trials
            if isinstance(value := trial.settings[name], int | float)
            and dimension.low <= value <= dimension.high
        ]
    else:
        labels = list(map(wording.of_value, dimension))
        dots = [
            _dot(trial, dimension.index(trial.settings[name]) + (trial.number % 7 - 3) / 20)
            for trial in trials
            if trial.settings[name] in dimension
        ]
    return scatter(f"Return by {name}", "", dots, 320, 190, labels) if dots else ""


def _dot(trial: Trial, place: float) -> Dot:
    colour = _ORANGE if not trial.number else _BLUE if trial.state == COMPLETE else _GREY
    return Dot(place, trial.scores[-1], colour, f"{trial.name}: {wording.of_settings(trial)}")


def _trials(study: Study) -> str:
    ranking = study.ranking
    rows = [
        [
            str(trial.number),
            wording.of_state(trial),
            *([f"{trial.scores[-1]:.4g}", f"{trial.seconds:.1f}"] if trial.scores else ["", ""]),
            *(wording.of_value(trial.settings[name]) for name in study.space),
        ]
        for trial in [*ranking, *(trial for trial in study.trials if trial not in ranking)]
    ]
    head = ["Trial", "State", "Return", "Seconds", *(n.replace("_", " ") for n in study.space)]
    errors = [[str(trial.number), trial.error] for trial in study.trials if trial.error]
    failures = f"<h2>Failures</h2>{table(['Trial', 'Cause'], errors)}" if errors else ""
    return table(head, rows, "overview") + failures
