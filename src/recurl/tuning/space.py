"""Search spaces: each algorithm's own, and those that users write. No torch is imported."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from recurl.errors import RecurlError, unknown
from recurl.settings import (
    ActorCriticSettings,
    EpsilonSettings,
    OffPolicySettings,
    PPOSettings,
    QLearningSettings,
    R2D2Settings,
    SACSettings,
    Settings,
)
from recurl.settings.common import CORES, SYNONYMS
from recurl.settings.fields import Rule, convert, describe, kinds
from recurl.settings.on_policy import PolicyGradientSettings

_FEWEST_UPDATES = 10  # in a trial; the last one overshoots its steps
_NEVER_SEARCHED = ("seed", "device", "workers")
_FORMS = (
    "a list of values, such as [32, 64], or a range, such as {low: 1e-4, high: 1e-2, log: true}"
)


class Range(NamedTuple):
    low: float
    high: float
    log: bool = False


Dimension = Range | list[Any]
Space = dict[str, Dimension]


def default_space(defaults: Settings, steps: int, fixed: Collection[str]) -> Space:
    """The space of the algorithm whose `defaults` these are. Sizes and rates lie around those."""

    def sizes(name: str, *factors: float) -> list[int]:
        return [max(1, round(getattr(defaults, name) * factor)) for factor in factors]

    def rates(name: str, below: float, above: float) -> Range:
        rate = getattr(defaults, name)
        return Range(rounded(rate / below), rounded(rate * above), log=True)

    space: dict[str, Any] = {
        "core": [core for core in CORES if core not in ("rnn", "none")],
        "hidden_size": sizes("hidden_size", 0.5, 2),
        "prev_action": [False, True],
        "learning_rate": rates("learning_rate", 5, 10),
        "learning_rate_schedule": ["constant", "linear"],
    }
    if isinstance(defaults, PolicyGradientSettings | OffPolicySettings):
        space["gamma"] = [0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999]
    if isinstance(defaults, PolicyGradientSettings):
        space["num_envs"] = sizes("num_envs", 0.5, 2)
        space["rollout_length"] = sizes("rollout_length", 0.25, 0.5, 2, 4)
        space["entropy_coef"] = Range(1e-3, 0.3, log=True)
    if isinstance(defaults, ActorCriticSettings):
        space["gae_lambda"] = [0.7, 0.8, 0.9, 0.95, 0.98]
        space["monte_carlo_weight"] = [0.0, 0.1]
    if isinstance(defaults, PPOSettings):
        space["epochs"] = [2, 4, 8]
        space["adaptive_credit"] = [False, True]  # or a searched gae_lambda would always end it
    if isinstance(defaults, OffPolicySettings):
        space["n_step"] = [1, 2, 3, 5, 8]
        space["train_every"] = sizes("train_every", 0.5, 2, 4)
        space["target_rate"] = Range(0.005, 0.2, log=True)
        if defaults.trace_lambda is not None:
            space["trace_lambda"] = [0.5, 0.8, 0.9]
        if defaults.bptt_length:
            space["bptt_length"] = sizes("bptt_length", 0.5, 2)
    if isinstance(defaults, QLearningSettings) and defaults.window_growth:
        space["window_growth"] = [False, True]  # or a searched length would always end it
    if isinstance(defaults, EpsilonSettings):
        space["epsilon_fraction"] = [0.1, 0.25, 0.5]
    if isinstance(defaults, R2D2Settings):
        space["epsilon_base"] = [0.2, 0.4, 0.6]
    if isinstance(defaults, SACSettings):
        space["initial_temperature"] = Range(0.005, 0.5, log=True)
        if defaults.horizon_growth:
            space["horizon_growth"] = [False, True]  # or a searched gamma would always end it

    if getattr(defaults, "rollout_growth", None) == "always":  # a searched length would end it
        fixed = {*fixed, "rollout_length"}
    for name, dimension in space.items():
        if name in fixed or (isinstance(dimension, Range) and not dimension.low):
            space[name] = [getattr(defaults, name)]
        elif isinstance(dimension, list):
            space[name] = _tidied([*dimension, getattr(defaults, name)])
    if "num_envs" in space:
        envs, lengths = space["num_envs"], space["rollout_length"]
        for sizes_left, least in (lengths, defaults.rollout_length), (envs, defaults.num_envs):
            while envs[-1] * lengths[-1] * _FEWEST_UPDATES > steps and sizes_left[-1] > least:
                sizes_left.pop()
    return {name: dimension for name, dimension in space.items() if len(dimension) > 1}


def read_space(written: object, settings_class: type[Settings]) -> Space:
    """A space from a config or from Python, with its values converted and checked as settings."""
    if not isinstance(written, Mapping) or not written:
        raise RecurlError(f"space must name settings, each with {_FORMS}.")
    known, space = describe(settings_class), {}
    for key, dimension in written.items():
        name = str(key).strip().lstrip("-").replace("-", "_").lower()
        try:
            if name in ("steps", *_NEVER_SEARCHED):
                raise RecurlError(f"{name} cannot be searched. Give it one value, outside space.")
            if name not in known:
                raise unknown("setting", key, known, SYNONYMS)
            if name in space:
                raise RecurlError(f"{name} is given twice.")
            space[name] = _dimension(name, dimension, *known[name])
        except RecurlError as error:
            raise RecurlError(f"In space: {error}") from None
    return space


def is_ordered(choices: Sequence[Any]) -> bool:
    """Whether they are numbers, so that a result says something of its neighbours."""
    return all(type(choice) in (int, float) for choice in choices)


def rounded(number: float) -> float:
    """To the three digits that someone would type."""
    return float(f"{number:.3g}")


def _dimension(name: str, written: Any, hint: Any, rule: Rule) -> Dimension:
    if isinstance(written, Range):
        written = written._asdict()
    if isinstance(written, Mapping):
        return _range(name, {str(key).lower(): end for key, end in written.items()}, hint, rule)
    written = written.tolist() if hasattr(written, "tolist") else written
    if not isinstance(written, list | tuple | range) or not written:
        raise RecurlError(
            f"{name} needs {_FORMS}, not {written!r:.80}. To fix it, set it outside space."
        )
    return _tidied([convert(name, choice, hint, rule) for choice in written])


def _range(name: str, written: dict[str, Any], hint: Any, rule: Rule) -> Range:
    if (kind := kinds(hint)[0]) not in (int, float):
        raise RecurlError(f"{name} is not a number, so give it a list of values.")
    for key in written.keys() - set(Range._fields):
        raise RecurlError(f"{name}: {unknown('key', key, Range._fields, _RANGE_SYNONYMS)}")
    if not {"low", "high"} <= written.keys():
        raise RecurlError(f"The range of {name} needs both low and high.")
    rule = dataclasses.replace(rule, words=())
    low, high = (convert(name, written[end], kind, rule) for end in ("low", "high"))
    log = convert(f"log of {name}", written.get("log", False), bool, Rule())
    if not (0 if log else -math.inf) < low < high:
        needs = "0 < low < high, as it is logarithmic" if log else "low < high"
        raise RecurlError(f"The range of {name} needs {needs}, but is {low:g} to {high:g}.")
    return Range(low, high, log)


def _tidied(choices: list[Any]) -> list[Any]:
    distinct = [choice for at, choice in enumerate(choices) if choice not in choices[:at]]
    return sorted(distinct) if is_ordered(distinct) else distinct


_RANGE_SYNONYMS = {
    "min": "low",
    "max": "high",
    **dict.fromkeys(("choices", "values", "step"), "For single values, give a plain list."),
}
