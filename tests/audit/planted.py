"""The faults that are planted in the corpus, by replacing text in a correct script."""

from typing import NamedTuple


class Planted(NamedTuple):
    script: str
    code: str
    line: str
    """Text on the line that the finding must name."""
    edits: dict[str, str]
    also: tuple[str, ...] = ()
    """Faults that the same edit makes in the returns. The leak may hide them."""


PLANTED = {
    # no-bptt
    "stored states as constants": Planted(
        "batched_by_hand",
        "no-bptt",
        'net["rnn"](',
        {"advance(seen, state)": "advance(seen, _stored)"},
    ),
    "detach at every step": Planted(
        "a2c_env_list",
        "no-bptt",
        "model[",
        {"low * alive, high * alive": "low.detach() * alive, high.detach() * alive"},
    ),
    "windows of one step": Planted(
        "drqn_zero_start", "no-bptt", "self.lstm(", {"WINDOW = 6": "WINDOW = 1"}
    ),
    "a hand-written cell detached": Planted(
        "own_cell", "no-bptt", "h = cell(", {"cell(obs, h,": "cell(obs, h.detach(),"}
    ),
    # episode-leak
    "a context that outlives its episode": Planted(
        "context_encoder", "episode-leak", "cell(torch", {"torch.zeros_like(context)": "context"}
    ),
    "time limits forgotten": Planted(
        "ppo_masked_loop",
        "episode-leak",
        "= lstm(",
        {"torch.tensor(terminated | truncated)": "torch.tensor(terminated)"},
        also=("return-crosses-episode",),
    ),
    "c is not reset": Planted(
        "ppo_masked_loop", "episode-leak", "= lstm(", {"keep * state[1]": "state[1]"}
    ),
    "the learner has no masks": Planted(
        "ppo_masked_loop",
        "episode-leak",
        "= lstm(",
        {"starts.flatten()[index])": "0 * starts.flatten()[index])"},
    ),
    "reset on the autoreset row": Planted(
        "a2c_next_step",
        "episode-leak",
        "self.cell.forward",
        {"(after), ended, torch": "(after), torch.tensor(terminated), torch"},
    ),
    "windows span episodes": Planted(
        "r2d2_burn_in",
        "episode-leak",
        'net["gru"](',
        {"    whole &= (episodes[index] == episodes[index[0]]).all(0)\n": ""},
        also=("terminal-bootstrapped",),
    ),
    "only the value is reset": Planted(
        "batched_by_hand",
        "episode-leak",
        'net["rnn"](',
        {"state = state * ~done[:, None]": "state = state - state.detach() * done[:, None]"},
    ),
    "unroll without flags": Planted(
        "pipe_workers",
        "episode-leak",
        "core.unroll(x, begin",
        {"begin, firsts)": "begin, firsts & False)"},
    ),
    "the actor never resets": Planted(
        "drqn_zero_start",
        "episode-leak",
        "self.lstm(",
        {"env.reset(), None,": "env.reset(), state if number else None,"},
    ),
    "memory outlasts the trial": Planted(
        "meta_trials",
        "episode-leak",
        "gru(x[None], h)",
        {"h, reward, rows = None,": "h, reward, rows = h,"},
    ),
    "the history is never cleared": Planted(
        "sliding_window",
        "episode-leak",
        "lstm(windows)",
        {"    history.extend([torch.zeros(3)] * 4)\n": ""},
    ),
    # state-dropped
    "cleared at each rollout": Planted(
        "ppo_masked_loop",
        "state-dropped",
        "= lstm(",
        {"first_state, rows = state,": "first_state, rows = (state := (0 * state[0],) * 2),"},
    ),
    "the state is never passed on": Planted(
        "reinforce_online", "state-dropped", "self.cell(", {"(obs), self.state)": "(obs))"}
    ),
    "one env's end clears all": Planted(
        "a2c_env_list",
        "state-dropped",
        "model[",
        {"low * alive, high * alive": "low * alive.min(), high * alive.min()"},
    ),
    "cleared by each update": Planted(
        "drqn_zero_start",
        "state-dropped",
        "self.lstm(",
        {"            learn(replay)\n": "            learn(replay)\n            state = None\n"},
    ),
    # scrambled-sequences
    "env-major indices": Planted(
        "ppo_masked_loop",
        "scrambled-sequences",
        "= lstm(",
        {"[:, chosen].ravel()": "[:, chosen].T.ravel()"},
    ),
    "view for transpose": Planted(
        "ppo_padded_chunks",
        "scrambled-sequences",
        "self.gru(",
        {"    mask = torch": "    obs = obs.transpose(0, 1).reshape(obs.shape)\n    mask = torch"},
    ),
    "batch_first forgotten": Planted(
        "drqn_zero_start", "scrambled-sequences", "self.lstm(", {", batch_first=True": ""}
    ),
    "the ring's seam": Planted(
        "r2d2_burn_in",
        "scrambled-sequences",
        'net["gru"](',
        {
            "(np.diff(ages[index], axis=0) == 1).all(0)": "np.ones(SIZE, bool)",
            "episodes[index] == episodes[index[0]]": "np.diff(episodes[index], axis=0) <= 0",
        },
    ),
    "the critic alone is scrambled": Planted(
        "offstage_critic",
        "scrambled-sequences",
        "self.gru(",
        {"critic(x)": "critic(x.transpose(0, 1).reshape(x.shape))"},
    ),
    "envs taken for time": Planted(
        "episodes_in_step",
        "scrambled-sequences",
        "gru(obs",
        {"gru(obs[None], h)": "gru(obs[:, None], h)", "head(memory[0])": "head(memory[:, 0])"},
    ),
    # wrong-start-state
    "the critic starts from the actor's state": Planted(
        "two_towers",
        "wrong-start-state",
        "self.gru(packed",
        {"[critic_states[3]]": "[actor_states[3]]"},
    ),
    "the rollout's last state": Planted(
        "ppo_masked_loop",
        "wrong-start-state",
        "= lstm(",
        {"for part in first_state": "for part in state"},
    ),
    "other envs' states": Planted(
        "ppo_masked_loop",
        "wrong-start-state",
        "= lstm(",
        {"part[:, chosen] for": "part[:, :2] for"},
    ),
    "the state after the step": Planted(
        "r2d2_burn_in",
        "wrong-start-state",
        'net["gru"](',
        {"(obs), h, episode, step": "(obs), h_next, episode, step"},
    ),
    "the chunk's last state": Planted(
        "ppo_padded_chunks", "wrong-start-state", "self.gru(", {'chunk[0]["h"]': 'chunk[-1]["h"]'}
    ),
    "the bootstrap's state is kept": Planted(
        "ppo_masked_loop",
        "wrong-start-state",
        "= lstm(",
        {"_, target, _ = run(": "_, target, state = run("},
    ),
    # padding-in-loss
    "unpacked outputs without a mask": Planted(
        "two_towers", "padding-in-loss", "backward()", {"loss[returns > 0]": "loss"}
    ),
    "entropy is not masked": Planted(
        "ppo_padded_chunks", "padding-in-loss", "loss.backward()", {"entropy()[mask]": "entropy()"}
    ),
    "no mask at all": Planted(
        "drqn_zero_start", "padding-in-loss", "loss.backward()", {".square() * mask)": ".square())"}
    ),
    "the critic's term is not masked": Planted(
        "offstage_critic",
        "padding-in-loss",
        "loss.backward()",
        {"(q - returns)[real]": "(q - returns)"},
    ),
    "the memory is masked, not the loss": Planted(
        "drqn_zero_start",
        "padding-in-loss",
        "loss.backward()",
        {
            "self.out(memory)": "self.out(memory * obs.any(-1, keepdim=True))",
            ".square() * mask)": ".square())",
        },
    ),
    "the memory is cleared in place, and the entropy is not masked": Planted(
        "ppo_padded_chunks",
        "padding-in-loss",
        "loss.backward()",
        {
            "        return self.head(memory)": "        memory = memory.clone()\n"
            "        memory[~mask if obs.shape[1] > 1 else []] = 0\n"
            "        return self.head(memory.tanh())",
            "entropy()[mask]": "entropy()",
        },
    ),
    "unpacked outputs are masked, not the loss": Planted(
        "two_towers",
        "padding-in-loss",
        "backward()",
        {
            "(memory)[0])": "(memory)[0].masked_fill(returns[..., None] == 0, 0))",
            "loss[returns > 0]": "loss",
        },
    ),
    # packed-order
    "concatenated returns": Planted(
        "a2c_packed",
        "packed-order",
        "error = returns",
        {"pack_sequence(returns, enforce_sorted=False).data": "torch.cat(returns)"},
    ),
    "actions chosen by a mask": Planted(
        "drqn_warm_up", "packed-order", "q = q[", {"pack(actions, lengths).data": "actions[real]"}
    ),
    "goals chosen by a mask": Planted(
        "drqn_warm_up", "packed-order", "mse_loss", {"pack(goals, lengths).data": "goals[real]"}
    ),
    "returns env by env": Planted(
        "episodes_in_step", "packed-order", "loss = ", {"pack(returns).data": "returns.T[real.T]"}
    ),
    # stale-graph
    "no detach at the chunk's edge": Planted(
        "a2c_env_list",
        "stale-graph",
        "loss.backward()",
        {"    low, high = low.detach(), high.detach()\n": ""},
    ),
    "retain_graph hides nothing": Planted(
        "own_cell",
        "stale-graph",
        "loss.backward(",
        {"h.detach(), 0": "h, 0", "backward()": "backward(retain_graph=True)"},
    ),
    "the second optimiser reuses the graph": Planted(
        "hybrid_dqn", "stale-graph", "- goal).square", {"memory.detach()": "memory"}
    ),
    "a buffer keeps the graph": Planted(
        "no_memory",
        "stale-graph",
        "loss.backward()",
        {"torch.no_grad()": "torch.enable_grad()", "rewards - value": "rewards - values"},
    ),
    # no-gradient
    "a learned initial state that is detached": Planted(
        "two_towers", "no-gradient", "backward()", {"[self.initial, *": "[self.initial.detach(), *"}
    ),
    "values from the buffer": Planted(
        "no_memory", "no-gradient", "loss.backward()", {"rewards - value": "rewards - values"}
    ),
    "the reward is read from a zero state": Planted(
        "hybrid_dqn",
        "no-gradient",
        "predictor(",
        {"predictor(memory)": "predictor(torch.zeros_like(memory))"},
    ),
    "the encoder is detached": Planted(
        "drqn_zero_start",
        "no-gradient",
        "loss.backward()",
        {".relu(), state": ".relu().detach(), state"},
    ),
    "the loss has no graph": Planted(
        "reinforce_online",
        "no-gradient",
        ".backward()",
        {"torch.stack(log_probs)": "torch.tensor(log_probs)"},
    ),
    "zero_grad after backward": Planted(
        "a2c_packed",
        "no-gradient",
        "loss.backward()",
        {"optimizer.step()": "optimizer.zero_grad()\n    optimizer.step()"},
    ),
    # nan-loss
    "the log of a difference": Planted(
        "reinforce_online",
        "nan-loss",
        ".backward()",
        {"probs[action].log()": "(probs[1] - action).log()"},
    ),
    "entropy of a forbidden action": Planted(
        "no_memory",
        "nan-loss",
        "loss.backward()",
        {"detach()).mean()": "detach()).mean() + (policy.probs * policy.logits).sum()"},
    ),
    "a root of masked zeros": Planted(
        "drqn_zero_start", "nan-loss", "loss.backward()", {"* mask).sum()": "* mask).sqrt().sum()"}
    ),
}

