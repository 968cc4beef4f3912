"""Recurrent PPO as most people write it: `nn.LSTMCell` in a Python loop that resets the state."""

import torch
from torch import nn
from torch.distributions import Categorical
from workloads import EPOCHS, LEARNING_RATE, MINIBATCHES, vector_env


class Network(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, width), nn.ReLU())
        self.cell = nn.LSTMCell(width, width)
        self.policy, self.value = nn.Linear(width, 2), nn.Linear(width, 1)

    def forward(self, observations, first, state):
        outputs = []
        for x, goes_on in zip(self.encoder(observations), ~first[..., None], strict=True):
            state = self.cell(x, (state[0] * goes_on, state[1] * goes_on))
            outputs.append(state[0])
        memory = torch.stack(outputs)
        choice = Categorical(logits=self.policy(memory), validate_args=False)
        return choice, self.value(memory)[..., 0], state


class StepLoopPPO:
    def __init__(self, envs, steps, width):
        self.envs, self.steps, self.network = vector_env(envs), steps, Network(width)
        self.optimizer = torch.optim.Adam(self.network.parameters(), LEARNING_RATE, fused=True)
        self.observation = torch.tensor(self.envs.reset(seed=0)[0])
        self.first = torch.ones(envs, dtype=torch.bool)
        self.state = torch.zeros(envs, width), torch.zeros(envs, width)

    def update(self):
        """One rollout and its epochs; returns the number of steps."""
        (h, c), rollout = self.state, self.collect()
        for _ in range(EPOCHS):
            for envs in torch.randperm(len(h)).chunk(MINIBATCHES):
                self.descend((h[envs], c[envs]), *(field[:, envs] for field in rollout))
        return self.steps * len(h)

    @torch.no_grad()
    def collect(self):
        rows = []
        for _ in range(self.steps):
            seen = self.observation, self.first
            choice, value, self.state = self.network(seen[0][None], seen[1][None], self.state)
            action = choice.sample()
            observation, reward, terminated, truncated, _ = self.envs.step(action[0].numpy())
            self.observation = torch.tensor(observation)
            self.first = torch.tensor(terminated | truncated)
            outcome = torch.tensor(reward, dtype=torch.float32), self.first
            rows.append((*seen, action[0], choice.log_prob(action)[0], value[0], *outcome))
        *kept, values, rewards, ends = map(torch.stack, zip(*rows, strict=True))

        following = self.network(self.observation[None], self.first[None], self.state)[1][0]
        advantages, running = torch.empty_like(values), 0
        for t in reversed(range(self.steps)):
            running = rewards[t] - values[t] + 0.99 * ~ends[t] * (following + 0.95 * running)
            advantages[t], following = running, values[t]
        return *kept, (advantages - advantages.mean()) / advantages.std(), advantages + values

    def descend(self, state, observations, first, action, old_log_prob, advantage, target):
        choice, value, _ = self.network(observations, first, state)
        ratio = (choice.log_prob(action) - old_log_prob).exp()
        surrogate = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        self.optimizer.zero_grad()
        (0.5 * (value - target).square() - surrogate).mean().backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), 0.5)
        self.optimizer.step()
