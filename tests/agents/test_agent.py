"""learn, predict, the actor, settings, and users' own modules."""

import inspect

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import recurl
from recurl import RecurlError
from recurl.agents.optim import Adam
from tests.cores.test_recurrent import Joined, Plain
from tests.envs import CueRecall, Scripted
from tests.forms import FORMS
from tests.probes import MODES, ON_POLICY, batches_of, same, vector, weights

SMALL = {"num_envs": 5, "rollout_length": 7, "hidden_size": 11}


@given(
    st.sampled_from(ON_POLICY),
    st.sampled_from(["gru", "lstm", "rnn"]),
    st.sampled_from(MODES),
    st.sampled_from([None, 1, 3, 4]),
    st.lists(st.integers(1, 9), min_size=1, max_size=5),
)
def test_gradient_reaches_its_episode_and_chunk_and_nothing_else(
    algorithm, core, mode, bptt_length, lengths
):
    def make(env, length):  # an observation spells its env, episode and step
        episodes = [[1000 * env + 10 * e + t for t in range(length)] for e in range(60)]
        return lambda: Scripted(*episodes, final=-1)

    env = vector(mode, *(make(*pair) for pair in enumerate(lengths)))
    agent = algorithm(
        env,
        core=core,
        num_layers=2,
        hidden_size=11,
        rollout_length=7,
        bptt_length=bptt_length,
        encoder_sizes=(),
        head_sizes=(),
        seed=0,
    ).learn(1)
    batch, inputs = batches_of(agent, 2)[-1], []
    agent.network.encoder.register_forward_hook(lambda _, __, x: inputs.append(x.requires_grad_()))
    loss = sum(agent.losses(batch).values())

    labels = batch.inputs["obs"][..., 0]
    assert len(labels) <= (bptt_length or 99)
    for t, b in batch.valid.nonzero().tolist():
        (gradient,) = torch.autograd.grad(loss[t, b], inputs, retain_graph=True)
        expected = (labels // 10 == labels[t, b] // 10) & (labels <= labels[t, b]) & batch.valid
        expected[:, torch.arange(labels.shape[1]) != b] = False
        assert torch.equal(gradient.view_as(labels) != 0, expected)


@pytest.mark.parametrize("algorithm", ON_POLICY)
def test_the_same_seed_gives_the_same_agent(algorithm):
    def train(seed, disturb=False):
        torch.manual_seed(0)
        agent = algorithm(
            CueRecall, encoder=nn.Sequential(nn.Linear(6, 8), nn.Dropout()), seed=seed, **SMALL
        )
        for _ in agent.updates(100):
            if disturb:
                torch.rand(1), agent.predict(np.zeros(6)), recurl.evaluate(agent, episodes=2)
        return weights(agent)

    assert same(train(1), train(1, disturb=True))
    assert not same(train(1), train(2))


def test_the_callers_random_numbers_are_left_alone():
    before = torch.get_rng_state()
    agent = recurl.PPO(CueRecall, **SMALL).learn(1)
    assert torch.equal(before, torch.get_rng_state())
    assert same(
        weights(agent), weights(recurl.PPO(CueRecall, seed=agent.settings.seed, **SMALL).learn(1))
    )


def test_training_stops_with_the_weights_that_reached_the_return():
    agent = recurl.PPO(Scripted([1]), rollout_length=10)
    seen = [weights(agent.network) for _ in agent.updates(1000, stop_at_return=1)]
    assert agent.steps == 20
    assert [same(seen[-1], earlier) for earlier in seen] == [False, False, True, True]


def test_the_rollout_that_reaches_the_return_still_enters_the_replay():
    agent = recurl.DRQN(Scripted([1]), rollout_length=10).learn(1000, stop_at_return=1)
    assert agent.replay.transitions == agent.steps == 20


def test_a_later_call_carries_on():
    whole, halves = (recurl.PPO(CueRecall, seed=0, **SMALL) for _ in range(2))
    whole.learn(200)
    halves.learn(100).learn(200 - halves.steps)
    assert 200 <= whole.steps == halves.steps < 235
    assert same(weights(whole), weights(halves))


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [1, 1, 1, 1]),
        ({"learning_rate_schedule": "linear"}, [1, 0.5, 1, 0.5]),
        ({"learning_rate_schedule": "linear", "schedule_steps": 8}, [1, 0.75, 0.5, 0.25]),
        (
            {"learning_rate_schedule": "cosine", "schedule_steps": 8},
            [1, 0.5 + 8**-0.5, 0.5, 0.5 - 8**-0.5],
        ),
    ],
)
def test_schedules(settings, rates):
    agent = recurl.PPO(Scripted([0] * 99), rollout_length=2, learning_rate=0.01, **settings)
    seen = [agent.optimizer.param_groups[0]["lr"] for _ in range(2) for _ in agent.updates(4)]
    assert seen == pytest.approx([0.01 * rate for rate in rates])


