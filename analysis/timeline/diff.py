"""What got faster or slower between two sources, and whether by more than noise."""

from dataclasses import replace
from typing import Any

import pyarrow as pa

from moescope.analysis.live.status import unhealthy
from moescope.analysis.report import Note, Report, counted
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.step.pieces import query
from moescope.analysis.timeline import diff_samples
from moescope.analysis.timeline.diff_samples import By
from moescope.analysis.timeline.readings import unlike_conditions
from moescope.planning.errors import CannotAnswer

_PARTS: tuple[By, ...] = ("stage", "range", "kernel")
FEWEST_STEPS = 5  # With fewer, "within noise" says more about the sample than about the change.

# Rounded, since sums that are equal differ in their last bits by the order of adding.
_LARGEST = "round(abs(change_ms) * calls, 6) DESC, round(a_ms, 6) DESC, name"
# Welch's interval for the difference of two means.
_COMPARE = """
    WITH sides AS (
        SELECT side, list_position({kinds}, kind) AS place, kind, per, name, count, ms / count AS mean,
               CASE per WHEN 'call' THEN count ELSE instances / count END AS instances,
               greatest(squares - ms ** 2 / count, 0) / nullif(count - 1, 0) / count AS variance
        FROM (SELECT 'a' AS side, * FROM a UNION ALL SELECT 'b', * FROM b)
        QUALIFY count(DISTINCT side) OVER (PARTITION BY kind) = 2),
    paired AS (
        SELECT kind, name, a.mean AS a_ms, b.mean AS b_ms, coalesce(b_ms, 0) - coalesce(a_ms, 0) AS change_ms,
               100 * change_ms / nullif(a_ms, 0) AS change_pct,
               floor(coalesce((a.variance + b.variance) ** 2
                     / nullif(a.variance ** 2 / (a.count - 1) + b.variance ** 2 / (b.count - 1), 0), 1) + 1e-9) AS dof,
               {t_quantiles}[least(dof, 1000)::BIGINT] * sqrt(a.variance + b.variance) AS noise_ms,
               a.instances AS a_instances, b.instances AS b_instances, place, per,
               least(a.count, b.count) AS fewest, CASE per WHEN 'call' THEN fewest ELSE 1 END AS calls
        FROM (FROM sides WHERE side = 'a') a FULL JOIN (FROM sides WHERE side = 'b') b USING (place, kind, per, name))
    FROM paired ORDER BY place"""
_LARGEST_ROWS = f"""
    SELECT kind, name, a_ms, b_ms, change_ms, change_pct, noise_ms, a_instances, b_instances,
           CASE WHEN per = 'capture' AND NOT {{equal_work}} OR NOT {{is_fair}} THEN NULL
                WHEN a_ms IS NULL THEN 'appeared' WHEN b_ms IS NULL THEN 'vanished'
                WHEN abs(change_ms) < 1e-6 THEN 'same' WHEN abs(change_ms) <= noise_ms THEN 'noise'
                WHEN change_ms > 0 THEN 'slower' ELSE 'faster' END AS verdict, per
    FROM compared WHERE kind <> 'idle' OR a_ms > 0 OR b_ms > 0
    QUALIFY {{top}} = 0 OR row_number() OVER (PARTITION BY kind ORDER BY {_LARGEST}) <= {{top}}
    ORDER BY place, {_LARGEST}"""
# Stages add up to all but the idle time, and so nearly do kernels.
_EXPLAINED = """
    SELECT sum(change_ms) FROM compared WHERE kind IN ('stage', 'kernel') AND per <> 'call'
    GROUP BY place ORDER BY place LIMIT 1"""
_NO_SHARED_KERNEL = "SELECT 1 FROM compared WHERE kind = 'kernel' HAVING bool_and(a_ms IS NULL OR b_ms IS NULL)"


