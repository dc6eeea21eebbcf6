"""What the machine's own readings say of a rank against its peers, and of one run against another."""

from typing import Any

from moescope.analysis.costs.devices import SLOWER
from moescope.analysis.sources.database import literal
from moescope.analysis.sources.source import Source

# Readings come every few seconds, so those of the steps around count too. A power cap follows from the job's own work.
_READINGS = """
    SELECT count(*) AS readings, avg(sm_clock_mhz) AS clock_mhz, max(temperature_c) AS temperature_c,
           min(power_limit_w) AS power_limit_w, string_agg(DISTINCT throttle, ',') AS throttle,
           coalesce(bool_or(regexp_matches(throttle, 'thermal|hw_')), false) AS is_throttled,
           max(uncorrected_errors) AS errors, avg(cpu_wait_pct) AS cpu_wait_pct
    FROM machine WHERE step BETWEEN {first} - 1 AND {last} + 1 AND {ranks}"""
_CORE_WAIT = "SELECT 1e3 * avg(cpu_wait_s) FROM rank_steps WHERE step BETWEEN {first} AND {last} AND {ranks}"


def _readings(source: Source, steps: list[int], ranks: str = "true") -> dict[str, Any]:
    """Empty for a source that has none of these steps."""
    span = {"first": min(steps, default=0), "last": max(steps, default=-1), "ranks": ranks}
    found: dict[str, Any] = {}
    if source.has("machine"):
        (row,) = source.query("machine", _READINGS.format(**span)).to_pylist()
        found |= {name: value for name, value in row.items() if value is not None and row["readings"]}
    if (
        source.has("rank_steps")
        and (ms := source.query("rank_steps", _CORE_WAIT.format(**span))[0][0].as_py()) is not None
    ):
        found["core_wait_ms"] = ms
    return found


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
    return text + (f" It has uncorrected memory errors: {own['errors']:,}." if own.get("errors") else "")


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
        waited_ms = b["core_wait_ms"] - a["core_wait_ms"]
        if abs(waited_ms) > SLOWER * step_ms and 2 * waited_ms * change_ms > change_ms**2:
            return (
                f"a rank waited {a['core_wait_ms']:,.1f} ms a step for a core in A, and {b['core_wait_ms']:,.1f} in B"
            )
    if "clock_mhz" in known and abs(b["clock_mhz"] / a["clock_mhz"] - 1) > SLOWER:
        is_imposed = a["is_throttled"] or b["is_throttled"] or a.get("power_limit_w") != b.get("power_limit_w")
        if is_imposed or not (a.get("throttle") or b.get("throttle")):
            return f"the GPUs ran at {a['clock_mhz']:,.0f} MHz in A, and at {b['clock_mhz']:,.0f} in B"
    return ""
