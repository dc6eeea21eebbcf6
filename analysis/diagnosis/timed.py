"""Keep the books from a run's `timing` table."""

import duckdb
import numpy as np

from moescope.analysis.diagnosis import peers
from moescope.analysis.diagnosis.ledger import Account, Ledger, Place, places, totals
from moescope.analysis.diagnosis.routing_cost import Fit, fit_experts
from moescope.analysis.diagnosis.spans import Sample, create_spans, sample
from moescope.analysis.selection import Selection
from moescope.analysis.sources.database import literal
from moescope.analysis.sources.derived.intervals import Cover
from moescope.analysis.sources.source import Source
from moescope.instrumentation.labels import COMM_STAGES
from moescope.planning.counts import attention_work

BETWEEN = "between stages"
# Between processes on a CPU an exchange takes the cores that compute: threads are woken and bytes are copied. That is
# no fault of a link, so each is allowed about twice what it takes in healthy runs. Parameters are the larger messages.
CPU_ALLOWANCE_MS = {"tokens": 2.0, "parameters": 10.0}

_WALLS = (
    "CREATE TEMP TABLE walls AS SELECT step, min(start_ns) AS start_ns, max(end_ns) AS end_ns FROM spans GROUP BY 1"
)
_CELLS = f"""
    CREATE TEMP TABLE cells AS
    WITH stages AS (
        SELECT step, rank, layer, stage AS what, sum(work_ms) AS ms
        FROM spans WHERE work_ms > 0 AND stage <> 'data' GROUP BY ALL
        UNION ALL SELECT step, rank, layer, 'mlp', -extra_ms FROM batches
        UNION ALL SELECT step, rank, NULL, '{BETWEEN}', (any_value(walls.end_ns) - any_value(walls.start_ns)) / 1e6
                         - sum(work_ms + pause_ms + transfer_ms + wait_ms)
                  FROM spans JOIN walls USING (step) GROUP BY step, rank
        UNION ALL SELECT step, rank, NULL, '{BETWEEN}', -ms FROM loose),
    summed AS (SELECT step, rank, layer, what, sum(ms) AS ms FROM stages GROUP BY ALL)
    -- Around a ring, attention also holds the wait for the other ranks' blocks.
    SELECT step, rank, layer, what, if(what = 'attention' AND {{cp}} > 1, min(ms) OVER ring, ms) AS ms,
           summed.ms AS whole_ms, concat(what, ' ', {{kind}}) AS kind, what = 'mlp' AND {{uncounted}} AS experts
    FROM summed WINDOW ring AS (PARTITION BY step, layer, what, rank // ({{cp}} * {{ep}}), rank % {{ep}})"""
# What pauses lie in no stage.
_LOOSE = """
    CREATE TEMP TABLE loose AS
    SELECT step, rank, greatest(sum(ms), 0) AS ms
    FROM (SELECT step, rank, (end_ns - start_ns) / 1e6 AS ms FROM pauses
          UNION ALL SELECT step, rank, -pause_ms - harmless_ms FROM spans) GROUP BY ALL"""


