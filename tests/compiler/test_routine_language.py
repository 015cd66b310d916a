"""The translator compiles Python faithfully, or else refuses it with the file and line."""

import ast
import gc
import importlib.util
import random
import textwrap
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from checking import checking

from jaxrl_tabular.compiler.launch.routine import run
from jaxrl_tabular.compiler.routines import LANES, Record
from jaxrl_tabular.compiler.routines.arguments import Form, main_of

PRELUDE = '''
import functools
import math
from dataclasses import replace

from jaxrl_tabular.compiler.routines import *

BACK, PAIR, TABLE, shadowed = -2, (3, 0.5), [1, 2], 1


class Log(Record):
    """Its digest depends on which calls were made, and in what order."""

    digest: int
    weight: float = 0.25

    def noted(self, number):
        self.digest = (31 * self.digest + number) % 1009
        return number

    @property
    def twice(self):
        return 2 * self.digest

    @staticmethod
    def static(number):
        return number


def mixed(first, /, second=3, *, third=BACK):
    return first - 2 * second + 3 * third


def split(number):
    if number > 0:
        return number / 4, number
    return 1, True


def applied(function, number):
    return function(number)


'''


def module_of(source, folder):
    (path := folder / "written.py").write_text(PRELUDE + source)
    module = importlib.util.module_from_spec(
        spec := importlib.util.spec_from_file_location("written", path)
    )
    spec.loader.exec_module(module)
    return module


# {i}, {f} and {b} are an int, a float and a bool; {c} is a condition, and {n} an index.
LEAVES = {
    "i": ["a", "b", "i", "j", "-3", "0", "2", "7", "BACK", "PAIR[0]", "log.digest % 9"],
    "f": ["x", "y", "0.5", "-1.25", "PAIR[-1]", "log.weight"],
    "b": ["p", "True", "False", "a < b", "x >= y"],
    "c": ["p", "a", "x", "i < j"],
    "n": ["0", "3", "a % 6", "i % 4"],
}
COMPOUNDS = {
    "i": [
        *(
            "{i} + {i}",
            "{i} - {b}",
            "{b} + {b}",
            "{i} * {i} % 97",
            "-{i}",
            "+{i}",
            "-{b}",
            "abs({i})",
        ),
        *(
            "{i} // 4",
            "{i} % 8",
            "{i} // -3",
            "{i} % -5",
            "{i} // (2 * {i} + 1)",
            "{i} % (2 * {i} + 1)",
        ),
        *("min({i}, {i})", "max({i}, {b}, {i})", "{i} if {c} else {i}", "int({f})", "int({b})"),
        *("k[{n}]", "k[2:][{n} % 4]", "log.noted({i})", "log.noted({i})", "split({i})[1]"),
        *("mixed({i})", "mixed({i}, third={i}, second={i})", "applied(abs, {i})", "abs({b})"),
    ],
    "f": [
        *("{f} + {i}", "{f} - {f}", "{f} * {b}", "{f} * {f} / 64", "{i} / (2 * {i} + 1)", "-{f}"),
        *("abs({f})", "min({f}, {i})", "max({f}, {f}, {f})", "math.sqrt(abs({f}))", "float({i})"),
        *("{f} if {c} else {i}", "v[{n}]", "split({i})[0]", "replace(log, weight={f}).weight"),
        "Log(digest={i}).weight",
    ],
    "b": [
        *("{i} < {i}", "{i} == {f}", "{f} != {f}", "{b} > {b}", "{i} <= {i} < {i}", "not {c}"),
        *("{i} != {i} >= {f} > {i}", "{b} and {b}", "{b} or {b} or {b}", "bool({i})"),
    ],
    "c": ["{b}", "{b}", "{i}", "{f}", "{c} and {c}", "{c} or {c}"],
    "n": ["{i} % 6"],
}
# CPython 3.11 can blame the line before, if a statement begins by reading an unset variable.
RISKY = ["k[a + 3]", "k[b + 4 :][1]", "a // b", "a % i", "0 + late"]
SIMPLE = [
    *("a = {i} % 23 - 11", "b = {b}", "i = {i} % 5", "x = min(max({f}, -99), 99)", "y = {i} % 7"),
    *("p = {b}", "a, b = b, a", "a = k[a % 6] = {i} % 13", "k[{n}], j = {i} % 50, {i} % 3"),
    *("k[{n}] += {i} % 9", "v[{n}] -= {f} / 64", "log.digest += log.noted({i}) % 5", "b //= -2"),
    *(
        "a %= 5",
        "x /= 2",
        "y, _ = split({i} % 9)",
        "log.noted({i})",
        "late = {i} % 3",
        "p = {i} < {i} <= log.noted({i})",
        "pass",
    ),
]
LOOPS = [
    *("for i in range({i} % 4):", "for j in range({i} % 3, {i} % 5):", "for _ in range(2):"),
    *(
        "for i in range({i} % 7, -1, BACK):",
        "for j in range(-2, b % 9, 3):",
        "for a in range(a % 4):",
    ),
    *("for k[0] in range(3):", "while log.noted(1) and (fuel[0] > 0 and {c}):"),
]


