"""What an audit says."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from recurl.auditing.sites import Site

Verdict = Literal["clean", "faulty", "unchecked"]
USEFUL = 1e-6
"""Gradient below this share of the largest is lost in float32 rounding."""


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


@dataclass(frozen=True)
class GradientMap:
    """size[i][s] = |d loss(loss_steps[i]) / d input(s)|, along one column of a real batch."""

    size: list[list[float]]
    loss_steps: list[int]
    episode_starts: list[int]

    def by_distance(self) -> list[float]:
        """Mean gradient size 0, 1, 2, ... steps before the loss, wherever any arrives."""
        arrived: dict[int, list[float]] = {}
        for step, row in zip(self.loss_steps, self.size, strict=True):
            for source, size in enumerate(row[: step + 1]):
                if size > 0:
                    arrived.setdefault(step - source, []).append(size)
        sizes = (arrived.get(distance, [0.0]) for distance in range(max(arrived, default=-1) + 1))
        return [sum(found) / len(found) for found in sizes]

    def useful_reach(self) -> int:
        """The steps within which gradient keeps a millionth of its largest size."""
        sizes = self.by_distance()
        floor = USEFUL * max(sizes, default=0.0)
        return max((distance + 1 for distance, size in enumerate(sizes) if size > floor), default=0)

    def crosses(self, loss_step: int, input_step: int) -> bool:
        """Whether an episode starts after the input, and no later than the loss."""
        return any(input_step < start <= loss_step for start in self.episode_starts)


@dataclass
class Report:
    """The result of an audit. `print` it, or read `verdict` and `findings`.

    `gradient_reach` counts the steps that one loss reaches through the state, its own included:
    1 means no back-propagation through time, and 0 that no trained memory was seen.
    """

    target: str = ""
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    gradient_reach: int = 0
    padding_share: float = 0.0
    steps_compared: int = 0
    parameters_without_gradient: list[str] = field(default_factory=list)
    env_steps: int = 0
    episodes: int = 0
    updates: int = 0
    gradient_map: GradientMap | None = field(default=None, repr=False)

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "fault"]

    @property
    def verdict(self) -> Verdict:
        """Faulty if there is a fault; else unchecked if something was not seen; else clean."""
        if self.faults:
            return "faulty"
        return "unchecked" if self.unchecked or not self.updates else "clean"

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON's types."""
        useful = self.gradient_map.useful_reach() if self.gradient_map else None
        return {"verdict": self.verdict, "useful_reach": useful, **dataclasses.asdict(self)}

    def to_html(self) -> str:
        """A self-contained page."""
        from recurl.auditing.page import page

        return page(self)

    def __str__(self) -> str:
        from recurl.auditing.terminal import plain

        return plain(self)
