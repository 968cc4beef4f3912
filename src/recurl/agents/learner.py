"""The learner: turns a rollout into gradient steps. It knows nothing of envs or of files."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from recurl.agents.attributes import untrained
from recurl.agents.fine_tuning import guarding, is_warming_up
from recurl.agents.metrics import Metrics, Tracker
from recurl.agents.optim import Optimizer, descend
from recurl.agents.optimizers import Optimizers
from recurl.agents.ranks import Ranks
from recurl.agents.schedules import scheduled
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError
from recurl.experience.trajectory import Trajectory
from recurl.networks.distributions import Distribution
from recurl.networks.network import Network, SideBySide, make_network
from recurl.networks.normalization import RewardScale
from recurl.networks.preprocessing import Preprocessor, Tensors
from recurl.networks.roles import actor_role, critic_role, needed_to_act
from recurl.ops.means import Loss, mean_loss
from recurl.ops.network import forget
from recurl.settings import Settings


class Losses(dict[str, Tensor]):
    """The terms of a loss, with `extras` [T, B] that the update needs too. `|` keeps them."""

    def __init__(self, terms: Mapping[str, Tensor] | Iterable[Any] = (), **extras: Tensor) -> None:
        super().__init__(terms)
        self.extras = extras

    def __or__(self, other: Any) -> Any:
        return Losses({**self, **other}, **self.extras)


class Learner(nn.Module):
    """Owns all that is learned: the networks, the normalisers and the optimisers."""

    settings_class: ClassVar[type[Settings]] = Settings

    settings: Any  # a subclass narrows this to its settings_class
    network: Network | SideBySide  # what acts; it has a head named "action"
    distribution: Distribution  # what that head's output means
    optimizer: Optimizer

    def __init__(self, spaces: Spaces, settings: Settings, rng: np.random.Generator) -> None:
        super().__init__()
        self.spaces, self.settings, self.rng = spaces, settings, rng
        self.actor_spaces = needed_to_act(spaces, settings)  # all that `predict` asks for
        self.device = torch.device(settings.device)
        self.steps = 0  # real transitions so far
        self.progress = 0.0  # of the schedules, from 0 to 1
        self.tracker = Tracker()
        self.ranks = Ranks()  # this process alone, until `distributed.join`
        self.preprocessor = Preprocessor(spaces, settings)
        if getattr(settings, "warm_start", None):  # new statistics would change that policy
            self.preprocessor.hold(self.actor_spaces)
        self.reward_scale = RewardScale(settings.gamma)
        self.optimizers = Optimizers(self)
        self._modules_taken: list[object] = []  # the `encoder` and `core` of each network made
        self._optimizers_seen: set[int] = set()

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
        return self.settings.num_envs * self.spaces.seats * self.settings.rollout_length

    def pass_over(self, rollout: Trajectory) -> None:
        """Called in place of `update` on the rollout that reaches `stop_at_return`."""

    # What it builds on.

    def make_network(self, **heads: int) -> Network:
        """encoder -> core -> a head of each given size. Each network has weights of its own.

        One with an "action" head reads `actor_inputs`; any other, `critic_inputs` by `critic_core`.
        """
        role = actor_role if "action" in heads else critic_role
        spaces, settings = role(self.spaces, self.settings)
        made = make_network(spaces, self.preprocessor, settings, heads, self._modules_taken)
        self._modules_taken += [settings.encoder, settings.core]
        return made

    def make_optimizer(
        self,
        parameters: Iterable[Tensor],
        kind: Callable[..., Optimizer] | None = None,
        lr: str | float = "learning_rate",
        **options: Any,
    ) -> Any:
        """Adam, or Muon if the settings say so; or of a `kind` such as `torch.optim.RMSprop`.

        `lr` and the other options are values, or the names of the settings that they follow. The
        cores' weights take `core_learning_rate`.
        """
        return self.optimizers.make(self.settings, parameters, kind, {"lr": lr, **options})

    def features(self, batch: Trajectory) -> Tensors:
        """The batch's inputs as a network reads them, [T * B, ...]."""
        inputs = {name: value.flatten(0, 1) for name, value in batch.inputs.items()}
        features = self.preprocessor(inputs, batch.first.flatten())
        return {name: value.to(self.device) for name, value in features.items()}

    def unroll(self, network: Network | SideBySide, batch: Trajectory) -> Tensors:
        """Each head's output [T, B, size] over the batch, from its stored state."""
        return network(self.features(batch), batch.state, batch.first)[0]

    def optimize(
        self,
        losses: Mapping[str, Tensor],
        valid: Tensor,
        optimizer: Optimizer | None = None,
    ) -> None:
        """One gradient step on the sum of `losses`, averaged over the `valid` steps."""
        self._descend([self._reduce(losses, valid)], optimizer or self.optimizer, valid)

    def optimize_in_parts(self, batch: Trajectory, rows: int) -> None:
        """`optimize` on all of `batch`, with the graph of only about `rows` rows held at once."""
        length, columns = batch.valid.shape
        parts = map(batch.columns, torch.arange(columns).split(max(1, rows // length)))
        total = max(1, int(batch.valid.sum()))
        losses = (self._reduce(self.losses(p), p.valid, int(p.valid.sum()) / total) for p in parts)
        self._descend(losses, self.optimizer, batch.valid)

    # The rest of recurl.

    def apply_settings(self, old: Settings, new: Settings, names: Collection[str]) -> None:
        """Carries the settings `names` into what has a copy of them. The rest is read when used."""
        self.optimizers.follow(old, new, names)
        if old.normalize_rewards and not new.normalize_rewards:
            self.reward_scale = RewardScale(new.gamma)
        self.reward_scale.gamma = new.gamma

    def _take_in(self, rollout: Trajectory, holds_weights: bool) -> Metrics:
        """Takes in a fresh rollout; unless it `holds_weights`, through `update`."""
        steps, pool = self.ranks.count(rollout.valid), self.ranks.pool
        if self.settings.normalize_rewards:
            self.reward_scale.update(rollout.reward, rollout.first, rollout.valid, pool)
        self.train()
        forget()
        try:
            if holds_weights:
                self.pass_over(rollout)
            elif steps:
                with guarding(self, on_device := rollout.to(self.device)):
                    self._update_on(on_device)
        finally:
            self.eval()
            forget()
        # Only now, so that the learner saw the observations exactly as the actor did.
        self.preprocessor.update(rollout.inputs, rollout.valid, pool)
        self.steps += steps
        return {"steps": self.steps, **self.tracker.report()}

    def _update_on(self, rollout: Trajectory) -> None:
        self.update(rollout)

    def _reduce(self, losses: Mapping[str, Tensor], valid: Tensor, weight: float = 1.0) -> Loss:
        terms = losses.values() if isinstance(losses, Mapping) else [None]
        if not all(isinstance(term, Tensor) and term.shape == valid.shape for term in terms):
            raise RecurlError(
                f"losses must return a dict of unreduced tensors, each [T, B] = {list(valid.shape)}"
                "; optimize takes their mean. Spread a single number with .expand_as(batch.valid)."
            )
        loss, means = mean_loss(list(losses.values()), valid, weight)
        self.tracker.add_means(
            {f"{name}_loss": x for name, x in zip(losses, means, strict=True)}, valid
        )
        return loss

    def _descend(self, losses: Iterable[Loss], optimizer: Optimizer, valid: Tensor) -> None:
        if is_warming_up(self) and not any(
            weight.requires_grad for group in optimizer.param_groups for weight in group["params"]
        ):
            return
        schedule = self.settings.learning_rate_schedule
        fraction = None if schedule == "adaptive" else scheduled(1.0, schedule, self.progress)
        average = self.ranks.averager(valid)
        norm = descend(optimizer, losses, fraction, self.settings.max_grad_norm, average)
        self.tracker.add(gradient_norm=norm)
        if id(optimizer) not in self._optimizers_seen:
            self._optimizers_seen.add(id(optimizer))
            if message := untrained(self, optimizer):
                warnings.warn(message, stacklevel=3)
