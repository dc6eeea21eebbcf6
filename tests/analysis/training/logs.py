"""Logs and snapshots written by hand, in the forms that Megatron, TorchTitan and PyTorch's allocator give them."""

import pickle
from datetime import datetime, timedelta

OUT_OF_MEMORY = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 3 has a total capacity of 79.11 GiB "
    "of which 1.02 GiB is free. Of the allocated memory 60.00 GiB is allocated by PyTorch, and {} is reserved by "
    "PyTorch but unallocated."
)
TIMEOUT = (
    "[rank{0}]:[E321 02:07:08.408271257 ProcessGroupNCCL.cpp:607] [Rank 0] Watchdog caught collective operation "
    "timeout: WorkNCCL(SeqNum=1580, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000) ran for 600060 "
    "milliseconds before timing out."
)
GB = 10**9


class Printer:
    def __init__(self):
        self.lines, self.now = [], datetime(2025, 3, 1, 23, 50)

    def wait(self, seconds):
        self.now += timedelta(seconds=seconds)
        return self

    def say(self, *lines):
        self.lines += lines
        return self

    def write(self, file, prefix=""):
        file.parent.mkdir(exist_ok=True)
        file.write_text("".join(f"{prefix}{line}\n" for line in self.lines))
        return file


class Megatron(Printer):
    """16 ranks and 262,144 tokens a step. `stamps` is the precision of an iteration's own time, if it has one."""

    def __init__(self, every=1, stamps="microseconds", unit="ms"):
        super().__init__()
        self.every, self.stamps, self.unit = every, stamps, unit

    def mark(self, what):
        return self.say(f"[{what}] datetime: {self.now.isoformat(' ', self.stamps or 'seconds')} ")

    def launch(self, loaded=None, seconds=100):
        self.say(
            "using world size: 16, data-parallel size: 4, context-parallel size: 1, tensor-model-parallel size: 2, "
            "pipeline-model-parallel size: 2",
            "  seq_length ...................................... 4096",
            "  wandb_key ....................................... EXAMPLE_SECRET",
            "time to initialize megatron (seconds): 20.000",
        )
        self.wait(20).mark("after megatron is initialized").wait(seconds - 20)
        if loaded:
            self.say(f"  successfully loaded checkpoint from /ckpt [ t 1/2, p 1/2 ] at iteration {loaded}")
        self.step = loaded or 0
        return self.mark("before the start of training step")

    def train(self, steps, seconds=2.0, loss=3.0):
        for _ in range(steps // self.every):
            self.step += self.every
            self.wait(self.every * seconds)
            stamp = f" [{self.now.isoformat(' ', self.stamps)}]" if self.stamps else ""
            elapsed = f"(ms): {1e3 * seconds:.1f}" if self.unit == "ms" else f"(s): {seconds:.2f}"
            losses = "grad norm: nan" if loss is None else f"lm loss: {loss:.6E} | loss scale: 1.0 | grad norm: 0.500"
            self.say(
                f"{stamp} iteration {self.step:8d}/  100000 | consumed samples: {64 * self.step:12d} | elapsed time "
                f"per iteration {elapsed} | learning rate: 3.000000E-04 | global batch size:    64 | {losses} | "
                "number of skipped iterations:   0 | number of nan iterations:   0 |"
            )
        return self

    def save(self, seconds, timer=True):
        self.say(f"saving checkpoint at iteration {self.step:7d} to /ckpt in torch_dist format").wait(seconds)
        return self.say(f"    save-checkpoint ..................: (1.00, {1e3 * seconds:.2f})") if timer else self

    def evaluate(self, seconds):
        self.wait(seconds).say(f"    evaluate .......................: ({1e3 * seconds:.2f}, {1e3 * seconds:.2f})")
        return self.say(
            f" validation loss at iteration {self.step} | lm loss value: 3.250000E+00 | lm loss PPL: 25.8 | "
        )


TITAN_FORMS = {
    "2024": "{time} - root - INFO - \x1b[36mstep: {step:2}  \x1b[32mloss: {loss:7.4f}  \x1b[33mmemory: {gib:5.2f}GiB"
    "({pct:.2f}%)  \x1b[34mwps: {rate:,}  \x1b[35mmfu: 31.50%\x1b[39m",
    "2025": "[rank{rank}]:[titan] {time} - root - INFO - step: {step:2}  loss: {loss:7.4f}  grad_norm:  0.5000  "
    "memory: {gib:5.2f}GiB({pct:.2f}%)  tps: {rate:,}  tflops: 1,311.52  mfu: 31.50%",
}


class Titan(Printer):
    """Four ranks in two pipeline stages, of which only the last knows the loss. 65,536 tokens a step."""

    def __init__(self, form="2025", every=1):
        super().__init__()
        self.form, self.every = TITAN_FORMS[form], every

    @property
    def time(self):
        return self.now.isoformat(" ", "milliseconds").replace(".", ",")

    def info(self, message):
        return self.say(*(f"[rank{rank}]:[titan] {self.time} - root - INFO - {message}" for rank in range(4)))

    def launch(self, first_step=1):
        self.step = first_step - 1
        self.info("Starting job: Llama 3 debug training")
        self.info("Building 2-D device mesh with ['pp', 'dp_shard'], [2, 2]")
        self.info("CUDA capacity: NVIDIA H100 80GB HBM3 with 80.00GiB memory")
        return self.wait(30).info(f"Training starts at step {first_step}")

    def train(self, steps, seconds=2.0, gib=lambda step: 40):
        for _ in range(steps // self.every):
            self.step += self.every
            self.wait(self.every * seconds)
            figures = {"time": self.time, "step": self.step, "gib": gib(self.step), "pct": gib(self.step) / 0.8}
            for rank, loss in enumerate([-1, -1, 3, 3]):
                self.say(self.form.format(rank=rank, loss=loss, rate=round(16384 / seconds), **figures))
        return self


def frames(line):
    return [
        {"filename": "??", "line": 0, "name": "c10::cuda::CUDACachingAllocator::malloc"},
        {"filename": "/venv/site-packages/torch/nn/modules/linear.py", "line": 125, "name": "forward"},
        {"filename": "src/model.py", "line": line, "name": "forward"},
    ]


def write_snapshot(file, segments, events=(), device=0):
    """A segment is a list of blocks, each (GB, its line or None if free). An event is (action, GB, address, line)."""
    described, address = [], 0
    for blocks in segments:
        described.append({"device": device, "address": address, "total_size": GB * sum(size for size, _ in blocks)})
        described[-1]["blocks"] = []
        for size, line in blocks:
            block = {"address": address, "size": size * GB, "requested_size": size * GB, "state": "inactive"}
            described[-1]["blocks"].append(
                block | ({"state": "active_allocated", "frames": frames(line)} if line else {})
            )
            address += size * GB
    trace = [
        {"action": action, "size": size * GB, "frames": frames(line), "time_us": 1000 * index}
        | {"device_free" if action == "oom" else "addr": place * GB}
        for index, (action, size, place, line) in enumerate(events)
    ]
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(pickle.dumps({"segments": described, "device_traces": [[]] * device + [trace]}))
    return file
