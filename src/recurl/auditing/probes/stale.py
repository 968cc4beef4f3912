"""Explains a backward pass through a graph that was freed, or whose tensors have changed."""

from collections.abc import Callable

from recurl.auditing.findings import Finding, fault
from recurl.auditing.probes.graph import Graph, Node, origin
from recurl.auditing.sites import Site

_FIX = (
    "Collect under torch.no_grad(), detach what outlives an update (state, buffers, another "
    "optimiser's features), and recompute in each loss. retain_graph=True only hides this."
)


def mark_freed(graph: Graph, site: Site) -> None:
    for node in graph.nodes:
        if not hasattr(node, "variable"):
            node.metadata.setdefault("freed", site)


def explain(error: RuntimeError, graph: Graph, site: Site, update: int) -> Finding | None:
    """The finding behind PyTorch's error, if it is one of the two about stale graphs."""
    if "backward through the graph a second time" in str(error):
        freed = next((n.metadata["freed"] for n in graph.nodes if "freed" in n.metadata), None)
        what = (
            f"a graph that the backward at {freed} has already freed" if freed else "a freed graph"
        )
        story = _story(graph, site, lambda node: "freed" in node.metadata)
    elif "modified by an inplace operation" in str(error):
        what = "a graph whose weights an update has changed since"
        story = _story(graph, site, _older_than(update))
        if not story:
            what = "a graph with a tensor that was overwritten in place"
            spoiled = _story(graph, site, _is_overwritten)
            message = f"This backward runs through {what}.{spoiled}"
            fix = "Build a new tensor instead: h = h * mask or torch.where, not h[done] = 0."
            return fault("stale-graph", site, message, fix)
    else:
        return None
    return fault("stale-graph", site, f"This backward runs through {what}.{story}", _FIX)


def outdated(graph: Graph, site: Site, update: int) -> Finding | None:
    """PyTorch cannot tell when weights were changed through `.data`; the audit can."""
    if all(tap.call.update >= tap.call.network.changed_at for tap in graph.taps):
        return None
    story = _story(graph, site, _older_than(update))
    message = f"This backward runs through steps computed with weights that have changed.{story}"
    return fault("stale-graph", site, message, _FIX)


def _story(graph: Graph, site: Site, is_old: Callable[[Node], bool]) -> str:
    """Names the two ends of the edge that leads from the new graph into the old."""
    user = dict.fromkeys(graph.nodes[:1], str(site))
    for node in graph.nodes:
        made = origin(node)
        if made and is_old(node):
            return f" It was made and kept at {made.place}, and reused at {user[node]}."
        for child, _ in node.next_functions:
            user.setdefault(child, made.place if made else user[node])
    return ""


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
