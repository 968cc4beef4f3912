import functools
import inspect
import runpy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import recurl
from recurl.agents.schedules import scheduled
from tests.envs import CueRecall, Scripted
from tests.forms import FORMS
from tests.objectives.helpers import NETWORKS, assert_kernel_equals_definition, in_pytorch, shaken
from tests.policy.test_inputs import Masked
from tests.probes import collect, same, weights
from tests.runs.helpers import CARTPOLE

SMALL = {"core": "gru", "num_envs": 3, "rollout_length": 9, "hidden_size": 8, "seed": 0}


def a_batch(agent):
    collect(agent)
    sequences = agent.sequences_with_targets(collect(agent))
    shaken(agent)
    return sequences.columns(torch.randperm(sequences.valid.shape[1])[:40])


def assert_same_update(*agents):
    ours, theirs = (next(agent.updates(1)) for agent in agents)
    assert list(ours) == list(theirs)
    assert ours == pytest.approx(theirs, rel=1e-2, abs=1e-4)
    torch.testing.assert_close(*map(weights, agents), atol=2e-4, rtol=0)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=30)
@given(
    st.sampled_from([CARTPOLE, Masked, "Box action", "MultiDiscrete action"]),
    st.booleans(),
    st.floats(0.05, 0.5),
    st.floats(0, 2),
    st.floats(0, 2),
    NETWORKS,
)
def test_the_kernel_has_autograds_gradient(env, shared, clip, value, entropy, network):
    torch.manual_seed(0)
    env = functools.partial(CueRecall, 2, **FORMS[env]) if env in FORMS else env
    loss = {"clip_range": clip, "value_coef": value, "entropy_coef": entropy}
    agent = recurl.PPO(env, shared_core=shared, **loss, **network)
    sequences = a_batch(agent)
    for batch in sequences, next(sequences.minibatches(2, 1, agent.rng)):
        if batch.valid.any():
            assert_kernel_equals_definition(agent, batch, 1e-4)


class Leaky(recurl.cores.Core):
    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.linear = nn.Linear(input_size, hidden_size)

    def initial_state(self, batch):
        return {"h": torch.zeros(batch, self.linear.out_features)}

    def step(self, x, state):
        h = 0.9 * state["h"] + self.linear(x).tanh()
        return h, {"h": h}


class PredictsReward(recurl.PPO):
    def build(self):
        super().build()
        self.reward_head = nn.Linear(self.network.memory_size, 1)
        self.optimizer.add_param_group({"params": self.reward_head.parameters()})

    def losses(self, batch):
        losses = super().losses(batch)
        error = self.reward_head(losses.unroll.memory).squeeze(-1) - batch.reward
        return losses | {"reward": error.square()}


@pytest.mark.parametrize(
    "make",
    [
        lambda: recurl.PPO(CARTPOLE, **SMALL | {"core": Leaky}),
        lambda: recurl.PPO(CARTPOLE, encoder=nn.Sequential(nn.Linear(2, 5), nn.GELU()), **SMALL),
        lambda: PredictsReward(CARTPOLE, **SMALL),
    ],
    ids=["own core", "own encoder", "added term"],
)
def test_the_kernel_takes_over_behind_what_pytorch_computes(make):
    agent = make()
    assert_kernel_equals_definition(agent, a_batch(agent), 1e-4)


def test_an_added_term_shares_the_unroll():
    agent, calls = PredictsReward(CARTPOLE, epochs=1, minibatches=1, **SMALL), []
    agent.network.core.register_forward_hook(lambda _, given, __: calls.append(len(given[0])))
    agent.learn(1)
    assert [steps for steps in calls if steps > 1] == [9]
    assert agent.backend.endswith("loss: compiled, and PyTorch for reward")


@pytest.mark.parametrize("core", ["gru", "lru"])
@pytest.mark.parametrize("is_learned", [False, True])
@pytest.mark.parametrize("target_kl", [None, 1e-4])
def test_whole_updates_equal_the_definitions(core, is_learned, target_kl):
    given = {"core": core, "target_kl": target_kl, "learn_initial_state": is_learned, "seed": 0}
    classes = recurl.PPO, in_pytorch(recurl.PPO)
    agents = [cls("recurl/PendulumNoVel-v0", num_envs=3, epochs=2, **given) for cls in classes]
    assert_same_update(*agents)
    assert ["loss: compiled" in agent.backend for agent in agents] == [True, False]


def test_an_edited_copy_of_the_file_runs_the_kernel(tmp_path):
    (tmp_path / "mine.py").write_text(inspect.getsource(inspect.getmodule(recurl.PPO)) + "# mine")
    agent = runpy.run_path(tmp_path / "mine.py")["PPO"](CARTPOLE, **SMALL)
    assert agent.learn(1).backend.endswith("loss: compiled")


def doubled_value(self, batch):
    log_prob, entropy, value = recurl.PPO.evaluate_actions(self, batch)
    return log_prob, entropy, 2 * value


def changed_term(self, batch):
    losses = recurl.PPO.losses(self, batch)
    losses["value"] = 3 * losses["value"]
    return losses


def dropped_term(self, batch):
    losses = recurl.PPO.losses(self, batch)
    del losses["value"]
    return losses


def logged_term(self, batch):
    losses = recurl.PPO.losses(self, batch)
    with torch.no_grad():
        self.tracker.add(batch.valid, seen=losses["policy"])
    return losses


def negated_features(self, batch):
    return {name: -x for name, x in recurl.PPO.features(self, batch).items()}


def edited_minibatch(self, batch):
    batch.extras["advantage"].neg_()
    return recurl.PPO.losses(self, batch)


