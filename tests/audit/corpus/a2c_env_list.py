"""A2C through the acting graph on a list of envs, detached at each chunk's edge."""

import numpy as np
import torch
from gymnasium.wrappers import TimeLimit
from torch import nn
from worlds import cartpole

envs = [TimeLimit(cartpole(), limit) for limit in (14, 12, 11)]  # so that they end apart
model = nn.ModuleDict({"low": nn.GRUCell(2, 6), "high": nn.GRUCell(6, 5), "out": nn.Linear(5, 3)})
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
observations = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]
low, high = torch.zeros(3, 6), torch.zeros(3, 5)


def forward(low, high):
    low = model["low"](torch.tensor(np.array(observations)), low)
    high = model["high"](low, high)
    return model["out"](high), low, high


while True:
    low, high = low.detach(), high.detach()
    rows = []
    for _ in range(6):
        out, low, high = forward(low, high)
        policy = torch.distributions.Categorical(logits=out[:, :2])
        actions, alive, reward = policy.sample(), torch.ones(3, 1), torch.zeros(3)
        for i, env in enumerate(envs):
            observations[i], reward[i], terminated, truncated, _ = env.step(int(actions[i]))
            if terminated or truncated:
                observations[i], alive[i] = env.reset()[0], 0
        low, high = low * alive, high * alive
        rows.append((policy.log_prob(actions), out[:, 2], reward, alive[:, 0]))
    target, loss = forward(low, high)[0][:, 2].detach(), 0
    for log_prob, value, reward, alive in reversed(rows):
        target = reward + 0.9 * alive * target
        loss = loss + ((target - value).square() - log_prob * (target - value).detach()).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
