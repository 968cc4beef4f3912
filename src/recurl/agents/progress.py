"""Progress bars in a terminal or a notebook; in a log, a line now and then."""

import sys
import time
from typing import Any, Self

from recurl.wording import counted

_SECONDS_BETWEEN_LINES = 5.0
_LAYOUT = "{percentage:3.0f}% |{bar:24}| {desc}, {remaining} left"


class Bars:
    """One for each name."""

    def __init__(self) -> None:
        self._starts: dict[str, tuple[float, float]] = {}  # the first report's time and steps
        self._scores: dict[str, float] = {}  # of the latest evaluation
        self._bars: dict[str, Any] = {}
        self._unprinted: dict[str, str] = {}
        self._printed = time.perf_counter()
        self._redraws = sys.stderr.isatty() or hasattr(sys.stderr, "pub_thread")  # ipykernel's

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for bar in self._bars.values():
            bar.close()
        self._print()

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
        if self._redraws:
            self._draw(name, text, min(steps, total) - start, total - start)
            return
        self._unprinted[name] = text
        if now - self._printed > _SECONDS_BETWEEN_LINES:
            self._print()

    def _draw(self, name: str, text: str, done: float, total: int) -> None:
        if name not in self._bars:
            from tqdm import tqdm

            class Bar(tqdm):
                monitor_interval = 0  # no thread, which a fork or the seeding would notice

            self._bars[name] = Bar(
                None, text, total, initial=done, miniters=1, mininterval=0.25, bar_format=_LAYOUT
            )
        bar = self._bars[name]
        bar.set_description_str(text, refresh=False)
        bar.update(done - bar.n)

    def _print(self) -> None:
        for name in sorted(self._unprinted):
            print(self._unprinted.pop(name), file=sys.stderr, flush=True)
        self._printed = time.perf_counter()


def print_above_bars(text: str) -> None:
    from tqdm import tqdm

    tqdm.write(text, sys.stderr)
