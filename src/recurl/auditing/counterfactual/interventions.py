"""What a replay changes in the program's own computation, so that its rows can be told apart."""

import copy
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import MultivariateNormal, Normal

from recurl.auditing import sites
from recurl.auditing.probes.operations import SEQUENCES
from recurl.auditing.probes.patches import all_classes

RECURRENT = SEQUENCES | {f"{name}_cell" for name in SEQUENCES}
MOST_STATISTICS = 50_000
Statistics = dict[Any, list[Any]]
"""The values that each place in the code computed, in order."""


def without_memory(name: str, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Runs one of PyTorch's recurrent operators with every step from a state of zeros.

    A prediction then depends on its own step alone, even where state leaks between episodes.
    """

    def zeros(state: Any, rows: int | None = None) -> Any:
        if not isinstance(state, Tensor):
            return [zeros(part, rows) for part in state]
        return state * 0 if rows is None else (state[:, :1] * 0).repeat(1, rows, 1)

    if name not in SEQUENCES:
        return function(args[0], zeros(args[1]), *args[2:])
    x, is_packed = args[0], isinstance(args[1], Tensor) and not args[1].is_floating_point()
    state, *options = args[2:] if is_packed else args[1:-1]
    if options[-1]:  # bidirectional, and so no memory
        return function(*args)
    rows = x.reshape(1, -1, x.shape[-1])
    if is_packed:
        columns = torch.arange(int(args[1][0]))
        last = (args[1].cumsum(0) - args[1])[(args[1][:, None] > columns).sum(0) - 1] + columns
    else:
        last = torch.arange(rows.shape[1]).view(x.shape[:2]).select(int(args[-1]), -1)
    output, *ends = function(rows, zeros(state, rows.shape[1]), *options, False)
    return output.view(*x.shape[:-1], -1), *(end[:, last] for end in ends)


def shift_gaussian_draws() -> None:
    """Draws about 0.9 of the mean, so that a draw's log-probability depends on the observation.

    With the same noise and a fixed deviation, it would be the same for any mean.
    """

    def shifted(draw: Any) -> Any:
        return lambda self, *args, **kwargs: draw(self, *args, **kwargs) - 0.1 * self.loc.detach()

    for cls, name in ((Normal, "sample"), (Normal, "rsample"), (MultivariateNormal, "rsample")):
        setattr(cls, name, shifted(getattr(cls, name)))


class HeldStatistics:
    """Records the control's batch statistics, or puts them in place of a later replay's own.

    Through a running normaliser, every observation or reward would reach every row.
    """

    def __init__(self, held: Statistics | None) -> None:
        self.recorded: Statistics = {}
        self._held = None if held is None else {key: iter(seen) for key, seen in held.items()}
        self._count = 0
        for name in ("mean", "std", "var"):
            setattr(np, name, self._of_numpy(getattr(np, name)))
        for cls in all_classes().values():
            if re.search("(?i)running|welford", cls.__name__) and nn.Module not in cls.__mro__:
                for name in {"update", "push"} & set(vars(cls)):
                    setattr(cls, name, self._of_object(vars(cls)[name]))

    def over_batch(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        """For a call of mean, std or var. One that keeps the first axis is no statistic."""
        axes = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
        if not (axes is None or isinstance(axes, bool) or 0 in np.ravel(axes)):
            return result
        held = self._exchange(result)
        return held if np.shape(held) == np.shape(result) else result

    def _exchange(self, value: Any) -> Any:
        place = sites.stack(2)
        if self._held is not None:
            return next(self._held.get(place, iter(())), value)
        self._count += 1
        if self._count <= MOST_STATISTICS:
            kept = value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)
            self.recorded.setdefault(place, []).append(kept)
        return value

    def _of_numpy(self, function: Any) -> Any:
        return lambda *args, **kwargs: self.over_batch(args, kwargs, function(*args, **kwargs))

    def _of_object(self, method: Any) -> Any:
        """Welford's algorithm takes no mean: it updates an object, one sample at a time."""

        def update(owner: Any, *args: Any, **kwargs: Any) -> Any:
            result, state = method(owner, *args, **kwargs), getattr(owner, "__dict__", {})
            kinds = np.ndarray, np.generic, Tensor, int, float
            state.update(self._exchange({k: v for k, v in state.items() if isinstance(v, kinds)}))
            return result

        return update
