"""One more pass of Numba's compiler, which makes a user's function behave as it does in Python.

It refuses what would differ silently, and notes each line as it runs, for the sake of errors.
"""

import operator
import random
from typing import Any

import numpy as np
from numba import types
from numba.core import errors, ir
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.typed_passes import NopythonTypeInference

from recurl.envs.compiled.layout import LINE, Array
from recurl.envs.compiled.lowering import GroupType, keep_array, power

LINES_PER_FUNCTION = 2**24
"""A noted line is `LINES_PER_FUNCTION * function.index + line`."""

_MAY_RAISE = ("call", "getitem", "static_getitem", "binop", "inplace_binop", "exhaust_iter")
_ASSIGNABLE = {"b": types.Boolean, "i": types.Boolean | types.Integer}
_GLOBAL_GENERATORS = np.random.RandomState | random.Random


class Pipeline(CompilerBase):
    def define_pipelines(self) -> list[Any]:
        passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(_AsInPython, NopythonTypeInference)
        passes.finalize()
        return [passes]


@register_pass(mutates_CFG=False, analysis_only=False)
class _AsInPython(FunctionPass):
    _name = "recurl_as_in_python"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        blocks = list(state.func_ir.blocks.values())
        for block in blocks:
            for statement in block.body:
                if problem := _problem(statement, state.typemap):
                    raise errors.TypingError(problem, loc=statement.loc)
            for expression in block.find_exprs("binop"):
                _use_c_power(expression, state)
        arguments = [
            assignment.target
            for block in blocks
            for assignment in block.find_insts(ir.Assign)
            if isinstance(assignment.value, ir.Arg)
        ]
        for argument in arguments:
            if LINE in getattr(state.typemap[argument.name], "parts", ()):
                for block in blocks:
                    _note_lines(block, argument, state)
                break
        return True


def _problem(statement: Any, typemap: Any) -> str | None:
    if isinstance(statement, ir.SetAttr) and isinstance(typemap[statement.target.name], GroupType):
        name, value = statement.attr, types.unliteral(typemap[statement.value.name])
        part = typemap[statement.target.name].parts[name]
        if not part.is_writable:
            return f"{name} is among the env's constants. To change it, move it to the state."
        if isinstance(part, Array):
            return None if isinstance(value, types.Array) else keep_array(name)
        if not isinstance(value, _ASSIGNABLE.get(part.dtype.kind, types.Boolean | types.Number)):
            return (
                f"{name} is declared as {part.dtype}, and cannot hold {value}. "
                "Its first value in the state sets its type: write 0.0 for a float."
            )
    is_store = isinstance(statement, ir.SetItem | ir.StaticSetItem)
    value = statement.value if isinstance(statement, ir.Assign) else None
    if is_store or getattr(value, "op", "").endswith("getitem"):
        indexed = statement.target if is_store else statement.value.value
        if isinstance(typemap[indexed.name], types.NumpyFlatType):
            return "An index into .flat cannot be checked. Use .ravel() instead."
    if isinstance(value, ir.Expr) and value.op == "call":
        function = getattr(typemap[value.func.name], "typing_key", None)
        is_method = isinstance(getattr(function, "__self__", None), _GLOBAL_GENERATORS)
        if is_method or str(getattr(function, "__module__", "")).startswith("numpy.random"):
            return "A global generator would ignore the seed. Draw from the argument rng."
    return None


def _use_c_power(expression: Any, state: Any) -> None:
    result = state.calltypes[expression].return_type
    if expression.fn is operator.pow and isinstance(result, types.Float):
        expression.fn, expression.static_lhs, expression.static_rhs = power, *[ir.UNDEFINED] * 2
        del state.calltypes[expression]
        state.calltypes[expression] = result(result, result)


def _note_lines(block: Any, env: Any, state: Any) -> None:
    body, noted = [], None
    for statement in block.body:
        operation = getattr(statement.value, "op", None) if type(statement) is ir.Assign else None
        may_raise = operation in _MAY_RAISE or isinstance(
            statement, ir.SetItem | ir.StaticSetItem | ir.SetAttr | ir.Raise | ir.StaticRaise
        )
        may_raise = may_raise or isinstance(statement, ir.DynamicRaise)
        if may_raise and (where := statement.loc).line != noted:
            noted, line = where.line, block.scope.make_temp(where)
            number = LINES_PER_FUNCTION * state.func_id.func.index + where.line
            note = ir.SetAttr(env, LINE, line, where)
            body += [ir.Assign(ir.Const(number, where), line, where), note]
            state.typemap[line.name] = types.int64
            state.calltypes[note] = types.none(state.typemap[env.name], types.int64)
        if operation == "call":  # a helper notes lines of its own
            noted = None
        body.append(statement)
    block.body = body
