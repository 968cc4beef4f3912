"""Unusual things that correct scripts do, as edits of the corpus: name -> (script, edits)."""

EVALUATE = """
    with torch.no_grad():
        test, memory = cartpole(), (torch.zeros(2, 1, H),) * 2
        seen, over = test.reset()[0], False
        while not over:
            choice, _, memory = run(torch.tensor(seen)[None], memory, torch.zeros(1))
            seen, _, *flags, _ = test.step(int(choice.sample()))
            over = any(flags)
    for chosen in"""

PACKED_ACTIONS = "    actions = pack_sequence(actions, enforce_sorted=False).data\n"
ROW_NUMBERS = "    ids = torch.arange(sum(map(len, actions))).split([len(a) for a in actions])\n"

CRITIC_ACTS = "        _, of_critic = critic.act(x, of_critic)\n"
NORMALISE = "    mean, std = (f(np.array(replay)[..., :3], (0, 1)) for f in (np.mean, np.std))\n"

HARMLESS = {
    "an actor that pools over its masked window, as the learner does": (
        "sliding_window",
        {
            "_, (h, _) = lstm(windows)": "h = lstm(windows)[0] * windows.any(-1, keepdim=True)",
            "head(h[-1])": "head(h).mean(1)",
        },
    ),
    "the next step's memory, cleared after the last": (
        "drqn_zero_start",
        {
            "    optimizer.zero_grad()": "    out = online.lstm(online.fc(obs).relu())[0] * mask\n"
            "    loss += (online.out(out[:, 1:]) * mask[:, :-1]).mean()\n    optimizer.zero_grad()"
        },
    ),
    "a mask on the memory as well as on the loss": (
        "drqn_zero_start",
        {"self.out(memory)": "self.out(memory * obs.any(-1, keepdim=True))"},
    ),
    "the head loses the memory at random steps": (
        "ppo_padded_chunks",
        {"self.head(memory)": "self.head(memory * (torch.rand(*obs.shape[:2], 1) < 0.5))"},
    ),
    "a ReLU before the head that is mostly dead": (
        "ppo_padded_chunks",
        {"self.head(memory)": "self.head((memory - memory.quantile(0.9, -1, True)).relu())"},
    ),
    "a normaliser that moves between acting and learning": (
        "critic_with_actions",
        {"    batch = np.array": NORMALISE + "    batch = np.array"},
    ),
    "a running normaliser inside the model": (
        "drqn_zero_start",
        {"self.fc(obs).relu()": "self.fc(obs - 0.01 * len(replay) - torch.rand(())).relu()"},
    ),
    "batch norm in the encoder": (
        "two_towers",
        {
            "nn.Tanh())": "nn.BatchNorm1d(6))",
            "        y, state =": "        self.eval()\n        y, state =",
            "        packed =": "        self.train()\n        packed =",
        },
    ),
    "a critic that reads each step after it was played": (
        "two_towers",
        {CRITIC_ACTS: "", "        rows.append(": CRITIC_ACTS + "        rows.append("},
    ),
    "a critic behind a convolution, which never acts": (
        "two_towers",
        {
            CRITIC_ACTS: "",
            "nn.Linear(4, 6),": "nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 6, 2), nn.Flatten(),",
        },
    ),
    "a long warm-up without the network": (
        "drqn_zero_start",
        {
            "with torch.no_grad():\n            q,": "q = torch.rand(2)\n"
            "        if number > 20:\n            q,"
        },
    ),
    "a frozen core": (
        "a2c_packed",
        {"optimizer = ": "lstm.requires_grad_(False)\noptimizer = "},
    ),
    "an evaluation between rollouts": ("ppo_masked_loop", {"\n    for chosen in": EVALUATE}),
    "states stored in half precision": (
        "r2d2_burn_in",
        {"h = states[index[0]][None]": "h = states[index[0]][None].half().float()"},
    ),
    "a burn-in from the zero state": ("r2d2_burn_in", {"states[index[0]][None]": "None"}),
    "an advantage with a graph, whose gradient is cleared in time": (
        "ppo_padded_chunks",
        {"error.detach())": "error)", "loss.backward()": "loss.backward(retain_graph=True)"},
    ),
    "a target network with a graph, which no optimiser owns": (
        "dqn_n_step",
        {"torch.no_grad()": "torch.enable_grad()", "discount * t": "0.9 * (discount > 0) * t"},
    ),
    "gradients gathered over two passes, and cleared in place after the step": (
        "a2c_packed",
        {
            "optimizer.zero_grad()": "loss.backward(retain_graph=True)",
            "optimizer.step()": "optimizer.step()\n    optimizer.zero_grad(set_to_none=False)",
        },
    ),
    "a normalised state": (
        "a2c_env_list",
        {"high * alive\n": "nn.functional.layer_norm(high, [5]) * alive\n"},
    ),
    "a random initial state": (
        "reinforce_online",
        {
            "reset(self):\n        self.state = None": "reset(self):\n"
            "        self.state = torch.randn(8), torch.randn(8)"
        },
    ),
    "padding that repeats the last step": (
        "drqn_zero_start",
        {"window[: len": "window[:, :4] = rows[-1][:4]\n        window[: len"},
    ),
    "padding on the left": (
        "drqn_zero_start",
        {
            "begin = random.randrange(len(episode))": "begin = 0",
            "WINDOW = 6": "WINDOW = 14",
            "window[: len(rows)]": "window[-len(rows) :]",
        },
    ),
    "a target network in the optimiser": (
        "drqn_zero_start",
        {"online.parameters(),": "[*online.parameters(), *target.parameters()],"},
    ),
    "learning between choosing and stepping": (
        "drqn_zero_start",
        {"after, reward, t": "number > 3 and learn(replay)\n        after, reward, t"},
    ),
    "random actions skip the network": (
        "drqn_zero_start",
        {
            "with torch.no_grad():\n            q,": "if not episode or np.random.randint(2):\n"
            "            q,"
        },
    ),
    "each action is repeated": (
        "hybrid_dqn",
        {
            "= env.step(action)\n": "= env.step(action)\n        if not done:\n"
            "            after, _, done, _ = env.step(action)\n"
        },
    ),
    "the script's own time limit": (
        "hybrid_dqn",
        {"while not done:": "while not done and len(rows) < 3:"},
    ),
    "a new env for each episode": (
        "hybrid_dqn",
        {"= env.reset(),": "= (env := Drift(None)).reset(),"},
    ),
    "checkpointed activations": (
        "hybrid_dqn",
        {
            "import torch\n": "import torch\nfrom torch.utils.checkpoint import checkpoint\n",
            "lstm(seen[:, None])": "checkpoint(lstm, seen[:, None], use_reentrant=False)",
        },
    ),
    "a compiled module": ("hybrid_dqn", {"nn.LSTM(3, 8),": "torch.compile(nn.LSTM(3, 8)),"}),
    "projections and dropout": (
        "hybrid_dqn",
        {"nn.LSTM(3, 8)": "nn.LSTM(3, 12, 2, dropout=0.5, proj_size=8)"},
    ),
    "gradients from autograd.grad": (
        "batched_by_hand",
        {
            "loss.backward()": "grads = torch.autograd.grad(loss, list(net.parameters()))",
            "for weight in net.parameters():": "for weight, grad in zip(net.parameters(), grads):",
            "weight.grad\n": "grad\n",
        },
    ),
    "an instruction read by a second GRU": (
        "batched_by_hand",
        {
            '{"fc":': '{"words": nn.GRU(4, 8), "fc":',
            'net["fc"](obs)[None]': 'net["fc"](obs)[None] + '
            'net["words"](torch.eye(4)[:, None].repeat(1, 5, 1))[1]',
        },
    ),
    "packed rows put back in order by hand": (
        "a2c_packed",
        {
            PACKED_ACTIONS: ROW_NUMBERS
            + "    back = pack_sequence(ids, enforce_sorted=False).data.argsort()\n"
            "    actions = torch.cat(actions)\n",
            "pack_sequence(returns, enforce_sorted=False).data": "torch.cat(returns)",
            "memory.data": "memory.data[back]",
        },
    ),
    "targets put in packed order by hand": (
        "a2c_packed",
        {
            PACKED_ACTIONS: ROW_NUMBERS
            + "    order = pack_sequence(ids, enforce_sorted=False).data\n"
            "    actions = torch.cat(actions)[order]\n",
            "pack_sequence(returns, enforce_sorted=False).data": "torch.cat(returns)[order]",
        },
    ),
    "a reset for each finished env": (
        "ppo_masked_loop",
        {
            "SAME_STEP": "DISABLED",
            "            rows.append(": "            if (ended := terminated | truncated).any():\n"
            "                after, _ = envs.reset(options={'reset_mask': ended})\n"
            "            rows.append(",
        },
    ),
}

UNCHECKED = {
    "noise inside the model": (
        "drqn_zero_start",
        {"self.fc(obs).relu()": "self.fc(obs + 0.1 * torch.rand_like(obs)).relu()"},
        "equal steps that were played",
    ),
    "a crash of the script's own": (
        "hybrid_dqn",
        {"supervised.step()": "1 / 0"},
        "ZeroDivisionError",
    ),
    "an env that is a function": (
        "hybrid_dqn",
        {
            "env.step(action)": "(obs + 1, 1.0, len(rows) > 3, {})",
            "while True:": "for _ in range(5):",
        },
        "No env was seen",
    ),
    "no episode ever ends": (
        "own_cell",
        {
            "first = env.step(action)": "_ = env.step(action)\n        env.left += 1\n"
            "        first = torch.zeros(4).bool()",
            "while True:": "for _ in range(9):",
        },
        "second episode",
    ),
}
