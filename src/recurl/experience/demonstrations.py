"""Logged episodes, checked against an agent's spaces and laid end to end."""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy import ndarray

from recurl.envs import masks
from recurl.envs.checks import ValueChecker, check_finite
from recurl.envs.leaves import Leaf
from recurl.envs.spaces import Arrays, Spaces
from recurl.errors import BadValue, RecurlError
from recurl.policy.policy import History

# What `record` and Minari call each array; then D4RL, and the library imitation.
_NAMES = {
    "observations": ("observations", "obs"),
    "actions": ("actions", "acts"),
    "rewards": ("rewards", "rews"),
    "terminations": ("terminations", "terminals", "dones"),
    "truncations": ("truncations", "timeouts"),
    "episode_starts": ("episode_starts",),
}


class _Steps(NamedTuple):
    observations: Arrays  # [T, ...] or [T + 1, ...]
    action: ndarray  # [T, K]
    reward: ndarray
    ends: ndarray  # [T]: an episode ends after this step


class Demonstrations:
    """Episode i has the rows `starts[i]` to `starts[i] + lengths[i]`, inclusive.

    As in a rollout, its last row holds only the final observation.
    """

    def __init__(self, data: Any, spaces: Spaces, needs_rewards: bool) -> None:
        episodes = list(_episodes(data, spaces, needs_rewards))
        if not episodes:
            raise RecurlError("The data holds no episode.")
        self.lengths = np.array([len(episode.action) for episode in episodes])
        self.starts = (self.lengths + 1).cumsum() - self.lengths - 1
        self.observations = {
            leaf.name: np.concatenate([x for e in episodes for x in _with_final(e, leaf.name)])
            for leaf in spaces.leaves
        }
        no_action, no_reward = spaces.no_action(1), np.zeros(1, np.float32)
        self.action = np.concatenate([x for e in episodes for x in (e.action, no_action)])
        self.reward = np.concatenate([x for e in episodes for x in (e.reward, no_reward)])
        self.checksum = zlib.crc32(self.action.tobytes(), zlib.crc32(self.lengths.tobytes()))
        self._is_unit_box = spaces.is_unit_box

    def __len__(self) -> int:
        return len(self.lengths)

    def inputs(self, rows: ndarray, history: History) -> Arrays:
        """What a policy reads at `rows`, of any shape."""
        before = history.inputs(self.action[rows - 1], self.reward[rows - 1], self._is_unit_box)
        return {name: array[rows] for name, array in self.observations.items()} | before

    def __deepcopy__(self, memo: object) -> Self:
        return self  # nothing writes to it, and it may be large


def _with_final(episode: _Steps, name: str) -> list[ndarray]:
    """Where the final observation is absent, the one before stands in. No loss reads it."""
    array = episode.observations[name]
    return [array] if len(array) > len(episode.action) else [array, array[-1:]]


def _episodes(data: Any, spaces: Spaces, needs_rewards: bool) -> Iterator[_Steps]:
    if _field(data, "actions") is not None:
        yield from _cut(data, spaces, needs_rewards)
        return
    if hasattr(data, "iterate_episodes"):
        data = data.iterate_episodes()
    if isinstance(data, Mapping | np.ndarray) or not isinstance(data, Iterable):
        raise RecurlError(
            "data must be a list of episodes, each with 'observations' and 'actions'; one dict of "
            f"such arrays; or a Minari data set. It is {_described(data)}."
        )
    for index, episode in enumerate(data):
        try:
            steps = _read(episode, spaces, needs_rewards)
            if steps.ends[:-1].any():
                problem = (
                    "the episode ends, yet more steps follow; give each as an entry of its own"
                )
                raise BadValue(problem, int(steps.ends.argmax()))
        except BadValue as error:
            raise RecurlError(f"Data, episode {index}, step {error.index}: {error}.") from None
        except RecurlError as error:
            raise RecurlError(f"Data, episode {index}: {error}") from None
        yield steps


def _cut(data: Any, spaces: Spaces, needs_rewards: bool) -> Iterator[_Steps]:
    """One array for all episodes, with flags that say where they end."""
    if all(_field(data, k) is None for k in ("terminations", "truncations", "episode_starts")):
        raise RecurlError(
            "The data does not say where its episodes end, so memory would run on across them. "
            "Add 'terminations' and 'truncations', or pass a list with a dict for each episode."
        )
    ends = np.zeros(0, bool)
    try:
        ends = _ends(data, _length(_field(data, "actions"), spaces.parts[0].leaf))
        steps = _read(data, spaces, needs_rewards)
    except BadValue as error:
        before = np.flatnonzero(ends[: error.index]) + 1
        place = f"episode {len(before)}, step {error.index - before.max(initial=0)}"
        raise RecurlError(f"Data, {place} (row {error.index}): {error}.") from None
    except RecurlError as error:
        raise RecurlError(f"Data: {error}") from None
    for rows in itertools.pairwise([0, *np.flatnonzero(ends[:-1]) + 1, len(ends)]):
        own = slice(*rows)
        observations = {name: array[own] for name, array in steps.observations.items()}
        yield _Steps(observations, steps.action[own], steps.reward[own], ends[own])


