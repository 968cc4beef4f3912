"""Opens a saved agent. No code is run, and no module imported, because a file says so."""

import dataclasses
import logging
import math
import operator
import os
import shlex
import sys
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

from torch import nn

from recurl import algorithms
from recurl.agents import state
from recurl.agents.base import Agent
from recurl.agents.configure import keywords_for
from recurl.agents.devices import for_saved
from recurl.agents.env_description import EnvDescription
from recurl.agents.off_policy import OffPolicy
from recurl.agents.offline import Offline
from recurl.envs.factory import EnvLike
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError
from recurl.runs import checkpoints, records
from recurl.sb3.converted import ConvertedPPO
from recurl.settings import Settings, changes
from recurl.settings.common import CORES
from recurl.settings.fields import Rule, convert, descendants, fixed_with, when_absent
from recurl.settings.sizes import for_fewer_envs
from recurl.settings.trust import require_imported
from recurl.storage import trees

logger = logging.getLogger("recurl")

_SLACK = 2**20  # weights; a network this small is built in no time


def load(
    path: str | os.PathLike[str],
    *,
    env: EnvLike | None = None,
    encoder: nn.Module | None = None,
    core: nn.Module | Callable[..., nn.Module] | None = None,
    best: bool = False,
    **settings: Any,
) -> Agent:
    """The agent in a saved folder or a run folder: the latest one, or the `best`.

    `predict` needs no env; with `env`, `learn` carries on. If the agent had your own `encoder`,
    `core` or `critic_core`, pass such a module again, and the saved weights go into it. Other
    `settings`, such as `learning_rate` or `device`, replace the saved ones; those that shape the
    weights cannot.
    `env_kwargs` are replaced key by key.
    """
    saved = checkpoints.read_agent(Path(path), best)
    agent = from_state(saved, env, settings, encoder=encoder, core=core)
    if "env_kwargs" in settings or not (
        env is None or (isinstance(env, str) and env == saved["env"])
    ):
        agent.tracker.recent.clear()  # returns earned elsewhere must not meet stop_at_return
    if env is not None and agent.steps and isinstance(agent, OffPolicy):
        logger.warning(
            "A loaded agent's replay is empty, so learning goes on after learning_starts (%d) "
            "steps. recurl.resume keeps a run's replay.",
            agent.settings.learning_starts,
        )
    return agent


def reopened(
    saved: dict[str, Any], env: EnvLike | None, given: dict[str, Any], modules: dict[str, Any]
) -> tuple[Agent, list[dict[str, Any]]]:
    """A run's agent with the `given` settings, and a record of each of those that differs."""
    with trees.well_formed("The saved agent"):
        is_offline = issubclass(find_class(saved["algorithm"]), Offline)
        needs_no_env = is_offline and saved["settings"]["data"] and not saved["env"]
    env = saved_env(saved, given) if env is None and not needs_no_env else env
    agent = from_state(saved, env, given, **modules)
    source = EnvDescription.of_saved(saved)
    kwargs = dict(source.kwargs)
    if source.id and not agent.envs.description.id:  # it stands in; the run keeps its id
        passed = convert("env_kwargs", given.get("env_kwargs", {}), dict, Rule())
        made = {name: getattr(agent.envs.description, name) for name in ("name", "fingerprint")}
        agent.envs.description = dataclasses.replace(source.with_kwargs(passed), **made)
        vars(agent)["settings"] = dataclasses.replace(agent.settings, env_kwargs=kwargs | passed)
    before = saved["settings"] | {"env_kwargs": kwargs}
    old = dataclasses.replace(agent.settings, **{k: v for k, v in before.items() if k in given})
    fixed = {"seed", "trial_episodes", *fixed_with(type(old), "replay")}
    changes.check(old, agent.settings, fixed, "in a run")
    then, now = (vars(s) | {"env_kwargs": _comparable(s, source)} for s in (old, agent.settings))
    return agent, [
        {"steps": agent.steps, "setting": name, "from": then[name], "to": now[name]}
        for name in given
        if name in now and not callable(now[name]) and then[name] != now[name]
    ]


def _comparable(settings: Settings, source: EnvDescription) -> dict[str, Any]:
    """The `env_kwargs`; giving again one that was not saved changes nothing."""
    return records.shown({k: v for k, v in settings.env_kwargs.items() if k not in source.lacking})


def saved_env(saved: dict[str, Any], given: dict[str, Any]) -> str:
    """The id of the env that a saved agent trained on, if that can be made as it was."""
    with trees.well_formed("The saved agent"):
        source = EnvDescription.of_saved(saved)
    return source.with_kwargs(_env_kwargs(given)).usable_id()


def _env_kwargs(given: dict[str, Any]) -> dict[str, Any]:
    return convert("env_kwargs", given.get("env_kwargs", {}), dict, Rule())


