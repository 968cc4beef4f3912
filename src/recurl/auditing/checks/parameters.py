"""Which of the optimisers' parameters never get gradient?"""

import gc
from collections import Counter

from torch import Tensor, nn

from recurl.auditing import source
from recurl.auditing.findings import Finding, fault, note
from recurl.auditing.probes.weights import Owned, Weights, fingerprint
from recurl.auditing.sites import is_users
from recurl.wording import counted

ENOUGH_UPDATES = 3
_FIX = (
    "Compute the loss from a forward pass made with gradients on, with no detach, .item() or "
    "torch.tensor(...) between these parameters and the loss, and call zero_grad before backward."
)
_BLANK_FIX = (
    "A later layer reads nothing but zeros. Look between them for a ReLU whose units are all dead, "
    "or for a mask of zeros."
)


def check_parameters(
    weights: Weights, rewarded: bool
) -> tuple[list[Finding], list[str], list[str]]:
    """The findings, the reasons why there may be more, and the idle parameters' names."""
    owned = list(weights.owned.values())
    idle = [entry for entry in owned if not entry.moved]
    if not idle:
        return [], [], []
    names = _names([entry.parameter for entry in idle])
    used_at = weights.usage.sites
    unused = [e for e in idle if not e.linked and id(e.parameter) not in used_at]
    dead = _without_copies([entry for entry in idle if entry not in unused], owned)
    dead = [entry for entry in dead if not _is_a_consequence(entry, weights)]
    blank = [e for e in dead if e.linked and weights.usage.was_fed.get(id(e.parameter)) is False]
    dead = [entry for entry in dead if entry not in blank]

    unchecked = []
    zeros = [entry for entry in dead if entry.linked]
    # A gradient of zeros may only be waiting: for a first reward, or for a held weight to move.
    waiting = weights.blocked and weights.real_updates < ENOUGH_UPDATES
    waiting |= not rewarded or any(entry.steps < ENOUGH_UPDATES for entry in zeros)
    if zeros and waiting:
        unchecked.append(f"{_listed(zeros, names)} got only zero gradients, perhaps for now.")
        dead = [entry for entry in dead if not entry.linked]

    findings = []
    if dead:
        used = next((used_at[id(e.parameter)] for e in dead if id(e.parameter) in used_at), None)
        are_linked = all(e.linked for e in dead)
        how = "a gradient of exactly zero" if are_linked else "no gradient"
        message = (
            f"{_listed(dead, names)} got {how} in all {dead[0].steps} of the optimiser's steps"
        )
        message += f", though used at {used}." if used else "."
        fix = _BLANK_FIX if blank and are_linked else _FIX
        cuts = [
            (site, cut) for site, cut in weights.usage.cut_at.items() if _is_among(dead, cut, owned)
        ]
        cause = weights.cleared_early or (cuts[-1][0] if cuts and not are_linked else None)
        findings.append(fault("no-gradient", dead[0].site, message, fix, cause=cause))
    if blank:
        message = f"{_listed(blank, names)} read nothing but zeros, and so learned nothing."
        findings.append(note("unused-parameters", blank[0].site, message))
    if unused:
        message = f"The optimiser owns {_listed(unused, names)}, which the script never uses."
        findings.append(note("unused-parameters", unused[0].site, message))
    return findings, unchecked, [names[id(entry.parameter)] for entry in idle]


def check_targets(weights: Weights, updates: int) -> list[Finding]:
    """A copy of trained weights that stands still, though no line is waiting to bring it along."""
    moved = [
        e for e in weights.owned.values() if e.moved and fingerprint(e.parameter) != e.first_value
    ]
    originals, usage = {entry.first_value for entry in moved}, weights.usage
    copies = [
        (weight, value)
        for key, (weight, value) in usage.first_values.items()
        if value in originals
        and value[1]
        and not (key in weights.owned and weights.owned[key].moved)
    ]
    if not copies or any(fingerprint(weight) != value for weight, value in copies):
        return []
    site = usage.sites.get(id(copies[0][0]), moved[0].site)
    near = [site, moved[0].site]
    if (
        site.beneath
        or not is_users(site.file)
        or source.copies_weights_later(near, usage.copied_at)
    ):
        return []
    message = f"This copy of the trained network did not change in {counted(updates, 'update')}."
    fix = (
        "Unless it is a fixed reference, bring it up to date now and then with "
        "target.load_state_dict(online.state_dict()), or by Polyak averaging in place."
    )
    return [note("target-never-moves", site, message, fix)]


def _is_among(dead: list[Owned], cut: set[int], owned: list[Owned]) -> bool:
    """Whether a line that detaches these parameters cuts off the dead ones, and no others."""
    alive = (id(entry.parameter) for entry in owned if entry.moved)
    return id(dead[0].parameter) in cut and cut.isdisjoint(alive)


def _is_a_consequence(entry: Owned, weights: Weights) -> bool:
    """A trained core's recurrent weights get zeros whenever every state it is given is zero."""
    for core in weights.networks.values():
        if entry.linked and any(entry.parameter is weight for weight in core):
            return any(id(w) in weights.owned and weights.owned[id(w)].moved for w in core)
    return False


def _without_copies(dead: list[Owned], owned: list[Owned]) -> list[Owned]:
    """A target network that `agent.parameters()` swept into the optimiser does no harm."""
    trained = Counter(entry.first_value for entry in owned if entry.moved)
    if any(
        trained[entry.first_value] and entry.parameter.ndim > 1 and entry.first_value[1]
        for entry in dead
    ):
        return [entry for entry in dead if not trained[entry.first_value]]
    return dead


def _listed(entries: list[Owned], names: dict[int, str]) -> str:
    shown = ", ".join(names[id(entry.parameter)] for entry in entries[:4])
    return shown + (f" and {len(entries) - 4} more" if len(entries) > 4 else "")


def _names(parameters: list[Tensor]) -> dict[int, str]:
    """Each parameter's name in the largest live module that holds it."""
    names = {id(p): f"a parameter of shape {list(p.shape)}" for p in parameters}
    modules = [obj for obj in gc.get_objects() if nn.Module in type(obj).__mro__]
    named = [(m, dict(m.named_parameters())) for m in modules if "_parameters" in vars(m)]
    for module, found in sorted(
        named, key=lambda pair: (len(pair[1]), len(list(pair[0].modules())))
    ):
        for name, parameter in found.items():
            if id(parameter) in names:
                names[id(parameter)] = f"{type(module).__name__}.{name}"
    return names
