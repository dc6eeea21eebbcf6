"""Write a Hugging Face folder, holding no more than one file's tensors at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from moescope.planning.architecture import Architecture
from moescope.planning.hf_config import to_hf
from moescope.trainer.huggingface.layout import fused_name, interleave, model_tensors
from moescope.trainer.huggingface.stored import INDEX
from moescope.trainer.models.build import WeightSource

FILE_BYTES = 2**31  # A file is closed at the first tensor past this.


def write_model(
    folder: Path,
    arch: Architecture,
    weights: WeightSource,
    dtype: torch.dtype = torch.float32,
    config: dict[str, Any] | None = None,
    file_bytes: int = FILE_BYTES,
) -> None:
    """`config` becomes config.json. By default it says no more than `arch` does."""
    config = config or to_hf(arch)
    config = config | {key: str(dtype).removeprefix("torch.") for key in {"dtype"} | config.keys() & {"torch_dtype"}}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    places: dict[str, str] = {}
    total = 0
    for number, tensors in enumerate(_files(_tensors(arch, weights, dtype), file_bytes), start=1):
        file = folder / f"model-{number:05d}.safetensors"
        try:
            save_file(tensors, file, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        file.chmod((folder / "config.json").stat().st_mode)  # safetensors makes files that only their owner reads.
        places |= dict.fromkeys(tensors, file.name)
        total += sum(tensor.nbytes for tensor in tensors.values())
        tensors.clear()
    if number == 1:
        file.rename(folder / "model.safetensors")
    else:
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2))


def _tensors(arch: Architecture, weights: WeightSource, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Under the names, and in the layout, of the family's released folders."""
    for name, pieces in track(model_tensors(arch).items(), "Exporting", console=Console(stderr=True), transient=True):
        # The bias decides between close scores, so transformers keeps it in fp32 too.
        value = weights.get(name).to(torch.float32 if name.endswith(".balance_bias") else dtype)
        if ".experts." in name and arch.HF_FUSED_EXPERTS:
            fused = interleave(name, value).transpose(1, -1) if arch.HF_INTERLEAVED_EXPERTS else value
            yield _released_name(arch, fused_name(name)), fused.contiguous()
            continue
        for expert, whole in enumerate(value if ".experts." in name else [value]):
            for stored_name, piece in zip(pieces, whole.split([shape[0] for shape in pieces.values()]), strict=True):
                # safetensors refuses tensors that share memory.
                yield _released_name(arch, stored_name.format(expert)), piece.clone()


def _released_name(arch: Architecture, name: str) -> str:
    for usual, released in arch.HF_RENAMES.items():
        name = name.replace(usual, released)
    return name


def _files(tensors: Iterator[tuple[str, Tensor]], file_bytes: int) -> Iterator[dict[str, Tensor]]:
    held: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if size >= file_bytes:
            yield held
            held, size = {}, 0
        held[name] = tensor
        size += tensor.nbytes
    yield held