def from_state(
    saved: dict[str, Any], env: EnvLike | None, given: dict[str, Any], **modules: Any
) -> Agent:
    """The agent that was `saved`, on `env`, with the `given` settings in place of its own."""
    if callable(given.get("critic_core")):
        given = dict(given)
        modules["critic_core"] = given.pop("critic_core")
    with trees.well_formed("The saved agent"):
        agent_class = find_class(saved["algorithm"])
        settings = _settings(agent_class, saved, env, modules)
        _check_sizes(saved, settings)
        spaces = Spaces.from_json(saved["spaces"])
        source = EnvDescription.of_saved(saved)
    passed = _env_kwargs(given)
    kwargs = {**source.kwargs, **passed} if env is None else source.carried_over(env, passed)
    given = given | {"env_kwargs": kwargs}
    old, new = (agent_class.settings_class.from_mapping(settings | s) for s in ({}, given))
    changes.check(old, new, fixed_with(type(old), "weights"), "in a saved agent")
    given = changes.implied(old, new, given) | given
    agent = agent_class(spaces if env is None else env, **settings | given)
    first_stream = agent.rng.bit_generator.state
    spaces.check_same(agent.spaces)
    agent.optimizers.set_core_rate(old.core_learning_rate)  # the groups, as they were saved
    try:
        with trees.well_formed("The saved agent"):
            state.restore(agent, saved)
    except RuntimeError as error:
        names = [name for name in given if name != "env_kwargs"]
        cause = f"these {', '.join(names)}" if names else "the agent's modules"
        raise RecurlError(f"The saved weights do not fit {cause}: {error}") from error
    agent.apply_settings(old, agent.settings, given)
    if old.seed != new.seed:
        agent.rng.bit_generator.state = first_stream
    if env is None:
        agent.envs.description = source.with_kwargs(passed)
    return agent


def _check_sizes(saved: dict[str, Any], settings: dict[str, Any]) -> None:
    """A few altered digits must not make us build, for minutes, a network that the file lacks."""
    weights = saved["weights"].values()
    room = _SLACK + sum(weight.numel() for weight in weights)
    hidden, layers = settings["hidden_size"], settings["num_layers"]
    has_core = settings["core"] in CORES and settings["core"] != "none"
    has_encoder = settings["encoder"] is None
    encoder = (settings["encoder_sizes"] if has_encoder else ()) or ()
    widths = [1, *encoder, hidden if has_core else 1, *settings["head_sizes"], 1]
    needed = sum(map(math.prod, pairwise(widths))) + (hidden**2 * layers if has_core else hidden)
    if (
        needed > room
        or len(widths) > len(weights) + 3
        or _entries(saved["spaces"]["action"]) > room
        or _entries(saved["spaces"]["observation"]) > (8 * room if has_encoder else 2**28)
    ):
        raise ValueError("its settings or spaces need more weights than it holds")


def _entries(space: dict[str, Any]) -> int:
    """How many numbers a space in its JSON form makes, with discrete values one-hot."""
    if (parts := space.get("parts")) is not None:
        return sum(_entries(p[1] if space["type"] == "Dict" else p) for p in parts)
    counts = [abs(operator.index(n)) for n in space.get("n", [1])]
    entries = math.prod(max(1, operator.index(side)) for side in space["shape"])
    return entries * -(-sum(counts) // len(counts))


def _settings(
    agent_class: type[Agent], saved: dict[str, Any], env: EnvLike | None, modules: dict[str, Any]
) -> dict[str, Any]:
    given = {name: module for name, module in modules.items() if module is not None}
    core = saved["settings"].get("core")
    if isinstance(given.get("core"), str) and core in (given["core"], given["core"].lower()):
        del given["core"]
    else:
        require_imported(core)
    require_imported(saved["settings"].get("critic_core"))
    if missing := [f"{k}={v}(...)" for k, v in saved["own_modules"].items() if k not in given]:
        raise RecurlError(
            "This agent has modules of your own, so it opens only from Python. Pass them again: "
            f"recurl.load(path, {', '.join(missing)})."
        )
    if extra := [name for name in given if name not in saved["own_modules"]]:
        raise RecurlError(f"This agent has a built-in {extra[0]}; leave out {extra[0]}=.")
    meant = when_absent(agent_class.settings_class)
    parsed = agent_class.settings_class.from_mapping(meant | saved["settings"] | given)
    settings = keywords_for(parsed, env, is_own=False)
    if "num_envs" not in settings:  # the env decides, and may be fewer than the agent had
        settings |= for_fewer_envs(parsed, getattr(env, "num_envs", 1))
    return settings | {"device": for_saved(parsed.device)}


def find_class(label: str) -> type[Agent]:
    """A built-in algorithm, or one that the user's program has already defined."""
    module, _, name = label.partition(":")
    if module.startswith("recurl.") and name.lower() in algorithms.ALGORITHMS:
        return algorithms.by_name(name)
    if module.startswith("recurl.") and name == ConvertedPPO.__name__:
        return ConvertedPPO
    namesakes = [
        cls
        for cls in descendants(Agent)
        if cls.__qualname__ == name and not cls.__module__.startswith("recurl.")
    ]
    if not namesakes and module in sys.modules and module != "__main__":
        raise RecurlError(f"The module {module!r} defines no subclass of recurl.Agent {name!r}.")
    if not namesakes and module == "__main__":
        raise RecurlError(
            f"The algorithm {name!r} was defined in the training script. Move it into a module, "
            "and import that first; on the command line, pass --allow-import MODULE."
        )
    if not namesakes:
        raise RecurlError(
            f"The algorithm is {name!r} from the module {module!r}. Import that first; "
            f"on the command line, pass --allow-import {shlex.quote(module)}."
        )
    return ([cls for cls in namesakes if cls.__module__ == module] or namesakes)[-1]
