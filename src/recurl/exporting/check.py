"""What an export is held to: steps of several episodes, and the agent's actions on them."""

import copy
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from numpy import ndarray

from recurl.agents.base import Agent
from recurl.agents.evaluation import playing
from recurl.envs.factory import EnvLike
from recurl.envs.leaves import Arrays, Leaf, codes
from recurl.errors import RecurlError
from recurl.networks.normalization import Moments
from recurl.ops.backend import in_float32
from recurl.policy.policy import Policy
from recurl.wording import counted

TOLERANCE = 1e-4  # of a continuous action; times half its range, where that is above 1
_TIE = 1e-5  # scores as close as this may be ranked either way by rounding
_CLOSE = 1e-3  # and as close as this, by another machine's mathematical library
_ROUNDING = 3e-7  # relative, of a few operations in float32
_ENVS, _LEAST_STEPS, _LEAST_EPISODES, _MOST_STEPS = 3, 1000, 5, 10_000


@dataclass(frozen=True)
class Agreement:
    """What the check covered, and the largest difference between two continuous actions.

    `steps` is 0 if there was no compiler to check a C file with.
    """

    steps: int
    episodes: int
    largest_difference: float | None

    def __str__(self) -> str:
        if not self.steps:
            return "not run, as there is no C compiler here: call its self-test where you build it"
        gap = self.largest_difference
        verdict = "the same actions" if gap is None else f"actions within {gap:.1e}"
        episodes = counted(self.episodes, "episode")
        return f"{verdict} over {self.steps:,} steps, in which {episodes} ended"


class Steps(NamedTuple):
    """All [T, B, ...]. Each column begins with a trial."""

    inputs: Arrays  # the observation's leaves, and perhaps "action_mask"
    start: ndarray  # of an episode
    first: ndarray  # the memory is reset, as at a trial's start
    reward: ndarray  # the previous one

    def with_mask(self, takes_mask: bool, flags: int) -> "Steps":
        inputs = {"action_mask": np.ones((*self.start.shape, flags), bool)} | self.inputs
        if not takes_mask:
            del inputs["action_mask"]
        return self._replace(inputs=inputs)

    def in_float32(self) -> "Steps":
        """Rounded as a caller of the C file must round them."""
        inputs = {k: x.astype(np.float32).astype(x.dtype) for k, x in self.inputs.items()}
        return self._replace(inputs=inputs)


def played_steps(agent: Agent, env: EnvLike | None) -> Steps:
    """At least 1,000 steps on `env`, and on until five episodes have ended; 10,000 at most."""
    names = {"action_mask", "episode_start", "prev_reward"}
    names |= {leaf.name for leaf in agent.actor_spaces.leaves}
    chunks: list[Arrays] = []
    with playing(agent, env, _ENVS, True, 0, 0, most_envs=_ENVS) as game:
        while True:
            rollout = game.collector.collect(game.policy, 100)
            tensors = {k: v for k, v in rollout.inputs.items() if k in names}
            tensors |= {"first": rollout.first, "valid": rollout.valid}
            chunks.append({name: tensor.numpy(force=True) for name, tensor in tensors.items()})
            valid = np.concatenate([chunk["valid"] for chunk in chunks])
            used = [np.flatnonzero(column) for column in valid.T if column.any()]
            length = min(map(len, used), default=0)
            rows = np.stack([own[:length] for own in used], 1), np.flatnonzero(valid.any(0))
            key = "episode_start" if "episode_start" in tensors else "first"
            start = np.concatenate([chunk[key] for chunk in chunks])[rows]
            too_few = (start.sum(1).cumsum() - len(used) < _LEAST_EPISODES).sum()
            wanted = math.ceil(
                np.clip(too_few + 1, _LEAST_STEPS / len(used), _MOST_STEPS / len(used))
            )
            if length >= wanted or len(valid) > 2 * _MOST_STEPS:
                break
    arrays = {k: np.concatenate([chunk[k] for chunk in chunks])[rows][:wanted] for k in tensors}
    reward = arrays.get("prev_reward", np.zeros(arrays["first"].shape, np.float32))
    inputs = {k: v for k, v in arrays.items() if k.startswith("obs") or k == "action_mask"}
    return Steps(inputs, arrays[key], arrays["first"], reward)


