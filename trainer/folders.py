"""An output folder that appears whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from moescope.planning.errors import InputError
from moescope.planning.files import draft_for


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `path` if the block succeeds. Nothing of the user's is overwritten."""
    target = path.resolve()
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError(f"{path} already exists and is not an empty folder. Remove it, or name another.")
        with draft_for(target) as draft:
            draft.mkdir()
            yield draft
    except OSError as error:
        raise InputError(f"cannot write {path}: {error}. Name a folder that is writable and has free space.") from error
