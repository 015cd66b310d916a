"""Chains that never end: their stationary distributions, gains and biases.

One busy state of each closed class is pinned, so that reaching it ends the chain. All three then
come from the solver's equations, whose horizon is the time to reach a pin.
"""

from dataclasses import replace

from jaxrl_tabular.compiler.routines import Floats, Ints, Record, copied, filled, floats, ints
from jaxrl_tabular.native.chains.chain import Chain, is_closed
from jaxrl_tabular.native.chains.graph import Components, components
from jaxrl_tabular.native.chains.solver import (
    NEGLIGIBLE,
    Experience,
    Solver,
    horizon,
    solve,
    solver_of,
)

_MUCH_BUSIER = 1024  # Than the pin, which such a state then replaces
_ACCURACY = 1e-12


class LongRun(Record):
    parts: Components
    pin: Ints  # Of each component, or -1 if it is not closed
    classes: int
    solver: Solver
    shares: Floats  # Each closed class has its own stationary distribution.
    solved: bool


def inflow(chain: Chain) -> Floats:
    """A first guess of how busy each state is."""
    flow = filled(floats(chain.size), chain.size, 0.0)
    for state in range(chain.size):
        for edge in range(chain.begin[state], chain.end[state]):
            flow[chain.target[edge]] += chain.weight[edge]
    return flow


def pins(chain: Chain, parts: Components, busy: Floats) -> Ints:
    pin = filled(ints(parts.count), parts.count, -1)
    for part in range(parts.count):
        if is_closed(chain, parts, part):
            pin[part] = parts.members[parts.first[part]]
            for i in range(parts.first[part], parts.first[part + 1]):
                if busy[parts.members[i]] > busy[pin[part]]:
                    pin[part] = parts.members[i]
    return pin


def long_run(chain: Chain, busy: Floats, experience: Experience) -> LongRun:
    """`busy` ranks the states as pins."""
    size, parts = chain.size, components(chain)
    for _ in range(3):
        found = _pinned(chain, parts, pins(chain, parts, busy), experience)
        busy, most = found.shares, 0.0
        for state in range(size):
            most = max(most, busy[state])
        if most <= _MUCH_BUSIER:
            break
    totals = filled(floats(parts.count), parts.count, NEGLIGIBLE)
    for state in range(size):
        totals[parts.label[state]] += busy[state]
    for state in range(size):
        found.shares[state] /= totals[parts.label[state]]
    return found


def _pinned(chain: Chain, parts: Components, pin: Ints, experience: Experience) -> LongRun:
    """Its shares are the visits between two of the pin's. A faint leak keeps them finite."""
    size, classes = chain.size, 0
    end, leak, diagonal = copied(ints(size), size, chain.end), floats(size), floats(size)
    leaving, visits = filled(floats(size), size, 0.0), floats(size)
    for state in range(size):
        leak[state] = chain.leak[state] + NEGLIGIBLE
        diagonal[state] = chain.diagonal[state] + NEGLIGIBLE
        if pin[parts.label[state]] == state:
            end[state], leak[state], diagonal[state] = chain.begin[state], 1.0, 1.0
            classes += 1
            for edge in range(chain.begin[state], chain.end[state]):
                leaving[chain.target[edge]] += chain.weight[edge]
    solver = solver_of(replace(chain, end=end, leak=leak, diagonal=diagonal), experience)
    solved = solve(solver, leaving, visits, True, _ACCURACY)
    for part in range(parts.count):
        if pin[part] >= 0:
            visits[pin[part]] = 1.0
    return LongRun(
        parts=parts, pin=pin, classes=classes, solver=solver, shares=visits, solved=solved
    )


def is_trusted(run: LongRun) -> bool:
    """Whether every state reaches a pin long before the faint leak could tell."""
    return run.solved and horizon(run.solver) * NEGLIGIBLE < _ACCURACY


def gains(run: LongRun, reward: Floats) -> Floats:
    """Each state's reward per step in the long run."""
    size = run.solver.chain.size
    at_pins, gain, last = filled(floats(size), size, 0.0), floats(size), 0
    for state in range(size):
        if run.pin[run.parts.label[state]] >= 0:
            last = run.pin[run.parts.label[state]]
            at_pins[last] += run.shares[state] * reward[state]
    if run.classes == 1:
        return filled(gain, size, at_pins[last])
    run.solved = solve(run.solver, at_pins, gain, False, _ACCURACY) and run.solved
    return gain


def find_bias(run: LongRun, reward: Floats, gain: Floats, bias: Floats) -> None:
    """It is 0 at the pins."""
    size = run.solver.chain.size
    excess = floats(size)
    for state in range(size):
        pinned = run.pin[run.parts.label[state]] == state
        excess[state] = 0.0 if pinned else reward[state] - gain[state]
    run.solved = solve(run.solver, excess, bias, False, _ACCURACY) and run.solved
