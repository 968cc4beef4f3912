"""A parallel env as one Gymnasium env. It reads the dicts by agent, and says who is playing."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Tuple

from recurl.envs import api_checks, masks
from recurl.envs.adapters.pettingzoo.agent_ids import AGENT_ID, ENV_STATE, OWN
from recurl.envs.infos import logged, mask_key
from recurl.envs.leaves import Arrays, Leaf, codes
from recurl.envs.spaces import Spaces
from recurl.errors import BadValue, RecurlError

OUTCOMES, TOTALS = "outcomes", "totals"
REWARD, TERMINATED, TRUNCATED, ABSENT = range(4)
_PARTS = {
    "reset": ("observations", "infos"),
    "step": ("observations", "rewards", "terminations", "truncations", "infos"),
}


def blank(spaces: Spaces) -> Arrays:
    """A `ParallelAdapter`'s observation with nobody in it.

    Each leaf of `spaces` is [N, ...], a row for each possible agent; those of the env's state
    are [1, ...]. OUTCOMES [N, 4] is what came of each agent's last action, and TOTALS holds the
    episode's return and length so far.
    """
    arrays = {}
    for leaf in spaces.leaves:
        lowest = 0 if isinstance(leaf.space, Box) else codes(leaf.space)[1].reshape(leaf.shape)
        value = 1 if leaf in spaces.mask_leaves else lowest  # a mask must allow something
        rows = 1 if _added_key(spaces, leaf) == ENV_STATE else spaces.seats
        arrays[leaf.name] = np.full((rows, *leaf.shape), value, leaf.dtype)
        if _added_key(spaces, leaf) == AGENT_ID:
            arrays[leaf.name][:] = range(rows)
    outcomes = np.zeros((spaces.seats, 4))
    outcomes[:, ABSENT] = True
    return arrays | {OUTCOMES: outcomes, TOTALS: np.zeros(2)}


def team_spaces(spaces: Spaces) -> Spaces:
    """Those of a `ParallelAdapter` whose agents have `spaces`."""
    parts = [(name, Box(0, 1, a.shape, a.dtype.type)) for name, a in blank(spaces).items()]
    return Spaces(Dict(parts), Tuple([spaces.action] * spaces.seats))


class ParallelAdapter(gym.Env):
    """Takes an action for every possible agent, and pays the sum of all rewards.

    An agent plays from the step that lists it in `env.agents` until it is terminated or truncated.
    The episode ends when nobody plays. Every reset is seeded, so that it can be played again.
    """

    def __init__(
        self, env: Any, spaces: Spaces, use_masks: bool = True, log_info: tuple[str, ...] = ()
    ) -> None:
        self.parallel_env, self._spaces, self._log_info = env, spaces, log_info
        self._seats = {agent: seat for seat, agent in enumerate(env.possible_agents)}
        assert spaces.agent_ids is not None
        if tuple(map(str, self._seats)) != spaces.agent_ids.names:
            raise RecurlError(
                f"One env has the possible_agents {list(spaces.agent_ids.names)!s:.200}, and "
                f"another {list(self._seats)!s:.200}. All need the same."
            )
        self._blank, self._nests, whole = (
            blank(spaces),
            OWN in spaces.agent_ids.added,
            team_spaces(spaces),
        )
        self.observation_space, self.action_space = whole.observation, whole.action
        self._own = [leaf for leaf in spaces.leaves if _added_key(spaces, leaf) in (None, OWN)]
        self._state = [leaf for leaf in spaces.leaves if _added_key(spaces, leaf) == ENV_STATE]
        self._use_masks = use_masks and spaces.choices is not None
        self._playing: list[Any] = []
        self._listed: list[Any] = []  # also those that have ended, if the env keeps them in agents
        self._successes: list[bool] = []
        self._return, self._length = 0.0, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Arrays, dict]:
        super().reset(seed=seed)
        env = self.parallel_env
        answer = env.reset(seed=int(self.np_random.integers(2**31)) if seed is None else seed)
        observations, infos = _by_agent("reset", answer)
        if not self._seats.keys() <= set(env.possible_agents):
            raise RecurlError(
                "An agent has been removed from possible_agents. In reset, copy the list: "
                "self.agents = list(self.possible_agents)."
            )
        self._playing = self._listed = self._agents()
        if not self._playing:
            raise RecurlError("env.agents is empty after reset. Fill it there, for every episode.")
        self._successes, self._return, self._length = [], 0.0, 0
        arrays = {name: array.copy() for name, array in self._blank.items()}
        self._observe(arrays, observations, self._playing, with_state=True)
        return arrays, self._masks(infos, self._playing)

    def step(self, actions: Any) -> tuple[Arrays, float, bool, bool, dict]:
        answer = self.parallel_env.step({a: actions[self._seats[a]] for a in self._listed})
        observations, rewards, terminations, truncations, infos = _by_agent("step", answer)
        acted, listed = self._playing, self._agents()
        had_ended = set(self._listed).difference(acted)
        self._listed, self._playing = (
            listed,
            [
                agent
                for agent in listed
                if not (terminations.get(agent, agent in had_ended) or truncations.get(agent))
            ],
        )
        arrays = {name: array.copy() for name, array in self._blank.items()}
        shown, is_valued = list(self._playing), bool(self._playing)
        for agent in acted:
            terminated, truncated = bool(terminations.get(agent)), bool(truncations.get(agent))
            if not (terminated or truncated or agent in listed):
                truncated = self._ends_unflagged(agent, observations, truncations)
                terminated = not truncated
                rewards = {agent: 0.0, **rewards}
            is_cut = truncated and not terminated  # only then is the final observation needed
            if is_cut or (terminated and observations.get(agent) is not None):
                shown.append(agent)
            is_valued |= is_cut
            arrays[OUTCOMES][self._seats[agent]] = _reward(rewards, agent), terminated, truncated, 0
            if (terminated or truncated) and "is_success" in (last := _info(infos, agent)):
                self._successes.append(bool(last["is_success"]))
        reward = self._paid_in_all(rewards, acted)
        self._return, self._length = self._return + reward, self._length + 1
        arrays[TOTALS][:] = self._return, self._length
        self._observe(arrays, observations, shown, with_state=is_valued)
        info = self._masks(infos, shown) | self._figures(infos, acted)
        return arrays, reward, not self._playing, False, info

    def close(self) -> None:
        self.parallel_env.close()

    def _agents(self) -> list[Any]:
        agents = getattr(self.parallel_env, "agents", None)
        if agents is None:
            raise RecurlError("The env's reset must set self.agents, the list of those who play.")
        for agent in agents:
            if agent not in self._seats:
                raise RecurlError(f"env.agents has {agent!r}, which is not in possible_agents.")
        return list(agents)

    def _ends_unflagged(self, agent: Any, observations: Mapping, truncations: Mapping) -> bool:
        """Whether an agent that has left with neither flag is taken to be truncated."""
        warnings.warn(
            "An agent has left env.agents, but was neither terminated nor truncated. It counts as "
            "terminated, or as truncated if that ends the episode for another. Set its flag.",
            stacklevel=1,
        )
        return not self._listed and agent in observations and any(truncations.values())

    def _paid_in_all(self, rewards: Mapping, acted: list[Any]) -> float:
        paid = {agent: _reward(rewards, agent) for agent in rewards if agent in self._seats}
        if any(paid[agent] for agent in paid.keys() - acted - set(self._playing)):
            warnings.warn(
                "An agent that is not playing was given a reward. It counts in the team's return, "
                "but no agent learns from it. Pay an agent at the latest in the step that ends it.",
                stacklevel=1,
            )
        return sum(paid.values())

    def _observe(
        self, arrays: Arrays, observations: Mapping, agents: list[Any], with_state: bool
    ) -> None:
        for agent in agents:
            if agent not in observations:
                why = "is in env.agents" if agent in self._playing else "is truncated"
                raise RecurlError(f"{agent!r} {why}, so it needs an observation, but got none.")
            own = {OWN: observations[agent]} if self._nests else observations[agent]
            _write(arrays, self._own, self._seats[agent], own, agent)
        if self._state and with_state:
            _write(arrays, self._state, 0, {ENV_STATE: self.parallel_env.state()}, "env.state()")

    def _masks(self, infos: Mapping, agents: list[Any]) -> dict[str, Any]:
        """All agents' masks in a row, if any has one."""
        found: list[Any] = [None] * len(self._seats)
        for agent in agents if self._use_masks else ():
            if key := mask_key(info := _info(infos, agent)):
                found[self._seats[agent]] = info[key]
            elif not (self._length or self._spaces.mask_leaves):
                _warn_of_other_masks(info)
        if all(mask is None for mask in found):
            return {}
        try:
            return {"action_mask": masks.of_envs(found, self._spaces).ravel()}
        except BadValue as error:
            raise RecurlError(f"{list(self._seats)[error.index]}: {error}.") from None

    def _figures(self, infos: Mapping, acted: list[Any]) -> dict[str, Any]:
        """Each key of `log_info` as its mean over the agents, and whether all have succeeded."""
        figures: dict[str, Any] = {}
        if self._log_info:
            try:
                columns = logged([_info(infos, agent) for agent in acted], self._log_info).T
            except BadValue as error:
                raise RecurlError(f"{acted[error.index]}: {error}.") from None
            pairs = zip(self._log_info, columns, strict=True)
            figures = {key: np.nanmean(xs) for key, xs in pairs if not np.isnan(xs).all()}
        if self._successes and not self._playing:
            figures["is_success"] = all(self._successes)
        return figures


