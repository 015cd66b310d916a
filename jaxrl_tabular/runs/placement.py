"""How many runs go at once, and on which devices."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl_tabular.core import machine
from jaxrl_tabular.runs.problem import RunPlan

_CPU_BATCH = 64, 2**26  # The most runs, and the most bytes
_WIDE_BATCH, _SMALL_RUN = 256, 2**13  # For many small runs, whose time would go into Python
_WIDEST_BATCH, _TINY_RUN = 1024, 2**12
_LARGE_RUN = 2**15  # Bytes. Padding a few of these would cost more than compiling for their number.
_HUGE_RUN = 2**18  # Each thread's share of these is not padded to the number of all.
_ACCELERATOR_BATCH = 4096, 2**30
_FEWEST_THREADS, _FEWEST_FOR_SMALL_RUNS, _MOST_THREADS = 128, 1024, 2**18
_CPU_SCORING_BYTES, _CPU_PLANNING_BYTES = 2**28, 2**20
EACH_RUN, SHARED = PartitionSpec("runs"), PartitionSpec()


def _power_of_two(most: int) -> int:
    return 1 << max(most, 1).bit_length() - 1


@dataclass(frozen=True)
class Placement:
    devices: tuple[Any, ...]
    width: int  # To which each device's runs are padded
    scored_together: int
    planned_together: int  # Where a learner may have to compute a table over its whole horizon
    model_bytes: int  # The most that a batch's copies of MDPs may take

    @classmethod
    def of(cls, plan: RunPlan, devices: Sequence[Any], runs: int, models: int = 1) -> Self:
        """XLA rounds differently at different widths. So wherever it does the learning, the
        width depends on nothing about the sweep. The `runs` are on so many distinct `models`."""
        on_cpu = machine.platform() == "cpu"
        most, most_bytes = _CPU_BATCH if on_cpu else _ACCELERATOR_BATCH
        spare = _CPU_SCORING_BYTES if on_cpu else machine.device_memory(devices[0]) // 8
        if not on_cpu and plan.engine.name == "fused":
            fewest = _FEWEST_FOR_SMALL_RUNS if plan.bytes_per_run <= _SMALL_RUN else _FEWEST_THREADS
            most = min(max(2 * (-(-runs // len(devices))) - 1, fewest), _MOST_THREADS)
            most_bytes = spare
        elif plan.engine.name == "fused" and plan.until and runs > most * machine.thread_count():
            most = _WIDE_BATCH  # So that some wait for the lanes of those that stop
        elif plan.engine.name == "fused" and plan.bytes_per_run <= _SMALL_RUN:
            batches = max(machine.thread_count(), 4)
            is_tiny = plan.bytes_per_run <= _TINY_RUN
            if is_tiny and runs >= _WIDEST_BATCH * max(batches, models):
                most = _WIDEST_BATCH
            elif runs >= _WIDE_BATCH * batches:
                most = _WIDE_BATCH
        elif plan.engine.name == "fused" and plan.bytes_per_run > _LARGE_RUN:
            batches = machine.thread_count() if plan.bytes_per_run > _HUGE_RUN else 1
            most = min(most, 2 * -(-runs // batches) - 1)
        width = _power_of_two(min(most, most_bytes // plan.bytes_per_run))
        together = min(width, _power_of_two(spare // plan.scoring_bytes))
        planned = width
        if on_cpu and plan.horizon_table_bytes:
            planned = min(width, _power_of_two(_CPU_PLANNING_BYTES // plan.horizon_table_bytes))
        model_bytes = most_bytes if on_cpu else spare * len(devices)
        return cls(tuple(devices), width, min(together, planned), planned, model_bytes)

    @property
    def capacity(self) -> int:
        return len(self.devices) * self.width

    def positions(self, runs: int) -> np.ndarray:
        """Runs are dealt to the devices in turn."""
        slot, device = np.divmod(np.arange(runs), len(self.devices))
        return device * self.width + slot

    def cores(self) -> contextlib.AbstractContextManager[None]:
        """Many runs on a CPU make a batch for each core. A few large ones share the cores."""
        is_one_of_many = self.width >= _CPU_BATCH[0] and machine.platform() == "cpu"
        return machine.on_one_core() if is_one_of_many else contextlib.nullcontext()

    def put(self, tree: Any, spec: PartitionSpec) -> Any:
        if len(self.devices) == 1:
            return machine.on_device(tree)
        return jax.device_put(tree, NamedSharding(self._mesh, spec))

    def on_each_device(self, function: Callable[..., Any], *specs: Any) -> Callable[..., Any]:
        if len(self.devices) == 1:
            return function
        return jax.shard_map(
            function, mesh=self._mesh, in_specs=specs, out_specs=EACH_RUN, check_vma=False
        )

    @property
    def _mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), ("runs",))
