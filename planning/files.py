"""Write a file or a folder so that no reader ever sees half of it."""

import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path


def write_whole(path: Path, write: Callable[[Path], object], sync: bool = True) -> None:
    """`write` fills a hidden path, which is then renamed. With `sync`, the file is on the disk by then."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{uuid.uuid4().hex}-{path.name}")
    try:
        write(draft)
        if sync:
            with open(draft, "rb+") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    write_whole(path, lambda draft: draft.write_text(text, encoding="utf-8", errors="replace"))
