"""Action spaces beyond one bounded or discrete array."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import recurl
from recurl import RecurlError
from recurl.envs.spaces import Spaces
from tests.envs import CueRecall, Scripted
from tests.probes import MODES, collect, same, vector, weights

MIXED = Dict(aim=Box(10, 30, (2,)), tool=Tuple([Discrete(3, start=5), Box(0, np.inf, ())]))
ACTIONS = {
    "mixed": MIXED,
    "discrete": Tuple([MultiBinary(2), Dict(a=MultiDiscrete([2, 3])), Box(-1, 1, (1,), np.int8)]),
    "continuous": Dict(a=Box(-2, 2, (1,)), b=Box(0, 1000, (2,), np.int32)),
    "few integers": Box(-2, 3, (2, 1), np.int64),
    "many integers": Box(-5000, 5000, (1,), np.int64),
    "unbounded": Box(-np.inf, np.inf, (2,)),
}


class Picky(Scripted):
    def __init__(self, actions):
        super().__init__([1, 2, 3], actions=actions)
        self.got = []

    def step(self, action):
        self.got.append(action)
        return super().step(action)


pytestmark = pytest.mark.filterwarnings("ignore:.*Casting input x")  # a Box of shape ()


def test_a_mixed_action_by_hand():
    spaces, row = Spaces(Discrete(1), MIXED), np.float32([[2, -3, 0.5, 4], [0, 0, 1, -4]])
    action = spaces.to_env(row)
    assert action["aim"].tolist() == [[10, 25], [20, 30]]
    assert [part.tolist() for part in action["tool"]] == [[7, 5], [5, 0]]
    preprocessor = recurl.PPO(Picky(MIXED), prev_action=True).preprocessor
    inputs = {"obs": torch.zeros(2, 1), "prev_action": torch.from_numpy(row)}
    history = preprocessor(inputs, torch.zeros(2, dtype=bool))["history"]
    assert history.tolist() == [[0, 0, 1, -1, 0.5, 4], [1, 0, 0, 0, 1, -1]]


def test_a_mixed_score_is_that_of_torchs_distributions():
    distribution = recurl.PPO(Picky(MIXED), initial_std=0.5).distribution
    parameters = torch.randn(1, 5, 6)
    action = torch.from_numpy(distribution.sample(parameters[0].numpy(), np.random.default_rng(0)))
    choice = torch.distributions.Categorical(logits=parameters[..., :3])
    normal = torch.distributions.Normal(parameters[..., 3:], 0.5)
    log_p = choice.log_prob(action[:, 0]) + normal.log_prob(action[:, 1:]).sum(-1)
    expected = log_p, choice.entropy() + normal.entropy().sum(-1)
    torch.testing.assert_close(distribution.score(parameters, action[None]), expected)


@pytest.mark.parametrize("name", ACTIONS)
@pytest.mark.parametrize("mode", [None, MODES[1]])
def test_each_space_trains_saves_and_predicts(name, mode, tmp_path):
    make = functools.partial(Picky, ACTIONS[name])
    env = vector(mode, make, make) if mode else make
    agent = recurl.PPO(env, num_envs=2, rollout_length=6, prev_action=True).learn(20)
    rollout = collect(agent)
    learned = agent.unroll(agent.network, rollout)["action"]
    torch.testing.assert_close(learned, rollout.extras["action_parameters"], atol=1e-4, rtol=1e-4)
    agent.save(tmp_path)
    loaded = recurl.load(tmp_path)
    action, state = loaded.predict(np.float32([1]))
    assert action in ACTIONS[name]
    assert loaded.predict(np.float32([1]), state)[0] in ACTIONS[name]
    assert loaded.predict(np.ones((3, 1)))[0] in gym.vector.utils.batch_space(ACTIONS[name], 3)


@pytest.mark.slow
def test_a_mixed_action_is_learned():
    def read(action):
        return action["tool"][0] - 5 if action["aim"][0] > 22 else -1

    env = functools.partial(CueRecall, 0, actions=MIXED, read=read)
    agent = recurl.PPO(env, seed=0, rollout_length=16, core="none").learn(9000, stop_at_return=1)
    assert recurl.evaluate(agent, episodes=50).success_rate == 1


def test_nested_actions_resume_and_cross_to_workers(tmp_path):
    def agent(**more):
        make = functools.partial(CueRecall, actions=MIXED, read=lambda a: a["tool"][0] - 5)
        return make, recurl.A2C(make, num_envs=2, rollout_length=5, seed=0, **more)

    whole = agent()[1].learn(20)
    make, half = agent(workers=2)
    recurl.train(half, tmp_path, steps=10)
    half.close()
    resumed = recurl.resume(tmp_path, env=make, steps=20, workers=0)
    assert same(weights(whole), weights(resumed))


@pytest.mark.parametrize(
    ("algorithm", "name", "others"),
    [
        (recurl.DRQN, "discrete", None),
        (recurl.SAC, "continuous", None),
        (recurl.REINFORCE, "mixed", None),
        (recurl.R2D2, "mixed", "Use PPO, A2C or REINFORCE"),
        (recurl.DRQN, "continuous", "Use SAC, PPO"),
        (recurl.SAC, "mixed", "Use PPO, A2C or REINFORCE"),
        (recurl.SAC, "few integers", "DRQN, R2D2"),
        (recurl.SAC, "unbounded", "ClipAction.*PPO"),
    ],
)
def test_an_algorithm_takes_a_space_or_names_those_that_do(algorithm, name, others):
    replay = {"learning_starts": 0, "bptt_length": 2} if algorithm is not recurl.REINFORCE else {}
    if others:
        with pytest.raises(RecurlError, match=others):
            algorithm(Picky(ACTIONS[name]))
    else:
        agent = algorithm(Picky(ACTIONS[name]), prev_action=True, rollout_length=80, **replay)
        assert next(agent.updates(1))["gradient_norm"] > 0


@pytest.mark.parametrize(
    ("low", "high", "rules", "middle", "warns"),
    [
        (-1e10, 1e10, 2, [0, 1], "taken to mean none"),
        (5, np.finfo(np.float32).max, 2, [6, 7], "taken to mean none"),
        (-np.inf, 7, 2, [0, 1], None),
        (0, 2e6, 2, [1e6, 2e6], "bounds are 2e+06 apart"),
        (-1e10, 1e10, 1, [0, 1e10], None),
    ],
)
def test_bounds_that_stand_for_none(low, high, rules, middle, warns, caplog):
    given = {"space_rules": 1} if rules == 1 else {}
    spaces = recurl.PPO(Picky(Box(low, high, (1,))), **given).spaces
    assert spaces.to_env(np.float32([[0], [1]])).ravel().tolist() == middle
    assert warns in caplog.text if warns else not caplog.text


@pytest.mark.slow
def test_a_mixed_action_exports_with_its_mask(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    space = Dict(MIXED.spaces | {"count": Box(0, 1000, (1,), np.int32)})
    agent = recurl.PPO(lambda: Picky(space), prev_action=True, hidden_size=4, core="none", seed=0)
    torch.nn.init.normal_(agent.network.heads["action"][-1].weight, std=0.3)
    recurl.export(agent, tmp_path / "policy.onnx", action_mask=True)
    session, mask = runtime.InferenceSession(tmp_path / "policy.onnx"), np.eye(3, dtype=bool)
    size = next(given.shape[1] for given in session.get_inputs() if given.name == "state")
    feed = {"observation": np.ones((3, 1), np.float32), "state": np.zeros((3, size), np.float32)}
    names = ["action.aim", "action.count", "action.tool.0", "action.tool.1"]
    found = session.run(names, feed | {"episode_start": np.ones(3, bool), "action_mask": mask})
    ours = agent.predict(feed["observation"], deterministic=True, action_mask=mask)[0]
    assert found[2].tolist() == [5, 6, 7]
    for theirs, own in zip(found, [ours["aim"], ours["count"], *ours["tool"]], strict=True):
        assert theirs.dtype == own.dtype
        np.testing.assert_allclose(theirs, own, atol=1e-4)
