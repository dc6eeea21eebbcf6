"""Hangs and crashes in real jobs, and the cost of a poll: python -m benchmarks.liveness trials|healthy|poll

trials   Jobs of two and four processes, each with one fault at a random rank, stage and step. A trial counts if
         `summary`, `watch --once` and `diagnose` all tell it, the last two with its rank and stage.
healthy  Jobs without a fault, half of them with a checkpoint that takes 25 s, polled from start to end.
poll     One poll of a made-up run of 1,024 ranks, while it trains and while it hangs.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from benchmarks.faulty_job import LAYERS, Jobs, Plan
from moescope.analysis.diagnosis.diagnose import diagnose
from moescope.analysis.live.status import run_status
from moescope.analysis.sources.source import Source
from moescope.analysis.watch.watcher import Watcher
from moescope.instrumentation import liveness, schema
from moescope.instrumentation.flight_recorder import Collectives, Group, Operation
from moescope.instrumentation.liveness import Beat, Position, Process
from moescope.instrumentation.writer import write_part

FAULTS = ("stop", "sleep", "skip", "kill", "out_of_memory")
COMMUNICATING = ("dispatch", "combine", "reduce_norm", "reduce_grads")
PATIENCE_S, TARGET_S = 120, 30


def start(jobs: Jobs, plan: Plan, starting: threading.Lock) -> list[int]:
    with starting:
        pids = jobs.start(plan)
    while not schema.is_run(Path(plan.run)):
        time.sleep(0.2)
    return pids


def trials(folder: Path, count: int, seed: int, at_once: int) -> None:
    generator, plans, starting = random.Random(seed), [], threading.Lock()
    for index in range(count):
        fault, ranks = FAULTS[index % len(FAULTS)], (2, 4)[index % 2]
        stage = generator.choice(COMMUNICATING if fault == "skip" else ("attention", "mlp", *COMMUNICATING))
        place = {
            "rank": generator.randrange(ranks),
            "step": generator.randint(3, 8),
            "layer": generator.randrange(LAYERS),
        }
        plans.append(
            Plan(str(folder / str(index)), ranks, fault, stage=stage, network_disk=index // 10 % 2 == 1, **place)
        )

    def trial(plan: Plan) -> tuple[bool, float]:
        pids, began = start(jobs, plan, starting), time.monotonic()
        while run_status(Path(plan.run)).healthy and time.monotonic() < began + PATIENCE_S:
            time.sleep(0.5)
        faulted = float(Path(f"{plan.run}.fault").read_text())
        shown_s = time.time() - faulted
        command = [sys.executable, "-m", "moescope.cli"]
        asked = [[*command, "summary", plan.run, "--format=json"], [*command, "watch", plan.run, "--once"]]
        summary, watch = [subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) for words in asked]
        status = json.loads(summary.communicate()[0])["rows"][0]["status"]
        alerts = [json.loads(line) for line in watch.communicate()[0].splitlines()]
        seconds = time.time() - faulted
        named = [
            (row["rank"], row["stage"]) for row in diagnose(Source(plan.run)).rows if row["cause"] in ("hang", "crash")
        ]
        jobs.end(pids)
        told = [(alert["rank"], alert["stage"]) for alert in alerts[:1]]
        right = named == told == [(plan.rank, plan.stage)] and status != "running" and watch.returncode == 1
        verdict = "right" if right else f"WRONG: diagnose {named}, watch {told}"
        print(
            f"{plan.fault:14} rank {plan.rank} of {plan.ranks}  {plan.stage:13} "
            f"{status:8} after {shown_s:4.1f} s, answered after {seconds:4.1f} s  {verdict}",
            flush=True,
        )
        return right, seconds

    with Jobs() as jobs, ThreadPoolExecutor(at_once) as pool:
        right, seconds = zip(*pool.map(trial, plans), strict=True)
    print(f"{sum(right)} of {count} named with their stage.")
    print(f"From the fault until both commands had answered: {max(seconds):.1f} s at most (target {TARGET_S} s).")


def healthy(folder: Path, count: int, at_once: int) -> None:
    starting = threading.Lock()

    def follow(index: int) -> bool:
        checkpoint = {"step": 20, "checkpoint_s": 25, "checkpoint_stage": index % 8 < 4} if index % 4 > 1 else {}
        plan = Plan(str(folder / str(index)), (2, 4)[index % 2], steps=40, step_s=0.4, **checkpoint)
        start(jobs, plan, starting)
        watcher, alerts, statuses = Watcher(Path(plan.run)), [], set()
        while not statuses - {"running"}:
            time.sleep(1)
            poll = watcher.poll()
            alerts += [event["evidence"] for event in poll.events if event["event"] == "alert"]
            statuses.add(poll.status)
        print(f"{plan.ranks} ranks, checkpoint of {plan.checkpoint_s:2.0f} s: {poll.status}", *alerts, flush=True)
        return not alerts and poll.status == "finished"

    with Jobs() as jobs, ThreadPoolExecutor(at_once) as pool:
        print(f"{sum(pool.map(follow, range(count)))} of {count} raised nothing.")


def write_steps(run: Path, steps: range, layers: int = 58, experts: int = 256) -> None:
    """Parts of DeepSeek-V3's size."""
    numbers, noise = np.array(steps), np.random.default_rng(steps.start)
    ones = np.ones(len(steps))
    metrics = [numbers, noise.normal(2, 0.01, len(steps)), ones, ones, ones, noise.normal(10, 0.1, len(steps)), ones]
    write_part(schema.from_columns("metrics", metrics), run / "metrics" / schema.part_name(steps.start, 0))
    step, layer, expert = (axis.ravel() for axis in np.meshgrid(numbers, range(layers), range(experts), indexing="ij"))
    load = [step, layer, expert, noise.poisson(4000, len(step)), np.full(len(step), 4000 * experts // 8)]
    write_part(schema.from_columns("load", load), run / "load" / schema.part_name(steps.start, 0))


def write_beats(run: Path, ranks: int, absent: int | None) -> None:
    """With a rank `absent` from its ep group's all-to-all, for which all other groups wait in an all-reduce."""
    for rank in range(ranks):
        beat = Beat(
            rank=rank, time=time.time(), interval_s=ranks / 512, process=Process("elsewhere", 1, 1), moved=time.time(),
            position=Position(step=300, in_step=True, state="in", stage="mlp"), stall_after_s=50, device_memory=0.8,
        )  # fmt: skip
        if absent is not None:
            first, is_near = rank // 64 * 64, rank // 64 == absent // 64
            groups = {
                "0": Group(ranges=((0, ranks, 1),), issued=8 if is_near else 9),
                f"ep{first}": Group(ranges=((first, first + 64, 1),), issued=19 if rank == absent else 20),
            }
            finished = [
                Operation(group=f"ep{first}", name="all_to_all", pending=False, seq=seq) for seq in range(4, 20)
            ]
            group, seq = (f"ep{first}", 20) if is_near else ("0", 9)
            pending = [] if rank == absent else [Operation(group=group, name="all_reduce", pending=True, seq=seq)]
            trail = [f"step=300 microbatch=3 layer={layer} stage=mlp phase=f" for layer in range(64)]
            beat = replace(
                beat, still_s=60, trail=trail, collectives=Collectives(groups=groups, operations=finished + pending)
            )
        liveness.rank_file(run, rank, ".json").write_text(json.dumps(asdict(beat)).ljust(4096))


def poll(run: Path, ranks: int) -> None:
    (run / liveness.FOLDER).mkdir()
    segment = {"first_step": 1, "mesh": {"pp": 16, "dp": ranks // 1024, "cp": 1, "ep": 64}}
    routing = {"num_layers": 58, "num_experts": 256, "top_k": 8}
    devices = [{"rank": rank, "node": rank // 8, "name": "H100", "memory_bytes": 85e9} for rank in range(ranks)]
    schema.write_run(run, {"status": "running", "segments": [segment], "routing": routing, "devices": devices})
    for first in range(1, 241, 48):
        write_steps(run, range(first, first + 48))
    watcher = Watcher(run)

    def timed(name: str, rounds: int, absent: int | None = None) -> None:
        seconds = []
        for index in range(rounds):
            write_steps(run, range(241, 260 + index))  # Each poll finds a part that has grown.
            write_beats(run, ranks, absent)
            began = time.perf_counter()
            alerts = watcher.poll().alerts
            seconds.append(time.perf_counter() - began)
            assert [alert.rank for alert in alerts] == ([] if absent is None else [absent]), alerts
        print(f"{name:28} {statistics.median(seconds):.3f} s (target 1 s at 1,024 ranks)")

    print(f"One poll of {ranks:,} ranks, on a local disk")
    timed("the first", 1)
    timed("while it trains", 5)
    timed("while it hangs", 5, absent=ranks // 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["trials", "healthy", "poll"])
    parser.add_argument("--jobs", type=int, default=20)
    parser.add_argument("--at-once", type=int, default=4, help="How many jobs run side by side.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=1024, help="For poll: a multiple of 1,024.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        match options.what:
            case "trials":
                trials(Path(folder), options.jobs, options.seed, options.at_once)
            case "healthy":
                healthy(Path(folder), options.jobs, options.at_once)
            case "poll":
                poll(Path(folder), options.ranks)


if __name__ == "__main__":
    main()