def edited_between_epochs(self, sequences, count, epochs):
    for _ in range(epochs):
        yield from sequences.minibatches(count, 1, self.rng)
        sequences.extras["advantage"].neg_()


def edited_between_minibatches(self, sequences, count, epochs):
    for batch in sequences.minibatches(count, epochs, self.rng):
        yield batch
        sequences.extras["target"].add_(5)
        sequences.inputs["obs"].neg_()


def other_mask(self, losses, valid):
    recurl.PPO.optimize(self, losses, valid & (torch.arange(len(valid)) % 2 == 0)[:, None])


@pytest.mark.parametrize(
    ("name", "method", "differs"),
    [
        ("evaluate_actions", doubled_value, True),
        ("losses", changed_term, True),
        ("losses", dropped_term, True),
        ("losses", logged_term, False),
        ("features", negated_features, True),
        ("optimize", other_mask, True),
        ("losses", edited_minibatch, True),
        ("minibatches_of", edited_between_epochs, True),
        ("minibatches_of", edited_between_minibatches, True),
    ],
)
def test_what_a_subclass_writes_is_what_runs(name, method, differs):
    own = type("Own", (recurl.PPO,), {name: method})
    agents = [cls(CARTPOLE, **SMALL) for cls in (own, in_pytorch(own), recurl.PPO)]
    assert_same_update(*agents[:2])
    ours, plain = weights(agents[0]), weights(agents[2].learn(1))
    assert differs != all(torch.allclose(ours[k], plain[k], atol=2e-4) for k in ours)


@pytest.mark.parametrize("part", ["encoder", "core", "heads.value"])
def test_a_term_may_read_what_a_hook_has_kept(part):
    class Sparse(recurl.PPO):
        def losses(self, batch):
            losses = super().losses(batch)
            size = kept[-1].abs().mean(-1).view(batch.valid.shape)
            assert size.requires_grad
            return losses | {"size": size}

    agent, kept = Sparse(CARTPOLE, **SMALL), []
    agent.network.get_submodule(part).register_forward_hook(
        lambda _, __, result: kept.append(result[0] if part == "core" else result)
    )
    assert next(agent.updates(1))["size_loss"] > 0


def test_two_losses_that_wait_keep_their_own_gradients():
    agents = [cls(CARTPOLE, **SMALL) for cls in (recurl.PPO, in_pytorch(recurl.PPO))]
    for agent in agents:
        torch.manual_seed(0)
        one, other, _ = a_batch(agent).minibatches(3, 1, np.random.default_rng(0))
        losses = agent.losses(one)
        agent.mean_kl(one, losses), agent.mean_kl(other, agent.losses(other))
        agent.optimize(losses, one.valid)
    gradients = ([weight.grad for weight in agent.parameters()] for agent in agents)
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_scores_that_are_read_after_a_step_are_those_from_before_it():
    agent = recurl.PPO(CARTPOLE, **SMALL)
    batch = a_batch(agent)
    expected, unread = tuple(agent.evaluate_actions(batch)), agent.evaluate_actions(batch)
    agent.optimize(agent.losses(batch), batch.valid)
    torch.testing.assert_close(tuple(unread), expected, atol=0, rtol=0)
    assert not torch.equal(agent.evaluate_actions(batch)[2], expected[2])


@pytest.mark.parametrize("cls", [recurl.PPO, in_pytorch(recurl.PPO)])
def test_the_entropy_bonus_follows_its_schedule(cls):
    given = dict(entropy_coef=0.4, entropy_coef_schedule="linear", schedule_steps=10, value_coef=0)
    env = Scripted([1] * 99, rewards=[[0] * 99])
    agent = cls(env, core="gru", rollout_length=2, gamma=0, exploration_bonus=0, seed=0, **given)
    agent.network.heads["value"].requires_grad_(False)[-1].weight.zero_()  # so no advantages
    agent.network.heads["action"][-1].bias.data[0] = 1
    seen = list(agent.updates(10))
    bonuses = [-metrics["entropy_loss"] / metrics["entropy"] for metrics in seen]
    assert bonuses == pytest.approx([0.4, 0.32, 0.24, 0.16, 0.08])
    assert seen[-1]["gradient_norm"] == pytest.approx(seen[0]["gradient_norm"] / 5, rel=0.3)


def test_the_harmonic_schedule_keeps_a_fifth():
    assert [scheduled(10, "harmonic", progress) for progress in (0, 0.25, 1)] == [10, 5, 2]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (
            lambda agent: agent.network.heads["value"].append(nn.Softplus()),
            "Softplus has no kernel",
        ),
        (lambda agent: agent.network.register_forward_hook(lambda *_: None), "Network has a hook"),
        (
            lambda agent: setattr(agent.distribution, "score", lambda x, _: (x[..., 0], x[..., 1])),
            "Categorical has a score of its own",
        ),
    ],
)
def test_a_change_after_training_is_noticed_and_named(change, reason):
    agent = recurl.PPO(CARTPOLE, **SMALL).learn(1)
    assert agent.backend.endswith("loss: compiled")
    change(agent)
    assert agent.learn(1).backend.endswith(f"loss: PyTorch, as {reason}")


def test_frozen_weights_and_hooks_on_weights_are_respected():
    agent, seen = recurl.PPO(CARTPOLE, target_kl=None, epochs=1, minibatches=3, **SMALL), []
    agent.network.core.requires_grad_(False)
    agent.network.heads["value"][0].bias.register_hook(seen.append)
    before = weights(agent.network.core), weights(agent.network.encoder)
    assert agent.learn(1).backend.endswith("loss: compiled")
    assert len(seen) == 3
    assert same(before[0], weights(agent.network.core))
    assert not same(before[1], weights(agent.network.encoder))
