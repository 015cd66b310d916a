"""A run's state as one row of bytes, so that selecting, merging and saving results carry it along.

The first byte says whether the run's tables may stall, and the next seven are a digest of the
names, shapes and types of its arrays. Their contents follow in that order.

The overflow of an episode buffer comes last, and is not in the digest. An empty one is all zeros,
as the padding is, so a row that has none reads as having an empty one.
"""

import numpy as np

from jaxrl_tabular.core.hashing import digest
from jaxrl_tabular.records.encoding import Arrays

STATE, STATE_AXIS, HEADER_BYTES = "run_state", "run_state_byte", 8


def _parted(state: Arrays) -> tuple[Arrays, Arrays]:
    """All but the overflow, and the overflow."""
    overflow = {name: x for name, x in state.items() if ".overflow." in name}
    return {name: x for name, x in state.items() if name not in overflow}, overflow


def _form(state: Arrays) -> np.ndarray:
    form = digest([[name, x.shape[1:], x.dtype.name] for name, x in state.items()])
    return np.frombuffer(bytes.fromhex(form), np.uint8, HEADER_BYTES - 1)


def may_stall(row: np.ndarray) -> bool:
    return bool(row[0])


def packed(state: Arrays, may_stall: bool, width: int) -> np.ndarray:
    """[runs, width]"""
    main, overflow = _parted(state)
    arrays = (main | overflow).values()
    parts = [np.ascontiguousarray(x).reshape(len(x), -1).view(np.uint8) for x in arrays]
    header = np.array([may_stall, *_form(main)], np.uint8)
    rows = np.hstack([np.tile(header, (len(parts[0]), 1)), *parts])
    return np.pad(rows, [(0, 0), (0, width - rows.shape[1])])


def unpacked(rows: np.ndarray, like: Arrays) -> Arrays | None:
    """None if they have another form."""
    main, overflow = _parted(like)
    like = main | overflow
    ends = HEADER_BYTES + np.cumsum([x.nbytes // len(x) for x in like.values()])
    if (rows[:, 1:HEADER_BYTES] != _form(main)).any() or rows[:, ends[-1] :].any():
        return None
    rows = np.pad(rows, [(0, 0), (0, max(ends[-1] - rows.shape[1], 0))])
    parts = np.split(rows, [HEADER_BYTES, *ends], axis=1)[1:-1]
    return {
        name: part.copy().view(x.dtype).reshape(x.shape)
        for (name, x), part in zip(like.items(), parts, strict=True)
    }
