"""DeepSeek-V2, and what DeepSeek-V3 shares with it. The mathematics is in `trainer/models/deepseek_v2.py`."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from moescope.planning.architecture import MOE_KEYS, Architecture
from moescope.planning.hf_fields import FieldTable, HfFields
from moescope.planning.mixers import Mixer, SoftmaxAttention
from moescope.planning.tensors import Tensors, gated_mlp, linear, norm


@dataclass(frozen=True, kw_only=True)
class LatentAttention(SoftmaxAttention):
    """A ring passes the latent, and each rank unfolds the keys that it needs. With two maps it passes whole keys."""

    latent_dim: int
    rope_dim: int

    @property
    def unfolded_features(self) -> int:
        return self.heads * (self.head_dim - self.rope_dim + self.value_dim)

    def sent_features(self, cp: int) -> float:
        return (cp - 1) * (self.latent_dim + self.rope_dim) if self.maps == 1 else super().sent_features(cp)

    def repeated_flops(self, cp: int) -> float:
        """A rank sees half of each earlier rank's keys and all of each later one's: three quarters on average."""
        return 0.75 * (cp - 1) * 2 * self.latent_dim * self.unfolded_features if self.maps == 1 else 0

    def saved_bytes(self, itemsize: int, cp: int) -> float:
        if cp > 1 and self.maps == 1:  # No keys are saved.
            return super().saved_bytes(itemsize, cp) - self.heads * self.head_dim * itemsize
        return super().saved_bytes(itemsize, cp) + self.heads * self.value_dim * itemsize  # The values.


@dataclass(frozen=True, kw_only=True)
class DeepSeek(Architecture):
    """Latent attention, shared experts and leading dense layers."""

    READS: ClassVar[tuple[str, ...]] = (
        *MOE_KEYS,
        *("attention_bias", "rope_dim", "dense_layers", "dense_width", "shared_experts"),
        *("routed_scaling_factor", "expert_groups", "top_groups"),
    )
    HF_FIELDS: ClassVar[FieldTable] = {
        "dense_width": ("intermediate_size", 11008),
        "expert_width": ("moe_intermediate_size", int),
        "num_experts": ("n_routed_experts", int),
        "top_k": ("num_experts_per_tok", int),
        "shared_experts": ("n_shared_experts", int),
        "routed_scaling_factor": ("routed_scaling_factor", 1.0),
        "kv_lora_rank": ("kv_lora_rank", int),
        "rope_dim": ("qk_rope_head_dim", int),
        "v_head_dim": ("v_head_dim", int),
    }
    HF_DENSE_LAYERS: ClassVar[int] = 0  # transformers' default for first_k_dense_replace.

    q_lora_rank: int = 0  # 0: queries are projected directly.
    kv_lora_rank: int = 0
    v_head_dim: int = 0
    rope_interleave: bool = True  # RoPE turns neighbouring features together, not a head's two halves.

    @property
    def value_dim(self) -> int:
        return self.v_head_dim

    @property
    def plain_dim(self) -> int:
        """The features of a query or a key that RoPE leaves alone."""
        return self.head_dim - self.rope_dim

    def check_family(self) -> None:
        self.require_positive("kv_lora_rank", "rope_dim", "v_head_dim", "shared_experts")
        self.require(self.plain_dim > 0, "rope_dim", f"must be below model.head_dim = {self.head_dim}")
        self.require(self.kv_heads == self.num_heads, "num_kv_heads", "must equal model.num_heads in latent attention")
        leading = sorted(self.dense_layers) == list(range(len(self.dense_layers)))
        self.require(leading, "dense_layers", "must be the first layers in DeepSeek's models, such as [0] or [0, 1]")

    def mixer(self, layer: int) -> Mixer:
        plain = asdict(self.softmax_attention(layer))
        return LatentAttention(**plain, latent_dim=self.kv_lora_rank, rope_dim=self.rope_dim)

    def block_tensors(self, layer: int) -> Tensors:
        size, heads, bias, latent = self.hidden_size, self.num_heads, self.attention_bias, self.kv_lora_rank
        if self.q_lora_rank:
            tensors = linear("block.q_down", size, {"self_attn.q_a_proj": self.q_lora_rank}, bias)
            tensors |= norm("block.q_norm", "self_attn.q_a_layernorm", self.q_lora_rank)
            tensors |= linear("block.q", self.q_lora_rank, {"self_attn.q_b_proj": heads * self.head_dim})
        else:
            tensors = linear("block.q", size, {"self_attn.q_proj": heads * self.head_dim})
        tensors |= linear("block.kv_down", size, {"self_attn.kv_a_proj_with_mqa": latent + self.rope_dim}, bias)
        tensors |= norm("block.kv_norm", "self_attn.kv_a_layernorm", latent)
        tensors |= linear("block.kv_up", latent, {"self_attn.kv_b_proj": heads * (self.plain_dim + self.v_head_dim)})
        tensors |= linear("block.out", heads * self.v_head_dim, {"self_attn.o_proj": size}, bias)
        mlp = "mlp.shared_experts" if self.is_moe(layer) else "mlp"
        return tensors | gated_mlp("block.dense", mlp, size, self.mlp_width(layer))

    def projection_bytes(self, layer: int, itemsize: int) -> float:
        """Each latent before and after its norm."""
        return (2 * (self.q_lora_rank + self.kv_lora_rank) + self.rope_dim) * itemsize

    def inner_norm_features(self, layer: int) -> int:
        return self.q_lora_rank + self.kv_lora_rank

    @classmethod
    def read_hf(cls, config: HfFields, rope: HfFields, keys: dict[str, Any]) -> dict[str, Any]:
        head_dim = config.take("qk_nope_head_dim", int) + keys["rope_dim"]
        config.only("moe_layer_freq", 1)
        config.only("mlp_bias", False)
        config.only("head_dim", keys["rope_dim"])
        config.only("qk_head_dim", head_dim)
        dense_layers = min(config.take("first_k_dense_replace", cls.HF_DENSE_LAYERS), keys["num_layers"])
        return {
            "head_dim": head_dim,
            "q_lora_rank": config.take_nullable("q_lora_rank", 1536),
            "dense_layers": tuple(range(dense_layers)),
        }

    def write_hf(self) -> dict[str, Any]:
        return {
            "qk_nope_head_dim": self.plain_dim,
            "q_lora_rank": self.q_lora_rank or None,
            "first_k_dense_replace": len(self.dense_layers),
            "n_group": self.expert_groups,
            "topk_group": self.top_groups,
            "norm_topk_prob": self.norm_topk_prob,
        }


@dataclass(frozen=True, kw_only=True)
class DeepSeekV2(DeepSeek):
    HF_TYPES = ("deepseek_v2",)
    HF_CLASS = "DeepseekV2ForCausalLM"

    family: str = "deepseek-v2"

    def check_family(self) -> None:
        super().check_family()
        # The mathematics needs neither, but transformers has no such model to export to.
        self.require(self.hidden_size % self.num_heads == 0, "num_heads", "must divide model.hidden_size")
        self.require(self.rope_interleave, "rope_interleave", "is not implemented in DeepSeek-V2. Remove it")

    @classmethod
    def read_hf(cls, config: HfFields, rope: HfFields, keys: dict[str, Any]) -> dict[str, Any]:
        read = super().read_hf(config, rope, keys)
        if config.unread.get("topk_method") == "group_limited_greedy":
            read |= {"expert_groups": config.take("n_group", int), "top_groups": config.take("topk_group", int)}
        else:
            config.only("topk_method", "greedy", ' Or use "group_limited_greedy".')
        config.drop("topk_method", "n_group", "topk_group")  # Greedy routing has no groups.
        why = " DeepSeek's own code honours it and transformers does not, so the folder names two different models."
        config.only("norm_topk_prob", False, why)
        config.only("scoring_func", "softmax")
        config.only("rope_interleave", True)
        return read

    def write_hf(self) -> dict[str, Any]:
        return super().write_hf() | {"topk_method": "group_limited_greedy" if self.expert_groups > 1 else "greedy"}
