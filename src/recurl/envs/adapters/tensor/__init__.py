"""Batched envs that take and give torch tensors, as Isaac Lab's and rsl_rl's do.

Whoever has such an env has imported torch, so nothing here does.
"""

from recurl.envs.adapters.tensor.batch import TensorEnvs, TensorStep
from recurl.envs.adapters.tensor.host import OnHost, on_host

__all__ = ["OnHost", "TensorEnvs", "TensorStep", "on_host"]
