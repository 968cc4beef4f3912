"""A bonus for novelty, which leads an agent to rewards and to information, and then ends.

It multiplies an episodic novelty by a global one, as Badia et al. 2020 (arXiv 2002.06038) do, but
learns no network for either. All is a function of the rollout and of each env's last observations.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurl.agents.ranks import Ranks
from recurl.envs.spaces import Spaces
from recurl.experience.trajectory import Trajectory
from recurl.networks.normalization import RewardScale
from recurl.networks.preprocessing import Preprocessor

WINDOW = 128  # earlier observations of its episode that each is compared with
WIDTH = 128  # wider observations are hashed to so many numbers
_SAMPLE = 256  # observations from which the density is estimated
_NUMBERS_AT_ONCE = 2**22
_LEAST_RETURN = 0.3  # a bonus whose return is smaller is not scaled up any further
_DENSE_STEPS, _RACE_STEPS, _SPARSE_STEPS = 20_000, 50_000, 400_000  # in which the bonus ends
_OUTCOMES_FROM, _OUTCOMES_BY = 25_000, 50_000


class NoveltyBonus:
    """bonus = novelty in the episode * rarity in the rollout, scaled to a return of about 1.

    The first is 0 for an observation that the episode has had, so standing still or circling earns
    nothing. The second leads to where the policy seldom goes.
    """

    checkpoint_only = True

    def __init__(self, gamma: float) -> None:
        self.scale = RewardScale(gamma)
        self._seen: Tensor | None = None  # [WINDOW, B, D]: each env's last observations
        self._is_seen = torch.zeros(0, 0, dtype=torch.bool)  # [WINDOW, B]: in the running episode

    @torch.no_grad()
    def __call__(self, rollout: Trajectory, preprocessor: Preprocessor, ranks: Ranks) -> Tensor:
        """[T, B]: for the observation that each row's action led to."""
        x, valid = sketch(rollout, preprocessor), rollout.valid
        if self._seen is None or self._seen.shape[1:] != x.shape[1:]:
            self._seen = x.new_zeros(WINDOW, *x.shape[1:])
            self._is_seen = valid.new_zeros(WINDOW, valid.shape[1])
            self.scale.returns = None
        # From here on, a row stands for the observation that its action led to.
        after = torch.cat([self._seen.to(x), x.roll(-1, 0)])
        is_real = torch.cat([self._is_seen.to(x.device), valid])
        episode = torch.cat([torch.zeros_like(is_real[:WINDOW]), rollout.first]).cumsum(0)
        z = predictive_embedding(x[valid], after[WINDOW:][valid])(after)
        bonus = valid * episodic_novelty(z, episode, is_real) * rarity(z[WINDOW:], valid)

        is_running = is_real & (episode == episode[-1])
        latest = is_running.byte().argsort(dim=0, stable=True)[-WINDOW:]
        self._seen = after.take_along_dim(latest[..., None], 0)
        self._is_seen = is_running.take_along_dim(latest, 0)
        self.scale.update(bonus, rollout.first, valid, ranks.pool)
        return bonus / max(self.scale.moments.size(), _LEAST_RETURN)

    def forget(self) -> None:
        """Frees the observations, for when the next rollout will not follow the last one seen."""
        self._seen = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "scale": dict(self.scale.state_dict()),
            "returns": self.scale.returns,
            "seen": self._seen,
            "is_seen": self._is_seen,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.scale.load_state_dict(saved["scale"])
        self.scale.returns = saved["returns"]
        self._seen, self._is_seen = saved["seen"], saved["is_seen"]


