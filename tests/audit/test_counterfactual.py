"""The parts of a replay, by themselves."""

import collections
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

from recurl.auditing.counterfactual.edits import Edit, Reply, apply
from recurl.auditing.counterfactual.pairings import Pairings, Setup
from recurl.auditing.probes.outcomes import leaves
from recurl.auditing.probes.tape import Tape
from recurl.auditing.sites import Site
from recurl.auditing.source import recurrence
from recurl.auditing.trace import Seat, Trace

Step = collections.namedtuple("Step", "obs reward done")
FLAGS = np.zeros(2, bool)


def numbers(tree):
    return np.concatenate([np.ravel(leaf) for leaf in leaves(tree)]).tolist()


def edited(result, seat, donor):
    reply = Reply(result, {}, is_reset=False)
    for edit in (Edit(0, seat, "reward", 7), Edit(0, seat, "observation")):
        reply = apply(edit, reply, lambda: [donor])
    return numbers(reply.result[0]), numbers(reply.result[1])


@pytest.mark.parametrize(
    ("result", "seat", "donor", "expected"),
    [
        ((np.zeros(1), 0.0, False, {}), None, np.ones(1), ([1], [7])),
        (Step(np.zeros((2, 1)), np.zeros(2), FLAGS), Seat(1, 2), np.ones(1), ([0, 1], [0, 7])),
        (
            ({"a": np.zeros(1), "b": np.zeros(2)}, {"a": 0.0, "b": 0.0}, {}, {}, {}),
            Seat(1, 2, "b"),
            np.ones(2),
            ([0, 1, 1], [0, 7]),
        ),
        (  # worlds x agents, with one reward for each world
            (np.zeros((2, 2, 1)), np.zeros(2), FLAGS, {}),
            Seat(2, 4),
            np.ones(1),
            ([0, 0, 1, 0], [0, 7]),
        ),
        (
            ({"image": np.zeros(1), "is_first": False}, 0.0, False, {}),
            None,
            {"image": np.ones(1), "is_first": True},
            ([1, 0], [7]),
        ),
    ],
)
def test_one_row_of_an_answer_is_edited(result, seat, donor, expected):
    assert edited(result, seat, donor) == expected


def test_a_tensordict_is_edited():
    obs = pytest.importorskip("tensordict").TensorDict({"policy": torch.zeros(2, 1)}, [2])
    result = obs, torch.zeros(2), torch.zeros(2), {}
    assert edited(result, Seat(0, 2), {"policy": torch.ones(1)}) == ([1, 0], [7, 0])


def test_a_replay_gets_the_attributes_that_each_call_changed():
    class Wrapper:
        env = None

    outer, tape = Wrapper(), Tape(Trace())
    outer.env = Wrapper()
    for outer.number, outer.env.place in ((1, np.zeros(2)), (2, np.ones(2))):
        tape.record(outer, "step", "result", len(tape), is_step=True)
    tape.play_back(set(), lambda call: pickle.loads(tape.since(0)[0].pickled))
    assert tape.play(outer, "step", None) == "result"
    assert (outer.number, outer.env.place.tolist()) == (1, [0, 0])


@pytest.mark.parametrize("layout", ["time first", "batch first", "packed"])
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_a_replay_runs_each_step_from_a_state_of_zeros(kind, layout):
    core, x = kind(2, 3, num_layers=2, batch_first=layout == "batch first"), torch.randn(4, 5, 2)
    alone = torch.stack([core(row[None])[0][0] for row in x.flatten(0, 1)]).view(4, 5, 3)
    with Pairings(Setup(), is_control=False):
        if layout == "packed":
            output, state = core(pack_sequence([x[:, 0], x[:2, 1]]))
        else:
            output, state = core(x)
    last = {"time first": alone[-1], "batch first": alone[:, -1], "packed": alone[[3, 1], [0, 1]]}
    torch.testing.assert_close((state if kind is nn.GRU else state[0])[-1], last[layout])
    if layout == "packed":
        output, alone = pad_packed_sequence(output)[0][:2], alone[:2, :2]
    torch.testing.assert_close(output, alone)


def test_the_statement_that_sums_returns_is_found_in_the_source(tmp_path):
    (path := tmp_path / "train.py").write_text(
        "for r in rewards:\n"
        "    average = 0.05 * r + 0.95 * average\n"
        "    total[t] = r + gamma * total[t + 1]\n"
        "loss = -(log_probs * total).mean()\n"
    )
    assert recurrence([Site(str(path), 4)]).line == 3
