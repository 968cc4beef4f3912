"""The oracle is the model's own policy, behind its own VecNormalize."""

import copy
import functools
import subprocess
import sys
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from torch import nn

import recurl
from recurl import RecurlError
from recurl.sb3 import convert
from tests.sb3.helpers import FORCES, IMAGE, MIXED, VECTOR, Extractor, Noise, noise, small

CASES = {
    "defaults": dict(network=dict(net_arch=None)),
    "shared": dict(
        spaces=[Box(-1, 1, (2, 2)), FORCES],
        normalize=dict(clip_obs=7.0, epsilon=0.01),
        network=dict(shared_lstm=True, enable_critic_lstm=False, activation_fn=nn.ReLU),
    ),
    "no critic LSTM": dict(
        spaces=[Discrete(4), MultiBinary(3)],
        network=dict(enable_critic_lstm=False, net_arch=dict(pi=[], vf=[4, 5])),
    ),
    "layers": dict(
        spaces=[VECTOR, MultiDiscrete([2, 3])],
        network=dict(n_lstm_layers=2, lstm_kwargs=dict(bias=False), activation_fn=nn.GELU),
    ),
    "images": dict(
        spaces=[IMAGE, FORCES],
        policy="CnnLstmPolicy",
        network=dict(features_extractor_kwargs=dict(features_dim=8)),
    ),
    "dict": dict(
        spaces=[MIXED, FORCES],
        normalize=dict(norm_obs_keys=["position"]),
        network=dict(features_extractor_kwargs=dict(cnn_output_dim=8)),
    ),
    "a key named action_mask": dict(spaces=[Dict(action_mask=MultiBinary(3), x=VECTOR)]),
    "own extractors": dict(
        network=dict(features_extractor_class=Extractor, share_features_extractor=False)
    ),
    "squashed": dict(spaces=[VECTOR, FORCES], use_sde=True, network=dict(squash_output=True)),
}


def model_with(spaces=(), normalize=None, **options):
    """Its statistics come from a few steps, and its weights are far from their initial ones."""
    env = noise(*spaces) if normalize is None else VecNormalize(noise(*spaces), **normalize)
    env.seed(0)
    env.reset()
    for _ in range(10):
        env.step(np.array([env.action_space.sample() for _ in range(3)]))
    model = small(RecurrentPPO, env, **options)
    with torch.no_grad():
        for weight in model.policy.parameters():
            weight += torch.randn_like(weight) / weight[0].numel() ** 0.5 * (weight.ndim - 0.8)
    return model


def assert_same_actions(model, agent, spaces=()):
    env, normalizer = noise(*spaces), model.get_vec_normalize_env()
    env.seed(1)
    raw, starts, theirs, ours, seen = env.reset(), np.ones(3, bool), None, None, set()
    for step in range(25):
        if normalizer and not isinstance(raw, dict):
            raw = raw * (1 + step / 3)  # far beyond the statistics, and at last beyond the clip
        observation = normalizer.normalize_obs(raw) if normalizer else raw
        expected, theirs = model.predict(observation, theirs, starts, deterministic=True)
        action, ours = agent.predict(raw, ours, starts, deterministic=True)
        np.testing.assert_allclose(action, expected, atol=1e-4)
        seen.add(expected.tobytes())
        raw, _, starts, _ = env.step(action)
    assert len(seen) > 1


@pytest.mark.parametrize("case", CASES)
def test_the_agent_acts_as_the_model_does_and_trains_on(case, tmp_path):
    model, spaces = model_with(**CASES[case]), CASES[case].get("spaces", ())
    agent = convert(model)
    agent.save(tmp_path)
    own = dict(encoder=Extractor(VECTOR)) if case == "own extractors" else {}
    assert_same_actions(model, recurl.load(tmp_path, **own), spaces)

    before = copy.deepcopy((model.policy.state_dict(), agent.network.state_dict()))
    assert next(agent.updates(1))["kl"] < 0.1
    torch.testing.assert_close(model.policy.state_dict(), before[0], rtol=0, atol=0)
    kept = [k for k, v in agent.network.named_parameters() if torch.equal(v, before[1][k])]
    assert len(kept) == (8 if case == "layers" else 0)  # the biases that its LSTMs lack


