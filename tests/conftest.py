import logging
import os
import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

from recurl.ops import backend as ops_backend
from tests import cluster

os.environ.update(cluster.VARIABLES)  # before any test imports Ray

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seeded_on_one_thread(monkeypatch):
    """Agents without a seed still differ from each other, but not from one test run to the next."""
    draws = SimpleNamespace(randbits=random.Random(0).getrandbits)
    monkeypatch.setattr("recurl.agents.configure.secrets", draws)
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(params=["compiled", "torch"])
def backend(request, monkeypatch):
    """Runs a test on the kernels, and again as on a machine that cannot compile them."""
    if request.param == "torch":
        monkeypatch.setattr(ops_backend, "available", lambda: False)
    return request.param


@pytest.fixture(autouse=True)
def _logging_as_in_a_new_process():
    """The commands take over the library's logger, in tests and in fixtures of wider scope."""
    logger = logging.getLogger("recurl")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)  # which also clears its cache
