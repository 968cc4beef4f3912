"""Distillation, warm starts and privileged critics, on tasks whose velocities the actor lacks.

python benchmarks/robots.py [teacher] [student] [warm_student] [warm_clone] [critic] --out FOLDER

Each saves into FOLDER the agents that the later ones read.
"""

import argparse
import functools
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict

import recurl

SEEDS, TEACHER_SEED, TEST_SEED = (0, 1, 2), 100, 1000
CARTPOLE = "recurl/CartPoleNoVel-v0"
PLAIN = dict(exploration_bonus=0, advantage_floor=0, learning_rate_schedule="constant")
TEACHER = PLAIN | dict(
    core="none",
    shared_core=False,
    activation="tanh",
    num_envs=8,
    rollout_length=256,
    bptt_length=1,
    epochs=10,
    minibatches=32,
    learning_rate=3e-4,
    gae_lambda=0.95,
    entropy_coef=0,
    initial_std=1,
)


def split(env_id, positions):
    """The env with a Dict observation: the entries `positions`, and the rest as "velocity"."""
    env = gym.make(env_id, disable_env_checker=True)
    velocities = np.delete(np.arange(env.observation_space.shape[0]), positions)
    parts = {"position": np.array(positions), "velocity": velocities}
    space = Dict({key: Box(-np.inf, np.inf, index.shape, float) for key, index in parts.items()})
    return gym.wrappers.TransformObservation(
        env, lambda obs: {key: obs[index] for key, index in parts.items()}, space
    )


hopper = functools.partial(split, "Hopper-v5", [0, 1, 2, 3, 4])
SPLIT_TASKS = {  # the positions among the entries, and the steps of training
    "CartPole-v1": ([0, 2], 60_000),
    "Acrobot-v1": ([0, 1, 2, 3], 200_000),
}


def score(agent, env=hopper, episodes=16):
    return recurl.evaluate(agent, env, episodes, seed=TEST_SEED).mean


def teacher(seeds, out):
    """PPO without memory on Hopper's full state. All students share this one."""
    agent = recurl.PPO(hopper, seed=TEACHER_SEED, workers=0, **TEACHER)
    for _ in range(6):
        agent.learn(50_000)
    agent.save(out / "teacher")
    yield f"return {score(agent):.0f}"


def student(seeds, out):
    """BC on Hopper's positions and the previous action, with memory and without."""
    for core in ("gru", "none"):
        for seed in seeds:
            settings = dict(actor_inputs=["position"], prev_action=True, core=core, seed=seed)
            agent = recurl.BC(hopper, teacher=out / "teacher", workers=0, **settings)
            agent.learn(150_000).save(out / f"student-{core}-{seed}")
            yield f"{core}, seed {seed}: return {score(agent):.0f}"


def first_updates(agent, *test):
    """The return before the actor moves, and after each of the first 20 updates that move it."""
    returns = [score(agent, *test)]
    for metrics in agent.updates(10**9):
        if not metrics.get("critic_warmup"):
            returns.append(score(agent, *test))
        if len(returns) > 20:
            break
    clone, *after = returns
    listed = " ".join(f"{x:.0f}" for x in after)
    shares = f"lowest {min(after) / clone:.0%}, mean {np.mean(after) / clone:.0%}"
    return f"clone {clone:.0f}, {shares}; {listed}"


def warm_student(seeds, out):
    """PPO from each student with memory."""
    for seed in seeds:
        start = out / f"student-gru-{seed}"
        agent = recurl.PPO(
            hopper, warm_start=start, critic_core="none", workers=0, seed=seed, **PLAIN
        )
        yield f"seed {seed}: {first_updates(agent, hopper, 16)}"


def warm_clone(seeds, out):
    """PPO from a clone of 20 logged episodes, with the safeguards of a warm start and without."""
    for seed in seeds:
        expert = recurl.PPO(CARTPOLE, seed=seed).learn(300_000, stop_at_return=475)
        episodes = recurl.record(expert, deterministic=False, seed=seed)
        clone = recurl.BC(CARTPOLE, data=episodes, prev_action=True, seed=seed).learn(100_000)
        bare = dict(critic_warmup=0, max_kl=None, shared_core=True)
        for name, settings in {"defaults": {}, "no safeguards": bare}.items():
            agent = recurl.PPO(CARTPOLE, warm_start=clone, seed=seed, **PLAIN | settings)
            yield f"seed {seed}, {name}: {first_updates(agent, CARTPOLE, 32)}"


def critic(seeds, out):
    """PPO on positions. The critic has a GRU on the same, or no memory and all."""
    critics = {"plain": dict(critic_inputs=["position"]), "privileged": dict(critic_core="none")}
    for env_id, (positions, steps) in SPLIT_TASKS.items():
        env = functools.partial(split, env_id, positions)
        for name, settings in critics.items():
            settings = (
                PLAIN
                | settings
                | dict(core="gru", actor_inputs=["position"], prev_action=True, workers=0)
            )
            agents = (recurl.PPO(env, seed=seed, **settings).learn(steps) for seed in seeds)
            yield f"{env_id}, {name}: " + ", ".join(f"{score(x, env, 32):.0f}" for x in agents)


if __name__ == "__main__":
    parts = {f.__name__: f for f in (teacher, student, warm_student, warm_clone, critic)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="by default all")
    parser.add_argument("--out", type=Path, default=Path("runs/robots"))
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    args = parser.parse_args()
    for part in args.parts or parts:
        for line in parts[part](args.seeds, args.out):
            print(f"{part}, {line}", flush=True)
