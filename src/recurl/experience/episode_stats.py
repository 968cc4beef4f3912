"""Episodes' returns and lengths, and the means of what envs report."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from recurl.envs.infos import ENV_RETURN, LOGGED, SUCCESS
from recurl.envs.vector.base import Step
from recurl.experience.boundaries import Boundaries
from recurl.experience.buffer import stacked
from recurl.experience.source import Episode, Totals, summed

logger = logging.getLogger("recurl")


class Outcomes(NamedTuple):
    """Of T steps, by env and not by agent: each is [T, envs]."""

    reward: ndarray
    played: ndarray  # the step was no reset
    done: ndarray
    report: ndarray | None  # [T, envs, ...], see `infos.report`


def outcome_of(step: Step, flags: Boundaries) -> Outcomes:
    """Of one step, [envs]."""
    if step.by_env is not None:
        return outcome_by_env(step.by_env)
    return Outcomes(step.reward, flags.valid, flags.done, step.report)


def outcome_by_env(step: Step) -> Outcomes:
    played = ~step.absent  # type: ignore[operator]
    return Outcomes(step.reward, played, (step.terminated | step.truncated) & played, step.report)


def over_time(steps: Sequence[Outcomes]) -> Outcomes:
    """Single steps as [T, envs], on the host."""
    *parts, reports = zip(*steps, strict=True)
    reward, played, done = map(_on_host, parts)
    return Outcomes(np.where(played, reward, 0), played, done, reports_over_time(reports))


def reports_over_time(reports: Sequence[ndarray | None]) -> ndarray | None:
    if not (given := [t for t, report in enumerate(reports) if report is not None]):
        return None
    values = _on_host([reports[t] for t in given])
    whole = np.full((len(reports), *values.shape[1:]), np.nan)
    whole[given] = values
    return whole


def _on_host(rows: Any) -> ndarray:
    return np.array(rows) if isinstance(rows[0], ndarray) else stacked(rows).numpy(force=True)


class EpisodeStats:
    """Sums over each env's running episode, and over all steps for the keys of `log_info`."""

    def __init__(self, envs: int, keys: tuple[str, ...], agents: tuple[str, ...] = ()) -> None:
        self._agents = agents
        self._keys, self._unseen, self._has_ended = keys, set(keys), False
        # The return, the length, each key's sum, and each key's count.
        self._running = np.zeros((2 + 2 * len(keys), envs))
        self._is_partial = np.zeros(envs, bool)
        self._episodes: list[Episode] = []
        self._totals: Totals = {}

    @property
    def returns(self) -> ndarray:
        """[envs], of the running episodes so far. They may be written to, as may the `lengths`."""
        return self._running[0]

    @property
    def lengths(self) -> ndarray:
        return self._running[1]

    def restart(self, under_way: ndarray | None) -> None:
        """Episodes that are `under_way` will be passed over: a part of a return is no return."""
        self._running[:], self._is_partial[:] = 0, False if under_way is None else under_way

    def add(self, outcomes: Outcomes) -> list[Episode]:
        """Returns the episodes that these steps end, in the order of time."""
        reward, played, done, report = outcomes
        terms = [reward, played]
        if report is not None and self._keys and report.shape[2] > LOGGED:
            values = np.moveaxis(report[..., LOGGED : LOGGED + len(self._keys)], 2, 0)
            counts = played & ~np.isnan(values)
            terms += [*(values := np.where(counts, values, 0)), *counts]
            self.add_totals(self._named(np.r_[values.sum((1, 2)), counts.sum((1, 2))].tolist()))
        t, env = done.nonzero()
        if len(done) == 1 and not len(t):
            for running, term in zip(self._running, terms, strict=False):
                running += term[0]
            return []

        # Each step goes into its episode's bin, in order: as exact as adding them one by one.
        size, bins = done.shape[1], np.zeros((len(done) + 2, done.shape[1]), np.intp)
        np.cumsum(done, 0, out=bins[2:])  # row 0 is the running sum's, and the last the next one's
        bins *= size
        bins += np.arange(size)
        flat, sums = bins[:-1].ravel(), np.zeros((len(self._running), bins[-1].max() + 1))
        for row, term in enumerate(terms):
            weights = np.concatenate([self._running[row], term.ravel()])
            sums[row] = np.bincount(flat, weights, sums.shape[1])
        self._running, own = sums[:, bins[-1]], bins[t + 1, env]
        if self._is_partial.any():
            is_whole = ~self._is_partial[env] | (own >= size)
            t, env, own = t[is_whole], env[is_whole], own[is_whole]
            self._is_partial &= bins[-1] < size
        episodes = self._listed(env, sums[:, own], report, t)
        self._episodes += episodes
        self._has_ended |= bool(episodes)
        return episodes

    def add_totals(self, totals: Totals) -> None:
        self._totals = summed([self._totals, totals])

    def take_episodes(self) -> list[Episode]:
        episodes, self._episodes = self._episodes, []
        return episodes

    def take_info(self) -> Totals:
        totals, self._totals = self._totals, {}
        self._unseen -= {key for key, (_, steps) in totals.items() if steps}
        while self._unseen and self._has_ended:  # some keys come only with an episode's last step
            logger.warning("log_info has %r, but no step's info has had it.", self._unseen.pop())
        return totals

    def _listed(
        self, env: ndarray, sums: ndarray, report: ndarray | None, t: ndarray
    ) -> list[Episode]:
        fields = [env.tolist(), sums[0].tolist(), sums[1].astype(int).tolist()]
        if report is None:
            return list(map(Episode, *fields, [None] * len(env)))
        for column, kind in (SUCCESS, bool), (ENV_RETURN, float):
            fields.append([kind(x) if x == x else None for x in report[t, env, column].tolist()])
        has_keys = self._keys and report.shape[2] > LOGGED
        fields.append(
            list(map(self._named, sums[2:].T.tolist())) if has_keys else [None] * len(env)
        )
        if report.shape[2] > LOGGED + len(self._keys):
            rows = report[t, env, LOGGED + len(self._keys) :].tolist()
            fields.append(
                [{k: x for k, x in zip(self._agents, row, strict=True) if x == x} for row in rows]
            )
        return list(map(Episode, *fields))

    def _named(self, sums: list[float]) -> Totals:
        counts = map(int, sums[len(self._keys) :])
        return dict(zip(self._keys, zip(sums, counts, strict=False), strict=True))
