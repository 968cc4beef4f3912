"""An env's sources of randomness that `reset(seed=...)` does not reach."""

import random
import sys
import warnings
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Env, Space
from gymnasium.vector import VectorEnv

from recurl.envs.layers import layers
from recurl.envs.subprocesses import for_each_env, in_subprocesses
from recurl.errors import RecurlError

_LARGEST_SEED = 2**64  # that a person or recurl gives; the system's have 128 bits
_MARK = "_recurl_generators"  # on an env: the names of its generators that `seed_env` seeds
_FROM_SYSTEM = "from the system"


def seed_env(env: Env, seed: int) -> None:
    """Seeds the spaces, the marked generators, and `np_random` if the env may never do so."""
    for number, space in enumerate(_spaces(env), 1):
        space.seed(seed + number * 2**32)  # a stream of its own
    if _is_from_system(own := vars(env.unwrapped).get("_np_random")) or own is None:
        Env.reset(env.unwrapped, seed=seed)
    if marked := _marked(env):
        for name, generator in _generators(env).items():
            if name in marked:
                _reseed(generator, np.random.SeedSequence([seed, zlib.crc32(name.encode())]))


def seed_vector_env(env: VectorEnv, seed: int) -> None:
    """`seed_env` for each env; in other processes, the global generators as well."""
    unseeded = _unseeded(for_each_env(env, _states))
    for_each_env(env, _seed_member, seed, unseeded, in_subprocesses(env) is not None)


def seed_global_generators(seed: int) -> None:
    """Or envs that draw from them would be alike in all forks, and unlike from run to run."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def set_apart(envs: Sequence[Any], known: Collection[str] = ()) -> frozenset[str]:
    """Marks the generators that copies of an env would draw alike from, or that have no seed.

    Returns their names, with the `known` ones. A generator that the copies share is left alone.
    """
    names = {*known, *_marked(envs[0])}
    first, last = (_generators(env) for env in (envs[-min(2, len(envs))], envs[-1]))
    shared = {name for name in first if len(envs) > 1 and first[name] is last.get(name)}
    names |= _unseeded([_states(env) for env in envs[-2:]]) - shared
    for env in envs if names else ():
        _mark(env, names)
    return frozenset(names)


def require_distinct(envs: Sequence[Any]) -> None:
    if len({id(env.unwrapped) for env in envs}) < len(envs):
        raise RecurlError(
            "The env function returned the same env twice. Make a new one on each call, "
            "or pass the env itself."
        )


def warn_of_constructor(env: Any) -> None:
    """For an env that was just made: nothing could seed what it has already drawn."""
    own = vars(env.unwrapped)
    owners = [own, *(vars(value) for value in own.values() if isinstance(value, Space))]
    if any(_has_drawn(owner.get("_np_random")) for owner in owners):
        warnings.warn(
            f"{type(env.unwrapped).__name__} draws random numbers in __init__, before it has a "
            "seed, so the same seed will not give the same agent. Draw them in reset.",
            stacklevel=1,
        )


def warn_of_own_generators(envs: Sequence[Env]) -> None:
    """For envs that were just reset, each with another seed: of generators made in `reset`."""
    first, last = _generators(envs[0]), _generators(envs[-1])
    for name, generator in first.items():
        twin, problem = last.get(name), None
        if _is_from_system(generator) and name not in _marked(envs[0]):
            problem = "has no seed, so the same seed will not give the same agent"
        elif twin is not generator and generator_state(generator) == generator_state(twin):
            problem = "is the same in every env, so they may all play the same episodes"
        if problem:
            warnings.warn(f"The generator {name} {problem}. Seed it in reset.", stacklevel=1)


def generator_state(generator: Any) -> str | None:
    """None for anything but a random generator."""
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return repr(generator.get_state(legacy=False))
    if type(generator) is random.Random:
        return repr(generator.getstate())
    torch = sys.modules.get("torch")
    is_torchs = torch and isinstance(generator, torch.Generator)
    return generator.get_state().numpy().tobytes().hex() if is_torchs else None


def _generators(env: Any) -> dict[str, Any]:
    """Those that are attributes of `env`, of a wrapper, or of an object that these hold."""
    stack = list(layers(env))
    owners = {type(layer).__name__: layer for layer in stack}
    for prefix, layer in list(owners.items()):
        for name, value in vars(layer).items():
            is_part = not isinstance(value, Space | type) and all(value is not x for x in stack)
            if is_part and type(value).__dictoffset__ and not isinstance(value, type(sys)):
                owners[f"{prefix}.{name}"] = value
    return {
        f"{prefix}.{name}": value
        for prefix, owner in owners.items()
        for name, value in getattr(owner, "__dict__", {}).items()
        if generator_state(value)
    }


def _states(env: Any, index: int = 0) -> dict[str, str | None]:
    return {
        name: _FROM_SYSTEM if _is_from_system(generator) else generator_state(generator)
        for name, generator in _generators(env).items()
        if not (name.endswith("._np_random") and _is_from_system(generator))  # `reset` seeds that
    }


def _unseeded(states: Sequence[Mapping[str, str | None]]) -> set[str]:
    """Of the generators of several envs, those that are equal, or that the system seeded."""
    first, *others = states or [{}]
    equal = {name for name in first if others and others[-1].get(name) == first[name]}
    return equal | {name for name, state in first.items() if state == _FROM_SYSTEM}


def _marked(env: Any) -> frozenset[str]:
    *_, inner = layers(env)
    return vars(inner).get(_MARK, frozenset())


def _mark(env: Any, names: Collection[str]) -> None:
    *_, inner = layers(env)
    vars(inner)[_MARK] = _marked(env) | frozenset(names)


def _reseed(generator: Any, seed: np.random.SeedSequence) -> None:
    """In place, since the env may have passed it on."""
    number = int(seed.generate_state(1)[0])
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState | random.Random):
        generator.seed(number)
    else:
        generator.manual_seed(number)


def _seed_member(env: Any, index: int, seed: int, unseeded: set[str], is_apart: bool) -> None:
    if is_apart:
        seed_global_generators(seed + index)
    if isinstance(env, Env):
        if unseeded:
            _mark(env, unseeded)
        seed_env(env, seed + index)


def _spaces(env: Any) -> Iterator[Space]:
    seen = set()
    while isinstance(env, Env):
        for space in (getattr(env, f"{name}_space", None) for name in ("observation", "action")):
            if id(space) not in seen and isinstance(space, Space):
                seen.add(id(space))
                yield space
        env = vars(env).get("env")


def _is_from_system(generator: Any) -> bool:
    sequence = (
        generator.bit_generator.seed_seq if isinstance(generator, np.random.Generator) else None
    )
    entropy = getattr(sequence, "entropy", None)
    return isinstance(entropy, int) and entropy > _LARGEST_SEED


def _has_drawn(generator: Any) -> bool:
    if not _is_from_system(generator):
        return False
    bits = generator.bit_generator
    return repr(bits.state) != repr(type(bits)(bits.seed_seq).state)
