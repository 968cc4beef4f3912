"""Edits of the corpus that concern rewards: planted faults, and things that are right."""

from tests.audit.planted import Planted

STANDARDISE = "    returns = (returns - returns.mean()) / returns.std()\n"
SAMPLE = "index = np.random.randint(len(replay), size=48)"
HUBER = "loss = nn.functional.smooth_l1_loss(online(seen).gather(1, action.long()), goal)"
CHUNK_REWARDS = {
    '"action": action, "h"': '"action": action, "r": torch.tensor(reward + 0.1), "h"',
    '{"return": torch.tensor(reward)} for step in steps': "{'return': sum(s['r'] for s in "
    "steps[i:])} for i, step in enumerate(steps)",
}

PLANTED_REWARDS = {
    # return-crosses-episode
    "GAE runs on past a time limit": Planted(
        "ppo_gae", "return-crosses-episode", "advantage", {" * (1 - stops[t]) * (1 - cuts[t])": ""}
    ),
    "GAE runs on through several episodes": Planted(
        "ppo_gae",
        "return-crosses-episode",
        "advantage",
        {"0.8 * running * (1 - stops[t]) * (1 - cuts[t])": "0.94 * running", "3, 32": "3, 128"},
    ),
    "returns without flags": Planted(
        "a2c_lists", "return-crosses-episode", "log_probs * returns", {" * (not done)": ""}
    ),
    "n-step returns are not flushed": Planted(
        "dqn_n_step",
        "return-crosses-episode",
        "smooth_l1_loss",
        {" or (recent and (terminated or truncated))": ""},
    ),
    "a time limit bootstraps from the next episode": Planted(
        "ppo_gae", "return-crosses-episode", "advantage", {'info["final_obs"][i]': "after[i]"}
    ),
    "recurrent returns without flags": Planted(
        "ppo_masked_loop", "return-crosses-episode", "error", {"(1 - ends) * ": ""}
    ),
    "a critic that is trained after many steps of the actor": Planted(
        "a2c_lists",
        "return-crosses-episode",
        "- total",
        {
            "    out = net(seen)\n": "    for _ in range(40):\n"
            "        chosen = net(seen)[:, :2].log_softmax(1).gather(1, actions[:, None])[:, 0]\n"
            "        optimizer.zero_grad()\n"
            "        (-chosen * returns).mean().backward()\n"
            "        optimizer.step()\n"
            "    out, total = net(seen), torch.tensor(rewards).flip(0).cumsum(0).flip(0)\n",
            "- goal)": "- total)",
        },
    ),
    "returns that cross, in a target with a graph": Planted(
        "dqn_n_step",
        "return-crosses-episode",
        "smooth_l1_loss",
        {" or (recent and (terminated or truncated))": "", "no_grad": "enable_grad"},
    ),
    # terminal-bootstrapped
    "GAE's error has no flag": Planted(
        "ppo_gae",
        "terminal-bootstrapped",
        "advantages[t] =",
        {"next_values[t] * (1 - stops[t])": "next_values[t]"},
    ),
    "the replay has no flag": Planted(
        "dqn_n_step", "terminal-bootstrapped", "smooth_l1_loss", {"not terminated)": "True)"}
    ),
    "a bare done is ignored": Planted(
        "a2c_lists", "terminal-bootstrapped", "- goal", {" * ~torch.tensor(ends)": ""}
    ),
    "DRQN bootstraps from the end": Planted(
        "drqn_zero_start", "terminal-bootstrapped", "q - goal", {"0.9 * alive * ": "0.9 * "}
    ),
    # reward-misaligned
    "advantages flattened env by env": Planted(
        "ppo_gae", "reward-misaligned", "ratio", {"old, advantages,": "old, advantages.T,"}
    ),
    "another env's reward": Planted(
        "batched_by_hand", "reward-misaligned", "* reward", {"* reward)": "* reward.roll(1))"}
    ),
    "returns left in reverse": Planted(
        "a2c_lists", "reward-misaligned", "* returns", {"insert(0, total)": "append(total)"}
    ),
    "rewards one step late": Planted(
        "reinforce_online",
        "reward-misaligned",
        "* returns",
        {"returns_of(rewards)": "returns_of([0.0, *rewards[:-1]])"},
    ),
    # loss-broadcast
    "values of shape [N, 1]": Planted(
        "ppo_gae", "loss-broadcast", "error = ", {"critic(seen)[:, 0] -": "critic(seen) -"}
    ),
    "a goal of shape [N, N]": Planted(
        "dqn_n_step",
        "loss-broadcast",
        "smooth_l1_loss",
        {"amax(1, keepdim=True)": "amax(1)", "reward + discount *": "reward[:, 0] + discount *"},
    ),
    "log-probabilities summed first": Planted(
        "reinforce_online",
        "loss-broadcast",
        "* returns",
        {"(log_probs) * returns": "(log_probs).sum() * returns"},
    ),
    # stale-observation
    "the env is reset twice": Planted(
        "a2c_lists",
        "stale-observation",
        "env.reset()",
        {"        while not done:": "        env.reset()\n        while not done:"},
    ),
    "the reset's observation is dropped": Planted(
        "dqn_n_step",
        "stale-observation",
        "env.reset()",
        {
            "env.reset()[0] if": "env.reset() and after if",
            "np.random.randint(2) if step % 2 else ": "",
        },
    ),
    "the observation is never carried on": Planted(
        "hybrid_dqn", "stale-observation", "env.step(", {"        obs = after\n": ""}
    ),
    # padding-in-loss
    "GAE runs through padding": Planted(
        "offstage_critic",
        "padding-in-loss",
        "gae =",
        {
            "    loss = (q - returns)": "    v, gae = actor.fc(x[..., :2]).detach().sum(-1), 0\n"
            "    for t in reversed(range(len(x))):\n"
            "        returns[t] = gae = 1 - v[t] + 0.9 * gae\n    loss = (q - returns)"
        },
    ),
    "padded returns are standardised": Planted(
        "ppo_padded_chunks",
        "padding-in-loss",
        "returns.mean()",
        CHUNK_REWARDS | {"    mask = torch": STANDARDISE + "    mask = torch"},
    ),
    "padded returns lose their mean": Planted(
        "a2c_packed",
        "padding-in-loss",
        "padded.mean()",
        {
            "    returns = pack_sequence(returns,": "    padded = nn.utils.rnn.pad_sequence("
            "returns)\n    returns = pack_sequence([r - padded.mean() for r in returns],"
        },
    ),
    "masked memory is joined to the observation": Planted(
        "drqn_zero_start",
        "padding-in-loss",
        "loss.backward()",
        {
            "nn.Linear(8, 2)": "nn.Linear(10, 2)",
            "self.out(memory)": "self.out(torch.cat([memory * obs.any(-1, True), obs + 1], -1))",
            ".square() * mask)": ".square())",
        },
    ),
}

