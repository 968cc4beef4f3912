"""The oracle is a list for each column."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from recurl.experience.buffer import RolloutBuffer, Row

COLUMNS = 3
ROWS = st.lists(
    st.none() | st.lists(st.booleans(), min_size=COLUMNS, max_size=COLUMNS), max_size=12
)


@given(ROWS, st.sampled_from([None, 1, 2, 5]), st.sampled_from([np.asarray, torch.as_tensor]))
def test_columns_close_up_and_keep_the_state_of_each_piece(presence, stride, kind):
    def row(number):
        values = kind(10 * number + np.arange(COLUMNS))
        return Row({"obs": values}, {"action": values}, *[values] * 6)

    buffer, columns = RolloutBuffer(stride), [[] for _ in range(COLUMNS)]
    for number, present in enumerate([None, *presence]):
        state = {"h": torch.as_tensor(row(number).first)[:, None]}
        buffer.add(row(number), state, present and kind(np.array(present)))
        for column in np.flatnonzero(present or [True] * COLUMNS):
            columns[column].append(10 * number + column)
    rollout = buffer.finish(row(99))

    rows = max(map(len, columns)) + 1
    assert len(rollout.states["h"]) == (-(-(rows - 1) // stride) if stride else 1)
    for column, own in enumerate(columns):
        for field in rollout.inputs["obs"], rollout.extras["action_parameters"], rollout.reward:
            assert field[:, column].tolist() == own + [990 + column] * (rows - len(own))
        assert rollout.padding[:, column].tolist() == [t >= len(own) for t in range(rows)]
        starts = own[::stride] if stride else own[:1]
        assert rollout.states["h"][: len(starts), column, 0].tolist() == starts
