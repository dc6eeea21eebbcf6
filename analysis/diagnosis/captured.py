"""Keep the books from a capture of GPUs."""

import duckdb
import numpy as np
import pyarrow as pa

from moescope.analysis.diagnosis import peers
from moescope.analysis.diagnosis.finding import ms
from moescope.analysis.diagnosis.ledger import UNEXPLAINED_PCT, Account, Ledger, Place, places, totals
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.columns import fetch, numbers, times_by_rank
from moescope.analysis.sources.database import literal
from moescope.analysis.sources.derived.intervals import Cover
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.basis import device_note
from moescope.analysis.timeline.breakdown import peer_notes
from moescope.planning.errors import CannotAnswer

HOST = "launching"
# A kernel spends some microseconds starting and draining whatever its size. Under this, they are a large part of it.
SMALL_GEMM_US = 20
WORTH_A_LOOK = 0.02  # Of the span. Below it, copies and waits for peers are not worth a second pass over the kernels.

# What the host was doing while the GPU had nothing to do. Where these overlap, the first is the root cause.
_PAUSE = r"(?i)^(python[ _])?gc\b|garbage.?collect"
_LOADER = r"(?i)dataloader|data.?(load|fetch|wait)|(get|next|load|fetch).?(batch|data)|batch.?generator|^data$"
_ALLOCATOR = r"^(cuda|hip|cu)(Malloc|Free|MemAlloc|MemFree|MemCreate|MemMap|MemUnmap|MemRelease)(_v\d+)?$"
_HOST_CAUSES = ("gc", "data", "allocator")
_HOST = f"""
    CREATE TEMP TABLE host AS
    WITH named AS (SELECT name, CASE WHEN regexp_matches(name, {literal(_PAUSE)}) THEN 'gc'
                                     WHEN regexp_matches(name, {literal(_LOADER)}) THEN 'data' END AS cause
                   FROM (SELECT DISTINCT name FROM ranges)),
    marked AS (SELECT rank, thread, start_ns, end_ns, CASE WHEN marks = 'stage' THEN stage ELSE cause END AS cause
               FROM ranges LEFT JOIN named USING (name))
    -- A loader that runs on a thread of its own holds nothing up.
    SELECT rank, start_ns, end_ns, cause FROM marked
    WHERE cause = 'gc' OR cause = 'data' AND (rank, thread) IN (SELECT (rank, thread) FROM tallies)
    UNION ALL SELECT rank, start_ns, end_ns, 'allocator' FROM calls WHERE regexp_matches(name, {literal(_ALLOCATOR)})"""
_TALLIES = f"""
    CREATE TEMP TABLE tallies AS
    SELECT rank, step, layer, thread, class, count(*) AS n, min(start_ns) AS start_ns, max(end_ns) AS end_ns,
           sum(end_ns - start_ns) AS time_ns, count(launch_end_ns) AS launched, sum(idle_between_ns) AS queued_ns,
           sum(end_ns - start_ns) FILTER (end_ns - start_ns < {SMALL_GEMM_US * 1000}) AS short_ns
    FROM activity WHERE rank IS NOT NULL GROUP BY ALL"""
# The stretches in which the GPU waited for the host. The one before a rank's first activity lies outside its span,
# and is looked at only for a pause or a batch. Next to a pipeline's transfer, the host too waits for the peer.
_GAPS = """
    SELECT rank, layer, start_ns - idle_ns AS start_ns, idle_launch_ns + idle_sync_ns AS length_ns,
           CASE WHEN {piped} THEN 'pipeline' WHEN idle_sync_ns > 0 THEN 'sync' ELSE 'launch' END AS cause
    FROM activity JOIN extents USING (rank) WHERE idle_launch_ns + idle_sync_ns > 0 AND start_ns > first_ns
    UNION ALL SELECT rank, NULL, min(start_ns), any_value(first_ns) - min(start_ns), 'before'
    FROM steps JOIN extents USING (rank) WHERE start_ns < first_ns AND end_ns > first_ns GROUP BY rank"""
_PIPED = """(rank, start_ns) IN (SELECT (rank, start_ns) FROM collectives WHERE pipeline)
            OR (rank, start_ns - idle_ns) IN (SELECT (rank, end_ns) FROM collectives WHERE pipeline)"""
# Ranks are compared on kernels that they ran equally often, since the stages of a pipeline run different ones.
_CELLS = """
    CREATE TEMP TABLE cells AS
    SELECT 0 AS step, rank, layer, coalesce(stage, class) AS what, concat_ws(' ', layer, stage, name, count(*)) AS kind,
           class = 'grouped_gemm' OR coalesce(stage = 'mlp', false) AND {routed} AS experts,
           sum(end_ns - start_ns) / {per} AS ms
    FROM activity WHERE class <> 'communication' AND kind IN ('kernel', 'graph') AND rank IS NOT NULL
    GROUP BY rank, layer, stage, class, name"""


