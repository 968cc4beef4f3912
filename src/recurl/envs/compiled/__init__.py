"""Envs written as two plain functions, which run in Python or as machine code.

`env` is what users write. `batch` steps many of them through one `table` of words, which `layout`
describes, and has `replay` take some steps again in Python. `sources` tells when to compile again.

The rest imports Numba, when `batch` first needs it. `program` compiles the step. `lowering` lets it
read a row; `passes`, `flow`, `checks` and `interrupts` make it do what Python does, or fail.
"""

from recurl.envs.compiled.batch import CompiledEnvs, can_compile
from recurl.envs.compiled.env import CompiledEnv, log_variables

__all__ = ["CompiledEnv", "CompiledEnvs", "can_compile", "log_variables"]
