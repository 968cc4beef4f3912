"""Each algorithm's own equations, and every kind of core, observation and action."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions as reference

import recurl
from recurl import RecurlError
from recurl.networks.distributions import FORBIDDEN, EpsilonGreedy, SquashedGaussian
from recurl.returns import n_step_returns, rescale, unrescale
from recurl.settings.common import CORES
from tests.envs import CueRecall, Scripted
from tests.forms import FORMS
from tests.off_policy.helpers import (
    OFF_POLICY,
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
from tests.policy.test_inputs import Masked
from tests.probes import MODES, Sum, batches_of, collect, same, vector, weights


def reached(agent, loss):
    """The names of the weights that `loss` moves."""
    names, parameters = zip(
        *((k, p) for k, p in agent.named_parameters() if p.requires_grad), strict=True
    )
    gradients = torch.autograd.grad(loss.sum(), parameters, allow_unused=True, retain_graph=True)
    return {name for name, gradient in zip(names, gradients, strict=True) if gradient is not None}


def owned(agent, optimizer):
    own = {id(p) for group in optimizer.param_groups for p in group["params"]}
    return {name for name, parameter in agent.named_parameters() if id(parameter) in own}


@off_policy
def test_the_defaults_learn_to_recall_a_cue(algorithm):
    agent = algorithm(cue_task(algorithm, delay=2), seed=0).learn(3000)
    assert recurl.evaluate(agent, episodes=100).success_rate >= 0.95


@off_policy
@pytest.mark.parametrize("core", CORES)
def test_every_core_trains(algorithm, core):
    options = QUICK | {"hidden_size": 16, "num_layers": 2, "num_envs": 3, "burn_in": 2}
    agent = algorithm(cue_task(algorithm), core=core, prev_action=True, prev_reward=True, **options)
    before = weights(agent)
    agent.learn(1)
    for name, parameter in agent.named_parameters():
        assert parameter.isfinite().all()
        assert not torch.equal(parameter, before[name]) or not parameter.requires_grad, name


@pytest.mark.parametrize(
    ("algorithm", "form"),
    [
        (algorithm, form)
        for algorithm in OFF_POLICY
        for form in FORMS
        if "action" not in form or (form == "Box action") == (algorithm is recurl.SAC)
    ],
)
def test_every_space_trains(algorithm, form):
    task = cue_task(algorithm, **FORMS[form])
    agent = algorithm(task, num_envs=2, prev_action=True, train_every=16, **QUICK).learn(1)
    assert agent.gradient_steps > 0
    env = task()
    assert env.action_space.contains(agent.predict(env.reset(seed=0)[0])[0])


def test_an_action_of_several_entries_is_learned():
    agent = recurl.DRQN(
        lambda: CueRecall(0, **FORMS["MultiDiscrete action"]), bptt_length=4, seed=0
    )
    assert recurl.evaluate(agent.learn(2000)).success_rate == 1


@off_policy
def test_other_actions_are_refused_with_the_algorithms_that_take_them(algorithm):
    env, others = ("CartPole-v1", "DRQN") if algorithm is recurl.SAC else ("Pendulum-v1", "SAC")
    with pytest.raises(RecurlError, match=f"{algorithm.__name__} needs .* Use .*{others}"):
        algorithm(env)


@q_learners
@pytest.mark.parametrize("mode", MODES)
def test_the_learner_recomputes_what_the_actor_saw(algorithm, mode):
    options = {"stored_state": True, "burn_in": 2, "prev_action": True, "prev_reward": True}
    options |= {"normalize_observations": False, "num_layers": 2, "learning_starts": 10**9}
    env = vector(mode, *(lambda delay=delay: CueRecall(delay) for delay in (0, 2, 30)))
    agent = algorithm(env, core="lstm", rollout_length=7, **QUICK | options)
    acted = {}
    for rollout in (collect(agent) for _ in range(3)):
        agent.replay.add(rollout)
        noise = rollout.inputs["obs"][rollout.valid][:, -1].tolist()
        acted |= dict(zip(noise, rollout.extras["action_parameters"][rollout.valid], strict=True))
    batch = sample(agent, 50)
    q = agent.action_values(agent.network, batch, agent.features(batch))[batch.valid]
    expected = [acted[noise] for noise in batch.inputs["obs"][batch.valid][:, -1].tolist()]
    torch.testing.assert_close(q, torch.stack(expected), atol=1e-6, rtol=1e-4)


@off_policy
def test_gradient_stops_at_episode_starts_and_at_the_burn_in(algorithm):
    options = QUICK | {"burn_in": 3, "bptt_length": 8, "learning_starts": 10**9}
    agent = algorithm(cue_task(algorithm), encoder_sizes=(), **options).learn(300)
    batch = sample(agent, 50)
    features = agent.features(batch)
    x = features["obs"].requires_grad_()
    agent.features = lambda batch: features
    term = (
        "reward" if algorithm is recurl.HybridDQN else "critic" if algorithm is recurl.SAC else "q"
    )
    (gradient,) = torch.autograd.grad(agent.losses(batch)[term][9][batch.valid[9]].sum(), x)
    episode, row = batch.first.cumsum(0), torch.arange(12)[:, None]
    expected = batch.valid[9] & (episode == episode[9]) & (row >= 3) & (row <= 9)
    assert torch.equal(gradient.view(12, 50, -1).ne(0).any(-1), expected)


@q_learners
@pytest.mark.parametrize("mode", MODES)
def test_exploration_obeys_the_mask(algorithm, mode):
    agent = algorithm(vector(mode, Masked, Masked), **QUICK)  # it refuses a forbidden action
    batches = batches_of(agent, 4)
    assert {a for batch in batches for a in batch.action[batch.valid].flatten().tolist()} == {
        0,
        1,
        2,
    }
    assert all(term.isfinite().all() for term in agent.losses(batches[-1]).values())


class OnlyFirstAction(gym.Wrapper):
    def action_masks(self):
        return [True, False]


@q_learners
@pytest.mark.parametrize("double_q", [True, False])
def test_targets_obey_the_mask(algorithm, double_q):
    env = OnlyFirstAction(Scripted([1], rewards=[[0]], ending="truncated"))
    agent = summing(algorithm, env, gamma=1, double_q=double_q).learn(4)
    agent.network.heads["action"][0].bias.data = torch.tensor([2.0, 100.0])
    agent.target.follow(1)
    batch = sample(agent)
    assert pairs(batch, targets(agent, batch)) == {(1, 3)}


class Scaled(Sum):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(()))

    def step(self, x, state):
        return super().step(self.gain * x, state)


@pytest.mark.parametrize("algorithm", [recurl.DRQN, recurl.R2D2, recurl.SAC])
def test_the_target_network_has_its_own_unroll(algorithm):
    env = scripted(algorithm, [1], rewards=[[0]], ending="truncated", final=2)
    apart = {"shared_core": False} if algorithm is recurl.SAC else {}
    agent = summing(algorithm, env, Scaled(), gamma=1, **apart).learn(4)
    next(agent.target.parameters()).fill_(10)
    batch = sample(agent)
    assert pairs(batch, targets(agent, batch)) == {(1, 30)}


@pytest.mark.parametrize(
    ("interval", "rate", "expected"), [(1, 0.5, 2), (2, 0.5, 3), (3, 1, 1), (4, 1, 5)]
)
def test_the_target_follows(interval, rate, expected):
    options = {"target_interval": interval, "target_rate": rate, "learning_starts": 0}
    agent = summing(
        recurl.DRQN, Scripted([1] * 9), Scaled(), rollout_length=1, train_every=1, **options
    )
    gain = next(agent.target.parameters()).fill_(5)
    agent.learn(3 if interval > 1 else 2)
    assert gain == expected


@pytest.mark.parametrize("num_envs", [1, 7])
def test_gradient_steps_follow_the_transitions(num_envs):
    agent = recurl.DRQN(CueRecall, num_envs=num_envs, rollout_length=3, train_every=10, **QUICK)
    assert agent.learn(100).gradient_steps == agent.steps // 10


def test_the_epsilon_schedule():
    options = {"epsilon_end": 0.2, "epsilon_fraction": 0.5, "rollout_length": 10}
    agent = recurl.DRQN(Scripted([1] * 99), **options)
    assert [metrics["epsilon"] for metrics in agent.updates(40)] == pytest.approx(
        [1, 0.6, 0.2, 0.2]
    )


def test_r2d2_explores_with_one_epsilon_for_each_env():
    agent = recurl.R2D2(CueRecall, num_envs=3, epsilon_base=0.6, epsilon_spread=2, seed=0)
    values = {"action": np.float32([[1, 0, 0]] * 3)}
    others = np.mean([agent.explore(values)[:, 0] > 0 for _ in range(3000)], 0)
    np.testing.assert_allclose(others, np.array([0.6, 0.36, 0.216]) * 2 / 3, atol=0.03)


def test_r2d2s_loss_and_priority_by_hand():
    def f(x):
        return (x + 1) ** 0.5 - 1 + 0.001 * x

    env = Scripted([0, 0], rewards=[[1, 2]], ending="truncated", final=f(24))
    options = {"gamma": 0.5, "n_step": 2, "value_rescaling": True, "priority_exponent": 1}
    agent = summing(recurl.R2D2, env, rollout_length=2, **options).learn(2)
    batch = sample(agent, 1)
    batch = batch.with_extras(window=batch.extras["window"], rarity=batch.extras["rarity"] / 4)
    errors = np.array([f(1 + 2 / 2 + 24 / 4), f(2 + 24 / 2)])
    assert agent.losses(batch)["q"][:2, 0].tolist() == pytest.approx(0.25**0.6 * errors**2 / 2)
    agent.learn_from(batch)
    priority = agent.replay.state_dict()["mass"][0, 0].item()
    assert priority == pytest.approx(0.9 * errors.max() + 0.1 * errors.mean())


def test_the_duelling_heads_mean_is_its_value_stream():
    head, x = recurl.R2D2(CueRecall).network.heads["action"], torch.randn(5, 64)
    torch.testing.assert_close(head(x).mean(-1, keepdim=True), head.value(x))
    torch.testing.assert_close(head(x).diff(), head.advantage(x).diff())


def test_hybrids_learners_share_no_weight_and_no_gradient():
    agent = recurl.HybridDQN(CueRecall, **QUICK).learn(1)
    assert type(agent.model_optimizer) is torch.optim.RMSprop
    assert type(agent.optimizer) is torch.optim.Adamax
    model, q = owned(agent, agent.model_optimizer), owned(agent, agent.optimizer)
    assert not model & q
    assert any(".core." in name for name in model)
    losses = agent.losses(sample(agent, 4))
    assert reached(agent, losses["q"]) == q
    assert reached(agent, losses["reward"]) == reached(agent, losses["observation"]) == model


def test_hybrids_updates_interleave():
    agent, order = recurl.HybridDQN(CueRecall, **QUICK), []
    agent.model_optimizer.register_step_post_hook(lambda *_: order.append("model"))
    agent.optimizer.register_step_post_hook(lambda *_: order.append("q"))
    assert agent.learn(1).gradient_steps > 1
    assert order == ["model", "q"] * agent.gradient_steps.item()


def test_hybrid_predicts_the_reward_and_next_observation_from_memory_and_action():
    env = Scripted([1, 2], rewards=[[5, 7]], final=4)
    agent = summing(recurl.HybridDQN, env, bptt_length=None).learn(9)
    batch, inputs = sample(agent), []
    agent.predictor.register_forward_hook(lambda _, x, y: inputs.extend(x) or 0 * y + x[0][..., :1])
    losses = agent.losses(batch)  # both predictions are the memory: 1, then 3
    assert pairs(batch, losses["reward"]) == {(1, 16), (2, 16)}
    assert pairs(batch, losses["observation"]) == {(1, 1), (2, 1)}
    expected = torch.cat([memory(agent, batch), torch.eye(2)[batch.action[..., 0]]], -1)
    assert torch.equal(inputs[0], expected)


@pytest.mark.parametrize("is_shared", [True, False])
def test_each_of_sacs_losses_reaches_only_its_own_weights(is_shared):
    agent = recurl.SAC(cue_task(recurl.SAC), shared_core=is_shared, **QUICK).learn(1)
    losses = agent.losses(sample(agent, 4))
    actor, critic = owned(agent, agent.optimizer), owned(agent, agent.critic_optimizer)
    assert not actor & critic
    has_core = [any(".core." in name for name in names) for names in (actor, critic)]
    assert has_core == [not is_shared, True]
    assert reached(agent, losses["actor"]) == actor
    assert reached(agent, losses["critic"]) == critic
    assert reached(agent, losses["temperature"]) == {"log_alpha"}


@pytest.mark.parametrize(
    ("design", "bonus", "above_the_lower"),
    [
        ({}, 0.1 * (7 + 0.5), 2),
        ({"center_entropy": False, "pessimism": 1}, 0.1 * 7, 0),
        ({"backup_entropy": False, "pessimism": 0.75}, 0, 0.5),
    ],
)
def test_sacs_losses_by_hand(design, bonus, above_the_lower):
    env = scripted(recurl.SAC, [2], ending="truncated", final=3)
    given = {"gamma": 0.5, "initial_temperature": 0.1, "rollout_length": 1}
    agent = summing(recurl.SAC, env, **given, **design).learn(1)
    agent.critic.twins[0][0].bias.data += 4
    agent.target.follow(1)
    agent.distribution.rsample = lambda p: (p[..., :1], torch.tensor([[-3.0], [-7.0], *[[0]] * 7]))
    losses = {name: term[0].item() for name, term in agent.losses(sample(agent, 1)).items()}
    target = 1 + 0.5 * (5 + above_the_lower + bonus)
    assert losses == pytest.approx(
        {
            "critic": ((6 - target) ** 2 + (2 - target) ** 2) / 2,
            "actor": 0.1 * -3 - (2 + above_the_lower),
            "temperature": np.log(0.1) * (3 + 0.5),
        }
    )


@pytest.mark.parametrize(
    ("ending", "given", "expected"),
    [
        ("truncated", {}, 0),
        ("terminated", {}, 1),
        ("terminated", {"pessimism": 0}, 0),
        ("truncated", {"critic_layer_norm": False}, 1),
        ("truncated", {"data": [dict(observations=[[0], [1]], actions=[[0.0]], rewards=[1])]}, 1),
    ],
)
def test_sac_takes_the_lower_twin_where_episodes_terminate(ending, given, expected, tmp_path):
    env = scripted(recurl.SAC, [2], ending=ending)
    agent, resumed = (recurl.SAC(env, seed=0, **given) for _ in range(2))
    resumed.load_state(agent.learn(1).state(full=True))
    agent.save(tmp_path)
    safe = scripted(recurl.SAC, [2], ending="truncated")
    for one in agent, resumed, recurl.load(tmp_path, env=safe), agent.clone(safe).learn(1):
        assert one.caution.pessimism(one.settings) == expected


def test_sac_without_a_layer_norm_takes_the_lower_twin_before_any_update():
    agent = recurl.SAC(scripted(recurl.SAC, [2], ending="truncated"), critic_layer_norm=False)
    assert agent.caution.pessimism(agent.settings) == 1


def test_sac_minds_a_termination_that_it_only_stores():
    agent = recurl.SAC(scripted(recurl.SAC, [2], ending="terminated"))
    agent.train_step(agent.collector.collect(agent.policy(), 8), holds_weights=True)
    assert agent.caution.pessimism(agent.settings) == 1


@off_policy
def test_the_same_seed_gives_the_same_agent(algorithm):
    once, twice = (weights(algorithm(cue_task(algorithm), **QUICK).learn(1)) for _ in range(2))
    assert same(once, twice)


def test_the_squashed_gaussian_equals_torchs():
    ours, parameters = SquashedGaussian(2), torch.randn(5, 3, 4, dtype=torch.float64) / 3
    normal = reference.Normal(parameters[..., :2], parameters[..., 2:].exp())
    theirs = reference.TransformedDistribution(normal, [reference.TanhTransform()])
    action, log_prob = ours.rsample(parameters)
    torch.testing.assert_close(log_prob, theirs.log_prob(action).sum(-1))
    torch.testing.assert_close(log_prob, ours.score(parameters, action)[0])
    assert ours.rsample(torch.full((1, 1, 4), 50.0))[1].isfinite()

    drawn = ours.sample(np.float32([[0.5, 0, -1, -2]] * 9000), np.random.default_rng(0))
    np.testing.assert_allclose(np.arctanh(drawn).mean(0), [0.5, 0], atol=0.02)
    np.testing.assert_allclose(np.arctanh(drawn).std(0), np.exp([-1, -2]), rtol=0.03)


def test_epsilon_greedy_draws_as_it_scores():
    ours, q = EpsilonGreedy([3, 2], 0.4), torch.tensor([FORBIDDEN, -2, -5, 0, 1])
    drawn = ours.sample(q.expand(9000, 5).numpy(), np.random.default_rng(0))
    actions, counts = np.unique(drawn, axis=0, return_counts=True)
    assert actions.tolist() == [[1, 0], [1, 1], [2, 0], [2, 1]]
    log_prob, entropy = ours.score(q.expand(1, 4, 5), torch.tensor(actions)[None])
    chances = torch.tensor([0.1, 0.7, 0.1, 0.1])
    np.testing.assert_allclose(counts / 9000, chances, atol=0.02)
    torch.testing.assert_close(log_prob[0].exp(), chances)
    torch.testing.assert_close(entropy[0, 0], reference.Categorical(chances).entropy())


@given(st.integers(1, 12), st.integers(1, 14), st.integers(0, 99))
def test_n_step_returns_equal_the_sum_written_out(T, n, seed):
    rng = np.random.default_rng(seed)
    reward, value = rng.normal(size=(2, T, 1))
    terminated, truncated, gap = rng.random((3, T, 1)) < 0.15
    tensors = map(torch.from_numpy, (reward, value, terminated, truncated))
    returns = n_step_returns(*tensors, 0.9, n, torch.from_numpy(~gap))
    for t in np.flatnonzero(~gap):
        end = t
        while end < min(t + n, T) - 1 and not (terminated[end] or truncated[end] or gap[end + 1]):
            end += 1
        terms = [*reward[t : end + 1], value[end] * ~terminated[end]]
        assert returns[t].item() == pytest.approx(
            sum(0.9**k * x.item() for k, x in enumerate(terms))
        )


def test_value_rescaling_and_its_inverse_in_float32():
    x = torch.cat([-torch.logspace(-8, 8, 50), torch.logspace(-8, 8, 50)])
    exact = x.sign() * ((x.double().abs() + 1).sqrt() - 1) + 1e-3 * x.double()
    torch.testing.assert_close(rescale(x), exact.float(), atol=0, rtol=1e-5)
    torch.testing.assert_close(unrescale(rescale(x)), x, atol=0, rtol=1e-5)


@off_policy
def test_an_encoder_may_write_to_its_input(algorithm):
    def trained(inplace):
        torch.manual_seed(0)
        encoder = torch.nn.Sequential(torch.nn.LeakyReLU(0.5, inplace), torch.nn.Linear(6, 4))
        return weights(algorithm(cue_task(algorithm), encoder=encoder, **QUICK).learn(100))

    assert same(trained(inplace=True), trained(inplace=False))