def _read(episode: Any, spaces: Spaces, needs_rewards: bool) -> _Steps:
    for name in ("observations", "actions", *["rewards"] * needs_rewards):
        if _field(episode, name) is None:
            why = ", which prev_reward needs" * (name == "rewards")
            raise RecurlError(f"it has no {name!r}{why}. It is {_described(episode)}.")
    action = read_actions(_field(episode, "actions"), spaces)
    observations = {
        leaf.name: _rows(_field(episode, "observations"), leaf) for leaf in spaces.leaves
    }
    if not (length := len(action)):
        raise RecurlError("it has no step. Leave it out.")
    for name, array in observations.items():
        if len(array) not in (length, length + 1):
            raise RecurlError(
                f"{name} has {len(array)} rows for {length} actions. It needs one for each "
                "action, and may end with the final observation."
            )
    ValueChecker(spaces).check(observations)
    if spaces.mask_leaves:
        acted_on = {leaf.name: observations[leaf.name][:length] for leaf in spaces.mask_leaves}
        check_allowed(action, masks.observed(acted_on, spaces.mask_leaves), spaces)
    reward = _column(episode, "rewards", length, np.float32)
    check_finite("the reward", reward)
    return _Steps(observations, action, reward, _ends(episode, length))


def read_actions(actions: Any, spaces: Spaces, clips: bool = False) -> ndarray:
    """N actions in the env's own terms -> [N, K]. A `BadValue` has the index of a bad one."""
    arrays = [_rows(actions, part.leaf, float) for part in spaces.parts]
    if len(set(map(len, arrays))) > 1:
        raise RecurlError(f"the parts of the actions differ in length: {[*map(len, arrays)]}.")
    return spaces.from_env(arrays, clips)


def check_allowed(action: ndarray, mask: ndarray, spaces: Spaces) -> None:
    """A `BadValue` unless each mask [N, flags] allows its action [N, K]."""
    assert spaces.choices is not None
    flags = action[:, : len(spaces.choices)].astype(int) + spaces.choices.cumsum() - spaces.choices
    if (is_forbidden := ~np.take_along_axis(mask, flags, 1).all(1)).any():
        raise BadValue("the action mask forbids the action", int(is_forbidden.argmax()))


def _rows(values: Any, leaf: Leaf, dtype: Any = None) -> ndarray:
    """[N, *leaf.shape], from arrays nested as the space is, or from a list of each step's."""
    leaf = (
        leaf
        if dtype is None
        else Leaf(leaf.name, leaf.path, leaf.space, leaf.shape, np.dtype(dtype))
    )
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
    is_by_step = isinstance(values, list) or getattr(values, "dtype", None) == np.dtype(object)
    try:
        steps = [leaf.pick(value) for value in values] if is_by_step else leaf.pick(values)
    except RecurlError:
        raise RecurlError(f"there is no {leaf.name}, which the env's space has.") from None
    has_rows = hasattr(steps, "__len__") and getattr(steps, "ndim", 1) > 0
    if isinstance(steps, Mapping | str) or not has_rows:
        raise RecurlError(f"{leaf.name} must have a row for each step. It is {_described(steps)}.")
    return steps


def _without_spare_axes(values: Any, shape: tuple[int, ...], leading: int) -> ndarray:
    """A single number may come with axes of size 1, or without."""
    array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    is_single = np.prod(shape) == np.prod(array.shape[leading:]) == 1
    return array.reshape(*array.shape[:leading], *shape) if is_single else array


def _length(values: Any, leaf: Leaf) -> int:
    return len(_picked(values, leaf))


def _ends(episode: Any, length: int) -> ndarray:
    ends = _column(episode, "terminations", length, bool)
    ends |= _column(episode, "truncations", length, bool)
    ends[:-1] |= _column(episode, "episode_starts", length, bool)[1:]
    return ends


def _column(episode: Any, name: str, length: int, dtype: type) -> ndarray:
    if (values := _field(episode, name)) is None:
        return np.zeros(length, dtype)
    try:
        return np.array(values, dtype).reshape(length)
    except (TypeError, ValueError):
        raise RecurlError(
            f"{name} must be one number for each of {length} actions. It is {_described(values)}."
        ) from None


def _field(episode: Any, name: str) -> Any:
    get = episode.get if isinstance(episode, Mapping) else lambda key: getattr(episode, key, None)
    return next((found for key in _NAMES[name] if (found := get(key)) is not None), None)


def _described(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)!s:.120}"
    shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
    size = f" of length {len(value)}" if isinstance(value, list | tuple) else ""
    return f"of type {type(value).__name__}{shape}{size}"
