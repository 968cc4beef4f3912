"""Every algorithm's settings: keywords, flags and config keys at once. No torch is imported."""

from typing import NamedTuple

from recurl.settings.common import Settings
from recurl.settings.fields import setting
from recurl.settings.imitation import BCSettings, IQLSettings, OfflineSettings
from recurl.settings.off_policy import (
    DRQNSettings,
    EpsilonSettings,
    HybridDQNSettings,
    OffPolicySettings,
    QLearningSettings,
    R2D2Settings,
    SACSettings,
)
from recurl.settings.on_policy import (
    A2CSettings,
    ActorCriticSettings,
    PPOSettings,
    REINFORCESettings,
)


class Algorithm(NamedTuple):
    module: str  # in recurl.algorithms
    name: str  # of its class
    settings_class: type[Settings]


ALGORITHMS = {
    algorithm.name.lower(): algorithm
    for algorithm in (
        Algorithm("ppo", "PPO", PPOSettings),
        Algorithm("a2c", "A2C", A2CSettings),
        Algorithm("reinforce", "REINFORCE", REINFORCESettings),
        Algorithm("drqn", "DRQN", DRQNSettings),
        Algorithm("r2d2", "R2D2", R2D2Settings),
        Algorithm("hybrid_dqn", "HybridDQN", HybridDQNSettings),
        Algorithm("sac", "SAC", SACSettings),
        Algorithm("bc", "BC", BCSettings),
        Algorithm("iql", "IQL", IQLSettings),
    )
}
"""The one list of the algorithms. It is here so that the command line can read it without torch."""

BY_ALGORITHM = {name: algorithm.settings_class for name, algorithm in ALGORITHMS.items()}

__all__ = [
    "A2CSettings",
    "ActorCriticSettings",
    "BCSettings",
    "DRQNSettings",
    "EpsilonSettings",
    "HybridDQNSettings",
    "IQLSettings",
    "OffPolicySettings",
    "OfflineSettings",
    "PPOSettings",
    "QLearningSettings",
    "R2D2Settings",
    "REINFORCESettings",
    "SACSettings",
    "Settings",
    "setting",
]
