"""What the dispatch all-to-all carries between the ranks of an expert-parallel group. Combine carries the same back."""

from typing import Any, Literal

import numpy as np
import pyarrow as pa

from moescope.analysis.report import Report
from moescope.analysis.routing import layout
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source
from moescope.planning.errors import CannotAnswer, InputError
from moescope.planning.placement import Placement

USUAL_NODE = 8
TOKENS_AT_ONCE = 1 << 15
LINKS = np.array(["local", "intra_node", "inter_node"])


def traffic(
    source: Source,
    where: Selection = ALL,
    ep: int | None = None,
    ranks_per_node: int | None = None,
    placement: Placement | None = None,
    by: Literal["pair", "link"] = "pair",
) -> Report:
    """Token copies sent: one for each assignment, or de-duplicated to one for each rank, or for each node."""
    size = layout.require_tokens(source, where)
    spans = layout.placements(source, ep, placement)
    group = max((each.ep for _, _, each in spans), default=0)
    if group < 2:
        raise CannotAnswer(f"{source.path} was not recorded with experts on several ranks. Name a size with --ep.")
    if ranks_per_node is not None and ranks_per_node < 1:
        raise InputError(f"--ranks-per-node {ranks_per_node} must be at least 1.")
    notes = [f"Ranks count within a group of ep = {group}. Groups, layers and steps are summed."]
    recorded = layout.placements(source, None)
    as_run = bool(recorded) and (spans == recorded or all(each.ep == group for _, _, each in recorded))
    if not as_run:
        notes.append("This mesh is not the recorded one: sequences are dealt to its ranks in turn, by sample.")
    node = ranks_per_node or (as_run and _first_node(source)) or USUAL_NODE
    notes.append(f"A node holds {node} ranks. Say otherwise with --ranks-per-node.")
    if (token_bytes := _token_bytes(source)) is None:
        notes.append("The model's width is not known, so there are no megabytes. A copy is one hidden vector.")
    sender = "rank % {0}" if as_run else "(sample % {0} + {0}) % {0}"
    copies, firsts, crossings = np.zeros((group, group), int), np.zeros((group, group), int), 0
    with source.open(["routing"], where) as db:
        for first, last, placed in spans:
            holders = np.array([placed.ranks(layer, size.experts) for layer in range(size.layers)], np.int32)
            during = f"step BETWEEN {first} AND {last}"
            sql = f"SELECT layer, {sender.format(placed.ep)}, expert_ids FROM routing WHERE {during}"
            for rows in pa.RecordBatchReader.from_stream(db.sql(sql)):
                for start in range(0, len(rows), TOKENS_AT_ONCE):
                    crossings += _add(rows.slice(start, TOKENS_AT_ONCE), holders, node, copies, firsts)

    from_rank, to_rank = np.indices((group, group)).reshape(2, -1)
    link = (from_rank != to_rank).astype(int) + (from_rank // node != to_rank // node)
    columns: dict[str, Any] = {"from_rank": from_rank, "to_rank": to_rank, "link": LINKS[link]}
    columns |= {"assignments": copies.ravel(), "tokens": firsts.ravel()}
    if by == "link":
        kinds = np.unique(link)
        sums = {
            name: np.array([columns[name][link == kind].sum() for kind in kinds]) for name in ("assignments", "tokens")
        }
        columns = {"link": LINKS[kinds], **sums}
        columns["node_tokens"] = pa.array(
            [crossings if LINKS[kind] == "inter_node" else None for kind in kinds], pa.int64()
        )
    for name in ("assignments", "tokens"):
        unknown = pa.nulls(len(columns[name]), pa.float64())
        columns[f"{name}_mb"] = columns[name] * token_bytes / 1e6 if token_bytes else unknown
    return source.answer(pa.table(columns), [*notes, *layout.token_notes(source)])


def _add(rows: pa.RecordBatch, holders: np.ndarray, node: int, copies: np.ndarray, firsts: np.ndarray) -> int:
    """Add these tokens to the two matrices, and return the copies that leave their node at one for each other node."""
    group = len(copies)
    layer, sender, ids = rows[0].to_numpy(), rows[1].to_numpy().astype(np.intp), rows[2]
    slots = ids.value_lengths().to_numpy()
    receiver = holders.ravel()[(layer.astype(np.intp) * holders.shape[1]).repeat(slots) + ids.flatten().to_numpy()]
    copies += np.bincount((sender * group).repeat(slots) + receiver, minlength=group**2).reshape(group, group)
    reached = np.zeros((group, len(rows)), bool)
    reached[receiver, np.arange(len(rows)).repeat(slots)] = True
    firsts += np.stack([np.bincount(sender[each], minlength=group) for each in reached], 1)
    nodes = np.stack([reached[first : first + node].any(0) for first in range(0, group, node)])
    return int(nodes.sum() - nodes[sender // node, np.arange(len(rows))].sum())


def _first_node(source: Source) -> int | None:
    return sum(device.node == 0 for device in source.run.devices) if source.run and source.run.devices else None


def _token_bytes(source: Source) -> int | None:
    match source.run and source.run.info:
        case {"config": {"model": {"hidden_size": int(width)}, "train": {"precision": precision}}}:
            return width * (4 if precision == "fp32" else 2)
    return None
