"""Qwen3.5-MoE's language model: Gated DeltaNet (arXiv:2412.06464) beside gated attention, and a gated shared expert."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moescope.planning.families.qwen3_5_moe import Qwen35Moe
from moescope.trainer.models.layer import Context, Core, Layer
from moescope.trainer.models.linear import Linear
from moescope.trainer.models.parts import CustomInit, GatedMLP, RMSNorm, rotate
from moescope.trainer.models.qwen3_moe import Experts, TopKRouter
from moescope.trainer.operators.delta_rule import gated_delta_rule
from moescope.trainer.parallel.heads import shard_heads, shard_positions

# The log of a decay that leaves 1e-13 of the state. -inf would turn differences of the summed logs into NaN.
FORGET = -30.0


def build_layer(arch: Qwen35Moe, layer: int) -> Layer:
    block = AttentionBlock(arch) if arch.has_attention(layer) else DeltaNetBlock(arch)
    return Layer(block, TopKRouter(arch), Experts(arch))


class Block(nn.Module):
    """What both kinds of layer have around their token mixer."""

    def __init__(self, arch: Qwen35Moe) -> None:
        super().__init__()
        self.arch = arch
        self.attention_norm = RMSNorm(arch.hidden_size, arch.norm_eps, zero_centred=True)
        self.mlp_norm = RMSNorm(arch.hidden_size, arch.norm_eps, zero_centred=True)
        self.dense = GatedMLP(arch.hidden_size, arch.shared_width)
        self.shared_gate = nn.Parameter(torch.empty(1, arch.hidden_size))

    def mix(self, x: Tensor, context: Context) -> Tensor:
        raise NotImplementedError

    def forward(self, hidden: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The residual stream after the mixer and the shared expert, and the experts' input."""
        residual = hidden + self.mix(self.attention_norm(hidden), context)
        normed = self.mlp_norm(residual)
        return residual + F.linear(normed, self.shared_gate).sigmoid() * self.dense(normed), normed


class AttentionBlock(Block):
    """Qwen3's attention, with a sigmoid gate on its output and RoPE on only the first features of a head."""

    def __init__(self, arch: Qwen35Moe) -> None:
        super().__init__(arch)
        self.heads = [2 * arch.num_heads, arch.kv_heads, arch.kv_heads]  # Each query is followed by its gate.
        self.qkv = Linear(arch.hidden_size, sum(self.heads) * arch.head_dim, arch.attention_bias)
        self.q_norm = RMSNorm(arch.head_dim, arch.norm_eps, zero_centred=True)
        self.k_norm = RMSNorm(arch.head_dim, arch.norm_eps, zero_centred=True)
        self.core = Core(scale=arch.head_dim**-0.5)
        self.out = Linear(arch.num_heads * arch.head_dim, arch.hidden_size, arch.attention_bias)

    def mix(self, x: Tensor, context: Context) -> Tensor:
        q_and_gate, k, v = self.qkv(x).unflatten(-1, (sum(self.heads), -1)).split(self.heads, dim=2)
        q, gate = q_and_gate.unflatten(2, (-1, 2)).unbind(3)  # [batch, length, heads, head_dim]
        q, k = self.rotate_part(self.q_norm(q), context), self.rotate_part(self.k_norm(k), context)
        return self.out(self.core(q, k, v, context) * gate.flatten(2).sigmoid())

    def rotate_part(self, x: Tensor, context: Context) -> Tensor:
        width = self.arch.rotary_dim
        return torch.cat([rotate(x[..., :width], context.rotary), x[..., width:]], dim=-1)


