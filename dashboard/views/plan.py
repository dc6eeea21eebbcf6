"""Plan a job from a model's config.json or a preset. It needs no source."""

import os
import re
import uuid
from pathlib import Path
from typing import Any

import streamlit as st

from moescope.analysis.explore.extent import DEVICE_NAMES, PRESET_NAMES
from moescope.analysis.report import Report
from moescope.analysis.sources.source import CannotAnswer
from moescope.dashboard import markup, url
from moescope.dashboard.panels import plan
from moescope.dashboard.text import digest
from moescope.dashboard.view import View

GPU_COUNTS = sorted({*(2**power for power in range(14)), 72, 144, 288, 576})
LENGTHS = [2**power for power in range(10, 18)]
_UNCHANGED: dict[str, Any] = {"default": None, "index": None, "width": 150}


def page(view: View) -> None:
    configs = view.uploads / ".configs"
    # Under a new key the box is empty, and ready for the next file.
    box = st.session_state.setdefault("config box", uuid.uuid4().hex)
    title = "A model's config.json, as on Hugging Face"
    st.file_uploader(title, key=box, max_upload_size=16, on_change=_save_upload, args=(box, configs))
    uploaded = {file.parent.name: file for file in sorted(configs.glob("*/config.json"), key=os.path.getmtime)}
    names = {key: _name(file) for key, file in uploaded.items()} | {name: name for name in PRESET_NAMES}
    is_known = url.get("model") in (None, *names)
    with st.container(horizontal=True):
        first = "qwen3-30b-a3b" if is_known else None
        name = url.select("Model", "model", list(names), first, index=None, format_func=names.get, width=250)
        device = url.select("Device", "plan_device", DEVICE_NAMES, "H100", width=150)
        gpus = url.select(
            "GPUs", "gpus", GPU_COUNTS, placeholder="as few as fit" if name in uploaded else "as preset", **_UNCHANGED
        )
        settings = {
            "train.precision": url.select(
                "Precision", "precision", ["bf16", "fp8"], placeholder="default", **_UNCHANGED
            ),
            "train.seq_len": url.select("Sequence length", "length", LENGTHS, placeholder="default", **_UNCHANGED),
        }
        batches = [(gpus or 8) * 2**power for power in range(9)]
        settings["train.global_batch"] = url.select(
            "Global batch", "plan_batch", batches, placeholder="default", **_UNCHANGED
        )
    if name is None:
        raise CannotAnswer("This link names an upload that the dashboard no longer has. Upload it again.")
    view.controls = {"gpus": "GPUs", "fit": "Device"}
    panel = plan.meshes(
        uploaded.get(name, name), device, gpus, [f"{key}={value}" for key, value in settings.items() if value]
    )
    if isinstance(planned := view.answer(panel.question), Report):
        view.skip(*(note for note in planned.notes if planned.rows[0]["command"] in note))  # It has its own box.
    if report := view.show(panel):
        with st.container(border=True, gap="xsmall"):
            st.html(markup.heading("Start it", "The whole line for one of these meshes."))
            lines = dict(enumerate(report.rows, 1))
            chosen = url.select(
                "Mesh", "mesh", list(lines), 1, format_func=lambda place: plan.mesh_name(lines[place]), width=420
            )
            st.code(lines[chosen]["command"], language=None, wrap_lines=True)


def _save_upload(box: str, configs: Path) -> None:
    """The URL holds the file's digest, so that a link to the plan works for as long as the dashboard runs."""
    content = st.session_state[box].getvalue()
    del st.session_state["config box"]
    key = digest(content.hex())
    (configs / key).mkdir(parents=True, exist_ok=True)
    (configs / key / "config.json").write_bytes(content)
    url.put(model=key, mesh=None)


def _name(config: Path) -> str:
    """Every such file has the same name, so it goes by what it says it is. Planning reports what is wrong with it."""
    kind = re.search(rb'"model_type"\s*:\s*"([\w.-]{1,30})"', config.read_bytes())
    return f"uploaded: {kind[1].decode() if kind else config.name} ({config.parent.name[:4]})"
