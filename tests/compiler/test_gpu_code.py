"""What can be checked of the GPU path with no GPU."""

import ctypes
import functools
import importlib.util
import logging
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import jax
import llvmlite.binding as llvm
import numpy as np
import optax
import pytest
from family import ENDLESS, FAMILY, MODEL, UNIFORM
from oracles import Model, PlainQ, control

import jaxrl_tabular as jt
from jaxrl_tabular.compiler.backends import cpu, optimiser, ptx
from jaxrl_tabular.compiler.launch import cuda, gpu, kernel
from jaxrl_tabular.core import machine
from jaxrl_tabular.engines import Engine, backends
from jaxrl_tabular.runs import interaction
from jaxrl_tabular.runs.placement import Placement
from jaxrl_tabular.runs.problem import Problem
from jaxrl_tabular.runs.selection import Selection
from jaxrl_tabular.runs.settings import checked_learner
from jaxrl_tabular.sweeps.workload import Group

LEARNERS = {
    **{name: learner for name, (learner, _) in FAMILY.items()},
    "reinforce": jt.Reinforce(),
    "actor-critic": jt.ActorCritic(optimizer=optax.adam),
    "ucbvi": jt.UCBVI(horizon=5),
    "psrl": jt.PSRL(horizon=5),
    "optimistic": jt.OptimisticQLearning(horizon=5),
    "maxmin": jt.MaxminQLearning(),
    "speedy": jt.SpeedyQLearning(),
    "dyna-q+": jt.DynaQPlus(),
    "retrace": jt.Retrace(policy=UNIFORM, behaviour=UNIFORM),
    "averaged tdrc": jt.PolyakAveraging(inner=jt.TDRC(policy=UNIFORM, features=np.ones((12, 3)))),
}


def ptx_of(learner, by_episodes=False):
    mdp = (ENDLESS if isinstance(learner, jt.DifferentialQLearning) else MODEL).mdp()
    task = jt.Task.of(mdp)
    world = Problem.of(mdp, task, Selection(()), learner.target().criterion).world
    agent = interaction.Agent(learner=checked_learner(task, learner), seed=np.zeros(2, np.uint32))
    run = jax.eval_shape(
        functools.partial(interaction.begin, metrics=("reward",), by_episodes=by_episodes),
        world,
        task,
        agent,
    )
    lowered = kernel.kernel_of(interaction.step, (world, agent), run, "cuda")
    loop, shared = lowered.loop(1), len(jax.tree.leaves(world))
    sizes = [*lowered.sizes[shared:], *(size for _, size in loop.scratch)]
    return gpu.kernel_ptx(loop, [100], [(0,)] * shared + [(size,) for size in sizes])


def assemble(code, folder):
    if not importlib.util.find_spec("nvidia") or not (
        wheel := importlib.util.find_spec("nvidia.cuda_nvcc")
    ):
        pytest.skip("NVIDIA has no wheel of ptxas for this platform")
    (folder / "kernel.ptx").write_text(code)
    ptxas = Path(wheel.submodule_search_locations[0], "bin/ptxas")
    command = [ptxas, "-arch=sm_90", "-O1", "kernel.ptx", "-o", "kernel.cubin"]
    subprocess.run(command, cwd=folder, check=True)


@pytest.mark.parametrize("name", LEARNERS)
def test_every_learner_assembles_with_arithmetic_that_rounds_as_on_a_cpu(name, tmp_path):
    code = ptx_of(LEARNERS[name])
    arithmetic = set(re.findall(r"\b(?:add|sub|mul|div|rcp|sqrt|fma|mad|ex2|lg2)[\w.]*f32", code))
    # With a rounding mode named, the assembler merges nothing either.
    assert arithmetic and all(re.fullmatch(r"(?!fma|mad)\w+\.rn\.ftz\.f32", x) for x in arithmetic)
    assert "call" not in code
    assemble(code, tmp_path)


def test_runs_that_pause_assemble(tmp_path):
    assemble(code := ptx_of(jt.QLearning(), by_episodes=True), tmp_path)
    assert "call" not in code


def test_float64_assembles_too(x64, tmp_path):
    code = ptx_of(jt.Sarsa(exploration=jt.Softmax()))
    assert "mul.rn.f64" in code and "fma" not in code
    assemble(code, tmp_path)


