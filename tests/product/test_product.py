"""The product of the features of planning, on awkward small models and on invalid traced ones.

A case is one choice from each of `FACTORS`. Every pair of choices meets in some quick case, and the
thorough ones are another such set, which runs with its routines' indices checked. Each case goes
through every kind of model, since those differ only in their numbers.
"""

import decimal
import functools
import itertools
import random
from decimal import Decimal
from typing import NamedTuple

import exact
import instances
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import checking
from instances import FAULTS, HORIZON, KINDS, STORAGES
from operations import OPERATIONS as PAIRED
from operations import OPTIONS, ROBUST_OPERATIONS, floats

OPERATIONS = PAIRED | ROBUST_OPERATIONS
FACTORS = {
    "operation": list(PAIRED),
    "storage": list(STORAGES),
    "option": OPTIONS,
    "models": ("one", "list"),
    "transformation": ("plain", "jit", "vmap", "grad"),
    "engine": ("native", "xla", "auto"),
    "precision": ("float32", "float64"),
}


class Case(NamedTuple):
    operation: str
    storage: str
    option: str
    models: str
    transformation: str
    engine: str
    precision: str


def refusal(case):
    """The error of a combination that is refused on purpose, and its message."""
    operation = OPERATIONS[case.operation]
    if case.models == "list" and not operation.takes_list and case.operation != "occupancy":
        return TypeError, "a list of them, one for each step, serves only finite_horizon"
    if (case.operation, case.engine) == (
        "solve_constrained",
        "xla",
    ) and case.transformation != "plain":
        return NotImplementedError, "solve_constrained calls back to the host"
    return None


def refusal_of_model(case, kind, models):
    """Likewise for a kind of model. Under a transformation, `converged` is false instead."""
    operation = OPERATIONS[case.operation]
    if kind == "growing" and operation.uses_discount and not operation.has_horizon:
        return ValueError, "a larger one serves only finite_horizon"
    if (kind, case.operation) == ("undiscounted", "solve_constrained"):
        return ValueError, "needs a discount below 1"
    if operation.uses_start and operation.exact(models, case.option) is None:
        return ValueError, "can reach a state in which every action pays -inf"
    return None


def is_posed(case, kind):
    """Whether the kind of model gives this case a question that has an answer in its floats."""
    if kind in ("penalised", "huge") and case.option == "tolerance":
        return False
    if kind == "undiscounted" and case.operation in ROBUST_OPERATIONS:
        return OPERATIONS[case.operation].has_horizon
    if kind == "multichain":
        return case.operation == "average_reward"
    if kind == "undiscounted" and case.operation == "soft_value_iteration":
        return False  # Entropy pays for ever in the state that idles.
    if kind != "undiscounted" or OPERATIONS[case.operation].has_horizon:
        return True
    # Without lists there is no graph to find loops in, and a traced discount cannot ask for them.
    is_listed = case.engine == "native" or (case.engine, case.transformation) == ("auto", "plain")
    return is_listed or STORAGES[case.storage] != "Computed"


def is_a_case(case):
    operation = OPERATIONS[case.operation]
    return case.option in operation.options and (case.models, case.operation) != (
        "list",
        "occupancy",
    )


EVERY_CASE = [*filter(is_a_case, itertools.starmap(Case, itertools.product(*FACTORS.values())))]
OFFERED = [case for case in EVERY_CASE if not refusal(case)]


def pairs_in(case):
    return set(itertools.combinations(zip(FACTORS, case, strict=True), 2))


def covering(seed):
    """Few cases, among which every pair of choices that is offered meets."""
    cases = [(case, pairs_in(case)) for case in OFFERED]
    random.Random(seed).shuffle(cases)
    left, chosen = set().union(*(pairs for _, pairs in cases)), []
    while left:
        case, pairs = max(cases, key=lambda x: len(x[1] & left))
        chosen.append(case)
        left -= pairs
    return sorted(chosen)


def parametrized(cases):
    return pytest.mark.parametrize("case", cases, ids=", ".join)


def instance(case, kind, seed):
    """The numbers of each step's model."""
    options = {"ends": OPERATIONS[case.operation].ends}
    count = HORIZON if case.models == "list" else 1
    return [instances.numbers_of(case.storage, kind, seed + 2 * i, **options) for i in range(count)]


def called(case, steps):
    mdps = [instances.model(numbers, case.storage) for numbers in steps]
    return OPERATIONS[case.operation].call(
        mdps if case.models == "list" else mdps[0], case.option, case.engine
    )


def with_gradient(case, steps):
    """The derivative of each entry of the answer, by reverse mode."""

    def answer(distance):
        found = called(case, [instances.moved(numbers, distance) for numbers in steps])
        return found["answer"], found

    slopes, found = jax.jacrev(answer, has_aux=True)(0.0)
    return found | {"slopes": slopes}


