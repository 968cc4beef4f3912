"""More passes of Numba's compiler, which make a user's function behave as it does in Python.

They refuse what would differ silently, guard against unset variables and endless recursion, and
note each line as it runs, for the sake of errors. `checks` then emits the machine code.
"""

import dis
import inspect
import random
import sys
from typing import Any

import numpy as np
from numba import types
from numba.core import analysis, errors, ir, ir_utils
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.postproc import PostProcessor
from numba.core.typed_passes import NativeLowering, NopythonTypeInference
from numba.core.untyped_passes import InlineClosureLikes
from numba.extending import intrinsic

from recurl.envs.compiled import interrupts
from recurl.envs.compiled.checks import Checked, Unit, require
from recurl.envs.compiled.layout import LINE, Array
from recurl.envs.compiled.lowering import WORD, GroupType, keep_array

_DEPTH = "recursion_depth_"  # a further parameter of each recursive function
_DEEPEST = 10_000  # a thread's stack holds this many calls
_MAY_RAISE = ("call", "getitem", "static_getitem", "binop", "inplace_binop", "exhaust_iter")
_ASSIGNABLE = {"b": types.Boolean, "i": types.Boolean | types.Integer}
_GLOBAL_GENERATORS = np.random.RandomState | random.Random


def prepare(function: Any, unit: Unit) -> None:
    """Makes a copy of a user's function ready for `Pipeline`."""
    function.unit = unit
    if unit.is_recursive:
        signature = inspect.signature(function)
        depth = inspect.Parameter(_DEPTH, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=0)
        function.__signature__ = signature.replace(
            parameters=[*signature.parameters.values(), depth]
        )


class Pipeline(CompilerBase):
    def define_pipelines(self) -> list[Any]:
        passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(_Guards, InlineClosureLikes)
        passes.add_pass_after(_AsInPython, NopythonTypeInference)
        passes.passes = [
            (_CheckedLowering if kind is NativeLowering else kind, text)
            for kind, text in passes.passes
        ]
        passes.finalize()
        return [passes]


@register_pass(mutates_CFG=True, analysis_only=False)
class _CheckedLowering(NativeLowering):
    _name = "recurl_checked_lowering"
    lowering_class = Checked


@register_pass(mutates_CFG=False, analysis_only=False)
class _Guards(FunctionPass):
    _name = "recurl_guards"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        function, blocks = state.func_id.func, state.func_ir.blocks
        if function.unit.is_recursive:
            _guard_depth(state.func_ir, function.unit)
        for name in _maybe_unset(blocks, function):
            _guard_variable(blocks, name, function.unit)
        state.func_ir._definitions = ir_utils.build_definitions(blocks)
        PostProcessor(state.func_ir).run()
        state.typingctx.refresh()  # for the new intrinsics
        return True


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


def _maybe_unset(blocks: Any, function: Any) -> list[str]:
    """The variables that some path reads before it has set them."""
    uses = analysis.compute_use_defs(blocks)
    live, known = {label: set(names) for label, names in uses.usemap.items()}, -1
    while known < (known := sum(map(len, live.values()))):
        for label, block in reversed(blocks.items()):
            for target in block.terminator.get_targets():
                live[label] |= live[target] - uses.defmap[label]
    # From Python 3.12 on, a comprehension puts its variable's outer value aside, set or not.
    steps = dis.get_instructions(function)
    put_aside = {step.argval for step in steps if step.opname == "LOAD_FAST_AND_CLEAR"}
    names = (name for name in live[min(blocks)] if not name.startswith("$"))
    return sorted(name for name in names if name.partition(".")[0] not in put_aside)


def _guard_variable(blocks: Any, name: str, unit: Unit) -> None:
    entry = blocks[min(blocks)]
    is_set = entry.scope.redefine("is_set", entry.loc)
    cause = f"UnboundLocalError: {name.partition('.')[0]!r} is read before it is set"
    for block in blocks.values():
        body = []
        for statement in block.body:
            where, is_assignment = statement.loc, isinstance(statement, ir.Assign)
            read = [variable.name for variable in statement.list_vars()]
            sets_it = is_assignment and statement.target.name == name
            if read.count(name) > sets_it:
                guard = _requirement(cause, unit.line(where.line))
                body += _call(guard, is_set, block.scope, where)
            body += [statement, *[ir.Assign(ir.Const(True, where), is_set, where)] * sets_it]
        block.body = body
    entry.body.insert(0, ir.Assign(ir.Const(False, entry.loc), is_set, entry.loc))


def _guard_depth(function_ir: Any, unit: Unit) -> None:
    """Each call of a recursive function passes on the depth, which is one more than it got."""
    for block in function_ir.blocks.values():
        body = []
        for statement in block.body:
            call: Any = statement.value if isinstance(statement, ir.Assign) else None
            if getattr(call, "op", None) == "call" and _is_recursive(function_ir, call.func):
                deeper, depth = _deeper(unit.line(call.loc.line)), block.scope.get_exact(_DEPTH)
                body += _call(deeper, depth, block.scope, call.loc)
                call.kws = (*call.kws, (_DEPTH, body[-1].target))
            body.append(statement)
        block.body = body


def _is_recursive(function_ir: Any, callee: Any) -> bool:
    try:
        return bool(function_ir.infer_constant(callee).py_func.unit.is_recursive)
    except (errors.ConstantInferenceError, AttributeError):
        return False


def _call(function: Any, argument: Any, scope: Any, where: Any) -> list[Any]:
    callee, result = scope.make_temp(where), scope.make_temp(where)
    return [
        ir.Assign(ir.Global("guard", function, where), callee, where),
        ir.Assign(ir.Expr.call(callee, [argument], (), where), result, where),
    ]


def _requirement(cause: str, line: int) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        require(context, builder, arguments[0], cause, line)
        return context.get_dummy_value()

    return intrinsic(lambda _, holds: (types.none(types.boolean), generate))


def _deeper(line: int) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        has_room = builder.icmp_signed(
            "<", *arguments, WORD(min(sys.getrecursionlimit(), _DEEPEST))
        )
        require(context, builder, has_room, "RecursionError: too many calls within calls", line)
        require(context, builder, interrupts.may_go_on(builder), interrupts.CAUSE, line)
        return builder.add(*arguments, WORD(1))

    return intrinsic(lambda _, depth: (types.int64(types.int64), generate))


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
            number = state.func_id.func.unit.line(where.line)
            note = ir.SetAttr(env, LINE, line, where)
            body += [ir.Assign(ir.Const(number, where), line, where), note]
            state.typemap[line.name] = types.int64
            state.calltypes[note] = types.none(state.typemap[env.name], types.int64)
        if operation == "call":  # a helper notes lines of its own
            noted = None
        body.append(statement)
    block.body = body
