"""The syntax tree of a routine's function, and errors that point into its file."""

import ast
import functools
import inspect
import linecache
import textwrap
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
    source = textwrap.dedent(inspect.getsource(code))
    with undisturbed():
        tree = ast.parse(source).body[0]
    ast.increment_lineno(tree, code.co_firstlineno - 1)
    if not isinstance(tree, ast.FunctionDef) or tree.name != code.co_name:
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
