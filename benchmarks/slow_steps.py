"""How well `diagnose` names stalls, shifts and creep in simulated runs: python -m benchmarks.slow_steps

Each run has 200 to 5,000 steps, whose noise is drawn in blocks from one of four real jobs in ../shared. Half of the
runs get a fault that costs 3% to 50% of their time. It counts as named if `slow_steps` says what kind it is.
"""

import argparse
import os
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from moescope.analysis.diagnosis.diagnose import diagnose
from moescope.analysis.sources.source import Source
from moescope.instrumentation import schema

SHARED = Path(os.environ.get("MOESCOPE_SHARED", Path(__file__).parents[2] / "shared"))
REAL = ("jobs/slow_worker", "jobs/heavy_last_stage", "jobs/uneven_sequences", "captures/megatron_stdout.log")
WORDS = {"stalls": "now and then", "periodic": "with a period", "shift": "shifts at", "creep": "creeps up"}
BLOCK = 4


def real_noise(name: str) -> np.ndarray:
    """Each steady step's time over their median."""
    sql = "SELECT step_time_s FROM metrics WHERE step > 2 ORDER BY step"
    seconds = Source(SHARED / name).query("metrics", sql)[0].to_numpy()
    return seconds / np.median(seconds)


def resampled(noise: np.ndarray, steps: int, random: np.random.Generator) -> np.ndarray:
    """Blocks keep what neighbouring steps have in common."""
    starts = random.integers(len(noise), size=steps // BLOCK + 1)
    return noise.take(starts[:, None] + np.arange(BLOCK), mode="wrap").ravel()[:steps]


def fault(kind: str, steps: int, cost: float, random: np.random.Generator) -> np.ndarray:
    """What it adds to each step, where a healthy step takes 1."""
    rows, onset = np.arange(steps), int(random.uniform(0.1, 0.8) * steps)
    match kind:
        case "stalls":
            shape = (random.random(steps) < random.uniform(0.01, 0.15)) * random.lognormal(0, 0.4, steps)
            shape[random.integers(10, steps, 2)] = 1
        case "periodic":
            shape = rows % random.integers(2, min(steps // 6, 100)) == 0
        case "shift":
            shape = rows >= onset
        case _:
            shape = np.maximum(rows - random.choice([0, onset // 2]), 0)
    shape = shape * (rows >= 5)
    return shape / shape.mean() * cost / (1 - cost)


def write_run(run: Path, seconds: np.ndarray) -> Path:
    steps = np.arange(1, len(seconds) + 1, dtype=np.int32)
    metrics = pa.table({"step": steps, "step_time_s": seconds, "wall_s": seconds, "tokens_per_s": 4e6 / seconds})
    (run / "metrics").mkdir(parents=True)
    pq.write_table(metrics, run / "metrics" / schema.part_name(1, 0))
    schema.write_run(run, {"status": "finished", "segments": [{"first_step": 1, "mesh": {"dp": 8}}]})
    return run


def simulate(runs: int, seed: int) -> dict[str, list[tuple[bool, bool]]]:
    """By kind, whether each run had a finding, and whether that named the kind. Prints those that went wrong."""
    random, noises = np.random.default_rng(seed), {name: real_noise(name) for name in REAL}
    outcomes = defaultdict(list)
    for index in range(runs):
        kind = [*WORDS, *["healthy"] * len(WORDS)][index % (2 * len(WORDS))]
        job, steps = random.choice(REAL), int(200 * 25 ** random.random())
        cost = 0 if kind == "healthy" else 0.03 * (0.5 / 0.03) ** random.random()
        seconds = resampled(noises[job], steps, random) + (fault(kind, steps, cost, random) if cost else 0)
        seconds[0] += random.uniform(0, 30)  # Compilation.
        with tempfile.TemporaryDirectory() as folder:
            rows = diagnose(Source(write_run(Path(folder), seconds * random.uniform(0.5, 30)))).rows
        is_named = bool(rows) and WORDS.get(kind, "") in rows[0]["evidence"].split(". ")[0]
        outcomes[kind].append((bool(rows), is_named))
        if bool(rows) if kind == "healthy" else not is_named:
            said = rows[0]["evidence"].partition(" See: ")[0] if rows else "No finding."
            print(f"{kind}, {cost:.1%} of {steps} steps, noise of {job}: {said}")
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    outcomes = simulate(**vars(parser.parse_args()))
    healthy = outcomes.pop("healthy")
    outcomes["all faults"] = [outcome for of_kind in outcomes.values() for outcome in of_kind]
    for kind, of_kind in outcomes.items():
        found, named = np.sum(of_kind, axis=0)
        print(f"{kind:>10}: {found} of {len(of_kind)} found, {named} named ({named / len(of_kind):.1%}; target 95%)")
    print(f"   healthy: {sum(found for found, _ in healthy)} of {len(healthy)} raise a finding (target 2% at most)")


if __name__ == "__main__":
    main()
