"""An audit leaves every file as it was."""

import contextlib
import ctypes
import gc
import io
import json
import multiprocessing
import os
import queue
import sqlite3
import subprocess
import sys
import tempfile
import traceback
import weakref
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import recurl
from recurl.auditing import Report
from recurl.auditing.sandbox import process, view
from recurl.cli import main
from tests.audit.corpus.worlds import Drift
from tests.audit.test_rewards import halving, reinforce

USER = 12345
SMALL = {"num_envs": 2, "rollout_length": 16, "epochs": 1, "hidden_size": 8, "seed": 0}
LOGGED_ENV = """
import subprocess, gymnasium as gym
subprocess.run("echo imported >> notes.txt", shell=True)
def make():
    subprocess.run("echo made >> notes.txt", shell=True)
    return gym.make("CartPole-v1", max_episode_steps=9).env
gym.register("Logged-v0", make, max_episode_steps=9)
"""
TRAIN = """
import os, subprocess, h5py, gymnasium as gym, numpy as np, torch
env, net = gym.make("CartPole-v1"), torch.nn.Linear(4, 2)
optimizer, log = torch.optim.Adam(net.parameters()), h5py.File("log.h5", "a")
subprocess.run("rm notes.txt; touch new.txt", shell=True, check=True)
mapped = np.memmap("replay.bin", np.float32, "w+", shape=2**29)
for episode in range(1000):
    obs, done, logs = env.reset(seed=episode)[0], False, []
    while not done:
        policy = torch.distributions.Categorical(logits=net(torch.tensor(obs)))
        logs.append(policy.log_prob(action := policy.sample()))
        obs, mapped[len(logs) - 1], done, *_ = env.step(int(action))
    log[str(episode)] = mapped[: len(logs)]
    returns = torch.tensor(log[str(episode)][:]).flip(0).cumsum(0).flip(0)
    optimizer.zero_grad()
    (-torch.stack(logs) * returns).mean().backward()
    optimizer.step()
    os.mkdir(f"step{episode}")
    torch.save(net.state_dict(), f"step{episode}/new.pt")
    os.replace(f"step{episode}/new.pt", "model.pt")
    net.load_state_dict(torch.load("model.pt"))
"""


def passes_in_a_fork(function):
    if not (pid := os.fork()):
        try:
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.fixture(scope="module")
def _has_sandbox():
    if sys.platform != "linux" or subprocess.run("unshare -Urm true", shell=True).returncode:
        pytest.skip("this system has no user namespaces")


@pytest.fixture
def folder(monkeypatch):
    """Other users can reach it, unlike `tmp_path`."""
    with tempfile.TemporaryDirectory(prefix="a, b: ") as name:
        monkeypatch.chdir(name)
        Path("old").mkdir()
        for file in ("model.pt", "notes.txt", "old/log.txt"):
            Path(file).write_text("kept")
        for path in (Path(name), *Path(name).rglob("*")):
            path.chmod(0o777)
        yield Path(name)


@pytest.mark.usefixtures("_has_sandbox")
@pytest.mark.parametrize("who", ["this user", "another user", "another user, beside a mount"])
def test_changes_are_seen_inside_and_not_outside(folder, who):
    if who != "this user" and os.geteuid():
        pytest.skip("only root can become another user")

    def change():
        if "mount" in who:
            view._unshare()
            view._mount("none", "/", None, view._MS_RPRIVATE)
            view._mount(folder / "old", folder / "old", None, view._MS_RBIND)
        if who != "this user":
            os.setgid(USER)
            os.setuid(USER)
            ctypes.CDLL(None).prctl(4, 1)  # dumpable again, as after a login
        view.enter()
        Path("model.pt").write_text("new")
        subprocess.run(f"rm notes.txt; echo more >> old/log.txt; : > /dev/shm/{USER}", shell=True)
        assert passes_in_a_fork(branch)
        assert sorted(os.listdir()) == ["model.pt", "old"]
        assert Path("old/log.txt").read_text() == "keptmore\n"
        assert Path("model.pt").read_text() == "new"
        assert os.path.exists(f"/dev/shm/{USER}")

    def branch():
        view.enter()
        assert sorted(os.listdir()) == ["model.pt", "old"]
        assert Path("model.pt").read_text() == "new"
        os.replace("model.pt", "moved.pt")

    before = contents(folder)
    assert passes_in_a_fork(change)
    assert contents(folder) == before
    assert not os.path.exists(f"/dev/shm/{USER}")


