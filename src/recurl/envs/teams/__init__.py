"""PettingZoo's parallel envs. That library is never imported here.

A `Team` shows one as a Gymnasium env, so that it is stepped, sent to workers and resumed like any
other. `Seats` then gives each of its possible agents a column of the batch.
"""
