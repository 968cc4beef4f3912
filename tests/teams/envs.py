"""Parallel envs whose right answers are known."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv


class Shifts(ParallelEnv):
    """Agents come and go, and come again. Each sees a cue as it joins, and must say it to leave.

    It sees [cue, 1 if its answer is due, its seat, noise]. A right answer pays `1 + seat` times
    `pay`. The time limit truncates whoever is there. `log` has all that the agents did.
    """

    metadata = {"name": "shifts"}  # noqa: RUF012

    def __init__(self, size=3, limit=9, pay=1.0):
        self.possible_agents = [f"worker_{seat}" for seat in range(size)]
        self.limit, self.pay, self.log, self.returns = limit, pay, [], []

    def observation_space(self, agent):
        return Box(-9, 9, (4,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        self.time, self.total, self.agents, self.cue, self.left, self.seen = 0, 0.0, [], {}, {}, {}
        self.join(self.possible_agents[self.rng.integers(len(self.possible_agents))])
        self.join_some(self.possible_agents)
        return self.observe(self.agents, new=self.agents), {a: {} for a in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.time += 1
        acted, rewards = list(self.agents), {}
        for agent in acted:
            self.left[agent] -= 1
            is_right = self.left[agent] == 0 and actions[agent] == self.cue[agent]
            rewards[agent] = self.pay * (1 + self.seat(agent)) * bool(is_right)
        terminations = {a: self.left[a] == 0 for a in acted}
        truncations = {a: self.time == self.limit and not terminations[a] for a in acted}
        self.agents = [a for a in acted if not (terminations[a] or truncations[a])]
        if self.time < self.limit:
            self.join_some([a for a in self.possible_agents if a not in acted])
        new, before = [a for a in self.agents if a not in acted], dict(self.seen)
        observations = self.observe(acted + new, new)
        for a in acted:
            flags = terminations[a], truncations[a]
            self.log.append((a, before[a], actions[a], rewards[a], *flags, observations[a]))
        self.total += sum(rewards.values())
        if not self.agents:
            self.returns.append((self.total, self.time))
        infos = {a: {"seat": self.seat(a), "is_success": rewards[a] > 0} for a in acted}
        return observations, rewards, terminations, truncations, infos

    def state(self):
        cues = [2 * self.cue[a] - 1 if a in self.agents else 0 for a in self.possible_agents]
        return np.array([*cues, self.time], np.float32)

    def seat(self, agent):
        return self.possible_agents.index(agent)

    def join_some(self, agents):
        for agent in agents:
            if agent not in self.agents and self.rng.random() < 0.5:
                self.join(agent)

    def join(self, agent):
        self.agents.append(agent)
        self.cue[agent], self.left[agent] = int(self.rng.integers(2)), int(self.rng.integers(2, 5))

    def observe(self, agents, new):
        for a in agents:
            cue = (2 * self.cue[a] - 1) * (a in new)
            noise = self.rng.uniform(-1, 1)
            self.seen[a] = np.array([cue, self.left[a] == 1, self.seat(a), noise], np.float32)
        return {a: self.seen[a] for a in agents}


class Plain(ParallelEnv):
    """Two agents see the time for three steps, and are paid 1 for each. `edit` alters an answer."""

    def __init__(self, edit=None, observation=None, action=None):
        self.possible_agents, self.edit, self.actions = ["a", "b"], edit, []
        self.spaces = observation or Box(0, 9, (1,)), action or Discrete(2)

    def observation_space(self, agent):
        return self.spaces[0]

    def action_space(self, agent):
        return self.spaces[1]

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, list(self.possible_agents)
        return {a: self.observe(a) for a in self.agents}, {a: self.info(a) for a in self.agents}

    def step(self, actions):
        self.actions.append(actions)
        self.time += 1
        agents, self.agents = self.agents, self.agents if self.time < 3 else []
        parts = self.observe, lambda a: 1.0, lambda a: False, lambda a: self.time == 3, self.info
        answer = tuple({a: part(a) for a in agents} for part in parts)
        return (self.edit and self.edit(self, *answer)) or answer

    def observe(self, agent):
        return np.array([self.time], np.float32)

    def info(self, agent):
        return {}
