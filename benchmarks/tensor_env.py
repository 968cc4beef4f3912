"""Recurrent PPO's steps a second on a tensor env of 1,024, beside rsl_rl.

    pip install rsl-rl-lib
    python benchmarks/tensor_env.py [--device cuda] [--rounds 7]

Both sides have an actor and a critic, each an LSTM or a GRU and then ELU layers, and train on
rollouts of 24 steps with 5 epochs of 4 minibatches. On CUDA, rsl_rl's recurrent layers are cuDNN's.
"""

import argparse
import contextlib
import io
import os
import statistics
import time
from collections import defaultdict

import torch
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

import recurl

ENVS, STEPS, EPOCHS, MINIBATCHES = 1024, 24, 5, 4
NETWORKS = {  # the core, its width, and the layers behind it
    "LSTM 64": ("lstm", 64, (32,)),
    "GRU 128": ("gru", 128, (128, 64)),
    "LSTM 256": ("lstm", 256, (256, 128)),
}


class Joints:
    """Twelve unstable joints to keep near 0. The actor sees their angles, and the critic all.

    An episode ends when one passes its limit, which takes an untrained policy about 40 steps.
    """

    num_envs, num_actions, max_episode_length = ENVS, 12, 200

    def __init__(self, device):
        self.device, self.cfg = device, {}
        self.state = 0.1 * torch.randn(ENVS, 2, 12, device=device)
        self.episode_length_buf = torch.zeros(ENVS, dtype=torch.long, device=device)

    def get_observations(self):
        groups = {"policy": self.state[:, 0].clone(), "critic": self.state.flatten(1).clone()}
        return TensorDict(groups, [ENVS])

    def step(self, actions):
        angle, speed = self.state.unbind(1)
        speed += 0.05 * (angle + actions.clamp(-1, 1))
        angle += 0.05 * speed
        self.episode_length_buf += 1
        reward, fell = 1 - angle.square().mean(1), angle.abs().amax(1) > 1.5
        late = self.episode_length_buf >= self.max_episode_length
        done = fell | late
        self.state = torch.where(
            done[:, None, None], 0.1 * torch.randn_like(self.state), self.state
        )
        self.episode_length_buf *= ~done
        return self.get_observations(), reward, done, {"time_outs": late & ~fell}


def ours(core, width, layers, device):
    agent = recurl.PPO(
        Joints(device),
        **dict(actor_inputs=["policy"], critic_inputs=["critic"], encoder_sizes=()),
        **dict(core=core, hidden_size=width, head_sizes=layers, activation="elu", initial_std=1),
        **dict(rollout_length=STEPS, epochs=EPOCHS, minibatches=MINIBATCHES, gae_lambda=0.95),
        **dict(learning_rate_schedule="adaptive", value_coef=1, max_grad_norm=1, seed=0),
    )
    return lambda: agent.learn(1)


def theirs(core, width, layers, device):
    model = dict(class_name="RNNModel", rnn_type=core, rnn_hidden_dim=width, hidden_dims=layers)
    model |= dict(obs_normalization=True)
    config = dict(
        algorithm=dict(class_name="PPO", num_learning_epochs=EPOCHS, num_mini_batches=MINIBATCHES),
        actor=model | dict(distribution_cfg=dict(class_name="GaussianDistribution")),
        critic=model,
        obs_groups=dict(actor=["policy"], critic=["critic"]),
        num_steps_per_env=STEPS,
        save_interval=10**9,
    )
    with contextlib.redirect_stdout(io.StringIO()):
        runner = OnPolicyRunner(Joints(device), config, device=device)
    return lambda: runner.learn(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    wait = torch.get_device_module(args.device).synchronize
    for name, network in NETWORKS.items():
        updates = {"recurl": ours(*network, args.device), "rsl_rl": theirs(*network, args.device)}
        seconds = defaultdict(lambda: defaultdict(list))
        for _ in range(1 + args.rounds):  # in turns; the first compiles
            for threads in sorted({1, os.cpu_count()}):
                torch.set_num_threads(threads)
                for side, update in updates.items():
                    start = time.perf_counter()
                    update(), wait()
                    seconds[side][threads].append(time.perf_counter() - start)
        best = [min(statistics.median(x[1:]) for x in seconds[side].values()) for side in updates]
        rates = (f"{side} {ENVS * STEPS / x:,.0f}" for side, x in zip(updates, best, strict=True))
        print(f"{name}: {', '.join(rates)}; {best[1] / best[0]:.2f}x", flush=True)


if __name__ == "__main__":
    main()
