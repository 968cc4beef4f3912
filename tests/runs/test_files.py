"""Two writers, files that people touch, and sizes at recurl's own limits."""

import csv
import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import recurl
from recurl.runs import folder, logs
from recurl.runs.logs import MetricsLog, read_metrics
from recurl.runs.run import Run
from recurl.storage import tensors, trees
from tests.runs.helpers import finished, fork, train

ROWS = [{"steps": 1024, "return": -0.5}, {"steps": 2048, "return": 1234.5}]


@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_of_two_writers_one_wins(tmp_path, kind):
    def write(number):
        for turn in range(25):
            trees.write(tmp_path / "t.json", {"by": number, "x": torch.tensor([number, turn])})
            tree = trees.read(tmp_path / "t.json")
            assert tree["x"][0] == tree["by"]

    if kind == "threads":
        with ThreadPoolExecutor() as pool:
            list(pool.map(write, range(3)))
    else:
        assert list(map(finished, [fork(write, number) for number in range(3)])) == [0] * 3
    assert len(list(tmp_path.iterdir())) == 2


def test_a_second_thread_is_refused_and_leaves_the_lock_standing(tmp_path):
    train(tmp_path, steps=1)
    with Run.resume(tmp_path, {}), ThreadPoolExecutor() as pool:
        assert "another thread" in str(pool.submit(recurl.resume, tmp_path).exception())
        assert finished(fork(recurl.resume, tmp_path)) == 1
    assert recurl.resume(tmp_path, steps=30).steps >= 30


def test_commands_that_start_together_get_a_folder_each(tmp_path):
    with folder.numbered(tmp_path / "runs/a") as one, folder.numbered(tmp_path / "runs/a") as two:
        assert (one.name, two.name) == ("a-1", "a-2")
    assert not any(tmp_path.iterdir())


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


def test_a_backup_of_the_folder_leaves_the_lock_standing(tmp_path):
    (tmp_path / "run").mkdir()
    with folder.locked(tmp_path / "run"):
        shutil.copytree(tmp_path / "run", tmp_path / "backup")
        assert finished(fork(lambda: folder.locked(tmp_path / "run").__enter__())) == 1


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


def test_large_tensors_go_in_pieces_into_an_ordinary_file(tmp_path, monkeypatch):
    monkeypatch.setattr(trees, "_LARGE", 64)
    monkeypatch.setattr(tensors, "_PIECE", 40)
    ring = torch.arange(2 * 9 * 3.0).view(2, 9, 3)
    tree = {"flags": torch.tensor([True]), "ring": ring[:, :7], "one": torch.tensor(2).double()}
    trees.write(tmp_path / "t.json", tree)
    (file,) = tmp_path.glob("*.safetensors")
    torch.testing.assert_close(load_file(file), tree)
    assert file.stat().st_mode == (tmp_path / "t.json").stat().st_mode
    tensors.copy_into(
        (again := torch.zeros(2, 9, 3))[:, :7], trees.read(tmp_path / "t.json")["ring"]
    )
    assert again[:, :7].equal(ring[:, :7])


def test_what_is_written_can_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr(trees, "MAX_JSON_BYTES", 2000)
    tree = {
        "states": [{"state": 2**100 + i} for i in range(200)],
        "keys": {(1, 2): 0, np.int8(3): 0},
    }
    trees.write(tmp_path / "t.json", tree)
    assert trees.read(tmp_path / "t.json") == tree
    for _ in range(trees.MAX_DEPTH):
        tree = {"deeper": tree}
    with pytest.raises(recurl.RecurlError, match="nested deeper"):
        trees.write(tmp_path / "t.json", tree)
    assert "states" in trees.read(tmp_path / "t.json")
