"""Training curves of any length, in no more points than a screen can show."""

from collections.abc import Sequence

import pyarrow as pa

from moescope.analysis.report import Note, Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source
from moescope.planning.errors import CannotAnswer

HINT = "record the job, or give its printed log"
# A mean would smooth away the one step that a reader of these is looking for.
SPIKY = ("loss", "grad_norm", "step_time_s")

_BUCKETS = """
    SELECT $source AS source, min(step) AS step, max(step) AS last_step, avg(COLUMNS(* EXCLUDE ({others}))), {extremes}
    FROM metrics GROUP BY (step - $first) // $width ORDER BY step"""
_ENDS = """
    SELECT min(step) FILTER (loss IS NOT NULL) AS first, arg_min(loss, step) AS first_loss,
           max(step) FILTER (loss IS NOT NULL) AS last, arg_max(loss, step) AS last_loss,
           min(step) FILTER (NOT (isfinite(loss) AND isfinite(grad_norm))) AS broken,
           arg_max({val_loss}, step) AS val_loss,
           median(step_time_s) AS median_s, arg_max(step, step_time_s) AS slowest, max(step_time_s) AS slowest_s
    FROM metrics"""


def curves(sources: Sequence[Source], where: Selection = ALL, buckets: int = 500) -> Report:
    """Each metric's mean over buckets of steps, and the extremes of some. 0 buckets is every step."""
    tables, notes, refusals, sentences = [], [], [], []
    for source in sources:
        source.require("metrics", HINT)
        try:
            first, last = source.row("metrics", "SELECT min(step), max(step) FROM metrics", where)
        except CannotAnswer as refusal:  # One run may end before the steps that another reaches.
            refusals.append(refusal)
            notes.append(f"{source.path} has none of these steps.")
            continue
        width = -(-(last - first + 1) // buckets) if buckets else 1
        extremes = ", ".join(f"min({name}) AS min_{name}, max({name}) AS max_{name}" for name in SPIKY)
        sql = _BUCKETS.format(others="step, time, steps, job" if source.log else "step, time", extremes=extremes)
        table = source.query("metrics", sql, where, source=source.path, first=first, width=width)
        # These stand only where a job has them.
        optional = ("wall_s", "checkpoint_s", "eval_s", "rollout_s")
        tables.append(table.drop_columns([name for name in optional if not any(table[name].to_pylist())]))
        notes += [f"{source.path}: {fault}" for fault in source.faults]
        if width > 1:
            pooled = f"{source.path}: each row is the mean of up to {width} steps."
            notes.append(Note(pooled, "step", "For single steps, narrow {}."))
        words = _in_words(source, where, "val_loss" in table.column_names)
        sentences.append(f"{source.path.name}: {words}" if len(sources) > 1 else words)
    if not tables:
        raise refusals[0]
    return Report(pa.concat_tables(tables, promote_options="default"), tuple(notes), headline=" ".join(sentences))


def _in_words(source: Source, where: Selection, has_validation: bool) -> str:
    """Of single steps, whatever the buckets."""
    (row,) = source.query("metrics", _ENDS.format(val_loss="val_loss" if has_validation else "NULL"), where).to_pylist()
    clauses = []
    if row["first"] is not None:
        course = "goes from {first_loss:.4g} at step {first} to" if row["first"] < row["last"] else "is"
        clauses.append(f"the loss {course} {{last_loss:.4g}} at step {{last}}")
    if row["broken"] is not None:
        clauses.append("the loss or the gradient norm is not finite at step {broken}")
    elif row["val_loss"] is not None:
        clauses.append("the last validation loss is {val_loss:.4g}")
    if row["slowest"] is not None:
        clauses.append("the median step takes {median_s:.3g} s, and step {slowest} the longest, {slowest_s:.3g} s")
    return "; ".join(clauses).format(**row).capitalize() + "." if clauses else "No loss or step time was recorded."
