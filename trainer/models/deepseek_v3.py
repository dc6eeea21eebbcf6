"""DeepSeek-V3 (arXiv:2412.19437): DeepSeek-V2's layer under a sigmoid router with a correction bias."""

import torch.nn.functional as F
from torch import Tensor

from moescope.planning.families.deepseek_v3 import DeepSeekV3
from moescope.trainer.models.deepseek_v2 import Block, within_best_groups
from moescope.trainer.models.layer import Layer, Router, Routing
from moescope.trainer.models.qwen3_moe import Experts


def build_layer(arch: DeepSeekV3, layer: int) -> Layer:
    block = Block(arch, layer)
    return Layer(block, SigmoidRouter(arch), Experts(arch)) if arch.is_moe(layer) else Layer(block)


class SigmoidRouter(Router):
    """The paper's correction bias is `balance_bias`, which `balance.bias_rate` moves."""

    def forward(self, tokens: Tensor) -> Routing:
        arch, logits = self.arch, self.logits(tokens)
        scores = logits.sigmoid()
        choice = scores.detach() + self.balance_bias
        if arch.top_groups < arch.expert_groups:
            grouped = choice.unflatten(-1, (arch.expert_groups, -1))
            choice = within_best_groups(grouped, grouped.topk(2).values.sum(dim=-1), arch.top_groups)
        expert_ids = choice.topk(arch.top_k).indices
        weights = scores.gather(-1, expert_ids)
        if arch.norm_topk_prob:
            weights = weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)
        # The softmax of these is each score over their sum, which is what the paper's balance loss averages.
        return Routing(F.logsigmoid(logits), expert_ids, weights * arch.routed_scaling_factor, scores=choice)