def results_of(case, everything):
    call = functools.partial(with_gradient if case.transformation == "grad" else called, case)
    if case.transformation == "vmap":
        found = jax.jit(jax.vmap(call))(jax.tree.map(lambda *x: jnp.array(x), *everything))
        return [
            jax.tree.map(lambda x, i=i: np.asarray(x)[i], found) for i in range(len(everything))
        ]
    call = call if case.transformation == "plain" else jax.jit(call)
    return [jax.tree.map(np.asarray, call(steps)) for steps in everything]


def assert_has_the_derivative(case, steps, found):
    operation, step = OPERATIONS[case.operation], Decimal("1e-12")
    below, above = (
        operation.exact([instances.exact_model(x, distance) for x in steps], case.option)
        for distance in (-step, step)
    )
    counts = (below > exact.LOST) & np.isfinite(found["answer"])
    right = floats((above[counts] - below[counts]) / (2 * step))
    # A change of the probabilities moves differences of values, so its error is a share of those.
    sizes = np.abs(right) + np.abs(found["answer"][counts])
    allowed = (1e-3 if case.precision == "float32" else 1e-4) * (sizes + np.median(sizes)) + 1e-6
    assert (np.abs(found["slopes"][counts] - right) <= allowed).all(), (found["slopes"], right)
    assert (found["slopes"][below == exact.LOST] == 0).all()


def assert_is_right(case, seed):
    operation, is_traced = OPERATIONS[case.operation], case.transformation != "plain"
    valid, failing = {}, {}
    for kind in (kind for kind in KINDS if is_posed(case, kind)):
        steps = instance(case, kind, seed)
        refused = refusal_of_model(case, kind, [*map(instances.exact_model, steps)])
        if refused and not is_traced:
            with pytest.raises(refused[0], match=refused[1]):
                called(case, steps)
        else:
            (failing if refused else valid)[kind] = steps

    *earlier, last = instance(case, "ordinary", seed)
    faults = [x for x in FAULTS if operation.uses_discount or "discount" not in x]
    for fault in faults:
        if faulty := instances.with_fault(last, fault, case.storage):
            failing[fault] = [*earlier, faulty]
    for fault in ("start short of 1", "NaN start") if operation.uses_start else ():
        failing[fault] = [instances.with_fault(last, fault, case.storage), *earlier]
    if not is_traced:
        for steps in failing.values():
            with pytest.raises(ValueError, match=r"probabilit|next state|reward|discount"):
                called(case, steps)
        failing = {}

    everything = valid | failing
    for name, found in zip(everything, results_of(case, [*everything.values()]), strict=True):
        try:
            if name in failing:
                assert operation.failed(found)
                assert "slopes" not in found or np.isnan(found["slopes"]).any()
                continue
            operation.check(found, [*map(instances.exact_model, valid[name])], case.option)
            has_ties = name == "unrewarded" or (name == "huge" and "soft" in case.operation)
            if "slopes" in found and not has_ties:
                assert_has_the_derivative(case, valid[name], found)
        except AssertionError as error:
            error.add_note(f"in the model: {name}")
            raise


@pytest.fixture(autouse=True)
def digits(case):
    precision = jax.enable_x64(case.precision == "float64")
    with decimal.localcontext(exact.DIGITS), precision, instances.planning(case.storage):
        yield


@parametrized(covering(0))
def test_every_pair_of_choices(case):
    assert_is_right(case, EVERY_CASE.index(case))


@pytest.mark.thorough
@parametrized(covering(2))
def test_no_routine_leaves_its_arrays(case):
    with checking():
        assert_is_right(case, EVERY_CASE.index(case) + 2)


@pytest.mark.thorough
@parametrized(
    [
        Case("robust solve", "ragged", "default", "one", "grad", "auto", "float32"),
        Case("robust solve", "function", "other", "one", "plain", "auto", "float32"),
        Case("robust value_iteration", "dense", "tolerance", "one", "jit", "xla", "float64"),
        Case(
            "robust evaluate actions", "stored function", "other", "one", "vmap", "auto", "float32"
        ),
        Case(
            "robust evaluate probabilities",
            "afterstates",
            "default",
            "one",
            "plain",
            "xla",
            "float32",
        ),
        Case(
            "robust finite_horizon",
            "afterstates in layers",
            "other",
            "list",
            "grad",
            "xla",
            "float64",
        ),
        Case("robust soft finite_horizon", "padded", "default", "list", "jit", "auto", "float32"),
        Case(
            "robust finite_horizon of a policy by step",
            "ragged",
            "other",
            "one",
            "plain",
            "xla",
            "float32",
        ),
    ]
)
def test_ambiguity_with_every_other_choice(case):
    """These are slow to compile, so each choice is made at least once, but not each pair."""
    assert_is_right(case, len(case.operation))


@parametrized({(x.operation, refusal(x)): x for x in EVERY_CASE[::-1] if refusal(x)}.values())
def test_what_is_not_offered_is_refused_by_name(case):
    error, message = refusal(case)
    with pytest.raises(error, match=message):
        results_of(case, [instance(case, "ordinary", 0)])
