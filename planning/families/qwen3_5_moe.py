"""Qwen3.5-MoE's language model. The mathematics is in `trainer/models/qwen3_5_moe.py`."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from moescope.planning.architecture import MOE_KEYS, Architecture
from moescope.planning.errors import InputError
from moescope.planning.hf_fields import FieldTable, HfFields
from moescope.planning.mixers import Mixer
from moescope.planning.tensors import Tensors, gated_mlp, linear, norm

CHUNK = 64  # The delta rule handles so many tokens at once, here and in flash-linear-attention.


@dataclass(frozen=True, slots=True)
class GatedDeltaNet:
    """A mixer whose cost does not grow with the length: each value head has a state of key_dim × value_dim."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def value_features(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def qkv_features(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_features

    def flops(self, seq_len: int) -> float:
        """The chunked form has five products within a chunk, and three with the state. The last chunk is padded."""
        chunk = min(CHUNK, seq_len)
        within = chunk * (3 * self.key_dim + 2 * self.value_dim)
        padding = math.ceil(seq_len / chunk) * chunk / seq_len
        return 2 * self.value_heads * (within + 3 * self.key_dim * self.value_dim) * padding

    def features(self) -> int:
        """The convolution's input and output, then the delta rule's."""
        return 3 * self.qkv_features + self.value_features

    def sent_features(self, cp: int) -> float:
        """One all-to-all trades positions for heads, and another trades them back."""
        return (self.qkv_features + self.value_features) * (cp - 1) / cp

    def repeated_flops(self, cp: int) -> float:
        return 0

    def saved_bytes(self, itemsize: int, cp: int) -> float:
        """The convolution's input, its output before and after SiLU, the values, the output, and the gates in fp32."""
        return (3 * self.qkv_features + 2 * self.value_features) * itemsize + 4 * 6 * self.value_heads

    def backward_bytes(self, itemsize: int, cp: int) -> float:
        """The inputs' gradients, and each chunk's state with its gradient."""
        return (2 * self.qkv_features + 2 * self.value_features * self.key_dim / CHUNK) * itemsize


