"""What the "action" head's output means. Actions are [..., K], as `Spaces` describes them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from recurl.envs.spaces import Spaces
from recurl.ops import categorical
from recurl.ops.categorical import FORBIDDEN, by_choice
from recurl.ops.fusion import fusable
from recurl.ops.noise import normal_like
from recurl.ops.rollout import CATEGORICAL, EPSILON_GREEDY, GAUSSIAN, SQUASHED_GAUSSIAN, Sampling
from recurl.ops.sac_loss import LOG_STD


class Distribution(nn.Module):
    """Over actions, given `size` parameters. It samples in NumPy and scores in PyTorch."""

    size: int

    def sample(self, parameters: ndarray, rng: np.random.Generator) -> ndarray:
        """[B, size] -> [B, K]."""
        raise NotImplementedError

    def noise(self, rng: np.random.Generator, *shape: int) -> ndarray:
        """The random numbers [*shape, N] that so many draws take."""
        raise NotImplementedError

    def as_sampling(self, epsilon: float | ndarray | None) -> Sampling | None:
        """`sample`, for the kernel that collects a rollout; None if that cannot draw so."""
        return None

    def mode(self, parameters: Tensor) -> Tensor:
        """[B, size] -> the likeliest action [B, K]."""
        raise NotImplementedError

    def score(self, parameters: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """[T, B, size], [T, B, K] -> the action's log-probability and the entropy, both [T, B]."""
        raise NotImplementedError

    def by_entry(self, parameters: Tensor) -> Tensor:
        """The parameters, with a score for each value of each discrete entry."""
        return parameters

    def describe(self, parameters: Tensor) -> dict[str, Tensor]:
        """[B, size] -> those of "probabilities", "q_values", "value" and "std" that apply."""
        return {}


