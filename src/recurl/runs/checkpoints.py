"""What a run needs beyond the saved agent, to carry on as if it had never stopped."""

import logging
from typing import Any

from recurl.agents import attributes
from recurl.agents.base import Agent

logger = logging.getLogger("recurl")

TRAINING_FILE = "training.json"
_LONG_REPLAY = 5_000  # env steps


def capture(agent: Agent, with_envs: bool = True) -> dict[str, Any]:
    """The state of this process: replay, counters, generators, memory and envs."""
    assert agent.collector is not None
    return {
        "parts": {name: part.state_dict() for name, part in attributes.parts(agent, True).items()},
        "values": attributes.values(agent),
        "generators": {k: v.bit_generator.state for k, v in attributes.generators(agent).items()},
        "running_returns": agent.reward_scale.returns,
        "collector": agent.collector.state_dict() if with_envs else None,
    }


def restore(agent: Agent, by_rank: list[dict[str, Any]]) -> None:
    """Puts what `capture` took into an agent that was loaded from the same checkpoint."""
    if len(by_rank) == agent.ranks.size:
        saved = by_rank[agent.ranks.rank]
    else:  # the envs were divided otherwise; the rest is the same on all ranks
        saved = by_rank[0] | {"collector": None}
    for name, part in attributes.parts(agent, True).items():
        part.load_state_dict(saved["parts"][name])
    attributes.restore_values(agent, saved["values"])
    for name, generator in attributes.generators(agent).items():
        if name in saved["generators"]:
            generator.bit_generator.state = saved["generators"][name]
    assert agent.collector is not None
    returns, envs, seats = saved["running_returns"], agent.settings.num_envs, agent.spaces.seats
    own = agent.ranks.own(envs)
    if returns is not None and len(returns) == envs * seats:  # in older runs, on every rank
        returns = returns[own.start * seats : own.stop * seats]
    if returns is not None and len(returns) == len(own) * seats:
        agent.reward_scale.returns = returns
    if (steps := _steps_to_replay(saved["collector"])) > _LONG_REPLAY:
        logger.warning(
            "Bringing the envs back to where they stood takes %s steps: the running episodes are "
            "played again.",
            f"{steps:,}",
        )
    if not agent.collector.load_state_dict(saved["collector"], agent.policy()):
        logger.warning(
            "The envs cannot be brought back to where they stood, so new episodes start. "
            "All else is restored, but the run will differ from one that never stopped."
        )


def _steps_to_replay(collector: dict[str, Any] | None) -> int:
    envs = (collector or {}).get("envs") or {}
    if "begins" not in envs or (envs["begins"] < 0).any():
        return 0
    return int((len(envs["actions"]) - envs["begins"]).sum())
