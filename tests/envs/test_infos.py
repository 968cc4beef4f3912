"""The figures that an env reports of itself: `log_info`, and its unshaped return."""

import gymnasium as gym
import pytest

import recurl
from recurl import RecurlError, cli
from tests.envs import Scripted
from tests.probes import MODES, vector


class Shop(gym.Wrapper):
    """Three steps with profits of 1, 2 and 6; a reset reports 100, and the last step a bonus."""

    def __init__(self, profits=(1, 2, 6)):
        super().__init__(Scripted([0, 0, 0]))
        self.profits = profits

    def reset(self, **kwargs):
        return self.env.reset(**kwargs)[0], {"profit": 100}

    def step(self, action):
        *answer, _ = self.env.step(action)
        return *answer, {"profit": self.profits[self.env.time - 1]} | (
            {"bonus": 7} if answer[2] else {}
        )


def shaped():
    return gym.wrappers.TransformReward(gym.wrappers.RecordEpisodeStatistics(Shop()), lambda r: -r)


@pytest.mark.parametrize("form", ["serial", "episodes", "workers", "trials", *MODES])
def test_the_means_and_the_envs_own_return(form, backend):
    env = vector(form, shaped, shaped) if form in MODES else shaped
    more = {"workers": {"workers": 2}, "trials": {"trial_episodes": 2}}.get(form, {})
    length = {"trials": 7, MODES[1]: 6, MODES[2]: 6}.get(form, 8)
    algorithm = recurl.REINFORCE if form == "episodes" else recurl.A2C
    agent = algorithm(env, num_envs=2, rollout_length=length, log_info=("profit", "bonus"), **more)
    for metrics in agent.updates(24):
        assert (metrics["info/profit"], metrics["info/bonus"]) == (3, 7)
        assert metrics["env_return"] == -metrics["return"] == (6 if form == "trials" else 3)
    agent.close()


def test_a_vector_wrappers_return_is_found_and_saved(tmp_path):
    env = gym.wrappers.vector.RecordEpisodeStatistics(vector(MODES[0], Shop, Shop))
    recurl.A2C(env, rollout_length=8).learn(1).save(tmp_path)
    assert recurl.load(tmp_path).tracker.report()["env_return"] == 3


def test_an_evaluation_has_them():
    result = recurl.evaluate(recurl.A2C(shaped, num_envs=2, log_info="profit"), episodes=3)
    assert (result.info, result.env_returns) == ({"profit": 3}, [3, 3, 3])


def test_a_key_that_is_missing_or_no_number(caplog):
    recurl.A2C(Shop(), rollout_length=4, log_info=["profti"]).learn(8)
    assert caplog.text.count("log_info has 'profti'") == 1
    with pytest.raises(RecurlError, match=r"step 2: info\['profit'\] must be one number"):
        recurl.A2C(Shop((1, "much", 3)), log_info=["profit"]).learn(1)


def test_the_flag(tmp_path):
    flags = ["--steps", "1", "--rollout-length", "2", "--out", str(tmp_path)]
    assert cli.main(["train", *flags, "--log-info", "prob", "p,q", "FrozenLake-v1"]) == 0
    assert recurl.load(tmp_path).settings.log_info == ("prob", "p", "q")
    assert "info/prob" in (tmp_path / "metrics.csv").read_text()
