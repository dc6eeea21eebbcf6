"""Score `diagnose` on three real jobs, with slow ranks planted at random places, sizes, steps and stage names.

    python -m benchmarks.retimed [--jobs 300] [--first-seed 1000] [--shared ../shared]

The jobs' compute is kept as recorded, scaled where the fault strikes, and every wait is derived again by a replay that
shares no code with the product. Seeds under 1000 were in view when the cost model was written.
"""

import argparse
import json
import shutil
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from moescope.analysis.questions import Source, diagnose

JOBS = ("slow_worker", "uneven_sequences", "heavy_last_stage")
NAMES = {
    "layers": ("layers", "blocks", "transformer", "decoder_stack"),
    "pipeline": ("pipeline", "pp_wait", "idle", "handover"),
    "reduce_grads": ("reduce_grads", "finalize", "ddp"),
    "gather_params": ("gather_params", "unshard", "weights_in"),
    "optimizer": ("optimizer", "update", "adam"),
}
SIZES = (1.1, 1.3, 2, np.inf)  # The upper ends of the bands that are reported.
LINK_NS, COLLECTIVE_NS, GAP_NS = 400_000, 20_000_000, 50_000


@dataclass(frozen=True)
class Job:
    pp: int
    dp: int
    steps: list[int]
    passes: dict[tuple[int, int], list[tuple[int, str, int]]]  # By step and rank: microbatch, phase and nanoseconds.
    optimizer_ns: dict[tuple[int, int], int]


@dataclass(frozen=True)
class Fault:
    ranks: tuple[int, ...] = ()
    factor: float = 1.0
    steps: tuple[int, ...] = ()
    when: str = "always"
    slows_optimizer: bool = True


@cache
def read_job(folder: Path) -> Job:
    mesh = json.loads((folder / "run.json").read_text())["segments"][0]["mesh"]
    rows = pq.read_table(folder / "timing").sort_by("start_ns").to_pylist()
    # The one rank that its authors slowed is given its peers' pace.
    on_first_stage = [row for row in rows if row["stage"] == "layers" and row["rank"] < mesh["dp"]]
    totals = np.bincount([row["rank"] for row in on_first_stage], [_length(row) for row in on_first_stage])
    healed = totals[0] / np.median(totals[1:]) if folder.name == "slow_worker" else 1
    job = Job(mesh["pp"], mesh["dp"], sorted({row["step"] for row in rows}), {}, {})
    for row in rows:
        place, took_ns = (row["step"], row["rank"]), round(_length(row) / (healed if row["rank"] == 0 else 1))
        if row["stage"] == "layers":
            job.passes.setdefault(place, []).append((row["microbatch"], row["phase"], took_ns))
        elif row["stage"] == "optimizer":
            job.optimizer_ns[place] = took_ns
    return job


def _length(row: dict[str, Any]) -> int:
    return row["end_ns"] - row["start_ns"]


