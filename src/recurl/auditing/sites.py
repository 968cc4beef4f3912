"""Which of the user's lines is running."""

import functools
import os
import sys
import sysconfig
import traceback
from pathlib import Path
from types import FrameType
from typing import Literal, NamedTuple

_PACKAGE = Path(__file__).resolve().parents[1]
_LAUNCHERS = {str(_PACKAGE / "auditing" / name) for name in ("script.py", "agent.py")}


class Site(NamedTuple):
    file: str
    line: int
    beneath: "Site | None" = None
    """The line of an installed library that this one had called."""

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


NOWHERE = Site("", 0)


def here() -> Site:
    """The innermost line of the user's that is running."""
    return stack(1)[0]


def stack(depth: int) -> tuple[Site, ...]:
    """Up to `depth` of the user's lines, innermost first; a library's if the user has none."""
    sites: list[Site] = []
    fallback = NOWHERE
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(sites) < depth:
        file = frame.f_code.co_filename
        owner = _owner(file)
        if owner == "launcher":
            break
        if owner == "user" or (
            owner == "library" and frame.f_globals.get("__name__") == "__main__"
        ):
            beneath = None if sites or fallback is NOWHERE else fallback
            sites.append(Site(file, frame.f_lineno, beneath))
        elif owner == "library" and fallback is NOWHERE:
            fallback = Site(file, frame.f_lineno)
        frame = frame.f_back
    return tuple(sites) or (fallback,)


def running_module() -> str:
    """The class of the innermost `forward` that is not PyTorch's own."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == "forward" and _owner(frame.f_code.co_filename) != "plumbing":
            return type(frame.f_locals.get("self")).__name__
    return ""


def is_users(file: str) -> bool:
    return _owner(file) == "user"


@functools.cache
def _owner(file: str) -> Literal["user", "library", "launcher", "plumbing"]:
    path = Path(file).resolve()
    if str(path) in _LAUNCHERS:
        return "launcher"
    if file.startswith("<frozen") or path.is_relative_to(_PACKAGE / "auditing"):
        return "plumbing"
    if {"site-packages", "dist-packages"} & set(path.parts):
        return "plumbing" if "torch" in path.parts else "library"
    if path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve()):
        return "plumbing"
    return "library" if path.is_relative_to(_PACKAGE) else "user"
