"""A run's metrics as TensorBoard's events. No torch is imported."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from recurl.errors import optional


class Events:
    """Written anew from the CSV's rows at each start, so that no step is there twice."""

    def __init__(self, path: Path, rows: Sequence[Mapping[str, float]]) -> None:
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

    def write(self, row: Mapping[str, float]) -> None:
        when = self._began + row.get("seconds", 0)
        event = self._proto.Event(wall_time=when, step=int(row["steps"]))
        for name in row.keys() - {"steps", "seconds"}:
            event.summary.value.add(tag=name, simple_value=row[name])
        self._writer.write(event.SerializeToString())

    def close(self) -> None:
        self._writer.close()
