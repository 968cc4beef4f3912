"""Says what each kind of flaw is, where it was made, and how to mend it."""

from typing import NamedTuple

from recurl.auditing.checks.rules import Flaw, Kind
from recurl.auditing.findings import Finding, fault, note
from recurl.auditing.labelling.acting import READ_THE_FINAL
from recurl.auditing.labelling.chains import Chain
from recurl.auditing.probes.provenance import MASKING
from recurl.auditing.sites import Site
from recurl.auditing.source import index_assignment, state_assignments
from recurl.auditing.trace import Call, Move


class Text(NamedTuple):
    code: str
    what: str
    fix: str


_RESET = (
    "Cut sequences at episode starts (recurl.sequences.split), or put the initial state in at "
    "each start, time limits included: h = torch.where(first, initial, h)."
)
PADDING_FIX = (
    "Mask every term, entropy and value included, and divide by the number of real steps: "
    "recurl.sequences.masked_mean."
)
FAULTS: dict[Kind, Text] = {
    "scrambled": Text(
        "scrambled-sequences",
        "are not consecutive steps of one env",
        "Move axes with transpose or permute, never view or reshape; check batch_first; shuffle "
        "whole sequences, not steps; and keep windows off the seam of a ring buffer.",
    ),
    "wrong-start": Text(
        "wrong-start-state",
        "start from the state of another step, env or module",
        "Store a copy of the state that goes into each sequence's first step, one for each "
        "recurrent module, and index it with the same envs and steps as the observations.",
    ),
    "leak": Text("episode-leak", "carry state into a new episode", _RESET),
    "start-leak": Text("episode-leak", "start an episode from an earlier episode's state", _RESET),
    "gradient-leak": Text(
        "episode-leak",
        "send gradient into the episode before, though the state's value is reset",
        "Reset inside the graph, with torch.where or a mask: autograd does not see a change made "
        "through .data, under no_grad, or by subtracting a detached copy.",
    ),
    "padding": Text(
        "padding-in-loss", "have padded steps that this loss gives gradient to", PADDING_FIX
    ),
}
NOTES: dict[Kind, Text] = {
    "fresh-window": Text(
        "zero-start",
        "start inside an episode from the initial state, so the learner's state is not the actor's",
        "That is DRQN's way. Stored states or a burn-in let a window use older memories.",
    ),
    "stale-state": Text(
        "stale-state",
        "start from a state stored several updates ago, which older weights computed",
        "A burn-in refreshes it.",
    ),
    "autoreset": Text(
        "autoreset-in-loss",
        "give gradient to an episode's final observation, whose action the env ignored",
        "Mask that row out of the loss.",
    ),
}
WHILE_ACTING: dict[Kind, Text] = {
    "start-leak": Text(
        "episode-leak",
        "began an episode with old state",
        "Replace every part of that env's state with the initial state before the first "
        "observation of each episode, after `terminated` and after `truncated`. If memory is meant "
        "to last N episodes, pass --trial-episodes N.",
    ),
    "dropped": Text(
        "state-dropped",
        "had its state, or a part of it, cleared inside an episode",
        "Pass each step the state that the last one returned, across rollouts, updates and "
        "evaluations. Keep it in a variable of the actor's, and clear only finished envs.",
    ),
    "wrong-start": Text(
        "wrong-start-state",
        "got a state that was not its own last one",
        "Drop the state that a bootstrap, a learner or an evaluation returns, and keep the "
        "actor's. Give an evaluation an env of its own.",
    ),
}
_AUTORESET = (
    "This vector env restarts one step after it reports the end, so the state was cleared one "
    "step early. Clear it one step later, or make the env with autoreset_mode=SAME_STEP."
)


def of_learner(flaws: list[Flaw], total: int) -> Finding:
    flaw = next((flaw for flaw in flaws if flaw.certain), flaws[0])
    make, text = (fault, FAULTS[flaw.kind]) if flaw.kind in FAULTS else (note, NOTES[flaw.kind])
    message = f"{len(flaws)} of {total} sequences of {flaw.call.network.name} {text.what}"
    message += f": {flaw.evidence}." if flaw.evidence and make is fault else "."
    if flaw.entry.chain is not None and flaw.kind in ("padding", "autoreset"):
        loss, lines = flaw.entry.chain.backward, [("computed at", flaw.call.site)]
        return make(text.code, loss.site, message, text.fix, lines, loss.widest)
    lines = _lines(flaw.call, is_input=flaw.kind == "scrambled")
    return make(text.code, flaw.call.site, message, text.fix, lines, _learners_line(flaws))