def captured_ledger(source: Source, where: Selection) -> Ledger:
    where, notes = _stretch(source, where)
    with source.open(["activity", "collectives", "ranges", "calls", "steps"], where) as db:
        db.execute(_TALLIES)
        db.execute(
            "CREATE TEMP TABLE extents AS SELECT rank, min(start_ns) AS first_ns, "
            f"max(end_ns) - min(start_ns) AS span_ns FROM tallies GROUP BY rank; {_HOST}"
        )
        ranks, span_ns, launched, steps = db.sql(
            """
            SELECT count(*), avg(span_ns), (SELECT sum(launched) FROM tallies),
                   -- A sliver of a step at either end of the capture is not one.
                   (SELECT count(*) FROM (SELECT sum(n) AS n FROM tallies WHERE step IS NOT NULL GROUP BY step
                                          QUALIFY 2 * sum(n) >= max(sum(n)) OVER ()))
            FROM extents"""
        ).fetchall()[0]
        if not ranks:
            raise source.lacks("GPU kernels, only copies", "capture a stretch in which the job computes")
        per = max(steps, 1) * 1e6  # From nanoseconds in all to milliseconds a step.
        notes += ["It has no step markers, so costs are for the whole capture."] * (not steps)
        ledger = Ledger("capture", where, span_ns / per, ranks, notes=[device_note(source), *notes])

        def ask(what: str, ns: str, rows: str) -> list[Place]:
            return places(db.sql(f"SELECT rank, layer, {what}, sum({ns}) / {per} FROM {rows} GROUP BY ALL").fetchall())

        piped = ask("'filling'", "pipeline_ns", "collectives")
        late = _mean(ask("NULL", "late_peer_ns", "collectives"), ranks)
        idle = _idle(db, per, has_pipeline=bool(piped))
        piped += [place._replace(what="filling") for place in idle["pipeline"]]
        ledger.step_ms += _mean(idle["before"], ranks)
        ledger.waiting_ms = late + _mean(piped, ranks)

        marked = {cause for (cause,) in db.sql("SELECT DISTINCT cause FROM host").fetchall()}
        if "gc" in marked:
            ledger.gc = ledger.charge(idle["gc"], sum(place.ms for place in idle["gc"]))
        if "data" in marked:
            ledger.data = ledger.charge(idle["data"])
        if launched:
            ledger.allocator, ledger.sync = ledger.charge(idle["allocator"]), ledger.charge(idle["sync"])
        copies = _mean(ask("NULL", "time_ns", "(FROM tallies WHERE class = 'copy')"), ranks)
        ledger.copy = ledger.charge(_copies(db, per) if copies > WORTH_A_LOOK * ledger.step_ms else [])
        matched = db.sql("FROM collectives WHERE members > 1 LIMIT 1").fetchall()
        launch = idle["launch"]
        if matched and ledger.waiting_ms > WORTH_A_LOOK * ledger.step_ms:
            launch = _compare(db, ledger, per, launch)
        elif matched:
            ledger.slow = Account(0, [], ledger)
        if launched:
            ledger.launch = ledger.charge(launch)
        if db.sql("FROM collectives LIMIT 1").fetchall():
            exposed = ask("coalesce(stage, collective, name)", "transfer_ns + unknown_ns", "collectives")
            ledger.transfer = Account(_mean(exposed, ranks), exposed, ledger)
        if db.sql("FROM collectives WHERE pipeline LIMIT 1").fetchall():
            ledger.bubble = Account(ledger.draw(_mean(piped, ranks)), piped, ledger)
        small = ask("class", "short_ns", "(FROM tallies WHERE class IN ('gemm', 'grouped_gemm'))")
        ledger.gemms = Account(_mean(small, ranks), small, ledger)
        if (queued := _mean(ask("NULL", "queued_ns", "tallies"), ranks)) > UNEXPLAINED_PCT / 100 * ledger.step_ms:
            ledger.notes.append(
                f"The mean rank also stands idle for {ms(queued)} a step with its next kernel already launched. It "
                "waits for something that the capture does not show, such as another process on the same GPU."
            )
    if ledger.transfer and ledger.transfer.cost_ms:
        ledger.notes += peer_notes(source, where)
    return ledger


def _stretch(source: Source, where: Selection) -> tuple[Selection, list[str]]:
    """The time between two captures of one job is not idle, so only the last run of consecutive steps is read."""
    if where.step is None and len(source.capture.traces) == 1:
        return ALL, []
    sql = f"SELECT DISTINCT step FROM steps WHERE {where.condition(['step'])} ORDER BY step DESC"
    steps = source.query("steps", sql)["step"].to_pylist()
    if where.step is not None and not steps:
        raise CannotAnswer(f"{source.path}: its capture holds none of --step {where.step}. Leave out --step.")
    run = [step for index, step in enumerate(steps) if step == steps[0] - index]
    if where.step is None and run == steps:
        return ALL, []
    last = Selection(step=f"{run[-1]}-{run[0]}" if len(run) > 1 else run[0])
    return last, [f"The captured steps are not consecutive, so only {last} was read."] * (run != steps)


