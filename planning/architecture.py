"""The `[model]` section of a config: what all families share. Each family is a subclass, in `planning/families/`."""

import json
import math
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Literal

from moescope.planning.errors import InputError
from moescope.planning.hf_fields import FieldTable, HfFields
from moescope.planning.mixers import Mixer, SoftmaxAttention
from moescope.planning.tensors import Tensors, linear

# A family refuses these keys unless it lists them in READS, since they would change nothing.
MOE_KEYS = ("num_experts", "top_k", "expert_width", "router")
_OPTIONAL_KEYS = (
    *MOE_KEYS,
    *("attention_bias", "rope_dim", "dense_layers", "dense_width", "shared_experts"),
    *("norm_topk_prob", "routed_scaling_factor", "expert_groups", "top_groups"),
    *("embedding_multiplier", "logits_scaling"),
)

# Far above real use, and low enough that a slip or a crafted file is refused before anything is built.
_LIMITS = {"num_layers": 4096, "num_experts": 2**15, "num_heads": 2**12, "head_dim": 2**14, "v_head_dim": 2**14}
_LIMITS |= {"hidden_size": 2**18, "expert_width": 2**20, "shared_experts": 2**10, "max_positions": 2**40}


def _variant_key(variant: str, default: Any) -> Any:
    """A key that only this value of `attention` or `router` reads."""
    return field(default=default, metadata={"variant": variant})


