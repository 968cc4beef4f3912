"""Runs are written by hand here, so that every statistic is known."""

import csv
import json
from xml.etree import ElementTree

import pytest

from tests.runs.helpers import run

HOSTILE = "=a|b_&<i>\x01"


def write_run(path, scores, metric="return", steps=(100, 200), **config):
    """A run for each of the final `scores`. Each began at 0."""
    for seed, score in enumerate(scores):
        (own := path / f"seed-{seed}" / "checkpoints" / "0-step-0").mkdir(parents=True)
        given = {"env": "A-v0", "algo": "ppo", "core": "gru", "env_kwargs": {}, "seed": seed}
        values = [0] * (len(steps) - 1) + [score]
        rows = (json.dumps({"steps": at, metric: x}) for at, x in zip(steps, values, strict=True))
        (own.parents[1] / "config.json").write_text(json.dumps(given | config))
        (own.parents[1] / "versions.json").write_text("{}")
        (own.parents[1] / "metrics.jsonl").write_text("\n".join([*rows, ""]))


def reported(path, name, *flags):
    assert run("report", path, "--no-audit", *flags) == 0
    with (path / "report-files" / f"{name}.csv").open(newline="") as file:
        return [list(row.values()) for row in csv.DictReader(file)]


def test_agents_on_one_task(tmp_path, capsys):
    write_run(tmp_path / "gru", [1, 2, 4, 100])
    write_run(tmp_path / "lstm", [4, 5, 6, 7], core="lstm")
    first, second = reported(tmp_path, "iqm")
    assert first[:6] == ["A-v0", "ppo, core=lstm", "return", "200", "4", "5.5"]
    assert 4 <= float(first[6]) < 5.5 < float(first[7]) <= 7
    assert (second[1], float(second[5])) == ("ppo, core=gru", 3)
    (pair,) = reported(tmp_path, "improvement")
    assert (*pair[1:3], float(pair[3])) == ("ppo, core=lstm", "ppo, core=gru", 11.5 / 16)
    assert "0.7188 [" in capsys.readouterr().out
    assert "0.7188 [" in (tmp_path / "report.html").read_text()


def test_tasks_are_pooled_on_one_scale_and_never_set_against_each_other(tmp_path):
    for name, scale, task in ("a", 1, {}), ("b", 1000, {"env_kwargs": {"size": 9}}):
        write_run(tmp_path / f"{name}-ppo", [4 * scale] * 2, **task)
        write_run(tmp_path / f"{name}-a2c", [scale] * 2, algo="a2c", **task)
    write_run(tmp_path / "only-here", [2], algo="sac")
    pooled = [(row[1], float(row[5])) for row in reported(tmp_path, "iqm") if row[0] == "All tasks"]
    assert pooled == [("ppo", 1), ("a2c", 0.25)]
    pairs = {(row[0], row[1], row[2]) for row in reported(tmp_path, "improvement")}
    assert {pair for pair in pairs if "size" in pair[0]} == {
        ("A-v0, env_kwargs={size: 9}", "ppo", "a2c")
    }
    ranges = "--score-range", "A-v0=-4,4", "A-v0, env_kwargs={size: 9}=0,8000"
    assert float(reported(tmp_path, "iqm", *ranges)[0][5]) == 0.75


def test_runs_are_scored_at_the_same_steps_and_a_seed_counts_once(tmp_path):
    write_run(tmp_path / "short", [1], steps=(100, 205))
    write_run(tmp_path / "again", [1], steps=(100, 205))
    write_run(tmp_path / "long", [9], steps=(100, 200, 900), core="lstm")
    assert [row[5:7] for row in reported(tmp_path, "scores")] == [["205", "1.0"], ["200", "0.0"]]
    assert reported(tmp_path, "iqm")[0][-2:] == ["", ""]


def test_labels_stay_text_in_every_file_and_stale_figures_go(tmp_path):
    write_run(tmp_path / "a", [1, 2], "success", env=HOSTILE, algo=HOSTILE)
    write_run(tmp_path / "b", [0, 1], "success", env=HOSTILE)
    (files := tmp_path / "report-files").mkdir()
    (files / "iqm-earlier.svg").touch(), (files / "mine.txt").touch()
    assert reported(tmp_path, "iqm", "--metric=success")[0][:2] == [f"'{HOSTILE}"] * 2
    assert r"=a\textbar{}b\_\&\textless{}i" in (files / "iqm.tex").read_text()
    assert r"=a\|b\_\&\<i\>" in (files / "iqm.md").read_text()
    assert "<i>" not in (tmp_path / "report.html").read_text()
    figures = sorted(files.glob("*.svg"))
    assert [figure.name.partition("-")[0] for figure in figures] == ["curves", "improvement", "iqm"]
    for figure in figures:
        assert HOSTILE[:-1] in "".join(ElementTree.parse(figure).getroot().itertext())
    assert (files / "mine.txt").exists()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--metric=retrun", "Did you mean 'return'"),
        ("--score-range=B-v0=0,1", "Unknown task 'B-v0'"),
        ("--score-range=A-v0=1,0", "LOW below HIGH"),
    ],
)
def test_bad_flags_are_refused(tmp_path, capsys, flag, message):
    write_run(tmp_path, [1, 2])
    assert run("report", tmp_path, flag) == 2
    assert message in capsys.readouterr().err
