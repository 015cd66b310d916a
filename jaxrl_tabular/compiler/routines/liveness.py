"""Which variables of a function may yet be read, before and after each of its statements."""

import ast
import functools
from collections.abc import Sequence
from typing import NamedTuple

Names = frozenset[str]


class _Jumps(NamedTuple):
    """What is live where `continue` and `break` lead."""

    next_turn: Names = frozenset()
    end: Names = frozenset()


def _names(node: ast.AST, use: type[ast.expr_context]) -> Names:
    return frozenset(
        x.id for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, use)
    )


class Liveness:
    def __init__(self, function: ast.FunctionDef) -> None:
        self.after: dict[ast.stmt, Names] = {}
        self.otherwise: dict[ast.stmt, Names] = {}  # Where an `if` has found its test false
        self.next_turn: dict[ast.stmt, Names] = {}  # Of a loop
        self._block(function.body, frozenset(), _Jumps())

    def _block(self, statements: Sequence[ast.stmt], live: Names, jumps: _Jumps) -> Names:
        for statement in reversed(statements):
            self.after[statement] = live
            live = self._before(statement, live, jumps)
        return live

    def _before(self, node: ast.stmt, live: Names, jumps: _Jumps) -> Names:
        match node:
            case ast.Continue():
                return jumps.next_turn
            case ast.Break():
                return jumps.end
            case ast.Return():
                return _names(node, ast.Load)
            case ast.With():
                return self._block(node.body, live, jumps)
            case ast.If():
                self.otherwise[node] = otherwise = self._block(node.orelse, live, jumps)
                return _names(node.test, ast.Load) | otherwise | self._block(node.body, live, jumps)
            case ast.While():
                return self._loop(node, _names(node.test, ast.Load), frozenset(), live, jumps)
            case ast.For():
                top = self._loop(node, frozenset(), _names(node.target, ast.Store), live, jumps)
                return top | _names(node.iter, ast.Load)
            case ast.AugAssign():
                return live | _names(node, ast.Load) | _names(node, ast.Store)
        return live - _names(node, ast.Store) | _names(node, ast.Load)

    def _loop(
        self, node: ast.For | ast.While, tested: Names, index: Names, live: Names, jumps: _Jumps
    ) -> Names:
        top, grown = None, tested | self._block(node.orelse, live, jumps)
        while grown != top:
            top = grown
            grown = top | self._block(node.body, top, _Jumps(next_turn=top, end=live)) - index
        self.next_turn[node] = grown
        return grown


liveness_of = functools.cache(Liveness)
