"""DeepSeek-V3, which R1, V3.1 and Kimi K2 are too. The mathematics is in `trainer/models/deepseek_v3.py`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from moescope.planning.families.deepseek_v2 import DeepSeek
from moescope.planning.hf_fields import FieldTable, HfFields


@dataclass(frozen=True, kw_only=True)
class DeepSeekV3(DeepSeek):
    READS = (*DeepSeek.READS, "norm_topk_prob")
    BIAS_RATE = 0.001  # The paper's. This bias is the family's main balancer.
    HF_TYPES = ("deepseek_v3", "kimi_k2", "kimi_k25")
    HF_CLASS = "DeepseekV3ForCausalLM"
    HF_FIELDS: ClassVar[FieldTable] = DeepSeek.HF_FIELDS | {
        "dense_width": ("intermediate_size", 18432),
        "max_positions": ("max_position_embeddings", 4096),
        "routed_scaling_factor": ("routed_scaling_factor", 2.5),
        "norm_topk_prob": ("norm_topk_prob", True),
        "expert_groups": ("n_group", 8),
        "top_groups": ("topk_group", 4),
        "rope_interleave": ("rope_interleave", True),
    }
    HF_DENSE_LAYERS = 3
    HF_BALANCE_BIAS = "mlp.gate.e_score_correction_bias"

    family: str = "deepseek-v3"

    def check_family(self) -> None:
        super().check_family()
        has_pairs = self.num_experts >= 2 * self.expert_groups
        self.require(has_pairs, "expert_groups", "must leave two experts in a group, whose best two give its score")

    @classmethod
    def read_hf(cls, config: HfFields, rope: HfFields, keys: dict[str, Any]) -> dict[str, Any]:
        config.only("scoring_func", "sigmoid")
        config.only("topk_method", "noaux_tc")
        return super().read_hf(config, rope, keys)

    def write_hf(self) -> dict[str, Any]:
        """transformers assumes the first two, which vLLM and SGLang read. There is no multi-token head."""
        return super().write_hf() | {
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "moe_layer_freq": 1,
            "num_nextn_predict_layers": 0,
        }
