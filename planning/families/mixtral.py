"""Mixtral. The mathematics is in `trainer/models/mixtral.py`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from moescope.planning.architecture import MOE_KEYS, Architecture
from moescope.planning.hf_fields import FieldTable, HfFields
from moescope.planning.tensors import Tensors


@dataclass(frozen=True, kw_only=True)
class Mixtral(Architecture):
    READS = MOE_KEYS
    HF_TYPES = ("mixtral",)
    HF_CLASS = "MixtralForCausalLM"
    HF_FIELDS: ClassVar[FieldTable] = {
        "norm_eps": ("rms_norm_eps", 1e-5),
        "max_positions": ("max_position_embeddings", 131072),
        "expert_width": ("intermediate_size", int),
        "num_experts": ("num_local_experts", int),
        "top_k": ("num_experts_per_tok", int),
    }
    HF_ROPE: ClassVar[dict[str, Any]] = {"rope_theta": 1e6}
    HF_RENAMES: ClassVar[dict[str, str]] = {
        ".mlp.": ".block_sparse_moe.",
        ".gate_proj.": ".w1.",
        ".down_proj.": ".w2.",
        ".up_proj.": ".w3.",
    }

    family: str = "mixtral"
    norm_topk_prob: bool = True
    sliding_window: int = 0  # In every layer. 0: none.

    def window(self, layer: int) -> int | None:
        return self.sliding_window or None

    def block_tensors(self, layer: int) -> Tensors:
        return self.grouped_query_tensors(self.head_dim)

    def projection_bytes(self, layer: int, itemsize: int) -> float:
        """The values are a view, which keeps the projection's whole output alive."""
        return (self.num_heads + 2 * self.kv_heads) * self.head_dim * itemsize

    @classmethod
    def read_hf(cls, config: HfFields, rope: HfFields, keys: dict[str, Any]) -> dict[str, Any]:
        config.only("router_jitter_noise", 0.0)
        return {
            "head_dim": config.take("head_dim", keys["hidden_size"] // keys["num_heads"]),
            "sliding_window": config.take_nullable("sliding_window", 0),
        }

    def write_hf(self) -> dict[str, Any]:
        return {"head_dim": self.head_dim, "sliding_window": self.sliding_window or None}
