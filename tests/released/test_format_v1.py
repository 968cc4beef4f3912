"""Runs of format version 1 open whole. `make.py` says how the released code wrote these.

Further training need not equal that release's to the bit, so nothing here compares its results.
"""

import copy
import json
import shutil

import numpy as np
import pytest

import recurl
from recurl import cli
from tests.released import observe
from tests.released.cases import MASKED, RUNS

V1 = observe.HERE / "v1"

# The settings that the second release added, with the values that give the first one's behaviour.
# A newer setting needs no row here: it declares its own `when_absent`.
MEANT_WHEN_ABSENT = {
    **dict.fromkeys(("actor_inputs", "critic_inputs", "critic_core"), None),
    **dict.fromkeys(("warm_start", "critic_warmup", "max_kl", "preset"), None),
    "desired_kl": 0.01,
    "entropy_coef_schedule": "constant",
    "monte_carlo_weight": 0.0,
    "optimizer": "adam",
    "rollout_growth": "none",
    "agent_ids": False,
    "centralized_critic": False,
    "workers": 0,
    "activation": "relu",
    "attention_heads": None,
    "space_rules": 1,
    "log_info": (),
    "core_learning_rate": None,
}

each_run = pytest.mark.parametrize("name", RUNS)


def saved(name, file):
    return observe.saved(V1 / name, file)


def first_update(name, tmp_path, look):
    return observe.at_first_update(V1 / name, RUNS[name][0], tmp_path / "run", look)


@each_run
def test_it_has_the_settings_that_it_had(name, tmp_path):
    meant = json.loads(json.dumps(MEANT_WHEN_ABSENT)) | saved(name, "agent")["settings"]
    resumed = first_update(name, tmp_path, lambda agent, rollout: agent.settings)
    for settings in map(observe.as_json, (recurl.load(V1 / name).settings, resumed)):
        assert saved(name, "agent")["settings"].keys() <= settings.keys()
        assert settings == {key: meant.get(key, value) for key, value in settings.items()}


@each_run
def test_it_acts_as_it_did(name, backend):
    played = observe.played(recurl.load(V1 / name), masked=RUNS[name][1] == MASKED)
    observe.assert_as_recorded(V1 / name, "played", played)


@each_run
def test_it_resumes_with_its_weights_normalisers_and_generator(name, tmp_path):
    def look(agent, rollout):
        return copy.deepcopy((agent.state_dict(), agent.rng, rollout))

    weights, rng, rollout = first_update(name, tmp_path, look)
    before, scale = saved(name, "agent"), "reward_scale.moments."
    for key, value in before["weights"].items():
        if not key.startswith(scale):  # that has already taken in the rollout
            np.testing.assert_array_equal(weights[key], value, err_msg=key)

    stream = np.random.PCG64()
    stream.state = before["rng"]
    assert rng.bit_generator.random_raw() in stream.random_raw(10_000)

    running, returns = saved(name, "training")["ranks"][0]["running_returns"], []
    gamma = before["settings"]["gamma"]
    rows = (part.numpy() for part in (rollout.reward, rollout.first, rollout.valid))
    for reward, first, valid in zip(*rows, strict=True):
        running = np.where(valid, reward + gamma * ~first * running, running)
        returns += running[valid].tolist()
    count, mean = (before["weights"][scale + key] for key in ("count", "mean"))
    expected = (count * mean + sum(returns)) / (count + len(returns))
    assert weights[scale + "mean"].item() == pytest.approx(expected, rel=1e-4)


@each_run
def test_it_resumes_with_its_optimisers_replay_and_envs(name, tmp_path):
    found = observe.restored(V1 / name, RUNS[name][0], tmp_path / "run")
    observe.assert_as_recorded(V1 / name, "restored", found)


@pytest.mark.parametrize("name", [name for name in RUNS if RUNS[name][0] is not recurl.REINFORCE])
def test_it_resumes_in_mid_episode(name, tmp_path):
    position = saved(name, "training")["ranks"][0]["collector"]["position"]
    running = ~(position["first"] | position["ended"])
    assert running.any()
    rollout = first_update(name, tmp_path, lambda agent, rollout: copy.deepcopy(rollout))
    assert not rollout.first[0, running].any()
    assert rollout.valid[0, running].all()
    assert rollout.first[:2, ~running].any(0).all()
    for key, value in position["inputs"].items():
        np.testing.assert_array_equal(rollout.inputs[key][0, running], value[running], key)
    for key, value in position["state"].items():
        np.testing.assert_array_equal(rollout.state[key][running], value[running], key)


@each_run
def test_it_trains_on_and_keeps_its_log(name, tmp_path, caplog):
    path = shutil.copytree(V1 / name, tmp_path / "run")
    recurl.resume(path, steps=100)
    agent = recurl.resume(path, steps=150)  # from the checkpoint that today's code wrote
    assert agent.steps >= 150
    assert "new episodes" not in caplog.text
    observe.assert_log_goes_on(V1 / name, path)


def test_a_subclass_resumes_with_its_attributes(tmp_path):
    name = "subclass-gru-gymnasium"

    def look(agent, rollout):
        own = agent.count, agent.array.tolist(), agent.tensor.tolist()
        return own, [*agent.notes.lines, agent.generator.random()], agent.predict(np.zeros(3))[0]

    own, draws, action = first_update(name, tmp_path, look)
    assert own == (3, [6, 6], [9, 9])
    assert draws == np.random.default_rng(0).random(4).tolist()
    # A loaded agent samples from the start of predict's stream, and a resumed one goes on in it.
    assert action != pytest.approx(recurl.load(V1 / name).predict(np.zeros(3))[0], abs=1e-4)


@pytest.mark.parametrize("name", ["a2c-lstm-tmaze", "sac-rnn-pendulum"])
def test_its_config_starts_the_same_run(name, tmp_path):
    assert cli.main(["train", "--config", str(V1 / name), "--out", str(tmp_path)]) == 0
    settings = observe.as_json(recurl.load(tmp_path).settings)
    assert saved(name, "agent")["settings"].items() <= settings.items()
