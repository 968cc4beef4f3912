"""Notices that someone else has stepped an env that an agent was given to train on."""

import zlib
from typing import Any

import numpy as np

from recurl.envs.adapters.sb3 import FromVecEnv
from recurl.envs.adapters.tensor import OnHost
from recurl.envs.adapters.tensor.values import is_tensor
from recurl.envs.compiled import CompiledEnv
from recurl.envs.outline import wrapped

_LARGEST_ARRAY = 2**20  # bytes


def fingerprint(env: Any) -> list[str | int]:
    """The numbers, small arrays and generators held by `env` and by each wrapper under it."""
    marks: list[str | int] = [env.count_resets()] if isinstance(env, FromVecEnv) else []
    has_tensors = isinstance(env, OnHost)
    while env is not None:
        declared = env._declared if isinstance(env, CompiledEnv) else ()
        for value in (*vars(env).values(), *(getattr(env, name) for name in declared)):
            if isinstance(value, np.random.Generator):
                marks.append(repr(value.bit_generator.state))
            elif isinstance(value, int | float | np.number):
                marks.append(repr(value))
            elif isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_ARRAY:
                marks.append(zlib.crc32(value.tobytes()))
            elif has_tensors and is_tensor(value) and value.nbytes <= _LARGEST_ARRAY:
                marks.append(repr(value.sum().item()))
        env = wrapped(env)
    return marks
