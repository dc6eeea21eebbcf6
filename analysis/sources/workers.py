"""Fill the cache in several processes, since reading JSON holds the GIL."""

import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager

from moescope.analysis.sources import startup

MAX_PROCESSES = 8
IDLE_S = 10  # The workers of a question that was killed end after this.
_SAFE_PATH = {"PYTHONSAFEPATH": "1"}  # Also for a worker that the pool starts later, in place of one that grew.


def in_processes(tasks: Sequence[Callable[[], object]], count: int) -> None:
    """Share the tasks among `count` processes, this one included.

    A task only fills the cache. If a worker fails, the caller finds the entry absent and does the work itself.
    """
    import loky  # `multiprocessing` would run the caller's script again, or fork its threads.

    count = min(count, len(tasks), MAX_PROCESSES)
    if count < 2:
        return
    # The pool would pickle each task later and in a thread, while this process's own tasks change what they share.
    theirs = [pickle.dumps(task) for index, task in enumerate(tasks) if index % count]
    with _safe_path():
        pool = loky.ProcessPoolExecutor(count - 1, timeout=IDLE_S, initializer=startup.trim, env=_SAFE_PATH)
        futures = [pool.submit(_run_pickled, task) for task in theirs]
    try:
        for task in tasks[::count]:
            task()
        wait(futures)
    finally:
        pool.shutdown(kill_workers=True)


def _run_pickled(task: bytes) -> None:
    pickle.loads(task)()


@contextmanager
def _safe_path() -> Iterator[None]:
    """A Python that is started meanwhile imports nothing from the working folder, which may be someone else's."""
    before = os.environ.get("PYTHONSAFEPATH", "")
    os.environ.update(_SAFE_PATH)
    try:
        yield
    finally:
        os.environ["PYTHONSAFEPATH"] = before  # Python takes an empty value as none.
