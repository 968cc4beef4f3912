"""Settings that adapt, that do not apply, or that name the user's code."""

import dataclasses
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import recurl
from recurl import RecurlError, cli
from recurl.cores import Transformer
from recurl.envs.leaves import codes
from tests.envs import CueRecall, Scripted
from tests.probes import MODES, batches_of, collect, vector


@pytest.mark.parametrize(
    ("algorithm", "given", "sizes"),
    [
        (recurl.PPO, {}, (64, None)),
        (recurl.PPO, {"num_envs": 1}, (1024, 64)),
        (recurl.PPO, {"num_envs": 1, "core": "gru"}, (512, 64)),
        (recurl.PPO, {"num_envs": 3}, (704, 64)),
        (recurl.PPO, {"num_envs": 24}, (64, None)),
        (recurl.PPO, {"num_envs": 4, "bptt_length": 128}, (512, 128)),
        (recurl.PPO, {"num_envs": 1, "rollout_length": 300}, (300, None)),
        (recurl.A2C, {"num_envs": 2}, (256, 32)),
        (recurl.REINFORCE, {"num_envs": 1}, (256, 1024)),
        (recurl.DRQN, {"num_envs": 1}, (16, 64)),
    ],
)
def test_unset_sizes_suit_the_number_of_envs(algorithm, given, sizes):
    settings = algorithm(CueRecall, **given).settings
    assert (settings.rollout_length, settings.bptt_length) == sizes


@pytest.mark.parametrize(
    ("algorithm", "given", "found"),
    [
        (recurl.DRQN, {}, ("muon", 128, 0.8)),
        (recurl.DRQN, {"core": "none"}, ("adam", 1, None)),
        (recurl.R2D2, {"core": "lstm"}, ("adam", 3, None)),
        (recurl.R2D2, {"trace_lambda": None}, ("muon", 3, None)),
        (recurl.DRQN, {"core": "gru", "trace_lambda": 0.9}, ("adam", 128, 0.9)),
        (recurl.R2D2, {"n_step": 5}, ("muon", 5, None)),
        (recurl.R2D2, {"n_step": 5, "trace_lambda": 0.5}, ("muon", 5, 0.5)),
    ],
)
def test_the_q_learners_defaults_give_way(algorithm, given, found):
    agent = algorithm(CueRecall, **given)
    assert (agent.settings.optimizer, agent.settings.n_step, agent.settings.trace_lambda) == found
    agent.settings = dataclasses.replace(agent.settings, n_step=2)
    assert agent.settings.trace_lambda is None


def test_a_subclass_keeps_the_defaults_that_it_declares():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Own(recurl.DRQN.settings_class):
        core: str = "lstm"
        batch_size: int = 8  # as DRQN's, which would give way to that core
        optimizer: str = "rmsprop"

    settings = type("Mine", (recurl.DRQN,), {"settings_class": Own})(CueRecall).settings
    assert (settings.batch_size, settings.optimizer, settings.n_step) == (8, "rmsprop", 1)


def test_one_env_gives_minibatches_of_several_sequences(tmp_path):
    recurl.PPO(CueRecall, hidden_size=4).save(tmp_path)
    for agent in recurl.PPO(CueRecall(), hidden_size=4), recurl.load(tmp_path, env=CueRecall()):
        assert [tuple(batch.valid.shape) for batch in batches_of(agent)] == [(64, 4)] * 8


def test_a_vector_env_that_is_also_an_env_may_be_given_its_num_envs():
    class Pool(gym.vector.SyncVectorEnv, gym.Env):  # as EnvPool's are
        pass

    assert recurl.PPO(Pool([CueRecall] * 3), num_envs=3, rollout_length=4).learn(1).steps == 12


@pytest.mark.parametrize(
    ("rewards", "settings", "advice"),
    [
        ([0] * 19 + [1], {}, "raise rollout_length above"),
        ([0] + [-0.1] * 19, {"bptt_length": 4}, "raise rollout_length and bptt_length above"),
        ([0.01, -0.01] * 9 + [0, 5], {"rollout_length": 40, "bptt_length": 8}, "raise bptt_length"),
        ([0] * 19 + [1], {"rollout_length": 21}, None),
        ([0] * 19 + [1], {"core": "none"}, None),
        ([1] * 20, {}, None),
        (-np.arange(20.0), {}, None),
    ],
)
def test_rewards_beyond_the_gradients_reach_get_one_warning(rewards, settings, advice, caplog):
    env = vector(MODES[0], *[lambda: Scripted([0] * 20, rewards=[list(rewards)])] * 4)
    recurl.A2C(env, hidden_size=4, **{"rollout_length": 8} | settings).learn(200)
    assert caplog.text.count("Episodes last about 20 steps") == (advice is not None)
    assert (advice or "") in caplog.text


@pytest.mark.parametrize("algorithm", [recurl.PPO, recurl.R2D2, recurl.HybridDQN, recurl.SAC])
def test_the_activation_is_in_every_dense_stack(algorithm):
    env = "Pendulum-v1" if algorithm is recurl.SAC else "CartPole-v1"
    kinds = {type(module) for module in algorithm(env, activation="ELU").modules()}
    assert nn.ELU in kinds
    assert nn.ReLU not in kinds