@fusable("sample", "score")
class Categorical(Distribution):
    """Independent choices, the k-th among `counts[k]` values; the parameters are logits."""

    def __init__(self, counts: Sequence[int]) -> None:
        super().__init__()
        self.counts, self.size = list(counts), sum(counts)
        self._even = len(set(counts)) == 1

    def sample(self, parameters: ndarray, rng: np.random.Generator) -> ndarray:
        return self._argmax(parameters + self.noise(rng, len(parameters)))  # a softmax draw

    def draw(self, parameters: Tensor, noise: Tensor) -> Tensor:
        """`sample` in PyTorch, from `noise` that was drawn ahead."""
        return self.mode(parameters + noise)

    def noise(self, rng: np.random.Generator, *shape: int) -> ndarray:
        """`rng.gumbel`, but with vectorised logarithms."""
        return -np.log(-np.log(np.minimum(1 - rng.random((*shape, self.size)), 1 - 2**-53)))

    def as_sampling(self, epsilon: float | ndarray | None) -> Sampling:
        return Sampling(CATEGORICAL)

    def mode(self, parameters: Tensor) -> Tensor:
        return by_choice(self.counts, parameters).argmax(-1)

    def score(self, parameters: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        return categorical.score(self.counts, action, parameters)

    def describe(self, parameters: Tensor) -> dict[str, Tensor]:
        parts = parameters.split(self.counts, -1)
        return {"probabilities": torch.cat([part.softmax(-1) for part in parts], -1)}

    def _argmax(self, scores: ndarray) -> ndarray:
        if self._even:
            return scores.reshape(len(scores), len(self.counts), -1).argmax(2)
        parts = np.split(scores, np.cumsum(self.counts[:-1]), axis=1)
        return np.stack([part.argmax(1) for part in parts], 1)


@fusable("sample", "score")
class EpsilonGreedy(Categorical):
    """The parameters are action values: the best action, or with chance epsilon any allowed."""

    def __init__(self, counts: Sequence[int], epsilon: float) -> None:
        super().__init__(counts)
        self.epsilon = epsilon
        self._offsets = torch.tensor([0, *self.counts[:-1]]).cumsum(0)

    def sample(
        self, parameters: ndarray, rng: np.random.Generator, epsilon: float | ndarray | None = None
    ) -> ndarray:
        """`epsilon`, one number or [B], takes the place of the distribution's own."""
        noise = self.noise(rng, len(parameters))
        explores = noise[:, -1] < (self.epsilon if epsilon is None else epsilon)
        ranks = np.where(parameters > FORBIDDEN / 2, noise[:, :-1], -1)
        return self._argmax(np.where(explores[:, None], ranks, parameters))

    def noise(self, rng: np.random.Generator, *shape: int) -> ndarray:
        """A random rank for each value, and then the number that epsilon must beat."""
        return rng.random((*shape, self.size + 1))

    def as_sampling(self, epsilon: float | ndarray | None) -> Sampling:
        return Sampling(EPSILON_GREEDY, self.epsilon if epsilon is None else epsilon)

    def score(self, parameters: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        options = (
            (by_choice(self.counts, parameters) > FORBIDDEN / 2).sum(-1).to(parameters).prod(-1)
        )
        other = self.epsilon / options
        best = 1 - self.epsilon + other
        chance = torch.where((action == self.mode(parameters)).all(-1), best, other)
        return chance.log(), -best.xlogy(best) - (options - 1) * other.xlogy(other)

    def describe(self, parameters: Tensor) -> dict[str, Tensor]:
        q_values = torch.where(parameters > FORBIDDEN / 2, parameters, -torch.inf)
        return {"q_values": q_values, "value": self.value(parameters, self.mode(parameters))}

    def value(self, parameters: Tensor, action: Tensor) -> Tensor:
        """[..., size], [..., K] -> the mean of the values of the action's entries [...]."""
        return parameters.gather(-1, action + self._offsets.to(action)).mean(-1)

    def one_hot(self, action: Tensor) -> Tensor:
        """[..., K] -> [..., size]."""
        hot = torch.zeros(*action.shape[:-1], self.size, device=action.device)
        return hot.scatter_(-1, action + self._offsets.to(action), 1.0)


class JointEpsilonGreedy(EpsilonGreedy):
    """The parameters are a value for each combination of the entries, the last changing fastest."""

    def __init__(self, counts: Sequence[int], epsilon: float) -> None:
        super().__init__([math.prod(counts)], epsilon)
        self._entries = torch.from_numpy(np.indices(counts).reshape(len(counts), -1).T.copy())
        self._strides = torch.tensor([math.prod(counts[k + 1 :]) for k in range(len(counts))])
        self.columns = self._entries + torch.tensor([0, *counts[:-1]]).cumsum(0)
        """[size, K]: where each combination's entries stand in an action mask."""

    def sample(
        self, parameters: ndarray, rng: np.random.Generator, epsilon: float | ndarray | None = None
    ) -> ndarray:
        return self._entries.numpy()[super().sample(parameters, rng, epsilon)[:, 0]]

    def mode(self, parameters: Tensor) -> Tensor:
        return self._entries.to(parameters.device)[parameters.argmax(-1)]

    def value(self, parameters: Tensor, action: Tensor) -> Tensor:
        return super().value(parameters, self._index(action))

    def one_hot(self, action: Tensor) -> Tensor:
        return super().one_hot(self._index(action))

    def by_entry(self, parameters: Tensor) -> Tensor:
        """[..., size] -> for each value of each entry, that of the best combination with it."""
        columns = self.columns.to(parameters.device).flatten().expand(*parameters.shape[:-1], -1)
        values = parameters.repeat_interleave(self.columns.shape[1], -1)
        best = parameters.new_full((*parameters.shape[:-1], int(self.columns.max()) + 1), FORBIDDEN)
        return best.scatter_reduce(-1, columns, values, "amax")

    def _index(self, action: Tensor) -> Tensor:
        return (action * self._strides.to(action)).sum(-1, keepdim=True)


@fusable("sample", "score")
class Gaussian(Distribution):
    """The parameters are the mean; the standard deviation is learned, and state-independent.

    Samples are not clipped here but on their way to the env, so their density stays exact.
    """

    def __init__(self, size: int, std: float) -> None:
        super().__init__()
        self.size = size
        self.log_std = nn.Parameter(torch.full((size,), math.log(std)))

    def sample(self, parameters: ndarray, rng: np.random.Generator) -> ndarray:
        std = np.exp(self.log_std.numpy(force=True))
        return parameters + std * self.noise(rng, len(parameters))

    def draw(self, parameters: Tensor, noise: Tensor) -> Tensor:
        """`sample` in PyTorch, from `noise` that was drawn ahead."""
        return parameters + self.log_std.exp() * noise

    def noise(self, rng: np.random.Generator, *shape: int) -> ndarray:
        return rng.standard_normal((*shape, self.size), np.float32)

    def as_sampling(self, epsilon: float | ndarray | None) -> Sampling:
        return Sampling(GAUSSIAN, np.exp(self.log_std.numpy(force=True)))

    def mode(self, parameters: Tensor) -> Tensor:
        return parameters

    def score(self, parameters: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        log_normalizer = self.log_std.sum() + 0.5 * self.size * math.log(2 * math.pi)
        distance = ((action - parameters) / self.log_std.exp()).square().sum(-1)
        return -0.5 * distance - log_normalizer, (log_normalizer + self.size / 2).expand_as(
            distance
        )

    def describe(self, parameters: Tensor) -> dict[str, Tensor]:
        return {"std": self.log_std.exp().expand_as(parameters)}


@fusable("sample", "score", "rsample")
class SquashedGaussian(Distribution):
    """tanh of a Gaussian. The parameters are its mean, then its log std, for each entry."""

    def __init__(self, entries: int) -> None:
        super().__init__()
        self.entries, self.size = entries, 2 * entries

    def sample(self, parameters: ndarray, rng: np.random.Generator) -> ndarray:
        mean, log_std = parameters[:, : self.entries], parameters[:, self.entries :]
        noise = self.noise(rng, len(mean))
        return np.tanh(mean + np.exp(log_std.clip(*LOG_STD)) * noise)

    def noise(self, rng: np.random.Generator, *shape: int) -> ndarray:
        return rng.standard_normal((*shape, self.entries), np.float32)

    def as_sampling(self, epsilon: float | ndarray | None) -> Sampling:
        return Sampling(SQUASHED_GAUSSIAN, np.array(LOG_STD))

    def mode(self, parameters: Tensor) -> Tensor:
        return parameters[..., : self.entries].tanh()

    def rsample(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """[T, B, size] -> an action [T, B, K] and its log-probability, both differentiable."""
        mean, log_std = self._split(parameters)
        noise = normal_like(mean)
        unsquashed = mean + log_std.exp() * noise
        return unsquashed.tanh(), self._log_prob(unsquashed, noise, log_std)

    def score(self, parameters: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The entropy has no closed form; -log pi(action) is its estimate from this one draw."""
        mean, log_std = self._split(parameters)
        unsquashed = action.clamp(-1 + 1e-6, 1 - 1e-6).atanh()
        log_prob = self._log_prob(unsquashed, (unsquashed - mean) / log_std.exp(), log_std)
        return log_prob, -log_prob

    def describe(self, parameters: Tensor) -> dict[str, Tensor]:
        """The "std" is half the width of the central 68%."""
        mean, log_std = self._split(parameters)
        return {"std": ((mean + log_std.exp()).tanh() - (mean - log_std.exp()).tanh()) / 2}

    def _split(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = parameters.chunk(2, -1)
        return mean, log_std.clamp(*LOG_STD)

    def _log_prob(self, unsquashed: Tensor, noise: Tensor, log_std: Tensor) -> Tensor:
        # log(1 - tanh(u)^2), in a form that stays finite where tanh rounds to 1
        log_slope = 2 * (math.log(2) - unsquashed - nn.functional.softplus(-2 * unsquashed))
        return -(noise.square() / 2 + log_std + math.log(2 * math.pi) / 2 + log_slope).sum(-1)


class Mixed(Distribution):
    """Choices and then floats, independent of each other. The parameters are in that order too."""

    def __init__(self, discrete: Categorical, continuous: Gaussian) -> None:
        super().__init__()
        self.discrete, self.continuous = discrete, continuous
        self.size = discrete.size + continuous.size

    def sample(self, parameters: ndarray, rng: np.random.Generator) -> ndarray:
        logits, mean = np.split(parameters, [self.discrete.size], 1)
        parts = self.discrete.sample(logits, rng), self.continuous.sample(mean, rng)
        return np.concatenate(parts, 1, dtype=np.float32)

    def mode(self, parameters: Tensor) -> Tensor:
        logits, mean = self.split(parameters)
        return torch.cat([self.discrete.mode(logits).to(mean.dtype), mean], -1)

    def score(self, parameters: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        (logits, mean), count = self.split(parameters), len(self.discrete.counts)
        log_p, entropy = self.discrete.score(logits, action[..., :count].long())
        log_density, spread = self.continuous.score(mean, action[..., count:])
        return log_p + log_density, entropy + spread

    def describe(self, parameters: Tensor) -> dict[str, Tensor]:
        logits, mean = self.split(parameters)
        return self.discrete.describe(logits) | self.continuous.describe(mean)

    def split(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """[..., size] -> the logits, and the means."""
        return parameters[..., : self.discrete.size], parameters[..., self.discrete.size :]


def policy_distribution(spaces: Spaces, initial_std: float) -> Distribution:
    """The usual distribution for an action space."""
    if spaces.choices is None:
        return Gaussian(spaces.action_size, initial_std)
    discrete = Categorical(spaces.choices.tolist())
    return Mixed(discrete, Gaussian(spaces.floats, initial_std)) if spaces.floats else discrete
