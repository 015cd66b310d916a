"""Model files: NumPy's .npz, with a format version and no pickle."""

import ast
import os
from typing import Any

import numpy as np

from jaxrl_tabular.core import checks
from jaxrl_tabular.core.files import checked_npz, replacing
from jaxrl_tabular.core.forks import require_own_jax
from jaxrl_tabular.core.parsing import undisturbed
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.formats.kronecker import checked_product
from jaxrl_tabular.model.mdp import MDP, checked_mdp, factored_mdp, require_one_mdp
from jaxrl_tabular.model.storage.factored import Factored
from jaxrl_tabular.model.storage.product import as_sparse
from jaxrl_tabular.model.validation import ROUNDED

FORMAT_VERSION = 3
_VERSION = "jaxrl_tabular_mdp_format"
_NAMES = "state_names", "action_names"
_OF_A_MATRIX = "data", "indices", "indptr"


def save_mdp(mdp: MDP, path: str | os.PathLike[str]) -> None:
    """Write the whole model to `path`. A file already there is replaced only on success."""
    require_one_mdp(mdp)
    mdp = mdp if mdp.storage.is_stored else mdp.listed()
    arrays: dict[str, Any] = {
        name: _encoded(value) if name in _NAMES else np.asarray(value)
        for name, value in _fields(mdp).items()
        if value is not None
    }
    with replacing(path) as file:
        np.savez_compressed(file, allow_pickle=False, **arrays, **{_VERSION: FORMAT_VERSION})


def load_mdp(path: str | os.PathLike[str]) -> MDP:
    """Read a model that `save_mdp` wrote. It is validated, and takes JAX's present precision."""
    require_own_jax()
    try:
        with checked_npz(path, copies=4) as archive:
            version = int(archive[_VERSION])
            if 1 <= version <= FORMAT_VERSION:
                fields = {
                    field: _decoded(archive[field]) if field in _NAMES else archive[field]
                    for field in set(archive.files) - {_VERSION}
                }
                # Format 1 does not say which numbers are exact, so that is judged as for new ones.
                flags = fields.pop("rounded") if version > 1 else ()
                rounded = dict(zip(ROUNDED, flags, strict=False))
                if "afterstate" in fields:
                    return _from_factors(fields, rounded)
                return checked_mdp(**fields, rounded=rounded)
    except (IndexError, KeyError, TypeError, SyntaxError, ValueError) as error:
        raise ValueError(
            f"{path} is not a model file from save_mdp, or is damaged: {error}"
        ) from None
    raise ValueError(
        f"{path} has format {version}; upgrade jaxrl_tabular, which reads up to {FORMAT_VERSION}"
    )


def _fields(mdp: MDP) -> dict[str, Any]:
    """A matrix of a transition is in compressed rows, and an identity has only its shape."""
    if not isinstance(storage := mdp.storage, Factored):
        return mdp._arguments() | {"rounded": mdp.rounded}
    transition, fields = storage.transition, Struct._arguments(mdp)
    del fields["storage"]
    for number, factor in enumerate(transition.factors):
        if factor is not None:
            matrix = as_sparse(factor, transition.shapes[number][1])
            fields |= {f"factor_{number}_{part}": getattr(matrix, part) for part in _OF_A_MATRIX}
    tables = {"afterstate": storage.afterstate, "reward": storage.reward}
    return fields | tables | {"factor_shapes": transition.shapes}


def _from_factors(fields: dict[str, Any], rounded: dict[str, Any]) -> MDP:
    from scipy import sparse

    factors = {}
    for number, (rows, columns) in enumerate(fields.pop("factor_shapes").tolist()):
        factor, names = rows, [f"factor_{number}_{part}" for part in _OF_A_MATRIX]
        if names[0] in fields:
            factor = sparse.csr_array(tuple(map(fields.pop, names)), shape=(rows, columns))
        factors[f"factor {number}"] = factor
    transition = checked_product(factors)
    pairs = transition.columns, fields["legal"].shape[1]
    for name in "afterstate", "reward":
        checks.shaped(name, fields[name], pairs)
    fields["legal"] = checks.flags("legal", fields["legal"], pairs, default=True)
    if not fields["legal"].any(axis=1).all():
        raise ValueError("a state has no legal action")
    return factored_mdp(**fields, transition=transition, rounded=rounded)


def _encoded(names: Any) -> np.ndarray:
    """Python literals, one to a line, in UTF-8."""
    lines = [repr(_plain(name)) for name in names]
    return np.frombuffer("\n".join(lines).encode(), np.uint8)


def _plain(name: Any) -> Any:
    if isinstance(name, tuple):
        return tuple(map(_plain, name))
    name = name.item() if isinstance(name, np.generic) else name
    if (
        name is None
        or type(name) in (str, int, bool)
        or (type(name) is float and np.isfinite(name))
    ):
        return name
    raise TypeError(
        f"the name {name!r} cannot be saved: names must be text, numbers or tuples of them; "
        "change them with mdp.replace"
    )


def _decoded(array: np.ndarray) -> tuple[Any, ...]:
    with undisturbed():
        return tuple(map(ast.literal_eval, array.tobytes().decode().split("\n")))
