"""A jaxpr with its calls inlined, in which each value knows what it is computed from.

A block inside a loop or a branch names the values around it directly, and not by way of arguments.
"""

import collections
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxrl_tabular.core.jaxprs import OWN_DERIVATIVE, STEPWISE, called, scan_counts

FIXED = -1  # The depth of what is the same at every step


@dataclass(eq=False)
class Node:
    type: jax.ShapeDtypeStruct
    depth: int  # Of the block that defines it
    sources: list["Node"] = field(default_factory=list, repr=False)
    constant: Any = None
    is_smooth: bool = True  # Whether a tangent can pass from the sources
    is_uniform: bool = False  # Whether it is one number, broadcast

    @property
    def size(self) -> int:
        return math.prod(self.type.shape)


@dataclass(eq=False)
class Block:
    depth: int
    inputs: list[Node]  # A loop's carry, and then a scan's rows
    equations: list["Equation"] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)


@dataclass(eq=False)
class Apply:
    """A primitive that is not control flow."""

    original: JaxprEqn
    inputs: list[Node]
    outputs: list[Node]

    @property
    def name(self) -> str:
        return self.original.primitive.name

    def __call__(self, *operands: Any) -> Sequence[Any]:
        primitive = self.original.primitive
        results = primitive.bind(*operands, **primitive.get_bind_params(self.original.params))
        return results if primitive.multiple_results else [results]


@dataclass(eq=False)
class Cond:
    index: Node
    branches: list[Block]
    outputs: list[Node]


@dataclass(eq=False)
class While:
    test: Block  # It has the body's inputs.
    body: Block
    initial: list[Node]
    outputs: list[Node]
    # The turns that this loop has taken in all, before and after this time
    before: Node
    after: Node


@dataclass(eq=False)
class Scan:
    body: Block
    initial: list[Node]
    sliced: list[Node]
    outputs: list[Node]  # The carry, and then the stacks
    length: int
    reverse: bool


Equation = Apply | Cond | While | Scan


