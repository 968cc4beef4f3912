"""A run's metrics, as CSV and TensorBoard events. No torch is imported."""

import contextlib
import csv
import io
import math
import os
import shutil
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from recurl.errors import RecurlError, optional
from recurl.runs import folder
from recurl.storage.files import write_atomically, writing

Row = Mapping[str, float]


def read_metrics(run: Path) -> list[dict[str, float]]:
    """The rows of a run's CSV, without their empty cells, and without a line that is cut short."""
    path = run / folder.METRICS
    try:
        text = path.read_text("utf-8-sig", "replace")
        lines = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1].replace("\0", "")))
        return [row for line in lines if (row := _numbers(line))]
    except FileNotFoundError:
        return []
    except (OSError, csv.Error) as error:
        raise RecurlError(f"Cannot read {path}: {error}. Move it away to start anew.") from error


class MetricsLog:
    """Appends a row for each update, after dropping those past `steps`, which will come again."""

    def __init__(self, run: Path, steps: int, tensorboard: bool) -> None:
        self._run, self._path = run, run / folder.METRICS
        rows = [row for row in read_metrics(run) if row["steps"] <= steps]
        self._steps = steps
        with writing(self._path):
            self._rewrite(rows)
            self._events = _Events(run / folder.EVENTS, rows) if tensorboard else None

    def write(self, row: Row) -> None:
        if row["steps"] <= self._steps:  # an update in which every env only reset
            return
        self._steps = int(row["steps"])
        with writing(self._path):
            if row.keys() <= self._columns.keys():
                self._file.write(_line(row, self._columns).encode())
                self._file.flush()
            else:
                self._file.close()
                self._rewrite([*read_metrics(self._run), row])
            if self._events:
                self._events.write(row)

    def sync(self) -> None:
        """Before a checkpoint: the rows that it has passed must not be lost."""
        with writing(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a row that did not fit has been reported already
            self._file.close()
        if self._events:
            self._events.close()

    def _rewrite(self, rows: Iterable[Row]) -> None:
        """A metric appears when it first has a value, so now and then the header must grow."""
        self._columns = dict.fromkeys(["steps", *(name for row in rows for name in row)])
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerow(map(_as_text, self._columns))
        text.writelines(_line(row, self._columns) for row in rows)
        write_atomically(self._path, text.getvalue().encode())
        self._file = self._path.open("ab")


class _Events:
    """Written anew from the CSV's rows at each start, so that no step is there twice."""

    def __init__(self, path: Path, rows: Iterable[Row]) -> None:
        self._proto = optional("tensorboard.compat.proto.event_pb2", "tensorboard")
        records = optional("tensorboard.summary.writer.record_writer", "tensorboard")
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir()
        rows = list(rows)
        self._began = time.time() - (rows[-1].get("seconds", 0) if rows else 0)
        file = (path / f"events.out.tfevents.{int(time.time())}.recurl").open("wb", buffering=0)
        self._writer = records.RecordWriter(file)
        header = self._proto.Event(wall_time=self._began, file_version="brain.Event:2")
        self._writer.write(header.SerializeToString())
        for row in rows:
            self.write(row)

    def write(self, row: Row) -> None:
        when = self._began + row.get("seconds", 0)
        event = self._proto.Event(wall_time=when, step=int(row["steps"]))
        for name in row.keys() - {"steps", "seconds"}:
            event.summary.value.add(tag=name, simple_value=row[name])
        self._writer.write(event.SerializeToString())

    def close(self) -> None:
        self._writer.close()


def _line(row: Row, columns: Iterable[str]) -> str:
    return ",".join([f"{row[name]:.12g}" if name in row else "" for name in columns]) + "\n"


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{name}" if name.startswith(tuple("=+-@\t\r")) else name


def _numbers(line: dict[str, str]) -> dict[str, float] | None:
    try:
        row = {name.removeprefix("'"): float(cell) for name, cell in line.items() if cell}
        return row if math.isfinite(row["steps"]) else None
    except (AttributeError, KeyError, ValueError):
        return None
