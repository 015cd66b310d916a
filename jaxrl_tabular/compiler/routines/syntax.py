"""The syntax tree of a routine's function, and errors that point into its file."""

import ast
import functools
import linecache
from types import FunctionType

from jaxrl_tabular.core.parsing import undisturbed


def refusal(function: FunctionType, line: int, reason: object) -> SyntaxError:
    file = function.__code__.co_filename
    message = f"cannot compile {function.__qualname__}: {reason}"
    return SyntaxError(message, (file, line, None, linecache.getline(file, line)))


@functools.cache
def syntax_of(function: FunctionType) -> ast.FunctionDef:
    """With the line numbers of the file."""
    code = function.__code__
    if code.co_name == "<lambda>":
        raise refusal(function, code.co_firstlineno, "a routine cannot use a lambda")
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    tree = _definitions_in(source).get(code.co_firstlineno)
    if tree is None or tree.name != code.co_name:
        reason = "its file has no plain definition of it here"
    elif tree.decorator_list:
        reason = "it has a decorator"
    elif code.co_freevars:
        reason = f"it is a closure over {', '.join(code.co_freevars)}"
    elif tree.args.vararg or tree.args.kwarg:
        reason = "it takes any number of arguments"
    else:
        return tree
    raise refusal(function, code.co_firstlineno, reason)


@functools.cache
def _definitions_in(source: str) -> dict[int, ast.FunctionDef]:
    """By their first lines. Parsing a whole file is quicker than finding where a function ends."""
    with undisturbed():
        pending, found = list[ast.AST](ast.parse(source).body), {}
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef):
            found[min([node.lineno, *(x.lineno for x in node.decorator_list)])] = node
        for block in "body", "orelse", "finalbody", "handlers", "cases":
            pending += getattr(node, block, ())
    return found
