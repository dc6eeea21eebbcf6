"""How long each step took, and a source's headline figures."""

from typing import Any

import numpy as np
import pyarrow as pa

from moescope.analysis.live.status import status_of, unhealthy
from moescope.analysis.report import Report, counted
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.columns import nullable
from moescope.analysis.sources.source import Source
from moescope.analysis.step import times
from moescope.analysis.step.times import StepTimes
from moescope.analysis.training.goodput import goodput_pct
from moescope.analysis.training.history import HINT
from moescope.planning.counts import flops_per_token
from moescope.planning.devices import find_device
from moescope.planning.errors import CannotAnswer


def selected_times(source: Source, where: Selection) -> StepTimes:
    found = times.step_times(source).within(where)
    if not len(found.step) and source.log and not where:
        raise source.lacks("step times", HINT)
    if not len(found.step):
        raise CannotAnswer(f"{source.path} has no finished step" + (f" in step {where.step}." if where.step else "."))
    return found


def step_times(source: Source, where: Selection = ALL) -> Report:
    """One row per step: `time_ms`, and whether it is `steady`."""
    found = selected_times(source, where)
    table = pa.table({"step": nullable(found.step), "time_ms": found.ms, "steady": found.is_steady})
    return source.answer(table, found.judged().notes)


def summary(source: Source, where: Selection = ALL) -> Report:
    """One row: device, mesh, the mean steady step, tokens/s and MFU. What the source lacks is null."""
    status, log = status_of(source), source.log
    notes = [problem] if (problem := unhealthy(source)) else []
    ranks = source.ranks if source.run or log else source.query("ranks", "SELECT DISTINCT rank FROM ranks").num_rows
    state = status.status if status and status.run.status else "partial" if source.capture.partial else None
    row: dict[str, Any] = {
        "device": source.device,
        "ranks": ranks,
        "mesh": " ".join(f"{axis}={size}" for axis, size in source.segments[-1].mesh.items()) or None,
        "status": log.status if log else state,
        "steps": 0,
        **dict.fromkeys(("step_ms", "tokens_per_s", "mfu_pct")),
        "goodput_pct": goodput_pct(source),
        "median_step_ms": None,
    }
    if log and source.has("metrics"):
        mfu = "median(mfu_pct)" if "mfu_pct" in log.columns else "NULL"
        sql = f"SELECT sum(steps)::BIGINT AS steps, {mfu} AS mfu_pct FROM metrics"
        row |= source.query("metrics", sql, Selection(step=where.step)).to_pylist()[0]
    try:
        found = selected_times(source, where)
    except CannotAnswer:
        if not (status or log) or where:
            raise
        # Its status is still worth knowing.
        notes += [f"It has no step times. To get them, {HINT}."] if log else []
        headline = f"Its status is {row['status'] or 'unknown'}, and it has no {'timed' if log else 'finished'} step."
        return source.answer(pa.Table.from_pylist([row]), notes, headline=headline)
    steady = found.judged()
    notes += [] if steady.is_steady.any() else ["No step is steady, so all of them count."]
    notes += [*steady.warnings, *steady.notes]
    step_ms = float(steady.ms.mean())
    on_ranks = f"on {counted(ranks, 'rank')} ({source.device})" if ranks else f"on {source.device}"
    if not found.is_marked:
        headline = f"The capture spans {step_ms:,.3f} ms {on_ranks}."
        return source.answer(pa.Table.from_pylist([row | {"steps": None}]), notes, headline=headline)

    row |= {
        "steps": row["steps"] or len(found.step),
        "step_ms": step_ms,
        "median_step_ms": float(np.median(steady.ms)),
    }
    row |= _rates(source, steady, ranks or 1, notes)
    rate = f", at {row['tokens_per_s']:,.0f} tokens/s" if row["tokens_per_s"] else ""
    steps = counted(len(steady.step), "logged line" if log else "step")
    headline = f"A step takes {step_ms:,.1f} ms {on_ranks}{rate}: the mean of {steps}."
    return source.answer(pa.Table.from_pylist([row]), notes, headline=headline)


def _rates(source: Source, steady: StepTimes, ranks: int, notes: list[str]) -> dict[str, float | None]:
    if not source.has("metrics"):
        return {}
    with source.open(["metrics"]) as db:
        db.register("steady", pa.table({"step": steady.step}))
        sql = """SELECT sum(tokens_per_s * step_time_s) / sum(step_time_s) FROM metrics SEMI JOIN steady USING (step)
                 WHERE isfinite(tokens_per_s * step_time_s)"""
        tokens_per_s = db.sql(sql).fetchall()[0][0] or None
    config, sizes = source.config, source.run.sizes if source.run else None
    flops = flops_per_token(config.model, config.train.seq_len) if config else sizes.flops_per_token if sizes else None
    if not (flops and tokens_per_s):
        return {"tokens_per_s": tokens_per_s}
    if (device := find_device(source.device)) is None:
        notes.append(f"There is no MFU, since no peak is known for {source.device}.")
        return {"tokens_per_s": tokens_per_s}
    # By custom MFU is taken against the bf16 peak, in FP8 runs too.
    peak = device.tflops["fp32" if config and config.train.precision == "fp32" else "bf16"] * 1e12 * ranks
    return {"tokens_per_s": tokens_per_s, "mfu_pct": 100 * tokens_per_s * flops / peak}
