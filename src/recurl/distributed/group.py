"""The ranks of a process group, and what they exchange."""

import atexit
import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from recurl.agents import state
from recurl.agents.actor_critic import ActorCritic
from recurl.agents.base import Agent
from recurl.agents.configure import making_envs
from recurl.agents.ranks import Ranks
from recurl.distributed.metrics import SharedTracker
from recurl.distributed.rollouts import OwnEnvs
from recurl.errors import RecurlError
from recurl.experience.trajectory import Trajectory
from recurl.ops.means import Spread
from recurl.storage import trees

TIMEOUT = timedelta(minutes=10)  # for a rank that falls silent; one that dies is noticed at once


def launched() -> Ranks:
    """The ranks that `torchrun` started, or those of the process group that you have set up."""
    if not (dist.is_available() and dist.is_initialized()):
        if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ:
            return Ranks()
        with _connected(), _patient_threads():
            dist.init_process_group("gloo", timeout=TIMEOUT)
        atexit.register(_leave)
    return _Group()


def _leave() -> None:
    """A thread of gloo's that frees a tensor while Python shuts down would abort the process."""
    if dist.is_initialized():
        dist.destroy_process_group()


class _Sharded(Trajectory):
    def minibatches(
        self, count: int, epochs: int, rng: np.random.Generator
    ) -> Iterator[Trajectory]:
        """Each rank shuffles its own sequences, and deals them out where the one before stopped."""
        ranks = _Group()
        sizes = ranks.of_each(columns := self.valid.shape[1])
        count, dealt = min(count, sum(sizes)), sum(sizes[: ranks.rank])
        own = np.random.default_rng([int(rng.integers(2**62)), ranks.rank])
        for _ in range(epochs):
            order = torch.from_numpy(own.permutation(columns))
            for group in range(count):
                if len(mine := order[(group - dealt) % count :: count]):
                    yield self.columns(mine)
                else:  # more ranks than the group has sequences: one that counts for nothing
                    spare = self.columns(order[:1])
                    yield dataclasses.replace(spare, valid=torch.zeros_like(spare.valid))


class _Group(Ranks):
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.pool = self._pooled

    def attach(self, agent: Agent) -> None:
        maker, envs = agent.envs.maker, agent.settings.num_envs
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
        first = self.gather(state.capture(agent) if self.rank == 0 else None)[0]
        own = state.describe(agent)
        for name, value in first["settings"].items():
            if name not in ("seed", "device", "workers") and own["settings"].get(name) != value:
                raise RecurlError(f"Rank {self.rank} and rank 0 differ in the setting {name}.")
        assert agent.collector is not None
        agent.collector.close()
        own_envs = self.own(envs)
        with making_envs(agent.envs.id, agent.settings, self.rank):
            collector = agent.envs.open_for_training(agent.rng, len(own_envs))
        agent.ranks, agent.tracker, agent.reward_scale.returns = self, SharedTracker(self.sum), None
        agent.collector = OwnEnvs(self, collector, own_envs.start, agent.tracker)
        state.restore(agent, first)
        agent.credit.load_state_dict(self.gather(agent.credit.state_dict())[0])

    def shard(self, sequences: Trajectory) -> Trajectory:
        return _Sharded(**vars(sequences))

    def count(self, valid: Tensor) -> int:
        return int(self.sum(valid.sum().cpu()))

    def moments(self, values: list[Tensor], valid: Tensor) -> list[Spread]:
        counts, means, deviations = torch.tensor(
            super().moments(values, valid), dtype=torch.float64
        ).T
        count, means, variances = self._pooled(float(counts[0]), means, deviations.square())
        return [Spread(int(count), *x) for x in torch.stack([means, variances.sqrt()], 1).tolist()]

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
        sizes = self.of_each(len(data))
        longest = max(sizes)
        rows = [torch.empty(longest, dtype=torch.uint8) for _ in range(self.size)]
        with _connected():
            dist.all_gather(rows, torch.nn.functional.pad(data, (0, longest - len(data))))
        return [
            tree if rank == self.rank else trees.unpack(row[: sizes[rank]].numpy().tobytes())
            for rank, row in enumerate(rows)
        ]

    def all_reduce_max(self, *numbers: int) -> list[int]:
        values = torch.tensor(numbers, dtype=torch.int64)
        with _connected():
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return values.tolist()

    def sum(self, values: Tensor) -> Tensor:
        """In place, if they are on the CPU."""
        with _connected():
            dist.all_reduce(total := values.cpu())
        return total.to(values.device)

    def of_each(self, number: int) -> list[int]:
        numbers = torch.zeros(self.size, dtype=torch.int64)
        numbers[self.rank] = number
        return self.sum(numbers).tolist()

    def _pooled(self, count: float, mean: Tensor, variance: Tensor) -> tuple[float, Tensor, Tensor]:
        """In two exchanges, since a sum of squares would lose the variance beside a large mean."""
        sums = self.sum(count * torch.cat([mean.new_ones(1), mean.flatten()]))
        total = max(1.0, float(sums[0]))
        overall = sums[1:].view_as(mean) / total
        spread = self.sum(count * (variance + (mean - overall).square()))
        return float(sums[0]), overall, spread / total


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