def timed_ledger(source: Source, where: Selection) -> tuple[Ledger, Fit | None]:
    chosen = sample(source, where)
    mesh, routed = chosen.mesh, source.has("dispatch") and chosen.mesh.ep > 1
    with source.open(["timing", *["dispatch", "placement"] * routed]) as db:
        create_spans(db, source, chosen)
        db.execute(f"{_WALLS}; {_LOOSE}")
        ledger = Ledger("timing", chosen.where, _step_ms(source, db, chosen), mesh.size, notes=chosen.notes)
        exchanges = {stage for (stage,) in db.sql("SELECT DISTINCT stage FROM spans").fetchall()} & {*COMM_STAGES}
        if not exchanges or mesh.size == 1:
            # No waiting is seen, but in synchronous training the others do wait for a rank that stands still.
            ledger.waiting_ms = ledger.step_ms
            ledger.gc, ledger.data = _pauses(db, ledger, chosen), _input(db, ledger, chosen)
            ledger.waiting_ms = 0
            return ledger, None

        fit = fit_experts(db, source, chosen) if routed else None
        db.execute("CREATE TEMP TABLE batches (step INT, rank INT, layer INT, extra_ms DOUBLE)")
        if fit:
            db.from_arrow(fit.batches.select(["step", "rank", "layer", "extra_ms"])).insert_into("batches")
        uncounted = not fit and mesh.ep > 1 and "combine" in exchanges
        kind = "layer" if mesh.dense_shards > 1 else _layer_kinds(source, db)
        db.execute(_CELLS.format(cp=mesh.cp, ep=mesh.ep, kind=kind, uncounted=uncounted))
        waits = "SELECT sum(wait_ms) + (SELECT sum(whole_ms - ms) FROM cells) FROM spans"
        ledger.waiting_ms = _number(db, waits) / len(chosen.steps) / ledger.ranks
        busy = dict(db.sql(f"SELECT rank, sum(ms) / {len(chosen.steps)} FROM cells GROUP BY rank").fetchall())

        ledger.gc = _pauses(db, ledger, chosen)
        ledger.data = _input(db, ledger, chosen)
        ledger.slow = _slow(db, ledger, chosen, busy)
        if fit:
            costs = [Place(row["rank"], row["layer"], row["experts"], row["cost_ms"]) for row in fit.layers]
            ledger.imbalance = Account(ledger.draw(fit.cost_ms), costs, ledger)
        elif uncounted:
            ledger.imbalance = peers.charge_spread(db, ledger)
        ledger.transfer = _transfers(db, ledger, chosen, on_cpu=source.device == "CPU")
        if mesh.pp > 1 and "pipeline" in exchanges:
            ledger.bubble = _bubble(db, ledger, chosen, busy)
    return ledger, fit


def _pauses(db: duckdb.DuckDBPyConnection, ledger: Ledger, chosen: Sample) -> Account:
    sql = f"""SELECT rank, layer, NULL, sum(ms) / {len(chosen.steps)}
              FROM (SELECT rank, layer, pause_ms AS ms FROM spans UNION ALL SELECT rank, NULL, ms FROM loose)
              GROUP BY ALL"""
    lost = places(db.sql(sql).fetchall())
    starts, ends = db.sql("SELECT start_ns, end_ns FROM pauses").fetchnumpy().values()
    if not lost or not (ends > starts).any():
        return ledger.charge([])
    # Pauses that ranks take at the same time hold the step up once.
    apart = Cover(starts, ends).within(starts.min(keepdims=True), ends.max(keepdims=True))[0] / (ends - starts).sum()
    return ledger.charge(lost, float(apart) * sum(place.ms for place in lost))


def _input(db: duckdb.DuckDBPyConnection, ledger: Ledger, chosen: Sample) -> Account | None:
    by_step = "SELECT step, rank, sum(work_ms) AS ms FROM spans WHERE stage = 'data' GROUP BY ALL"
    steps = len(chosen.steps)
    lost = places(db.sql(f"SELECT rank, NULL, NULL, sum(ms) / {steps} FROM ({by_step}) GROUP BY ALL").fetchall())
    peak = _number(db, f"SELECT sum(ms) / {steps} FROM (SELECT max(ms) AS ms FROM ({by_step}) GROUP BY step)")
    return ledger.charge(lost, peak) if lost else None


