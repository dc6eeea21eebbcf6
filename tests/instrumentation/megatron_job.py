"""Megatron-Core's GPTModel, pipeline schedule and optimizer on gloo ranks. `patch_for_cpu` is all that is changed."""

import contextlib
from functools import partial
from unittest import mock

import torch

SEQUENCES, VOCAB, EXPERTS = 2, 64, 8


class _Idle:
    """A stream or an event, on which nothing is ever pending."""

    def __getattr__(self, name):
        return lambda *args: self


def patch_for_cpu():
    """Megatron names the CUDA device and its streams and generators outright. None of its arithmetic is replaced."""
    stream = _Idle()
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.Event = torch.cuda.Stream = torch.cuda.current_stream = lambda *args, **kwargs: stream
    torch.cuda.stream = lambda stream: contextlib.nullcontext()
    for name in ("range_push", "range_pop"):
        setattr(torch.cuda.nvtx, name, lambda *args: None)
    torch.cuda.synchronize = torch.Tensor.record_stream = lambda *args: None
    for name in ("empty", "ones", "tensor", "zeros"):
        setattr(torch, name, partial(_on_cpu, getattr(torch, name)))
    plain_type = torch.Tensor.type  # Gradient clipping asserts the name of a CUDA type.
    torch.Tensor.type = lambda self, *args: plain_type(self, *args) if args else "torch.cuda.FloatTensor"

    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import moe_utils, token_dispatcher

    moe_utils.te_general_gemm = None  # 0.16 leaves it undefined without Transformer Engine.
    token_dispatcher.maybe_move_tensor_to_cpu = _to_host
    random.CudaRNGStatesTracker.fork = lambda *args: contextlib.nullcontext()
    random._get_cuda_rng_state = random._set_cuda_rng_state = lambda *args, **kwargs: None


def _to_host(tensor, as_numpy=False, record_stream=False):
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _on_cpu(factory, *args, **kwargs):
    return factory(*args, **(kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {})))


class Job:
    def __init__(self, pp=1, vpp=None, ep=1, expert_tp=1, length=16, layers=4, overlap=False, **settings):
        from megatron.core import parallel_state
        from megatron.core.distributed import (
            DistributedDataParallel,
            DistributedDataParallelConfig,
            finalize_model_grads,
        )
        from megatron.core.models.gpt import GPTModel
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
        from megatron.core.transformer import TransformerConfig
        from megatron.core.transformer.moe import moe_utils

        moe_utils.get_moe_layer_wise_logging_tracker().clear()  # It is sized for the first model.
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            1, pp, vpp, expert_model_parallel_size=ep, expert_tensor_parallel_size=expert_tp
        )
        config = TransformerConfig(
            num_layers=layers, hidden_size=32, num_attention_heads=2, moe_ffn_hidden_size=32,
            num_moe_experts=EXPERTS, moe_router_topk=2, moe_token_dispatcher_type="alltoall", moe_aux_loss_coeff=0.01,
            pipeline_model_parallel_size=pp, virtual_pipeline_model_parallel_size=vpp, expert_model_parallel_size=ep,
            expert_tensor_parallel_size=expert_tp, pipeline_dtype=torch.float32, use_cpu_initialization=True,
            add_bias_linear=False, hidden_dropout=0, attention_dropout=0, init_method_std=0.2,
            moe_router_enable_expert_bias=True, moe_router_bias_update_rate=0, moe_router_score_function="sigmoid",
            finalize_model_grads_func=finalize_model_grads, **settings,
        )  # fmt: skip
        config.overlap_moe_expert_parallel_comm = overlap  # Set afterwards, since its check asks for bf16.
        torch.manual_seed(0)
        self.length, self.chunks = length, []
        for stage in range(vpp) if vpp else [None]:
            ends = {"ignore_virtual": False, "vp_stage": stage}
            model = GPTModel(
                config, get_gpt_layer_local_spec(num_experts=EXPERTS), VOCAB, length, vp_stage=stage,
                pre_process=parallel_state.is_pipeline_first_stage(**ends),
                post_process=parallel_state.is_pipeline_last_stage(**ends),
            )  # fmt: skip
            self.chunks.append(DistributedDataParallel(config, DistributedDataParallelConfig(), model))
        self.optimizer = get_megatron_optimizer(OptimizerConfig(optimizer="sgd", lr=0.01, clip_grad=0.1), self.chunks)
        self.routers = {
            layer.layer_number - 1: layer.mlp.router for chunk in self.chunks for layer in chunk.module.decoder.layers
        }
        self.experts = [layer.mlp.experts for chunk in self.chunks for layer in chunk.module.decoder.layers]
        self.data_rank = parallel_state.get_data_parallel_rank()

    def step(self, number, microbatches=2):
        """The step's losses, its gradient norm, and the routers' own counts on this rank."""
        from megatron.core.pipeline_parallel import get_forward_backward_func

        def batches():
            generator = torch.Generator().manual_seed(100 * number + self.data_rank)
            while True:
                yield torch.randint(VOCAB, (SEQUENCES, self.length + 1), generator=generator)

        def forward(data, model, return_schedule_plan=False):
            tokens = next(data)
            positions = torch.arange(self.length).expand(SEQUENCES, -1)
            causal = torch.ones(1, 1, self.length, self.length, dtype=torch.bool).triu(1)
            call = model.build_schedule_plan if return_schedule_plan else model
            output = call(tokens[:, :-1], positions, causal, labels=tokens[:, 1:].contiguous())
            return output, lambda losses: (losses.mean(), losses.mean().item())

        counts = {}
        finalize = self.chunks[0].config.finalize_model_grads_func

        def keep_counts(*args, **kwargs):  # Finalizing sums and clears them.
            counts.update({layer: router.local_tokens_per_expert.tolist() for layer, router in self.routers.items()})
            finalize(*args, **kwargs)

        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        with mock.patch.object(self.chunks[0].config, "finalize_model_grads_func", keep_counts):
            losses = get_forward_backward_func()(
                forward_step_func=forward, data_iterator=[batches() for _ in self.chunks], model=self.chunks,
                num_microbatches=microbatches, seq_length=self.length, micro_batch_size=SEQUENCES, forward_only=False,
            )  # fmt: skip
        _, grad_norm, _ = self.optimizer.step()
        return {"losses": losses, "grad_norm": float(grad_norm), "counts": counts}

    def plant_hot_expert(self, layer):
        """Send every token of a layer to the last expert, and make all other choices random."""
        self.chunks[0].config.moe_router_force_load_balancing = True
        self.routers[layer].expert_bias[-1] = 10
