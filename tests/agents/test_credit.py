import functools

import gymnasium as gym
import numpy as np
import pytest
import torch

import recurl
from recurl.agents import credit, state
from recurl.agents.credit import Credit
from recurl.agents.ranks import Ranks
from recurl.returns import gae

T, B, H = 128, 32, 64
VALID = torch.ones(T, B, dtype=torch.bool)


def gae_of(reward, value=None):
    value = torch.zeros(T, B) if value is None else value
    return functools.partial(gae, reward, value, value.roll(-1, 0), ~VALID, ~VALID, 0.99)


def credited(pay, measure=None, value=lambda right: None, rollouts=10):
    """A coin is tossed for each action, which is right if it has the sign of a feature."""
    measure = measure or Credit()
    for _ in range(rollouts):
        memory, score = torch.randn(T, B, H), torch.randn(T, B, 1).sign()
        right = score[..., 0] * memory[..., 0].sign()
        reward = pay(right)
        gae_at = gae_of(reward, value(right))
        measure.is_due = True
        advantage = measure(reward, 1.0, gae_at, 0.8, 0.1, memory, score, VALID, Ranks())
    return measure, advantage, reward, gae_at


def after(steps):
    return lambda right: torch.cat([torch.zeros(steps, B), right[: T - steps]])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_an_answer_that_is_paid_at_once_gets_only_that_pay():
    measure, advantage, reward, _ = credited(after(0))
    assert measure.myopia > 0.9
    assert (advantage - reward).std() < 0.15


def test_myopia_outlasts_its_evidence_and_ends_when_a_later_effect_shows():
    measure, *_ = credited(after(0))
    credited(torch.zeros_like, measure, rollouts=40)
    assert measure.myopia > 0.9
    credited(lambda right: right + after(2)(right), measure)
    assert measure.myopia == 0


def test_a_late_reward_that_the_critic_misses_is_credited():
    measure, *_ = credited(after(20), rollouts=20)
    assert measure.myopia == 0
    assert measure.weights[0] > 0.8


def test_a_critic_that_favours_useless_actions_is_overruled():
    measure, *_ = credited(torch.zeros_like, value=after(1))
    assert measure.weights[0] == 1  # the next row's value is taken back by the row after


@pytest.mark.parametrize("pay", [torch.randn_like, lambda right: torch.full_like(right, 0.1)])
def test_rewards_that_no_action_causes_leave_gae(pay):
    measure, advantage, _, gae_at = credited(pay)
    later, last = measure.weights
    short, middle, whole = map(gae_at, (0.8, 0.95, 1))
    assert measure.myopia == 0
    assert 0.1 <= last <= later
    torch.testing.assert_close(
        advantage, short + later * (middle - short) + last * (whole - middle)
    )


def test_the_gradients_are_those_of_a_linear_layer(monkeypatch):
    monkeypatch.setattr(credit, "_NUMBERS_AT_ONCE", 150)  # two columns at a time
    parts, score, x = (torch.randn(6, 5, size).double() for size in (4, 3, 2))
    layer = torch.zeros(3, 2, dtype=torch.float64, requires_grad=True)
    terms = (parts * (score * (x @ layer.T)).sum(-1, keepdim=True)).sum(0)
    each = [torch.autograd.grad(term, layer, retain_graph=True)[0] for term in terms.flatten()]
    each = torch.stack(each).view(5, 4, 6)
    sums, noise = credit.gradients(parts, score, x, Ranks())
    torch.testing.assert_close(sums, each.sum(0))
    torch.testing.assert_close(noise, sum(column @ column.T for column in each))


def test_features_are_whitened_over_the_valid_rows_alone():
    valid = torch.rand(T, B) < 0.5
    memory = 100 + torch.randn(T, B, 3) * torch.tensor([0.01, 50, 0])
    memory[~valid] = torch.nan
    x = credit.whitened(memory, valid, int(valid.sum()), Ranks())
    assert not x[~valid].any()
    expected = torch.tensor([1 / 1.1, 1 / 1.1, 0, 1]).diag()  # the ridge is 0.1
    torch.testing.assert_close(x[valid].T @ x[valid] / valid.sum(), expected, atol=0.02, rtol=0)


