"""The tape, unpickled once in the nursery for all of its twins."""

import copy
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from recurl.auditing.trace import Answer
from recurl.auditing.twins import edits
from recurl.auditing.twins.edits import Edit

DONORS = 100


class Playback:
    def __init__(self, answers: list[Answer], rewards: list[Edit]) -> None:
        """`rewards` has an edit for each step, which all twins share."""
        self.calls = [answer.call for answer in answers]
        self._answers, self._rewards = answers, rewards
        self._results: list[Any] = []
        self._donors: dict[str, list[Any]] = {}

    def prepare(self) -> None:
        with torch._C.DisableTorchFunction():
            self._results = [pickle.loads(answer.pickled) for answer in self._answers]
            for edit in self._rewards:
                self._results[edit.answer] = self._edited(edit)
            for i in np.random.default_rng(0).permutation(len(self._rewards)):
                edit = self._rewards[i]
                if len(donors := self._donors.setdefault(self.calls[edit.answer][0], [])) < DONORS:
                    batch = edits.observation_in(self._results[edit.answer])
                    donors.append(copy.deepcopy(edits.take(batch, edit.row)))

    def result(self, number: int, changes: list[Edit]) -> Any:
        with torch._C.DisableTorchFunction():
            for edit in changes:
                self._results[number] = self._edited(edit)
        return self._results[number]

    def _edited(self, edit: Edit) -> Any:
        def donors() -> Iterator[Any]:
            pool, pick = self._donors[self.calls[edit.answer][0]], int(edit.value)
            return (pool[(pick + attempt) % len(pool)] for attempt in range(len(pool)))

        return edits.apply(edit, self._results[edit.answer], donors)
