"""A worker: it steps its share of the envs, and answers in shared memory.

The pipe carries an empty message to ask for a step, and another when it is done. Anything else is
a pickled `(serial number, method, arguments)`, or its answer `(serial number, result, failure)`.
The worker stops when the pipe is closed.
"""

import contextlib
import gc
import io
import math
import multiprocessing
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from recurl.envs.fingerprint import checksums, surroundings
from recurl.envs.infos import LOGGED
from recurl.envs.leaves import Arrays
from recurl.envs.randomness import seed_global_generators
from recurl.envs.spaces import Spaces
from recurl.envs.vector.serial import SerialEnvs
from recurl.envs.workers.waiting import Watch
from recurl.errors import BadValue

STEP = b""
_CACHE_LINE = 64  # bytes

Columns = Mapping[str, tuple[tuple[int, ...], np.dtype]]


class Parcel:
    """Makes a worker's envs. It is pickled only where it must be, and unpickled only there."""

    def __init__(self, content: Callable[[], SerialEnvs] | bytes) -> None:
        self._content = content

    def open(self) -> SerialEnvs:
        content = self._content
        return (pickle.loads(content) if isinstance(content, bytes) else content)()

    def __reduce__(self) -> tuple[Any, ...]:
        content = self._content
        return Parcel, (content if isinstance(content, bytes) else cloudpickle.dumps(content),)


class Board:
    """Arrays [B, ...] in one block of shared memory, which has no name and so cannot be left."""

    def __init__(self, spaces: Spaces, size: int, logged: int = 0) -> None:
        flag, action = ((), np.dtype(bool)), spaces.packed(spaces.no_action(1))
        self._columns: Columns = {
            **{leaf.name: (leaf.shape, leaf.dtype) for leaf in spaces.leaves},
            "action_mask": ((0 if spaces.choices is None else int(spaces.choices.sum()),), flag[1]),
            "action": (action.shape[1:], action.dtype),
            "report": ((LOGGED + logged,), np.dtype(float)),
            "reward": ((), np.dtype(float)),
            **dict.fromkeys(("episode_start", "waiting", "terminated", "truncated"), flag),
        }
        self._size = size
        self._memory = multiprocessing.RawArray("b", sum(map(self._bytes, self._columns)))

    def arrays(self, rows: slice = slice(None)) -> Arrays:
        arrays, offset = {}, 0
        for name, (shape, dtype) in self._columns.items():
            arrays[name] = np.ndarray((self._size, *shape), dtype, self._memory, offset)[rows]
            offset += self._bytes(name)
        return arrays

    def _bytes(self, name: str) -> int:
        shape, dtype = self._columns[name]
        return -(-self._size * math.prod(shape) * dtype.itemsize // _CACHE_LINE) * _CACHE_LINE


class Failure(NamedTuple):
    """An exception on its way to the parent, which may be unable to unpickle it."""

    pickled: bytes
    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        summary = "".join(traceback.format_exception_only(error)).strip()
        return cls(pickled, summary, "".join(traceback.format_exception(error)).strip())

    def error(self) -> BaseException:
        try:
            error: BaseException = pickle.loads(self.pickled)
        except Exception:
            error = RuntimeError(self.summary)
        error.add_note(f"In its worker: {self.traceback}")
        return error


def serve(parcel: Parcel, board: Board, rows: slice, pipe: Connection, may_spin: bool) -> None:
    """A worker's whole life."""
    for number in (signal.SIGINT, signal.SIGTERM):  # the parent decides, and may want a checkpoint
        signal.signal(number, lambda *_: None)  # SIG_IGN would pass to an env's own children
    gc.freeze()  # searching the objects that a fork inherits would copy them all
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # a fork would wait for ever for its parent's threads
    worker, watch = _Worker(parcel, board.arrays(rows), rows.start), Watch(pipe, may_spin)
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                pipe.send_bytes(worker.answer(pipe.recv_bytes()))
                watch.wait(0)
    finally:
        worker.close()


class _Worker:
    def __init__(self, parcel: Parcel, arrays: Arrays, first: int) -> None:
        self._parcel, self._arrays, self._first = parcel, arrays, first
        self._envs: Any = None

    def answer(self, message: bytes) -> bytes:
        serial, method, arguments = pickle.loads(message) if message else (None, "step", ())
        try:
            result = getattr(self, method)(*arguments)
            return pickle.dumps((serial, result, None)) if message else STEP
        except BaseException as error:  # sys.exit too
            if isinstance(error, BadValue):
                error.index += self._first
            return pickle.dumps((serial, None, Failure.of(error)))

    def open(self) -> None:
        self._envs = self._parcel.open()

    def reset(self, seed: int) -> list[str]:
        """Returns the names of the arrays that these envs fill."""
        seed_global_generators(seed + self._first)
        return self._publish(self._envs.reset(seed + self._first))

    def step(self) -> None:
        arrays = self._arrays
        step = self._envs.step(arrays["action"].copy(), arrays["waiting"])  # an env may keep it
        self._publish(step.observations)
        arrays["reward"][:] = step.reward
        arrays["terminated"][:], arrays["truncated"][:] = step.terminated, step.truncated
        arrays["report"][:] = np.nan if step.report is None else step.report

    def forward(self, method: str, request: bytes) -> bytes:
        arguments, keywords = pickle.loads(request)
        return cloudpickle.dumps(getattr(self._envs, method)(*arguments, **keywords))

    def surroundings(self) -> dict[str, int]:
        return checksums(surroundings(self._envs.envs[0], is_closed=True))

    def state_dict(self) -> dict[str, Any]:
        return self._envs.state_dict()

    def replay(self, saved: dict[str, Any], *position: Any) -> list[str]:
        seed_global_generators(saved["seed"])
        return self._envs.replay(saved, *position)

    def pack(self) -> bytes:
        """The content of a parcel of these envs as they are now."""
        envs, file = self._envs, io.BytesIO()
        _Packer(file).dump(lambda: envs)
        return file.getvalue()

    def close(self) -> None:
        if self._envs is not None:
            self._envs.close()

    def _publish(self, observations: Arrays) -> list[str]:
        for name, array in observations.items():
            self._arrays[name][...] = array
        return list(observations)


class _Packer(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Connection):  # its number would mean another file in another process
            raise TypeError("An env that holds a pipe cannot be copied.")
        return super().reducer_override(value)


def logged_envs(
    envs: Callable[[], list[Any]],
    spaces: Spaces,
    masks: bool,
    first: int,
    log_info: tuple[str, ...],
) -> SerialEnvs:
    batch = SerialEnvs(envs(), spaces, masks, first, log_info)
    batch.expect_checkpoints()
    return batch
