"""TorchRL's side of the PPO comparison: its collector, `LSTMModule`, `GAE` and `ClipPPOLoss`.

It is spared what it can be: the envs are one Gymnasium vector env, the critic reads the actor's
unroll, and advantages come from the values seen in acting.
"""

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper, InitTracker
from torchrl.modules import LSTMModule, ProbabilisticActor, set_recurrent_mode
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from workloads import EPOCHS, LEARNING_RATE, MINIBATCHES, vector_env


class TorchRLPPO:
    def __init__(self, envs, steps, width):
        encoder = nn.Sequential(nn.Linear(4, width), nn.ReLU())
        lstm = LSTMModule(width, width, in_key="encoded", out_key="memory")
        logits = TensorDictSequential(
            TensorDictModule(encoder, ["observation"], ["encoded"]),
            lstm,
            TensorDictModule(nn.Linear(width, 2), ["memory"], ["logits"]),
        )
        actor = ProbabilisticActor(
            logits,
            in_keys=["logits"],
            distribution_class=torch.distributions.Categorical,
            return_log_prob=True,
        )
        self.critic = TensorDictModule(nn.Linear(width, 1), ["memory"], ["state_value"])
        env = GymWrapper(vector_env(envs), categorical_action_encoding=True)
        env = env.append_transform(InitTracker()).append_transform(lstm.make_tensordict_primer())
        self.rollouts = iter(Collector(env, actor, frames_per_batch=envs * steps))
        self.gae = GAE(gamma=0.99, lmbda=0.95, value_network=None, average_gae=True)
        self.loss = ClipPPOLoss(actor, self.critic, entropy_bonus=False, loss_critic_type="l2")
        self.optimizer = torch.optim.Adam(self.loss.parameters(), LEARNING_RATE, fused=True)

    def update(self):
        """One rollout and its epochs; returns the number of steps."""
        rollout = next(self.rollouts)
        with torch.no_grad():
            values = self.critic(rollout)["state_value"]
            rollout["next", "state_value"] = torch.cat([values[:, 1:], values[:, -1:]], 1)
            self.gae(rollout)
        for _ in range(EPOCHS):
            for envs in torch.randperm(len(rollout)).chunk(MINIBATCHES):
                with set_recurrent_mode(True):
                    losses = self.loss(rollout[envs])
                self.optimizer.zero_grad()
                (losses["loss_objective"] + 0.5 * losses["loss_critic"]).backward()
                nn.utils.clip_grad_norm_(self.loss.parameters(), 0.5)
                self.optimizer.step()
        return rollout.numel()
