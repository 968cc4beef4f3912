"""The rules on state, on traces that are written out here. The core adds its input to its state."""

import numpy as np
import pytest

from recurl.auditing import Report
from recurl.auditing.checks.memory import check_memory
from recurl.auditing.labelling.table import StateTable
from recurl.auditing.sites import Site
from recurl.auditing.trace import Backward, Call, EnvReset, EnvStep, Network, Reading, Trace

LINE = Site("train.py", 1)
LENGTH, ZERO = 4, np.zeros(3, np.float32)


class Program:
    """Plays three episodes. `seen[e]` has episode e's observations, the final one included."""

    def __init__(self, before_step=lambda t, state: state if t else ZERO, warm_up=0):
        self.trace = Trace(whole_run=True, updates=1)
        self.network = Network("Sum", [slice(0, 3)], set())
        self.seen = np.random.default_rng(0).normal(size=(3, LENGTH + 1, 3)).astype(np.float32)
        state = ZERO
        for episode, rows in enumerate(self.seen):
            self.trace.add(EnvReset(0, rows[0], None, LINE))
            for t in range(LENGTH):
                if episode or t >= warm_up:
                    state = self.call(rows[t : t + 1], before_step(t, state)).end[0]
                done = np.array([t == LENGTH - 1])
                ending = ["terminated" if done[0] else None]
                rest = None, rows[None, t + 1], False, "none", None, (), LINE
                self.trace.add(EnvStep(0, done, ending, np.ones(1), *rest))
                self.trace.ticks += 1

    def call(self, rows, start):
        end, resets = start + rows.sum(0), np.zeros((len(rows), 1), bool)
        arrays = rows[:, None], np.array([len(rows)]), start[None], end[None], resets
        self.trace.add(call := Call(self.network, (LINE,), *arrays, self.trace.ticks, 0))
        return call

    def codes(self, rows, start=ZERO, flows=True, read=slice(None)):
        """The findings if a loss reads these rows."""
        direct = np.zeros((len(rows), 1), bool)
        direct[read] = True
        reading = Reading(direct, np.full(direct.shape, flows))
        self.trace.add(Backward(LINE, {self.call(np.array(rows), start): reading}))
        check_memory(self.trace, StateTable(self.trace, 1), report := Report(updates=1))
        return {found.code for found in report.findings} | set(report.unchecked)


@pytest.mark.parametrize(
    ("batch", "codes"),
    [
        (lambda e: dict(rows=e[1, :4]), set()),
        (lambda e: dict(rows=e[1, 2:4], start=e[1, :2].sum(0)), set()),
        (lambda e: dict(rows=[*e[1, :4], ZERO, ZERO], read=slice(4)), set()),
        (lambda e: dict(rows=e[1, 1:4]), {"zero-start"}),
        (lambda e: dict(rows=e[1, :4], flows=False), {"no-bptt"}),
        (lambda e: dict(rows=e[1, [0, 2, 1, 3]]), {"scrambled-sequences"}),
        (lambda e: dict(rows=[*e[0, :4], *e[1, :2]]), {"episode-leak"}),
        (lambda e: dict(rows=[*e[0], *e[1, 1:3]]), {"episode-leak"}),
        (lambda e: dict(rows=e[1, :4], start=e[0, :4].sum(0)), {"episode-leak"}),
        (lambda e: dict(rows=e[1, 2:4], start=e[1, :3].sum(0)), {"wrong-start-state"}),
        (lambda e: dict(rows=[*e[1, :4], ZERO, ZERO]), {"padding-in-loss"}),
    ],
)
def test_a_learner_s_sequence(batch, codes):
    program = Program()
    assert program.codes(**batch(program.seen)) == codes


@pytest.mark.parametrize(
    ("before_step", "code"),
    [
        (lambda t, state: state, "episode-leak"),
        (lambda t, state: state if t % 2 else ZERO, "state-dropped"),
    ],
)
def test_an_actor_s_state(before_step, code):
    program = Program(before_step)
    assert program.codes(program.seen[0, :2]) == {code}


def test_a_learner_may_start_from_zeros_where_the_actor_took_over_from_random_actions():
    program = Program(warm_up=2)
    assert program.codes(program.seen[0, 2:4]) == set()


def test_a_cell_that_reads_its_own_output_gives_doubt_and_no_fault():
    program = Program()
    program.network.fed_back = True
    (reason,) = program.codes(program.seen[1, [0, 2, 1, 3]])
    assert "sampled latent" in reason


@pytest.mark.parametrize(
    ("fields", "verdict"),
    [
        ({}, "clean"),
        ({"updates": 0}, "unchecked"),
        ({"unchecked": ["no env"]}, "unchecked"),
        ({"rewards_unchecked": ["no time"]}, "unchecked"),
    ],
)
def test_clean_means_that_everything_was_checked(fields, verdict):
    assert Report(**{"updates": 1} | fields).verdict == verdict
