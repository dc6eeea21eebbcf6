"""python -m tests.analysis.training.torchtitan_loop FOLDER [FAILING_STEP], under torchrun.

TorchTitan's own `main`, Trainer, checkpointer and logger on gloo ranks. Only the data, the device's statistics and what
`patch_for_cpu` lists are ours. Each step's true figures are appended to FOLDER/truth.jsonl.
"""

import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

STEPS, SAVE_EVERY, LENGTH, SAVE_S = 12, 4, 32, 0.5
for name in ("grain", "grain.python", "renderers", "renderers.base", "renderers.configs"):  # For data, which is ours.
    sys.modules[name] = MagicMock()


def main(folder, failing_step):
    import torchtitan.tools.utils as utils

    torch.set_num_threads(1)
    utils.device_module = MagicMock()
    utils.device_module.get_device_name.return_value = "a stand-in"
    utils.device_module.get_device_properties.return_value.total_memory = 2**30
    utils.device_module.memory_stats.return_value = {"reserved_bytes.all.peak": 2**28}
    utils.device_module.device_count.return_value = 2
    utils.device_type = "cpu"
    import torch.distributed.pipelining as pipelining

    from tests.instrumentation.torchtitan_job import patch_for_cpu

    for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
        setattr(pipelining, name, getattr(pipelining, name, None))
    from torchtitan.observability.metrics import MetricsProcessor

    log = MetricsProcessor.log
    patch_for_cpu()

    def logging(self, step, loss, max_loss, grad_norm, **options):
        if step == failing_step and dist.get_rank() == 1:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        if step == failing_step:
            dist.barrier()
        log(self, step, loss, max_loss, grad_norm, **options)
        if dist.get_rank() == 0:
            with open(folder / "truth.jsonl", "a") as file:
                print(json.dumps({"step": step, "loss": loss, "grad_norm": grad_norm, "time": time.time()}), file=file)

    MetricsProcessor.log = logging
    from torchtitan import train
    from torchtitan.distributed import utils as distributed

    distributed.set_pg_timeouts = lambda **options: None  # It needs a newer PyTorch.
    # gloo cannot scale as it sums.
    FSDPModule.set_gradient_divide_factor = lambda module, factor: module.set_force_sum_reduction_for_comms(True)
    utils.get_local_device = lambda: torch.device("cpu")

    train.ConfigLoader = lambda: SimpleNamespace(load=lambda: configuration(folder))
    train.main()


def configuration(folder):
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.components.data.loader import BaseDataLoader
    from torchtitan.components.data.types import TokenizedTrainingMicrobatch
    from torchtitan.components.loss import CrossEntropyLoss
    from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
    from torchtitan.components.tokenizer import HuggingFaceTokenizer
    from torchtitan.config import TrainingConfig
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.models.qwen3 import flavors
    from torchtitan.observability.metrics import MetricsProcessor
    from torchtitan.trainer import Trainer

    class Loader(BaseDataLoader):
        @dataclass(kw_only=True, slots=True)
        class Config(BaseDataLoader.Config):
            pass

        def __init__(self, config, **sizes):
            pass

        def __iter__(self):
            while True:
                tokens, count = torch.randint(64, (LENGTH + 1,)), torch.tensor(LENGTH)
                yield TokenizedTrainingMicrobatch(
                    input=tokens[:-1], labels=tokens[1:], positions=torch.arange(LENGTH),
                    padding_mask=torch.zeros(LENGTH, dtype=torch.bool), loss_token_counts=count,
                    routing_token_counts=count[None],
                )  # fmt: skip

        def state_dict(self):
            time.sleep(SAVE_S)
            return {}

        def load_state_dict(self, state):
            pass

    HuggingFaceTokenizer.Config.build = lambda self, **paths: None
    parallelism = ParallelismConfig(enable_sequence_parallel=False)
    model = flavors._debugmodel_moe("flex", seq_len=LENGTH, parallelism=parallelism)
    model.layers = flavors._build_qwen3_moe_layers(
        n_layers=1, dim=model.dim, n_heads=2, n_kv_heads=2, head_dim=16, moe_hidden_dim=32, num_experts=8, top_k=2,
        attn_backend="flex", enable_sp=False, enable_ep=False,
        rope=flavors.CosSinRoPE.Config(dim=16, max_context_length=LENGTH, theta=1e4),
    )  # fmt: skip
    return Trainer.Config(
        model=model,
        loss=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
        metrics=MetricsProcessor.Config(log_freq=2),
        dataloader=Loader.Config(),
        optim=Optim.Config(optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=1e-3)])),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=LENGTH, max_context_length=LENGTH, steps=STEPS,
            mixed_precision_param="float32",
        ),
        parallelism=parallelism,
        checkpointer=CheckpointManager.Config(interval=SAVE_EVERY),
        activation_remat=None,
        dump_folder=str(folder),
    )  # fmt: skip


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else None)
