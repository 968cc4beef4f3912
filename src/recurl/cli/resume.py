"""Carry on a run from its newest checkpoint, or a study. `--steps` or `--trials` extends it.

Any flag of `recurl train` for a setting that leaves the weights' shapes alone, such as
--learning-rate or --device, changes that setting from here on.
"""

from collections.abc import Sequence
from pathlib import Path

from recurl.cli import tune
from recurl.cli.flags import Parser
from recurl.cli.terminal import follow, show_notices
from recurl.envs.registry import import_module
from recurl.errors import RecurlError
from recurl.runs import folder
from recurl.runs.plan import Plan, split
from recurl.settings import Settings
from recurl.settings.fields import descendants
from recurl.tuning.plan import StudyPlan
from recurl.wording import counted


def main(argv: Sequence[str]) -> int:
    first = Parser("resume", None, add_help=False)
    first.add_allow_import("")
    for module in first.parse_known(argv).allow_import:  # its settings are flags too
        import_module(module)
    parser = Parser("resume", __doc__)
    parser.add_argument("run", metavar="RUN", type=Path, help="the run's or the study's folder")
    parser.add_run_flags()
    parser.add_ray("a study, or a folder of seeds,")
    names = parser.add_settings(Plan, "changes to the run [a new run's default]")
    names += parser.add_settings(StudyPlan, None)
    names += [name for known in descendants(Settings) for name in parser.add_settings(known, None)]
    args = parser.parse(argv)
    changes = {name: getattr(args, name) for name in names if hasattr(args, name)}
    changes |= {"env_kwargs": args.env_kwargs} if args.env_kwargs else {}
    if folder.is_study(args.run):
        env = {"env": args.env} if args.env else {}
        return tune.resume(args.run, changes | env, args.allow_import, args.ray)
    for name in changes.keys() & vars(StudyPlan()).keys() - vars(Plan()).keys():
        raise RecurlError(f"--{name} is for a study, and {args.run} holds none.")
    Plan(**split(changes)[0])  # a bad value is refused before torch is imported

    from recurl.distributed import launched
    from recurl.runs.run import Run

    show_notices()
    ranks = launched()
    if (paths := folder.seeds(args.run)) and ranks.size == 1 and not folder.checkpoints(args.run):
        from recurl.cli.seeds import resume_all, share_cores

        share_cores(len(paths), args.ray)
        return resume_all(paths, changes, args.env, args.allow_import, args.ray)
    if args.ray:
        raise RecurlError(f"--ray needs a study or a folder of seeds, and {args.run} is neither.")
    with Run.resume(args.run, changes, args.env, ranks) as run:
        if run.is_finished:
            steps = counted(run.agent.steps, "step")
            print(f"{args.run} is finished, at {steps}. A larger --steps extends it.")
            return 0
        return follow(run)
