"""What each rank's machine reported while the steps ran: and what that says of a slow rank or a slower run."""

import re
from typing import Any

from moescope.analysis.costs.devices import SLOWER
from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.database import literal
from moescope.analysis.sources.source import Source
from moescope.analysis.step.pieces import query

# Readings come every few seconds, so those of the steps around count too.
_OF_MACHINE = """
    SELECT {rank} AS rank, avg(sm_clock_mhz) AS clock_mhz, max(temperature_c) AS temperature_c, avg(power_w) AS power_w,
           min(power_limit_w) AS power_limit_w, string_agg(DISTINCT nullif(throttle, ''), ',') AS throttle,
           max(uncorrected_errors) AS uncorrected_errors, avg(cpu_wait_pct) AS cpu_wait_pct,
           avg(host_cpu_pct) AS host_cpu_pct, count(*) AS readings
    FROM machine WHERE step BETWEEN {first} - 1 AND {last} + 1 AND {ranks} GROUP BY 1 ORDER BY 1"""
_CORE_WAIT = """
    SELECT 1e3 * avg(cpu_wait_s) AS core_wait_ms FROM rank_steps WHERE step BETWEEN {first} AND {last} AND {ranks}"""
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
    first, last, ranks = min(spans)[0], max(high for _, high in spans), where.condition(["rank"])
    table = source.query("machine", _OF_MACHINE.format(rank="rank", first=first, last=last, ranks=ranks))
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


def readings_against_peers(source: Source, rank: int, steps: list[int], slow_ranks: list[int]) -> str:
    """Sentences to follow a slow rank's evidence, with a leading space. Empty without readings."""
    own = _readings(source, steps, f"rank = {rank}")
    peers = _readings(source, steps, f"NOT list_contains({literal(slow_ranks)}, rank)")
    forms = {
        "clock_mhz": "a GPU clock of {:,.0f} MHz ({:,.0f})",
        "temperature_c": "up to {} °C ({})",
        "power_limit_w": "a power limit of {:,.0f} W ({:,.0f})",
        "core_wait_ms": "{:,.1f} ms a step waiting for a core ({:,.1f})",
    }
    cited = [form.format(own[name], peers[name]) for name, form in forms.items() if name in own and name in peers]
    text = f" Its machine shows, with its peers' in brackets: {', '.join(cited)}." if cited else ""
    if throttle := own.get("throttle"):
        text += f" Its GPU reports throttling: {', '.join(sorted(set(throttle.split(','))))}."
    if errors := own.get("uncorrected_errors"):
        text += f" It has uncorrected memory errors: {errors:,}."
    return text


def short_of_cores(source: Source, steps: list[int], step_ms: float) -> str:
    """A sentence, if the ranks stood waiting for a core for so long that the step's time is the machine's."""
    waited_ms = _readings(source, steps).get("core_wait_ms", 0)
    if waited_ms < step_ms / 4:
        return ""
    return f"The mean rank waited {waited_ms:,.1f} ms of a {step_ms:,.1f} ms step for a core. Give the job its own."


def unlike_conditions(sides: list[tuple[Source, list[int]]], step_ms: float, change_ms: float) -> str:
    """How the machines differed during two sources' steps, if that could account for half of the change or more."""
    a, b = (_readings(source, steps) for source, steps in sides)
    known = a.keys() & b.keys()
    if "core_wait_ms" in known:
        in_a, in_b = a["core_wait_ms"], b["core_wait_ms"]
        if abs(in_b - in_a) > SLOWER * step_ms and 2 * (in_b - in_a) * change_ms > change_ms**2:
            return f"a rank waited {in_a:,.1f} ms a step for a core in A, and {in_b:,.1f} in B"
    if "clock_mhz" in known and abs(b["clock_mhz"] / a["clock_mhz"] - 1) > SLOWER:
        # A power cap follows from the job's own work, unless the limit itself differs.
        throttle = a.get("throttle", "") + b.get("throttle", "")
        if not throttle or re.search("thermal|hw_", throttle) or a.get("power_limit_w") != b.get("power_limit_w"):
            return f"the GPUs ran at {a['clock_mhz']:,.0f} MHz in A, and at {b['clock_mhz']:,.0f} in B"
    return ""


def _readings(source: Source, steps: list[int], ranks: str = "true") -> dict[str, Any]:
    """Those that are known, of these ranks together."""
    span = {"first": min(steps, default=0), "last": max(steps, default=-1), "ranks": ranks}
    queries = {"machine": _OF_MACHINE.format(rank="NULL", **span), "rank_steps": _CORE_WAIT.format(**span)}
    rows = [row for table, sql in queries.items() if source.has(table) for row in source.query(table, sql).to_pylist()]
    return {name: value for row in rows for name, value in row.items() if value is not None}
