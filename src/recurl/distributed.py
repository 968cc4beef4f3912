"""Data-parallel PPO and A2C on `torch.distributed`.

Each rank steps its own envs, and the rollouts are exchanged. So every rank computes the same
normalisers, advantages and minibatches as one process would; only the loss is divided, by columns.
"""

import contextlib
import dataclasses
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from recurl.agents import saving
from recurl.agents.actor_critic import ActorCritic
from recurl.agents.base import Agent
from recurl.agents.configure import making_envs
from recurl.agents.metrics import Metrics, Tracker
from recurl.agents.ranks import Ranks
from recurl.errors import RecurlError
from recurl.experience.collector import Collector
from recurl.experience.source import Episode, Source, Totals, summed
from recurl.experience.teams import TeamCollector
from recurl.experience.trajectory import Trajectory
from recurl.policy.policy import Policy
from recurl.storage import trees

__all__ = ["join"]

A = TypeVar("A", bound=Agent)

TIMEOUT = timedelta(minutes=10)  # for a rank that falls silent; one that dies is noticed at once


def join(agent: A) -> A:
    """From now on `agent.learn` trains together with the other processes of `torchrun`."""
    launched().attach(agent)
    return agent


def launched() -> Ranks:
    """The ranks that `torchrun` started, or those of the process group that you have set up."""
    if not (dist.is_available() and dist.is_initialized()):
        if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ:
            return Ranks()
        with _connected(), _patient_threads():
            dist.init_process_group("gloo", timeout=TIMEOUT)
    return _Group()


class _Group(Ranks):
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def attach(self, agent: Agent) -> None:
        maker, envs = agent.env_maker, agent.settings.num_envs
        if not isinstance(agent, ActorCritic):
            raise RecurlError(
                f"Only PPO and A2C train on several ranks, not {type(agent).__name__}. "
                "Start one process; --seeds trains several seeds side by side."
            )
        if maker is None or maker.size is not None:
            raise RecurlError(
                "Ranks divide the envs: pass an id, or a function that makes one env."
            )
        if envs < self.size:
            raise RecurlError(f"num_envs is {envs}; {self.size} ranks need at least one each.")
        first = self.gather(saving.snapshot(agent) if self.rank == 0 else None)[0]
        own = saving.describe(agent)
        for name, value in first["settings"].items():
            if name not in ("seed", "device", "workers") and own["settings"].get(name) != value:
                raise RecurlError(f"Rank {self.rank} and rank 0 differ in the setting {name}.")
        assert agent.collector is not None
        agent.collector.close()
        own_envs = self._columns(envs)
        with making_envs(agent.env_id, agent.settings, self.rank):
            workers = int(agent.settings.workers)
            collector = agent.make_collector(maker, agent.rng, len(own_envs), workers)
        agent.collector = _AllRanks(self, collector, int(own_envs[0]))
        agent.ranks, agent.tracker, agent.reward_scale.returns = self, _Tracker(self), None
        saving.restore(agent, first)

    def share(self, batch: Trajectory) -> Trajectory:
        columns = self._columns(batch.valid.shape[1])
        if len(columns):
            return batch.columns(columns)
        spare = batch.columns(torch.tensor([0]))  # more ranks than columns: one that counts nothing
        return dataclasses.replace(spare, valid=torch.zeros_like(spare.valid))

    def mean(self, values: Tensor, valid: Tensor) -> float:
        steps = int(valid.sum())
        sums = self.sum(
            torch.tensor([super().mean(values, valid) * steps, steps], dtype=torch.float64)
        )
        return float(sums[0] / sums[1].clamp(min=1))

    def averager(self, valid: Tensor) -> Callable[[list[Tensor]], None]:
        def average(parameters: list[Tensor]) -> None:
            steps = int(valid.sum())
            parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
            used = torch.tensor([*(p.grad is not None for p in parameters), True])
            flat = torch.cat([*(part.flatten().cpu() for part in parts), used]).mul_(steps)
            *sums, counts = self.sum(flat).split([*(p.numel() for p in parameters), len(used)])
            flat /= counts[-1].clamp(min=1)
            for parameter, mean, count in zip(parameters, sums, counts.tolist(), strict=False):
                parameter.grad = mean.view_as(parameter).to(parameter) if count else None

        return average

    def gather(self, tree: Any) -> list[Any]:
        data = torch.frombuffer(bytearray(trees.pack(tree)), dtype=torch.uint8)
        sizes = torch.zeros(self.size, dtype=torch.int64)
        sizes[self.rank] = len(data)
        longest = int(self.sum(sizes).max())
        rows = [torch.empty(longest, dtype=torch.uint8) for _ in range(self.size)]
        with _connected():
            dist.all_gather(rows, torch.nn.functional.pad(data, (0, longest - len(data))))
        return [
            tree if rank == self.rank else trees.unpack(row[: sizes[rank]].numpy().tobytes())
            for rank, row in enumerate(rows)
        ]

    def largest(self, *numbers: int) -> list[int]:
        values = torch.tensor(numbers, dtype=torch.int64)
        with _connected():
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return values.tolist()

    def sum(self, values: Tensor) -> Tensor:
        """In place."""
        with _connected():
            dist.all_reduce(values)
        return values

    def _columns(self, count: int) -> Tensor:
        return torch.arange(count).tensor_split(self.size)[self.rank]


