"""SAC's discount rises where episodes are long and some terminate."""

import pytest

import recurl
from recurl import cli
from tests.off_policy.helpers import sample, scripted, summing


def lasting(length, ending="terminated"):
    """The sum of an episode's observations is 2 at every step."""
    return scripted(recurl.SAC, [2] + [0] * (length - 1), ending=ending)


def played(env, since=10**6, **given):
    """An agent that has taken `since` steps, and then sees episodes end without learning."""
    agent = summing(recurl.SAC, env, **given)
    agent.steps = since
    return agent.learn(400)


@pytest.mark.parametrize(
    ("env", "since", "horizon"),
    [
        (lasting(350), 10**6, 300),
        (lasting(250), 10**6, 250),
        (lasting(350), 120_000, 200),
        (lasting(350), 30_000, 100),
        (lasting(20), 10**6, 100),
        (lasting(350, "truncated"), 10**6, 100),
    ],
)
def test_the_horizon_is_the_least_that_steps_and_episodes_allow(env, since, horizon):
    assert played(env, since).returns.gamma == pytest.approx(1 - 1 / horizon)


def test_the_targets_take_that_discount():
    agent = played(lasting(250))
    loss = agent.losses(sample(agent, 1))["critic"][0].item()
    assert loss == pytest.approx((1 + 0.996 * 2 - 2) ** 2, rel=1e-5)


def test_the_horizon_outlasts_a_save_and_shorter_episodes(tmp_path):
    agent = recurl.SAC(lasting(250), learning_starts=10**6)
    agent.steps = 10**6
    agent.learn(600).save(tmp_path)
    for one in recurl.load(tmp_path, env=lasting(3)), agent.clone(lasting(3)):
        assert next(one.updates(1))["discount"] == pytest.approx(0.996)
    for gamma in 0.9, 0.99:
        assert recurl.load(tmp_path, env=lasting(3), gamma=gamma).returns.gamma == gamma
        assert agent.clone(lasting(3), gamma=gamma).returns.gamma == gamma


def test_a_gamma_that_is_given_holds():
    assert played(lasting(250), gamma=0.99).returns.gamma == 0.99
    assert played(lasting(250), gamma=0.9, horizon_growth=True).returns.gamma == 0.9
    assert played(lasting(250), horizon_growth=False).returns.gamma == 0.99


def test_a_flags_gamma_beats_a_configs_growth(tmp_path):
    (tmp_path / "c.json").write_text('{"env": "Pendulum-v1", "horizon_growth": true}')
    flags = ["--algo", "sac", "--gamma", "0.99", "--steps", "1", "--out", f"{tmp_path}/run"]
    assert cli.main(["train", "--config", str(tmp_path / "c.json"), *flags]) == 0
    assert recurl.load(tmp_path / "run").settings.horizon_growth is False