class Quiz(gym.Env):
    """Name the symbol that was shown `delay` steps before the pay."""

    observation_space = action_space = gym.spaces.Discrete(4)

    def __init__(self, delay=0):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.owed, self.symbol = [0.0] * self.delay, 0
        return self.symbol, {}

    def step(self, action):
        self.owed.append(float(action == self.symbol))
        self.symbol = int(self.np_random.integers(4))
        return self.symbol, self.owed.pop(0), False, False, {}


@pytest.mark.parametrize("shared_core", [True, False])
def test_ppo_turns_myopic_on_a_quiz_and_its_rate_then_holds(shared_core):
    agent = recurl.PPO(Quiz, seed=0, shared_core=shared_core)
    (metrics,) = agent.updates(1)
    assert metrics["myopia"] == pytest.approx(0.99)
    assert agent.entropy_weight == pytest.approx(0.01 + 0.99 * 0.04)
    assert agent.optimizer.param_groups[0]["lr"] == pytest.approx(2e-3 * agent.pace.signal)
    assert agent.rate_fraction() == pytest.approx(agent.pace.signal, rel=1e-3)


def test_a_checkpoint_keeps_the_evidence_and_an_agent_that_may_change_envs_does_not(tmp_path):
    agent = recurl.PPO(Quiz, seed=0).learn(1)
    resumed = recurl.PPO(Quiz)
    state.restore(resumed, state.capture(agent, full=True))
    torch.testing.assert_close(resumed.credit.state_dict(), agent.credit.state_dict())
    agent.save(tmp_path)
    for other in recurl.load(tmp_path), agent.clone(Quiz):
        assert other.credit.myopia == 0
        assert other.rate_fraction() == agent.rate_fraction()


def test_a_rollout_is_evidence_only_once():
    class Twice(recurl.PPO):
        def update(self, rollout):
            self.sequences_with_targets(rollout)
            super().update(rollout)

    once, twice = (kind(Quiz, seed=0).learn(1).credit.state_dict() for kind in (recurl.PPO, Twice))
    torch.testing.assert_close(once, twice)


def test_large_inputs_are_read_a_few_columns_at_a_time(monkeypatch):
    agent = recurl.PPO(Quiz, seed=0, shared_core=False).learn(1)
    given = agent.network, agent.collect(agent.collector), agent.features
    whole = credit.memory_of(*given)
    monkeypatch.setattr(credit, "_NUMBERS_AT_ONCE", 2000)
    torch.testing.assert_close(credit.memory_of(*given), whole)


def test_a_rare_reward_never_brings_myopia():
    """Only its last step would be learned, and not the way there."""

    class Seldom(Quiz):
        def step(self, action):
            symbol, reward, *rest = super().step(action)
            return symbol, reward * (self.np_random.random() < 0.15), *rest

    agent = recurl.PPO(Seldom, seed=0, exploration_bonus=0)
    assert max(metrics["myopia"] for metrics in agent.updates(12_000)) == 0


def test_pay_that_comes_later_brings_no_myopia():
    agent = recurl.PPO(functools.partial(Quiz, 2), seed=0)
    assert np.max([metrics["myopia"] for metrics in agent.updates(12_000)]) == 0


@pytest.mark.parametrize(
    ("given", "adapts", "entropy"),
    [
        ({}, True, 0.05),
        ({"gae_lambda": 0.9}, False, 0.05),
        ({"monte_carlo_weight": 0.2}, False, 0.05),
        ({"core": "gru"}, False, 0.05),
        ({"gae_lambda": 0.9, "adaptive_credit": True}, True, 0.05),
        ({"entropy_coef": 0.0}, True, 0.0),
    ],
)
def test_it_gives_way_to_what_is_given(given, adapts, entropy):
    agents = [recurl.PPO(Quiz, **given)]
    agents += [] if "core" in given else [recurl.PPO(Quiz).clone(Quiz, **given)]
    for agent in agents:
        found = agent.settings.adaptive_credit, agent.settings.myopic_entropy_coef
        assert found == (adapts, entropy)
