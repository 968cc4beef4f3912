"""Batched envs that take and give torch tensors, as Isaac Lab's and rsl_rl's do.

`TensorAdapter` reads their conventions. `TensorEnvs` steps one on its device, `OnHost` in NumPy.
Whoever has such an env has imported torch, so nothing here does.
"""

from recurl.envs.adapters.tensor.batch import TensorEnvs
from recurl.envs.adapters.tensor.host import OnHost, on_host

__all__ = ["OnHost", "TensorEnvs", "on_host"]
