"""Logged episodes, checked against an agent's spaces and laid end to end."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from numpy import ndarray

from recurl.envs import masks
from recurl.envs.actions import STAND_IN
from recurl.envs.checks import ValueChecker, check_finite
from recurl.envs.leaves import Arrays, Leaf, leaves
from recurl.envs.spaces import Spaces
from recurl.errors import BadValue, RecurlError
from recurl.experience.offline.table import Table
from recurl.policy.policy import History

# What `record` and Minari call each array; then D4RL, the library imitation, and Gymnasium.
_NAMES = {
    "observations": ("observations", "obs"),
    "next_observations": ("next_observations", "next_obs"),
    "actions": ("actions", "acts"),
    "rewards": ("rewards", "rews"),
    "terminations": ("terminations", "terminals", "terminal", "terminated", "terminateds"),
    "truncations": ("truncations", "timeouts", "truncated", "truncateds"),
    "dones": ("dones", "done"),
}
_FLAGS = ("terminations", "truncations", "dones", "episode_starts")


class Needs(NamedTuple):
    """What an agent asks of its data, beyond observations and actions."""

    rewards: bool = False
    values: bool = False  # so it must tell a termination from a time limit
    order: bool = False  # it has a memory, or reads earlier steps
    masks: bool = False  # from the infos, if the data has them


class _Episodes(NamedTuple):
    """One or several, in the layout of a `Dataset`."""

    observations: Arrays
    action: ndarray
    reward: ndarray
    terminated: ndarray
    lengths: ndarray


class Dataset:
    """Episode i has the rows `starts[i]` to `starts[i] + lengths[i]`, inclusive.

    As in a rollout, its last row holds only the final observation. Where the data lacks that, the
    one before stands in, so that no reward is lost.
    """

    def __init__(self, data: Any, spaces: Spaces, needs: Needs) -> None:
        if not (parts := list(_episodes(data, spaces, needs))):
            raise RecurlError("The data holds no episode.")
        self.observations = {
            name: _joined([part.observations[name] for part in parts])
            for name in parts[0].observations
            if all(name in part.observations for part in parts)
        }
        self.action, self.reward, self.terminated, self.lengths = (
            _joined(arrays) for arrays in zip(*(part[1:] for part in parts), strict=True)
        )
        self.starts = (self.lengths + 1).cumsum() - self.lengths - 1
        self.checksum = zlib.crc32(self.action.tobytes(), zlib.crc32(self.lengths.tobytes()))
        self._is_unit_box = spaces.is_unit_box
        for leaf in spaces.leaves:
            _check_scale(self.observations[leaf.name], leaf)

    def __len__(self) -> int:
        return len(self.lengths)

    def rows_of(self, episodes: ndarray, with_final: bool = False) -> ndarray:
        counts = self.lengths[episodes] + with_final
        offsets = self.starts[episodes] - (counts.cumsum() - counts)
        return offsets.repeat(counts) + np.arange(counts.sum())

    def episodes_of(self, rows: ndarray) -> ndarray:
        return self.starts.searchsorted(rows, "right") - 1

    def bounds(self, rows: ndarray) -> tuple[ndarray, ndarray]:
        """The first and the last row of the episodes that these rows are in."""
        episodes = self.episodes_of(rows)
        return self.starts[episodes], self.starts[episodes] + self.lengths[episodes]

    def inputs(self, rows: ndarray, history: History) -> Arrays:
        """What a policy reads at `rows`, of any shape."""
        before = history.inputs(self.action[rows - 1], self.reward[rows - 1], self._is_unit_box)
        return {name: array[rows] for name, array in self.observations.items()} | before

    def __deepcopy__(self, memo: object) -> Self:
        return self  # nothing writes to it, and it may be large


def _joined(arrays: Any) -> ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _episodes(data: Any, spaces: Spaces, needs: Needs) -> Iterator[_Episodes]:
    if isinstance(data, Table):
        yield _end_to_end(data.arrays(spaces.observation, spaces.action), spaces, needs, data.place)
        return
    if _field(data, "actions") is not None:
        yield _end_to_end(data, spaces, needs, None)
        return
    if hasattr(data, "iterate_episodes"):
        require_same_units(data.observation_space, spaces.observation, "obs")
        require_same_units(data.action_space, spaces.action, "action")
        data = data.iterate_episodes()
    if (
        isinstance(data, Mapping | np.ndarray)
        or not isinstance(data, Iterable)
        or hasattr(data, "iloc")
    ):
        raise RecurlError(
            "data must be a table from recurl.read_table; a list of episodes, each with "
            "'observations' and 'actions'; one dict of such arrays; or a Minari data set. It is "
            f"{_described(data)}."
        )
    for index, episode in enumerate(data):
        try:
            found = _read(episode, spaces, needs)
            if len(found.lengths) > 1:
                problem = "the episode ends, yet more steps follow; give each as an entry"
                raise BadValue(problem, int(found.lengths[0]) - 1)
        except BadValue as error:
            raise RecurlError(f"Data, episode {index}, step {error.index}: {error}.") from None
        except RecurlError as error:
            raise RecurlError(f"Data, episode {index}: {error}") from None
        yield found


def _end_to_end(
    data: Any, spaces: Spaces, needs: Needs, where: Callable[[int], str] | None
) -> _Episodes:
    """One array for all episodes, with flags that say where they end."""
    if all(_field(data, name) is None for name in (*_FLAGS, "next_observations")):
        raise RecurlError(
            "The data does not say where its episodes end, so memory would run on across them. "
            "Add 'terminations' and 'truncations', or pass a list with a dict for each episode."
        )
    ends = np.zeros(0, bool)
    try:
        ends, _ = _ends(data, len(_picked(_field(data, "actions"), spaces.parts[0].leaf)), needs)
        return _read(data, spaces, needs)
    except BadValue as error:
        before = np.flatnonzero(ends[: error.index]) + 1
        place = f"episode {len(before)}, step {error.index - before.max(initial=0)}"
        place = where(error.index) if where else f"Data, {place} (row {error.index})"
        raise RecurlError(f"{place}: {error}.") from None
    except RecurlError as error:
        raise RecurlError(f"Data: {error}") from None


def _read(data: Any, spaces: Spaces, needs: Needs) -> _Episodes:
    for name in ("observations", "actions", *["rewards"] * needs.rewards):
        if _field(data, name) is None:
            why = f", which {'this algorithm' if needs.values else 'prev_reward'} needs"
            raise RecurlError(
                f"it has no {name!r}{why * (name == 'rewards')}. It is {_described(data)}."
            )
    action = read_actions(_field(data, "actions"), spaces)
    if not (length := len(action)):
        raise RecurlError("it has no step. Leave it out.")
    seen = _observations(data, "observations", spaces, length)
    if spaces.mask_leaves:
        acted_on = {leaf.name: seen[leaf.name][:length] for leaf in spaces.mask_leaves}
        check_allowed(action, masks.observed(acted_on, spaces.mask_leaves), spaces)
    reward = _column(data, "rewards", length).astype(np.float32)
    check_finite("the reward", reward)

    ends, terminated = _ends(data, length, needs)
    following = None
    if _field(data, "next_observations") is not None:
        following = _observations(data, "next_observations", spaces, length)
        ends |= _breaks(seen, following, ends, needs)
    ends[-1] = True
    stops, observations = np.flatnonzero(ends) + 1, {}
    for name, array in seen.items():
        final = (following or seen)[name][stops - 1]
        final[-1] = array[-1] if len(array) > length else final[-1]
        observations[name] = np.insert(array[:length], stops, final, 0)
    if needs.masks and (mask := _masks(data, stops, spaces)) is not None:
        observations["action_mask"] = mask
    steps = (np.insert(array, stops, 0, 0) for array in (action, reward, terminated))
    return _Episodes(observations, *steps, np.diff(stops, prepend=0))  # type: ignore[call-arg]


def _observations(data: Any, key: str, spaces: Spaces, length: int) -> Arrays:
    arrays = {leaf.name: _rows(_field(data, key), leaf) for leaf in spaces.leaves}
    for name, array in arrays.items():
        if len(array) not in (length, length + 1):
            raise RecurlError(
                f"{name} has {len(array)} rows for {length} actions. It needs one for each "
                "action, and may end with the final observation."
            )
    ValueChecker(spaces).check(arrays)
    return arrays


def _ends(data: Any, length: int, needs: Needs) -> tuple[ndarray, ndarray]:
    """[N] each: whether the flags end an episode after this step, and whether it terminates."""
    terminated, truncated, done, starts = (_flags(data, name, length) for name in _FLAGS)
    if done[0] and not done[-1] and not (done[1:] & done[:-1]).any():
        raise RecurlError(
            "'dones' is set in the first row and not in the last, as if it marked the episodes' "
            "starts. If it does, name it 'episode_starts'."
        )
    if _field(data, "terminations") is None:
        if needs.values and done.any() and _field(data, "truncations") is None:
            raise RecurlError(
                "'dones' does not tell a termination from a time limit, and values depend on "
                "that. Give 'terminations' and 'truncations' instead."
            )
        terminated = done & ~truncated
    if needs.values and starts.any() and all(_field(data, name) is None for name in _FLAGS[:3]):
        raise RecurlError(
            "'episode_starts' does not tell a termination from a time limit, and values depend on "
            "that. Add 'terminations'."
        )
    return terminated | truncated | done | np.append(starts[1:], False), terminated


def _breaks(seen: Arrays, following: Arrays, ends: ndarray, needs: Needs) -> ndarray:
    """[N]: where a step led elsewhere than to the next row, as at a time limit with no flag."""
    length, breaks = len(ends), np.zeros_like(ends)
    for name, array in seen.items():
        differs = array[1:length] != following[name][: length - 1]
        breaks[:-1] |= differs.any(tuple(range(1, differs.ndim)))
    if needs.order and (breaks & ~ends).sum() > max(length / 2, 8):
        raise RecurlError(
            "most steps are not followed by their next observation, so they are shuffled, and no "
            "memory can be learned from them. Give them in order, or use core='none'."
        )
    return breaks


def _flags(data: Any, name: str, length: int) -> ndarray:
    if np.ndim(value := _field(data, name)) == 0 and value in (0, 1):  # for the whole episode
        return (np.arange(length) == length - 1) & bool(value)
    flags = _column(data, name, length)
    for index in np.flatnonzero((flags != 0) & (flags != 1))[:1]:
        raise BadValue(f"{name} holds {flags[index]:g}, which is neither true nor false", index)
    return flags == 1


def _masks(data: Any, stops: ndarray, spaces: Spaces) -> ndarray | None:
    """The info of a step has the mask for the next. No target reads an episode's first."""
    infos = _field(data, "infos")
    after = next((infos[k] for k in masks.NAMES if isinstance(infos, Mapping) and k in infos), None)
    if after is None:
        return None
    after = np.nan_to_num(np.array(after, float), nan=1)[-stops[-1] :]  # Minari has reset's too
    flags = masks.of_batch(after, spaces, stops[-1])
    flags[stops - 1] |= ~flags[stops - 1].any(1, keepdims=True)
    return np.insert(flags, np.append(0, stops[:-1]), True, 0)


