"""Takes some of the compiled steps again in Python, so that no difference of the forms lasts.

The compiler guards against the differences that are known. This is for the rest.
"""

import math
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy import ndarray

from recurl.envs.compiled.env import CompiledEnv, Variables, place
from recurl.envs.compiled.table import Snapshot, Table
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError

AT_FIRST = 256
"""Steps that are replayed at the start."""
ONE_IN = 4096
"""After those, one step in this many is, in runs of up to a rollout's length."""

_ENVS_AT_ONCE, _LONGEST_RUN = 4, 1024
_ROUNDING = 1e-4


class Replay:
    """Call `begin` before the envs take up to `length` steps, and `check` if all went well."""

    def __init__(self, table: Table, spaces: Spaces, entry: Callable[..., int]) -> None:
        self._table, self._spaces, self._entry = table, spaces, entry
        self._owed, self._next = float(AT_FIRST), 0
        self._runs: list[tuple[int, Snapshot, ndarray]] = []  # env, start, and room for actions
        self._generator = np.random.default_rng(0)
        table.clear("past_actions")

    def begin(self, length: int) -> None:
        table, size = self._table, len(self._table.cores)
        if self._runs:
            table.clear("past_actions")
            self._runs = []
        self._owed += length * size / ONE_IN
        if self._owed < 1:
            return
        length = min(length, _LONGEST_RUN)
        count = min(size, _ENVS_AT_ONCE, math.ceil(int(self._owed) / length))
        envs, self._next = [(self._next + i) % size for i in range(count)], self._next + count
        like = table.native.actions
        actions = np.zeros((count, length, *like.shape[1:]), like.dtype)
        table.point("past_actions", actions.reshape(count, -1), envs)
        self._runs = list(zip(envs, map(table.snapshot, envs), actions, strict=True))

    def check(self) -> None:
        """The envs end where they stand now."""
        table = self._table
        for env, start, actions in self._runs:
            end, taken = table.snapshot(env), actions[: table["steps"][env]].copy()
            twin = _twin(table.cores[env], self._generator)
            try:
                table.restore(env, start)
                with np.errstate(all="ignore"):
                    for action in taken:
                        self._compare(env, twin, action)
            finally:
                table.restore(env, end)
            self._owed -= len(taken)

    def _compare(self, env: int, twin: Any, action: ndarray) -> None:
        """Both forms take one step from the compiled one's state, so rounding does not add up."""
        table, resets = self._table, bool(self._table["ended"][env])
        vars(twin._variables).update(table.state(env))
        self._generator.bit_generator.state = table.generators[env].state
        table.native.actions[env] = action
        self._entry(table.native.data, env, env + 1)
        function = twin._functions[not resets]
        try:
            answer = CompiledEnv.reset(twin) if resets else CompiledEnv.step(twin, action)
        except Exception as error:
            frames = list(traceback.walk_tb(error.__traceback__))
            own = (f for f in frames if f[0].f_code.co_filename == function.__code__.co_filename)
            frame, line = [frames[-1], *own][-1]
            raise RecurlError(
                f"Env {env} failed in its Python form with {type(error).__name__}: {error}\n"
                f"{place(frame.f_code, line)}"
            ) from error
        for name, compiled, plain in self._pairs(env, twin, answer):
            if not (_are_equal(compiled, plain) or _are_close(compiled, plain, twin)):
                raise RecurlError(
                    f"Env {env} differs from its Python form: {name} is {compiled!s:.200} compiled "
                    f"and {plain!s:.200} in Python{'' if resets else f', for action {action}'}.\n"
                    f"{place(function.__code__)}\n"
                    "Arithmetic on whole arrays of small integers can do that: keep them in "
                    "int64. To run it uncompiled, wrap it: gymnasium.Wrapper(env)."
                )

    def _pairs(self, env: int, twin: Any, answer: Any) -> Iterator[tuple[str, Any, Any]]:
        table, native = self._table, self._table.native
        for name, value in table.state(env).items():
            yield f"env.{name}", value, getattr(twin._variables, name)
        for leaf in self._spaces.leaves:
            yield "obs", native.observations[leaf.name][env], leaf.pick(answer[0])
        if len(answer) > 2:
            is_late = table["elapsed"].item(env) >= table["limit"].item(env)
            yield "the reward", native.reward.item(env), answer[1]
            yield "terminated", native.terminated.item(env), answer[2]
            yield "truncated", native.truncated.item(env), answer[3] or is_late
        yield "the state of rng", table.generators[env].state, self._generator.bit_generator.state


def _twin(core: Any, generator: np.random.Generator) -> Any:
    """An env with the same functions and constants, and with a state and generator of its own."""
    twin = object.__new__(type(core))
    values = {name: getattr(core._variables, name) for name in core._declared}
    vars(twin).update(vars(core), _variables=Variables(core._declared, **values), render_mode=None)
    twin.np_random = generator
    return twin


def _are_equal(compiled: Any, plain: Any) -> bool:
    if isinstance(compiled, ndarray):
        return compiled.tobytes() == np.asarray(plain).tobytes()
    return bool(compiled == plain)


def _are_close(compiled: Any, plain: Any, env: Any) -> bool:
    if np.asarray(compiled).dtype.kind != "f":
        return False
    # NumPy keeps arrays in float32 where Numba widens them, so sums of those differ by more.
    singles = [name for name, variable in env._declared.items() if variable.dtype == np.float32]
    scale = max([1.0, *(np.nanmax(abs(getattr(env, name)), initial=0) / 10 for name in singles)])
    return np.allclose(compiled, plain, _ROUNDING, _ROUNDING * scale, equal_nan=True)
