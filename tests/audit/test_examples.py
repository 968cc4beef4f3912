from pathlib import Path

import pytest
import torch

from recurl.auditing.script import audit_in_this_process
from recurl.auditing.session import Limits

CASES = Path(__file__).parents[2] / "examples" / "cases"
pytestmark = pytest.mark.slow
FAULTS = {
    "1_stored_states": {"no-bptt"},
    "2_scrambled": {"scrambled-sequences", "packed-order"},
    "3_two_learners": {"stale-graph"},
    "4_shared_buffer": {"stale-graph"},
    "5_graph_per_step": {"nan-loss"},
}


def audit(name, only=None):
    torch.manual_seed(0)
    return audit_in_this_process(CASES / f"{name}.py", (), Limits(4, 3, seconds=600, only=only), ())


@pytest.mark.parametrize("case", FAULTS)
def test_the_broken_script_has_the_findings_that_its_docstring_names(case):
    report = audit(f"{case}_broken", only="state")
    assert {fault.code for fault in report.faults} == FAULTS[case], str(report)
    first_lines = (CASES / f"{case}_broken.py").read_text().partition("\n\n")[0]
    assert {code for code in FAULTS[case] | {"graph-per-step"} if code in first_lines} == {
        finding.code for finding in report.findings
    }


@pytest.mark.parametrize("case", FAULTS)
def test_the_mended_script_is_clean(case):
    report = audit(f"{case}_mended")
    assert report.verdict == "clean", str(report)
