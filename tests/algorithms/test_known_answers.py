"""Faults reported against other libraries, each with an answer that can be checked by hand."""

import gc

import numpy as np
import pytest
import torch
from torch import nn

import recurl
from recurl.cores import Core
from recurl.ops.state import reset
from tests.envs import CueRecall, Scripted
from tests.probes import (
    ACTOR_CRITICS,
    MODES,
    ON_POLICY,
    Sum,
    batches_of,
    collect,
    real,
    same,
    summing_agent,
    values,
    vector,
    weights,
)

on_policy = pytest.mark.parametrize("algorithm", ON_POLICY)
actor_critics = pytest.mark.parametrize("algorithm", ACTOR_CRITICS)
every_mode = pytest.mark.parametrize("mode", MODES)


@on_policy
@every_mode
def test_two_episodes_in_one_window(algorithm, mode):
    env = vector(mode, lambda: Scripted([1, 2], [10, 20]))
    agent = summing_agent(algorithm, env, rollout_length=4 if algorithm is recurl.REINFORCE else 5)
    batch = batches_of(agent)[0]
    assert values(agent, batch)[0][:4] == [1, 3, 10, 30]


@on_policy
def test_two_episodes_through_predict(algorithm):
    agent, state, sums = summing_agent(algorithm, Scripted([1])), None, []
    for observation, start in (1, True), (2, False), (10, True), (20, False):
        _, state = agent.predict(np.float32([observation]), state, start)
        sums.append(state["sum"].item())
    assert sums == [1, 3, 10, 30]


@on_policy
@every_mode
def test_advantage_statistics_leave_out_padding(algorithm, mode):
    short, long = Scripted([0], rewards=[[7]]), Scripted([0] * 4, rewards=[[1, 2, 3, 4]])
    settings = (
        {"normalize_advantages": True, "rollout_length": 4}
        if algorithm in ACTOR_CRITICS
        else {"rollout_length": 1}
    )
    agent = summing_agent(algorithm, vector(mode, lambda: short, lambda: long), gamma=0, **settings)
    batches = batches_of(agent)
    assert not all(batch.valid.all() for batch in batches)
    found = {x for b in batches for column in real(b.extras["advantage"], b) for x in column}
    sevens = agent.steps - 4  # with gamma 0 and values of 0, an advantage is its step's reward
    rewards = np.array([1, 2, 3, 4] + [7] * sevens)
    expected = (np.unique(rewards) - rewards.mean()) / rewards.std()
    assert sorted(found) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_start_flags_of_any_dtype(dtype):
    state = {"sum": torch.tensor([[5.0], [6.0], [7.0], [8.0]])}
    outputs, _ = Sum().unroll(
        torch.zeros(1, 4, 1), state, torch.tensor([[0, 0, 1, 0]], dtype=dtype)
    )
    assert outputs.flatten().tolist() == [5, 6, 0, 8]


@actor_critics
def test_memory_crosses_rollouts_and_the_bootstrap_leaves_it_alone(algorithm):
    agent = summing_agent(algorithm, Scripted([1, 2, 3, 4, 5]), rollout_length=2)
    rollouts = collect(agent), collect(agent)
    assert [real(r.extras["value"], r) for r in rollouts] == [[[1, 3]], [[6, 10]]]
    assert rollouts[0].extras["value"][-1].item() == 6  # the bootstrap
    assert rollouts[1].state["sum"].item() == 3
    assert values(agent, rollouts[1].sequences()) == [[6, 10]]


@on_policy
def test_memory_crosses_chunks(algorithm):
    agent = summing_agent(algorithm, Scripted([1] * 6), rollout_length=6, bptt_length=3)
    learned = [column for batch in batches_of(agent) for column in values(agent, batch)]
    assert set(map(tuple, learned)) == {(1, 2, 3), (4, 5, 6)}


@actor_critics
def test_an_update_and_an_evaluation_leave_the_actors_state_alone(algorithm):
    agent = summing_agent(algorithm, lambda: Scripted([1] * 5), num_envs=1, rollout_length=1)
    agent.learn(2)
    recurl.evaluate(agent, episodes=1)
    agent.predict(np.float32([7]))
    agent.learn(1)
    assert agent.collector.position.state["sum"].item() == 3


class TwoSums(Core):
    def initial_state(self, batch):
        return {"sums": torch.zeros(batch, 2, 1)}

    def step(self, x, state):
        lower = state["sums"][:, 0] + x
        upper = state["sums"][:, 1] + lower
        return upper, {"sums": torch.stack([lower, upper], 1)}


