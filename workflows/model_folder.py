"""A Hugging Face folder as its config and the places of its tensors' bytes. It needs no torch."""

import json
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import msgspec

from moescope.planning.errors import InputError
from moescope.planning.expert_order import CONFIG_KEY, parse_order
from moescope.planning.hf_config import read_json

CONFIG, SINGLE_FILE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000  # The limit of safetensors itself.
_AGAIN = "Download or save the model again."
_EIGHT_GROUPS_BY_DEFAULT = ("deepseek_v3", "deepseek_v32", "axk1", "bailing_hybrid", "beam")
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    file: Path
    start: int  # In bytes from the start of the file.
    size: int


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class ModelFolder:
    def __init__(self, path: Path) -> None:
        if not (path / CONFIG).is_file():
            raise InputError(f"{path} has no {CONFIG}. Name a Hugging Face folder that holds the model's weights.")
        if (path / "adapter_config.json").is_file():
            raise InputError(f"{path} holds an adapter, which fits only the old order. Merge it into the model first.")
        self.path = path
        self.config = read_json(path / CONFIG)
        self.settings = _language_model_settings(self.config)
        self.model_type = str(self.settings.get("model_type"))
        self.num_layers = self.size("num_hidden_layers", "num_layers", "n_layers")
        self.num_experts = self.size(*_EXPERT_COUNTS)
        if self.num_experts < 2:
            raise InputError(f"{path / CONFIG} states no number of experts. Name a Mixture-of-Experts model.")
        self.order = parse_order(self.config.get(CONFIG_KEY), self.num_experts, path / CONFIG)
        self.tensors_by_file = {file: _read_header(file) for file in _weight_files(path)}
        self.tensors: dict[str, StoredTensor] = {}
        for tensors in self.tensors_by_file.values():
            for tensor in tensors:
                if self.tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise InputError(f"{path}: two files hold {tensor.name}. {_AGAIN}")

    def size(self, *names: str) -> int:
        """A setting under the first of its names that the config has, or 0."""
        stated = next((self.settings[name] for name in names if self.settings.get(name)), 0)
        stated = stated[0] if isinstance(stated, list) else stated  # ERNIE-VL lists the text's and then the vision's.
        if type(stated) is not int or not 0 <= stated < 2**24:
            raise InputError(f"{self.path / CONFIG}: {' or '.join(names)} is {stated!r}, which is no size. {_AGAIN}")
        return stated

    @property
    def expert_groups(self) -> int:
        """The groups of neighbouring experts that the router treats as wholes."""
        if self.model_type == "doge":  # Its experts form a square, and its router scores rows and columns.
            return int(self.num_experts**0.5)
        if self.model_type == "deepseek_v2" and self.settings.get("topk_method") == "greedy":
            return 1
        unstated = 8 if self.model_type in _EIGHT_GROUPS_BY_DEFAULT else 1
        groups = self.size("n_group", "num_expert_group") or unstated
        return groups if self.size("topk_group") < groups else 1


def _language_model_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The config's keys, overridden by those of the parts in which multimodal models and DBRX nest theirs."""
    settings = dict(config)
    for part in ("thinker_config", "text_config", "language_config", "llm_config", "ffn_config"):
        if isinstance(nested := settings.get(part), dict):
            settings |= nested
    return settings


def _weight_files(folder: Path) -> list[Path]:
    """Those that transformers would load."""
    if (folder / SINGLE_FILE).is_file():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX).is_file():
        raise InputError(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX}. Pickled weights are never read: convert them with "
            "transformers' save_pretrained."
        )
    places = read_json(folder / INDEX).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(f, str) and Path(f).name == f for f in places.values()):
        raise InputError(f"{folder / INDEX} has no weight_map that names files of its own folder. {_AGAIN}")
    return [folder / name for name in sorted(set(places.values()))]


def _read_header(file: Path) -> list[StoredTensor]:
    """The tensors of a safetensors file in the order of their bytes, which fill it from the header's end to its own."""
    try:
        with file.open("rb") as stream:
            header_bytes = int.from_bytes(stream.read(8), "little")
            if header_bytes > MAX_HEADER_BYTES:
                raise ValueError("it has no header")
            header = json.loads(stream.read(header_bytes))
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _HeaderEntry])
        tensors, position = [], 8 + header_bytes
        for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
            start, end = (8 + header_bytes + offset for offset in entry.data_offsets)
            if start != position or end < start or 8 * (end - start) % max(prod(entry.shape), 1):
                raise ValueError(f"the bytes of {name} are not where its header says")
            tensors.append(StoredTensor(name, entry.dtype, entry.shape, file, start, end - start))
            position = end
        if position != file.stat().st_size:
            raise ValueError(f"its tensors end at byte {position:,}, and it has {file.stat().st_size:,}")
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{file} is missing, cut short or only a Git LFS pointer ({error}). {_AGAIN}") from None
    return tensors
