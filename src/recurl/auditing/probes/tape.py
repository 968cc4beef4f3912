"""The envs' answers, in order. A replay of the program gets these, and never touches a real env."""

import contextlib
import io
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from recurl.auditing.probes.patches import stored
from recurl.auditing.trace import Answer, Trace

LARGEST = 256 * 2**20
LARGEST_ATTRIBUTE = 4096
Call = tuple[str, str]
Player = Callable[[Call], tuple[Any, "Attributes"]]
Attributes = dict[tuple[int, str], Any]
"""By the depth of a wrapper, and a name."""


class Tape:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._answers: list[Answer] = []
        self._envs: set[str] = set()
        self._size = 0
        self._watched: dict[int, _Watched] = {}
        self._player: Player | None = None
        self.problem = ""
        """Why the recording ended early, if it did."""

    def __len__(self) -> int:
        return len(self._answers)

    def record(
        self, env: object, method: str, result: Any, since: int, is_step: bool = False
    ) -> Answer | None:
        """Adds an answer in place of those from position `since` on, which it was made from."""
        if self.problem or not self._trace.recording:
            return None
        name = type(env).__qualname__
        try:
            answer = Answer(
                (name, method), _pickled((result, self._watch(env).changes())), not is_step
            )
        except Exception as error:
            if is_step or name in self._envs:
                self.problem = f"what {name}.{method} returns cannot be pickled ({error})"
            return None
        if is_step:
            self._envs.add(name)
        else:
            answer.inner = self._answers[since:]
        self._answers[since:] = [answer]
        self._size += len(answer.pickled)
        if self._size > LARGEST:
            self.problem = f"the envs' answers took more than {LARGEST >> 20} MB"
        return answer

    def since(self, position: int) -> list[Answer]:
        return list(self._of_envs(self._answers[position:]))

    def _of_envs(self, answers: list[Answer]) -> Iterator[Answer]:
        for answer in answers:
            yield from [answer] if answer.call[0] in self._envs else self._of_envs(answer.inner)

    @property
    def is_playing(self) -> bool:
        return self._player is not None

    def play_back(self, calls: set[Call], player: Player) -> None:
        """From now on `player` answers `calls`, and every other call of the same classes."""
        self._envs |= {name for name, _ in calls}
        self._player = player

    def play(self, env: object, method: str, run: Callable[[], Any] | None) -> Any:
        assert self._player is not None
        name = type(env).__qualname__
        if run is not None and name not in self._envs:
            return run()
        result, attributes = self._player((name, method))
        self._watch(env).restore(attributes)
        return result

    def _watch(self, env: object) -> "_Watched":
        if id(env) not in self._watched:
            self._watched[id(env)] = _Watched(env)
        return self._watched[id(env)]


def layers(env: object) -> Iterator[object]:
    """An env, and those inside it if it is a wrapper."""
    seen: set[int] = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        inner = (stored(env, name) for name in ("env", "venv", "_env"))
        env = next((found for found in inner if found is not None), None)


class _Watched:
    """The plain attributes of an env and its wrappers. The program may read them at any time."""

    def __init__(self, env: object) -> None:
        self._env = env  # kept alive, so that its id is not used twice
        self._layers: list[dict[str, Any]] = []
        self._before: Attributes = {}
        for layer in [] if isinstance(env, Connection) else layers(env):
            with contextlib.suppress(AttributeError):
                self._layers.append(object.__getattribute__(layer, "__dict__"))

    def changes(self) -> Attributes:
        changed = {}
        for depth, attributes in enumerate(self._layers):
            for name, value in attributes.items():
                now = _contents(value)
                if now is not None and self._before.get((depth, name)) != now:
                    self._before[depth, name], changed[depth, name] = now, value
        return changed

    def restore(self, changed: Attributes) -> None:
        for (depth, name), value in changed.items():
            self._layers[depth][name] = value


def _contents(value: Any) -> Any:
    """Something that compares equal as long as a small and plain value stays the same."""
    kind = type(value)
    if kind in (int, float, bool, str):
        return value
    if issubclass(kind, np.generic):
        return value.tobytes()
    if kind is torch.Tensor and value.dtype != torch.bfloat16 and value.layout == torch.strided:
        return _contents(value.numpy(force=True)) if value.numel() <= LARGEST_ATTRIBUTE else None
    if kind is np.ndarray and value.size <= LARGEST_ATTRIBUTE and not value.dtype.hasobject:
        return value.tobytes()
    if kind in (list, tuple, deque) and len(value) <= 128:
        items = [_contents(item) for item in value]
        return None if any(item is None for item in items) else items
    return None


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """PyTorch's own way is slow, and keeps all of a view's storage."""
        if type(value) is torch.Tensor and value.is_cpu and value.dtype != torch.bfloat16:
            return torch.from_numpy, (value.numpy(force=True).copy(),)
        return NotImplemented


def _pickled(result: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(result)
    return file.getvalue()
