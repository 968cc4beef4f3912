"""What `train` and `tune` both take: an env, an algorithm and settings, as flags or a config."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from recurl import algorithms
from recurl.cli.flags import Parser
from recurl.envs.registry import import_module, trusted
from recurl.errors import RecurlError, unknown
from recurl.runs import folder, migrations
from recurl.runs.plan import ENV_ARGUMENTS, require_credentials
from recurl.settings import BY_ALGORITHM, OfflineSettings, Settings
from recurl.settings.common import SYNONYMS
from recurl.settings.fields import Rule, convert, describe
from recurl.settings.off_policy import WINDOW_LENGTHS
from recurl.settings.on_policy import LENGTHS
from recurl.settings.presets import family, preset, under
from recurl.settings.trust import require_imported_cores

if TYPE_CHECKING:
    from recurl.agents.base import Agent

_CHOICES = ("env", "algo", "out", folder.ENV_MADE)  # keys of a config that are no settings
_GROWTHS = {"rollout_growth": LENGTHS, "window_growth": WINDOW_LENGTHS, "horizon_growth": {"gamma"}}


class Experiment(NamedTuple):
    args: argparse.Namespace
    config: dict[str, Any]
    env: str  # empty if the data has the spaces
    algorithm: str
    settings_class: type[Settings]
    given: dict[str, Any]  # the settings among the flags and the config
    plan: Any
    out: Path
    is_named: bool  # or `out` still needs a number

    @property
    def modules(self) -> list[str]:
        """Those of the user's that another process must import."""
        labels = self.env, self.algorithm, self.plan.eval_env or ""
        named = [label.rpartition(":")[0] for label in labels if ":" in label]
        return self.args.allow_import + named


def parse(
    argv: Sequence[str],
    new_parser: Callable[..., Parser],
    plan_class: type[Any],
    title: str,
    keys: Sequence[str],
) -> Experiment:
    """`new_parser` has the command's own flags, `plan_class` its plan, and `keys` its other keys.

    A bad value is refused here, before torch is imported.
    """
    # The algorithm decides what the other flags are, and the config may name the algorithm.
    first = _with_choices(new_parser(add_help=False)).parse_known(argv)
    for module in first.allow_import:
        import_module(module)
    config = _config(first.config)
    algorithm = first.algo or _text(config, "algo") or "ppo"
    settings_class = _settings_class(algorithm, is_typed=bool(first.algo))

    if first.config and _was_written(first.config):
        config = migrations.config(config, settings_class)

    parser = _with_choices(new_parser())
    parser.usage = "%(prog)s ENV [options]"
    parser.add_argument(
        "env", metavar="ENV", nargs="?", help="a Gymnasium id, module:Id or module:Class"
    )
    parser.add_settings(plan_class, f"{title} [default]")
    parser.add_settings(settings_class, f"settings of {algorithm.lower()} [default]")
    args = parser.parse(argv)
    given = _merge(config, args, [*describe(plan_class), *describe(settings_class)], keys)
    if config.get("eval_env") and not hasattr(args, "eval_env"):
        if isinstance(config["eval_env"], dict):
            raise RecurlError("That run's eval_env was made in Python. Name one with --eval-env.")
        trusted(_text(config, "eval_env") or "")
    env = args.env or trusted(_text(config, "env") or "")
    require_imported_cores({key: given[key] for key in given if not hasattr(args, key)})
    if not env and not (issubclass(settings_class, OfflineSettings) and given.get("data")):
        parser.error("Name the env to train on: as ENV, or as the config's key env")

    name = family(agent_class(algorithm)) if ":" in algorithm else algorithm.lower()
    planned = {key: given.pop(key) for key in describe(plan_class) if key in given}
    plan = plan_class(**{"steps": preset(env, name).steps} | planned)
    for growth, grown in _GROWTHS.items():
        if grown & vars(args).keys() and not hasattr(args, growth):
            given.pop(growth, None)  # the config's, which a flag beats
    tuned = under(given, env, name, settings_class)
    has_preset = getattr(settings_class.from_mapping(tuned | given), "preset", None)
    if has_preset and not config.get("preset") and tuned.keys() <= config.keys():
        raise RecurlError(
            f"--preset would change nothing: {args.config} gives all of its settings, and those "
            "beat it. Leave out --config, or remove them from the file."
        )
    named = args.out or _text(config, "out")
    out = (
        Path(os.path.expanduser(named))
        if named
        else _stem(env or Path(str(given["data"])).stem, algorithm)
    )
    return Experiment(args, config, env, algorithm, settings_class, given, plan, out, bool(named))


