"""Turns what the probes gathered into a report."""

import time
from dataclasses import dataclass

from recurl.auditing.checks.credit import check_broadcasts
from recurl.auditing.checks.memory import check_memory
from recurl.auditing.checks.parameters import check_parameters, check_targets
from recurl.auditing.checks.rewards import check_cache, check_ends, check_rewards, follow
from recurl.auditing.counterfactual.experiments import CannotFollow, Experiments
from recurl.auditing.counterfactual.fork_server import Launcher
from recurl.auditing.findings import Finding
from recurl.auditing.labelling.table import StateTable
from recurl.auditing.probes.provenance import UnknownMemory
from recurl.auditing.probes.tape import Tape
from recurl.auditing.probes.weights import Weights
from recurl.auditing.report import Report
from recurl.auditing.trace import Trace
from recurl.wording import counted

_MISPAIRING = {"scrambled-sequences", "padding-in-loss", "packed-order", "loss-broadcast"}
_WRONG_STATE = {"wrong-start-state", "episode-leak", "state-dropped", "no-bptt"}
RATIO_FROM_STATE = 0.3
"""A wrong state is not taken to explain a larger error in PPO's log-ratio."""
_FATAL = {"nan-loss", "stale-graph", "no-gradient"}


@dataclass
class Evidence:
    trace: Trace
    weights: Weights
    unknown_memory: UnknownMemory
    unseen_cells: set[str]
    tape: Tape
    launcher: Launcher
    crash: BaseException | None
    timed_out: bool
    spawned: bool
    """The program started a child by another method than fork."""


def conclude(evidence: Evidence, report: Report, trial_episodes: int, deadline: float) -> None:
    """Replays may run until `deadline`."""
    trace = evidence.trace
    report.env_steps, report.episodes = trace.env_steps, trace.episodes
    report.updates, report.crashed = trace.updates, evidence.crash is not None
    report.findings += [*trace.findings.values(), *check_broadcasts(trace.broadcasts)]
    report.unchecked += _what_was_missing(evidence, report)
    table = StateTable(trace, trial_episodes)
    if table.networks:
        check_memory(trace, table, report)
    if not _FATAL & set(trace.findings):
        findings, unchecked, idle = check_parameters(evidence.weights, trace.rewarded)
        report.findings += findings
        report.unchecked += unchecked
        report.parameters_without_gradient = idle
        report.findings += check_targets(evidence.weights, trace.updates)
    report.findings += check_ends(table.timeline)
    saw_little = bool(table.networks) and trace.rounds < 2
    if evidence.timed_out and not report.faults and (saw_little or report.verdict == "unchecked"):
        seen = f"{counted(trace.episodes, 'episode end')} and {counted(trace.updates, 'update')}"
        report.unchecked.insert(0, f"The time ran out after {seen}. Raise --seconds.")
    _follow_rewards(evidence, table, report, deadline)

    explaining = _MISPAIRING | (_WRONG_STATE if trace.ratio_error < RATIO_FROM_STATE else set())
    if explaining & {found.code for found in report.faults}:
        report.findings = [found for found in report.findings if found.code != "ratio-not-one"]
    # An actor and a critic that share a line share its fault.
    report.unchecked = list(dict.fromkeys(report.unchecked))
    distinct: dict[object, Finding] = {}
    for found in report.findings:
        place = (found.file, found.line) if found.code != "played-past-end" else None
        distinct.setdefault((found.code, place), found)
    report.findings = sorted(distinct.values(), key=lambda found: found.severity != "fault")


def _what_was_missing(evidence: Evidence, report: Report) -> list[str]:
    trace, memory = evidence.trace, evidence.unknown_memory
    reasons = [] if evidence.crash is None else [_describe(evidence.crash)]
    elsewhere = (
        "Spawned children are not watched: use the start method 'fork', or one process."
        if evidence.spawned
        else "Other threads are not watched, nor children that only act."
    )
    if not trace.ticks and not reasons:
        reasons.append(
            "No env was seen. Give it a class whose `step` returns (obs, reward, done, ...), and "
            f"step it where the network learns. {elsewhere}"
        )
    if not trace.updates and not report.faults and evidence.crash is None:
        reasons.append("No update was seen." + f" {elsewhere}" * (not evidence.timed_out))
    reasons += [f"No module of class {name} was called." for name in sorted(evidence.unseen_cells)]
    if memory.kind == "state":
        remedy = (
            f"If {memory.module} takes the state and returns the next, pass --cell {memory.module}."
            if memory.module
            else "Put one step of it into a module, and name that class with --cell."
        )
        reasons.append(
            f"The code at {memory.site} carries state from step to step, but is no module that the "
            f"audit knows. {remedy}"
        )
    return [*reasons, *trace.blind]


def _follow_rewards(
    evidence: Evidence, states: StateTable, report: Report, deadline: float
) -> None:
    memory, server = evidence.unknown_memory, evidence.launcher.best_server()
    cache: Finding | bool = memory.kind != "cache"
    try:
        if problem := evidence.launcher.problem:
            raise CannotFollow(problem)
        if server is None or not evidence.trace.updates:
            raise CannotFollow(evidence.tape.problem or "no update followed an env's step")
        answers = evidence.tape.since(server.position)
        table = follow(Experiments(server, answers, states, deadline - time.monotonic()))
        cache = cache or check_cache(table, memory.site)
        check_rewards(table, evidence.trace, states.timeline, report)
    except CannotFollow as reason:
        ended = f". The recording ended early: {evidence.tape.problem}"
        is_news = evidence.tape.problem not in str(reason)
        report.rewards_unchecked.append(str(reason) + ended * is_news)
    except (OSError, EOFError):
        report.rewards_unchecked.append("the forked copy of the program was ended from outside")
    if isinstance(cache, Finding):
        report.findings.append(cache)
    elif not cache:
        report.unchecked.append(
            f"The code at {memory.site} reads a cache of earlier steps. Only replays can show that "
            "it keeps episodes apart, and "
            + ("--only state runs none." if report.only else "they did not.")
        )
    if report.only:
        report.rewards_unchecked.clear()
    elif evidence.trace.updates and evidence.trace.ticks and not isinstance(cache, Finding):
        report.unchecked += [
            f"Rewards: {reason}. To check less, pass --only state."
            for reason in report.rewards_unchecked
        ]


def _describe(crash: BaseException) -> str:
    if isinstance(crash, SystemExit):
        return f"The script exited early, with status {crash.code}."
    first_line = str(crash).partition("\n")[0]
    return f"The script stopped with {type(crash).__name__}: {first_line}"
