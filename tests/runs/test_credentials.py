"""A credential among an env's arguments reaches the env, and nothing else."""

import argparse
import copy
import functools
import io
import json
import pickle
import traceback

import numpy as np
import pytest

import recurl
from recurl import RecurlError, credentials
from recurl.storage import trees
from tests.envs import CueRecall
from tests.runs.helpers import assert_same_run, files, register, run, small, train
from tests.tuning.helpers import flags as study_flags

KEY = "Zq7" + "madeUp0123456789"


class Broker(CueRecall):
    def __init__(self, api_key, delay=1, fails=False):
        assert "madeUp" in api_key
        super().__init__(delay=delay)
        self.url = f"https://broker.invalid/{api_key}" * fails

    def log_in(self, api_key):
        self.key = api_key

    def step(self, action):
        if self.url:
            raise ConnectionError(f"No answer from {self.url}")
        return super().step(action)


BROKER = register(Broker)
GIVEN = "--env-kwargs", f"api_key={KEY}"


def assert_nowhere(path, capsys):
    assert files(path)
    assert not [file for file, data in files(path).items() if KEY.encode() in data]
    assert KEY not in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    "kwargs",
    [
        *({name: KEY} for name in ("api_key", "apiKey", "PGPASSWORD", "key", "exchange_key")),
        *({name: KEY} for name in ("token", "hf_token", "client_secret", "db_pass", "tokens")),
        {"password": KEY.encode()},
        {"use_auth_token": KEY},
        {"auth": ("me", KEY)},
        {"api_keys": np.array([KEY])},
        {"config": {"feeds": [{"host": "h", "X-Api-Key": KEY}]}},
        {"config": argparse.Namespace(password=KEY)},
        {"connect": functools.partial(print, secret=KEY)},
        {"headers": [("Authorization", f"Basic {KEY}")]},
        {"argv": ["sim", "--password", KEY]},
        {"command": f"sim --token {KEY} --fast"},
        {"db": f"postgresql://me:{KEY}@host:5432/prices"},
        {"db": f"redis://:a@/{KEY}@host"},
        {"db": f"me:{KEY}@tcp(host)/prices"},
        {"db": f"host=h user=me password='a {KEY}'"},
        {"db": f"Server=h;Uid=me;Pwd={{;{KEY}}};"},
        {"db": f"AccountName=me;AccountKey={KEY}==;"},
        {"url": f"https://host/quotes?symbol=X&apikey={KEY}&n=3"},
        {"url": f"https://host/quotes?key={KEY}"},
        {"url": f"https://{KEY}@host/repo.git"},
        {"url": f"https://host/hooks/T01/{KEY}abcde"},
        {"options": json.dumps({"access_token": KEY})},
        {"account": f"sk-{KEY}"},
        {"identity": f"-----BEGIN RSA PRIVATE KEY-----\n{KEY}\n-----END RSA PRIVATE KEY-----"},
    ],
    ids=lambda kwargs: repr(kwargs).replace(KEY, "")[:40],
)
def test_a_credential_is_found_and_masked(kwargs):
    masked = credentials.masked(kwargs)
    assert KEY not in repr(masked)
    assert credentials.missing_from(masked) == list(credentials.among(kwargs)) == list(kwargs)
    assert credentials.masked(masked) is masked


@pytest.mark.parametrize("key", ["my-secret-key", "abcd-1234-efgh", "3fa85f64-5717-4562-b3fc"])
def test_a_key_with_hyphens_is_one(key):
    assert credentials.found_in({"key": key}) == credentials.found_in({"feed_key": key}) == [key]


def test_masking_keeps_the_rest():
    kwargs = {"db": "mysql://me:pw@host/a?ssl=1", "login": {"user": "me", "password": 123456}}
    assert credentials.masked(kwargs) == {
        "db": "mysql://me:<credential>@host/a?ssl=1",
        "login": {"user": "me", "password": "<credential>"},
    }


def test_ordinary_arguments_are_no_credentials():
    kwargs = dict(
        obs_key="desired_goal",
        image_key="camera_0",
        obs_keys=["observation", "robot0_eef_pos"],
        keys=["robot0_proprio-state", "object-state"],
        goal_key="desired-goal",
        use_token=True,
        key_color="red",
        key=3,
        max_tokens=4096,
        pad_token="<pad>",
        secret_door="left",
        password_length=8,
        api_key=None,
        api_key_env="BROKER_KEY",
        key_file="keys/service.json",
        objects=["token", "wall"],
        url="https://example.invalid:8080/@me/data/2024-01-02_prices.csv?version=3",
        task="sk-learn-style-long-task-name",
        mission="pick up the key: then open the door",
        desc=["S***", "*@:G"],
        prices=np.zeros(3),
    )
    assert credentials.among(kwargs) == {}


