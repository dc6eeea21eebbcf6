"""What got faster or slower between two sources, and whether by more than noise."""

from dataclasses import replace
from typing import Literal

import pyarrow as pa

from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.database import connect, literal
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.stages import has_stages, stage_work
from moescope.analysis.timeline.steps import step_times
from moescope.planning.errors import CannotAnswer

By = Literal["step", "stage", "range", "kernel"]
KINDS: tuple[By, ...] = ("step", "stage", "range", "kernel")
FEWEST_STEPS = 5  # With fewer, "within noise" says more about the sample than about the change.

# Student's t at 97.5%, for 1 to 30 degrees of freedom.
_T = [
    12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201, 2.179, 2.160, 2.145, 2.131,
    2.120, 2.110, 2.101, 2.093, 2.086, 2.080, 2.074, 2.069, 2.064, 2.060, 2.056, 2.052, 2.048, 2.045, 2.042,
]  # fmt: skip

# Rounded, since sums that are equal differ in their last bits by the order of adding.
_LARGEST = "round(abs(change_ms), 6) DESC, round(a_ms, 6) DESC, name"
# Welch's interval for the difference of two means. A name that a step lacks took no time in that step.
_COMPARE = f"""
    WITH sides AS (
        SELECT side, kind, name, steps, sum(ms) / steps AS mean, sum(instances) / steps AS instances,
               greatest(sum(ms * ms) - sum(ms) ** 2 / steps, 0) / nullif(steps - 1, 0) / steps AS spread
        FROM samples GROUP BY side, kind, name, steps),
    paired AS (
        SELECT kind, name, a.mean AS a_ms, b.mean AS b_ms, coalesce(b_ms, 0) - coalesce(a_ms, 0) AS change_ms,
               100 * change_ms / nullif(a_ms, 0) AS change_pct,
               floor(coalesce((a.spread + b.spread) ** 2
                     / nullif(a.spread ** 2 / (a.steps - 1) + b.spread ** 2 / (b.steps - 1), 0), 1) + 1e-9) AS freedom,
               coalesce({_T}[freedom::BIGINT], 1.96 + 2.5 / freedom) * sqrt(a.spread + b.spread) AS noise_ms,
               a.instances AS a_instances, b.instances AS b_instances
        FROM (FROM sides WHERE side = 'a') a FULL JOIN (FROM sides WHERE side = 'b') b USING (kind, name))
    SELECT * EXCLUDE (freedom),
           CASE WHEN a_ms IS NULL THEN 'appeared' WHEN b_ms IS NULL THEN 'vanished'
                WHEN abs(change_ms) < 1e-6 THEN 'same' WHEN abs(change_ms) <= noise_ms THEN 'noise'
                WHEN change_ms > 0 THEN 'slower' ELSE 'faster' END AS verdict
    FROM paired
    QUALIFY $top = 0 OR row_number() OVER (PARTITION BY kind ORDER BY {_LARGEST}) <= $top
    ORDER BY list_position({list(KINDS)}, kind), {_LARGEST}"""


def diff(
    a: Source,
    b: Source,
    where: Selection = ALL,
    by: By | None = None,
    top: int = 10,
    fail_above: float | None = None,
    force: bool = False,
) -> Report:
    """Compare the time of a step on the mean rank. The first row is the step itself, which `fail_above` judges."""
    samples = []
    notes: list[str] = []
    timed = {"a": step_times(a, where), "b": step_times(b, where)}
    for side, source in (("a", a), ("b", b)):
        # Steps that were asked for by number count, steady or not.
        steps = timed[side].table if where.step is not None else timed[side].table.filter(timed[side].table["steady"])
        if not steps.num_rows:
            raise CannotAnswer(f"{' '.join(timed[side].notes)} That leaves no step. Record more, or give --step.")
        for kind in KINDS:
            if kind in (by or kind, "step") and (table := _samples(source, where, kind, steps)) is not None:
                samples.append((side, kind, table))
        notes += source.answer(steps, timed[side].notes if where.step is None else ()).notes

    shared = [kind for kind in KINDS if sum(kind == held for _, held, _ in samples) == 2]
    if by and by not in shared:
        raise CannotAnswer(f"{a.path} and {b.path} do not both have times by {by}. Leave out --by.")
    with connect() as db:
        parts = []
        for index, (side, kind, table) in enumerate(sample for sample in samples if sample[1] in shared):
            db.register(f"part{index}", table)
            parts.append(f"SELECT '{side}' AS side, '{kind}' AS kind, name, ms, instances, steps FROM part{index}")
        db.execute(f"CREATE VIEW samples AS {' UNION ALL '.join(parts)}")
        table = db.sql(_COMPARE.replace("$top", literal(top))).to_arrow_table()
        on_both = "SELECT name FROM samples WHERE kind = 'kernel' GROUP BY name HAVING count(DISTINCT side) = 2"
        common = db.sql(on_both).limit(1).fetchall()

    counted = [table["steps"][0].as_py() for _, kind, table in samples if kind == "step"]
    marked = [report.table["step"].null_count == 0 for report in timed.values()]
    unlike = _unlike(a, b, marked, "kernel" in shared and not common)
    if unlike and not force:
        raise CannotAnswer(
            f"{a.path} and {b.path} are unlike: {'; '.join(unlike)}. To compare them anyway, add --force."
        )
    notes = [
        f"Times are a step's on {a.device}: the mean of {counted[0]} step(s) in A and {counted[1]} in B.",
        *(f"They are unlike: {difference}." for difference in unlike),
        *notes,
    ]
    if min(counted) < 2:
        notes.append("With one step on a side, noise cannot be told from change.")
    report = Report(table, tuple(dict.fromkeys(notes)))
    return report if fail_above is None else _judge(report, (a, b), min(counted), fail_above)


