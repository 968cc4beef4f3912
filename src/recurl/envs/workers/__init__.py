"""Envs stepped in other processes: `batch` is the parent's side, and `process` a worker's."""

from recurl.envs.workers.batch import WorkerEnvs

__all__ = ["WorkerEnvs"]
