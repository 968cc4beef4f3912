"""Judges the labelled table by three rules, and the losses and parameters beside it."""
