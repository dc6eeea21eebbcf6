"""GROUP BY and ASOF JOIN for numpy columns, where a value for each of millions of rows is wanted back in place."""

from functools import cached_property

import numpy as np

NEVER = -(2**62)  # Earlier than any time.


class GroupBy:
    """The distinct combinations of integer keys, numbered from 0 in sorted order. `ids` has each row's number.

    An aggregate has a value for each group. Its `_over` form has one for each row, as SQL's OVER (PARTITION BY) does.
    """

    def __init__(self, *keys: np.ndarray) -> None:
        self.ids = _numbered(_packed(keys))
        self.size = int(self.ids.max(initial=-1)) + 1

    @cached_property
    def count(self) -> np.ndarray:
        return np.bincount(self.ids, minlength=self.size)

    @cached_property
    def first(self) -> np.ndarray:
        """Each group's first row."""
        rows = np.empty(self.size, np.int64)
        rows[self.ids[::-1]] = np.arange(len(self.ids))[::-1]  # Of several writes to one place, the last stays.
        return rows

    def sum(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.ids, values, self.size)

    def mean(self, values: np.ndarray) -> np.ndarray:
        return self.sum(values) / self.count

    def max(self, values: np.ndarray) -> np.ndarray:
        found = values[self.first]
        np.maximum.at(found, self.ids, values)
        return found

    def min(self, values: np.ndarray) -> np.ndarray:
        found = values[self.first]
        np.minimum.at(found, self.ids, values)
        return found

    def sum_over(self, values: np.ndarray) -> np.ndarray:
        return self.sum(values)[self.ids]

    def max_over(self, values: np.ndarray) -> np.ndarray:
        return self.max(values)[self.ids]

    def min_over(self, values: np.ndarray) -> np.ndarray:
        return self.min(values)[self.ids]

    def mean_over(self, values: np.ndarray, only: np.ndarray | None = None) -> np.ndarray:
        """With `only`, of those rows. It is 0 for a group that has none."""
        if only is None:
            return self.mean(values)[self.ids]
        return (self.sum(values * only) / np.maximum(self.sum(only), 1))[self.ids]

    def argmax(self, values: np.ndarray) -> np.ndarray:
        """The last row that has its group's largest value."""
        largest = np.flatnonzero(values == self.max_over(values))
        rows = np.empty(self.size, np.int64)
        rows[self.ids[largest]] = largest
        return rows

    def quantile(self, values: np.ndarray, quantile: float = 0.5) -> np.ndarray:
        """The lower of two candidates, so that the median of two ranks is the quicker one."""
        by_value = np.argsort(values)
        in_order = values[by_value[order_by(self.ids[by_value])]]
        return in_order[self._starts + (quantile * (self.count - 1)).astype(np.int64)]

    def row_number(self) -> np.ndarray:
        """For each row, how many earlier rows are of its group."""
        numbers = np.zeros(len(self.ids), np.int32)
        if self.size < len(self.ids):
            order = order_by(self.ids)
            numbers[order] = np.arange(len(order)) - self._starts[self.ids[order]]
        return numbers

    @property
    def _starts(self) -> np.ndarray:
        return np.cumsum(self.count) - self.count


def _packed(keys: tuple[np.ndarray, ...]) -> np.ndarray:
    """The keys of each row as one number, which sorts as they do."""
    packed, space = np.zeros(len(keys[0]), np.int64), 1
    for key in keys if len(packed) else ():
        low = int(key.min())
        size = int(key.max()) - low + 1
        if size == 1:
            continue
        if space * size >= 2**62:
            packed, key, low = _numbered(packed).astype(np.int64), _numbered(key.astype(np.int64) - low), 0
            space, size = int(packed.max()) + 1, int(key.max()) + 1
        packed *= size
        packed += key
        packed -= low
        space *= size
    return packed


def _numbered(values: np.ndarray) -> np.ndarray:
    space = int(values.max(initial=0)) + 1
    if space <= 8 * len(values):  # A table of all possible values is then quicker than a sort.
        present = np.zeros(space, bool)
        present[values] = True
        return (np.cumsum(present, dtype=np.int32) - 1)[values]
    order = order_by(values)
    ids = np.empty(len(values), np.int32)
    ids[order] = np.cumsum(changes(values[order]), dtype=np.int32) - 1
    return ids


def changes(values: np.ndarray) -> np.ndarray:
    """Where a value differs from the one before it. The first does."""
    return np.append(True, values[1:] != values[:-1])[: len(values)]


def order_by(*keys: np.ndarray) -> np.ndarray:
    """A stable ORDER BY on integers. Sorting them with their positions packed in is several times quicker."""
    if len(keys) > 1:
        order = order_by(*keys[1:])
        return order[order_by(keys[0][order])]
    (key,) = keys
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


def shared_keys(left: list[np.ndarray], right: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """For two tables' key columns, numbers that are equal where the keys are."""
    ids = GroupBy(*map(np.concatenate, zip(left, right, strict=True))).ids
    return ids[: len(left[0])], ids[len(left[0]) :]


def join(keys: list[np.ndarray], asked: list[np.ndarray]) -> np.ndarray:
    """For each asked row, the last row that has its keys, or -1."""
    held_ids, asked_ids = shared_keys(keys, asked)
    rows = np.full(len(held_ids) + len(asked_ids), -1)
    rows[held_ids] = np.arange(len(held_ids))
    return rows[asked_ids]


def asof_join(
    keys: np.ndarray, times: np.ndarray, asked_keys: np.ndarray, asked_times: np.ndarray, later: bool = False
) -> np.ndarray:
    """The row with the asked key and the latest time up to the asked one, or -1. Keys are small and not negative.

    With `later`, the row with the earliest time from the asked one on.
    """
    if not len(keys) or not len(asked_keys):
        return np.full(len(asked_keys), -1)
    low = min(int(times.min()), int(asked_times.min()))
    span = max(int(times.max()), int(asked_times.max())) - low + 1
    key_count = max(int(keys.max()), int(asked_keys.max())) + 1
    # Times lose their last bits where they would not fit one integer with the keys.
    shift = max((span * key_count).bit_length() - 62, 0)
    span = (span >> shift) + 1
    packed = keys.astype(np.int64) * span + ((times - low) >> shift)
    asked = asked_keys.astype(np.int64) * span + ((asked_times - low) >> shift)
    order = np.argsort(packed, kind="stable")
    at = np.searchsorted(packed[order], asked) if later else np.searchsorted(packed[order], asked, "right") - 1
    found = np.append(order, -1)[at]
    return np.where((found >= 0) & (keys[found] == asked_keys), found, -1)
