"""A run's metrics. No torch is imported.

They are kept in `metrics.jsonl`, a line for each update. `metrics.csv`, which people open and save,
and TensorBoard's events are written from that, and never read.
"""

import contextlib
import csv
import io
import itertools
import json
import logging
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from recurl.errors import RecurlError, optional
from recurl.runs import folder, migrations
from recurl.storage.files import write_atomically, writing
from recurl.wording import as_cell, counted

logger = logging.getLogger("recurl")

Row = Mapping[str, float]


def read_metrics(run: Path) -> list[dict[str, float]]:
    """A row for each update, with the metrics that had a value."""
    path = run / folder.METRICS
    try:
        if not path.exists():
            return migrations.metrics(run)
        *lines, _cut_short = path.read_bytes().split(b"\n")
    except OSError as error:
        raise RecurlError(f"Cannot read {error.filename}: {error.strerror}.") from error
    rows = [row for line in lines if (row := _parsed(line))]
    if damaged := len(lines) - len(rows):
        logger.warning("%s has %s that cannot be read.", path, counted(damaged, "line"))
    return rows


class MetricsLog:
    """Appends a row for each update, after dropping those past `steps`, which will come again."""

    def __init__(self, run: Path, steps: int, tensorboard: bool) -> None:
        self._path, self._steps = run / folder.METRICS, steps
        rows = [row for row in read_metrics(run) if row["steps"] <= steps]
        with writing(self._path):
            write_atomically(self._path, b"".join(map(_line, rows)))
            self._csv = _Csv(run / folder.METRICS_CSV, rows)
            self._events = _Events(run / folder.EVENTS, rows) if tensorboard else None

    def write(self, row: Row) -> None:
        if row["steps"] <= self._steps:  # an update in which every env only reset
            return
        self._steps = int(row["steps"])
        with writing(self._path):
            with self._path.open("ab") as file:
                file.write(_line(row))
            self._csv.write(row)
            if self._events:
                self._events.write(row)

    def sync(self) -> None:
        """Before a checkpoint: the rows that it has passed must not be lost."""
        with writing(self._path), self._path.open("ab") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        if self._events:
            self._events.close()


def _line(row: Row) -> bytes:
    return json.dumps({name: float(value) for name, value in row.items()}).encode() + b"\n"


def _parsed(line: bytes) -> dict[str, float] | None:
    try:
        row = {name: float(value) for name, value in json.loads(line).items()}
        return row | {"steps": int(row["steps"])}
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        return None


class _Csv:
    """The rows for spreadsheets. A file that holds anything else is copied before it goes."""

    def __init__(self, path: Path, rows: Sequence[Row]) -> None:
        self._path, self._columns = path, {"steps": None}
        self._lines: list[str] = []  # each as wide as the header was at its time
        self._as_left: tuple[int, ...] | None = None  # None while the file lags behind
        self._accounted: tuple[int, ...] = ()  # the latest file that holds nothing to lose
        self._is_held = False
        for row in rows:
            self._add(row)
        self._rewrite()

    def write(self, row: Row) -> None:
        width = len(self._columns)
        self._add(row)
        # A metric appears when it first has a value, so now and then the header must grow.
        if len(self._columns) == width and self._as_left == _stamp(self._path):
            with contextlib.suppress(PermissionError):
                with self._path.open("ab") as file:
                    file.write(f"{self._lines[-1]}\n".encode())
                self._as_left = self._accounted = _stamp(self._path)
                return
        self._rewrite()

    def _add(self, row: Row) -> None:
        self._columns |= dict.fromkeys(row)
        self._lines.append(",".join([f"{row[k]:.12g}" if k in row else "" for k in self._columns]))

    def _rewrite(self) -> None:
        header, commas = io.StringIO(), len(self._columns) - 1
        csv.writer(header).writerow(map(as_cell, self._columns))  # it quotes "\r" and "\n"
        lines = (f"{line}{',' * (commas - line.count(','))}" for line in self._lines)
        data = "\n".join([header.getvalue()[:-2], *lines, ""]).encode(errors="replace")
        try:
            if (stamp := _stamp(self._path)) and stamp != self._accounted:
                self._back_up(data)
                self._accounted = stamp
            write_atomically(self._path, data)
            self._as_left = self._accounted = _stamp(self._path)
        except PermissionError:  # as on Windows, while a spreadsheet has the file open
            if not self._is_held:
                logger.warning("Another program holds %s, which lags until it lets go.", self._path)
            self._as_left, self._is_held = None, True

    def _back_up(self, data: bytes) -> None:
        found = self._path.read_bytes()
        if data.startswith(found[: found.rfind(b"\n") + 1] or found):
            return
        copies = (self._path.with_name(f"metrics.backup-{n}.csv") for n in itertools.count(1))
        write_atomically(copy := next(path for path in copies if not path.exists()), found)
        logger.warning(
            "%s has been edited, or has rows from after the checkpoint. It is written anew; "
            "what it held is in %s.",
            self._path,
            copy,
        )


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except FileNotFoundError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


class _Events:
    """TensorBoard's. Written anew at each start, so that no step is there twice."""

    def __init__(self, path: Path, rows: Sequence[Row]) -> None:
        self._proto = proto = optional("tensorboard.compat.proto.event_pb2", "tensorboard")
        records = optional("tensorboard.summary.writer.record_writer", "tensorboard")
        path.mkdir(exist_ok=True)
        # A running TensorBoard waits for ever on a file that is gone, and reads files by name.
        stamp = int(time.time())
        for old in path.glob("events.out.tfevents.[0-9]*.recurl"):
            stamp = max(stamp, int(old.name.split(".")[3]) + 1)
            with contextlib.suppress(PermissionError):
                os.truncate(old, 0)
        self._began = time.time() - (rows[-1].get("seconds", 0) if rows else 0)
        file = (path / f"events.out.tfevents.{stamp}.recurl").open("wb", buffering=0)
        self._writer = records.RecordWriter(file)
        restart = proto.SessionLog(status=proto.SessionLog.START)  # it forgets what it has read
        for content in {"file_version": "brain.Event:2"}, {"session_log": restart}:
            self._writer.write(proto.Event(wall_time=self._began, **content).SerializeToString())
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