@actor_critics
def test_each_env_and_layer_keeps_its_own_sequence(algorithm):
    env = vector(MODES[0], lambda: Scripted([1, 2, 3] * 3), lambda: Scripted([10, 20, 30] * 3))
    agent = summing_agent(algorithm, env, TwoSums(), rollout_length=3)
    for expected in [(1, 4, 10), (17, 26, 38)]:
        learned = {tuple(column) for batch in batches_of(agent) for column in values(agent, batch)}
        assert learned == {expected, tuple(10 * value for value in expected)}


@on_policy
def test_every_episode_starts_from_the_initial_state(algorithm):
    agent = summing_agent(algorithm, Scripted([1, 1]), Sum(start=0.5), rollout_length=5)
    assert values(agent, batches_of(agent)[0])[0][:4] == [1.5, 2.5, 1.5, 2.5]


def test_padding_does_not_dilute_the_loss():
    env = vector(MODES[0], lambda: Scripted([1]), lambda: Scripted([1, 1, 1]))
    agent = summing_agent(recurl.REINFORCE, env, rollout_length=1)
    bias = agent.network.heads["value"][0].bias
    agent.losses = lambda batch: {"constant": torch.where(batch.valid, 2 + 2 * bias, torch.nan)}
    metrics = next(agent.updates(1))
    assert (metrics["constant_loss"], metrics["gradient_norm"]) == (2, 2)


def test_padding_does_not_advance_a_final_state():
    env = vector(MODES[0], lambda: Scripted([1] * 2), lambda: Scripted([1] * 5))
    agent = summing_agent(recurl.REINFORCE, env, rollout_length=1)
    assert [column[-1] for column in values(agent, batches_of(agent)[0])] == [2, 5]


@actor_critics
@every_mode
@pytest.mark.parametrize(("ending", "target"), [("truncated", 10), ("terminated", 1), ("both", 1)])
@pytest.mark.parametrize("rollout_length", [2, 3])  # the episode ends on the last row, or before
@pytest.mark.parametrize("shared_core", [True, False])
def test_time_limits_bootstrap_with_memory(
    algorithm, mode, ending, target, rollout_length, shared_core
):
    env = vector(mode, lambda: Scripted([3, 4], ending=ending, final=3))  # worth 3 + 4 + 3
    agent = summing_agent(
        algorithm, env, gamma=0.9, rollout_length=rollout_length, shared_core=shared_core
    )
    assert batches_of(agent)[0].extras["target"][1].item() == pytest.approx(target)


@actor_critics
@every_mode
def test_advantages_stop_at_a_truncation(algorithm, mode):
    env = vector(mode, lambda: Scripted([0, 0], [0], rewards=[[0, 0], [100]], ending="truncated"))
    agent = summing_agent(algorithm, env, gamma=1, gae_lambda=1, rollout_length=4)
    batch = batches_of(agent)[0]
    assert real(batch.extras["advantage"], batch)[0][:3] == [0, 0, 100]


@actor_critics
@every_mode
def test_the_monte_carlo_share_enters_the_advantages_and_not_the_targets(algorithm, mode):
    env = vector(mode, lambda: Scripted([0, 0, 0], [0], rewards=[[0, 0, 8], [100]]))
    given = dict(gamma=1, gae_lambda=0.5, monte_carlo_weight=0.25, rollout_length=5)
    batch = batches_of(summing_agent(algorithm, env, **given))[0]
    assert real(batch.extras["target"], batch)[0][:4] == [2, 4, 8, 100]
    assert real(batch.extras["advantage"], batch)[0][:4] == [3.5, 5, 8, 100]


@actor_critics
@pytest.mark.parametrize(("steps", "targets"), [(0, [8, 8, 8]), (40, [4.5, 6, 8])])
def test_a_new_critics_lambda_comes_down_from_one(algorithm, steps, targets):
    given = dict(gamma=1, gae_lambda=0.5, bootstrap_steps=40, rollout_length=4, num_envs=1)
    agent = summing_agent(algorithm, lambda: Scripted([0, 0, 0], rewards=[[0, 0, 8]]), **given)
    agent.steps = steps
    batch = batches_of(agent)[0]
    assert real(batch.extras["target"], batch)[0] == targets
    assert real(batch.extras["advantage"], batch)[0] == [2, 4, 8]


def test_ppos_critic_starts_near_zero():
    agent = recurl.PPO("Pendulum-v1", seed=0)
    assert agent.collect(agent.collector).extras["value"].abs().max() < 0.3


