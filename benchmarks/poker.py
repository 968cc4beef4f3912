"""Kuhn and Leduc poker in which a player sees only what is new, and their exact exploitability."""

import functools
import itertools
from collections import defaultdict

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from pettingzoo import AECEnv

FOLD, CALL, RAISE = range(3)  # a call of nothing is a check
# The deck's ranks, each round's bet, and the most raises in a round. Each player antes 1.
RULES = {"kuhn": ((0, 1, 2), (1,), 1), "leduc": ((0, 0, 1, 1, 2, 2), (2, 4), 2)}
_SIZE = 2 + 3 + 3 + 2 * 3


@functools.cache
def table_after(game, moves):
    """Who is to move, or None; the round; each player's stake; the allowed moves; who folded."""
    _, bets, most_raises = RULES[game]
    stakes, round_, made = [1, 1], 0, []
    for move in moves:
        seat = len(made) % 2
        if move == FOLD:
            return None, round_, stakes, (), seat
        stakes[seat] = max(stakes) + bets[round_] * (move == RAISE)
        made.append(move)
        if move == CALL and len(made) > 1:
            round_, made = round_ + 1, []
    if round_ == len(bets):
        return None, round_ - 1, stakes, (), None
    allowed = (FOLD,) * (stakes[0] != stakes[1]) + (CALL,)
    return (
        len(made) % 2,
        round_,
        stakes,
        allowed + (RAISE,) * (made.count(RAISE) < most_raises),
        None,
    )


def first_players_gain(game, cards, moves):
    *_, stakes, _, folded = table_after(game, moves)
    if folded is not None:
        return stakes[1] if folded else -stakes[0]
    ranks = [card + 3 * (card in cards[2:]) for card in cards[:2]]  # a pair beats any card
    return stakes[0] * np.sign(ranks[0] - ranks[1])


@functools.cache
def observation(game, seat, card, public, moves):
    """What has happened since that player's last turn. Its own moves it must remember."""
    turns = [t for t in range(len(moves)) if table_after(game, moves[:t])[0] == seat]
    since, seen = turns[-1] + 1 if turns else 0, np.zeros(_SIZE, np.float32)
    mover, round_, _, allowed, _ = table_after(game, moves)
    if not turns:
        seen[[seat, 2 + card]] = 1
    if round_ and not table_after(game, moves[: turns[-1]])[1]:
        seen[5 + public] = 1
    for t in range(since, len(moves)):
        seen[8 + 3 * table_after(game, moves[:t])[1] + moves[t]] = 1
    mask = np.isin(range(3), allowed if mover == seat else ()).astype(np.int8)
    return {"observation": seen, "action_mask": mask}


class Poker(AECEnv):
    metadata = {"name": "poker"}  # noqa: RUF012
    possible_agents = ("first", "second")

    def __init__(self, game):
        self.game = game

    def observation_space(self, agent):
        return Dict(observation=Box(0, 1, (_SIZE,)), action_mask=MultiBinary(3))

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        options = deals(self.game)
        self.cards, self.moves = options[np.random.default_rng(seed).integers(len(options))], ()
        self.agents, self.agent_selection = list(self.possible_agents), "first"
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        seat = self.possible_agents.index(agent)
        return observation(self.game, seat, self.cards[seat], self.cards[-1], self.moves)

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        assert action in table_after(self.game, self.moves)[3]
        self.moves += (int(action),)
        if (mover := table_after(self.game, self.moves)[0]) is not None:
            self.agent_selection = self.agents[mover]
            return None
        gain = float(first_players_gain(self.game, self.cards, self.moves))
        self.rewards = {"first": gain, "second": -gain}
        self.terminations = dict.fromkeys(self.agents, True)
        return self._accumulate_rewards()


@functools.cache
def deals(game):
    """All equally likely: the two players' cards, and any public one."""
    deck, bets, _ = RULES[game]
    return list(itertools.permutations(deck, len(bets) + 1))


def strategy_of(agent, game):
    """The probabilities [deals, 3] after each sequence of moves, with each deal's memory."""
    cards, strategy = deals(game), {}

    def visit(moves, states):
        seat, _, _, allowed, _ = table_after(game, moves)
        if seat is None:
            return
        rows = [observation(game, seat, deal[seat], deal[-1], moves) for deal in cards]
        step = agent.inspect({k: np.array([r[k] for r in rows]) for k in rows[0]}, states[seat])
        strategy[moves] = step.probabilities
        for move in allowed:
            state = dict(step.state)
            for name in state.keys() & {"recurl/prev_action"}:
                state[name] = torch.full_like(state[name], move)
            visit((*moves, move), states | {seat: state})

    visit((), {0: None, 1: None})
    return strategy


def exploitability(game, strategy):
    """The mean over both seats of what a best response wins against `strategy(moves)`."""
    cards = deals(game)

    def value(own, moves, reach):
        """For each deal, the responder's gain times the probability that the other plays so."""
        seat, round_, _, allowed, _ = table_after(game, moves)
        if seat is None:
            return reach * (1 - 2 * own) * [first_players_gain(game, deal, moves) for deal in cards]
        if seat != own:
            return sum(value(own, (*moves, m), reach * strategy(moves)[:, m]) for m in allowed)
        values, alike = (
            np.array([value(own, (*moves, m), reach) for m in allowed]),
            defaultdict(list),
        )
        for index, deal in enumerate(cards):
            alike[deal[own], round_ and deal[-1]].append(index)
        best = np.empty(len(cards))
        for indices in alike.values():
            best[indices] = values[values[:, indices].sum(1).argmax(), indices]
        return best

    return float(np.mean([value(own, (), np.ones(len(cards))) for own in (0, 1)]))


def uniform(game):
    def strategy(moves):
        allowed = np.isin(range(3), table_after(game, moves)[3])
        return np.tile(allowed / allowed.sum(), (len(deals(game)), 1))

    return strategy
