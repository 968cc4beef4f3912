"""A run that is stopped, in whatever way, and resumed must equal one that was left alone."""

import errno
import os
import signal
import time

import gymnasium as gym
import numpy as np
import pytest

import recurl
from recurl.envs.vector import action_log
from recurl.runs import folder
from recurl.runs.config import read_config
from recurl.runs.logs import read_metrics
from recurl.settings.common import CORES
from tests.envs import CueRecall
from tests.runs.helpers import (
    CARTPOLE,
    assert_same_run,
    at_call,
    files,
    finished,
    fork,
    register,
    run,
    steps_saved,
    train,
)

NEW_EPISODES = "new episodes start"


def signalled(owner, name, number, sent, command, *arguments, **keywords):
    """The exit code of a command that gets the signal `sent` in call `number` of `owner.name`."""

    def child():
        at_call(owner, name, number, lambda: os.kill(os.getpid(), sent))
        return command(*arguments, **keywords)

    return finished(fork(child))


def interrupted(out, sent=signal.SIGTERM, update=4, **settings):
    code = signalled(recurl.Agent, "_update_once", update, sent, train, out, **settings)
    assert code == 128 + sent


@pytest.mark.parametrize("algorithm", ["ppo", "reinforce", "r2d2"])
@pytest.mark.slow
def test_five_kills_change_nothing(tmp_path, algorithm, capfd):
    steps = {"reinforce": 1200}.get(algorithm, 400)
    options = {"algorithm": algorithm, "steps": steps, "checkpoint_every": 30}
    options |= {"prev_action": True, "prev_reward": True, "num_layers": 2}
    alone, killed = tmp_path / "alone", tmp_path / "killed"
    assert train(alone, **options) == 0

    kill = recurl.Agent, "_update_once", 3, signal.SIGKILL
    assert signalled(*kill, train, killed, **options) == -signal.SIGKILL
    for moment in kill, (os, "fsync", 9, signal.SIGKILL), kill, (os, "fsync", 20, signal.SIGKILL):
        assert signalled(*moment, run, "resume", killed) == -signal.SIGKILL
    assert 0 < recurl.load(killed).steps < steps
    assert run("resume", killed) == 0
    assert_same_run(killed, alone)
    assert NEW_EPISODES not in capfd.readouterr().err


@pytest.mark.slow
def test_a_kill_in_any_write_leaves_no_folder_or_one_that_opens(tmp_path):
    options = {"steps": 60, "checkpoint_every": 1}
    train(tmp_path / "alone", **options)
    for number in (3, 12, 15, 17, 20, 22, 24, 27, 29):
        out = tmp_path / str(number)
        assert signalled(os, "fsync", number, signal.SIGKILL, train, out, **options) < 0
        if out.exists():
            assert recurl.load(out).steps == steps_saved(out)
        assert (run("resume", out) if out.exists() else train(out, **options)) == 0
        assert_same_run(out, tmp_path / "alone")
        assert not list(out.rglob("*.partial"))


def test_a_start_killed_in_an_empty_folder_can_be_made_again(tmp_path):
    assert signalled(os, "fsync", 2, signal.SIGKILL, train, tmp_path) == -signal.SIGKILL
    assert train(tmp_path) == 0


@pytest.mark.parametrize(
    "options",
    [
        *({"core": core} for core in CORES),
        {"env": register(CueRecall), "trial_episodes": 3, "shared_core": False, "bptt_length": 3},
        {"env": "Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3"},  # masks
        {"env": "Blackjack-v1"},  # a Tuple, and episodes of one step
        {"env": "Pendulum-v1", "algorithm": "a2c"},
    ],
    ids=str,
)
@pytest.mark.slow
def test_sigterm_saves_and_resuming_is_exact(tmp_path, options, capfd):
    train(tmp_path / "alone", **options)
    interrupted(tmp_path / "stopped", **options)
    assert steps_saved(tmp_path / "stopped") == read_metrics(tmp_path / "alone")[3]["steps"]
    assert run("resume", tmp_path / "stopped") == 0
    assert_same_run(tmp_path / "stopped", tmp_path / "alone")
    assert NEW_EPISODES not in capfd.readouterr().err


