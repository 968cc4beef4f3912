"""Measures how long an action's effect on the reward lasts, and credits it with as much.

No one lambda suits all tasks. Where an action is an answer that is paid at once, all later rewards
are noise. Where it acts slowly, a critic's errors can point the policy the wrong way. So the Monte
Carlo advantage is cut into four parts, each with a policy gradient of its own:

    now     the env's reward for the step, less a baseline
    soon    what GAE(lambda) adds to that, with any exploration bonus
    later   what GAE adds if it looks four times as far
    last    the rest of GAE(1)

A part that the action does not cause has a gradient of 0 on average. The gradients are those of a
linear layer from the memory to the policy's parameters, so they take no backward pass.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from recurl.agents.ranks import Ranks
from recurl.experience.trajectory import Trajectory
from recurl.networks.network import Network, SideBySide, own_state
from recurl.networks.preprocessing import Tensors

WIDTH = 128  # of the memory that is read
_NUMBERS_AT_ONCE = 2**22
_RIDGE = 0.1
_DOUBTFUL, _CERTAIN = 1.75, 3.0  # a gradient's power, where noise alone has 1
_NOISE = 1.25  # with a margin, as that 1 is itself noisy
_DENSE = 0.4  # the share of the steps whose reward tells something
_MOST_MYOPIA = 0.99  # so that something is left to learn from once all answers are right


@dataclass
class Evidence:
    """The parts' gradients [4, D] summed over recent rollouts, and what chance adds to their inner
    products [4, 4]. A true gradient grows in that sum faster than noise does.
    """

    kept: float  # in each update
    sums: Tensor = field(default_factory=lambda: torch.zeros(4, 0))
    noise: Tensor = field(default_factory=lambda: torch.zeros(4, 4))

    def add(self, sums: Tensor, noise: Tensor, variance: Tensor) -> None:
        """A rollout's `gradients`, each part in units of the root of its `variance` [4]."""
        if sums.shape != self.sums.shape:
            self.sums, self.noise = torch.zeros_like(sums), torch.zeros_like(noise)
        scale = torch.where(variance > 1e-20, variance.rsqrt(), 0)[:, None]
        self.sums = self.kept * self.sums + scale * sums
        self.noise = self.kept**2 * self.noise + scale * noise * scale.T

    def powers(self) -> list[float]:
        """Each part's squared length, over that of noise."""
        return (self.sums.square().sum(1) / self.noise.diag().clamp(min=1e-12)).tolist()

    def undone(self) -> list[float]:
        """The shares of GAE(lambda)'s gradient that `later` and `last` take back."""
        products = self.sums @ self.sums.T
        against = (self.noise - products)[:2, 2:].sum(0)
        return (against / products[:2, :2].sum().clamp(min=1e-12)).tolist()


class Credit:
    """advantage = now + (1 - myopia) (soon + w later + w' last). It is `Stateful`.

    Myopia sets in when rewards are dense and only `now` has a gradient, and lasts until another
    part has one. Of a rare reward the last step would show long before the way to it. The weights
    w >= w' rise as their parts show a gradient, or one that is against that of GAE(lambda).
    """

    checkpoint_only = True  # a saved agent may meet another env

    def __init__(self) -> None:
        self.myopia = 0.0
        self.is_due = True  # False once it has seen this rollout, which is evidence only once
        self.weights = 0.0, 0.0
        self._apart, self._together = Evidence(0.9), Evidence(0.8)  # in own units, and in common

    @torch.no_grad()
    def __call__(
        self,
        reward: Tensor,
        density: float,
        gae_at: Callable[[float], Tensor],
        gae_lambda: float,
        least_weight: float,
        memory: Tensor,
        score: Tensor,
        valid: Tensor,
        ranks: Ranks,
    ) -> Tensor:
        """The advantage [T, B]. `score` [T, B, K] is d log pi / d(the policy's parameters)."""
        count = max(1, ranks.count(valid))
        x = whitened(memory, valid, count, ranks)
        now = unforeseen(reward, x, valid, count, ranks)
        reaches = gae_lambda, 1 - (1 - gae_lambda) / 4, 1.0
        parts = torch.stack([now, *map(gae_at, reaches)]).diff(dim=0, prepend=0 * now[None])
        if self.is_due:
            centred = _centred(parts.permute(1, 2, 0), valid, count, ranks)
            score = torch.where(valid[..., None], score, 0)
            self.weigh(*gradients(centred, score, x, ranks), least_weight, density >= _DENSE)
            self.is_due = False
        future = parts[1] + self.weights[0] * parts[2] + self.weights[1] * parts[3]
        return now + (1 - self.myopia) * future

    def weigh(self, sums: Tensor, noise: Tensor, least: float, is_dense: bool) -> None:
        """Takes in a rollout's `gradients`. Each rollout counts alike, whatever its rewards."""
        self._apart.add(sums, noise, noise.diag())
        self._together.add(sums, noise, noise[:2, :2].sum().expand(4))
        now, soon, later, last = self._apart.powers()
        self.myopia += (_MOST_MYOPIA - self.myopia) * _certainty(now) * is_dense
        self.myopia *= 1 - _certainty(max(soon, later, last))
        by_later, by_last = self._together.undone()
        far = max(least, _signal(last), 2 * min(by_last, by_later + by_last))
        self.weights = min(1.0, max(far, _signal(later), 2 * by_later)), min(1.0, far)

    def state_dict(self) -> dict[str, Any]:
        evidence = {"apart": asdict(self._apart), "together": asdict(self._together)}
        return {"myopia": self.myopia, **evidence}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.myopia = float(saved["myopia"])
        self._apart, self._together = Evidence(**saved["apart"]), Evidence(**saved["together"])


