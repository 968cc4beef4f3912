"""DQN without memory: two-step returns made as steps are stored, and a Huber loss."""

import copy

import numpy as np
import torch
from torch import nn
from worlds import cartpole

env, replay, recent = cartpole(), [], []
online = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))
target = copy.deepcopy(online)
optimizer = torch.optim.Adam(online.parameters(), 1e-3)


def store(after, alive):
    total = sum(0.9**i * reward for i, (*_, reward) in enumerate(recent))
    replay.append([*recent[0][0], *after, recent[0][1], total, 0.9 ** len(recent) * alive])
    del recent[0]


def learn():
    index = np.random.randint(len(replay), size=48)
    batch = torch.tensor(np.array(replay)[index]).float()
    seen, after, action, reward, discount = batch.split([2, 2, 1, 1, 1], 1)
    with torch.no_grad():
        goal = reward + discount * target(after).amax(1, keepdim=True)
    loss = nn.functional.smooth_l1_loss(online(seen).gather(1, action.long()), goal)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


obs, _ = env.reset(seed=0)
for step in range(100_000):
    action = np.random.randint(2) if step % 2 else int(online(torch.tensor(obs)).argmax())
    after, reward, terminated, truncated, _ = env.step(action)
    recent.append((obs, action, reward))
    while len(recent) > 1 or (recent and (terminated or truncated)):
        store(after, not terminated)
    obs = env.reset()[0] if terminated or truncated else after
    if step > 100 and step % 8 == 0:
        learn()
        target.load_state_dict(online.state_dict())
