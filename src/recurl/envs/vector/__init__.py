"""Batches of envs behind one interface, `base.EnvBatch`."""