class _AllRanks(Source):
    """Each rank steps the envs from `offset` on, and gets the rollout of all."""

    def __init__(self, group: _Group, own: Collector, offset: int) -> None:
        self._group, self._own, self._offset = group, own, offset
        self._episodes: list[Episode] = []

    def collect(self, policy: Policy, length: int, stride: int | None = None) -> Trajectory:
        return self._joined(policy, lambda: self._own.collect(policy, length, stride))

    def collect_episodes(
        self, policy: Policy, at_least: int, at_most: int, stride: int | None = None
    ) -> Trajectory:
        return self._joined(
            policy, lambda: self._own.collect_episodes(policy, at_least, at_most, stride)
        )

    def take_episodes(self) -> list[Episode]:
        episodes, self._episodes = self._episodes, []
        return episodes

    def take_info(self) -> Totals:
        own = self._own.take_info()
        return summed(self._group.gather(own)) if own else own

    def restart(self) -> None:
        self._own.restart()

    def expect_checkpoints(self) -> None:
        self._own.expect_checkpoints()

    def state_dict(self) -> dict[str, Any] | None:
        return self._own.state_dict()

    def load_state_dict(self, saved: dict[str, Any] | None, policy: Policy) -> bool:
        return self._own.load_state_dict(saved, policy)

    def close(self) -> None:
        self._own.close()

    def _joined(self, policy: Policy, collect: Callable[[], Trajectory]) -> Trajectory:
        group, shared = self._group, self._own.rng.bit_generator
        if group.size > 1 and (buffers := dict(policy.network.named_buffers())):
            for name, value in group.gather(buffers)[0].items():  # batch norm's would drift apart
                buffers[name].copy_(value)
        # The agent's generator must stay in step, so each rank acts from a stream of its own.
        stream = np.random.default_rng([int(self._own.rng.integers(2**62)), group.rank])
        in_step, shared.state = shared.state, stream.bit_generator.state
        try:
            rollout = collect()
        finally:
            shared.state = in_step
        episodes = [[self._offset + env, *rest] for env, *rest in self._own.take_episodes()]
        parts = group.gather([vars(rollout), episodes])
        whole = Trajectory(**_side_by_side([fields for fields, _ in parts]))
        if isinstance(self._own, TeamCollector):  # a rollout's flags end agents, not teams
            self._episodes += [Episode(*fields) for _, ended in parts for fields in ended]
            return whole
        # In the order of time, as one process has them: the newest decide when to stop.
        by_env = defaultdict(list)
        for fields in reversed([fields for _, ended in parts for fields in ended]):
            by_env[fields[0]].append(Episode(*fields))
        order = (whole.terminated | whole.truncated).nonzero()[:, 1].tolist()
        self._episodes += [by_env[env].pop() for env in order]
        return whole


class _Tracker(Tracker):
    """Means over all ranks' steps. They are exchanged only when someone asks for them."""

    def __init__(self, group: _Group) -> None:
        super().__init__()
        self._group = group
        self._steps: defaultdict[str, list[int]] = defaultdict(list)

    def add_means(self, means: Metrics, valid: Tensor | None) -> None:
        steps = 1 if valid is None else int(valid.sum())
        for name in means:
            self._steps[name].append(steps)
        super().add_means(means, valid)

    def latest(self, name: str) -> float:
        return self._agree(self._means[name][-1:], self._steps[name][-1:])[0]

    def report(self) -> Metrics:
        means, steps = ([x for xs in d.values() for x in xs] for d in (self._means, self._steps))
        agreed = iter(self._agree(means, steps))
        for values in self._means.values():
            values[:] = [next(agreed) for _ in values]
        self._steps.clear()
        return super().report()

    def _agree(self, means: list[float], steps: list[float] | list[int]) -> list[float]:
        table = torch.tensor([means, steps], dtype=torch.float64)
        table[0] *= table[1]
        sums, counts = self._group.sum(table)
        return (sums / counts.clamp(min=1)).tolist()


def _side_by_side(parts: list[Any]) -> Any:
    """Trees of tensors [T, B, ...], joined along B."""
    if isinstance(parts[0], dict):
        return {name: _side_by_side([part[name] for part in parts]) for name in parts[0]}
    return torch.cat(parts, 1) if isinstance(parts[0], Tensor) else parts[0]


@contextlib.contextmanager
def _patient_threads() -> Iterator[None]:
    """Threads that start in here do not push a running one off its core when they wake.

    With a rank on every core, gloo's threads otherwise make an exchange three times as slow.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


@contextlib.contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0][-200:]
        raise RecurlError(
            f"Another rank has ended, or does not answer; see its output. ({cause})"
        ) from error