def test_ppos_loss_by_hand():
    agent = recurl.PPO(Scripted([0] * 9), rollout_length=4, entropy_coef=0.1, value_coef=0.5)
    ratio, ones = torch.tensor([[1.5], [1.5], [0.5], [0.5]]), torch.ones(4, 1)
    advantage = torch.tensor([[2.0], [-2.0], [2.0], [-2.0]])
    batch = batches_of(agent)[0].with_extras(
        log_prob=0 * ones, advantage=advantage, target=3 * ones
    )
    agent.evaluate_actions = lambda batch: (ratio.log(), ones, ones)
    losses = {name: term.flatten().tolist() for name, term in agent.losses(batch).items()}
    assert losses["policy"] == pytest.approx([-2.4, 3, -1, 1.6])
    assert (losses["value"], losses["entropy"]) == ([2] * 4, pytest.approx([-0.1] * 4))
    assert agent.tracker.report()["clip_fraction"] == 1


def test_the_kl_stop_ends_an_update_early():
    def passes(**settings):
        return len(
            batches_of(recurl.PPO(CueRecall, learning_rate=0.05, seed=0, **SMALL, **settings))
        )

    assert passes(target_kl=1e-4) < passes() == 8
    metrics = next(recurl.PPO(CueRecall, **SMALL).updates(1))
    assert {"explained_variance", "kl", "clip_fraction"} <= metrics.keys()


@pytest.mark.parametrize("shared", [True, False])
def test_the_value_loss_reaches_the_actors_core_only_if_shared(shared):
    agent = recurl.PPO(
        CueRecall, core=Plain(), encoder=nn.Linear(6, 5), shared_core=shared, **SMALL
    )
    loss = agent.losses(batches_of(agent)[0])["value"].sum()
    body = [*agent.policy_network.core.parameters(), *agent.policy_network.encoder.parameters()]
    reached = [g is not None for g in torch.autograd.grad(loss, body, allow_unused=True)]
    assert reached == [shared] * 6


@pytest.mark.parametrize("form", ["Box action", "MultiDiscrete action"])
def test_distributions_equal_torchs(form):
    distribution = recurl.PPO(CueRecall(**FORMS[form])).distribution
    parameters = torch.randn(distribution.size).expand(1, 20_000, -1)
    action = torch.from_numpy(distribution.sample(parameters[0].numpy(), np.random.default_rng(0)))[
        None
    ]
    if form == "Box action":
        parts = [torch.distributions.Normal(parameters[..., 0], 0.6)]
    else:
        parts = [torch.distributions.Categorical(logits=x) for x in parameters.split([3, 2], -1)]
    log_prob, entropy = distribution.score(parameters, action)
    torch.testing.assert_close(
        log_prob, sum(p.log_prob(action[..., k]) for k, p in enumerate(parts))
    )
    torch.testing.assert_close(entropy, sum(p.entropy() for p in parts))
    assert -log_prob.mean().item() == pytest.approx(entropy.mean().item(), abs=0.02)


def test_adam_equals_torchs():
    results = []
    for make in (Adam, torch.optim.Adam):
        parameter = nn.Parameter(torch.arange(5.0))
        optimizer = make([parameter], lr=0.1, eps=1e-5)
        for _ in range(5):
            optimizer.zero_grad()
            parameter.sin().sum().backward()
            optimizer.step()
        results.append(parameter)
    torch.testing.assert_close(*results)


def test_a_pass_size_changes_no_gradient():
    def gradients(pass_rows):
        agent = recurl.REINFORCE(
            CueRecall, bptt_length=3, pass_rows=pass_rows, seed=0, **SMALL
        ).learn(1)
        return [parameter.grad for parameter in agent.parameters()]

    torch.testing.assert_close(gradients(1), gradients(10_000))


