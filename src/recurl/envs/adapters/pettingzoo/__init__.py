"""PettingZoo's envs.

`ParallelAdapter` shows one as a Gymnasium env, so that it is stepped, sent to workers and resumed
like any other. `MultiAgentEnvs` then gives each of its possible agents a column of the batch.
"""
