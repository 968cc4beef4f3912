"""The compiled rollout, against the readable code that defines it."""

import copy
import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import recurl
from recurl import RecurlError, algorithms
from tests.envs import CueRecall, Scripted
from tests.forms import FORMS
from tests.objectives.helpers import NETWORKS, shaken
from tests.policy.test_inputs import Masked
from tests.probes import collect, same, weights
from tests.runs.helpers import CARTPOLE

VECTOR_FORMS = [n for n in FORMS if not any(w in n for w in ("image", "channels", "float16"))]
PYTHON_ENVS = [
    Masked,
    *(functools.partial(CueRecall, **{"delay": 2} | FORMS[n]) for n in VECTOR_FORMS),
]
COMPILED_ENVS = [CARTPOLE, "recurl/PendulumNoVel-v0", "recurl/TMaze-v0", "recurl/Hallway-v0"]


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


def test_the_trained_weights_do_not_depend_on_the_thread_count():
    results = []
    for count in (1, 3):
        agent = recurl.PPO(CARTPOLE, hidden_size=64, num_envs=100, seed=0)
        torch.set_num_threads(count)
        results.append(weights(agent.learn(30_000)))
        torch.set_num_threads(1)
    assert same(*results)
