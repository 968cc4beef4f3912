"""Teachers on tensor envs, and teachers whose statistics lie outside them."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import recurl
from tests.devices.envs import Clocks, NextStep


class Batch:
    """Env i times out every i + 2 steps."""

    num_envs, num_actions, device = 3, 1, "cpu"

    def reset(self):
        self.time = torch.zeros(3)
        return torch.rand(3, 1) / 5

    def step(self, actions):
        done = (self.time + 1) % (torch.arange(3) + 2) == 0
        self.time += 1
        return torch.rand(3, 1) / 5, torch.zeros(3), done, {"time_outs": done}


class Summing(nn.Module):
    """With a memory as in rsl_rl."""

    def __init__(self):
        super().__init__()
        self.total, self.dropout = torch.ones(1, 1), nn.Dropout()

    def forward(self, observations):
        self.total = self.total + self.dropout(observations)
        return self.total

    def reset(self, dones=None):
        self.total = torch.zeros(1, 1) if dones is None else self.total * ~dones[:, None]


class Exported(Summing):
    """As Isaac Lab exports a recurrent policy."""

    @torch.jit.export
    def reset(self):
        self.total = torch.zeros(1, 1)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "make", [Summing, lambda: Summing().forward, lambda: torch.jit.script(Exported())]
)
def test_a_module_gets_tensors_and_keeps_a_memory_for_each_env(make):
    student = recurl.BC(Batch(), teacher=make(), rollout_length=5, seed=0)
    totals = np.zeros(3)
    for rollout in [student.collect(student.collector) for _ in range(3)]:
        for t, env in rollout.valid.nonzero():
            totals[env] = (
                totals[env] * (not rollout.first[t, env]) + rollout.inputs["obs"][t, env].item()
            )
            taught = student.spaces.to_env(rollout.extras["label"][t, env, None].numpy())
            assert taught.item() == pytest.approx(totals[env], abs=1e-6)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("is_exported", [False, True])
@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_rsl_rls_policy_labels_each_episode_as_it_would_alone(cell, is_exported):
    models = pytest.importorskip("rsl_rl.models")
    from tensordict import TensorDict

    env, groups = Clocks(), TensorDict({"policy": torch.ones(4, 2)}, [4])
    sizes = dict(hidden_dims=[8], rnn_type=cell, rnn_hidden_dim=8, obs_normalization=True)
    model = models.RNNModel(groups, {"actor": ["policy"]}, "actor", 2, **sizes)
    alone = copy.deepcopy(model).eval()
    model.train()(groups.clone())  # as training leaves it: in the middle of episodes
    model.detach_hidden_state()
    given = dict(teacher=model)
    if is_exported:
        given = dict(teacher=torch.jit.script(model.as_jit()), teacher_input="policy")
    student = recurl.BC(env, **given, rollout_length=7, seed=0)
    rollouts = [student.collect(student.collector) for _ in range(2)]
    for column in range(env.num_envs):
        for rollout in rollouts:
            for t in rollout.valid[:, column].nonzero()[:, 0]:
                if rollout.first[t, column]:
                    alone.reset()
                seen = rollout.inputs["obs['policy']"][t, column, None]
                expected = alone(TensorDict({"policy": seen}, [1]))[0].detach()
                torch.testing.assert_close(rollout.extras["label"][t, column], expected)


def test_labels_keep_their_rows_where_a_reset_takes_a_step():
    student = recurl.BC(NextStep(), teacher=lambda time: time, rollout_length=3, seed=0)
    for rollout in [student.collect(student.collector) for _ in range(3)]:
        taught = student.spaces.to_env(rollout.extras["label"][rollout.valid].numpy())
        assert taught == pytest.approx(rollout.inputs["obs"][rollout.valid].numpy())


def test_a_teacher_that_answers_for_one_env_is_refused():
    with pytest.raises(recurl.RecurlError, match="must return as many actions"):
        recurl.BC(Batch(), teacher=lambda obs: obs[0], rollout_length=2).learn(1)


def test_a_function_is_not_given_raw_values_in_place_of_normalised_ones():
    env = gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))
    with pytest.raises(recurl.RecurlError, match="would get raw observations"):
        recurl.BC(env, teacher=lambda obs: int(obs[2] > 0))


@pytest.mark.slow
def test_a_model_needs_the_statistics_that_it_trained_with(tmp_path):
    sb3 = pytest.importorskip("stable_baselines3")
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    env = VecNormalize(make_vec_env("Pendulum-v1", seed=0))
    model = sb3.A2C("MlpPolicy", env, seed=0).learn(20)
    student = recurl.BC("Pendulum-v1", teacher=model.predict, num_envs=1, rollout_length=3)
    rollout = student.collect(student.collector)
    seen = env.normalize_obs(rollout.inputs["obs"][rollout.valid].numpy())
    expected = model.predict(seen, deterministic=True)[0]
    assert 2 * rollout.extras["label"][rollout.valid].numpy() == pytest.approx(expected, abs=1e-6)
    model.save(tmp_path / "model")
    with pytest.raises(recurl.RecurlError, match="lacks its statistics"):
        recurl.BC("Pendulum-v1", teacher=sb3.A2C.load(tmp_path / "model"))
