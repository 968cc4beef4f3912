"""`read_table`, on files as people save them."""

import numpy as np
import pytest
from gymnasium import spaces

import recurl
from recurl.envs.spaces import Spaces
from recurl.experience.offline.dataset import Dataset, Needs

pandas = pytest.importorskip("pandas")

HEADER = "batch,t,temp,door,heater,reward"
ROWS = [
    "7,0,20.5,true,0.25,-1",
    "7,1,1021.5,false,1,-0.5",
    "10,0,30,false,0,2",
    "10,1,31,true,0.5,3",
]
CLEAN = "\n".join([HEADER, *ROWS])
NAMES = dict(
    episode="batch", time="t", observations=["temp", "door"], actions=["heater"], reward="reward"
)


def read(tmp_path, text, encoding="utf-8", **changes):
    (tmp_path / "logs.csv").write_bytes(text.encode(encoding))
    return recurl.read_table(tmp_path / "logs.csv", **NAMES | changes)


def dated(*dates):
    return (
        CLEAN.replace("7,0,", f"7,{dates[0]},")
        .replace("7,1,", f"7,{dates[1]},")
        .replace("10,0,", f"10,{dates[0]},")
        .replace("10,1,", f"10,{dates[1]},")
    )


def assert_as_clean(table):
    assert table.observation_space == spaces.Box(-np.inf, np.inf, (2,))
    assert table.action_space == spaces.Box(0, 1, (1,))
    assert [{name: x.tolist() for name, x in episode.items()} for episode in table] == [
        dict(observations=seen, actions=taken, rewards=paid)
        | dict(terminations=[False, False], truncations=[False, True])
        for seen, taken, paid in [
            ([[20.5, 1], [1021.5, 0]], [[0.25], [1]], [-1, -0.5]),
            ([[30, 0], [31, 1]], [[0], [0.5]], [2, 3]),
        ]
    ]


GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        ("Kessel Süd; 20 °C\n\n" + GERMAN.replace("1021", "1.021"), "cp1252"),
        (CLEAN.replace("1021.5", '"1,021.5"').replace("-", "\u2212"), "utf-8"),
        (CLEAN.upper().replace(",", " , ").replace("\n", "\n\n,,,,,\n"), "utf-8"),
        (CLEAN.replace("true", "Yes").replace("false", "0"), "utf-8"),
        ("\n".join([HEADER, ROWS[3], ROWS[1], HEADER, ROWS[2], ROWS[0]]), "utf-8"),
        (dated("31.01.2024", "01.02.2024"), "utf-8"),
        (dated("12/31/2023 11:59 PM", "01/01/2024 12:00 AM"), "utf-8"),
        (dated("2024-03-31T01:30+01:00", "2024-03-31T01:00Z"), "utf-8"),
        (dated("9:59", "10:00"), "utf-8"),
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, text, encoding):
    assert_as_clean(read(tmp_path, text, encoding))


def test_a_dataframe_and_parquet_read_as_a_file(tmp_path):
    read(tmp_path, CLEAN)
    frame = pandas.read_csv(tmp_path / "logs.csv").iloc[::-1]
    frame["t"] = pandas.to_datetime(frame["t"], unit="s")
    frame.to_parquet(tmp_path / "logs.parquet")
    for source in frame, frame.set_index(["batch", "t"]), tmp_path / "logs.parquet":
        assert_as_clean(recurl.read_table(source, **NAMES))


