"""The envs' answers, in order. A replay of the program gets these, and never touches a real env."""

import io
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch

from recurl.auditing.trace import Answer, Trace

LARGEST = 256 * 2**20
Call = tuple[str, str]


class Tape:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._answers: list[Answer] = []
        self._envs: set[str] = set()
        self._size = 0
        self._player: Callable[[Call], Any] | None = None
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
            answer = Answer((name, method), _pickled(result))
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

    def play_back(self, calls: set[Call], player: Callable[[Call], Any]) -> None:
        """From now on `player` answers `calls`, and every other call of the same classes."""
        self._envs |= {name for name, _ in calls}
        self._player = player

    def play(self, env: object, method: str, run: Callable[[], Any] | None) -> Any:
        assert self._player is not None
        name = type(env).__qualname__
        return self._player((name, method)) if run is None or name in self._envs else run()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """PyTorch's own way is slow, and keeps all of a view's storage."""
        if type(value) is torch.Tensor and value.is_cpu and value.dtype != torch.bfloat16:
            return torch.from_numpy, (value.numpy(force=True).copy(),)
        return NotImplemented


def _pickled(result: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(result)
    return file.getvalue()
