"""Qwen3-MoE, and Qwen3 as the dense baseline. The mathematics is in `trainer/models/qwen3_moe.py`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from moescope.planning.architecture import MOE_KEYS, Architecture
from moescope.planning.errors import InputError
from moescope.planning.hf_fields import FieldTable, HfFields
from moescope.planning.tensors import Tensors, gated_mlp, norm


@dataclass(frozen=True, kw_only=True)
class Qwen3(Architecture):
    def block_tensors(self, layer: int) -> Tensors:
        tensors = self.grouped_query_tensors(self.head_dim)
        tensors |= norm("block.q_norm", "self_attn.q_norm", self.head_dim)
        tensors |= norm("block.k_norm", "self_attn.k_norm", self.head_dim)
        if not self.is_moe(layer):
            tensors |= gated_mlp("block.dense", "mlp", self.hidden_size, self.dense_width)
        return tensors

    def projection_bytes(self, layer: int, itemsize: int) -> float:
        """The projection's output, and a scale for each head that is normalised."""
        return (self.num_heads + 2 * self.kv_heads) * self.head_dim * itemsize + 4 * (self.num_heads + self.kv_heads)

    def inner_norm_features(self, layer: int) -> int:
        return (self.num_heads + self.kv_heads) * self.head_dim

    @classmethod
    def read_hf(cls, config: HfFields, rope: HfFields, keys: dict[str, Any]) -> dict[str, Any]:
        config.only("use_sliding_window", False)
        config.only("layer_types", ["full_attention"] * keys["num_layers"])
        config.drop("sliding_window", "max_window_layers")  # Read only with use_sliding_window.
        config.only("use_qk_norm", True)
        config.only("qkv_bias", keys["attention_bias"])
        return {}


@dataclass(frozen=True, kw_only=True)
class Qwen3Dense(Qwen3):
    READS = ("attention_bias", "dense_width")
    HF_TYPES = ("qwen3", "qwen3_vl_text")
    HF_CLASS = "Qwen3ForCausalLM"
    HF_FIELDS: ClassVar[FieldTable] = {"head_dim": ("head_dim", 128), "dense_width": ("intermediate_size", int)}

    family: str = "dense"

    def check_family(self) -> None:
        self.require_positive("dense_width")


@dataclass(frozen=True, kw_only=True)
class Qwen3Moe(Qwen3):
    READS = (*MOE_KEYS, "attention_bias", "dense_layers", "dense_width", "norm_topk_prob")
    HF_TYPES = ("qwen3_moe", "qwen3_vl_moe_text")
    HF_CLASS = "Qwen3MoeForCausalLM"
    HF_FIELDS: ClassVar[FieldTable] = {
        "dense_width": ("intermediate_size", 6144),
        "expert_width": ("moe_intermediate_size", int),
        "top_k": ("num_experts_per_tok", int),
        "norm_topk_prob": ("norm_topk_prob", False),
    }

    family: str = "qwen3-moe"

    @classmethod
    def read_hf(cls, config: HfFields, rope: HfFields, keys: dict[str, Any]) -> dict[str, Any]:
        experts = config.take("num_local_experts" if "num_local_experts" in config.unread else "num_experts", int)
        config.only("num_experts", experts)
        dense, every = config.take("mlp_only_layers", []), config.take("decoder_sparse_step", 1)
        if every < 1:
            raise InputError(f"decoder_sparse_step = {every} must be at least 1.")
        layers = range(keys["num_layers"])
        return super().read_hf(config, rope, keys) | {
            "num_experts": experts,
            "head_dim": config.take("head_dim", keys["hidden_size"] // keys["num_heads"]),
            "dense_layers": tuple(layer for layer in layers if layer in dense or (layer + 1) % every),
            # Qwen3-VL always normalises, so its configs need not say so.
            "norm_topk_prob": keys["norm_topk_prob"] or config.unread["model_type"] == "qwen3_vl_moe_text",
        }

    def write_hf(self) -> dict[str, Any]:
        return {"head_dim": self.head_dim, "num_experts": self.num_experts, "mlp_only_layers": list(self.dense_layers)}
