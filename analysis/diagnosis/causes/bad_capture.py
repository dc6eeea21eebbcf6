"""The capture is incomplete, so its figures may mislead."""

from moescope.analysis.diagnosis.finding import Ask, Finding
from moescope.analysis.sources.source import Source

# A capture that starts in mid-step has no launch for what was already queued, which may be half of its kernels.
# Beyond this, launches were not traced at all.
UNATTRIBUTED = 0.9


def find(source: Source) -> Finding | None:
    faults: list[tuple[str, str, Ask]] = []
    again = "Capture again with `moescope profile`, which stops every rank after a whole step."
    rank = None
    if cut := [trace.file.name for trace in source.capture.traces if trace.about["partial"]]:
        faults.append(
            (
                f"{', '.join(cut[:3])} is cut short or damaged.",
                f"Copy it again if it was cut on its way. {again}",
                Ask("kernels"),
            )
        )
    if source.has("steps"):
        sql = "SELECT rank FROM steps GROUP BY rank HAVING NOT bool_or(whole) ORDER BY rank"
        if broken := source.query("steps", sql)["rank"].to_pylist():
            rank = broken[0] if len(broken) == 1 else None
            evidence = f"{len(broken)} rank(s), from rank {broken[0]}, have no whole step."
            faults.append((evidence, again, Ask("sql", options={"query": "FROM steps ORDER BY rank, step"})))
    if source.run and (ranks := len(source.run.devices)):
        seen = source.query("ranks", "SELECT DISTINCT rank FROM ranks").num_rows
        if seen < ranks and len(source.segments) == 1:
            evidence = f"It holds {seen} of the run's {ranks} ranks."
            faults.append(
                (evidence, "Gather each node's file in profiles/.", Ask("sql", options={"query": "FROM ranks"}))
            )
    if source.on_gpu:
        sql = """SELECT count(*), count(launch_end_ns), count(*) FILTER (kind = 'graph')
                 FROM activity WHERE kind IN ('kernel', 'graph')"""
        kernels, launched, graphs = source.query("activity", sql).to_pylist()[0].values()
        if graphs:
            evidence = f"{graphs:,} CUDA graph replay(s) hide their kernels."
            faults.append((evidence, "Give nsys --cuda-graph-trace=node.", Ask("kernels")))
        if kernels - launched > UNATTRIBUTED * kernels:
            evidence = (
                f"{kernels - launched:,} of {kernels:,} kernels have no launch record, so idle time has no cause."
            )
            faults.append((evidence, "Trace the host's CUDA calls too.", Ask("breakdown")))
    elif source.run and source.device != "CPU":
        evidence = f"The run trained on {source.device}, but its capture holds no kernel."
        faults.append((evidence, "Check that CUPTI is allowed: `moescope doctor`.", Ask("ranges")))
    if not faults:
        return None
    evidence = " ".join(dict.fromkeys(seen for seen, _, _ in faults))
    action = " ".join(dict.fromkeys(advice for _, advice, _ in faults))
    return Finding(cause="bad_capture", cost_ms=None, rank=rank, evidence=evidence, action=action, ask=faults[0][2])
