"""A loop's machine code in this process, which for a routine comes in two tiers.

A routine starts as quick code, with an allowance of work in proportion to the time that optimising
it would take. The call that would overdraw that gives up, has the routine optimised, and starts
again. So nothing is optimised but for a caller that waits for it. What a process leaves of the
allowance goes to the next. A learner's kernel is small, and is optimised at once.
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
        elif tier == "optimised" or disk_cache.read(self._key(cpu.Build.OPTIMISED_ROUTINE)):
            self._load(cpu.Build.OPTIMISED_ROUTINE)
        else:
            self._load_quick(self._inherited_allowance())
            if (folder := disk_cache.folder()) is not None:
                atexit.register(self._save_allowance, folder)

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

    def _allowance_key(self) -> str:
        return digest(["allowance", self._key(cpu.Build.QUICK_ROUTINE)])

    def _whole_allowance(self) -> int:
        return _ALLOWANCE_FOR_A_LINE * self._text().count("\n")

    def _inherited_allowance(self) -> int:
        left = disk_cache.read(self._allowance_key())
        return self._whole_allowance() if left is None else int(left)

    def _save_allowance(self, folder: Path) -> None:
        if self.is_quick:
            left = self.entry.allowance[0]
            if left > self._whole_allowance():  # The handler could not have it optimised.
                left = 0
            disk_cache.write_in(folder, self._allowance_key(), str(left).encode())
