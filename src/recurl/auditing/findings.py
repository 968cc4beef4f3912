"""One thing that an audit found."""

import linecache
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from recurl.auditing.sites import Site

Related = Iterable[tuple[str, Site]]


@dataclass(frozen=True)
class Line:
    """Another line that has a part in a finding, such as the one that made the wrong value."""

    role: str
    file: str
    line: int
    source: str


@dataclass(frozen=True)
class Finding:
    """One cause: the evidence in `message`, and the line that most likely has to change."""

    code: str
    severity: Literal["fault", "note"]
    message: str
    file: str
    line: int
    fix: str = ""
    source: str = ""
    related: tuple[Line, ...] = ()


def fault(
    code: str, site: Site, message: str, fix: str, related: Related = (), cause: Site | None = None
) -> Finding:
    """The harm shows at `site`. If the line to change is known, that `cause` comes first."""
    if cause is not None and cause.file:
        site, related = cause, [("shows at", site), *related]
    lines = _lines(site, related)
    return Finding(code, "fault", message, site.file, site.line, fix, _source(site), lines)


def note(
    code: str,
    site: Site,
    message: str,
    fix: str = "",
    related: Related = (),
    cause: Site | None = None,
) -> Finding:
    return replace(fault(code, site, message, fix, related, cause), severity="note")


def _lines(site: Site, related: Related) -> tuple[Line, ...]:
    """Each line once. One that lies inside a library is given in place of the user's call."""
    lines: dict[tuple[str, int], Line] = {}
    for role, other in [("in the library", site), *related]:
        for place in filter(None, (other.beneath, other)):
            if place.file and place[:2] != site[:2]:
                lines.setdefault(place[:2], Line(role, place.file, place.line, _source(place)))
    return tuple(lines.values())


def _source(site: Site) -> str:
    linecache.checkcache(site.file)
    return linecache.getline(site.file, site.line).strip()
