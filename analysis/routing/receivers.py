"""The rank that each recorded token's assignments went to, or would go to, with or without copies."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from moescope.analysis.selection import Selection
from moescope.analysis.sources import layout
from moescope.analysis.sources.dispatch import starts
from moescope.analysis.sources.grouping import GroupBy, join
from moescope.analysis.sources.readers.routing import EP_GROUP, MICROBATCH
from moescope.analysis.sources.source import Source, Subquery
from moescope.planning.placement import Placement
from moescope.planning.split import home_ranks, taken_by_copies

TOKENS_AT_ONCE = 1 << 15


@dataclass(frozen=True, slots=True)
class RoutedTokens:
    """Ranks count within an ep group."""

    sender: np.ndarray  # [tokens]
    token: np.ndarray  # [assignments]: an index into `sender`.
    receiver: np.ndarray  # [assignments]


def route_to_homes(
    source: Source, where: Selection, steps: str, sender: str, placement: Placement
) -> Iterator[RoutedTokens]:
    """Without copies. `steps` is a condition on `routing`, and `sender` an expression."""
    size = layout.sizes(source)
    homes = np.array([placement.ranks(layer, size.experts) for layer in range(size.layers)], np.int32)
    sent = _sent(source)
    with source.open(sent.tables, where) as db:
        query = db.sql(f"SELECT layer, {sender}, expert_ids FROM ({sent}) WHERE {steps}")
        for rows in query.to_arrow_reader(TOKENS_AT_ONCE):
            layers, senders, ids = rows.columns
            token = ids.value_parent_indices().to_numpy()
            receiver = homes[layers.to_numpy()[token], ids.flatten().to_numpy()]
            yield RoutedTokens(senders.to_numpy().astype(np.intp), token, receiver)


def route_to_copies(
    source: Source, where: Selection, steps: str, sender: str, placement: Placement, as_run: bool
) -> Iterator[RoutedTokens]:
    """With the copies that the run recorded, or else with the placement's under the best split, a layer at a time."""
    experts, sent = layout.sizes(source).experts, _sent(source)
    layers = source.query("routing", f"SELECT DISTINCT layer FROM routing WHERE {steps}", where)["layer"].to_pylist()
    for layer in layers:
        # Where a token goes depends on the tokens before it in the batch, whichever ranks are selected.
        rows = source.query(
            sent.tables,
            f"""
            SELECT step, {MICROBATCH} AS batch, {EP_GROUP} AS ep_group, {sender} AS sender,
                   coalesce({where.condition(["rank"])}, false) AS selected, expert_ids
            FROM ({sent}) WHERE {steps} AND layer = {layer} ORDER BY 1, 2, 3, 4, sample, position""",
            replace(where, rank=None),
        )
        keys = [rows[name].to_numpy() for name in ("step", "batch", "ep_group")]
        first, ids = starts(*keys), rows["expert_ids"].combine_chunks()
        token, expert = ids.value_parent_indices().to_numpy(), ids.flatten().to_numpy()
        cell = (np.searchsorted(first, token, "right") - 1) * experts + expert  # A cell is an expert in a batch.
        held = np.array(placement.held(layer, experts))
        if as_run:
            copies = _recorded(source, layer, steps, placement.ep, [key[first] for key in keys], experts)
        else:
            loads = np.bincount(cell, minlength=len(first) * experts).reshape(-1, experts)
            copied, ranks, taken = taken_by_copies(loads, held)
            batches = np.arange(len(first))[:, None]
            copies = (batches * experts + copied).ravel(), np.tile(ranks, len(first)), taken.ravel()
        receiver = _deal(cell, home_ranks(held)[expert], *copies)
        selected = rows["selected"].to_numpy()[token]
        yield RoutedTokens(rows["sender"].to_numpy().astype(np.intp), token[selected], receiver[selected])


def _sent(source: Source) -> Subquery:
    """Every token that dispatch carried, padding too."""
    tables = ["routing", "padding_routing"] if source.run and source.has("padding_routing") else ["routing"]
    return Subquery(tables, " UNION ALL ".join(f"FROM {table}" for table in tables))


def _recorded(
    source: Source, layer: int, steps: str, ep: int, batches: list[np.ndarray], experts: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each copy's cell, rank and assignments, sorted by cell and rank."""
    sql = f"""
        SELECT step, microbatch, ep_group, expert, rank % {ep}, assignments FROM copies
        WHERE {steps} AND layer = {layer} ORDER BY ALL"""
    *keys, expert, rank, taken = (column.to_numpy() for column in source.query("copies", sql).columns)
    batch = join(batches, keys)
    return (batch * experts + expert)[batch >= 0], rank[batch >= 0], taken[batch >= 0]


def _deal(
    cell: np.ndarray, home: np.ndarray, copy_cell: np.ndarray, copy_rank: np.ndarray, taken: np.ndarray
) -> np.ndarray:
    """A cell's copies take its first assignments, one copy after the other, and the home keeps the rest."""
    taken_before = np.r_[0, taken.cumsum()]
    position = taken_before[np.searchsorted(copy_cell, cell)] + GroupBy(cell).row_number()
    copy = np.searchsorted(taken_before[1:], position, "right")
    return np.where(np.r_[copy_cell, -1][copy] == cell, np.r_[copy_rank, -1][copy], home)
