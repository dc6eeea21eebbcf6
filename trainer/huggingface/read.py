"""Read a Hugging Face folder a tensor at a time, under our names."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from moescope.planning.errors import InputError
from moescope.planning.hf_config import read_model
from moescope.planning.tensors import Pieces, stacked_shape
from moescope.trainer.huggingface.layout import deinterleave, fused_name, model_tensors
from moescope.trainer.huggingface.stored import AGAIN, StoredTensors

_HEAD = "lm_head.weight"
_VISION = re.compile(r"(model\.)?(visual|vision_tower|mm_projector)\.")
_MULTI_TOKEN = re.compile(r"(model\.)?mtp\.")
# Tables that follow from the config, and the scales with which a server quantises activations.
_NOT_WEIGHTS = ("rotary_emb.inv_freq", "input_scale", "activation_scale", ".k_scale", ".v_scale")


class FolderWeights:
    """Names, shapes and types are all checked before any value is read."""

    def __init__(self, folder: str | Path) -> None:
        self.folder, self.model = Path(folder), read_model(folder)
        self.architecture, self.notes = self.model.architecture, self.model.notes
        self.model.require_readable()
        self.stored = StoredTensors(self.model)
        self.tensors = model_tensors(self.architecture)
        for name, pieces in self.tensors.items():
            self._check(name, pieces)
        if self.architecture.tie_embeddings and self.stored.shape(_HEAD) is not None:
            self._check_tied_copy()
        if unread := [name for name in self.stored.unchecked if not self._is_left_out(name)]:
            raise InputError(
                f"{self.folder} holds {len(unread)} tensors that have no place in the model of its config.json, "
                f"such as {min(unread)}. Remove them only if the model computes the same without them."
            )

    def get(self, name: str, rows: Sequence[int] | None = None) -> Tensor:
        arch = self.architecture
        if name not in self.tensors:
            if name.endswith(".balance_bias"):
                return torch.zeros(arch.num_experts)
            raise InputError(
                f"{self.folder} has nothing for {name}. A Hugging Face folder can start only a model of its own "
                "shape: leave the [model] section as the folder has it, or train without --init."
            )
        pieces, ids = self.tensors[name], range(arch.num_experts) if rows is None else rows
        if ".experts." not in name:
            value = self._stacked(pieces) if rows is None else self._stacked(pieces)[list(rows)]
        elif self._is_fused(name):
            value = torch.stack([self.stored.read(fused_name(name), expert) for expert in ids])
            value = value.transpose(1, -1) if self._inputs_first(name) else value
            value = deinterleave(name, value) if arch.HF_INTERLEAVED_EXPERTS else value
        else:
            value = torch.stack([self._stacked(pieces, expert) for expert in ids])
        if not value.isfinite().all():
            raise InputError(f"{self.folder}: the weights of {name} are not all finite. {AGAIN}")
        return value.contiguous()

    def _stacked(self, pieces: Pieces, expert: int = 0) -> Tensor:
        return torch.cat([self.stored.read(piece.format(expert)) for piece in pieces])

    def _is_fused(self, name: str) -> bool:
        return self.architecture.HF_FUSED_EXPERTS or self.stored.shape(fused_name(name)) is not None

    def _inputs_first(self, name: str) -> bool:
        """Whether fused matrices are [inputs, outputs], as in Qwen3-VL. A layer's two cannot both be square."""
        arch, experts = self.architecture, fused_name(name).rpartition(".")[0]
        shapes = [(self.stored.shape(f"{experts}.{part}_proj") or ())[1:] for part in ("gate_up", "down")]
        transposed = [(arch.hidden_size, 2 * arch.expert_width), (arch.expert_width, arch.hidden_size)]
        return arch.HF_INTERLEAVED_EXPERTS or shapes == transposed

    def _check(self, name: str, pieces: Pieces) -> None:
        experts = self.architecture.num_experts if ".experts." in name else 1
        if ".experts." in name and self._is_fused(name):
            shape = stacked_shape(pieces)
            self.stored.check(fused_name(name), (experts, *(reversed(shape) if self._inputs_first(name) else shape)))
            return
        for expert in range(experts):
            for piece, shape in pieces.items():
                self.stored.check(piece.format(expert), shape)

    def _check_tied_copy(self) -> None:
        """Some folders store a tied head all the same."""
        self.stored.check(_HEAD, (self.architecture.vocab_size, self.architecture.hidden_size))
        if not self.stored.read(_HEAD).equal(self.get("embedding.weight")):
            raise InputError(
                f"{self.folder}: tie_word_embeddings is true, but {_HEAD} differs from the embedding. "
                "Set it to false in config.json."
            )

    def _is_left_out(self, name: str) -> bool:
        if name.endswith(_NOT_WEIGHTS) or (self.model.has_vision and _VISION.match(name)):
            return True
        # DeepSeek stores its multi-token head as the layers after the last.
        heads = self.model.multi_token_layers
        layer = re.match(r"model\.layers\.(\d{1,5})\.", name)
        past_last = int(layer[1]) - self.architecture.num_layers if layer else -1
        return heads > 0 and (0 <= past_last < heads or bool(_MULTI_TOKEN.match(name)))
