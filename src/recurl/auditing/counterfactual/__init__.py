"""Follows rewards by experiment: the program runs again, with some of its envs' answers changed.

Returns are computed in NumPy, in Python floats and in replay buffers, where no gradient can follow.
So the program is forked early, and the copy waits. After the run it is forked again for each
experiment. Such a replay has the same random numbers, gets the recorded answers, and never learns.
It reports every place where its losses pair a prediction with a target. A prediction that moves
with an observation belongs to that step; a target that moves with a reward is credited with it.
"""
