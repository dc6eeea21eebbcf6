"""Qwen3-MoE (arXiv:2505.09388): grouped-query attention with QK norm, a softmax top-k router, SwiGLU experts."""

from torch import Tensor, nn

from moescope.planning.architecture import Architecture
from moescope.trainer.models.layer import Context, Core, Layer, Router, Routing
from moescope.trainer.models.linear import GroupedLinear, Linear
from moescope.trainer.models.parts import GatedMLP, RMSNorm, rotate, swiglu


def build_layer(arch: Architecture, layer: int) -> Layer:
    block = Block(arch, layer)
    return Layer(block, TopKRouter(arch), Experts(arch)) if arch.is_moe(layer) else Layer(block)


class Block(nn.Module):
    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__()
        self.heads = [arch.num_heads, arch.kv_heads, arch.kv_heads]
        self.attention_norm = RMSNorm(arch.hidden_size, arch.norm_eps)
        self.qkv = Linear(arch.hidden_size, sum(self.heads) * arch.head_dim, arch.attention_bias)
        self.q_norm = RMSNorm(arch.head_dim, arch.norm_eps)
        self.k_norm = RMSNorm(arch.head_dim, arch.norm_eps)
        self.core = Core(scale=arch.head_dim**-0.5)
        self.out = Linear(arch.num_heads * arch.head_dim, arch.hidden_size, arch.attention_bias)
        self.mlp_norm = RMSNorm(arch.hidden_size, arch.norm_eps)
        self.dense = None if arch.is_moe(layer) else GatedMLP(arch.hidden_size, arch.dense_width)

    def forward(self, hidden: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The residual stream after attention, and the experts' input. All are [batch, length, hidden]."""
        qkv = self.qkv(self.attention_norm(hidden)).unflatten(-1, (sum(self.heads), -1))
        q, k, v = qkv.split(self.heads, dim=2)  # [batch, length, heads, head_dim]
        q, k = rotate(self.q_norm(q), context.rotary), rotate(self.k_norm(k), context.rotary)
        residual = hidden + self.out(self.core(q, k, v, context))
        normed = self.mlp_norm(residual)
        return residual if self.dense is None else residual + self.dense(normed), normed


class TopKRouter(Router):
    def forward(self, tokens: Tensor) -> Routing:
        logits = self.logits(tokens)
        scores = logits.softmax(dim=-1)
        choice = scores.detach() + self.balance_bias
        expert_ids = choice.topk(self.arch.top_k).indices
        weights = scores.gather(-1, expert_ids)
        if self.arch.norm_topk_prob:
            weights = weights / weights.sum(dim=-1, keepdim=True)
        return Routing(logits, expert_ids, weights, scores=choice)


class Experts(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.gate_up = GroupedLinear(arch.num_experts, arch.hidden_size, 2 * arch.expert_width)
        self.down = GroupedLinear(arch.num_experts, arch.expert_width, arch.hidden_size)

    def forward(self, rows: Tensor, weights: Tensor, group_ends: Tensor) -> Tensor:
        weighted = swiglu(self.gate_up(rows, group_ends)) * weights[:, None]
        return self.down(weighted.to(rows.dtype), group_ends)
