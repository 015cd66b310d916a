"""Each public operation: how it is called with each option, and what its answer must be.

`call` gives a dictionary of arrays, whose "answer" is what a derivative is taken of. `exact` gives
that answer in decimals, and `check` holds the rest to its promises.
"""

import functools
from dataclasses import dataclass, replace
from decimal import Decimal

import exact
import jax.numpy as jnp
import numpy as np
from exact import LOST, ZERO, decimals
from instances import ACTIONS, HORIZON, STATES

import jaxrl_tabular as jt

OPTIONS = "default", "tolerance", "other"
TEMPERATURE, TOLERANCE = 0.5, 1e-2
RADIUS, LEVEL = 0.3, 0.6
GUESS = np.array([40.0, -3, 0, 1e4, -np.inf, 2])
FINAL = np.array([1.5, -1e9, -np.inf, 0, 2, -1])
SAFE = np.zeros(STATES, np.int32)
BOLD = np.array([1, 2, 0, 1, 2, 1], np.int32)
MIXED = np.array([[2, 1, 1], [1, 2, 1], [4, 0, 0], [2, 0, 2], [3, 0, 1], [1, 0, 3]]) / 4
BY_STEP = np.array([np.eye(ACTIONS)[SAFE], MIXED, np.eye(ACTIONS)[BOLD]])


def floats(numbers):
    return np.asarray(numbers, float)


def fields_of(result):
    return {name: x for name, x in vars(result).items() if not name.startswith("_")}


def assert_close(found, right, allowed):
    """-inf must be exactly where it belongs."""
    finite = right > LOST
    np.testing.assert_array_equal(floats(found) == -np.inf, ~finite)
    errors = abs(decimals(floats(found)[finite]) - right[finite])
    allowed = np.broadcast_to(decimals(allowed), right.shape)[finite]
    assert (errors <= allowed + Decimal("1e-30")).all(), (floats(errors), floats(allowed))


def least_scale(models):
    sizes = np.concatenate([x.sizes.ravel() for x in models])
    return min([*sizes[sizes > 0], Decimal("inf")]) if (sizes > 0).any() else Decimal("1e-20")


def assert_is_softmax(found, q, allowed):
    """`allowed` is the error of each Q."""
    policy, logs = floats(found["policy"]), floats(found["log_policy"])
    np.testing.assert_allclose(policy.sum(-1), 1, rtol=2e-6)
    np.testing.assert_allclose(policy, np.exp(logs), rtol=1e-5, atol=1e-37)
    for row, (own, errors) in enumerate(zip(q, allowed, strict=True)):
        if (own > LOST).any():
            right = (own - exact.soft_maxima(own[None], Decimal(TEMPERATURE))[0]) / Decimal(
                TEMPERATURE
            )
            assert_close(logs[row], right, 4 * (errors + errors[own.argmax()]) + Decimal("1e-5"))


def q_errors(model, errors):
    """What errors of the next values, and the last digits, can make of Q."""
    sizes = Decimal("1e-5") * model.sizes
    return 2 * (model.discount * model.P @ errors + errors[:, None]) + sizes


@dataclass(frozen=True)
class Operation:
    function: object = None
    takes_list = uses_start = False
    has_horizon = uses_discount = ends = True
    options = OPTIONS

    def failed(self, found):
        return not found["converged"] and np.isnan(found["answer"]).all()


@dataclass(frozen=True)
class Total(Operation):
    """The discounted or total reward: the best, a soft one, or a policy's."""

    other: tuple = ("initial_values", GUESS)
    policy: object = None
    temperature: object = None
    has_horizon = False

    def call(self, mdp, option, engine, **more):
        keywords = {"tolerance": {"tolerance": TOLERANCE}, "other": dict([self.other])}
        given = () if self.policy is None else (self.policy,)
        soft = {} if self.temperature is None else {"temperature": self.temperature}
        found = self.function(
            mdp, *given, engine=engine, **soft, **more, **keywords.get(option, {})
        )
        return fields_of(found) | {"answer": found.values}

    def solution(self, model):
        if self.policy is None:
            return model.optimum(self.temperature and Decimal(self.temperature))
        return model.values(weights := model.weights(self.policy)), weights

    def exact(self, models, option):
        return self.solution(models[0])[0]

    def check(self, found, models, option):
        (model,), bounds = models, decimals(floats(found["state_bounds"]))
        values, weights = self.solution(model)
        scales = np.where(values > LOST, np.maximum(model.scales(weights), abs(values)), ZERO)
        scales = np.maximum(scales, least_scale(models))
        assert found["converged"] and found["error_bound"] == found["state_bounds"].max()
        assert_close(found["values"], values, bounds)
        if option == "tolerance":
            assert found["error_bound"] <= TOLERANCE
        else:
            assert (bounds <= Decimal("1e-3") * scales).all()
            assert_close(found["values"], values, Decimal("1e-5") * scales)
        q, errors = model.q(values), q_errors(model, bounds)
        assert_close(found["q"], q, errors)
        if self.temperature:
            assert_is_softmax(found, q, errors)
        elif self.policy is None:
            taken = model.R[np.arange(STATES), found["policy"]]
            assert ((taken > LOST) | (model.R == LOST).all(1)).all()
            assert_close(found["values"], model.values(model.weights(found["policy"])), bounds)


