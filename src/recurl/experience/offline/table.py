"""A table of past decisions, one row a step, as episodes and spaces."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from numpy import ndarray

from recurl.envs.leaves import Leaf, codes, leaves, nest
from recurl.errors import RecurlError
from recurl.storage.tables import BOOLEAN, Cells, folded

_MOST_CHOICES = 32  # whole numbers that span more are a continuous action
_ENDINGS = ("truncated", "terminated")


class Column(NamedTuple):
    name: str
    values: ndarray
    categories: tuple[str, ...]  # what the codes 0, 1, ... stand for; none for numbers

    @property
    def is_text(self) -> bool:
        return self.categories not in ((), BOOLEAN)


def read_table(
    source: str | os.PathLike[str] | Any,
    *,
    episode: str | None = None,
    time: str | None = None,
    observations: Sequence[str],
    actions: Sequence[str],
    reward: str | None = None,
    action_space: Space | str | None = None,
    ends: str = "truncated",
) -> "Table":
    """Episodes from a CSV file, a Parquet file or a pandas DataFrame, to pass as `data=`.

    A row is one step: what was observed, the action then taken, and the reward for that action.
    The arguments name columns. `episode` tells episodes apart, and `time` orders their rows.
    `ends` says whether the process would have gone on after an episode's last row ("truncated")
    or not ("terminated"), or names a column that is true in the rows which terminate.
    Without `action_space`, an action's range is that of its column.
    """
    seen, taken = ([x] if isinstance(x, str) else list(x or ()) for x in (observations, actions))
    if not (seen and taken):
        raise RecurlError("Name the table's columns of observations and of actions.")
    flags = None if folded(ends) in _ENDINGS else ends
    if episode is None and time is None and flags is None:
        raise RecurlError(
            "Name the column that tells episodes apart, as episode. For one unbroken recording, "
            "name its time."
        )
    if both := [name for name in seen if folded(name) in map(folded, [*taken, reward or ""])]:
        raise RecurlError(
            f"{both[0]!r} is not known before the action is taken, so it is no observation. "
            "Use prev_action or prev_reward for the last step's."
        )
    named = [episode, time, *seen, *taken, reward, flags]
    cells = Cells(source, list(dict.fromkeys(name for name in named if name is not None)))
    for name in filter(None, (episode, time, *seen)):
        cells.require(~cells.is_empty(name), name, "the cell is empty")

    group = np.zeros(len(cells.rows), int) if episode is None else cells.groups(episode)
    order = np.argsort(group, kind="stable") if time is None else _ordered(cells, group, time)
    is_last = np.append(np.diff(group[order]) != 0, True)
    # An episode's last row may hold just its final observation.
    is_step = ~np.all([cells.is_empty(name) for name in taken], 0)
    is_step[order[~is_last | np.append(True, is_last[:-1])]] = True

    def column(name: str, needed: ndarray) -> Column:
        values, categories = cells.values(name)
        cells.require(~(cells.is_empty(name) & needed), name, "the cell is empty")
        cells.require(~(np.abs(values) > 3e38), name, "{cell} is too large")
        return Column(name, np.nan_to_num(values)[order], categories)

    acts = is_step[order]
    is_end = (is_last | np.append(~acts[1:], True)) & acts
    terminated = is_end & (folded(ends) == "terminated")
    if flags is not None:
        raised = column(flags, np.zeros_like(is_step))
        is_flag = np.isin(raised.values, (0, 1)) & (not raised.is_text)
        cells.require(is_flag[np.argsort(order)], flags, "{cell} is neither true nor false")
        is_set = raised.values > 0
        terminated = (is_set | np.append(is_set[1:] & ~acts[1:], False)) & acts
        if episode is None:
            is_end |= terminated
        problem = "the episode ends, yet more of its rows follow"
        cells.require((is_end | ~terminated)[np.argsort(order)], flags, problem)

    rewards = None if reward is None else column(reward, is_step)
    if rewards and rewards.is_text:
        raise cells.error(0, rewards.name, "a reward must be a number")
    rows = np.flatnonzero(acts)
    inputs = [column(name, is_step) for name in seen]
    outputs = [(c := column(name, is_step))._replace(values=c.values[rows]) for name in taken]
    has_final = np.append(~acts[1:], False)[rows]
    given = _space(action_space) if isinstance(action_space, str) else action_space
    table = Table(
        observation_space=_observation_space(inputs),
        action_space=_action_space(outputs, cells) if given is None else given,
        declares_actions=given is not None,
        unordered=[c.name for c in inputs + outputs if c.is_text and not cells.has_order(c.name)],
        observations=inputs,
        actions=outputs,
        rewards=None if rewards is None else rewards.values[rows],
        terminated=terminated[rows],
        is_end=is_end[rows],
        steps=rows,
        following=rows + (~is_end[rows] | has_final),
        rows=cells.rows[order][rows],
        source=cells.source,
    )
    table.arrays(table.observation_space, table.action_space)  # refuses what does not fit
    return table


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Table:
    """What `read_table` returns. Its length is its episodes, and it iterates over them."""

    observation_space: Space
    action_space: Space
    declares_actions: bool
    unordered: list[str]  # columns of text whose codes are merely alphabetical
    observations: list[Column]
    actions: list[Column]
    rewards: ndarray | None  # this and the rest have an entry for each step
    terminated: ndarray
    is_end: ndarray
    steps: ndarray  # where the step's observation lies in its column
    following: ndarray  # and the next one; the same, if the table lacks that
    rows: ndarray
    source: str

    @property
    def categories(self) -> dict[str, tuple[str, ...]]:
        """For each column of text or flags, what its codes stand for."""
        return {c.name: c.categories for c in (*self.observations, *self.actions) if c.categories}

    def __len__(self) -> int:
        return int(self.is_end.sum())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        stops = np.flatnonzero(self.is_end) + 1
        for start, stop in zip([0, *stops], stops, strict=False):
            arrays = self.arrays(self.observation_space, self.action_space, slice(start, stop))
            del arrays["next_observations"]
            yield arrays

    def __repr__(self) -> str:
        return (
            f"Table of {len(self):,} episodes and {len(self.steps):,} steps, with observations "
            f"{self.observation_space} and actions {self.action_space}"
        )

    def place(self, step: int) -> str:
        return f"In {self.source}, row {self.rows[step]}"

    def arrays(self, observation: Space, action: Space, own: slice = slice(None)) -> dict[str, Any]:
        """The steps end to end, in the shapes of these spaces, which may be an env's."""
        seen, following = (
            self._laid_on(observation, "obs", self.observations, rows[own], self.rows[own])
            for rows in (self.steps, self.following)
        )
        return {
            "observations": seen,
            "next_observations": following,
            "actions": self._laid_on(action, "action", self.actions, own, self.rows[own]),
            "rewards": None if self.rewards is None else self.rewards[own],
            "terminations": self.terminated[own],
            "truncations": self.is_end[own] & ~self.terminated[own],
        }

    def _laid_on(
        self, space: Space, root: str, columns: list[Column], own: Any, rows: ndarray
    ) -> Any:
        arrays = []
        for leaf, used in _columns_of(space, root, columns):
            values = np.stack([column.values[own] for column in used], 1)
            if root == "action" or not isinstance(leaf.space, Box):
                self._check_within(leaf, used, values, rows)
            is_exact = leaf.dtype.kind == "f" or (values == values.astype(leaf.dtype)).all()
            arrays.append(values.astype(leaf.dtype if is_exact else float).reshape(-1, *leaf.shape))
        return nest(space, iter(arrays))

    def _check_within(self, leaf: Leaf, used: list[Column], values: ndarray, rows: ndarray) -> None:
        if isinstance(leaf.space, Box):
            low, high = leaf.space.low.ravel().astype(float), leaf.space.high.ravel()
            slack = np.nan_to_num(5e-5 * (high - low), posinf=0)
            is_inside = (values >= low - slack) & (values <= high + slack)
        else:
            counts, low = codes(leaf.space)
            is_inside = (values >= low) & (values < low + counts) & (values == values.round())
        for step, entry in np.argwhere(~is_inside)[:1]:
            raise RecurlError(
                f"In {self.source}, row {rows[step]}, column {used[entry].name!r}: "
                f"{values[step, entry]:g} is outside {leaf.space}."
            )


