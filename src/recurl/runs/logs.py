"""A run's `metrics.csv`, which people open, edit and save while it grows. No torch is imported."""

import contextlib
import csv
import io
import itertools
import logging
import os
from collections.abc import Mapping
from pathlib import Path

from recurl.errors import RecurlError
from recurl.runs import folder, sheets
from recurl.runs.events import Events
from recurl.storage.files import write_atomically, writing
from recurl.wording import counted

logger = logging.getLogger("recurl")

Row = Mapping[str, float]


def read_metrics(run: Path) -> list[dict[str, float]]:
    """The rows of a run's CSV, without their empty cells, and without a line that is cut short."""
    path = _newest(run)
    try:
        sheet = sheets.parse(path.read_bytes())
    except FileNotFoundError:
        return []
    except (OSError, csv.Error) as error:
        raise RecurlError(f"Cannot read {path}: {error}. Move it away to start anew.") from error
    if sheet.unread:
        logger.warning("%s has %s that cannot be read.", path, counted(sheet.unread, "place"))
    return sheet.rows


class MetricsLog:
    """Appends a row for each update, after dropping those past `steps`, which will come again.

    A file that holds anything that the log does not is copied before it is replaced.
    """

    def __init__(self, run: Path, steps: int, tensorboard: bool) -> None:
        self._run, self._path, self._steps = run, run / folder.METRICS, steps
        self._columns = {"steps": None}
        self._lines: list[str] = []  # each as wide as the header was at its time
        self._as_left: tuple[int, ...] | None = None
        self._target = self._path  # or the stand-in, while another program holds that
        self._copied = b""
        rows = sorted(read_metrics(run), key=lambda row: row["steps"])
        rows = [row for row in rows if row["steps"] <= steps]
        for row in rows:
            self._add(row)
        with writing(self._path):
            for path in dict.fromkeys([self._path, _newest(run)]):
                self._back_up(path)
            self._rewrite()
            self._events = Events(run / folder.EVENTS, rows) if tensorboard else None

    def write(self, row: Row) -> None:
        if row["steps"] <= self._steps:  # an update in which every env only reset
            return
        self._steps, width = int(row["steps"]), len(self._columns)
        with writing(self._path):
            is_untouched = self._as_left == _stamp(self._path)
            if not is_untouched:
                self._back_up(self._path)
            self._add(row)
            # A metric appears when it first has a value, so now and then the header must grow.
            if not (is_untouched and len(self._columns) == width and self._append()):
                self._rewrite()
            if self._events:
                self._events.write(row)

    def sync(self) -> None:
        """Before a checkpoint: the rows that it has passed must not be lost."""
        with writing(self._path):
            if self._target == self._path:
                with contextlib.suppress(PermissionError), self._path.open("ab") as file:
                    os.fsync(file.fileno())
                    return
            self._rewrite()

    def close(self) -> None:
        if self._events:
            self._events.close()

    def _add(self, row: Row) -> None:
        self._columns |= dict.fromkeys(row)
        self._lines.append(",".join([f"{row[k]:.12g}" if k in row else "" for k in self._columns]))

    def _append(self) -> bool:
        try:
            with self._target.open("ab") as file:
                file.write(f"{self._lines[-1]}\n".encode())
        except PermissionError:
            return False
        self._as_left = _stamp(self._path)
        return True

    def _rewrite(self) -> None:
        stand_in = self._run / folder.METRICS_STAND_IN
        try:
            write_atomically(self._path, self._text())
            stand_in.unlink(missing_ok=True)
            self._target = self._path
        except PermissionError:  # as on Windows, while a spreadsheet has the file open
            write_atomically(stand_in, self._text())
            if self._target != stand_in:
                message = "Another program holds %s. Until it lets go, the log is %s."
                logger.warning(message, self._path, stand_in)
            self._target = stand_in
        self._as_left = _stamp(self._path)

    def _text(self) -> bytes:
        text, commas = io.StringIO(), len(self._columns) - 1
        csv.writer(text, lineterminator="\n").writerow(map(_as_text, self._columns))
        text.writelines(f"{line}{',' * (commas - line.count(','))}\n" for line in self._lines)
        return text.getvalue().encode()

    def _back_up(self, path: Path) -> None:
        """Copies the file, unless the log holds all that is in it."""
        try:
            found = path.read_bytes()
        except (FileNotFoundError, PermissionError):
            return
        whole_lines = found[: found.rfind(b"\n") + 1] or found
        if found == self._copied or self._text().startswith(whole_lines):
            return
        copies = (self._run / f"metrics.backup-{number}.csv" for number in itertools.count(1))
        write_atomically(copy := next(path for path in copies if not path.exists()), found)
        self._copied = found
        logger.warning(
            "%s has been edited, or has rows from after the checkpoint. It is written anew; "
            "what it held is in %s.",
            path,
            copy,
        )


def _newest(run: Path) -> Path:
    stand_in = run / folder.METRICS_STAND_IN
    return stand_in if stand_in.exists() else run / folder.METRICS


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except FileNotFoundError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{name}" if name.startswith(tuple("=+-@\t\r")) else name
