"""PettingZoo's envs.

`ParallelAdapter` and `TurnAdapter` show one as a Gymnasium env, so that it is stepped, sent to
workers and resumed like any other. `MultiAgentEnvs` then gives each of its agents a column.
"""
