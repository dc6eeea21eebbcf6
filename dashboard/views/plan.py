"""Plan a job from a model's config.json or a preset. It needs no source."""

import re
from pathlib import Path
from typing import Any

import streamlit as st

from moescope.analysis.explore.extent import DEVICE_NAMES, PRESET_NAMES
from moescope.dashboard import url
from moescope.dashboard.panels import plan
from moescope.dashboard.text import digest
from moescope.dashboard.view import View

GPU_COUNTS = sorted({*(2**power for power in range(14)), 72, 144, 288, 576})
LENGTHS = [2**power for power in range(10, 18)]
UPLOADED = "your config.json"
_UNCHANGED: dict[str, Any] = {"default": None, "index": None, "width": 150}


def page(view: View) -> None:
    configs = view.uploads / ".configs"
    st.file_uploader(
        "A model's config.json, as on Hugging Face",
        key="config",
        max_upload_size=16,
        on_change=_save_upload,
        args=(configs,),
    )
    uploaded = _uploaded(configs)
    models = [UPLOADED, *PRESET_NAMES] if uploaded else PRESET_NAMES
    with st.container(horizontal=True):
        name = url.select("Model", "model", models, UPLOADED if uploaded else "qwen3-30b-a3b", width=220)
        device = url.select("Device", "device", DEVICE_NAMES, "H100", width=150)
        gpus = url.select(
            "GPUs", "gpus", GPU_COUNTS, placeholder="as few as fit" if name == UPLOADED else "as preset", **_UNCHANGED
        )
        settings = {
            "train.precision": url.select(
                "Precision", "precision", ["bf16", "fp8"], placeholder="default", **_UNCHANGED
            ),
            "train.seq_len": url.select("Sequence length", "length", LENGTHS, placeholder="default", **_UNCHANGED),
        }
        batches = [(gpus or 8) * 2**power for power in range(9)]
        settings["train.global_batch"] = url.select(
            "Global batch", "batch", batches, placeholder="default", **_UNCHANGED
        )
    view.controls = {"gpus": "GPUs", "fit": "Device"}
    model = uploaded if uploaded and name == UPLOADED else name
    view.show(plan.meshes(model, device, gpus, [f"{key}={value}" for key, value in settings.items() if value]))


def _save_upload(configs: Path) -> None:
    """The URL holds the file's digest, so that a link to the plan works for as long as the dashboard runs."""
    if file := st.session_state["config"]:
        key = digest(file.getvalue().hex())
        (configs / key).mkdir(parents=True, exist_ok=True)
        (configs / key / "config.json").write_bytes(file.getvalue())
        url.put(config=key, model=None)
    else:
        url.put(config=None)


def _uploaded(configs: Path) -> Path | None:
    key = url.get("config") or ""
    file = configs / key / "config.json"
    return file if re.fullmatch(r"[0-9a-f]+", key) and file.is_file() else None
