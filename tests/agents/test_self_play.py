import pytest
import torch

import recurl
from tests.probes import collect
from tests.teams.games import Echo

SMALL = dict(seed=0, core="gru", hidden_size=4, num_envs=2, rollout_length=6)


def test_the_defaults_are_for_self_play_alone_and_give_way(tmp_path):
    agent = recurl.PPO(Echo, entropy_coef=0.3, **SMALL)
    settings = agent.settings
    assert (settings.self_play_kl, settings.exploration_bonus) == (0.5, 0)
    assert (settings.entropy_coef, settings.entropy_coef_schedule) == (0.3, "constant")
    assert settings.learning_rate == recurl.PPO("CartPole-v1", **SMALL).settings.learning_rate
    assert recurl.PPO(Echo, hidden_size=8).settings.learning_rate == 6e-3  # with PPO's own core
    assert recurl.PPO(Echo, opponent="random", **SMALL).settings.self_play_kl == 0
    recurl.PPO(Echo, self_play_kl=0, **SMALL).save(tmp_path)
    assert recurl.load(tmp_path, env=Echo).settings.self_play_kl == 0


def test_an_advantage_loses_the_log_ratio_to_a_policy_that_trails():
    def advantages(weight):
        agent = recurl.PPO(Echo, self_play_kl=weight, self_play_rate=0.25, **SMALL)
        head = agent.network.heads["action"][-1]
        head.weight.data.zero_()
        agent.sequences_with_targets(collect(agent))  # the magnet begins at logits of 0
        head.bias.data[1] = 2
        batch = agent.sequences_with_targets(collect(agent))
        return batch.extras["advantage"][batch.valid], batch.action[batch.valid][:, 0]

    (plain, action), (pulled, _) = advantages(0), advantages(0.5)
    policy, magnet = torch.tensor([[0, 2], [0, 0.25 * 2]]).log_softmax(1)
    assert (plain - pulled).tolist() == pytest.approx(
        (0.5 * (policy - magnet))[action].tolist(), abs=1e-5
    )
    assert len(action.unique()) == 2


def test_within_an_update_the_pull_is_the_kl_from_the_policy_that_acted():
    agent = recurl.PPO(Echo, self_play_kl=0.5, **SMALL)
    head = agent.network.heads["action"][-1]
    head.weight.data.zero_()
    batch = agent.sequences_with_targets(collect(agent))
    head.bias.data[1] = 2
    term, action = agent.losses(batch)["self_play"][batch.valid], batch.action[batch.valid][:, 0]
    expected = (term[action == 0].mean() + term[action == 1].mean()) / 2  # both were as likely
    logits = head.bias.detach().requires_grad_()
    kl = 0.5 * (logits.softmax(0) * (2 * logits.softmax(0)).log()).sum()
    torch.testing.assert_close(expected, kl)
    torch.testing.assert_close(*map(torch.autograd.grad, (expected, kl), (head.bias, logits)))
