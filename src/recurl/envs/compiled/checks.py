"""Machine code that fails where Python would, and where it could not give Python's result.

Numba wraps integers round, gives NaN for `math.sqrt(-1)`, and never looks for Ctrl-C. `Checked`
emits each statement as Numba does, with a test beside it.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir as llvm
from numba import types
from numba.core import cgutils, ir
from numba.core.analysis import compute_cfg_from_blocks
from numba.core.lowering import Lower
from numba.np.numpy_support import as_dtype

from recurl.envs.compiled import interrupts
from recurl.envs.compiled.lowering import WORD

LINES_PER_FUNCTION = 2**24
REAL = types.Boolean | types.Integer | types.Float

_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)
_WITH_OVERFLOW = {
    operator.add: "sadd_with_overflow",
    operator.sub: "ssub_with_overflow",
    operator.mul: "smul_with_overflow",
}
_OVERFLOW = "OverflowError: an integer does not fit in 64 bits"


class Failure(Exception):
    """What a check raises. Its arguments are the cause and the line, as `Unit.line` gives it."""


class Typed(NamedTuple):
    """A function in Numba's intermediate form, for one tuple of argument types."""

    blocks: dict[int, Any]
    typemap: dict[str, Any]
    calltypes: dict[Any, Any]

    def assignments(self) -> Iterator[Any]:
        for label in sorted(self.blocks):
            yield from self.blocks[label].find_insts(ir.Assign)

    def operations(self) -> list[Any]:
        """The expressions with an operator, in an order that compiling again does not change."""
        values = (assignment.value for assignment in self.assignments())
        return [value for value in values if operation(value)]


@dataclass
class Unit:
    """What the compiler knows of one of the user's functions, as its attribute `unit`."""

    index: int
    is_recursive: bool
    narrow: dict[Any, dict[int, np.dtype]]
    """By argument types and index in `Typed.operations`: the dtype in which NumPy computes."""
    typed: dict[Any, Typed] = field(default_factory=dict)

    def line(self, number: int) -> int:
        """One integer for the function and its line."""
        return LINES_PER_FUNCTION * self.index + number


def operation(value: Any) -> tuple[Any, list[Any]] | None:
    """The operator of an expression, if it has one, and the variables that it is applied to."""
    match getattr(value, "op", None):
        case "unary":
            return value.fn, [value.value]
        case "binop":
            return value.fn, [value.lhs, value.rhs]
        case "inplace_binop":
            return value.immutable_fn, [value.lhs, value.rhs]
    return None


def require(context: Any, builder: Any, holds: Any, cause: str, line: int) -> None:
    with builder.if_then(builder.not_(holds), likely=False):
        context.call_conv.return_user_exc(builder, Failure, (cause, line))