def _samples(source: Source, where: Selection, kind: By, steps: pa.Table) -> pa.Table | None:
    """A row for each name in each step: `ms`, `instances`, and how many `steps` there are."""
    if kind == "step":
        count = steps.num_rows
        return pa.table(
            {"name": ["step"] * count, "ms": steps["time_ms"], "instances": [1] * count, "steps": [count] * count}
        )
    numbers = steps["step"].drop_null().to_pylist()
    if kind == "stage":
        if not has_stages(source):
            return None
        work, _ = stage_work(source, where)
        rows = f"SELECT rank, step, concat_ws(' ', stage, phase) AS name, adds_ns AS ns FROM ({work})"
        tables = [*work.tables]
        rows += " WHERE stage IS NOT NULL AND adds_ns IS NOT NULL"
        if source.has("timing") and source.on_gpu:  # A run's capture is of a step that is not steady.
            numbers = []
    elif not source.contents.traces:
        return None
    else:
        numbers = [] if source.has("metrics") else numbers
        if kind == "range":
            tables = ["ranges"]
            ns = "gpu_ns" if source.on_gpu else "end_ns - start_ns"
            rows = f"SELECT rank, step, name, {ns} AS ns FROM ranges WHERE marks IS NULL AND NOT name LIKE 'rank=%'"
        else:
            ns, table = ("end_ns - start_ns", "kernels") if source.on_gpu else ("self_ns", "operators")
            rows = f"SELECT rank, step, name, {ns} AS ns FROM {table}"
            tables = [table]
    if numbers:
        chosen = f"step IN (SELECT unnest({literal(numbers)}))"
    elif source.has("steps"):
        chosen = "step IN (SELECT step FROM steps WHERE whole)"
        tables.append("steps")
    else:
        chosen = "true"
    try:
        table = source.query(
            tables,
            f"""
            WITH chosen AS (FROM ({rows}) WHERE {chosen}),
                 size AS (SELECT greatest(count(DISTINCT rank), 1) AS ranks, greatest(count(DISTINCT step), 1) AS steps
                          FROM chosen)
            SELECT name, sum(ns) / 1e6 / ranks AS ms, count(*) / ranks AS instances, steps
            FROM chosen, size GROUP BY name, step, ranks, steps""",
            where,
        )
    except CannotAnswer:  # The selection is of steps that this record does not hold.
        return None
    return table if table.num_rows else None


def _unlike(a: Source, b: Source, marked: list[bool], disjoint: bool) -> list[str]:
    found = []
    named = "an unnamed GPU" not in (a.device, b.device) or "CPU" in (a.device, b.device)
    if named and a.device != b.device:
        found.append(f"A ran on {a.device} and B on {b.device}")
    if marked[0] != marked[1]:
        found.append(f"only {'A' if marked[0] else 'B'} marks its steps")
    if disjoint:
        found.append("they share no kernel")
    if a.run and b.run:
        configs = [config if isinstance(config := run.info.get("config"), dict) else {} for run in (a.run, b.run)]
        if configs[0].get("model") != configs[1].get("model"):
            found.append("their models differ")
        for key in ("global_batch", "seq_len"):
            first, second = ((config.get("train") or {}).get(key) for config in configs)
            if first != second:
                found.append(f"train.{key} is {first} in A and {second} in B")
    elif a.contents.traces and b.contents.traces:
        first, second = (source.query("ranks", "SELECT DISTINCT rank FROM ranks").num_rows for source in (a, b))
        if first != second:
            found.append(f"A has {first} rank(s) and B has {second}")
    return found


def _judge(report: Report, sources: tuple[Source, Source], fewest: int, limit_pct: float) -> Report:
    for source in sources:
        if source.contents.traces and source.capture.partial:
            raise CannotAnswer(
                f"{source.path} is cut short, and no gate passes on a partial capture. Capture it again."
            )
    step = report.rows[0]
    if step["change_pct"] is None:
        raise CannotAnswer(
            f"{sources[0].path}: its step takes no time, so a change has no percentage. Capture it again."
        )
    said = f"The step changed by {step['change_pct']:+.2f}%, against a limit of {limit_pct:+g}%"
    within_noise = step["change_pct"] > limit_pct and step["verdict"] == "noise"
    if within_noise and (fewest < FEWEST_STEPS or limit_pct < 0):
        raise CannotAnswer(f"{said}, but these steps cannot tell that from noise. Record more steps.")
    said += f", which is within the noise of ±{step['noise_ms']:.3f} ms." if within_noise else "."
    return replace(report, notes=(*report.notes, said), passed=step["change_pct"] <= limit_pct or within_noise)
