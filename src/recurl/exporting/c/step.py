"""`Policy.step` as C: the checks, the features, the network, and the action in the env's terms."""

import itertools
import math

import numpy as np
from gymnasium.spaces import Box
from numpy import ndarray
from torch import nn

from recurl.envs.leaves import codes
from recurl.envs.spaces import Spaces
from recurl.exporting.c.layers import (
    Code,
    Pointer,
    add_network,
    call,
    encoder_of,
    literal,
    unsupported,
)
from recurl.networks import distributions
from recurl.networks.network import Network
from recurl.ops.fusion import NotFusable, why_hooked
from recurl.ops.rollout import ONE_HOT, STANDARDIZED
from recurl.ops.standardize import KNEE, LIMIT, SLOPE
from recurl.policy.policy import Policy
from recurl.sb3.converted import Rescale

_DISTRIBUTIONS = (
    distributions.Categorical,
    distributions.EpsilonGreedy,
    distributions.JointEpsilonGreedy,
    distributions.Gaussian,
    distributions.SquashedGaussian,
    distributions.Mixed,
)


def step_code(policy: Policy, takes_mask: bool, macro: str) -> Code:
    """The bodies of the reset and the step. `macro` begins the names of the header's constants."""
    code, spaces, network = Code(), policy.spaces, policy.network
    assert isinstance(network, Network)
    if type(policy.distribution) not in _DISTRIBUTIONS:
        raise unsupported(f"the distribution {type(policy.distribution).__name__}")
    if any(map(why_hooked, policy.preprocessor.modules())):
        raise unsupported("a hook on the preprocessor")
    encoder = encoder_of(network)
    starts = itertools.accumulate((math.prod(leaf.shape) for leaf in spaces.leaves), initial=0)
    given = {
        leaf.name: Pointer("observation", at)
        for leaf, at in zip(spaces.leaves, starts, strict=False)
    }
    _add_checks(code, policy, given, takes_mask, macro)

    steps = dict(zip(policy.preprocessor.names, policy.preprocessor.steps, strict=True))
    leaves = {leaf.name: leaf for leaf in spaces.leaves}
    y = features = code.take(encoder.joined_size)
    previous = None
    for name in [*(n for n in encoder.widths if n != "history"), *policy.preprocessor.history]:
        width = math.prod(steps[name].shape)  # type: ignore[arg-type]
        if name in given:
            _add_feature(code, y, given[name], steps[name], leaves[name].space)
        elif name == "prev_action":  # kept as its features, which are 0 at a start
            code.call("copy", y, previous := code.keep(np.zeros(width)), width)
        elif name == "prev_reward":
            _add_feature(code, y, Pointer("&reward"), steps[name], None)
            code.step.append(f"if (!state->has_stepped) {y.entry} = 0.0f;")
        elif name == "episode_start":
            code.step.append(f"{y.entry} = state->has_stepped && state->is_start ? 1.0f : 0.0f;")
        else:
            raise unsupported(f"the input {name}")
        y = y.plus(width)

    scores = add_network(code, network, features)
    if type(policy.distribution) is distributions.SquashedGaussian:
        code.call("apply_tanh", scores, spaces.floats)
    has_mask = takes_mask or bool(spaces.mask_leaves)
    if name := policy.preprocessor.selected or "":
        _add_selection(code, spaces, given[name], leaves[name].shape, has_mask)
        has_mask = True
    if isinstance(joint := policy.distribution, distributions.JointEpsilonGreedy):
        columns, size = code.table("columns", joint.columns.numpy()), int(joint.columns.max()) + 1
        values, scores, allowed = scores, code.take(size), Pointer("allowed") if has_mask else 0
        code.call("best_combination", scores, size, values, columns, allowed, *joint.columns.shape)
    _add_action(code, spaces, scores, previous, has_mask)
    code.step.append("state->has_stepped = 1;")
    code.reset.append("state->has_stepped = 0;")
    if code.memory_size:
        code.reset.insert(0, call("fill", "state->memory", 0.0, code.memory_size) + ";")
    if (trial := policy.history.trial_episodes) > 1:
        code.step += ["state->episodes += state->is_start;", "state->is_start = 0;"]
        code.reset[:0] = [
            "state->is_start = 1;",
            f"if (state->episodes > 0 && state->episodes < {trial}) return; /* mid-trial */",
            "state->episodes = 0;",
        ]
    return code