class Graph:
    """Of `state = jaxpr(*fixed, *state)`, whose state is fed back."""

    def __init__(self, jaxpr: Any) -> None:
        self._nodes: list[Node] = []
        count = len(jaxpr.in_avals) - len(jaxpr.out_avals)
        self.fixed = [self._node(aval, FIXED) for aval in jaxpr.in_avals[:count]]
        self.step = Block(0, [self._node(aval, 0) for aval in jaxpr.in_avals[count:]])
        self.inputs = [*self.fixed, *self.step.inputs]
        self.step.outputs = self._inlined(self.step, jaxpr, self.inputs)
        for old, new in zip(self.step.inputs, self.step.outputs, strict=True):
            old.sources.append(new)

    def reached_from(self, varied: Iterable[Node]) -> set[Node]:
        """The nodes to which tangents spread from these, in any number of steps."""
        users = collections.defaultdict(list)
        for node in self._nodes:
            if node.is_smooth and jnp.issubdtype(node.type.dtype, jnp.inexact):
                for source in node.sources:
                    users[source].append(node)
        return closure(varied, lambda node: users[node])

    def _node(self, aval: Any, depth: int, *sources: Node) -> Node:
        self._nodes.append(Node(jax.ShapeDtypeStruct(aval.shape, aval.dtype), depth, [*sources]))
        return self._nodes[-1]

    def _constant(self, aval: Any, value: Any) -> Node:
        return Node(jax.ShapeDtypeStruct(aval.shape, aval.dtype), FIXED, constant=value)

    def _inlined(self, block: Block, jaxpr: Any, operands: Sequence[Node]) -> list[Node]:
        """Adds the equations to the block, and gives their outputs."""
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        known = dict(zip(jaxpr.invars, operands, strict=True))
        for variable, value in zip(jaxpr.constvars, consts, strict=True):
            known[variable] = self._constant(variable.aval, value)

        def read(atom: Any) -> Node:
            return self._constant(atom.aval, atom.val) if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            results = self._added(block, equation, [*map(read, equation.invars)])
            known.update(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _added(self, block: Block, equation: JaxprEqn, operands: list[Node]) -> list[Node]:
        name, params = equation.primitive.name, equation.params
        if name not in OWN_DERIVATIVE and (inner := called(equation)) is not None:
            return self._inlined(block, inner, operands)
        outputs = [self._node(x.aval, block.depth) for x in equation.outvars]
        if name == "cond":
            block.equations.append(self._cond(block, operands, outputs, params["branches"]))
        elif name == "while":
            block.equations.append(self._while(block, operands, outputs, **params))
        elif name == "scan":
            block.equations.append(self._scan(block, operands, outputs, params))
        else:
            for node in outputs:
                node.sources, node.is_smooth = operands, name not in {*STEPWISE, "stop_gradient"}
                node.is_uniform = name == "broadcast_in_dim" and operands[0].size == 1
            block.equations.append(Apply(equation, operands, outputs))
        return outputs

    def _block(self, outer: Block, jaxpr: Any, given: list[Node], inputs: list[Node]) -> Block:
        block = Block(outer.depth + 1, inputs)
        block.outputs = self._inlined(block, jaxpr, [*given, *inputs])
        return block

    def _cond(self, block: Block, operands: list[Node], outputs: list[Node], jaxprs: Any) -> Cond:
        index, *given = operands
        branches = [self._block(block, jaxpr, given, []) for jaxpr in jaxprs]
        for number, node in enumerate(outputs):
            node.sources = [index, *(branch.outputs[number] for branch in branches)]
        return Cond(index, branches, outputs)

    def _while(
        self,
        block: Block,
        operands: list[Node],
        outputs: list[Node],
        cond_jaxpr: Any,
        body_jaxpr: Any,
        cond_nconsts: int,
        body_nconsts: int,
    ) -> While:
        given, initial = cond_nconsts + body_nconsts, operands[cond_nconsts + body_nconsts :]
        carry = [self._node(x.type, block.depth + 1, x) for x in initial]
        test = self._block(block, cond_jaxpr, operands[:cond_nconsts], carry)
        body = self._block(block, body_jaxpr, operands[cond_nconsts:given], carry)
        for old, new, last in zip(carry, body.outputs, outputs, strict=True):
            old.sources.append(new)
            last.sources = [old, *test.outputs]
        count = jax.ShapeDtypeStruct((), np.uint32)
        before, after = (self._node(count, block.depth, *test.outputs) for _ in range(2))
        return While(test, body, initial, outputs, before, after)

    def _scan(
        self, block: Block, operands: list[Node], outputs: list[Node], params: dict[str, Any]
    ) -> Scan:
        given, carried = scan_counts(params)
        types = zip(params["jaxpr"].in_avals[given:], operands[given:], strict=True)
        inputs = [self._node(aval, block.depth + 1, source) for aval, source in types]
        body = self._block(block, params["jaxpr"], operands[:given], inputs)
        for number, (new, last) in enumerate(zip(body.outputs, outputs, strict=True)):
            if number < carried:
                inputs[number].sources.append(new)
            last.sources = [inputs[number] if number < carried else new]
        initial, sliced = operands[given : given + carried], operands[given + carried :]
        return Scan(body, initial, sliced, outputs, params["length"], params["reverse"])


def closure(nodes: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found = set(nodes)
    pending = list(found)
    while pending:
        for node in neighbours(pending.pop()):
            if node not in found:
                found.add(node)
                pending.append(node)
    return found


def blocks_of(equation: Equation) -> list[Block]:
    """Those in which there can be tangents."""
    if isinstance(equation, Apply):
        return []
    return equation.branches if isinstance(equation, Cond) else [equation.body]


def value_of(node: Node, values: Mapping[Node, Any]) -> Any:
    return values[node] if node.constant is None else node.constant


def zeros(node: Node) -> jax.Array:
    return jax.lax.full(node.type.shape, 0, node.type.dtype)
