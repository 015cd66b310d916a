"""Translates a routine's syntax tree to LLVM IR, once for each list of its arguments' types."""

import ast
import builtins
import dataclasses
import functools
import inspect
import itertools
import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxrl_tabular.compiler import routines
from jaxrl_tabular.compiler.routines import runtime
from jaxrl_tabular.compiler.routines.checked import CheckedEmitter, Site
from jaxrl_tabular.compiler.routines.emitter import IN_VECTORS, ONCE, Emitter
from jaxrl_tabular.compiler.routines.values import BOOL, FLOAT, INT, VECTOR, Place, Value, constant

_ARITHMETIC = {  # For integers, and for floats
    ast.Add: ("add nsw", "fadd"),
    ast.Sub: ("sub nsw", "fsub"),
    ast.Mult: ("mul nsw", "fmul"),
    ast.Div: (None, "fdiv"),
    ast.FloorDiv: ("udiv", None),
    ast.Mod: ("urem", None),
}
_COMPARISONS = {
    ast.Eq: ("eq", "oeq"),
    ast.NotEq: ("ne", "une"),
    ast.Lt: ("slt", "olt"),
    ast.LtE: ("sle", "ole"),
    ast.Gt: ("sgt", "ogt"),
    ast.GtE: ("sge", "oge"),
}
_INTRINSICS: dict[Any, tuple[str | None, str]] = {
    min: ("smin", "minimum"),
    max: ("smax", "maximum"),
    abs: (None, "fabs"),
    math.exp: (None, "exp"),
    math.log: (None, "log"),
    math.sqrt: (None, "sqrt"),
}
_ARRAYS: dict[Any, str] = {  # The type of an element
    routines.floats: "double",
    routines.ints: "i32",
    routines.flags: "i8",
    routines.lanes: VECTOR,
}
_MOST_INLINED_LINES = 150  # Of IR. A longer function gains nothing, and compiles once.


@dataclass(frozen=True)
class Compiled:
    name: str
    result: Any  # A type, a tuple of them, or None
    may_fail: bool

    @property
    def returned(self) -> str:
        return _returned(self.result)


def _returned(result: Any) -> str:
    if isinstance(result, tuple):
        return "{" + ", ".join(map(str, result)) + "}"
    return "void" if result is None else str(result)


@functools.cache
def _syntax(function: Any) -> Any:
    tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    return ast.increment_lineno(tree, function.__code__.co_firstlineno - 1)


class Module:
    """The functions that a routine has needed so far."""

    def __init__(self, is_checked: bool) -> None:
        self._is_checked, self.sites = is_checked, list[Site]()
        self.definitions: list[str] = []
        self.numbers = itertools.count(100)  # Of functions and of LLVM's metadata
        self._compiled: dict[Any, Compiled] = {}

    def emitter(self) -> Emitter:
        return CheckedEmitter(self.sites) if self._is_checked else Emitter()

    def call(self, code: Emitter, function: Any, arguments: Sequence[Any]) -> Any:
        """An argument that is no `Value`, such as a function, is compiled in."""
        types = tuple(x.type if isinstance(x, Value) else x for x in arguments)
        if (function, types) not in self._compiled:
            self._compiled[function, types] = _Function(self, function).compiled(arguments)
        callee = self._compiled[function, types]
        passed = "".join(f", {x}" for x in arguments if isinstance(x, Value))
        instruction = f"call {callee.returned} @{callee.name}(ptr %context{passed})"
        result: Any = None
        if callee.result is None:
            code.lines.append(instruction)
        else:
            result = code.emit(callee.result, instruction)
        code.after_call(may_fail=callee.may_fail)
        if not isinstance(callee.result, tuple):
            return result
        whole = f"extractvalue {callee.returned} {result.name}"
        return tuple(code.emit(type, f"{whole}, {i}") for i, type in enumerate(callee.result))

    def in_parallel(self, code: Emitter, function: Any, count: Any, work: Any, *rest: Any) -> Value:
        packed, inner = code.slot(INT, 2 * len(rest)).address, self.emitter()
        inner.source = "in_parallel"
        for i, value in enumerate(rest):
            code.store(code.word(packed, i, value.type), value)
        unpacked = [inner.load(inner.word("%arguments", i, x.type)) for i, x in enumerate(rest)]
        ends = Value(INT, "%start"), Value(INT, "%end")
        result = self.call(inner, function, [*unpacked, *ends])
        if inner.may_fail:
            raise TypeError(f"{function.__name__} allocates or spends, so threads cannot share it")
        inner.lines += [f"ret {result}", f"{inner.label()}:"]
        name = f"range{next(self.numbers)}"
        self.definitions.append(inner.definition(name, ["ptr %arguments", *ends], FLOAT))
        code.spend(work)
        largest = code.emit(
            FLOAT, f"call double @share(ptr %context, ptr @{name}, ptr {packed}, {count}, {work})"
        )
        code.after_call(may_fail=False)
        return largest


