"""python -m tests.instrumentation.guest_ranks FOLDER SEEDS, under torchrun: jobs whose recorder goes wrong on one rank.

Each job's losses go to FOLDER/rank-RANK.json.
"""

import json
import random
import sys
import threading
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate

from moescope.instrumentation import attach, schema
from moescope.instrumentation.background import thread as background
from tests.instrumentation.small import qwen, text

STEPS = 6
FAULTS = ("raises", "stalls", "ends", "disk")
PACKAGE = str(Path(schema.__file__).resolve().parent)
# The guards themselves, and what hands a call on to the program's own function.
UNGUARDED = {"guarded", "around", "wrapper", "__call__", "attempt", "note_fault", "note", "_put", "<lambda>"}


def train(fault=None, steps=STEPS, run=None):
    model = torch.nn.parallel.DistributedDataParallel(qwen())
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    with attach(model, run) if run else nullcontext() as recorder, model.join():
        for step in range(1, steps + 1):
            with fault(step, recorder) if run else nullcontext():
                tokens = text(2, 8, seed=10 * step + dist.get_rank())
                (loss := model(tokens, labels=tokens).loss).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                optimizer.zero_grad()
                losses.append(loss.item())
        HANG.set()
    return {"losses": losses}


def train_sharded(run):
    """Under FSDP2 no rank has the whole gradient. The first step clips it, and the second does not."""
    model, norms = qwen(), []
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with attach(model, run) as recorder:
        for clips in (True, False):
            tokens = text(2, 8, seed=dist.get_rank())
            model(tokens, labels=tokens).loss.backward()
            norms.append(torch.cat([one.grad.full_tensor().flatten() for one in model.parameters()]).norm().item())
            if clips:
                norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                recorder.metrics(mine=norm.redistribute(placements=[Replicate()]))
                recorder.metrics(partial=DTensor.from_local(torch.ones(()), norm.device_mesh, [Partial()]))
            optimizer.step()
            optimizer.zero_grad()
    return norms


# Whatever hangs does so until the job's last step is over, so a job that waited would never end.
HANG = threading.Event()


@contextmanager
def raising(chance):
    """Any function of the recorder that the training thread enters may raise."""

    def trace(frame, event, argument):
        code, caller = frame.f_code, frame.f_back.f_code
        is_inside = all(str(Path(one.co_filename).resolve()).startswith(PACKAGE) for one in (code, caller))
        is_guard = code.co_name in UNGUARDED or code.co_name.endswith("_modes") or caller.co_name == "__call__"
        if is_inside and not is_guard and chance.random() < 0.005:
            raise RuntimeError("planted")  # Python then removes this function, so it is one fault a step.

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def hanging(function):
    return lambda *args, **kwargs: (HANG.wait(), function(*args, **kwargs))[1]


def faulty(kind, seed):
    chance = random.Random(seed)
    rank, first = seed % 2, chance.randrange(1, STEPS)

    def fault(step, recorder):
        if dist.get_rank() != rank or step < first:
            return nullcontext()
        match kind:
            case "raises":
                return raising(chance)
            case "stalls" if step == first:
                recorder.background._put(HANG.wait)
            case "ends":
                recorder.close()
            case "disk":
                return mock.patch.object(schema, "whole_file", hanging(schema.whole_file))
        return nullcontext()

    return fault, {"rank": rank, "first": first}


def main(folder, seeds):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    background.TICK_S = 0.01
    rank, results = dist.get_rank(), {"plain": train()}
    for seed in range(seeds):
        for kind in FAULTS:
            HANG.clear()
            fault, about = faulty(kind, seed)
            results[f"{kind}-{seed}"] = train(fault, run=folder / f"{kind}-{seed}") | about
    for short in (0, 1):  # DDP's recipe for ranks that run out of data at different steps.
        steps = STEPS - 2 * (rank == short)
        results[f"uneven-{short}"] = train(lambda *_: nullcontext(), steps, folder / f"uneven-{short}")
    results["sharded"] = train_sharded(folder / "sharded")
    (folder / f"rank-{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
