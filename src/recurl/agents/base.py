"""What every algorithm shares: collecting, optimising and saving."""

import contextlib
import logging
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from recurl.agents import cpu, saving
from recurl.agents.configure import configure
from recurl.agents.metrics import Metrics, Tracker
from recurl.agents.optim import Adam, descend, untrained
from recurl.agents.player import Player
from recurl.agents.ranks import Ranks
from recurl.agents.schedules import scheduled
from recurl.agents.seeding import seeded
from recurl.envs.source import EnvLike, EnvSource
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError
from recurl.experience.collector import Collector
from recurl.experience.trajectory import Trajectory
from recurl.networks.network import Network, SideBySide, make_network
from recurl.networks.normalization import RewardScale
from recurl.networks.preprocessing import Preprocessor, Tensors
from recurl.operators.means import total_loss
from recurl.settings import Settings
from recurl.settings.fields import Rule, convert, keywords
from recurl.settings.presets import family

logger = logging.getLogger("recurl")


class Agent(Player):
    """The base of all algorithms. A subclass writes `build`, `losses` and `update`.

    `env` is a Gymnasium id, an env, a function that returns one, or a vector env. The keywords
    are the fields of the class's `settings_class`.
    """

    settings_class: ClassVar[type[Settings]] = Settings

    settings: Any  # a subclass narrows this to its settings_class
    optimizer: Adam | torch.optim.Optimizer

    def __init_subclass__(cls) -> None:
        cls.__signature__ = keywords(cls.settings_class)  # type: ignore[attr-defined]

    def __init__(self, env: EnvLike | Spaces, *stray: object, **settings: Any) -> None:
        if stray:  # as in Stable-Baselines3's PPO("MlpPolicy", env)
            name = type(self).__name__
            raise TypeError(f"{name} takes the env, and then keywords: {name}(env, core='lstm').")
        super().__init__()
        self.settings, self.spaces, self.source = configure(
            self.settings_class, family(type(self)), env, settings
        )
        self.env_id = env if isinstance(env, str) else None
        self.device = torch.device(self.settings.device)
        self.rng, self._predict_rng = np.random.default_rng(self.settings.seed).spawn(2)
        self.steps = 0  # real transitions so far
        self.progress = 0.0  # of the schedules, from 0 to 1
        self.tracker = Tracker()
        self.ranks = Ranks()  # this process alone, until `distributed.join`
        self.preprocessor = Preprocessor(self.spaces, self.settings)
        self.reward_scale = RewardScale(self.settings.gamma)
        self._networks_made = 0
        self._has_played = False  # outside training, since the last update
        self._env_as_left: object = None
        self._thread_choice = cpu.Threads()
        self._optimizers_seen: set[int] = set()
        cpu.keep_freed_memory()
        with self._seeded():
            self.build()
        self.eval()
        self.collector = self.make_collector(self.source, self.rng) if self.source else None

    # What an algorithm writes.

    def build(self) -> None:
        """Sets `network`, `distribution` and `optimizer`."""
        raise NotImplementedError

    def losses(self, batch: Trajectory) -> dict[str, Tensor]:
        """The weighted terms of the loss, each [T, B] and unreduced, recomputed from `batch`."""
        raise NotImplementedError

    def update(self, rollout: Trajectory) -> None:
        """Learns from a fresh rollout, through `losses` and `optimize`."""
        raise NotImplementedError

    # What it may change.

    @property
    def stride(self) -> int | None:
        """How many rows apart a rollout stores the actor's state; None: only at its start."""
        return None

    @property
    def batch_rows(self) -> int:
        """About how many steps one pass learns from, which decides whether threads pay."""
        return self.settings.num_envs * self.settings.rollout_length

    def collect(self, collector: Collector) -> Trajectory:
        """One rollout from the envs, with the weights as they are now."""
        return collector.collect(self.policy(), self.settings.rollout_length, self.stride)

    def pass_over(self, rollout: Trajectory) -> None:
        """Called in place of `update` on the rollout that reaches `stop_at_return`."""

    # What it builds on.

    def make_network(self, **heads: int) -> Network:
        """encoder -> core -> a head of each given size. Each network has weights of its own."""
        duplicate = self._networks_made > 0
        self._networks_made += 1
        return make_network(self.spaces, self.preprocessor, self.settings, heads, duplicate)

    def features(self, batch: Trajectory) -> Tensors:
        """The batch's inputs as a network reads them, [T * B, ...]."""
        inputs = {name: value.flatten(0, 1) for name, value in batch.inputs.items()}
        features = self.preprocessor(inputs, batch.first.flatten().cpu())
        return {name: value.to(self.device) for name, value in features.items()}

    def unroll(self, network: Network | SideBySide, batch: Trajectory) -> Tensors:
        """Each head's output [T, B, size] over the batch, from its stored state."""
        return network(self.features(batch), batch.state, batch.first)[0]

    def optimize(
        self,
        losses: Mapping[str, Tensor],
        valid: Tensor,
        optimizer: Adam | torch.optim.Optimizer | None = None,
    ) -> None:
        """One gradient step on the sum of `losses`, averaged over the `valid` steps."""
        self._descend([self._reduce(losses, valid)], optimizer or self.optimizer, valid)

    def optimize_in_parts(self, batch: Trajectory, rows: int) -> None:
        """`optimize` on all of `batch`, with the graph of only about `rows` rows held at once."""
        length, columns = batch.valid.shape
        parts = map(batch.columns, torch.arange(columns).split(max(1, rows // length)))
        total = batch.valid.sum()
        losses = (self._reduce(self.losses(p), p.valid) * (p.valid.sum() / total) for p in parts)
        self._descend(losses, self.optimizer, batch.valid)

    # What users call.

    def learn(self, steps: int, *, stop_at_return: float | None = None) -> Self:
        """Trains for `steps` more transitions, rounded up to a whole update.

        It stops early once the last 20 episodes average `stop_at_return`.
        """
        for _ in self.updates(steps, stop_at_return=stop_at_return):
            pass
        return self

    def updates(
        self, steps: int, *, stop_at_return: float | None = None, since: int | None = None
    ) -> Iterator[Metrics]:
        """`learn` as an iterator: the metrics after each update. Leave it whenever you like.

        Schedules run from the step count `since` (by default, from now) to the end of this call.
        """
        end = self.steps + convert("steps", steps, int, Rule(least=0))
        target = convert("stop_at_return", stop_at_return, float | None, Rule())
        start = self.steps if since is None else since
        if self.collector is None:
            raise RecurlError(
                "To train a loaded agent, give it an env: recurl.load(path, env=...)."
            )
        logger.info("%s", self.backend)
        while self.steps < end:
            span = self.settings.schedule_steps
            self.progress = min(
                1.0, self.steps / span if span else (self.steps - start) / (end - start)
            )
            with self._thread_choice.for_update(self.network, self.batch_rows):
                metrics = self._update_once(self.collector, target)
            yield metrics
            if self.tracker.has_reached(target):
                return

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the agent into the folder `path`, atomically, for `recurl.load`."""
        saving.save(self, Path(path))

    def close(self) -> None:
        """Closes the envs."""
        if self.collector:
            self.collector.envs.close()

    # The rest of recurl.

    def make_collector(
        self, source: EnvSource, rng: np.random.Generator, size: int = 0
    ) -> Collector:
        settings = self.settings
        envs = source.open(
            size or settings.num_envs, settings.trial_episodes, settings.action_masks
        )
        return Collector(envs, self.spaces, settings, rng)

    def _reduce(self, losses: Mapping[str, Tensor], valid: Tensor) -> Tensor:
        terms = losses.values() if isinstance(losses, Mapping) else [None]
        if not all(isinstance(term, Tensor) and term.shape == valid.shape for term in terms):
            raise RecurlError(
                f"losses must return a dict of unreduced tensors, each [T, B] = {list(valid.shape)}"
                "; optimize takes their mean. Spread a single number with .expand_as(batch.valid)."
            )
        self.tracker.add(valid, **{f"{name}_loss": term for name, term in losses.items()})
        return total_loss(list(losses.values()), valid)

    def _descend(
        self, losses: Iterable[Tensor], optimizer: Adam | torch.optim.Optimizer, valid: Tensor
    ) -> None:
        fraction = scheduled(1.0, self.settings.learning_rate_schedule, self.progress)
        average = self.ranks.averager(valid)
        norm = descend(optimizer, losses, fraction, self.settings.max_grad_norm, average)
        self.tracker.add(gradient_norm=norm)
        if id(optimizer) not in self._optimizers_seen:
            self._optimizers_seen.add(id(optimizer))
            if message := untrained(self, optimizer):
                warnings.warn(message, stacklevel=3)

    def _update_once(self, collector: Collector, target: float | None) -> Metrics:
        self._restart_if_env_was_borrowed(collector)
        with self._seeded():
            rollout, episodes = self.ranks.collect(self, collector)
            self._env_as_left = self.source and self.source.fingerprint()
            self.tracker.add_episodes(episodes)
            if self.settings.normalize_rewards:
                self.reward_scale.update(rollout.reward, rollout.first, rollout.valid)
            self.train()
            try:
                if self.tracker.has_reached(target):  # one more update might spoil these weights
                    self.pass_over(rollout)
                elif rollout.valid.any():
                    self.update(rollout.to(self.device))
            finally:
                self.eval()
        # Only now, so that the learner saw the observations exactly as the actor did.
        self.preprocessor.update(rollout.inputs, rollout.valid)
        self.steps += int(rollout.valid.sum())
        return {"steps": self.steps, **self.tracker.report()}

    def _restart_if_env_was_borrowed(self, collector: Collector) -> None:
        """Evaluating on the very env that is trained on leaves it out of step with the memory."""
        may_be_moved = self._has_played and collector.position and self._env_as_left is not None
        if may_be_moved and self.source and self._env_as_left != self.source.fingerprint():
            logger.warning("The env was used outside training, so new episodes begin.")
            collector.position = None
        self._has_played = False

    @contextlib.contextmanager
    def _seeded(self) -> Iterator[None]:
        seed = int(self.rng.integers(2**62)) + self.ranks.rank
        with seeded(seed, self.device), torch.enable_grad():
            yield
