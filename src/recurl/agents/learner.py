"""The learner: turns a rollout into gradient steps. It knows nothing of envs or of files."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from recurl.agents.attributes import untrained
from recurl.agents.fine_tuning import guarding
from recurl.agents.fused import FusedLoss
from recurl.agents.metrics import Metrics, Tracker
from recurl.agents.optim import Optimizer, descend
from recurl.agents.optimizers import Optimizers
from recurl.agents.ranks import Ranks
from recurl.agents.schedules import scheduled
from recurl.agents.unroll import LazyFeatures, Unread, Unroll, features_of
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError
from recurl.experience.trajectory import Minibatch, Trajectory
from recurl.networks.distributions import Distribution
from recurl.networks.encoders import is_frozen
from recurl.networks.network import Network, SideBySide, make_network
from recurl.networks.normalization import Pool, RewardScale
from recurl.networks.preprocessing import Preprocessor, Tensors
from recurl.networks.roles import actor_role, critic_role, needed_to_act
from recurl.ops.backend import bfloat16_gradients
from recurl.ops.means import Loss, added, mean_loss
from recurl.settings import Settings
from recurl.settings.on_policy import PolicyGradientSettings
from recurl.settings.roles import ActorSettings, FineTuningSettings


class Losses(MutableMapping[str, Tensor]):
    """A dict of the terms of a loss, with `extras` [T, B] that the update needs too.

    `unroll` is the pass that they come from, if it is shared. `|` keeps both.
    """

    def __init__(
        self,
        terms: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | FusedLoss = (),
        *,
        unroll: Any = None,
        **extras: Tensor,
    ) -> None:
        self.unroll: Unroll = unroll
        self._terms: dict[str, Tensor | FusedLoss]
        self._extras: dict[str, Tensor | FusedLoss] = {}
        if isinstance(terms, FusedLoss):
            self._terms = dict.fromkeys(terms.terms, terms)
            self._extras = dict.fromkeys(terms.extras, terms)
        elif isinstance(terms, Losses):
            self._terms, self._extras = dict(terms._terms), dict(terms._extras)
            self.unroll = unroll or terms.unroll
        else:
            self._terms = dict(terms)
        self._extras |= extras

    @property
    def extras(self) -> dict[str, Tensor]:
        for name, value in self._extras.items():
            self._extras[name] = value.extra(name) if isinstance(value, FusedLoss) else value
        return self._extras  # type: ignore[return-value]

    def only(self, *names: str) -> "Losses":
        """These terms, as for one of several optimisers."""
        part = Losses(self)
        part._terms = {name: self._terms[name] for name in names}
        return part

    def fused(self) -> dict[FusedLoss, frozenset[str]]:
        """The losses that may have a kernel, each with those of its terms that are here."""
        owners = dict.fromkeys(x for x in self._terms.values() if isinstance(x, FusedLoss))
        return {one: frozenset(k for k, v in self._terms.items() if v is one) for one in owners}

    def copy(self) -> "Losses":
        return Losses(self)

    def __getitem__(self, name: str) -> Tensor:
        term = self._terms[name]
        return term.term(name) if isinstance(term, FusedLoss) else term

    def __setitem__(self, name: str, term: Tensor) -> None:
        self._terms[name] = term

    def __delitem__(self, name: str) -> None:
        del self._terms[name]

    def __contains__(self, name: object) -> bool:
        return name in self._terms

    def __iter__(self) -> Iterator[str]:
        return iter(self._terms)

    def __len__(self) -> int:
        return len(self._terms)

    def __or__(self, other: Mapping[str, Tensor]) -> "Losses":
        both, added = Losses(self), Losses(other)
        both._terms |= added._terms
        both._extras, both.unroll = added._extras | both._extras, both.unroll or added.unroll
        return both

    def __ror__(self, other: Mapping[str, Tensor]) -> "Losses":
        return Losses(other) | self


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
        if (
            isinstance(settings, ActorSettings) and settings.warm_start
        ):  # new statistics would change that policy
            self.preprocessor.hold(self.actor_spaces)
        self.reward_scale = RewardScale(settings.gamma)
        self.optimizers = Optimizers(self)
        self._modules_taken: list[object] = []  # the `encoder` and `core` of each network made
        self._optimizers_seen: set[int] = set()
        self._unread = Unread()
        self._loss_backends: set[str] = set()  # in the latest update that took a gradient step

    # What an algorithm writes.

    def build(self) -> None:
        """Sets `network`, `distribution` and `optimizer`."""
        raise NotImplementedError

    def losses(self, batch: Trajectory) -> Mapping[str, Tensor]:
        """The weighted terms of the loss, each [T, B] and unreduced, recomputed from `batch`."""
        raise NotImplementedError

    def update(self, rollout: Trajectory) -> None:
        """Learns from a fresh rollout, through `losses` and `optimize`."""
        raise NotImplementedError

    # What it may change.

    def process_rollout(self, rollout: Trajectory) -> Trajectory:
        """The place to change rewards, as by `dataclasses.replace(rollout, reward=...)`.

        It comes before they are normalised or stored, and after the logged returns are taken.
        """
        return rollout

    def actor_parameters(self) -> list[Tensor]:
        """Those that `critic_warmup` holds still, and that `max_kl` holds back."""
        network = self.policy_network
        parts = network.encoder, network.core, network.heads["action"], self.distribution
        return [weight for part in parts for weight in part.parameters()]

    @property
    def stride(self) -> int | None:
        """How many rows apart a rollout stores the actor's state; None: only at its start."""
        return None

    @property
    def batch_rows(self) -> int:
        """About how many steps one pass learns from, which decides whether threads pay."""
        return self.settings.num_envs * self.spaces.num_agents * self.settings.rollout_length

    def store_only(self, rollout: Trajectory) -> None:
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
        if isinstance(batch, Minibatch) and batch.is_untouched and batch.valid.is_cpu:
            return cast(Tensors, LazyFeatures(self.preprocessor, batch, self.device))
        return features_of(self.preprocessor, batch, self.device)

    def unroll(self, network: Network | SideBySide, batch: Trajectory) -> Tensors:
        """Each head's output [T, B, size] over the batch, from its stored state."""
        return network(self.features(batch), batch.state, batch.first)[0]

    def optimize(
        self,
        losses: Mapping[str, Tensor],
        valid: Tensor,
        optimizer: Optimizer | None = None,
    ) -> None:
        """One gradient step on the sum of `losses`, averaged over the `valid` steps.

        The next step may write into the same `grad` tensors, so clone one to keep it.
        """
        self._descend([self._reduce(losses, valid)], optimizer or self.optimizer, valid)

    def optimize_in_parts(self, batch: Trajectory, rows: int) -> None:
        """`optimize` on all of `batch`, with the graph of only about `rows` rows held at once."""
        length, columns = batch.valid.shape
        parts = map(batch.columns, torch.arange(columns).split(max(1, rows // length)))
        total = max(1, int(batch.valid.sum()))
        losses = (self._reduce(self.losses(p), p.valid, int(p.valid.sum()) / total) for p in parts)
        self._descend(losses, self.optimizer, batch.valid)

    # The rest of recurl.

    @property
    def policy_network(self) -> Network:
        """The network with the "action" head, which is all that `predict` needs."""
        networks = (module for module in self.network.modules() if isinstance(module, Network))
        return next(network for network in networks if "action" in network.heads)

    @property
    def is_warming_up(self) -> bool:
        """Whether the actor stands still while a new critic learns."""
        settings = self.settings
        return isinstance(settings, FineTuningSettings) and self.steps < settings.warmup_steps

    def rate_fraction(self) -> float | None:
        """The share of the learning rate that its schedule leaves; None if it sets the rate."""
        schedule = self.settings.learning_rate_schedule
        return None if schedule == "adaptive" else scheduled(1.0, schedule, self.progress)

    def forget_episodes(self) -> None:
        """Drops what it knows of recent and running episodes, as when it gets other envs."""
        self.tracker.recent.clear()
        self.reward_scale.returns = None

    def apply_settings(self, old: Settings, new: Settings, names: Collection[str]) -> None:
        """Carries the settings `names` into what has a copy of them. The rest is read when used."""
        self.optimizers.follow(old, new, names)
        if old.normalize_rewards and not new.normalize_rewards:
            self.reward_scale = RewardScale(new.gamma)
        self.reward_scale.gamma = new.gamma

    def train_step(self, rollout: Trajectory, holds_weights: bool = False) -> Metrics:
        """Takes in a fresh rollout; unless it `holds_weights`, through `update`."""
        steps, pool = self.ranks.count(rollout.valid), self.ranks.pool
        learned = self.process_rollout(rollout.to(self.device))
        if self.settings.normalize_rewards:
            self.reward_scale.update(learned.reward, learned.first, learned.valid, pool)
        if holds_weights:
            self.store_only(learned)
        elif steps:
            rounding = bfloat16_gradients(self.settings.bfloat16)
            with self._training(learned), guarding(self, learned), rounding:
                self.update(learned)
        # Only now, so that the learner saw the observations exactly as the actor did.
        self.update_statistics(rollout, pool)
        self.steps += steps
        return {"steps": self.steps, **self.tracker.report()}

    def update_statistics(self, rollout: Trajectory, pool: Pool | None = None) -> None:
        """Those of the observations, and of their changes."""
        self.preprocessor.update(rollout.inputs, rollout.valid, pool)
        if not (self.settings.observation_change and self.settings.normalize_observations):
            return
        features, rollout = self.features(rollout), rollout.to(self.device)
        is_held = getattr(self.settings, "warm_start", None)  # as the preprocessor's are
        for one in self.modules():
            if isinstance(one, Network) and one.change and not (is_held and "action" in one.heads):
                x = one.encoder.joined(features).unflatten(0, rollout.first.shape)
                one.change.update(x, rollout.first, rollout.valid, pool)

    @contextlib.contextmanager
    def _training(self, rollout: Trajectory) -> Iterator[None]:
        """A policy gradient is that of the policy that acted, so its network stays in eval mode.

        Batch norms in its encoder then move after the update, as the preprocessor's statistics do.
        """
        is_on_policy = isinstance(self.settings, PolicyGradientSettings)
        self.optimizers.steps_in_update, self.training = 0, True
        learning = [x for x in self.children() if not (is_on_policy and x is self.network)]
        try:
            if is_on_policy and self.device.type == "cuda":  # cuDNN has no backward in eval mode
                rnns = (x for x in self.network.modules() if isinstance(x, nn.RNNBase))
                learning += [rnn for rnn in rnns if not (rnn.training or rnn.dropout)]
            for module in learning:
                module.train()
            yield
            for part in self.network.parts.values() if is_on_policy else ():
                norms = [x for x in part.encoder.modules() if isinstance(x, _BatchNorm)]
                if norms := [norm.train() for norm in norms if not is_frozen(norm)]:
                    learning += norms
                    self._show_real_steps(part.encoder, rollout)
        finally:
            self.training = False
            for module in learning:
                module.eval()

    @torch.no_grad()
    def _show_real_steps(self, encoder: nn.Module, rollout: Trajectory) -> None:
        if (rows := rollout.valid.flatten()).sum() > 1:
            encoder({name: value[rows] for name, value in self.features(rollout).items()})

    def _reduce(self, losses: Mapping[str, Tensor], valid: Tensor, weight: float = 1.0) -> Loss:
        """The mean of the terms' sum, as something with a `backward`. Logs each term's mean."""
        parts, means, backends = list[Loss](), Metrics(), set[str]()
        for fused, names in losses.fused().items() if isinstance(losses, Losses) else ():
            if found := fused.take(names, valid, weight):
                parts, means = [*parts, found[0]], means | found[1]
            backends.add("compiled" if found else f"PyTorch, as {fused.obstacle}")
        is_dict = bool(parts) or isinstance(losses, Mapping)
        terms = {name: losses[name] for name in losses if name not in means} if is_dict else {}
        if not (terms or parts) or not all(
            isinstance(term, Tensor) and term.shape == valid.shape for term in terms.values()
        ):
            raise RecurlError(
                f"losses must return a dict of unreduced tensors, each [T, B] = {list(valid.shape)}"
                "; optimize takes their mean. Spread a single number with .expand_as(batch.valid)."
            )
        if terms:
            loss, found_means = mean_loss(list(terms.values()), valid, weight)
            if parts or not backends:
                backends.add(f"PyTorch for {', '.join(terms)}")
            parts, means = [*parts, loss], means | dict(zip(terms, found_means, strict=True))
        self.tracker.add_means({f"{name}_loss": means[name] for name in losses}, valid)
        if not self.optimizers.steps_in_update:
            self._loss_backends.clear()
        self._loss_backends.update(backends)
        return added(parts)

    def _descend(self, losses: Iterable[Loss], optimizer: Optimizer, valid: Tensor) -> None:
        if self.is_warming_up and not any(
            weight.requires_grad for group in optimizer.param_groups for weight in group["params"]
        ):
            return
        self._unread.settle()
        self.optimizers.steps_in_update += 1
        fraction, average = self.rate_fraction(), self.ranks.averager(valid)
        norm = descend(optimizer, losses, fraction, self.settings.max_grad_norm, average)
        self.tracker.add(gradient_norm=norm)
        if id(optimizer) not in self._optimizers_seen:
            self._optimizers_seen.add(id(optimizer))
            if message := untrained(self, optimizer):
                warnings.warn(message, stacklevel=3)
