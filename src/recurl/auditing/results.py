"""What an audit measured and concluded, apart from how it is shown."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from recurl.auditing.findings import Finding
from recurl.auditing.maps import CreditMap, GradientMap

Verdict = Literal["clean", "faulty", "unchecked"]


@dataclass
class Results:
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
    credit_map: CreditMap | None = field(default=None, repr=False)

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
