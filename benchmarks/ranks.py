"""Bytes and memory of each rank, as ranks are added that each bring as many envs again.

python benchmarks/ranks.py [RANKS ...]     1 2 4 8 by default; needs Linux with glibc

Bytes are what the kernel counts as received on the rank's TCP sockets, over loopback. Memory is the
peak while training, less what the process held before the agent was made.
"""

import ctypes
import gc
import multiprocessing
import os
import socket
import struct
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from scaling import mebibytes
from workloads import EPOCHS, MINIBATCHES, recurl_agent

from recurl.distributed import join

ENV, ENVS_EACH, STEPS, WIDTH, UPDATES = "recurl/CartPoleNoVel-v0", 256, 64, 64, 3
FORK = multiprocessing.get_context("fork")
BYTES_RECEIVED = struct.Struct("128xQ")  # in Linux's struct tcp_info


def bytes_received():
    total = 0
    for entry in Path("/proc/self/fd").iterdir():
        if entry.is_socket():
            with socket.socket(fileno=os.dup(int(entry.name))) as own:
                if own.family in (socket.AF_INET, socket.AF_INET6):
                    info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, BYTES_RECEIVED.size)
                    total += BYTES_RECEIVED.unpack(info)[0]
    return total


def work(rank, size, store, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    join(recurl_agent(size, 2, WIDTH, ENV)).learn(1)  # touches the libraries' pages
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    held = mebibytes("VmRSS")
    agent = join(recurl_agent(size * ENVS_EACH, STEPS, WIDTH, ENV))
    dist.barrier()
    before = bytes_received()
    for _ in range(UPDATES):
        agent.learn(1)
    results.put(((bytes_received() - before) / UPDATES, mebibytes("VmHWM") - held))
    dist.barrier()


def measure(size):
    """The most bytes an update, and the most memory, of any rank."""
    results = FORK.Queue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = size, Path(folder) / "store", results
        ranks = [FORK.Process(target=work, args=(r, *arguments), daemon=True) for r in range(size)]
        for process in ranks:
            process.start()
        found = [results.get(timeout=300) for _ in ranks]
        for process in ranks:
            process.join()
    return map(max, zip(*found, strict=True))


def main():
    torch.set_num_threads(1)
    weights = sum(x.numel() for x in recurl_agent(4, 2, WIDTH, ENV).learn(1).parameters())

    def of_gradients(size):
        """A ring all-reduce brings each rank 2 (N - 1) / N times the tensor."""
        return EPOCHS * MINIBATCHES * 4 * weights * 2 * (size - 1) / size / 1e6

    print(f"{weights:,} weights; {ENVS_EACH} envs a rank")
    print("| Ranks | MB an update | Gradients alone, in theory | MiB of memory |")
    for size in map(int, sys.argv[1:] or (1, 2, 4, 8)):
        received, memory = measure(size)
        print(f"| {size} | {received / 1e6:.2f} | {of_gradients(size):.2f} | {memory:.0f} |")
    print(f"| 64 | | {of_gradients(64):.2f} | |")


if __name__ == "__main__":
    main()
