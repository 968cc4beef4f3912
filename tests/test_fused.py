"""The compiled rollout and the compiled losses, against the readable code that defines them."""

import copy
import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import recurl
from recurl import RecurlError, algorithms
from recurl.agents import stock, stock_ppo
from recurl.agents.stock_sac import StockStep
from recurl.losses import masked_mean
from recurl.settings.common import CORES
from tests.envs import CueRecall, Scripted
from tests.forms import FORMS
from tests.probes import collect, same, weights
from tests.runs.helpers import CARTPOLE
from tests.test_inputs import Masked

VECTOR_FORMS = [n for n in FORMS if not any(w in n for w in ("image", "channels", "float16"))]
PYTHON_ENVS = [
    Masked,
    *(functools.partial(CueRecall, **{"delay": 2} | FORMS[n]) for n in VECTOR_FORMS),
]
COMPILED_ENVS = [CARTPOLE, "recurl/PendulumNoVel-v0", "recurl/TMaze-v0", "recurl/Hallway-v0"]
NETWORKS = st.fixed_dictionaries(
    {
        "core": st.sampled_from(CORES),
        "hidden_size": st.sampled_from([5, 16, 20]),
        "num_layers": st.integers(1, 2),
        "attention_window": st.just(4),
        "head_sizes": st.sampled_from([(), (7,)]),
        "learn_initial_state": st.booleans(),
        "prev_action": st.booleans(),
        "prev_reward": st.booleans(),
        "normalize_observations": st.just(True),
        "num_envs": st.sampled_from([1, 5, 70]),
        "rollout_length": st.sampled_from([1, 7, 19]),
        "bptt_length": st.sampled_from([1, 4, 32]),
        "seed": st.integers(0, 99),
    }
)


def shaken(agent):
    for parameter in agent.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return agent


def assert_same_rollouts(agent):
    readable = copy.deepcopy(agent)
    readable.preprocessor.register_forward_hook(lambda *_: None)  # which takes it to PyTorch
    backends = [a.collector.backend(a.policy()).split(",")[0] for a in (agent, readable)]
    assert backends == ["compiled", "Python"]
    for _ in range(3):
        found, expected = (vars(collect(one)) for one in (agent, readable))
        assert found.pop("stride") == expected.pop("stride")
        torch.testing.assert_close(found, expected, atol=2e-3, rtol=2e-3)
        found, expected = (np.array(a.collector.take_episodes(), float) for a in (agent, readable))
        np.testing.assert_allclose(found, expected, rtol=1e-4)
        assert agent.collector.steps == readable.collector.steps


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "env", PYTHON_ENVS + COMPILED_ENVS, ids=["masks", *VECTOR_FORMS, *COMPILED_ENVS]
)
def test_a_rollout_on_every_kind_of_env(env):
    sizes = {"num_envs": 5, "rollout_length": 17, "hidden_size": 8, "epochs": 1}
    agent = recurl.PPO(env, prev_action=True, prev_reward=True, seed=0, **sizes)
    assert_same_rollouts(shaken(agent.learn(1)))


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["ppo", "r2d2", "sac"]), st.booleans(), st.integers(1, 2), NETWORKS)
def test_a_rollout_of_every_kind_of_policy(name, is_compiled, trial_episodes, network):
    torch.manual_seed(0)
    python_env = functools.partial(CueRecall, 2, **FORMS["Box action"]) if name == "sac" else Masked
    env = COMPILED_ENVS[name == "sac"] if is_compiled else python_env
    more = {"shared_core": False} if name == "ppo" else {}
    agent = algorithms.by_name(name)(env, trial_episodes=trial_episodes, **network | more)
    assert_same_rollouts(shaken(agent))


@pytest.mark.filterwarnings("ignore")
@given(st.booleans(), st.integers(1, 2), st.sampled_from([1, 6]), NETWORKS)
def test_predict_equals_the_policys_step_in_pytorch(is_masked, trial_episodes, batch, network):
    torch.manual_seed(0)
    env = Masked if is_masked else functools.partial(CueRecall, 2, **FORMS["Box action"])
    agent = shaken(recurl.PPO(env, trial_episodes=trial_episodes, **network))
    policy, state = agent.test_policy(True, None), None
    expected = policy.initial_state(batch) | policy.nothing_carried(batch)
    for t in range(6):
        x, reward, start = (
            torch.randn(batch, 6),
            torch.randn(batch),
            torch.rand(batch) < 0.3 + (t == 0),
        )
        mask = {"action_mask": torch.eye(3)[torch.randint(3, [batch])] == 0} if is_masked else {}
        action, state = agent.predict(x, state, start, True, reward=reward, **mask)
        with FlopCounterMode(display=False):  # which sees PyTorch's operators, so they run
            chosen, expected = policy.step({"obs": x} | mask, expected, start, reward)
        torch.testing.assert_close(state, expected, atol=1e-4, rtol=1e-4)
        np.testing.assert_allclose(action, agent.spaces.to_env(chosen.detach().numpy()), atol=1e-3)


