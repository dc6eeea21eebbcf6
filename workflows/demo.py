"""The loop once through, on two CPU processes: train, capture, ask, change one thing, validate and diff."""

import os
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from moescope.analysis.diagnosis.diagnose import diagnose
from moescope.analysis.diagnosis.whatif import whatif
from moescope.analysis.report import Report
from moescope.analysis.routing.load import expert_load
from moescope.analysis.selection import ALL
from moescope.analysis.sources.readers.run import finished
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.diff import diff
from moescope.analysis.timeline.kernels import heavy_kernels
from moescope.analysis.training.validate import validate
from moescope.planning.errors import CannotAnswer, InputError
from moescope.workflows import training

PRESET, STEPS, FIXED_STEPS = "tiny-qwen3", 56, 20
# A mistake that people make: the whole batch as one microbatch, so that the two stages of the pipeline take turns.
# The balance loss is taken over each sequence, so that the size of a microbatch does not change the mathematics.
# At the preset's learning rate, rounding alone can make two meshes diverge within twenty steps.
SETTINGS = (
    "train.device=cpu", f"train.steps={STEPS}", "train.seq_len=128", "train.global_batch=32", "train.micro_batch=32",
    "parallel.pp=2", "parallel.schedule=1f1b", "balance.scope=sequence", "optimizer.lr=1e-3",
)  # fmt: skip
FIXED = "fixed"  # The subfolder of the first run that holds the run with the fix.
KNOWN_FIX = ("parallel.pp=1", "parallel.dp=2", "train.micro_batch=16")

Section = tuple[str, Report | None]  # A heading or a sentence, and its table.


def new_folder() -> Path:
    return Path("runs", f"demo-{time.strftime('%Y%m%d-%H%M%S')}")


def demo(out: Path, progress: Callable[[str], object] = lambda message: None) -> Iterator[Section]:
    """What to show, as each part becomes known. A folder that holds a finished demo is shown without training again."""
    if finished(out / FIXED):
        progress(f"{out} holds a finished demo, which is shown again.")
    else:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise InputError(f"{out} is not an empty folder, and a run is never overwritten. Name a new one.")
        training.require_trainer()
        progress(f"Training {PRESET} for {STEPS} steps in a pipeline of two processes, and capturing the last step.")
        _train(["profile", PRESET, f"--step={STEPS}"], [], out)
    run, name = Source(out, progress), shlex.quote(os.fspath(out))
    first, *_, last = run.query("metrics", "SELECT loss FROM metrics ORDER BY step")["loss"].to_pylist()
    yield f"The loss fell from {first:.3f} to {last:.3f}, {last / first:.2f} of its start.", None
    yield f"Heaviest kernels: moescope kernels {name}", heavy_kernels(run, ALL, top=5)
    experts = expert_load(run, ALL, by="expert")
    busiest = experts.table.sort_by([("assignments", "descending")])[:5]
    yield f"Most loaded experts: moescope experts {name} --by expert", replace(experts, table=busiest)

    found = diagnose(run).findings
    lines = [
        f"Finding: {finding.cause}{f', {finding.cost_ms:.0f} ms per step' if finding.cost_ms else ''}. "
        f"{finding.evidence}"
        for finding in found
    ]
    yield "\n".join([f"Diagnosis: moescope diagnose {name}", *(lines or ["No cause stands out."])]), None
    fixes = next((finding.changes for finding in found if finding.cause == "pipeline_bubble"), ())
    if not fixes:
        yield "The pipeline_bubble was not found, as can happen on a busy machine. Its known fix is tried anyway.", None
        fixes = (KNOWN_FIX,)
    predictions = {fix: whatif(run, changes=fix) for fix in fixes}
    change = min(fixes, key=lambda fix: predictions[fix].rows[0]["predicted_ms"])
    table = pa.concat_tables(report.table for report in predictions.values()).sort_by("predicted_ms")
    shown = Report(table.select(["change", "measured_ms", "predicted_ms", "change_pct"]))
    yield f"Predictions: moescope whatif {name} --set KEY=VALUE", shown
    yield f"Fix: --set {' --set '.join(change)}", None

    if not finished(out / FIXED):
        progress(f"Training the first {FIXED_STEPS} steps again, with {' '.join(change)}.")
        _train(["train", PRESET, f"--until={FIXED_STEPS}"], change, out / FIXED)
    fixed, both = Source(out / FIXED, progress), f"{name} {shlex.quote(os.fspath(out / FIXED))}"
    alike, speed = validate(run, fixed), diff(run, fixed, by="step")
    yield f"Correctness: moescope validate {both}\n{'PASS' if alike.passed else 'FAIL'}. {alike.notes[0]}", None
    step = speed.rows[0]
    shown = Report(speed.table.select(["a_ms", "b_ms", "change_pct", "noise_ms", "verdict"]))
    yield f"Speed on {run.device}: moescope diff {both}", shown
    if alike.passed and step["verdict"] == "faster":
        yield f"Verdict: keep it. The step is {-step['change_pct']:.0f}% shorter, and the model trains alike.", None
    elif alike.passed:
        yield "Verdict: no gain beyond noise. The fix needs two idle cores to show one.", None
    else:
        yield "Verdict: reject it. The model trains differently.", None


def _train(words: list[str], change: Sequence[str], run: Path) -> None:
    if status := training.start(words, [*SETTINGS, *change], run):
        error = InputError if status == 2 else CannotAnswer
        raise error(f"{run}: the demo's training ended with status {status}, as said above. Try `moescope doctor`.")
