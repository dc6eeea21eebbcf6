"""The loop at a released model's widths: train, record, capture, and then score the answers against what was measured.

The captures and their measured times are kept beside the report, so a machine without DuckDB can leave the scoring to
another.
"""

import gzip
import json
import shutil
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.gpu_check.runner import ROOT, Row, Runner, read_table, rows_of, set_options

CONFIG = ROOT / "benchmarks" / "configs" / "planted-faults.toml"
DRY_RUN = (
    "model.num_layers=1 model.vocab_size=264 model.hidden_size=32 model.num_heads=1 model.num_kv_heads=1 "
    "model.head_dim=16 model.num_experts=4 model.top_k=2 model.expert_width=16 train.seq_len=16 train.global_batch=2 "
    "train.micro_batch=1"
)
HEALTHY = "healthy"
MEASURED = "measured.json"
MEMORY_TOLERANCE, TIME_TOLERANCE = 0.15, 0.25


def train_and_capture(runner: Runner) -> Iterator[Row]:
    run, settings = runner.new_run(), "" if runner.gpus else DRY_RUN
    phases = runner.probe("faults", run, *settings.split())
    for phase in phases:
        phase["capture"] = Path(shutil.copy(phase["capture"], runner.out / f"{phase['phase']}.json.gz")).name
    (runner.out / MEASURED).write_text(json.dumps({"on_gpu": runner.gpus > 0, "phases": phases}, indent=2))
    for phase in phases:
        events = json.loads(gzip.decompress((runner.out / phase["capture"]).read_bytes()))["traceEvents"]
        kinds = Counter(event.get("cat") for event in events)
        yield {
            "check": f"capture: {phase['phase']}",
            "passed": kinds["kernel"] > 0 and kinds["user_annotation"] > 0,
            "detail": f"{kinds['kernel']:,} kernels, {kinds['user_annotation']:,} ranges",
        }
    timing = read_table(run, "timing")
    ordered = all(row["end_ns"] >= row["start_ns"] for row in timing)
    yield {"check": "timing by CUDA events", "passed": bool(timing) and ordered, "detail": f"{len(timing):,} stages"}

    measured_gb = max(row["peak_bytes"] for row in read_table(run, "memory")) / 1e9
    predicted_gb = runner.ask("estimate", CONFIG, *set_options(settings))[0]["peak_gb"]
    yield {
        "check": "estimate against the allocator",
        "passed": abs(predicted_gb / measured_gb - 1) <= MEMORY_TOLERANCE if runner.gpus else None,
        "detail": f"{predicted_gb:.3g} GB predicted, {measured_gb:.3g} GB measured",
    }


def score(runner: Runner) -> Iterator[Row]:
    """A fault's measured cost is its captured step less the healthy one, since the profiler slows both."""
    kept = json.loads((runner.out / MEASURED).read_text())
    healthy, *faults = kept["phases"]
    planted = {fault["phase"] for fault in faults}
    for row in rows_of(partial(_score_healthy, runner, healthy, planted), planted="nothing"):
        yield _judged(row, kept["on_gpu"])
    for fault in faults:
        for row in rows_of(partial(_score_fault, runner, fault, healthy), planted=fault["phase"]):
            yield _judged(row, kept["on_gpu"])


def _judged(row: Row, on_gpu: bool) -> Row:
    """The stand-in's times mean nothing, so in a dry run only a command that broke off fails."""
    return row if on_gpu or "diagnosed" not in row else row | {"passed": None}


def _score_healthy(runner: Runner, healthy: Row, planted: set[str]) -> Iterator[Row]:
    capture = runner.out / healthy["capture"]
    causes = [row["cause"] for row in runner.ask("diagnose", capture)]
    answered = all(runner.ask(question, capture) for question in ("kernels", "stages"))
    yield {"diagnosed": ", ".join(causes) or "nothing", "passed": answered and not planted & set(causes)}


def _score_fault(runner: Runner, fault: Row, healthy: Row) -> Iterator[Row]:
    cause, capture = fault["phase"], runner.out / fault["capture"]
    measured_ms = fault["captured_ms"] - healthy["captured_ms"]
    findings = runner.ask("diagnose", capture)
    row = {
        "diagnosed": ", ".join(finding["cause"] for finding in findings) or "nothing",
        "measured_ms": round(measured_ms, 1),
        "unprofiled_ms": round(fault["unprofiled_ms"] - healthy["unprofiled_ms"], 1),
    }
    if not findings or findings[0]["cause"] != cause:
        yield row | {"passed": False}
        return
    replayed = runner.ask("whatif", capture, f"--set=fix={cause}")[0]
    answers = {"diagnose_ms": findings[0]["cost_ms"], "whatif_ms": replayed["measured_ms"] - replayed["predicted_ms"]}
    close = all(abs(answer - measured_ms) <= TIME_TOLERANCE * measured_ms for answer in answers.values())
    yield row | {name: round(answer, 1) for name, answer in answers.items()} | {"passed": close}
