"""What a run needs beyond the saved agent, to carry on as if it had never stopped."""

import logging
from typing import Any

import numpy as np
from torch import Tensor

from recurl.agents import saving
from recurl.agents.base import Agent
from recurl.envs.batches import SerialEnvs
from recurl.experience.collector import Collector, Position
from recurl.runs.journal import Journal

logger = logging.getLogger("recurl")

TRAINING_FILE = "training.json"


def keep_journal(collector: Collector) -> None:
    """From now on the envs' position can be saved, if we are the ones who step them."""
    if isinstance(collector.envs, SerialEnvs) and collector.position is None:
        collector.envs = Journal(collector.envs, collector.spaces)


def capture(agent: Agent, with_envs: bool = True) -> dict[str, Any]:
    """The state of this process: replay, counters, generators, memory and envs."""
    assert agent.collector is not None
    attributes = {k: v for k, v in vars(agent).items() if k != "training"}
    return {
        "parts": {name: part.state_dict() for name, part in saving.parts(agent, True).items()},
        "values": {name: value for name, value in attributes.items() if _is_plain(value)},
        "generators": {
            name: value.bit_generator.state
            for name, value in attributes.items()
            if isinstance(value, np.random.Generator)
        },
        "running_returns": agent.reward_scale.returns,
        "collector": _capture_collector(agent.collector) if with_envs else None,
    }


def restore(agent: Agent, by_rank: list[dict[str, Any]]) -> None:
    """Puts what `capture` took into an agent that was loaded from the same checkpoint."""
    if len(by_rank) == agent.ranks.size:
        saved = by_rank[agent.ranks.rank]
    else:  # the envs were divided otherwise; the rest is the same on all ranks
        saved = by_rank[0] | {"collector": None}
    attributes = vars(agent)
    for name, part in saving.parts(agent, True).items():
        part.load_state_dict(saved["parts"][name])
    restore_values(agent, saved)
    for name, state in saved["generators"].items():
        if isinstance(attributes.get(name), np.random.Generator):
            attributes[name].bit_generator.state = state
    assert agent.collector is not None
    returns = saved["running_returns"]
    if returns is not None and len(returns) == agent.settings.num_envs:
        agent.reward_scale.returns = returns
    if not _restore_collector(agent.collector, saved["collector"], agent):
        logger.warning(
            "The envs cannot be brought back to where they stood, so new episodes start. "
            "All else is restored, but the run will differ from one that never stopped."
        )


def restore_values(agent: Agent, saved: dict[str, Any]) -> None:
    """Only the attributes that are numbers, arrays or tensors, from one rank's `capture`."""
    for name, value in saved["values"].items():
        old = getattr(agent, name, None)
        if old is None or (name in vars(agent) and _is_plain(old)):
            _assign(vars(agent), name, value)


def _is_plain(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, int | float | Tensor)


def _assign(attributes: dict[str, Any], name: str, value: Any) -> None:
    old = attributes.get(name)
    if isinstance(old, Tensor) and isinstance(value, Tensor):
        old.data = value.to(old.device)  # an optimiser may hold this very tensor
    else:
        attributes[name] = value


def _capture_collector(collector: Collector) -> dict[str, Any] | None:
    if collector.position is None:  # the next rollout begins with a seeded reset anyway
        return {"steps": collector.steps, "position": None, "envs": None}
    if not isinstance(collector.envs, Journal):
        return None
    return {
        "steps": collector.steps,
        "position": collector.position._asdict(),
        "envs": collector.envs.state_dict(),
    }


def _restore_collector(collector: Collector, saved: dict[str, Any] | None, agent: Agent) -> bool:
    if saved is None:
        return False
    collector.steps = saved["steps"]
    if saved["position"] is None:
        return True
    position = Position(**saved["position"])
    if not isinstance(collector.envs, Journal) or len(position.first) != collector.envs.size:
        return False
    try:
        if not collector.envs.replay(saved["envs"], position.inputs, position.reward):
            return False
    except Exception as error:  # an env that has gone elsewhere may well refuse the old actions
        logger.debug("Replaying the episodes failed: %r", error)
        return False
    state = {name: value.to(agent.device) for name, value in position.state.items()}
    collector.position = position._replace(state=state)
    return True
