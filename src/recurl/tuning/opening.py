"""Starts a study in its folder, or checks that the one in there is the same."""

import contextlib
import logging
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from recurl import credentials
from recurl.agents.env_description import EnvDescription
from recurl.envs.registry import trusted
from recurl.errors import RecurlError
from recurl.runs import folder, migrations
from recurl.runs.plan import ENV_ARGUMENTS, require_credentials
from recurl.settings import Settings
from recurl.settings.fields import Rule, convert
from recurl.settings.trust import require_imported_cores
from recurl.storage import trees, values
from recurl.tuning.plan import MAY_CHANGE
from recurl.tuning.space import Range, Space
from recurl.tuning.study import FAILED, TRIALS, Study
from recurl.tuning.wording import of_value

logger = logging.getLogger("recurl")


def definition_of(
    env: Any, algo: str, plan: Mapping[str, Any], settings: Mapping[str, Any], space: Space
) -> dict[str, Any]:
    """What study.json holds. Python objects are only described there, and credentials masked."""
    return {
        "env": _recorded(env),
        "algo": algo,
        "plan": _recorded(credentials.masked(plan)),
        "settings": _recorded(credentials.masked(settings)),
        "space": {
            name: each._asdict() if isinstance(each, Range) else _choices(name, each)
            for name, each in space.items()
        },
    }


@contextlib.contextmanager
def opened(
    path: Path, definition: dict[str, Any], settings_class: type[Settings]
) -> Iterator[Study]:
    """The study in `path`, locked. One that has no result to lose starts anew."""
    study, definition[folder.PINNED] = Study(path, definition), {}
    seed = definition["settings"].get("seed")
    definition["settings"]["seed"] = secrets.randbelow(10**5) if seed is None else seed
    if not folder.is_study(path):
        with folder.new_run(path) as partial:
            Study(partial, definition).write_definition()
    with folder.locked(path):
        old = Study.read(path)
        if any(trial.state != FAILED for trial in old.ranking):
            if seed is None:
                definition["settings"]["seed"] = old.definition["settings"]["seed"]
            with trees.well_formed(path / folder.STUDY):
                _require_same(path, credentials.masked(old.definition), definition)
            study.trials, pinned = old.trials, old.definition[folder.PINNED]
            if pinned is None:
                found = migrations.pinned(path, old.trials[0].settings, settings_class)
                pinned = {k: v for k, v in found.items() if k not in definition["settings"]}
            require_imported_cores(pinned)
            definition[folder.PINNED] = pinned
        else:
            (path / TRIALS).unlink(missing_ok=True)
        study.write_definition()
        for leftover in path.glob("*.json.*.partial"):
            leftover.unlink()
        yield study


def older_space(path: Path) -> dict[str, Any] | None:
    """That of a study from before today's defaults, round which an algorithm's own space lies."""
    if not folder.is_study(path):
        return None
    saved = Study.read(path).definition
    if saved[folder.PINNED] == {} or _has_objects(saved["space"]):
        return None
    require_imported_cores(saved["space"])
    return saved["space"]


def saved_keywords(path: Path, changes: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `tune` that carry on the study in `path`. No module is imported for them."""
    saved = Study.read(path).definition
    with trees.well_formed(path / folder.STUDY):
        keywords = {key: saved[key] for key in ("env", "algo", "space")}
        keywords |= saved["plan"] | saved["settings"] | {"same_env": False}
        for name, value in changes.items():
            is_merged = name in ENV_ARGUMENTS
            keywords[name] = (
                keywords.get(name, {}) | convert(name, value, dict, Rule()) if is_merged else value
            )
        for name in ENV_ARGUMENTS:
            require_credentials(name, keywords.get(name, {}))
        if objects := [name for name, value in keywords.items() if _has_objects(value)]:
            raise RecurlError(
                f"The study's {' and '.join(objects)} came from Python. To carry on, call "
                "recurl.tune again as before."
            )
        for env in keywords["env"], keywords["eval_env"] or "":
            trusted(env)
        require_imported_cores(saved["settings"])
        require_imported_cores(saved["space"])
    return keywords


def _recorded(value: Any) -> Any:
    if values.is_plain(value):
        return dict(value) if isinstance(value, dict) else value
    if isinstance(value, Mapping):
        return {str(name): _recorded(item) for name, item in value.items()}
    return (
        {"$python": EnvDescription.of(value).function} if callable(value) else values.shown(value)
    )


def _choices(name: str, choices: list[Any]) -> list[Any]:
    recorded = list(map(_recorded, credentials.masked(choices)))
    if len({repr(values.shown(choice)) for choice in recorded}) < len(recorded):
        raise RecurlError(
            f"In space: two values of {name} have the same name. Define each as a function or a "
            "class of its own."
        )
    return recorded


def _has_objects(value: Any) -> bool:
    if isinstance(value, dict):
        return "$python" in value or _has_objects(list(value.values()))
    return isinstance(value, list) and any(map(_has_objects, value))


def _require_same(path: Path, old: dict[str, Any], new: dict[str, Any]) -> None:
    then, now = (
        {"env": each["env"], "algo": each["algo"], **each["plan"], **each["settings"]}
        | {f"the space of {name}": choices for name, choices in each["space"].items()}
        for each in (old, new)
    )
    for name in then | now:
        if name not in MAY_CHANGE and then.get(name, ...) != now.get(name, ...):
            was, given = (of_value(each.get(name, "not given")) for each in (then, now))
            raise RecurlError(
                f"{path} holds a study in which {name} is {was:.200}; here it is {given:.200}. "
                "Carry that on with `recurl resume`, or choose another --out."
            )
    if new["plan"]["same_env"]:
        return
    if old[folder.ENV_MADE] is None:
        logger.warning("This study is too old to tell whether its env's code or data has changed.")
    elif old[folder.ENV_MADE] != new[folder.ENV_MADE]:
        raise RecurlError(
            f"The code or data of the env in {path}, or of its eval_env, is not as it was, so the "
            "scores would not compare. Choose another --out; or, if the task is the same, pass "
            "--same-env (same_env=True)."
        )
