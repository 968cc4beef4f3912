"""Users' values, such as an env's arguments, in files."""

import datetime
from pathlib import Path

import numpy as np
import pytest
import torch

from recurl.storage import trees, values


def through_a_file(value, path):
    trees.write(path / "value.json", {"value": values.freeze(value)})
    return values.thaw(trees.read(path / "value.json")["value"])


@pytest.mark.parametrize(
    "value",
    [
        np.float32(0.1),
        np.arange(6, dtype=">u2").reshape(2, 3).T,
        np.array(["a", "é"]),
        np.array(["2024-01-02"], "datetime64[D]"),
        np.zeros((0, 2), [("price", "f4"), ("day", "i8")]),
        np.array([[None, "x", 1.5]], object),
        {(1, 2): [np.int64(3), {4, 5}], "$tensor": (b"\0", range(2, 9), slice(None, 3))},
        [Path("data/x.csv"), datetime.date(2024, 1, 2), datetime.timedelta(hours=1), np.inf],
        torch.eye(2),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_as_it_was(value, tmp_path):
    assert repr(through_a_file(value, tmp_path)) == repr(value)


def test_data_frames_come_back_as_they_were(tmp_path):
    pandas = pytest.importorskip("pandas")
    hours = pandas.date_range("2024-03-31", periods=3, freq="h", tz="Europe/Berlin", name="time")
    columns = {"price": [1.5, np.nan, 3], "zone": ["a", None, "c"], 7: [True, False, True]}
    columns |= {"kind": pandas.Categorical(list("xyx")), "n": pandas.array([1, None, 3], "Int64")}
    frame = pandas.DataFrame(columns, hours)
    for value in frame, frame.reset_index()[1:], frame.set_index(["kind", 7]), frame[[]]:
        pandas.testing.assert_frame_equal(through_a_file(value, tmp_path), value)
    pandas.testing.assert_series_equal(through_a_file(frame["price"], tmp_path), frame["price"])
    assert through_a_file(hours[1], tmp_path) == hours[1]
