"""Learning from logs, on default settings.

python benchmarks/offline.py [tank] [cue] [hopper] [--seeds 0 1 2] [--only NAME ...]

Results are kept in benchmarks/results/offline.jsonl. The logs are the same for every seed, and no
agent sees an env before it is scored.
"""

import argparse
import functools
import runpy
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stored import Stored, add_flags

import recurl

TANK = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "tank.py"))
TEST_SEED = 10_000


@functools.cache
def tank_logs():
    with tempfile.TemporaryDirectory() as folder:
        TANK["write_logs"](path := Path(folder, "logs.csv"))
        columns = dict(observations=["temp", "setpoint"], actions=["heater"], reward="reward")
        return recurl.read_table(path, episode="batch", time="t", **columns)


def tank(algorithm, steps, seed, **settings):
    """The mean return of the compiled C controller over 200 episodes."""
    agent = algorithm(data=tank_logs(), seed=seed, **settings).learn(steps)
    with tempfile.TemporaryDirectory() as folder:
        recurl.export(agent, source := Path(folder, "policy.c"))
        return TANK["score"](TANK["Compiled"](source, folder))


class Cue(gym.Env):
    """Shows one of three cues, and pays 1 for naming it ten steps later. Chance is a third."""

    observation_space, action_space = gym.spaces.Box(0, 1, (4,)), gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(3), 0
        return np.eye(4, dtype=np.float32)[self.cue], {}

    def step(self, action):
        self.time += 1
        observation, ends = np.float32([0, 0, 0, self.time == 10]), self.time > 10
        return observation, float(ends and action == self.cue), ends, False, {}


def cue(algorithm, steps, seed, **settings):
    """The share of right answers over 300 episodes, from 1,000 of a uniformly random policy."""
    env, rng, data = Cue(), np.random.default_rng(0), []
    for episode in range(1000):
        first, actions = env.reset(seed=episode)[0], rng.integers(3, size=11)
        seen, rewards, ends, *_ = zip(*map(env.step, actions), strict=True)
        data.append(dict(obs=np.stack([first, *seen]), acts=actions, rews=rewards, terminals=ends))
    agent = algorithm(Cue, data=data, seed=seed, **settings).learn(steps)
    return recurl.evaluate(agent, episodes=300, seed=TEST_SEED).mean


def positions():
    env = gym.make("Hopper-v5", disable_env_checker=True)
    space = gym.spaces.Box(-np.inf, np.inf, (5,), float)
    return gym.wrappers.TransformObservation(env, lambda observation: observation[:5], space)


@functools.cache
def hopper_logs():
    """25 episodes from each of 8 stages of a PPO that sees the velocities. The logs lack them."""
    from robots import TEACHER

    teacher, data = recurl.PPO("Hopper-v5", seed=100, workers=0, **TEACHER), []
    for stage in range(8):
        teacher.learn(20_000)
        data += recurl.record(teacher, episodes=25, deterministic=False, seed=stage)
    returns = sorted(episode.rewards.sum() for episode in data)
    print(
        f"Hopper's logs: {sum(len(episode.rewards) for episode in data):,} steps, with a mean "
        f"return of {np.mean(returns):.0f}; {np.mean(returns[-20:]):.0f} in the best tenth"
    )
    return [episode | {"observations": episode.observations[:, :5]} for episode in data]


def hopper(algorithm, steps, seed, best=None, **settings):
    """The mean return over 20 episodes."""
    data = sorted(hopper_logs(), key=lambda episode: -episode["rewards"].sum())[:best]
    agent = algorithm(positions, data=data, seed=seed, **settings).learn(steps)
    return recurl.evaluate(agent, episodes=20, seed=TEST_SEED).mean


CLONE, PLAIN = dict(prev_action=True), dict(episode_share=1, td_lambda=0)
PLANS = {
    tank: {
        "IQL": (recurl.IQL, 2_000_000, {}),
        "plain IQL": (recurl.IQL, 2_000_000, PLAIN),
        "BC": (recurl.BC, 300_000, CLONE),
    },
    cue: {"IQL": (recurl.IQL, 200_000, {})},
    hopper: {
        "IQL": (recurl.IQL, 600_000, {}),
        "IQL without memory": (recurl.IQL, 600_000, dict(core="none", prev_action=False)),
        "BC": (recurl.BC, 300_000, CLONE),
        "BC on the best tenth": (recurl.BC, 300_000, CLONE | dict(best=20)),
    },
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("tasks", nargs="*", default=[task.__name__ for task in PLANS])
    parser.add_argument("--only", nargs="+", metavar="NAME", help="of the agents")
    add_flags(parser)
    args, stored = parser.parse_args(), Stored("offline")
    torch.set_num_threads(1)
    for task, plans in PLANS.items():
        for name, (algorithm, steps, settings) in plans.items():
            if task.__name__ in args.tasks and name in (args.only or plans):
                run = functools.partial(task, algorithm, steps, **settings)
                plan = f"{task.__name__}, {name}, {steps:,} steps"
                stored.complete(plan, args, lambda seed, run=run: {"score": round(run(seed), 3)})
                runs = stored.of(plan).values()
                print(
                    plan, *(f"{r['score']:.4g} ({r['cpu_seconds']:.0f} s)" for r in runs), sep="; "
                )
