"""PPO's defaults on examples/dispatch.py, beside one-line rules, also on lists twice as long.

python benchmarks/dispatch.py [--seeds 0 1 2] [--steps 400000]

Training sees up to 8 orders. Returns are over the same 200 seeds of the env for all.
"""

import argparse
import functools
import runpy
from pathlib import Path

import numpy as np
import torch

import recurl

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "dispatch.py"))
Dispatch, EPISODES, LEVELS = EXAMPLE["Dispatch"], 200, (8, 16)
RULES = {
    "Nearest": lambda distance, pay: -distance,
    "Best paid": lambda distance, pay: pay,
    "Best paid for its time": lambda distance, pay: pay / (EXAMPLE["HANDLING"] + distance),
}


def mean_return(policy, level):
    """`policy()` makes a function from all the envs' observations to their actions."""
    envs, choose = [Dispatch(level) for _ in range(EPISODES)], policy()
    seen = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]
    returns, running = np.zeros(EPISODES), set(range(EPISODES))
    while running:
        actions = choose({key: [one[key] for one in seen] for key in seen[0]})
        for index in sorted(running):
            seen[index], reward, is_over, _, _ = envs[index].step(actions[index])
            returns[index] += reward
            running -= {index} if is_over else set()
    return returns.mean()


def by_rule(rule):
    def choose(seen):
        return [rule(np.hypot(*orders.T[:2]), orders[:, 2]).argmax() for orders in seen["orders"]]

    return lambda: choose


def show(name, policy):
    returns = (f"{mean_return(policy, level):.1f} with up to {level}" for level in LEVELS)
    print(f"{name}: {', '.join(returns)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=400_000)
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name, rule in RULES.items():
        show(name, by_rule(rule))
    for seed in args.seeds:
        lists = dict(max_entities=EXAMPLE["MOST"], action_selects="orders")
        agent = recurl.PPO(Dispatch, seed=seed, **lists).learn(args.steps)
        show(f"Seed {seed}", functools.partial(agent.actor, deterministic=True))


if __name__ == "__main__":
    main()