class BonusFade:
    """The share of the bonus that is left. It falls with what the env's rewards have told.

    With d the rollout's `reward_density`, a step adds d^2 / 20,000 to the evidence, and a further
    1 / 400,000 if the rollout had any news. The share is min(1, 2 - 2 evidence) (1 - 2 d), and not
    negative. So dense rewards get no bonus, and an agent that has found no reward keeps all of it.
    In a race, a reached goal adds 1 / 50,000 more: the bonus would pay the agent to put it off.

    Episodes' last rewards enter d only from 25,000 to 50,000 steps after the first news. Sooner, an
    agent with a quick way out would seek no better one; later, it would linger before a near goal.
    """

    def __init__(self) -> None:
        self.evidence, self.steps_with_news = 0.0, 0

    def advance(self, rollout: Trajectory, spaces: Spaces, ranks: Ranks) -> float:
        """The share for `rollout`, the same on all ranks."""
        if self.evidence >= 1:
            return 0.0
        valid, reward = rollout.valid, rollout.reward
        ends = valid & (rollout.terminated | rollout.truncated)
        inner, whole = (density_in(rollout, rows, spaces) for rows in (valid & ~ends, valid))
        phase = (self.steps_with_news - _OUTCOMES_FROM) / (_OUTCOMES_BY - _OUTCOMES_FROM)
        own = inner + min(1, max(0, phase)) * (whole - inner)
        density = ranks.mean(torch.full_like(reward, own), valid)
        # Where every step costs the same, the end of an episode is the news.
        has_news = int(whole > 0 or bool(rollout.terminated.any() & reward.any()))
        has_news, is_race = ranks.all_reduce_max(has_news, int(_is_race(rollout)))
        steps = ranks.count(valid)
        self.evidence += steps * (
            density**2 / _DENSE_STEPS + is_race / _RACE_STEPS + has_news / _SPARSE_STEPS
        )
        self.steps_with_news += has_news * steps
        return min(1.0, max(0.0, 2 - 2 * self.evidence)) * max(0.0, 1 - 2 * density)

    def state_dict(self) -> dict[str, Any]:
        return {"evidence": self.evidence, "steps_with_news": self.steps_with_news}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.evidence = float(saved["evidence"])
        self.steps_with_news = int(saved["steps_with_news"])


def density_in(rollout: Trajectory, rows: Tensor, spaces: Spaces) -> float:
    """The `reward_density` of these `rows` [T, B]."""
    return reward_density(rollout.reward[rows], _action_features(rollout.action[rows], spaces))


def reward_density(reward: Tensor, actions: Tensor) -> float:
    """About the share of the steps whose reward [N] tells something, from 0 to 1.

    A gain does. A cost does not as far as it is linear in `actions` [N, K], as costs of living and
    of effort are. Of the rest e, mean(|e|)^2 / mean(e^2) is the share that carries its weight.
    """
    if not reward.any():
        return 0.0
    gains = float((reward > 0).float().mean())
    stride = 1 + len(reward) * actions.shape[1] // _NUMBERS_AT_ONCE
    y, x = reward[::stride].cpu().double(), actions[::stride].cpu().double()
    x = torch.cat([x, x.new_ones(len(x), 1)], 1)
    rest = y - x @ torch.linalg.solve(x.T @ x + 1e-6 * torch.eye(x.shape[1]), x.T @ y)
    if rest.square().mean() <= 1e-6 * y.square().mean():
        return gains
    return max(gains, float(rest.abs().mean().square() / rest.square().mean()))


def _is_race(rollout: Trajectory) -> bool:
    """Whether each step costs the same until a goal, which has been reached and pays nothing."""
    at_goal = rollout.reward[rollout.terminated]
    on_the_way = rollout.reward[rollout.valid & ~rollout.terminated]
    if not (len(at_goal) and len(on_the_way)):
        return False
    cost = on_the_way[0]
    is_steady = cost < 0 and (on_the_way == cost).all()
    return bool(is_steady and cost <= at_goal.min() and at_goal.max() <= 0)


