"""Uploaded files: each upload is one source, and what is wrong with a file is said in the command line's words."""

import re
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path

import streamlit as st
from streamlit.runtime.uploaded_file_manager import UploadedFile

from moescope.analysis.sources.discovery import ACCEPTED, discover
from moescope.analysis.sources.source import InputError
from moescope.dashboard import markup, url


def uploaded_sources(uploads: Path) -> dict[str, Path]:
    """An upload of one file is that file, and one of several is their folder."""
    sources = {}
    for folder in sorted(uploads.glob("[!.]*")):
        files = list(folder.iterdir())
        source = files[0] if len(files) == 1 else folder
        sources[source.relative_to(uploads.parent).as_posix()] = source
    return sources


def upload_button(uploads: Path) -> None:
    # Under a new key the box is closed and empty, which frees the last upload's memory and uncovers the page.
    key = st.session_state.setdefault("uploader", uuid.uuid4().hex)
    with st.popover("Upload", icon=":material/upload:", width="stretch", key=f"box-{key}"):
        title = "A capture, a log, a memory snapshot or a routing file, or several files that belong together"
        st.file_uploader(title, accept_multiple_files=True, key=key, on_change=_receive, args=(key, uploads))
        st.html(markup.notes(["Uploads are removed when the dashboard stops."]))


def show_problems() -> None:
    """What was wrong with the last upload, for as long as the view that it led to is shown."""
    view, head, problems = st.session_state.get("upload problems", (None, "", []))
    if view == url.query():
        st.html(markup.verdict("bad", head, " ".join(problems)))


def _receive(key: str, uploads: Path) -> None:
    files = st.session_state[key]
    del st.session_state["uploader"]
    name = uuid.uuid4().hex[:8]
    draft = uploads / f".{name}"
    try:
        saved = _save(files, draft)
        problems = [problem for file in saved if (problem := _problem(file))]
        if usable := len(problems) < len(saved):
            folder = draft.rename(uploads / name)
            source = next(key for key, path in uploaded_sources(uploads).items() if path.is_relative_to(folder))
            url.go(source=source, page="overview", step=None, rank=None, layer=None)
    except OSError as error:
        usable, problems = False, [f"It could not be saved: {error.strerror}."]
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    head = f"{len(problems)} of {len(files)} files were left out." if usable else "The upload cannot be read."
    st.session_state["upload problems"] = (url.query() if problems else None, head, problems[:5])


def _save(files: Sequence[UploadedFile], folder: Path) -> list[Path]:
    """Save them under sanitized, unique names."""
    folder.mkdir()
    saved = []
    for file in files:
        target = folder / (re.sub(r"[^\w.-]", "_", file.name).lstrip(".")[-60:] or "file")
        while target.exists():
            target = target.with_name(f"_{target.name}")
        target.write_bytes(file.getbuffer())
        saved.append(target)
    return saved


def _problem(file: Path) -> str | None:
    try:
        discover(file)
    except InputError as error:
        return str(error).replace(f"{file.parent}/", "").removesuffix(f" {ACCEPTED}")
    return None
