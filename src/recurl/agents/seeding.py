"""Repeatable randomness. recurl draws from generators of its own; users' code may not."""

import contextlib
import random
import threading
from collections.abc import Iterator

import numpy as np
import torch

from recurl.ops.noise import Initializing, drawing_from


@contextlib.contextmanager
def seeded(
    seed: int, device: torch.device, runs_users_code: bool, makes_modules: bool = False
) -> Iterator[None]:
    """Seeds recurl's own draws, and the global generators too where that disturbs nobody.

    Those are shared by all threads. So beside other threads, only the main one seeds them, and
    only for the sake of users' code: dropout and many home-made envs draw from them.
    """
    is_main = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        stack.enter_context(drawing_from(seed + 2**62))
        if threading.active_count() == 1 or (is_main and runs_users_code):
            stack.enter_context(_seeding_global_generators(seed, device))
        elif makes_modules:
            stack.enter_context(Initializing(seed))
        yield


@contextlib.contextmanager
def _seeding_global_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds torch's, NumPy's and Python's, and then puts them back as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]), _seeding_device(seed, device):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def _seeding_device(seed: int, device: torch.device) -> Iterator[None]:
    """Likewise that device's own generator, if it has one, and no other device's."""
    module = torch.get_device_module(device)
    if not hasattr(module, "set_rng_state"):
        yield
        return
    with torch.random.fork_rng([device], device_type=device.type):
        with getattr(module, "device", contextlib.nullcontext)(device):  # MPS has only one
            module.manual_seed(seed)
        yield