@pytest.mark.parametrize(
    ("env", "complaint"),
    [
        (lambda: Scripted([1, 2, np.nan]), "Env 0, step 2: the observation is NaN"),
        (lambda: Scripted([1, 2, 3], rewards=[[0, 0, 1e39]]), "Env 0, step 3: the reward is inf"),
    ],
)
def test_a_bad_answer_names_its_step(env, complaint):
    with pytest.raises(RecurlError, match=complaint):
        recurl.PPO(env, rollout_length=2).learn(100)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=60)
@given(
    st.sampled_from([CARTPOLE, Masked, "Box action", "MultiDiscrete action"]),
    st.booleans(),
    st.floats(0.05, 0.5),
    st.floats(0, 2),
    st.floats(0, 2),
    NETWORKS,
)
def test_the_compiled_loss_has_autograds_gradient(env, shared, clip, value, entropy, network):
    torch.manual_seed(0)
    env = functools.partial(CueRecall, 2, **FORMS[env]) if env in FORMS else env
    loss = {"clip_range": clip, "value_coef": value, "entropy_coef": entropy}
    agent = recurl.PPO(env, shared_core=shared, **loss, **network)
    collect(agent)
    sequences = agent.sequences_with_targets(collect(agent))
    if not sequences.valid.any():
        return
    assert stock_ppo.applies(shaken(agent))
    columns = np.random.permutation(sequences.valid.shape[1])[:40]
    compiled = stock_ppo.compiled_loss(agent, sequences, 41)
    gradient = stock_ppo.weigh(agent, compiled, sequences.valid.shape[1])
    means = compiled(columns)
    gradient.backward()

    batch = sequences.columns(torch.from_numpy(columns))
    terms = agent.losses(batch)
    expected = torch.autograd.grad(
        masked_mean(sum(terms.values()), batch.valid), [*agent.parameters()]
    )
    size = max(gradient.abs().max() for gradient in expected)
    for parameter, wanted in zip(agent.parameters(), expected, strict=True):
        torch.testing.assert_close(parameter.grad, wanted, atol=1e-4 * size + 1e-7, rtol=0)
    logged = [agent.tracker.latest(name) for name in ("kl", "clip_fraction", "entropy")]
    policy, error = (terms[name][batch.valid].mean().item() for name in ("policy", "value"))
    assert [*means[:4], value * means[4]] == pytest.approx([*logged, policy, error], 1e-3, 1e-5)


@pytest.mark.parametrize("core", ["gru", "lru"])
@pytest.mark.parametrize("is_learned", [False, True])
@pytest.mark.parametrize("target_kl", [None, 1e-4])
def test_whole_updates_equal_the_readable_ones(core, is_learned, target_kl):
    class Readable(recurl.PPO):
        def update(self, rollout):
            super().update(rollout)

    given = {"core": core, "target_kl": target_kl, "learn_initial_state": is_learned, "seed": 0}
    agents = [
        cls("recurl/PendulumNoVel-v0", num_envs=3, epochs=2, **given)
        for cls in (recurl.PPO, Readable)
    ]
    assert [stock_ppo.applies(agent) for agent in agents] == [True, False]
    ours, theirs = (next(agent.updates(1)) for agent in agents)
    assert list(ours) == list(theirs)
    assert ours == pytest.approx(theirs, rel=1e-2, abs=1e-4)
    torch.testing.assert_close(*map(weights, agents), atol=2e-4, rtol=0)


@pytest.mark.parametrize("is_compiled", [True, False])
def test_the_entropy_bonus_follows_its_schedule(is_compiled, monkeypatch):
    monkeypatch.setattr(stock, "is_unedited", lambda name: is_compiled)
    given = dict(entropy_coef=0.4, entropy_coef_schedule="linear", schedule_steps=8, value_coef=0)
    env = Scripted([1] * 99, rewards=[[0] * 99])
    agent = recurl.PPO(env, rollout_length=2, gamma=0, seed=0, **given)
    agent.network.heads["value"].requires_grad_(False)[-1].weight.zero_()  # so no advantages
    agent.network.heads["action"][-1].bias.data[0] = 1
    assert stock_ppo.applies(agent) == is_compiled
    seen = list(agent.updates(10))
    bonuses = [-metrics["entropy_loss"] / metrics["entropy"] for metrics in seen]
    assert bonuses == pytest.approx([0.4, 0.3, 0.2, 0.1, 0])
    assert seen[-2]["gradient_norm"] > seen[-1]["gradient_norm"] == 0


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_the_compiled_losses_were_written_for_these_files(name):
    """If you have changed a loss, change its kernel in ops/cpu to match; then the checksum."""
    algorithms.by_name(name)
    assert stock.is_unedited(name)


