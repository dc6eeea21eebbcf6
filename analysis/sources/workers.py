"""Fill the cache on several cores: in threads, or in other processes where the work holds the GIL.

A worker only fills the cache. If one fails, its caller finds the entry absent, does the work and meets the error.
They are plain subprocesses: `multiprocessing` would run the caller's script again, or fork its threads.
"""

from __future__ import annotations

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import duckdb

MAX_PROCESSES = 8
Progress = Callable[[str], object]
Task = Callable[["duckdb.DuckDBPyConnection | None", Progress], Any]


def silent(message: str) -> None:
    """A progress callback that shows nothing."""


def in_processes(
    tasks: Sequence[Task], sizes: Sequence[int], count: int, db: duckdb.DuckDBPyConnection, progress: Progress
) -> None:
    """Share the tasks by size among `count` processes, this one included."""
    shares: list[list[Task]] = [[] for _ in range(max(min(count, MAX_PROCESSES, len(tasks)), 1))]
    loads = [0] * len(shares)
    for index in sorted(range(len(tasks)), key=lambda index: -sizes[index]):
        lightest = loads.index(min(loads))
        shares[lightest].append(tasks[index])
        loads[lightest] += sizes[index]
    workers: list[subprocess.Popen[bytes]] = []
    try:
        with suppress(OSError):
            workers.extend(map(_start, shares[1:]))
        for task in shares[0]:
            task(db, progress)
        for worker in workers:
            worker.wait()
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def in_threads(tasks: Sequence[Task], count: int, db: duckdb.DuckDBPyConnection, progress: Progress) -> list[Any]:
    """Each task's result."""
    if min(count, len(tasks)) < 2:
        return [task(db, progress) for task in tasks]
    # Progress is reported from the caller's thread, since a dashboard can draw only there.
    messages: SimpleQueue[str] = SimpleQueue()
    with ThreadPoolExecutor(count) as pool:
        try:
            pending = futures = [pool.submit(task, db, messages.put) for task in tasks]
            while pending:
                pending = list(wait(pending, timeout=0.2).not_done)
                while not messages.empty():
                    progress(messages.get())
            return [future.result() for future in futures]
        finally:
            pool.shutdown(cancel_futures=True)


def _start(tasks: list[Task]) -> subprocess.Popen[bytes]:
    with tempfile.TemporaryFile() as pickled:
        pickle.dump(tasks, pickled)
        pickled.seek(0)
        # -P: nothing is imported from the working folder, which may be someone else's.
        command = [sys.executable, "-P", "-m", __name__]
        return subprocess.Popen(command, stdin=pickled, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


if __name__ == "__main__":
    from moescope.analysis.sources import startup

    startup.trim()
    for task in pickle.load(sys.stdin.buffer):
        task(None, silent)
