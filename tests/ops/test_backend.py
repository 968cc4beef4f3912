import pytest
import torch

from recurl import check_core, cores
from recurl.ops import backend
from recurl.ops.scan import linear_scan

calls = []


def counted_scan(*arguments):
    calls.append(arguments)
    return linear_scan.definition(*arguments)


@pytest.fixture
def kernels(monkeypatch):
    """The table of a device without compiled programs, which the CPU stands in for."""
    calls.clear()
    monkeypatch.setattr(backend, "available", lambda: False)
    monkeypatch.setitem(backend.KERNELS, "cpu", {"linear_scan": f"{__name__}:counted_scan"})
    return backend.KERNELS["cpu"]


def unroll(core, dtype=torch.float32):
    core.to(dtype).unroll(torch.ones(3, 2, 4, dtype=dtype), core.initial_state(2), torch.eye(3, 2))


def test_an_operator_goes_to_its_devices_kernel_and_the_core_says_so(kernels):
    unroll(core := cores.Mixed(4, 4))
    assert len(calls) == 2
    assert core.backend == "PyTorch operators, with a kernel for linear_scan"
    assert cores.GRU(4, 4).backend == "PyTorch operators"
    check_core(core)


def test_other_dtypes_autocast_and_missing_libraries_get_the_definition(kernels):
    unroll(core := cores.MinGRU(4, 4), torch.float64)
    assert core.backend == "PyTorch operators"
    with torch.autocast("cpu"):
        unroll(core)
    kernels["linear_scan"] = "a_library_that_is_not_installed:scan"
    unroll(core)
    assert (calls, core.backend) == ([], "PyTorch operators")


def test_a_core_on_another_device_does_not_claim_the_cpus_kernels():
    assert cores.GRU(4, 4).to("meta").backend == "PyTorch operators"


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_the_precision_of_products_is_full_within_and_put_back(precision):
    torch.set_float32_matmul_precision(precision)
    try:
        with backend.in_float32(torch.device("cuda")):
            assert torch.get_float32_matmul_precision() == "highest"
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision("highest")
