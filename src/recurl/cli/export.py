"""Write a run's policy as C or as ONNX, checked against the agent."""

from collections.abc import Sequence
from pathlib import Path

from recurl.cli.flags import Parser
from recurl.cli.terminal import env_for, open_agent


def main(argv: Sequence[str]) -> int:
    parser = Parser("export", __doc__)
    parser.add_argument("run", metavar="RUN", type=Path, help="a run, or a saved agent")
    parser.add_argument(
        "--out", "-o", metavar="FILE", type=Path, help=".c or .onnx [RUN/policy.onnx]"
    )
    parser.add_argument(
        "--action-mask",
        action="store_const",
        const=True,
        help="take a mask as input [if the env offers one]",
    )
    parser.add_run_flags(best=True)
    args = parser.parse(argv)
    agent, out = open_agent(args.run, args), args.out or args.run / "policy.onnx"

    from recurl.exporting import export

    agreement = export(agent, out, env_for(agent, args), action_mask=args.action_mask)
    if out.suffix.lower() != ".c":
        print(f"Wrote {out}. In ONNX Runtime it takes {agreement}.")
    else:
        verdict = "Compiled, it takes" if agreement.steps else "It was"
        print(f"Wrote {out} and {out.with_suffix('.h')}. {verdict} {agreement}.")
    return 0
