"""GPT-OSS (arXiv:2508.10925): attention sinks, a sliding window in every other layer, clamped SwiGLU, biases."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moescope.planning.families.gpt_oss import GptOss
from moescope.trainer.models.layer import Context, Core, Layer, Router, Routing
from moescope.trainer.models.linear import GroupedLinear, Linear
from moescope.trainer.models.parts import RMSNorm, rotate


def build_layer(arch: GptOss, layer: int) -> Layer:
    return Layer(Block(arch, layer), TopKRouter(arch), Experts(arch))


class Block(nn.Module):
    def __init__(self, arch: GptOss, layer: int) -> None:
        super().__init__()
        self.heads = [arch.num_heads, arch.kv_heads, arch.kv_heads]
        self.attention_norm = RMSNorm(arch.hidden_size, arch.norm_eps)
        self.qkv = Linear(arch.hidden_size, sum(self.heads) * arch.head_dim, arch.attention_bias)
        # One more score in each head's softmax, with no value: a head can attend to nothing.
        self.sinks = nn.Parameter(torch.empty(arch.num_heads))
        self.core = Core(scale=arch.head_dim**-0.5, window=arch.window(layer))
        self.out = Linear(arch.num_heads * arch.head_dim, arch.hidden_size, arch.attention_bias)
        self.mlp_norm = RMSNorm(arch.hidden_size, arch.norm_eps)

    def forward(self, hidden: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The residual stream after attention, and the experts' input. All are [batch, length, hidden]."""
        qkv = self.qkv(self.attention_norm(hidden)).unflatten(-1, (sum(self.heads), -1))
        q, k, v = qkv.split(self.heads, dim=2)  # [batch, length, heads, head_dim]
        q, k = rotate(q, context.rotary), rotate(k, context.rotary)
        residual = hidden + self.out(self.core(q, k, v, context, self.sinks))
        return residual, self.mlp_norm(residual)


class TopKRouter(Router):
    """Chooses first, and takes the softmax over the chosen alone."""

    def __init__(self, arch: GptOss) -> None:
        super().__init__(arch, bias=True)

    def forward(self, tokens: Tensor) -> Routing:
        logits = self.logits(tokens)
        choice = logits.detach() + self.balance_bias
        expert_ids = choice.topk(self.arch.top_k).indices
        return Routing(logits, expert_ids, logits.gather(-1, expert_ids).softmax(dim=-1), scores=choice)


class Experts(nn.Module):
    def __init__(self, arch: GptOss) -> None:
        super().__init__()
        self.alpha, self.limit = arch.swiglu_alpha, arch.swiglu_limit
        self.gate_up = GroupedLinear(arch.num_experts, arch.hidden_size, 2 * arch.expert_width, bias=True)
        self.down = GroupedLinear(arch.num_experts, arch.expert_width, arch.hidden_size, bias=True)

    def forward(self, rows: Tensor, weights: Tensor, group_ends: Tensor) -> Tensor:
        weighted = clamped_swiglu(self.gate_up(rows, group_ends), self.limit, self.alpha) * weights[:, None]
        return self.down(weighted.to(rows.dtype), group_ends, bias_weights=weights)


def clamped_swiglu(gate_up: Tensor, limit: float, alpha: float) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return F.silu(alpha * gate) / alpha * (up + 1)  # The first part is gate × sigmoid(alpha × gate).