@pytest.fixture
def emulated_card(monkeypatch):
    """Runs each thread's very IR on this CPU, which is left to keep its denormals."""
    launches, host, callback = [], cpu.host_processor(), gpu.buffer_callback

    @functools.cache
    def compiled(text):
        with optimiser.LOCK:
            text = text.replace("define internal void @thread", "define void @thread")
            engine = llvm.create_mcjit_compiler(
                *optimiser.optimised(text, host.triple, "", "", jit=True)
            )
            engine.finalize_object()
        return engine

    class Stream:
        def __init__(self, handle):
            assert handle == 77

        def read_int32(self, address):
            return ctypes.c_int32.from_address(address).value

        def launch(self, text, threads, block, count, arrays):
            types = ctypes.c_int64, ctypes.c_int32, *[ctypes.c_void_p] * len(arrays)
            thread = ctypes.CFUNCTYPE(None, *types)(compiled(text).get_function_address("thread"))
            launches.append(count)
            for run in range(-(-threads // block) * block):
                thread(run, count, *arrays)

    def on_card(buffer):
        array = np.asarray(buffer)
        interface = {"data": (array.ctypes.data, False)}
        return SimpleNamespace(
            shape=array.shape, dtype=array.dtype, __cuda_array_interface__=interface
        )

    def with_stream(run, *arguments, **options):
        def call(_, *buffers):
            # XLA's threads flush denormals, and a new one inherits that.
            pool.submit(run, SimpleNamespace(stream=77), *jax.tree.map(on_card, buffers)).result()

        return callback(call, *arguments, **options)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        monkeypatch.setattr(cuda, "Stream", Stream)
        monkeypatch.setattr(gpu, "_kernel_ptx", ptx.thread_function)
        yield SimpleNamespace(
            launches=launches,
            plug_in=lambda: [
                monkeypatch.setattr(gpu, "buffer_callback", with_stream),
                monkeypatch.setattr(backends, "current", lambda: "cuda"),
            ],
        )


@pytest.mark.thorough
def test_threads_give_the_bits_of_lanes_even_among_denormals(emulated_card, x64):
    model = Model.random(0, shape=(12, 3, 3))
    mdps = [model.mdp(), model.mdp().replace(reward=model.reward * 1e-307)]

    def tables():
        def q(mdp, size, seed):
            learner = jt.Reinforce(step_size=size), jt.SarsaLambda(step_size=size)
            runs = (
                jt.train(mdp, x, seed=seed, steps=300, metrics=(), log_points=1) for x in learner
            )
            return [run.memory for run in runs]

        nested = jax.vmap(jax.vmap(jax.vmap(q, (None, None, 0)), (0, None, None)), (None, 0, None))
        stacked = jax.tree.map(lambda *x: np.stack(x), *mdps)
        found = jax.jit(nested)(stacked, np.array([0.1, 0.5]), np.arange(3))
        return [np.asarray(x).tobytes() for x in jax.tree.leaves(found)]

    on_cpu = tables()
    emulated_card.plug_in()
    assert tables() == on_cpu
    assert sum(emulated_card.launches) == 600 and max(emulated_card.launches) < 300


def test_the_trial_passes_a_right_kernel_and_fails_one_that_keeps_denormals(emulated_card):
    assert backends.trial_fault(cpu.host_processor()) is None
    emulated_card.plug_in()
    assert backends.trial_fault("cuda") == "a trial kernel gave wrong numbers"


def test_a_card_that_fails_the_trial_gets_scan_and_the_log_says_why(monkeypatch, caplog):
    card = SimpleNamespace(client=SimpleNamespace(platform_version="PJRT C API\ncuda 12090"))
    pretend = SimpleNamespace(
        platform=lambda: "gpu", local_devices=lambda: [card], concurrently=machine.concurrently
    )
    monkeypatch.setattr(backends, "machine", pretend)
    monkeypatch.setattr(backends, "_gpu_fault", backends._gpu_fault.__wrapped__)
    with caplog.at_level(logging.WARNING, "jaxrl_tabular"), jax.default_device("cpu"):
        assert jt.train(MODEL.mdp(), control(), steps=1, metrics=()).engine == "scan"
    assert "a trial kernel failed" in caplog.text


class Wrapping(PlainQ):
    def update(self, memory, transition, key):
        return memory.at[0, 0].set(transition.reward % 0.3)


def test_what_a_card_would_round_otherwise_is_refused():
    with pytest.raises(jt.Unsupported, match="remainder of floats"):
        ptx_of(Wrapping())


def test_a_card_takes_many_mdps_in_one_launch(monkeypatch):
    monkeypatch.setattr(machine, "platform", lambda: "gpu")
    monkeypatch.setattr(machine, "device_memory", lambda _: 80 * 2**30)
    plan = SimpleNamespace(engine=Engine("cuda"), bytes_per_run=2**14, scoring_bytes=2**18)
    group = Group(plan, problem_bytes=2**19, points_by_mdp={i: [i] for i in range(100)})
    placement = Placement.of(plan, [None], 3200)
    assert [len(x) for x, _ in group.batches(np.ones((100, 32), bool), placement, 1)] == [3200]
