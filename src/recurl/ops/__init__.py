"""Operators, one a file: its PyTorch definition, and the one place that picks its back end.

At the sizes of reinforcement learning, calling an operator of PyTorch's often costs more than its
arithmetic. So float32 tensors on the CPU go to the kernels in `cpu`, a whole network in one call.
"""
