"""TorchTitan's Qwen3-MoE on gloo ranks, parallelized by its own code. Comments say what is changed for a CPU."""

from functools import partial, wraps

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule

VOCAB, EXPERTS = 64, 8


def patch_for_cpu(keeps_log=False):
    import torch.distributed.pipelining as pipelining
    import torchtitan.tools.utils

    torchtitan.tools.utils.device_type = "cpu"
    # 0.4 is written for a newer PyTorch. These names of it, and the option below, are not used here.
    for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
        if not hasattr(pipelining, name):
            setattr(pipelining, name, None)

    from torchtitan.distributed import fsdp
    from torchtitan.models.common import attention
    from torchtitan.observability import metrics

    if not keeps_log:
        metrics.MetricsProcessor.log = lambda *args: None  # It reads the GPU's memory.
    torch._C._set_storage_data_ptr_access_error_msg = lambda *args: None  # Only words an error.
    dist.all_to_all = _all_to_all
    policy = fsdp.MixedPrecisionPolicy
    fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn, **options: policy(**options)
    # Its FSDP takes whole meshes and the names of their axes. This PyTorch's takes the one axis that it shards on.
    fsdp.resolve_fsdp_mesh = lambda context: (context.get_mesh("dp_shard"), None)
    fsdp.resolve_sparse_fsdp_mesh = lambda context: (context.get_optional_mesh("edp_shard"), None)

    @wraps(attention.FlexInnerAttention.forward)
    def attend(self, q_THK, k_THK, v_THV, **options):  # FlexAttention has no backward on a CPU.
        by_head = (tensor.transpose(0, 1) for tensor in (q_THK, k_THK, v_THV))
        return F.scaled_dot_product_attention(*by_head, is_causal=True).transpose(0, 1)

    attention.FlexInnerAttention.forward = attend


def _all_to_all(outputs, inputs, group):
    """gloo takes a list only of equal pieces."""
    sizes, received = [len(piece) for piece in outputs], torch.cat(outputs)
    dist.all_to_all_single(received, torch.cat(inputs), sizes, [len(piece) for piece in inputs], group)
    for output, piece in zip(outputs, received.split(sizes), strict=True):
        output.copy_(piece)


class Job:
    def __init__(self, ep=1, length=32, layers=2, recompute=False):
        from torchtitan.config import TrainingConfig
        from torchtitan.config.parallelism import ParallelismConfig
        from torchtitan.distributed import ParallelismContext, activation_remat
        from torchtitan.models.qwen3 import flavors

        ranks = dist.get_world_size()
        parallelism = ParallelismConfig(expert_parallel_degree=ep, enable_sequence_parallel=False)
        self.context = ParallelismContext(1, ranks, 1, 1, 1, ep, ranks, enable_sequence_parallel=False)
        config = flavors._debugmodel_moe("flex", seq_len=length, parallelism=parallelism)
        config.layers = flavors._build_qwen3_moe_layers(
            n_layers=layers, dim=config.dim, n_heads=2, n_kv_heads=2, head_dim=16, moe_hidden_dim=32,
            num_experts=EXPERTS, top_k=2, attn_backend="flex", enable_sp=False, enable_ep=ep > 1,
            rope=flavors.CosSinRoPE.Config(dim=16, max_context_length=length, theta=1e4),
        )  # fmt: skip
        for layer in config.layers:
            layer.feed_forward.load_balance_coeff = 1e-3
        torch.manual_seed(dist.get_rank())  # Each rank draws its own shards.
        with self.context.activate_spmd(), torch.device("meta"):
            model = config.build()
        model.parallelize(
            parallelism_context=self.context, training=TrainingConfig(mixed_precision_param="float32"),
            parallelism=parallelism, local_compile_regions=[], dump_folder="",
            activation_remat=activation_remat.DefaultActivationRematConfig() if recompute else None,
        )  # fmt: skip
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)  # gloo cannot scale as it sums.
        with self.context.activate_spmd(), torch.no_grad():
            model.to_empty(device="cpu")
            model.init_weights(buffer_device=torch.device("cpu"))
        self.chunks, self.length, self.rank = [model.train()], length, dist.get_rank()
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
        self.moes = {int(number): layer.feed_forward for number, layer in model.layers.items()}
        self.experts = [moe.routed_experts.w13 for moe in self.moes.values()]

    def step(self, number, microbatches=2):
        """The step's losses, its gradient norm, and the routers' own counts on this rank."""
        from torchtitan.distributed.utils import clip_grad_norm_
        from torchtitan.observability.metrics import MetricsProcessor

        (model,), losses = self.chunks, []
        generator = torch.Generator().manual_seed(100 * number + self.rank)
        padding = torch.arange(self.length) >= self.length - 3
        self.optimizer.zero_grad()
        for _ in range(microbatches):
            tokens = torch.randint(VOCAB, (self.length + 1,), generator=generator)
            with self.context.activate_spmd():
                logits = model(
                    tokens[:-1], torch.arange(self.length), padding_mask=padding, aux_loss_denominators=torch.ones(1)
                )
                losses.append(F.cross_entropy(logits.float(), tokens[1:]))
                losses[-1].backward()
        dense = [weight for name, weight in model.named_parameters() if "routed_experts" not in name]
        grad_norm = clip_grad_norm_(dense, 0.1)
        self.optimizer.step()
        MetricsProcessor.log(None, number + 1, losses[0].item())
        counts = {layer: moe.router.tokens_per_expert_E.tolist() for layer, moe in self.moes.items()}
        for moe in self.moes.values():
            moe.router.tokens_per_expert_E.zero_()
        return {"losses": [loss.item() for loss in losses], "grad_norm": float(grad_norm), "counts": counts}

    def plant_hot_expert(self, layer):
        """Send every token of a layer to the last expert, and the other layers' tokens to each in turn."""
        from torchtitan.models.common.moe import RoundRobinTokenChoiceTopKRouter

        for number, moe in self.moes.items():
            if number != layer:
                moe.router._select_experts = partial(RoundRobinTokenChoiceTopKRouter._select_experts, moe.router)
        self.moes[layer].expert_bias_E[-1] = 10
