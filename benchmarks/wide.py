"""Score `diagnose` on simulated wide jobs with planted faults, each as a run and as a one-step capture.

With --by-size, each job is a run with one fault that may be faint, and the table says what is found by its true cost.
"""

import argparse
import json
import os
import statistics
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.simulator.capture import write_capture
from benchmarks.simulator.jobs import FAINT_KINDS, Fault, Job, draw_faint_job, draw_job
from benchmarks.simulator.run_folder import write_run
from benchmarks.simulator.timeline import Playback, true_costs
from moescope.analysis.questions import Source, diagnose

Row = dict[str, Any]
BANDS_PCT = {"under 2.5%": 2.5, "2.5 to 5%": 5, "5 to 10%": 10, "10 to 20%": 20, "over 20%": 100}


@dataclass
class Score:
    faults: Counter[str] = field(default_factory=Counter)
    named: Counter[str] = field(default_factory=Counter)
    cost_errors: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    healthy_jobs: int = 0
    false_alarms: int = 0  # Healthy jobs with any finding.
    accusing_jobs: int = 0  # Jobs in which a sound rank is called slow.
    extra_findings: int = 0  # In faulty jobs, causes that were not planted. A pipeline's bubble is real, and left out.

    def add(self, job: Job, rows: list[Row]) -> list[str]:
        """Returns what was wrong."""
        wrong = []
        planted: dict[str, float] = defaultdict(float)
        for fault, cost in true_costs(job).items():
            planted[fault.cause] += cost
            self.faults[fault.cause] += 1
            if is_named(fault, job, rows):
                self.named[fault.cause] += 1
            else:
                wrong.append(f"missed {fault.cause} (size {fault.size:.2f}, ranks {fault.ranks[:8]}), {cost:.1f} ms")
        for cause, cost in planted.items():
            if stated := [row["cost_ms"] or 0 for row in rows if row["cause"] == cause]:
                error = abs(sum(stated) - cost) / max(cost, 0.001)  # A fault that another hides costs nothing.
                self.cost_errors[cause].append(error)
                if error > 0.25:
                    wrong.append(f"{cause} priced at {sum(stated):.1f} ms, not {cost:.1f}")
        slow = {rank for fault in job.faults if fault.cause == "slow_rank" for rank in fault.ranks}
        if accused := sorted({row["rank"] for row in rows if row["cause"] == "slow_rank"} - slow):
            self.accusing_jobs += 1
            wrong.append(f"accused sound ranks {accused[:8]}")
        real = {*planted, "pipeline_bubble"} if job.faults and job.pp > 1 else set(planted)
        extra = {row["cause"]: row["cost_ms"] for row in rows if row["cause"] not in real}
        wrong += [f"raised {cause}, {cost or 0:.1f} ms" for cause, cost in extra.items()]
        if job.faults:
            self.extra_findings += len(extra)
        else:
            self.healthy_jobs += 1
            self.false_alarms += bool(rows)
        return wrong

    def summary(self) -> dict[str, Any]:
        errors = [error for of_cause in self.cost_errors.values() for error in of_cause]
        return {
            "faults": self.faults.total(),
            "named": self.named.total(),
            "median_cost_error_pct": _median_pct(errors),
            "healthy_jobs": self.healthy_jobs,
            "false_alarms": self.false_alarms,
            "accusing_jobs": self.accusing_jobs,
            "extra_findings": self.extra_findings,
            "by_cause": {
                cause: [self.named[cause], count, _median_pct(self.cost_errors[cause])]
                for cause, count in sorted(self.faults.items())
            },
        }


def is_named(fault: Fault, job: Job, rows: list[Row]) -> bool:
    """With its rank, where it has one. Of a slow node, every rank must be named."""
    ranks = [row["rank"] for row in rows if row["cause"] == fault.cause]
    if not fault.ranks:
        return bool(ranks)
    if fault.cause == "slow_rank":
        return set(fault.ranks) <= set(ranks)
    if fault.cause == "expert_imbalance":
        ranks = [rank % job.ep for rank in ranks if rank is not None]
    return any(rank in fault.ranks for rank in ranks)


def diagnose_job(job: Job, form: str, folder: Path) -> tuple[Job, list[Row]]:
    """The job as it was recorded, and its findings."""
    if form == "capture":
        job = replace(job, steps=1)
    write = write_capture if form == "capture" else write_run
    return job, diagnose(Source(write(Playback(job), folder / form))).rows


def _median_pct(errors: list[float]) -> float | None:
    return round(100 * statistics.median(errors), 1) if errors else None


def score_by_size(seeds: range) -> None:
    planted, named, score = Counter[tuple[str, str]](), Counter[tuple[str, str]](), Score()
    for kind, job in map(draw_faint_job, seeds):
        with tempfile.TemporaryDirectory() as folder:
            rows = diagnose_job(job, "run", Path(folder))[1]
        ((fault, cost_ms),) = true_costs(job).items()
        cost_pct = 100 * cost_ms / Playback(job).step_ms
        band = next(name for name, most_pct in BANDS_PCT.items() if cost_pct < most_pct)
        planted[kind, band] += 1
        named[kind, band] += is_named(fault, job, rows)
        if (wrong := score.add(job, rows)) and (rows or cost_pct > 5):
            print(f"{kind}, {job}, {cost_pct:.1f}%: {'; '.join(wrong)}", flush=True)
    print(f"\n| named, by cost | {' | '.join(BANDS_PCT)} |\n|---|{'--:|' * len(BANDS_PCT)}")
    for kind in FAINT_KINDS:
        print(f"| {kind} | {' | '.join(f'{named[kind, band]} of {planted[kind, band]}' for band in BANDS_PCT)} |")
    print(f"\nJobs that call a sound rank slow: {score.accusing_jobs}. Causes not planted: {score.extra_findings}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--most-ranks", type=int, default=1024, help="skip wider jobs")
    parser.add_argument("--form", choices=["run", "capture"], action="append", help="by default both")
    parser.add_argument("--by-size", action="store_true")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.jobs)
    if options.by_size:
        score_by_size(seeds)
        return
    scores = {form: Score() for form in options.form or ("run", "capture")}
    for job in (job for job in map(draw_job, seeds) if job.ranks <= options.most_ranks):
        for form, score in scores.items():
            with tempfile.TemporaryDirectory() as folder:
                os.environ["MOESCOPE_CACHE"] = f"{folder}/cache"
                if wrong := score.add(*diagnose_job(job, form, Path(folder))):
                    causes = ", ".join(fault.cause for fault in job.faults) or "healthy"
                    print(f"{form}, {job} ({causes}): {'; '.join(wrong)}", flush=True)
    print(json.dumps({form: score.summary() for form, score in scores.items()}))


if __name__ == "__main__":
    main()
