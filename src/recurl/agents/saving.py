"""What a saved agent holds. `docs/formats.md` describes the files."""

import dataclasses
import operator
from pathlib import Path
from typing import Any

from recurl.agents import origin
from recurl.agents.attributes import parts
from recurl.agents.growth import MOST_ROWS
from recurl.storage import trees
from recurl.version import __version__

AGENT_FILE = "agent.json"


def save(agent: Any, folder: Path) -> None:
    trees.write(folder / AGENT_FILE, snapshot(agent))


def snapshot(agent: Any) -> dict[str, Any]:
    """All that predicting and further training need, apart from the envs and the user's code."""
    return describe(agent) | {
        "steps": agent.steps,
        "sequence_length": getattr(agent, "_span", None),
        "rng": agent.rng.bit_generator.state,
        "weights": dict(agent.state_dict()),
        "parts": {name: part.state_dict() for name, part in parts(agent).items()},
    }


def describe(agent: Any) -> dict[str, Any]:
    """What it takes to make such an agent anew."""
    settings = {f.name: getattr(agent.settings, f.name) for f in dataclasses.fields(agent.settings)}
    own_modules = {name: _label(value) for name, value in settings.items() if callable(value)}
    settings["env_kwargs"], env_origin = origin.to_tree(
        agent.envs.description, settings["env_kwargs"]
    )
    return {
        "recurl_version": __version__,
        "algorithm": f"{type(agent).__module__}:{type(agent).__qualname__}",
        "env": None if env_origin["lacking"] else agent.envs.id,
        "env_origin": env_origin,
        "spaces": agent.spaces.to_json(),
        "settings": {name: value for name, value in settings.items() if name not in own_modules},
        "own_modules": own_modules,
    }


def restore(agent: Any, saved: dict[str, Any]) -> None:
    """Puts a `snapshot` into an agent that was made with the same settings."""
    agent.load_state_dict(saved["weights"])
    for name, part in parts(agent).items():
        part.load_state_dict(saved["parts"][name])
        for group in getattr(part, "param_groups", ()):
            if "initial_lr" in group:  # format 1 may lack this, and the rate would look edited
                group.setdefault("scheduled_lr", group["lr"])
    agent.steps = operator.index(saved["steps"])
    if length := saved.get("sequence_length"):
        agent._span = min(max(1, operator.index(length)), MOST_ROWS)
    agent.rng.bit_generator.state = saved["rng"]


def _label(module: object) -> str:
    return getattr(module, "__name__", type(module).__name__)