def test_ctrl_c_saves_and_says_how_to_carry_on(tmp_path, capfd):
    interrupted(tmp_path / "my run", signal.SIGINT)
    assert steps_saved(tmp_path / "my run") > 0
    assert f"recurl resume '{tmp_path}/my run'" in capfd.readouterr().out


@pytest.mark.slow
def test_episodes_longer_than_the_journals_trimming_resume_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(action_log, "_TRIM_EVERY", 2)
    train(tmp_path / "alone", steps=400)
    interrupted(tmp_path / "stopped", update=12, steps=400)
    run("resume", tmp_path / "stopped")
    assert_same_run(tmp_path / "stopped", tmp_path / "alone")


class OwnNoise(CueRecall):
    def step(self, action):
        observation, *rest = super().step(action)
        return observation + np.float32(np.random.default_rng().random()), *rest


class HiddenCounter(CueRecall):
    """Its observations replay exactly, but its rewards depend on earlier episodes."""

    total = 0

    def step(self, action):
        self.total += 1
        observation, _, *rest = super().step(action)
        return observation, self.total, *rest


def vectorized():
    return gym.make_vec("CartPole-v1", 3, "sync")


@pytest.mark.parametrize(
    "env", [register(OwnNoise), register(HiddenCounter), f"{__name__}:vectorized", "CartPole-v1"]
)
def test_envs_that_cannot_be_rebuilt_start_anew_and_say_so(tmp_path, env, capsys, monkeypatch):
    if env == "CartPole-v1":
        monkeypatch.setattr(action_log, "LONGEST_EPISODE", 1)
    interrupted(tmp_path, env=env)
    assert run("resume", tmp_path, "--allow-import", __name__) == 0
    assert NEW_EPISODES in capsys.readouterr().err
    assert steps_saved(tmp_path) >= 200


@pytest.mark.slow
def test_a_finished_run_is_left_alone_and_steps_extend_it(tmp_path):
    short, long = tmp_path / "short", tmp_path / "long"
    train(short, steps=100, learning_rate_schedule="constant")
    train(long, steps=250, learning_rate_schedule="constant")
    before = files(short)
    assert run("resume", short) == run("resume", short, "--steps", 50) == 0
    assert files(short) == before

    kill = recurl.Agent, "_update_once", 1, signal.SIGKILL
    signalled(*kill, run, "resume", short, "--steps", "2.5e2")
    assert run("resume", short) == 0  # the new total is not forgotten
    assert_same_run(short, long)


@pytest.mark.slow
def test_a_run_that_reached_its_return_is_finished_until_extended(tmp_path):
    train(tmp_path, steps=5000, stop_at_return=5)
    reached = steps_saved(tmp_path)
    assert read_metrics(tmp_path)[-2]["episodes"] < 20 <= read_metrics(tmp_path)[-1]["episodes"]
    run("resume", tmp_path)
    assert steps_saved(tmp_path) == reached
    run("resume", tmp_path, "--steps", reached + 100)
    assert steps_saved(tmp_path) >= reached + 100


@pytest.mark.parametrize("pattern", ["agent.json", "agent-*", "training.json", "training-*"])
@pytest.mark.slow
def test_a_damaged_checkpoint_falls_back_with_a_warning(tmp_path, pattern, capsys):
    train(tmp_path / "alone", checkpoint_every=50)
    train(out := tmp_path / "damaged", checkpoint_every=50)
    newest, older = folder.checkpoints(out)
    (victim,) = newest.glob(pattern)
    victim.write_bytes(victim.read_bytes()[:-9])
    if pattern.startswith("agent"):
        assert recurl.load(out).steps == folder.steps_of(older)
    assert run("resume", out) == 0
    assert f"{victim} is damaged" in capsys.readouterr().err
    assert_same_run(out, tmp_path / "alone")
    assert len(list(out.rglob("*.damaged"))) == 1


def test_with_every_checkpoint_damaged_nothing_is_touched(tmp_path, capsys):
    train(tmp_path)
    for victim in tmp_path.rglob("agent.json"):
        victim.write_text("{}")
    before = files(tmp_path)
    assert run("resume", tmp_path) == 2
    assert "is damaged" in capsys.readouterr().err
    assert files(tmp_path) == before


