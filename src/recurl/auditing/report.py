"""What an audit measured and concluded, and the words that the terminal and the page share."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Literal

from recurl.auditing.findings import Finding
from recurl.wording import counted

USEFUL = 1e-6
"""Gradient below this share of the largest is lost in float32 rounding."""
Verdict = Literal["clean", "faulty", "unchecked"]
LEGEND = "Gradient from the loss at each step (down) to the input at each step (across)."
CREDIT_LEGEND = "Credit from the reward at each step of an episode (down) to the targets (across)."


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


@dataclass(frozen=True)
class CreditMap:
    """size[k][j]: how much the reward of an episode's step k moves the targets of some steps.

    Column 0 is all other episodes. Then come the episode's own steps 0, 1, 2, ..., the last
    standing for every later one too. A row's largest is 1, and None is not known.
    """

    size: list[list[float | None]]

    def columns(self) -> list[str]:
        steps = [str(step) for step in range(len(self.size[0]) - 1)]
        return ["other episodes", *steps[:-1], f"{steps[-1]}+"]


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
    rewards_unchecked: list[str] = field(default_factory=list)
    uses_rewards: bool = True
    only: str | None = None
    crashed: bool = False
    credit_map: CreditMap | None = field(default=None, repr=False)

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "fault"]

    @property
    def verdict(self) -> Verdict:
        """Faulty if there is a fault; else unchecked if something was not seen; else clean."""
        if self.faults:
            return "faulty"
        is_whole = self.updates and not self.unchecked and not self.rewards_unchecked
        return "clean" if is_whole else "unchecked"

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


def figures(report: Report) -> list[tuple[str, str]]:
    seen = f"{counted(report.env_steps, 'env step')}, {counted(report.episodes, 'episode end')}"
    rows = [("Seen", f"{seen}, {counted(report.updates, 'update')}")]
    if report.gradient_reach:
        reach = counted(report.gradient_reach, "step")
        if (found := report.gradient_map) and found.useful_reach() < len(found.by_distance()):
            reach += f"; fades below {USEFUL:g} of its size after {found.useful_reach()}"
        rows += [
            ("Gradient reach", reach),
            ("Compared with actor", counted(report.steps_compared, "step")),
            ("Padding", f"{report.padding_share:.0%} of the learner's steps"),
        ]
    if report.only:
        rows.append(("Rewards", f"not followed, as you asked for only the {report.only}"))
    elif report.rewards_unchecked:
        rows.append(("Rewards", "followed only in part" if report.credit_map else "not followed"))
    elif not report.uses_rewards:
        rows.append(("Rewards", "the env's rewards reach no loss"))
    elif report.credit_map:
        rows.append(("Rewards", "followed into the loss"))
    if idle := report.parameters_without_gradient:
        rows.append(("Without gradient", ", ".join(idle[:6]) + ", ..." * (len(idle) > 6)))
    return rows


def shade(size: float, largest: float) -> float:
    """From 0, where gradient is too small to be useful, to 1 at the largest; logarithmic."""
    return max(1 - math.log(size / largest) / math.log(USEFUL), 0.0) if size > 0 else 0.0
