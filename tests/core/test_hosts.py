"""Two processes that share a solve, on this machine's loopback interface."""

import socket

import numpy as np
import pytest
from processes import finished, started

import jaxrl_tabular as jt

pytestmark = pytest.mark.thorough

JOINING = """
import sys, time, jax
address, number = sys.argv[1], int(sys.argv[2])
options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
jax.distributed.initialize(address, 2, number, **options)
import jaxrl_tabular as jt
mdp = jt.envs.perishable_stock(4)
"""


def on_two_hosts(script, *arguments, **environment):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    hosts = [
        started(JOINING + script, address, number, *arguments, JAX_PLATFORMS="cpu", **environment)
        for number in range(2)
    ]
    try:
        return [finished(host) for host in hosts]
    finally:
        for host in hosts:
            host.kill()


# XLA's first collective waits for 30 seconds.
LATE = """
def compile_slowly(event, seconds, fun_name="", **_):
    if "backend_compile" in event and "next_iterate" in fun_name:
        print("slow", time.sleep(36))

if number == 1:
    time.sleep(36)
    jax.monitoring.register_event_duration_secs_listener(compile_slowly)
print(jt.solve(mdp).values[0])
"""


def test_a_solve_waits_for_a_host_that_comes_late_and_then_compiles_slowly():
    first, second = on_two_hosts(LATE, JAX_NUM_CPU_DEVICES=2)
    assert "slow" in second and first[-1] == second[-1]
    expected = jt.solve(jt.envs.perishable_stock(4)).values[0]
    np.testing.assert_allclose(float(first[-1]), expected, rtol=1e-4)


OWN_FOLDERS = """
for _ in range(2):
    print("rounds", jt.solve(mdp, checkpoint=f"{sys.argv[3]}/{number}").iterations)
"""


def test_hosts_with_their_own_disks_resume_from_the_first_ones_checkpoint(tmp_path):
    first, second = (
        [int(words[i + 1]) for i, word in enumerate(words) if word == "rounds"]
        for words in on_two_hosts(OWN_FOLDERS, tmp_path)
    )
    assert first == second and first[1] <= 1 < first[0]


OWN_DISCOUNTS = """
own = mdp.replace(discount=[0.0, 0.5][number])
try:
    jt.solve(own)
except ValueError as error:
    print(error)
with jax.default_device(jax.local_devices()[0]):
    print(jt.solve(own).values[0])
"""


def test_hosts_that_ask_for_different_solves_are_refused_with_a_remedy():
    for discount, words in zip([0.0, 0.5], on_two_hosts(OWN_DISCOUNTS), strict=True):
        assert "process 1's differs from process 0's" in " ".join(words)
        expected = jt.solve(jt.envs.perishable_stock(4).replace(discount=discount)).values[0]
        np.testing.assert_allclose(float(words[-1]), expected, rtol=1e-4)
