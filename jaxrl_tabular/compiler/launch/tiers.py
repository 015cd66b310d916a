"""A loop's machine code in this process, which for a routine comes in two tiers.

A routine starts as quick code, with an allowance of work in proportion to the time that optimising
it would take. The call that would overdraw that gives up, has the routine optimised, and starts
again. So nothing is optimised but for a caller that waits for it. A routine is optimised at once
if earlier processes have spent several allowances on it, and a learner's kernel, which is small,
always is.
"""

import atexit
import base64
import ctypes
import os
import threading
import zlib
from pathlib import Path

from jaxrl_tabular.compiler.backends import cpu, optimiser
from jaxrl_tabular.compiler.launch.handler import UNLIMITED
from jaxrl_tabular.compiler.loop import Loop
from jaxrl_tabular.compiler.routines.arguments import Main
from jaxrl_tabular.core import disk_cache
from jaxrl_tabular.core.hashing import digest

VARIABLE = "JAXRL_TABULAR_TIER"
_ALLOWANCE_FOR_A_LINE = 2000  # Of IR, in the units of `spend`
_LEAST_ALLOWANCE = 2**25  # A short routine is called for each run at each log point.
_ALLOWANCES_FOR_ALL_PROCESSES = 4  # Those take about half as long as optimising does.


class Entry(ctypes.Structure):
    """The handler's `%Kernel`."""

    _fields_ = (
        ("key", ctypes.c_int64),
        ("function", ctypes.c_void_p),
        ("next", ctypes.c_void_p),
        ("allowance", ctypes.POINTER(ctypes.c_int64)),
    )


def source_of(loop: Loop, setting: str) -> str:
    """All that another process needs to compile the loop for the processor that `setting` names."""
    packed = base64.b64encode(zlib.compress(loop.text.encode(), 1)).decode()
    kind = "routine" if isinstance(loop, Main) else "steps"
    return f"{digest([setting, loop.text])} {setting} {kind} {packed}"


def key_of(source: str) -> int:
    return int(source[:15], 16)


def _chosen_tier() -> str:
    tier = os.environ.get(VARIABLE) or "auto"
    if tier not in ("auto", "quick", "optimised"):
        raise ValueError(f"{VARIABLE} must be auto, quick or optimised, not {tier!r}")
    return tier


class Code:
    """It must never be freed, since other threads may be running a tier that was replaced."""

    def __init__(self, source: str) -> None:
        self.source = source.encode()
        self._name, self._setting, kind, _ = source.split(" ")
        self._tiers, self._optimising = list[optimiser.MachineCode](), threading.Lock()
        self.entry, self.is_quick = Entry(key_of(source)), False
        if kind == "steps":
            self._load(cpu.Build.STEPS)
        elif (tier := _chosen_tier()) == "quick":
            self._load_quick(UNLIMITED)
        elif tier == "optimised" or self._has_earned_optimising():
            self._load(cpu.Build.OPTIMISED_ROUTINE)
        else:
            self._load_quick(self._allowance())
            if (folder := disk_cache.folder()) is not None:
                atexit.register(self._record_work, folder, self._earlier_work())

    def optimise(self) -> None:
        with self._optimising:
            if self.is_quick:
                self._load(cpu.Build.OPTIMISED_ROUTINE)
                self.is_quick = False

    def _load_quick(self, allowance: int) -> None:
        code = self._load(cpu.Build.QUICK_ROUTINE)
        left = ctypes.c_int64.from_address(code.address("allowance"))
        left.value, self.entry.allowance, self.is_quick = allowance, ctypes.pointer(left), True

    def _load(self, build: cpu.Build) -> optimiser.MachineCode:
        code = cpu.kernel_code(self._name, self._text, self._setting, build)
        self._tiers.append(code)
        self.entry.function = code.address("kernel")
        return code

    def _text(self) -> str:
        return zlib.decompress(base64.b64decode(self.source.split()[-1])).decode()

    def _key(self, build: cpu.Build) -> str:
        return cpu.kernel_key(self._name, self._setting, build)

    def _allowance(self) -> int:
        return max(_ALLOWANCE_FOR_A_LINE * self._text().count("\n"), _LEAST_ALLOWANCE)

    def _has_earned_optimising(self) -> bool:
        return (
            disk_cache.read(self._key(cpu.Build.OPTIMISED_ROUTINE)) is not None
            or self._earlier_work() > _ALLOWANCES_FOR_ALL_PROCESSES * self._allowance()
        )

    def _work_key(self) -> str:
        return digest(["work", self._key(cpu.Build.QUICK_ROUTINE)])

    def _earlier_work(self) -> int:
        """That of earlier processes on quick code. Of those that ran at once, one is counted."""
        return int(disk_cache.read(self._work_key()) or 0)

    def _record_work(self, folder: Path, earlier: int) -> None:
        if self.is_quick:
            # More than the allowance is left if the handler has lifted the limit.
            work = earlier + max(self._allowance() - self.entry.allowance[0], 0)
            disk_cache.write_in(folder, self._work_key(), str(work).encode())