class _Function:
    """A method `_Name` translates the nodes of the class `ast.Name`."""

    def __init__(self, module: Module, function: Callable[..., Any]) -> None:
        self._module, self._function, self._code = module, function, module.emitter()
        self._variables: dict[str, Any] = {}
        self._loops: list[tuple[str, str]] = []  # Where `continue` and `break` lead
        self._result: Any = None
        self._any_order = False

    def compiled(self, arguments: Sequence[Any]) -> Compiled:
        syntax, parameters = _syntax(self._function), []
        for parameter, argument in zip(syntax.args.args, arguments, strict=True):
            if isinstance(argument, Value):
                parameters.append(Value(argument.type, f"%given.{parameter.arg}"))
                self._assign(ast.Name(parameter.arg), parameters[-1])
            else:
                self._variables[parameter.arg] = argument
        self._block(syntax.body[ast.get_docstring(syntax) is not None :])
        name, code = f"{syntax.name}{next(self._module.numbers)}", self._code
        hint = "noinline" if len(code.lines) > _MOST_INLINED_LINES else "inlinehint"
        self._module.definitions += [
            code.definition(name, parameters, _returned(self._result), hint)
        ]
        return Compiled(name, self._result, code.may_fail)

    def _of(self, node: Any) -> Any:
        outer = self._code.source
        if hasattr(node, "lineno"):
            self._code.source = f"{self._function.__code__.co_filename}:{node.lineno}"
        result = getattr(self, f"_{type(node).__name__}")(node)
        self._code.source = outer
        return constant(result) if isinstance(result, bool | int | float) else result

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            try:
                self._of(statement)
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                source = ast.unparse(statement).splitlines()[0]
                error.add_note(f"in {self._function.__qualname__}: {source}")
                raise

    def _place(self, node: Any) -> Place:
        if isinstance(node, ast.Name):
            return self._variables[node.id]
        if isinstance(node, ast.Attribute):
            return self._code.field(self._of(node.value), node.attr)
        return self._code.element(self._of(node.value), self._of(node.slice))

    def _assign(self, target: Any, value: Any) -> None:
        if isinstance(target, ast.Tuple):
            for pair in zip(target.elts, value, strict=True):
                self._assign(*pair)
        elif not (isinstance(target, ast.Name) and target.id == "_"):
            if isinstance(target, ast.Name) and target.id not in self._variables:
                self._variables[target.id] = self._code.variable(target.id, value.type)
            self._code.store(self._place(target), value)

    def _Assign(self, node: ast.Assign) -> None:
        value = self._of(node.value)
        for target in node.targets:
            self._assign(target, value)

    def _AugAssign(self, node: ast.AugAssign) -> None:
        code, place = self._code, self._place(node.target)
        flags = " reassoc" * (self._any_order and isinstance(node.target, ast.Name))
        code.store(place, self._arithmetic(node.op, code.load(place), self._of(node.value), flags))

    def _Expr(self, node: ast.Expr) -> None:
        self._of(node.value)

    def _If(self, node: ast.If) -> None:
        otherwise, end = self._code.label(), self._code.label()
        self._code.branch(self._of(node.test), otherwise)
        self._block(node.body)
        self._code.jump(end, then=otherwise)
        self._block(node.orelse)
        self._code.jump(end, then=end)

    def _loop(self, goes_on: Any, body: Sequence[ast.stmt], advance: Any, hint: str) -> None:
        code, number = self._code, next(self._module.numbers)
        vectors = code.vectors
        top, bottom, end = code.label(), code.label(), code.label()
        code.jump(top, then=top)
        code.branch(goes_on(), end)
        self._loops.append((bottom, end))
        self._block(body)
        self._loops.pop()
        code.jump(bottom, then=bottom)
        advance()
        code.jump(top, then=end, hint=f", !llvm.loop !{number}")
        hint = hint if code.vectors == vectors else ONCE  # One on lanes is in vectors already.
        self._module.definitions.append(f"!{number} = distinct !{{!{number}, {hint}}}")

    def _While(self, node: ast.While) -> None:
        self._loop(lambda: self._of(node.test), node.body, lambda: None, ONCE)

    def _For(self, node: Any) -> None:
        """The step of a range is a constant."""
        code, bounds = self._code, node.iter.args
        start, end = [constant(0), *map(self._of, bounds[:2])][-2:]
        step, counter = ast.literal_eval(bounds[2]) if bounds[2:] else 1, code.slot(INT)
        code.store(counter, start)

        def goes_on() -> Value:
            self._assign(node.target, index := code.load(counter))
            return self._compared(ast.Lt() if step > 0 else ast.Gt(), index, end)

        def advance() -> None:
            code.store(counter, self._arithmetic(ast.Add(), code.load(counter), constant(step)))

        self._any_order = {range: False, routines.unordered: True}[self._of(node.iter.func)]
        self._loop(goes_on, node.body, advance, IN_VECTORS if self._any_order else ONCE)
        self._any_order = False

    def _Continue(self, _: ast.Continue) -> None:
        self._code.jump(self._loops[-1][0])

    def _Break(self, _: ast.Break) -> None:
        self._code.jump(self._loops[-1][1])

    def _With(self, node: Any) -> None:
        """What a jump out of it leaves is freed by the next `scratch` around it."""
        if self._of(node.items[0].context_expr.func) is not routines.scratch:
            raise TypeError("the only context is scratch()")
        marks = self._code.marks()
        self._block(node.body)
        self._code.release(marks)

    def _Return(self, node: ast.Return) -> None:
        code, value = self._code, node.value and self._of(node.value)
        if isinstance(value, tuple):
            self._result = self._result or tuple(x.type for x in value)
            parts, value = value, Value(_returned(self._result), "undef")
            for i, pair in enumerate(zip(parts, self._result, strict=True)):
                value = code.emit(value.type, f"insertvalue {value}, {code.converted(*pair)}, {i}")
        elif value:
            self._result = self._result or value.type
            value = code.converted(value, self._result)
        code.lines += [f"ret {value or 'void'}", f"{code.label()}:"]

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        for names in self._variables, self._function.__globals__, vars(builtins):
            if node.id in names:
                found = names[node.id]
                return self._code.load(found) if isinstance(found, Place) else found
        raise KeyError(node.id)

    def _Attribute(self, node: ast.Attribute) -> Any:
        if not isinstance(owner := self._of(node.value), Value):
            return getattr(owner, node.attr)
        if node.attr in dict(owner.type.fields):
            return self._code.load(self._code.field(owner, node.attr))
        return functools.partial(getattr(owner.type.cls, node.attr), owner)

    def _Subscript(self, node: ast.Subscript) -> Any:
        if isinstance(whole := self._of(node.value), tuple):
            return whole[ast.literal_eval(node.slice)]
        if isinstance(node.slice, ast.Slice):
            return self._code.view(whole, self._of(node.slice.lower))
        return self._code.load(self._code.element(whole, self._of(node.slice)))

    def _Tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(map(self._of, node.elts))

    def _alike(self, names: tuple[Any, Any], *values: Value) -> tuple[str, list[Value]]:
        """The name for integers if it serves, or else that for floats; and operands to match."""
        types = {value.type for value in values} | {INT if names[0] else FLOAT}
        type = next(type for type in (VECTOR, FLOAT, INT) if type in types)
        return names[type != INT], [self._code.converted(x, type) for x in values]

    def _arithmetic(self, operator: ast.operator, x: Value, y: Value, flags: str = "") -> Value:
        name, (x, y) = self._alike(_ARITHMETIC[type(operator)], x, y)
        return self._code.emit(x.type, f"{name}{flags * (x.type == FLOAT)} {x}, {y.name}")

    def _BinOp(self, node: ast.BinOp) -> Value:
        return self._arithmetic(node.op, self._of(node.left), self._of(node.right))

    def _UnaryOp(self, node: ast.UnaryOp) -> Value:
        code, x = self._code, self._of(node.operand)
        if isinstance(node.op, ast.Not):
            return code.emit(BOOL, f"xor {code.truth(x)}, true")
        return code.emit(x.type, f"fneg {x}" if x.type == FLOAT else f"sub i64 0, {x.name}")

    def _compared(self, relation: ast.cmpop, x: Value, y: Value) -> Value:
        name, (x, y) = self._alike(_COMPARISONS[type(relation)], x, y)
        holds = self._code.emit(BOOL, f"{'if'[x.type != INT]}cmp {name} {x}, {y.name}")
        if x.type != VECTOR:
            return holds
        return self._code.emit(VECTOR, f"uitofp <{routines.LANES} x i1> {holds.name} to {VECTOR}")

    def _Compare(self, node: ast.Compare) -> Value:
        neighbours = itertools.pairwise(map(self._of, [node.left, *node.comparators]))
        tests = [self._compared(op, *pair) for op, pair in zip(node.ops, neighbours, strict=True)]
        return functools.reduce(lambda x, y: self._code.emit(BOOL, f"and {x}, {y.name}"), tests)

    def _BoolOp(self, node: ast.BoolOp) -> Value:
        first, *others = node.values
        rest = ast.BoolOp(node.op, others) if others[1:] else others[0]
        if isinstance(node.op, ast.And):
            return self._IfExp(ast.IfExp(first, rest, ast.Constant(False)))
        return self._IfExp(ast.IfExp(first, ast.Constant(True), rest))

    def _IfExp(self, node: ast.IfExp) -> Value:
        code = self._code
        otherwise, end = code.label(), code.label()
        code.branch(self._of(node.test), otherwise)
        first = self._of(node.body)
        code.store(result := code.slot(first.type), first)
        code.jump(end, then=otherwise)
        second = self._of(node.orelse)
        code.store(result, code.truth(second) if first.type == BOOL else second)
        code.jump(end, then=end)
        return code.load(result)

    def _column(self, example: Value, array: Value, rows: Value, length: Value) -> Value:
        code = self._code
        found = code.converted(constant(0.0), example.type)
        for lane in range(routines.LANES if example.type == VECTOR else 1):
            row = code.load(code.element(rows, constant(lane)))
            item = code.load(code.element(array, code.integer("mul", row, length)))
            if example.type != VECTOR:
                return item
            found = code.emit(VECTOR, f"insertelement {found}, {item}, i32 {lane}")
        return found

    def _Call(self, node: ast.Call) -> Any:
        code, function, arguments = self._code, self._of(node.func), [*map(self._of, node.args)]
        named = {str(keyword.arg): self._of(keyword.value) for keyword in node.keywords}
        if isinstance(function, functools.partial):
            arguments, function = [*function.args, *arguments], function.func
        if function in _INTRINSICS:
            name, (x, *others) = self._alike(_INTRINSICS[function], *arguments)
            for other in [f", {y}" for y in others] or [""]:
                # Telling the signs of zeros apart would take longer than the rest of a maximum.
                x = code.emit(
                    x.type, f"call{' nsz' * (x.type != INT)} {x.type} @llvm.{name}({x}{other})"
                )
            return x
        if function is routines.like:
            return code.new_array(arguments[0].type, code.converted(arguments[1], INT))
        if function in _ARRAYS:
            return code.new_array(_ARRAYS[function], code.converted(arguments[0], INT))
        if function is routines.column:
            return self._column(*arguments)
        if function is routines.flat:
            return code.flat(arguments[0]) if arguments[0].type.element == VECTOR else arguments[0]
        if function is float:
            return code.converted(arguments[0], FLOAT)
        if function is routines.spend:
            return code.spend(arguments[0])
        if function is routines.spent:
            return code.context(runtime.WORK, INT)
        if function is routines.in_parallel:
            return self._module.in_parallel(code, *arguments)
        if function is dataclasses.replace:
            (record,) = arguments
            kept = {x: code.load(code.field(record, x)) for x, _ in record.type.fields}
            return code.record(record.type.cls, kept | named)
        if isinstance(function, type):
            return code.record(
                function, {x.name: named[x.name] for x in dataclasses.fields(function)}
            )
        bound = inspect.signature(function).bind(*arguments, **named)
        return self._module.call(code, function, bound.args)
