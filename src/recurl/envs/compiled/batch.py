"""Many compiled envs behind one call."""

import contextlib
import functools
import logging
import zlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from numpy import ndarray
from numpy.random import PCG64

from recurl.envs import layers
from recurl.envs.compiled.env import CompiledEnv
from recurl.envs.compiled.layout import LINE, Number, numbers
from recurl.envs.compiled.replay import Replay
from recurl.envs.compiled.sources import Sources
from recurl.envs.compiled.table import Table
from recurl.envs.infos import native_report
from recurl.envs.leaves import Arrays
from recurl.envs.spaces import Spaces
from recurl.envs.vector.base import EnvBatch, Native, Step
from recurl.envs.vector.serial import SerialEnvs
from recurl.errors import RecurlError
from recurl.stateful import CannotRestore

if TYPE_CHECKING:
    from recurl.envs.compiled.program import Program

logger = logging.getLogger("recurl")

_NO_LIMIT = 2**63 - 1
_HALF = 2**64
_METHODS = ("step", "reset", "action_masks")  # which machine code would bypass


def can_compile(envs: Sequence[gym.Env], spaces: Spaces) -> bool:
    """Whether `CompiledEnvs` would do all that these envs do."""
    if not isinstance(envs[0].unwrapped, CompiledEnv):
        return False
    if obstacle := _obstacle(envs, spaces):
        logger.info("The env runs in Python, not compiled: %s.", obstacle)
    return obstacle is None


