"""Faults reported against other libraries, for the algorithms that learn from replay."""

import gc

import pytest
import torch
from torch import nn

import recurl
from tests.algorithms import test_known_answers as on_policy
from tests.off_policy.helpers import (
    QUICK,
    cue_task,
    memory,
    off_policy,
    pairs,
    q_learners,
    sample,
    scripted,
    summing,
    targets,
)
from tests.probes import MODES, Sum, batches_of, real, vector

every_mode = pytest.mark.parametrize("mode", MODES)


def on_cue_task(algorithm):
    """Stands in for an algorithm in a test that is the same for all of them."""
    return lambda env, **settings: algorithm(cue_task(algorithm), **QUICK | settings)


def from_true_states(algorithm):
    """Settings with which the learner's memory must equal the actor's."""
    return {} if algorithm is recurl.SAC else {"stored_state": True}


@off_policy
@every_mode
def test_two_episodes_in_one_window(algorithm, mode):
    env = vector(mode, scripted(algorithm, [1, 2], [10, 20]))
    agent = summing(algorithm, env).learn(20)
    batch = sample(agent)
    columns = zip(real(memory(agent, batch), batch), batch.inputs["obs"][0], strict=True)
    assert {tuple(column[:4]) for column, x in columns if x == 1 and len(column) >= 4} == {
        (1, 3, 10, 30)
    }


@off_policy
def test_memory_crosses_rollouts_and_windows(algorithm):
    settings = {"rollout_length": 2, "bptt_length": 3} | from_true_states(algorithm)
    agent = summing(algorithm, scripted(algorithm, [1, 2, 3, 4, 5, 6]), **settings).learn(30)
    batch = sample(agent)
    assert pairs(batch, memory(agent, batch)) == {(n, n * (n + 1) / 2) for n in range(1, 7)}


@off_policy
def test_burn_in_hands_over_the_state_before_the_first_learned_step(algorithm):
    env = scripted(algorithm, [1, 2, 3, 4])
    agent = summing(algorithm, env, bptt_length=2, burn_in=2, rollout_length=4).learn(4)
    batch = sample(agent)
    learned = {tuple(column) for column in real(memory(agent, batch), batch)}
    last = 10 if agent.stores_state else 2 + 3 + 4
    assert learned == {(1, 3), (3, 6), (6, 10), (last,)}


@pytest.mark.parametrize("algorithm", [recurl.DRQN, recurl.SAC])
def test_without_stored_states_windows_start_from_zero(algorithm):
    settings = {"bptt_length": 1} | ({"short_length": None} if algorithm is recurl.SAC else {})
    agent = summing(algorithm, scripted(algorithm, [1, 2, 3, 4]), **settings).learn(20)
    batch = sample(agent)
    assert pairs(batch, memory(agent, batch)) == {(1, 1), (2, 2), (3, 3), (4, 4)}


@off_policy
def test_exploring_updating_and_evaluating_leave_the_actors_state_alone(algorithm):
    epsilon = {recurl.SAC: {}, recurl.R2D2: {"epsilon_base": 1}}.get(algorithm, {"epsilon_end": 1})
    settings = {"rollout_length": 1, "learning_starts": 0, "train_every": 1, **epsilon}
    agent = summing(algorithm, scripted(algorithm, [1] * 5), **settings).learn(2)
    assert agent.gradient_steps == 2
    recurl.evaluate(agent, episodes=1)
    assert agent.learn(1).collector.position.state["sum"].item() == 3


@off_policy
def test_each_env_and_layer_keeps_its_own_sequence(algorithm):
    env = vector(MODES[1], scripted(algorithm, [1, 2, 3]), scripted(algorithm, [10, 20, 30]))
    settings = {"bptt_length": 2} | from_true_states(algorithm)
    agent = summing(algorithm, env, on_policy.TwoSums(), **settings).learn(60)
    batch = sample(agent)
    expected = {(1, 1), (2, 4), (3, 10), (10, 10), (20, 40), (30, 100)}
    assert pairs(batch, memory(agent, batch)) == expected


@off_policy
def test_every_episode_starts_from_the_initial_state(algorithm):
    agent = summing(algorithm, scripted(algorithm, [1, 1]), Sum(start=0.5)).learn(20)
    batch = sample(agent)
    assert pairs(batch, memory(agent, batch)) == {(1, 1.5), (1, 2.5)}


@pytest.mark.parametrize("algorithm", [recurl.DRQN, recurl.HybridDQN])
def test_padding_neither_dilutes_the_loss_nor_advances_the_memory(algorithm):
    env = scripted(algorithm, [1], [1, 1, 1], rewards=[[-1.5], [-1.5, -0.5, 0.5]])
    agent = summing(algorithm, env, bptt_length=None, gamma=0, rollout_length=6).learn(1)
    batch = sample(agent)
    assert {column[-1] for column in real(memory(agent, batch), batch)} == {1, 3}
    agent.learn_from(batch)  # an error of 2.5 at every real step, whose Huber loss is 2
    assert agent.tracker.report()["q_loss"] == pytest.approx(2)


@off_policy
@every_mode
@pytest.mark.parametrize(("ending", "target"), [("truncated", 10), ("terminated", 1), ("both", 1)])
def test_time_limits_bootstrap_with_memory(algorithm, mode, ending, target):
    env = vector(mode, scripted(algorithm, [3, 4], ending=ending, final=3))  # worth 3 + 4 + 3
    settings = {"gamma": 0.9, "rollout_length": 2, "n_step": 3} | from_true_states(algorithm)
    agent = summing(algorithm, env, **settings).learn(4)
    batch = sample(agent)
    assert {value for x, value in pairs(batch, targets(agent, batch)) if x == 4} == {target}