class Programs:
    loops, risks, loops_have_else = LOOPS, 0.01, True

    def __init__(self, seed):
        self.random = random.Random(seed)

    def filled(self, template, depth):
        first, *rest = template.split("{")
        return first + "".join(f"({self.expression(x[0], depth)}){x[2:]}" for x in rest)

    def expression(self, kind, depth):
        if kind == "i" and self.random.random() < self.risks:
            return self.random.choice(RISKY)
        if depth == 0 or self.random.random() < 0.2:
            return self.random.choice(LEAVES[kind])
        return self.filled(self.random.choice(COMPOUNDS[kind]), depth - 1)

    def block(self, count, depth, in_loop):
        lines = [x for _ in range(count) for x in self.statement(depth, in_loop)]
        return ["    " + line for line in lines]

    def statement(self, depth, in_loop):
        chance = self.random.random()
        if chance < 0.15 and in_loop:
            jump = self.random.choice(["break", "continue", "break", "continue", "return {i} % 99"])
            return [self.filled("if {c}:", 1), "    " + self.filled(jump, 1)]
        if chance < 0.6 or depth == 0:
            return [self.filled(self.random.choice(SIMPLE), 2)]
        if chance < 0.75:
            lines = [self.filled("if {c}:", 2), *self.block(2, depth - 1, in_loop)]
        else:
            header = self.filled(self.random.choice(self.loops), 1)
            lines = [header, "    fuel[0] -= 1", *self.block(3, depth - 1, True)]
        if self.random.random() < 0.5 and (chance < 0.75 or self.loops_have_else):
            lines += ["else:", *self.block(1, depth - 1, in_loop)]
        return lines

    def source(self):
        body = "\n".join(self.block(12, 2, False))
        return f"""
def body(a, b, log, k, v, fuel):
    i, j, x, y, p = 1, -1, a / 4, 0.5, a > b
    if a > 0:
        late = 2
{body}
    v[6], v[7], k[6], k[7], k[8], k[9] = x, y, a, b, i, j
    return int(p)


def program(a, b, k, v, fuel):
    for i in range(10):
        k[i], v[i] = i * a % 7 - 3, i / 2 - b
    log, fuel[0] = Log(digest=0), 12
    result = body(a, b, log, k, v, fuel)
    fuel[0] = log.digest
    return result
"""


