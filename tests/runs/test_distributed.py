"""Two gloo ranks on loopback, forked from the test's process."""

import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import recurl
from recurl import algorithms
from recurl.agents import saving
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
        ("a2c", "Pendulum-v1", {"shared_core": False, "core": "lstm"}),
        ("a2c", CARTPOLE, {"rollout_length": 20}),
    ],
)
def test_updates_equal_one_process_on_the_same_data(tmp_path, on_ranks, algorithm, env, settings):
    def make(seed):
        return algorithms.by_name(algorithm)(env, **small(algorithm, **settings, seed=seed))

    def work(rank):
        agent, data = join(make(seed=rank)), []
        collect, take = agent.collector.collect, agent.collector.take_episodes
        agent.collector.collect = lambda *args: data.append(collect(*args)) or data[-1]
        agent.collector.take_episodes = lambda: data.append(take()) or data[-1]
        metrics = list(agent.updates(120))
        pairs = zip(data[::2], data[1::2], strict=True)
        rollouts = [(vars(rollout), list(map(list, episodes))) for rollout, episodes in pairs]
        record = {"agent": saving.snapshot(agent), "metrics": metrics, "rollouts": rollouts}
        trees.write(tmp_path / f"{rank}.json", record)

    assert on_ranks(work) == [0, 0]
    first, second = (trees.read(tmp_path / f"{rank}.json") for rank in range(2))
    torch.testing.assert_close(
        first["agent"]["weights"], second["agent"]["weights"], rtol=0, atol=0
    )

    alone, rollouts = make(seed=0), iter(first["rollouts"])

    class Replayed(Source):
        def collect(self, policy, length, stride=None):
            alone.rng.integers(2**62)  # the draw that seeds the ranks' own generators
            fields, self.episodes = next(rollouts)
            return Trajectory(**fields)

        def take_episodes(self):
            return [Episode(*episode) for episode in self.episodes]

    alone.collector = Replayed()
    for ours, theirs in zip(alone.updates(120), first["metrics"], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    torch.testing.assert_close(dict(alone.state_dict()), first["agent"]["weights"])

    columns = torch.cat([fields["inputs"]["obs"] for fields, _ in first["rollouts"]]).unbind(1)
    assert len({str(column) for column in columns}) == alone.settings.num_envs
    if env == CARTPOLE:  # episodes end here and there, so the ranks' counts of real steps differ
        assert any(len(set(f["valid"].sum(0).tolist())) > 1 for f, _ in first["rollouts"])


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


def test_torchrun_starts_the_command(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = ["-m", "recurl", "train", CARTPOLE, "--steps=50", f"--out={tmp_path}", *flags()]
    done = subprocess.run([*torchrun, *command], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert '"ranks": 2' in (tmp_path / folder.VERSIONS).read_text()
