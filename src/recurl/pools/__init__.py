"""Runs jobs side by side: in processes on this machine, or as the tasks of a Ray cluster."""