def of_actor(flaws: list[Flaw], total: int) -> Finding:
    flaw, text = flaws[0], WHILE_ACTING[flaws[0].kind]
    step, source, fix, lines = flaw.entry.step, flaw.entry.source, text.fix, _lines(flaw.call)
    assert step is not None
    assert source is not None
    message = (
        f"While acting, {flaw.call.network.name} {text.what} at {len(flaws)} of {total} steps. "
        f"The first: {flaw.evidence}."
    )
    if source.made_at is not None:
        lines.insert(0, ("state returned at", source.made_at))
    if source.words == READ_THE_FINAL:
        fix = _AUTORESET
    elif flaw.kind == "start-leak" and step.cut_at is not None:
        message += f" No flag ended the episode before: the reset() at {step.cut_at} cut it short."
        fix = "Clear the state wherever the env is reset, and not only when a step reports an end."
        lines.insert(0, ("env reset at", step.cut_at))
    return fault(text.code, flaw.call.site, message, fix, lines, _actors_line(flaw))


def no_bptt(chains: list[Chain]) -> Finding:
    chain = max(chains, key=len)
    call = chain.links[-1].call
    detached = len(chain) > 1
    how = (
        "its state is detached after each step" if detached else "each step starts from a constant"
    )
    message = (
        f"No loss reaches an earlier step through {call.network.name}: {how}, so nothing teaches "
        "it what to remember."
    )
    fix = (
        "Learn on sequences: recompute the states over each one inside the loss, starting from "
        "the state stored for its first step, and detach only at its edge."
    )
    cause = _latest(call.state_from, "detach") or (None if len(call.x) > 1 else _caller(call))
    return fault("no-bptt", call.site, message, fix, _lines(call), cause)


def sideways(call: Call) -> Finding:
    message = (
        f"While acting, {call.network.name} reads the {len(call.x)} envs as {len(call.x)} steps of "
        "one sequence, so state runs from env to env."
    )
    fix = "Give it [1, envs, features], or [envs, 1, features] with batch_first=True."
    return fault("scrambled-sequences", call.site, message, fix, _lines(call, is_input=True))


def _learners_line(flaws: list[Flaw]) -> Site | None:
    """The line that most likely has to change: the last to arrange or mask the wrong value."""
    flaw = next((flaw for flaw in flaws if flaw.certain), flaws[0])
    call = flaw.call
    if flaw.kind == "scrambled":
        return (
            _latest(call.input_from, "transpose", "permute", "swapaxes", "T")
            or index_assignment(_latest(call.input_from, "gather", "index_select"))
            or _latest(call.input_from, "view", "reshape", "flatten", "getitem", "stack", "cat")
            or call.network.made_at  # nothing has moved its input, so batch_first is wrong
        )
    if flaw.kind == "wrong-start":
        stored = _latest(call.state_from, "setitem", "stack", "clone") if flaw.is_mistimed else None
        picked = _latest(call.state_from, "getitem", "gather", "index_select")
        return stored or picked or _caller(call)
    masks = [move for move in call.state_from if move.operation in MASKING]
    if flaw.kind == "gradient-leak":
        return _latest(call.state_from, "detach", *MASKING)
    if masks and flaw.kind in ("leak", "start-leak"):
        callers = (site for site in masks[0].mask_from if site in call.stack[1:])
        return next(callers, masks[0].site)
    return None


def _actors_line(flaw: Flaw) -> Site | None:
    call, step, source = flaw.call, flaw.entry.step, flaw.entry.source
    assert step is not None
    assert source is not None
    masks = [move for move in call.state_from if move.operation in MASKING]
    if flaw.kind == "wrong-start":
        return source.made_at
    if not masks:
        assigned = state_assignments(call.stack)
        if flaw.kind == "dropped":
            return _latest(call.state_from, "zeros", "setitem") or next(reversed(assigned), None)
        return assigned[0] if assigned and not step.cut_at else step.given_at
    if flaw.kind == "dropped" or step.cut_at:
        return step.cut_at or masks[-1].site
    is_partial = "%" in source.words
    return masks[0].site if is_partial else (masks[0].site, *masks[0].mask_from)[-1]


def _latest(moves: tuple[Move, ...], *operations: str) -> Site | None:
    return next((move.site for move in moves if move.operation in operations), None)


def _caller(call: Call) -> Site | None:
    return call.stack[1] if len(call.stack) > 1 else None


def _lines(call: Call, is_input: bool = False) -> list[tuple[str, Site]]:
    """Where the wrong value was made. One `forward` serves all, so its callers are named too."""
    role, made = ("input from", call.input_from) if is_input else ("state from", call.state_from)
    lines = [(role, site) for site in dict.fromkeys(m.site for m in made) if site != call.site][:3]
    return lines + [("called from", site) for site in call.stack[1:3]]