@dataclass(frozen=True, kw_only=True)
class Architecture:
    READS: ClassVar[tuple[str, ...]]  # Which of the optional keys this family has.
    EXPERT_BIAS: ClassVar[bool] = False  # Whether the experts and the router have biases.
    BIAS_RATE: ClassVar[float] = 0.0  # The default of balance.bias_rate.
    UNFUSED_ACTIVATIONS: ClassVar[int] = 2  # The tensors of an expert's width that only uncompiled SwiGLU saves.
    ZERO_CENTRED_NORMS: ClassVar[bool] = False  # Whether a norm's gain is 1 + weight.

    HF_TYPES: ClassVar[tuple[str, ...]]  # The values of model_type that mean this family. An export gets the first.
    HF_CLASS: ClassVar[str]
    HF_FIELDS: ClassVar[FieldTable]  # The fields of config.json that are one of our keys under another name.
    HF_ROPE: ClassVar[dict[str, Any]] = {}  # What transformers assumes where config.json says nothing of RoPE.
    HF_ROUTER: ClassVar[str] = "mlp.gate"
    HF_BALANCE_BIAS: ClassVar[str | None] = None  # Where the loss-free balancing bias is stored, if it has a place.
    HF_FUSED_EXPERTS: ClassVar[bool] = False  # Whether released folders hold all experts in one tensor.
    HF_INTERLEAVED_EXPERTS: ClassVar[bool] = (
        False  # That tensor is [experts, inputs, outputs], gate and up alternating.
    )
    HF_RENAMES: ClassVar[dict[str, str]] = {}  # Parts of the usual tensor names, and how released folders spell them.

    family: str = ""  # Each family gives its name as the default.
    vocab_size: int
    hidden_size: int
    num_layers: int
    norm_eps: float = 1e-6
    init_std: float = 0.02
    # Projections into the residual stream start at init_std / √(2 × layers). No folder's config.json has this.
    scale_residual_init: bool = field(default=True, compare=False)
    tie_embeddings: bool = False  # The head's weight is the embedding's.
    embedding_multiplier: float = 1.0
    logits_scaling: float = 1.0  # Divides the logits.

    num_heads: int
    num_kv_heads: int = 0  # 0: as many as num_heads.
    head_dim: int  # Of a query or a key, rope_dim included.
    rope_dim: int = 0  # How many of a head's features RoPE turns. 0: all.
    attention_bias: bool = False

    max_positions: int = 4096  # Only passed on to an export: the positions are computed for any length.
    rope_theta: float = 10000.0
    yarn_factor: float = 1.0  # 1: plain RoPE.
    yarn_original_length: int = 4096
    yarn_beta_fast: float = 32.0
    yarn_beta_slow: float = 1.0
    yarn_truncate: bool = True
    yarn_mscale: float = 0.0  # 0: not set, like the next.
    yarn_mscale_all_dim: float = 0.0

    num_experts: int = 0
    top_k: int = 0
    expert_width: int = 0
    shared_experts: int = 0
    norm_topk_prob: bool = False
    routed_scaling_factor: float = 1.0
    expert_groups: int = 1  # A token picks its experts within the best top_groups of these.
    top_groups: int = 1
    dense_layers: tuple[int, ...] = ()  # The layers that have one MLP of dense_width instead of experts.
    dense_width: int = 0

    # Variants, for any family.
    attention: Literal["softmax", "diff", "moba"] = "softmax"
    router: Literal["topk", "dynmoe", "moe++"] = "topk"
    moba_block_size: int = _variant_key("moba", 0)  # 0: a sixteenth of max_positions, and at most 512.
    moba_top_k: int = _variant_key("moba", 3)  # Blocks per query, its own included.
    dynmoe_first_experts: int = _variant_key("dynmoe", 0)  # 0: three quarters of num_experts.
    dynmoe_adapt_every: int = _variant_key("dynmoe", 100)  # 0: experts are never added or removed.
    dynmoe_loss_weight: float = _variant_key("dynmoe", 0.01)
    moepp_constant_experts: int = _variant_key("moe++", 0)  # 0: num_experts / 4 − 2, and at least 1.
    moepp_tau: float = _variant_key("moe++", 0.75)

    def __post_init__(self) -> None:
        self._check_keys()
        self._check_attention()
        self._check_experts()
        self.check_family()
        self._check_variants()

    # What a family's file provides.

    def block_tensors(self, layer: int) -> Tensors:
        """The parameters of a layer's Block but its two norms, with Hugging Face names relative to the layer."""
        raise NotImplementedError

    def projection_bytes(self, layer: int, itemsize: int) -> float:
        """What a Block saves for each token between its first norm and its last projection, beside its mixer."""
        raise NotImplementedError

    def inner_norm_features(self, layer: int) -> int:
        """How many of a token's features pass through a norm between the Block's first and its last."""
        return 0

    def mixer(self, layer: int) -> Mixer:
        return self.softmax_attention(layer)

    def window(self, layer: int) -> int | None:
        """How many tokens a query of this layer sees, itself included, or None for all before it."""
        return None

    def mlp_width(self, layer: int) -> int:
        """The width of the MLP that every token takes: a dense layer's, or the shared experts' together."""
        return self.shared_experts * self.expert_width if self.is_moe(layer) else self.dense_width

    def check_family(self) -> None:
        """Refuse impossible values of the family's keys."""

    def check_axes(self, pp: int, dp: int, cp: int, ep: int) -> None:
        """Refuse a parallel axis that the model cannot work with."""
        if self.attention == "moba" and cp > 1:
            raise InputError(
                f"parallel.cp = {cp} does not work with model.attention = moba, which needs all the keys of a sequence "
                "on one rank to choose among their blocks. Use parallel.dp, parallel.pp or parallel.ep instead."
            )

    @classmethod
    def read_hf(cls, config: HfFields, rope: HfFields, keys: dict[str, Any]) -> dict[str, Any]:
        """The keys that HF_FIELDS cannot give, given those that it gave."""
        return {}

    def write_hf(self) -> dict[str, Any]:
        """The fields of config.json that HF_FIELDS cannot give."""
        return {}

    # What follows from the keys.

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def value_dim(self) -> int:
        return self.head_dim

    @property
    def rotary_dim(self) -> int:
        return self.rope_dim or self.head_dim

    @property
    def moe_layers(self) -> tuple[int, ...]:
        return tuple(layer for layer in range(self.num_layers) if self.is_moe(layer))

    @property
    def choices(self) -> int:
        """How many things a router scores."""
        if self.router == "moe++":
            return self.num_experts + (self.moepp_constant_experts or max(self.num_experts // 4 - 2, 1)) + 2
        return self.num_experts

    @property
    def key_block(self) -> int:
        """How many keys make one of MoBA's blocks."""
        return self.moba_block_size or min(512, -(-self.max_positions // 16))

    @property
    def first_experts(self) -> int:
        """How many of DynMoE's experts are switched on at the start."""
        return self.dynmoe_first_experts or -(-3 * self.num_experts // 4)

    @property
    def slots(self) -> int:
        """The most experts that a token can take."""
        return self.num_experts if self.router == "dynmoe" else self.top_k

    @property
    def experts_per_token(self) -> float:
        """How many experts a token takes on average in a fresh model."""
        match self.router:
            case "dynmoe":
                return self.first_experts / 2
            case "moe++":
                return self.top_k * self.num_experts / self.choices
            case _:
                return self.top_k

    @property
    def fills_all_slots(self) -> bool:
        return self.experts_per_token == self.slots

    @property
    def stream_width(self) -> int:
        """How many features a token carries from one layer to the next."""
        return self.hidden_size + (self.choices if self.router == "moe++" else 0)

    def is_moe(self, layer: int) -> bool:
        return self.num_experts > 0 and layer not in self.dense_layers

    # Parts for a family's file to build with.

    def softmax_attention(self, layer: int) -> SoftmaxAttention:
        mixer = SoftmaxAttention(self.num_heads, self.kv_heads, self.head_dim, self.value_dim, self.window(layer))
        match self.attention:
            case "diff":
                return replace(mixer, maps=2)
            case "moba" if mixer.window is None:
                return replace(mixer, key_block=self.key_block, top_blocks=self.moba_top_k)
        return mixer

    def grouped_query_tensors(self, query_dim: int) -> Tensors:
        """The two projections of grouped-query attention, the first giving `query_dim` features for each query head."""
        kv_rows, size, bias = self.kv_heads * self.head_dim, self.hidden_size, self.attention_bias
        qkv = {"self_attn.q_proj": self.num_heads * query_dim, "self_attn.k_proj": kv_rows, "self_attn.v_proj": kv_rows}
        out = linear("block.out", self.num_heads * self.head_dim, {"self_attn.o_proj": size}, bias)
        return linear("block.qkv", size, qkv, bias) | out

    def require(self, holds: bool, key: str, problem: str) -> None:
        if not holds:
            raise key_error(key, getattr(self, key), problem)

    def require_positive(self, *keys: str) -> None:
        for key in keys:
            self.require(getattr(self, key) > 0, key, f"must be above 0 in a {self.family} model")

    def require_layers(self, key: str) -> None:
        inside = all(0 <= layer < self.num_layers for layer in getattr(self, key) or ())
        self.require(inside, key, f"names a layer that the model lacks. Use 0 to {self.num_layers - 1}")

    def _check_keys(self) -> None:
        for declared in fields(self):
            key, value = declared.name, getattr(self, declared.name)
            if isinstance(value, int | float):
                self.require(math.isfinite(value) and value >= 0, key, "must be finite and not negative")
            if type(value) is int:
                limit = _LIMITS.get(key, 2**24)
                self.require(value <= limit, key, f"is past the limit of {limit:,}")
            if value != declared.default:
                self.require(key in self.READS or key not in _OPTIONAL_KEYS, key, unread_by(self.family))
                variant = declared.metadata.get("variant", self.attention)
                self.require(variant in (self.attention, self.router), key, f"would change nothing without {variant}")
        self.require_positive("vocab_size", "hidden_size", "num_layers", "norm_eps", "init_std", "max_positions")
        self.require_positive("embedding_multiplier", "logits_scaling")
        self.require_layers("dense_layers")

    def _check_attention(self) -> None:
        self.require_positive("num_heads", "head_dim", "yarn_original_length", "yarn_beta_fast", "yarn_beta_slow")
        self.require(
            self.num_heads % self.kv_heads == 0, "num_kv_heads", f"must divide model.num_heads = {self.num_heads}"
        )
        self.require(self.rope_theta > 1, "rope_theta", "must be above 1")
        self.require(self.yarn_factor >= 1, "yarn_factor", "must be at least 1, which turns YaRN off")
        rotary_key = "rope_dim" if self.rope_dim else "head_dim"
        self.require(self.rotary_dim % 2 == 0, rotary_key, "must be even, since RoPE turns pairs of features")
        self.require(self.rope_dim <= self.head_dim, "rope_dim", f"must be at most model.head_dim = {self.head_dim}")

    def _check_experts(self) -> None:
        if self.dense_layers:
            self.require_positive("dense_width")
        if "num_experts" not in self.READS:
            return
        self.require_positive("num_experts", "top_k", "expert_width", "expert_groups", "top_groups")
        self.require_positive("routed_scaling_factor")
        experts, groups = self.num_experts, self.expert_groups
        self.require(experts % groups == 0, "expert_groups", f"must divide model.num_experts = {experts}")
        self.require(self.top_groups <= groups, "top_groups", f"must be at most model.expert_groups = {groups}")
        choices = experts // groups * self.top_groups
        self.require(self.top_k <= choices, "top_k", f"must be at most the {choices} experts that a token picks from")

    def _check_variants(self) -> None:
        if self.router != "topk":
            self.require(self.expert_groups == 1, "expert_groups", f"is not implemented for the {self.router} router")
        if self.attention == "diff":
            key = "num_kv_heads" if self.num_kv_heads else "num_heads"
            self.require(self.kv_heads % 2 == 0, key, "must be even, since differential attention pairs heads")
        self.require_positive("moba_top_k")
        pool = f"must be at most model.num_experts = {self.num_experts}"
        self.require(self.dynmoe_first_experts <= self.num_experts, "dynmoe_first_experts", pool)


def key_error(key: str, value: Any, problem: str) -> InputError:
    shown = value if isinstance(value, str) else json.dumps(value, default=str)
    return InputError(f"model.{key} = {shown} {problem}.")


def unread_by(family: str) -> str:
    return f"would change nothing in a {family} model, which does not read it. Remove it"
