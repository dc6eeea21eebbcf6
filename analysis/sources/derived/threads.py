"""Lay the threads of many processes end to end on one axis, so that one search serves them all."""

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import numbers, take
from moescope.analysis.sources.grouping import changes, join
from moescope.analysis.sources.readers.parts import Part

_PID = 0xFFFFFF  # Nsight keeps the machine in the bits above.


class ThreadAxis:
    """A point is a thread's number in its high bits, and a time in the low ones. A negative point is on no thread."""

    def __init__(self, processes: list[list[Part]], shift_ns: np.ndarray, last_ns: np.ndarray) -> None:
        threads: dict[tuple[int, int], bool] = {}
        for process, parts in enumerate(processes):
            for part in parts:
                threads |= {(process, id): id in (part.process, part.process & _PID) for id in part.threads}
        self.processes, self._ids = np.array(list(threads), np.int64).reshape(-1, 2).T  # By thread.
        self.has_process_id = np.array(list(threads.values()), bool)

        starts = np.array([min(part.start_ns for part in parts) for parts in processes], np.int64)
        ends = np.array([max(part.end_ns for part in parts) for parts in processes], np.int64)
        self._first_ns = starts + shift_ns
        time_bits = int((np.maximum(ends, last_ns) - starts).max(initial=0)).bit_length() + 1
        # Only if damaged times lie years apart do they lose their last bits, to fit one integer with the threads.
        self._bits = min(time_bits, 62 - len(threads).bit_length())
        self._lost_bits = time_bits - self._bits

    def spans(self, rows: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        """The points at which calls or ranges start, and those at which they end."""
        process, ids = numbers(rows, "process"), numbers(rows, "thread")
        runs = np.flatnonzero(changes(process) | changes(ids))  # A thread's rows mostly follow one another.
        threads = join([self.processes, self._ids], [process[runs], ids[runs]])
        origins = (threads << self._bits) - (self._first_ns[process[runs]] >> self._lost_bits)
        origins = np.repeat(origins, np.diff(runs, append=len(rows)))
        starts, ends = (numbers(rows, column) >> self._lost_bits for column in ("start_ns", "end_ns"))
        return origins + starts, origins + ends

    def thread(self, points: np.ndarray) -> np.ndarray:
        return points >> self._bits

    def process(self, points: np.ndarray) -> np.ndarray:
        return take(self.processes, self.thread(points))

    def time(self, points: np.ndarray) -> np.ndarray:
        """It orders the points of one process."""
        return points & ((1 << self._bits) - 1)

    def moved(self, points: np.ndarray, to_threads: np.ndarray) -> np.ndarray:
        """The same moments on other threads. `to_threads` has one for each thread."""
        return take(to_threads, self.thread(points)) << self._bits | self.time(points)
