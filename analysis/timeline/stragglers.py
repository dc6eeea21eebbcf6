"""Which rank reaches each collective last, and what each rank costs the step."""

from typing import Literal

import numpy as np
import pyarrow as pa

from moescope.analysis.prediction.fixes import shared_fixes
from moescope.analysis.prediction.rank_costs import rank_costs
from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.columns import nullable
from moescope.analysis.sources.source import Source
from moescope.analysis.step.arrays import group_ids, group_max, last_row
from moescope.analysis.step.build import require_selected, step_graph
from moescope.analysis.step.exposed_time import recorded_waiting
from moescope.analysis.step.graph import StepGraph
from moescope.analysis.step.pieces import PHASES, Role, text_column
from moescope.analysis.timeline.breakdown import peer_notes
from moescope.analysis.timeline.record_choice import require_gpu, uses_timing

By = Literal["rank", "collective"]


def stragglers(source: Source, where: Selection = ALL, by: By = "rank", top: int = 0) -> Report:
    """A rank's cost is the replay's gain when it keeps its peers' pace. `--rank` picks the ranks to blame."""
    if uses_timing(source, where):
        graph = step_graph(source, where, "timing")
        notes = [" ".join(graph.notes)]
    else:
        require_gpu(source)
        source.require("collectives", "capture a job that runs on several GPUs")
        graph = step_graph(source, where, "capture")
        notes = [" ".join(graph.notes), *peer_notes(source, Selection(step=where.step)), *_clock_notes(source)]
    require_selected(source, where, graph)
    arrivals = _Arrivals(graph, where)
    if not len(arrivals.rank):
        chosen = f" with {where}" if where else ""
        raise source.lacks(f"collectives seen on two ranks{chosen}", "record or capture every rank of a parallel job")
    if by == "rank":
        table = _by_rank(source, graph, arrivals, notes)
    else:
        table = arrivals.by_collective()
        notes.append(
            "others_wait_ms is all waiting for the last rank, and cost_ms what no compute hid, summed over the others."
        )
    order = "cost_ms DESC, others_wait_ms DESC, " + ("rank" if by == "rank" else "step, layer")
    with source.open([]) as db:
        db.register("answer", table)
        sql = f"FROM answer WHERE {where.condition(['rank'])} ORDER BY {order} {f'LIMIT {top}' if top else ''}"
        return source.answer(db.sql(sql).to_arrow_table(), [*notes, graph.fidelity.note()])


class _Arrivals:
    """An entry for each member of each collective or pipeline transfer, as recorded."""

    def __init__(self, graph: StepGraph, where: Selection) -> None:
        self.graph, pieces, waiting = graph, graph.pieces, recorded_waiting(graph)
        kept = waiting.group >= 0
        if layers := where.spans().get("layer"):
            layer = pieces.layer[waiting.transfers]
            chosen = np.any([(low <= layer) & (layer <= high) for low, high in layers], axis=0)
            kept &= np.isin(waiting.group, waiting.group[chosen])
        rows = waiting.transfers[kept]
        self.rank, self.group = pieces.rank[rows], group_ids(waiting.group[kept])
        self.wait_ns, self.exposed_ns = waiting.peer_ns[kept], waiting.exposed_peer_ns[kept]
        came_last = np.flatnonzero(pieces.start[rows] == group_max(self.group, pieces.start[rows])[self.group])
        self.last = rows[came_last[last_row(self.group[came_last])]]  # Each group's last piece to start.

    def by_collective(self) -> pa.Table:
        graph, pieces, last = self.graph, self.graph.pieces, self.last
        labels = {name: nullable(getattr(pieces, name)[last]) for name in ("step", "microbatch", "layer")}
        names = graph.marks["collective"][last] if graph.record == "capture" else pieces.name[last]
        return pa.table(
            labels
            | {
                "stage": text_column(graph.stages, pieces.stage[last]),
                "phase": text_column(PHASES, pieces.phase[last]),
                "collective": text_column(graph.names, names),
                "members": np.bincount(self.group),
                "rank": pieces.rank[last],
                "late_ms": group_max(self.group, self.wait_ns) / 1e6,
                "others_wait_ms": np.bincount(self.group, self.wait_ns) / 1e6,
                "cost_ms": np.bincount(self.group, self.exposed_ns) / 1e6,
            }
        )


def _by_rank(source: Source, graph: StepGraph, arrivals: _Arrivals, notes: list[str]) -> pa.Table:
    ranks, size, pieces = graph.ranks, len(graph.layout.node), graph.pieces
    last_rank, waited = pieces.rank[arrivals.last], np.bincount(arrivals.group, arrivals.wait_ns)
    # A receive that is posted early waits for its send by design, which makes nobody late.
    in_pipeline = pieces.role[arrivals.last] == Role.PIPELINE
    waited[in_pipeline] = np.bincount(arrivals.group, arrivals.exposed_ns)[in_pipeline]
    costs = rank_costs(shared_fixes(source, graph))
    offsets = pa.nulls(len(ranks), pa.float64())
    if graph.record == "capture":
        sql = "SELECT rank, any_value(offset_ns) / 1e6 FROM clocks GROUP BY rank"
        by_rank = dict(zip(*source.query("clocks", sql).to_pydict().values(), strict=True))
        offsets = pa.array([by_rank.get(rank) for rank in ranks.tolist()], pa.float64())
    elif graph.marks["clock_offset"].any():
        offsets = pa.array(graph.marks["clock_offset"][ranks] / 1e6)
    notes.append(
        "per_step_ms is what the replayed step gains, over all layers, when the rank keeps its peers' pace, and "
        "cost_ms that over all steps. others_wait_ms is all waiting for the rank, also where it only passes "
        "another's delay on."
    )
    if costs.bounded:
        notes.append(f"For {costs.bounded} of the cheapest ranks that gain is an upper bound, and was not replayed.")
    return pa.table(
        {
            "rank": ranks.astype(np.int32),
            "collectives": np.bincount(arrivals.rank, minlength=size)[ranks],
            "times_last": np.bincount(last_rank[waited > 0], minlength=size)[ranks],
            "others_wait_ms": np.bincount(last_rank, waited, size)[ranks] / 1e6,
            "cost_ms": costs.per_step_ms[ranks] * graph.windows.steps,
            "per_step_ms": costs.per_step_ms[ranks],
            "own_wait_ms": np.bincount(arrivals.rank, arrivals.exposed_ns, size)[ranks] / 1e6,
            "clock_offset_ms": offsets,
        }
    )


def _clock_notes(source: Source) -> list[str]:
    clocks = source.query(
        "clocks", "SELECT rank, offset_ns, aligned FROM clocks ORDER BY abs(offset_ns) DESC"
    ).to_pylist()
    notes = []
    if clocks[0]["offset_ns"]:
        notes.append(
            f"Clocks were aligned by collectives that end together; rank {clocks[0]['rank']}'s was moved most, "
            f"by {clocks[0]['offset_ns'] / 1e6:,.3f} ms."
        )
    if apart := sorted(clock["rank"] for clock in clocks if not clock["aligned"]):
        notes.append(
            f"{len(apart)} rank(s), from {apart[0]}, share no collective with the first, and keep their clocks."
        )
    return notes
