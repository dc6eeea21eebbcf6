"""Achieved FLOP/s and bytes/s against the device's peaks."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

import pyarrow as pa

from moescope.analysis.report import Note, Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.derived import shapes
from moescope.analysis.sources.source import Source
from moescope.analysis.step.pieces import query
from moescope.analysis.timeline.kernels import CPU_NOTE
from moescope.analysis.timeline.stages import has_stages, stage_work
from moescope.analysis.timeline.steps import summary
from moescope.planning import counts
from moescope.planning.config import Config
from moescope.planning.devices import find_device, require_device
from moescope.planning.errors import CannotAnswer

By = Literal["operator", "stage"]
SHAPES_HINT = "profile with `record_shapes=True`, or ask a run of moescope's trainer"


@dataclass(slots=True)
class _TimedWork:
    name: str
    shapes: str | None
    precision: str | None
    instances: int
    time_ns: float
    flops: float
    bytes: float | None


def roofline(
    source: Source,
    where: Selection = ALL,
    by: By | None = None,
    top: int = 20,
    device: str | None = None,
    peak_tflops: float | None = None,
    peak_gb_s: float | None = None,
) -> Report:
    """One row per stage of our run, from its config and token counts; otherwise one per operator and shape."""
    known = require_device(device) if device else find_device(source.device)
    config = source.config
    if by == "stage" or (by is None and config and has_stages(source)):
        if config is None:
            lack = source.lacks("model sizes", "ask a run of moescope's trainer")
            raise CannotAnswer(Note(str(lack), "by", "A capture's operators need none: choose them with {}."))
        entries, notes = _stages(source, where, config)
    else:
        entries, notes = _operators(source, where)
    if known:
        notes.append(f"Peaks are dense ones from the {known.source}.")
    elif not (peak_tflops or peak_gb_s):
        advice = "Name a device with {}, or give its peaks."
        notes.append(Note(f"No peaks are known for {source.device}.", "device", advice))
    bandwidth = peak_gb_s or (known.bandwidth_gbs if known else None)
    rows = [
        _row(entry, peak_tflops or (_peak(known.tflops, entry.precision) if known else None), bandwidth)
        for entry in entries
        if entry.time_ns > 0
    ]
    if not rows:
        raise source.lacks("timed operators of known shape", SHAPES_HINT)
    rows = rows[: top or None]
    if over := [row for row in rows if row["over_peak"]]:
        notes.append(
            f"{len(over)} of the rows, first {over[0]['name']}, pass the peak, so their work is miscounted or the peak "
            "is not theirs, and they get no `bound`. Inputs may be padded, broadcast or in the GPU's cache, the "
            "arithmetic may be narrower than their type, or some of a call's kernels may lie outside the capture."
        )
    first = rows[0]
    of_peak = "" if first["compute_pct"] is None else f", {first['compute_pct']:.0f}% of the peak"
    what = "The whole step" if first["name"] == "step" else f"The longest, {first['name']},"
    headline = f"{what} reaches {first['tflop_s']:,.3g} TFLOP/s{of_peak}."
    return source.answer(pa.Table.from_pylist(rows), notes, headline=headline)


def _peak(tflops: dict[str, float], precision: str | None) -> float:
    return tflops.get(precision or "bf16") or tflops.get("fp8" if precision == "fp4" else "bf16") or tflops["bf16"]


def _row(entry: _TimedWork, peak: float | None, bandwidth: float | None) -> dict[str, Any]:
    tflop_s = entry.flops / entry.time_ns / 1e3
    gb_s = entry.bytes / entry.time_ns if entry.bytes else None
    compute_pct = 100 * tflop_s / peak if peak else None
    memory_pct = 100 * gb_s / bandwidth if gb_s and bandwidth else None
    over_peak = max(compute_pct or 0, memory_pct or 0) > 100
    both = compute_pct is not None and memory_pct is not None and not over_peak
    return {
        "name": entry.name,
        "shapes": entry.shapes,
        "precision": entry.precision,
        "instances": entry.instances,
        "time_ms": entry.time_ns / 1e6,
        "tflop_s": tflop_s,
        "gb_s": gb_s,
        "flop_per_byte": entry.flops / entry.bytes if entry.bytes else None,
        "peak_tflop_s": peak,
        "peak_gb_s": bandwidth,
        "compute_pct": compute_pct,
        "memory_pct": memory_pct,
        "bound": ("compute" if (compute_pct or 0) >= (memory_pct or 0) else "memory") if both else None,
        "over_peak": over_peak,
    }


def _operators(source: Source, where: Selection) -> tuple[list[_TimedWork], list[str]]:
    if source.on_gpu:
        notes = [f"Measured on {source.device}."]
        sql = """
            SELECT operator AS name, shapes, dtypes, scalars, sum(end_ns - start_ns)::BIGINT AS time_ns,
                   count(DISTINCT (rank, thread, operator_start_ns)) AS calls,
                   bool_or(contains(name, 'tf32') OR contains(name, 's1688')) AS tf32,
                   bool_or(class LIKE '%gemm' AND regexp_matches(name, '(?i)e4m3|e5m2|fp8|nvjet_(sm\\d+_)?[qr]{2}'))
                   AS fp8
            FROM kernels GROUP BY operator, shapes, dtypes, scalars ORDER BY time_ns DESC, 1, 2, 3, 4"""
    else:
        source.require("operators", SHAPES_HINT)
        notes = [CPU_NOTE]
        sql = """
            SELECT name, shapes, dtypes, scalars, count(*) AS calls, sum(self_ns)::BIGINT AS time_ns,
                   false AS tf32, false AS fp8
            FROM operators GROUP BY ALL ORDER BY time_ns DESC, 1, 2, 3, 4"""
    groups = source.query("kernels" if source.on_gpu else "operators", sql, where).to_pylist()
    entries = []
    unknown_ns: Counter[str] = Counter()
    for group in groups:
        if not group["shapes"]:
            continue
        cost = shapes.cost(group["name"], group["shapes"], group["dtypes"], group["scalars"])
        if cost is None:
            unknown_ns[group["name"]] += group["time_ns"]
            continue
        precision = shapes.precision(group["dtypes"])
        if group["fp8"] and precision != "fp4":  # Transformer Engine quantises inside its operators.
            precision = "fp8"
        elif group["tf32"] and precision in (None, "fp32"):
            precision = "tf32"
        calls, shown = group["calls"], group["shapes"].replace(" ", "").replace(",[]", "")
        moved = cost.bytes and calls * cost.bytes
        entries.append(_TimedWork(group["name"], shown, precision, calls, group["time_ns"], calls * cost.flops, moved))
        notes += [cost.assumption] if cost.assumption else []
    unknown = ", ".join(name[:60] for name, _ in unknown_ns.most_common(3))
    if not entries and unknown:
        raise CannotAnswer(
            f"{source.path} has shapes, but no cost is known for its operators, such as {unknown}. "
            "`ranges --operators` gives their times."
        )
    if not entries:
        raise source.lacks("recorded shapes of operators", SHAPES_HINT)
    covered = sum(entry.time_ns for entry in entries) / max(sum(group["time_ns"] for group in groups), 1)
    notes.append(f"Operators whose work is known from their shapes hold {covered:.0%} of the time.")
    if unknown:
        notes.append(f"No cost is known for the others, of which the heaviest are {unknown}.")
    if any(entry.precision is None for entry in entries):
        notes.append("Where the trace records no floating-point type, the bf16 peak is used.")
    return entries, notes


def _stages(source: Source, where: Selection, config: Config) -> tuple[list[_TimedWork], list[str]]:
    work, notes = stage_work(source, where)
    model, train = config.model, config.train
    sql = """
        SELECT stage, layer, sum(time_ns)::BIGINT AS time_ns, max(step) AS step,
               count(DISTINCT (step, rank, microbatch)) FILTER (microbatch IS NOT NULL) AS calls
        FROM work WHERE kind = 'compute' GROUP BY ALL"""
    computed = query(sql, work=work).to_pylist()
    timed = [row for row in computed if row["stage"] in ("attention", "mlp", "head")]
    assert source.run
    mesh = source.run.segment_at(max((row["step"] or 0 for row in timed), default=0)).mesh
    experts_per_token = {}  # Experts per token, by layer, where the router decides how many.
    if model.router != "topk" and source.has("load"):
        means = "SELECT layer, sum(assignments) / sum(tokens) * count(DISTINCT expert) AS k FROM load GROUP BY layer"
        experts_per_token = {
            row["layer"]: row["k"] for row in source.query("load", means, Selection(step=where.step)).to_pylist()
        }
    itemsize = 4 if train.precision == "fp32" else 2
    entries: dict[str, _TimedWork] = {}
    for row in timed:
        tokens, stage = train.micro_batch * train.seq_len / mesh.get("cp", 1), row["stage"]
        if stage == "attention":
            forward = counts.attention_work(model, row["layer"], tokens, train.seq_len, itemsize)
        elif stage == "mlp":
            assignments = tokens * (experts_per_token.get(row["layer"]) or model.experts_per_token)
            forward = counts.mlp_work(model, assignments, model.num_experts / mesh.get("ep", 1), itemsize)
        else:
            forward = counts.head_work(model, tokens, itemsize)
        precision = "bf16" if train.precision == "fp8" and stage == "head" else train.precision
        entry = entries.setdefault(stage, _TimedWork(stage, None, precision, 0, 0, 0, 0))
        entry.instances += row["calls"]
        entry.time_ns += row["time_ns"]
        # The backward pass does the forward's work twice over.
        entry.flops += 3 * row["calls"] * forward.flops
        entry.bytes = (entry.bytes or 0) + 3 * row["calls"] * forward.bytes
    ranked = sorted(entries.values(), key=lambda entry: (-entry.time_ns, entry.name))
    if source.has("metrics") and where.layer is None:
        whole = summary(source, where).rows[0]
        flops = counts.flops_per_token(model, train.seq_len) * train.global_batch * train.seq_len / whole["ranks"]
        precision = "fp32" if train.precision == "fp32" else "bf16"
        ranked.insert(0, _TimedWork("step", None, precision, 1, whole["step_ms"] * 1e6, flops, None))
        notes.append("The row `step` is a rank's share of the mean step. Its compute_pct is the run's MFU.")
    if all_ns := sum(row["time_ns"] for row in computed):
        covered = sum(entry.time_ns for entry in entries.values()) / float(all_ns)
        notes.append(f"These stages hold {covered:.0%} of the compute time.")
    notes.append("Work is counted from the config and the mean rank's tokens, without recompute.")
    return ranked, notes
