"""Many compiled envs behind one call."""

import contextlib
import functools
import logging
import zlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from numpy import ndarray

from recurl.envs.compiled.env import CompiledEnv
from recurl.envs.compiled.layout import LINE, Array, Layout, Number, RowVariables, numbers
from recurl.envs.compiled.sources import Sources
from recurl.envs.infos import native_report
from recurl.envs.spaces import Arrays, Spaces
from recurl.envs.vector.base import EnvBatch, Native, Step
from recurl.envs.vector.serial import SerialEnvs
from recurl.errors import RecurlError
from recurl.stateful import CannotRestore

if TYPE_CHECKING:
    from recurl.envs.compiled.program import Program

logger = logging.getLogger("recurl")

_NO_LIMIT = 2**63 - 1
_HALF = 2**64


def can_compile(envs: Sequence[gym.Env], spaces: Spaces, log_info: Sequence[str] = ()) -> bool:
    """Whether `CompiledEnvs` would do all that these envs do."""
    if not isinstance(envs[0].unwrapped, CompiledEnv):
        return False
    if obstacle := "log_info reads its info" if log_info else _obstacle(envs, spaces):
        logger.info("The env runs in Python, not compiled: %s.", obstacle)
    return obstacle is None


class CompiledEnvs(EnvBatch):
    """Steps envs as `SerialEnvs` would, in machine code. Each has a row in one table of words.

    The envs' attributes become views of their rows, so they can still be read, set and rendered.
    """

    is_compiled = True
    autoreset_mode = AutoresetMode.NEXT_STEP  # as a vector env tells it, for the audit

    def __init__(self, envs: Sequence[gym.Env], spaces: Spaces, use_masks: bool) -> None:
        self.envs, self.size, self._spaces, self._use_masks = envs, len(envs), spaces, use_masks
        self._cores: list[Any] = [env.unwrapped for env in envs]
        self._layout = Layout(self._cores[0]._declared, spaces, use_masks)
        self._table = np.zeros((self.size, self._layout.words), np.int64)
        self._column("limit")[:] = [_time_limit(env) for env in envs]
        self._column("first_success")[:] = [core._first_success for core in self._cores]
        self._column("own_success")[:] = -1
        for core, words in zip(self._cores, self._table, strict=True):
            core._variables = RowVariables(words, self._layout.variables, core._variables)
        for layer in (layer for env in envs for layer in _layers(env)):
            if isinstance(layer, OrderEnforcing):  # which sees no reset, and would refuse `render`
                layer._has_reset = True

        row, leaves = self._layout.row, self._layout.leaves
        observations = {name: self._rows(part) for name, part in leaves.items()}
        if row["action_mask"].shape != (0,):
            observations["action_mask"] = self._rows(row["action_mask"])
        actions = self._rows(row["given_action"]).reshape(self.size, *spaces.action.shape or ())
        answers = (self._rows(row[name])[:, 0] for name in Native._fields[4:8])
        self._native = Native(0, self._table.ctypes.data, actions, observations, *answers)
        self._wide_actions = self._rows(row["wide_action"])  # kept alive for the kernel
        self._adopt_generators()
        self._compile()

    def reset(self, seed: int) -> Arrays:
        for index, core in enumerate(self._cores):
            gym.Env.reset(core, seed=seed + index)
        self._adopt_generators()
        self._column("ended")[:] = True
        return self.step(self._native.actions).observations

    def step(self, actions: ndarray, waiting: ndarray | None = None) -> Step:
        native = self._current()
        native.actions[...] = actions
        if waiting is not None:
            self._column("waiting")[:] = waiting
        try:
            if self._program.call(native.data, 0, self.size):
                self.explain_failure()
        finally:
            if waiting is not None:
                self._column("waiting")[:] = False
        return Step(
            {name: array.copy() for name, array in native.observations.items()},
            native.reward.copy(),
            native.terminated.copy(),
            native.truncated.copy(),
            native_report(native.success),
        )

    def close(self) -> None:
        for env in self.envs:
            env.close()

    @contextlib.contextmanager
    def native(self, length: int) -> Iterator[Native]:
        yield self._current()
        if self._column("failure").any():
            self.explain_failure()

    def _current(self) -> Native:
        if self._sources.have_changed():
            self._compile()
        return self._native

    def explain_failure(self) -> NoReturn:
        """Raises what made `entry` return other than 0."""
        failures = self._column("failure")
        index = int(failures.nonzero()[0][0])
        line = numbers(self._table, self._layout.row["env"][LINE])[index]
        explanation = self._program.explain(int(failures[index]), int(line))
        failures[:] = 0
        raise RecurlError(f"Env {index} failed with {explanation}")

    def state_dict(self) -> dict[str, Any]:
        generators = [_to_words(generator.state) for generator in self._generators]
        return {
            "definition": self._definition(),
            "state": {name: self._stacked(name).view(np.uint8) for name in self._state_names()},
            "generators": np.array(generators, np.uint64).view(np.int64),
            "elapsed": self._column("elapsed").copy(),
            "ended": self._column("ended").copy(),
        }

    def load_state_dict(self, saved: dict[str, Any], inputs: Arrays, returns: ndarray) -> None:
        """Puts the envs where `state_dict` found them."""
        if "actions" in saved:  # a journal, of the same envs stepped in Python
            serial = SerialEnvs(self.envs, self._spaces, self._use_masks)
            serial.load_state_dict(saved, inputs, returns)
            elapsed = len(saved["actions"]) - saved["begins"]
        elif saved["definition"] == self._definition():
            elapsed = saved["elapsed"]
            for name in self._state_names():
                like = self._stacked(name)
                values = saved["state"][name].view(like.dtype).reshape(like.shape)
                for core, value in zip(self._cores, values, strict=True):
                    setattr(core, name, value)
            for core, words in zip(self._cores, saved["generators"].view(np.uint64), strict=True):
                core.np_random.bit_generator.state = _from_words(*words.tolist())
        else:
            raise CannotRestore("their variables or time limits have changed")
        self._adopt_generators()
        self._column("elapsed")[:], self._column("ended")[:] = elapsed, saved["ended"]
        for name, array in self._native.observations.items():
            array[...] = inputs[name]

    def __getstate__(self) -> tuple[Any, ...]:
        progress = {name: self._column(name) for name in ("elapsed", "ended")}
        return (self.envs, self._spaces, self._use_masks), progress, self._native

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        arguments, progress, old = state
        CompiledEnvs.__init__(self, *arguments)
        for name, values in progress.items():
            self._column(name)[:] = values
        for name, array in self._native.observations.items():
            array[...] = old.observations[name]
        for array, values in zip(self._native[4:8], old[4:8], strict=True):
            array[...] = values

    def _compile(self) -> None:
        from recurl.envs.compiled.program import program_for

        sources = Sources(*self._cores[0]._functions)
        self._program: Program = program_for(sources, self._layout)
        self._sources, self._native = sources, self._native._replace(entry=self._program.address)

    def _column(self, name: str) -> ndarray:
        return numbers(self._table, self._layout.row[name])

    def _rows(self, part: Array) -> ndarray:
        """A new array [B, *part.shape]; each env gets the address of its own row."""
        array = np.zeros((self.size, *(n or 0 for n in part.shape)), part.dtype)
        self._table[:, part.word] = array.ctypes.data + array.strides[0] * np.arange(self.size)
        return array

    def _adopt_generators(self) -> None:
        self._generators = [core.np_random.bit_generator for core in self._cores]  # kept alive
        addresses = [generator.ctypes.bit_generator.value for generator in self._generators]
        self._table[:, self._layout.row["rng"].word] = addresses

    def _state_names(self) -> list[str]:
        return [name for name, part in self._layout.variables.items() if part.is_writable]

    def _stacked(self, name: str) -> ndarray:
        part = self._layout.variables[name]
        if isinstance(part, Number):
            return numbers(self._table, part).astype(part.dtype)
        return np.stack([getattr(core, name) for core in self._cores])

    def _definition(self) -> int:
        """A checksum of what the state means: the variables, their constants, the time limits."""
        declared = self._cores[0]._declared
        types = [(name, v.dtype.str, v.shape, v.is_state) for name, v in sorted(declared.items())]
        parts = [repr(types).encode(), self._column("limit").tobytes()]
        for name in sorted(set(declared) - set(self._state_names())):
            if isinstance(self._layout.variables[name], Number):
                parts.append(self._stacked(name).tobytes())
            else:  # envs often share one table
                tables = [getattr(core, name) for core in self._cores]
                sums = {key: zlib.crc32(t) for key, t in {id(t): t for t in tables}.items()}
                parts.append(repr([sums[id(table)] for table in tables]).encode())
        return zlib.crc32(b"".join(parts))


