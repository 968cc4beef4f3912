"""Two gloo ranks on loopback, forked from the test's process."""

import os
import signal
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import recurl
from recurl import algorithms
from recurl.agents.ranks import Ranks
from recurl.distributed import join
from recurl.experience.source import Episode, Source
from recurl.experience.trajectory import Trajectory
from recurl.runs import folder
from recurl.runs.logs import read_metrics
from recurl.storage import trees
from tests.envs import CueRecall
from tests.runs.helpers import (
    CARTPOLE,
    assert_same_run,
    at_call,
    finished,
    flags,
    fork,
    run,
    small,
    steps_saved,
    train,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def on_ranks(tmp_path_factory, monkeypatch):
    """Runs `work(rank)` on each rank; returns their exit codes."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")

    def launch(work, size=2):
        store = tmp_path_factory.mktemp("store") / "file"

        def main(rank):
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
            dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
            return work(rank)

        return [finished(process) for process in [fork(main, rank) for rank in range(size)]]

    return launch


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("ppo", CARTPOLE, {"num_envs": 5, "epochs": 2, "bptt_length": 4, "prev_reward": True}),
        ("ppo", CARTPOLE, {"minibatches": 3, "epochs": 9, "target_kl": 1e-4}),  # one column each
        ("ppo", CARTPOLE, {"num_envs": 5, "adaptive_credit": True}),
        ("a2c", "Pendulum-v1", {"shared_core": False, "core": "lstm"}),
        ("a2c", CARTPOLE, {"rollout_length": 20, "max_kl": 1e-6}),
        ("a2c", CARTPOLE, {"num_envs": 60, "rollout_length": 40}),  # more episodes than are sent
    ],
)
def test_updates_equal_one_process_on_the_same_minibatches(
    tmp_path, on_ranks, algorithm, env, settings
):
    def make(seed):
        return algorithms.by_name(algorithm)(env, **small(algorithm, **settings, seed=seed))

    def work(rank):
        agent, updates = join(make(seed=rank)), []
        collector, deal = agent.collector, agent.minibatches_of
        collect, take = collector.collect, collector._own.take_episodes

        def noted(key, value):
            updates[-1][key] = value
            return value

        def collecting(*arguments):
            updates.append({"groups": []})
            rollout = collect(*arguments)
            noted("rollout", vars(rollout))
            return rollout

        def dealing(sequences, *arguments):
            for batch in deal(sequences, *arguments):
                updates[-1]["groups"].append(batch.inputs["obs"][0, batch.valid.any(0)])
                yield batch

        collector.collect, agent.minibatches_of = collecting, dealing
        collector._own.take_episodes = lambda: noted("episodes", list(map(list, take())))
        metrics = list(agent.updates(120))
        record = {"agent": agent.state(), "metrics": metrics, "updates": updates}
        trees.write(tmp_path / f"{rank}.json", record)

    assert on_ranks(work) == [0, 0]
    first, second = (trees.read(tmp_path / f"{rank}.json") for rank in range(2))
    weights = first["agent"]["weights"]
    torch.testing.assert_close(weights, second["agent"]["weights"], rtol=0, atol=0)

    alone = make(seed=0)
    alone.collector = alone.ranks = Replayed(first["updates"], second["updates"])
    alone.minibatches_of = alone.collector.minibatches
    for ours, theirs in zip(alone.updates(120), first["metrics"], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    torch.testing.assert_close(dict(alone.state_dict()), weights)

    own = [[u["rollout"]["inputs"]["obs"] for u in r["updates"]] for r in (first, second)]
    columns = [column for parts in own for column in torch.cat(parts).unbind(1)]
    assert len(set(map(str, columns))) == len(columns) == alone.settings.num_envs


def test_ppo_stays_in_step_on_unequal_ranks(tmp_path, on_ranks):
    def work(rank):
        agent = join(recurl.PPO(CARTPOLE, **small("ppo", num_envs=3, minibatches=3))).learn(100)
        trees.write(tmp_path / f"{rank}.json", {**agent.state_dict(), "draw": agent.rng.random()})

    assert on_ranks(work) == [0, 0]
    torch.testing.assert_close(
        *(trees.read(tmp_path / f"{r}.json") for r in (0, 1)), rtol=0, atol=0
    )


class Replayed(Source, Ranks):
    """Gives one process what the ranks had. A sequence is known by its first input."""

    size = 2  # or PPO's compiled update would draw minibatches of its own

    def __init__(self, *updates):
        self.updates = zip(*updates, strict=True)

    def collect(self, policy, length, stride=None):
        self.parts = next(self.updates)
        self.rollout = Trajectory(**side_by_side([part["rollout"] for part in self.parts]))
        return self.rollout

    def take_episodes(self):
        by_env, offset = defaultdict(list), 0
        for part in self.parts:
            for env, *rest in part["episodes"]:
                by_env[offset + env].append(Episode(offset + env, *rest))
            offset += part["rollout"]["valid"].shape[1]
        ends = (self.rollout.terminated | self.rollout.truncated).nonzero()[:, 1]
        return [by_env[env].pop(0) for env in ends.tolist()]

    def minibatches(self, sequences, count, epochs):
        columns, seen = sequences.valid.shape[1], []
        for parts in zip(*(part["groups"] for part in self.parts), strict=True):
            matches = (torch.cat(parts)[:, None] == sequences.inputs["obs"][0]).all(-1)
            assert len(matches) in (columns // min(count, columns), -(-columns // count))
            seen += (group := matches.nonzero()[:, 1]).tolist()
            if len(seen) >= columns:  # an epoch holds each sequence once
                assert sorted(seen) == list(range(columns))
                seen = []
            yield sequences.columns(group)


def side_by_side(parts):
    if isinstance(parts[0], dict):
        return {name: side_by_side([part[name] for part in parts]) for name in parts[0]}
    return torch.cat(parts, 1) if isinstance(parts[0], torch.Tensor) else parts[0]


def test_a_rank_with_no_step_in_a_rollout_keeps_up(tmp_path, on_ranks):
    def work(rank):
        agent = join(recurl.PPO(CARTPOLE, **small(num_envs=2, rollout_length=1)))
        steps = [0, *(metrics["steps"] for metrics in agent.updates(100))]
        assert 1 in np.diff(steps)
        trees.write(tmp_path / f"{rank}.json", dict(agent.state_dict()))

    assert on_ranks(work) == [0, 0]
    first, second = (trees.read(tmp_path / f"{rank}.json") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_batch_norm_does_not_drift_apart(tmp_path, on_ranks):
    def work(rank):
        agent = join(recurl.PPO(CueRecall, **small(encoder=nn.BatchNorm1d(6))))
        agent.learn(50)
        agent.collect(agent.collector)
        trees.write(tmp_path / f"{rank}.json", dict(agent.state_dict()))

    assert on_ranks(work) == [0, 0]
    first, second = (trees.read(tmp_path / f"{rank}.json") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def with_signal(sent, command, *arguments, **keywords):
    """Rank 1 gets the signal in its fourth update."""

    def work(rank):
        if rank == 1:
            at_call(recurl.Agent, "_update_once", 4, lambda: os.kill(os.getpid(), sent))
        return command(*arguments, **keywords)

    return work


def test_a_signal_to_one_rank_stops_all_and_resuming_is_exact(tmp_path, on_ranks, capfd):
    alone, stopped = tmp_path / "alone", tmp_path / "stopped"
    assert on_ranks(lambda rank: train(alone, eval_every=100, eval_episodes=2)) == [0, 0]
    assert capfd.readouterr().out.count("Saved") == 1
    work = with_signal(signal.SIGTERM, train, stopped, eval_every=100, eval_episodes=2)
    assert on_ranks(work) == [143, 143]
    assert on_ranks(lambda rank: run("resume", stopped)) == [0, 0]
    assert_same_run(stopped, alone)

    assert run("resume", stopped, "--steps", 300) == 0  # one process can take over
    assert "new episodes start" in capfd.readouterr().err


def test_ranks_stop_together_at_the_return(tmp_path, on_ranks):
    assert on_ranks(lambda rank: train(tmp_path, steps=5000, stop_at_return=5)) == [0, 0]
    assert steps_saved(tmp_path) == read_metrics(tmp_path)[-1]["steps"] < 1000


def test_a_dead_rank_ends_the_job_with_an_error(tmp_path, on_ranks, capfd):
    assert on_ranks(with_signal(signal.SIGKILL, train, tmp_path)) == [2, -signal.SIGKILL]
    assert "Another rank has ended" in capfd.readouterr().err
    assert steps_saved(tmp_path) == read_metrics(tmp_path)[2]["steps"]
    assert on_ranks(lambda rank: run("resume", tmp_path)) == [0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"algorithm": "drqn"}, "Only PPO and A2C"), ({"num_envs": 1}, "at least one each")],
)
def test_what_cannot_be_divided_is_refused(tmp_path, on_ranks, options, message, capfd):
    assert on_ranks(lambda rank: train(tmp_path / "run", **options)) == [2, 2]
    assert message in capfd.readouterr().err
    assert not any(tmp_path.iterdir())


def torchrun(*command):
    start = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    start += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run([*start, *command], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_torchrun_starts_the_command(tmp_path):
    torchrun("-m", "recurl", "train", CARTPOLE, "--steps=50", f"--out={tmp_path}", *flags())
    assert '"ranks": 2' in (tmp_path / folder.VERSIONS).read_text()


def test_the_group_ends_before_python_does_also_if_the_user_ends_it(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import atexit, sys\n"
        "import torch.distributed as dist\n"
        "from recurl.distributed.group import launched\n"
        "sys.stderr = sys.stdout\n"
        "atexit.register(lambda: print(dist.is_initialized()))  # which runs last\n"
        "if launched().gather(0) and dist.get_rank() == 1:\n"
        "    dist.destroy_process_group()\n"
    )
    assert "".join(torchrun(str(script)).split()) == "FalseFalse"