def draw_fault(job: Job, rng: np.random.Generator) -> Fault:
    first = int(rng.integers(job.pp)) * job.dp
    kind = rng.random()
    if kind < 0.45:
        ranks = [first + int(rng.integers(job.dp))]
    elif kind < 0.65:
        ranks = rng.choice(job.pp * job.dp, rng.integers(2, 4), replace=False).tolist()
    else:  # Neighbours in one stage, as on slow nodes. They may be most of it.
        count = int(rng.integers(1, max(job.dp * 7 // 8, 1) + 1))
        start = first + int(rng.integers(job.dp - count + 1))
        ranks = list(range(start, start + count))
    when, count = str(rng.choice(["always", "always", "from a step", "for a while", "on and off"])), len(job.steps)
    length = int(rng.integers(3, count - 2))
    start = count - length if when == "from a step" else int(rng.integers(count - length))
    steps = job.steps if when == "always" else job.steps[start : start + length]
    if when == "on and off":
        steps = sorted(rng.choice(job.steps, length, replace=False).tolist())
    factor = 1 + float(np.exp(rng.uniform(np.log(0.04), np.log(2))))
    return Fault(tuple(ranks), factor, tuple(steps), when, bool(rng.integers(2)))


def play_step(job: Job, fault: Fault, step: int, began: int, rows: list[tuple]) -> int:
    """Append the step's rows, and return its end."""
    ranks = range(job.pp * job.dp)
    factor = [fault.factor if rank in fault.ranks and step in fault.steps else 1 for rank in ranks]
    now = [began + COLLECTIVE_NS] * len(ranks)
    rows += [(step, None, rank // job.dp, rank, "gather_params", None, began, now[rank], 1) for rank in ranks]
    sent: dict[tuple[int, int, str], int] = {}
    waiting = {rank: list(reversed(job.passes[step, rank])) for rank in ranks}
    while any(waiting.values()):
        for rank, passes in waiting.items():
            while passes:
                microbatch, phase, took_ns = passes[-1]
                sender, layer = rank - job.dp if phase == "f" else rank + job.dp, rank // job.dp
                if sender in ranks:
                    if (made := sent.get((sender, microbatch, phase))) is None:
                        break
                    arrived = max(made, now[rank]) + LINK_NS
                    rows.append((step, microbatch, None, sender, "pipeline", phase, made, arrived, 0))
                    rows.append((step, microbatch, layer, rank, "pipeline", phase, now[rank], arrived, 1))
                    now[rank] = arrived
                start = now[rank] + GAP_NS
                sent[rank, microbatch, phase] = now[rank] = start + round(took_ns * factor[rank])
                rows.append((step, microbatch, layer, rank, "layers", phase, start, now[rank], 0))
                passes.pop()
    reduced = [max(now[stage * job.dp : (stage + 1) * job.dp]) + COLLECTIVE_NS for stage in range(job.pp)]
    closed, end = max(reduced) + LINK_NS, 0
    for rank in ranks:
        updated = closed + round(job.optimizer_ns[step, rank] * (factor[rank] if fault.slows_optimizer else 1))
        rows.append((step, None, rank // job.dp, rank, "reduce_grads", None, now[rank], reduced[rank // job.dp], 1))
        rows.append((step, None, None, rank, "pipeline", None, reduced[rank // job.dp], closed, 1))
        rows.append((step, None, None, rank, "optimizer", None, closed, updated, 0))
        end = max(end, updated)
    return end


def play(job: Job, fault: Fault) -> tuple[list[tuple], np.ndarray]:
    """The rows of `timing`, and each step's seconds."""
    rows: list[tuple] = []
    ends = [0]
    for step in job.steps:
        ends.append(play_step(job, fault, step, ends[-1], rows))
    return rows, np.diff(ends) / 1e9


def write_job(original: Path, fault: Fault, names: dict[str, str], folder: Path) -> float:
    """Returns the share of the step that the fault costs, in percent."""
    job = read_job(original)
    rows, seconds = play(job, fault)
    step, microbatch, layer, rank, stage, phase, start, end, blocks = zip(*rows, strict=True)
    columns = [step, microbatch, layer, rank, [names.get(name, name) for name in stage], phase, start, end]
    timing = pa.table([*columns, np.subtract(end, start) * blocks], pq.read_table(original / "timing").schema)
    for table in ("timing", "metrics"):
        (folder / table).mkdir(parents=True)
    shutil.copy(original / "run.json", folder)
    for rank in range(job.pp * job.dp):
        of_rank = timing.filter(timing["rank"].to_numpy() == rank)
        pq.write_table(of_rank, folder / "timing" / f"step{job.steps[0]:08d}-rank{rank:05d}.parquet")
    metrics = pq.read_table(original / "metrics").sort_by("step")
    metrics = metrics.set_column(metrics.column_names.index("step_time_s"), "step_time_s", [seconds])
    pq.write_table(metrics, folder / "metrics" / f"step{job.steps[0]:08d}-rank00000.parquet")
    return 100 * (1 - _healthy_s(original) / seconds.sum())


@cache
def _healthy_s(original: Path) -> float:
    return float(play(read_job(original), Fault())[1].sum())


def judge(jobs: Path, seed: int, folder: Path) -> dict[str, Any]:
    """A fault is named if nine in ten of its ranks are: by `slow_rank`, or by `uneven_stages` for a whole stage."""
    rng, original = np.random.default_rng(seed), jobs / JOBS[seed % len(JOBS)]
    fault = draw_fault(read_job(original), rng)
    names = {name: str(rng.choice(choices)) for name, choices in NAMES.items()}
    cost_pct = write_job(original, fault, names, folder)
    rows = diagnose(Source(folder)).rows
    slow = {row["rank"] for row in rows if row["cause"] == "slow_rank"}
    accused, dp = sorted(slow.difference(fault.ranks)), read_job(original).dp
    for first in (row["rank"] // dp * dp for row in rows if row["cause"] == "uneven_stages"):
        stage = set(range(first, first + dp))
        slow |= stage if stage <= set(fault.ranks) else set()
    is_named = len(slow.intersection(fault.ranks)) >= 0.9 * len(fault.ranks)
    return {
        "job": original.name,
        "fault": fault,
        "cost_pct": cost_pct,
        "named": is_named,
        "accused": accused,
        "rows": rows,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=300)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--shared", type=Path, default=Path("../shared"))
    options = parser.parse_args()
    planted, named, accusing = Counter[str](), Counter[str](), 0
    for seed in range(options.first_seed, options.first_seed + options.jobs):
        with tempfile.TemporaryDirectory() as folder:
            found = judge(options.shared / "jobs", seed, Path(folder))
        fault, is_costly = found["fault"], found["cost_pct"] > 5
        bands = [f"under {next(size for size in SIZES if fault.factor < size)}× slower"]
        bands += ["cost over 5%", f"cost over 5%, {fault.when}"] if is_costly else []
        planted.update(bands)
        named.update(bands if found["named"] else [])
        accusing += bool(found["accused"])
        if found["accused"] or (is_costly and not found["named"]):
            causes = Counter(row["cause"] for row in found["rows"])
            print(
                f"seed {seed}, {found['job']}: {fault}, {found['cost_pct']:.1f}%. Accused {found['accused']}. {causes}"
            )
    print("\n| faults | named |\n|---|--:|")
    for band in sorted(planted):
        print(f"| {band} | {named[band]} of {planted[band]} |")
    print(f"\nJobs in which a sound rank is named: {accusing} of {options.jobs}.")
    passed = not accusing and named["cost over 5%"] >= 0.95 * planted["cost over 5%"]
    print("PASS" if passed else "FAIL")
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
