"""Envs written as two plain functions, which run in Python or as machine code.

`env` is what users write. `batch` steps many of them through one table of words, which `layout`
describes. `program` compiles the step, and `sources` tells when it must do so again. Numba is
imported by `program`, `passes` and `lowering` alone, and they by `batch` when it first needs them.
"""

from recurl.envs.compiled.batch import CompiledEnvs, can_compile
from recurl.envs.compiled.env import CompiledEnv

__all__ = ["CompiledEnv", "CompiledEnvs", "can_compile"]
