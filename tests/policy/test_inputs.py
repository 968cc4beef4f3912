"""The previous action and reward, trials, and action masks."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import recurl
from recurl import RecurlError
from tests.envs import CueRecall, Scripted
from tests.forms import FORMS
from tests.probes import MODES, ON_POLICY, batches_of, collect, real, vector


@pytest.mark.parametrize("mode", MODES)
def test_history_is_the_last_step_and_is_cleared_at_episode_starts(mode):
    env = vector(mode, lambda: Scripted([1, 2, 3], rewards=[[4, 5, 6]]))
    agent = recurl.PPO(
        env, prev_action=True, prev_reward=True, normalize_observations=False, rollout_length=7
    )
    rollout = collect(agent)
    history = agent.features(rollout)["history"][:8]
    assert history[:, 2].tolist() == [0, 4, 5, 6] * 2
    expected = torch.eye(2)[rollout.action[:8, 0, 0].roll(1)]
    expected[::4] = 0
    assert torch.equal(history[:, :2], expected)


@pytest.mark.parametrize("trial_episodes", [1, 2])
@pytest.mark.parametrize("form", ["Box action", "MultiDiscrete action"])
def test_a_saved_agent_predicts_with_the_memory_it_trained_with(form, trial_episodes, tmp_path):
    settings = dict(core="gru", prev_action=True, prev_reward=True, trial_episodes=trial_episodes)
    agent = recurl.PPO(CueRecall(1, **FORMS[form]), rollout_length=12, seed=0, **settings).learn(60)
    agent.save(tmp_path)
    agent.collector.position = None
    rollout = agent.collector.collect(agent.test_policy(True, None), 20, stride=1)

    loaded, state, reward = recurl.load(tmp_path), None, None
    for step, row in enumerate(rollout.valid[:-2, 0].nonzero()[:, 0]):
        observation = rollout.inputs["obs"][row, 0].numpy()
        _, state = loaded.predict(observation, state, step % 2 == 0, True, reward=reward)
        torch.testing.assert_close(state["h"], rollout.states["h"][row + 1])
        reward = rollout.reward[row, 0].item()
    with pytest.raises(RecurlError, match="reward="):
        loaded.predict(observation, state, False)


def test_memory_lasts_for_a_trial():
    agent = recurl.PPO(Scripted([1, 2]), trial_episodes=3, rollout_length=8)
    rollout = collect(agent)
    assert real(rollout.inputs["obs"], rollout) == [[1, 2, 1, 2, 1, 2, 1]]
    assert real(rollout.first, rollout) == [[1, 0, 0, 0, 0, 0, 1]]
    assert real(rollout.terminated, rollout) == [[0, 0, 0, 0, 0, 1, 0]]
    assert real(rollout.inputs["episode_start"], rollout) == [[1, 0, 1, 0, 1, 0, 1]]


class Masked(gym.Wrapper):
    """Allows `allowed` of the three actions, at random; after the last step, none."""

    def __init__(self, allowed=2, in_info=True):
        super().__init__(CueRecall(2))
        self.allowed, self.in_info = allowed, in_info
        if not in_info:
            self.action_masks = lambda: self.mask

    def reset(self, **kwargs):
        return self._with_mask(*self.env.reset(**kwargs), allowed=self.allowed)

    def step(self, action):
        assert self.mask[action], "a forbidden action"
        answer = self.env.step(action)
        return self._with_mask(*answer, allowed=0 if answer[2] else self.allowed)

    def _with_mask(self, *answer, allowed):
        self.mask = (self.np_random.permutation(3) < allowed).astype(np.int8)
        return *answer[:-1], {"action_mask": self.mask} if self.in_info else {}


@pytest.mark.parametrize("algorithm", ON_POLICY)
@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize("in_info", [True, False])
def test_masks_hold_in_acting_and_in_the_loss(algorithm, mode, in_info):
    def make():
        return Masked(in_info=in_info)

    agent = algorithm(vector(mode, make, make) if mode else make, rollout_length=9, learning_rate=0)
    batch = batches_of(agent, 2)[-1]
    entropy = agent.losses(batch)["entropy"][batch.valid] / -agent.settings.entropy_coef
    torch.testing.assert_close(entropy, torch.full_like(entropy, np.log(2)), atol=0.01, rtol=0)


def test_predict_obeys_a_mask_and_an_empty_one_is_an_error():
    agent = recurl.PPO(lambda: Masked(allowed=0))
    assert agent.predict(np.zeros((3, 6)), action_mask=np.eye(3))[0].tolist() == [0, 1, 2]
    with pytest.raises(RecurlError, match="allows no action"):
        agent.predict(np.zeros(6), action_mask=[0, 0, 0])
    with pytest.raises(RecurlError, match="Env 0, step 0: the action mask allows no action"):
        agent.learn(1)


def test_predict_refuses_when_the_mask_is_left_out():
    with pytest.raises(RecurlError, match="trained with action masks"):
        recurl.PPO(Masked, rollout_length=3).learn(1).predict(np.zeros(6))


def test_the_previous_reward_has_the_same_statistics_in_every_mode():
    for mode in MODES:
        env = vector(mode, lambda: Scripted([0, 0], rewards=[[1, 1000]]))
        agent = recurl.A2C(env, prev_reward=True, rollout_length=6).learn(1)
        assert agent.preprocessor.steps[1].moments.mean.item() == pytest.approx(0.5)
