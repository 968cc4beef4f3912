"""The command line: the only place where flags become objects.

Each command is a module with `main(argv) -> exit status`. None imports torch before it has
parsed its flags, so that `--help` and typos are answered at once.
"""

import gc
import importlib
import io
import sys
from collections.abc import Sequence
from typing import NoReturn

from recurl import credentials
from recurl.errors import RecurlError, unknown
from recurl.version import __version__

COMMANDS = {
    "train": "train an agent on an environment",
    "tune": "search for good settings, and write them as a config",
    "resume": "carry on a run or a study that was stopped, or extend one",
    "eval": "play episodes with a saved agent and print its return",
    "audit": "measure where gradient and state go, in a run or in any script",
    "report": "write one page with the curves, settings and gradient map of runs",
    "watch": "show an agent and its memory, or save that as a GIF",
    "export": "write an agent's policy as an ONNX file",
}
BAD_CALL = 2
INTERRUPTED = 130


def run() -> NoReturn:
    """The process's entry point."""
    # Importing torch makes many lasting objects; sweeping them takes a good part of a short run.
    gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a path's letters, or "█"
        sys.stdout.reconfigure(errors="backslashreplace")
    status = main()
    gc.freeze()
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    command, *flags = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        print(_overview())
        return 0
    if command == "--version":
        print(f"recurl {__version__}")
        return 0
    try:
        if command not in COMMANDS:
            raise unknown("command", command, COMMANDS)
        return importlib.import_module(f"recurl.cli.{command}").main(flags)
    except RecurlError as error:  # it may quote a flag, or a line of a config
        print(f"error: {credentials.masked(str(error))}", file=sys.stderr)
        return BAD_CALL
    except KeyboardInterrupt:
        return INTERRUPTED


def _overview() -> str:
    commands = "\n".join(f"  {name:8}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: recurl COMMAND ...\n\nReinforcement learning with memory.\n\n"
        f"commands:\n{commands}\n\n`recurl COMMAND --help` lists a command's flags."
    )
