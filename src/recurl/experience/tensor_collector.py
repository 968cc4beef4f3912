"""Keeps a tensor env's rollouts on its device."""

from recurl.experience.collector import Collector
from recurl.experience.source import Source


def on_device(source: Source, log_info: tuple[str, ...]) -> Source:
    if isinstance(source, Collector):
        source.envs = source.envs.for_training(on_device=True)
    return source
