"""`unroll` with 3% resets against torch.nn with none, forward and backward, and its error.

python benchmarks/unroll.py [--threads 1 2] [--device cuda]
"""

import argparse
import copy
import statistics
import time

import torch
from torch import nn

from recurl import cores

SHAPES = [(64, 16, 64), (128, 4, 128), (128, 32, 128), (128, 32, 256), (1024, 8, 128)]
PAIRS = [(cores.LSTM, nn.LSTM), (cores.GRU, nn.GRU)]


def median_seconds(passes, budget=1.0):
    """Times the functions in turn, so that a drift of the machine touches all alike."""
    times = [[] for _ in passes]
    deadline = time.perf_counter() + budget
    while len(times[0]) < 7 or time.perf_counter() < deadline:
        for run, record in zip(passes, times, strict=True):
            start = time.perf_counter()
            run()
            record.append(time.perf_counter() - start)
    return [statistics.median(record[2:]) for record in times]


def compare(core, module, T, B, H, threads):
    """Seconds for `core` and for `module`, each at its best thread count."""
    device = module.weight_hh_l0.device
    x = torch.randn(T, B, H, device=device, requires_grad=True)
    first, d_outputs = torch.rand(T, B, device=device) < 0.03, torch.randn_like(x)
    wait = torch.get_device_module(device).synchronize
    passes = [
        lambda: (core.unroll(x, core.initial_state(B), first)[0].backward(d_outputs), wait()),
        lambda: (module(x)[0].backward(d_outputs), wait()),
    ]
    results = []
    for count in threads:
        torch.set_num_threads(count)
        results.append(median_seconds(passes))
    return [min(seconds) for seconds in zip(*results, strict=True)]


def relative_error(core_class, module_class, scale):
    """The largest error of outputs and gradients against float64, over their largest value."""
    module = module_class(128, 128, 2)
    core, oracle = core_class.from_torch(module), copy.deepcopy(module).double()
    x = (scale * torch.randn(128, 8, 128)).requires_grad_()
    x64, weights = x.detach().double().requires_grad_(), torch.randn(128, 8, 128)
    ours, theirs = core.unroll(x, core.initial_state(8), torch.zeros(128, 8))[0], oracle(x64)[0]
    got = ours, *torch.autograd.grad(ours, [x, *core.parameters()], weights)
    exact = theirs, *torch.autograd.grad(theirs, [x64, *oracle.parameters()], weights.double())
    return max(
        ((a - b).abs().max() / b.abs().max()).item() for a, b in zip(got, exact, strict=True)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1])
    parser.add_argument("--device", default="cpu", help="on cuda, torch.nn is cuDNN")
    args = parser.parse_args()
    torch.manual_seed(0)
    for core_class, module_class in PAIRS:
        name, ratios = module_class.__name__, []
        for T, B, H in SHAPES:
            module = module_class(H, H).to(args.device)
            ours, theirs = compare(
                core_class.from_torch(module).to(args.device), module, T, B, H, args.threads
            )
            ratios.append(theirs / ours)
            print(
                f"{name} T={T} B={B} H={H}: recurl {ours * 1e3:.2f} ms, "
                f"torch.nn {theirs * 1e3:.2f} ms, {ratios[-1]:.2f}x"
            )
        print(f"{name} geometric mean: {statistics.geometric_mean(ratios):.2f}x")
        for scale in (1, 10, 100):
            error = relative_error(core_class, module_class, scale)
            print(f"{name} relative error, inputs scaled by {scale}: {error:.1e}")


if __name__ == "__main__":
    main()
