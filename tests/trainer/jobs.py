"""Real training jobs for tests, in a fraction of a second each: all are forked from one server that has the imports."""

import multiprocessing
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from moescope.instrumentation import schema

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(
    ["moescope.cli.main", "moescope.trainer.launch", "torch._dynamo", "torch.distributed.fsdp"]
)

# Four layers are the fewest that DualPipeV cuts over two ranks. Wide initial weights make every gradient matter.
SMALL = (
    "model.num_layers=4 model.init_std=0.1 train.seq_len=32 train.global_batch=8 train.micro_batch=1 train.steps=3 "
    "model.scale_residual_init=false record.memory_step=0"
)


@dataclass
class Run:
    path: Path
    process: multiprocessing.Process

    @property
    def output(self):
        return Path(f"{self.path}.log").read_text()

    @property
    def info(self):
        return schema.read_run(self.path)

    def join(self, status=0, timeout=300):
        self.process.join(timeout)
        if self.process.is_alive():
            self.process.kill()
            pytest.fail(f"the job hangs\n{self.output}")
        assert status is None or self.process.exitcode == status, f"exit {self.process.exitcode}\n{self.output}"
        return self

    def wait_until(self, holds, timeout=120):
        deadline = time.monotonic() + timeout
        while not holds():
            if time.monotonic() > deadline:
                self.process.kill()
                pytest.fail(f"waited in vain\n{self.output}")
            time.sleep(0.05)

    def rows(self, table, *order):
        rows = [row for part in schema.parts(self.path, table) for row in pq.read_table(part).to_pylist()]
        return sorted(rows, key=lambda row: [row[column] for column in order or ("step",)])

    def metric(self, name):
        return [row[name] for row in self.rows("metrics")]

    def load(self):
        return self.rows("load", "step", "layer", "expert")

    def tensors(self, step=None, suffix=""):
        """The model's tensors in a checkpoint, or with a suffix such as ":exp_avg", that state of each parameter."""
        from moescope.trainer.checkpoint import CheckpointWeights
        from moescope.trainer.models.build import build_model

        weights = CheckpointWeights(self.path, step)
        model = build_model(weights.config.model)
        return {
            name: weights.get(name + suffix)
            for name in (dict(model.named_parameters()) if suffix else model.state_dict())
        }


def start(path, settings="", preset="tiny-qwen3", *, options=(), plant=None, base=SMALL, command="train"):
    """Start `moescope train`. `settings` are KEY=VALUE words, and `plant` a module's function that is called first."""
    words = [command, preset, "--out", path, *options, *(f"--set={word}" for word in f"{base} {settings}".split())]
    process = SERVER.Process(target=_main, args=([str(word) for word in words], f"{path}.log", plant))
    process.start()
    return Run(Path(path), process)


def train(path, settings="", preset="tiny-qwen3", *, status=0, **more):
    return start(path, settings, preset, **more).join(status)


def mesh(axes):
    """ "pp=2 ep=2" as settings."""
    return " ".join(f"parallel.{axis}" for axis in axes.split())


def batch_of(run, step):
    """The whole batch that a run on the built-in corpus takes in this step."""
    from moescope.trainer.data.corpus import open_corpus
    from moescope.trainer.data.loader import Loader

    settings = run.info["config"]["train"]
    loader = Loader(open_corpus("", 257), settings["seed"], settings["global_batch"], settings["seq_len"])
    return loader.batch(step, range(settings["global_batch"]))


def worst(tensors, reference):
    """The largest ‖t − ref‖ / ‖ref‖, with its tensor's name."""
    assert tensors.keys() == reference.keys()
    return max(
        (float((tensors[name] - ref).norm() / ref.norm().clamp(min=1e-30)), name) for name, ref in reference.items()
    )


def wrap(owner, name):
    """A decorator that replaces a function or a method by one that is given the original first."""
    original = getattr(owner, name)
    return lambda wrapper: setattr(owner, name, lambda *args, **named: wrapper(original, *args, **named))


def _main(words, log, plant):
    import torch

    from moescope.cli.main import main

    os.setpgid(0, 0)  # So that a test can signal the whole job, as a terminal does.
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    torch.set_num_threads(1)
    if plant is not None:
        plant()
    sys.argv = ["moescope", *words]
    main()
