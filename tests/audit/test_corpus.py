"""Every correct script is clean; every planted fault is named, alone, and on its line."""

import re
from collections import defaultdict
from pathlib import Path

import pytest

from tests.audit.conftest import CORPUS, planted_lines, tiered
from tests.audit.planted import PLANTED, PLANTED_UPDATES
from tests.audit.variants import HARMLESS, UNCHECKED

SCRIPTS = sorted(path.stem for path in CORPUS.glob("*.py") if path.stem != "worlds")


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_correct_script_is_clean(audit_corpus, name):
    report = audit_corpus(name)
    assert report.verdict == "clean", str(report)


ELSEWHERE = {
    "windows of one step",
    "the ring's seam",
    "retain_graph hides nothing",
    "a buffer keeps the graph",
    "values from the buffer",
    "the reward is read from a zero state",
    "the learner scales what the actor did not",
    "a quotient of probabilities, one of them a logarithm",
    "an n-step bootstrap that is not detached",
}
"""The cases in which the first line given is not the planted one."""
NAMED_IN_THE_MESSAGE = {
    "the second optimiser reuses the graph": ["memory, _ = lstm(seen", "q = q_net("],
    "a buffer keeps the graph": ["values[t] ="],
    "the log of a difference": ["action).log()"],
    "a root of masked zeros": [".sqrt()"],
}


@pytest.mark.parametrize("name", tiered(PLANTED | PLANTED_UPDATES))
def test_a_planted_fault_is_named_with_its_line_first(audit_state, name):
    script, code, harm, edits, _ = (PLANTED | PLANTED_UPDATES)[name]
    report = audit_state(script, edits)
    assert {fault.code for fault in report.faults} == {code}, str(report)
    lines = [line.source for fault in report.faults for line in (fault, *fault.related)]
    assert any(harm in line for line in lines), str(report)
    if name not in ELSEWHERE and (planted := planted_lines(script, edits)):
        assert planted & {fault.line for fault in report.faults}, str(report)
    source = Path(report.faults[0].file).read_text().splitlines()
    named = [
        source[int(n) - 1] for n in re.findall(rf"{script}\.py:(\d+)", report.faults[0].message)
    ]
    for text in NAMED_IN_THE_MESSAGE.get(name, ()):
        assert any(text in line for line in named), str(report)


@pytest.mark.parametrize("variant", HARMLESS.values(), ids=HARMLESS)
@pytest.mark.slow
def test_an_unusual_but_correct_script_is_clean(audit_state, variant):
    report = audit_state(*variant)
    assert report.verdict == "clean", str(report)


@pytest.mark.parametrize("variant", UNCHECKED.values(), ids=UNCHECKED)
@pytest.mark.slow
def test_what_cannot_be_seen_is_unchecked(audit_state, variant):
    script, edits, reason = variant
    report = audit_state(script, edits)
    assert report.verdict == "unchecked", str(report)
    assert reason in " ".join(report.unchecked)


@pytest.mark.slow
def test_a_cell_that_was_not_named_is_unchecked(audit_state):
    (reason,) = audit_state("own_cell", cells=()).unchecked
    assert "--cell Leaky" in reason


@pytest.mark.slow
def test_memory_across_episodes_is_a_leak_unless_declared(audit_state):
    assert {f.code for f in audit_state("meta_trials", trial_episodes=1).faults} == {"episode-leak"}


@pytest.mark.parametrize(
    ("script", "notes", "reach"),
    [
        ("drqn_zero_start", {"zero-start"}, 6),
        ("r2d2_burn_in", {"stale-state"}, 2),
        ("reinforce_online", {"unused-parameters"}, 11),  # its longest episode
        ("no_memory", set(), 0),
    ],
)
@pytest.mark.slow
def test_notes_and_reach(audit_state, script, notes, reach):
    report = audit_state(script)
    assert {finding.code for finding in report.findings} == notes
    assert report.gradient_reach == reach


def test_each_fault_is_planted_in_three_scripts():
    scripts = defaultdict(set)
    for planted in (PLANTED | PLANTED_UPDATES).values():
        scripts[planted.code].add(planted.script)
    assert len(scripts) == 13
    assert min(map(len, scripts.values())) >= 3


@pytest.mark.slow
def test_an_actor_that_learns_before_each_step_is_seen_in_every_episode(audit_state):
    """Or the audit would wait for it until the time is up."""
    report = audit_state(
        *HARMLESS["learning between choosing and stepping"], episodes=12, seconds=20
    )
    assert report.verdict == "clean"
    assert report.episodes < 20


@pytest.mark.slow
def test_a_wholly_dead_relu_is_named_as_the_cause(audit_state):
    edits = {"self.head(memory)": "self.head((memory - 1).relu())"}
    (fault,) = audit_state("ppo_padded_chunks", edits).faults
    assert fault.code == "no-gradient"
    assert "ReLU" in fault.fix


@pytest.mark.parametrize(
    ("sync", "is_noted"),
    [
        ("pass", True),
        ("target.load_state_dict(target.state_dict())", True),
        ("step % 5000 or target.load_state_dict(online.state_dict())", False),
    ],
)
@pytest.mark.slow
def test_a_target_that_nothing_will_update_is_noted(audit_state, sync, is_noted):
    report = audit_state("dqn_n_step", {"target.load_state_dict(online.state_dict())": sync})
    assert [found.code for found in report.findings] == ["target-never-moves"] * is_noted
