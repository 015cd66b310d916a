"""The reductions of an `unordered` loop, in an order that does not depend on the optimiser.

The turns go in blocks of 16 while that many are left, then in blocks of 4, and then singly. Each
place in a block has its own partial result, so LLVM can put a block in vectors without reordering
anything. After the last block of a width, the partial results are combined by halves.
"""

import ast
from collections import Counter
from collections.abc import Iterator, Sequence

from jaxrl_tabular.compiler.routines.emitter import Emitter
from jaxrl_tabular.compiler.routines.values import FLOAT, INT, Place, Value, constant

_OF_OPERATORS = {ast.Add: "sum", ast.Sub: "sum", ast.Mult: "product"}
_IDENTITIES: dict[str, dict[str, float]] = {
    FLOAT: {"sum": -0.0, "product": 1.0, "min": float("inf"), "max": -float("inf")},
    INT: {"sum": 0, "product": 1, "min": 2**63 - 1, "max": -(2**63)},
}
_INSTRUCTIONS = {
    FLOAT: {"sum": "fadd", "product": "fmul", "min": "minimum", "max": "maximum"},
    INT: {"sum": "add", "product": "mul", "min": "smin", "max": "smax"},
}


def reductions_in(body: Sequence[ast.stmt]) -> dict[str, str]:
    """The kind of each variable that the body accumulates in one way, and uses in no other."""
    nodes = [node for statement in body for node in ast.walk(statement)]
    if any(isinstance(node, ast.Break | ast.Return) for node in nodes):
        return {}
    mentions = Counter(node.id for node in nodes if isinstance(node, ast.Name))
    updates = Counter(update for node in nodes for update in _updates(node))
    return {name: kind for (name, kind), count in updates.items() if count == mentions[name]}


def _updates(node: ast.AST) -> Iterator[tuple[str, str]]:
    """The variable and the kind of reduction, once for each mention of that variable."""
    match node:
        case ast.AugAssign(ast.Name(name), operator) if type(operator) in _OF_OPERATORS:
            yield name, _OF_OPERATORS[type(operator)]
        case ast.Assign(
            [ast.Name(name)], ast.Call(ast.Name("min" | "max" as kind), [ast.Name(first), *_])
        ) if first == name:
            yield from [(name, kind)] * 2


class Partials:
    """The partial results of one variable, for blocks of `width` turns."""

    def __init__(self, code: Emitter, variable: Place, kind: str, width: int) -> None:
        self._code, self._variable, self._kind, self._width = code, variable, kind, width
        self._vector = code.slot(f"<{width} x {variable.type}>")
        identity = constant(_IDENTITIES[variable.type][kind])
        code.store(self._vector, Value(self._vector.type, f"splat ({identity})"))

    def at(self, index: Value) -> Place:
        type = self._variable.type
        instruction = f"getelementptr inbounds {type}, ptr {self._vector.address}, {index}"
        return Place(self._code.emit("ptr", instruction).name, type)

    def add_to_variable(self) -> None:
        code, width = self._code, self._width
        partials = code.load(self._vector)
        while width > 1:
            width //= 2
            low, high = (self._part(partials, start, width) for start in (0, width))
            partials = self._combined(low, high)
        result = code.emit(self._variable.type, f"extractelement {partials}, i32 0")
        code.store(self._variable, self._combined(code.load(self._variable), result))

    def _part(self, vector: Value, start: int, width: int) -> Value:
        indices = ", ".join(f"i32 {i}" for i in range(start, start + width))
        instruction = f"shufflevector {vector}, {vector}, <{width} x i32> <{indices}>"
        return self._code.emit(f"<{width} x {self._variable.type}>", instruction)

    def _combined(self, x: Value, y: Value) -> Value:
        name = _INSTRUCTIONS[self._variable.type][self._kind]
        if self._kind in ("min", "max"):
            return self._code.emit(x.type, f"call {x.type} @llvm.{name}({x}, {y})")
        return self._code.emit(x.type, f"{name} {x}, {y.name}")
