"""Exactly how often a policy loses at PettingZoo's tic-tac-toe, by walking the whole game tree."""

import functools

import numpy as np

ROWS = np.arange(9).reshape(3, 3)
LINES = [set(line) for line in (*ROWS, *ROWS.T, ROWS.diagonal(), ROWS[::-1].diagonal())]


def free(own, other):
    """The squares open to the player with `own`, who is to move; none once the game is over."""
    is_lost = any(line <= other for line in LINES)
    return [] if is_lost else sorted(set(range(9)) - own - other)


@functools.cache
def value(own, other):
    """For the player with `own`, who is to move, if both play perfectly: 1, 0 or -1."""
    values = [-value(other, own | {move}) for move in free(own, other)]
    return max(values, default=-any(line <= other for line in LINES))


def best_moves(own, other):
    return [move for move in free(own, other) if -value(other, own | {move}) == value(own, other)]


def observation(own, other):
    board = np.stack([np.isin(ROWS, list(own)), np.isin(ROWS, list(other))], -1)
    mask = np.isin(range(9), free(own, other))
    return {"observation": board.astype(np.int8), "action_mask": mask.astype(np.int8)}


def chance_of_loss(agent, moves):
    """Over both seats, against one who picks at random among `moves(own, other)`.

    The agent takes its most probable action, with its memory of the game.
    """

    def agents_turn(own, other, state):
        if not free(own, other):
            return value(own, other) < 0
        action, state = agent.predict(observation(own, other), state, deterministic=True)
        return others_turn(own | {int(action)}, other, state)

    def others_turn(own, other, state):
        losses = [agents_turn(own, other | {move}, state) for move in moves(other, own)]
        return np.mean(losses or 0)

    empty = frozenset()
    return float(agents_turn(empty, empty, None) + others_turn(empty, empty, None)) / 2


def score(agent):
    """The chance of a loss against perfect play, and against random play."""
    return [round(chance_of_loss(agent, moves), 4) for moves in (best_moves, free)]
