"""The envs that an agent plays on outside training. They are kept for the next time.

Making an env may be slow, and closing one may shut down a library that the training envs use.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from recurl.envs.outline import checksum, outline

logger = logging.getLogger("recurl")

_MOST_POOLS = 3


class Pool:
    """Envs from `make`, made as they are needed."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make
        self.envs: list[Any] = []

    def maker(self) -> Callable[[], Any]:
        """A function that gives each env once, and then new ones."""
        kept = self.envs[::-1]

        def take() -> Any:
            if kept:
                return kept.pop()
            self.envs.append(env := self._make())
            if len(self.envs) == 1:
                warn_of_statistics(outline(env, is_by_id=True).statistics)
            return env

        return take

    def close(self) -> None:
        while self.envs:
            getattr(self.envs.pop(), "close", lambda: None)()


class SpareEnvs:
    """A pool for each of the last few envs that were asked for. A copy has none."""

    def __init__(self, training_package: str | None) -> None:
        self.training_package = training_package  # of the training envs, while those are open
        self._pools: list[tuple[object, int, Pool]] = []
        self._retired: list[Pool] = []

    @contextlib.contextmanager
    def lend(self, env: object, make: Callable[[], Any]) -> Iterator[Pool]:
        """The pool for `env`. A function that reads other values by now gets a new one."""
        pool, now = Pool(make), checksum(env)
        for entry in self._pools[:]:
            if entry[0] == env and entry[1] == now:
                self._pools.remove(entry)  # so that another thread makes its own
                pool = entry[2]
                break
        try:
            yield pool
        except BaseException:
            self.retire(pool)
            raise
        self._pools.append((env, checksum(env), pool))
        while len(self._pools) > (_MOST_POOLS if self.training_package else 0):
            self.retire(self._pools.pop(0)[2])

    def retire(self, pool: Pool) -> None:
        """Closes the envs; those of the training envs' package, only together with these."""
        if not pool.envs or outline(pool.envs[0], is_by_id=True).package != self.training_package:
            pool.close()
            return
        self._retired.append(pool)
        if len(self._retired) == 2 * _MOST_POOLS:
            logger.warning(
                "Each new env function opens envs that stay open until agent.close(). "
                "Pass the same function, or the same env, each time."
            )

    def close(self) -> None:
        self.training_package = None
        for pool in *self._retired, *(entry[2] for entry in self._pools):
            pool.close()
        self._pools, self._retired = [], []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pools": [], "_retired": []}


def warn_of_statistics(wrappers: tuple[str, ...]) -> None:
    if wrappers:
        logger.warning(
            "The running statistics of %s stay in the training envs. Evaluation and a saved "
            "agent get new ones, and so another scale. Leave such wrappers out: "
            "normalize_observations and normalize_rewards do the same, and are saved.",
            " and ".join(wrappers),
        )
