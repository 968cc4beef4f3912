"""Meta-learning's trials: several episodes that the agent lives through as one."""

import copy
from typing import Any

import gymnasium as gym

EPISODE_START = "recurl/episode_start"
LAST_STEP = "recurl/last_step"  # at a joint, where the info is the reset's: that of the step
INNER_END = "recurl/inner_end"  # as an episode ends: its observation, two flags and info


class Trials(gym.Wrapper):
    """Joins every `episodes` episodes into one; `info[EPISODE_START]` marks the joints."""

    def __init__(self, env: gym.Env, episodes: int) -> None:
        super().__init__(env)
        self._episodes = self._left = episodes
        self._returns: list[Any] = []  # of the trial's episodes, as the env reports them

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._left, self._returns = self._episodes, []
        observation, info = self.env.reset(**kwargs)
        return observation, {**info, EPISODE_START: True}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not (terminated or truncated):
            return observation, reward, terminated, truncated, {**info, EPISODE_START: False}
        self._left -= 1
        end = {INNER_END: (copy.deepcopy(observation), terminated, truncated, info)}
        if isinstance(episode := info.get("episode"), dict):
            self._returns += [episode["r"]] if "r" in episode else []
            info = {**info, "episode": {"r": sum(self._returns)}} if self._returns else info
        if not self._left:
            return observation, reward, terminated, truncated, {**info, **end, EPISODE_START: False}
        observation, fresh = self.env.reset()
        fresh = {**fresh, **end, EPISODE_START: True, LAST_STEP: info}
        return observation, reward, False, False, fresh