class Strict(np.ndarray):
    """It holds Python's own numbers, and no index counts from its end."""

    def __getitem__(self, index):
        if (index.start if isinstance(index, slice) else index) < 0:
            raise IndexError
        return super().__getitem__(index)


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(x, marks=pytest.mark.thorough) for x in range(12, 120))]
)
def test_a_random_program_does_what_it_does_in_python(seed, tmp_path):
    """If Python raises, the checked mode raises the same at the same line."""
    program = module_of(Programs(seed).source(), tmp_path).program
    types = [jax.ShapeDtypeStruct((10,), x) for x in (np.int32, np.float64)]
    types.append(jax.ShapeDtypeStruct((1,), np.int32))
    for a, b in np.random.default_rng(seed).integers(-6, 7, (20, 2)).tolist():
        arrays = [np.zeros(x.shape, object).view(Strict) for x in types]
        try:
            expected = program(a, b, *arrays), [x.tolist() for x in arrays]
        except (IndexError, ZeroDivisionError, UnboundLocalError) as error:
            frames = traceback.extract_tb(error.__traceback__)
            line = [x.lineno for x in frames if x.filename.endswith("written.py")][-1]
            if isinstance(error, UnboundLocalError):  # Python 3.11 can blame the line before.
                line = f"({line}|{line + 1})"
            with checking(), pytest.raises(type(error), match=f"written.py:{line}: "):
                run(program, a, b, *types)
            continue
        with checking():
            careful = run(program, a, b, *types)
        for status, found in careful, run(program, a, b, *types):
            assert (status, [x.tolist() for x in found]) == expected


class ProgramsForLanes(Programs):
    """Their ranges start alike in all lanes, and some lanes leave the batch."""

    loops = tuple(x for x in LOOPS if x.count(",") != 1 and "BACK" not in x)
    risks, loops_have_else = 0, False

    def statement(self, depth, in_loop):
        if self.random.random() < 0.04:
            return [self.filled("if unusual({i} == 2):", 1), "    a += 1"]
        return super().statement(depth, in_loop)


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(x, marks=pytest.mark.thorough) for x in range(6, 60))]
)
def test_each_lane_of_a_batch_does_what_its_call_does_in_python(seed, tmp_path):
    program = module_of(ProgramsForLanes(seed).source(), tmp_path).program
    types = [jax.ShapeDtypeStruct((n,), x) for n, x in ((10, "int32"), (10, float), (1, "int32"))]
    numbers, expected = np.random.default_rng(seed).integers(-6, 7, (2, 21), np.int32), []
    for a, b in numbers.T.tolist():
        arrays = [np.zeros(x.shape, object).view(Strict) for x in types]
        expected.append((program(a, b, *arrays), [x.tolist() for x in arrays]))

    def batch():
        status, found = jax.vmap(lambda *x: run(program, *x, *types, in_lanes=True))(*numbers)
        return [(x, [y[i].tolist() for y in map(np.array, found)]) for i, x in enumerate(status)]

    with jax.enable_x64():
        assert batch() == expected
        with checking():
            assert batch() == expected


def translated(source, folder):
    forms = Form("number", int), Form("wanted", np.dtype(np.float32))
    return main_of(module_of(source, folder).routine, forms, False)


def routine_with(body):
    return f"def routine(n, x):\n{textwrap.indent(body, '    ')}\n    return 0\n"


