"""Size and speed of the C export for each core, and one step of it against ONNX Runtime.

python benchmarks/export_c.py [CORE ...]

The agent is PPO's network of width 64 on Pendulum without its velocity. Flash and stack are those
of a Cortex-M4 at -Os, without the self-test and the C library's functions; they need
arm-none-eabi-gcc. Times are this machine's, with cc -O2 and one thread. The two are set side by
side as called from Python, since ONNX Runtime has that call's cost in its time.
"""

import ctypes
import re
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import onnxruntime

import recurl
from recurl.settings.common import CORES

M4 = "arm-none-eabi-gcc -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16 -Os"
STEPS = 2000
LOOP = """#include "policy.h"
static policy_state state;
long state_size(void) { return sizeof state; }
void reset(void) { policy_reset(&state); }
void play(const float *observations, float *actions, long steps) {
    for (long t = 0; t < steps; t++) policy_step(&state, observations + 2 * t, actions + t);
}
"""


def on_m4(folder):
    if not shutil.which("arm-none-eabi-gcc"):
        return "- | - | -"
    command = f"{M4} -DPOLICY_NO_SELF_TEST -fstack-usage -c policy.c"
    subprocess.run(command.split(), cwd=folder, check=True)
    sections = subprocess.check_output(["arm-none-eabi-size", "-A", folder / "policy.o"], text=True)
    code, weights = (int(re.search(rf"\.{x} +(\d+)", sections)[1]) for x in ("text", "rodata"))
    frames = sorted(map(int, re.findall(r"\t(\d+)\t", (folder / "policy.su").read_text())))
    return f"{code / 1e3:.1f} | {weights / 1e3:.0f} | {sum(frames[-3:]) / 1e3:.1f}"


def microseconds(function):
    return min(timeit.repeat(function, timer=time.thread_time, number=1, repeat=7)) / STEPS * 1e6


def measure(core, folder):
    settings = dict(core=core, hidden_size=64, prev_action=False, seed=0)
    agent = recurl.PPO("recurl/PendulumNoVel-v0", **settings).learn(1)
    for name in "policy.c", "policy.onnx":
        recurl.export(agent, folder / name)
    (folder / "loop.c").write_text(LOOP)
    command = "cc -O2 -shared -fPIC -o loop.so loop.c policy.c -lm"
    subprocess.run(command.split(), cwd=folder, check=True)
    library, options = ctypes.CDLL(str(folder / "loop.so")), onnxruntime.SessionOptions()
    library.play.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "policy.onnx", options)
    seen = np.random.default_rng(0).uniform(-1, 1, (STEPS, 1, 2)).astype(np.float32)
    ours, theirs = np.zeros((2, STEPS, 1), np.float32)
    addresses = [(x.ctypes.data, y.ctypes.data) for x, y in zip(seen, ours, strict=True)]

    def from_python():
        library.reset()
        for observation, action in addresses:
            library.play(observation, action, 1)

    def in_onnx_runtime():
        state = np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)
        for t, start in enumerate((np.arange(STEPS) == 0)[:, None]):
            given = {"observation": seen[t], "state": state, "episode_start": start}
            theirs[t], state = session.run(None, given)

    library.reset()
    times = [microseconds(lambda: library.play(*addresses[0], STEPS))]
    times += [microseconds(from_python), microseconds(in_onnx_runtime)]
    cells = [core, on_m4(folder), f"{library.state_size() / 1e3:.2f}"]
    cells += [*(f"{each:.1f}" for each in times), f"{np.abs(ours - theirs).max():.0e}"]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print(
        "| Core | Code, kB | Weights, kB | Stack, kB | State, kB | C, µs | C from Python ", end=""
    )
    print("| ONNX Runtime from Python | Largest difference |\n" + "|---" * 9 + "|")
    for core in sys.argv[1:] or CORES:
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(core, Path(scratch)), flush=True)