@pytest.mark.slow
@pytest.mark.usefixtures("_has_sandbox")
def test_a_script_and_its_replays_read_back_what_they_write_and_change_nothing(folder, tmp_path):
    pytest.importorskip("h5py").File("log.h5", "w").close()
    Path("train.py").write_text(TRAIN)
    before, out = contents(folder), tmp_path / "report.json"
    brief = ["--updates", "3", "--episodes", "6", "--seconds", "600"]
    assert main(["audit", "train.py", "--json", str(out), *brief]) == 0
    assert json.loads(out.read_text())["credit_map"]
    assert contents(folder) == before


@pytest.mark.usefixtures("_has_sandbox")
def test_a_script_that_kills_its_process_is_unchecked(folder, capsys):
    Path("train.py").write_text("import os; os._exit(7)")
    assert main(["audit", "train.py"]) == 3
    assert "status 7" in capsys.readouterr().out


@pytest.fixture
def _no_view(monkeypatch):
    def deny():
        raise PermissionError

    monkeypatch.setattr(view, "_unshare", deny)


@pytest.fixture
def _no_sandbox(_no_view, monkeypatch):
    monkeypatch.setattr(view, "_LANDLOCK_CREATE", -1)


@pytest.fixture
def _read_only(_no_view):
    if sys.platform != "linux" or ctypes.CDLL(None).syscall(view._LANDLOCK_CREATE, None, 0, 1) < 0:
        pytest.skip("this system has no Landlock")


@pytest.mark.usefixtures("_no_sandbox")
@pytest.mark.parametrize(
    ("answer", "flags", "runs"),
    [(None, [], False), ("\n", [], False), ("y\n", [], True), (None, ["--no-sandbox"], True)],
)
def test_without_a_sandbox_it_asks_first(folder, monkeypatch, capsys, answer, flags, runs):
    monkeypatch.setattr(sys, "stdin", io.StringIO(answer or "y\n"))
    for stream in (sys.stdin, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: answer is not None)
    Path("train.py").write_text("open('ran', 'w').close()")
    assert main(["audit", "train.py", *flags]) == (3 if runs else 2)
    assert Path("ran").exists() == runs
    assert ("--no-sandbox" in capsys.readouterr().err) != runs