class ColumnNames:
    """What an agent keeps of its table: each column's name and categories, in its spaces' order."""

    def __init__(self) -> None:
        self.observations: dict[str, tuple[str, ...]] = {}
        self.actions: dict[str, tuple[str, ...]] = {}

    def take(self, table: Table, observation: Space, action: Space) -> None:
        new = ColumnNames()
        new.observations, new.actions = (
            {c.name: c.categories for _, used in _columns_of(space, "", columns) for c in used}
            for space, columns in ((observation, table.observations), (action, table.actions))
        )
        new.require_same_as(self)
        vars(self).update(vars(new))

    def require_same_as(self, earlier: "ColumnNames") -> None:
        """An error if a network that learned from the `earlier` table would misread this one."""
        for new, old in (self.observations, earlier.observations), (self.actions, earlier.actions):
            is_shuffled = set(new) == set(old) and list(new) != list(old)
            texts = ([x for x in own.values() if x not in ((), BOOLEAN)] for own in (new, old))
            if new and old and (is_shuffled or next(texts) != next(texts)):
                raise RecurlError(
                    f"The agent learned from the columns and categories {old}, but this table has "
                    f"{new}. Give the same order; a DataFrame can declare its categories."
                )

    def state_dict(self) -> dict[str, Any]:
        return {
            key: [[name, list(x)] for name, x in own.items()] for key, own in vars(self).items()
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        earlier = ColumnNames()
        for key in vars(earlier):
            setattr(earlier, key, {str(name): tuple(map(str, x)) for name, x in saved[key]})
        self.require_same_as(earlier)
        if not self.actions:
            vars(self).update(vars(earlier))


def _columns_of(space: Space, root: str, columns: list[Column]) -> list[tuple[Leaf, list[Column]]]:
    found, rest = list(leaves(space, root)), iter(columns)
    if isinstance(space, Dict):
        return [(leaf, _named(leaf, columns)) for leaf in found]
    if sum(math.prod(leaf.shape) for leaf in found) != len(columns):
        raise RecurlError(f"The columns {[c.name for c in columns]} do not fill {space}.")
    return [(leaf, [next(rest) for _ in range(math.prod(leaf.shape))]) for leaf in found]


def _named(leaf: Leaf, columns: list[Column]) -> list[Column]:
    """A Dict orders its keys by itself, so its columns go by name: "goal", or "goal_x", ..."""
    key = folded(leaf.path[-1])
    used = [column for column in columns if column.name == leaf.path[-1]]
    used = used or [
        c for c in columns if re.fullmatch(rf"{re.escape(key)}([\W_\d].*)?", folded(c.name))
    ]
    if len(used) != math.prod(leaf.shape):
        raise RecurlError(
            f"{leaf.name} needs {math.prod(leaf.shape)} column(s) named {key}, or {key}_0, "
            f"{key}_1 and so on. There are {len(used)} among {[c.name for c in columns]}."
        )
    return used


def _ordered(cells: Cells, group: ndarray, time: str) -> ndarray:
    """The rows by episode and time. A date is read in the one way that leaves no gap."""
    orders, errors = [], []
    for times in cells.times(time):
        order = np.lexsort((times, group))
        pairs = np.flatnonzero(np.diff(group[order]) == 0)
        steps = np.diff(times[order])[pairs]
        usual = np.quantile(steps, 0.5, method="lower") if len(steps) else 0
        is_regular = len(steps) and np.mean(np.abs(steps - usual) <= 0.12 * usual) >= 0.5
        is_gap = (steps > 1.6 * usual) & is_regular
        if (steps == 0).any():
            at, problem = pairs[(steps == 0).argmax()], "its episode has this time in row {} too"
        elif is_gap.any():
            at, problem = (
                pairs[is_gap.argmax()],
                (
                    f"steps are missing since row {{}}; the usual one is {usual:g}. Fill the "
                    "gap, begin a new episode there, or sort the rows and leave out time"
                ),
            )
        else:
            orders.append(order)
            continue
        errors.append(cells.error(order[at + 1], time, problem.format(cells.rows[order[at]])))
    if not orders:
        raise errors[0]
    if (differs := orders[0] != orders[-1]).any():
        problem = "day and month could be either way round. Write dates as 2024-01-31"
        raise cells.error(orders[0][differs.argmax()], time, problem)
    return orders[0]


def _observation_space(columns: list[Column]) -> Space:
    """One vector, unless there are categories; then a key for each column."""
    is_fine = any(0 < c.values.std() < 1e-4 * np.abs(c.values).max() for c in columns)
    dtype = np.float64 if is_fine else np.float32  # or the offset would round the rest away
    if not any(column.is_text for column in columns):
        return Box(-np.inf, np.inf, (len(columns),), dtype)
    number = Box(-np.inf, np.inf, (), dtype)
    return Dict([(c.name, Discrete(len(c.categories)) if c.is_text else number) for c in columns])


def _action_space(columns: list[Column], cells: Cells) -> Space:
    parts: list[Any] = []
    for name, values, categories in columns:
        low, high = values.min(), values.max()
        if categories:
            parts.append(Discrete(len(categories)))
        elif high - low < _MOST_CHOICES and (values == values.round()).all():
            parts.append(Discrete(int(high - low) + 1, start=int(low)))
        elif low == high:
            raise cells.error(0, name, f"every row has {low:g}, so give its range as action_space")
        else:
            parts.append(Box(np.float32(low), np.float32(high), ()))
    if all(isinstance(part, Box) for part in parts):
        return Box(np.stack([part.low for part in parts]), np.stack([part.high for part in parts]))
    if any(isinstance(part, Box) for part in parts):
        return Dict([(column.name, part) for column, part in zip(columns, parts, strict=True)])
    if len(parts) == 1:
        return parts[0]
    return MultiDiscrete([part.n for part in parts], start=[part.start for part in parts])


def _space(text: str) -> Space:
    """As it is typed on the command line: "0:1,-5:5" for ranges, or "3,2" for choices."""
    entries = [entry.split(":") for entry in text.split(",")]
    try:
        if all(len(entry) == 1 for entry in entries):
            counts = [int(count) for (count,) in entries]
            return Discrete(counts[0]) if len(counts) == 1 else MultiDiscrete(counts)
        low, high = np.array(entries, np.float32).T
        return Box(low, high)
    except (ValueError, AssertionError):
        raise RecurlError(
            "action_space must give each action's range, as in 0:1,-5:5, or its number of "
            f"choices, as in 3,2; not {text!r:.80}."
        ) from None
