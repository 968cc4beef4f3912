"""Small operators that are one compiled call each way, where PyTorch would make a dozen.

Each module holds the operator in plain PyTorch, which defines it, and the `autograd.Function`
that stands in for that on float32 CPU tensors. At the sizes of reinforcement learning, calling an
operator of PyTorch's often costs more than its arithmetic.
"""
