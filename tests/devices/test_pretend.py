import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.devices import pretend


@pytest.mark.skipif(not pretend.IS_POSSIBLE, reason="This PyTorch has no back ends in Python.")
@pytest.mark.slow
def test_everything_runs_on_the_pretend_device():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).parent]
    variables = os.environ | {"RECURL_TEST_DEVICE": "pretend", "RECURL_TEST_PAIRS": "few"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
