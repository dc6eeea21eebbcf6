"""Granite MoE (arXiv:2408.13359): Mixtral's layer under four multipliers, and as released with tied embeddings.

`Model` applies the two at the ends, `embedding_multiplier` and `logits_scaling`.
"""

from torch import Tensor, nn

from moescope.planning.families.granite_moe import GraniteMoe
from moescope.trainer.models import qwen3_moe
from moescope.trainer.models.layer import Context, Core, Layer
from moescope.trainer.models.linear import Linear
from moescope.trainer.models.parts import RMSNorm, rotate


def build_layer(arch: GraniteMoe, layer: int) -> Layer:
    return Layer(Block(arch), qwen3_moe.TopKRouter(arch), Experts(arch))


class Block(nn.Module):
    def __init__(self, arch: GraniteMoe) -> None:
        super().__init__()
        self.heads = [arch.num_heads, arch.kv_heads, arch.kv_heads]
        self.residual_multiplier = arch.residual_multiplier
        self.attention_norm = RMSNorm(arch.hidden_size, arch.norm_eps)
        self.qkv = Linear(arch.hidden_size, sum(self.heads) * arch.head_dim, arch.attention_bias)
        self.core = Core(scale=arch.attention_multiplier)
        self.out = Linear(arch.num_heads * arch.head_dim, arch.hidden_size, arch.attention_bias)
        self.mlp_norm = RMSNorm(arch.hidden_size, arch.norm_eps)

    def forward(self, hidden: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The residual stream after attention, and the experts' input. All are [batch, length, hidden]."""
        qkv = self.qkv(self.attention_norm(hidden)).unflatten(-1, (sum(self.heads), -1))
        q, k, v = qkv.split(self.heads, dim=2)  # [batch, length, heads, head_dim]
        q, k = rotate(q, context.rotary), rotate(k, context.rotary)
        residual = hidden + self.out(self.core(q, k, v, context)) * self.residual_multiplier
        return residual, self.mlp_norm(residual)


class Experts(qwen3_moe.Experts):
    def __init__(self, arch: GraniteMoe) -> None:
        super().__init__(arch)
        self.residual_multiplier = arch.residual_multiplier

    def forward(self, rows: Tensor, weights: Tensor, group_ends: Tensor) -> Tensor:
        return super().forward(rows, weights * self.residual_multiplier, group_ends)
