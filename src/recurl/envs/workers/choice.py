"""Whether workers would pay, and whether they would leave the result as it is."""

import contextlib
import logging
import math
import pickle
import random
import sys
import time
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

from recurl.envs import masks
from recurl.envs.factory import EnvFactory
from recurl.envs.fingerprint import attributes, checksums, inputs_checksum, surroundings
from recurl.envs.spaces import Spaces
from recurl.envs.vector.serial import SerialEnvs
from recurl.envs.workers import waiting
from recurl.errors import RecurlError

logger = logging.getLogger("recurl")

_ROUND_TRIP, _EACH_WORKER = 250e-6, 30e-6  # seconds that workers add to a step of all envs
_CLEAR_GAIN = 0.75
_TRIAL_SECONDS, _TRIAL_STEPS, _TRIAL_PARTS = 0.2, 200, 4
_MOST_PER_CORE = 4  # for envs that mostly wait
_HINT_AFTER, _HINT_SHARE = 1.0, 0.6  # seconds in the envs, and their share of all the time


def best_count(size: int, seconds: float, busy_seconds: float) -> int:
    """Workers for `size` envs, one step of which takes `seconds`, `busy_seconds` on a core."""
    cores = waiting.cores()

    def cost(count: int) -> float:
        slowest = max(math.ceil(size / count) * seconds, size * busy_seconds / cores)
        return slowest + _ROUND_TRIP + _EACH_WORKER * count

    most = cores * (_MOST_PER_CORE if busy_seconds < seconds / _MOST_PER_CORE else 1)
    best = min(range(1, min(size, most) + 1), key=cost)
    return best if cost(best) < _CLEAR_GAIN * size * seconds else 0


def measured_count(env: gym.Env, spaces: Spaces, size: int) -> int:
    """Plays at random in `env`, which is spent by it. 0 if it draws from global generators."""
    before = _global_generators()
    try:
        seconds, busy_seconds = _time_steps(SerialEnvs([env], spaces, True), spaces)
    except Exception:  # training will meet it too, and say so
        return 0
    finally:
        has_drawn = pickle.dumps(_global_generators()) != pickle.dumps(before)
        if has_drawn:
            _set_global_generators(before)
    count = best_count(size, seconds, busy_seconds)
    return stay("it draws from a global generator") if count and has_drawn else count


def stay(reason: str) -> int:
    logger.info("The env stays in this process: %s.", reason)
    return 0


def can_send(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True


def making_state(factory: EnvFactory, env: Any) -> object:
    """Of all that making another `env` might change, and the one after it depend on.

    A counter, a list of seeds or a generator would be at the same place in every worker.
    """
    kind = type(env.unwrapped)  # an installed package's class, too, may count its instances
    shared = [value for value in vars(kind).values() if not hasattr(value, "__get__")]
    if isinstance(init := kind.__init__, FunctionType):
        shared += map(init.__globals__.get, init.__code__.co_names)
    inputs = inputs_checksum(*factory.inputs, kind, *shared, has_states=True)
    return inputs, pickle.dumps(_global_generators())


class SharedValues:
    """Notices a change in this process that envs would see here, and their copies in workers miss.

    `env` is one of them that stays behind, and is never stepped.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        self.accept()

    def require_same(self, theirs: list[dict[str, int]]) -> None:
        """For workers that imported the env's modules anew, and report their `surroundings`."""
        ours = checksums(surroundings(self._env, is_closed=True))
        if names := [name for name in ours if any(x.get(name) != ours[name] for x in theirs)]:
            raise RecurlError(
                f"The env reads {', '.join(names[:3])}, which its workers have imported anew, with "
                "another value than it has here. Pass it as an argument, or set workers=0."
            )

    def accept(self) -> None:
        self._known = self._now()

    def require_unchanged(self) -> None:
        if names := self._changed():
            raise RecurlError(
                f"{', '.join(names[:3])} changed in this process, but the workers' envs have "
                "copies that did not. Make such changes with agent.envs.set_attr or call, "
                "or set workers=0."
            )

    @contextlib.contextmanager
    def tolerating(self) -> Iterator[None]:
        earlier = {name: self._known[name] for name in self._changed()}
        try:
            yield
        finally:
            self._known = self._now() | earlier

    def _changed(self) -> list[str]:
        now = self._now()
        return [name for name, then in self._known.items() if now.get(name) != then]

    def _now(self) -> dict[str, int]:
        return checksums(attributes(self._env, is_closed=True))


class TimedEnvs(SerialEnvs):
    """Hints at workers, once, if the envs take most of the time."""

    _began = _seconds = 0.0
    _steps, _has_hinted = 0, False

    def step(self, *arguments: Any, **keywords: Any) -> Any:
        start = time.perf_counter()
        step = super().step(*arguments, **keywords)
        if not self._steps:
            self._began = start
        self._steps += 1
        self._seconds += time.perf_counter() - start
        if self._seconds > _HINT_AFTER and not self._has_hinted:
            share = self._seconds / (time.perf_counter() - self._began)
            each = self._seconds / self._steps / self.size
            if share > _HINT_SHARE and best_count(self.size, each, each):
                self._has_hinted = True
                logger.warning(
                    "The envs take %.0f%% of the time. workers='auto' would step them in other "
                    "processes; workers=0 keeps them here without this hint.",
                    100 * share,
                )
            self._steps, self._seconds = 0, 0.0
        return step


def _time_steps(envs: SerialEnvs, spaces: Spaces) -> tuple[float, float]:
    """A step's seconds on the clock and on a core, in the least disturbed part of the trial."""
    rng, observations, times = np.random.default_rng(0), envs.reset(0), []
    for _ in range(_TRIAL_PARTS):
        steps, seconds, busy = 0, 0.0, 0.0
        while steps < _TRIAL_STEPS / _TRIAL_PARTS and seconds < _TRIAL_SECONDS / _TRIAL_PARTS:
            mask = masks.observed(observations, spaces.mask_leaves) if spaces.mask_leaves else None
            action = masks.random_action(spaces, observations.get("action_mask", mask), rng)
            clock, core = time.perf_counter(), time.process_time()
            observations = envs.step(action).observations
            seconds, busy = seconds + time.perf_counter() - clock, busy + time.process_time() - core
            steps += 1
        times.append((seconds / steps, busy / steps))
    return min(times)


def _global_generators() -> list[Any]:
    torch = sys.modules.get("torch")
    return [random.getstate(), np.random.get_state(), torch and torch.get_rng_state().numpy()]


def _set_global_generators(states: list[Any]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    if states[2] is not None:
        torch = sys.modules["torch"]
        torch.set_rng_state(torch.from_numpy(states[2]))
