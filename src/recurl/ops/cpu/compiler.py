"""Translates kernels from Python to LLVM's instructions, statement by statement.

Kernels are written in the part of Python that C has too: `if`, `while`, `for` over a `range`,
arithmetic, and calls. Integers have 64 bits, a boolean is 0 or 1, and a float is a double until it
is stored. A variable has the widest type of all that is assigned to it. Tuples can be returned and
unpacked. Any other name is a constant, whose value is read now.

That is far less than Numba can do, and takes a seventh of its time.
"""

import ast
import builtins
import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from recurl.ops.cpu.pointers import (
    DOUBLE,
    FLOAT,
    INT,
    WORD,
    Kind,
    call,
    external,
    kind_of,
    local,
    offset,
)

_ARITHMETIC: dict[type, tuple[Any, str, str]] = {  # in Python, on integers, and on floats
    ast.Add: (operator.add, "add", "fadd"),
    ast.Sub: (operator.sub, "sub", "fsub"),
    ast.Mult: (operator.mul, "mul", "fmul"),
    ast.Div: (operator.truediv, "", "fdiv"),
    ast.Pow: (operator.pow, "", "pow"),
    ast.FloorDiv: (operator.floordiv, "quotient", ""),
    ast.Mod: (operator.mod, "remainder", ""),
    ast.BitAnd: (operator.and_, "and_", ""),
    ast.BitOr: (operator.or_, "or_", ""),
}
_COMPARISONS = {
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.GtE: ">=",
    ast.Gt: ">",
}
_FROM_LLVM = {math.sqrt: "sqrt", abs: "fabs", math.exp: "exp", math.log: "log"}
_FROM_C = math.tanh, math.log1p, math.expm1


class Value(NamedTuple):
    """What is known only at run time. A variable is one whose `llvm` is its place."""

    kind: Kind
    llvm: Any


class _Widened(Exception):
    """A variable has turned out to need a wider type, so its function is translated again."""


def translate(kernels: Sequence[Any]) -> str:
    """A module of LLVM's that defines these kernels, and declares those that they call."""
    module = ir.Module()
    for kernel in kernels:
        _define(module, kernel.source, kernel.__name__).attributes.add("noinline")
    return str(module)


def _define(module: Any, source: Any, name: str) -> Any:
    result, kinds = _signature(source)
    kind = ir.FunctionType(_llvm(result), [kind.llvm for kind in kinds])
    function, widths = ir.Function(module, kind, name), dict[str, Kind]()
    function.attributes.add("nounwind")
    while True:
        try:
            _Function(function, source, widths).translate()
            return function
        except _Widened:
            function.blocks.clear()


@functools.cache
def _signature(source: Any) -> tuple[Any, list[Kind]]:
    hints = inspect.get_annotations(source)
    return kind_of(hints.pop("return")), [*map(kind_of, hints.values())]


def _llvm(kind: Any) -> Any:
    if isinstance(kind, tuple):
        return ir.LiteralStructType([part.llvm for part in kind])
    return kind.llvm if kind else ir.VoidType()


@functools.cache
def _definitions(module: Any) -> dict[int, ast.FunctionDef]:
    """By their first line."""
    nodes = ast.walk(ast.parse(inspect.getsource(module)))
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef))
    return {
        min([node.lineno, *(x.lineno for x in node.decorator_list)]): node for node in functions
    }


