"""An audit leaves every file as it was."""

import ctypes
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import gymnasium as gym
import pytest
import torch

import recurl
from recurl.auditing import sandbox
from recurl.cli import main

USER = 12345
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
            sandbox._unshare()
            sandbox._mount("none", "/", None, sandbox._MS_RPRIVATE)
            sandbox._mount(folder / "old", folder / "old", None, sandbox._MS_RBIND)
        if who != "this user":
            os.setgid(USER)
            os.setuid(USER)
            ctypes.CDLL(None).prctl(4, 1)  # dumpable again, as after a login
        sandbox.enter()
        Path("model.pt").write_text("new")
        subprocess.run(f"rm notes.txt; echo more >> old/log.txt; : > /dev/shm/{USER}", shell=True)
        assert passes_in_a_fork(branch)
        assert sorted(os.listdir()) == ["model.pt", "old"]
        assert Path("old/log.txt").read_text() == "keptmore\n"
        assert Path("model.pt").read_text() == "new"
        assert os.path.exists(f"/dev/shm/{USER}")

    def branch():
        sandbox.enter()
        assert sorted(os.listdir()) == ["model.pt", "old"]
        assert Path("model.pt").read_text() == "new"
        os.replace("model.pt", "moved.pt")

    before = contents(folder)
    assert passes_in_a_fork(change)
    assert contents(folder) == before
    assert not os.path.exists(f"/dev/shm/{USER}")


@pytest.mark.usefixtures("_has_sandbox")
def test_writing_can_be_forbidden_instead(folder):
    def change():
        sandbox.forbid_writing()
        Path(os.devnull).write_text("")
        for attempt in (Path("model.pt").unlink, Path("new").touch, Path("new").mkdir):
            with pytest.raises(PermissionError):
                attempt()
        assert subprocess.run("echo > model.pt", shell=True, capture_output=True).returncode

    before = contents(folder)
    assert passes_in_a_fork(change)
    assert contents(folder) == before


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


@pytest.mark.parametrize(
    ("answer", "flags", "runs"),
    [(None, [], False), ("\n", [], False), ("y\n", [], True), (None, ["--no-sandbox"], True)],
)
def test_without_a_sandbox_it_asks_first(folder, monkeypatch, capsys, answer, flags, runs):
    def deny():
        raise PermissionError

    monkeypatch.setattr(sandbox, "_unshare", deny)
    monkeypatch.setattr(sys, "stdin", io.StringIO(answer or "y\n"))
    for stream in (sys.stdin, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: answer is not None)
    Path("train.py").write_text("open('ran', 'w').close()")
    assert main(["audit", "train.py", *flags]) == (3 if runs else 2)
    assert Path("ran").exists() == runs
    assert ("--no-sandbox" in capsys.readouterr().err) != runs


def test_what_a_block_overwrites_or_deletes_is_put_back(folder):
    before = contents(folder)
    with recurl.audit_training():
        torch.save(1, "model.pt")
        assert torch.load("model.pt") == 1
        Path("draft").write_text("new")
        os.replace("draft", "notes.txt")
        shutil.rmtree("old")
    assert contents(folder) == before


@pytest.mark.slow
def test_an_env_s_log_outlives_the_audit_of_its_agent(folder):
    def make():
        Path("notes.txt").write_text("")
        return gym.make("CartPole-v1")

    agent = recurl.PPO(make, num_envs=2, rollout_length=8, epochs=1, hidden_size=8)
    Path("notes.txt").write_text("a week of episodes")
    recurl.audit(agent, updates=1, episodes=1, only="state")
    assert Path("notes.txt").read_text() == "a week of episodes"