PLANTED_UPDATES = {
    # ratio-not-one
    "probabilities stored for their logarithms": Planted(
        "ppo_gae",
        "ratio-not-one",
        "ratio",
        {"action, policy.log_prob(action),": "action, policy.log_prob(action).exp(),"},
    ),
    "the other action's log-probability": Planted(
        "ppo_gae",
        "ratio-not-one",
        "ratio",
        {"policy.log_prob(action),": "policy.log_prob(1 - action),"},
    ),
    "dropout in the encoder": Planted(
        "ppo_masked_loop",
        "ratio-not-one",
        "ratio",
        {"encoder(obs).tanh()": "nn.functional.dropout(encoder(obs), 0.1).tanh()"},
    ),
    "the learner scales what the actor did not": Planted(
        "ppo_gae",
        "ratio-not-one",
        "ratio",
        {"logits=actor(seen)": "logits=actor(seen / seen.std(0))"},
    ),
    "a quotient of probabilities, one of them a logarithm": Planted(
        "no_memory",
        "ratio-not-one",
        "ratio",
        {
            "policy.log_prob(taken) * error.detach()": "ratio.clamp(0.8, 1.2) * error.detach() "
            "- ratio * error.detach()",
            "    error =": "    ratio = (new := policy.log_prob(taken)).exp() / -new.detach()\n"
            "    error =",
        },
    ),
    # gradient-not-cleared
    "zero_grad is missing": Planted(
        "dqn_n_step",
        "gradient-not-cleared",
        "loss.backward()",
        {"    optimizer.zero_grad()\n    loss.backward()": "    loss.backward()  # alone"},
    ),
    "the other optimiser is cleared": Planted(
        "hybrid_dqn", "gradient-not-cleared", "backward()", {"reinforced.zero": "supervised.zero"}
    ),
    "a step by hand clears nothing": Planted(
        "batched_by_hand",
        "gradient-not-cleared",
        "loss.backward()",
        {"    net.zero_grad()\n    loss.backward()": "    loss.backward()  # alone"},
    ),
    # target-not-detached
    "a target that is not detached": Planted(
        "r2d2_burn_in", "target-not-detached", "goal =", {"q[1:].detach()": "q[1:]"}
    ),
    "an n-step bootstrap that is not detached": Planted(
        "a2c_env_list", "target-not-detached", "target =", {"[:, 2].detach(), 0": "[:, 2], 0"}
    ),
    "a one-step bootstrap with a graph": Planted(
        "a2c_lists", "target-not-detached", "goal =", {"[:, 2].detach()": "[:, 2]"}
    ),
    "the advantage has a graph": Planted(
        "no_memory", "target-not-detached", "loss =", {"error.detach()": "error"}
    ),
    "PPO's advantage has a graph": Planted(
        "ppo_masked_loop",
        "target-not-detached",
        "gain =",
        {"(ratio * error.detach()": "(ratio * error"},
    ),
}
