"""Play episodes with saved agents, and print their returns."""

import functools
import sys
from collections.abc import Sequence
from pathlib import Path

from recurl.cli.flags import Parser, is_pair
from recurl.cli.terminal import open_agent
from recurl.settings.fields import Rule, convert


def main(argv: Sequence[str]) -> int:
    parser = Parser("eval", __doc__)
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", type=Path, help="a saved agent, run or folder of runs"
    )
    parser.add_number("--episodes", int, "how many to play [20]", 20, least=1)
    parser.add_number("--seed", int, "of the episodes [0]", 0, least=0)
    parser.add_argument("--stochastic", action="store_true", help="sample actions")
    parser.add_run_flags(best=True)
    parser.add_list(
        "--env-kwargs", is_pair, metavar="KEY=VALUE", help="in place of the saved arguments"
    )
    args = parser.parse(argv)
    kwargs = args.env_kwargs and convert("--env-kwargs", args.env_kwargs, dict, Rule())

    from recurl.agents.evaluation import evaluate
    from recurl.envs.maker import make
    from recurl.runs.loading import agents_in

    runs = [run for path in args.runs for run in agents_in(path)]
    width = max(len(str(run)) for run in runs)
    for run in runs:
        agent = open_agent(run, args)
        env = args.env
        if kwargs:
            left_out = [name for name in agent.settings.env_kwargs if name not in kwargs]
            if left_out and not env:
                print(f"The saved env_kwargs {', '.join(left_out)} are left out.", file=sys.stderr)
            env = functools.partial(make, env or agent.envs.description.usable_id(), kwargs)
        result = evaluate(
            agent, env, args.episodes, deterministic=not args.stochastic, seed=args.seed
        )
        print(f"{run!s:{width}}  {result}")
    return 0
