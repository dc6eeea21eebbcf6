"""The base of a run: the folder that `--init` named. An export is that folder with new weights."""

import shutil
from pathlib import Path

from moescope.instrumentation.schema import read_run
from moescope.trainer.folders import new_folder

KEPT = "base"  # A run keeps all but the weights in this folder of its own, since the base may move or be deleted.
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".npy", ".npz")
# These describe the base's weights, or the inputs of a vision tower, and would be false of an export.
_OUTDATED = (".index.json", "quant_config.json", "processor_config.json")
_MAX_BYTES = 256 << 20  # Far above any tokenizer.


def base_files(folder: Path) -> list[Path]:
    """All that carries over to an export, relative to the folder: tokenizer, chat templates, settings, licence."""
    files = [*folder.glob("[!.]*"), *folder.glob("additional_chat_templates/*.jinja")]
    return sorted(
        file.relative_to(folder)
        for file in files
        if file.is_file() and not file.name.endswith((*_WEIGHTS, *_OUTDATED)) and file.stat().st_size <= _MAX_BYTES
    )


def copy_base(folder: Path, target: Path) -> None:
    for name in base_files(folder):
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(folder / name, target / name)


def keep_base(init: Path, run: Path) -> None:
    if (init / "config.json").is_file() and not (run / KEPT).exists():
        with new_folder(run / KEPT) as folder:
            copy_base(init, folder)


def find_base(run: Path) -> Path | None:
    """The run's copy, or else the base's original path, which may be gone. None if the run began from a seed."""
    if (run / KEPT).is_dir():
        return run / KEPT
    init = read_run(run).get("init")
    return Path(init) if init else None
