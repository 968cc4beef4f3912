"""Trees on disk: two writers, and sizes at recurl's own limits."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import recurl
from recurl.storage import tensors, trees
from tests.runs.helpers import finished, fork


@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_of_two_writers_one_wins(tmp_path, kind):
    def write(number):
        for turn in range(25):
            trees.write(tmp_path / "t.json", {"by": number, "x": torch.tensor([number, turn])})
            tree = trees.read(tmp_path / "t.json")
            assert tree["x"][0] == tree["by"]

    if kind == "threads":
        with ThreadPoolExecutor() as pool:
            list(pool.map(write, range(3)))
    else:
        assert list(map(finished, [fork(write, number) for number in range(3)])) == [0] * 3
    assert len(list(tmp_path.iterdir())) == 2


def test_large_tensors_go_in_pieces_into_an_ordinary_file(tmp_path, monkeypatch):
    monkeypatch.setattr(trees, "_LARGE", 64)
    monkeypatch.setattr(tensors, "_PIECE", 40)
    ring = torch.arange(2 * 9 * 3.0).view(2, 9, 3)
    tree = {"flags": torch.tensor([True]), "ring": ring[:, :7], "one": torch.tensor(2).double()}
    trees.write(tmp_path / "t.json", tree)
    (file,) = tmp_path.glob("*.safetensors")
    torch.testing.assert_close(load_file(file), tree)
    assert file.stat().st_mode == (tmp_path / "t.json").stat().st_mode
    tensors.copy_into(
        (again := torch.zeros(2, 9, 3))[:, :7], trees.read(tmp_path / "t.json")["ring"]
    )
    assert again[:, :7].equal(ring[:, :7])


def test_what_is_written_can_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr(trees, "MAX_JSON_BYTES", 2000)
    tree = {
        "states": [{"state": 2**100 + i} for i in range(200)],
        "keys": {(1, 2): 0, np.int8(3): 0},
    }
    trees.write(tmp_path / "t.json", tree)
    assert trees.read(tmp_path / "t.json") == tree
    for _ in range(trees.MAX_DEPTH):
        tree = {"deeper": tree}
    with pytest.raises(recurl.RecurlError, match="nested deeper"):
        trees.write(tmp_path / "t.json", tree)
    assert "states" in trees.read(tmp_path / "t.json")


def test_a_tree_comes_back_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setattr(trees, "_LARGE", 64)  # the path that replay takes
    shared = torch.arange(100.0)
    plain = {"$tensor": (1, [2**100]), 3: None, "text": "é\n", "edge": [math.inf, -math.inf]}
    tensors = {"whole": shared, "again": shared, "view": shared[::7], "none": torch.zeros(0, 2)}
    trees.write(tmp_path / "t.json", {"plain": plain, "tensors": tensors, "array": np.eye(2)})
    json.loads((tmp_path / "t.json").read_text(), parse_constant=pytest.fail)
    back = trees.read(tmp_path / "t.json")
    assert back["plain"] == plain
    torch.testing.assert_close(back["tensors"], tensors)
    np.testing.assert_array_equal(back["array"], np.eye(2), strict=True)