def _obstacle(envs: Sequence[gym.Env], spaces: Spaces) -> str | None:
    cores: list[Any] = [env.unwrapped for env in envs]
    for layer in (layer for env in envs for layer in _layers(env)):
        name = type(layer).__name__
        if isinstance(layer, gym.Wrapper):
            if type(layer) not in (TimeLimit, OrderEnforcing, PassiveEnvChecker):
                return f"it is wrapped in {name}"
        elif any(getattr(type(layer), m) is not getattr(CompiledEnv, m) for m in ("step", "reset")):
            return f"{name} has a step or reset method of its own"
        elif layer.render_mode == "human" or hasattr(layer, "action_masks"):
            return "it draws each step, or has action_masks"
        if not vars(layer).keys().isdisjoint(("step", "reset", "action_masks")):
            return f"a method of {name} has been replaced"
    definitions = {(core._functions, tuple(core._declared.items())) for core in cores}
    if len({(Sources(*functions).digest, types) for functions, types in definitions}) > 1:
        return "its copies differ in their functions or variables"
    mask = cores[0]._declared.get("action_mask")
    if not spaces.is_plain or (mask and mask.dtype.kind == "f"):
        return "its action is a Dict, a Tuple or an integer Box, or its mask holds floats"
    parts: list[Any] = [*spaces.leaves, spaces.action, *cores[0]._declared.values()]
    if any(part.dtype in (np.float16, np.longdouble) for part in parts):
        return "Numba has no float16 or longdouble"
    return None if _has_numba() else "Numba is missing, or turned off"


def _layers(env: Any) -> list[Any]:
    return [env, *_layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def _time_limit(env: gym.Env) -> int:
    limits = [layer._max_episode_steps for layer in _layers(env) if isinstance(layer, TimeLimit)]
    return min([_NO_LIMIT, *limits])


@functools.cache
def _has_numba() -> bool:
    try:
        import numba
    except (ImportError, OSError):
        return False
    return not numba.config.DISABLE_JIT


def _to_words(state: Any) -> list[int]:
    """The state of a PCG64, which is what Gymnasium seeds, as six unsigned words."""
    halves = [half for key in ("state", "inc") for half in divmod(state["state"][key], _HALF)]
    return [*halves, state["has_uint32"], state["uinteger"]]


def _from_words(*words: int) -> dict[str, Any]:
    inner = {"state": words[0] * _HALF + words[1], "inc": words[2] * _HALF + words[3]}
    return {"bit_generator": "PCG64", "state": inner, "has_uint32": words[4], "uinteger": words[5]}
