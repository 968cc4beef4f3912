"""Train an agent on an environment. Flags beat the config file, which beats the task's preset."""

import argparse
import contextlib
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recurl import algorithms
from recurl.cli.flags import Parser, is_numbers
from recurl.cli.terminal import follow, show_notices
from recurl.envs.maker import import_module, trusted
from recurl.errors import RecurlError, unknown
from recurl.runs import folder
from recurl.runs.plan import Plan
from recurl.settings import BY_ALGORITHM, Settings
from recurl.settings.common import SYNONYMS
from recurl.settings.fields import Rule, convert, describe
from recurl.settings.presets import family, preset
from recurl.settings.trust import require_imported

if TYPE_CHECKING:
    from recurl.agents.base import Agent

_CHOICES = ("env", "algo", "out", "seeds", folder.ENV_MADE)  # a config's other keys
_KWARGS = ("env_kwargs", "eval_env_kwargs")


def main(argv: Sequence[str]) -> int:
    # The algorithm decides what the other flags are, and the config may name the algorithm.
    first = _parser(add_help=False).parse_known(argv)
    for module in first.allow_import:
        import_module(module)
    config = _config(first.config)
    algorithm = first.algo or _text(config, "algo") or "ppo"
    settings_class = _settings_class(algorithm, is_typed=bool(first.algo))

    parser = _parser()
    parser.usage = "%(prog)s ENV [options]"
    parser.add_argument(
        "env", metavar="ENV", nargs="?", help="a Gymnasium id, module:Id or module:Class"
    )
    parser.add_list("--seeds", is_numbers, metavar="N", help="train RUN/seed-N side by side")
    parser.add_settings(Plan, "the run [default]")
    parser.add_settings(settings_class, f"settings of {algorithm.lower()} [default]")
    args = parser.parse(argv)
    given = _merge(config, args, [*describe(Plan), *describe(settings_class)])
    if config.get("eval_env") and not hasattr(args, "eval_env"):
        if isinstance(config["eval_env"], dict):
            raise RecurlError("That run's eval_env was made in Python. Name one with --eval-env.")
        trusted(_text(config, "eval_env") or "")
    env = args.env or trusted(_text(config, "env") or "")
    for key in "core", "critic_core":
        if not hasattr(args, key):
            require_imported(given.get(key))
    if not env:
        parser.error("Name the env to train on: as ENV, or as the config's key env")

    # A bad value is refused here, before torch is imported.
    name = family(_agent_class(algorithm)) if ":" in algorithm else algorithm.lower()
    planned = {key: given.pop(key) for key in describe(Plan) if key in given}
    plan = Plan(steps=preset(env, name).steps).changed(planned)
    settings_class.from_mapping(preset(env, name).settings | given)
    named = args.out or _text(config, "out")
    out = Path(os.path.expanduser(named)) if named else _stem(env, algorithm)
    seeds, is_writer = _seeds(args, config), os.environ.get("RANK", "0") == "0"
    if named and is_writer:
        folder.require_free(out)

    from recurl.distributed import join
    from recurl.runs.run import Run

    show_notices()
    if not seeds and os.environ.get("WORLD_SIZE", "1") == "1":  # or the cores are taken
        given.setdefault("workers", "auto")
    make_agent = functools.partial(_agent_class(algorithm), env, **given)
    with contextlib.nullcontext(out) if named or not is_writer else folder.numbered(out) as out:
        if seeds:
            from recurl.cli.seeds import train_all

            labels = env, algorithm, plan.eval_env or ""
            modules = [label.rpartition(":")[0] for label in labels if ":" in label]
            return train_all(make_agent, seeds, out, plan, args.allow_import + modules)
        with Run.start(join(make_agent()), out, plan) as run:
            return follow(run)


def _parser(add_help: bool = True) -> Parser:
    parser = Parser("train", __doc__, add_help=add_help)
    parser.add_argument("--algo", help=f"{', '.join(BY_ALGORITHM)}, or module:Class [ppo]")
    parser.add_argument("--out", metavar="RUN", help="a new folder for the run [under runs/]")
    parser.add_argument("--config", metavar="FILE", type=Path, help="flags as TOML, YAML or JSON")
    parser.add_allow_import("import this module, which defines the config's env or algorithm")
    return parser


def _config(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    from recurl.runs.config import read_config

    config = read_config(path := path / folder.CONFIG if path.is_dir() else path)
    has_kwargs = any(isinstance(config.get(key), dict) and config[key] for key in _KWARGS)
    if has_kwargs and path.name == folder.CONFIG and folder.checkpoints(path.parent):
        from recurl.runs.reopening import with_saved_arguments

        return with_saved_arguments(config, path.parent)
    return config


def _text(config: dict[str, Any], key: str) -> str | None:
    return None if config.get(key) is None else convert(key, config[key], str, Rule()).strip()


def _merge(config: dict[str, Any], args: argparse.Namespace, names: list[str]) -> dict[str, Any]:
    """The config's plan and settings under the flags'; envs' arguments merge key by key."""
    for key in config:
        if key not in (*_CHOICES, *names):
            error = unknown("key", key, [*_CHOICES, *names], SYNONYMS)
            raise RecurlError(f"In {args.config}: {error}")
    flags = {name: getattr(args, name) for name in names if hasattr(args, name)}
    given = {key: value for key, value in config.items() if key in names} | flags
    for key in given.keys() & _KWARGS:
        below, above = (convert(key, s.get(key) or {}, dict, Rule()) for s in (config, flags))
        given[key] = below | above
        for name, value in given[key].items():
            if isinstance(value, dict) and "$python" in value:
                raise RecurlError(
                    f"In {args.config}: {name} in {key} stands for a Python object that is not "
                    "there. Give it a value, or start the run from Python."
                )
    return given


def _seeds(args: argparse.Namespace, config: dict[str, Any]) -> tuple[int, ...]:
    if args.seeds and hasattr(args, "seed"):
        raise RecurlError("Pass --seed or --seeds, not both.")
    if hasattr(args, "seed") or (args.seeds or config.get("seeds")) is None:
        return ()
    listed = " ".join(args.seeds) if args.seeds else config["seeds"]
    seeds = convert("seeds", listed, tuple, describe(Settings)["seed"][1])
    if len(set(seeds)) < len(seeds):
        raise RecurlError(f"Give each seed once, not {' '.join(map(str, seeds))}.")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise RecurlError("--seeds starts its own processes; leave it out under torchrun.")
    return seeds


def _settings_class(algorithm: str, is_typed: bool) -> type[Settings]:
    if ":" in algorithm:
        if is_typed:  # a module that only a file names is never imported
            import_module(algorithm.partition(":")[0])
        return _agent_class(algorithm).settings_class
    if algorithm.lower() not in BY_ALGORITHM:
        raise unknown("algorithm", algorithm, BY_ALGORITHM)
    return BY_ALGORITHM[algorithm.lower()]


def _agent_class(algorithm: str) -> "type[Agent]":
    if ":" not in algorithm:
        return algorithms.by_name(algorithm)
    from recurl.runs.loading import find_class

    return find_class(algorithm)


def _stem(env_id: str, algorithm: str) -> Path:
    name = re.sub(r"[^\w-]+", "-", f"{env_id.rpartition('/')[2][:100]}-{algorithm.lower()}")
    return Path("runs", name)