def diff(
    a: Source,
    b: Source,
    where: Selection = ALL,
    by: By | None = None,
    top: int = 10,
    fail_above: float | None = None,
    force: bool = False,
) -> Report:
    """Compare equal work on the mean rank. `fail_above` judges the first row: the step, or what stands for it."""
    marked = [diff_samples.marks_steps(source) for source in (a, b)]
    _refuse_unlike(a, b, unlike := _unlike(a, b, marked), force)
    kinds: list[By] = [kind for kind in ("idle", *_PARTS) if by in (None, kind)]
    measured = (diff_samples.by_step if all(marked) else diff_samples.without_steps)(a, b, where, kinds)
    in_a, in_b = (pa.concat_tables(side, promote_options="permissive") for side in measured.sides)
    sql = _COMPARE.format(kinds=in_a["kind"].unique().to_pylist(), t_quantiles=_t_quantiles())
    compared = query(sql, a=in_a, b=in_b)
    if by in _PARTS and by not in compared["kind"].to_pylist():
        fact = f"{a.path} and {b.path} do not both have times of equal work by {by}."
        raise CannotAnswer(Note(fact, "by", "Leave out {}."))
    if query(_NO_SHARED_KERNEL, compared=compared).num_rows:
        _refuse_unlike(a, b, unlike := [*unlike, "they share no kernel"], force)

    (whole,), conditions = compared.slice(0, 1).to_pylist(), ""
    if measured.steps:
        sides = list(zip((a, b), measured.steps, strict=True))
        conditions = unlike_conditions(sides, whole["a_ms"], whole["change_ms"])
    sql = _LARGEST_ROWS.format(top=top, equal_work=measured.equal_work, is_fair=not conditions)
    table = query(sql, compared=compared)
    problems = [f"{source.path}: {problem}" for source in (a, b) if (problem := unhealthy(source))]
    notes = [*problems, *measured.notes, *(f"They are unlike: {difference}." for difference in unlike)]
    notes += [note for source in (a, b) for note in source.answer(table).notes]
    if whole["fewest"] < 2 and measured.equal_work:
        notes.append(f"With one {whole['per']} on a side, noise cannot be told from change.")
    explained = query(_EXPLAINED, compared=compared)[0].to_pylist()
    headline = _headline(table.slice(0, 1).to_pylist()[0], conditions, next(iter(explained), None))
    report = Report(table, tuple(dict.fromkeys(notes)), headline=headline)
    if fail_above is None:
        return report
    if conditions:
        raise CannotAnswer(f"{a.path} and {b.path}: {headline} Run both again under the same conditions.")
    if problems and where.step is None:
        advice = Note("A job that went wrong passes no gate.", "step", "To judge some of its steps, name them with {}.")
        return replace(report, notes=(*report.notes, advice), passed=False)
    return _judge(report, (a, b), whole["fewest"], fail_above)


def _t_quantiles() -> list[float]:
    """Student's t for an interval of 95%, at 1 to 1,000 degrees of freedom."""
    from scipy.special import stdtrit  # Importing it takes as long as most questions do.

    return stdtrit(range(1, 1001), 0.975).tolist()


def _headline(whole: dict[str, Any], conditions: str, explained_ms: float | None) -> str:
    times = f"a {whole['per']} takes {whole['a_ms']:,.3f} ms in A and {whole['b_ms']:,.3f} in B"
    if conditions:
        return f"No verdict, since the conditions differ: {conditions}. Under them, {times}."
    if whole["verdict"] is None:
        return "No verdict, since they hold no equal work."
    if whole["verdict"] in ("noise", "same"):
        return f"No change beyond noise: {times}."
    headline = f"B is {whole['verdict']}: {times} ({whole['change_pct'] or 0:+.1f}%)."
    if explained_ms is not None and abs(whole["change_ms"] - explained_ms) > abs(whole["change_ms"]) / 2:
        headline += f" Most of that is unexplained: the timed work changed by {explained_ms:+,.3f} ms."
    return headline


def _refuse_unlike(a: Source, b: Source, differences: list[str], force: bool) -> None:
    if differences and not force:
        fact = f"{a.path} and {b.path} are unlike: {'; '.join(differences)}."
        raise CannotAnswer(Note(fact, "force", "To compare them anyway, add {}."))


def _unlike(a: Source, b: Source, marked: list[bool]) -> list[str]:
    found = []
    named = "an unnamed GPU" not in (a.device, b.device) or "CPU" in (a.device, b.device)
    if named and a.device != b.device:
        found.append(f"A ran on {a.device} and B on {b.device}")
    if marked[0] != marked[1]:
        found.append(f"only {'A' if marked[0] else 'B'} marks its steps")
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
            found.append(f"A has {counted(first, 'rank')} and B has {second}")
    return found


def _judge(report: Report, sources: tuple[Source, Source], fewest: int, limit_pct: float) -> Report:
    for source in sources:
        if source.contents.traces and source.capture.partial:
            raise CannotAnswer(
                f"{source.path} is cut short, and no gate passes on a partial capture. Capture it again."
            )
    step = report.rows[0]
    if step["verdict"] is None:
        raise CannotAnswer(
            f"{sources[0].path} and {sources[1].path} hold no equal work to judge. Mark steps with a range `step=N`, "
            "or call the PyTorch profiler's `step()`."
        )
    if step["change_pct"] is None:
        raise CannotAnswer(
            f"{sources[0].path}: its step takes no time, so a change has no percentage. Capture it again."
        )
    verdict = f"The {step['per']} changed by {step['change_pct']:+.2f}%, against a limit of {limit_pct:+g}%"
    within_noise = step["change_pct"] > limit_pct and step["verdict"] == "noise"
    if within_noise and (fewest < FEWEST_STEPS or limit_pct < 0):
        raise CannotAnswer(f"{verdict}, but these steps cannot tell that from noise. Record more steps.")
    verdict += f", which is within the noise of ±{step['noise_ms']:.3f} ms." if within_noise else "."
    return replace(report, notes=(*report.notes, verdict), passed=step["change_pct"] <= limit_pct or within_noise)
