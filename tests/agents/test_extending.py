"""Copies, subclasses, hooks and changed settings do what people expect."""

import dataclasses
import importlib
import json
import runpy

import pytest
import torch
from torch import nn

import recurl
from recurl import RecurlError, algorithms
from recurl.agents.optim import Adam
from recurl.cores.build import BUILT_IN
from tests.envs import CueRecall
from tests.probes import batches_of, collect, same, weights
from tests.runs.helpers import ALGORITHMS, CARTPOLE, env_for, run, small, train

CORES = [name for name in BUILT_IN if name != "none"]


def rates(agent):
    optimizers = {k: v for k, v in vars(agent).items() if hasattr(v, "param_groups")}
    return {name: optimizer.param_groups[0]["lr"] for name, optimizer in optimizers.items()}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_copy_of_an_algorithms_file_has_its_presets(name):
    ours = algorithms.by_name(name)
    copy = runpy.run_path(importlib.import_module(ours.__module__).__file__)[ours.__name__]
    assert copy(env_for(name), seed=0).settings == ours(env_for(name), seed=0).settings


def test_the_kl_stop_works_under_a_loss_of_ones_own():
    class Plain(recurl.PPO):
        def losses(self, batch):
            return {"policy": -batch.extras["advantage"] * self.evaluate_actions(batch)[0]}

    def passes(target_kl):
        settings = small(learning_rate=0.1, epochs=4, target_kl=target_kl)
        return len(batches_of(Plain(CueRecall, **settings)))

    assert passes(1e-6) == 2
    assert passes(100) == 8


@pytest.mark.parametrize("name", ALGORITHMS)
def test_extras_that_a_subclass_adds_reach_its_loss(name):
    class Labelled(algorithms.by_name(name)):
        def update(self, rollout):
            super().update(rollout.with_extras(**rollout.extras, label=rollout.inputs["obs"] + 1))

    batch = batches_of(Labelled(env_for(name), **small(name)), 4)[-1]
    assert torch.equal(batch.extras["label"], batch.inputs["obs"] + 1)


def test_a_rollout_has_the_logits_under_both_keys():
    extras = collect(recurl.PPO(CueRecall, **small())).extras
    assert extras["action_parameters"].shape == (8, 3, 3)
    assert "action" not in extras


@pytest.mark.parametrize("keeps_extras", [True, False])
def test_priorities_are_the_td_errors_under_any_loss(keeps_extras):
    class Scaled(recurl.R2D2):
        def losses(self, batch):
            losses = super().losses(batch)
            return (losses if keeps_extras else {}) | {"q": 100 * losses["q"].sqrt().clamp(min=1)}

    settings = small("r2d2", learning_rate=0, bptt_length=4, train_every=2)
    agents = [cls(CARTPOLE, **settings) for cls in (recurl.R2D2, Scaled)]
    agents[1].optimize = lambda *_: None
    masses = [agent.learn(100).replay.state_dict()["mass"] for agent in agents]
    assert len(masses[0].unique()) > 3
    torch.testing.assert_close(*masses)


@pytest.mark.parametrize("core", [*CORES, "none"])
def test_a_hook_on_the_core_changes_acting_and_learning_alike(core):
    agent = recurl.PPO(CueRecall, core=core, **small(head_sizes=()))
    agent.network.core.register_forward_hook(lambda _, __, result: (0 * result[0], result[1]))
    rollout = collect(agent)
    assert not rollout.extras["value"].any()
    assert not agent.unroll(agent.network, rollout)["value"].any()


@pytest.mark.parametrize("name", CORES)
def test_torch_func_works_on_a_core(name):
    core, x, first = BUILT_IN[name](4, 8), torch.randn(2, 6, 3, 4), torch.rand(6, 3) < 0.3

    def loss(x):
        return core.unroll(x, core.initial_state(3), first)[0][..., 0].sum()

    expected = [torch.autograd.grad(loss(one), one)[0] for one in x.requires_grad_()]
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(loss))(x), torch.stack(expected))


