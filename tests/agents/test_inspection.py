"""`inspect` and `record`, against values worked out by hand and against the env's own account."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import recurl
from recurl.returns import rescale
from tests.envs import CueRecall, Scripted
from tests.runs.helpers import ALGORITHMS, CARTPOLE, env_for, small


def answering(module, *values):
    """Makes the last linear layer in `module` give these values whatever it reads."""
    last = [layer for layer in module.modules() if isinstance(layer, torch.nn.Linear)][-1]
    with torch.no_grad():
        last.weight.zero_()
        last.bias.copy_(torch.tensor(values))


def scaled(agent, size):
    agent.reward_scale.moments.mean.fill_(size)
    return agent


def test_probabilities_obey_the_mask_and_the_value_is_in_the_envs_units():
    agent = scaled(recurl.PPO(CueRecall, **small(core="gru")), 50)
    answering(agent.network.heads["action"], *np.log([1, 3, 4]))
    answering(agent.network.heads["value"], 0.5)
    step = agent.inspect(np.zeros(6), deterministic=True, action_mask=[1, 1, 0])
    assert (step.action, step.value) == (1, pytest.approx(25))
    assert step.probabilities == pytest.approx([0.25, 0.75, 0])
    np.testing.assert_allclose(step.memory, step.state["h"][0, -1], atol=1e-6)
    assert step.mean is step.std is step.q_values is None
    assert agent.inspect(np.zeros((5, 6))).probabilities.shape == (5, 3)


def test_mean_and_std_are_in_the_envs_units():
    env = Scripted([0], actions=spaces.Box(10, 30, (1,)))
    agent = recurl.PPO(env, initial_std=0.1, hidden_size=4)
    answering(agent.network.heads["action"], 0.5)
    step = agent.inspect([0])
    assert (step.mean, step.std) == (pytest.approx([25]), pytest.approx([1]))


def test_a_mixed_action_has_both_and_is_recorded_in_its_nesting():
    actions = spaces.Dict({"amount": spaces.Box(10, 30, (1,)), "side": spaces.Discrete(2)})
    agent = recurl.PPO(lambda: Scripted([0, 0], actions=actions), **small(initial_std=0.1))
    answering(agent.network.heads["action"], 0, np.log(3), 0.5)
    step = agent.inspect([0])
    assert step.probabilities == pytest.approx([0.25, 0.75])
    assert (*step.mean["amount"], *step.std["amount"]) == pytest.approx((25, 1))
    (episode,) = recurl.record(agent, episodes=1)
    np.testing.assert_equal(episode.actions, {"amount": [[25], [25]], "side": [1, 1]})


def test_sacs_spread_is_that_of_its_draws_and_its_value_the_lower_twins():
    agent = scaled(recurl.SAC("Pendulum-v1", **small("sac")), 10)
    answering(agent.network.heads["action"], 0.7, -1.0)
    for twin, value in zip(agent.critic.twins, (3.0, 2.0), strict=True):
        answering(twin, value)
    step = agent.inspect(np.zeros((4000, 3)))
    low, middle, high = np.quantile(step.action, [0.1587, 0.5, 0.8413])
    assert (step.mean[0, 0], step.std[0, 0]) == pytest.approx((middle, (high - low) / 2), abs=0.03)
    assert step.value[0] == pytest.approx(20)


def test_q_values_are_unscaled_and_masked():
    agent = scaled(recurl.R2D2(CueRecall, **small("r2d2", dueling=False)), 2)
    answering(agent.network.heads["action"], *rescale(torch.tensor([1.0, 30, 99])).tolist())
    step = agent.inspect(np.zeros(6), action_mask=[1, 1, 0])
    assert step.q_values == pytest.approx([2, 60, -np.inf], rel=1e-3)
    assert step.value == pytest.approx(60, rel=1e-3)


def test_a_critic_with_its_own_memory_gives_the_values_of_training():
    agent = recurl.PPO(CueRecall, **small(shared_core=False, num_envs=1, prev_action=False))
    rollout, state = agent.collect(agent.collector), None
    for t, observation in enumerate(rollout.inputs["obs"][:, 0].numpy()):
        step = agent.inspect(observation, state, bool(rollout.first[t]))
        assert step.value == pytest.approx(rollout.extras["value"][t].item(), abs=1e-5)
        state = step.state
    _, state = agent.predict(observation, state)
    with pytest.warns(UserWarning, match="value is NaN"):
        assert np.isnan(agent.inspect(observation, state).value)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_recording_is_what_evaluate_plays_and_what_inspect_sees(algorithm):
    settings = small(algorithm, prev_action=True, env_kwargs={"max_episode_steps": 12})
    agent = recurl.algorithms.by_name(algorithm)(env_for(algorithm), **settings)
    episodes = recurl.record(agent, episodes=5)
    returns = recurl.evaluate(agent, episodes=5).returns
    assert [episode.rewards.sum() for episode in episodes] == pytest.approx(returns)
    episode, state = episodes[-1], None
    assert len(episode.observations) == len(episode["actions"]) + 1
    assert (episode.terminations | episode.truncations).nonzero()[0] == len(episode.rewards) - 1
    for t, action in enumerate(episode.actions):
        step = agent.inspect(episode.observations[t], state, deterministic=True)
        np.testing.assert_allclose(step.action, action, atol=1e-5)
        np.testing.assert_allclose(step.memory, episode.memory[t], atol=1e-5)
        state = step.state


class Ledger(gym.Env):
    """Reuses its array, and reports a fee at its second step only."""

    observation_space = spaces.Dict({"day": spaces.Box(0, 9, (1,))})
    action_space = spaces.Discrete(1, start=7)

    def reset(self, *, seed=None, options=None):
        self.day = np.zeros(1, np.float32)
        return {"day": self.day}, {}

    def step(self, action):
        self.day += 1
        info = {"cash": 10.0 * self.day[0]} | ({"fee": 1.0} if self.day == 2 else {})
        return {"day": self.day}, 0.1, bool(self.day == 3), False, info


@pytest.mark.parametrize("form", ["function", "instance", "trials", *AutoresetMode], ids=str)
def test_every_form_of_env_gives_the_same_recording(form):
    agent = recurl.PPO(Ledger, **small(trial_episodes=2 if form == "trials" else 1))
    env = {"function": Ledger, "instance": Ledger(), "trials": None}.get(form, form)
    if isinstance(form, AutoresetMode):
        env = SyncVectorEnv([Ledger] * 2, autoreset_mode=form)
    episodes = recurl.record(agent, env, episodes=7)
    assert len(episodes) == 7
    for episode in episodes:
        assert episode.observations["day"].tolist() == [[0], [1], [2], [3]]
        assert (episode.actions.tolist(), episode.rewards.tolist()) == ([7] * 3, [0.1] * 3)
        np.testing.assert_equal(episode.infos, {"cash": [10, 20, 30], "fee": [np.nan, 1, np.nan]})
        assert episode.memory.shape == (3, 8)


def test_a_forgotten_state_warns_but_not_where_there_is_none(recwarn):
    recurl.PPO(CARTPOLE, **small(core="none")).predict(np.zeros(2), None, False)
    agent = recurl.PPO(CARTPOLE, **small())
    agent.predict(np.zeros(2)), agent.actor()(np.zeros(2), False)
    assert not recwarn
    with pytest.warns(UserWarning, match="state is None"):
        agent.predict(np.zeros((2, 2)), None, [True, False])
