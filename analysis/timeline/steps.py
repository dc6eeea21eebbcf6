"""How long each step took, and a source's headline figures."""

import pyarrow as pa
import pyarrow.compute as pc

from moescope.analysis.live.status import status_of, unhealthy
from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.step.sample import slowed_steps
from moescope.analysis.timeline.record_choice import CAPTURE_HINT
from moescope.analysis.training.goodput import goodput_pct
from moescope.analysis.training.history import HINT
from moescope.planning.counts import flops_per_token
from moescope.planning.devices import find_device
from moescope.planning.errors import CannotAnswer

# The host may run ahead of the device or wait for it, so a step lasts as long as the slower of the two.
_MARKED = """
    SELECT step, max(greatest(steps.end_ns - steps.start_ns, span)) / 1e6 AS time_ms,
           bool_and(whole) AND count(*) = max(count(*)) OVER () AS steady
    FROM steps LEFT JOIN (SELECT rank, step, max(end_ns) - min(start_ns) AS span FROM activity GROUP BY ALL)
    USING (rank, step) GROUP BY step ORDER BY step"""
_UNMARKED = """
    SELECT NULL::BIGINT AS step, max(span) / 1e6 AS time_ms, true AS steady
    FROM (SELECT max(end_ns) - min(start_ns) AS span FROM {table} GROUP BY rank)"""
_NO_STEPS = pa.schema({"step": pa.int64(), "time_ms": pa.float64(), "steady": pa.bool_()}).empty_table()


def step_times(source: Source, where: Selection = ALL) -> Report:
    """One row per step: `time_ms`, and whether it is `steady`: whole, and slowed by neither warm-up nor a profiler."""
    steps = Selection(step=where.step)
    if source.has("metrics"):
        slowed = slowed_steps(source)
        table = source.query(
            "metrics", "SELECT step, step_time_s * 1e3 AS time_ms, NOT list_contains($slowed, step) AS steady "
            "FROM metrics WHERE step_time_s IS NOT NULL ORDER BY step",
            steps, slowed=slowed,
        )  # fmt: skip
        why = "warm-up, or slowed by a profiler"
        if source.log and not table.num_rows:
            raise source.lacks("step times", HINT)
    elif source.has("steps"):
        table, why = (
            source.query(["steps", "activity"], _MARKED, Selection(step=where.step, rank=where.rank)),
            "cut off by the capture's ends",
        )
    elif source.on_gpu or source.has("operators"):
        work = "activity" if source.on_gpu else "operators"
        table = source.query(work, _UNMARKED.format(table=work), where)
        return source.answer(table, [f"{source.path} has no step markers, so the whole capture counts as one step."])
    else:
        raise source.lacks("step times", f"train with moescope, or {CAPTURE_HINT}")
    unsteady = [str(step) for step in table.filter(~pc.field("steady"))["step"].to_pylist()]
    shown = ", ".join(unsteady[:8]) + (", …" if len(unsteady) > 8 else "")
    return source.answer(table, [f"{source.path}: not counted as steady: step(s) {shown} ({why})."] if unsteady else [])


def summary(source: Source, where: Selection = ALL) -> Report:
    """One row: device, mesh, the median steady step, tokens/s and MFU. What the source lacks is null."""
    status = status_of(source)
    try:
        times = step_times(source, where)
    except CannotAnswer:
        if not (status or source.log) or where:
            raise
        times = Report(
            _NO_STEPS, (f"It has no step times. To get them, {HINT}." if source.log else "It has no finished step.",)
        )  # Its status is still worth knowing.
    notes = [problem] if (problem := unhealthy(source)) else []
    notes += times.notes if times.table["step"].null_count == 0 else [f"{source.path} has no step markers."]
    steady = times.table.filter(times.table["steady"])
    if times.table.num_rows and not steady.num_rows:
        steady = times.table
        notes.append("No step is steady, so all of them count.")
    ordered = sorted(steady["time_ms"].to_pylist())
    step_ms = (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2 if ordered else None
    run, log, config = source.run, source.log, source.config
    ranks = source.ranks if run or log else source.query("ranks", "SELECT DISTINCT rank FROM ranks").num_rows
    tokens_per_s = mfu_pct = None
    if source.has("metrics") and steady.num_rows:
        rate = source.query(
            "metrics", "SELECT median(tokens_per_s * step_time_s) AS tokens FROM metrics", Selection(step=where.step)
        )["tokens"][0].as_py()
        tokens_per_s = rate / step_ms * 1e3 if rate and step_ms else None
    if config and tokens_per_s:
        if device := find_device(source.device):
            # By custom MFU is taken against the bf16 peak, in FP8 runs too.
            peak = device.tflops["fp32" if config.train.precision == "fp32" else "bf16"] * 1e12 * (ranks or 1)
            mfu_pct = 100 * tokens_per_s * flops_per_token(config.model, config.train.seq_len) / peak
        else:
            notes.append(
                f"There is no MFU, since no peak is known for {source.device}. `roofline` takes --peak-tflops."
            )
    steps = times.table.num_rows
    if log and source.has("metrics"):
        mfu = "median(mfu_pct)" if "mfu_pct" in log.columns else "NULL"
        sums = source.query("metrics", f"SELECT sum(steps)::BIGINT, {mfu} FROM metrics", Selection(step=where.step))
        steps, mfu_pct = sums.to_pylist()[0].values()
    state = status.status if status and status.run.status else "partial" if source.capture.partial else None
    mesh = source.segments[-1].mesh
    has_steps = times.table["step"].null_count == 0
    if not has_steps and step_ms:
        notes.append(f"The whole capture spans {step_ms:,.3f} ms.")
    row = {
        "device": source.device,
        "ranks": ranks,
        "mesh": " ".join(f"{axis}={size}" for axis, size in mesh.items()) or None,
        "status": log.status if log else state,
        "steps": steps if has_steps else None,
        "step_ms": step_ms if has_steps else None,
        "tokens_per_s": tokens_per_s,
        "mfu_pct": mfu_pct,
        "goodput_pct": goodput_pct(source),
    }
    return source.answer(pa.Table.from_pylist([row]), notes)