def random_steps(policy: Policy) -> Steps:
    """Observations about as spread as those in training, in episodes of about 30 steps."""
    spaces, rng, shape = policy.spaces, np.random.default_rng(0), (_LEAST_STEPS // _ENVS + 1, _ENVS)
    steps = dict(zip(policy.preprocessor.names, policy.preprocessor.steps, strict=True))
    inputs = {}
    for leaf in spaces.leaves:
        moments = [part for part in steps[leaf.name].modules() if isinstance(part, Moments)]
        inputs[leaf.name] = _random_values(leaf, shape, moments, rng)
    for leaf in spaces.mask_leaves:  # a random mask might allow nothing
        inputs[leaf.name][...] = 1
    if (counts := spaces.choices) is not None:
        inputs["action_mask"] = mask = rng.random((*shape, counts.sum())) < 0.7
        allowed = counts.cumsum() - 1 - rng.integers(counts, size=(*shape, len(counts)))
        np.put_along_axis(mask, allowed, True, 2)
    start = rng.random(shape) < 1 / 30
    start[0] = True
    first = start & ((start.cumsum(0) - 1) % policy.history.trial_episodes == 0)
    return Steps(inputs, start, first, rng.standard_normal(shape, np.float32))


def _random_values(
    leaf: Leaf, rows: tuple[int, int], moments: list[Moments], rng: np.random.Generator
) -> ndarray:
    if not isinstance(leaf.space, Box):
        counts, lowest = codes(leaf.space)
        values = lowest + rng.integers(counts, size=(*rows, len(counts)))
        return values.reshape(*rows, *leaf.shape).astype(leaf.dtype)
    values = rng.standard_normal((*rows, *(leaf.shape or (1,))), np.float32)
    for known in moments:
        values = known.mean.numpy(force=True) + known.deviation().numpy(force=True) * values
    values = values.reshape(*rows, *leaf.shape).clip(leaf.space.low, leaf.space.high)
    return (values if leaf.dtype.kind == "f" else values.round()).astype(leaf.dtype)


@torch.no_grad()
def _act(policy: Policy, steps: Steps, rounding: float) -> tuple[ndarray, ndarray]:
    """The "action" head's outputs and the actions. Each step adds `rounding` to the state."""
    scores, actions, noting = [], [], copy.copy(policy)

    def choose(outputs: Arrays) -> ndarray:
        scores.append(policy.distribution.by_entry(torch.tensor(outputs["action"])).numpy())
        return policy.choose(outputs)

    noting.chooser, batch = choose, steps.start.shape[1]
    state = policy.initial_state(batch) | policy.nothing_carried(batch)
    rng = np.random.default_rng(0)
    with in_float32(policy.network.device):
        for t, (start, reward) in enumerate(zip(steps.start, steps.reward, strict=True)):
            inputs = {name: torch.tensor(array[t]) for name, array in steps.inputs.items()}
            action, state = noting.step(inputs, state, torch.tensor(start), torch.tensor(reward))
            actions.append(policy.spaces.packed(action.numpy()).reshape(batch, -1))
            for name, x in state.items() if rounding else ():
                if x.is_floating_point():  # whole numbers, such as a count, are exact
                    noise = torch.from_numpy(rng.standard_normal(x.shape)).to(x)
                    state[name] = x + rounding * noise * x * (x != x.round())
    return np.stack(scores), np.stack(actions)


class Reference:
    """What the agent does on some steps: `actions` [T, B, K] in the space's order, with the
    `tolerance` of each entry, and where a choice `is_close` [T, B] to the second best."""

    def __init__(self, policy: Policy, steps: Steps) -> None:
        self._spaces = spaces = policy.spaces
        self._scores, actions = _act(policy, steps, 0)
        # Some memories amplify rounding. The agent shows by how much, against itself.
        drift = np.abs(_act(policy, steps, _ROUNDING)[0] - self._scores).max(2, keepdims=True)
        age = np.zeros(drift.shape, int)
        for t, goes_on in enumerate(~steps.first[1:, :, None], 1):
            age[t], drift[t] = (
                (age[t - 1] + 1) * goes_on,
                np.maximum(drift[t], drift[t - 1] * goes_on),
            )
        self._slack = 10 * drift * (age >= 10)  # none at first, or a random module would pass

        # Inside recurl the choices come first.
        self._order = np.concatenate([np.r_[part.columns] for part in spaces.parts])
        self.actions = actions[..., self._order].astype(float)
        self._is_choice = self._order < len(spaces.start)
        floats = np.maximum(TOLERANCE * np.maximum(spaces.radius, 1), spaces.is_whole)
        dtypes = [part.leaf.dtype for part in spaces.parts if part.leaf.dtype.kind == "f"]
        precision = max(float(np.finfo(dtype).eps) for dtype in [np.dtype(np.float32), *dtypes])
        least = np.concatenate([np.zeros(len(spaces.start)), floats])[self._order]
        self.tolerance = least + np.abs(self.actions) * precision * ~self._is_choice
        radius = np.concatenate([np.zeros(len(spaces.start)), spaces.radius])[self._order]
        self.tolerance += self._slack * radius
        self.is_close = np.zeros(steps.start.shape, bool)
        if spaces.choices is not None:
            for own in np.split(self._scores, spaces.choices.cumsum(), 2)[:-1]:
                if own.shape[2] > 1:
                    second, best = np.moveaxis(np.sort(own)[..., -2:], 2, 0)
                    self.is_close |= (
                        best - second <= _CLOSE * np.abs(best) + self._slack[..., 0] + 1e-6
                    )

    def compare(self, actions: ndarray, steps: Steps) -> Agreement:
        """An error unless an export that carried its own state took these `actions` too."""
        gap, is_choice = np.abs(actions - self.actions), self._is_choice
        differs, parted, largest = gap[..., is_choice].any(2), np.zeros(gap.shape[1], bool), 0.0
        wrong = ~self._are_tied(actions) | ~(gap <= self.tolerance)[..., ~is_choice].all(2)
        for t, first in enumerate(steps.first):
            parted &= ~first  # after a tie the two have different histories, up to here
            for env in np.flatnonzero(wrong[t] & ~parted):
                raise RecurlError(
                    f"At step {t} the export chose {actions[t, env]} and the agent "
                    f"{self.actions[t, env]}, so no file was written. Do your own modules draw "
                    "random numbers, or keep state outside the core's?"
                )
            largest = max(largest, float(gap[t, ~parted][:, ~is_choice].max(initial=0)))
            parted |= differs[t]
        ended = int(steps.start[1:].sum())
        return Agreement(math.prod(gap.shape[:2]), ended, largest if self._spaces.floats else None)

    def _are_tied(self, actions: ndarray) -> ndarray:
        """[T, B]: whether the agent scores these choices as its own; so it does if they are."""
        if (counts := self._spaces.choices) is None:
            return np.ones(actions.shape[:2], bool)
        offsets = counts.cumsum() - counts - self._spaces.start
        best, other = (
            np.take_along_axis(self._scores, x[..., self._is_choice].astype(int) + offsets, 2)
            for x in (self.actions, actions)
        )
        return (best - other <= _TIE * np.abs(best) + self._slack).all(2)
