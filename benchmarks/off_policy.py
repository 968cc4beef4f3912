"""What the presets and defaults of the Q-learners learn, on fresh episodes.

python benchmarks/off_policy.py [cue] [cartpole] [mailing] [others]

Each figure is the deterministic policy at the end of the run; no checkpoint is picked.
"""

import statistics
import sys
import time
from pathlib import Path

import gymnasium as gym

import recurl
from recurl.settings.presets import preset
from recurl.tasks.mailing import myopic_action

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.envs import CueRecall

Q_LEARNERS = (recurl.DRQN, recurl.R2D2, recurl.HybridDQN)


def report(algorithm, env, seeds=3, steps=None, episodes=100, **settings):
    steps = steps or preset(env, algorithm.__name__.lower()).steps
    scores, start = [], time.process_time()
    for seed in range(seeds):
        agent = algorithm(env, seed=seed, **settings).learn(steps)
        scores.append(recurl.evaluate(agent, episodes=episodes, seed=seed).mean)
    seconds = (time.process_time() - start) / seeds
    label = f"{algorithm.__name__} {settings or ''}".strip()
    show(f"{label}, {steps:,} steps, {seconds:.0f} s of CPU a run", scores)


def show(label, scores):
    each = ", ".join(f"{score:.4g}" for score in scores)
    print(f"{label}: {each}; median {statistics.median(scores):.4g}", flush=True)


def cue():
    """The defaults on naming one of three cues six noisy steps later: the share that is right."""
    for algorithm in Q_LEARNERS:
        report(algorithm, CueRecall, seeds=1, steps=40_000, episodes=500)


def cartpole():
    """CartPole without velocities, with memory and without."""
    for algorithm in (recurl.DRQN, recurl.R2D2):
        report(algorithm, "recurl/CartPoleNoVel-v0", episodes=50)
        report(algorithm, "recurl/CartPoleNoVel-v0", episodes=50, core="none")


def mailing():
    """The synthetic direct-mail campaign."""
    report(recurl.HybridDQN, "recurl/Mailing-v0", seeds=5, episodes=500)
    report(recurl.DRQN, "recurl/Mailing-v0", seeds=5, episodes=500)
    report(recurl.DRQN, "recurl/Mailing-v0", seeds=5, episodes=500, core="none")
    show("myopic", [myopic_return(seed, episodes=500) for seed in range(5)])


def myopic_return(seed, episodes):
    env, total = gym.make("recurl/Mailing-v0"), 0.0
    for episode in range(episodes):
        env.reset(seed=None if episode else seed)
        truncated = False
        while not truncated:
            _, reward, _, truncated, _ = env.step(myopic_action(env))
            total += reward
    return total / episodes


def others():
    """The remaining presets, one seed each."""
    for env, algorithms in {
        "Counter": Q_LEARNERS,
        "TMaze": Q_LEARNERS,
        "Mailing": [recurl.R2D2],
        "CartPoleNoVel": [recurl.HybridDQN],
    }.items():
        for algorithm in algorithms:
            print(env, end=", ")
            report(algorithm, f"recurl/{env}-v0", seeds=1)


if __name__ == "__main__":
    every = cue, cartpole, mailing, others
    parts = {part.__name__: part for part in every}
    for name in sys.argv[1:] or parts:
        print(parts[name].__doc__)
        parts[name]()
