"""The longest chain of a step graph as rows on the recorded clock."""

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import nullable
from moescope.analysis.sources.grouping import GroupBy
from moescope.analysis.step.graph import StepGraph
from moescope.analysis.step.pieces import Role, query, text_column
from moescope.analysis.step.times import StepTimes

_KINDS = {Role.COPY: "copy", Role.LAUNCH: "launch", Role.WAIT: "wait"}
# A chain ends with its step. It may begin earlier, where steps overlap, and that part is cut off. So is what a piece
# overlaps of the one before it, which shows as a wait of less than nothing.
_LAID_OUT = """
    WITH parts AS (
        SELECT * REPLACE (2 * place AS place, 'wait' AS kind), wait_ns AS ns FROM links
        UNION ALL SELECT * REPLACE (2 * place + 1 AS place), run_ns FROM links),
    running AS (SELECT *, sum(ns) OVER (PARTITION BY chain ORDER BY place)::BIGINT AS sum_ns FROM parts),
    rising AS (SELECT *, min(sum_ns) OVER (PARTITION BY chain ORDER BY place DESC) AS reached_ns FROM running),
    extents AS (
        SELECT chain, last_step, measured_ns, arg_min(begin_ns, place) AS origin_ns,
               greatest(max(reached_ns), 0) AS length_ns, greatest(length_ns - measured_ns, 0) AS cut_ns
        FROM rising JOIN chains USING (chain) GROUP BY chain, last_step, measured_ns),
    path AS (
        SELECT step, rank, microbatch, layer, stage, phase, name, stream, kind,
               origin_ns + greatest(lag(reached_ns) OVER (PARTITION BY chain ORDER BY place), cut_ns) AS start_ns,
               origin_ns + greatest(reached_ns, cut_ns) AS end_ns
        FROM rising JOIN extents USING (chain)
        UNION ALL BY NAME
        SELECT last_step AS step, 'wait' AS kind, origin_ns + length_ns AS start_ns, origin_ns + measured_ns AS end_ns
        FROM extents)
    FROM path WHERE end_ns > start_ns ORDER BY start_ns"""


def critical_path(graph: StepGraph, times: StepTimes) -> pa.Table:
    """Each piece on the chain gives up to two rows: the wait until it began, and its run."""
    gap, work = graph.durations
    rows, by_its_start = graph.longest_chain(graph.durations)
    chain = graph.pieces[rows]
    only_arrives = by_its_start & chain.meets
    links = graph.labels(chain, names=True) | {
        "stream": nullable(chain.stream),
        "kind": _kinds(chain.role, "kernel" if graph.kernel_classes else "stage"),
        "place": np.arange(len(chain)),
        "chain": graph.window[chain.rank_step],
        "begin_ns": graph.begin[chain.rank_step],
        "wait_ns": np.where(by_its_start, gap[rows], 0).astype(np.int64),
        "run_ns": np.where(only_arrives, 0, work[rows]).astype(np.int64),
    }
    windows = GroupBy(times.stretch)
    chains = {
        "chain": np.arange(windows.size),
        "last_step": nullable(windows.max(times.step).astype(np.int32)),
        "measured_ns": times.stretch_ns,
    }
    return query(_LAID_OUT, links=links, chains=chains)


def _kinds(roles: np.ndarray, of_work: str) -> pa.Array:
    kinds = [_KINDS.get(role, "communication" if role >= Role.EXCHANGE else of_work) for role in Role]
    return text_column(kinds, roles)
