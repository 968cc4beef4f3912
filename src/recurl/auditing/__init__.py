"""The audit: measures where gradient, state and reward go in a running program.

`probes` record a `Trace` of it, `labelling` makes a table of the trace, `counterfactual` makes
another of its rewards, `checks` judge the two, and `session` joins them all, inside a `sandbox`.
"""

from recurl.auditing.agent import audit
from recurl.auditing.findings import Finding
from recurl.auditing.report import CreditMap, GradientMap, Report
from recurl.auditing.training import audit_training

__all__ = ["CreditMap", "Finding", "GradientMap", "Report", "audit", "audit_training"]
