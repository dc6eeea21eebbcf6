"""DeepSeek-V2 (arXiv:2405.04434): latent attention, shared experts, leading dense layers, group-limited routing."""

import torch
from torch import Tensor, nn

from moescope.planning.families.deepseek_v2 import DeepSeek
from moescope.trainer.models.layer import Context, Core, Layer, Router, Routing
from moescope.trainer.models.linear import Linear
from moescope.trainer.models.parts import GatedMLP, RMSNorm, rotate
from moescope.trainer.models.qwen3_moe import Experts
from moescope.trainer.models.yarn import yarn_gain
from moescope.trainer.parallel.ring_attention import latent_ring_attention

LATENT_EPS = 1e-6  # The released code gives the latents' norms this, whatever the config says.


def build_layer(arch: DeepSeek, layer: int) -> Layer:
    block = Block(arch, layer)
    return Layer(block, TopKRouter(arch), Experts(arch)) if arch.is_moe(layer) else Layer(block)


class Block(nn.Module):
    """Keys and values are unfolded from one small latent. Positions ride on extra features, shared by all keys."""

    def __init__(self, arch: DeepSeek, layer: int) -> None:
        super().__init__()
        self.arch = arch
        size, heads, bias = arch.hidden_size, arch.num_heads, arch.attention_bias
        self.attention_norm = RMSNorm(size, arch.norm_eps)
        self.q_down = Linear(size, arch.q_lora_rank, bias) if arch.q_lora_rank else nn.Identity()
        self.q_norm = RMSNorm(arch.q_lora_rank, LATENT_EPS) if arch.q_lora_rank else nn.Identity()
        self.q = Linear(arch.q_lora_rank or size, heads * arch.head_dim)
        self.kv_down = Linear(size, arch.kv_lora_rank + arch.rope_dim, bias)
        self.kv_norm = RMSNorm(arch.kv_lora_rank, LATENT_EPS)
        self.kv_up = Linear(arch.kv_lora_rank, heads * (arch.plain_dim + arch.v_head_dim))
        self.core = Core(scale=arch.head_dim**-0.5 * yarn_gain(arch, arch.yarn_mscale_all_dim) ** 2)
        self.out = Linear(heads * arch.v_head_dim, size, bias)
        self.mlp_norm = RMSNorm(size, arch.norm_eps)
        # Every token takes every shared expert, so together they are one dense MLP.
        self.dense = GatedMLP(size, arch.mlp_width(layer))

    def forward(self, hidden: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The residual stream after attention and the dense MLP, and the experts' input."""
        arch, x = self.arch, self.attention_norm(hidden)
        q = self.q(self.q_norm(self.q_down(x))).unflatten(-1, (arch.num_heads, -1))  # [batch, length, heads, head_dim]
        latent, k_rope = self.kv_down(x).split([arch.kv_lora_rank, arch.rope_dim], dim=-1)
        latent, up, ring = self.kv_norm(latent), self.kv_up, context.ring
        q, k_rope = rotate_latent(q, k_rope, context.rotary, arch.rope_interleave)
        if ring is not None and type(self.core) is Core:  # Pass the latent round, not whole keys and values.
            mixed = latent_ring_attention(
                q, latent, k_rope, up.weight, up.fp8, self.core.scale, context.documents, ring
            )
        else:
            kv = up(latent).unflatten(-1, (arch.num_heads, -1))
            mixed = self.core(q, *keys_and_values(kv, k_rope, arch.plain_dim), context)
        residual = hidden + self.out(mixed)
        normed = self.mlp_norm(residual)
        return residual + self.dense(normed), normed


def rotate_latent(q: Tensor, k_rope: Tensor, rotary: tuple[Tensor, Tensor], interleaved: bool) -> tuple[Tensor, Tensor]:
    """RoPE on the last features of each query, and on the [batch, length, features] that all keys share.

    If `interleaved`, features 2i and 2i + 1 turn together and end up in two halves, which changes no score.
    """
    q_plain, q_rope = q.split([q.shape[-1] - k_rope.shape[-1], k_rope.shape[-1]], dim=-1)
    if interleaved:
        q_rope, k_rope = (x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) for x in (q_rope, k_rope))
    return torch.cat([q_plain, rotate(q_rope, rotary)], dim=-1), rotate(k_rope.unsqueeze(2), rotary).squeeze(2)


def keys_and_values(kv: Tensor, k_rope: Tensor, plain_dim: int) -> tuple[Tensor, Tensor]:
    """From [batch, length, heads, plain + value features]. A view for the values would keep all of that alive."""
    k_plain, v = kv.split([plain_dim, kv.shape[-1] - plain_dim], dim=-1)
    return torch.cat([k_plain, k_rope[:, :, None].expand(*kv.shape[:3], -1)], dim=-1), v.contiguous()


class TopKRouter(Router):
    def forward(self, tokens: Tensor) -> Routing:
        arch, logits = self.arch, self.logits(tokens)
        scores = logits.softmax(dim=-1)
        choice = scores.detach() + self.balance_bias
        if arch.top_groups < arch.expert_groups:
            grouped = choice.unflatten(-1, (arch.expert_groups, -1))
            choice = within_best_groups(grouped, grouped.amax(dim=-1), arch.top_groups)
        expert_ids = choice.topk(arch.top_k).indices
        return Routing(logits, expert_ids, scores.gather(-1, expert_ids) * arch.routed_scaling_factor, scores=choice)


def within_best_groups(grouped: Tensor, group_scores: Tensor, top_groups: int) -> Tensor:
    """[tokens, groups, experts in each] to [tokens, experts], with -inf outside a token's best groups."""
    worst = group_scores.topk(grouped.shape[1] - top_groups, largest=False).indices
    return grouped.scatter(1, worst[..., None].expand(-1, -1, grouped.shape[-1]), -torch.inf).flatten(1)
