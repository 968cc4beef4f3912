"""PPO's self-play on default settings: the exact exploitability of poker as training goes on.

python benchmarks/self_play.py kuhn [--steps 100000] [--plain]

A player sees only what is new since its last turn, so the hand is in its memory alone. --plain is
PPO without the defaults for self-play. Uniform play scores 0.458 in Kuhn and 2.374 in Leduc poker.
"""

import argparse

import poker
import stored
import torch

import recurl

POINTS = 5
PLAIN = dict(self_play_kl=0, entropy_coef=0.01, learning_rate_schedule="constant")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("game", choices=poker.RULES)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--plain", action="store_true")
    stored.add_flags(parser)
    args = parser.parse_args()
    torch.set_num_threads(1)

    def train(seed):
        settings = PLAIN if args.plain else {}
        agent = recurl.PPO(poker.Poker, env_kwargs={"game": args.game}, seed=seed, **settings)
        curve = []
        for _ in agent.updates(args.steps):
            if agent.steps >= args.steps * (len(curve) + 1) / POINTS:
                strategy = poker.strategy_of(agent, args.game)
                curve.append(round(poker.exploitability(args.game, strategy.get), 4))
        return {"exploitability": curve}

    results, plan = stored.Stored("self_play"), f"{args.game} {args.steps}" + " plain" * args.plain
    results.complete(plan, args, train)
    for seed, run in results.of(plan).items():
        print(f"{plan}, seed {seed}: {run['exploitability']}")


if __name__ == "__main__":
    main()
