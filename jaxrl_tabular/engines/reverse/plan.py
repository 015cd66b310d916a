"""Parts a differentiated step into its primal and its linear program, and plans the tape."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from jaxrl_tabular.compiler.arrays import FEW
from jaxrl_tabular.core.jaxprs import equations
from jaxrl_tabular.engines.graph import (
    FIXED,
    Apply,
    Block,
    Cond,
    Equation,
    Graph,
    Node,
    Scan,
    While,
    blocks_of,
    closure,
)
from jaxrl_tabular.engines.reverse.cut import cheapest_cut


@dataclass(frozen=True)
class Residuals:
    """How the way back through a block gets the primal values that it needs."""

    small: list[Node]  # They share a row of the tape. A branch's go to the block around it.
    large: list[Node]  # Each has a tape of its own.
    borrowed: list[Node]  # From the blocks around it
    recomputed: list[Apply]


class TapePlan:
    """
    Attributes:
        active: The tangents that lead from a varied input to an output with a cotangent.
        residuals: For each block that has any such tangent.
        live: The primal values that the tape is made from.
    """

    def __init__(
        self, graph: Graph, varied: Iterable[Node], seeded: Iterable[Node], watched: Iterable[Node]
    ) -> None:
        """`varied` and `seeded` are tangents among the inputs. `watched` values are kept live."""
        self.graph, self.linear = graph, graph.reached_from(varied)
        self.active = closure(
            self.linear.intersection(seeded), lambda node: self.linear.intersection(node.sources)
        )
        self.residuals: dict[Block, Residuals] = {}
        self._plan(graph.step)
        kept = (x for each in self.residuals.values() for x in (*each.small, *each.large))
        taped = (equation for block in self.residuals for equation in self.active_in(block))
        indices = (equation.index for equation in taped if isinstance(equation, Cond))
        self.live = closure([*kept, *indices, *watched], lambda node: node.sources)

    def is_active(self, equation: Equation) -> bool:
        return not self.active.isdisjoint(equation.outputs)

    def active_in(self, block: Block) -> list[Equation]:
        return [equation for equation in block.equations if self.is_active(equation)]

    def outer_tangents(self, equation: Equation) -> list[Node]:
        """Those that a loop's body or a branch reads from around it."""
        blocks = blocks_of(equation)
        read = (x for block in blocks for x in self._tangents_read(equation, block))
        return [x for x in dict.fromkeys(read) if x.depth < blocks[0].depth]

    def _tangents_read(self, owner: Equation, block: Block) -> Iterator[Node]:
        for equation in self.active_in(block):
            yield from filter(self.active.__contains__, _operands(equation))
            yield from self.outer_tangents(equation)
        carried = 0 if isinstance(owner, Apply | Cond) else len(owner.initial)
        receivers = [*block.inputs[:carried], *owner.outputs[carried:]]
        for output, receiver in zip(block.outputs, receivers, strict=True):
            if output in self.active and receiver in self.active:
                yield output

    def _plan(self, block: Block) -> Residuals:
        needed, of_branches = dict[Node, None](), list[Node]()
        for equation in self.active_in(block):
            needed |= dict.fromkeys(x for x in _coefficients(equation) if x not in self.linear)
            for inner in map(self._plan, blocks_of(equation)):
                needed |= dict.fromkeys(inner.borrowed)
                if isinstance(equation, Cond):
                    of_branches += inner.small

        repeatable = _repeatable(block)
        recipes = {x: equation.inputs for equation in repeatable for x in equation.outputs}
        cut = cheapest_cut(needed, recipes, block.depth)
        used = closure(needed, lambda x: () if x in cut else recipes.get(x, ())) - cut
        # The order of a set would differ between processes, and so would the kernel.
        inputs = (x for equation in repeatable for x in equation.inputs)
        kept = [x for x in dict.fromkeys([*needed, *inputs]) if x in cut]
        own = [x for x in kept if x.depth == block.depth]
        self.residuals[block] = Residuals(
            small=[*(x for x in own if 0 < x.size <= FEW), *of_branches],
            large=[x for x in own if not 0 < x.size <= FEW],
            borrowed=[x for x in kept if x.depth < block.depth],
            recomputed=[x for x in repeatable if not used.isdisjoint(x.outputs)],
        )
        return self.residuals[block]


def _operands(equation: Equation) -> Sequence[Node]:
    if isinstance(equation, Apply):
        return equation.inputs
    if isinstance(equation, Scan):
        return [*equation.initial, *equation.sliced]
    return equation.initial if isinstance(equation, While) else []


def _coefficients(equation: Equation) -> Sequence[Node]:
    """Among these are the primal values that the equation itself needs to be transposed."""
    if isinstance(equation, Apply):
        return equation.inputs
    if isinstance(equation, While):
        return [equation.before, equation.after]
    return [equation.index] if isinstance(equation, Cond) else []


def _repeatable(block: Block) -> list[Apply]:
    """Those that cost less to compute again than a loop, or a read at a random place, does."""
    found, fixed = [], set[Node]()
    for equation in block.equations:
        if not isinstance(equation, Apply) or equation.original.effects:
            continue
        if all(x.depth == FIXED or x in fixed for x in equation.inputs):
            fixed.update(equation.outputs)
        elif _is_costly(equation):
            continue
        found.append(equation)
    return found


def _is_costly(equation: Apply) -> bool:
    if equation.name in ("gather", "dynamic_slice"):
        return equation.inputs[0].size > FEW >= equation.outputs[0].size
    return any(x.primitive.name in ("scan", "while") for x in equations([equation.original]))
