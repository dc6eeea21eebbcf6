"""Dispatch batches. Ranks wait for each all-to-all in turn, so a step's total hides most of the imbalance."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from moescope.analysis.report import Report
from moescope.analysis.routing import layout
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.run_file import PlacementSpan
from moescope.analysis.sources.source import Source
from moescope.planning.errors import CannotAnswer, InputError
from moescope.planning.placement import Placement

MAX_CELLS = 100_000_000  # Batches × experts, which are held in memory.


@dataclass(frozen=True, slots=True)
class Batches:
    """Sorted by layer, step, microbatch and ep group."""

    keys: dict[str, np.ndarray]  # Those four, [batches] each.
    loads: np.ndarray  # [batches, experts]: assignments.
    notes: list[str]


def read_batches(source: Source, where: Selection, pool: int = 1) -> Batches:
    """The selected dispatch batches. `pool` joins that many neighbours of a step, as a larger group would."""
    experts = layout.sizes(source).experts
    if pool < 1:
        raise InputError(f"--pool {pool} must be at least 1.")
    steps, notes = layout.latest_sampled(source, where)
    rows = source.query(
        "dispatch",
        f"""
        SELECT layer, step, microbatch, ep_group, list(expert) AS experts, list(n) AS n
        FROM (SELECT layer, step, microbatch, ep_group, expert, sum(assignments)::INT AS n
              FROM dispatch WHERE {steps} AND assignments > 0 GROUP BY ALL)
        GROUP BY ALL ORDER BY layer, step, microbatch, ep_group
        """,
        where,
    )
    if not len(rows):
        raise CannotAnswer(f"{source.path}: no token of the selection went to an expert. Select other steps or layers.")
    if len(rows) * experts > MAX_CELLS:
        raise InputError(
            f"{source.path}: {len(rows):,} batches are too many at once. Select some by --step or --layer."
        )
    keys = {name: rows[name].to_numpy() for name in ("layer", "step", "microbatch", "ep_group")}
    listed, counted = rows["experts"].combine_chunks(), rows["n"].combine_chunks()
    loads = np.zeros((len(rows), experts), np.int32)
    loads[listed.value_parent_indices().to_numpy(), listed.flatten().to_numpy()] = counted.flatten().to_numpy()
    if pool > 1:
        first = starts(keys["layer"], keys["step"])
        place = np.arange(len(loads)) - np.repeat(first, np.diff(first, append=len(loads)))
        first = np.flatnonzero(place % pool == 0)
        keys, loads = {name: key[first] for name, key in keys.items()}, np.add.reduceat(loads, first)
        notes.append(f"Each batch joins up to {pool} neighbouring ones of its step.")
    return Batches(keys, loads, notes)


def starts(*keys: np.ndarray) -> np.ndarray:
    """Where each run of equal keys begins."""
    return np.flatnonzero(np.r_[True, np.any([key[1:] != key[:-1] for key in keys], axis=0)])


def rank_loads(loads: np.ndarray, held: Sequence[Sequence[int]] | np.ndarray) -> np.ndarray:
    """[batches, ranks], given each rank's experts."""
    return loads[:, np.asarray(held)].sum(2)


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
    if not spans or all(each.ep == 1 for _, _, each in spans):
        spans = []
        notes.append("Rank imbalance needs several ranks to share the experts. Name how many with --ep.")
    first = starts(keys["layer"], keys["step"])
    step_keys, step_loads = {name: key[first] for name, key in keys.items()}, np.add.reduceat(loads, first, dtype=int)
    peak, mean, holder = _over_ranks(keys, loads, spans)
    step_peak, step_mean, _ = _over_ranks(step_keys, step_loads, spans)
    max_vio = loads.max(1) / loads.mean(1) - 1
    if spans:
        notes.append(f"Rank imbalance over all these batches is {peak.sum() / mean.sum():.3f}.")
    with np.errstate(invalid="ignore"):
        if by == "batch":
            columns = {name: keys[name] for name in ("step", "microbatch", "ep_group", "layer")}
            columns |= {"assignments": loads.sum(1), "max_vio": max_vio, "busiest_expert": loads.argmax(1)}
            columns |= {"rank_imbalance": peak / mean, "busiest_ep_rank": np.ma.masked_less(holder, 0)}
            order = np.argsort(-(peak - mean) if spans else -(loads.max(1) - loads.mean(1)), kind="stable")
            columns = {name: column[order[: top or None]] for name, column in columns.items()}
            notes.append("The batches stand in order of the assignments by which the busiest exceeds the mean.")
        else:
            values, group = np.unique(keys[by], return_inverse=True)
            step_group = group[first]
            worst = np.zeros(len(values))
            np.maximum.at(worst, group, max_vio)

            def ratio(groups: np.ndarray, above: np.ndarray, below: np.ndarray) -> np.ndarray:
                return np.bincount(groups, above) / np.bincount(groups, below)

            columns = {
                by: values,
                "batches": np.bincount(group),
                "batch_max_vio": ratio(group, loads.max(1), loads.mean(1)) - 1,
                "worst_max_vio": worst,
                "step_max_vio": ratio(step_group, step_loads.max(1), step_loads.mean(1)) - 1,
                "rank_imbalance": ratio(group, peak, mean),
                "step_rank_imbalance": ratio(step_group, step_peak, step_mean),
            }
    return source.answer(pa.table({name: pa.array(each, from_pandas=True) for name, each in columns.items()}), notes)


