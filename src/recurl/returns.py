"""Returns and advantages on [T, B] tensors. They are targets, so they carry no gradient.

Row t holds the reward for step t's action, and whether that action ended the episode.
`terminated` stops the bootstrap; any episode end stops the sum.
"""

import torch
from torch import Tensor

from recurl.errors import RecurlError
from recurl.ops import discount


@torch.no_grad()
def discounted_sum(terms: Tensor, discounts: Tensor) -> Tensor:
    """y[t] = terms[t] + discounts[t] * y[t + 1], with y[T] = 0."""
    _check_shapes(terms=terms, discounts=discounts)
    return discount.discounted_sum(terms, discounts)


@torch.no_grad()
def discounted_returns(
    reward: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    next_value: Tensor | None = None,
) -> Tensor:
    """G[t] = reward[t] + gamma * G[t + 1] within an episode.

    At a truncation and in the last row, `next_value[t]` stands for G[t + 1]; without it, 0.
    """
    reward = reward * 1.0
    _check_shapes(reward=reward, terminated=terminated, truncated=truncated)
    terminated, truncated = terminated.bool(), truncated.bool()
    if next_value is not None:
        _check_shapes(reward=reward, next_value=next_value)
        cut = torch.cat([truncated[:-1], torch.ones_like(truncated[-1:])])
        reward = reward + torch.where(cut & ~terminated, gamma * next_value, 0)
    return discounted_sum(reward, (~(terminated | truncated)).to(reward) * gamma)


@torch.no_grad()
def gae(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    gae_lambda: float,
    valid: Tensor | None = None,
) -> Tensor:
    """Generalised advantage estimation (Schulman et al. 2015).

        delta[t] = reward[t] + gamma * next_value[t] * (1 - terminated[t]) - value[t]
        A[t] = delta[t] + gamma * gae_lambda * A[t + 1], within an episode

    `next_value[t]` is the value of the observation that step t led to: at a truncation the final
    one, not the next episode's first. Rows that are not `valid` get 0 and pass nothing on.
    """
    valid = torch.ones_like(terminated) if valid is None else valid
    flags = {"terminated": terminated, "truncated": truncated, "valid": valid}
    _check_shapes(reward=reward, value=value, next_value=next_value, **flags)
    terminated, truncated, valid = (flag.bool() for flag in flags.values())
    delta = reward + torch.where(terminated, 0, gamma * next_value) - value
    discounts = (valid & ~(terminated | truncated)).to(delta) * (gamma * gae_lambda)
    return discounted_sum(torch.where(valid, delta, 0), discounts)


@torch.no_grad()
def n_step_returns(
    reward: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    n: int,
    valid: Tensor | None = None,
    trace: Tensor | None = None,
) -> Tensor:
    """G[t] = reward[t] + ... + gamma^(n - 1) reward[t + n - 1] + gamma^n next_value[t + n - 1].

    The sum is shorter where the episode, the `valid` rows or the batch end sooner, and then
    bootstraps from there unless the episode terminated. Rows that are not `valid` get 0.

    With a `trace` c from 0 to 1, the sum goes on through step t + 1 only by that share:

        G[t] = reward[t] + gamma ((1 - c[t + 1]) next_value[t] + c[t + 1] G[t + 1])

    A constant c gives Peng's Q(lambda); the action's probability gives a tree backup.
    """
    valid = torch.ones_like(terminated) if valid is None else valid
    flags = {"terminated": terminated, "truncated": truncated, "valid": valid}
    _check_shapes(reward=reward, next_value=next_value, **flags)
    if n < 1:
        raise RecurlError(f"n must be at least 1, not {n}.")
    terminated, truncated, valid = (flag.bool() for flag in flags.values())
    returns = one_step = reward + torch.where(terminated, 0, gamma * next_value)
    if n == 1:
        return torch.where(valid, returns, 0)
    goes_on = valid.roll(-1, 0) & ~(terminated | truncated)
    goes_on[-1:] = False
    if trace is not None and n >= len(reward):  # no sum is cut short, so one pass gives them all
        share = torch.where(goes_on, trace.roll(-1, 0), 0).to(one_step)
        terms = torch.where(goes_on, one_step.lerp(reward.to(one_step), share), one_step)
        return torch.where(valid, discounted_sum(terms, gamma * share), 0)
    for _ in range(min(n, len(reward)) - 1):
        longer = reward + gamma * returns.roll(-1, 0)
        longer = longer if trace is None else one_step.lerp(longer, trace.roll(-1, 0))
        returns = torch.where(goes_on, longer, one_step)
    return torch.where(valid, returns, 0)


def rescale(value: Tensor, epsilon: float = 1e-3) -> Tensor:
    """f(x) = sign(x) (sqrt(|x| + 1) - 1) + epsilon x  (Pohlen et al. 2018)."""
    return value / ((value.abs() + 1).sqrt() + 1) + epsilon * value


def unrescale(value: Tensor, epsilon: float = 1e-3) -> Tensor:
    """The inverse of `rescale`, arranged so that float32 loses no digits near 0."""
    slope = 1 + 2 * epsilon
    root = 2 * value / (slope + (slope**2 + 4 * epsilon * value.abs()).sqrt())  # sqrt(|x| + 1) - 1
    return root * (root.abs() + 2)


def _check_shapes(**tensors: Tensor) -> None:
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    if len(set(shapes.values())) > 1 or any(len(shape) != 2 for shape in shapes.values()):
        raise RecurlError(f"These must all be [T, B]: {shapes}.")
