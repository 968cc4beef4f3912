"""Who plays the other agents of a turn-based game: the setting `opponent`."""

import copy
import dataclasses
import os
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from recurl.agents import references
from recurl.agents.learner import Learner
from recurl.envs.adapters.pettingzoo.turns import Opponent, Player, RandomOpponent
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError
from recurl.policy.acting import Actor
from recurl.policy.policy import Policy, Sampler

if TYPE_CHECKING:
    from recurl.agents.base import Agent


def opponent_from(value: Any) -> Opponent | None:
    """None for self-play."""
    if value is None or isinstance(value, Opponent):
        return value
    if isinstance(value, str | os.PathLike):
        name = os.fspath(value)
        if (word := name.strip().lower()) in ("self", "none", "random"):
            return RandomOpponent() if word == "random" else None
        return _Saved(name)
    if isinstance(value, Learner):
        return _Frozen(cast("Agent", value))
    if isinstance(value, Actor) or not callable(value):
        raise RecurlError(
            "opponent must be an agent, the folder of a saved one, a function from an observation "
            f'to an action, "random" or "self"; not {value!r:.80}.'
        )
    return _Function(value)


class _Function(Opponent):
    def __init__(self, function: Any) -> None:
        self._function = function

    def player(self, agent: Hashable, spaces: Spaces, rng: np.random.Generator) -> Player:
        return lambda observation, reward, mask: self._function(observation)


class _Frozen(Opponent):
    """An agent as it is now. It samples its actions, with a memory for each agent that it plays."""

    def __init__(self, agent: "Agent") -> None:
        self._policy: Policy = copy.deepcopy(agent.test_policy(False, np.random.default_rng(0)))

    def player(self, agent: Hashable, spaces: Spaces, rng: np.random.Generator) -> Player:
        policy = copy.copy(self._policy)
        if isinstance(policy.chooser, Sampler):
            policy.chooser = dataclasses.replace(policy.chooser, rng=rng)
        actor = Actor(policy)
        return lambda seen, reward, mask: actor(
            seen, reward=reward, action_mask=mask, agent_id=agent
        )


class _Saved(Opponent):
    """It is opened for the first game, so that an agent loads without its opponent."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._opened: Opponent | None = None

    def player(self, agent: Hashable, spaces: Spaces, rng: np.random.Generator) -> Player:
        if self._opened is None:
            references.check_not_a_label("opponent", self._path)
            self._opened = _Frozen(references.agent_at("opponent", self._path))
        return self._opened.player(agent, spaces, rng)
