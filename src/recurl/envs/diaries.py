"""Wrappers that note all that an env is given and answers, episode by episode."""

import copy
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate


@dataclass
class Entry:
    """One episode. Each step is (action, reward, terminated, truncated, info)."""

    observations: list[Any]  # one more than steps
    steps: list[tuple[Any, ...]] = field(default_factory=list)
    has_ended: bool = False


class Diary(list[Entry]):
    """One env's episodes. It keeps copies, as envs write to the arrays that they give and get."""

    def begin(self, observation: Any) -> None:
        self.append(Entry([copy.deepcopy(observation)]))

    def add(self, action: Any, observation: Any, reward: Any, *rest: Any) -> None:
        entry, (terminated, truncated, info) = self[-1], rest
        flags = bool(np.all(terminated)), bool(np.all(truncated))
        entry.observations.append(copy.deepcopy(observation))
        entry.steps.append((action, np.asarray(reward, float).item(), *flags, _copy(info)))
        entry.has_ended = any(flags)


def with_diaries(env: Any, diaries: list[Diary]) -> Any:
    """`env`, wrapped so that it fills one of the `diaries` for each env in it."""
    if isinstance(env, VectorEnv):
        diaries += (own := [Diary() for _ in range(env.num_envs)])
        return _NotedVector(env, own)
    if isinstance(env, gym.Env):
        diaries.append(Diary())
        return _Noted(env, diaries[-1])
    return env


class _Noted(gym.Wrapper):
    def __init__(self, env: gym.Env, diary: Diary) -> None:
        super().__init__(env)
        self._diary = diary

    def reset(self, **kwargs: Any) -> Any:
        answer = self.env.reset(**kwargs)
        self._diary.begin(answer[0])
        return answer

    def step(self, action: Any) -> Any:
        given = copy.deepcopy(action)
        self._diary.add(given, *(answer := self.env.step(action)))
        return answer


class _NotedVector(VectorWrapper):
    def __init__(self, env: VectorEnv, diaries: list[Diary]) -> None:
        super().__init__(env)
        self._diaries = diaries

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        chosen = np.array((options or {}).get("reset_mask", [True] * self.num_envs))
        answer = self.env.reset(seed=seed, options=options)
        for index, observation in enumerate(iterate(self.observation_space, answer[0])):
            if chosen[index]:
                self._diaries[index].begin(observation)
        return answer

    def step(self, actions: Any) -> Any:
        given = list(iterate(self.action_space, copy.deepcopy(actions)))
        answer = observations, *rest, infos = self.env.step(actions)
        for index, observation in enumerate(iterate(self.observation_space, observations)):
            diary, info = self._diaries[index], _info_of(infos, index)
            results = [part[index] for part in rest]
            if diary[-1].has_ended:  # this step only reset it
                diary.begin(observation)
            elif "final_obs" in info and any(results[1:]):
                diary.add(given[index], info["final_obs"], *results, info.get("final_info", {}))
                diary.begin(observation)
            else:
                diary.add(given[index], observation, *results, info)
        return answer


def _info_of(infos: dict[str, Any], index: int) -> dict[str, Any]:
    present = (key for key in infos if infos.get(f"_{key}", {index: True})[index])
    return {
        key: _info_of(infos[key], index) if isinstance(infos[key], dict) else infos[key][index]
        for key in present
        if not (key.startswith("_") and key[1:] in infos)
    }


def _copy(value: Any) -> Any:
    """Of containers and arrays only: an info may hold the whole simulator."""
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return copy.copy(value) if isinstance(value, np.ndarray | list) else value
