"""The record is incomplete, so its figures may mislead."""

from collections.abc import Iterator

from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.finding import Ask, Finding
from moescope.analysis.report import counted
from moescope.analysis.selection import ranks_text
from moescope.analysis.sources.source import Source

_AGAIN = "Capture again with `moescope profile`, which stops every rank after a whole step."
_RANKS = Ask("sql", options={"query": "FROM ranks"})


def find(case: Case) -> list[Finding]:
    source = case.source
    if not source.contents.traces:
        raise source.lacks("capture", "use `moescope profile`")
    if not (faults := list(_faults(source))):
        return []
    seen, advice, asks, ranks = zip(*faults, strict=True)
    evidence, action = (" ".join(dict.fromkeys(sentences)) for sentences in (seen, advice))
    return [Finding(cause="bad_capture", cost_ms=None, rank=ranks[0], evidence=evidence, action=action, ask=asks[0])]


def _faults(source: Source) -> Iterator[tuple[str, str, Ask, int | None]]:
    """What was seen, the advice, the question that shows it, and the rank if it is of one."""
    if cut := [trace.file.name for trace in source.capture.traces if trace.about["partial"]]:
        advice = f"Copy it again if it was cut on its way. {_AGAIN}"
        yield f"{', '.join(cut[:3])} is cut short or damaged.", advice, Ask("kernels"), None
    sql = "SELECT rank FROM steps GROUP BY rank HAVING NOT bool_or(whole) ORDER BY rank"
    if broken := source.query("steps", sql)["rank"].to_pylist():
        ask = Ask("sql", options={"query": "FROM steps ORDER BY rank, step"})
        yield f"There is no whole step on {ranks_text(broken)}.", _AGAIN, ask, None if broken[1:] else broken[0]
    sql = "SELECT rank FROM ranks ANTI JOIN steps USING (rank) WHERE EXISTS (FROM steps) GROUP BY rank ORDER BY rank"
    if unmarked := source.query(["ranks", "steps"], sql)["rank"].to_pylist():
        evidence = f"No step is marked on {ranks_text(unmarked)}, so work and waits there are left out of the steps."
        yield evidence, "Mark the steps on every rank.", Ask("sql", options={"query": "FROM steps"}), None

    held, stated = source.row("ranks", "SELECT count(DISTINCT rank), max(world_size) FROM ranks")
    stated = source.segments[-1].ranks if source.run and len(source.segments) == 1 else stated
    sql = "SELECT count(*) FILTER (NOT complete AND NOT startup), count(*) FROM collectives"
    alone, transfers = source.row("collectives", sql) if source.on_gpu else (0, 0)
    is_short = held < (stated or 0)
    # A few lose their peers at the capture's ends. A rank that was captured alone and waits for nobody lacks nothing.
    if (is_short and (alone or source.run)) or (held == 1 and 2 * alone > transfers):
        ranks = f"{held:,} of the job's {stated:,} ranks" if is_short else "one rank of a parallel job"
        evidence = f"It holds {ranks}, so a wait for the others cannot be told from a transfer, and is no finding."
        yield evidence, "Capture every rank, and put their files in one folder.", _RANKS, None

    if source.on_gpu:
        sql = """SELECT count(*), count(launch_end_ns), count(*) FILTER (kind = 'graph')
                 FROM activity WHERE kind IN ('kernel', 'graph')"""
        kernels, launched, graphs = source.row("activity", sql)
        if graphs:
            evidence = f"The kernels of {counted(graphs, 'replay')} of CUDA graphs are hidden."
            yield evidence, "Give nsys --cuda-graph-trace=node.", Ask("kernels"), None
        # A capture that starts in mid-step has no launch for what was already queued, which may be half of its kernels.
        if 10 * launched < kernels:
            lacking = kernels - launched
            evidence = f"{lacking:,} of {kernels:,} kernels have no launch record, so idle time has no cause."
            yield evidence, "Trace the host's CUDA calls too.", Ask("breakdown"), None
    elif source.run and source.device != "CPU":
        evidence = f"The run trained on {source.device}, but its capture holds no kernel."
        yield evidence, "Check that CUPTI is allowed: `moescope doctor`.", Ask("ranges"), None


CAUSE = Cause(name="bad_capture", meaning=__doc__, needs="a capture", find=find)
