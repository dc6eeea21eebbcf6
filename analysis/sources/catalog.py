"""The sources that the dashboard may open. A URL names one of these, and is never taken for a path."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from moescope.analysis.sources.cache import source_entries
from moescope.analysis.sources.discovery import kind_of
from moescope.instrumentation.schema import is_run
from moescope.planning.errors import InputError

# A home folder must not take minutes to list. What lies past these is opened by naming its own folder.
MAX_DEPTH = 4
MAX_ENTRIES = 5000


def catalog(roots: Iterable[Path]) -> dict[str, Path]:
    """Each source under the roots, by a name that starts with its root's own."""
    found: dict[str, Path] = {}
    seen = set()
    for root in roots:
        for path in _sources(root, root.resolve(), 0, iter(range(MAX_ENTRIES))):
            if path.resolve() not in seen:
                seen.add(path.resolve())
                name = Path(Path(os.path.abspath(root)).name, path.relative_to(root)).as_posix()
                name = os.fsencode(name).decode(errors="replace")
                while name in found:
                    name += "′"
                found[name] = path
    return found


def _sources(path: Path, root: Path, depth: int, budget: Iterator[int]) -> list[Path]:
    with suppress(OSError, InputError):  # What cannot be read is not offered.
        if next(budget, None) is None or not path.resolve().is_relative_to(root):
            return []
        if not path.is_dir():
            return [path] if _file_kind(path) else []
        children = sorted(child for child in path.iterdir() if not child.name.startswith("."))
        if run := is_run(path):
            children = [child for child in children if is_run(child)]
        if depth >= MAX_DEPTH:
            children = []
        inside = [source for child in children for source in _sources(child, root, depth + 1, budget)]
        # Files side by side may be the ranks of one capture, or the steps of one export.
        together = len(inside) > 1 and all(source.parent == path and source.is_file() for source in inside)
        dumps = [source for source in inside if source.parent == path and _file_kind(source) == "flight"]
        if dumps and not any(map(is_run, inside)):  # One rank's dump alone would blame whoever it waits for.
            return [path, *(source for source in inside if source not in dumps)]
        return [path, *inside] if run or together else inside
    return []


def is_job(source: Path) -> bool:
    """Whether a source is a run, or the flight-recorder dumps of a job that has no run."""
    return is_run(source) or (source.is_dir() and any(_file_kind(file) == "flight" for file in source.iterdir()))


def has_steps(source: Path) -> bool:
    return is_run(source) or _file_kind(source) in ("log", "state")


def _file_kind(path: Path) -> str | None:
    with suppress(OSError, InputError):
        return _kind(path, path.stat().st_mtime_ns) if path.is_file() else None
    return None


@lru_cache(maxsize=4 * MAX_ENTRIES)
def _kind(file: Path, modified_ns: int) -> str | None:
    return kind_of(file)


def require_inside(source: Path, roots: Iterable[Path]) -> None:
    """Refuse a source that a link leads out of. Checkpoints often lie on another disk, and no page reads them."""
    allowed = [root.resolve() for root in roots]
    for path in [source, *source_entries(source)]:
        if path.is_symlink() and not any(path.resolve().is_relative_to(root) for root in allowed):
            raise InputError(
                f"{path} is a link to a place outside the sources that the dashboard was given. "
                "To open it, start the dashboard with that place as a source too."
            )
