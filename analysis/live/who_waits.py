"""The `waiting` question: a hung job's wait graph as a table, outwards from the ranks that hold it up."""

import pyarrow as pa

from moescope.analysis.live.culprits import find_culprits
from moescope.analysis.live.status import status_of
from moescope.analysis.live.wait_graph import Wait, graph_of_dumps
from moescope.analysis.report import Report, counted
from moescope.analysis.selection import ranks_text, spans_text
from moescope.analysis.sources.readers.flight import read_dumps
from moescope.analysis.sources.source import Source
from moescope.planning.errors import CannotAnswer

COLUMNS = pa.schema(
    {
        "depth": pa.int64(),  # 1 for a wait on a culprit, 2 for a wait on those that wait for it, and so on.
        "waiting_ranks": pa.string(),
        "waiting_count": pa.int64(),
        "awaited_ranks": pa.string(),
        "operation": pa.string(),
        "process_group": pa.string(),
        "awaited_row": pa.int64(),  # The row, from 0, in which the awaited ranks wait themselves.
        "awaits_culprit": pa.bool_(),  # False where the awaited ranks only wait themselves, or left no record.
    }
)


def who_waits(source: Source) -> Report:
    """Each waiting rank once, with the collective that ties it most directly to those that hold the job up."""
    if status := status_of(source):
        graph, culprits, notes = status.graph, status.culprits, [status.reason]
    elif source.contents.flight_dumps:
        notes = []
        graph = graph_of_dumps(read_dumps(source.contents.flight_dumps, notes))
        culprits = find_culprits(graph)
    else:
        raise source.lacks("heartbeats or flight-recorder dumps", "record the job, or name the folder of its dumps")
    if not graph.waits:
        raise CannotAnswer(f"{source.path}: no rank is known to wait for another. {' '.join(notes)}")

    rows: list[dict[str, object]] = []
    at_fault = [culprit.rank for culprit in culprits if culprit.rank is not None]
    row_of_rank: dict[int, int | None] = dict.fromkeys(at_fault)

    def add(wait: Wait, awaited: list[int], depth: int) -> None:
        if waiting := [rank for rank in wait.waiting if rank not in row_of_rank]:
            awaited_row = row_of_rank.get(awaited[0]) if awaited else None
            row_of_rank.update(dict.fromkeys(waiting, len(rows)))
            values = [depth, spans_text(waiting), len(waiting), spans_text(awaited) or None]
            values += [wait.operation.name, wait.description or None, awaited_row, bool({*awaited} & {*at_fault})]
            rows.append(dict(zip(COLUMNS.names, values, strict=True)))

    frontier, depth = set(row_of_rank), 0
    while frontier:
        depth += 1
        placed = set(row_of_rank)
        for wait in graph.waits:
            if awaited := [rank for rank in wait.waits_for if rank in frontier]:
                add(wait, awaited, depth)
        frontier = row_of_rank.keys() - placed
    for wait in graph.waits:  # Those that lead to no culprit.
        add(wait, [rank for rank in wait.waits_for if rank not in wait.issued], depth + 1)
    waiting = counted(len(row_of_rank) - len(at_fault), "rank")
    if at_fault:
        headline = f"The job waits for {ranks_text(at_fault)}, with {waiting} held up."
    elif any(culprit.reason == "unknown" for culprit in culprits):
        headline = f"Too few ranks left a record to say who holds up the {waiting} that did."
    else:
        headline = f"No rank is known to be at fault, with {waiting} held up."
    return source.answer(pa.Table.from_pylist(rows, COLUMNS), notes, headline=headline)
