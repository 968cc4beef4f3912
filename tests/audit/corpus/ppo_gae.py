"""PPO without memory: GAE that bootstraps at time limits, normalised in shuffled minibatches."""

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical
from worlds import cartpole

N, T = 3, 32
envs = gym.vector.SyncVectorEnv([cartpole] * N, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
actor = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2))
critic = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 1e-3)


@torch.no_grad()
def collect(obs):
    rows = []
    for _ in range(T):
        policy = Categorical(logits=actor(obs))
        action = policy.sample()
        after, reward, terminated, truncated, info = envs.step(action.numpy())
        final = after.copy()
        for i in (terminated | truncated).nonzero()[0]:
            final[i] = info["final_obs"][i]
        outcome = (torch.tensor(x).float() for x in (final, reward, terminated, truncated))
        rows.append((obs, action, policy.log_prob(action), *outcome))
        obs = torch.tensor(after)
    seen, actions, old, finals, rewards, stops, cuts = map(torch.stack, zip(*rows, strict=True))
    values, next_values = critic(seen)[..., 0], critic(finals)[..., 0]
    advantages, running = torch.zeros(T, N), 0
    for t in reversed(range(T)):
        delta = rewards[t] + 0.9 * next_values[t] * (1 - stops[t]) - values[t]
        advantages[t] = running = delta + 0.8 * running * (1 - stops[t]) * (1 - cuts[t])
    columns = seen, actions, old, advantages, advantages + values
    return obs, [column.flatten(0, 1) for column in columns]


obs = torch.tensor(envs.reset(seed=0)[0])
while True:
    obs, columns = collect(obs)
    for index in torch.randperm(T * N).view(2, -1):
        seen, actions, old, advantage, target = (column[index] for column in columns)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        ratio = (Categorical(logits=actor(seen)).log_prob(actions) - old).exp()
        gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        error = critic(seen)[:, 0] - target
        optimizer.zero_grad()
        (error.square().mean() - gain.mean()).backward()
        optimizer.step()
