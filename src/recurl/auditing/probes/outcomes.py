"""Reads the arguments and results of the many kinds of env, without running any code of theirs."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from recurl.auditing.probes.patches import defines, stored
from recurl.auditing.trace import Ending

LARGEST_OBSERVATIONS = 4096
TIME_OUT_KEYS = ("TimeLimit.truncated", "time_outs")
"""Where envs with one `done` flag say that it came from a time limit."""
Part = Literal["observation", "reward", "terminated", "truncated"]
_SUBSET_NAMES = {"id", "ids", "env_id", "env_ids", "index", "indices", "idx", "which", "active"}


class Outcome(NamedTuple):
    observation: Any
    reward: ndarray
    done: ndarray
    terminated: ndarray | None = None
    truncated: ndarray | None = None
    restarted: bool = False
    agents: tuple[Any, ...] = ()
    """The keys, if the results came as a dict for each agent."""
    absent: ndarray | None = None
    """In recurl's own batches of teams, the rows that had no agent."""
    echoes: bool = False
    """The result holds the step's arguments, as TorchRL's does."""
    pending: ndarray | None = None

    def endings(self, count: int) -> list[Ending | None]:
        if not self.done.any():
            return [None] * count
        if self.terminated is None or self.truncated is None:
            return ["done" if done else None for done in np.resize(self.done, count)]
        kinds: list[Ending | None] = [None, "terminated", "truncated", "both"]
        return [kinds[kind] for kind in np.resize(self.terminated + 2 * self.truncated, count)]


def outcome_of(result: Any) -> Outcome | None:
    """Reads Gymnasium's, old gym's, PettingZoo's, dm_env's, TorchRL's and home-made results."""
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping):
        outcome = outcome_of(result[0])  # the step's result, and the next step's input
        return outcome and outcome._replace(restarted=True)
    if isinstance(result, tuple) and defines(type(result), "step_type"):
        step: Any = result
        last = np.asarray(step.step_type) == 2
        return _outcome(
            step.observation, step.reward, last & (step.discount == 0), last & (step.discount != 0)
        )
    if isinstance(result, Mapping):
        if "next" not in result.keys():  # noqa: SIM118 (a TensorDict has no plain `in`)
            return None
        names = ("observation", "reward", "done", "truncated")
        outcome = _outcome(*(result["next"].get(name, None) for name in names))
        return outcome and outcome._replace(echoes=True)
    if _is_record(result):
        fields = ("reward", "done", "terminated", "truncated", observation_field(result))
        reward, done, terminated, truncated, observation = (stored(result, n) for n in fields)
        if (done := done if terminated is None else terminated) is not None:
            outcome = _outcome(observation, reward, done, truncated)
            absent, pending = (as_array(stored(result, name)) for name in ("absent", "pending"))
            return outcome and outcome._replace(absent=absent, pending=pending)
    if not isinstance(result, tuple | list) or not 3 <= len(result) <= 6:
        return None
    if isinstance(result[1], dict) and isinstance(result[2], dict):
        return _of_agents(result)
    if isinstance(result[2], dict):  # (reward, done, info), as in SMAC
        return _outcome(None, result[0], result[1]) if is_number(result[0]) else None
    outcome = _outcome(*result[:4])
    if outcome is None or outcome.truncated is not None:
        return outcome
    cut = _time_outs(result[-1], outcome.done)
    return (
        outcome if cut is None else outcome._replace(terminated=outcome.done & ~cut, truncated=cut)
    )


def locate(result: Any, part: Part, is_reset: bool) -> tuple[int | str, ...] | None:
    """The index or attribute of a part of a result. () if it is the whole; None if it is absent."""
    if _is_record(result) or defines(type(result), "step_type"):
        return (observation_field(result) if part == "observation" else part,)
    order: list[str] = ["observation", "reward", "terminated", "truncated"]
    if is_reset:
        return (0,) if has_info(result) else None if result is None else ()
    if not isinstance(result, tuple | list):
        return () if part == "reward" else None
    if len(result) == 3 and isinstance(result[2], dict) and not isinstance(result[1], dict):
        order = order[1:]
    return (order.index(part),) if part in order else None


def _is_record(result: Any) -> bool:
    return type(result) is not tuple and stored(result, "reward") is not None


def reward_alone(result: Any) -> Outcome | None:
    """For a `step` that returns a reward, perhaps after an observation, and no flag."""
    observation, reward = result if type(result) is tuple and len(result) == 2 else (None, result)
    is_reward = is_number(reward) and not isinstance(reward, bool)
    return _outcome(observation, reward, False) if is_reward else None


