"""Turns the flaws of many sequences into findings: one for each cause, none for a consequence."""

from collections import defaultdict

from recurl.auditing.checks.sequences import Flaw, Kind, Tally
from recurl.auditing.checks.wording import called_from
from recurl.auditing.findings import Finding, fault, note
from recurl.auditing.trace import close

_RESET = (
    "Cut sequences at episode starts (recurl.sequences.split), or put the initial state in at "
    "each start, time limits included: h = torch.where(first, initial, h)."
)
_FAULTS: dict[Kind, tuple[str, str, str]] = {
    "scrambled": (
        "scrambled-sequences",
        "are not consecutive steps of one env",
        "Move axes with transpose or permute, never view or reshape; check batch_first; shuffle "
        "whole sequences, not steps; and keep windows off the seam of a ring buffer.",
    ),
    "wrong-start": (
        "wrong-start-state",
        "start from the state of another step or env",
        "Store a copy of the state that goes into each sequence's first step, and index it with "
        "the same envs and steps as the observations.",
    ),
    "leak": ("episode-leak", "carry state into a new episode", _RESET),
    "start-leak": ("episode-leak", "start an episode from an earlier episode's state", _RESET),
    "gradient-leak": (
        "episode-leak",
        "send gradient into the episode before, though the state's value is reset",
        "Reset inside the graph, with torch.where or a mask: autograd does not see a change made "
        "through .data, under no_grad, or by subtracting a detached copy.",
    ),
    "padding": (
        "padding-in-loss",
        "have padded steps that this loss gives gradient to",
        "Mask every term, entropy and value included, and divide by the number of real steps: "
        "recurl.sequences.masked_mean.",
    ),
}
_NOTES: dict[Kind, tuple[str, str, str]] = {
    "fresh-window": (
        "zero-start",
        "start inside an episode from the initial state, so the learner's state is not the actor's",
        "That is DRQN's way. Stored states or a burn-in let a window use older memories.",
    ),
    "stale-state": (
        "stale-state",
        "start from a state stored several updates ago, which older weights computed",
        "A burn-in refreshes it.",
    ),
    "autoreset": (
        "autoreset-in-loss",
        "give gradient to an episode's final observation, whose action the env ignored",
        "Mask that row out of the loss.",
    ),
}
MINOR = 0.2
"""Flaws that are this rare beside another kind are taken for its consequences."""
UNSURE = 0.25


def summarise(tally: Tally, name: str, whole_run: bool) -> tuple[list[Finding], list[str]]:
    """The findings, and the reasons why there may be more."""
    kinds = _causes(tally.flaws)
    unchecked = []
    for kind in ("scrambled", "leak"):
        # With repeating observations, data from before the audit began can look out of order.
        doubtful = not whole_run and not any(flaw.certain for flaw in kinds[kind])
        if doubtful and 0 < len(kinds[kind]) < UNSURE * tally.chains:
            unchecked.append(f"A few of {name}'s sequences were not played during the audit.")
            kinds[kind] = []
    if len(kinds["unknown-start"]) > UNSURE * tally.chains:
        site = kinds["unknown-start"][0].chain.links[0].call.site
        unchecked.append(f"{name} at {site} learns from start states that the actor never had.")

    findings: list[Finding] = []
    for make, texts in ((fault, _FAULTS), (note, _NOTES)):
        for kind, (code, what, fix) in texts.items():
            if kinds[kind] and not (make is note and findings and findings[0].severity == "fault"):
                flaw = next((flaw for flaw in kinds[kind] if flaw.certain), kinds[kind][0])
                call = flaw.chain.links[flaw.position].call
                message = f"{len(kinds[kind])} of {tally.chains} sequences of {name} {what}"
                message += f": {flaw.evidence}." if flaw.evidence else "."
                if kind in ("padding", "autoreset"):
                    message += f" They went through the module at {call.site}."
                    findings.append(make(code, flaw.chain.backward.site, message, fix))
                else:
                    findings.append(make(code, call.site, message + called_from(call), fix))
    return findings, unchecked


def _causes(flaws: list[Flaw]) -> dict[Kind, list[Flaw]]:
    fillers = [flaw.filler for flaw in flaws if flaw.kind == "padding"][:8]
    kinds: dict[Kind, list[Flaw]] = defaultdict(list)
    for flaw in flaws:
        row = flaw.filler
        is_padding = row is not None and any(
            close(row, filler) for filler in fillers if filler is not None
        )
        if flaw.kind == "padding" or not is_padding:
            kinds[flaw.kind].append(flaw)
    others = kinds["leak"] or kinds["padding"] or kinds["scrambled"]
    if others and not any(flaw.certain for flaw in kinds["wrong-start"]):
        kinds["wrong-start"] = []
    _explain(kinds, "scrambled", ("padding", "leak", "start-leak", "wrong-start"))
    _explain(kinds, "wrong-start", ("start-leak",))
    return kinds


def _explain(kinds: dict[Kind, list[Flaw]], cause: Kind, consequences: tuple[Kind, ...]) -> None:
    """Keeps `cause` alone if it is common. If it is rare, keeps only its certain cases."""
    if len(kinds[cause]) >= MINOR * max(len(kinds[kind]) for kind in consequences):
        for kind in consequences if kinds[cause] else ():
            kinds[kind] = []
    else:
        kinds[cause] = [flaw for flaw in kinds[cause] if flaw.certain]
