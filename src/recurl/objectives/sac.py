"""SAC's losses."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.func import functional_call

from recurl.agents.fused import Computed, FusedLoss
from recurl.agents.learner import Losses
from recurl.agents.metrics import Tracker
from recurl.agents.replayed import ON_POLICY, BurnIn, NStepReturns, Remember, Returns
from recurl.cores.base import State
from recurl.experience.trajectory import Trajectory
from recurl.networks.distributions import SquashedGaussian
from recurl.networks.joining import Joined
from recurl.networks.network import Critic, Network
from recurl.networks.preprocessing import Tensors
from recurl.ops import network
from recurl.ops import sac_loss as op
from recurl.ops.fusion import NotFusable, require, why_changed, why_not_fusable
from recurl.ops.means import Gradient
from recurl.ops.noise import normal_like
from recurl.ops.program import Program
from recurl.settings import SACSettings


class SoftModel(NamedTuple):
    actor: Network
    critic: Critic
    target: Critic
    distribution: SquashedGaussian
    log_alpha: Tensor
    pessimism: float = 1.0


def sac_loss(
    model: SoftModel,
    features: Tensors,
    batch: Trajectory,
    remember: Remember,
    returns: Returns,
    settings: SACSettings,
    tracker: Tracker | None = None,
) -> Losses:
    """With a' drawn from the policy, the terms [T, B]

        critic        (Q_i(h[t], a[t]) - G[t])^2 / 2, summed over the twins
        actor         alpha log pi(a') - Q(h[t], a')
        temperature   log alpha (-log pi(a') - target entropy)

    Each reaches only its own weights; a shared memory is the critic's. `remember` and `returns` are
    as an `OffPolicy` agent has them. G is the n-step return on

        V = Q'(h', a') + alpha (-log pi(a') - target entropy)

    Q is (Q_1 + Q_2 - pessimism |Q_1 - Q_2|) / 2, and Q' the same of the target's twins.
    Without `center_entropy` the target entropy is left out of V, and without `backup_entropy` all
    of the second term. With a `trace_lambda`, G goes on through a stored action only as far as
    today's policy would take that action: by the share lambda min(1, exp((K - |z|^2) / 2)), where
    z [K] is the noise that would draw it. The policy's own draws have |z|^2 near K.
    """
    return Losses(_Loss(model, features, batch, remember, returns, settings, tracker))


class _Loss(FusedLoss):
    terms = "critic", "actor", "temperature"

    def __init__(
        self,
        model: SoftModel,
        features: Tensors,
        batch: Trajectory,
        remember: Remember,
        returns: Returns,
        settings: SACSettings,
        tracker: Tracker | None,
    ) -> None:
        super().__init__(batch.valid, tracker)
        self.model, self.features, self.batch = model, features, batch
        self.remember, self.returns, self.settings = remember, returns, settings
        self.wanted = settings.target_entropy * model.distribution.entries
        self.center = self.wanted * settings.center_entropy

    def definition(self) -> dict[str, Tensor]:
        (actor, critic, target, distribution, log_alpha, pessimism), batch = self.model, self.batch
        features = self.features
        alpha = log_alpha.detach().exp()
        networks = _networks(actor, critic, target)
        memory = self.remember(networks[op.CRITIC], batch, features)
        own = self.remember(actor, batch, features) if op.ACTOR in networks else memory.detach()
        policy = actor.read(own, features)["action"]
        action, log_prob = distribution.rsample(policy)

        with torch.no_grad():
            excess = (_noise(policy, batch.action).square() - 1).sum(-1).clamp(min=0)
            batch = batch.with_extras(**batch.extras | {ON_POLICY: (-excess / 2).exp()})
            own = self.remember(target.network, batch, features) if target.network else memory
            bonus = -alpha * (log_prob + self.center) * self.settings.backup_entropy
            returns = self.returns(batch, _joint(target(own, action), pessimism), bonus=bonus)
        q = critic(memory, batch.action)
        fixed = {k: v.detach() for k, v in critic.twins.named_parameters("twins")}
        policy_q = _joint(functional_call(critic, fixed, (memory.detach(), action)), pessimism)

        entropy = -log_prob.detach()
        self.tracker.add(batch.valid, q=q[0], entropy=entropy)
        self.tracker.add(temperature=alpha)
        return {
            "critic": (q - returns).square().sum(0) / 2,
            "actor": alpha * log_prob - policy_q,
            "temperature": log_alpha * (entropy - self.wanted),
        }

    def kernel(self) -> Computed:
        (actor, critic, target, distribution, log_alpha, pessimism), batch = self.model, self.batch
        require(why_changed(distribution))
        remember, returns = self.remember, self.returns
        if not (type(remember) is BurnIn and type(returns) is NStepReturns):
            raise NotFusable("remember or returns is your own")
        networks = _networks(actor, critic, target)
        joined = Joined(*(one.encoder for one in networks.values()))
        like = batch.reward.new_empty(0, joined.joined_size + 2 * distribution.entries)
        compiled = network.require(_describe, (actor, critic, target), like)

        state, initial, burn_in = State(), State(), remember.steps
        for prefix, one in networks.items():
            own = one.initial_state(batch.first.shape[1])
            initial |= {prefix + name: value for name, value in own.items()}
            own = batch.state or own
            if burn_in:
                _, own = remember.warm_up(one, batch, self.features, own)
            state |= {prefix + name: value for name, value in own.items()}

        features = joined.joined(self.features).unflatten(0, batch.first.shape)
        x = torch.cat([features, normal_like(batch.action), batch.action], -1)
        steps = returns.scale(batch.reward), batch.terminated, batch.truncated, batch.valid
        alpha = math.exp(log_value := log_alpha.item())
        backed_up = alpha * self.settings.backup_entropy
        terms, (critic_loss, actor_loss, entropy, q), d_actor, d_critic, release = op.run(
            *(compiled, x[burn_in:], state, initial, batch.first[burn_in:]),
            op.Steps(*(part[burn_in:] for part in steps)),
            returns.n_step,
            op.Weights(
                returns.gamma, returns.trace_lambda, alpha, backed_up, self.center, pessimism
            ),
        )
        terms[2].sub_(self.wanted).mul_(log_value)
        excess = entropy - self.wanted if batch.valid.any() else 0.0
        d_alpha = [(log_alpha, torch.full_like(log_alpha, excess))] * log_alpha.requires_grad
        gradients = [d_critic, d_actor, Gradient(d_alpha)][: 3 if d_actor.pairs or d_alpha else 1]
        return Computed(
            torch.nn.functional.pad(terms, (0, 0, burn_in, 0)) if burn_in else terms,
            dict(zip(self.terms, (critic_loss, actor_loss, log_value * excess), strict=True)),
            {"q": q, "entropy": entropy, "temperature": alpha},
            {frozenset([name]): d for name, d in zip(self.terms, gradients, strict=False)},
            release,
        )


def _networks(actor: Network, critic: Critic, target: Critic) -> dict[str, Network]:
    """Those with a memory of their own, by who trains them."""
    if critic.network is None or target.network is None:
        return {op.CRITIC: actor}
    return dict(zip(op.PREFIXES, (actor, critic.network, target.network), strict=True))


def _joint(twins: Tensor, pessimism: float) -> Tensor:
    return twins.mean(0).lerp(twins.amin(0), pessimism)


def _noise(policy: Tensor, action: Tensor) -> Tensor:
    """With which a squashed Gaussian of these parameters draws `action`."""
    mean, log_std = policy.chunk(2, -1)
    return (action.clamp(-op.EDGE, op.EDGE).atanh() - mean) / log_std.clamp(*op.LOG_STD).exp()


def _describe(actor: Network, critic: Critic, target: Critic, program: Program, _: int) -> None:
    networks = _networks(actor, critic, target)
    require(why_not_fusable(*networks.values(), critic, target, critic.twins, target.twins))
    joined = Joined(*(one.encoder for one in networks.values()))

    def memory(one: Network, x: int) -> int:
        return one.memory_as_layers(program, joined.select(program, x, one.encoder))

    parts: dict[str, op.Part] = {k: functools.partial(memory, one) for k, one in networks.items()}
    entries = (program.width(0) - joined.joined_size) // 2
    op.describe(program, entries, parts, actor.heads["action"], critic.twins, target.twins)