class CompiledEnvs(EnvBatch):
    """Steps envs as `SerialEnvs` would, in machine code. Each has a row in one table of words.

    The envs' attributes become views of their rows, so they can still be read, set and rendered.
    """

    is_compiled = True
    autoreset_mode = AutoresetMode.NEXT_STEP  # as a vector env tells it, for the audit

    def __init__(
        self, envs: Sequence[gym.Env], spaces: Spaces, use_masks: bool, log_info: Sequence[str] = ()
    ) -> None:
        self.envs, self.size, self._spaces = envs, len(envs), spaces
        self._use_masks, self._log_info = use_masks, log_info
        self._cores: list[Any] = [env.unwrapped for env in envs]
        self._table = table = Table(self._cores, spaces, use_masks)
        table["limit"][:] = [_time_limit(env) for env in envs]
        for layer in (layer for env in envs for layer in layers.layers(env)):
            if isinstance(layer, OrderEnforcing):  # which sees no reset, and would refuse `render`
                layer._has_reset = True
        numeric = {k: v for k, v in table.layout.variables.items() if isinstance(v, Number)}
        self._logged = {key: numeric[key] for key in log_info if key in numeric}
        words = [part.word for part in self._logged.values()]
        self._logged_words = np.array([words] * self.size, np.int64)
        table.point("logged", self._logged_words)
        self._compile()

    def reset(self, seed: int) -> Arrays:
        for index, core in enumerate(self._cores):
            gym.Env.reset(core, seed=seed + index)
        self._table.adopt_generators()
        self._table["ended"][:] = True
        return self.step(self._table.native.actions).observations

    def step(self, actions: ndarray, waiting: ndarray | None = None) -> Step:
        with self.native(1) as native:
            native.actions[...] = actions
            if waiting is not None:
                self._table["waiting"][:] = waiting
            try:
                self._program.call(native.data, 0, self.size)
            finally:
                if waiting is not None:
                    self._table["waiting"][:] = False
        return Step(
            {name: array.copy() for name, array in native.observations.items()},
            native.reward.copy(),
            native.terminated.copy(),
            native.truncated.copy(),
            native_report(native.success, None if native.info is None else native.info[0]),
        )

    @contextlib.contextmanager
    def native(self, length: int) -> Iterator[Native]:
        if self._sources.have_changed():
            self._compile()
        table, native = self._table, self._native
        if self._log_info:
            past = np.zeros((self.size, length, len(self._logged)), np.int64)
            table.point("past_logged", past.reshape(self.size, -1))
            native = native._replace(info=np.full((length, self.size, len(self._log_info)), np.nan))
        table["steps"][:] = 0
        self._replay.begin(length)
        try:
            with self._program.listening:
                yield native
        finally:
            if np.count_nonzero(table["failure"]):
                raise self._failure() from None
        if native.info is not None:
            self._read_logged(past, native.info)
        self._replay.check()

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def call(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        with self._in_python():
            members = [layers.get_attr(env, name) for env in self.envs]
            return [own(*arguments, **keywords) if callable(own) else own for own in members]

    def get_attr(self, name: str) -> list[Any]:
        with self._in_python():
            return [layers.get_attr(env, name) for env in self.envs]

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        if name in _METHODS:
            raise RecurlError(f"A compiled env keeps its {name}. Make what changes a constant.")
        if name == "np_random" and not all(isinstance(v.bit_generator, PCG64) for v in values):
            raise RecurlError("A compiled env's generator must come from np.random.default_rng.")
        with self._in_python():
            for env, value in zip(self.envs, values, strict=True):
                layers.set_attr(env, name, value)

    def state_dict(self) -> dict[str, Any]:
        table = self._table
        generators = [_to_words(generator.state) for generator in table.generators]
        return {
            "definition": self._definition(),
            "state": {name: table.stacked(name).view(np.uint8) for name in table.state_names},
            "generators": np.array(generators, np.uint64).view(np.int64),
            "elapsed": table["elapsed"].copy(),
            "ended": table["ended"].copy(),
        }

    def load_state_dict(self, saved: dict[str, Any], inputs: Arrays, returns: ndarray) -> None:
        """Puts the envs where `state_dict` found them."""
        table = self._table
        if "actions" in saved:  # an action log, of the same envs stepped in Python
            serial = SerialEnvs(self.envs, self._spaces, self._use_masks)
            serial.load_state_dict(saved, inputs, returns)
            elapsed = len(saved["actions"]) - saved["begins"]
        elif saved["definition"] == self._definition():
            elapsed = saved["elapsed"]
            for name in table.state_names:
                like = table.stacked(name)
                values = saved["state"][name].view(like.dtype).reshape(like.shape)
                for core, value in zip(self._cores, values, strict=True):
                    setattr(core, name, value)
            for core, words in zip(self._cores, saved["generators"].view(np.uint64), strict=True):
                core.np_random.bit_generator.state = _from_words(*words.tolist())
        else:
            raise CannotRestore("their variables or time limits have changed")
        table.adopt_generators()
        table["elapsed"][:], table["ended"][:] = elapsed, saved["ended"]
        for name, array in table.native.observations.items():
            array[...] = inputs[name]

    def __getstate__(self) -> tuple[Any, ...]:
        arguments = self.envs, self._spaces, self._use_masks, self._log_info
        return arguments, self._progress()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        CompiledEnvs.__init__(self, *state[0])
        for array, values in zip(self._progress(), state[1], strict=True):
            array[...] = values

    def _progress(self) -> list[ndarray]:
        return [self._table["elapsed"], self._table["ended"], *self._table.answers()]

    def _compile(self) -> None:
        from recurl.envs.compiled.program import program_for

        sources = Sources(*self._cores[0]._functions)
        self._program: Program = program_for(sources, self._table.layout)
        self._native = self._table.native._replace(entry=self._program.address)
        self._sources, self._replay = sources, Replay(self._table, self._spaces, self._program.call)

    def _failure(self) -> BaseException:
        """What made `entry` return other than 0."""
        table, failures = self._table, self._table["failure"]
        env = int(failures.nonzero()[0][0])
        line = numbers(table.words, table.layout.row["env"][LINE])[env]
        failure, failures[:] = int(failures[env]), 0
        return self._program.error(env, failure, int(line))

    def _read_logged(self, past: ndarray, info: ndarray) -> None:
        """From the words [B, T, logged variables] to the numbers [T, B, keys]."""
        for words, (key, part) in zip(past.T, self._logged.items(), strict=True):
            values = words.view(float) if part.dtype == float else words
            if key == "is_success":
                values = np.where(values < 0, np.nan, values > 0)
            info[..., self._log_info.index(key)] = values

    @contextlib.contextmanager
    def _in_python(self) -> Iterator[None]:
        """The wrappers know how far the episodes are, and what changes in them is taken over."""
        table = self._table
        for env, elapsed in zip(self.envs, table["elapsed"].tolist(), strict=True):
            for layer in _time_limits(env):
                layer._elapsed_steps = elapsed
        try:
            yield
        finally:
            for index, env in enumerate(self.envs):
                table["limit"][index] = _time_limit(env)
                for layer in _time_limits(env):
                    table["elapsed"][index] = layer._elapsed_steps
            table.adopt_generators()

    def _definition(self) -> int:
        """A checksum of what the state means: the variables, their constants, the time limits."""
        table, declared = self._table, self._cores[0]._declared
        types = [(name, v.dtype.str, v.shape, v.is_state) for name, v in sorted(declared.items())]
        parts = [repr(types).encode(), table["limit"].tobytes()]
        for name in sorted(set(declared) - set(table.state_names)):
            if isinstance(table.layout.variables[name], Number):
                parts.append(table.stacked(name).tobytes())
            else:  # envs often share one array
                arrays = [getattr(core, name) for core in self._cores]
                sums = {key: zlib.crc32(a) for key, a in {id(a): a for a in arrays}.items()}
                parts.append(repr([sums[id(array)] for array in arrays]).encode())
        return zlib.crc32(b"".join(parts))


def _obstacle(envs: Sequence[gym.Env], spaces: Spaces) -> str | None:
    cores: list[Any] = [env.unwrapped for env in envs]
    for layer in (layer for env in envs for layer in layers.layers(env)):
        name = type(layer).__name__
        if isinstance(layer, gym.Wrapper):
            if type(layer) not in (TimeLimit, OrderEnforcing, PassiveEnvChecker):
                return f"it is wrapped in {name}"
        elif any(getattr(type(layer), m) is not getattr(CompiledEnv, m) for m in ("step", "reset")):
            return f"{name} has a step or reset method of its own"
        elif layer.render_mode == "human" or hasattr(layer, "action_masks"):
            return "it draws each step, or has action_masks"
        if not vars(layer).keys().isdisjoint(_METHODS):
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


def _time_limits(env: gym.Env) -> list[Any]:
    return [layer for layer in layers.layers(env) if isinstance(layer, TimeLimit)]


def _time_limit(env: gym.Env) -> int:
    return min([_NO_LIMIT, *(layer._max_episode_steps for layer in _time_limits(env))])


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
