"""Score `diagnose` on real two-process runs, some healthy and some with one planted fault.

python -m benchmarks.diagnose [--seeds 200-223] [--folder DIR] [--seconds S]

Each seed gives a mesh and a model, one healthy run, and two runs with a fault of random size and place. Runs that are
already in the folder are not trained again. Seeds under 200 served to set the thresholds, and are not for scoring.

A run's first steps are diagnosed. A shared machine drifts from run to run by as much as a small fault costs, so the
slow-down is measured in the steps after those, with the fault switched on in every second one.
"""

import argparse
import random
import shutil
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from benchmarks.faults import CAUSES, SMALL, Fault, train
from moescope.analysis.diagnosis.diagnose import diagnose
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.steps import step_times

STEPS, PAIRS = 9, 10
UNPRICED = ("loss_spike", "collapsing_router")  # These harm the model, not the step.
# Each kind stands three times in twelve seeds, on the meshes where it can happen.
PLAN = (
    ("ep", "skewed_router", "slow_rank"), ("pp", "few_microbatches", "stalled_loader"),
    ("ep", "slow_link", "collapsing_router"), ("dp", "collector_pauses", "slow_rank"),
    ("ep", "skewed_router", "stalled_loader"), ("pp", "few_microbatches", "slow_link"),
    ("dp", "loss_spike", "stalled_loader"), ("ep", "slow_link", "collector_pauses"),
    ("pp", "slow_rank", "loss_spike"), ("ep", "skewed_router", "loss_spike"),
    ("pp", "few_microbatches", "collector_pauses"), ("dp", "collapsing_router", "collapsing_router"),
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Case:
    name: str
    axis: str
    settings: tuple[str, ...]
    fault: Fault | None = None
    work: float = 1  # Its tokens a step, against the healthy run's.


def cases(seed: int) -> list[Case]:
    """The healthy run, then those with faults."""
    draw = random.Random(seed)
    axis, *kinds = PLAN[seed % len(PLAN)]
    # A pipeline has the eight microbatches that are customary for two stages. The job ends before its checkpoint.
    settings = (*SMALL, f"train.seed={seed}", "train.steps=100", f"parallel.{axis}=2")
    settings += ("train.micro_batch=1", "train.global_batch=8") if axis == "pp" else ("model.num_layers=3",)
    settings += (f"parallel.schedule={draw.choice(['1f1b', 'dualpipev']) if axis != 'dp' else '1f1b'}",)
    found = [Case(f"{seed}-healthy", axis, settings)]
    for index, kind in enumerate(kinds):
        rank, layer, name = draw.randrange(2), draw.randrange(3), f"{seed}-{index}-{kind}"
        held = layer if axis != "pp" else _layer_of(rank, settings[-1], draw)
        match kind:
            case "skewed_router":
                fault = Fault(kind, round(draw.uniform(0.7, 1), 2), rank, layer)
            case "slow_rank" if draw.random() < 0.4:
                fault = Fault(kind, round(draw.uniform(1, 3), 2), rank, held)
            case "slow_rank":
                fault = Fault(kind, round(draw.uniform(0.25, 1.2), 2), rank)
            case "slow_link":
                fault = Fault(
                    kind, round(draw.uniform(*(8, 20) if axis == "ep" else (20, 50))), draw.choice([None, rank])
                )
            case "stalled_loader":
                fault = Fault(kind, round(draw.uniform(40, 200)), draw.choice([None, rank, rank]))
            case "collector_pauses":
                fault = Fault(kind, round(draw.uniform(0.7, 2), 1), rank, held)
            case "collapsing_router":
                fault = Fault(kind, draw.randint(1, 3), rank, layer, step=draw.randint(2, 5))
            case "loss_spike":
                fault = Fault(kind, round(draw.uniform(12, 40)), step=draw.randint(4, 8))
            case _:
                microbatches = draw.choice([1, 2, 3])
                few = (*settings, f"train.global_batch={microbatches}")
                found.append(Case(name, axis, few, Fault(kind, microbatches), microbatches / 8))
                continue
        found.append(Case(name, axis, settings, fault if kind in UNPRICED else replace(fault, blinks_after=STEPS)))
    return found


def _layer_of(rank: int, schedule: str, draw: random.Random) -> int:
    return draw.choice([[0, 1], [2, 3]][rank] if schedule.endswith("1f1b") else [[0, 3], [1, 2]][rank])


def is_right(case: Case, fault: Fault, row: dict) -> bool:
    """The cause, with the rank and the layer where the fault has them, and none where it has none."""
    rank, layer = fault.rank, fault.layer
    if fault.kind == "collapsing_router" and case.axis != "ep":
        rank = None  # Every rank holds the experts that it collapses onto.
    if fault.kind == "slow_link" and row["rank"] is None:
        rank = None  # A link has two ends.
    if fault.kind == "slow_link" and case.axis == "pp":
        return row["cause"] == fault.cause
    return (row["cause"], row["rank"], row["layer"]) == (fault.cause, rank, layer)


def step_ms(run: Path) -> float:
    return median(row["time_ms"] for row in step_times(Source(run)).rows if row["steady"])


def slowed_ms(run: Path) -> float:
    times = [row["time_ms"] for row in step_times(Source(run)).rows if row["step"] > STEPS]
    return median(struck - spared for struck, spared in zip(times[::2], times[1::2], strict=True))


def record(folder: Path, seeds: range, seconds: float) -> bool:
    """Train what is missing, a seed's runs back to back. Returns whether all are there."""
    began = time.monotonic()
    for seed in seeds:
        if not (done := folder / f"{seed}.done").exists():
            if time.monotonic() - began > seconds:
                return False
            for case in cases(seed):
                shutil.rmtree(folder / case.name, ignore_errors=True)
                until = STEPS + (2 * PAIRS if case.fault and case.fault.blinks_after else 0)
                train(folder / case.name, case.settings, case.fault, options=[f"--until={until}"])
            done.touch()
    return True


def score(folder: Path, seeds: list[int]) -> bool:
    right: dict[str, list[bool]] = {kind: [] for kind in CAUSES}
    ratios: dict[str, list[float]] = {kind: [] for kind in CAUSES}
    alarms = extras = 0
    for seed in seeds:
        healthy, *faulty = cases(seed)
        usual = step_ms(folder / healthy.name)
        for case in (healthy, *faulty):
            rows, fault = diagnose(Source(run := folder / case.name), Selection(step=f"1-{STEPS}")).rows, case.fault
            found = (
                ", ".join(f"{r['cause']} {r['cost_ms'] or 0:.0f} ms r{r['rank']} l{r['layer']}" for r in rows) or "-"
            )
            if fault is None:
                alarms += bool(rows)
                print(f"{'ALARM' if rows else 'ok':5} {case.name:24} {case.axis} {usual:.0f} ms: {found}")
                continue
            right[fault.kind].append(bool(rows) and is_right(case, fault, rows[0]))
            extras += len(rows) > 1
            slower = slowed_ms(run) if fault.blinks_after else step_ms(run) - case.work * usual
            stated = next((row["cost_ms"] for row in rows if row["cause"] == fault.cause), None)
            if stated and fault.kind not in UNPRICED:
                ratios[fault.kind].append(stated / slower)
            planted = f"size {fault.size} r{fault.rank} l{fault.layer}, {slower:+.0f} ms"
            print(f"{'ok' if right[fault.kind][-1] else 'WRONG':5} {case.name:24} {case.axis} {planted}: {found}")
    print("\n| fault | first cause right | stated cost ÷ measured slow-down: median (range) |\n|---|---|---|")
    for kind, hits in right.items():
        ratio = ratios[kind]
        cost = f"{median(ratio):.2f} ({min(ratio):.2f} to {max(ratio):.2f})" if ratio else "-"
        print(f"| {kind} | {sum(hits)} of {len(hits)} | {cost} |")
    hits = [hit for of_kind in right.values() for hit in of_kind]
    print(f"\nFirst cause right: {sum(hits)} of {len(hits)}. {extras} of those runs have more than one finding.")
    print(f"Healthy runs with a finding: {alarms} of {len(seeds)}.")
    return sum(hits) >= 0.9 * len(hits) and alarms <= len(seeds) // 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", default="200-223")
    parser.add_argument("--folder", type=Path, help="where to keep the runs; by default a temporary one")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop training after this long")
    options = parser.parse_args()
    first, last = map(int, options.seeds.split("-"))
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        if not record(folder, range(first, last + 1), options.seconds):
            raise SystemExit("Out of time. Run it again with the same --folder to go on.")
        passed = score(folder, list(range(first, last + 1)))
    print("PASS" if passed else "FAIL")
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