@dataclass(frozen=True, kw_only=True)
class Qwen35Moe(Architecture):
    READS = (*MOE_KEYS, "attention_bias", "rope_dim")
    ZERO_CENTRED_NORMS = True
    HF_TYPES = ("qwen3_5_moe_text",)
    HF_CLASS = "Qwen3_5MoeForCausalLM"
    HF_FIELDS: ClassVar[FieldTable] = {
        "head_dim": ("head_dim", 256),
        "num_experts": ("num_experts", int),
        "top_k": ("num_experts_per_tok", int),
        "expert_width": ("moe_intermediate_size", int),
        "shared_width": ("shared_expert_intermediate_size", 512),
        "delta_key_heads": ("linear_num_key_heads", 16),
        "delta_value_heads": ("linear_num_value_heads", 32),
        "delta_key_dim": ("linear_key_head_dim", 128),
        "delta_value_dim": ("linear_value_head_dim", 128),
        "delta_conv_width": ("linear_conv_kernel_dim", 4),
    }

    family: str = "qwen3.5-moe"
    norm_topk_prob: bool = True
    shared_width: int = 0  # Of the one shared expert.
    attention_layers: tuple[int, ...] | None = None  # The rest are Gated DeltaNet. None: layers 3, 7, 11, ...
    delta_key_heads: int = 0
    delta_value_heads: int = 0
    delta_key_dim: int = 0
    delta_value_dim: int = 0
    delta_conv_width: int = 4

    @property
    def delta_net(self) -> GatedDeltaNet:
        return GatedDeltaNet(self.delta_key_heads, self.delta_value_heads, self.delta_key_dim, self.delta_value_dim)

    def has_attention(self, layer: int) -> bool:
        return layer % 4 == 3 if self.attention_layers is None else layer in self.attention_layers

    def mixer(self, layer: int) -> Mixer:
        return self.softmax_attention(layer) if self.has_attention(layer) else self.delta_net

    def mlp_width(self, layer: int) -> int:
        return self.shared_width

    def check_family(self) -> None:
        self.require_positive("shared_width", "delta_key_heads", "delta_value_heads")
        self.require_positive("delta_key_dim", "delta_value_dim", "delta_conv_width")
        self.require_layers("attention_layers")
        self.require(
            self.delta_value_heads % self.delta_key_heads == 0,
            "delta_key_heads",
            f"must divide model.delta_value_heads = {self.delta_value_heads}",
        )

    def check_axes(self, pp: int, dp: int, cp: int, ep: int) -> None:
        super().check_axes(pp, dp, cp, ep)
        if self.delta_key_heads % cp:
            raise InputError(
                f"parallel.cp = {cp} does not divide model.delta_key_heads = {self.delta_key_heads}. Gated DeltaNet "
                "gives each cp rank some heads over the whole sequence. Use a divisor, or another axis."
            )

    def block_tensors(self, layer: int) -> Tensors:
        size, delta, heads = self.hidden_size, self.delta_net, self.delta_value_heads
        tensors = gated_mlp("block.dense", "mlp.shared_expert", size, self.shared_width)
        tensors["block.shared_gate"] = {"mlp.shared_expert_gate.weight": (1, size)}
        if self.has_attention(layer):
            tensors |= self.grouped_query_tensors(2 * self.head_dim)  # Each query is followed by its output's gate.
            tensors |= norm("block.q_norm", "self_attn.q_norm", self.head_dim)
            return tensors | norm("block.k_norm", "self_attn.k_norm", self.head_dim)
        tensors |= linear("block.qkv", size, {"linear_attn.in_proj_qkv": delta.qkv_features})
        tensors |= linear("block.out_gate", size, {"linear_attn.in_proj_z": delta.value_features})
        tensors |= norm("block.out_norm", "linear_attn.norm", delta.value_dim)
        tensors |= linear("block.out", delta.value_features, {"linear_attn.out_proj": size})
        return tensors | {
            "block.conv": {"linear_attn.conv1d.weight": (delta.qkv_features, 1, self.delta_conv_width)},
            "block.rates": {
                "linear_attn.in_proj_b.weight": (heads, size),
                "linear_attn.in_proj_a.weight": (heads, size),
            },
            "block.log_decay_rate": {"linear_attn.A_log": (heads,)},
            "block.step_bias": {"linear_attn.dt_bias": (heads,)},
        }

    def projection_bytes(self, layer: int, itemsize: int) -> float:
        shared_output = self.hidden_size  # Saved for the gradient of the shared expert's gate.
        if not self.has_attention(layer):  # The normalised output, its gate before and after SiLU, and their product.
            return (shared_output + 4 * self.delta_net.value_features) * itemsize + 4 * self.delta_value_heads
        # The projection's output, the gate after its sigmoid, and the gated output.
        features = (4 * self.num_heads + 2 * self.kv_heads) * self.head_dim
        return (shared_output + features) * itemsize + 4 * (self.num_heads + self.kv_heads)

    def inner_norm_features(self, layer: int) -> int:
        heads = self.num_heads + self.kv_heads
        return heads * self.head_dim if self.has_attention(layer) else self.delta_net.value_features

    @classmethod
    def read_hf(cls, config: HfFields, rope: HfFields, keys: dict[str, Any]) -> dict[str, Any]:
        layers, every = keys["num_layers"], config.take("full_attention_interval", 4)
        if every < 1:
            raise InputError(f"full_attention_interval = {every} must be at least 1.")
        regular = tuple(range(every - 1, layers, every))
        attention = config.take_layers("full_attention", "linear_attention", regular, layers)
        rotary_share = rope.take("partial_rotary_factor", config.take("partial_rotary_factor", 0.25))
        if not 1 <= keys["head_dim"] * rotary_share <= keys["head_dim"]:
            raise InputError(f"partial_rotary_factor = {rotary_share} must be above 0 and at most 1.")
        config.only("attn_output_gate", True)
        config.only("norm_topk_prob", True)
        config.only("decoder_sparse_step", 1)
        config.drop("mamba_ssm_dtype", "intermediate_size")  # The type of a server's cache; no layer has a dense MLP.
        return {
            "rope_dim": int(keys["head_dim"] * rotary_share),
            "attention_layers": None if attention == tuple(range(3, layers, 4)) else attention,
        }

    def write_hf(self) -> dict[str, Any]:
        rotary_share = self.rotary_dim / self.head_dim
        if int(self.head_dim * rotary_share) < self.rotary_dim:  # transformers rounds this product down.
            rotary_share = math.nextafter(rotary_share, 1)
        layers = range(self.num_layers)
        return {
            "partial_rotary_factor": rotary_share,
            "layer_types": ["full_attention" if self.has_attention(layer) else "linear_attention" for layer in layers],
        }
