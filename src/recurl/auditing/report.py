"""An audit's results, able to show themselves."""

from dataclasses import dataclass

from recurl.auditing.findings import Finding, fault, note
from recurl.auditing.maps import GradientMap
from recurl.auditing.page import page
from recurl.auditing.results import Results
from recurl.auditing.terminal import plain

__all__ = ["Finding", "GradientMap", "Report", "fault", "note"]


@dataclass
class Report(Results):
    """The result of an audit. `print` it, or read `verdict` and `findings`.

    `gradient_reach` counts the steps that one loss reaches through the state, its own included:
    1 means no back-propagation through time, and 0 that no trained memory was seen.
    """

    def to_html(self) -> str:
        """A self-contained page."""
        return page(self)

    def __str__(self) -> str:
        return plain(self)
