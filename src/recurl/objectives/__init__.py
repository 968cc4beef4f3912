"""Losses that algorithms call. Each is an equation in PyTorch, with a kernel that mirrors it."""
