"""Mixtral (arXiv:2401.04088): plain grouped-query attention. Its router and experts are those that Qwen3-MoE uses."""

from torch import Tensor, nn

from moescope.planning.families.mixtral import Mixtral
from moescope.trainer.models.layer import Context, Core, Layer
from moescope.trainer.models.linear import Linear
from moescope.trainer.models.parts import RMSNorm, rotate
from moescope.trainer.models.qwen3_moe import Experts, TopKRouter


def build_layer(arch: Mixtral, layer: int) -> Layer:
    return Layer(Block(arch, layer), TopKRouter(arch), Experts(arch))


class Block(nn.Module):
    def __init__(self, arch: Mixtral, layer: int) -> None:
        super().__init__()
        self.heads = [arch.num_heads, arch.kv_heads, arch.kv_heads]
        self.attention_norm = RMSNorm(arch.hidden_size, arch.norm_eps)
        self.qkv = Linear(arch.hidden_size, sum(self.heads) * arch.head_dim)
        self.core = Core(scale=arch.head_dim**-0.5, window=arch.window(layer))
        self.out = Linear(arch.num_heads * arch.head_dim, arch.hidden_size)
        self.mlp_norm = RMSNorm(arch.hidden_size, arch.norm_eps)

    def forward(self, hidden: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The residual stream after attention, and the experts' input. All are [batch, length, hidden]."""
        qkv = self.qkv(self.attention_norm(hidden)).unflatten(-1, (sum(self.heads), -1))
        q, k, v = qkv.split(self.heads, dim=2)  # [batch, length, heads, head_dim]
        q, k = rotate(q, context.rotary), rotate(k, context.rotary)
        residual = hidden + self.out(self.core(q, k, v, context))
        return residual, self.mlp_norm(residual)
