"""A parallel env: it reads the dicts by agent, and says who is playing."""

from collections.abc import Mapping
from typing import Any

from recurl.envs import api_checks
from recurl.envs.adapters.pettingzoo.team import (
    ACTS,
    OUTCOMES,
    REWARD,
    TeamAdapter,
    checked_reward,
    info_of,
)
from recurl.envs.infos import is_time_out
from recurl.envs.leaves import Arrays
from recurl.errors import RecurlError

_ALL = "__all__"  # RLlib's key for the end of the whole episode
_PARTS = {
    "reset": ("observations", "infos"),
    "step": ("observations", "rewards", "terminations", "truncations", "infos"),
}


class ParallelAdapter(TeamAdapter):
    """An agent plays from the step that lists it in `env.agents` until it ends or is not listed.

    What it is paid after that stands in its row of OUTCOMES, though it is ABSENT.
    """

    _playing: list[Any]
    _listed: list[Any]  # also those that have ended, if the env keeps them in `agents`
    _have_left: set[Any]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Arrays, dict]:
        observations, infos = _by_agent("reset", self._reset_game(seed))
        self._playing = self._listed = self._first_agents()
        self._have_left, arrays = set(), self._nobody()
        if any("active_agent" in info_of(infos, agent) for agent in self._playing):
            raise RecurlError(
                "This is a turn-based game inside turn_based_aec_to_parallel and other wrappers. "
                "Pass the turn-based (AEC) env itself."
            )
        self._observe(arrays, observations, self._playing, with_state=True)
        return arrays, self._masks(infos, self._playing, is_first=True)

    def step(self, actions: Any) -> tuple[Arrays, float, bool, bool, dict]:
        answer = self.pettingzoo_env.step({a: actions[self._seats[a]] for a in self._listed})
        observations, rewards, terminations, truncations, infos = _by_agent("step", answer)
        acted, listed, arrays = self._playing, self._agents(), self._nobody()
        had_ended = set(self._listed).difference(acted)
        is_over = terminations.get(_ALL) or truncations.get(_ALL)
        self._listed, self._playing = (
            listed,
            [
                agent
                for agent in listed
                if not (
                    is_over or terminations.get(agent, agent in had_ended) or truncations.get(agent)
                )
            ],
        )
        paid = {a: checked_reward(value, a) for a, value in rewards.items() if a in self._seats}
        for agent in (self._have_left & paid.keys()).difference(acted):
            arrays[OUTCOMES][self._seats[agent], REWARD] = paid[agent]

        shown, is_valued = list(self._playing), bool(self._playing)
        for agent in acted:
            terminated, truncated = bool(terminations.get(agent)), bool(truncations.get(agent))
            if not (terminated or truncated or agent in self._playing):
                # It has left with neither flag: by a time limit, if one ends the whole episode.
                truncated = (
                    not self._playing and agent in observations and any(truncations.values())
                )
                terminated = not truncated
                paid.setdefault(agent, 0.0)
            if agent not in paid:
                raise RecurlError(
                    f"{agent!r} has acted, but rewards has only {list(rewards)!s:.200}. Give it 0 "
                    "if it earns nothing."
                )
            if terminated or truncated:
                self._have_left.add(agent)
                self._note_end(info := info_of(infos, agent))
                if info and is_time_out(info, True):
                    terminated, truncated = False, True
            is_cut = truncated and not terminated  # only then is the final observation needed
            if is_cut or (terminated and observations.get(agent) is not None):
                shown.append(agent)
            is_valued |= is_cut
            arrays[OUTCOMES][self._seats[agent]] = paid[agent], terminated, truncated, 0
        self._observe(arrays, observations, shown, with_state=is_valued)
        info = self._masks(infos, shown, False) | self._figures(infos, acted, not self._playing)
        return arrays, sum(paid.values()), not self._playing, False, info

    def _observe(
        self, arrays: Arrays, observations: Mapping, agents: list[Any], with_state: bool
    ) -> None:
        for agent in agents:
            if agent not in observations:
                why = "is in env.agents" if agent in self._playing else "is truncated"
                raise RecurlError(f"{agent!r} {why}, so it needs an observation, but got none.")
            self._show(arrays, agent, observations[agent])
            arrays[ACTS][self._seats[agent]] = agent in self._playing
        if with_state:
            self._show_state(arrays)


def _by_agent(method: str, answer: Any) -> Any:
    parts = _PARTS[method]
    is_whole = isinstance(answer, tuple | list) and len(answer) == len(parts)
    if is_whole and all(
        isinstance(part, dict | Mapping) for part in answer
    ):  # a dict is told sooner
        return answer
    rule = f"A parallel env's {method} must return ({', '.join(parts)}), each a dict by agent"
    if not is_whole:
        raise RecurlError(f"{rule}, not {api_checks.described(answer)}.")
    name, part = next(p for p in zip(parts, answer, strict=True) if not isinstance(p[1], Mapping))
    raise RecurlError(f"{rule}; but {name} is {part!r:.60}.")
