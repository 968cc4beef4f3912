"""Several episodes end to end in Python lists, with one-step errors and standardised returns."""

import torch
from torch import nn
from worlds import Drift

env, net = Drift(), nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3))
optimizer = torch.optim.Adam(net.parameters(), 1e-3)

while True:
    rows, rewards, ends = [], [], []
    for _ in range(4):
        obs, done = env.reset(), False
        while not done:
            with torch.no_grad():
                action = torch.distributions.Categorical(logits=net(torch.tensor(obs))[:2]).sample()
            after, reward, done, _ = env.step(int(action))
            rows.append((torch.tensor(obs), action, torch.tensor(after)))
            rewards.append(float(reward))
            ends.append(bool(done))
            obs = after
    total, returns = 0.0, []
    for reward, done in zip(reversed(rewards), reversed(ends), strict=True):
        total = reward + 0.9 * total * (not done)
        returns.insert(0, total)
    returns = torch.tensor(returns)
    returns = (returns - returns.mean()) / returns.std()
    seen, actions, afters = map(torch.stack, zip(*rows, strict=True))
    out = net(seen)
    goal = torch.tensor(rewards) + 0.9 * net(afters)[:, 2].detach() * ~torch.tensor(ends)
    log_probs = torch.distributions.Categorical(logits=out[:, :2]).log_prob(actions)
    loss = (out[:, 2] - goal).square().mean()
    loss = loss - (log_probs * returns).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