@dataclass(frozen=True)
class Horizon(Operation):
    policy: object = None
    temperature: object = None
    takes_list = True

    def call(self, mdp, option, engine, **more):
        keywords = {"tolerance": {"tolerance": TOLERANCE}, "other": {"final_values": FINAL}}
        rule = {"policy": self.policy, "temperature": self.temperature, **more}
        found = jt.finite_horizon(mdp, HORIZON, engine=engine, **rule, **keywords.get(option, {}))
        return fields_of(found) | {"answer": found.values}

    def solution(self, models, option, policies=None):
        final = decimals(FINAL if option == "other" else np.zeros(STATES))
        if policies is None and self.policy is not None:
            policies = self.policy if self.policy.ndim == 3 else [self.policy] * HORIZON
        steps = models * (HORIZON // len(models))
        return exact.induction(steps, final, self.temperature and Decimal(TEMPERATURE), policies)

    def exact(self, models, option):
        return self.solution(models, option)[0]

    def check(self, found, models, option):
        values, scales, q, _ = self.solution(models, option)
        errors = Decimal("1e-5") * np.maximum(scales, least_scale(models))
        assert found["converged"] and (option != "tolerance" or found["error_bound"] <= TOLERANCE)
        assert_close(found["values"], values, np.minimum(errors, decimals(found["error_bound"])))
        for step in range(HORIZON):
            allowed = q_errors(models[step % len(models)], errors[step + 1])
            allowed += errors[step][:, None]
            assert_close(found["q"][step], q[step], allowed)
            if self.temperature:
                rows = {name: found[name][step] for name in ("policy", "log_policy")}
                assert_is_softmax(rows, q[step], allowed)
        if self.policy is None and self.temperature is None:
            assert_close(found["values"], self.solution(models, option, found["policy"])[0], errors)


class Robust:
    """Nature's choices make ordinary models, whose answer the robust one must be.

    It is pessimistic in an L1 ball, or with the "other" option takes the best outcomes' mean.
    """

    def call(self, mdp, option, engine):
        is_other = option == "other"
        ambiguity = jt.CVaR(level=LEVEL, optimistic=True) if is_other else jt.L1Ball(radius=RADIUS)
        return super().call(mdp, option, engine, ambiguity=ambiguity)

    def choice(self, option):
        if option == "other":
            return functools.partial(exact.best_tail, Decimal(LEVEL))
        return functools.partial(exact.worst_in_l1, Decimal(RADIUS))

    def exact(self, models, option):
        return super().exact(self.ordinary(models, option), option)

    def check(self, found, models, option):
        super().check(found, self.ordinary(models, option), option)


class RobustTotal(Robust, Total):
    def ordinary(self, models, option):
        weights = None if self.policy is None else models[0].weights(self.policy)
        return [models[0].worst(self.choice(option), weights)]


class RobustHorizon(Robust, Horizon):
    def ordinary(self, models, option):
        steps = models * (HORIZON // len(models))
        for step in reversed(range(HORIZON)):
            later = self.solution(steps, option)[0][step + 1]
            steps[step] = steps[step].against(self.choice(option), later)
        return steps


class Average(Operation):
    """The other option is a given policy. The answer is the gains, and then their mean."""

    uses_discount = ends = False

    def call(self, mdp, option, engine):
        keywords = {"tolerance": {"tolerance": TOLERANCE}, "other": {"policy": MIXED}}
        found = jt.average_reward(mdp, engine=engine, **keywords.get(option, {}))
        return fields_of(found) | {"answer": jnp.append(found.gains, found.gain)}

    def exact(self, models, option):
        gains = models[0].gains(models[0].weights(MIXED) if option == "other" else None)
        return np.append(gains, exact.mean(models[0].start, gains))

    def check(self, found, models, option):
        model, bound = replace(models[0], discount=Decimal(1)), decimals(found["error_bound"])
        answer, weights = self.exact(models, option), model.weights(found["policy"])
        scale = max(*replace(model, R=model.sizes).gains(weights), least_scale(models))
        assert found["converged"]
        assert bound <= (TOLERANCE if option == "tolerance" else Decimal("1e-3") * scale)
        np.testing.assert_array_equal(found["bias"] == -np.inf, answer[:-1] == LOST)
        if found["bias_error_bound"] < np.inf and (answer > LOST).any():
            bias = model.bias(weights if option == "other" else None)
            assert_close(found["bias"], bias, found["bias_error_bound"])
        assert_close(found["answer"], answer, bound + Decimal("1e-10") * scale)
        assert_close(found["gains"], model.gains(weights), bound + Decimal("1e-10") * scale)


class Constrained(Operation):
    """Any action but the safe one costs. The other option adds limits that do not bind."""

    uses_start = True
    has_horizon = False
    cost, limit = np.tile([0, 1, 0.75], (STATES, 1)), 0.25

    def call(self, mdp, option, engine):
        costs, limits = [self.cost], [self.limit]
        if option == "other":
            costs, limits = [*costs, -self.cost, self.cost], [*limits, 1, np.inf]
        tolerance = TOLERANCE if option == "tolerance" else None
        found = jt.solve_constrained(mdp, costs, limits, tolerance=tolerance, engine=engine)
        return fields_of(found) | {"answer": found.value[None]}

    def exact(self, models, option):
        cost, frugal = decimals(self.cost), models[0].weights(SAFE)
        return np.array([models[0].constrained(cost, Decimal(self.limit), frugal)])

    def check(self, found, models, option):
        (model,), bound = models, decimals(found["error_bound"])
        weights = model.weights(found["policy"])
        starts, spent = (
            model.start,
            model.visits(weights) @ exact.mean(weights, decimals(self.cost)),
        )
        scale = max(exact.mean(starts, model.scales(weights)), least_scale(models))
        assert found["converged"] and spent <= self.limit
        assert bound <= (TOLERANCE if option == "tolerance" else Decimal("1e-4") * scale)
        assert_close(found["answer"], self.exact(models, option), bound)
        assert_close(found["answer"], np.array([exact.mean(starts, model.values(weights))]), bound)
        signs = [1, -1, 1] if option == "other" else [1]
        np.testing.assert_allclose(found["costs"], float(spent) * floats(signs), 1e-5, 1e-12)


@dataclass(frozen=True)
class Distribution(Operation):
    """`exact` is None where the policy can reach a dead end."""

    uses_start = True
    has_horizon = False
    options = "default", "other"

    def policy(self, option):
        return MIXED if option == "other" else SAFE

    def call(self, mdp, option, engine):
        return {"answer": self.function(mdp, self.policy(option), engine=engine)}

    def failed(self, found):
        return np.isnan(found["answer"]).all()

    def check(self, found, models, option):
        right = floats(self.exact(models, option))
        right = np.where(right > 1e30, np.inf, right)
        np.testing.assert_allclose(found["answer"], right, rtol=2e-5, atol=1e-30)


class Occupancy(Distribution):
    def exact(self, models, option):
        weights = (model := models[0]).weights(self.policy(option))
        if not model.lost(weights)[model.start > 0].any():
            return model.visits(weights)[:, None] * weights


class Stationary(Distribution):
    uses_discount = False

    def exact(self, models, option):
        weights = (model := replace(models[0], discount=Decimal(1))).weights(self.policy(option))
        if not model.lost(weights)[model.start > 0].any():
            return model.stationary(weights)


class HorizonOccupancy(Distribution):
    takes_list = has_horizon = True

    def policy(self, option):
        return BY_STEP if option == "other" else SAFE

    def call(self, mdp, option, engine):
        return {"answer": jt.occupancy(mdp, self.policy(option), HORIZON, engine=engine)}

    def exact(self, models, option):
        policies = BY_STEP if option == "other" else [SAFE] * HORIZON
        return exact.visits_by_step(models * (HORIZON // len(models)), policies)


OPERATIONS = {
    "solve": Total(jt.solve),
    "value_iteration": Total(jt.value_iteration, ("order", [3, 0, 5])),
    "modified_policy_iteration": Total(jt.modified_policy_iteration, ("sweeps", 2)),
    "policy_iteration": Total(jt.policy_iteration, ("initial_policy", BOLD)),
    "soft_value_iteration": Total(jt.soft_value_iteration, temperature=TEMPERATURE),
    "evaluate actions": Total(jt.evaluate, policy=BOLD),
    "evaluate probabilities": Total(jt.evaluate, policy=MIXED),
    "finite_horizon": Horizon(),
    "soft finite_horizon": Horizon(temperature=TEMPERATURE),
    "finite_horizon of a policy": Horizon(policy=BOLD),
    "finite_horizon of a policy by step": Horizon(policy=BY_STEP),
    "average_reward": Average(),
    "solve_constrained": Constrained(),
    "occupancy": Occupancy(jt.occupancy),
    "occupancy by step": HorizonOccupancy(),
    "stationary_distribution": Stationary(jt.stationary_distribution),
}
ROBUST_OPERATIONS = {
    "robust solve": RobustTotal(jt.solve),
    "robust value_iteration": RobustTotal(jt.value_iteration),
    "robust evaluate actions": RobustTotal(jt.evaluate, policy=BOLD),
    "robust evaluate probabilities": RobustTotal(jt.evaluate, policy=MIXED),
    "robust finite_horizon": RobustHorizon(),
    "robust soft finite_horizon": RobustHorizon(temperature=TEMPERATURE),
    "robust finite_horizon of a policy by step": RobustHorizon(policy=BY_STEP),
}
