"""An env's sources of randomness that `reset(seed=...)` does not reach."""

import random
import sys
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Env, Space
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from recurl.errors import RecurlError

_USE_NP_RANDOM = "Draw from self.np_random, after super().reset(seed=seed)."
_LARGEST_SEED = 2**64  # that a person or recurl gives; the system's have 128 bits


def seed_env(env: Env, seed: int) -> None:
    """Seeds the spaces, and `np_random` for an env that never passes its seed on to Gymnasium."""
    for number, space in enumerate(_spaces(env), 1):
        space.seed(seed + number * 2**32)  # a stream of its own
    if _is_from_system(own := vars(env.unwrapped).get("_np_random")) or own is None:
        Env.reset(env.unwrapped, seed=seed)


def seed_vector_env(env: VectorEnv, seed: int) -> None:
    """`seed_env` for each env; in other processes, the global generators as well."""
    inner = env.unwrapped
    if isinstance(inner, SyncVectorEnv):
        for index, one in enumerate(inner.envs):
            seed_env(one, seed + index)
    elif isinstance(inner, AsyncVectorEnv):
        seeders = [partial(_seed_worker, seed + index) for index in range(inner.num_envs)]
        inner.set_attr("recurl_seed", seeders)
        inner.call("recurl_seed")


def seed_global_generators(seed: int) -> None:
    """Or envs that draw from them would be alike in all forks, and unlike from run to run."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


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
    """For envs that were just reset, each with another seed."""
    owners = [vars(env).get("parallel_env", env).unwrapped for env in (envs[0], envs[-1])]
    first, last = map(vars, owners)
    advice = _USE_NP_RANDOM if isinstance(owners[0], Env) else "Make it from reset's seed."
    for name, generator in first.items():
        twin, problem = last.get(name), None
        if _is_from_system(generator):
            problem = "has no seed, so the same seed will not give the same agent"
        elif twin is not generator and (state := _state(generator)) and state == _state(twin):
            problem = "is the same in every env, so they may all play the same episodes"
        if problem:
            owner = type(owners[0]).__name__
            warnings.warn(f"The generator {owner}.{name} {problem}. {advice}", stacklevel=1)


def _spaces(env: Any) -> Iterator[Space]:
    seen = set()
    while isinstance(env, Env):
        for space in (getattr(env, f"{name}_space", None) for name in ("observation", "action")):
            if id(space) not in seen and isinstance(space, Space):
                seen.add(id(space))
                yield space
        env = vars(env).get("env")


def _seed_worker(seed: int) -> None:
    seed_global_generators(seed)
    # Gymnasium's worker calls this as an attribute of its env, but does not pass the env.
    if isinstance(env := sys._getframe(1).f_locals.get("env"), Env):
        seed_env(env, seed)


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


def _state(generator: Any) -> object:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return repr(generator.get_state())
    return generator.getstate() if type(generator) is random.Random else None
