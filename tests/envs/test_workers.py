"""Envs in worker processes against the same envs in this one."""

import copy
import gc
import importlib
import itertools
import logging
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import recurl
from recurl import RecurlError
from recurl.cli import main
from recurl.envs.maker import EnvMaker
from recurl.envs.workers import WorkerEnvs, choice, waiting
from recurl.stateful import CannotRestore

SIZE = 5
SMALL = dict(num_envs=SIZE, rollout_length=16, hidden_size=8, seed=0)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")


class Walk(gym.Env):
    """Has masks and successes. `trouble(env)` runs in each step of the env seeded with 3."""

    observation_space = spaces.Dict(at=spaces.Box(-99, 99, (2, 2)), side=spaces.Discrete(2))
    action_space = spaces.Discrete(3)

    def __init__(self, trouble=None, pace=1.0):
        self.trouble, self.pace, self.is_third = trouble, pace, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_third = self.is_third if seed is None else seed == 3
        self.at = self.np_random.normal()
        return self.look()

    def step(self, action):
        self.at += self.pace * (action - 1) + self.np_random.normal()
        if self.trouble and self.is_third:
            self.trouble(self)
        observation, info = self.look()
        return observation, self.at, abs(self.at) > 4, self.np_random.random() < 0.05, info

    def look(self):
        side = int(self.at > 0)
        info = {"action_mask": np.arange(3) != side, "is_success": bool(side)}
        return {"at": np.full((2, 2), self.at, np.float32), "side": side}, info


@pytest.fixture(autouse=True)
def _no_process_is_left():
    before = set(multiprocessing.active_children())
    yield
    gc.collect()
    assert set(multiprocessing.active_children()) <= before


@pytest.fixture
def spawn():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


def opened(env, workers, trial_episodes=1):
    maker = EnvMaker(env, {})
    envs = maker.open(SIZE, trial_episodes, True, maker.plan_workers(workers, SIZE))
    assert isinstance(envs, WorkerEnvs) == bool(workers)
    envs.expect_checkpoints()
    return envs


def play(envs, steps, may_wait=False):
    played, waiting = [], np.zeros(SIZE, bool)
    for actions in np.random.default_rng(0).integers(2, size=(steps, SIZE)):
        played.append(step := envs.step(actions, waiting if may_wait else None))
        waiting = waiting | (step.terminated | step.truncated) & (np.arange(SIZE) > 1)
    return played


def assert_plays_alike(envs, plain):
    for seed, may_wait in ((1, False), (2, True)):
        np.testing.assert_equal(envs.reset(seed), plain.reset(seed))
        np.testing.assert_equal(play(envs, 60, may_wait), play(plain, 60, may_wait))


def assert_same_weights(agent, other):
    torch.testing.assert_close(agent.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("workers", "trials"), [(1, 1), (2, 3), (9, 1)])
def test_steps_as_without_workers(workers, trials):
    assert_plays_alike(opened(Walk, workers, trials), opened(Walk, 0, trials))


@pytest.mark.slow
@pytest.mark.usefixtures("spawn")
def test_spawned_workers_take_closures_and_ids_that_only_the_parent_registered(monkeypatch):
    class Local(gym.ActionWrapper):
        def action(self, action):
            return 1 - action

    spec = gym.envs.registration.EnvSpec("Local-v0", lambda: Local(gym.make("CartPole-v1")))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert_plays_alike(opened(lambda: gym.make("Local-v0"), 2), opened("Local-v0", 0))
    lock = threading.Lock()
    with pytest.raises(RecurlError, match="cannot be sent"):
        opened(lambda: lock and gym.make("CartPole-v1"), 2)


class Numbered(Walk):
    paces = None

    def __init__(self):
        super().__init__(pace=next(self.paces))


