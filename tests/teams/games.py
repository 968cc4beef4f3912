"""Turn-based games whose right answers are known."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv


class Table(AECEnv):
    """Turns come in any order, any move may pay anyone, and players drop out one by one.

    Each sees [the number of moves so far, its seat, 1 on its first turn]. The time limit truncates
    whoever is left. `log[name]` has each of that player's moves: what it saw and did, what it was
    paid until its next turn, its flags then, and what it saw then.
    """

    metadata = {"name": "table"}  # noqa: RUF012

    def __init__(self, size=3, limit=8):
        self.possible_agents, self.limit = [f"player_{seat}" for seat in range(size)], limit
        self.log, self.returns = {name: [] for name in self.possible_agents}, []

    def observation_space(self, agent):
        return Box(0, 99, (3,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.rng, self.agents, self.time = np.random.default_rng(seed), self.possible_agents[:], 0
        self.rewards, self._cumulative_rewards, self.totals = (
            dict.fromkeys(self.agents, 0.0) for _ in range(3)
        )
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos, self.open = {name: {"seat": int(name[-1])} for name in self.agents}, {}
        self.agent_selection = self.agents[self.rng.integers(len(self.agents))]

    def observe(self, agent):
        return np.float32([self.time, int(agent[-1]), agent not in self.open])

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
        else:
            self.move(agent, action)
        agent = self.agent_selection
        if agent in self.agents and (move := self.open.get(agent)):
            flags = self.terminations[agent], self.truncations[agent]
            self.log[agent].append((*move, *flags, self.observe(agent)))
        if not self.agents:
            self.returns.append(self.totals)

    def move(self, agent, action):
        self.open[agent] = [self.observe(agent), int(action), 0.0]
        self.time, self._cumulative_rewards[agent] = self.time + 1, 0.0
        for name in self.agents:
            self.rewards[name] = float(self.rng.integers(3) + action * (name == agent))
            self.totals[name] += self.rewards[name]
            self.open.get(name, [0, 0, 0])[2] += self.rewards[name]
            self.terminations[name] = bool(self.rng.random() < 0.1)
            self.truncations[name] = self.time == self.limit and not self.terminations[name]
        self._accumulate_rewards()
        left = [a for a in self.agents if not self.terminations[a]] or self.agents
        self.agent_selection = left[self.rng.integers(len(left))]
        self._deads_step_first()


class Echo(AECEnv):
    """Each player sees a card at its first turn, and wins 1 by naming it at its second."""

    metadata = {"name": "echo"}  # noqa: RUF012
    possible_agents = ("north", "south")

    def observation_space(self, agent):
        return Discrete(3)

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.agent_selection = list(self.possible_agents), 0, "north"
        self.cards = dict(
            zip(self.agents, np.random.default_rng(seed).integers(2, size=2), strict=True)
        )
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {name: {} for name in self.agents}

    def observe(self, agent):
        return self.cards[agent] if self.time < 2 else 2

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            return self._was_dead_step(action)
        self._cumulative_rewards[agent] = int(self.time >= 2 and action == self.cards[agent])
        self.time += 1
        self.agent_selection = self.agents[self.time % 2]
        self.terminations = dict.fromkeys(self.agents, self.time == 4)


class Duel(Echo):
    """Each moves twice. Who has taken action 1 more often is paid `win`, the other `loss`."""

    def __init__(self, win=1, loss=-1):
        self.win, self.loss = win, loss

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.lead = 0

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.lead += action if self.agent_selection == "north" else -action
        super().step(action)
        pay = (self.win, self.loss)[:: 1 if self.lead > 0 else -1]
        is_won = self.time == 4 and self.lead
        self._cumulative_rewards = dict(zip(self.agents, pay if is_won else (0, 0), strict=True))
