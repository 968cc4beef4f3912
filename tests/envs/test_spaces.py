"""Environments as people have them."""

import functools
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv

import recurl
from recurl import RecurlError
from recurl.networks.encoders import CNN
from tests.envs import CueRecall, Scripted
from tests.forms import FORMS, image
from tests.probes import MODES, collect, real, summing_agent, vector


class Strict(gym.Wrapper):
    def step(self, action):
        assert self.action_space.contains(action), action
        return self.env.step(action)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_trains_saves_and_predicts(form, tmp_path):
    def make():
        return Strict(CueRecall(**FORMS[form]))

    agent = recurl.PPO(make, num_envs=5, rollout_length=7, hidden_size=11, prev_action=True).learn(
        60
    )
    rollout = collect(agent)
    learned = agent.unroll(agent.network, rollout)
    learned["action_parameters"] = learned.pop("action")
    torch.testing.assert_close(learned, rollout.extras, atol=1e-4, rtol=1e-4)

    agent.save(tmp_path)
    loaded, env = recurl.load(tmp_path), make()
    assert (loaded.spaces.observation, loaded.spaces.action) == (
        env.observation_space,
        env.action_space,
    )
    observation, _ = env.reset(seed=0)
    action, state = loaded.predict(observation, deterministic=True)
    torch.testing.assert_close((action, state), agent.predict(observation, deterministic=True))
    assert env.action_space.contains(action)
    has_cnn = any(isinstance(module, CNN) for module in agent.modules())
    assert has_cnn == ("image" in form or "channels" in form)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["tiny", "offset float64", "nested", "reward 1000", "Box action"])
def test_the_defaults_learn_to_recall(form):
    agent = recurl.PPO(functools.partial(CueRecall, **{"delay": 2} | FORMS[form]), seed=0)
    agent.learn(100_000, stop_at_return=FORMS[form].get("reward", 1))
    assert recurl.evaluate(agent, episodes=100).success_rate >= 0.9


@pytest.mark.slow
def test_without_memory_the_cue_is_lost():
    agent = recurl.PPO(functools.partial(CueRecall, 2), core="none", seed=0).learn(10_000)
    assert recurl.evaluate(agent, episodes=200).success_rate < 0.5


def test_rare_cues_stay_apart():
    env = Scripted(*([cue] + [0] * 499 for cue in (1, 2, 3)))
    agent = recurl.A2C(env, rollout_length=1503).learn(1)
    cues = np.float32([[1], [2], [3]])
    features = agent.preprocessor({"obs": torch.from_numpy(cues)}, None)["obs"]
    assert (features.flatten().diff() > 0.9).all()
    exact = agent.preprocessor({"obs": torch.from_numpy(cues).requires_grad_()}, None)["obs"]
    torch.testing.assert_close(features, exact)  # the kernel, and its definition


@pytest.mark.parametrize(("shape", "axis"), [((2, 16, 20), 0), ((16, 20, 2), 2), ((2, 8, 8), 0)])
def test_each_channel_has_its_own_scale(shape, axis):
    scales = np.expand_dims([1, 5000], [other for other in range(3) if other != axis])
    env = CueRecall(
        space=spaces.Box(-np.inf, np.inf, shape),
        draw=lambda c, a, rng: scales * rng.normal(size=shape),
    )
    agent = recurl.A2C(env, rollout_length=200).learn(1)
    features = agent.features(collect(agent))["obs"].movedim(axis + 1, 0)
    assert features.flatten(1).std(1).tolist() == pytest.approx([1, 1], abs=0.1)


@pytest.mark.parametrize("shape", [(1, 42, 64), (84, 84, 1), (9, 17, 2)])
@pytest.mark.parametrize("is_large", [False, True])
def test_the_cnn_sees_every_pixel(shape, is_large):
    pixels = torch.randn(4, *shape, requires_grad=True)
    CNN(shape, is_large=is_large)(pixels).sum().backward()
    assert pixels.grad.abs().sum(0).all()


@pytest.mark.parametrize(
    ("side", "rules", "channels"), [(56, 4, [16, 32]), (56, 3, [32, 64, 64]), (64, 4, [32, 64, 64])]
)
def test_the_cnn_suits_the_image_and_an_older_agent_keeps_its_own(side, rules, channels):
    env = CueRecall(**image((side, side, 3), 0))
    agent = recurl.PPO(env, space_rules=rules, rollout_length=4).learn(1)
    layers = agent.network.encoder.cnns[0].layers
    assert [x.out_channels for x in layers if isinstance(x, torch.nn.Conv2d)] == channels
    assert "network: compiled" in agent.backend


def timed_out(length):
    return Scripted(range(1, length + 1), [5], ending="truncated", final=length)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("bptt_length", [None, 1, 3])