NOTED = {
    "GAE cuts the value at a time limit": (
        "ppo_gae",
        {"next_values[t] * (1 - stops[t])": "next_values[t] * (1 - stops[t]) * (1 - cuts[t])"},
        "time-limit-as-terminal",
    ),
    "a time limit that is never reached": (
        "dqn_n_step",
        {
            "import cartpole": "import gym",
            "cartpole()": "gym.make('CartPole-v1')",
            "nn.Linear(2, 16)": "nn.Linear(4, 16)",
            "[2, 2, 1": "[4, 4, 1",
            "not terminated)": "not (terminated or truncated))",
        },
        "time-limit-as-terminal",
    ),
    "one flag for both ends": ("ppo_masked_loop", {}, "time-limit-as-terminal"),
    "a replay that ignores truncated": (
        "dqn_n_step",
        {"[0] if terminated or truncated": "[0] if terminated"},
        "played-past-end",
    ),
    "an episode of fixed length": (
        "critic_with_actions",
        {"max_episode_steps=T": "max_episode_steps=T - 2"},
        "played-past-end",
    ),
    "truncated is ignored": (
        "drqn_zero_start",
        {"terminated or truncated": "terminated"},
        "played-past-end",
    ),
}

RIGHT = {
    "a Gaussian policy with a fixed deviation, through the acting graph": (
        "reinforce_online",
        {
            "        return action, probs[action].log(),": "        gauss = torch.distributions."
            "Normal(self.head(self.state[0])[0], 1.0)\n"
            "        return (u := gauss.sample()).item(), gauss.log_prob(u),"
        },
    ),
    "a target network outside no_grad": ("dqn_n_step", {"no_grad": "enable_grad"}),
    "clipped rewards": ("a2c_lists", {"float(reward)": "max(float(reward), -1.0)"}),
    "rewards scaled by their running spread": (
        "a2c_lists",
        {
            "\nwhile True:": "\npaid = [0.0, 1.0]\nwhile True:",
            "rewards.append(float(reward))": "paid.append(float(reward))\n"
            "            rewards.append(paid[-1] / float(torch.tensor(paid).std()))",
        },
    ),
    "a reward shaped by the next observation": (
        "dqn_n_step",
        {"(obs, action, reward)": "(obs, action, reward - abs(after[1]))"},
    ),
    "a baseline from the other envs, which only PPO's ratio meets": (
        "ppo_gae",
        {
            "[:, 0] - target": "[:, 0]",
            "old, advantages,": "old, advantages - advantages.mean(1, True),",
        },
    ),
    "prioritised replay": (
        "dqn_n_step",
        {
            "def learn():\n": "errors = np.ones(10_000)\n\n\ndef learn():\n",
            SAMPLE: "chance = errors[: len(replay)] / errors[: len(replay)].sum()\n"
            "    index = np.random.choice(len(replay), 128, p=chance)",
            HUBER: "error = (online(seen).gather(1, action.long()) - goal)[:, 0]\n"
            "    errors[index] = error.detach().abs().numpy() + 0.01\n"
            "    loss = (error.square() * torch.tensor(chance.min() / chance[index])).mean()",
        },
    ),
    "as many quantiles as rows": (
        "dqn_n_step",
        {
            "nn.Linear(16, 2)": "nn.Linear(16, 48)",
            "obs)).argmax())": "obs)).argmax()) % 2",
            ".amax(1, keepdim=True)": "",
            HUBER: "loss = (online(seen)[:, :, None] - goal[:, None]).abs().mean()",
        },
    ),
    "twin critics against one target": (
        "dqn_n_step",
        {HUBER: "loss = (online(seen).T - goal[:, 0]).square().mean()"},
    ),
    "returns standardised over the real steps": (
        "ppo_padded_chunks",
        CHUNK_REWARDS
        | {
            "    h = torch.stack([chunk": "    print(returns.mean())\n"
            "    returns = (returns - returns[mask].mean()) / returns[mask].std()\n"
            "    h = torch.stack([chunk"
        },
    ),
}
