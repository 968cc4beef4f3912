"""A run's metrics, and the CSV that people touch."""

import csv
import errno
import os
from pathlib import Path

import pytest

from recurl.runs import folder, logs
from recurl.runs.logs import MetricsLog, read_metrics
from tests.runs.helpers import (
    run,
    train,
)

ROWS = [{"steps": 1024, "return": -0.5}, {"steps": 2048, "return": 1234.5}]


@pytest.mark.parametrize(
    "data",
    [
        b"steps;return\r\n1024;-0,5\r\n2048;1234,5",
        b"steps;return\n1.024;-0,5\n2.048;1.234,5\n",
        b'My run\n\n"Steps","return",note\n"2,048","1,234.50",good\n"1,024",(0.5),\n,,\n',
        "steps\treturn\n1 024\t-50%\n2 048\t1.2345E+03\n".encode("utf-16"),
    ],
    ids=["semicolons", "grouped", "title and notes", "unicode text"],
)
def test_an_older_runs_csv_keeps_its_rows_and_is_backed_up(tmp_path, data, caplog):
    (tmp_path / "metrics.csv").write_bytes(data)
    MetricsLog(tmp_path, 2048, tensorboard=False).close()
    assert (tmp_path / "metrics.csv").read_text() == "steps,return\n1024,-0.5\n2048,1234.5\n"
    assert (tmp_path / "metrics.backup-1.csv").read_bytes() == data
    assert "metrics.backup-1.csv" in caplog.text
    MetricsLog(tmp_path, 2048, tensorboard=False).close()
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("is_older", [False, True])
def test_any_name_comes_back(tmp_path, is_older, caplog):
    row = {"steps": 1, "profit\n(EUR)": 1, "a\rb": 2, 'x,";y': 3, "=é": 4}
    MetricsLog(tmp_path, 0, tensorboard=False).write(row)
    if is_older:
        (tmp_path / "metrics.jsonl").unlink()
    MetricsLog(tmp_path, 1, tensorboard=False).write(row | {"steps": 2})
    assert read_metrics(tmp_path) == [row, row | {"steps": 2}]
    with (tmp_path / "metrics.csv").open(newline="", encoding="utf-8") as file:
        assert [line["profit\n(EUR)"] for line in csv.DictReader(file)] == ["1", "1"]
    assert not caplog.text


def test_an_edited_csv_changes_no_row(tmp_path):
    MetricsLog(tmp_path, 0, tensorboard=False).write(ROWS[0])
    (tmp_path / "metrics.csv").write_text("steps,return\n1024,7\n")
    MetricsLog(tmp_path, 1024, tensorboard=False).write(ROWS[1])
    assert (tmp_path / "metrics.csv").read_text() == "steps,return\n1024,-0.5\n2048,1234.5\n"
    assert (tmp_path / "metrics.backup-1.csv").read_text() == "steps,return\n1024,7\n"


def test_a_csv_that_is_saved_over_during_the_run_loses_nothing(tmp_path):
    log = MetricsLog(tmp_path, 0, tensorboard=False)
    log.write(ROWS[0])
    (tmp_path / "saved").write_text("steps;return;note\n")
    (tmp_path / "saved").replace(tmp_path / "metrics.csv")
    log.write(ROWS[1])
    assert read_metrics(tmp_path) == ROWS
    assert "note" in (tmp_path / "metrics.backup-1.csv").read_text()


def test_a_csv_that_another_program_holds_does_not_end_the_run(tmp_path, monkeypatch, caplog):
    def refusing(function):
        def refuse(path, *arguments, **keywords):
            if path.name == "metrics.csv":
                raise PermissionError(errno.EACCES, "in use")
            return function(path, *arguments, **keywords)

        return refuse

    log = MetricsLog(tmp_path, 0, tensorboard=False)
    log.write(ROWS[0])
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", refusing(Path.open))
        patch.setattr(logs, "write_atomically", refusing(logs.write_atomically))
        log.write(ROWS[1]), log.sync()
        assert read_metrics(tmp_path) == ROWS
    log.write({"steps": 3000})
    assert (tmp_path / "metrics.csv").read_text().count("\n") == 4
    assert sorted(os.listdir(tmp_path)) == ["metrics.csv", "metrics.jsonl"]
    assert caplog.text.count("Another program holds") == 1


def test_an_open_tensorboard_follows_a_resume(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")
    events = reader.EventAccumulator(str(tmp_path / "tensorboard"), tensor_size_guidance={})
    for start, steps in (0, [1, 2, 3]), (2, [4]), (4, [5]):
        log = MetricsLog(tmp_path, start, tensorboard=True)
        for step in steps:
            log.write({"steps": step, "return": 0})
        log.close()
        events.Reload()
    assert [event.step for event in events.Tensors("return")] == [1, 2, 4, 5]


def test_the_log_survives_a_cut_line_and_keeps_names_as_text(tmp_path):
    lines = '{"steps": 1, "loss": 0.5}', '{"steps": 2, "loss": NaN}', '{"steps": 3}', '{"ste'
    (tmp_path / "metrics.jsonl").write_text("\n".join(lines))
    log = MetricsLog(tmp_path, 2, tensorboard=False)
    log.write({"steps": 3, "=a,b": -1})
    log.close()
    expected = 'steps,loss,"\'=a,b"\n1,0.5,\n2,nan,\n3,,-1\n'
    assert (tmp_path / "metrics.csv").read_text() == expected


def test_tensorboard_has_the_csvs_steps_once_after_a_resume(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(tmp_path, "--tensorboard", checkpoint_every=50)
    (folder.checkpoints(tmp_path)[0] / "agent.json").unlink()  # so that some steps come again
    run("resume", tmp_path)
    events = reader.EventAccumulator(str(tmp_path / "tensorboard"), purge_orphaned_data=False)
    seen, rows = events.Reload().Scalars("entropy"), read_metrics(tmp_path)
    assert [event.step for event in seen] == [row["steps"] for row in rows]
    assert [event.value for event in seen] == pytest.approx([row["entropy"] for row in rows])
