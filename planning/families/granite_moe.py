"""Granite MoE. The mathematics is in `trainer/models/granite_moe.py`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from moescope.planning.architecture import MOE_KEYS, Architecture
from moescope.planning.hf_fields import FieldTable, HfFields
from moescope.planning.tensors import Tensors


@dataclass(frozen=True, kw_only=True)
class GraniteMoe(Architecture):
    READS = (*MOE_KEYS, "attention_bias", "embedding_multiplier", "logits_scaling")
    HF_TYPES = ("granitemoe",)
    HF_CLASS = "GraniteMoeForCausalLM"
    HF_FIELDS: ClassVar[FieldTable] = {
        "max_positions": ("max_position_embeddings", 2048),
        "expert_width": ("intermediate_size", int),
        "num_experts": ("num_local_experts", int),
        "top_k": ("num_experts_per_tok", int),
        "embedding_multiplier": ("embedding_multiplier", 1.0),
        "attention_multiplier": ("attention_multiplier", 1.0),
        "residual_multiplier": ("residual_multiplier", 1.0),
        "logits_scaling": ("logits_scaling", 1.0),
    }
    HF_ROUTER = "mlp.router"
    HF_FUSED_EXPERTS = True
    HF_RENAMES: ClassVar[dict[str, str]] = {
        ".mlp.": ".block_sparse_moe.",
        ".router.": ".router.layer.",
        ".experts.gate_up_proj": ".input_linear.weight",
        ".experts.down_proj": ".output_linear.weight",
    }

    family: str = "granite-moe"
    norm_topk_prob: bool = True
    attention_multiplier: float = 1.0  # Scales the scores, in place of 1 / √head_dim.
    residual_multiplier: float = 1.0  # Scales what attention and the experts add to the residual stream.

    def check_family(self) -> None:
        self.require_positive("attention_multiplier", "residual_multiplier")

    def block_tensors(self, layer: int) -> Tensors:
        return self.grouped_query_tensors(self.head_dim)

    def projection_bytes(self, layer: int, itemsize: int) -> float:
        """The values are a view, which keeps the projection's whole output alive."""
        return (self.num_heads + 2 * self.kv_heads) * self.head_dim * itemsize

    @classmethod
    def read_hf(cls, config: HfFields, rope: HfFields, keys: dict[str, Any]) -> dict[str, Any]:
        return {"head_dim": config.take("head_dim", keys["hidden_size"] // keys["num_heads"])}

    def write_hf(self) -> dict[str, Any]:
        return {"head_dim": self.head_dim}
