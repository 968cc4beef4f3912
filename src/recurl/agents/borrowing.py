"""Guards the envs that an agent trains on against being used, or copied, by someone else."""

import contextlib
import io
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from recurl.envs.maker import EnvMaker


class Borrowing:
    """Evaluating on the very env that is trained on leaves it out of step with the memory."""

    def __init__(self) -> None:
        self._has_played = False  # outside training, since the last rollout
        self._as_left: object = None

    def note_play(self) -> None:
        self._has_played = True

    def note_training(self, maker: EnvMaker | None) -> None:
        self._has_played, self._as_left = False, maker and maker.fingerprint()

    def has_moved(self, maker: EnvMaker | None) -> bool:
        may_have = self._has_played and self._as_left is not None
        return may_have and maker is not None and self._as_left != maker.fingerprint()


def holds_a_pipe(*things: object) -> bool:
    """Whether a copy of `things` would hold a pipe, and close the original's when it is dropped."""
    pipes = []

    class Search(cloudpickle.Pickler):
        def persistent_id(self, thing: Any) -> int | None:
            if isinstance(thing, Connection):
                pipes.append(thing)
            return 0 if pipes else None

    with contextlib.suppress(Exception):  # the real copy will say what else it cannot take
        Search(io.BytesIO(), buffer_callback=lambda _: None).dump(things)
    return bool(pipes)
