"""Explains a backward pass through a graph that was freed, or whose tensors have changed."""

from collections.abc import Callable, Iterable

from recurl.auditing.findings import Finding, fault
from recurl.auditing.probes.graph import Graph, Node, Origin, origin
from recurl.auditing.sites import Site

Steps = Iterable[tuple[int, Site, set[int]]]
_FIX = (
    "Collect under torch.no_grad(), detach what outlives an update (state, buffers, another "
    "optimiser's features), and recompute in each loss. retain_graph=True only hides this."
)


def mark_freed(graph: Graph, site: Site) -> None:
    for node in graph.nodes:
        if not hasattr(node, "variable"):
            node.metadata.setdefault("freed", site)


def explain(
    error: RuntimeError, graph: Graph, site: Site, update: int, steps: Steps
) -> Finding | None:
    """The finding behind PyTorch's error, if it is one of the two about stale graphs."""
    if "backward through the graph a second time" in str(error):
        freed = next((n.metadata["freed"] for n in graph.nodes if "freed" in n.metadata), None)
        what = (
            f"a graph that the backward at {freed} has already freed" if freed else "a freed graph"
        )
        story, lines = _story(graph, site, lambda node: "freed" in node.metadata)
        lines += [("freed at", freed)] if freed else []
        return fault("stale-graph", site, f"This backward runs through {what}.{story}", _FIX, lines)
    if "modified by an inplace operation" not in str(error):
        return None
    if (finding := _across_a_step(graph, site, update, steps)) is not None:
        return finding
    story, lines = _story(graph, site, _is_overwritten)
    message = f"This backward runs through a tensor that was overwritten in place.{story}"
    fix = "Build a new tensor instead: h = h * mask or torch.where, not h[done] = 0."
    return fault("stale-graph", site, message, fix, lines)


def outdated(graph: Graph, site: Site, update: int, steps: Steps) -> Finding | None:
    """PyTorch cannot tell when weights were changed through `.data`; the audit can."""
    if all(tap.call.update >= tap.call.network.changed_at for tap in graph.taps):
        return None
    return _across_a_step(graph, site, update, steps)


def _across_a_step(graph: Graph, site: Site, update: int, steps: Steps) -> Finding | None:
    """The finding if a part of the graph is older than an update."""
    old = [made for node in graph.nodes if (made := origin(node)) and made.update < update]
    if not old:
        return None
    story, lines = _story(graph, site, _older_than(update))
    leaves = {id(leaf) for leaf in graph.leaves}
    since = min(made.update for made in old)
    step = next((at for number, at, changed in steps if number > since and changed & leaves), None)
    what, fix = "an update", _FIX
    if step is not None:
        what, lines = f"the step at {step}", [*lines, ("weights changed at", step)]
        latest = max(made.tick for node in graph.nodes if (made := origin(node)))
        if old[0].tick == latest and old[0].update == update - 1:  # no env step lies in between
            fix = (
                f"Compute this loss after the step at {step}, from a new forward pass, or call "
                "every backward before any optimiser steps. Detach what this loss must not train."
            )
    message = f"This backward runs through a graph whose weights {what} has changed since.{story}"
    return fault("stale-graph", site, message, fix, lines)


def _story(
    graph: Graph, site: Site, is_old: Callable[[Node], bool]
) -> tuple[str, list[tuple[str, Site]]]:
    """Names the two ends of the edge that leads from the new graph into the old."""
    users: dict[Node, Origin | None] = {}
    for node in graph.nodes:
        made, user = origin(node), users.get(node)
        if made and is_old(node):
            reused = user.place if user else site
            lines = [("made at", made.stack[0]), ("reused at", user.stack[0] if user else site)]
            return f" It was made and kept at {made.place}, and reused at {reused}.", lines
        for child, _ in node.next_functions:
            users.setdefault(child, made or user)
    return "", []


def _older_than(update: int) -> Callable[[Node], bool]:
    return lambda node: (made := origin(node)) is not None and made.update < update


def _is_overwritten(node: Node) -> bool:
    try:
        for name in dir(node):
            if name.startswith("_saved_"):
                getattr(node, name)
    except RuntimeError as error:
        return "inplace" in str(error)
    return False
