"""Whether two runs train alike."""

import math
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from moescope.analysis.live.status import unhealthy
from moescope.analysis.report import Note, Report, counted
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources import layout
from moescope.analysis.sources.database import connect
from moescope.analysis.sources.source import Source
from moescope.planning.config import to_dict
from moescope.planning.errors import CannotAnswer, InputError

TOLERANCE = 5e-3
GRAD_TOLERANCE_FACTOR = 10  # The loss is a mean over all tokens, but single tokens move the gradient norm.
ROUTING_PCT = 1.0  # Rounding alone flips a few near ties. More of a layer's load than this is another routing.
# With any of these changed, the two runs' steps are not the same experiment, however close their losses lie.
IDENTITY = (
    "model.",
    "train.seed",
    "train.global_batch",
    "train.seq_len",
    "data.mask_documents",
    "data.fingerprint",
    "init",
)
_NO_EFFECT = ("record.", "log.", "data.path", "train.checkpoint_every", "train.keep_checkpoints", "parallel.timeout_s")

# A value that is not finite, or that only one run has, is infinitely far from the other's.
_APART_PCT = """
    CREATE MACRO apart_pct(a, b) AS
    CASE WHEN a IS NULL AND b IS NULL THEN NULL
         WHEN NOT coalesce(isfinite(a) AND isfinite(b), false) THEN 'inf'::DOUBLE
         WHEN a = b THEN 0 ELSE 100 * abs(b - a) / abs(a) END"""
_COMPARED = """
    SELECT step, a.loss AS a_loss, b.loss AS b_loss, apart_pct(a.loss, b.loss) AS loss_diff_pct,
           a.grad_norm AS a_grad_norm, b.grad_norm AS b_grad_norm,
           CASE WHEN {has_norms} THEN apart_pct(a.grad_norm, b.grad_norm) END AS grad_norm_diff_pct, routing_moved_pct,
           CASE WHEN loss_diff_pct > 100 * {tolerance} THEN 'loss'
                WHEN grad_norm_diff_pct > 100 * {grad_tolerance} THEN 'grad_norm' END AS departs
    FROM a JOIN b USING (step) LEFT JOIN ({routing}) USING (step) ORDER BY step"""
_WORST = f"""
    SELECT min(step) FILTER (departs IS NOT NULL), min(step) FILTER (routing_moved_pct > {ROUTING_PCT}),
           max(loss_diff_pct), max(grad_norm_diff_pct)
    FROM compared"""
_MOVED = """
    SELECT step, max(moved) AS routing_moved_pct FROM (
        SELECT step, 100 * sum(abs(coalesce(a.assignments, 0) - coalesce(b.assignments, 0)))
                     / nullif(sum(a.assignments) + sum(b.assignments), 0) AS moved
        FROM ({0}) a FULL JOIN ({1}) b USING (step, layer, expert) GROUP BY step, layer)
    GROUP BY step"""


