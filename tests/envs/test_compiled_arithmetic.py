"""A compiled step gives what its Python form gives, or an error with its line."""

import math
import warnings
from typing import NamedTuple

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import recurl
from recurl import RecurlError
from recurl.envs.maker import EnvMaker

ARRAYS = {"n": np.int64, "i8": np.int8, "u8": np.uint8, "f32": np.float32, "f": float, "b": bool}
STATE = dict(i=0, j=0, x=0.0, y=0.0, **{name: np.zeros(2, kind) for name, kind in ARRAYS.items()})


def idle(env, obs, rng):
    pass


class Forms:
    """One compiled env and one in Python, each of whose actions runs one of `statements`."""

    def __init__(self, statements):
        lines = ["def step(e, action, obs, rng):", "    r = 0.0"]
        for index, statement in enumerate(statements):
            statement = statement if "r = " in statement else f"r = {statement}"
            lines.append(f"    if action == {index}: {statement}; return float(r), False, False")
        names, self.statements = dict(globals()), list(statements)
        exec("\n".join([*lines, "    return r, False, False"]), names)
        both = spaces.Box(0, 1, (1,)), spaces.Discrete(len(statements))
        maker = EnvMaker(lambda: recurl.CompiledEnv(idle, names["step"], *both, state=STATE), {})
        self.batch, self.env = maker.open(1, 1, False), maker.factory()

    def compiled(self, statement, **state):
        """The reward, or the error."""
        self.batch.reset(0)
        for name, value in (STATE | state).items():
            setattr(self.batch.envs[0], name, value)
        try:
            return self.batch.step(np.array([self.statements.index(statement)])).reward[0]
        except RecurlError as error:
            return error

    def in_python(self, statement, **state):
        """The reward, or None for an error."""
        for name, value in (STATE | state).items():
            setattr(self.env, name, value)
        with warnings.catch_warnings(action="ignore"):
            try:
                return self.env.step(self.statements.index(statement))[1]
            except (ArithmeticError, ValueError, TypeError, NameError):
                return None


def sign(x):
    return (x > 0) - (x < 0)


def count(a, b):
    return (a > 0) + (b > 0)


def pair(e):
    return e.i, e.u8[0] + 1


def last(cells):
    for cell in cells:
        found = cell
    return found


class Cell(NamedTuple):
    row: int
    height: np.uint8


CELL = Cell(100, np.uint8(100))

# With the state, and what the error says; or with the value of both forms.
CASES = {
    "e.i + e.j": (dict(i=2**62, j=2**62), "does not fit in 64 bits"),
    "e.i - e.j": (dict(i=-(2**63), j=1), "does not fit in 64 bits"),
    "e.i * e.j % 7": (dict(i=2**40, j=2**40), "does not fit in 64 bits"),
    "r = e.i; r *= e.j": (dict(i=2**40, j=2**40), "does not fit in 64 bits"),
    "e.i ** e.j": (dict(i=10, j=19), "does not fit in 64 bits"),
    "pow(e.i, 3)": (dict(i=2**21), "does not fit in 64 bits"),
    "2 ** e.j": (dict(j=-1), "negative power"),
    "e.i << e.j": (dict(i=3, j=62), "does not fit in 64 bits"),
    "e.i >> e.j": (dict(i=3, j=-1), "a shift must be"),
    "-e.i": (dict(i=-(2**63)), "does not fit in 64 bits"),
    "e.i // e.j": (dict(i=-7, j=2), -4),
    "e.i % e.j": (dict(i=-7, j=2), 1),
    "e.x // e.y + e.x % e.y": (dict(x=-7.5, y=2.0), -3.5),
    "int(e.x)": (dict(x=math.nan), "is no int64"),
    "round(e.x)": (dict(x=math.inf), "is no int64"),
    "math.floor(e.x)": (dict(x=1e19), "is no int64"),
    "math.sqrt(e.x) > 1": (dict(x=-1.0), "math domain error"),
    "max(-5.0, math.log(e.x))": (dict(x=0.0), "math domain or range error"),
    "min(1.0, math.exp(e.x))": (dict(x=1000.0), "math domain or range error"),
    "math.sin(e.x)": (dict(x=math.inf), "math domain error"),
    "math.exp(e.x)": (dict(x=-math.inf), 0),
    "e.x ** e.y": (dict(x=-8.0, y=0.5), "math domain error"),
    "r = e.x; r **= -1": (dict(x=0.0), "math domain or range error"),
    "max(e.x, e.y)": (dict(x=1.0, y=math.nan), 1),
    "min(e.x, e.y)": (dict(x=1.0, y=math.nan), 1),
    "(e.i > 0) + (e.j > 0)": (dict(i=1, j=1), 2),
    "sign(e.x)": (dict(x=-3.0), -1),
    "(e.f[0] > 0) + (e.f[1] > 0)": (dict(f=np.ones(2)), "computes this as a flag"),
    "count(e.f[0], e.f[1])": (dict(f=np.ones(2)), "computes this as a flag"),
    "(rng.integers(1) == 0) + True": ({}, "computes this as a flag"),
    "(rng.random() < 2) + True": ({}, 2),
    "int(e.b[0]) + e.b[1]": (dict(b=np.ones(2, bool)), 2),
    "e.i = e.n[0]; r = (e.i > 0) + (e.i > 0)": (dict(n=np.ones(2, int)), 2),
    "e.u8[0] - e.u8[1]": (dict(u8=np.uint8([1, 2])), "computes this as a uint8"),
    "e.i8[0] * e.n[0]": (dict(i8=np.int8([100, 0]), n=np.array([100, 0])), 10_000),
    "~e.u8[0]": (dict(u8=np.uint8([1, 2])), 254),
    "e.i8[0] = e.i; r = e.i8[0]": (dict(i=300), "int8 cannot hold"),
    "e.n[0] = e.x; r = e.n[0]": (dict(x=math.nan), "int64 cannot hold"),
    "last(e.n[: e.i])": (dict(i=0), "UnboundLocalError: 'found'"),
}
if np.lib.NumpyVersion(np.__version__) >= "2.0.0":  # a Python number takes NumPy's dtype
    CASES |= {
        "(e.i8[0] + 1) * 100": (dict(i8=np.int8([1, 0])), "computes this as a int8"),
        "a, b = pair(e); r = a * 100 + int(b)": (dict(i=100), 10_001),
        "a, b = pair(e); r = b * 200": (dict(u8=np.uint8([1, 0])), "computes this as a uint8"),
        "CELL.row * 3": ({}, 300),
        "CELL.height * 3": ({}, "computes this as a uint8"),
        "e.u8[0] << 7": (dict(u8=np.uint8([3, 0])), 128),
        "e.f32[0] == e.x": (dict(f32=np.float32([0.1, 0]), x=0.1), 1),
        "e.f32[0] * e.x + 0.3": (
            dict(f32=np.float32([0.1, 0]), x=0.7),
            np.float32(0.1) * np.float32(0.7) + np.float32(0.3),
        ),
    }


