import os
import select
import signal
import sys

import pytest

from recurl.pools.base import Job
from recurl.pools.local import LocalPool
from recurl.runs.signals import StopRequest
from tests.runs.helpers import fork


def stuck(run, report):
    """As a run is, whose env holds the interpreter's lock for ever."""
    with StopRequest():
        report(os.getpid())
        sum(range(10**13))


@pytest.mark.skipif(sys.platform != "linux", reason="the driver is a fork")
def test_workers_end_with_a_killed_command():
    alive, held = os.pipe()  # the workers inherit `held`, so it closes when the last one ends

    def drive():
        for _, progress in LocalPool(1, may_fork=True).run([Job(0, stuck)]):
            os.write(held, str(progress.value).encode())
            os.kill(os.getpid(), signal.SIGKILL)

    driver = fork(drive)
    os.close(held)
    worker = int(os.read(alive, 20))
    has_ended = select.select([alive], [], [], 30)[0]
    if not has_ended:
        os.kill(worker, signal.SIGKILL)
    os.close(alive), driver.join()
    assert has_ended
