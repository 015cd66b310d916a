"""The hash that names content. Stored sweeps hold its digests, so it must not change."""

import hashlib
import json
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from jaxrl_tabular.core.randomness import as_numbers


def digest(description: Any) -> str:
    """Of JSON's values, among which arrays and bytes may stand."""
    text = json.dumps(description, sort_keys=True, default=_content)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def fingerprint(tree: Any) -> Hashable:
    """Equal for trees of one form and content. It is quicker than `digest`, and is never stored."""
    (leaves, structure), content, forms = jax.tree.flatten(tree), hashlib.sha256(), []
    for array in (np.asarray(as_numbers(leaf)) for leaf in leaves):
        content.update(np.ascontiguousarray(array).data)
        forms.append((array.shape, array.dtype))
    return structure, *forms, content.digest()


def _content(array: Any) -> list[Any]:
    array = np.frombuffer(array, np.uint8) if isinstance(array, bytes) else np.asarray(array)
    content = np.ascontiguousarray(array).view(np.uint8).data
    return [hashlib.sha256(content).hexdigest(), array.shape, array.dtype.name]