def sketch(rollout: Trajectory, preprocessor: Preprocessor) -> Tensor:
    """The observations' features, joined and hashed to [T, B, at most WIDTH]."""
    inputs = {name: value.flatten(0, 1) for name, value in rollout.inputs.items()}
    first, pieces = rollout.first.flatten(), []
    rows = max(1, _NUMBERS_AT_ONCE // sum(map(math.prod, preprocessor.shapes.values())))
    for start in range(0, len(first), rows):
        part = slice(start, start + rows)
        features = preprocessor({name: x[part] for name, x in inputs.items()}, first[part])
        x = torch.cat([features[name].flatten(1) for name in preprocessor.shapes], 1)
        if x.shape[1] > WIDTH:
            index, sign = _hashing(x.shape[1], x.device)
            x = (x[:, index] * sign).unflatten(1, (-1, WIDTH)).sum(1)
        pieces.append(x.to(first.device))
    return torch.cat(pieces).unflatten(0, rollout.first.shape)


def predictive_embedding(before: Tensor, after: Tensor) -> Callable[[Tensor], Tensor]:
    """From pairs of successive observations [N, D]: x -> what x predicts of the next, linearly.

    Noise predicts nothing, so it is never novel. Distances are in units of two deviations, or
    of the embedding's whole spread if that is larger.
    """
    count = max(1, len(before))
    mean = after.sum(0) / count
    deviation = ((after - mean).square().sum(0) / count).sqrt()
    deviation = torch.where(deviation > 1e-5 * mean.abs(), deviation, math.inf)  # or a constant

    def standardized(x: Tensor) -> Tensor:
        return ((x - mean) / deviation).clamp(-5, 5)

    x, y = standardized(before), standardized(after)
    correlation = x.T @ y / count
    is_telling = correlation.abs().amax(1) > 4.5 / count**0.5  # hardly by chance
    x = x * is_telling
    ridge = 0.01 * torch.eye(x.shape[1], device=x.device)
    weights = torch.linalg.solve(x.T @ x / count + ridge, correlation * is_telling[:, None])
    weights /= ((y @ weights).square().sum() / count).sqrt().clamp(min=2)
    return lambda x: standardized(x) @ weights


def episodic_novelty(z: Tensor, episode: Tensor, is_real: Tensor) -> Tensor:
    """Each row's distance to the nearest of the WINDOW before it in its episode, at most 1.

    z [WINDOW + T, B, D], and `episode` numbers and `is_real` flags [WINDOW + T, B] -> [T, B].
    """
    z, pieces = z.transpose(0, 1), []
    episode = torch.where(is_real, episode, -1).T
    rows = min(64, max(1, _NUMBERS_AT_ONCE // (2 * WINDOW * len(z))))
    for start in range(WINDOW, z.shape[1], rows):
        own, near = slice(start, start + rows), slice(start - WINDOW, start + rows)
        squares = _squared_distances(z[:, own], z[:, near])
        band = is_real.new_ones(squares.shape[1:]).triu().tril(WINDOW - 1)
        counts = band & (episode[:, own, None] == episode[:, None, near])
        pieces.append(torch.where(counts, squares, 1.0).amin(2))
    return (torch.cat(pieces, 1).T - 1e-4).clamp(0, 1).sqrt()  # less what rounding leaves


def rarity(z: Tensor, valid: Tensor) -> Tensor:
    """z [T, B, D] -> 1 / sqrt(the share of the `valid` rows that lie near each row), [T, B]."""
    rows = z[valid]
    # Multiples of the golden ratio spread evenly, and never fall in step with envs or episodes.
    places = (np.arange(_SAMPLE) * (5**0.5 - 1) / 2 % 1 * len(rows)).astype(np.int64)
    sample = rows[torch.from_numpy(places)] if len(rows) else z[0]
    parts = z.flatten(0, 1).split(_NUMBERS_AT_ONCE // _SAMPLE)
    near = [(-2 * _squared_distances(x, sample).clamp(max=20)).exp().mean(1) for x in parts]
    return (torch.cat(near) + 1 / _SAMPLE).rsqrt().view(valid.shape)


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """[..., N, D], [..., M, D] -> [..., N, M]."""
    return (
        (a @ b.mT)
        .mul_(-2)
        .add_(a.square().sum(-1)[..., None])
        .add_(b.square().sum(-1)[..., None, :])
    )


def _action_features(action: Tensor, spaces: Spaces) -> Tensor:
    """[N, K] -> each choice one-hot, and each float with its size and its square."""
    counts = [] if spaces.choices is None else spaces.choices.tolist()
    hot = [
        action[:, k, None] == torch.arange(min(count, WIDTH), device=action.device)
        for k, count in enumerate(counts)
    ]
    floats = action[:, len(counts) :].float().clamp(-1, 1)
    return torch.cat([*hot, floats, floats.abs(), floats.square()], 1)[:, :WIDTH]


@functools.lru_cache(4)
def _hashing(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """A fixed order and signs for `size` numbers, filled up to a multiple of WIDTH with zeros."""
    rng = np.random.default_rng(size)
    index = rng.permutation(-(-size // WIDTH) * WIDTH)
    sign = rng.choice([-1.0, 1.0], len(index)) * (index < size)
    return torch.tensor(index % size, device=device), torch.tensor(sign).float().to(device)
