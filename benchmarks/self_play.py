"""PPO's self-play on default settings: exact measures of its policy as training goes on.

python benchmarks/self_play.py kuhn|leduc|tictactoe [--steps 300000] [--plain]

In poker a player sees only what is new since its last turn, so the hand is in its memory alone.
The measure is exploitability; uniform play has 0.458 in Kuhn and 2.374 in Leduc poker. In
tic-tac-toe it is the chance of a loss, to perfect play and to random play. --plain is PPO without
the defaults for self-play.
"""

import argparse
import functools

import poker
import stored
import tictactoe
import torch
from pettingzoo.classic.tictactoe.tictactoe import env as tictactoe_env

import recurl

POINTS = 5
PLAIN = dict(self_play_kl=0, entropy_coef=0.01, learning_rate_schedule="constant")


def measure(agent, game):
    if game == "tictactoe":
        return tictactoe.score(agent)
    return round(poker.exploitability(game, poker.strategy_of(agent, game).get), 4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("game", choices=[*poker.RULES, "tictactoe"])
    parser.add_argument("--steps", type=int, default=300_000)
    parser.add_argument("--plain", action="store_true")
    stored.add_flags(parser)
    args = parser.parse_args()
    torch.set_num_threads(1)
    name, env = "exploitability", functools.partial(poker.Poker, args.game)
    if args.game == "tictactoe":
        name, env = "chance_of_loss", tictactoe_env

    def train(seed):
        settings = PLAIN if args.plain else {}
        agent, curve = recurl.PPO(env, seed=seed, **settings), []
        for _ in agent.updates(args.steps):
            if agent.steps >= args.steps * (len(curve) + 1) / POINTS:
                curve.append(measure(agent, args.game))
        return {name: curve}

    results, plan = stored.Stored("self_play"), f"{args.game} {args.steps}" + " plain" * args.plain
    results.complete(plan, args, train)
    for seed, run in results.of(plan).items():
        print(f"{plan}, seed {seed}: {run[name]}")


if __name__ == "__main__":
    main()
