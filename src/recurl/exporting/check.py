"""Plays episodes with the agent, and asks the exported file at each step what it would do."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from numpy import ndarray

from recurl.agents.base import Agent
from recurl.agents.playing import playing
from recurl.cores.base import State
from recurl.envs.maker import EnvLike
from recurl.envs.spaces import Arrays, Spaces
from recurl.errors import RecurlError
from recurl.experience.collector import Collector
from recurl.exporting.graph import Graph
from recurl.wording import counted

TOLERANCE = 1e-4  # of a continuous action; times half its range, where that is above 1
_TIE = 1e-5  # scores as close as this may be ranked either way by rounding
_ENVS, _LEAST_STEPS, _LEAST_EPISODES, _MOST_STEPS = 3, 1000, 5, 10_000


@dataclass(frozen=True)
class Agreement:
    """What the check covered, and the largest difference between two continuous actions."""

    steps: int
    episodes: int
    largest_difference: float | None

    def __str__(self) -> str:
        gap = self.largest_difference
        verdict = "the same actions" if gap is None else f"actions within {gap:.1e}"
        episodes = counted(self.episodes, "episode")
        return f"{verdict} over {self.steps:,} steps, in which {episodes} ended"


@contextlib.contextmanager
def probe(agent: Agent, env: EnvLike | None) -> Iterator[tuple[Collector, bool]]:
    """Envs to check on, and whether they offer an action mask."""
    own = agent.envs.maker.can_make if agent.envs.maker else agent.envs.id is not None
    if env is None and not own:
        env = functools.partial(_Noise, agent.actor_spaces)
    with playing(agent, env, _ENVS, True, 0, 0, most_envs=_ENVS) as game:
        yield game.collector, "action_mask" in game.collector.envs.reset(0)


def compare(agent: Agent, collector: Collector, graph: Graph, session: Any) -> Agreement:
    """Each side carries its own state, so that a difference in memory adds up, and shows."""
    spaces, size = agent.actor_spaces, collector.envs.size
    policy = agent.test_policy(True, collector.rng)
    feed = {name: value.numpy() for name, value in graph.example(size).items()}
    sources = {name: leaf for leaf, name in graph.observations.items()}
    sources |= {"reward": "prev_reward", "action_mask": "action_mask"}
    parted, largest = np.zeros(size, bool), 0.0  # after a tie, the two have different histories
    shape, chosen = (size, spaces.action_size), len(spaces.start)
    tolerance = np.maximum(TOLERANCE * np.maximum(spaces.radius, 1), spaces.is_whole)
    dtypes = [part.leaf.dtype for part in spaces.parts if part.leaf.dtype.kind == "f"]
    precision = max((np.finfo(dtype).eps for dtype in dtypes), default=0)

    agents_read = policy.read

    def read(inputs: Arrays, state: State, first: ndarray) -> tuple[Arrays, State]:
        nonlocal largest
        inputs = {k: v for k, v in inputs.items() if k != "action_mask" or graph.takes_mask}
        feed.update({k: inputs[v] for k, v in sources.items() if k in feed and v in inputs})
        feed["episode_start"] = inputs.get("episode_start", first)
        *parts, feed["state"] = session.run(graph.outputs, feed)
        outputs, state = agents_read(inputs, state, first)
        ours, theirs = spaces.packed(policy.choose(outputs)).reshape(size, -1), np.empty(shape)
        for part, array in zip(spaces.parts, parts, strict=True):
            theirs[:, part.columns] = array.reshape(size, -1)
        gap = np.abs(ours - theirs)
        parted[first] = False
        wrong = ~parted & ~_is_tie(outputs["action"], ours[:, :chosen], theirs[:, :chosen], spaces)
        allowed = tolerance + np.abs(ours[:, chosen:]) * precision
        wrong |= ~parted & ~(gap[:, chosen:] <= allowed).all(1)
        largest = max(largest, float(gap[~parted, chosen:].max(initial=0)))
        parted[gap[:, :chosen].any(1)] = True
        if wrong.any():
            env = wrong.argmax()
            raise RecurlError(
                f"At step {collector.steps} the export chose {theirs[env]} and the agent "
                f"{ours[env]}, so no file was written. Do your own modules draw random numbers, "
                "or keep state outside the core's?"
            )
        return outputs, state

    policy.read, steps, episodes = read, 0, 0  # type: ignore[method-assign, assignment]
    while steps < _MOST_STEPS and (steps < _LEAST_STEPS or episodes < _LEAST_EPISODES):
        collector.advance(policy)
        steps, episodes = steps + size, episodes + len(collector.take_episodes())
    return Agreement(steps, episodes, largest if spaces.floats else None)


def _is_tie(scores: ndarray, ours: ndarray, theirs: ndarray, spaces: Spaces) -> ndarray:
    """[B]: whether the agent scores both actions alike; so it does if they are the same."""
    if spaces.choices is None:
        return np.ones(len(scores), bool)
    offsets = spaces.choices.cumsum() - spaces.choices - spaces.start
    best, other = (
        np.take_along_axis(scores, action.astype(int) + offsets, 1) for action in (ours, theirs)
    )
    return (best - other <= _TIE * np.abs(best)).all(1)


class _Noise(gym.Env):
    """Random observations and rewards, in episodes of about 30 steps."""

    def __init__(self, spaces: Spaces) -> None:
        self.observation_space, self.action_space = spaces.observation, spaces.action
        self._spaces = spaces

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space = copy.deepcopy(self.observation_space)
            self.observation_space.seed(seed)
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        ends = self.np_random.random() < 1 / 30
        return self._observe(), self.np_random.normal(), ends, False, {}

    def _observe(self) -> Any:
        arrays = self._spaces.flatten(self.observation_space.sample(), None)
        for leaf in self._spaces.mask_leaves:  # a random mask might allow nothing
            arrays[leaf.name][...] = 1
        return self._spaces.nest({name: array[0] for name, array in arrays.items()})
