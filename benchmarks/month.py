"""What a month at 1,024 ranks leaves on the disk: python -m benchmarks.month [--jobs N]

The real writer takes made-up rows of the right shapes, on a made-up clock, until it has sealed a part of each table.
Its parts and bytes are projected over the month. `summary` is then timed, cold, on a folder with that many parts: a
whole `metrics`, and links to the sealed part in place of each other table's.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa

from moescope.instrumentation import schema, writer
from moescope.instrumentation.background import link
from moescope.instrumentation.background.thread import READING_EVERY_S
from moescope.instrumentation.labels import LAYER_STAGES
from moescope.instrumentation.sampling import EARLY_STEPS_GPU
from moescope.instrumentation.tally import load_table

RANKS, STEP_S, STEPS = 1024, 5, 30 * 24 * 720
LAYERS, EXPERTS, TOP_K, MICROBATCHES, TOKENS = 48, 128, 8, 8, 4096  # Every rank runs every layer.
WRITERS = sum(link.writes_parts(rank, RANKS) for rank in range(RANKS))
TARGETS = {"files": 100_000, "summary_s": 5}
START_NS = 1_800_000_000 * 10**9
random = np.random.default_rng(0)


def counts(calls: int, tokens: int) -> np.ndarray:
    shares = np.exp(random.normal(0, 0.3, (calls, EXPERTS)))
    made = np.zeros((calls, 2, EXPERTS + 2), np.int64)
    made[:, 0, 0], made[:, 0, 1:-1] = tokens, shares * tokens * TOP_K / shares.sum(1, keepdims=True)
    return made


def metrics(steps: np.ndarray) -> pa.Table:
    noisy = [random.lognormal(0, 0.01, len(steps)) * scale for scale in (2, 0.01, 1, 3e-4, STEP_S, 6e6)]
    ends = START_NS / 1e9 + STEP_S * steps
    return schema.from_columns("metrics", [steps, *noisy, noisy[4], ends, *np.zeros((3, len(steps)))])


def rank_steps(step: int) -> pa.Table:
    def noisy(scale: float) -> np.ndarray:
        return random.lognormal(0, 0.05, RANKS) * scale

    ends = START_NS + step * STEP_S * 10**9 + noisy(1e7).astype(np.int64)
    seconds = map(noisy, (STEP_S, 0.01, 4, 0.5, 0.3, 0, 0, 0, 0.05, 0.001, 0.001))
    tokens = (np.full(RANKS, count) for count in (MICROBATCHES * TOKENS, 0))
    memory = (noisy(scale).astype(np.int64) >> 12 << 12 for scale in (3e10, 7e10, 1e10, 1e10))
    return schema.from_columns("rank_steps", [np.full(RANKS, step), np.arange(RANKS), ends, *seconds, *tokens, *memory])


def machine(step: int) -> pa.Table:
    clocks = [random.integers(1700, 1980, RANKS), np.full(RANKS, 1980), np.full(RANKS, 2619)]
    power = [random.normal(650, 20, RANKS), np.full(RANKS, 700.0), random.integers(55, 80, RANKS)]
    rest = [[None] * RANKS, *np.zeros((2, RANKS), int), random.random(RANKS), 100 * random.random(RANKS)]
    times = START_NS / 1e9 + step * STEP_S + random.random(RANKS)
    return schema.from_columns("machine", [np.full(RANKS, step), np.arange(RANKS), times, *clocks, *power, *rest])


def timing(step: int) -> pa.Table:
    rank, microbatch, phase, layer, stage = np.indices((RANKS // WRITERS, MICROBATCHES, 2, LAYERS, 5)).reshape(5, -1)
    durations = random.lognormal(13, 1, len(rank)).astype(np.int64)
    ends = START_NS + step * STEP_S * 10**9 + durations.reshape(RANKS // WRITERS, -1).cumsum(1).ravel()
    names = [pa.array(LAYER_STAGES).take(stage), pa.array(["f", "b"]).take(phase)]
    times = [ends - durations, ends, durations * (stage % 2)]
    return schema.from_columns("timing", [np.full(len(rank), step), microbatch, layer, rank, *names, *times])


def dispatch(step: int) -> pa.Table:
    rank, microbatch, layer = np.indices((RANKS // WRITERS, MICROBATCHES, LAYERS)).reshape(3, -1)
    return load_table("dispatch", counts(len(rank), TOKENS), step, microbatch, layer, rank // 8, rank)


def first_part(folder: Path, table: str, rows: Callable[[int], pa.Table], every_s: float) -> tuple[Path, int]:
    """The first part that the writer seals, an hour into a job, and how many calls' rows it holds."""
    now = [0.0]
    with mock.patch.object(writer, "time", mock.Mock(monotonic=lambda: now[0])):
        parts, step = writer.Writer(folder, 0, lambda: True, print), 0
        while len(schema.parts(folder, table)) < 2:
            step, now[0] = step + 1, 3600 + step * every_s
            parts.add(table, step, rows(step))
            parts.save()
    sealed, newest = schema.parts(folder, table)
    return sealed, schema.part_origin(newest)[0] - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=30, help="how often the run is started")
    jobs = parser.parse_args().jobs
    periodic = sum(step % schema.sample_interval(step, 100, RANKS) == 0 for step in range(100, STEPS, 100))
    samples, reading_s = periodic + jobs * EARLY_STEPS_GPU, READING_EVERY_S * RANKS / 256
    load = lambda step: load_table("load", counts(LAYERS, RANKS * MICROBATCHES * TOKENS), step, range(LAYERS))  # noqa: E731
    # What makes each table's rows, every how many seconds, how often in all, and on how many ranks.
    tables = {
        "metrics": (lambda step: metrics(np.array([step])), STEP_S, STEPS, 1),
        "load": (load, STEP_S, STEPS, 1),
        "rank_steps": (rank_steps, STEP_S, STEPS, 1),
        "machine": (machine, reading_s, STEPS * STEP_S / reading_s, 1),
        "timing": (timing, 100 * STEP_S, samples, WRITERS),
        "dispatch": (dispatch, 100 * STEP_S, samples, WRITERS),
    }
    print(f"{RANKS:,} ranks, {STEPS:,} steps of {STEP_S} s, {jobs} jobs, {samples} sampled steps. Made-up rows.")
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        # Each job may leave a part of `routing` on each writer, and the last two jobs four files on each rank.
        files, total_bytes = jobs * (WRITERS + 1) + 2 * 4 * RANKS, 0.0
        for table, (rows, every_s, calls, writers) in tables.items():
            part, held = first_part(Path(scratch, "sample"), table, rows, every_s)
            count, size = writers * (math.ceil(calls / held) + jobs), writers * calls / held * part.stat().st_size
            print(f"{table:12} {count:7,} parts {size / 1e9:7.2f} GB")
            files, total_bytes = files + count * (2 if table == "load" else 1), total_bytes + size
            (run / table).mkdir(parents=True)
            for index, steps in enumerate(np.array_split(np.arange(1, STEPS + 1), count)):
                path = run / table / schema.part_name(int(steps[0]), index % writers)
                writer.write_part(metrics(steps), path) if table == "metrics" else os.link(part, path)
        segment = {"first_step": 1, "last_step": None, "mesh": {"pp": 1, "dp": RANKS // 8, "cp": 1, "ep": 8}, "job": 1}
        job = {"job": 1, "first_step": 1, "last_step": STEPS, "ranks": RANKS, "status": "finished"}
        job |= {"started": START_NS / 1e9, "process_started": START_NS / 1e9, "ended": START_NS / 1e9 + STEPS * STEP_S}
        devices = [{"rank": rank, "node": rank // 8, "name": "synthetic"} for rank in range(RANKS)]
        about = {"status": "finished", "last_step": STEPS, "device": "synthetic", "devices": devices}
        schema.write_run(run, about | {"segments": [segment], "jobs": [job]})
        began, environment = time.perf_counter(), os.environ | {"MOESCOPE_CACHE": f"{scratch}/cache"}
        subprocess.run([sys.executable, "-m", "moescope.cli", "summary", run], check=True, env=environment)
        figures = {"files": files, "summary_s": time.perf_counter() - began}
    print(f"{files:,} files, {total_bytes / 1e9:.0f} GB; the first summary takes {figures['summary_s']:.1f} s")
    missed = [f"{name} is over {most:,}" for name, most in TARGETS.items() if figures[name] > most]
    print(f"FAIL: {', '.join(missed)}" if missed else "PASS")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
