"""Training curves of any length, in no more points than a screen can show."""

from collections.abc import Sequence

import pyarrow as pa

from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import CannotAnswer, Source

HINT = "record the job, or give its printed log"
# A mean would smooth away the one step that a reader of these is looking for.
SPIKY = ("loss", "grad_norm", "step_time_s")


def curves(sources: Sequence[Source], where: Selection = ALL, buckets: int = 500) -> Report:
    """Each metric's mean over buckets of steps, and the extremes of some. 0 buckets is every step."""
    tables, notes, refusals = [], [], []
    for source in sources:
        source.require("metrics", HINT)
        try:
            (ends,) = source.query("metrics", "SELECT min(step), max(step) FROM metrics", where).to_pylist()
        except CannotAnswer as refusal:  # One run may end before the steps that another reaches.
            refusals.append(refusal)
            notes.append(f"{source.path} has none of these steps.")
            continue
        first, last = ends.values()
        width = -(-(last - first + 1) // buckets) if buckets else 1
        extremes = ", ".join(f"min({name}) AS min_{name}, max({name}) AS max_{name}" for name in SPIKY)
        others = "step, time, steps, job" if source.log else "step, time"
        table = source.query(
            "metrics",
            f"""
            SELECT $source AS source, min(step) AS step, max(step) AS last_step, avg(COLUMNS(* EXCLUDE ({others}))),
                   {extremes}
            FROM metrics GROUP BY (step - {first}) // {width} ORDER BY step""",
            where,
            source=source.path,
        )
        # These stand only where a job has them.
        unused = [
            name for name in ("wall_s", "checkpoint_s", "eval_s", "rollout_s") if not any(table[name].to_pylist())
        ]
        tables.append(table.drop_columns(unused))
        notes += [f"{source.path}: {fault}" for fault in source.faults]
        if width > 1:
            notes.append(f"{source.path}: each row is the mean of up to {width} steps. Narrow --step for single steps.")
        broken = source.query(
            "metrics", "SELECT min(step) FROM metrics WHERE NOT (isfinite(loss) AND isfinite(grad_norm))", where
        )
        if step := broken[0][0].as_py():
            notes.append(f"{source.path}: the loss or the gradient norm is not finite at step {step}.")
    if not tables:
        raise refusals[0]
    return Report(pa.concat_tables(tables, promote_options="default"), tuple(notes))
