"""What users have done after each update: their own functions, and a progress bar."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from recurl.agents.metrics import Metrics
from recurl.agents.progress import Bars
from recurl.errors import RecurlError

Callback = Callable[[Metrics], object]
Callbacks = Callback | Sequence[Callback] | None


def functions_in(callback: Callbacks) -> list[Callback]:
    listed = callback if isinstance(callback, list | tuple) else [callback]
    for function in listed:
        if not (function is None or callable(function)):
            raise RecurlError(
                f"callback must be a function of the metrics, or a list of such; got a "
                f"{type(function).__name__}. Write def callback(metrics): ..., and return False "
                "to stop."
            )
    return [function for function in listed if callable(function)]


@contextlib.contextmanager
def following(
    callback: Callbacks, progress_bar: bool, start: int, end: int
) -> Iterator[Callable[[Metrics], bool]]:
    """A function to call after each update. It says whether a callback has asked to stop."""
    functions = functions_in(callback)
    with Bars() if progress_bar else contextlib.nullcontext() as bars:

        def should_stop(metrics: Metrics) -> bool:
            if bars:
                bars.show("", metrics, end, start)
            answers = [function(metrics) for function in functions]
            return any(answer is False or answer is np.False_ for answer in answers)

        yield should_stop