def test_a_run_holds_none_and_asks_for_it(tmp_path, capsys):
    path, options = tmp_path / "run", ("delay=2", "--eval-env-kwargs", f"api_key={KEY}")
    assert train(path, *GIVEN, *options, env=BROKER, steps=40) == 0
    for command in ["eval", path], ["resume", path, "--steps=80"], ["train", "--config", path]:
        assert run(*command) == 2
        assert "api_key" in capsys.readouterr().err
    assert run("eval", path, *GIVEN) == 0
    assert run("resume", path, "--steps=80", *GIVEN) == 2
    assert "eval_env_kwargs api_key" in capsys.readouterr().err
    assert run("resume", path, "--steps=80", *GIVEN, *options[1:]) == 0
    assert run("train", "--config", path, "--out", tmp_path / "again", *GIVEN, *options[1:]) == 0
    assert run("report", path, "--no-audit") == 0
    assert not (path / "changes.json").exists()
    agent = recurl.load(path, env_kwargs={"api_key": KEY})
    assert recurl.evaluate(agent, episodes=1).lengths == [3]
    agent.save(tmp_path / "copy")
    print(agent, agent.settings, agent.settings.env_kwargs)
    assert_nowhere(tmp_path, capsys)


@pytest.mark.parametrize("env", [BROKER, Broker, f"{__name__}:Broker"])
@pytest.mark.parametrize("more", [{"typo": 1}, {"fails": True}])
def test_errors_do_not_show_it(env, more, tmp_path):
    settings = small(env_kwargs={"api_key": KEY} | more)
    with pytest.raises((RecurlError, ConnectionError), match=r"typo|No answer") as caught:
        recurl.train(recurl.PPO(env, **settings), tmp_path / "run", 10)
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_an_error_that_words_itself_is_replaced():
    kept_out = credentials.kept_out_of_errors({"token": KEY})
    with pytest.raises(RuntimeError, match=r"FileNotFoundError.*<credential>"), kept_out:
        open(f"missing/{KEY}")  # noqa: SIM115


def test_bad_flags_and_configs_are_not_quoted_with_it(tmp_path, capsys):
    (config := tmp_path / "c.toml").write_text(f"[env_kwargs]\npassword = {KEY}")
    assert run("train", BROKER, "--config", config) == 2
    assert run("train", BROKER, f"api_key={KEY}") == 2
    assert run("train", BROKER, *GIVEN, "delay") == 2
    assert KEY not in capsys.readouterr().err


def test_an_older_run_that_holds_one_opens_and_passes_none_on(tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(credentials, "_mask", lambda value, *_: value)
        train(tmp_path / "old", *GIVEN, env=BROKER, steps=40)
    assert KEY in (tmp_path / "old" / "config.json").read_text()
    (new := tmp_path / "new").mkdir()
    assert run("eval", tmp_path / "old") == 0
    assert run("report", tmp_path / "old", "--no-audit", "--out", new / "report.html") == 0
    recurl.resume(tmp_path / "old", steps=80).save(new / "agent")
    assert_nowhere(new, capsys)


@pytest.mark.slow
def test_a_study_holds_none_and_goes_on_with_another(tmp_path, capsys):
    path = tmp_path / "study"
    assert run("tune", BROKER, *GIVEN, *study_flags(trials=1), "--out", path) == 0
    assert run("resume", path, "--trials=2") == 2
    assert "Give api_key again" in capsys.readouterr().err
    assert run("resume", path, "--trials=2", "--env-kwargs", f"api_key={KEY}2") == 0
    assert run("resume", path, *GIVEN, "delay=2") == 2
    assert run("tune", BROKER, *GIVEN, "fails=1", *study_flags(), "--out", tmp_path / "bad") == 2
    assert run("report", path, "--no-audit") == 0
    assert trees.read(path / "study.json")["plan"]["trials"] == 2
    assert_nowhere(tmp_path, capsys)


@pytest.mark.slow
def test_the_seeds_processes_get_it(tmp_path, capsys):
    env, seeds = f"{__name__}:Broker", ("--seeds", 0)
    assert run("train", env, *GIVEN, *seeds, "--steps=1", "--out", tmp_path / "seeds") == 0
    assert run("train", env, *GIVEN, "--seed=0", "--steps=1", "--out", tmp_path / "alone") == 0
    assert_same_run(tmp_path / "seeds" / "seed-0", tmp_path / "alone")
    assert_nowhere(tmp_path, capsys)


@pytest.mark.parametrize("command", [["tune"], ["train", "--seeds", 0]])
def test_none_goes_to_a_cluster(command, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("recurl.pools.cluster.RayPool.__init__", pytest.fail)
    assert run(command[0], BROKER, *GIVEN, *command[1:], "--ray=auto", "--out", tmp_path / "o") == 2
    assert "none is sent to a cluster" in capsys.readouterr().err
    assert not (tmp_path / "o").exists()


def test_a_pickled_actor_holds_none():
    actor = recurl.PPO(Broker, **small(env_kwargs={"api_key": KEY})).actor()
    assert KEY.encode() not in pickle.dumps(actor)


@pytest.mark.parametrize("way", ["env_kwargs", "partial", "call"])
def test_an_agent_that_holds_one_is_copied_but_not_pickled(way):
    if way == "env_kwargs":
        agent = recurl.PPO(Broker, **small(env_kwargs={"api_key": KEY}))
    elif way == "partial":
        agent = recurl.PPO(functools.partial(Broker, api_key=KEY), **small())
    else:
        agent = recurl.PPO(lambda: Broker("madeUp"), **small())
        agent.envs.call("log_in", api_key=KEY)
    with pytest.raises(RecurlError, match=r"would hold the credential in (api_key|log_in)"):
        pickle.dump(agent, file := io.BytesIO())
    assert not file.getvalue()
    assert copy.deepcopy(agent).learn(1).steps > agent.steps
