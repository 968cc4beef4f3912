"""Trajectories: where they come from, and how they are kept for replay."""
