"""What the terminal and the page both say."""

import math

from recurl.auditing.maps import USEFUL
from recurl.auditing.results import Results
from recurl.wording import counted

LEGEND = "Gradient from the loss at each step (down) to the input at each step (across)."
CREDIT_LEGEND = "Credit from the reward at each step of an episode (down) to the targets (across)."


def figures(report: Results) -> list[tuple[str, str]]:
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
    if report.rewards_unchecked:
        how = "followed only in part" if report.credit_map else "could not be followed"
        rows.append(("Rewards", f"{how}: {'; '.join(report.rewards_unchecked)}"))
    elif report.credit_map:
        rows.append(("Rewards", "followed into the loss"))
    if idle := report.parameters_without_gradient:
        rows.append(("Without gradient", ", ".join(idle[:6]) + ", ..." * (len(idle) > 6)))
    return rows


def shade(size: float, largest: float) -> float:
    """From 0, where gradient is too small to be useful, to 1 at the largest; logarithmic."""
    return max(1 - math.log(size / largest) / math.log(USEFUL), 0.0) if size > 0 else 0.0