@pytest.mark.usefixtures("_no_sandbox")
def test_without_a_sandbox_a_block_runs_only_if_a_notebook_s_user_agrees(monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    ran = []
    with pytest.raises(recurl.RecurlError, match="sandbox=False"), recurl.audit_training():
        ran.append("unasked")
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    monkeypatch.setattr("builtins.input", lambda question: "yes")
    with recurl.audit_training():
        ran.append("agreed")
    assert ran == ["agreed"]


@pytest.mark.slow
@pytest.mark.usefixtures("_no_sandbox")
def test_without_a_sandbox_only_an_agent_that_runs_no_code_of_yours_is_audited(monkeypatch):
    class Mine(recurl.PPO):
        pass

    monkeypatch.setattr(sys, "stdin", None)
    stock = recurl.PPO("CartPole-v1", **SMALL)
    assert recurl.audit(stock, updates=1, episodes=1, only="state").updates
    for agent, env in [(Mine("CartPole-v1", **SMALL), None), (stock, gym.make("CartPole-v1"))]:
        with pytest.raises(recurl.RecurlError, match="sandbox=False"):
            recurl.audit(agent, env)


def test_a_fork_that_cannot_train_is_no_sandbox(monkeypatch):
    def refuse():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", refuse)
    with pytest.raises(view.NoSandbox, match=r"GPU|Linux"):
        process.Sandboxed()


def count(database):
    with contextlib.closing(sqlite3.connect(database)) as connection:
        return connection.execute("select count(*) from log").fetchone()[0]


@pytest.fixture
def database(folder):
    with contextlib.closing(sqlite3.connect("log.db", isolation_level=None)) as connection:
        connection.execute("create table log (x)")
        yield connection


@pytest.mark.usefixtures("_has_sandbox")
def test_a_block_changes_no_file_even_through_what_was_open_before(folder, database):
    mapped = np.memmap("mapped.bin", np.uint8, "w+", shape=4)
    with open("notes.txt", "a") as log:
        before = contents(folder)
        with recurl.audit_training():
            torch.save(1, "model.pt")
            database.execute("insert into log values (1)")
            assert (torch.load("model.pt"), count("log.db")) == (1, 1)
            subprocess.run("rm -r old; touch new", shell=True, check=True)
            print("more", file=log, flush=True)
            mapped[:] = 7
            mapped.flush()
    assert contents(folder) == before
    database.execute("insert into log values (2)")
    assert count("log.db") == 1


@pytest.mark.usefixtures("_read_only")
def test_where_files_can_only_be_read_only_plain_saves_are_skipped(folder, database):
    before = contents(folder)
    with recurl.audit_training():
        os.makedirs("runs/1")
        torch.save(1, "runs/1/draft.pt")
        os.replace("runs/1/draft.pt", "model.pt")
        Path("notes.txt").write_text("new")
        with pytest.raises(PermissionError):
            torch.load("model.pt")
        assert subprocess.run("rm notes.txt", shell=True, capture_output=True).returncode
        (scratch := Path(tempfile.mkdtemp(), "x")).write_text("mine")
        assert scratch.read_text() == "mine"
        multiprocessing.get_context("fork").Lock()
    with pytest.raises(sqlite3.OperationalError, match="sandbox=False"), recurl.audit_training():
        database.execute("insert into log values (1)")
    assert contents(folder) == before


@pytest.mark.slow
@pytest.mark.usefixtures("_read_only")
def test_rewards_are_followed_where_files_are_read_only(folder):
    before = contents(folder)
    with recurl.audit_training(updates=3, episodes=6, seconds=600) as report:
        reinforce(Drift(), halving, lambda: torch.save(1, "model.pt"))
    assert report.verdict == "clean", str(report)
    assert contents(folder) == before


@pytest.mark.parametrize("system", ["_has_sandbox", "_read_only"])
def test_a_folder_can_be_left_real(folder, request, system):
    def write():
        for name in ("notes.txt", "old/log.txt"):
            Path(name).write_text("new")
        return Report()

    request.getfixturevalue(system)
    process.run(write, 60, but=[folder / "old"])
    assert (Path("notes.txt").read_text(), Path("old/log.txt").read_text()) == ("kept", "new")


@pytest.mark.usefixtures("_has_sandbox")
def test_a_block_runs_once_and_elsewhere():
    def tracer(*_):
        return None

    ran, before = [], sys.gettrace()
    sys.settrace(tracer)
    try:
        with recurl.audit_training() as report:
            try:
                ran.append("body")
            finally:
                ran.append("finally")
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    names = {"recurl": recurl, "ran": ran}
    exec("with recurl.audit_training() as report: ran.append('a cell of a notebook')", names)
    assert (ran, report.verdict, names["report"].verdict) == ([], "unchecked", "unchecked")


@pytest.mark.usefixtures("_has_sandbox")
def test_a_block_s_error_comes_back_as_it_was():
    class Local(Exception):
        pass

    with pytest.raises(Local, match="why") as caught, recurl.audit_training():
        raise Local("why")
    assert 'raise Local("why")' in caught.value.__notes__[0]
    with pytest.raises(RuntimeError, match="Local"), recurl.audit_training():
        raise Local(lambda: "no pickle")


def test_a_block_that_cannot_be_skipped_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    with contextlib.ExitStack() as stack, pytest.raises(recurl.RecurlError, match="plain `with"):
        stack.enter_context(recurl.audit_training())


@pytest.mark.usefixtures("_has_sandbox")
def test_a_block_waits_for_no_thread_that_was_left_behind():
    events = queue.Queue(1)
    torch.set_num_threads(2)
    try:
        torch.ones(2**20).exp()
        with recurl.audit_training(seconds=60) as report:
            for _ in range(3):
                events.put(torch.ones(2**20).exp())
            events.join()
            (env := Drift()).reset()
            env.step(0)
    finally:
        torch.set_num_threads(1)
    assert report.env_steps == 1


@pytest.mark.usefixtures("_has_sandbox")
def test_garbage_from_before_is_not_finalised_in_the_fork():
    """There, a destructor that joins its threads, as ONNX Runtime's does, would wait for ever."""
    finalised_in, garbage = [], Drift()
    garbage.itself = garbage
    weakref.finalize(garbage, lambda: finalised_in.append(os.getpid()))
    gc.collect()  # it is old now, so only a full collection finds it
    del garbage

    def audit():
        gc.collect()
        return Report(unchecked=finalised_in)

    assert process.run(audit, seconds=60).unchecked == [os.getpid()]


@pytest.mark.slow
@pytest.mark.usefixtures("_has_sandbox")
def test_an_env_s_log_outlives_the_audit_of_its_agent_and_of_its_run(folder, monkeypatch):
    Path("logged_env.py").write_text(LOGGED_ENV)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    try:
        (agent := recurl.PPO("logged_env:Logged-v0", **SMALL)).save("run")
        before = contents(folder)
        assert recurl.audit(agent, updates=1, episodes=1, only="state").updates
    finally:
        del sys.modules["logged_env"], gym.registry["Logged-v0"]
    brief = ["--updates", "2", "--episodes", "2", "--only", "state", "--seconds", "600"]
    assert main(["audit", "run", "--allow-import", "logged_env", *brief]) == 0
    assert contents(folder) == before
