"""Takes some of the compiled steps again in Python, so that no difference of the forms lasts.

The compiler guards against the differences that are known. This is for the rest.
"""

import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy import ndarray

from recurl.envs.compiled.env import CompiledEnv, Variables, place
from recurl.envs.compiled.table import Snapshot, Table
from recurl.envs.spaces import Spaces
from recurl.errors import RecurlError

AT_FIRST = 512
"""Steps that are replayed at the start."""
ONE_IN = 4096
"""After those, one step in this many is, in runs of up to a rollout's length."""

_ENVS_AT_ONCE, _LONGEST_RUN = 4, 1024
_ROUNDING = 1e-4


class Replay:
    """Call `begin` before the envs take up to `length` steps, and `check` if all went well."""

    def __init__(self, table: Table, spaces: Spaces) -> None:
        self._table, self._spaces = table, spaces
        self._owed, self._next = float(AT_FIRST), 0
        self._starts: dict[int, Snapshot] = {}
        self._actions = np.empty(0)
        table.clear("past_actions")

    def begin(self, length: int) -> None:
        table, size = self._table, len(self._table.cores)
        self._end()
        self._owed += length * size / ONE_IN
        if self._owed < 1:
            return
        length = min(length, _LONGEST_RUN)
        count = min(size, _ENVS_AT_ONCE, 1 + int(self._owed) // length)
        envs, self._next = (self._next + np.arange(count)) % size, self._next + count
        like = table.native.actions
        self._actions = np.zeros((count, length, *like.shape[1:]), like.dtype)
        table.point("past_actions", self._actions.reshape(count, -1), envs)
        self._starts = {env: table.snapshot(env) for env in envs.tolist()}

    def check(self, step: Callable[[int], object]) -> None:
        """`step(env)` steps that env in machine code. The envs end where they stand now."""
        table = self._table
        for (env, start), actions in zip(self._starts.items(), self._actions, strict=True):
            end, actions = table.snapshot(env), actions[: table["steps"][env]].copy()
            twin = _twin(table.cores[env])
            try:
                table.restore(env, start)
                for action in actions:
                    self._compare(env, twin, action, step)
            finally:
                table.restore(env, end)
            self._owed -= len(actions)
        self._end()

    def _end(self) -> None:
        if self._starts:
            self._table.clear("past_actions")
        self._starts, self._actions = {}, np.empty(0)

    def _compare(self, env: int, twin: Any, action: ndarray, step: Callable[[int], object]) -> None:
        """Both forms take one step from the compiled one's state, so rounding does not add up."""
        table, resets = self._table, bool(self._table["ended"][env])
        for name in table.state_names:
            setattr(twin, name, getattr(table.cores[env], name))
        twin.np_random.bit_generator.state = table.generators[env].state
        table.native.actions[env] = action
        step(env)
        function = twin._functions[not resets]
        try:
            with np.errstate(all="ignore"):
                answer = CompiledEnv.reset(twin) if resets else CompiledEnv.step(twin, action)
        except Exception as error:
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            file = function.__code__.co_filename
            frame = [frames[-1], *(f for f in frames if f.f_code.co_filename == file)][-1]
            raise RecurlError(
                f"Env {env} failed in its Python form with {type(error).__name__}: {error}\n"
                f"{place(frame.f_code, frame.f_lineno)}"
            ) from error
        for name, compiled, plain in self._pairs(env, twin, answer):
            if not _are_close(compiled, plain, twin):
                raise RecurlError(
                    f"Env {env} differs from its Python form: {name} is {compiled!s:.200} compiled "
                    f"and {plain!s:.200} in Python{'' if resets else f', for action {action}'}.\n"
                    f"{place(function.__code__)}\n"
                    "Arithmetic on whole arrays of small integers can do that: keep them in "
                    "int64. To run it uncompiled, wrap it: gymnasium.Wrapper(env)."
                )

    def _pairs(self, env: int, twin: Any, answer: Any) -> Iterator[tuple[str, Any, Any]]:
        table, native = self._table, self._table.native
        for name in table.state_names:
            yield f"env.{name}", getattr(table.cores[env], name), getattr(twin, name)
        for leaf in self._spaces.leaves:
            yield "obs", native.observations[leaf.name][env], leaf.pick(answer[0])
        if len(answer) > 2:
            is_late = table["elapsed"][env] >= table["limit"][env]
            yield "the reward", native.reward[env], answer[1]
            yield "terminated", native.terminated[env], answer[2]
            yield "truncated", native.truncated[env], answer[3] or is_late
        states = table.generators[env].state, twin.np_random.bit_generator.state
        yield "the state of rng", *(str(state["state"]) for state in states)


def _twin(core: Any) -> Any:
    """An env with the same functions and constants, and with a state and generator of its own."""
    twin = object.__new__(type(core))
    values = {name: getattr(core, name) for name in core._declared}
    vars(twin).update(vars(core), _variables=Variables(core._declared, **values), render_mode=None)
    twin.np_random = np.random.Generator(type(core.np_random.bit_generator)(0))
    return twin


def _are_close(compiled: Any, plain: Any, env: Any) -> bool:
    if np.array_equal(compiled, plain):
        return True
    if np.asarray(compiled).dtype.kind != "f":
        return False
    # NumPy keeps arrays in float32 where Numba widens them, so sums of those differ by more.
    singles = [name for name, variable in env._declared.items() if variable.dtype == np.float32]
    scale = max([1.0, *(np.nanmax(abs(getattr(env, name)), initial=0) / 10 for name in singles)])
    return np.allclose(compiled, plain, _ROUNDING, _ROUNDING * scale, equal_nan=True)
