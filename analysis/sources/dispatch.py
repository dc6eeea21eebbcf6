"""The `dispatch` table as arrays: each batch's assignments by expert, and by the rank that served them."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from moescope.analysis.report import Note
from moescope.analysis.selection import Selection
from moescope.analysis.sources import layout
from moescope.analysis.sources.grouping import GroupBy, join
from moescope.analysis.sources.run_file import PlacementSpan
from moescope.analysis.sources.source import Source
from moescope.planning.errors import CannotAnswer, InputError
from moescope.planning.split import best_split

MAX_CELLS = 100_000_000  # Batches × experts, which are held in memory.
LATEST_STEPS = 256
KEYS = ("layer", "step", "microbatch", "ep_group")


@dataclass(frozen=True, slots=True)
class Batches:
    """Sorted by layer, step, microbatch and ep group."""

    keys: dict[str, np.ndarray]  # Those four, [batches] each.
    loads: np.ndarray  # [batches, experts]: assignments.
    padding: float  # The share of the assignments that padding made.
    notes: list[str]
    by_copies: np.ndarray | None = None  # [batches, ranks]: what the run's copies added to each rank, or took off it.


def read_batches(
    source: Source,
    where: Selection,
    pool: int = 1,
    or_steps: bool = False,
    every_step: bool = False,
    padding: bool = True,
) -> Batches:
    """The selected dispatch batches. `pool` joins that many neighbours of a step, as a larger group would.

    Padding runs through the experts like any token, so it counts unless `padding` is off.
    With `or_steps`, a run that recorded no batches gives its latest steps' totals in their place. With `every_step`,
    the caller has chosen few enough steps, and the table is not first summarised to find that out.
    """
    experts = layout.sizes(source).experts
    if pool < 1:
        raise InputError(f"--pool {pool} must be at least 1.")
    if or_steps and not source.has("dispatch") and source.has("load"):
        table, batch = "load", "0 AS microbatch, 0 AS ep_group"
        steps = f"step IN (SELECT DISTINCT step FROM load ORDER BY step DESC LIMIT {LATEST_STEPS})"
        notes = ["No batches were recorded, so whole steps stand in for them. Single batches are less even."]
    else:
        table, batch = "dispatch", "microbatch, ep_group"
        steps, notes = (
            layout.steps_with_known_copies(source, table) if every_step else layout.latest_sampled(source, where)
        )
    padded = "padding" if padding else "0"
    rows = source.query(
        table,
        f"""
        SELECT layer, step, microbatch, ep_group, list(expert) AS experts, list(n) AS n, sum(padded)::BIGINT AS padded
        FROM (SELECT layer, step, {batch}, expert, sum({padded})::BIGINT AS padded,
                     sum(assignments + {padded})::BIGINT AS n
              FROM {table} WHERE {steps} AND assignments + {padded} > 0 GROUP BY ALL)
        GROUP BY ALL ORDER BY layer, step, microbatch, ep_group
        """,
        where,
    )
    if not len(rows):
        raise CannotAnswer(f"{source.path}: no token of the selection went to an expert. Select other steps or layers.")
    if len(rows) * experts > MAX_CELLS:
        raise InputError(Note(f"{source.path}: {len(rows):,} batches are too many at once.", "step", "Narrow {}."))
    keys = {name: rows[name].to_numpy() for name in KEYS}
    loads = dense_loads(rows, experts)
    by_copies = _moved_by_copies(source, keys) if table == "dispatch" else None
    if pool > 1:
        first = np.flatnonzero(GroupBy(keys["layer"], keys["step"]).row_number() % pool == 0)
        keys, loads = {name: key[first] for name, key in keys.items()}, np.add.reduceat(loads, first, dtype=int)
        by_copies = None if by_copies is None else np.add.reduceat(by_copies, first)
        notes.append(f"Each batch joins up to {pool} neighbouring ones of its step.")
    if share := float(rows["padded"].to_numpy().sum() / loads.sum()):
        notes.insert(0, f"Padding is counted, as it runs through the experts: it is {share:.1%} of their work.")
    return Batches(keys, loads, share, notes, by_copies)


def dense_loads(rows: pa.Table, experts: int) -> np.ndarray:
    """[rows, experts], from a list of `experts` and a list of their counts `n` in each row."""
    listed, counts = rows["experts"].combine_chunks(), rows["n"].combine_chunks().flatten().to_numpy()
    loads = np.zeros((len(rows), experts), np.int32 if counts.max(initial=0) < 2**31 else np.int64)
    loads[listed.value_parent_indices().to_numpy(), listed.flatten().to_numpy()] = counts
    return loads


def starts(*keys: np.ndarray) -> np.ndarray:
    """Where each run of equal keys begins."""
    return np.flatnonzero(np.r_[True, np.any([key[1:] != key[:-1] for key in keys], axis=0)])


def served(batches: Batches, spans: list[PlacementSpan], as_run: bool) -> np.ndarray:
    """[batches, ranks of the largest ep group]: the assignments that each rank served, or would serve.

    A run's own copies count as it recorded them, if `as_run`. Those of a placement get the best split.
    """
    keys, loads = batches.keys, batches.loads
    by_rank = np.zeros((len(loads), max(placement.ep for _, _, placement in spans)), np.int64)
    for first, last, placement in spans:
        during = (first <= keys["step"]) & (keys["step"] <= last)
        for layer in np.unique(keys["layer"][during]).tolist():
            chosen = during & (keys["layer"] == layer)
            held = np.array(placement.held(layer, loads.shape[1]))
            by_rank[chosen, : placement.ep] = best_split(loads[chosen], held)
    return by_rank + batches.by_copies if as_run and batches.by_copies is not None else by_rank


def group_sizes(steps: np.ndarray, spans: list[PlacementSpan]) -> np.ndarray:
    """The ep in force at each of these steps."""
    during = [(first <= steps) & (steps <= last) for first, last, _ in spans]
    return np.select(during, [placement.ep for _, _, placement in spans], 1)


def _moved_by_copies(source: Source, keys: dict[str, np.ndarray]) -> np.ndarray | None:
    if not source.run or not source.has("copies"):
        return None
    moves = source.query(
        layout.MOVES.tables,
        f"""
        SELECT layer, step, microbatch, ep_group, ep_rank, sum(n)::BIGINT AS n FROM ({layout.MOVES})
        WHERE step IN (SELECT unnest($steps)) GROUP BY ALL""",
        steps=np.unique(keys["step"]).tolist(),
    )
    batch = join([keys[name] for name in KEYS], [moves[name].to_numpy() for name in KEYS])
    moves = moves.filter(batch >= 0)
    by_rank = np.zeros((len(keys["step"]), max(placement.ep for _, _, placement in source.run.placements)), np.int64)
    by_rank[batch[batch >= 0], moves["ep_rank"].to_numpy()] = moves["n"].to_numpy()
    return by_rank
