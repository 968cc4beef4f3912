"""PPO's update with its loss compiled, for agents in which nothing that it stands for is changed.

`algorithms/ppo.py` is the definition. Tests, and the audit of an agent, hold this to it.
"""

from typing import Any

from recurl.agents.muon import Muon
from recurl.agents.optim import Adam
from recurl.agents.schedules import scheduled
from recurl.agents.stock import runs_stock
from recurl.experience.trajectory import Trajectory, column_groups
from recurl.networks.distributions import Categorical, Gaussian
from recurl.networks.network import as_one_program
from recurl.ops import clipped_loss
from recurl.ops.program import is_stock

_TERMS = "policy_loss", "value_loss", "entropy_loss"
_STANDS_FOR = "update", "evaluate_actions", "unroll", "minibatches_of", "mean_kl"


def update(agent: Any, rollout: Trajectory) -> bool:
    """Does what `PPO.update` would; false, with nothing done, unless all is stock."""
    if not applies(agent):
        return False
    settings, sequences = agent.settings, agent.sequences_with_targets(rollout)
    columns, optimizer = sequences.valid.shape[1], agent.optimizer
    groups = agent._groups_for(settings.minibatches)
    loss = compiled_loss(agent, sequences, -(-columns // groups))
    bonus, is_adaptive = _bonus(agent), settings.learning_rate_schedule == "adaptive"
    gradient: Any = None
    is_weighed, step_again = False, None
    for group in column_groups(columns, groups, settings.epochs, agent.rng):
        # What is computed from the weights, as a learned initial state is, moves with each step.
        if not is_weighed:
            gradient = weigh(agent, loss, columns)
        kl, clipped, entropy, policy, error = loss(group)
        agent.tracker.add_means({"kl": kl, "clip_fraction": clipped, "entropy": entropy}, None)
        if settings.target_kl and kl > 1.5 * settings.target_kl:
            break
        if is_adaptive:
            agent._follow_kl(kl, optimizer)
        terms = policy, settings.value_coef * error, -bonus * entropy
        agent.tracker.add_means(dict(zip(_TERMS, terms, strict=True)), None)
        if step_again:
            agent.tracker.add_means({"gradient_norm": step_again()}, None)
            continue
        agent._descend([gradient], optimizer, sequences.valid)
        is_ours = type(optimizer) in (Adam, Muon) and is_stock(optimizer, "step")
        is_weighed = gradient.is_direct and is_ours
        if is_weighed and not is_adaptive:
            step_again = optimizer.repeater(settings.max_grad_norm)
    return True


def applies(agent: Any) -> bool:
    return (
        runs_stock(agent, "ppo", *_STANDS_FOR)
        and agent.ranks.size == 1
        and type(agent.distribution) in (Categorical, Gaussian)
        and is_stock(agent.distribution, "score")
        and (whole := as_one_program(agent.network)) is not None
        and clipped_loss.accepts(whole[1], agent.distribution.size, _log_std(agent))
    )


def compiled_loss(agent: Any, sequences: Trajectory, width: int) -> Any:
    """At most `width` columns of `sequences` -> the means of the loss's parts. See `weigh`."""
    settings, features, shape = agent.settings, agent.features(sequences), sequences.valid.shape
    whole: Any = as_one_program(agent.network)
    mask = features.get("action_mask")
    given = clipped_loss.Sequences(
        whole[0].joined(features).unflatten(0, shape),
        *(sequences.state, sequences.first, sequences.valid, sequences.action),
        None if mask is None else mask.unflatten(0, shape),
        *(sequences.extras[name] for name in ("log_prob", "advantage", "target")),
    )
    clip = scheduled(settings.clip_range, settings.clip_range_schedule, agent.progress)
    coefficients = clip, settings.value_coef, _bonus(agent)
    counts = getattr(agent.distribution, "counts", None)
    return clipped_loss.on(given, counts, _log_std(agent), width, coefficients)


def weigh(agent: Any, loss: Any, columns: int) -> clipped_loss.Gradient:
    """Gives `loss` the agent's weights; returns what its calls will leave their gradient in."""
    whole: Any = as_one_program(agent.network)
    return loss.use(whole[1], agent.network.initial_state(columns))


def _bonus(agent: Any) -> float:
    settings = agent.settings
    return scheduled(settings.entropy_coef, settings.entropy_coef_schedule, agent.progress)


def _log_std(agent: Any) -> Any:
    return getattr(agent.distribution, "log_std", None)
