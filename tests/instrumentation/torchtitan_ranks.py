"""python -m tests.instrumentation.torchtitan_ranks FOLDER, under torchrun: TorchTitan's own Trainer, at ep 2.

It trains twice, the second time from a checkpoint. What it logged goes to FOLDER/torchtitan-RANK.json.
"""

import json
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from moescope.instrumentation import attach
from tests.instrumentation.torchtitan_job import EXPERTS, VOCAB, patch_for_cpu

LENGTH, PADDING, MICROBATCHES = 32, 3, 2
HEAD_S = 0.02  # In each of the loss's four chunks.


def patch_trainer():
    """Beyond what its model needs on a CPU: no data library, no statistics of a GPU, and gloo's plain sums."""
    for name in ("grain", "grain.python", "renderers", "renderers.base", "renderers.configs"):
        sys.modules[name] = MagicMock()
    import torchtitan.tools.utils as utils

    utils.device_module, utils.get_local_device = MagicMock(), lambda: torch.device("cpu")
    utils.device_module.get_device_name.return_value = "a stand-in"
    utils.device_module.get_device_properties.return_value.total_memory = 2**30
    utils.device_module.memory_stats.return_value = {}
    patch_for_cpu(keeps_log=True)
    from torchtitan.components.tokenizer import HuggingFaceTokenizer
    from torchtitan.distributed import utils as distributed

    distributed.set_pg_timeouts = lambda **options: None  # It needs a newer PyTorch.
    HuggingFaceTokenizer.Config.build = lambda self, **paths: None
    FSDPModule.set_gradient_divide_factor = lambda module, factor: module.set_force_sum_reduction_for_comms(True)


def configuration(folder, steps):
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.components.data.loader import BaseDataLoader
    from torchtitan.components.data.types import TokenizedTrainingMicrobatch
    from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
    from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
    from torchtitan.components.validator import Validator
    from torchtitan.config import TrainingConfig
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.models.qwen3 import flavors
    from torchtitan.observability.metrics import MetricsProcessor
    from torchtitan.trainer import Trainer

    class Loader(BaseDataLoader):
        @dataclass(kw_only=True, slots=True)
        class Config(BaseDataLoader.Config):
            repeat: bool = True

        def __init__(self, config, **sizes):
            pass

        def __iter__(self):
            padding, count = torch.arange(LENGTH) >= LENGTH - PADDING, torch.tensor(LENGTH - PADDING)
            while True:
                tokens = torch.randint(VOCAB, (LENGTH + 1,)) // (1 + dist.get_rank())
                yield TokenizedTrainingMicrobatch(
                    input=tokens[:-1], labels=tokens[1:].masked_fill(padding, -100), positions=torch.arange(LENGTH),
                    padding_mask=padding, loss_token_counts=count, routing_token_counts=count[None],
                )  # fmt: skip

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    parallelism = ParallelismConfig(expert_parallel_degree=2, enable_sequence_parallel=False)
    model = flavors._debugmodel_moe("flex", seq_len=LENGTH, parallelism=parallelism)
    model.layers = flavors._build_qwen3_moe_layers(
        n_layers=2, dim=model.dim, n_heads=2, n_kv_heads=2, head_dim=16, moe_hidden_dim=32, num_experts=EXPERTS,
        top_k=2, attn_backend="flex", enable_sp=False, enable_ep=True,
        rope=flavors.CosSinRoPE.Config(dim=16, max_context_length=LENGTH, theta=1e4),
    )  # fmt: skip
    cross_entropy = CrossEntropyLoss.Config(global_vocab_size=model.vocab_size)
    return Trainer.Config(
        model=model, loss=ChunkedLossWrapper.Config(num_chunks=4, loss_fn=cross_entropy), parallelism=parallelism,
        metrics=MetricsProcessor.Config(log_freq=1), dataloader=Loader.Config(), dump_folder=str(folder),
        optim=Optim.Config(optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=1e-3)])),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=LENGTH, num_tokens_per_train_step=2 * MICROBATCHES * LENGTH,
            max_context_length=LENGTH, steps=steps, mixed_precision_param="float32", disable_cuda_graphs=True,
        ),
        checkpointer=CheckpointManager.Config(interval=2), activation_remat=None,
        validator=Validator.Config(freq=3, steps=1, dataloader=Loader.Config()),
    )  # fmt: skip


def main(folder):
    torch.set_num_threads(1)
    patch_trainer()
    from torchtitan.observability.metrics import MetricsProcessor

    seen = {"log": [], "ends": {}, "tokens": {}}
    log, log_validation = MetricsProcessor.log, MetricsProcessor.log_validation

    def witness(processor, step, loss, max_loss, grad_norm, **options):
        seen["log"].append({"step": step, "loss": loss, "grad_norm": grad_norm})
        seen["ends"][step], seen["tokens"][step] = time.time(), MICROBATCHES * (LENGTH - PADDING)
        log(processor, step, loss, max_loss, grad_norm, **options)

    def witness_validation(processor, loss, step, **options):
        seen["log"].append({"step": step, "eval_loss": loss})
        log_validation(processor, loss, step, **options)

    MetricsProcessor.log, MetricsProcessor.log_validation = witness, witness_validation
    for steps in (3, 4):
        trainer = configuration(folder / "output", steps).build()
        trainer.engine.model_parts[0].lm_head.register_forward_hook(lambda *_: time.sleep(HEAD_S))
        with attach(trainer.engine.model_parts, folder / "torchtitan"):
            trainer.train()
        if dist.get_rank() == 0:
            shutil.rmtree(folder / f"output/checkpoint/step-{steps}")
        dist.barrier()
    (folder / f"torchtitan-{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
