"""What a user sees of a long solve, and what it leaves on disk."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl_tabular.core import checks, hosts, machine
from jaxrl_tabular.core.files import checked_npz, replacing
from jaxrl_tabular.core.hashing import digest
from jaxrl_tabular.core.randomness import as_numbers
from jaxrl_tabular.engines.mapping import Devices
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.storage.factored import Factored

FORMAT_VERSION = 2
_VERSION = "jaxrl_tabular_solve_format"
_SECONDS_BETWEEN_SAVES, _WAIT_PER_SECOND_WRITING, _SECONDS_BEFORE_THE_BAR = 2, 50, 2
_log = logging.getLogger("jaxrl_tabular")


def _all_devices() -> Devices:
    """Those of all hosts; or none if there is only one, or if `jax.default_device` names one."""
    if hasattr(jax.default_device.value, "platform"):
        return ()
    everywhere = jax.devices(machine.local_devices()[0].platform)
    return () if len(everywhere) == 1 else tuple(everywhere)


def _spans_hosts(devices: Devices) -> bool:
    return len({device.process_index for device in devices}) > 1


def _description(mdp: MDP, arguments: Any) -> list[Any]:
    storage: Any = mdp.storage
    numbers = jax.tree.leaves((storage.outcome, mdp.discount, arguments))
    arrays = [np.asarray(as_numbers(x)) for x in numbers]
    return [storage.shape, storage.outcome.program.digest, arrays]


class SavedValues:
    """A folder that keeps a solve's latest values. Any values are a sound start."""

    def __init__(self, folder: str | os.PathLike[str], mdp: MDP) -> None:
        if checks.is_transformed(mdp):
            raise TypeError("a checkpoint cannot be kept under jit, vmap or grad")
        self._path, self._due = Path(folder) / "values.npz", 0.0
        numbers = [np.asarray(x) for x in jax.tree.leaves((mdp.storage, mdp.discount))]
        self._model = digest([mdp.storage.shape, numbers])
        self._states, self._is_stored = mdp.num_states, mdp.storage.is_stored
        self._is_factored = isinstance(mdp.storage, Factored)

    def read(self) -> np.ndarray | None:
        """Hosts that share a solve must start alike, though they may not share the folder."""
        own = self._own_values()
        if self._is_stored or not _spans_hosts(_all_devices()):
            return own
        hosts.wait_for_all()
        if not hosts.from_first(np.array(own is not None)):
            return None
        return hosts.from_first(np.zeros(self._states) if own is None else own.astype(np.float64))

    def _own_values(self) -> np.ndarray | None:
        try:
            with checked_npz(self._path) as archive:
                version, model, values = (archive[x] for x in (_VERSION, "model", "values"))
        except FileNotFoundError:
            return None
        except (KeyError, ValueError) as error:
            _log.warning("%s is damaged (%s), so the solve starts afresh", self._path, error)
            return None
        if version not in (1, FORMAT_VERSION):
            raise ValueError(
                f"{self._path} has format {version}; upgrade jaxrl_tabular, which reads up to "
                f"{FORMAT_VERSION}"
            )
        # Format 1 knew a model from afterstates by a digest of arrays that it no longer has.
        may_be_its_own = version == 1 and self._is_factored and len(values) == self._states
        if model != self._model and not may_be_its_own:
            raise FileExistsError(
                f"the checkpoint {self._path.parent} is from another model or discount. "
                "Give another folder, or delete this one"
            )
        return values

    def write(self, values: Any, *, if_due: bool = False) -> None:
        """Of several processes, which all have the same values, only the first writes."""
        if jax.process_index() or (if_due and time.monotonic() < self._due):
            return
        started, values = time.monotonic(), np.asarray(values)
        if (values < np.inf).all():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            arrays: Any = {_VERSION: FORMAT_VERSION, "model": self._model, "values": values}
            with replacing(self._path) as file:
                np.savez(file, allow_pickle=False, **arrays)
        took = time.monotonic() - started
        self._due = started + max(_SECONDS_BETWEEN_SAVES, _WAIT_PER_SECOND_WRITING * took)


@dataclass(frozen=True)
class Watch:
    """By default it shows nothing and stays on one device, as the library's own calls do."""

    progress: bool | None = False
    saved: SavedValues | None = None
    shares_devices: bool = False

    def devices_for(self, mdp: MDP, arguments: Any) -> Devices:
        """Those that share the solve. If they are on several hosts, it waits for them all."""
        if not self.shares_devices:
            return ()
        devices = _all_devices()
        if not _spans_hosts(devices):
            return devices
        if (other := hosts.first_to_differ(_description(mdp, arguments))) is not None:
            raise ValueError(
                f"every process must make the same solve, but process {other}'s differs from "
                "process 0's; for a solve of each one's own, call it under "
                "jax.default_device(jax.local_devices()[0])"
            )
        hosts.connect(devices)
        return devices

    @contextlib.contextmanager
    def showing(self) -> Iterator[Callable[[float], None]]:
        """Gives a function that hears, at each round, the residuals over what is allowed."""
        from tqdm import tqdm

        hidden = None if self.progress is None else not self.progress
        delay = 0 if self.progress else _SECONDS_BEFORE_THE_BAR
        with tqdm(unit=" backups", disable=hidden, delay=delay) as bar:

            def hear(excess: float) -> None:
                bar.set_postfix_str(f"residual {excess:.2g} times what is allowed", refresh=False)
                bar.update()

            yield hear
