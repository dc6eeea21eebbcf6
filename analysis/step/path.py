"""The longest chain of a step graph, as rows on the recorded clock."""

from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from moescope.analysis.sources.columns import nullable
from moescope.analysis.step.capture import capture_graph
from moescope.analysis.step.graph import StepGraph
from moescope.analysis.step.pieces import PHASES, Role, text_column

_KINDS = ("kernel", "communication", "copy", "launch", "wait", "stage")
_KIND_OF_ROLE = {Role.COMPUTE: 0, Role.EXPERTS: 0, Role.DATA: 0, Role.COPY: 2, Role.LAUNCH: 3, Role.UNTRACED_WAIT: 4}
_COLUMNS = pa.schema(
    dict.fromkeys(("rank", "step", "microbatch"), pa.int32())
    | {"stream": pa.int64(), "layer": pa.int32()}
    | dict.fromkeys(("stage", "phase", "name", "kind"), pa.string())
    | dict.fromkeys(("start_ns", "end_ns"), pa.int64())
)


def path_table(graph: StepGraph) -> pa.Table:
    """Of the last window. Each piece gives up to two rows: the wait until it began, and its run."""
    pieces, windows = graph.pieces, graph.windows
    path, by_its_start = graph.critical_path
    last = windows.window_of_slot[windows.slot[path]] == len(windows.measured_ns) - 1
    path, by_its_start = path[last], by_its_start[last]
    role, arrives_only = pieces.role[path], by_its_start & (graph.wiring.group[path] >= 0)
    begun = np.where(by_its_start & (role != Role.LAUNCH), pieces.start[path], pieces.start.min())
    ended = np.where(arrives_only, pieces.start[path], pieces.end[path])
    origin = windows.begin[windows.slot[path[0]]]
    times = np.maximum.accumulate(np.append(origin, np.column_stack((begun, ended)).ravel()))
    run_kind = np.array([_KIND_OF_ROLE.get(listed, 1) for listed in Role])[role]
    if graph.record == "timing":
        run_kind[run_kind == 0] = _KINDS.index("stage")
    kinds = np.column_stack((np.full(len(path), _KINDS.index("wait")), run_kind)).ravel()
    kept = np.flatnonzero(np.diff(times) > 0)
    rows = np.repeat(path, 2)[kept]
    streams = np.full(len(pieces), -1)
    if graph.record == "capture":
        streams = np.append(graph.marks["stream"], graph.marks["stream"][graph.marks["launched_piece"]])
    columns = {name: nullable(getattr(pieces, name)[rows]) for name in ("rank", "step", "microbatch", "layer")}
    columns |= {
        "stream": nullable(streams[rows]),
        "stage": text_column(graph.stages, pieces.stage[rows]),
        "phase": text_column(PHASES, pieces.phase[rows]),
        "name": text_column(graph.names, pieces.name[rows]),
        "kind": text_column(_KINDS, kinds[kept]),
        "start_ns": times[kept],
        "end_ns": times[kept + 1],
    }
    return pa.table(columns).select(_COLUMNS.names).cast(_COLUMNS)


def write_path(db: duckdb.DuckDBPyConnection, file: Path) -> None:
    """A whole capture's `critical_path` table, from views of `capture.TABLES`."""
    graph = capture_graph(db, with_host=False)
    pq.write_table(path_table(graph) if graph else _COLUMNS.empty_table(), file)