def _added_key(spaces: Spaces, leaf: Leaf) -> str | int | None:
    is_added = spaces.agent_ids and leaf.path and leaf.path[0] in spaces.agent_ids.added
    return leaf.path[0] if is_added else None


def _by_agent(method: str, answer: Any) -> Any:
    parts = _PARTS[method]
    rule = f"A parallel env's {method} must return ({', '.join(parts)}), each a dict by agent"
    if not (isinstance(answer, tuple | list) and len(answer) == len(parts)):
        raise RecurlError(f"{rule}, not {api_checks.described(answer)}.")
    for name, part in zip(parts, answer, strict=True):
        if not isinstance(part, dict | Mapping):  # a dict is told sooner
            raise RecurlError(f"{rule}; but {name} is {part!r:.60}.")
    return answer


def _reward(rewards: Mapping, agent: Any) -> float:
    try:
        value = rewards[agent]
        reward = float(value if isinstance(value, float | int) else np.asarray(value).item())
    except KeyError:
        raise RecurlError(
            f"{agent!r} has acted, but rewards has only {list(rewards)!s:.200}. Give it 0 if it "
            "earns nothing."
        ) from None
    except (TypeError, ValueError):
        reward = math.nan
    if not math.isfinite(reward):
        raise RecurlError(f"The reward of {agent!r} must be one finite number, not {value!r:.80}.")
    return reward


def _info(infos: Mapping, agent: Any) -> Mapping[str, Any]:
    if not isinstance(info := infos.get(agent, {}), dict | Mapping):
        raise RecurlError(f"infos[{agent!r}] must be a dict, not {info!r:.60}.")
    return info


def _write(arrays: Arrays, leaves: list[Leaf], row: int, observation: Any, whose: Any) -> None:
    try:
        for leaf in leaves:
            arrays[leaf.name][row] = leaf.read(leaf.pick(observation), leaf.shape)
    except RecurlError as error:
        raise RecurlError(f"{whose}: {error}") from None


def _warn_of_other_masks(info: Mapping[str, Any]) -> None:
    for key in info.keys() & masks.OTHER_NAMES:
        warnings.warn(
            f"infos[agent][{key!r}] is not obeyed. Give a flag for each action as "
            "infos[agent]['action_mask'], or set action_masks=False.",
            stacklevel=1,
        )
