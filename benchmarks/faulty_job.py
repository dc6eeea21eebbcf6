"""A light job with a Recorder, on real gloo processes, in which one rank can be made to fail.

`python -m benchmarks.faulty_job` imports torch once, and then forks a job for each line of JSON on its stdin, which
holds the fields of `Plan`. It answers with a line that lists the ranks' process ids.
"""

import json
import os
import signal
import subprocess
import sys
import time
import traceback
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Self

LAYERS, EXPERTS = 2, 4


@dataclass(frozen=True)
class Plan:
    run: str
    ranks: int = 2
    fault: str = "none"  # stop, sleep, skip, kill, out_of_memory, raise, hold_gil, leave, slow, or none.
    rank: int = 1
    step: int = 4
    layer: int = 1
    stage: str = "mlp"
    steps: int = 10_000
    step_s: float = 0.05
    checkpoint_s: float = 0  # How long rank 0 takes over the checkpoint after `step`.
    checkpoint_stage: bool = True  # Whether the loop marks it as one.
    stall_after_s: float = 15
    timeout_s: float = 300
    network_disk: bool = False  # Behave as on a network file system.


def train(plan: Plan, rank: int) -> None:
    import torch
    import torch.distributed as dist

    from moescope.instrumentation import Recorder, liveness

    if plan.network_disk:
        liveness.on_local_disk = lambda path: False
    timeout = timedelta(seconds=plan.timeout_s)
    dist.init_process_group("gloo", f"file://{plan.run}.store", timeout, plan.ranks, rank)
    pairs = [dist.new_group([first, first + 1], timeout, group_desc="ep") for first in range(0, plan.ranks, 2)]
    sizes = {"num_layers": LAYERS, "num_experts": EXPERTS, "top_k": 1, "mesh": {"dp": plan.ranks // 2, "ep": 2}}
    recorder = Recorder(plan.run, **sizes, routing_tokens=0, stall_after_s=plan.stall_after_s)

    def run_stage(step: int, layer: int | None, stage: str) -> None:
        with recorder.stage(stage, layer, "f"):
            here = (rank, stage) == (plan.rank, plan.stage) and layer in (plan.layer, None)
            if here and plan.fault == "slow" and step >= plan.step:
                time.sleep(3 * plan.step_s)
            elif here and step == plan.step and plan.fault != "none":
                Path(f"{plan.run}.fault").write_text(str(time.time()))
                if plan.fault == "skip":
                    return
                strike(plan.fault)
            if stage == "attention":
                time.sleep(plan.step_s / LAYERS)
                recorder.route(layer, torch.arange(64)[:, None] % EXPERTS)
            elif stage in ("dispatch", "combine"):
                dist.all_to_all_single(torch.empty(8), torch.ones(8), group=pairs[rank // 2])
            elif stage.startswith("reduce"):
                dist.all_reduce(torch.ones(100 if stage == "reduce_grads" else 1))

    with recorder:
        for step in range(1, plan.steps + 1):
            if (plan.fault, rank, step) == ("leave", plan.rank, plan.step):
                recorder.close()
                time.sleep(3600)
            with recorder.step():
                for layer in range(LAYERS):
                    for stage in ("attention", "dispatch", "mlp", "combine"):
                        run_stage(step, layer, stage)
                run_stage(step, None, "reduce_norm")
                run_stage(step, None, "reduce_grads")
                recorder.metrics(loss=2 + 1 / step)
            if step == plan.step and plan.checkpoint_s:
                with recorder.stage("checkpoint") if plan.checkpoint_stage else nullcontext():
                    time.sleep(0 if rank else plan.checkpoint_s)
                    dist.barrier()


def strike(fault: str) -> None:
    import ctypes

    import torch

    match fault:
        case "stop":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "sleep":
            time.sleep(3600)
        case "hold_gil":
            ctypes.PyDLL(None).sleep(3600)
        case "out_of_memory":
            torch.empty(1 << 60, dtype=torch.uint8)
        case "raise":
            raise KeyError("planted")


def serve() -> None:
    import pyarrow as pa
    import torch

    from moescope.instrumentation import Recorder  # noqa: F401

    pa.array([1.0])  # Its first use imports more.
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for line in sys.stdin:
        plan, pids = Plan(**json.loads(line)), []
        for rank in range(plan.ranks):
            if (pid := os.fork()) == 0:
                os.dup2(os.open(f"{plan.run}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
                try:
                    train(plan, rank)
                except BaseException:
                    traceback.print_exc()
                os._exit(0)
            pids.append(pid)
        print(json.dumps(pids), flush=True)
    if os.getpgid(0) == os.getpid():  # Whoever started this is gone, and a rank that hangs would stay for good.
        os.killpg(0, signal.SIGKILL)


class Jobs:
    """Starts jobs, and ends every rank of them on leaving. None is reaped before, so no id can be reused."""

    def __enter__(self) -> Self:
        self._server = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.faulty_job"],
            cwd=Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        return self

    def start(self, plan: Plan) -> list[int]:
        assert self._server.stdin and self._server.stdout
        print(json.dumps(asdict(plan)), file=self._server.stdin, flush=True)
        return json.loads(self._server.stdout.readline())

    def end(self, pids: list[int]) -> None:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)

    def __exit__(self, *error: object) -> None:
        os.killpg(self._server.pid, signal.SIGKILL)
        self._server.communicate()


if __name__ == "__main__":
    serve()