def test_reinforce_refuses_an_endless_episode():
    with pytest.raises(RecurlError, match="not ended after 50 steps"):
        recurl.REINFORCE(Scripted([0] * 99), max_episode_length=50).learn(1)


def test_a_gradient_that_is_not_finite_takes_no_step():
    agent = recurl.PPO(CueRecall, **SMALL)
    before, losses = weights(agent.network), agent.losses
    agent.losses = lambda batch: {"bad": losses(batch)["value"] * torch.nan}
    with pytest.raises(RecurlError, match="not finite"):
        agent.learn(1)
    assert same(before, weights(agent.network))


def test_the_actor_keeps_the_state_that_predict_returns():
    agent = recurl.PPO(CueRecall, core="lstm", shared_core=False, **SMALL).learn(1)
    actor, state, rng = agent.actor(), None, np.random.default_rng(0)
    for start in ([1, 1], [0, 0], [0, 1]):
        observations = rng.normal(size=(2, 6))
        action, state = agent.predict(observations, state, start, deterministic=True)
        torch.testing.assert_close((actor(observations, start), actor.state), (action, state))
    fresh = agent.predict(observations)[1]["h"]
    assert [torch.allclose(a, b) for a, b in zip(state["h"], fresh, strict=True)] == [False, True]
    actor.reset()
    actor(observations)
    assert torch.equal(actor.state["h"], fresh)


def test_stable_baselines_can_evaluate_our_agents():
    evaluation = pytest.importorskip("stable_baselines3.common.evaluation")
    agent = recurl.PPO("recurl/Counter-v0", seed=0).learn(20_000, stop_at_return=9.5)
    assert evaluation.evaluate_policy(agent, gym.make("recurl/Counter-v0"), 2, warn=False) == (
        10,
        0,
    )


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ((np.zeros(5),), r"shape \(6,\)"),
        ((np.zeros((2, 6)), None, [True]), "one value for each of 2"),
        ((np.zeros((2, 6)), {"h": torch.zeros(3, 1, 11)}), "what predict returned for 2"),
        ((np.full(6, np.nan),), "NaN"),
    ],
)
def test_predict_refuses_what_does_not_fit(arguments, complaint):
    with pytest.raises(RecurlError, match=complaint):
        recurl.PPO(CueRecall, **SMALL).predict(*arguments)


def test_a_users_encoder_sees_the_nesting_and_no_time():
    seen = []

    class Nested(nn.Module):
        def forward(self, observation):
            seen.append(observation["a"][1]["cue.id"].shape)
            return observation["a"][1]["cue.id"]

    agent = recurl.A2C(lambda: CueRecall(**FORMS["nested"]), encoder=Nested(), **SMALL).learn(1)
    assert set(seen) == {(2, 4), (5, 4), (35, 4)}
    assert "compiled kernels" in agent.backend


@pytest.mark.parametrize(("make", "layers"), [(lambda: recurl.cores.GRU(6, 4), 0), (Joined, 3)])
def test_the_encoder_fits_a_core_instance_with_no_narrow_relu(make, layers):
    agent = recurl.PPO(CueRecall, core=make(), **SMALL).learn(1)
    assert [type(x) for x in agent.network.encoder.mlp] == [nn.Linear, nn.ReLU, nn.Linear][:layers]


def test_a_frozen_encoder_stays_as_it_is_until_thawed(tmp_path):
    def make():
        return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8))

    encoder = make().requires_grad_(False)
    before, agent = weights(encoder), recurl.PPO(CueRecall, encoder=encoder, **SMALL).learn(1)
    agent.save(tmp_path)
    assert same(before, weights(recurl.load(tmp_path, encoder=make()).network.encoder.module))
    encoder.requires_grad_(True)
    agent.learn(1)
    assert not torch.equal(before["0.weight"], encoder[0].weight)


def test_the_actor_follows_loaded_weights_and_a_new_batch_size():
    agent, other = (recurl.PPO(CueRecall, **SMALL) for _ in range(2))
    actor = agent.actor()
    actor(np.ones((3, 6)))
    agent.load_state_dict(other.state_dict())
    actor.reset()
    actor(np.ones(6))
    torch.testing.assert_close(actor.state, other.predict(np.ones(6), deterministic=True)[1])


