"""A run uses the code as it stands, and unchanged code compiles nothing."""

import gc
import random
import sys
import types
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import compilations
from oracles import PlainQ, loop

import jaxrl_tabular as jt
from jaxrl_tabular.core import sources
from jaxrl_tabular.core.programs import Program
from jaxrl_tabular.runs.user_code import CodeReader

MDP, THIS = loop(0.5), sys.modules[__name__]
AMOUNT, TABLE, SETTINGS = 1.0, np.ones(50, np.float32), {"amount": 1.0}
CONFIG = types.ModuleType("config")
CONFIG.amount = 1.0


def helper():
    return 1.0


def add_amount(memory):
    return memory + AMOUNT


jitted = jax.jit(lambda: AMOUNT)


class Callable:
    @partial(jax.jit, static_argnums=0)
    def __call__(self):
        return AMOUNT


CALLABLE = Callable()


class Adding(PlainQ):
    """Each step adds the amount that `read` finds."""

    read: object = jt.static()
    rate = 1.0

    def update(self, memory, transition, key):
        return memory + self.read(self, transition)

    def amount(self):
        return 1.0


def set_global(name):
    return lambda patch, amount: patch.setattr(THIS, name, amount)


def replace_code(patch, amount):
    """As %autoreload does."""
    patch.setattr(Adding.amount, "__code__", eval(f"lambda self: {amount}").__code__)


READS_AND_EDITS = {
    "global": (lambda *_: AMOUNT, set_global("AMOUNT")),
    "helper": (lambda *_: helper(), lambda patch, x: patch.setattr(THIS, "helper", lambda: x)),
    "jitted helper": (lambda *_: jitted(), set_global("AMOUNT")),
    "branch": (
        lambda _, step: jax.lax.cond(step.done, jnp.sign, add_amount, 0 * step.reward),
        set_global("AMOUNT"),
    ),
    "array": (lambda _, step: jnp.asarray(TABLE)[step.state], lambda _, x: TABLE.fill(x)),
    "item": (lambda *_: SETTINGS["amount"], lambda patch, x: patch.setitem(SETTINGS, "amount", x)),
    "module": (lambda *_: CONFIG.amount, lambda patch, x: patch.setattr(CONFIG, "amount", x)),
    "attribute": (lambda self, _: self.rate, lambda patch, x: patch.setattr(Adding, "rate", x)),
    "method": (
        lambda self, _: self.amount(),
        lambda patch, x: patch.setattr(Adding, "amount", lambda _: x),
    ),
    "method's code": (lambda self, _: self.amount(), replace_code),
    "jitted call": (lambda *_: CALLABLE(), set_global("AMOUNT")),
    "computed name": (lambda *_: globals()["AMO" + "UNT"], set_global("AMOUNT")),
}
each_edit = pytest.mark.parametrize(("read", "edit"), READS_AND_EDITS.values(), ids=READS_AND_EDITS)


def final_q(setup, grid, **options):
    options = {"seeds": 1, "steps": 3, "metrics": (), "tables": True} | options
    return jt.sweep(setup, grid, **options)["q"].values.ravel().tolist()


@each_edit
def test_an_edit_between_calls_is_seen(read, edit, monkeypatch):
    for amount in 2.0, 0.0, 2.0:
        edit(monkeypatch, amount)
        assert jt.train(MDP, Adding(read=read), steps=3, metrics=()).q == 3 * amount


@each_edit
def test_a_setup_that_edits_gives_each_point_its_own(read, edit, monkeypatch):
    def setup(repeat, amount):
        edit(monkeypatch, amount)
        return MDP, Adding(read=read)

    assert final_q(setup, {"repeat": [1, 2], "amount": [2.0, 0.0]}) == [6, 0, 6, 0]


@each_edit
def test_an_edit_after_many_unchanged_points_is_seen(read, edit, monkeypatch):
    watch, learner = sources.SourceWatch(), Adding(read=read)
    edit(monkeypatch, 2.0)
    before = [watch.source_of(learner) for _ in range(4)]
    edit(monkeypatch, 0.0)
    assert watch.source_of(learner) not in before


def test_unchanged_code_is_not_read_at_each_point_until_a_cell_or_a_default_changes(monkeypatch):
    def read(*_, more=0):
        return amount + more

    amount, readings, whole = 1, [], sources._read
    monkeypatch.setattr(sources, "_read", lambda things: readings.append(1) or whole(things))
    watch = sources.SourceWatch()

    def found():
        return [watch.source_of(Adding(read=read)) for _ in range(20)][-1]

    first = found()
    amount = 1.0
    second = found()
    read.__kwdefaults__["more"] = 1
    assert len({first, second, found()}) == 3 and len(readings) <= 4


def test_every_way_of_running_sees_an_edit(engine, monkeypatch):
    learner, options = Adding(read=lambda *_: AMOUNT), {"steps": 3, "metrics": (), "engine": engine}
    rows = dict.fromkeys(["state", "action", "reward", "next_state", "terminated"], (0, 0, 0))
    for amount in 1.0, 2.0:
        monkeypatch.setattr(THIS, "AMOUNT", amount)
        mapped = jax.vmap(lambda seed: jt.train(MDP, learner, seed=seed, **options).q)
        assert mapped(jnp.arange(1)) == 3 * amount
        assert jt.replay(learner, rows, MDP, engine=engine).q == 3 * amount
        assert final_q(lambda: (MDP, learner), {}, engine=engine) == [3 * amount]


