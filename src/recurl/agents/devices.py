"""From a device's name to the device that this process trains on."""

import os

import torch

from recurl.errors import RecurlError

ACCELERATOR = "cuda"  # what "auto" takes where there is one


def usable_device(name: str) -> str:
    """The device's name in full; an error if this machine cannot train on it.

    Under `torchrun`, a name without an index is the device of this process's `LOCAL_RANK`.
    """
    if name.lower() == "auto":
        name = ACCELERATOR if torch.get_device_module(ACCELERATOR).is_available() else "cpu"
    try:
        probe = torch.empty(0, device=_of_this_rank(torch.device(name.lower())))
        if probe.is_meta:
            raise RuntimeError("it holds no values")
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0][:120]
        raise RecurlError(f"The device {name!r} cannot be used ({cause}). Try cpu.") from error
    return str(probe.device)


def for_saved(name: str) -> str:
    """Where an agent opens that was saved from `name`: each rank on its own, or on the CPU."""
    try:
        return usable_device(name.partition(":")[0] if "LOCAL_RANK" in os.environ else name)
    except RecurlError:
        return "cpu"


def _of_this_rank(device: torch.device) -> torch.device:
    if device.type == "cpu" or device.index is not None or "LOCAL_RANK" not in os.environ:
        return device
    count = max(1, torch.get_device_module(device).device_count())
    return torch.device(device.type, int(os.environ["LOCAL_RANK"]) % count)