def test_an_env_that_draws_from_the_global_generator_is_seeded():
    def make():
        return CueRecall(draw=lambda *_: np.random.rand(6))

    assert same(*(weights(recurl.PPO(make, seed=0, **SMALL).learn(1)) for _ in range(2)))


@pytest.mark.parametrize("borrowed", [True, False])
def test_training_starts_anew_only_if_its_own_env_was_played_on(borrowed):
    env = Scripted([1, 2, 3, 4, 5])
    agent = recurl.PPO(env, rollout_length=2).learn(2)
    recurl.evaluate(agent, env if borrowed else Scripted([1]), episodes=1)
    assert batches_of(agent)[0].inputs["obs"].flatten().tolist() == ([1, 2] if borrowed else [3, 4])


def test_a_core_can_be_a_class():
    agent = recurl.PPO(CueRecall, core=recurl.cores.LSTM, num_layers=2, **SMALL).learn(1)
    assert agent.predict(np.zeros(6))[1]["c"].shape == (1, 2, 11)


def test_settings_are_keywords_over_the_preset():
    assert inspect.signature(recurl.PPO).parameters["clip_range"].default == 0.2
    tuned = recurl.PPO("recurl/CartPoleNoVel-v0", core="LSTM", hidden_size=np.int64(5)).settings
    assert (tuned.core, tuned.hidden_size) == ("lstm", 5)
    assert tuned.learning_rate != recurl.PPO(CueRecall).settings.learning_rate


@pytest.mark.parametrize(
    ("env", "settings", "complaint"),
    [
        ("recurl/CartPoleNoVell-v0", {}, "Did you mean 'recurl/CartPoleNoVel-v0'"),
        ("no_such_module:Env-v0", {}, "Cannot import 'no_such_module'"),
        ("recurl/TMaze-v0", {"env_kwargs": {"lenght": 3}}, "lenght"),
        (3, {}, "env must be"),
        (lambda: None, {}, "env must be"),
        (CueRecall(), {"num_envs": 4}, "one env was passed"),
        (lambda env=CueRecall(): env, {}, "same env twice"),  # noqa: B008
        (CueRecall, {"core": "lsmt"}, "Did you mean 'lstm'"),
        (CueRecall, {"hiden_size": 3}, "Did you mean 'hidden_size'"),
        (CueRecall, {"n_steps": 3}, "Did you mean 'rollout_length'"),
        (CueRecall, {"clip_range_vf": 0.2}, "never clipped"),
        ("tests.envs:CueRecall", {"env_kwargs": {"dleay": 3}}, "env_kwargs.*dleay"),
        (CueRecall, {"gamma": 1.5}, "gamma must be at most 1"),
        (CueRecall, {"gamma": float("nan")}, "gamma must be a finite number"),
        (CueRecall, {"epochs": 2.5}, "epochs must be a whole number"),
        (CueRecall, {"num_envs": True}, "num_envs must be a whole number"),
        (CueRecall, {"head_sizes": (4, 0)}, "head_sizes must be at least 1"),
        (CueRecall, {"shared_core": "maybe"}, "true or false"),
        (CueRecall, {"device": "cuda:99"}, "cannot be used"),
        (CueRecall, {"rollout_length": 10**12}, "GiB"),
        (CueRecall, {"hidden_size": 10**7}, "GiB"),
        (CueRecall, {"encoder": nn.Linear(5, 3)}, r"shape \(2, 6\)"),
        (CueRecall, {"core": Plain(), "encoder_sizes": [9]}, "encoder's 9 features"),
        (CueRecall, {"core": Plain().double()}, "float32"),
        (CueRecall, {"core": nn.LSTM(4, 4)}, "LSTM.from_torch"),
    ],
)
def test_bad_settings_name_the_cause(env, settings, complaint):
    with pytest.raises(RecurlError, match=complaint):
        recurl.PPO(env, **settings)


def test_a_policy_string_before_the_env_names_the_fix():
    with pytest.raises(TypeError, match=r"PPO\(env, core="):
        recurl.PPO("MlpLstmPolicy", CueRecall())


def test_a_near_name_is_suggested_before_a_synonym():
    with pytest.raises(RecurlError, match=r"Did you mean 'n_step'\?"):
        recurl.DRQN(CueRecall, n_steps=3)


