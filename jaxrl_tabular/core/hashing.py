"""The hash that names content. Stored sweeps hold its digests, so it must not change."""

import collections
import functools
import hashlib
import json
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_tabular.core.randomness import as_numbers

_NOT_WORTH_HASHING = 256  # Bytes


def digest(description: Any) -> str:
    """Of JSON's values, among which arrays and bytes may stand."""
    if isinstance(description, np.ndarray):  # The same text, in a third of the time
        return _of_array(_of_bytes(description), description.shape, description.dtype)
    return _of_text(_JSON.encode(description))


def digest_in_blocks(blocks: Iterable[Sequence[np.ndarray]]) -> list[str]:
    """The `digest` of each of some arrays that are never whole. A block has some rows of each."""
    contents: dict[int, Any] = collections.defaultdict(hashlib.sha256)
    rows = 0
    for block in blocks:
        rows += len(block[0])
        for number, part in enumerate(block):
            contents[number].update(np.ascontiguousarray(part).view(np.uint8))
    return [
        _of_array(content.hexdigest(), (rows, *part.shape[1:]), part.dtype)
        for content, part in zip(contents.values(), block, strict=True)
    ]


def _of_array(content: str, shape: tuple[int, ...], dtype: np.dtype) -> str:
    return _of_text(f'["{content}", {_after_bytes(shape, dtype)}')


def _of_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def fingerprint(tree: Any) -> Hashable:
    """Equal for trees of one form and content. It is quicker than `digest`, and is never stored."""
    leaves, structure = jax.tree.flatten(tree)
    arrays = [x if type(x) is np.ndarray else np.asarray(as_numbers(x)) for x in leaves]
    return structure, *[(x.shape, x.dtype, _short(x)) for x in arrays]


def _short(array: np.ndarray) -> bytes:
    if array.nbytes <= _NOT_WORTH_HASHING:
        return array.tobytes()
    return hashlib.sha256(np.ascontiguousarray(array).data).digest()


def _of_bytes(array: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).view(np.uint8).data).hexdigest()


@functools.lru_cache(256)
def _after_bytes(shape: tuple[int, ...], dtype: np.dtype) -> str:
    return json.dumps([shape, dtype.name]).removeprefix("[")


def _content(array: Any) -> list[Any]:
    array = np.frombuffer(array, np.uint8) if isinstance(array, bytes) else np.asarray(array)
    return [_of_bytes(array), array.shape, array.dtype.name]


_JSON = json.JSONEncoder(sort_keys=True, default=_content)