def is_number(value: Any) -> bool:
    return (values := as_array(value)) is not None and values.ndim == 0


def observation_field(record: Any) -> str:
    names = ("observation", "observations", "obs")
    return next((name for name in names if stored(record, name) is not None), names[0])


def _outcome(observation: Any, reward: Any, done: Any, truncated: Any = None) -> Outcome | None:
    rewards, ended, cut = map(as_array, (reward, done, truncated))
    if rewards is None or ended is None or not ended.size or not _is_flag(ended):
        return None
    if ended.size not in (1, rewards.size):
        return None
    if cut is None or cut.size not in (1, ended.size) or not _is_flag(cut):
        return Outcome(observation, rewards.astype(float), ended != 0)
    cut = (cut != 0).reshape(ended.shape if cut.size > 1 else ())
    return Outcome(observation, rewards.astype(float), (ended != 0) | cut, ended != 0, cut)


def _of_agents(result: Any) -> Outcome | None:
    agents = tuple(result[1])
    parts = [
        [part.get(agent, part.get("__all__")) for agent in agents] if type(part) is dict else None
        for part in result[:4]
    ]
    outcome = _outcome(*parts)
    return outcome and outcome._replace(agents=agents)


def _time_outs(info: Any, done: ndarray) -> ndarray | None:
    infos = info if isinstance(info, list | tuple) else [info]
    for key in TIME_OUT_KEYS:
        if all(isinstance(i, dict) for i in infos) and any(key in i for i in infos):
            flags = as_array([as_array(i.get(key, False)) for i in infos])
            if flags is not None and flags.size == done.size:
                return flags.reshape(done.shape) != 0
    return None


def _is_flag(values: ndarray) -> bool:
    return values.dtype == bool or bool(((values == 0) | (values == 1)).all())


def envs_to_reset(reset: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ndarray | None:
    """The envs that a call of `reset` names, as a mask or as indices; None for all."""
    for name, value in _named(reset, args, kwargs):
        if isinstance(value, Mapping):  # Gymnasium's options, or a TensorDict
            value = value.get("reset_mask" if name == "options" else "_reset", None)
        named = None if "seed" in name or isinstance(value, bool) else as_array(value)
        if named is not None:
            return named.flatten()
    return None


def envs_stepped(step: Any, args: Any, kwargs: dict[str, Any], count: int) -> ndarray | None:
    """The indices of the `count` envs that a call of `step` names; None for all."""
    for name, value in list(_named(step, args, kwargs))[1:]:
        if (named := as_array(value)) is not None and (named.ndim or name in _SUBSET_NAMES):
            indices = np.flatnonzero(named) if named.dtype == bool else named.flatten()
            if indices.dtype.kind in "iu" and len(set(indices.tolist())) == len(indices) == count:
                return indices
    return None


def _named(method: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    names = method.__code__.co_varnames[1 : method.__code__.co_argcount]
    yield from zip(itertools.chain(names, itertools.repeat("args")), args, strict=False)
    yield from kwargs.items()


def has_info(result: Any) -> bool:
    """Whether a `reset` returned (observation, info)."""
    if not isinstance(result, tuple) or len(result) != 2:
        return False
    infos = result[1] if isinstance(result[1], list | ndarray) else [result[1]]
    return np.ndim(infos) == 1 and all(isinstance(info, dict) for info in infos)


def flat(observation: Any) -> ndarray | None:
    """Of a dict, the largest part that is not too large."""
    parts = leaves(observation) if isinstance(observation, Mapping) else [observation]
    arrays = [values for part in parts if (values := as_array(part)) is not None]
    small = [values for values in arrays if values.size <= LARGEST_OBSERVATIONS]
    return max(small, key=np.size).astype(np.float32).ravel() if small else None


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, Mapping):  # a TensorDict among them
        tree = [part for _, part in sorted(tree.items(), key=lambda item: str(item[0]))]
    if isinstance(tree, list | tuple):
        return [leaf for part in tree for leaf in leaves(part)]
    return [tree]


def as_array(value: Any) -> ndarray | None:
    """`value` as numbers, if it is numbers."""
    if isinstance(value, torch.Tensor):
        return value.numpy(force=True)
    if not isinstance(value, ndarray | np.generic | int | float | list | tuple):
        return None
    try:
        values = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    return values if values.dtype.kind in "biuf" else None
