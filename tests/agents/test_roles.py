"""`actor_inputs`, `critic_inputs` and `critic_core`."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import recurl
from recurl.auditing.compiled import check_compiled
from recurl.cores import GRU, Memoryless
from tests.runs.helpers import register, run, small

SHAPES = {"a_secret": 3, "sensor": 2, "spare": 1, "touch": 19}
ROLES = {"actor_inputs": ("sensor", "touch"), "critic_inputs": ("a_secret", "touch")}


class Robot(gym.Env):
    """Each episode is three steps, and each step pays what `a_secret` begins with."""

    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, keys=tuple(SHAPES), secret_scale=1.0):
        self.observation_space = spaces.Dict({k: spaces.Box(-9, 9, (SHAPES[k],)) for k in keys})
        self.secret_scale = secret_scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        reward, self.time = self.secret - np.square(action).sum(), self.time + 1
        return self.observe(), reward, self.time == 3, False, {}

    def observe(self):
        drawn = {key: self.np_random.normal(size=n).astype("f") for key, n in SHAPES.items()}
        self.secret = float(drawn["a_secret"][0])
        drawn["a_secret"] *= self.secret_scale
        return {key: drawn[key] for key in self.observation_space}


def deployed():
    return Robot(ROLES["actor_inputs"])


def trained(name, **settings):
    return recurl.algorithms.by_name(name)(Robot, **small(name, **ROLES | settings)).learn(60)


@pytest.mark.parametrize(("name", "critic_core"), [("ppo", "none"), ("a2c", None), ("sac", "lstm")])
def test_the_actor_needs_only_its_own_keys(name, critic_core, tmp_path):
    agent = trained(name, critic_core=critic_core, prev_action=True)
    whole = Robot().reset(seed=0)[0]
    own = {key: whole[key] for key in ROLES["actor_inputs"]}
    action = agent.predict(whole, deterministic=True)[0]
    agent.save(tmp_path)
    for one, observation in (agent, own), (recurl.load(tmp_path), own | {"a_secret": "unread"}):
        assert np.array_equal(one.predict(observation, deterministic=True)[0], action)
    returns = recurl.evaluate(agent, episodes=3).returns
    assert recurl.evaluate(agent, deployed, 3).returns == returns
    assert recurl.evaluate(agent, lambda: Robot(secret_scale=np.nan), 3).returns == returns
    assert list(recurl.record(agent, deployed, 1)[0].observations) == list(own)
    assert list(recurl.record(agent, episodes=1)[0].observations) == list(SHAPES)
    assert agent.inspect(own).value is None
    assert np.isfinite(agent.inspect(whole).value)
    with pytest.raises(recurl.RecurlError, match="made for observations"):
        recurl.evaluate(agent, lambda: Robot(["sensor", "a_secret"]))


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_roles_stay_compiled_and_equal_their_definition(name):
    agent = trained(name, critic_core="none", prev_reward=True)
    assert agent.policy().frozen(1)
    assert "loss: compiled" in agent.backend
    assert check_compiled(agent) == []


def test_the_critic_learns_from_its_own_keys_alone():
    given = dict(core="gru", critic_core="none", gamma=0, initial_std=0.05, seed=0)
    agent = recurl.PPO(Robot, **ROLES | given)
    agent.learn(8_000)
    assert type(agent.network["critic"].core) is Memoryless
    whole = {key: np.zeros(n) for key, n in SHAPES.items()}
    values = [agent.inspect(whole | {"a_secret": [x, 0, 0]}).value for x in (-1, 1)]
    assert values == pytest.approx([-1, 1], abs=0.3)
    assert agent.inspect(whole | {"sensor": [5, 5]}).value == agent.inspect(whole).value


def test_a_mask_in_the_observation_is_obeyed_though_it_is_no_input():
    class Masked(Robot):
        action_space = spaces.Discrete(3)

        def __init__(self):
            super().__init__()
            self.observation_space["action_mask"] = spaces.MultiBinary(3)

        def observe(self):
            self.secret = 0.0
            return {k: np.zeros(n) for k, n in SHAPES.items()} | {"action_mask": np.int8([0, 0, 1])}

    agent = recurl.PPO(Masked, **small(actor_inputs="sensor")).learn(1)
    assert agent.predict({"sensor": [0, 0], "action_mask": [0, 1, 0]})[0] == 1
    assert set(recurl.record(agent, episodes=1, deterministic=False)[0].actions) == {2}


def test_the_users_encoder_is_the_actors_and_their_critic_core_is_loaded_again(tmp_path):
    class Sensing(nn.Linear):
        def forward(self, observation):
            assert list(observation) == ["sensor", "touch"]
            return super().forward(observation["sensor"])

    core = GRU(5, 4)
    before = [weight.clone() for weight in core.parameters()]
    trained("ppo", encoder=Sensing(2, 4), critic_core=core).save(tmp_path)
    assert not any(map(torch.equal, before, core.parameters()))
    with pytest.raises(recurl.RecurlError, match=r"critic_core=GRU\(...\)"):
        recurl.load(tmp_path, encoder=Sensing(2, 4))
    recurl.load(tmp_path, encoder=Sensing(2, 4), critic_core=(again := GRU(5, 4)))
    assert all(map(torch.equal, again.parameters(), core.parameters()))


def test_roles_are_flags_and_a_file_imports_no_critic_core(tmp_path, capsys):
    flags = "--actor-inputs sensor touch --critic-core none --num-envs 2 --workers 0 --steps 1"
    assert run("train", register(Robot), "--out", tmp_path / "run", *flags.split()) == 0
    settings = recurl.resume(tmp_path / "run", steps=200).settings
    assert (settings.actor_inputs, settings.critic_core) == (ROLES["actor_inputs"], "none")
    assert not settings.shared_core
    (tmp_path / "config.json").write_text(json.dumps({"critic_core": "this:Core"}))
    assert run("train", register(Robot), "--config", tmp_path / "config.json") == 2
    assert "--allow-import this" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Robot, {"actor_inputs": ["sensors"]}, "actor_inputs.*Did you mean 'sensor'"),
        (Robot, {"critic_inputs": ()}, "critic_inputs is empty"),
        (Robot, {"critic_core": "mlp"}, "Unknown critic_core"),
        ("Pendulum-v1", {"actor_inputs": "sensor"}, "keys of a Dict observation"),
    ],
)
def test_slips_are_named(env, settings, message):
    with pytest.raises(recurl.RecurlError, match=message):
        recurl.PPO(env, **settings)