class _Function(ast.NodeVisitor):
    """An expression gives a `Value`, a tuple, or any other object as a constant."""

    def __init__(self, function: Any, source: Any, widths: dict[str, Kind]) -> None:
        self.function, self.source, self.widths = function, source, widths
        self.variables: dict[str, Value] = {}
        self.loops: list[tuple[Any, Any]] = []  # where `continue` and `break` go
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.builder.branch(start := function.append_basic_block())
        self.builder.position_at_end(start)

    def translate(self) -> None:
        code, (result, kinds) = self.source.__code__, _signature(self.source)
        for name, kind, argument in zip(code.co_varnames, kinds, self.function.args, strict=False):
            self.assign(ast.Name(name), Value(kind, argument))
        self.run(_definitions(inspect.getmodule(self.source))[code.co_firstlineno].body)
        self.builder.unreachable() if result else self.builder.ret_void()

    def run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            try:
                self.visit(statement)
            except (TypeError, KeyError, ValueError, AttributeError) as error:
                place = f"{self.source.__code__.co_filename}:{statement.lineno}"
                raise SyntaxError(f"A kernel cannot do this, in {place}: {error}") from error

    def generic_visit(self, node: ast.AST) -> Any:
        raise TypeError(ast.unparse(node))

    # Types.

    def typed(self, x: Any) -> Value:
        if isinstance(x, Value):
            return x
        return Value(INT, WORD(int(x))) if isinstance(x, int) else Value(FLOAT, DOUBLE(float(x)))

    def convert(self, x: Any, kind: Any) -> Any:
        if isinstance(kind, tuple):
            whole = _llvm(kind)(None)
            for index, (part, own) in enumerate(zip(x, kind, strict=True)):
                whole = self.builder.insert_value(whole, self.convert(part, own), index)
            return whole
        given, value = self.typed(x)
        if given is kind:
            return value
        if given.rank is None and kind is INT:
            return self.builder.ptrtoint(value, WORD)
        if given.rank is None or kind.rank is None or given.rank > kind.rank:
            raise TypeError(f"{given.name} stands where {kind.name} must")
        if given is INT:
            value = self.builder.sitofp(value, DOUBLE) if isinstance(x, Value) else DOUBLE(float(x))
        if kind is FLOAT:
            return value
        lane, lanes = self.builder.fptrunc(value, kind.llvm.element), kind.llvm.count
        first = self.builder.insert_element(kind.llvm(None), lane, WORD(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), lanes)(None))

    def wider(self, *values: Any) -> Kind:
        return max((self.typed(x).kind for x in values), key=lambda kind: kind.rank or 0)

    def truth(self, x: Any) -> Any:
        return self.compare("!=", Value(INT, self.convert(x, INT)), 0)

    def compare(self, relation: str, a: Any, b: Any) -> Any:
        kind, builder = self.wider(a, b), self.builder
        on_floats = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
        compare = builder.icmp_signed if kind is INT else on_floats
        return compare(relation, self.convert(a, kind), self.convert(b, kind))

    def boolean(self, bit: Any) -> Value:
        return Value(INT, self.builder.zext(bit, WORD))

    # Statements.

    def place_of(self, owner: Value, node: Any) -> Value:
        """Of `p[i]` or `r.name`, with the type of what is there."""
        kind, pointer = owner
        if isinstance(node, ast.Attribute):
            item, size = kind.fields[node.attr], WORD(8 * [*kind.fields].index(node.attr))
            return Value(item, offset(self.builder, pointer, size, item.llvm))
        items = self.builder.bitcast(pointer, kind.stored.as_pointer())
        index = self.convert(self.visit(node.slice), INT)
        return Value(kind.item, self.builder.gep(items, [index]))

    def assign(self, target: ast.expr, x: Any) -> None:
        if isinstance(target, ast.Tuple):
            for part, own in zip(target.elts, x, strict=True):
                self.assign(part, own)
            return
        if not isinstance(target, ast.Name):
            kind, place = self.place_of(self.visit(target.value), target)  # type: ignore[attr-defined]
        else:
            given = self.typed(x).kind
            kind = self.widths.setdefault(target.id, given)
            if kind.rank is not None and (given.rank or 0) > kind.rank:
                self.widths[target.id] = given
                raise _Widened
            if target.id not in self.variables:
                self.variables[target.id] = Value(kind, local(self.builder, kind.llvm))
            place = self.variables[target.id].llvm
        narrow = self.builder.fptrunc if kind is FLOAT else self.builder.trunc
        self.builder.store(narrow(self.convert(x, kind), place.type.pointee), place)

    def visit_Assign(self, node: ast.Assign) -> None:
        x = self.visit(node.value)
        for target in node.targets:
            self.assign(target, x)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.assign(node.target, self.visit(ast.BinOp(node.target, node.op, node.value)))

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def visit_If(self, node: ast.If) -> None:
        with self.builder.if_else(self.truth(self.visit(node.test))) as branches:
            for branch, statements in zip(branches, (node.body, node.orelse), strict=True):
                with branch:
                    self.run(statements)

    def loop(self, node: Any, goes_on: Callable[[], Any]) -> None:
        if node.orelse:
            raise TypeError("a loop's else")
        head, body, end = (self.function.append_basic_block() for _ in range(3))
        self.jump(head, head)
        self.builder.cbranch(goes_on(), body, end)
        self.builder.position_at_end(body)
        self.loops.append((head, end))
        self.run(node.body)
        self.jump(self.loops.pop()[0], end)

    def jump(self, target: Any, then: Any = None) -> None:
        self.builder.branch(target)
        self.builder.position_at_end(then or self.function.append_basic_block())

    def visit_While(self, node: ast.While) -> None:
        self.loop(node, lambda: self.truth(self.visit(node.test)))

    def visit_For(self, node: Any) -> None:
        if self.visit(node.iter.func) is not range:
            raise TypeError("a loop over anything but a range")
        given, builder = [self.convert(self.visit(x), INT) for x in node.iter.args], self.builder
        start, stop, step = [*[WORD(0)] * (len(given) == 1), *given, WORD(1)][:3]
        builder.store(start, counter := local(builder, WORD))

        def goes_on() -> Any:
            index = builder.load(counter)
            tests = (step, WORD(0)), (stop, index), (index, stop)
            is_within = builder.select(*[builder.icmp_signed(">", *pair) for pair in tests])
            with builder.if_then(is_within):
                self.assign(node.target, Value(INT, index))
                builder.store(builder.add(index, step, flags=["nsw"]), counter)
            return is_within

        self.loop(node, goes_on)

    def visit_Continue(self, node: ast.Continue) -> None:
        self.jump(self.loops[-1][0])

    def visit_Break(self, node: ast.Break) -> None:
        self.jump(self.loops[-1][1])

    def visit_Return(self, node: ast.Return) -> None:
        if node.value:
            self.builder.ret(self.convert(self.visit(node.value), _signature(self.source)[0]))
        else:
            self.builder.ret_void()
        self.builder.position_at_end(self.function.append_basic_block())

    # Expressions.

    def visit_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def visit_Tuple(self, node: ast.Tuple) -> Any:
        return tuple(map(self.visit, node.elts))

    def visit_Name(self, node: ast.Name) -> Any:
        if node.id in self.source.__code__.co_varnames:
            return self.read(self.variables[node.id])
        return self.source.__globals__.get(node.id, vars(builtins).get(node.id))

    def read(self, place: Value) -> Value:
        widen = self.builder.fpext if place.kind is FLOAT else self.builder.sext
        return Value(place.kind, widen(self.builder.load(place.llvm), place.kind.llvm))

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if not isinstance(owner := self.visit(node.value), Value):
            return getattr(owner, node.attr)
        return self.read(self.place_of(owner, node))

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        if type(owner := self.visit(node.value)) is tuple:
            return owner[self.visit(node.slice)]
        return self.read(self.place_of(owner, node))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        a, b, builder = self.visit(node.left), self.visit(node.right), self.builder
        in_python, on_integers, on_floats = _ARITHMETIC[type(node.op)]
        if not (isinstance(a, Value) or isinstance(b, Value)):
            return in_python(a, b)
        if (kind := self.typed(a).kind).rank is None and isinstance(node.op, ast.Add):
            item = kind.stored or ir.ArrayType(WORD, len(kind.fields))
            items = builder.gep(builder.bitcast(a.llvm, item.as_pointer()), [self.convert(b, INT)])
            return Value(kind, builder.bitcast(items, kind.llvm))
        kind = self.wider(a, b, 0 if on_integers else 0.0)
        a, b = self.convert(a, kind), self.convert(b, kind)
        if kind is INT and isinstance(node.op, ast.FloorDiv | ast.Mod):
            return Value(INT, _divided(builder, a, b)[on_integers])
        if kind is INT:  # no overflow, which lets LLVM simplify the indices of loops
            return Value(INT, getattr(builder, on_integers)(a, b, flags=["nsw"] * bool(on_floats)))
        if on_floats == "pow":
            return Value(FLOAT, external(builder, "pow", DOUBLE, a, b))
        return Value(kind, getattr(builder, on_floats)(a, b))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return self.boolean(self.builder.not_(self.truth(self.visit(node.operand))))
        sign = {ast.USub: -1, ast.UAdd: 1}[type(node.op)]
        return self.visit(ast.BinOp(ast.Constant(sign), ast.Mult(), node.operand))

    def visit_Compare(self, node: ast.Compare) -> Value:
        """Unlike in Python, all terms of a chain are evaluated."""
        terms = [*map(self.visit, (node.left, *node.comparators))]
        bits = map(self.compare, (_COMPARISONS[type(x)] for x in node.ops), terms, terms[1:])
        return self.boolean(functools.reduce(self.builder.and_, bits))

    def either(self, bit: Any, *branches: Callable[[], Any]) -> Value:
        """The value of the first of two branches if `bit`, and else of the second."""
        starts, found = [self.function.append_basic_block() for _ in branches], []
        self.builder.cbranch(bit, *starts)
        for start, branch in zip(starts, branches, strict=True):
            self.builder.position_at_end(start)
            found.append((branch(), self.builder.block))
        kind, end = self.wider(*[x for x, _ in found]), self.function.append_basic_block()
        result = ir.IRBuilder(end).phi(kind.llvm)
        for x, block in found:
            self.builder.position_at_end(block)
            result.add_incoming(self.convert(x, kind), block)
            self.jump(end, end)
        return Value(kind, result)

    def visit_IfExp(self, node: ast.IfExp) -> Value:
        branches = (functools.partial(self.visit, x) for x in (node.body, node.orelse))
        return self.either(self.truth(self.visit(node.test)), *branches)

    def visit_BoolOp(self, node: ast.BoolOp) -> Value:
        first = Value(INT, self.convert(self.visit(node.values[0]), INT))
        if len(node.values) == 1:
            return first
        branches = [lambda: first, lambda: self.visit(ast.BoolOp(node.op, node.values[1:]))]
        return self.either(
            self.truth(first), *branches[:: 1 if isinstance(node.op, ast.Or) else -1]
        )

    def visit_Call(self, node: ast.Call) -> Any:
        callee, given, builder = self.visit(node.func), [*map(self.visit, node.args)], self.builder
        if node.keywords:
            raise TypeError("a keyword")
        if not (hasattr(callee, "emits") or hasattr(callee, "source")):
            return self.built_in(callee, *given)
        result, kinds = getattr(callee, "emits", None) or _signature(callee.source)
        given = [self.convert(x, kind) for x, kind in zip(given, kinds, strict=True)]
        if hasattr(callee, "emits"):
            return Value(result, callee(builder, *given))
        name = callee.__name__
        if callee.source is callee:  # it is `inline`, so each module has a copy of its own
            name = f"{callee.__module__}.{name}"
            if name not in builder.module.globals:
                copy = _define(builder.module, callee, name)
                copy.linkage = "internal"
                copy.attributes.add("alwaysinline")
        value = external(builder, name, _llvm(result), *given)
        if isinstance(result, tuple):
            return tuple(Value(x, builder.extract_value(value, i)) for i, x in enumerate(result))
        return Value(result, value)

    def built_in(self, callee: Any, *given: Any) -> Any:
        builder = self.builder
        if callee is call:
            words = [self.convert(x, INT) for x in (given[0], *given[1])]
            kind = ir.FunctionType(WORD, [WORD] * len(given[1])).as_pointer()
            return Value(INT, builder.call(builder.inttoptr(words[0], kind), words[1:]))
        if not any(isinstance(x, Value) for x in given):
            return callee(*given)
        if callee in (min, max):
            kind = self.wider(*given)
            a, b = (Value(kind, self.convert(x, kind)) for x in given)
            is_better = self.compare("<" if callee is min else ">", b, a)
            return Value(kind, builder.select(is_better, b.llvm, a.llvm))
        (x,) = (self.convert(x, FLOAT) for x in given)
        if callee is int:
            return Value(INT, builder.fptosi(x, WORD))
        if callee is np.float32:
            return Value(FLOAT, builder.fpext(builder.fptrunc(x, ir.FloatType()), DOUBLE))
        if callee is math.isfinite:
            return self.boolean(self.compare("<", self.built_in(abs, *given), math.inf))
        name = callee.__name__ if callee in _FROM_C else f"llvm.{_FROM_LLVM[callee]}.f64"
        return Value(FLOAT, external(builder, name, DOUBLE, x))


def _divided(builder: Any, a: Any, b: Any) -> dict[str, Any]:
    """As Python divides integers: the quotient is rounded down."""
    if isinstance(b, ir.Constant) and b.constant > 0 and b.constant.bit_count() == 1:
        quotient = builder.ashr(a, WORD(b.constant.bit_length() - 1))
    else:
        rest = builder.srem(a, b)
        is_above = builder.icmp_signed("<", builder.xor(rest, b), WORD(0))
        is_above = builder.and_(is_above, builder.icmp_signed("!=", rest, WORD(0)))
        quotient = builder.sub(builder.sdiv(a, b), builder.zext(is_above, WORD))
    return {"quotient": quotient, "remainder": builder.sub(a, builder.mul(quotient, b))}
