"""GROUP BY for numpy arrays of millions of rows, without a Python loop over rows or groups."""

import numpy as np

LOWEST = -(2**62)
_TABLE_CELLS = 1 << 25  # Keys from a space up to this size are numbered through a lookup table, with no sort.


def group_ids(*keys: np.ndarray) -> np.ndarray:
    """Number the distinct combinations of integer keys from 0, in sorted order."""
    combined, space = np.zeros(len(keys[0]), np.int64), 1
    if not len(combined):
        return combined.astype(np.int32)
    for key in keys:
        low = int(key.min())
        size = int(key.max()) - low + 1
        if size == 1:
            continue
        if space * size >= 2**62:
            combined = _numbered(combined, space).astype(np.int64)
            space = int(combined.max()) + 1
        combined *= size
        combined += key
        combined -= low
        space *= size
    return _numbered(combined, space)


def _numbered(values: np.ndarray, space: int) -> np.ndarray:
    if space <= min(_TABLE_CELLS, 16 * len(values)):
        present = np.zeros(space, bool)
        present[values] = True
        return (np.cumsum(present, dtype=np.int32) - 1)[values]
    order = order_by(values)
    in_order = values[order]
    ids = np.empty(len(values), np.int32)
    ids[order] = np.cumsum(np.append(False, in_order[1:] != in_order[:-1]), dtype=np.int32)
    return ids


def order_by(key: np.ndarray) -> np.ndarray:
    """A stable argsort of integers. Sorting them with their positions packed in is several times quicker."""
    if not len(key):
        return np.arange(0)
    bits, low = len(key).bit_length(), int(key.min())
    if (int(key.max()) - low).bit_length() + bits > 63:
        return np.argsort(key, kind="stable")
    packed = key.astype(np.int64)
    packed -= low
    packed <<= bits
    packed |= np.arange(len(key))
    packed.sort()
    packed &= (1 << bits) - 1
    return packed


def group_count(ids: np.ndarray) -> int:
    return int(ids.max()) + 1 if len(ids) else 0


def occurrence(ids: np.ndarray) -> np.ndarray:
    """For each row, how many earlier rows are of its group."""
    counts = np.bincount(ids)
    found = np.zeros(len(ids), np.int32)
    repeated = np.flatnonzero(counts[ids] > 1)
    order = repeated[order_by(ids[repeated])]
    counts[counts == 1] = 0
    found[order] = np.arange(len(order)) - (np.cumsum(counts) - counts)[ids[order]]
    return found


def group_max(ids: np.ndarray, values: np.ndarray, size: int = 0) -> np.ndarray:
    """LOWEST for a group with no rows."""
    found = np.full(size or group_count(ids), LOWEST, np.result_type(values, np.int64))
    np.maximum.at(found, ids, values.astype(found.dtype, copy=False))
    return found


def group_min(ids: np.ndarray, values: np.ndarray, size: int = 0) -> np.ndarray:
    """-LOWEST for a group with no rows."""
    found = np.full(size or group_count(ids), -LOWEST, np.result_type(values, np.int64))
    np.minimum.at(found, ids, values.astype(found.dtype, copy=False))
    return found


def group_mean(ids: np.ndarray, values: np.ndarray, size: int = 0) -> np.ndarray:
    """0 for a group with no rows."""
    return np.bincount(ids, values, size) / np.maximum(np.bincount(ids, minlength=size), 1)


def group_quantile(ids: np.ndarray, values: np.ndarray, quantile: float = 0.5, size: int = 0) -> np.ndarray:
    """The lower of two candidates, so that the median of two ranks is the quicker one. 0 for a group with no rows."""
    counts = np.bincount(ids, minlength=size)
    by_value = order_by(values) if values.dtype.kind == "i" else np.argsort(values)
    in_order = np.append(values[by_value[order_by(ids[by_value])]], 0)
    at = np.cumsum(counts) - counts + (quantile * (counts - 1)).astype(np.int64)
    return in_order[np.where(counts > 0, at, -1)]


def last_row(ids: np.ndarray, size: int = 0) -> np.ndarray:
    """The position of each group's last row, or -1."""
    found = np.full(size or group_count(ids), -1)
    found[ids] = np.arange(len(ids))  # Of several writes to one place, the last stays.
    return found


def first_row(ids: np.ndarray, size: int = 0) -> np.ndarray:
    """The position of each group's first row, or -1."""
    found = np.full(size or group_count(ids), -1)
    found[ids[::-1]] = np.arange(len(ids) - 1, -1, -1)
    return found


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each pair, joined."""
    ends = lengths.cumsum()
    return (starts - ends + lengths).repeat(lengths) + np.arange(ends[-1] if len(ends) else 0)


def find_row(
    keys: np.ndarray, times: np.ndarray, asked_keys: np.ndarray, asked_times: np.ndarray, later: bool = False
) -> np.ndarray:
    """An as-of join: the row with the asked key and the latest time up to the asked one, or -1.

    With `later`, the row with the earliest time from the asked one on. Keys are small and not negative.
    """
    if not len(keys) or not len(asked_keys):
        return np.full(len(asked_keys), -1)
    low = min(int(times.min()), int(asked_times.min()))
    span = max(int(times.max()), int(asked_times.max())) - low + 1
    # Times lose their last bits where they would not fit one integer with the keys.
    shift = max((span * (max(int(keys.max()), int(asked_keys.max())) + 1)).bit_length() - 62, 0)
    span = (span >> shift) + 1
    packed = keys.astype(np.int64) * span + ((times - low) >> shift)
    asked = asked_keys.astype(np.int64) * span + ((asked_times - low) >> shift)
    order = np.argsort(packed, kind="stable")
    at = np.searchsorted(packed[order], asked) if later else np.searchsorted(packed[order], asked, "right") - 1
    found = np.append(order, -1)[at]
    return np.where((found >= 0) & (keys[found] == asked_keys), found, -1)