@pytest.mark.parametrize("subprocesses", [False, True])
def test_all_vector_envs_give_the_same_targets(mode, bptt_length, subprocesses):
    makers = [functools.partial(timed_out, length) for length in (1, 2, 4, 9, 30)]
    env = AsyncVectorEnv(makers, autoreset_mode=mode) if subprocesses else vector(mode, *makers)
    agent = summing_agent(
        recurl.PPO, env, rollout_length=7, bptt_length=bptt_length, gamma=0.5, gae_lambda=0
    )
    steps = 0
    for _ in range(3):
        rollout = collect(agent)
        batch = agent.sequences_with_targets(rollout)
        value = agent.unroll(agent.network, batch)["value"][..., 0][batch.valid]
        observation, ended = batch.inputs["obs"][..., 0][batch.valid], batch.truncated[batch.valid]
        is_short = value == 5  # the one-step episode; no sum 1 + ... + n is 5
        assert torch.equal(value[~is_short], (observation * (observation + 1) / 2)[~is_short])
        following = batch.extras["target"][batch.valid].sub(1).mul(2) - value
        assert torch.equal(following[~is_short], (observation + ~ended)[~is_short])
        assert set(following[is_short].tolist()) <= {1, 2, 4, 9}
        assert batch.valid.sum() == rollout.valid.sum()
        steps += batch.valid.sum()
    assert steps == 105 or mode is MODES[0]
    agent.close()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("form", ["nested", "uint16", "MultiDiscrete action"])
def test_structured_spaces_in_vector_envs(mode, form):
    env = vector(mode, *[lambda: Strict(CueRecall(2, **FORMS[form]))] * 3)
    metrics = next(recurl.PPO(env, rollout_length=8).updates(1))
    assert metrics["length"] == 3
    assert 0 <= metrics["success"] <= 1


def test_a_vector_env_that_does_not_copy():
    env = gym.vector.SyncVectorEnv([lambda: Scripted([1, 2, 3, 4])], copy=False)
    rollout = collect(summing_agent(recurl.PPO, env, rollout_length=3))
    assert real(rollout.inputs["obs"], rollout) == [[1, 2, 3]]


def test_a_natively_vectorised_env_sets_num_envs():
    agent = recurl.PPO(gym.make_vec("CartPole-v1", 3), rollout_length=4).learn(1)
    assert (agent.settings.num_envs, agent.steps) == (3, 12)


@pytest.mark.parametrize("name", ["Mine-v0", "Mine"])
def test_a_users_module_is_imported(name, tmp_path, monkeypatch):
    (tmp_path / "my_envs.py").write_text(
        "import gymnasium\nfrom tests.envs import CueRecall as Mine\n"
        "gymnasium.register('Mine-v0', Mine)"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    agent = recurl.PPO(f"my_envs:{name}", env_kwargs={"delay": 1}, rollout_length=4)
    del sys.modules["my_envs"], gym.registry["Mine-v0"]
    assert next(agent.updates(1))["length"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "env"),
    [
        ("popgym", "popgym-AutoencodeEasy-v0"),
        ("popgym", "popgym-BattleshipEasy-v0"),
        ("ale_py", "ALE/Pong-v5"),
    ],
)
def test_installed_suites_just_work(package, env):
    pytest.importorskip(package)
    assert recurl.PPO(env, num_envs=1, rollout_length=4, epochs=1).learn(1).steps == 4


@pytest.mark.slow
def test_ales_own_vector_env_with_same_step_resets():
    vector_env = pytest.importorskip("ale_py.vector_env")
    env = vector_env.AtariVectorEnv(
        "pong", 2, autoreset_mode=MODES[1], max_num_frames_per_episode=60, num_threads=1
    )
    rollout = collect(recurl.PPO(env, rollout_length=20))
    assert rollout.valid.sum() == 40
    assert rollout.truncated.any()


class Faulty(CueRecall):
    """The third env made gives a bad answer at its fourth step."""

    made = 0

    def __init__(self, position, value, **form):
        super().__init__(**form)
        self.position, self.value, self.index = position, value, Faulty.made
        Faulty.made += 1

    def step(self, action):
        answer = list(super().step(action))
        if (self.index, self.time) == (2, 4):
            answer[self.position] = self.value
        return tuple(answer)


@pytest.mark.parametrize(
    ("position", "value", "form", "complaint"),
    [
        (0, np.full(6, np.nan, np.float32), {}, "the observation is NaN"),
        (0, np.full(6, np.inf), {}, "the observation is inf"),
        (0, np.zeros(1), {}, r"obs must have shape \(6,\), not \(1,\)"),
        (0, np.full(4, 0.5), FORMS["uint8"], "obs holds 0.5, but its space has dtype uint8"),
        (0, np.full(4, np.nan), FORMS["uint8"], "obs holds NaN"),
        (0, None, {}, "obs must be numbers"),
        (0, 99, FORMS["Discrete"], "obs holds 99, outside Discrete"),
        (0, {}, FORMS["nested"], r"The observation has no obs\['a'\]"),
        (1, np.nan, {}, "the reward is NaN"),
        (1, [1, 2], {}, "the reward must be one number"),
    ],
)
def test_a_bad_answer_names_the_env_and_step(position, value, form, complaint):
    Faulty.made = 0
    agent = recurl.PPO(lambda: Faulty(position, value, **form), num_envs=4)
    with pytest.raises(RecurlError, match=f"Env 2, step 4: {complaint}"):
        agent.learn(100)
    assert all(parameter.isfinite().all() for parameter in agent.parameters())


@pytest.mark.parametrize(
    ("form", "complaint"),
    [
        ({"space": spaces.Text(5)}, "Text.* is not supported"),
        ({"space": spaces.Dict(a=spaces.Sequence(spaces.Discrete(2)))}, r"obs\['a'\]"),
        ({"actions": spaces.Tuple([spaces.Text(2)])}, r"action\[0\].* is not supported"),
        ({"actions": spaces.Box(0, 1, (0,))}, "is empty"),
    ],
)
def test_unsupported_spaces(form, complaint):
    with pytest.raises(RecurlError, match=complaint):
        recurl.PPO(CueRecall(**form))
