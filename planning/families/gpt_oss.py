"""GPT-OSS. The mathematics is in `trainer/models/gpt_oss.py`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from moescope.planning.architecture import MOE_KEYS, Architecture
from moescope.planning.hf_fields import FieldTable, HfFields
from moescope.planning.tensors import Tensors


@dataclass(frozen=True, kw_only=True)
class GptOss(Architecture):
    READS = (*MOE_KEYS, "attention_bias")
    EXPERT_BIAS = True
    UNFUSED_ACTIVATIONS = 4
    HF_TYPES = ("gpt_oss",)
    HF_CLASS = "GptOssForCausalLM"
    HF_FIELDS: ClassVar[FieldTable] = {
        "attention_bias": ("attention_bias", True),
        "norm_eps": ("rms_norm_eps", 1e-5),
        "head_dim": ("head_dim", 64),
        "expert_width": ("intermediate_size", int),
        "num_experts": ("num_local_experts", int),
        "top_k": ("num_experts_per_tok", int),
        "swiglu_limit": ("swiglu_limit", 7.0),
        "swiglu_alpha": ("swiglu_alpha", 1.702),
    }
    HF_ROPE: ClassVar[dict[str, Any]] = {
        "rope_theta": 1.5e5,
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    }
    HF_ROUTER = "mlp.router"
    HF_FUSED_EXPERTS = True
    HF_INTERLEAVED_EXPERTS = True

    family: str = "gpt-oss"
    sliding_window: int = 0
    sliding_layers: tuple[int, ...] | None = None  # None: layers 0, 2, 4, ...
    swiglu_limit: float = 7.0
    swiglu_alpha: float = 1.702

    def check_family(self) -> None:
        self.require_positive("swiglu_limit", "swiglu_alpha")
        self.require_layers("sliding_layers")

    def window(self, layer: int) -> int | None:
        slides = layer % 2 == 0 if self.sliding_layers is None else layer in self.sliding_layers
        return self.sliding_window if slides and self.sliding_window else None

    def block_tensors(self, layer: int) -> Tensors:
        return self.grouped_query_tensors(self.head_dim) | {"block.sinks": {"self_attn.sinks": (self.num_heads,)}}

    def projection_bytes(self, layer: int, itemsize: int) -> float:
        """The values are a view, which keeps the projection's whole output alive."""
        return (self.num_heads + 2 * self.kv_heads) * self.head_dim * itemsize

    @classmethod
    def read_hf(cls, config: HfFields, rope: HfFields, keys: dict[str, Any]) -> dict[str, Any]:
        even = tuple(range(0, keys["num_layers"], 2))
        sliding = config.take_layers("sliding_attention", "full_attention", even, keys["num_layers"])
        config.only("experts_per_token", keys["top_k"])
        config.only("initial_context_length", keys.get("yarn_original_length", 4096))
        return {
            "sliding_window": config.take_nullable("sliding_window", 128),
            "sliding_layers": None if sliding == even else sliding,
        }

    def write_hf(self) -> dict[str, Any]:
        layers = range(self.num_layers)
        return {
            "sliding_window": self.sliding_window or 128,  # transformers needs a size even if no layer slides.
            "layer_types": ["sliding_attention" if self.window(layer) else "full_attention" for layer in layers],
        }
