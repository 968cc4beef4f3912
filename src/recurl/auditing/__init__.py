"""The audit: measures where gradient, state and reward go in a running program.

`probes` record a `Trace` of it, `labelling` makes a table of the trace, `replays` make another of
its rewards, `checks` judge the two, and `session` joins them all.
"""

from recurl.auditing.agent import audit
from recurl.auditing.findings import Finding
from recurl.auditing.report import CreditMap, GradientMap, Report
from recurl.auditing.session import audit_training

__all__ = ["CreditMap", "Finding", "GradientMap", "Report", "audit", "audit_training"]