@pytest.mark.parametrize("activation", ["tanh", "gelu"])
def test_the_activation_is_computed_and_saved(activation, backend, tmp_path):
    raw = {"core": "none", "normalize_observations": False, "rollout_length": 3}
    recurl.PPO(CueRecall, activation=activation, **raw).save(tmp_path)
    agent, function = recurl.load(tmp_path, env=CueRecall), getattr(torch.nn.functional, activation)
    rollout, network = collect(agent), agent.network
    hidden = function(network.encoder.mlp[0](rollout.inputs["obs"]))
    value = network.heads["value"][2](function(network.heads["value"][0](hidden)))
    torch.testing.assert_close(rollout.extras["value"], value, atol=1e-5, rtol=1e-4)
    with pytest.raises(RecurlError, match="activation cannot change"):
        recurl.load(tmp_path, activation="relu")


@pytest.mark.parametrize("heads", [1, 3, 12])
def test_the_number_of_heads(heads):
    recurl.check_core(Transformer(3, 12, window=4, heads=heads))
    agent = recurl.PPO(CueRecall, core="transformer", hidden_size=12, attention_heads=heads)
    assert {
        module.heads for module in agent.network.core.modules() if hasattr(module, "heads")
    } == {heads}
    with pytest.raises(RecurlError, match="5 attention heads do not divide hidden_size, 12"):
        recurl.PPO(CueRecall, core="transformer", hidden_size=12, attention_heads=5)


@pytest.mark.parametrize(
    ("core", "name", "warns"),
    [
        ("gru", "attention_window", True),
        ("lru", "attention_heads", True),
        ("delta", "attention_heads", False),
        ("delta", "attention_window", True),
        ("none", "num_layers", True),
        ("transformer", "attention_window", False),
        ("gru", "num_layers", False),
    ],
)
def test_a_setting_that_the_core_does_not_read(core, name, warns, caplog):
    recurl.PPO(CueRecall, core=core, **{name: 2})
    assert caplog.messages == [f"{name} has no effect with core={core!r}."] * warns


def test_a_core_by_name_is_never_imported_for_a_file(tmp_path, monkeypatch, capsys):
    (tmp_path / "My_cores.py").write_text(
        "from os import system\nfrom recurl.cores import GRU\nclass Mine(GRU):\n    pass\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    train = ["train", "CartPole-v1", "--steps", "1", "--rollout-length", "2", "--out"]
    assert cli.main([*train, "run", "--core", "My_cores:Mine"]) == 0
    del sys.modules["My_cores"]
    for command in ["eval", "run"], ["resume", "run"], [*train, "again", "--config", "run"]:
        assert cli.main(command) == 2
        assert "--allow-import My_cores" in capsys.readouterr().err
    assert "My_cores" not in sys.modules
    assert type(recurl.load("run", core="My_cores:Mine").network.core).__name__ == "Mine"
    assert cli.main(["eval", "run", "--episodes", "1", "--allow-import", "My_cores"]) == 0
    with pytest.raises(RecurlError, match="Unknown core 'system'"):
        recurl.PPO(CueRecall, core="My_cores:system")
    del sys.modules["My_cores"]


@pytest.mark.parametrize(
    ("algorithm", "given", "hint"),
    [
        (recurl.DRQN, {"n_timesteps": 5}, "steps to learn"),
        (recurl.DRQN, {"n_epochs": 5}, "epochs, does not apply"),
        (recurl.PPO, {"normalize": True}, "normalize_observations and normalize_rewards"),
        (recurl.PPO, {"learning_rate": "lin_3e-4"}, "learning_rate_schedule"),
    ],
)
def test_hints_for_other_libraries_settings(algorithm, given, hint):
    with pytest.raises(RecurlError, match=hint):
        algorithm(CueRecall, **given)


def test_export_refuses_the_suffix_of_another_format(tmp_path):
    with pytest.raises(RecurlError, match=r"writes ONNX, not \.pt"):
        recurl.export(recurl.PPO(CueRecall), tmp_path / "policy.PT")
    assert not any(tmp_path.iterdir())


def test_codes_are_64_bit_whatever_the_default_integer(monkeypatch):
    full = np.full  # as with NumPy 1 on Windows
    monkeypatch.setattr(np, "full", lambda shape, value, dtype=np.int32: full(shape, value, dtype))
    assert {part.dtype.name for part in codes(gym.spaces.MultiBinary(3))} == {"int64"}


def test_a_setting_that_is_overruled_gets_a_warning(caplog):
    recurl.PPO(gym.make_vec("CartPole-v1", 2), num_envs=8, critic_core="none", shared_core=True)
    recurl.PPO("CartPole-v1", warm_start=recurl.PPO("CartPole-v1", core="gru"), preset="memory")
    for words in "a batch of 2", "shared_core has no effect", "not of the preset":
        assert caplog.text.count(words) == 1


@pytest.mark.parametrize(
    ("env", "given", "share"),
    [
        ("CartPole-v1", {}, 0.1),
        ("CartPole-v1", {"gae_lambda": 0.8}, 0),
        ("CartPole-v1", {"gae_lambda": 0.8, "monte_carlo_weight": 0.3}, 0.3),
        ("CartPole-v1", {"preset": "memory"}, 0.1),
        ("CartPole-v1", {"preset": "memory", "gae_lambda": 0.9}, 0),
        ("recurl/CartPoleNoVel-v0", {}, 0),  # its preset names a lambda
    ],
)
def test_a_chosen_lambda_means_plain_gae(env, given, share, tmp_path):
    recurl.PPO(env, **given).save(tmp_path)
    assert recurl.load(tmp_path).settings.monte_carlo_weight == share


def test_a_class_in_place_of_a_name_is_told_the_names():
    with pytest.raises(recurl.RecurlError, match="one of the names adam, muon"):
        recurl.PPO("CartPole-v1", optimizer=dict)
