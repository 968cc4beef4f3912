"""A turn-based (AEC) env: a step is one agent's move, and the opponent's replies."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from recurl.envs import masks
from recurl.envs.adapters.pettingzoo.agent_ids import OWN
from recurl.envs.adapters.pettingzoo.team import (
    ACTS,
    OUTCOMES,
    RETURNS,
    TeamAdapter,
    checked_reward,
    info_of,
)
from recurl.envs.infos import first_of
from recurl.envs.leaves import Arrays
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError

Player = Callable[[Any, float, Any], Any]
"""An agent's observation, its reward since its last move, its info's mask or None -> its action."""


class Opponent:
    def player(self, agent: Hashable, spaces: Spaces, rng: np.random.Generator) -> Player:
        """Who plays `agent` for one episode. It draws from `rng` alone, so that runs resume."""
        raise NotImplementedError


class TurnAdapter(TeamAdapter):
    """An agent's action is settled at its next turn, with all that it has been paid since.

    With an `opponent`, the learner plays one agent, drawn for each episode, and is paid for that.
    """

    def __init__(
        self,
        env: Any,
        spaces: Spaces,
        use_masks: bool = True,
        log_info: tuple[str, ...] = (),
        opponent: Opponent | None = None,
    ) -> None:
        super().__init__(env, spaces, use_masks, log_info)
        self._opponent, self._gives_masks = opponent, False
        self._players: dict[Any, Player] = {}
        self._unsettled: set[Any] = set()  # those who have moved, and have not had a turn since
        self._have_left: set[Any] = set()
        self._mover: Any = None  # None once the game is over
        self._returns, self._unreported = np.zeros(len(self._seats)), 0.0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Arrays, dict]:
        self._reset_game(seed)
        agents, rng = self._first_agents(), self.np_random
        self._unsettled, self._have_left = set(), set()
        self._returns, self._unreported = np.zeros(len(self._seats)), 0.0
        if self._opponent:
            own, self._players = agents[rng.integers(len(agents))], {}
            for agent in (agent for agent in self._seats if agent != own):
                self._players[agent] = self._opponent.player(agent, self._spaces, rng)
                self._returns[self._seats[agent]] = np.nan
        return self._until_a_turn(is_first=True)

    def step(self, actions: Any) -> tuple[Arrays, float, bool, bool, dict]:
        if self._mover is not None:  # or the opponent ended the game before the learner's turn
            self._unsettled.add(self._mover)
            self.pettingzoo_env.step(actions[self._seats[self._mover]])
        arrays, info = self._until_a_turn(is_first=False)
        reward, self._unreported = self._unreported, 0.0
        return arrays, reward, self._mover is None, False, info

    def _until_a_turn(self, is_first: bool) -> tuple[Arrays, dict]:
        """Plays the opponent's moves, and lets ended agents leave, until the learner is to move."""
        arrays, infos, self._mover = self._nobody(), {}, None
        while self._mover is None and self._agents():
            agent = self.pettingzoo_env.agent_selection
            if agent in self._have_left:
                raise RecurlError(
                    f"{agent!r} has ended, but has another turn. Begin the env's step with: if the "
                    "agent is terminated or truncated, return self._was_dead_step(action)."
                )
            observation, reward, terminated, truncated, info = self.pettingzoo_env.last()
            reward, info = checked_reward(reward, agent), info_of({agent: info}, agent)
            mask = first_of(info, masks.NAMES)
            self._gives_masks |= self._use_masks and mask is not None
            if agent not in self._players:
                infos[agent] = dict(info)  # the env may write to it
                self._settle(arrays, agent, observation, reward, bool(terminated), bool(truncated))
            if terminated or truncated:
                self._have_left.add(agent)
                self._note_end(infos.get(agent, {}))
                self.pettingzoo_env.step(None)
            elif agent in self._players:
                self.pettingzoo_env.step(self._players[agent](observation, reward, mask))
            else:
                self._mover, arrays[ACTS][self._seats[agent]] = agent, True
        if self._mover is None and self._unsettled:
            raise RecurlError(
                f"{self._unsettled.pop()!r} has left env.agents without a last turn, so its reward "
                "would be lost. Set its termination, and leave its removal to _was_dead_step."
            )
        arrays[RETURNS][:] = self._returns
        return arrays, self._info(infos, is_first)

    def _settle(
        self,
        arrays: Arrays,
        agent: Hashable,
        observation: Any,
        reward: float,
        terminated: bool,
        truncated: bool,
    ) -> None:
        seat = self._seats[agent]
        self._returns[seat] += reward
        self._unreported += reward
        if agent in self._unsettled:
            self._unsettled.remove(agent)
            arrays[OUTCOMES][seat] = reward, terminated, truncated, False
        if not (terminated and observation is None):
            self._show(arrays, agent, observation)
        if not terminated:
            self._show_state(arrays)

    def _info(self, infos: Mapping, is_first: bool) -> dict[str, Any]:
        info = self._masks(infos, list(infos), is_first)
        if self._gives_masks and not info:
            info["action_mask"] = np.ones(len(self._seats) * self._spaces.flags_under(), bool)
        return info | self._figures(infos, list(infos), self._mover is None)


class RandomOpponent(Opponent):
    """Takes each allowed action with the same probability."""

    def player(self, agent: Hashable, spaces: Spaces, rng: np.random.Generator) -> Player:
        nests = spaces.agent_ids and OWN in spaces.agent_ids.added

        def play(observation: Any, reward: float, mask: Any) -> Any:
            flags = None if mask is None else masks.of_envs([mask], spaces)
            if leaves := spaces.mask_leaves:
                own = {OWN: observation} if nests else observation
                arrays = {leaf.name: np.asarray(leaf.pick(own))[None] for leaf in leaves}
                flags = masks.observed(arrays, leaves)
            return spaces.one_by_one(masks.random_action(spaces, flags, rng))[0]

        return play
