"""One thing that an audit found."""

from dataclasses import dataclass
from typing import Literal

from recurl.auditing.sites import Site


@dataclass(frozen=True)
class Finding:
    """One cause: the evidence in `message`, and the line where the wrong thing was consumed."""

    code: str
    severity: Literal["fault", "note"]
    message: str
    file: str
    line: int
    fix: str = ""


def fault(code: str, site: Site, message: str, fix: str) -> Finding:
    return Finding(code, "fault", message, site.file, site.line, fix)


def note(code: str, site: Site, message: str, fix: str = "") -> Finding:
    return Finding(code, "note", message, site.file, site.line, fix)
