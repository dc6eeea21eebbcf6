"""Write a file or a folder so that no reader ever sees half of it."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def draft_for(path: Path, sync: bool = True) -> Iterator[Path]:
    """A hidden path to fill, which is then renamed to `path`. With `sync`, its contents are on the disk by then."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{uuid.uuid4().hex}-{path.name}")
    try:
        yield draft
        if sync:
            for written in filter(Path.is_file, draft.rglob("*")) if draft.is_dir() else [draft]:
                with open(written, "rb+") as file:
                    os.fsync(file.fileno())
        draft.replace(path)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink(missing_ok=True)


def write_whole(path: Path, write: Callable[[Path], object], sync: bool = True) -> None:
    with draft_for(path, sync) as draft:
        write(draft)


def write_text(path: Path, text: str) -> None:
    write_whole(path, lambda draft: draft.write_text(text, encoding="utf-8", errors="replace"))
