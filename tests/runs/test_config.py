import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import recurl
from recurl import RecurlError
from recurl.runs.config import MAX_BYTES, read_config
from recurl.settings.presets import preset
from tests.runs.helpers import CARTPOLE, assert_same_run, run, train

TYPED = {
    "toml": 'core = "LSTM"\nlearning-rate = 3e-4\nschedule_steps = 1_000_000\nsteps = 1e1\n'
    "head_sizes = [8, 4]\nprev_action = true\n[env_kwargs]\nmax-episode-steps = 7\n",
    "yaml": "---\ncore: LSTM  # a comment\nLearning-Rate: 3e-4\nschedule_steps: 1_000_000\n"
    "steps: 1e1\nhead_sizes:\n- 8\n- 04\nprev_action: yes\nenv_kwargs: {max_episode_steps: 7}\n",
    "json": '{"core": "LSTM", // a comment\n"learning-rate": "3e-4", "schedule_steps": 1_000_000,\n'
    '"steps": 1e1, "head_sizes": [8, 4], "prev_action": true,\n'
    '\t"env_kwargs": {"max_episode_steps": 7},\n}',
}
BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


def written(folder, kind, text, encoding="utf-8"):
    (path := folder / f"config.{kind}").write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize("kind", TYPED)
def test_a_config_is_read_as_people_type_it(tmp_path, kind):
    plain = read_config(written(tmp_path, kind, TYPED[kind]))
    for encoding in "utf-16", "utf-8-sig":
        path = written(tmp_path, kind, TYPED[kind].replace("\n", "\r\n"), encoding)
        assert read_config(path) == plain
    assert run("train", CARTPOLE, "--config", path, "--out", tmp_path / "run", "--num-envs=2") == 0
    settings = recurl.load(tmp_path / "run").settings
    assert (settings.core, settings.learning_rate, settings.schedule_steps) == ("lstm", 3e-4, 10**6)
    assert (settings.head_sizes, settings.prev_action) == ((8, 4), True)
    assert settings.env_kwargs == {"max_episode_steps": 7}


def test_numbers_and_text_for_the_env_keep_their_meaning(tmp_path):
    text = "env_kwargs: {a: 3e-4, b: 010, c: '1_0', d: 2024-01-02, e: 1:30, f: null,\n"
    text += "  g: !!python/tuple [1], h: 0x1f, i: no, j: 'no'}"
    expected = {"a": 3e-4, "b": 10, "c": "1_0", "d": "2024-01-02", "e": "1:30", "f": None}
    expected |= {"g": [1], "h": "0x1f", "i": False, "j": "no"}
    assert read_config(written(tmp_path, "yml", text)) == {"env_kwargs": expected}
    text = '{"out": "http://a_1_0, ]"}'
    assert read_config(written(tmp_path, "json", text)) == json.loads(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"a": [1, // one\n], // "b": 2,\n}', {"a": [1]}),
        ('{"a": 1, // }\n"b": 2}', {"a": 1, "b": 2}),
        ('{"a": 1, // ends in a lone CR\r"b": 2}', {"a": 1, "b": 2}),
        (json.dumps({"a": '\N{ROCKET} \\" // 1_0,}'}), {"a": '\N{ROCKET} \\" // 1_0,}'}),
    ],
)
def test_comments_in_json_leave_the_rest_alone(tmp_path, text, expected):
    assert read_config(written(tmp_path, "json", text)) == expected


@pytest.mark.parametrize("kind", TYPED)
def test_a_legacy_encoding_is_refused_not_guessed(tmp_path, kind):
    with pytest.raises(RecurlError, match="Save it as UTF-8"):
        read_config(written(tmp_path, kind, TYPED[kind].replace("LSTM", "café"), "cp1252"))


def test_flags_beat_the_file_which_beats_the_preset(tmp_path):
    tuned = preset(CARTPOLE, "ppo").settings
    text = f"env: {CARTPOLE}\nsteps: 1\nnum_envs: 2\nhidden_size: 5\nenv_kwargs: render_mode=None"
    path, out = written(tmp_path, "yaml", text), tmp_path / "run"
    flags = "--hidden-size", 6, "--env-kwargs", "max_episode_steps=9"
    assert run("train", "--config", path, "--out", out, *flags) == 0
    settings = recurl.load(out).settings
    assert (settings.hidden_size, settings.num_envs) == (6, 2) != (6, tuned["num_envs"])
    assert settings.learning_rate == tuned["learning_rate"]
    assert settings.env_kwargs == {"render_mode": None, "max_episode_steps": 9}


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_runs_own_config_repeats_it(tmp_path, algorithm):
    train(tmp_path / "first", algorithm=algorithm, steps=60, seed="none")
    config = tmp_path / "first" / "config.json"
    assert run("train", "--config", config, "--out", tmp_path / "second") == 0
    assert_same_run(tmp_path / "second", tmp_path / "first")


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("yaml", "hiden_size: 3", "'hiden_size'. Did you mean 'hidden_size'"),
        ("yaml", "gamma: 1\ngamma: 0", 'duplicate key "gamma" in line 2'),
        ("json", '{"gamma": 1, "gamma": 0}', "'gamma' is given twice"),
        ("json", r'{"out": "C:\data"}', "Invalid \\escape: line 1"),
        ("toml", "gamma = 1\ngamma = 0", "given twice (at end of document): 'gamma = 0'"),
        ("toml", "num_envs = 1\nnum-envs = 2", "'num_envs' is given twice"),
        ("toml", "core = lstm\n", "line 1"),
        ("toml", "seed = 2024-01-02", "quote it"),
        ("yaml", "gamma: 0,9", "gamma must be a finite number"),
        ("yaml", "steps: 2.5", "steps must be a whole number"),
        ("yaml", "- gamma", "keys with values"),
        ("yaml", "a: b: c", "line 1"),
        ("yaml", "env_kwargs:\n\tlength: 3", "line 2; use spaces, not a tab"),
        ("yaml", "core: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("yaml", BOMB, "more than the limit"),
        ("yaml", "a: &a [*a]", "nested deeper"),
        ("yaml", "a: " + "[" * 30_000, "maximum depth"),
        ("json", "[" * 30_000, "nested deeper"),
        ("toml", "a" + ".a" * 30_000 + " = 1", "nested deeper"),
        ("json", " " * (MAX_BYTES + 1), "larger than the limit"),
        ("ini", "", "must end in .toml"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_config_is_refused_by_name(tmp_path, kind, text, message, capsys):
    path = written(tmp_path, kind, text)
    assert run("train", CARTPOLE, "--config", path, "--out", tmp_path / "run") == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("kind", TYPED)
@given(st.integers(0, 150), st.integers(0, 150), st.text("{}[]:=,.!&*'\"\n\t\0 -#a1é", max_size=4))
def test_a_mangled_config_is_read_or_refused(tmp_path_factory, kind, start, end, inserted):
    text = TYPED[kind][:start] + inserted + TYPED[kind][end:]
    try:
        config = read_config(written(tmp_path_factory.mktemp("mangled"), kind, text))
    except RecurlError:
        return
    assert all(isinstance(key, str) for key in config)
