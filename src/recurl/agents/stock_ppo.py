"""PPO's update with its loss compiled, for agents in which nothing that it stands for is changed.

`algorithms/ppo.py` is the definition. Tests, and the audit of an agent, hold this to it.
"""

import functools
import inspect
import sys
import zlib
from collections.abc import Callable
from typing import Any

from numpy import ndarray

from recurl.agents.schedules import scheduled
from recurl.experience.trajectory import Trajectory, column_groups
from recurl.networks.distributions import Categorical, Gaussian
from recurl.networks.network import as_one_program
from recurl.ops import clipped_loss
from recurl.ops.program import is_stock

_MODULE = "recurl.algorithms.ppo"
_CHECKSUM = 1439356845  # of the source that this file was written for
_STANDS_FOR = (
    "update",
    "losses",
    "optimize",
    "evaluate_actions",
    "unroll",
    "features",
    "minibatches_of",
    "mean_kl",
)


def update(agent: Any, rollout: Trajectory) -> bool:
    """Does what `PPO.update` would; false, with nothing done, unless all is stock."""
    if not applies(agent):
        return False
    settings, sequences = agent.settings, agent.sequences_with_targets(rollout)
    gradient_of = compiled_loss(agent, sequences)
    columns = sequences.valid.shape[1]
    for group in column_groups(columns, settings.minibatches, settings.epochs, agent.rng):
        (kl, clipped, entropy, policy, error), gradient = gradient_of(group)
        agent.tracker.add(kl=kl, clip_fraction=clipped, entropy=entropy)
        if settings.target_kl and kl > 1.5 * settings.target_kl:
            break
        value, bonus = settings.value_coef * error, -settings.entropy_coef * entropy
        agent.tracker.add(policy_loss=policy, value_loss=value, entropy_loss=bonus)
        agent._descend([gradient], agent.optimizer, sequences.valid)
    return True


def applies(agent: Any) -> bool:
    homes = {getattr(method, "__module__", "") for method in (agent.update, agent.losses)}
    return (
        homes == {_MODULE}
        and agent.ranks.size == 1
        and is_stock(agent, *_STANDS_FOR)
        and type(agent.distribution) in (Categorical, Gaussian)
        and is_stock(agent.distribution, "score")
        and is_unedited()
        and (whole := as_one_program(agent.network)) is not None
        and clipped_loss.accepts(whole[1], agent.distribution.size, _log_std(agent))
    )


@functools.cache
def is_unedited() -> bool:
    """People edit ppo.py where it is installed, and what they write there must run."""
    try:
        return zlib.crc32(inspect.getsource(sys.modules[_MODULE]).encode()) == _CHECKSUM
    except OSError:
        return False


def compiled_loss(agent: Any, sequences: Trajectory) -> Callable[[ndarray], Any]:
    """Columns of `sequences` -> the means of the loss's parts, and its gradient."""
    settings, features, shape = agent.settings, agent.features(sequences), sequences.valid.shape
    whole: Any = as_one_program(agent.network)
    mask, initial = features.get("action_mask"), agent.network.initial_state(shape[1])
    given = clipped_loss.Sequences(
        whole[0].joined(features).unflatten(0, shape),
        *(sequences.first, sequences.valid, sequences.action),
        None if mask is None else mask.unflatten(0, shape),
        *(sequences.extras[name] for name in ("log_prob", "advantage", "target")),
    )
    loss = clipped_loss.on(given, sequences.state, getattr(agent.distribution, "counts", None))
    clip = scheduled(settings.clip_range, settings.clip_range_schedule, agent.progress)
    is_derived = not all(tensor.is_leaf for tensor in (*whole[1].weights, *initial.values()))

    def gradient_of(columns: ndarray) -> Any:
        nonlocal whole, initial
        if is_derived:  # from the weights, as a learned initial state is; so it moves with them
            whole, initial = as_one_program(agent.network), agent.network.initial_state(shape[1])
        coefficients = clip, settings.value_coef, settings.entropy_coef
        return loss(whole[1], initial, _log_std(agent), columns, *coefficients)

    return gradient_of


def _log_std(agent: Any) -> Any:
    return getattr(agent.distribution, "log_std", None)