def _with_choices(parser: Parser) -> Parser:
    parser.add_argument("--algo", help=f"{', '.join(BY_ALGORITHM)}, or module:Class [ppo]")
    parser.add_argument("--config", metavar="FILE", type=Path, help="flags as TOML, YAML or JSON")
    parser.add_allow_import("import this module, which defines the config's env or algorithm")
    return parser


def _config(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    from recurl.runs.config import read_config

    if path.is_dir():
        path /= folder.BEST_CONFIG if folder.is_study(path) else folder.CONFIG
    config = read_config(path)
    runs = [path.parent] if path.name == folder.CONFIG else []
    if path.name == folder.BEST_CONFIG:
        runs = sorted((path.parent / folder.STUDY_RUNS).glob("*/seed-*"))
    has_kwargs = any(isinstance(config.get(key), dict) and config[key] for key in ENV_ARGUMENTS)
    if has_kwargs and (run := next(filter(folder.checkpoints, runs), None)):
        from recurl.runs.checkpoints import with_saved_arguments

        return with_saved_arguments(config, run)
    return config


def _was_written(path: Path) -> bool:
    """Whether a run or a study wrote this config, and so meant it to hold every setting."""
    if path.name == folder.BEST_CONFIG:
        return folder.is_study(path.parent)
    return path.is_dir() or (path.name == folder.CONFIG and bool(folder.checkpoints(path.parent)))


def _text(config: dict[str, Any], key: str) -> str | None:
    return None if config.get(key) is None else convert(key, config[key], str, Rule()).strip()


def _merge(
    config: dict[str, Any], args: argparse.Namespace, names: list[str], others: Sequence[str]
) -> dict[str, Any]:
    """The config's plan and settings under the flags'; envs' arguments merge key by key."""
    for key in config:
        if key not in (*_CHOICES, *others, *names):
            error = unknown("key", key, [*_CHOICES, *others, *names], SYNONYMS)
            raise RecurlError(f"In {args.config}: {error}")
    flags = {name: getattr(args, name) for name in names if hasattr(args, name)}
    given = {key: value for key, value in config.items() if key in names} | flags
    for key in given.keys() & ENV_ARGUMENTS:
        below, above = (convert(key, s.get(key) or {}, dict, Rule()) for s in (config, flags))
        given[key] = below | above
        require_credentials(key, given[key])
        for name, value in given[key].items():
            if isinstance(value, dict) and "$python" in value:
                raise RecurlError(
                    f"In {args.config}: {name} in {key} stands for a Python object that is not "
                    "there. Give it a value, or start the run from Python."
                )
    return given


def _settings_class(algorithm: str, is_typed: bool) -> type[Settings]:
    if ":" in algorithm:
        if is_typed:  # a module that only a file names is never imported
            import_module(algorithm.partition(":")[0])
        return agent_class(algorithm).settings_class
    if algorithm.lower() not in BY_ALGORITHM:
        raise unknown("algorithm", algorithm, BY_ALGORITHM)
    return BY_ALGORITHM[algorithm.lower()]


def agent_class(algorithm: str) -> "type[Agent]":
    if ":" not in algorithm:
        return algorithms.by_name(algorithm)
    from recurl.runs.loading import find_class

    return find_class(algorithm)


def _stem(env_id: str, algorithm: str) -> Path:
    name = re.sub(r"[^\w-]+", "-", f"{env_id.rpartition('/')[2][:100]}-{algorithm.lower()}")
    return Path("runs", name)