@pytest.mark.parametrize(
    "network", [{}, dict(enable_critic_lstm=False), CASES["shared"]["network"]]
)
def test_values_in_the_envs_units_and_the_spread_of_actions_carry_over(network):
    model = model_with([VECTOR, FORCES], {}, network=network)
    agent, normalizer, raw = convert(model), model.get_env(), noise().reset()
    state = (torch.zeros(1, 3, 10),) * 2
    observation = torch.from_numpy(normalizer.normalize_obs(raw))
    value = model.policy.predict_values(observation, state, torch.ones(3)).detach().numpy()
    policy = agent.policy()
    outputs, _ = policy.read({"obs": raw}, policy.initial_state(3), np.ones(3, bool))
    found = outputs["value"] * agent.reward_scale.moments.size()
    np.testing.assert_allclose(found, normalizer.unnormalize_reward(value), atol=1e-4)
    std = agent.distribution.log_std.exp() * torch.tensor([1.5, 2.5])
    torch.testing.assert_close(std, model.policy.log_std.exp())


@pytest.mark.slow
def test_it_is_audited_exported_run_and_loaded_without_stable_baselines3(tmp_path):
    agent = convert(model_with(normalize={}))
    assert recurl.audit(agent, updates=2, episodes=2, seconds=600).verdict == "clean"
    recurl.export(agent, tmp_path / "agent.onnx")  # which compares the file with the agent
    recurl.train(agent, tmp_path / "run", steps=60)
    program = (
        "import sys, recurl; sys.modules['stable_baselines3'] = sys.modules['sb3_contrib'] = None;"
        "recurl.load(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "run"], check=True)


def test_a_loaded_model_gets_its_statistics_from_the_env_or_is_refused(tmp_path):
    model = model_with(normalize={}).learn(60)
    model.save(tmp_path / "model.zip")
    loaded = RecurrentPPO.load(tmp_path / "model.zip")
    assert_same_actions(model, convert(loaded, model.get_env()))
    assert_same_actions(model, convert(model, VecNormalize(noise())))  # not that one's
    for env in None, Noise, VecNormalize(noise()):
        with pytest.raises(RecurlError, match=r"VecNormalize\.load"):
            convert(loaded, env)
    assert convert(loaded, VecNormalize(noise(), norm_obs=False)).learn(1).steps > 60


def normalized_pendulum(*outer):
    """As in CleanRL's scripts."""
    env = gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1"))
    env = gym.wrappers.TransformObservation(env, lambda x: np.clip(x, -1.5, 1.5), None)
    env = gym.wrappers.NormalizeReward(env)
    for wrapper in outer:
        env = wrapper(env)
    return env


def trained_on(env):
    return small(RecurrentPPO, env).learn(60)


def test_gymnasiums_statistics_become_the_agents_and_stay_the_models(tmp_path):
    model = trained_on(DummyVecEnv([normalized_pendulum] * 3))
    before = copy.deepcopy(model.get_env().get_attr("obs_rms"))
    means = np.array([running.mean for running in before])
    squares = np.array([running.var for running in before]) + means**2
    mean, deviation = means.mean(0), np.sqrt(squares.mean(0) - means.mean(0) ** 2)
    raw = np.random.default_rng(0).normal(mean, 2 * deviation, (50, 3)).astype(np.float32)
    expected = model.predict(((raw - mean) / deviation).clip(-1.5, 1.5), deterministic=True)[0]
    assert expected.std() > 1e-4

    for env in None, "Pendulum-v1", normalized_pendulum:
        agent = convert(model, env)
        np.testing.assert_allclose(agent.predict(raw, deterministic=True)[0], expected, atol=1e-6)
        assert agent.settings.normalize_rewards
        for episode in recurl.record(agent.learn(1), "Pendulum-v1" if env is None else None, 1):
            circle = np.square(episode["observations"][:, :2]).sum(1)
            np.testing.assert_allclose(circle, 1, atol=1e-5)
    after = model.get_env().get_attr("obs_rms")
    assert [running.count for running in after] == [running.count for running in before]
    assert abs(model.get_env().reset()).max() <= 1.5

    model.save(tmp_path / "model.zip")
    loaded = RecurrentPPO.load(tmp_path / "model.zip")
    for env in "Pendulum-v1", normalized_pendulum:
        with pytest.raises(RecurlError, match="holds no statistics"):
            convert(loaded, env)
    agent = convert(loaded, model.get_env())
    assert agent.predict(raw, deterministic=True)[0] == pytest.approx(expected, abs=1e-3)


def test_what_changes_normalised_observations_is_refused():
    stacked = functools.partial(gym.wrappers.FrameStackObservation, stack_size=2)
    for env in (
        DummyVecEnv([lambda: normalized_pendulum(stacked)]),
        VecFrameStack(DummyVecEnv([normalized_pendulum]), 2),
    ):
        with pytest.raises(RecurlError, match=r"FrameStack.* outside NormalizeObservation"):
            convert(small(RecurrentPPO, env))


@pytest.mark.parametrize("case", ["shared", "no critic LSTM", "layers"])
def test_frozen_weights_stay_frozen_through_save_and_load(case, tmp_path):
    model = model_with(**copy.deepcopy(CASES[case]))
    policy, spaces = model.policy, CASES[case]["spaces"]
    policy.lstm_actor.requires_grad_(False)
    policy.value_net.bias.requires_grad_(False)
    left_out = policy.action_net.weight  # of the optimiser
    policy.optimizer = torch.optim.Adam(w for w in policy.parameters() if w is not left_out)
    convert(model).save(tmp_path)
    agent = recurl.load(tmp_path, env=noise(*spaces))
    before = copy.deepcopy(dict(agent.named_parameters()))
    after = dict(agent.learn(1).named_parameters())
    kept = {name for name in before if torch.equal(before[name], after[name])}

    actor = "network." if case == "shared" else "network.actor."
    critic = "network." if case == "shared" else "network.critic."
    heads = [[n for n in before if f"heads.{head}." in n] for head in ("action", "value")]
    expected = {name for name in before if name.startswith(f"{actor}core.")}
    expected |= {heads[0][-2], heads[1][-1]}
    if case == "layers":  # its LSTMs have no biases
        expected |= {name for name in before if name.startswith(f"{critic}core.rnn.bias")}
    assert kept == expected


def test_settings_carry_over_and_what_is_lost_is_named(caplog):
    options = dict(learning_rate=lambda left: left / 100, clip_range=lambda left: 0.1 + left / 10)
    settings = convert(model_with(clip_range_vf=0.2, gamma=0.9, **options), epochs=7).settings
    assert (settings.learning_rate, settings.learning_rate_schedule) == (0.01, "linear")
    assert (settings.gamma, settings.minibatches, settings.epochs) == (0.9, 2, 7)
    assert "clip_range_vf; the schedule of clip_range" in caplog.text


def test_what_would_change_the_actions_is_refused_by_name():
    with pytest.raises(RecurlError, match="PReLU"):
        convert(model_with(network=dict(activation_fn=nn.PReLU)))
    with pytest.raises(RecurlError, match="VecFrameStack outside"):
        convert(small(RecurrentPPO, VecFrameStack(VecNormalize(noise()), 2)))
    with pytest.raises(RecurlError, match="hidden_size"):
        convert(model_with(), hidden_size=3)
    with pytest.raises(RecurlError, match="this env has"):
        convert(model_with(), "CartPole-v1")
    with pytest.raises(RecurlError, match=r"RecurrentPPO\.load"):
        convert("model.zip")


def test_a_model_teaches_behind_its_normaliser_and_is_no_warm_start():
    env = VecNormalize(DummyVecEnv([lambda: gym.make("Pendulum-v1")]))
    env.obs_rms.mean += 5
    model = RecurrentPPO("MlpLstmPolicy", env, policy_kwargs=dict(lstm_hidden_size=8), seed=0)
    with mock.patch.object(model.policy, "predict", wraps=model.policy.predict) as predict:
        recurl.BC("Pendulum-v1", teacher=model, num_envs=1, rollout_length=4).learn(1)
    cosine, sine, _ = predict.call_args.args[0] + 5
    assert cosine**2 + sine**2 == pytest.approx(1, abs=1e-4)
    with pytest.raises(RecurlError, match="Call its own learn"):
        recurl.PPO("Pendulum-v1", warm_start=convert(model))
