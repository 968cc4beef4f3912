"""Off-policy agents whose numbers can be read."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import recurl
from tests.envs import CueRecall, Scripted
from tests.probes import summing_agent

Q_LEARNERS = [recurl.DRQN, recurl.R2D2, recurl.HybridDQN]
OFF_POLICY = [*Q_LEARNERS, recurl.SAC]
QUICK = {"learning_starts": 0, "batch_size": 4, "bptt_length": 4, "hidden_size": 11, "seed": 0}

off_policy = pytest.mark.parametrize("algorithm", OFF_POLICY)
q_learners = pytest.mark.parametrize("algorithm", Q_LEARNERS)


def scripted(algorithm, *episodes, **keywords):
    """A function that makes a `Scripted` env with actions that the algorithm can take."""
    actions = Box(-1, 1, (1,)) if algorithm is recurl.SAC else Discrete(2)
    return lambda: Scripted(*episodes, actions=actions, **keywords)


def cue_task(algorithm, **keywords):
    if algorithm is recurl.SAC:
        keywords = {"actions": Box(-1, 1, (1,)), "read": lambda a: round(a[0]) + 1} | keywords
    return lambda: CueRecall(**keywords)


def summing(algorithm, env, core=None, **settings):
    """An agent that only fills its replay, and whose every value is the output of its core."""
    plain = {
        recurl.R2D2: {"dueling": False, "value_rescaling": False},
        recurl.SAC: {"critic_sizes": (), "initial_temperature": 1e-12, "trace_lambda": None}
        | {"short_length": 1},
    }.get(algorithm, {})
    plain |= {"learning_starts": 10**9, "burn_in": 0, "n_step": 1, "bptt_length": 8}
    plain["skip_connection"] = False
    if callable(env):
        plain["num_envs"] = 1
    agent = summing_agent(algorithm, env, core, **plain | settings)
    heads = agent.critic.twins if algorithm is recurl.SAC else agent.network.heads.values()
    for head in heads:
        torch.nn.init.zeros_(head[0].weight)
        head[0].weight.data[:, 0] = 1
    agent.target.follow(1)
    return agent


def sample(agent, count=200):
    return agent.replay.sample(count, np.random.default_rng(0))


def pairs(batch, tensor):
    """The set of (observation, that row's entry of `tensor`) over the rows that reach the loss."""
    columns = (x.reshape(batch.valid.shape)[batch.valid] for x in (batch.inputs["obs"], tensor))
    return set(
        zip(*(column.double().round(decimals=4).tolist() for column in columns), strict=True)
    )


def memory(agent, batch):
    """What the learner's core puts out."""
    return agent.remember(agent.network, batch, agent.features(batch))


def targets(agent, batch):
    """The returns that the agent's loss uses."""
    found, returns = [], agent.returns
    agent.returns = lambda *given, **named: found.append(returns(*given, **named)) or found[0]
    dict(agent.losses(batch))  # a term is computed when it is read
    del agent.returns
    return found[0]
