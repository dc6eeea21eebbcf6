"""A loop that is not the trainer, on two ranks that pretend to be two nodes whose clocks are an hour apart."""

import socket
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from moescope.instrumentation import Recorder

run = Path(sys.argv[1])
waiting = run.with_name("rank-0-waits")
rank = int(sys.argv[-1] == "second")
child = None if rank else subprocess.Popen([sys.executable, *sys.argv, "second"])
if rank:
    true_clock = time.monotonic_ns
    time.monotonic_ns = lambda: true_clock() + 3600 * 10**9
    socket.gethostname = lambda: "another"
    from moescope.instrumentation.clocks import HostClock

    HostClock.mark = staticmethod(time.monotonic_ns)
dist.init_process_group("gloo", f"file://{run}.store", rank=rank, world_size=2)
with Recorder(run, num_layers=1, num_experts=4, top_k=1, mesh={"ep": 2}, routing_tokens=0) as recorder:
    for step in range(1, 5):
        with recorder.step(), recorder.microbatch(0):
            recorder.route(0, torch.tensor([[0], [1 + rank]]))
            with recorder.stage("attention", 0, "f"):
                if rank == 1 and step == 4:  # It comes a second after rank 0 has begun to wait.
                    while not waiting.exists():
                        time.sleep(0.01)
                    time.sleep(1)
            with recorder.stage("dispatch", 0, "f") as span:
                span.until(work := dist.all_reduce(torch.ones(1), async_op=True))
            with span.waiting():
                if rank == 0 and step == 4:
                    waiting.touch()
                work.wait()
            if step == 1:
                time.sleep(0.3)  # Quick steps would leave the other rank too little time to hear of a trigger.
        if step == 1:
            if rank == 0:
                (run / "trigger-routing").touch()
            recorder.flush()
dist.destroy_process_group()
if child:
    sys.exit(child.wait())