def require_same_units(theirs: Space, ours: Space, root: str) -> None:
    """Other bounds may mean other units, as after RescaleAction, or may not. Nothing says which."""
    own = {leaf.name: leaf.space for leaf in leaves(ours, root)}
    for name, space in ((leaf.name, leaf.space) for leaf in _leaves_or_none(theirs, root)):
        if name in own and not _are_alike(space, own[name]):
            raise RecurlError(
                f"The data's {name} is in {space}, but the env's in {own[name]}. Wrap the env as "
                "it was for recording, or leave it out. If the units are the same, pass the "
                "episodes as a list."
            )


def _leaves_or_none(space: Space, root: str) -> list[Leaf]:
    try:
        return list(leaves(space, root))
    except RecurlError:  # it has a part, such as a mission, that no agent reads
        return []


def _are_alike(a: Space, b: Space) -> bool:
    if not (isinstance(a, Box) and isinstance(b, Box) and a.shape == b.shape):
        return isinstance(a, Box) or isinstance(b, Box) or a == b
    ours, theirs = (np.array([x.low, x.high], float).clip(-STAND_IN, STAND_IN) for x in (a, b))
    return np.allclose(ours, theirs, rtol=1e-3)


def _check_scale(values: ndarray, leaf: Leaf) -> None:
    """Envs do overstep their own bounds, but not as degrees overstep radians."""
    if not isinstance(leaf.space, Box):
        return
    low, high = leaf.space.low.astype(float), leaf.space.high.astype(float)
    values, margin = (
        values[:: 1 + len(values) // 1000],
        np.where(high > low, 5 * (high - low), np.inf),
    )
    if (((values < low - margin) | (values > high + margin)).mean(0) > 0.1).any():
        raise RecurlError(
            f"The data's {leaf.name} runs from {values.min():g} to {values.max():g}, far outside "
            f"the env's {leaf.space}. Convert it to the env's units, or correct those bounds."
        )


def read_actions(actions: Any, spaces: Spaces, clips: bool = False) -> ndarray:
    """N actions in the env's own terms -> [N, K]. A `BadValue` has the index of a bad one."""
    arrays = [_rows(actions, replace(part.leaf, dtype=np.dtype(float))) for part in spaces.parts]
    if len(set(map(len, arrays))) > 1:
        raise RecurlError(f"the parts of the actions differ in length: {[*map(len, arrays)]}.")
    return spaces.from_env(arrays, clips)


def check_allowed(action: ndarray, mask: ndarray, spaces: Spaces) -> None:
    """A `BadValue` unless each mask [N, flags] allows its action [N, K]."""
    assert spaces.choices is not None
    flags = action[:, : len(spaces.choices)].astype(int) + spaces.choices.cumsum() - spaces.choices
    if (is_forbidden := ~np.take_along_axis(mask, flags, 1).all(1)).any():
        raise BadValue("the action mask forbids the action", int(is_forbidden.argmax()))


def _rows(values: Any, leaf: Leaf) -> ndarray:
    """[N, *leaf.shape], from arrays nested as the space is, or from a list of each step's."""
    steps = _picked(values, leaf)
    try:
        return leaf.read(_without_spare_axes(steps, leaf.shape, 1), (len(steps), *leaf.shape))
    except ValueError:  # look for the step at fault
        rows = np.empty((len(steps), *leaf.shape), leaf.dtype)
    for index, value in enumerate(steps):
        try:
            rows[index] = leaf.read(_without_spare_axes(value, leaf.shape, 0), leaf.shape)
        except ValueError as error:
            raise BadValue(str(error).rstrip("."), index) from None
    return rows


def _picked(values: Any, leaf: Leaf) -> Any:
    def pick(value: Any) -> Any:
        # imitation's DictObs is indexed by step, and has its arrays as items.
        return leaf.pick(dict(value.items()) if leaf.path and hasattr(value, "items") else value)

    is_by_step = isinstance(values, list) or getattr(values, "dtype", None) == np.dtype(object)
    try:
        steps = [pick(value) for value in values] if is_by_step else pick(values)
    except RecurlError:
        raise RecurlError(
            f"there is no {leaf.name}, which the env's space has, in what is {_described(values)}."
        ) from None
    has_rows = hasattr(steps, "__len__") and getattr(steps, "ndim", 1) > 0
    if isinstance(steps, Mapping | str) or not has_rows:
        raise RecurlError(f"{leaf.name} must have a row for each step. It is {_described(steps)}.")
    return steps


def _without_spare_axes(values: Any, shape: tuple[int, ...], leading: int) -> ndarray:
    """A single number may come with axes of size 1, or without."""
    array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    is_single = np.prod(shape) == np.prod(array.shape[leading:]) == 1
    return array.reshape(*array.shape[:leading], *shape) if is_single else array


def _column(data: Any, name: str, length: int) -> ndarray:
    if (values := _field(data, name)) is None:
        return np.zeros(length)
    try:
        return np.asarray(values).astype(float).reshape(length)
    except (TypeError, ValueError):
        raise RecurlError(
            f"{name} must be one number for each of {length} actions. It is {_described(values)}."
        ) from None


def _field(data: Any, name: str) -> Any:
    get = data.get if isinstance(data, Mapping) else lambda key: getattr(data, key, None)
    return next(
        (found for key in _NAMES.get(name, [name]) if (found := get(key)) is not None), None
    )


def _described(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)!s:.120}"
    shape = (
        f" of shape {list(value.shape)}" if isinstance(getattr(value, "shape", 0), tuple) else ""
    )
    size = f" of length {len(value)}" if isinstance(value, list | tuple) else ""
    return f"of type {type(value).__name__}{shape}{size}"
