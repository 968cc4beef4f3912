"""Show an agent at work, its memory beside the env's frames; or save that as a GIF."""

import io
import os
from collections.abc import Sequence
from pathlib import Path

from recurl.cli.flags import Parser
from recurl.cli.terminal import env_for, open_agent
from recurl.storage.files import require_writable, write_atomically, writing
from recurl.wording import counted


def main(argv: Sequence[str]) -> int:
    parser = Parser("watch", __doc__)
    parser.add_argument("run", metavar="RUN", type=Path, help="a run, or a saved agent")
    parser.add_argument(
        "--gif",
        "--out",
        metavar="FILE",
        type=Path,
        help="[a window; with no screen, RUN/watch.gif]",
    )
    parser.add_number("--episodes", int, "how many to play [3]", 3, least=1)
    parser.add_number("--steps", int, "stop after this many [500]", 500, least=1, most=5000)
    parser.add_number("--fps", float, "frames a second [the env's]", least=0.1, most=1000)
    parser.add_number("--seed", int, "of the episodes [0]", 0, least=0)
    parser.add_argument("--stochastic", action="store_true", help="sample actions")
    parser.add_run_flags(best=True)
    args = parser.parse(argv)
    if args.gif:
        require_writable(args.gif)
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    agent = open_agent(args.run, args)

    from recurl.reporting.watching import pictures, play, show

    env = env_for(agent, args)
    moments, rate = play(agent, env, args.episodes, args.steps, args.seed, not args.stochastic)
    rate = args.fps or rate
    if args.gif is None and show(pictures(moments), rate):
        return 0
    out, frames, data = args.gif or args.run / "watch.gif", pictures(moments), io.BytesIO()
    duration = max(20, round(1000 / rate))  # browsers slow down anything quicker
    next(frames).save(data, "GIF", save_all=True, append_images=frames, duration=duration, loop=0)
    with writing(out):
        write_atomically(out, data.getvalue())
    reason = "" if args.gif else "There is no screen. "
    print(f"{reason}Wrote {counted(len(moments), 'frame')} to {out}")
    return 0
