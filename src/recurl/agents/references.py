"""Settings that name something outside the agent: `warm_start`, `teacher` and `data`."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import recurl
from recurl.envs.adapters.minari import open_dataset
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError
from recurl.experience.offline.dataset import Dataset, Needs, require_same_units
from recurl.experience.offline.table import Table, read_table
from recurl.settings.fields import convert, describe, is_label
from recurl.settings.imitation import COLUMNS, DataSettings

if TYPE_CHECKING:
    from recurl.agents.base import Agent


def given(keywords: Mapping[str, Any], name: str) -> Any:
    """What was passed as `name`: an object, a path as text, or None."""
    value = keywords.get(name)
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return None if isinstance(value, str) and value.strip().lower() == "none" else value


def check_not_a_label(name: str, value: Any) -> None:
    """A saved agent or a config only describes what was passed from Python."""
    if is_label(value):
        raise RecurlError(
            f"{name} was a Python object, {value}, which is not saved. Pass {name} again; "
            "recurl.load and recurl.resume take it too."
        )


def agent_at(name: str, path: str) -> "Agent":
    try:
        return recurl.load(os.path.expanduser(path))
    except RecurlError as error:
        raise RecurlError(f"Cannot open {name}: {error}") from error


def opened(name: str, value: Any, keywords: Mapping[str, Any]) -> Any:
    """The `teacher` or `data` that a path names. The `keywords` may name a table's columns."""
    check_not_a_label(name, value)
    if name != "data":
        return agent_at(name, value) if isinstance(value, str) else value
    rules = describe(DataSettings)
    columns: dict[str, Any] = {
        k: convert(k, keywords[k], *rules[k]) for k in COLUMNS if k in keywords
    }
    is_file = isinstance(value, str) and os.path.isfile(os.path.expanduser(value))
    if columns.get("observations") and (isinstance(value, str) or hasattr(value, "iloc")):
        return read_table(value, actions=columns.pop("actions", ()), **columns)
    if is_file or (isinstance(value, str) and value.lower().endswith((".csv", ".parquet"))):
        raise RecurlError(
            f"data names the file {value}. For a table, name its columns too: episode, "
            "observations, actions and reward. Read other files in Python: data=np.load(path)."
        )
    return open_dataset(value) if isinstance(value, str) else value


def dataset_for(
    agent: "Agent", data: Any, spaces: Spaces, learns_values: bool, masks: bool = False
) -> Dataset:
    """`data` in these `spaces` of the agent's; an error if it may mean something else there."""
    settings, maker = agent.settings, agent.envs.maker
    if isinstance(data, Dataset):
        return data
    if settings.trial_episodes > 1:
        raise RecurlError(
            "Data does not say which episodes form a trial: leave trial_episodes out."
        )
    for kind, wrapper in maker.factory.normalized.items() if maker else ():
        if kind == "observations" or learns_values or settings.prev_reward:
            raise RecurlError(
                f"The agent switches {wrapper} off, and cannot tell whether the data's {kind} went "
                "through it. Pass the env without it, and data that is raw."
            )
    if isinstance(data, Table):
        if maker and data.unordered:
            raise RecurlError(
                f"Nothing says which of the env's codes the texts in {data.unordered[0]!r} mean. "
                "Write the codes, or pass a DataFrame whose categories are in the env's order."
            )
        if data.declares_actions:
            require_same_units(data.action_space, spaces.action, "action")
    has_past = settings.core != "none" or settings.prev_action or settings.prev_reward
    needs = Needs(learns_values or settings.prev_reward, learns_values, has_past, masks)
    return Dataset(data, spaces, needs)