def _idle(db: duckdb.DuckDBPyConnection, per: float, has_pipeline: bool) -> dict[str, list[Place]]:
    """The GPU's waiting for the host, by what the host was doing. `before` repeats what lies before the span."""
    gaps = _GAPS.format(piped=_PIPED if has_pipeline else "false")
    inside = ", ".join(f"0 AS {cause}" for cause in _HOST_CAUSES)
    split = f"(SELECT *, {inside} FROM ({gaps}))"
    host = db.sql("FROM host WHERE rank IS NOT NULL").fetchnumpy()
    if len(host["rank"]):
        table = db.sql(gaps).to_arrow_table()
        ranks, starts, lengths = (table[name].to_numpy() for name in ("rank", "start_ns", "length_ns"))
        covered = np.zeros((1 + len(_HOST_CAUSES), len(ranks)), np.int64)
        for rank in np.unique(host["rank"]):
            own = ranks == rank
            for count in range(1, len(covered)):
                spans = (host["rank"] == rank) & np.isin(host["cause"], _HOST_CAUSES[:count])
                cover = Cover(host["start_ns"][spans], host["end_ns"][spans])
                covered[count, own] = cover.within(starts[own], starts[own] + lengths[own])
        for cause, column in zip(_HOST_CAUSES, np.diff(covered, axis=0), strict=True):
            table = table.append_column(cause, pa.array(column))
        db.register(split := "gaps", table)
    rows = db.sql(
        f"""SELECT rank, layer, cause, sum(gc) / {per}, sum(data) / {per}, sum(allocator) / {per},
                   sum(length_ns) / {per} FROM {split} GROUP BY ALL"""
    ).fetchall()
    found: dict[str, list[Place]] = {cause: [] for cause in (*_HOST_CAUSES, "pipeline", "sync", "launch", "before")}
    for rank, layer, cause, gc, data, allocator, whole in rows:
        rest = (
            {cause: gc + data} if cause == "before" else {"allocator": allocator, cause: whole - gc - data - allocator}
        )
        for name, time in ({"gc": gc, "data": data} | rest).items():
            found[name] += places([(rank, layer, None, time)])
    return found


def _copies(db: duckdb.DuckDBPyConnection, per: float) -> list[Place]:
    """The time of each kind of copy that no kernel covers, nor a kind that takes longer in all."""
    ranks = db.sql("SELECT DISTINCT rank FROM tallies WHERE class = 'copy' ORDER BY rank").fetchnumpy()["rank"]
    kernels = times_by_rank(db, "kind IN ('kernel', 'graph')", ranks)
    copies = fetch(db, "SELECT rank, name, start_ns, end_ns FROM activity WHERE kind = 'copy'")
    names, kinds = copies["name"].combine_chunks().dictionary, copies["name"].combine_chunks().indices.to_numpy()
    owners, times = numbers(copies, "rank"), np.array([numbers(copies, "start_ns"), numbers(copies, "end_ns")])
    found = []
    for rank in ranks.tolist():
        cover, own, kind_of = Cover(*kernels.pop(rank)), times[:, owners == rank], kinds[owners == rank]
        in_all = np.bincount(kind_of, own[1] - own[0])
        for kind in sorted(np.unique(kind_of).tolist(), key=lambda kind: -in_all[kind]):
            before, cover = cover.length, cover.with_more(*own[:, kind_of == kind])
            found.append(Place(rank, None, names[kind].as_py(), (cover.length - before) / per))
    return found


def _compare(db: duckdb.DuckDBPyConnection, ledger: Ledger, per: float, launch: list[Place]) -> list[Place]:
    """Enter the slowest rank and uneven experts. Returns the idle time that is left for slow launches in general."""
    routed = bool(db.sql("FROM collectives WHERE stage IN ('dispatch', 'combine') LIMIT 1").fetchall())
    db.execute(_CELLS.format(per=per, routed=routed))
    excess = peers.slowest(db)
    # One host that launches more slowly than the others is a slow rank, and not a job that is bound by launches.
    idle = dict.fromkeys((rank for (rank,) in db.sql("SELECT rank FROM extents").fetchall()), 0.0) | totals(
        launch, "rank"
    )
    late = {rank: idle[rank] - float(np.median([idle[other] for other in idle if other != rank])) for rank in idle}
    slower = totals([*excess, *(Place(rank, None, HOST, max(late[rank], 0)) for rank in late)], "rank")
    rank = next(iter(slower))
    excess = [place for place in excess if place.rank == rank] + places([(rank, None, HOST, max(late[rank], 0))])
    ledger.slow = peers.charge_slow(ledger, excess)
    ledger.imbalance = peers.charge_spread(db, ledger)
    moved = max(late[rank], 0) * ledger.slow.cost_ms / slower[rank] if slower[rank] > 0 else 0
    return [place._replace(ms=place.ms * (1 - moved / idle[rank])) if place.rank == rank else place for place in launch]


def _mean(lost: list[Place], ranks: int) -> float:
    return sum(place.ms for place in lost) / ranks