@pytest.mark.parametrize("paces", [itertools.count, lambda: (n / 2 for n in range(99))])
def test_envs_that_are_numbered_as_they_are_made_keep_their_numbers(paces, monkeypatch):
    def by_closure():
        own = paces()
        return lambda: Walk(pace=next(own))

    def by_class():
        monkeypatch.setattr(Numbered, "paces", paces())
        return Numbered

    for numbering in (by_closure, by_class):
        assert_plays_alike(opened(numbering(), 2), opened(numbering(), 0))


@pytest.mark.parametrize("name", ["PPO", "REINFORCE"])
def test_the_weights_are_the_same_for_any_number(name):
    alone, shared = (getattr(recurl, name)(Walk, workers=n, **SMALL).learn(200) for n in (0, 2))
    assert isinstance(shared.collector.envs, WorkerEnvs)
    assert_same_weights(alone, shared)


@pytest.mark.parametrize(("before", "after"), [(2, 3), (0, 2), (5, 0)])
def test_an_action_log_passes_between_any_numbers(before, after):
    envs, returns = opened(Walk, before), np.zeros(SIZE)
    envs.reset(0)
    for _ in range(25):
        (step,) = play(envs, 1)
        returns = np.where(step.terminated | step.truncated, 0, returns + step.reward)
    saved, other = copy.deepcopy(envs.state_dict()), opened(Walk, after)
    with pytest.raises(CannotRestore):
        other.load_state_dict(copy.deepcopy(saved), step.observations, returns + (np.arange(5) > 1))
    other.load_state_dict(saved, step.observations, returns)
    np.testing.assert_equal(play(other, 40), play(envs, 40))


@pytest.mark.slow
def test_a_run_resumes_exactly_and_frees_its_folder(tmp_path):
    whole = recurl.PPO(Walk, **SMALL).learn(400)
    recurl.train(recurl.PPO(Walk, workers=2, **SMALL), tmp_path / "run", steps=100)
    first = recurl.resume(tmp_path / "run", env=Walk, steps=200)
    resumed = recurl.resume(tmp_path / "run", env=Walk, steps=400, workers=3)
    assert (first.settings.workers, resumed.settings.workers) == (2, 3)
    assert_same_weights(resumed, whole)


def test_a_copy_carries_on_and_leaves_the_original_whole():
    agent = recurl.PPO(Walk, workers=2, **SMALL).learn(100)
    envs = agent.collector.envs
    copies = [copy.deepcopy(agent), pickle.loads(pickle.dumps(agent))]
    copy.deepcopy(agent).close()
    copies.append(copy.deepcopy(copies[0]))
    for other in copies:
        other.learn(100).close()
    assert_same_weights(agent.learn(100), recurl.PPO(Walk, **SMALL).learn(100).learn(100))
    assert agent.collector.envs is envs
    for other in copies:
        assert_same_weights(other, agent)


def rewards_of(envs):
    return [step.reward for step in play(envs, 9)]


@linux_only
def test_a_pool_gets_workers_of_its_own():
    envs = opened(Walk, 2)
    envs.reset(0)
    with multiprocessing.Pool(1) as pool:
        np.testing.assert_equal(pool.apply(rewards_of, (envs,)), rewards_of(envs))


def breaks(env):
    raise KeyError("no such gear")


def breaks_oddly(env):
    raise type("Odd", (Exception,), {})("no such gear")


@pytest.mark.parametrize(("trouble", "kind"), [(breaks, KeyError), (breaks_oddly, RuntimeError)])
def test_an_error_keeps_its_type_and_names_env_and_line(trouble, kind):
    envs = opened(lambda: Walk(trouble), 3)
    envs.reset(0)
    with pytest.raises(kind, match=r"(?s)no such gear.*env 3\..*in breaks"):
        play(envs, 1)
    assert_plays_alike_without_third(envs)


def assert_plays_alike_without_third(envs):
    plain = opened(Walk, 0)
    np.testing.assert_equal(envs.reset(10), plain.reset(10))
    np.testing.assert_equal(play(envs, 20), play(plain, 20))


