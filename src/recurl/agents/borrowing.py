"""Guards the envs that an agent trains on against being used, or copied, by someone else."""

import contextlib
import io
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle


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
