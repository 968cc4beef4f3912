"""Progress bars, for a terminal, a notebook or a log. Users' text is never read as markup."""

import sys
import time
from typing import Any, Self

from recurl.wording import counted

_SECONDS_BETWEEN_LINES = 5.0
_SECONDS_BETWEEN_REDRAWS = 0.25
_NOTEBOOK_BAR = 24  # characters


class Bars:
    """A progress bar for each run; without a terminal, a line now and then, and at the end."""

    def __init__(self) -> None:
        self._starts: dict[str, tuple[float, float]] = {}  # the first report's time and steps
        self._scores: dict[str, float] = {}  # of the latest evaluation
        self._unprinted: dict[str, str] = {}
        self._printed = time.perf_counter()
        self._tasks: dict[str, Any] = {}
        # There rich needs ipywidgets, but every notebook redraws a line after a carriage return.
        self._in_notebook = hasattr(sys.stderr, "pub_thread")  # ipykernel's stream
        self._drawn = 0  # the width of that line
        self._progress = _progress() if sys.stderr.isatty() and not self._in_notebook else None

    def __enter__(self) -> Self:
        if self._progress:
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._progress:
            self._progress.stop()
        self._print()
        if self._drawn:
            print(file=sys.stderr)

    def show(self, name: str, metrics: dict[str, float], total: int, start: int = 0) -> None:
        """The bar spans the step counts from `start` to `total`."""
        now, steps = time.perf_counter(), metrics["steps"]
        began, first = self._starts.setdefault(name, (now, steps))
        if "eval_return" in metrics:
            self._scores[name] = metrics["eval_return"]
        text = f"{name}{': ' if name else ''}{counted(int(steps), 'step')}"
        text += f", {(steps - first) / (now - began):,.0f}/s" if now > began else ""
        text += f", return {metrics['return']:.4g}" if "return" in metrics else ""
        text += f", evaluation {self._scores[name]:.4g}" if name in self._scores else ""
        if self._progress:
            if name not in self._tasks:
                self._tasks[name] = self._progress.add_task(
                    "", total=total - start, completed=steps - start
                )
            self._progress.update(self._tasks[name], completed=steps - start, description=text)
            return
        if self._in_notebook:
            share = min(1, (steps - start) / max(1, total - start))
            bar = "\N{FULL BLOCK}" * round(share * _NOTEBOOK_BAR)
            text = f"{share:4.0%} |{bar:{_NOTEBOOK_BAR}}| {text}"
        self._unprinted[name] = text
        pause = _SECONDS_BETWEEN_REDRAWS if self._in_notebook else _SECONDS_BETWEEN_LINES
        if now - self._printed > pause:
            self._print()

    def _print(self) -> None:
        for name in sorted(self._unprinted):
            text = self._unprinted.pop(name)
            if self._in_notebook:
                self._drawn = max(self._drawn, len(text))
                print(f"\r{text:{self._drawn}}", end="", file=sys.stderr, flush=True)
            else:
                print(text, file=sys.stderr, flush=True)
        self._printed = time.perf_counter()


def _progress() -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    columns = BarColumn(), TextColumn("{task.description}", markup=False), TimeRemainingColumn()
    return Progress(
        *columns,
        console=Console(stderr=True),
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),  # what goes to a file or a pipe must stay there
    )