@pytest.fixture(scope="module")
def forms():
    return Forms(CASES)


@pytest.mark.slow
@pytest.mark.parametrize("statement", CASES)
def test_a_statement_gives_pythons_value_or_an_error_with_its_line(forms, statement):
    state, expected = CASES[statement]
    found = forms.compiled(statement, **state)
    if isinstance(expected, str):
        assert expected in str(found)
        helpers = {"count(": count, "last(": last}
        lines = [f.__code__.co_firstlineno for k, f in helpers.items() if k in statement]
        line = lines[0] + (3 if "last" in statement else 1) if lines else None
        assert f"line {line or 3 + forms.statements.index(statement)}" in str(found)
    else:
        assert found == expected == forms.in_python(statement, **state)


WHOLE = st.integers(-9, 70) | st.integers(-(2**63), 2**63 - 1)
REAL = st.sampled_from([0.0, 0.5, -1.0, 2.5, math.inf, math.nan]) | st.floats()


def two(elements, dtype):
    return st.lists(elements, min_size=2, max_size=2).map(lambda pair: np.array(pair, dtype))


STATES = st.fixed_dictionaries(
    dict(
        i=WHOLE,
        j=st.integers(-70, 70),
        x=REAL,
        y=REAL,
        n=two(WHOLE, int),
        i8=two(st.integers(-128, 127), np.int8),
        u8=two(st.integers(0, 255), np.uint8),
        f32=two(st.floats(width=32), np.float32),
        f=two(REAL, float),
        b=two(st.booleans(), bool),
    )
)


def assert_same_or_an_error(forms, state):
    for statement in forms.statements:
        found, expected = forms.compiled(statement, **state), forms.in_python(statement, **state)
        if isinstance(found, RecurlError):
            assert ", line " in str(found), statement
            assert "differ" not in str(found), statement  # the compiled checks found it, not replay
        else:
            assert expected is not None, statement
            assert found == pytest.approx(expected, rel=1e-12, abs=0, nan_ok=True), statement


@pytest.mark.slow
@settings(max_examples=100, phases=[Phase.generate])
@given(STATES)
def test_the_forms_agree_on_any_state(forms, state):
    assert_same_or_an_error(forms, state)


NUMBERS = st.sampled_from(
    ["e.j", "e.x", "3", "0.1", "(e.i > 0)", *(f"e.{name}[0]" for name in ARRAYS)]
)
EXPRESSIONS = st.recursive(
    NUMBERS,
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from(["+", "*", "/", "<", "=="]), inner)
        | st.builds("({} {} e.j)".format, inner, st.sampled_from(["-", "//", "%"]))
        | st.builds("{}({})".format, st.sampled_from(["int", "float", "abs"]), inner)
    ),
    max_leaves=4,
)


@pytest.mark.slow
@settings(max_examples=3, phases=[Phase.generate])  # each example is compiled
@given(st.lists(EXPRESSIONS, min_size=25, max_size=25), st.lists(STATES, min_size=20, max_size=20))
def test_the_forms_agree_on_any_expression(expressions, states):
    forms = Forms(expressions)
    for state in states:
        assert_same_or_an_error(forms, state)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "message"),
    [("sign(e.f[0])", "cannot subtract or negate"), ("~(e.i > 0)", "Write `not`")],
)
def test_what_can_only_be_a_mistake_is_refused(statement, message):
    with pytest.raises(RecurlError, match=rf"{message}(.|\n)*, line \d"):
        Forms([statement])