def test_a_mask_under_the_wrong_key_is_pointed_out():
    class Plural(CueRecall):
        def reset(self, **options):
            return super().reset(**options)[0], {"legal_actions": [True, False, True]}

    for env in (Plural, vector(MODES[0], Plural)):
        with pytest.warns(UserWarning, match="legal_actions.* is not obeyed"):
            recurl.PPO(env, rollout_length=2).learn(1)


@pytest.mark.parametrize("spoil", [lambda d: d["value"], lambda d: {"value": d["value"].mean()}])
def test_losses_of_the_wrong_form_name_the_right_one(spoil):
    class Copy(recurl.PPO):
        def losses(self, batch):
            return spoil(super().losses(batch))

    with pytest.raises(RecurlError, match="dict of unreduced tensors"):
        Copy(CueRecall, **SMALL).learn(1)


def test_settings_without_their_decorator_are_refused():
    class Undecorated(recurl.settings.PPOSettings):
        penalty: float = recurl.settings.setting(0.1, "a weight")

    with pytest.raises(RecurlError, match=r"@dataclass.* above Undecorated"):
        type("Copy", (recurl.PPO,), {"settings_class": Undecorated})(CueRecall)


class WithOffset(recurl.PPO):
    def build(self):
        super().build()
        self.offset = nn.Parameter(torch.zeros(()))

    def losses(self, batch):
        return super().losses(batch) | {"offset": self.offset.expand_as(batch.reward)}


class WithTrainedOffset(WithOffset):
    def build(self):
        super().build()
        self.optimizer.add_param_group({"params": self.offset, "lr": 0.5})


@pytest.mark.slow
def test_a_weight_that_no_optimiser_owns_is_pointed_out():
    agent = WithOffset(CueRecall, seed=1, **SMALL)
    with pytest.warns(UserWarning, match="No optimiser owns offset"):
        report = recurl.audit(agent, updates=2, episodes=2, seconds=600, sandbox=False)
    assert [finding.code for finding in report.findings] == ["untrained-parameters"]


@pytest.mark.filterwarnings("error")
def test_an_added_group_trains_at_its_rate_and_is_saved(tmp_path):
    agent = WithTrainedOffset(CueRecall, epochs=1, minibatches=1, **SMALL).learn(1)
    assert agent.offset.item() == pytest.approx(-0.5, rel=1e-3)  # Adam's first step is its rate
    agent.save(tmp_path)
    moments = [a.optimizer.state_dict()["moments"] for a in (agent, recurl.load(tmp_path))]
    torch.testing.assert_close(*moments)
    assert len(moments[0]) == len([*agent.parameters()])


def test_adam_epsilon_bounds_the_step():
    """Adam's first step is rate * g / (|g| + epsilon), and gradients are clipped to 0.5."""
    moved = []
    for epsilon in (1e-12, 500):
        agent = recurl.A2C(CueRecall, learning_rate=0.1, adam_epsilon=epsilon, seed=0, **SMALL)
        before = nn.utils.parameters_to_vector(agent.parameters())
        after = nn.utils.parameters_to_vector(agent.learn(1).parameters())
        moved.append((after - before).abs().max().item())
    assert moved[0] == pytest.approx(0.1, rel=1e-3)
    assert 0 < moved[1] <= 1e-4


def test_an_evaluation_does_not_favour_short_episodes():
    env = vector(MODES[0], lambda: Scripted([0]), lambda: Scripted([0] * 9))
    assert sorted(recurl.evaluate(recurl.PPO(Scripted([0])), env, 4).returns) == [1, 1, 9, 9]


@pytest.mark.parametrize(
    ("form", "is_hooked", "threads"),
    [("huge", True, 1), ("large image", False, 1), ("large image", True, 2)],
)
def test_pytorch_gets_threads_only_for_large_work_of_its_own(form, is_hooked, threads):
    torch.set_num_threads(2)
    agent, seen = recurl.A2C(lambda: CueRecall(**FORMS[form]), **SMALL), []
    if is_hooked:
        agent.network.encoder.register_forward_hook(lambda *_: None)
    agent.update = lambda rollout: seen.append(torch.get_num_threads())
    agent.learn(1)
    assert (seen, torch.get_num_threads()) == ([threads], 2)
