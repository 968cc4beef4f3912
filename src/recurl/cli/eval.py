"""Play episodes with saved agents, and print their returns."""

from collections.abc import Sequence
from pathlib import Path

from recurl.cli.flags import Parser
from recurl.cli.terminal import env_for, open_agent


def main(argv: Sequence[str]) -> int:
    parser = Parser("eval", __doc__)
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", type=Path, help="a saved agent, run or folder of runs"
    )
    parser.add_number("--episodes", int, "how many to play [20]", 20, least=1)
    parser.add_number("--seed", int, "of the episodes [0]", 0, least=0)
    parser.add_argument("--stochastic", action="store_true", help="sample actions")
    parser.add_argument("--opponent", help="in a turn-based game: random, self, or a saved agent")
    parser.add_run_flags(best=True)
    args = parser.parse(argv)

    from recurl.agents.evaluation import evaluate
    from recurl.runs.checkpoints import agents_in

    runs = [run for path in args.runs for run in agents_in(path)]
    width = max(len(str(run)) for run in runs)
    for run in runs:
        agent = open_agent(run, args)
        env = env_for(agent, args)
        result = evaluate(
            agent,
            env,
            args.episodes,
            deterministic=not args.stochastic,
            seed=args.seed,
            opponent=args.opponent,
        )
        print(f"{run!s:{width}}  {result}")
    return 0
