"""The longest chain of a step graph as rows on the recorded clock, and the ranks that it runs through."""

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import nullable
from moescope.analysis.sources.grouping import GroupBy
from moescope.analysis.step.graph import StepGraph
from moescope.analysis.step.pieces import Role, query, text_column
from moescope.analysis.step.times import StepTimes

_KINDS = ("kernel", "stage", "communication", "copy", "launch", "wait")
KERNEL, STAGE, COMMUNICATION, COPY, LAUNCH, WAIT = range(6)
_DELAYS = """
    WITH parts AS (
        SELECT rank, kind, coalesce(stage, name) AS part, sum(end_ns - start_ns) / 1e6 AS ms,
               sum(usual_ns) / 1e6 AS usual_ms
        FROM path WHERE coalesce(step, $step) = $step AND rank IS NOT NULL GROUP BY ALL)
    SELECT rank, sum(ms) AS path_ms, 100 * path_ms / sum(path_ms) OVER () AS share_pct,
           sum(ms - usual_ms) AS above_usual_ms, arg_max(kind, (ms - usual_ms, ms)) AS kind,
           arg_max(part, (ms - usual_ms, ms)) AS longest_over_usual
    FROM parts GROUP BY rank ORDER BY path_ms DESC, rank"""


def critical_path(graph: StepGraph, times: StepTimes) -> pa.Table:
    """Each piece on the chain gives up to two rows: the wait until it began, and its run."""
    pieces, (gap, work) = graph.pieces, graph.durations
    chain, by_its_start = graph.longest_chain(graph.durations)
    arrives_only = by_its_start & (graph.wiring.group[chain] >= 0)
    wait_ns = np.where(by_its_start, gap[chain], 0)
    run_ns = np.where(arrives_only, 0, work[chain])
    rows = chain.repeat(2)
    lengths = np.column_stack((wait_ns, run_ns)).ravel().astype(np.int64)
    kinds = np.column_stack((np.full(len(chain), WAIT), _kinds(graph, chain))).ravel()

    # The chain is laid out from its window's beginning. What came before that is cut off.
    windows = GroupBy(graph.window[graph.rank_steps.ids[rows]])
    total = np.cumsum(lengths)
    reached = total - (total - lengths)[windows.first][windows.ids]
    origin = graph.begin[graph.rank_steps.ids[rows[windows.first]]]
    measured = np.rint(1e6 * (times.ms if windows.size == len(times.ms) else times.ms.sum(keepdims=True)))
    length = np.maximum(reached[np.append(windows.first[1:], len(rows)) - 1], 0)
    outside = measured.astype(np.int64) - length
    cut_off = np.maximum(-outside, 0)[windows.ids]
    start = np.maximum(reached - lengths, cut_off)
    end = np.maximum(reached, cut_off)
    kept = np.flatnonzero(end > start)

    operations = GroupBy(pieces.name, pieces.role, pieces.phase)
    usual = np.where(kinds == WAIT, 0, operations.mean(work)[operations.ids[rows]])
    columns = graph.labels(rows[kept], names=True) | {
        "stream": nullable(pieces.stream[rows[kept]]),
        "kind": text_column(_KINDS, kinds[kept]),
        "start_ns": (origin[windows.ids] + start)[kept],
        "end_ns": (origin[windows.ids] + end)[kept],
        "usual_ns": usual[kept],
    }
    untraced = {
        "step": nullable(times.step[-windows.size :].astype(np.int32)),
        "kind": ["wait"] * windows.size,
        "start_ns": origin + length,
        "end_ns": origin + length + outside,
    }
    both = [pa.table(columns), pa.table(untraced).filter(outside > 0)]
    return pa.concat_tables(both, promote_options="default").sort_by("start_ns")


def _kinds(graph: StepGraph, rows: np.ndarray) -> np.ndarray:
    role = graph.pieces.role[rows]
    choices = {
        COPY: role == Role.COPY,
        LAUNCH: role == Role.LAUNCH,
        WAIT: role == Role.WAIT,
        COMMUNICATION: role >= Role.EXCHANGE,
    }
    return np.select(list(choices.values()), list(choices), KERNEL if graph.kernel_classes else STAGE)


def delays(graph: StepGraph, path: pa.Table, step: int) -> pa.Table:
    """`above_usual_ms` is how much longer a rank's pieces on the path took than such pieces do on average."""
    return query(_DELAYS.replace("$step", str(step)), path=path)