def validate(
    a: Source,
    b: Source,
    where: Selection = ALL,
    tolerance: float = TOLERANCE,
    grad_tolerance: float | None = None,
    top: int = 100,
) -> Report:
    """Compare loss and gradient norm, relative to A's, at each shared step. The first note is the verdict's reason."""
    grad_tolerance = GRAD_TOLERANCE_FACTOR * tolerance if grad_tolerance is None else grad_tolerance
    for option, value in (("--tolerance", tolerance), ("--grad-tolerance", grad_tolerance)):
        if not 0 <= value < math.inf:
            raise InputError(f"{option} {value} is not a relative difference. Give one such as 5e-3.")
    steps = Selection(step=where.step)
    metrics = [_metrics(source, steps) for source in (a, b)]
    if (spans := [_averaged_steps(source) for source in (a, b)])[0] != spans[1]:
        raise CannotAnswer(
            f"A loss of {a.path} is the mean of {counted(spans[0], 'step')}, and one of {b.path} of {spans[1]}. "
            "Log both at the same interval."
        )
    has_norms = all(table["grad_norm"].null_count < table.num_rows for table in metrics)
    moved = _moved(a, b, steps)
    routing = moved or "SELECT 0 AS step, NULL::DOUBLE AS routing_moved_pct"
    sql = _COMPARED.format(has_norms=has_norms, tolerance=tolerance, grad_tolerance=grad_tolerance, routing=routing)
    with connect() as db:
        db.register("a", metrics[0])
        db.register("b", metrics[1])
        table = db.execute(_APART_PCT).sql(sql).to_arrow_table()
        db.register("compared", table)
        first, rerouted, loss_pct, norm_pct = db.sql(_WORST).fetchall()[0]
    if not (shared := table["step"].to_pylist()):
        held = [f"{table['step'][0]} to {table['step'][-1]}" for table in metrics]
        raise CannotAnswer(
            f"{a.path} has a loss at steps {held[0]} and {b.path} at {held[1]}, and they share none. "
            "Train both over the same steps."
        )

    at = len(shared) if first is None else shared.index(first)
    changed = dict(_differences(a, b))
    # A copy with renumbered experts has another folder. The first step's loss shows whether it has the same weights.
    if is_renumbered := moved is not None and layout.expert_id_sql(b, a, "expert") != "expert":
        changed = {key: description for key, description in changed.items() if not key.startswith("init")}
    verdicts: list[str] = []
    if unlike := [description for key, description in changed.items() if key.startswith(IDENTITY)]:
        verdicts.append(f"They are not one experiment, so they cannot pass: {'; '.join(unlike)}.")
    if first is not None:
        verdicts.append(_departure(table.slice(at, 1).to_pylist()[0], tolerance, grad_tolerance))
    for source in (a, b) if not steps else ():
        for problem in filter(None, [unhealthy(source), " ".join(source.faults)]):
            verdicts.append(Note(problem, "step", "To judge only some of its steps, name them with {}."))
    notes = verdicts.copy() or [
        f"They train alike over {counted(len(shared), 'step')}: the loss differs by {loss_pct:.2g}% at most"
        + (f", and the gradient norm by {norm_pct:.2g}%." if has_norms else ". There is no gradient norm to compare.")
    ]
    notes.append(_routing_note(rerouted, first) if moved else "Routing is not compared: they share no experts' load.")
    if others := [description for key, description in changed.items() if not key.startswith(IDENTITY + _NO_EFFECT)]:
        notes.append(f"Settings that differ: {'; '.join(others)}.")
    if is_renumbered:
        notes.append("B's experts are renumbered, and are compared under A's ids.")
    if not (a.config and b.config):
        notes.append("Seed, data and model are compared only as far as both sources state them.")
    if a.path.resolve() == b.path.resolve():
        notes.append("A and B are the same run.")
    if len(shared) == 1:
        notes.append("One step cannot show a wrong update. Train both for longer.")
    if any(losses.num_rows > len(shared) for losses in metrics):
        notes.append(f"Only the shared steps count: A has {metrics[0].num_rows} and B {metrics[1].num_rows}.")
    if 0 < top < len(shared):
        table = table.slice(max(min(at - top // 2, len(shared) - top), 0), top)
        notes.append(Note(f"All {len(shared)} steps were judged, and {top} are shown.", "top", "{} 0 shows all."))
    return Report(table, tuple(notes), passed=not verdicts, headline=notes[0])


def _metrics(source: Source, steps: Selection) -> pa.Table:
    hint = "train with moescope, or give the recorder `metrics(loss=...)` in each step"
    source.require("metrics", hint)
    sql = "SELECT step, loss, grad_norm FROM metrics WHERE loss IS NOT NULL ORDER BY step"
    table = source.query("metrics", sql, steps)
    if not table.num_rows:
        raise source.lacks("losses", hint)
    return table


def _averaged_steps(source: Source) -> int:
    if source.log and source.log.averages_loss:
        return source.row("metrics", "SELECT mode(steps) FROM metrics")[0]
    return 1


def _moved(a: Source, b: Source, steps: Selection) -> str | None:
    """A query for the share of assignments that must move to make the loads equal, in each step's worst layer."""
    if not (a.has("load") and b.has("load")) or layout.sizes(a) != layout.sizes(b):
        return None
    load_a, load_b = (f"FROM ({source.definition('load')}) WHERE {steps.condition()}" for source in (a, b))
    return _MOVED.format(load_a, f"SELECT * REPLACE ({layout.expert_id_sql(b, a, 'expert')} AS expert) {load_b}")


def _departure(row: dict[str, Any], tolerance: float, grad_tolerance: float) -> str:
    column = row["departs"]
    name, limit = ("loss", tolerance) if column == "loss" else ("gradient norm", grad_tolerance)
    first, second = ("missing" if (value := row[f"{side}_{column}"]) is None else f"{value:.6g}" for side in "ab")
    return (
        f"They depart at step {row['step']}: the {name} is {first} in A and {second} in B, "
        f"{row[f'{column}_diff_pct']:.3g}% apart against a tolerance of {100 * limit:g}%."
    )


def _routing_note(rerouted: int | None, departed: int | None) -> str:
    how = f"over {ROUTING_PCT:g}% of a layer's load moved"
    if rerouted is None:
        return f"Routing did not depart: in no step has {how}."
    if departed is None:
        return f"Routing departed at step {rerouted} ({how}), and the loss did not follow."
    if rerouted < departed:
        return f"Routing departed first, at step {rerouted} ({how}). Look at the router, or at rounding before it."
    if rerouted == departed:
        return f"Routing departed in the same step ({how})."
    return f"Routing departed only later, at step {rerouted}, so it is not the cause."


def _differences(a: Source, b: Source) -> Iterator[tuple[str, str]]:
    first, second = _settings(a), _settings(b)
    for key in (key for key in first if key in second and first[key] != second[key]):
        if key == "data.fingerprint":
            yield key, "their corpora differ"
        else:
            in_a, in_b = ("empty" if settings[key] == "" else settings[key] for settings in (first, second))
            yield key, f"{key} is {in_a} in A and {in_b} in B"


def _settings(source: Source) -> dict[str, Any]:
    """What run.json says of how a run was trained, by dotted key. Another trainer's may have any shape."""
    run, config = source.run.info if source.run else {}, source.config
    stated = to_dict(config) if config else run.get("config")
    settings = dict(_flattened(stated)) if isinstance(stated, dict) else {}
    if not config:
        settings |= dict(_flattened({key: run[key] for key in ("model", "seed") if key in run}))
        settings |= dict(_flattened(run.get("routing"), "model."))
        for key in [key for key in settings if key.endswith("seed")]:
            settings[f"train.seed ({key})"] = settings.pop(key)
    return settings | dict(_flattened({key: run[key] for key in ("data", "init") if key in run}))


def _flattened(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flattened(inner, f"{prefix}{key}.")
    else:
        yield prefix[:-1], value
