"""Every correct script is clean; every planted fault is named, alone, and on its line."""

import re
from collections import defaultdict
from pathlib import Path

import pytest

from tests.audit.conftest import CORPUS
from tests.audit.planted import PLANTED
from tests.audit.variants import HARMLESS, UNCHECKED

SCRIPTS = sorted(path.stem for path in CORPUS.glob("*.py") if path.stem != "worlds")


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_correct_script_is_clean(audit_corpus, name):
    report = audit_corpus(name)
    assert report.verdict == "clean", str(report)


@pytest.mark.parametrize("planted", PLANTED.values(), ids=PLANTED)
@pytest.mark.usefixtures("no_replays")
def test_a_planted_fault_is_named(audit_corpus, planted):
    report = audit_corpus(planted.script, planted.edits)
    assert {fault.code for fault in report.faults} == {planted.code}, str(report)
    lines = [Path(f.file).read_text().splitlines()[f.line - 1] for f in report.faults]
    assert any(planted.line in line for line in lines), str(report)


@pytest.mark.parametrize("variant", HARMLESS.values(), ids=HARMLESS)
@pytest.mark.usefixtures("no_replays")
def test_an_unusual_but_correct_script_is_clean(audit_corpus, variant):
    report = audit_corpus(*variant)
    assert report.verdict == "clean", str(report)


@pytest.mark.parametrize("variant", UNCHECKED.values(), ids=UNCHECKED)
@pytest.mark.usefixtures("no_replays")
def test_what_cannot_be_seen_is_unchecked(audit_corpus, variant):
    script, edits, reason = variant
    report = audit_corpus(script, edits)
    assert report.verdict == "unchecked", str(report)
    assert reason in " ".join(report.unchecked)


@pytest.mark.usefixtures("no_replays")
def test_a_cell_that_was_not_named_is_unchecked(audit_corpus):
    (reason,) = audit_corpus("own_cell", cells=()).unchecked
    assert "--cell" in reason


@pytest.mark.usefixtures("no_replays")
def test_memory_across_episodes_is_a_leak_unless_declared(audit_corpus):
    assert {f.code for f in audit_corpus("meta_trials", trial_episodes=1).faults} == {
        "episode-leak"
    }


@pytest.mark.parametrize(
    ("script", "notes", "reach"),
    [
        ("drqn_zero_start", {"zero-start"}, 6),
        ("r2d2_burn_in", {"stale-state"}, 2),
        ("reinforce_online", {"unused-parameters"}, 11),  # its longest episode
        ("no_memory", set(), 0),
    ],
)
@pytest.mark.usefixtures("no_replays")
def test_notes_and_reach(audit_corpus, script, notes, reach):
    report = audit_corpus(script)
    assert {finding.code for finding in report.findings} == notes
    assert report.gradient_reach == reach


@pytest.mark.parametrize(
    ("planted", "lines"),
    [
        ("the second optimiser reuses the graph", ["memory, _ = lstm(seen", "q = q_net("]),
        ("a buffer keeps the graph", ["values[t] ="]),
        ("the log of a difference", ["action).log()"]),
        ("a root of masked zeros", [".sqrt()"]),
    ],
)
@pytest.mark.usefixtures("no_replays")
def test_the_message_names_the_lines_that_made_the_fault(audit_corpus, planted, lines):
    (fault,) = audit_corpus(PLANTED[planted].script, PLANTED[planted].edits).faults
    source = Path(fault.file).read_text().splitlines()
    named = [source[int(number) - 1] for number in re.findall(r"\.py:(\d+)", fault.message)]
    assert all(any(text in line for line in named) for text in lines), fault.message


def test_each_fault_is_planted_in_three_scripts():
    scripts = defaultdict(set)
    for planted in PLANTED.values():
        scripts[planted.code].add(planted.script)
    assert len(scripts) == 10
    assert min(map(len, scripts.values())) >= 3


@pytest.mark.usefixtures("no_replays")
def test_an_actor_that_learns_before_each_step_is_seen_in_every_episode(audit_corpus):
    """Or the audit would wait for it until the time is up."""
    report = audit_corpus(
        *HARMLESS["learning between choosing and stepping"], episodes=12, seconds=20
    )
    assert report.verdict == "clean"
    assert report.episodes < 20


@pytest.mark.usefixtures("no_replays")
def test_a_wholly_dead_relu_is_named_as_the_cause(audit_corpus):
    edits = {"self.head(memory)": "self.head((memory - 1).relu())"}
    (fault,) = audit_corpus("ppo_padded_chunks", edits).faults
    assert fault.code == "no-gradient"
    assert "ReLU" in fault.fix
