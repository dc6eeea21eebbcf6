"""Convert a capture's new files in several processes, since reading JSON holds the GIL."""

import os
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from pathlib import Path

from moescope.analysis.sources import startup
from moescope.analysis.sources.database import CORES
from moescope.analysis.sources.discovery import FileKind
from moescope.analysis.sources.readers.trace import Progress, convert, is_converted

MAX_PROCESSES = 8
IDLE_S = 10  # The workers of a question that was killed end after this.
WORTH_A_WORKER_BYTES = 30 << 20  # Starting one takes as long as converting this much JSON.
_FILE_OVERHEAD_BYTES = 512 << 10  # Any file, however small, takes as long as this much JSON.
_COMPRESSION_RATIO = 15
_SAFE_PATH = {"PYTHONSAFEPATH": "1"}  # Also for a worker that the pool starts later, in place of one that grew.


def convert_new(files: list[tuple[Path, FileKind]], progress: Progress) -> None:
    """This only fills the cache. What a worker fails at, or what is not worth one, the caller converts as it goes."""
    sizes = {(file, kind): _conversion_bytes(file) for file, kind in files if not is_converted(file, kind)}
    count = min(CORES, MAX_PROCESSES, len(sizes), sum(sizes.values()) // WORTH_A_WORKER_BYTES)
    if count < 2:
        return
    import loky  # `multiprocessing` would run the caller's script again, or fork its threads.

    progress(f"Reading {len(sizes):,} files")
    new = sorted(sizes, key=sizes.__getitem__, reverse=True)
    with _safe_path():
        pool = loky.ProcessPoolExecutor(count - 1, timeout=IDLE_S, initializer=startup.trim, env=_SAFE_PATH)
        futures = [pool.submit(convert, file, kind) for index, (file, kind) in enumerate(new) if index % count]
    try:
        for file, kind in new[::count]:
            convert(file, kind)
        wait(futures)
    finally:
        pool.shutdown(kill_workers=True)


def _conversion_bytes(file: Path) -> int:
    is_packed = file.suffix in (".gz", ".zst", ".xz", ".bz2")
    return file.stat().st_size * (_COMPRESSION_RATIO if is_packed else 1) + _FILE_OVERHEAD_BYTES


@contextmanager
def _safe_path() -> Iterator[None]:
    """A Python that is started meanwhile imports nothing from the working folder, which may be someone else's."""
    before = os.environ.get("PYTHONSAFEPATH", "")
    os.environ.update(_SAFE_PATH)
    try:
        yield
    finally:
        os.environ["PYTHONSAFEPATH"] = before  # Python takes an empty value as none.