@pytest.mark.parametrize(
    ("text", "changes", "message"),
    [
        (CLEAN.replace("30,", ","), {}, "row 4, column 'temp': the cell is empty"),
        ("Title\n" + CLEAN.replace("5,3", "5,n/a"), {}, "row 6, column 'reward': the cell is e"),
        (CLEAN.replace("0.25", ""), {}, "row 2, column 'heater': the cell is empty"),
        (CLEAN.replace("7,1,", "7,0,"), {}, "row 3, column 't': .* this time in row 2 too"),
        (CLEAN + "\n10,4,1,true,0,0", {}, "row 6, column 't': steps are missing since row 5"),
        (dated("01/02/2024", "02/01/2024"), {}, "column 't': day and month"),
        (CLEAN.replace("20.5", "20,5"), {}, "row 2 has more cells"),
        (GERMAN.replace("20,5", "20.5"), {}, "row 3, column 'temp': .* another decimal mark"),
        ("batch;t;temp;door;heater;reward\n1;0;1,234;0;1;0", {}, "row 2, .* decimals or thousands"),
        (CLEAN.replace("true", "2.5 bar").replace("false", "3 bar"), {}, "'2.5 bar' is not a n"),
        (CLEAN, {"action_space": "0:0.5"}, "row 3, column 'heater': 1 is outside"),
        (CLEAN, {"ends": "door"}, "row 2, column 'door': the episode ends"),
        (CLEAN, {"ends": "temp"}, "row 2, column 'temp': '20.5' is neither"),
        (CLEAN, {"reward": "rewrd"}, "Did you mean 'reward'"),
        (CLEAN, {"observations": ["temp", "heater"]}, "not known before the action"),
        (HEADER, {}, "no row of data"),
    ],
)
def test_what_is_missing_or_ambiguous_is_named(tmp_path, text, changes, message):
    with pytest.raises(recurl.RecurlError, match=message):
        read(tmp_path, text, **changes)


SHOP = "id,season,stock,offer,price,paid,left\na,Winter,3,mail,1.5,0,0\na,summer,2,Call,2,4,1\n"
SHOP += "a,winter ,1,,,,\nb,winter,5,none,1,1,0"
COLUMNS = dict(episode="id", time=None, observations=["stock", "season"], reward="paid")


def test_categories_final_observations_and_flags(tmp_path):
    table = read(tmp_path, SHOP, **COLUMNS, actions=["price", "offer"], ends="left")
    assert table.categories == {"season": ("summer", "winter"), "offer": ("call", "mail", "none")}
    assert list(table.observation_space) == ["stock", "season"]
    assert list(table.action_space.values()) == [spaces.Box(1, 2, ()), spaces.Discrete(3)]
    data = Dataset(table, Spaces.of(table), Needs())
    assert data.observations["obs['stock']"].tolist() == [3, 2, 1, 5, 5]
    assert data.observations["obs['season']"].tolist() == [1, 0, 1, 1, 1]
    assert data.action.tolist() == [[1, 0], [0, 1], [0, 0], [2, -1], [0, 0]]
    assert data.terminated.tolist() == [False, True, False, False, False]


def test_an_agent_keeps_the_meaning_of_its_codes(tmp_path):
    table = read(tmp_path, SHOP, **COLUMNS, actions=["offer"])
    recurl.BC(data=table, hidden_size=4).save(tmp_path / "clone")
    recurl.export(recurl.load(tmp_path / "clone"), tmp_path / "policy.c")
    assert "action[0]: offer, whole, 0 = call, 1 = mail" in (tmp_path / "policy.h").read_text()
    other = read(tmp_path, SHOP.replace("Call", "visit"), **COLUMNS, actions=["offer"])
    with pytest.raises(recurl.RecurlError, match="learned from the columns and categories"):
        recurl.load(tmp_path / "clone", data=other)
    with pytest.raises(recurl.RecurlError, match="learned from the columns and categories"):
        recurl.BC(data=other, warm_start=tmp_path / "clone")


def test_columns_fill_an_envs_spaces_by_name(tmp_path):
    seen = spaces.Dict(temp=spaces.Box(0, 2000, (1,)), door=spaces.Discrete(2))
    data = Dataset(read(tmp_path, CLEAN), Spaces(seen, spaces.Box(-1, 3, (1,))), Needs())
    assert data.observations["obs['door']"].tolist() == [1, 0, 0, 0, 1, 1]
    assert data.action[:2, 0].tolist() == [-0.375, 0]
    table = read(tmp_path, SHOP, **COLUMNS | dict(observations=["stock"]), actions=["offer"])
    with pytest.raises(recurl.RecurlError, match="which of the env's codes"):
        recurl.BC("recurl/TMaze-v0", data=table)