def _slow(db: duckdb.DuckDBPyConnection, ledger: Ledger, chosen: Sample, busy: dict[int, float]) -> Account:
    """Takes what it enters off `busy`, each rank's compute in a step, so that it is no heavy stage as well."""
    if not (excess := peers.slowest(db)):
        return Account(0, [], ledger)
    # A pipeline stage with less to do than another may be slower by that much for nothing.
    rank, each = excess[0].rank, chosen.mesh.dense_shards
    elsewhere = [ms for other, ms in busy.items() if other // each != rank // each]
    slow = peers.charge_slow(ledger, excess, busy[rank] - max(elsewhere, default=-np.inf))
    busy[rank] -= slow.cost_ms
    return slow


def _transfers(db: duckdb.DuckDBPyConnection, ledger: Ledger, chosen: Sample, on_cpu: bool) -> Account:
    total = "sum(transfer_ms)"
    if on_cpu:  # A slow link delays every message, and a busy machine only some.
        allowed = (
            f"CASE WHEN stage IN ('gather_params', 'reduce_grads') THEN {CPU_ALLOWANCE_MS['parameters']} "
            f"ELSE {CPU_ALLOWANCE_MS['tokens']} END"
        )
        total = f"least({total}, count(*) * greatest(quantile_disc(transfer_ms, 0.25) - any_value({allowed}), 0))"
    sql = f"""SELECT rank, layer, stage, sum(ms) / {len(chosen.steps)}
              FROM (SELECT rank, layer, stage, {total} AS ms FROM spans
                    GROUP BY rank, layer, stage, phase, microbatch) GROUP BY ALL"""
    lost = places(db.sql(sql).fetchall())
    # What reaches one stage of a pipeline late, it passes on late.
    piped = sum(place.ms for place in lost if place.what == "pipeline")
    rest = [place for place in lost if place.what != "pipeline"]
    peak = max(totals(rest, "rank").values(), default=0) + piped / chosen.mesh.dense_shards
    return ledger.charge(lost, peak)


def _bubble(db: duckdb.DuckDBPyConnection, ledger: Ledger, chosen: Sample, busy: dict[int, float]) -> Account:
    """No more than the schedule and the stages' unequal work account for: the rest of the waiting has other causes."""
    pp, steps = chosen.mesh.pp, len(chosen.steps)
    sql = f"SELECT sum(wait_ms) / {steps * ledger.ranks} FROM spans WHERE stage = 'pipeline'"
    waited = min(_number(db, sql), ledger.waiting_ms)
    stages = np.zeros(pp)
    np.add.at(stages, [rank // chosen.mesh.dense_shards % pp for rank in busy], list(busy.values()))
    stages /= chosen.mesh.dense_shards
    microbatches = _number(db, "SELECT count(DISTINCT microbatch) FROM spans")
    uneven = min(float(stages.max() - stages.mean()), waited)
    # Filling and draining take pp − 1 turns of a microbatch in 1F1B, and no schedule in use takes more.
    filling = min(waited - uneven, stages.max() * (pp - 1) / microbatches if microbatches else np.inf)
    heaviest = int(stages.argmax()) * chosen.mesh.dense_shards
    lost = [
        Place(heaviest, None, "uneven", uneven * ledger.ranks),
        *(Place(rank, None, "filling", filling) for rank in busy),
    ]
    return Account(ledger.draw(uneven + filling), lost, ledger)


def _layer_kinds(source: Source, db: duckdb.DuckDBPyConnection) -> str:
    """In a bare pipeline no two ranks hold the same layer, so layers that are built alike stand in for each other."""
    layers = db.sql("SELECT layer, bool_or(stage = 'mlp') FROM spans WHERE layer >= 0 GROUP BY layer").fetchall()
    config, kinds = source.config, []
    for layer, has_experts in layers:
        built: tuple[object, ...] = ()
        if config and layer < config.model.num_layers:
            built = (attention_work(config.model, layer, 1, config.train.seq_len).flops, config.recompute(layer))
        kinds.append(f"WHEN layer = {layer} THEN {literal(str((has_experts, *built)))}")
    return f"CASE {' '.join(kinds)} WHEN what <> '{BETWEEN}' THEN rank::VARCHAR END"


def _step_ms(source: Source, db: duckdb.DuckDBPyConnection, chosen: Sample) -> float:
    wall = _number(db, "SELECT avg(end_ns - start_ns) / 1e6 FROM walls")
    if not source.has("metrics"):
        return wall
    stated = source.query("metrics", f"SELECT avg(step_time_s) * 1e3 AS ms FROM metrics WHERE {chosen.condition}")[
        "ms"
    ][0].as_py()
    return stated or wall


def _number(db: duckdb.DuckDBPyConnection, sql: str) -> float:
    return float(db.sql(sql).fetchall()[0][0] or 0)