class DeltaNetBlock(Block, CustomInit):
    """Each value head keeps a state that decays, and that a token corrects towards mapping its key to its value."""

    def __init__(self, arch: Qwen35Moe) -> None:
        super().__init__(arch)
        delta, size = arch.delta_net, arch.hidden_size
        self.delta = delta
        self.qkv = Linear(size, delta.qkv_features)
        self.conv = nn.Parameter(torch.empty(delta.qkv_features, 1, arch.delta_conv_width))
        # How much a token writes, and its step in time. Too narrow for FP8 or Muon, so this is no Linear.
        self.rates = nn.Parameter(torch.empty(2 * delta.value_heads, size))
        self.log_decay_rate = nn.Parameter(torch.empty(delta.value_heads))
        self.step_bias = nn.Parameter(torch.empty(delta.value_heads))
        self.out_gate = Linear(size, delta.value_features)
        self.out_norm = RMSNorm(delta.value_dim, arch.norm_eps)
        self.out = Linear(delta.value_features, size)

    def initial_value(self, name: str, noise: Tensor) -> Tensor:
        """As in Mamba-2, so that the heads start with memories of one to a thousand tokens."""
        uniform = torch.special.ndtr(noise)
        match name:
            case "log_decay_rate":
                return (1 + 15 * uniform).log()
            case "step_bias":  # The inverse softplus of a step between 0.001 and 0.1.
                return (1e-3 * 100**uniform).expm1().log()
            case "conv":
                return (2 * uniform - 1) * self.arch.delta_conv_width**-0.5
        return noise * self.arch.init_std

    def mix(self, x: Tensor, context: Context) -> Tensor:
        delta, ring, documents = self.delta, context.ring, context.documents
        qkv, taps = self.by_key_head(self.qkv(x)), self.by_key_head(self.conv[:, 0].T)
        write, step = F.linear(x, self.rates).float().chunk(2, dim=-1)  # [batch, length, value heads]
        log_decay = -self.log_decay_rate.float().exp() * F.softplus(step + self.step_bias)
        gates = torch.stack([log_decay, write.sigmoid()], dim=-1)
        if ring is not None:  # A state runs along the whole sequence, so a cp rank takes all of it for some heads.
            qkv, gates = shard_heads(qkv, ring), shard_heads(gates, ring)
            taps = taps.chunk(ring.size, dim=1)[ring.index]
        log_decay, write = gates.unbind(-1)
        if documents is not None:
            documents = documents.to(x.device, non_blocking=True)
            log_decay = log_decay.where(_same_document(documents, 1)[..., None], FORGET)
        widths = [delta.key_dim, delta.key_dim, delta.value_features // delta.key_heads]
        q, k, v = F.silu(_causal_conv(qkv, taps, documents)).split(widths, dim=-1)
        out = gated_delta_rule(q, k, v.flatten(2).unflatten(-1, (-1, delta.value_dim)), log_decay, write)
        if ring is not None:
            out = shard_positions(out, ring)
        return self.out(self.out_norm(out).flatten(2) * F.silu(self.out_gate(x)))

    def by_key_head(self, qkv: Tensor) -> Tensor:
        """[..., all q, all k, all v] to [..., key heads, its q, its k and the v of its value heads]."""
        delta = self.delta
        parts = qkv.split([delta.key_heads * delta.key_dim] * 2 + [delta.value_features], dim=-1)
        return torch.cat([part.unflatten(-1, (delta.key_heads, -1)) for part in parts], dim=-1)


def _causal_conv(x: Tensor, taps: Tensor, documents: Tensor | None) -> Tensor:
    """Filter each feature of [batch, length, heads, features] within its document. The last tap is the token's own."""
    width, length = len(taps), x.shape[1]
    padded = F.pad(x, (0, 0, 0, 0, width - 1, 0))
    total = padded[:, width - 1 :] * taps[-1]
    for distance in range(1, width):
        term = padded.narrow(1, width - 1 - distance, length) * taps[-1 - distance]
        total = total + (term if documents is None else term * _same_document(documents, distance)[..., None, None])
    return total


def _same_document(documents: Tensor, distance: int) -> Tensor:
    """bool [batch, length]: whether the token so many places back exists and is in the same document."""
    return F.pad(documents, (distance, 0), value=-1)[:, : documents.shape[1]] == documents