@torch.no_grad()
def memory_of(
    network: Network | SideBySide, rollout: Trajectory, features: Callable[[Trajectory], Tensors]
) -> Tensor:
    """The actor's [T, B, at most WIDTH], for a few columns at a time if the inputs are large."""
    prefix, actor = next(x for x in network.parts.items() if "action" in x[1].heads)
    size = sum(value[:, 0].numel() for value in rollout.inputs.values())
    groups = torch.arange(rollout.first.shape[1]).split(max(1, _NUMBERS_AT_ONCE // size))
    pieces = []
    for part in map(rollout.columns, groups) if groups[1:] else [rollout]:
        memory, _ = actor.remember(features(part), own_state(part.state, prefix), part.first)
        pieces.append(memory[..., :WIDTH])
    return torch.cat(pieces, 1)


def whitened(memory: Tensor, valid: Tensor, count: int, ranks: Ranks) -> Tensor:
    """[T, B, H] -> nearly uncorrelated features of unit size, and a 1: [T, B, H + 1].

    The statistics are of all ranks' `count` valid rows, and the other rows are 0.
    """
    x = _centred(memory, valid, count, ranks)
    covariance = ranks.sum(x.flatten(0, 1).T @ x.flatten(0, 1)).cpu().double() / count
    scale = 1 / (covariance.diag().sqrt() + 1e-6)
    correlation = covariance * scale * scale[:, None] + _RIDGE * torch.eye(len(scale))
    whitening = torch.linalg.cholesky(correlation).inverse() * scale
    return torch.cat([x @ whitening.T.to(x), valid[..., None]], -1)


def unforeseen(reward: Tensor, x: Tensor, valid: Tensor, count: int, ranks: Ranks) -> Tensor:
    """The rewards [T, B], less their linear fit on the `whitened` x; 0 if they do not vary."""
    (spread,) = ranks.moments([reward], valid)
    if not spread.varies:
        return torch.zeros_like(reward)
    rest = torch.where(valid, reward - spread.mean, 0)
    return rest - x @ ranks.sum(rest.flatten() @ x.flatten(0, 1)) / count


def gradients(parts: Tensor, score: Tensor, x: Tensor, ranks: Ranks) -> tuple[Tensor, Tensor]:
    """With g[b, j] = the sum over t of parts[t, b, j] score[t, b] x[t, b]^T, flattened:

    the sum over b of g [J, K H], and of g[b] g[b]^T [J, J], which is the first's covariance if its
    mean is 0. From parts [T, B, J], score [T, B, K] and x [T, B, H].
    """
    (steps, _, count), size, width = parts.shape, score.shape[2], x.shape[2]
    columns = max(1, _NUMBERS_AT_ONCE // (count * size * max(steps, width)))
    sums, noise = x.new_zeros(count, size * width), x.new_zeros(count, count)
    for a, s, h in zip(*(one.split(columns, 1) for one in (parts, score, x)), strict=True):
        weighted = (a[..., None] * s[:, :, None]).flatten(2).permute(1, 2, 0)
        each = (weighted @ h.transpose(0, 1)).view(-1, *sums.shape)
        sums += each.sum(0)
        noise += (each @ each.mT).sum(0)
    return ranks.sum(sums).cpu(), ranks.sum(noise).cpu()


def _centred(values: Tensor, valid: Tensor, count: int, ranks: Ranks) -> Tensor:
    """[T, B, N], less their means over the valid rows; 0 in the others."""
    values = torch.where(valid[..., None], values, 0)
    return (values - ranks.sum(values.sum((0, 1))) / count) * valid[..., None]


def _certainty(power: float) -> float:
    return min(1.0, max(0.0, (power - _DOUBTFUL) / (_CERTAIN - _DOUBTFUL)))


def _signal(power: float) -> float:
    """The share of a gradient's power that is no noise: the weight of least squared error."""
    return 1 - _NOISE / max(power, _NOISE)
