"""A folder's safetensors files, with quantised weights decoded. Nothing else is read, so loading runs no code."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moescope.planning.errors import InputError
from moescope.planning.hf_config import HfModel, read_json
from moescope.planning.tensors import Shape

INDEX = "model.safetensors.index.json"
AGAIN = "Download or export the folder again."
MXFP4_BLOCK = 32  # So many 4-bit values share one scale.
_FLOATS = ("BF16", "F16", "F32", "F64")
# Multimodal folders nest the language model, in one of these ways.
_PREFIXES = {"model.language_model.": "model.", "language_model.model.": "model.", "language_model.": ""}


class StoredTensors:
    """Tensors under the names that transformers gives a plain language model."""

    def __init__(self, model: HfModel) -> None:
        self.folder, self.quantization = model.path.parent, model.quantization
        self.slices: dict[str, Any] = {}
        for stored_name, tensor in _open_tensors(self.folder).items():
            prefix = next((prefix for prefix in _PREFIXES if stored_name.startswith(prefix)), "")
            name = _PREFIXES.get(prefix, "") + stored_name.removeprefix(prefix)
            for usual, released in reversed(model.architecture.HF_RENAMES.items()):
                name = name.replace(released, usual)
            if self.slices.setdefault(name, tensor) is not tensor:
                raise InputError(f"{self.folder} holds {name} under two names. {AGAIN}")
        self.unchecked = set(self.slices)

    def shape(self, name: str) -> Shape | None:
        """The shape of the decoded tensor, or None if there is none."""
        if name in self.slices:
            return tuple(self.slices[name].get_shape())
        if f"{name}_blocks" in self.slices and len(packed := self.slices[f"{name}_blocks"].get_shape()) == 4:
            return packed[0], packed[2] * MXFP4_BLOCK, packed[1]
        return None

    def check(self, name: str, shape: Shape) -> None:
        """Refuse a tensor that is absent, has another shape or cannot be decoded."""
        if name not in self.slices and self.shape(name) == shape:
            blocks = (shape[0], shape[2], shape[1] // MXFP4_BLOCK)
            self._check_stored(f"{name}_blocks", (*blocks, MXFP4_BLOCK // 2), ("U8",))
            self._check_stored(f"{name}_scales", blocks, ("U8",))
        elif name in self.slices and len(shape) > 1 and self.slices[name].get_dtype() == "F8_E4M3":
            self._check_stored(name, shape, ("F8_E4M3",))
            scale = self._scale_name(name)
            grid = tuple(-(-size // block) for size, block in zip(shape[-2:], self._block(name), strict=True))
            per_tensor = len(shape) == 2 and self.shape(scale) in ((), (1,))
            self._check_stored(scale, None if per_tensor else (*shape[:-2], *grid), (*_FLOATS, "F8_E8M0", "U8"))
        else:
            self._check_stored(name, shape, _FLOATS)

    def read(self, name: str, expert: int | None = None) -> Tensor:
        """The tensor in fp32. If it holds all experts, `expert` selects one."""
        index = ... if expert is None else expert
        if name not in self.slices:
            return from_mxfp4(self.slices[f"{name}_blocks"][index], self.slices[f"{name}_scales"][index]).T
        values = self.slices[name][index].float()
        if self.slices[name].get_dtype() != "F8_E4M3":
            return values
        scales = self.slices[self._scale_name(name)][index]
        scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
        rows, columns = (
            torch.arange(size) // block for size, block in zip(values.shape, self._block(name), strict=True)
        )
        return values * torch.atleast_2d(scales)[rows][:, columns]

    def _scale_name(self, name: str) -> str:
        """Under either name, a scale multiplies the stored values."""
        return f"{name}_scale" if f"{name}_scale" in self.slices else f"{name}_scale_inv"

    def _block(self, name: str) -> list[int]:
        """The rows and columns of an FP8 matrix that share a scale. A block at the edge may be cut short."""
        stated = self.quantization.get("weight_block_size") or [128, 128]
        if not (isinstance(stated, list) and len(stated) == 2 and all(type(n) is int and n > 0 for n in stated)):
            raise InputError(f"{self.folder}: quantization_config.weight_block_size is not two sizes. {AGAIN}")
        sizes, grid = self.slices[name].get_shape()[-2:], (1, 1, *(self.shape(self._scale_name(name)) or ()))[-2:]
        if self.quantization.get("weight_block_size"):
            return stated
        # Without a stated block, there may also be one scale for each row, or one for all.
        return [
            1 if scales == size else size if scales == 1 else block
            for size, scales, block in zip(sizes, grid, stated, strict=True)
        ]

    def _check_stored(self, name: str, shape: Shape | None, dtypes: tuple[str, ...]) -> None:
        advice = "Of quantised weights, only FP8 and MXFP4 can be read." if self.quantization else AGAIN
        if name not in self.slices:
            raise InputError(f"{self.folder} lacks the tensor {name}, which its config.json implies. {advice}")
        if (dtype := self.slices[name].get_dtype()) not in dtypes:
            raise InputError(f"{self.folder}: {name} is of type {dtype}. Convert it to {' or '.join(dtypes)}.")
        if shape is not None and self.shape(name) != shape:
            raise InputError(f"{self.folder}: {name} is {self.shape(name)}, but config.json implies {shape}. {AGAIN}")
        self.unchecked.discard(name)


def from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """[..., blocks, 16] bytes of two E2M1 values, low half first, and [..., blocks] E8M0 scales, to [..., values]."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.stack([blocks & 15, blocks >> 4], dim=-1).flatten(-2)
    factors = torch.exp2(scales.float() - 127)  # 255 stands for NaN, and overflows here.
    return (torch.cat([magnitudes, -magnitudes])[codes.int()] * factors[..., None]).flatten(-2)


def _open_tensors(folder: Path) -> dict[str, Any]:
    """Each stored tensor, as a slice that reads nothing until it is indexed."""
    files = ["model.safetensors"]
    if not (folder / files[0]).is_file():
        if not (folder / INDEX).is_file():
            raise InputError(
                f"{folder} has neither {files[0]} nor {INDEX}. Pickled weights (.bin, .pt) are never read, "
                "since loading them can run code: convert them with transformers' save_pretrained."
            )
        places = read_json(folder / INDEX).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(f, str) and Path(f).name == f for f in places.values()):
            raise InputError(f"{folder / INDEX} has no weight_map that names files of its own folder. {AGAIN}")
        files = sorted(set(places.values()))
    tensors: dict[str, Any] = {}
    for file in files:
        try:
            opened = safe_open(folder / file, framework="pt")
        except (SafetensorError, OSError, ValueError) as error:
            raise InputError(
                f"{folder / file} is missing, cut short or only a Git LFS pointer ({error}). {AGAIN}"
            ) from error
        if twice := tensors.keys() & set(names := opened.keys()):
            raise InputError(f"{folder}: two files hold {min(twice)}. {AGAIN}")
        tensors |= {name: opened.get_slice(name) for name in names}
    return tensors