def _add_checks(
    code: Code, policy: Policy, given: dict[str, Pointer], takes_mask: bool, macro: str
) -> None:
    """They all come before the first write to the state."""
    spaces = policy.spaces

    def require(condition: str, result: str) -> None:
        code.step.append(f"if (!{condition}) return {macro}_{result};")

    require(call("all_finite", "observation", f"{macro}_OBSERVATION_SIZE"), "NOT_FINITE")
    if policy.history.prev_reward:
        code.step.append("if (!state->has_stepped) reward = 0.0f;")
        require(call("all_finite", "&reward", 1), "NOT_FINITE")
    for leaf in spaces.leaves:
        if not isinstance(leaf.space, Box):
            arguments = _code_tables(code, *codes(leaf.space))
            require(call("all_codes", given[leaf.name], *arguments), "OUTSIDE_SPACE")
    if spaces.choices is None or not (takes_mask or spaces.mask_leaves):
        return
    flags = spaces.choices.sum()
    code.step.append(f"unsigned char allowed[{flags}];")
    value = "action_mask[i] != 0" if takes_mask else "1"
    code.step.append(f"for (long i = 0; i < {flags}; i++) allowed[i] = {value};")
    at = 0
    for leaf in spaces.mask_leaves:
        size, start = math.prod(leaf.shape), given[leaf.name].offset
        code.step.append(f"for (long i = 0; i < {size}; i++)")
        code.step.append(f"    if (observation[{start} + i] <= 0.0f) allowed[{at} + i] = 0;")
        at += size
    for end, count in zip(spaces.choices.cumsum(), spaces.choices, strict=True):
        require(call("any_allowed", Pointer("allowed", end - count), count), "NOTHING_ALLOWED")


def _add_selection(
    code: Code, spaces: Spaces, rows: Pointer, shape: tuple[int, ...], has_mask: bool
) -> None:
    """Leaves `allowed` only the actions that select an element of the list."""
    flags = spaces.flags_under()
    if not has_mask:
        code.step.append(f"unsigned char allowed[{flags}];")
        code.step.append(f"for (long i = 0; i < {flags}; i++) allowed[i] = 1;")
    code.call("only_present", "allowed", flags, rows, *shape, flags if has_mask else 1)


def _code_tables(code: Code, counts: ndarray, lowest: ndarray) -> tuple[Pointer, Pointer, int]:
    return code.table("lowest", lowest), code.table("counts", counts), len(counts)


def _add_feature(code: Code, y: Pointer, x: Pointer, step: nn.Module, space: object) -> None:
    def standardize(mean: object, deviation: object, limit: float, width: int) -> None:
        mean, deviation = (np.broadcast_to(np.ravel(c), width) for c in (mean, deviation))  # type: ignore[call-overload]
        near = mean.astype(np.float32)
        if mean.dtype == np.float64 and (np.spacing(np.abs(near)) > deviation / 100).any():
            raise unsupported("float64 observations that vary too little for a float to show it")
        constants = code.table("statistics", np.column_stack([near, mean - near, deviation]))
        code.call("standardize", y, x, constants, limit, width)

    if type(step) is Rescale and not step.channel_axis:
        mean, deviation = step.mean.numpy(force=True), step.deviation.numpy(force=True)
        return standardize(mean, deviation, float(step.limit), mean.size)
    try:
        feature = step.as_feature()  # type: ignore[operator]
    except NotFusable:
        raise unsupported(f"the preprocessing step {type(step).__name__}") from None
    if feature.kind == ONE_HOT:
        code.call("one_hot", y, x, *_code_tables(code, *codes(space)))  # type: ignore[arg-type]
    elif feature.kind == STANDARDIZED:
        standardize(feature.shift, feature.divisor, LIMIT, feature.width)
        code.call("bend", y, KNEE, SLOPE, feature.width)
    else:
        standardize(feature.shift, feature.divisor, math.inf, feature.width)


def _add_action(
    code: Code, spaces: Spaces, scores: Pointer, previous: Pointer | None, has_mask: bool
) -> None:
    """Writes `action`, in the space's order, and its features for the next step."""
    counts = np.zeros(0, int) if spaces.choices is None else spaces.choices
    if previous and len(counts):
        code.call("fill", previous, 0.0, counts.sum())
    columns = (c for part in spaces.parts for c in range(part.columns.start, part.columns.stop))
    for index, column in enumerate(columns):
        action, own = f"action[{index}]", column - len(counts)
        if own < 0:
            at = counts[:column].sum()
            allowed = Pointer("allowed", at) if has_mask else 0
            code.step.append(
                f"{action} = {call('argmax', scores.plus(at), allowed, counts[column])};"
            )
            if previous:
                hot = f"{previous.array}[{previous.offset + at} + (long){action}]"
                code.step.append(f"{hot} = 1.0f;")
            if start := spaces.start[column]:
                code.step.append(f"{action} += {literal(start)};")
            continue
        at = counts.sum() + own
        unit, low, high = scores.plus(at).entry, spaces.low[own], spaces.high[own]
        center, radius = spaces.center[own], spaces.radius[own]
        value = call("clip", f"{literal(center)} + {literal(radius)} * {unit}", low, high)
        code.step.append(f"{action} = {call('rintf', value) if spaces.is_whole[own] else value};")
        if previous:
            bounds = (low - center, high - center) if spaces.is_open[own] else (-1.0, 1.0)
            code.step.append(f"{previous.plus(at).entry} = {call('clip', unit, *bounds)};")
