"""Convert profiler JSON in other processes, since decoding it holds the interpreter's lock.

A worker only fills the cache. If one fails, its caller finds the entry absent, converts the file and meets the error.
They are plain subprocesses: `multiprocessing` would run the caller's script again, or fork its threads.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from moescope.analysis.sources import cache, startup

MAX_WORKERS = 7
WORTH_A_WORKER_BYTES = 30 << 20  # Starting one takes as long as converting so much.
_GZIP_SHRINKS = 15


@contextmanager
def converting(files: list[Path], cores: int) -> Iterator[list[Path]]:
    """Have workers convert some of the files that are new. Gives those that the caller is to convert meanwhile."""
    sizes = {file: file.stat().st_size * _GZIP_SHRINKS ** (file.suffix == ".gz") for file in files if _is_new(file)}
    count = min(cores, MAX_WORKERS + 1, len(sizes), sum(sizes.values()) // WORTH_A_WORKER_BYTES)
    own, *others = shares = [list[Path]() for _ in range(max(count, 1))]
    for file in sorted(sizes, key=sizes.__getitem__, reverse=True):
        min(shares, key=lambda share: sum(map(sizes.__getitem__, share))).append(file)
    workers: list[subprocess.Popen[bytes]] = []
    try:
        with suppress(OSError):
            workers.extend(map(_start, others))
        yield own
        for worker in workers:
            worker.wait()
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def _is_new(file: Path) -> bool:
    """Told without reading the file, so that working out digests is shared too."""
    return not (cache.has_digest(file) and (cache.folder(cache.digest(file)) / cache.TABLES).exists())


def _start(files: list[Path]) -> subprocess.Popen[bytes]:
    # -P: nothing is imported from the working folder, which may be someone else's.
    command = [sys.executable, "-P", "-m", __name__, *map(str, files)]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


if __name__ == "__main__":
    startup.trim()
    from moescope.analysis.sources.readers import kineto

    for given in map(Path, sys.argv[1:]):
        cache.entry(cache.use(cache.digest(given)) / cache.TABLES, partial(kineto.convert, given))