@actor_critics
@pytest.mark.parametrize("make", [lambda f: f(), lambda f: vector(MODES[0], f)])
def test_autoreset_rows_are_not_samples(algorithm, make):
    agent = summing_agent(algorithm, make(lambda: Scripted([1, 2, 3])), rollout_length=8)
    metrics = next(agent.updates(1))
    assert (metrics["steps"], metrics["episodes"], metrics["length"]) == (6, 2, 3)


@pytest.mark.parametrize("core", ["gru", "lstm", "rnn", "none"])
@every_mode
def test_ratios_are_one_while_the_normaliser_moves(core, mode, backend):
    def drifting(length):
        return lambda: Scripted(*(range(start, start + length) for start in range(0, 9000, 100)))

    env = vector(mode, *map(drifting, [1, 2, 5, 9, 40]))
    agent = recurl.PPO(
        env,
        core=core,
        hidden_size=11,
        num_layers=2,
        rollout_length=7,
        bptt_length=3,
        epochs=1,
        learning_rate=0,
        prev_action=True,
        prev_reward=True,
    )
    nn.init.normal_(agent.network.heads["action"][-1].weight)  # far from uniform, so errors show
    losses, errors = agent.losses, []

    def spy(batch):
        log_ratio = agent.evaluate_actions(batch)[0] - batch.extras["log_prob"]
        errors.append(log_ratio[batch.valid].abs().max().item())
        return losses(batch)

    agent.losses = spy
    agent.learn(100)
    assert max(errors) < 1e-4
    assert agent.preprocessor.steps[0].moments.count == agent.steps


@on_policy
@pytest.mark.parametrize("rollout_length", [1, 4])
def test_one_step_episodes_keep_the_weights_finite(algorithm, rollout_length):
    agent = algorithm(Scripted([1]), rollout_length=rollout_length).learn(6)
    assert all(parameter.isfinite().all() for parameter in agent.parameters())
    assert agent.steps >= 6


@on_policy
def test_a_loaded_agent_runs_on_any_number_of_envs(algorithm, tmp_path):
    agent = algorithm(CueRecall, core="lstm", num_envs=4, num_layers=2, hidden_size=11).learn(100)
    agent.save(tmp_path)
    history = np.random.default_rng(0).normal(size=(5, 6)).astype(np.float32)

    def play(player, batch):
        state = None
        for observation in history:
            action, state = player.predict(np.tile(observation, (batch, 1)), state, None, True)
        return action[-1], state["h"][-1]

    for batch in (1, 7):
        torch.testing.assert_close(play(recurl.load(tmp_path), batch), play(agent, 4))


@on_policy
def test_a_users_encoder_is_not_initialised_again(algorithm):
    encoder = nn.Linear(6, 8)
    nn.init.constant_(encoder.weight, 0.01)
    agent = algorithm(CueRecall, encoder=encoder)
    assert (encoder.weight == 0.01).all()
    agent.learn(1)
    assert not (encoder.weight == 0.01).all()  # it is the module that trains


@actor_critics
def test_graph_and_memory_stay_flat_over_a_long_episode(algorithm):
    agent = algorithm(Scripted([1] * 1000), rollout_length=10, hidden_size=8)

    def live_tensors():
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    agent.learn(50)
    before = live_tensors()
    agent.learn(500)
    assert live_tensors() <= before
    assert not any(part.requires_grad for part in agent.collector.position.state.values())


@pytest.mark.parametrize("bptt_length", [None, 2, 3])
def test_each_step_is_used_once_an_epoch(bptt_length):
    agent = summing_agent(
        recurl.PPO,
        Scripted(range(20)),
        rollout_length=8,
        minibatches=4,
        epochs=1,
        bptt_length=bptt_length,
    )
    used = [x for b in batches_of(agent) for column in real(b.inputs["obs"], b) for x in column]
    assert sorted(used) == list(range(8))


@on_policy
def test_predict_is_repeatable_with_dropout_and_batch_norm(algorithm):
    encoder = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
    agent = algorithm(CueRecall, encoder=encoder).learn(1)
    before = weights(agent)
    once, twice = (agent.predict(np.ones(6), deterministic=True) for _ in range(2))
    torch.testing.assert_close(once, twice, rtol=0, atol=0)
    assert same(before, weights(agent))


def test_a_reset_selects_so_that_nan_dies():
    state = reset(
        {"h": torch.full((2, 1), torch.nan)}, {"h": torch.zeros(2, 1)}, torch.tensor([True, False])
    )
    assert state["h"].isnan().flatten().tolist() == [False, True]
