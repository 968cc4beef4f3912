"""Runs the command line in this process or in a fork of it, which spares importing torch again."""

import itertools
import multiprocessing
import sys

import gymnasium as gym
import torch

import recurl
from recurl import algorithms, cli
from recurl.runs import folder
from recurl.runs.logs import read_metrics
from recurl.settings import BY_ALGORITHM
from recurl.settings.fields import describe

ALGORITHMS = algorithms.ONLINE
CARTPOLE = "recurl/CartPoleNoVel-v0"
_SMALL = {
    "seed": 0,
    "num_envs": 3,
    "rollout_length": 7,
    "hidden_size": 8,
    "head_sizes": 8,
    "epochs": 1,
    "minibatches": 2,
    "batch_size": 4,
    "buffer_size": 150,
    "learning_starts": 30,
    "learning_rate_schedule": "linear",
}


def small(algorithm="ppo", **changes):
    """Settings under which an update takes milliseconds, and replay wraps round."""
    known = describe(BY_ALGORITHM[algorithm])
    return {name: value for name, value in _SMALL.items() if name in known} | changes


def flags(algorithm="ppo", **changes):
    settings = small(algorithm, **changes)
    return [f"--algo={algorithm}", *(f"--{name}={value}" for name, value in settings.items())]


def env_for(algorithm):
    return "recurl/PendulumNoVel-v0" if algorithm == "sac" else CARTPOLE


def run(*words):
    return cli.main([str(word) for word in words])


def train(out, *words, env=None, algorithm="ppo", steps=200, **changes):
    settings = flags(algorithm, **changes)
    return run(
        "train", env or env_for(algorithm), "--out", out, "--steps", steps, *settings, *words
    )


def fork(function, *arguments, **keywords):
    """A started process whose exit code is what `function` returns."""
    process = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(function(*arguments, **keywords))
    )
    process.start()
    return process


def at_call(owner, name, number, action, patch=setattr):
    """Makes call `number` of `owner.name` do `action` first."""
    original, calls = getattr(owner, name), itertools.count(1)

    def patched(*arguments, **keywords):
        if next(calls) == number:
            action()
        return original(*arguments, **keywords)

    patch(owner, name, patched)


def finished(process):
    process.join(60)
    process.kill()
    return process.exitcode


def register(env_class):
    env_id = f"tests/{env_class.__name__}-v0"
    if env_id not in gym.registry:
        gym.register(env_id, env_class)
    return env_id


def files(path):
    return {p: p.read_bytes() for p in path.rglob("*") if p.is_file()}


def steps_saved(path):
    return folder.steps_of(folder.checkpoints(path)[0])


def assert_same_run(path, reference):
    """The same weights, normalisers, optimiser state and log, to the last bit."""
    ours, theirs = (recurl.load(p).state() for p in (path, reference))
    assert (ours["steps"], ours["rng"]) == (theirs["steps"], theirs["rng"])
    torch.testing.assert_close(ours["weights"], theirs["weights"], rtol=0, atol=0)
    assert str(ours["parts"]) == str(theirs["parts"])
    logs = [[row | {"seconds": 0} for row in read_metrics(p)] for p in (path, reference)]
    assert logs[0] == logs[1]
