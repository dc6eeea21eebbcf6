"""A model's folder, from a path or from its name on the Hugging Face Hub."""

import re
from pathlib import Path

from moescope.planning.errors import InputError
from moescope.planning.hf_config import read_model

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.md", "LICENSE*"]
_OTHER_COPIES = ["original/*", "metal/*", "consolidated*"]  # The same weights, for other programs.


def model_folder(name: str | Path, trainable: bool = True) -> Path:
    """`OWNER/MODEL` is downloaded to the Hub's usual cache, unless there is a folder OWNER here."""
    path = Path(name).expanduser()
    if not _HUB_NAME.fullmatch(str(name)) or path.parent.exists():
        return path
    if trainable:  # The settings come first, so that a model is refused before its weights are fetched.
        read_model(_download(str(name), ["config.json"])).require_readable()
    return _download(str(name), [*_SMALL_FILES, "*.safetensors"])


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=_OTHER_COPIES))
    except Exception as error:  # The Hub's client raises a dozen kinds.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} is no folder here, and the Hugging Face Hub did not give it: {cause} "
            "Check the name, run `hf auth login` for a gated model, or download it elsewhere and name its folder."
        ) from error