class Arm(CueRecall):
    """Actions of any size, and episodes that end in both ways."""

    def __init__(self, entries):
        super().__init__(3)
        self.action_space = gym.spaces.Box(-1, 1, (entries,))

    def step(self, action):
        observation, *_ = self.reset()
        ends = self.np_random.random(2) < 0.1
        return observation, float(action.sum()), *map(bool, ends), {}


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from(["gru", "lstm", "mingru", "none"]),
    st.sampled_from([1, 6, 17]),
    st.sampled_from([None, 1, 9]),
    st.sampled_from([0, 3]),
    st.integers(1, 4),
    st.sampled_from([(), (5, 7)]),
    st.sampled_from([1, 40]),
)
def test_sacs_compiled_losses_have_autograds_gradient(
    core, entries, length, burn_in, n, sizes, batch
):
    torch.manual_seed(0)
    window = {"bptt_length": length, "burn_in": burn_in, "n_step": n, "batch_size": batch}
    layers = {"core": core, "hidden_size": 11, "critic_sizes": sizes, "prev_action": True}
    agent = recurl.SAC(
        lambda: Arm(entries), learning_starts=999, gamma=0.9, seed=0, **window, **layers
    )
    sample = shaken(agent.learn(200)).replay.sample(batch, agent.rng)
    agent.network.heads["action"][-1].bias.data[entries:] += 4 * torch.randn(entries)  # clamps some
    torch.manual_seed(1)
    metrics, means, gradient = StockStep.of(agent).gradient(sample)

    torch.manual_seed(1)
    terms = {name: masked_mean(term, sample.valid) for name, term in agent.losses(sample).items()}
    expected = torch.autograd.grad(sum(terms.values()), [weight for weight, _ in gradient.pairs])
    assert len(expected) == sum(weight.requires_grad for weight in agent.parameters())
    for (_, found), wanted in zip(gradient.pairs, expected, strict=True):
        torch.testing.assert_close(found, wanted, atol=2e-4 * wanted.abs().max() + 2e-5, rtol=0)
    logged = {name: agent.tracker.latest(name) for name in metrics}
    logged |= {f"{name}_loss": term.item() for name, term in terms.items()}
    assert metrics | means == pytest.approx(logged, 1e-3, 1e-4)


def test_sacs_whole_updates_equal_the_readable_ones():
    class Readable(recurl.SAC):
        def learn_from(self, batch):
            super().learn_from(batch)

    given = {"learning_starts": 1, "num_envs": 4, "bptt_length": 5, "seed": 0}
    agents = [cls(lambda: Arm(2), **given) for cls in (recurl.SAC, Readable)]
    assert [StockStep.of(agent) is not None for agent in agents] == [True, False]
    ours, theirs = (next(agent.updates(1)) for agent in agents)
    assert list(ours) == list(theirs)
    assert agents[0].gradient_steps > 2
    assert ours == pytest.approx(theirs, rel=1e-2, abs=1e-4)
    torch.testing.assert_close(*map(weights, agents), atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda agent, patch: patch.setattr(stock, "is_unedited", lambda name: False),
        lambda agent, patch: patch.setattr(recurl.PPO, "losses", lambda self, batch: {}),
        lambda agent, patch: patch.setattr(agent, "optimize", lambda *_: None),
        lambda agent, patch: patch.setattr(agent.distribution, "score", lambda *_: None),
        lambda agent, patch: agent.network.core.register_forward_hook(lambda *_: None),
        lambda agent, patch: agent.network.heads["value"].append(nn.Softplus()),
    ],
)
def test_any_change_takes_the_readable_loss(change, monkeypatch):
    agent = recurl.PPO(CARTPOLE)
    assert stock_ppo.applies(agent)
    change(agent, monkeypatch)
    assert not stock_ppo.applies(agent)


def test_frozen_weights_and_hooks_on_weights_are_respected():
    agent, seen = recurl.PPO(CARTPOLE, target_kl=None, epochs=1), []
    agent.network.core.requires_grad_(False)
    agent.network.heads["value"][0].bias.register_hook(seen.append)
    before = weights(agent.network.core), weights(agent.network.encoder)
    assert stock_ppo.applies(agent.learn(1))
    assert len(seen) == agent.settings.minibatches
    assert same(before[0], weights(agent.network.core))
    assert not same(before[1], weights(agent.network.encoder))


def test_the_trained_weights_do_not_depend_on_the_thread_count():
    results = []
    for count in (1, 3):
        agent = recurl.PPO(CARTPOLE, hidden_size=64, num_envs=100, seed=0)
        torch.set_num_threads(count)
        results.append(weights(agent.learn(5000)))
        torch.set_num_threads(1)
    assert same(*results)