def test_an_edited_rule_schedule_or_metric_is_seen(monkeypatch):
    class Fixed(jt.Exploration):
        def select(self, q, key):
            return jnp.int32(AMOUNT)

    class Share(jt.Schedule):
        def remaining(self, n):
            return jnp.full_like(n, 1 / (2 + 2 * AMOUNT))

    def amount(run):
        return AMOUNT

    bandit = jt.from_outcomes([[[(1, 0, 1, True)], [(1, 0, 1, True)]]], discount=0.5)
    learner = jt.QLearning(step_size=Share(), exploration=Fixed())
    for number, expected in (0, [0.5, 0]), (1, [0, 0.25]):
        monkeypatch.setattr(THIS, "AMOUNT", number)
        run = jt.train(bandit, learner, steps=1, metrics=[amount, "policy_value"])
        assert run.q[0].tolist() == expected and run.metrics["amount"] == number


def test_a_replaced_method_of_a_built_in_learner_is_seen(monkeypatch):
    def q():
        return jt.train(MDP, jt.QLearning(step_size=0.5), steps=1, metrics=()).q

    assert q() == 0.5
    with monkeypatch.context() as patch:
        patch.setattr(jt.QLearning, "update", lambda self, memory, *_: memory)
        assert q() == 0
    assert q() == 0.5


def test_an_edited_rule_for_a_derivative_is_seen(monkeypatch):
    same = jax.custom_jvp(lambda x: x)
    same.defjvp(lambda primals, tangents: (primals[0], AMOUNT * tangents[0]))

    def q(size):
        learner = Adding(step_size=size, read=lambda self, _: same(self.step_size))
        return jt.train(MDP, learner, steps=3, metrics=()).q[0, 0]

    for amount in 1.0, 2.0:
        monkeypatch.setattr(THIS, "AMOUNT", amount)
        assert jax.grad(q)(0.5) == 3 * amount


def test_a_file_that_setup_rewrites_is_read_at_each_point(tmp_path):
    def setup(amount):
        np.save(path, amount)
        return MDP, learner

    path = tmp_path / "amount.npy"
    learner = Adding(read=lambda *_, helper=jax.jit(lambda: np.load(path)): helper())  # noqa: B008
    assert final_q(setup, [{"amount": x} for x in (1.0, 2.0, 1.0)]) == [3, 6, 3]


def test_a_setup_that_changes_what_cannot_be_watched_is_refused(tmp_path):
    def setup(amount):
        path.write_bytes(bytes(amount))
        return MDP, learner

    path = tmp_path / "amount"
    learner = Adding(read=lambda *_: path.stat().st_size)
    with pytest.raises(ValueError, match="gave another program at the last point"):
        final_q(setup, {"amount": [1, 2]})


@pytest.mark.parametrize("module", [{}, {"__module__": "queue"}])
def test_a_class_is_not_taken_for_a_librarys_by_the_name_of_its_module(module, monkeypatch):
    def update(self, memory, transition, key):
        return jax.lax.cond(transition.done, jnp.sign, add_amount, memory)

    methods = {"init": PlainQ.init, "act": lambda *_: 0}
    learner = type("Made", (jt.Learner,), methods | module | {"update": update})()
    for amount in 1.0, 2.0:
        monkeypatch.setattr(THIS, "AMOUNT", amount)
        assert jt.train(MDP, learner, steps=3, metrics=()).q == 3 * amount


def test_a_metric_may_close_over_a_value_that_is_differentiated():
    def scaled(factor):
        metric = {"scaled": lambda run: factor * run.table.sum()}
        return jt.train(MDP, PlainQ(step_size=1), steps=2, metrics=metric).metrics["scaled"][-1]

    assert jax.grad(scaled)(2.0) == 1.5


def test_points_that_change_nothing_are_not_traced_each(monkeypatch):
    traces, trace = [], CodeReader._trace
    monkeypatch.setattr(CodeReader, "_trace", lambda *a: traces.append(1) or trace(*a))
    final_q(lambda size: (MDP, PlainQ(step_size=size)), {"size": np.linspace(0.1, 1, 50)})
    assert len(traces) == 2  # The first, and the last to confirm it


def test_new_lambdas_with_the_same_code_compile_nothing_and_are_not_kept(engine, monkeypatch):
    def sweep():
        read, metric = (lambda *_: 1.0), (lambda run: run.table.max())
        metrics = [{"top": metric}, "policy_value"]
        final_q(lambda: (MDP, Adding(read=read)), {}, metrics=metrics, engine=engine)
        return [weakref.ref(read), weakref.ref(metric)]

    references = sweep()
    with compilations(monkeypatch, traces=False) as events:
        references += sweep()
    gc.collect()
    assert events == [] and [reference() for reference in references] == [None] * 4


@pytest.mark.parametrize("draw", [lambda: np.random.rand(), lambda: random.random()])
def test_a_learner_that_draws_from_a_global_generator_is_refused_unless_it_seeds_that(draw):
    class Drawing(PlainQ):
        def act(self, memory, observation, key):
            return int(draw() < 1e-9)

    class Seeded(PlainQ):
        def init(self, task, key):
            np.random.seed(0)
            return task.q_table(np.random.rand())

    mdp, options = jt.envs.forest(), {"steps": 1, "metrics": (), "engine": "scan"}
    with pytest.raises(TypeError, match="Drawing or a metric draws from numpy"):
        jt.train(mdp, Drawing(), **options)
    assert jt.train(mdp, Seeded(), **options).q[2, 0] == np.float32(np.random.RandomState(0).rand())


def test_a_program_with_einsum_is_known_by_what_it_computes():
    def program(subscripts):
        return Program(lambda x: jnp.einsum(subscripts, x, x), np.ones((2, 2), np.float32))

    first, again, other = map(program, ["ij,jk->ik", "ij,jk->ik", "ij,kj->ik"])
    assert first.is_portable and first == again and first.digest != other.digest
