"""python -m tests.instrumentation.transformers_ranks FOLDER, under torchrun: one batch, split in each way."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleavedZeroBubble
from transformers.distributed import DistributedConfig

from moescope.instrumentation import attach
from tests.instrumentation.families import build

TOKENS = torch.randint(2, 64, (4, 8), generator=torch.Generator().manual_seed(0))


def train(model, run, tokens, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0, foreach=False)
    with attach(model, run, **options):
        for _ in range(2):
            model.train()(tokens, labels=tokens).loss.backward()
            if run.name == "fsdp":
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9)
            optimizer.step()
            if run.name == "dp" and dist.get_rank() == 0:  # An evaluation that the other rank does not take.
                model.module.eval()(tokens)


class Stage(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, given):
        return self.model(**{"inputs_embeds" if given.is_floating_point() else "input_ids": given})[0]


class Skipped(torch.nn.Module):
    def forward(self, hidden, *args, **kwargs):
        return hidden


def stage_of(layers, index, count):
    model = build("qwen3_moe").model
    for layer in set(range(4)) - set(layers):
        model.layers[layer] = Skipped()
    model.norm = model.norm if 3 in layers else torch.nn.Identity()
    model.embed_tokens.requires_grad_(0 in layers)
    return PipelineStage(Stage(model), index, count, torch.device("cpu"))


def train_in_a_pipeline(run, rank):
    if run.name == "zero-bubble":
        stages = [stage_of([index], index, 4) for index in (rank, rank + 2)]
        schedule = ScheduleInterleavedZeroBubble(stages, 2, lambda output, _: output.sum())
    else:
        stages = [stage_of([2 * rank, 2 * rank + 1], rank, 2)]
        schedule = Schedule1F1B(stages[0], 2, lambda output, _: output.sum())
    parts = [stage.submod for stage in stages]
    optimizer = torch.optim.SGD([weight for part in parts for weight in part.parameters()], lr=0)
    with attach(parts, run, capture_step=2):  # The ranks meet for a capture, which a pipeline must not do in turn.
        for _ in range(2):
            schedule.step(TOKENS) if rank == 0 else schedule.step(target=TOKENS)
            optimizer.step()


def main(folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    build("qwen3_moe").save_pretrained(folder / "model")
    if rank == 0:
        train(build("qwen3_moe"), folder / "alone", TOKENS, alone=True)
    dist.barrier()
    train(torch.nn.parallel.DistributedDataParallel(build("qwen3_moe")), folder / "dp", TOKENS.chunk(2)[rank])
    train(fully_shard(build("qwen3_moe")), folder / "fsdp", TOKENS.chunk(2)[rank])
    for name in ("pp", "zero-bubble"):
        train_in_a_pipeline(folder / name, rank)
    for axis, sizes in {"ep": {"tp_size": 2, "ep_size": 2}, "tp": {"tp_size": 2}}.items():
        config = DistributedConfig(**sizes)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", distributed_config=config)
        train(model, folder / axis, TOKENS)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
