"""recurl.sb3's RecurrentPPO beside sb3-contrib's: the same program, with one import changed.

python benchmarks/sb3_drop_in.py speed [A B defaults] [--rounds 5]
python benchmarks/sb3_drop_in.py curves [sb3_contrib recurl.sb3] [--seeds 0 1 2 3 4] [--steps 12288]
"""

import argparse
import importlib
import statistics
import time
from collections import defaultdict

import torch
from sb3_peer import workload, zoo_model
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv
from workloads import WORKLOADS, masked_cartpole

LIBRARIES = ["sb3_contrib", "recurl.sb3"]
ZOO_STEPS = 100_000  # which the schedules span, however early a run is stopped
INTERVAL = 4096


def algorithm(library):
    return importlib.import_module(library).RecurrentPPO


def model_for(name, library):
    if name in WORKLOADS:
        return workload(*WORKLOADS[name], algorithm(library))
    env = DummyVecEnv([masked_cartpole] * 8)
    return algorithm(library)("MlpLstmPolicy", env, seed=0, device="cpu")


def steps_per_second(model):
    """Over one rollout and its update."""
    start, before = time.perf_counter(), model.num_timesteps
    model.learn(1, reset_num_timesteps=False)
    return (model.num_timesteps - before) / (time.perf_counter() - start)


def speed(names, rounds, threads):
    """The libraries take turns, so that drift and the growth of episodes touch both alike."""
    for name in names:
        models = {library: model_for(name, library) for library in LIBRARIES}
        rates = defaultdict(list)
        for model in models.values():
            model.learn(1)
        for _ in range(rounds):
            for count in threads:
                torch.set_num_threads(count)
                for library, model in models.items():
                    rates[library, count].append(steps_per_second(model))
        best = {}
        for library in LIBRARIES:
            medians = {count: statistics.median(rates[library, count]) for count in threads}
            figures = ", ".join(f"{rate:,.0f} on {n} thread(s)" for n, rate in medians.items())
            best[library] = max(medians.values())
            print(f"{name} {library}: {figures}; best {best[library] / best[LIBRARIES[0]]:.2f}x")


class Curve(BaseCallback):
    """The mean return of the last 20 episodes, every `INTERVAL` steps up to `steps`."""

    def __init__(self, steps):
        super().__init__()
        self.steps, self.returns = steps, []

    def _on_step(self):
        if self.num_timesteps % INTERVAL == 0:
            recent = [episode["r"] for episode in self.model.ep_info_buffer][-20:]
            self.returns.append(round(statistics.fmean(recent)))
        return self.num_timesteps < self.steps


def curves(libraries, seeds, steps):
    torch.set_num_threads(1)
    for library in libraries:
        for seed in seeds:
            curve, start = Curve(steps), time.process_time()
            zoo_model(seed, algorithm(library)).learn(ZOO_STEPS, curve)
            seconds = time.process_time() - start
            print(f"{library} seed {seed}: {curve.returns}, {seconds:.0f} CPU seconds", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("speed")
    command.add_argument("names", nargs="*", default=[*WORKLOADS, "defaults"])
    command.add_argument("--rounds", type=int, default=5)
    command.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    command.set_defaults(run=speed)
    command = commands.add_parser("curves")
    command.add_argument("libraries", nargs="*", default=LIBRARIES)
    command.add_argument("--seeds", type=int, nargs="+", default=range(5))
    command.add_argument("--steps", type=int, default=12_288)
    command.set_defaults(run=curves)
    arguments = vars(parser.parse_args())
    arguments.pop("run")(**arguments)


if __name__ == "__main__":
    main()
