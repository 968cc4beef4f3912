"""Runs and a study of the second release open whole, act as they did, and resume."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest

import recurl
from recurl import cli
from tests.released import observe
from tests.released.later_cases import CASES, LATER, STUDY

each_run = pytest.mark.parametrize("name", CASES)


@each_run
def test_it_opens_with_its_settings_and_all_its_weights(name):
    agent, saved = recurl.load(LATER / name), observe.saved(LATER / name, "agent")
    assert saved["settings"].items() <= observe.as_json(agent.settings).items()
    assert agent.steps == saved["steps"]
    weights = agent.state_dict()
    for key, value in saved["weights"].items():
        np.testing.assert_array_equal(weights[key], value, err_msg=key)


@each_run
def test_it_acts_as_it_did(name, backend):
    played = observe.played(recurl.load(LATER / name), **CASES[name].predict or {})
    observe.assert_as_recorded(LATER / name, "played", played)


@each_run
def test_it_resumes_with_its_optimisers_replay_and_envs(name, tmp_path):
    run = LATER / name
    found = observe.restored(run, type(recurl.load(run)), tmp_path / "run", **CASES[name].again())
    observe.assert_as_recorded(run, "restored", found)


@each_run
def test_it_trains_on_and_keeps_its_log(name, tmp_path, caplog):
    case, path = CASES[name], shutil.copytree(LATER / name, tmp_path / "run")
    before = recurl.load(path).steps
    steps = recurl.resume(path, steps=before + 1, **case.again()).steps
    # This one starts from the checkpoint that today's code wrote.
    assert recurl.resume(path, steps=steps + 1, **case.again()).steps > steps > before
    assert name == "ppo-tensor-env" or "new episodes" not in caplog.text
    observe.assert_log_goes_on(LATER / name, path)


def test_it_resumes_with_its_grown_sequences(tmp_path):
    run, lengths = shutil.copytree(LATER / "ppo-memory-preset-growth", tmp_path / "run"), []
    saved = observe.saved(run, "agent")
    lead_in = observe.saved(run, "training")["ranks"][0]["values"]["_lead_in"]
    assert (saved["settings"]["rollout_length"], saved["sequence_length"], lead_in) == (512, 60, 4)

    def update(agent, rollout):
        lengths.append(len(rollout.reward) - 1)

    with mock.patch.object(recurl.PPO, "update", update):
        recurl.resume(run, steps=saved["steps"] + 100)
    assert lengths == [4, 8 * 60]  # four envs play the sequences of the preset's 32


def test_the_best_agent_acts_as_it_did():
    run = LATER / "ppo-best-agent"
    best = recurl.load(run, best=True)
    assert best.steps < recurl.load(run).steps
    observe.assert_as_recorded(run, "best", observe.played(best))


@pytest.mark.slow
def test_a_study_is_reported_and_its_winner_opens(tmp_path):
    study = shutil.copytree(LATER / "study", tmp_path / "study")
    assert cli.main(["report", str(study)]) == 0
    assert (study / "report.html").exists()
    assert (
        cli.main(["train", "--config", str(study / "best.json"), "--out", f"{tmp_path}/run"]) == 0
    )
    best, settings = (
        json.loads((study / "best.json").read_text()),
        recurl.load(tmp_path / "run").settings,
    )
    assert (settings.gamma, settings.exploration_bonus) == (best["gamma"], 0)


@pytest.mark.slow
def test_a_study_keeps_its_trials_and_goes_on(tmp_path):
    study = shutil.copytree(LATER / "study", tmp_path / "study")
    before = json.loads((study / "trials.json").read_text())
    (winner,) = recurl.tune(out=study, trials=3, **STUDY).runs
    observe.assert_as_recorded(study, "played", observe.played(recurl.load(winner)))

    recurl.tune(out=study, trials=4, **STUDY | {"reruns": 2, "space": None})
    old, added = (
        vars(recurl.load(study / f"runs/trial-0/seed-{n}").settings) for n in (9999, 9998)
    )
    assert added == old | {"seed": 9998}
    *kept, new = json.loads((study / "trials.json").read_text())
    assert new["state"] in ("complete", "pruned")
    for old, now in zip(before, kept, strict=True):
        assert (now["settings"], now["scores"]) == (old["settings"], old["scores"])
