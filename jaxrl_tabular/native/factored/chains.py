"""A policy's chain as a graph, for what needs one: closed classes, and elimination.

Its first nodes are the states. So that no product is formed, more nodes stand for the afterstates
and for the stages between two matrices. Only a step from a state is discounted.
"""

from jaxrl_tabular.compiler.routines import Floats, copied, filled, floats, spend
from jaxrl_tabular.native.chains.chain import Chain, empty_chain
from jaxrl_tabular.native.factored.matrices import Matrix
from jaxrl_tabular.native.factored.model import Model
from jaxrl_tabular.native.factored.policies import Policy

_FEW_EDGES = 2**14


def chain_of(model: Model, policy: Policy) -> Chain:
    """A state goes straight through its afterstate's row, unless that takes many more edges."""
    transition, states = model.transition, model.states
    last = transition.matrices[transition.count - 1]
    direct, stopping = _edges_of_rows(model, policy, last), policy.entries(model) + last.edges()
    skips = direct <= max(2 * stopping, _FEW_EDGES)
    stages = transition.count - 1 if skips else transition.count

    # The results of matrix i are the nodes from `first` on, and its arguments from `before` on.
    size = states
    for i in range(stages):
        size += transition.matrices[i].size()
    chain = empty_chain(size, transition.edges - last.edges() + (direct if skips else stopping))
    before, first = 0, states
    for i in range(stages):
        before, first = first, first + transition.matrices[i].size()
    end = 0
    for state in range(states):
        chain.begin[state] = chain.end[state] = end
        for entry in range(state * policy.width, state * policy.width + policy.count[state]):
            share, afterstate = model.discount * policy.weight[entry], policy.afterstate[entry]
            if skips:
                _add_row(chain, state, last, afterstate, before, share)
            else:
                _add_edge(chain, state, before + afterstate, share)
        end = _close(chain, state, 1 - model.discount if policy.count[state] > 0 else 1.0)
    before, first = 0, states
    for i in range(stages):
        for place in range(transition.matrices[i].size()):
            chain.begin[first + place] = chain.end[first + place] = end
            _add_row(chain, first + place, transition.matrices[i], place, before, 1.0)
            end = _close(chain, first + place, 0.0)
        before, first = first, first + transition.matrices[i].size()
    spend(3 * end)
    return chain


def _edges_of_rows(model: Model, policy: Policy, matrix: Matrix) -> int:
    count = 0
    for state in range(model.states):
        for entry in range(state * policy.width, state * policy.width + policy.count[state]):
            row = matrix.row_of(policy.afterstate[entry])
            count += matrix.begin[row + 1] - matrix.begin[row]
    return count


def _add_edge(chain: Chain, node: int, target: int, weight: float) -> None:
    if target != node and weight > 0:
        chain.target[chain.end[node]], chain.weight[chain.end[node]] = target, weight
        chain.end[node] += 1


def _add_row(chain: Chain, node: int, matrix: Matrix, place: int, first: int, share: float) -> None:
    row, line = matrix.row_of(place), first + matrix.line_of(place)
    for entry in range(matrix.begin[row], matrix.begin[row + 1]):
        target = line + matrix.column[entry] * matrix.inner
        _add_edge(chain, node, target, share * matrix.weight[entry])


def _close(chain: Chain, node: int, leak: float) -> int:
    """Gives where the next node's edges begin."""
    moving = 0.0
    for edge in range(chain.begin[node], chain.end[node]):
        moving += chain.weight[edge]
    chain.leak[node], chain.diagonal[node] = leak, leak + moving
    return chain.end[node]


def by_node(chain: Chain, states: int, by_state: Floats, others: float) -> Floats:
    return copied(filled(floats(chain.size), chain.size, others), states, by_state)