REFUSED_STATEMENTS = {
    "x[1:9:2][0] = 1": "only slice",
    "x[1:9][0] = 1": "only slice",
    "x[:][0] = 1": "only slice",
    "x[1:] = 1": "cannot use Slice",
    "x[-1] = 1": "from its end",
    "n = x[BACK + 1] > 0": "from its end",
    "x[-2:][0] = 1": "from its end",
    "x[0, 1] = 1": "not tuple",
    "x[0.0] = 1": "expected an int, not a float",
    "n[0] = 1": "expected an array",
    "n = PAIR[n]": "must be a constant",
    "n = PAIR[2]": "must be a constant",
    "n = TABLE[0]": "not list",
    "for i in range(0, 5, 0): pass": "other than 0",
    "for i in range(0, 5, n): pass": "is a constant",
    "for i in range(2.5): pass": "expected an int",
    "for i in range(0, 5, 1, 1): pass": "expected range",
    "for i in unordered(0, 5, 2): pass": "expected range",
    "for i in unordered(0, end=5): pass": "expected range",
    "for i in x: pass": "over range or unordered",
    "for i in reversed(range(3)): pass": "over range or unordered",
    "for i, j in range(3): pass": "tuple of 2",
    "with scratch(), scratch(): pass": "only context",
    "with scratch() as s: pass": "only context",
    "with scratch(n): pass": "only context",
    "with floats(): pass": "only context",
    "n = n or 2": "take bools",
    "p = n > 0 and lanes(1)[0]": "take bools",
    "y = x[int(lanes(1)[0]) :]": "not an int in each lane",
    "x[0] = lanes(1)[0]": "the lanes share this array",
    "x[int(lanes(1)[0])] = 1": "the lanes share this array",
    "y = x if lanes(1)[0] > 0 else x": "cannot differ among lanes",
    "p = True; p = lanes(1)[0]": "expected a bool in each lane, not a float",
    "n = 1 if n else 0.5": "expected an int",
    "n /= 2": "expected an int",
    "flags(1)[0] = 2": "expected a bool",
    "x += 1": "expected a number",
    "n = x == x": "expected a number",
    "n = 1 if x else 0": "neither true nor false",
    "n = n // 0": "division by 0",
    "x[0] = x[0] // 2": "FloorDiv on a float",
    "x[0] %= 2": "Mod on a float",
    "n = n**2": "Pow",
    "n = n & 1": "BitAnd",
    "n = ~n": "Invert",
    "n = n is n": "Is",
    "n = n in PAIR": "not tuple",
    "n = 9223372036854775808": "64 bits",
    "x[0] = 1j": "complex",
    "x[0] = math.log(2, 10)": "do not fit",
    "n = min(n, 2, key=abs)": "do not fit",
    "n = max(n)": "do not fit",
    "n = max(PAIR, PAIR)": "not tuple",
    "n = int(n, 2)": "do not fit",
    "floats(1, 2)": "do not fit",
    "floats(1.0)": "expected an int",
    "flat(x)": "lanes or of float64s",
    "column(1, x, ints(8), 1)": "a float or lanes",
    "n = len(x)": "cannot call len",
    "n = x.size": "expected a record",
    "x[0] = math.pie": "has no pie",
    "n = mixed(*PAIR)": "Starred",
    "n = mixed(n, **PAIR)": "unpack keywords",
    "n = mixed(n, fourth=1)": "do not fit",
    "n = mixed((n, n))": "not tuple",
    "n = applied(Log(digest=1).noted, 1)": "not _Method",
    "n = functools.partial(mixed, third=1)(n)": "cannot call partial",
    "n = routine(n, x)": "recursion",
    "n = spend(1)": "not NoneType",
    "Log(1)": "do not fit",
    "Log(digest=1, other=2)": "do not fit",
    "replace(Log(digest=1), other=2)": "no field other",
    "Log(digest=1).other = 2": "no field other",
    "Log(digest=1).digest = 0.5": "expected an int",
    "n = Log(digest=1).twice": "plain method",
    "n = Log(digest=1).static(2)": "plain method",
    "in_parallel(Log, 1, 1)": "cannot call Log",
    "n = shadowed; shadowed = 2": "read before it is set",
    "total += 1": "read before it is set",
    "_ = 1; n = _": "read before it is set",
    "n = nowhere": "not defined",
    "pair = split(n)": "not tuple",
    "a, b, c = split(n)": "tuple of 3",
    "a, b = x": "tuple of 2",
    "a, *b = split(n)": "assign to Starred",
    "[a, b] = split(n)": "assign to List",
    "a: int = 1": "AnnAssign",
    "(a := 1)": "NamedExpr",
    "assert n": "Assert",
    "raise ValueError": "Raise",
    "del n": "Delete",
    "global BACK": "Global",
    "import os": "Import",
    "yield n": "Yield",
    "def inner(): pass": "FunctionDef",
    "n = (lambda: 1)()": "Lambda",
    "[i for i in range(3)]": "ListComp",
    "try: pass\nfinally: pass": "Try",
    "match n:\n    case 1: pass": "Match",
}
CALLER = "\ndef routine(n, x):\n    f(n)\n    return 0\n"
REFUSED_FUNCTIONS = {  # The line that is refused ends with a #.
    "def f(n):\n    if n: #\n        return 1": "without returning an int",
    "def f(n):\n    for i in range(n): #\n        return 1": "without returning",
    "def f(n):\n    while True: #\n        if n: break\n        return 1": "without returning",
    "def f(n):\n    if n: return 1\n    return #": "an int above, not nothing",
    "def f(n):\n    if n: return\n    return 1 #": "nothing above, not an int",
    "def f(n):\n    if n: return 1\n    return 0.5 #": "expected an int",
    "def f(n):\n    if n: return True\n    return lanes(1)[0] #": "expected a bool",
    "def f(n):\n    if n: return 1, 2\n    return 1 #": r"\(an int, an int\) above",
    "def f(n):\n    if n: return 1, 2\n    return 1, 2, 3 #": "above",
    "def f(*n): #\n    pass": "any number",
    "def f(n, **rest): #\n    pass": "any number",
    "async def f(n): #\n    pass": "no plain definition",
    "f = lambda n: n #": "lambda",
    "@(lambda f: f) #\ndef f(n):\n    pass": "decorator",
    "def outer(BACK):\n    def f(n): #\n        return BACK\n    return f\nf = outer(1)": "closure",
    "def g(h):\n    h = 1 #\ndef f(n):\n    g(abs)": "cannot be replaced",
    "def g(a, b):\n    return floats(1)[0]\ndef f(n):\n    in_parallel(g, n, n) #": "allocates",
}


