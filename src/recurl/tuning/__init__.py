"""Searches an algorithm's settings: the space, the trials, and the study that records them."""
