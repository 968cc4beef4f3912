"""Finds lines in the user's source that no tensor operation points to. No verdict rests on it."""

import ast
import linecache
import os
import re
import sys
from collections.abc import Iterable, Iterator

from recurl.auditing.sites import Site, is_users

NEARBY = 10
"""So many statements are searched for the one that made an index."""
_DISCOUNT = re.compile(r"(?i)gamma|discount|lambda|\b0\.[89]")
_SYNC = re.compile(
    r"load_state_dict\(|copy_\(|lerp|mul_\(|\.data = |deepcopy\(|polyak|soft_?update"
)


def recurrence(near: Iterable[Site]) -> Site | None:
    """The statement that sums discounted terms in a loop, as `G = r + gamma * G` does."""
    near = list(near)
    found = [site for file in _files(near) for site in _recurrences(file)]
    for is_close in (
        lambda site: any(site[:2] == other[:2] for other in near),
        lambda site: any(site.file == other.file for other in near),
        lambda site: len(found) == 1,
    ):
        if close := next(filter(is_close, found), None):
            return close
    return None


def state_assignments(stack: Iterable[Site]) -> list[Site]:
    """For a call like `y, h = net(x, h)`, the other statements in loops that assign to `h`."""
    for site in reversed([site for site in stack if is_users(site.file)]):
        statements = _statements(site.file, (ast.For, ast.While))
        for call in (s for s in statements if s.lineno <= site.line <= (s.end_lineno or 0)):
            if carried := _names(call, ast.Load) & _names(call, ast.Store):
                others = (s for s in statements if s is not call and carried & _names(s, ast.Store))
                return [Site(site.file, statement.lineno) for statement in others]
    return []


def index_assignment(site: Site | None) -> Site | None:
    """For a statement like `x = data[rows]`, the last one above it that assigns to `rows`."""
    if site is None:
        return None
    above = [s for s in _statements(site.file, (ast.Module,)) if s.lineno <= site.line]
    picks = (n.slice for s in above[-1:] for n in ast.walk(s) if isinstance(n, ast.Subscript))
    indices = {name for index in picks for name in _names(index, ast.Load)}
    made = (s for s in above[-2::-1][:NEARBY] if indices & _names(s, ast.Store))
    return next((Site(site.file, statement.lineno) for statement in made), site)


def copies_weights_later(near: Iterable[Site], executed: Iterable[Site]) -> bool:
    """Whether a loop or a function has a statement that may copy weights, and has not run yet."""
    ran = {site[:2] for site in executed}
    return any(
        _SYNC.search(ast.unparse(statement))
        and ran.isdisjoint(
            (file, n) for n in range(statement.lineno, (statement.end_lineno or 0) + 1)
        )
        for file in _files(list(near))
        for statement in _statements(file, (ast.For, ast.While, ast.FunctionDef))
    )


def _names(node: ast.AST, context: type) -> set[str]:
    found = (n for n in ast.walk(node) if isinstance(n, ast.Name | ast.Attribute))
    return {ast.unparse(name) for name in found if isinstance(name.ctx, context)}


def _recurrences(file: str) -> Iterator[Site]:
    def name_of(node: ast.expr) -> str:
        return name_of(node.value) if isinstance(node, ast.Subscript) else ast.unparse(node)

    for statement in _statements(file, (ast.For, ast.While)):
        if isinstance(statement, ast.Assign):
            written = set(map(name_of, statement.targets))
            nodes = list(ast.walk(statement.value))
            products = [n for n in nodes if isinstance(getattr(n, "op", None), ast.Mult)]
            factors = (n for p in products for n in ast.walk(p) if isinstance(n, ast.expr))
            if (
                any(isinstance(node, ast.Add) for node in nodes)
                and written.intersection(map(name_of, factors))
                and _DISCOUNT.search(ast.unparse(statement.value))
                and not re.search(
                    r"\(1(\.0?)? - 0\.|0\.0\d+ \*", ast.unparse(statement)
                )  # an average
            ):
                yield Site(file, statement.lineno)


def _statements(file: str, inside: tuple[type, ...]) -> list[ast.Assign | ast.Expr]:
    """The simple statements in blocks of these kinds, but not those of constructors."""

    def search(node: ast.AST, is_inside: bool) -> Iterator[ast.Assign | ast.Expr]:
        if is_inside and isinstance(node, ast.Assign | ast.Expr):
            yield node
        elif getattr(node, "name", "") != "__init__":
            for child in ast.iter_child_nodes(node):
                yield from search(child, is_inside or isinstance(node, inside))

    try:
        return list(search(ast.parse("".join(linecache.getlines(file))), False))
    except (SyntaxError, ValueError):
        return []


def _files(near: list[Site]) -> list[str]:
    """The user's files among these, and the imported ones in or below their folders."""
    given = [site.file for site in near if site.file and is_users(site.file)]
    folders = tuple(os.path.dirname(file) + os.sep for file in given)
    modules = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    imported = (str(names.get("__file__")) for names in modules)
    others = (file for file in imported if file.startswith(folders) and is_users(file))
    return list(dict.fromkeys([*given, *others]))