def _over_ranks(
    keys: dict[str, np.ndarray], loads: np.ndarray, spans: list[PlacementSpan]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each batch: the busiest rank's assignments, the mean rank's, and which rank is the busiest."""
    peak, mean, holder = np.zeros(len(loads)), np.zeros(len(loads)), np.full(len(loads), -1)
    for first, last, placement in spans:
        during = (first <= keys["step"]) & (keys["step"] <= last)
        for layer in np.unique(keys["layer"][during]).tolist():
            chosen = during & (keys["layer"] == layer)
            ranks = rank_loads(loads[chosen], placement.experts(layer, loads.shape[1]))
            peak[chosen], mean[chosen], holder[chosen] = ranks.max(1), ranks.mean(1), ranks.argmax(1)
    return peak, mean, holder


def capacity_drops(
    source: Source, where: Selection = ALL, factors: Sequence[float] = (1.0, 1.25, 2.0), pool: int = 1
) -> Report:
    """The assignments that experts would drop if each took at most ⌈factor × the batch's mean load⌉."""
    if wrong := [factor for factor in factors if not 0 < factor <= 1e6]:
        raise InputError(f"--factor {wrong[0]} is not a capacity factor. Give one above 0, such as 1.25.")
    batches = read_batches(source, where, pool)
    first = starts(batches.keys["layer"])
    assignments = np.add.reduceat(batches.loads.sum(1), first)
    tables, notes = [], []
    for factor in factors:
        # Rounded first: 1.1 × 10 is a hair over 11 in binary, and must not become 12.
        capacity = np.ceil(np.round(factor * batches.loads.mean(1, keepdims=True), 6)).astype(int)
        dropped = np.add.reduceat(np.maximum(batches.loads - capacity, 0).sum(1), first)
        columns = {"layer": batches.keys["layer"][first], "capacity_factor": np.full(len(first), float(factor))}
        columns |= {"assignments": assignments, "dropped": dropped, "dropped_pct": 100 * dropped / assignments}
        tables.append(pa.table(columns))
        notes.append(f"A capacity factor of {factor:g} would drop {dropped.sum() / assignments.sum():.2%} in all.")
    table = pa.concat_tables(tables).sort_by([("layer", "ascending"), ("capacity_factor", "ascending")])
    return source.answer(table, [*notes, *batches.notes])
