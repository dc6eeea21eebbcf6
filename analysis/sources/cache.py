"""The on-disk cache of converted tables: a folder for each content digest, with entries written atomically."""

import functools
import hashlib
import itertools
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from moescope.instrumentation.schema import CHECKPOINTS, is_run
from moescope.planning.errors import InputError
from moescope.planning.files import write_whole

# The code that reads files and derives tables from them. Each version of it has a cache folder of its own.
CONVERSION_CODE = ("analysis/sources", *(f"instrumentation/{name}.py" for name in ("labels", "schema", "snapshot")))
DEFAULT_LIMIT_GB = 20
PIECE_MB = 16  # A file is hashed in pieces, side by side.
NAMES_FILE = "moescope-names.toml"  # Beside traces, it maps their range names to stages, and so is part of a key.
TABLES = "tables"  # The entry of a file that is converted whole.
PRUNE_EVERY_S = 60
IN_USE_S = 600  # Another process may be reading an entry that was used this recently.


def root() -> Path:
    if chosen := os.environ.get("MOESCOPE_CACHE"):
        return Path(chosen).expanduser().absolute()
    from platformdirs import user_cache_path

    return user_cache_path("moescope")


def folder(key: str) -> Path:
    return root().joinpath(_own_name(), key)


@functools.cache
def _own_name() -> str:
    """Of the folder of this user and this version of the code. Several users may have named one cache."""
    return f"v{int(combine([code_digest(*CONVERSION_CODE), Path.home()])[:12], 16)}"


@functools.cache
def code_digest(*paths: str) -> str:
    """A digest of these packages and files of moescope. What is cached by other code needs that code's in its key."""
    places = [Path(__file__).parents[2] / path for path in paths]
    files = [file for place in places for file in (sorted(place.rglob("*.py")) if place.is_dir() else [place])]
    return combine(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)


def use(key: str) -> Path:
    """An entry's folder, marked as just used. Before a new one is made, the least recently used are evicted."""
    target = folder(key)
    try:
        os.utime(target)
    except FileNotFoundError:
        _prune_periodically(root(), limit_bytes(), int(time.monotonic() // PRUNE_EVERY_S))
    except OSError:
        pass  # A cache that cannot be written is still read, and `entry` explains if that is not enough.
    return target


@functools.lru_cache(maxsize=1)
def _prune_periodically(cache_root: Path, limit: float, period: int) -> None:
    """Pruning lists the whole cache, so a capture of a thousand files does it once per period, not per file."""
    prune(limit)


def limit_bytes() -> float:
    stated = os.environ.get("MOESCOPE_CACHE_GB", DEFAULT_LIMIT_GB)
    try:
        return float(stated) * 1e9
    except ValueError:
        raise InputError(f"MOESCOPE_CACHE_GB={stated} is not a number. Set it to a size such as 20.") from None


def entries() -> list[tuple[float, int, Path]]:
    """Each entry's time of last use, bytes and folder, the oldest first. Nothing else under the root is ours."""
    found = []
    for path in root().glob("v[0-9]*/*"):
        if re.fullmatch(r"v\d+/([0-9a-f]{32}|digests)", f"{path.parent.name}/{path.name}"):
            with suppress(OSError):  # Another process is changing it.
                found.append((path.stat().st_mtime, sum(file.stat().st_size for file in path.rglob("*")), path))
    return sorted(found)


def prune(limit: float, spare_s: float = IN_USE_S) -> None:
    """Remove the least recently used entries, with any drafts that killed conversions left, until the rest fit."""
    cached = entries()
    total = sum(size for _, size, _ in cached)
    for used, size, path in cached:
        if total <= limit or time.time() - used < spare_s:
            return
        # Renamed first, so that a kill cannot leave half an entry to be trusted.
        with suppress(OSError):
            shutil.rmtree(path.rename(path.with_name(uuid.uuid4().hex)))
        total -= size


def digest(file: Path) -> str:
    """The digest of a file's content. It is remembered until the file's size, times or inode change."""

    def piece(start: int) -> str:
        hashed = xxhash.xxh3_128()  # SHA-256 would take a fifth of the time of a first answer.
        with file.open("rb") as stream:
            stream.seek(start)
            for block in itertools.islice(iter(lambda: stream.read(256 << 10), b""), 4 * PIECE_MB):
                hashed.update(block)
        return hashed.hexdigest()

    def read() -> str:
        starts = range(0, file.stat().st_size, PIECE_MB << 20)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            return combine(pool.map(piece, starts) if starts[1:] else map(piece, starts))

    return value(_digest_entry(file), read)


def has_digest(file: Path) -> bool:
    return _digest_entry(file).exists()


def _digest_entry(file: Path) -> Path:
    return folder("digests") / identity(file)


def identity(file: Path, stat: os.stat_result | None = None) -> str:
    """A key for a file as it now stands, without reading it."""
    stat = stat or file.stat()
    return combine([os.path.abspath(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino])


def stamp(source: Path) -> str:
    """A key that changes whenever the content of a file or a folder does."""
    stats = []
    for path in [source, *source_entries(source)]:
        with suppress(OSError):  # A living job replaces its parts.
            stat = path.stat()
            stats.append((path.name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return combine(sorted(stats))


def source_entries(source: Path) -> Iterator[Path]:
    """The files and folders under a source that a question may read: neither hidden ones nor a run's checkpoints."""
    for parent, folders, files in os.walk(source):
        unread = [name for name in folders if name == CHECKPOINTS and is_run(Path(parent))]
        folders[:] = [name for name in folders if name not in unread and not name.startswith(".")]
        yield from (Path(parent, name) for name in folders + files if not name.startswith("."))


def combine(parts: Iterable[object]) -> str:
    return hashlib.sha256(os.fsencode("\0".join(map(str, parts)))).hexdigest()[:32]


def entry(target: Path, write: Callable[[Path], object]) -> Path:
    """Return `target`, first having `write` make it (a file or a folder) if it is absent.

    It is written under another name and renamed, so a killed conversion leaves nothing that a later one would
    trust, and two at once both end with a whole entry.
    """
    if target.exists():
        return target
    try:
        # What is converted from a private source must be private too, wherever the cache lies.
        (root() / _own_name()).mkdir(mode=0o700, parents=True, exist_ok=True)
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{root()}: the cache cannot be written ({error.strerror}). Set MOESCOPE_CACHE to a writable folder."
        ) from error
    try:
        write_whole(target, write, sync=False)
    except OSError:
        if not target.exists():  # Otherwise another process finished the same folder first.
            raise
    return target


def value(target: Path, compute: Callable[[], Any]) -> Any:
    """A small JSON value, computed once."""
    return json.loads(entry(target, lambda draft: draft.write_text(json.dumps(compute()))).read_text())
