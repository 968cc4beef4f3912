"""Every place that makes an agent's env makes the same one, or says what it lacks."""

import functools
import shutil

import gymnasium as gym
import numpy as np
import pytest

import recurl
from recurl import RecurlError
from recurl.reporting.groups import read_groups
from tests.envs import CueRecall
from tests.runs.helpers import register, run, small


class Market(CueRecall):
    def __init__(self, prices=(0,), fee=None, shape=()):
        assert isinstance(shape, tuple)
        super().__init__(delay=len(prices) - 1)


MARKET = register(Market)


def trained(path, env=MARKET, **kwargs):
    return recurl.train(recurl.A2C(env, **small("a2c", env_kwargs=kwargs)), path, 1)


def length(agent, env=None):
    return recurl.evaluate(agent, env, episodes=1).lengths[0]


@pytest.mark.parametrize("prices", [np.zeros(4), [0.123456789] * 9000], ids=["array", "long"])
@pytest.mark.slow
def test_load_resume_and_the_config_make_the_same_env(tmp_path, prices, caplog):
    trained(path := tmp_path / "run", prices=prices, shape=(2, 2))
    assert run("train", "--config", path, "--out", tmp_path / "again") == 0
    assert run("report", path, "--no-audit") == 0
    agents = [recurl.load(path), recurl.load(tmp_path / "again"), recurl.resume(path, steps=30)]
    agents += [recurl.load(path, env=MARKET, env_kwargs={"fee": 1})]
    for agent in agents:
        np.testing.assert_array_equal(agent.settings.env_kwargs["prices"], prices)
    assert "env_kwargs" not in caplog.text


def test_a_data_frame_reaches_the_loaded_agents_env(tmp_path):
    trained(tmp_path, prices=pytest.importorskip("pandas").DataFrame({"price": [1.5, 2, 3]}))
    assert length(recurl.load(tmp_path)) == 3


def test_a_config_without_its_run_says_what_it_lacks(tmp_path, capsys):
    trained(tmp_path / "run", prices=np.zeros(4))
    config = shutil.copy(tmp_path / "run" / "config.json", tmp_path)
    assert run("train", "--config", config, "--out", tmp_path / "again") == 2
    assert "prices in env_kwargs" in capsys.readouterr().err


def test_what_cannot_be_saved_is_asked_for_and_the_rest_is_kept(tmp_path, caplog):
    trained(path := tmp_path / "run", prices=np.zeros(4), fee=abs)
    recurl.load(path).save(tmp_path / "copy")
    for call in (
        lambda: length(recurl.load(tmp_path / "copy")),
        lambda: length(recurl.load(path), MARKET),
        lambda: length(recurl.load(path), MARKET.removesuffix("-v0")),
        lambda: recurl.load(path, env=MARKET),
        lambda: recurl.resume(path),
    ):
        with pytest.raises(RecurlError, match="env_kwargs fee of"):
            call()
    assert length(recurl.resume(path, steps=30, env_kwargs={"fee": abs})) == 4
    assert "without" not in caplog.text


def test_arguments_go_to_the_same_function_and_not_to_another(tmp_path):
    agent = trained(tmp_path, Market, prices=np.zeros(4))
    other = functools.partial(Market, prices=np.zeros(2))
    for env, expected in (Market, 4), (other, 2), (lambda: Market(), 1):
        assert length(recurl.load(tmp_path, env=env)) == length(agent, env) == expected


def test_only_runs_on_the_same_env_are_seeds(tmp_path):
    makers = {
        "short": lambda: CueRecall(delay=1),
        "short-again": lambda: CueRecall(delay=1),
        "long": lambda: CueRecall(delay=2),
        "doubled": lambda: gym.wrappers.TransformReward(CueRecall(delay=1), lambda r: 2 * r),
        "tripled": lambda: gym.wrappers.TransformReward(CueRecall(delay=1), lambda r: 3 * r),
        "cartpole": lambda: gym.make("CartPole-v1"),
    }
    for seed, (name, make) in enumerate(makers.items()):
        recurl.train(recurl.A2C(make, **small("a2c", seed=seed)), tmp_path / name, 1)
    groups = read_groups([tmp_path])
    assert [[r.path.name for r in group.records] for group in groups if group.records[1:]] == [
        ["short", "short-again"]
    ]
    assert {group.env for group in groups} == {"CueRecall", "CartPole-v1"}
    assert len({(group.env, group.label) for group in groups}) == 5