def assert_refused(source, line, reason, folder):
    with pytest.raises(SyntaxError, match=reason) as refusal:
        translated(source, folder)
    assert refusal.value.filename == str(folder / "written.py")
    assert refusal.value.lineno == PRELUDE.count("\n") + line


@pytest.mark.parametrize(("statement", "reason"), REFUSED_STATEMENTS.items())
def test_a_statement_is_refused(statement, reason, tmp_path):
    assert_refused(routine_with(statement), 2, reason, tmp_path)


@pytest.mark.parametrize(("source", "reason"), REFUSED_FUNCTIONS.items())
def test_a_function_is_refused(source, reason, tmp_path):
    assert_refused(source + CALLER, source[: source.index("#")].count("\n") + 1, reason, tmp_path)


def test_a_record_cannot_have_a_method_that_python_calls_unasked():
    with pytest.raises(TypeError, match=r"would not call Eager\.__post_init__"):

        class Eager(Record):
            def __post_init__(self):
                pass


def test_a_function_that_leaves_an_endless_loop_only_by_returning_is_compiled(tmp_path):
    source = (
        "def routine(n):\n    while True:\n        n += 2\n        if n > 6:\n            return n"
    )
    assert run(module_of(source, tmp_path).routine, 1)[0] == 7


def test_each_lane_has_the_arithmetic_of_a_float(tmp_path):
    source = """
def formula(z, n):
    return max(-z, +z / 2, n) - abs(z - n) * (z > n) + math.sqrt(abs(z)) * (not n)

def routine(n, x, out):
    vector = lanes(1)
    copied(flat(vector), LANES, x)
    vector[0] = formula(vector[0], n)
    copied(out, LANES, flat(vector))
    return 1 if n > 5 or anywhere(vector[0] > 3.5) else 0
"""
    module, x = module_of(source, tmp_path), np.linspace(-3, 4, LANES)
    for n in -1, 0, 2:
        expected = [module.formula(z, n) for z in x.tolist()]
        status, (out,) = run(module.routine, n, x, jax.ShapeDtypeStruct(x.shape, x.dtype))
        assert (status, out.tolist()) == (max(expected) > 3.5, expected)


def test_translating_is_safe_while_other_threads_parse(tmp_path):
    """Every garbage collection lets another thread parse, at another depth of its stack."""
    module = module_of(Programs(0).source(), tmp_path)

    def parse_meanwhile(phase, _):
        if threading.current_thread() is threading.main_thread():
            pool.submit(ast.parse, "1").result()

    thresholds = gc.get_threshold()
    forms = [Form("number", int)] * 2
    forms += [Form("wanted", np.dtype(x)) for x in (np.int32, np.float64, np.int32)]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        gc.callbacks.append(parse_meanwhile)
        gc.set_threshold(200)
        try:
            text = main_of(module.program, tuple(forms), False).text
        finally:
            gc.set_threshold(*thresholds)
            gc.callbacks.remove(parse_meanwhile)
    assert "@body" in text and gc.isenabled()
