"""What each rank's machine reported while the steps ran: its GPU's clock, power and temperature, and its CPU."""

from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.step.pieces import query

# Readings come every few seconds, so those of the steps around count too.
_OF_MACHINE = """
    SELECT rank, avg(sm_clock_mhz) AS clock_mhz, max(temperature_c) AS temperature_c, avg(power_w) AS power_w,
           min(power_limit_w) AS power_limit_w, string_agg(DISTINCT nullif(throttle, ''), ',') AS throttle,
           max(uncorrected_errors) AS uncorrected_errors, avg(cpu_wait_pct) AS cpu_wait_pct,
           avg(host_cpu_pct) AS host_cpu_pct, count(*) AS readings
    FROM machine WHERE step BETWEEN $first - 1 AND $last + 1 AND {ranks} GROUP BY rank ORDER BY rank"""
_EXTREMES = """
    SELECT arg_min(rank, clock_mhz) AS slowest, min(clock_mhz) AS clock_mhz, median(clock_mhz) AS usual_mhz,
           arg_max(rank, cpu_wait_pct) AS starved, max(cpu_wait_pct) AS wait_pct, median(cpu_wait_pct) AS usual_pct
    FROM readings"""


def machine_readings(source: Source, where: Selection = ALL) -> Report:
    """A row for each rank, over the span of the selected steps. A GPU's columns are null on a CPU."""
    hint = "record the job for some seconds, with `nvidia-ml-py` installed for its GPUs' readings"
    if not source.has("machine"):
        raise source.lacks("readings of its machines", hint)
    spans = where.spans().get("step", ((0, 2**31 - 2),))
    sql = _OF_MACHINE.format(ranks=where.condition(["rank"]))
    table = source.query("machine", sql, first=min(spans)[0], last=max(high for _, high in spans))
    if not table.num_rows:
        raise source.lacks("readings of its machines in the selection", "select more steps")
    (row,) = query(_EXTREMES, readings=table).to_pylist()
    sentences = []
    if row["clock_mhz"] is not None:
        sentences.append(
            "Rank {slowest} has the lowest GPU clock: {clock_mhz:,.0f} MHz, against a median of {usual_mhz:,.0f}."
        )
    if row["wait_pct"] is not None:
        sentences.append(
            "Rank {starved} waits most for a core: {wait_pct:.1f}% of the time, against a median of {usual_pct:.1f}%."
        )
    headline = " ".join(sentences).format(**row) or "Its machines reported neither a clock nor waits for a core."
    return source.answer(table, headline=headline)
