"""python -m tests.instrumentation.framework_ranks FRAMEWORK FOLDER CASES, under torchrun.

Trains each case twice, the second time attached, and writes what the framework itself saw to FOLDER/CASE-RANK.json.
"""

import importlib
import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from moescope.instrumentation import attach
from tests.instrumentation import megatron_training

SECONDS_PER_TOKEN = 0.004


def main(framework, folder, cases):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    module = importlib.import_module(f"tests.instrumentation.{framework}_job")
    module.patch_for_cpu()
    sys.modules["megatron.training.training"] = megatron_training
    for name, settings in cases.items():
        steps, hot_layer, seen = settings.pop("steps", 2), settings.pop("hot_layer", None), {}
        resumed_at = settings.pop("resumed_at", None)  # If so, it is trained by Megatron's own loop.
        for mode in ("plain", "attached") if hot_layer is None else ("attached",):
            job = module.Job(**settings)
            if hot_layer is not None:
                job.plant_hot_expert(hot_layer)
                for experts in job.experts:  # Tiny experts would take less time than a busy machine's noise.
                    experts.register_forward_pre_hook(lambda module, args: time.sleep(SECONDS_PER_TOKEN * len(args[0])))
            recorder = attach(job.chunks, folder / name) if mode == "attached" else None
            if resumed_at is None:
                seen[mode] = [job.step(number) for number in range(steps)]
            else:
                seen[mode] = megatron_training.train(job, resumed_at, steps)
            hooked = [module for chunk in job.chunks for module in chunk.modules() if module._forward_hooks]
            assert framework != "megatron" or not hooked  # It would refuse to make a CUDA graph of them.
        (folder / f"{name}-{dist.get_rank()}.json").write_text(json.dumps(seen))
        if name != list(cases)[-1]:  # The last is left to close at exit, after the process group is gone.
            recorder.close()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3]))