@off_policy
@every_mode
def test_returns_stop_at_a_truncation(algorithm, mode):
    make = scripted(algorithm, [1, -1], [5], rewards=[[0, 0], [100]], ending="truncated")
    settings = {"gamma": 1, "n_step": 5} | from_true_states(algorithm)
    agent = summing(algorithm, vector(mode, make), **settings).learn(20)
    batch = sample(agent)
    assert pairs(batch, targets(agent, batch)) == {(1, 0), (-1, 0), (5, 105)}


@off_policy
def test_autoreset_rows_are_not_samples(algorithm):
    env = vector(MODES[0], scripted(algorithm, [1, 2, 3], final=-1))
    agent = summing(algorithm, env, rollout_length=8)
    metrics = next(agent.updates(1))
    assert (metrics["steps"], metrics["episodes"], metrics["length"]) == (6, 2, 3)
    batch = sample(agent)
    assert pairs(batch, batch.terminated) == {(1, 0), (2, 0), (3, 1)}


@q_learners
@pytest.mark.parametrize(("double_q", "next_values", "expected"), [
    (True, [0, 10], 9), (True, [10, 0], 0), (False, [10, 0], 9)
])  # fmt: skip
def test_double_q(algorithm, double_q, next_values, expected):
    env = scripted(algorithm, [1], rewards=[[0]], ending="truncated", final=-2)  # sums 1, then -1
    agent = summing(algorithm, env, gamma=0.9, double_q=double_q).learn(4)
    agent.network.heads["action"][0].weight.data = torch.tensor([[1.0], [-1.0]])
    *_, weight, bias = agent.target.parameters()
    weight.zero_()
    bias.copy_(torch.tensor(next_values))
    batch = sample(agent)
    assert pairs(batch, targets(agent, batch)) == {(1, expected)}


@off_policy
@pytest.mark.parametrize("bptt_length", [1, 32])
def test_one_step_episodes_keep_the_weights_finite(algorithm, bptt_length):
    settings = QUICK | {"bptt_length": bptt_length, "batch_size": 1, "train_every": 1}
    agent = algorithm(scripted(algorithm, [1])(), rollout_length=1, **settings).learn(8)
    assert agent.gradient_steps == 8
    assert all(parameter.isfinite().all() for parameter in agent.parameters())


@off_policy
def test_a_loaded_agent_runs_on_any_number_of_envs(algorithm, tmp_path):
    on_policy.test_a_loaded_agent_runs_on_any_number_of_envs(on_cue_task(algorithm), tmp_path)


@off_policy
def test_a_users_encoder_is_not_initialised_again(algorithm):
    encoder = nn.Linear(6, 8)
    nn.init.constant_(encoder.weight, 0.01)
    agent = algorithm(cue_task(algorithm), encoder=encoder, **QUICK)
    copies = [p for name, p in agent.named_parameters() if name.endswith("encoder.module.weight")]
    assert all((weight == 0.01).all() for weight in copies)
    agent.learn(1)
    assert not (encoder.weight == 0.01).all()  # it is the module that trains


@off_policy
def test_graph_and_memory_stay_flat_over_a_long_episode(algorithm):
    agent = algorithm(scripted(algorithm, [1] * 1000)(), rollout_length=10, **QUICK)

    def live_tensors():
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    agent.steps = 1_000  # by when SAC averages its weights
    agent.learn(100)
    before = live_tensors()
    agent.learn(300)
    assert live_tensors() <= before


@off_policy
def test_predict_is_repeatable_with_dropout_and_batch_norm(algorithm):
    on_policy.test_predict_is_repeatable_with_dropout_and_batch_norm(on_cue_task(algorithm))


def test_a_target_network_has_no_dropout_and_takes_over_batch_statistics():
    encoder = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
    agent = recurl.DRQN(cue_task(recurl.DRQN), encoder=encoder, **QUICK).learn(1).train()
    _, norm, dropout = agent.target.module.encoder.module
    assert not dropout.training
    assert norm.running_mean.any()
    assert torch.equal(norm.running_mean, encoder[1].running_mean)


@off_policy
def test_new_steps_are_not_spliced_onto_old(algorithm):
    env = scripted(algorithm, [1, 2], [11, 12], [21, 22], final=-1)
    agent = summing(algorithm, env, buffer_size=6, bptt_length=2, rollout_length=1).learn(5)
    batch = sample(agent)
    windows = {tuple(column) for column in real(batch.inputs["obs"], batch)}
    assert (21,) in windows
    assert windows <= {(2,), (11,), (11, 12), (12,), (21,)}


@off_policy
def test_the_last_step_of_an_episode_reaches_the_loss(algorithm):
    settings = {"bptt_length": 2, "rollout_length": 3, "learning_starts": 0, "train_every": 1}
    batches = batches_of(summing(algorithm, scripted(algorithm, [1, 2, 3]), **settings))
    assert (3, 1) in set.union(*(pairs(batch, batch.terminated) for batch in batches))


@q_learners
def test_a_q_learners_trace_is_pengs(algorithm):
    env = scripted(algorithm, [1, 2], rewards=[[0, 100]])  # the second step is valued at 3
    settings = {"gamma": 1, "n_step": 2, "trace_lambda": 0.25, "bptt_length": 6}
    agent = summing(algorithm, env, **settings | from_true_states(algorithm)).learn(8)
    batch = sample(agent)
    assert (1, 0.75 * 3 + 0.25 * 100) in pairs(batch, targets(agent, batch))
