"""A PettingZoo env as one Gymnasium env: what the parallel and the turn-based adapter share."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Tuple

from recurl.envs import infos as read
from recurl.envs import masks
from recurl.envs.adapters.pettingzoo.agent_ids import AGENT_ID, ENV_STATE, OWN
from recurl.envs.leaves import Arrays, Leaf, codes
from recurl.envs.spaces import Spaces
from recurl.errors import BadValue, RecurlError

OUTCOMES, ACTS, RETURNS = "outcomes", "acts", "returns"
REWARD, TERMINATED, TRUNCATED, ABSENT = range(4)


def blank(spaces: Spaces) -> Arrays:
    """A team's observation with nobody in it.

    Each leaf of `spaces` is [N, ...], a row for each possible agent; those of the env's state are
    [1, ...]. OUTCOMES [N, 4] is what came of each agent's last action, and ABSENT if this step has
    settled none. ACTS [N] marks those who act next. RETURNS [N] is what each has earned so far.
    """
    arrays = {}
    for leaf in spaces.leaves:
        lowest = 0 if isinstance(leaf.space, Box) else codes(leaf.space)[1].reshape(leaf.shape)
        value = 1 if leaf in spaces.mask_leaves else lowest  # a mask must allow something
        rows = 1 if _added_key(spaces, leaf) == ENV_STATE else spaces.num_agents
        arrays[leaf.name] = np.full((rows, *leaf.shape), value, leaf.dtype)
        if _added_key(spaces, leaf) == AGENT_ID:
            arrays[leaf.name][:] = range(rows)
    arrays[OUTCOMES], arrays[ACTS] = (
        np.zeros((spaces.num_agents, 4)),
        np.zeros(spaces.num_agents, np.int8),
    )
    arrays[OUTCOMES][:, ABSENT] = True
    if spaces.agent_ids and spaces.agent_ids.take_turns:
        arrays[RETURNS] = np.zeros(spaces.num_agents)
    return arrays


def team_spaces(spaces: Spaces) -> Spaces:
    """Those of a team whose agents have `spaces`."""
    parts = [(name, Box(0, 1, a.shape, a.dtype.type)) for name, a in blank(spaces).items()]
    return Spaces(Dict(parts), Tuple([spaces.action] * spaces.num_agents))


class TeamAdapter(gym.Env):
    """Takes an action for every possible agent, and pays the sum of all rewards.

    The episode ends when nobody plays. Every reset is seeded, so that it can be played again.
    """

    def __init__(
        self, env: Any, spaces: Spaces, use_masks: bool = True, log_info: tuple[str, ...] = ()
    ) -> None:
        assert spaces.agent_ids is not None
        self.pettingzoo_env, self._spaces, self._log_info = env, spaces, log_info
        self._seats = {agent: seat for seat, agent in enumerate(env.possible_agents)}
        if tuple(map(str, self._seats)) != spaces.agent_ids.names:
            raise RecurlError(
                f"One env has the possible_agents {list(spaces.agent_ids.names)!s:.200}, and "
                f"another {list(self._seats)!s:.200}. All need the same."
            )
        self._blank, self._nests = blank(spaces), OWN in spaces.agent_ids.added
        whole = team_spaces(spaces)
        self.observation_space, self.action_space = whole.observation, whole.action
        self._own = [leaf for leaf in spaces.leaves if _added_key(spaces, leaf) in (None, OWN)]
        self._state = [leaf for leaf in spaces.leaves if _added_key(spaces, leaf) == ENV_STATE]
        self._use_masks = use_masks and spaces.choices is not None
        self._successes: list[bool] = []

    def close(self) -> None:
        self.pettingzoo_env.close()

    def _reset_game(self, seed: int | None) -> Any:
        super().reset(seed=seed)
        self._successes = []
        return self.pettingzoo_env.reset(
            seed=int(self.np_random.integers(2**31)) if seed is None else seed
        )

    def _first_agents(self) -> list[Any]:
        if not self._seats.keys() <= set(self.pettingzoo_env.possible_agents):
            raise RecurlError(
                "An agent has been removed from possible_agents. In reset, copy the list: "
                "self.agents = list(self.possible_agents)."
            )
        if not (agents := self._agents()):
            raise RecurlError("env.agents is empty after reset. Fill it there, for every episode.")
        return agents

    def _agents(self) -> list[Any]:
        agents = getattr(self.pettingzoo_env, "agents", None)
        if agents is None:
            raise RecurlError("The env's reset must set self.agents, the list of those who play.")
        for agent in agents:
            if agent not in self._seats:
                raise RecurlError(f"env.agents has {agent!r}, which is not in possible_agents.")
        return list(agents)

    def _nobody(self) -> Arrays:
        return {name: array.copy() for name, array in self._blank.items()}

    def _show(self, arrays: Arrays, agent: Hashable, observation: Any) -> None:
        own = {OWN: observation} if self._nests else observation
        _write(arrays, self._own, self._seats[agent], own, agent)

    def _show_state(self, arrays: Arrays) -> None:
        if self._state:
            _write(arrays, self._state, 0, {ENV_STATE: self.pettingzoo_env.state()}, "env.state()")

    def _masks(self, infos: Mapping, agents: list[Any], is_first: bool) -> dict[str, Any]:
        """All agents' masks in a row, if any has one."""
        found: list[Any] = [None] * len(self._seats)
        for agent in agents if self._use_masks else ():
            if key := read.mask_key(info := info_of(infos, agent)):
                found[self._seats[agent]] = info[key]
            elif is_first and not self._spaces.mask_leaves:
                read.warn_of_other_masks(info, None, self._spaces)
        if all(mask is None for mask in found):
            return {}
        try:
            return {"action_mask": masks.of_envs(found, self._spaces).ravel()}
        except BadValue as error:
            raise RecurlError(f"{list(self._seats)[error.index]}: {error}.") from None

    def _note_end(self, info: Mapping[str, Any]) -> None:
        if "is_success" in info:
            self._successes.append(bool(info["is_success"]))

    def _figures(self, infos: Mapping, agents: list[Any], has_ended: bool) -> dict[str, Any]:
        """Each key of `log_info` as its mean over the `agents`, and whether all have succeeded."""
        figures: dict[str, Any] = {}
        if self._log_info:
            try:
                columns = read.logged([info_of(infos, a) for a in agents], self._log_info).T
            except BadValue as error:
                raise RecurlError(f"{agents[error.index]}: {error}.") from None
            pairs = zip(self._log_info, columns, strict=True)
            figures = {key: np.nanmean(xs) for key, xs in pairs if not np.isnan(xs).all()}
        if self._successes and has_ended:
            figures["is_success"] = all(self._successes)
        return figures


def checked_reward(value: Any, agent: Hashable) -> float:
    try:
        reward = float(value if isinstance(value, float | int) else np.asarray(value).item())
    except (TypeError, ValueError):
        reward = math.nan
    if not math.isfinite(reward):
        raise RecurlError(f"The reward of {agent!r} must be one finite number, not {value!r:.80}.")
    return reward


def info_of(infos: Mapping, agent: Hashable) -> Mapping[str, Any]:
    if not isinstance(info := infos.get(agent, {}), dict | Mapping):
        raise RecurlError(f"infos[{agent!r}] must be a dict, not {info!r:.60}.")
    return info


def _added_key(spaces: Spaces, leaf: Leaf) -> str | int | None:
    is_added = spaces.agent_ids and leaf.path and leaf.path[0] in spaces.agent_ids.added
    return leaf.path[0] if is_added else None


def _write(arrays: Arrays, leaves: list[Leaf], row: int, observation: Any, whose: Any) -> None:
    try:
        for leaf in leaves:
            arrays[leaf.name][row] = leaf.read(leaf.pick(observation), leaf.shape)
    except RecurlError as error:
        raise RecurlError(f"{whose}: {error}") from None