@pytest.mark.parametrize("write", [10, 12, 15])
def test_a_full_disk_loses_nothing(tmp_path, write, monkeypatch, capsys):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    train(tmp_path / "alone", checkpoint_every=50)
    with monkeypatch.context() as patch:
        patch.setattr("recurl.storage.files.rename", lambda old, new: old.replace(new))
        at_call(os, "fsync", write, full, patch.setattr)
        assert train(tmp_path / "full", checkpoint_every=50) == 2
    assert "No space left" in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.partial"))
    assert run("resume", tmp_path / "full") == 0
    assert_same_run(tmp_path / "full", tmp_path / "alone")


class Fragile(CueRecall):
    """Breaks at its 30th step; in a worker, takes the process with it."""

    total = 0

    def __init__(self, fatal=False):
        super().__init__()
        self.fatal = fatal

    def step(self, action):
        self.total += 1
        if self.total == 30 and self.fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.total == 30:
            raise OSError("the simulator is gone")
        return super().step(action)


def dying_workers():
    return gym.vector.AsyncVectorEnv([lambda: Fragile(fatal=True), CueRecall], context="fork")


@pytest.mark.parametrize(
    ("env", "cause"),
    [(register(Fragile), "the simulator is gone"), (f"{__name__}:dying_workers", "worker")],
)
def test_a_failing_env_ends_the_run_with_its_cause_and_a_checkpoint(tmp_path, env, cause, capfd):
    began = time.monotonic()
    assert finished(fork(train, tmp_path, env=env, num_envs=2)) > 0
    assert time.monotonic() - began < 50  # no hang
    assert cause in capfd.readouterr().err
    assert steps_saved(tmp_path) == read_metrics(tmp_path)[-1]["steps"] > 0
    assert run("resume", tmp_path, "--env", register(CueRecall)) == 0


class Annealed(recurl.PPO):
    """A user's algorithm, with state in plain attributes."""

    def build(self):
        super().build()
        self.weight, self.noise = 1.0, np.random.default_rng(5)

    def losses(self, batch):
        self.weight *= 0.9 + 0.1 * self.noise.random()
        losses = super().losses(batch)
        return losses | {"value": self.weight * losses["value"]}


def test_a_users_algorithm_resumes_exactly(tmp_path):
    options = {"algo": f"{__name__}:Annealed"}
    assert train(tmp_path / "alone", **options) == 0
    interrupted(tmp_path / "stopped", **options)
    assert run("resume", tmp_path / "stopped") == 0
    assert type(recurl.load(tmp_path / "stopped")) is Annealed
    assert_same_run(tmp_path / "stopped", tmp_path / "alone")


@pytest.mark.parametrize("is_made", [False, True])
@pytest.mark.slow
def test_resuming_on_an_env_from_python_keeps_the_runs_id(tmp_path, is_made):
    def make():
        return gym.make(CARTPOLE, max_episode_steps=4)

    train(tmp_path, "--env-kwargs", "max_episode_steps=4", steps=1)
    agent = recurl.resume(tmp_path, env=make() if is_made else make, steps=50)
    assert recurl.audit(agent, updates=1, episodes=1).env_steps
    assert recurl.evaluate(recurl.load(tmp_path), episodes=2).lengths == [4, 4]
    assert read_config(tmp_path / "config.json")["env"] == CARTPOLE
    assert recurl.resume(tmp_path, steps=100).steps >= 100


class Counting(recurl.A2C):
    def build(self):
        super().build()
        self.count, self.discount = 0, self.settings.gamma

    def update(self, rollout):
        self.count += 1
        super().update(rollout)


def test_a_finished_run_gives_back_its_agents_numbers(tmp_path):
    agent = Counting(CARTPOLE, num_envs=2, rollout_length=8)
    recurl.train(agent, tmp_path, 50)
    assert recurl.resume(tmp_path).count == agent.count > 0


def test_a_copy_of_a_changed_setting_follows_it(tmp_path):
    recurl.train(Counting(CARTPOLE, num_envs=2, rollout_length=8), tmp_path, 1)
    agent = recurl.resume(tmp_path, steps=17, gamma=0.5)
    assert (agent.discount, agent.count) == (0.5, 2)


def test_the_weights_shapes_cannot_change_on_resuming(tmp_path, capsys):
    train(tmp_path, steps=1)
    assert run("resume", tmp_path, "--hidden-size", "1") == 2
    assert "hidden_size cannot change" in capsys.readouterr().err