def test_a_bad_value_names_its_env():
    def blinds(env):
        env.look = lambda: ({"at": np.zeros(3), "side": 0}, {})

    envs = opened(lambda: Walk(blinds), 2)
    envs.reset(0)
    with pytest.raises(RecurlError, match="must have shape") as caught:
        play(envs, 1)
    assert caught.value.index == 3


def test_a_dead_worker_is_reported_and_replaced():
    envs = opened(lambda: Walk(lambda env: os._exit(7)), 2)
    envs.reset(0)
    with pytest.raises(RecurlError, match="envs 2 to 4 died with exit code 7"):
        play(envs, 1)
    with pytest.raises(RecurlError, match="closed"):
        play(envs, 1)
    assert_plays_alike_without_third(envs)


@linux_only
def test_ctrl_c_spares_the_workers():
    def interrupts(env):
        os.kill(os.getpid(), signal.SIGINT)
        os.kill(os.getppid(), signal.SIGINT)

    envs = opened(lambda: Walk(interrupts), 2)
    workers = set(multiprocessing.active_children())
    envs.reset(0)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        play(envs, 1)
    signal.signal(signal.SIGINT, before)
    assert_plays_alike_without_third(envs)
    assert set(multiprocessing.active_children()) == workers


ORPHANS = """
import multiprocessing, os, signal, sys, time
import gymnasium as gym, numpy as np
from recurl.envs.maker import EnvMaker

class Hangs(gym.Wrapper):
    def step(self, action):
        os.kill(parent, signal.SIGKILL)
        sum(range(10**13))  # holds the interpreter's lock, as a solver in C would

parent = os.getpid()
envs = EnvMaker(lambda: Hangs(gym.make("CartPole-v1")), {}).open(2, 1, True, 2)
envs.reset(0)
print(*(child.pid for child in multiprocessing.active_children()), flush=True)
assert "/dev/shm" in open("/proc/self/maps").read()
print(*(line for line in open("/proc/self/maps") if "/dev/shm" in line), file=sys.stderr)
if sys.argv[1] == "killed":
    envs.step(np.zeros(2, int))
"""


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("ending", ["killed", "exits"])
def test_nothing_outlives_the_parent(ending):
    # It returns once every process has let go of the output.
    result = subprocess.run(
        [sys.executable, "-c", ORPHANS, ending], capture_output=True, text=True, timeout=60
    )
    assert len(result.stdout.split()) == 2
    assert result.returncode == (-9 if ending == "killed" else 0)
    assert all("(deleted)" in line for line in result.stderr.strip().splitlines())


class Sleepy(Walk):
    def __init__(self, draw=None):
        super().__init__()
        self.draw = draw

    def step(self, action):
        assert self.look()[1]["action_mask"][action]
        time.sleep(0.002)
        return super().step(action + (self.draw() * 0 if self.draw else 0))


def test_auto_takes_slow_envs_unless_that_could_change_the_result():
    def chosen(env):
        return EnvMaker(env, {}).plan_workers("auto", SIZE)

    lock, made = threading.Lock(), []
    assert chosen(Sleepy) > 1
    before = np.random.get_state()[1].copy(), torch.get_rng_state()
    for env in (
        lambda: Sleepy(lambda: np.random.rand()),
        lambda: Sleepy(lambda: float(torch.rand(()))),
        lambda: lock and Sleepy(),
        lambda: made.append(1) or Sleepy(),
        Sleepy(),
        lambda: gym.vector.SyncVectorEnv([Sleepy]),
        "recurl/Counter-v0",
    ):
        assert chosen(env) == 0
    np.testing.assert_array_equal(np.random.get_state()[1], before[0])
    assert torch.equal(torch.get_rng_state(), before[1])


