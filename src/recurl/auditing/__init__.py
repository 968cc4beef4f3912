"""The audit: measures where gradient and state go in a running program.

`probes` record a `Trace` of it, `checks` judge the trace, and `session` joins the two.
"""

from recurl.auditing.agent import audit
from recurl.auditing.findings import Finding
from recurl.auditing.maps import GradientMap
from recurl.auditing.report import Report
from recurl.auditing.session import audit_training

__all__ = ["Finding", "GradientMap", "Report", "audit", "audit_training"]