def test_a_head_that_no_loss_reads_gets_no_gradient_and_may_step_first():
    agent = recurl.PPO(CueRecall, **small())
    outputs, heads = agent.unroll(agent.network, collect(agent)), agent.network.heads
    outputs["action"].sum().backward(retain_graph=True)
    assert [p.grad is None for p in (heads["action"][0].bias, heads["value"][0].bias)] == [0, 1]
    torch.optim.SGD(heads["action"].parameters(), 0.1).step()
    outputs["value"].sum().backward()
    assert heads["value"][-1].bias.grad.item() == outputs["value"].numel()


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("ppo", {"learning_rate": 0.5}, {"optimizer": 0.5}),
        ("hybriddqn", {"learning_rate": 0.5}, {"optimizer": 0.5, "model_optimizer": 0.25}),
        ("hybriddqn", {"model_learning_rate": 0.5}, {"optimizer": 0.25, "model_optimizer": 0.5}),
        (
            "sac",
            {"learning_rate": 0.5},
            {"optimizer": 0.5, "critic_optimizer": 0.5, "temperature_optimizer": 0.25},
        ),
    ],
)
@pytest.mark.parametrize("is_live", [True, False])
def test_a_new_rate_reaches_its_own_optimisers(name, given, expected, is_live, tmp_path):
    fields = vars(algorithms.by_name(name).settings_class())
    settings = small(name, learning_rate_schedule="constant")
    settings |= {field: 0.25 for field in fields if field.endswith("learning_rate")}
    agent = algorithms.by_name(name)(env_for(name), **settings).learn(60)
    agent.save(tmp_path)
    if is_live:
        agent.settings = dataclasses.replace(agent.settings, **given)
    else:
        agent = recurl.load(tmp_path, env=env_for(name), **given)
    assert rates(agent.learn(60)) == expected


def test_an_edited_rate_holds_is_saved_and_gives_way_to_a_setting(tmp_path):
    agent = recurl.PPO(CueRecall, **small(learning_rate=0.01)).learn(50)
    agent.optimizer.param_groups[0]["lr"] = 0.0
    before = weights(agent.network)
    agent.learn(50).save(tmp_path)
    assert same(before, weights(recurl.load(tmp_path, env=CueRecall).learn(1).network))
    assert rates(recurl.load(tmp_path, env=CueRecall, learning_rate=0.01).learn(1)) == {
        "optimizer": 0.01
    }


def test_settings_that_cannot_change_are_refused(tmp_path):
    agent = recurl.DRQN(CARTPOLE, **small("drqn"))
    agent.save(tmp_path)
    with pytest.raises(RecurlError, match="hidden_size cannot change in a saved agent"):
        recurl.load(tmp_path, hidden_size=9)
    with pytest.raises(RecurlError, match="do not fit these trial_episodes"):
        recurl.load(tmp_path, trial_episodes=2)
    with pytest.raises(RecurlError, match="Did you mean 'learning_rate'"):
        recurl.load(tmp_path, lr=1)
    with pytest.raises(RecurlError, match="Pass buffer_size to recurl"):
        agent.settings = dataclasses.replace(agent.settings, buffer_size=5)
    with pytest.raises(RecurlError, match="gamma is a setting"):
        agent.gamma = 0.5
    loaded = recurl.load(tmp_path, hidden_size=8, core="gru", gamma=0.5, buffer_size=600)
    assert (loaded.reward_scale.gamma, loaded.replay.ring.rows) == (0.5, 201)


def test_an_algorithm_may_name_an_attribute_like_a_setting():
    class Own(recurl.PPO):
        def build(self):
            super().build()
            self.gamma = 0.5

    agent = Own(CueRecall, **small())
    agent.gamma = 0.25
    assert (agent.gamma, agent.settings.gamma) == (0.25, 0.99)


def test_a_run_applies_and_records_a_change(tmp_path, capsys):
    train(tmp_path, algorithm="drqn")
    before = recurl.load(tmp_path)
    assert run("resume", tmp_path, "--learning-rate", 0) == 2
    assert run("resume", tmp_path, "--steps", 300, "--burn-in", 1) == 2
    assert "raise its steps" in capsys.readouterr().err
    assert run("resume", tmp_path, "--steps", 300, "--learning-rate", 0) == 0
    after = recurl.resume(tmp_path, steps=400, gamma=0.5)
    assert after.steps >= 400
    assert same(weights(before.network), weights(after.network))
    first, second = json.loads((tmp_path / "changes.json").read_text())
    assert first == {"steps": before.steps, "setting": "learning_rate", "from": 0.003, "to": 0}
    assert (second["setting"], second["to"]) == ("gamma", 0.5)
    assert json.loads((tmp_path / "config.json").read_text())["gamma"] == 0.5


def test_adam_takes_betas_and_refuses_what_it_lacks():
    ours, theirs = (nn.Parameter(torch.arange(5.0)) for _ in range(2))
    optimizer = Adam([nn.Parameter(torch.ones(1))], 0.1)
    optimizer.add_param_group({"params": ours, "betas": (0.5, 0.6), "name": "mine"})
    for weight, own in (
        (ours, optimizer),
        (theirs, torch.optim.Adam([theirs], 0.1, (0.5, 0.6), 1e-5)),
    ):
        for _ in range(3):
            weight.grad = weight.detach().cos()
            own.step()
    torch.testing.assert_close(ours, theirs)
    with pytest.raises(RecurlError, match="twice"):
        optimizer.add_param_group({"params": [ours]})
    optimizer.param_groups[1]["weight_decay"] = 0.1
    with pytest.raises(RecurlError, match="no option 'weight_decay'"):
        optimizer.step()