def test_workers_are_counted_by_what_they_would_save(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(2), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    assert choice.best_count(16, 20e-6, 20e-6) == 0
    assert choice.best_count(16, 300e-6, 300e-6) == 2
    assert choice.best_count(16, 0.01, 1e-5) == 8
    assert choice.best_count(1, 1, 1) == 0


@linux_only
@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/job/step", {"job/cpu.max": "300000 100000", "job/step/cpu.max": "max 100000"}, 3),
        (
            "3:cpu:/docker/1",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_cores_are_within_a_containers_quota(groups, files, expected, tmp_path, monkeypatch):
    for name, text in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(waiting, "_GROUPS", tmp_path)
    monkeypatch.setattr(waiting, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    assert waiting.cores() == expected


BONUS, VISITS = 0.0, []


class Planned(Walk):
    scale = 1.0

    def __init__(self, plan=None):
        super().__init__()
        self.plan = plan

    def step(self, action):
        VISITS.append(action)
        observation, reward, *rest = super().step(action)
        return observation, self.scale * reward + BONUS, *rest


@pytest.mark.parametrize("name", ["Planned.plan", "Planned.scale", "BONUS"])
def test_a_change_that_workers_would_miss_is_refused(name, monkeypatch):
    plan, unused = {"level": 1}, 1
    agent = recurl.PPO(lambda: unused and Planned(plan), workers=1, **SMALL).learn(1)
    unused = 2
    recurl.evaluate(agent, episodes=1)  # whose envs add to VISITS
    agent.learn(1)
    if name == "BONUS":
        monkeypatch.setitem(globals(), "BONUS", 1.0)
    elif name == "Planned.scale":
        monkeypatch.setattr(Planned, "scale", 2.0)
    else:
        plan["level"] += 1
    with pytest.raises(RecurlError, match=f"^{name} changed.*agent.envs.set_attr"):
        agent.learn(1)
    agent.envs.set_attr("plan", plan)
    agent.learn(1).close()


@pytest.mark.slow
@pytest.mark.usefixtures("spawn")
def test_spawned_workers_must_import_what_this_process_has(tmp_path, monkeypatch):
    (tmp_path / "hills.py").write_text(
        "import gymnasium as gym\nSLOPE = 1\n"
        "class Hill(gym.RewardWrapper):\n    def reward(self, reward): return SLOPE * reward\n"
        "def make(): return Hill(gym.make('CartPole-v1'))"
    )
    monkeypatch.syspath_prepend(tmp_path)
    hills = importlib.import_module("hills")
    opened(hills.make, 1).close()
    hills.SLOPE = 2
    with pytest.raises(RecurlError, match="reads SLOPE"):
        opened(hills.make, 1)
    del sys.modules["hills"]


def test_the_command_chooses_and_records_its_choice(tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "best_count", lambda *_: 2)
    train = ["train", "CartPole-v1", "--steps", "1", "--num-envs", "4", "--rollout-length", "4"]
    for name, flags, expected in (("auto", [], 2), ("none", ["--workers", "0"], 0)):
        assert main([*train, *flags, "--out", str(tmp_path / name)]) == 0
        assert f'"workers": {expected}' in Path(tmp_path, name, "config.json").read_text()
    with pytest.raises(RecurlError, match="a whole number or auto"):
        recurl.PPO(Walk, workers="many")


def test_python_hints_once_unless_told(monkeypatch, caplog):
    monkeypatch.setattr(choice, "_HINT_AFTER", 0.01)
    monkeypatch.setattr(choice, "_HINT_SHARE", 0.01)
    monkeypatch.setattr(choice, "best_count", lambda *_: 2)
    with caplog.at_level(logging.WARNING):
        recurl.PPO(Sleepy, workers=0, **SMALL).learn(1)
        assert not caplog.text
        recurl.PPO(Sleepy, **SMALL).learn(1)
    assert caplog.text.count("workers='auto'") == 1


@pytest.mark.slow
def test_evaluating_and_auditing_start_no_process(monkeypatch):
    agent = recurl.PPO(Walk, workers=2, **SMALL)
    monkeypatch.delattr(multiprocessing, "Process")
    assert len(recurl.evaluate(agent, episodes=2).returns) == 2
    assert not recurl.audit(agent, updates=2, episodes=2).faults
