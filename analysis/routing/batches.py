"""Imbalance and token drops per dispatch batch. Ranks wait for every all-to-all, so a step's total hides most of it."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow as pa

from moescope.analysis.report import Note, Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources import layout
from moescope.analysis.sources.dispatch import group_sizes, read_batches, served, starts
from moescope.analysis.sources.grouping import GroupBy
from moescope.analysis.sources.source import Source
from moescope.planning.errors import InputError
from moescope.planning.placement import Placement


def batch_imbalance(
    source: Source,
    where: Selection = ALL,
    by: Literal["layer", "step", "batch"] = "layer",
    ep: int | None = None,
    placement: Placement | None = None,
    pool: int = 1,
    top: int = 20,
) -> Report:
    """The imbalance of single dispatch batches, beside that of whole steps. By batch, the `top` worst."""
    spans = layout.placements(source, ep, placement)
    batches = read_batches(source, where, pool)
    keys, loads, notes = batches.keys, batches.loads, batches.notes
    if not spans or all(placed.ep == 1 for _, _, placed in spans):
        spans = []
        notes.append(Note("Rank imbalance needs the experts to be on several ranks.", "ep", layout.NAME_EP))
    as_run = layout.is_as_run(source, spans, placement)
    by_rank = served(batches, spans, as_run) if spans else np.zeros((len(loads), 1))
    ranks = group_sizes(keys["step"], spans) if spans else np.ones(len(loads))
    peak, mean = by_rank.max(1), by_rank.sum(1) / ranks
    if as_run and batches.by_copies is not None:
        notes.append("A rank's assignments are those that it served, with its copies of other ranks' experts.")
    elif placement and placement.spare:
        notes.append("Each batch is split among an expert's copies so that the busiest rank has least.")
    max_vio = loads.max(1) / loads.mean(1) - 1
    headline = f"A batch's busiest expert takes {loads.max(1).sum() / loads.mean(1).sum():.2f} times the mean."
    if spans:
        verb = "takes" if spans == layout.placements(source, None) else f"would take, at ep {spans[-1][2].ep},"
        headline = f"A batch's busiest rank {verb} {peak.sum() / mean.sum():.3f} times the mean."
    with np.errstate(invalid="ignore"):
        if by == "batch":
            columns = {name: keys[name] for name in ("step", "microbatch", "ep_group", "layer")}
            columns |= {"assignments": loads.sum(1), "max_vio": max_vio, "busiest_expert": loads.argmax(1)}
            columns |= {
                "rank_imbalance": peak / mean,
                "busiest_ep_rank": np.ma.array(by_rank.argmax(1), mask=peak == 0),
            }
            order = np.argsort(-(peak - mean) if spans else -(loads.max(1) - loads.mean(1)), kind="stable")
            columns = {name: column[order[: top or None]] for name, column in columns.items()}
            notes.append("The batches stand in order of the assignments by which the busiest exceeds the mean.")
        else:
            first = starts(keys["layer"], keys["step"])
            group, step_group = GroupBy(keys[by]), GroupBy(keys[by][first])
            step_loads = np.add.reduceat(loads, first, dtype=int)
            step_peak = np.add.reduceat(by_rank, first).max(1)
            mean_expert, mean_rank = group.sum(loads.mean(1)), group.sum(mean)
            columns = {
                by: keys[by][group.first],
                "batches": group.count,
                "batch_max_vio": group.sum(loads.max(1)) / mean_expert - 1,
                "worst_max_vio": group.max(max_vio),
                "step_max_vio": step_group.sum(step_loads.max(1)) / mean_expert - 1,
                "rank_imbalance": group.sum(peak) / mean_rank,
                "step_rank_imbalance": step_group.sum(step_peak) / mean_rank,
            }
    arrays = {name: pa.array(column, from_pandas=True) for name, column in columns.items()}
    return source.answer(pa.table(arrays), notes, headline=headline)


def capacity_drops(
    source: Source, where: Selection = ALL, factors: Sequence[float] = (1.0, 1.25, 2.0), pool: int = 1
) -> Report:
    """The assignments that experts would drop if each took at most ⌈factor × the batch's mean load⌉."""
    if wrong := [factor for factor in factors if not 0 < factor <= 1e6]:
        raise InputError(f"--factor {wrong[0]} is not a capacity factor. Give one above 0, such as 1.25.")
    batches = read_batches(source, where, pool)
    first = starts(batches.keys["layer"])
    assignments = np.add.reduceat(batches.loads.sum(1), first)
    tables, shares = [], []
    for factor in factors:
        # Rounded first: 1.1 × 10 is a hair over 11 in binary, and must not become 12.
        capacity = np.ceil(np.round(factor * batches.loads.mean(1, keepdims=True), 6)).astype(int)
        dropped = np.add.reduceat(np.maximum(batches.loads - capacity, 0).sum(1), first)
        columns = {"layer": batches.keys["layer"][first], "capacity_factor": np.full(len(first), float(factor))}
        columns |= {"assignments": assignments, "dropped": dropped, "dropped_pct": 100 * dropped / assignments}
        tables.append(pa.table(columns))
        shares.append(f"{dropped.sum() / assignments.sum():.2%} at {factor:g}")
    table = pa.concat_tables(tables).sort_by([("layer", "ascending"), ("capacity_factor", "ascending")])
    return source.answer(table, batches.notes, headline=f"By capacity factor, experts would drop {', '.join(shares)}.")
