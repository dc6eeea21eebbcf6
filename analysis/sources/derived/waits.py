"""Turn recorded stream waits into pairs of activity: one could not start before the other had ended.

Correlation ids count a process's CUDA calls in order, so they say what a stream held when an event was recorded on it.
"""

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import numbers, take
from moescope.analysis.sources.grouping import GroupBy

# A stream that has run nothing since it waited passes its waits on to whoever waits for it, as FSDP's streams do.
_HOPS, _WAITS_PASSED_ON = 3, 2
_SLACK_NS = 10_000


def dependencies(activity: pa.Table, waits: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """Rows of activity, and the row that each waited for, which is −1 where the trace does not say."""
    if not len(waits) or not len(activity):
        return np.arange(0), np.arange(0)
    tables = (activity, waits, waits)
    processes, devices = (np.concatenate([numbers(rows, key) for rows in tables]) for key in ("process", "device"))
    streams = np.concatenate([numbers(activity, "stream"), numbers(waits, "stream"), numbers(waits, "event_stream")])
    queues = GroupBy(processes, devices, streams).ids.astype(np.int64)
    on_queue, waiting_queue, event_queue = np.split(queues, [len(activity), len(activity) + len(waits)])
    starts, ends, launches = (numbers(activity, column) for column in ("start_ns", "end_ns", "correlation"))
    wait_calls, recorded = numbers(waits, "correlation"), numbers(waits, "event_correlation")
    work, earlier_waits = _StreamOrder(on_queue, launches, starts), _StreamOrder(waiting_queue, wait_calls, wait_calls)

    waiter = work.around(waiting_queue, wait_calls, 0)
    pairs = [np.array([waiter, np.full(len(waiter), -1)])[:, recorded < 0]]
    waiter, wait = waiter[recorded >= 0], np.flatnonzero(recorded >= 0)
    for _ in range(_HOPS):
        last = work.around(event_queue[wait], recorded[wait], -1)
        pairs.append(np.array([waiter, last])[:, last >= 0])
        passed = np.concatenate(
            [earlier_waits.around(event_queue[wait], recorded[wait], -back - 1) for back in range(_WAITS_PASSED_ON)]
        )
        since = np.tile(take(launches, last), _WAITS_PASSED_ON)
        pending = (take(wait_calls, passed) > since) & (take(recorded, passed) >= 0)
        waiter, wait = np.tile(waiter, _WAITS_PASSED_ON)[pending], passed[pending]
    rows, after = np.concatenate(pairs, axis=1)
    possible = (take(on_queue, rows) != take(on_queue, after)) & (take(ends, after) <= take(starts, rows) + _SLACK_NS)
    keys = np.unique((rows << 32 | (after + 1))[(rows >= 0) & (possible | (after < 0))])
    return keys >> 32, (keys & 0xFFFFFFFF) - 1


class _StreamOrder:
    """Rows in the order in which they were put on their streams."""

    def __init__(self, queues: np.ndarray, correlations: np.ndarray, ties: np.ndarray) -> None:
        self._queues, keys = queues, queues << 40 | np.clip(correlations, 0, 2**40 - 1)
        self._order = np.lexsort((ties, keys))
        self._keys = keys[self._order]

    def around(self, queues: np.ndarray, correlations: np.ndarray, offset: int) -> np.ndarray:
        """A row near each call on the same stream: the first after it at offset 0, and the last before it at −1."""
        places = np.searchsorted(self._keys, queues << 40 | np.clip(correlations, 0, 2**40 - 1)) + offset
        rows = take(self._order, np.maximum(places, -1))
        return np.where(take(self._queues, rows) == queues, rows, -1)