class Checked(Lower):
    def lower_function_body(self) -> Any:
        self._unit: Unit = self.func_ir.func_id.func.unit
        arguments = tuple(self.fndesc.argtypes)
        typed = Typed(self.blocks, self.fndesc.typemap, self.fndesc.calltypes)
        self._unit.typed[arguments], operations = typed, typed.operations()
        narrow = self._unit.narrow.get(arguments, {})
        self._narrow = {id(operations[index]): dtype for index, dtype in narrow.items()}
        loops = compute_cfg_from_blocks(self.blocks).loops()
        self._loop_heads = {id(self.blocks[head].terminator) for head in loops}
        return super().lower_function_body()

    def lower_inst(self, inst: Any) -> None:
        self.loc = inst.loc
        if id(inst) in self._loop_heads:
            self._require(interrupts.may_go_on(self.builder), interrupts.CAUSE)
        if isinstance(inst, ir.SetItem | ir.StaticSetItem):
            array = self.typeof(inst.target.name)
            is_whole = isinstance(array, types.Array) and isinstance(array.dtype, types.Integer)
            if is_whole and self._are_numbers([inst.value]):
                cause = f"OverflowError: an array of {array.dtype} cannot hold this number"
                self._require(self._fits(self._typed(inst.value), as_dtype(array.dtype)), cause)
        super().lower_inst(inst)

    def lower_expr(self, resty: Any, expr: Any) -> Any:
        function, variables = operation(expr) or (None, [])
        if expr.op == "call" and not (expr.kws or expr.vararg):
            function = getattr(self.typeof(expr.func.name), "typing_key", None)
            function, variables = operator.pow if function is pow else function, expr.args
        if not (variables and isinstance(resty, REAL) and self._are_numbers(variables)):
            return super().lower_expr(resty, expr)

        operands, narrow = list(map(self._typed, variables)), self._narrow.get(id(expr))
        is_power = function is operator.pow
        if isinstance(resty, types.Integer):
            self._check_whole(function, operands, resty)
        if narrow is not None and narrow == _FLOAT32:
            value = self._in_float32(function, operands, resty)
        elif is_power and isinstance(resty, types.Float):
            value = self._power(operands, resty)
        else:
            value = super().lower_expr(resty, expr)
        is_math = getattr(function, "__module__", None) == "math"
        if isinstance(resty, types.Float) and (is_power or is_math):
            self._check_domain(operands, (value, resty))
        if narrow is not None and narrow.kind != "f":
            value = self._in_narrow(function, operands, (value, resty), narrow)
        return value

    def _check_whole(self, function: Any, operands: list[Any], result: Any) -> None:
        """For an operation that gives an integer, before it is made."""
        builder = self.builder
        if isinstance(operands[0][1], types.Float):  # `int`, `round`, `math.floor` and the like
            cause = f"OverflowError: NaN, an infinity or so large a number is no {result}"
            return self._require(self._fits(operands[0], as_dtype(result)), cause)
        a, *others = (self._cast(operand, types.int64) for operand in operands)
        if function in (operator.lshift, operator.rshift):
            is_count = builder.icmp_unsigned("<", others[0], WORD(64))
            self._require(is_count, "ValueError: a shift must be by 0 to 63 bits")
        if function is operator.pow:
            cause = "an integer to a negative power is no integer. Write the base as a float"
            self._require(builder.icmp_signed(">=", others[0], WORD(0)), cause)
        if result != types.int64:  # NumPy too wraps uint64 round
            return None
        if function in _WITH_OVERFLOW:
            pair = getattr(builder, _WITH_OVERFLOW[function])(a, *others)
            self._require(builder.not_(builder.extract_value(pair, 1)), _OVERFLOW)
        elif function is operator.lshift:
            back = builder.ashr(builder.shl(a, *others), *others)
            self._require(builder.icmp_signed("==", back, a), _OVERFLOW)
        elif function is operator.pow:
            roughly = self._power(operands, types.float64)
            self._require(self._fits((roughly, types.float64), _INT64), _OVERFLOW)
        elif function in (operator.neg, abs, operator.floordiv):
            self._require(builder.icmp_signed("!=", a, WORD(-(2**63))), _OVERFLOW)
        return None

    def _check_domain(self, operands: list[Any], result: Any) -> None:
        """As in CPython: only NaN may give NaN, and only an infinity or NaN an infinity."""
        builder, infinity = self.builder, llvm.DoubleType()(math.inf)
        absolute = builder.module.declare_intrinsic("llvm.fabs", [infinity.type])
        size, *given = (
            builder.call(absolute, [self._cast(x, types.float64)]) for x in (result, *operands)
        )
        for relation, error in ("<=", "domain"), ("<", "domain or range"):
            holds = builder.fcmp_ordered(relation, size, infinity)
            for other in given:
                excuses = builder.not_(builder.fcmp_ordered(relation, other, infinity))
                holds = builder.or_(holds, excuses)
            self._require(holds, f"ValueError: math {error} error")

    def _in_narrow(self, function: Any, operands: list[Any], result: Any, dtype: np.dtype) -> Any:
        """NumPy cuts bits off in `~` and `<<`. Elsewhere that would be an overflow."""
        kind = "flag" if dtype.kind == "b" else dtype.name
        cause = (
            f"OverflowError: NumPy computes this as a {kind}, which cannot hold the result. "
            f"Convert the {kind} with int(...) first"
        )
        if function in (operator.invert, operator.lshift):
            narrow = getattr(types, dtype.name)
            result = self._cast((self._cast(result, narrow), narrow), result[1]), result[1]
        for number in (*operands, result):
            self._require(self._fits(number, dtype), cause)
        return result[0]

    def _in_float32(self, function: Any, operands: list[Any], result: Any) -> Any:
        single = types.float32
        if function is operator.pow:
            return self._cast((self._power(operands, single), single), result)
        given = types.boolean if isinstance(result, types.Boolean) else single
        emit = self.context.get_function(function, given(*[single] * len(operands)))
        value = emit(self.builder, [self._cast(operand, single) for operand in operands])
        return self._cast((value, given), result)

    def _power(self, operands: list[Any], type_: Any) -> Any:
        """C's `pow`, as in Python. LLVM would turn `x**2` into `x * x`, which rounds otherwise."""
        values = [self._cast(operand, type_) for operand in operands]
        kind = llvm.FunctionType(values[0].type, [values[0].type] * 2)
        name = "powf" if type_ == types.float32 else "pow"
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        function.attributes.add("nobuiltin")
        return self.builder.call(function, values)

    def _fits(self, number: tuple[Any, Any], dtype: np.dtype) -> Any:
        """Whether the integer part of a number is among the values of `dtype`."""
        builder, type_ = self.builder, number[1]
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if isinstance(type_, types.Float):
            value = self._cast(number, types.float64)
            is_above = builder.fcmp_ordered(">", value, value.type(float(low - 1)))
            return builder.and_(is_above, builder.fcmp_ordered("<", value, value.type(high + 1.0)))
        is_signed = getattr(type_, "signed", False)
        value = self._cast(number, types.int64 if is_signed else types.uint64)
        if not is_signed:
            return builder.icmp_unsigned("<=", value, WORD(high))
        is_below = builder.icmp_signed("<=", value, WORD(min(high, 2**63 - 1)))
        return builder.and_(builder.icmp_signed(">=", value, WORD(low)), is_below)

    def _are_numbers(self, variables: list[Any]) -> bool:
        return all(isinstance(self.typeof(variable.name), REAL) for variable in variables)

    def _typed(self, variable: Any) -> tuple[Any, Any]:
        return self.loadvar(variable.name), self.typeof(variable.name)

    def _cast(self, number: tuple[Any, Any], to: Any) -> Any:
        return self.context.cast(self.builder, *number, to)

    def _require(self, holds: Any, cause: str) -> None:
        require(self.context, self.builder, holds, cause, self._unit.line(self.loc.line))
