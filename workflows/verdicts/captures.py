"""Verdicts on a capture, and on what was concluded from one."""

import csv
import math
from collections.abc import Iterator
from pathlib import Path

from moescope.analysis.report import counted
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.step.step import choose_record
from moescope.analysis.step.times import CAPTURE_HINT
from moescope.analysis.timeline.breakdown import breakdown
from moescope.analysis.timeline.kernels import heavy_kernels
from moescope.analysis.timeline.stages import stage_times
from moescope.workflows.verdicts import Check, listed
from moescope.workflows.verdicts.runs import world_size

KERNEL_COLUMNS = ["kernel_name", "total_time_ms", "instances", "mean_time_ms"]
EXPLAINED_PCT = 75  # Of a step. The rest is the loop's own work between stages, or kernels with no launch record.


def check_capture(source: Source, step: int | None = None, ranks: int | None = None) -> Iterator[Check]:
    """It holds work of every rank, and each rank's part of the step from start to end."""
    yield _whole_files(source)
    where, wanted = Selection(step), ranks or world_size(source)
    working = [row["rank"] for row in heavy_kernels(source, where, top=0, by="rank").rows if row["rank"] is not None]
    work = "GPU kernels" if source.on_gpu else "CPU operators"
    yield "ranks", len(working) == wanted, f"{work} of {len(working)} of {counted(wanted, 'rank')}, on {source.device}"
    if step is not None:
        whole = source.query("steps", "SELECT DISTINCT rank FROM steps WHERE whole", where)["rank"].to_pylist()
        cut = sorted(set(working) - set(whole))
        yield "step", not cut, f"step {step} is cut off on rank {listed(cut)}" if cut else f"step {step} is whole"
    if config := source.config:  # Our trainer labels every layer, whatever the mesh.
        seen = source.query(
            "ranges", "SELECT DISTINCT layer, phase FROM ranges WHERE stage = 'attention'", where
        ).to_pylist()
        layers = range(config.model.num_layers)
        lacking = [n for n in layers if any({"layer": n, "phase": phase} not in seen for phase in "fb")]
        yield "labels", not lacking, f"layers without a forward and a backward range: {listed(lacking)}"


def check_kernels(source: Source, file: Path, top: int = 20, where: Selection = ALL) -> Iterator[Check]:
    """A CSV file names the heaviest kernels of a whole capture, in order and with their figures."""
    yield _whole_files(source)
    try:
        with file.open(encoding="utf-8-sig", errors="replace", newline="") as stream:
            header, *rows = [row for row in csv.reader(stream) if row] or [[]]
    except (OSError, csv.Error) as error:
        yield "file", False, f"{file} cannot be read: {error}"
        return
    yield "columns", header == KERNEL_COLUMNS, listed(header)
    expected_rows = heavy_kernels(source, where, top).rows
    yield "rows", len(rows) == len(expected_rows), f"{len(rows)} of {len(expected_rows)}"
    for number, (row, expected) in enumerate(zip(rows, expected_rows, strict=False), 1):
        name, *figures = expected.values()
        if row[0] != name or len(row) != len(expected) or not all(map(_agrees, row[1:], figures)):
            yield "ranking", False, f"row {number} should be {listed(expected.values())}, and is {listed(row)}"
            return
    work = f"GPU kernels on {source.device}" if source.on_gpu else "CPU operators, not GPU kernels"
    yield "ranking", bool(rows), f"names and figures are the capture's, which holds {work}"


def check_timeline(source: Source, where: Selection = ALL, max_waiting_pct: float | None = None) -> Iterator[Check]:
    """The record explains most of the time, so that conclusions from it hold; and ranks wait no more than allowed."""
    if source.contents.traces:
        yield _whole_files(source)
    if choose_record(source, where, finest=True) == "timing":
        stages = [row for row in stage_times(source, where, ["stage"]).rows if row["kind"] != "apart"]
        total_ms = sum(row["per_step_ms"] or 0 for row in stages)
        explained = 100 * (1 - sum(row["per_step_ms"] for row in stages if row["kind"] == "untimed") / total_ms)
        measure = "of a step lies in a stage"
        waiting = sum(row["per_step_ms"] or 0 for row in stages if row["kind"] in ("communication", "waiting"))
    else:
        ranks = breakdown(source, where).rows
        launched = "SELECT 100 * avg((launch IS NOT NULL)::INTEGER) AS pct FROM activity"
        explained = source.query("activity", launched, where)["pct"][0].as_py()
        measure = "of the GPU's work has a launch record"
        total_ms = sum(row["span_ms"] for row in ranks)
        waiting = total_ms - sum(row["compute_ms"] for row in ranks)
    yield "explained", explained >= EXPLAINED_PCT, f"{explained:.0f}% {measure}; {EXPLAINED_PCT}% is needed"
    if max_waiting_pct is not None:
        share = 100 * waiting / (total_ms or math.nan)
        yield "waiting", share <= max_waiting_pct, f"compute waits {share:.1f}% of the time on {source.device}"


def _whole_files(source: Source) -> Check:
    if not source.contents.traces:
        raise source.lacks("captured kernels", "use `moescope profile`" if source.run else CAPTURE_HINT)
    cut = [trace.file.name for trace in source.capture.traces if trace.about["partial"]]
    return (
        "whole",
        not cut,
        f"cut short: {listed(cut)}" if cut else listed(file.name for file, _ in source.contents.traces),
    )


def _agrees(written: str, expected: float) -> bool:
    """A count must be exact. A time may be rounded, to a microsecond or to a part in a thousand."""
    try:
        return float(written) == expected or (
            expected % 1 > 0 and math.isclose(float(written), expected, rel_tol=1e-3, abs_tol=1e-3)
        )
    except ValueError:
        return False
