"""The tests that take `device` run only where `RECURL_TEST_DEVICE` names one, or is "pretend".

Otherwise `test_pretend.py` runs them in a process of their own, so no other test finds a device.
"""

import contextlib
import os
import warnings

import pytest
import torch

from tests.devices import pretend

CHOSEN = os.environ.get("RECURL_TEST_DEVICE")
if IS_PRETEND := CHOSEN == "pretend":
    pretend.install()


def pytest_collection_modifyitems(items):
    def is_wanted(item):
        is_ours = item.path.parent.name == "devices"
        return not is_ours or ("device" in item.fixturenames) == bool(CHOSEN)

    items[:] = filter(is_wanted, items)
    if CHOSEN:  # once a device has run a backward pass, a fork cannot
        items.sort(key=lambda item: "on_ranks" not in item.fixturenames)


@pytest.fixture
def device():
    return torch.empty(0, device=pretend.NAME if IS_PRETEND else CHOSEN).device


@pytest.fixture
def pretend_only():
    if not IS_PRETEND:
        pytest.skip("This is for the pretend device.")


@pytest.fixture
def counting_waits(device):
    """A context whose list gets an entry each time that the host waits for the device."""

    @contextlib.contextmanager
    def on_cuda():
        with warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield waits
            finally:
                torch.cuda.set_sync_debug_mode("default")

    @contextlib.contextmanager
    def on_pretend():
        before, waits = len(pretend.waits), []
        yield waits
        waits += pretend.waits[before:]

    if not IS_PRETEND and device.type != "cuda":
        pytest.skip("Only CUDA reports its waits.")
    return on_pretend if IS_PRETEND else on_cuda
