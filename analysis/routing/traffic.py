"""What the dispatch all-to-all carries between the ranks of an expert-parallel group. Combine carries the same back."""

from typing import Any, Literal

import numpy as np
import pyarrow as pa
from rich import filesize

from moescope.analysis.report import Note, Report, counted
from moescope.analysis.routing import receivers
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources import layout
from moescope.analysis.sources.source import Source
from moescope.planning.errors import CannotAnswer
from moescope.planning.placement import Placement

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
    layout.require_tokens(source, where)
    spans = layout.placements(source, ep, placement)
    group = max((placed.ep for _, _, placed in spans), default=0)
    if group < 2:
        raise CannotAnswer(Note(f"{source.path} was not recorded with experts on several ranks.", "ep", layout.NAME_EP))
    node = layout.ranks_per_node(source, ranks_per_node)
    recorded = layout.placements(source, None)
    same_mesh = bool(recorded) and (spans == recorded or all(placed.ep == group for _, _, placed in recorded))
    notes = [] if same_mesh else ["This mesh is not the recorded one: sequences are dealt to its ranks in turn."]
    if group > node and ranks_per_node is None and not (source.run and any(d.node for d in source.run.devices)):
        notes.append(Note(f"A node is assumed to hold {node} ranks.", "ranks-per-node", "Say otherwise with {}."))
    notes.append(f"Ranks count within a group of ep = {group}. Groups, layers and steps are summed, padding too.")
    if (token_bytes := _token_bytes(source)) is None:
        notes.append("The model's width is not known, so there are no megabytes. A copy is one hidden vector.")
    as_run = layout.is_as_run(source, spans, placement)
    known, left_out = layout.steps_with_known_copies(source, "routing") if as_run else ("true", [])
    recorded_copies = as_run and source.has("copies")
    if recorded_copies or (placement and placement.spare):
        notes += ["Tokens go to an expert's copies too. The copies' weights and gradients are not counted.", *left_out]
    assignments, tokens, crossings = np.zeros((group, group), int), np.zeros((group, group), int), 0
    for first, last, placed in spans:
        steps = f"step BETWEEN {first} AND {last} AND {known}"
        origin = f"rank // {layout.rank_stride(source)}" if same_mesh else f"(sample % {placed.ep} + {placed.ep})"
        sender = f"{origin} % {placed.ep}"
        if recorded_copies or placed.spare:
            pieces = receivers.route_to_copies(source, where, steps, sender, placed, recorded_copies)
        else:
            pieces = receivers.route_to_homes(source, where, steps, sender, placed)
        crossings += sum(_add(piece, node, assignments, tokens) for piece in pieces)

    from_rank, to_rank = np.indices((group, group)).reshape(2, -1)
    same_rank, same_node = from_rank == to_rank, from_rank // node == to_rank // node
    link = np.select([same_rank, same_node], [0, 1], 2)  # An index into LINKS.
    columns: dict[str, Any] = {"from_rank": from_rank, "to_rank": to_rank, "link": LINKS[link]}
    columns |= {"assignments": assignments.ravel(), "tokens": tokens.ravel()}
    if by == "link":
        kinds = np.unique(link)
        sums = {name: np.bincount(link, columns[name])[kinds].astype(int) for name in ("assignments", "tokens")}
        node_tokens = pa.array(np.full(len(kinds), crossings), mask=LINKS[kinds] != "inter_node")
        columns = {"link": LINKS[kinds], **sums, "node_tokens": node_tokens}
    for name in ("assignments", "tokens"):
        unknown = pa.nulls(len(columns[name]), pa.float64())
        columns[f"{name}_mb"] = columns[name] * token_bytes / 1e6 if token_bytes else unknown
    subject = "Dispatch sent" if spans == recorded else "Under that placement, dispatch would send"
    if not same_mesh:
        subject = f"On {group} ranks, which is not how it ran, dispatch would send"
    scope = " for the tokens recorded one by one" if source.run else ""
    sent = tokens * (1 - np.eye(group, dtype=int))
    headline = f"{subject} {_amount(sent.sum(), token_bytes)} between ranks{scope}"
    if sent.any():
        busiest = "rank {} to {}".format(*divmod(sent.argmax(), group))
        headline += f"; the busiest link, from {busiest}, has {_amount(sent.max(), token_bytes)}"
    return source.answer(pa.table(columns), notes, headline=f"{headline}.")


def _amount(tokens: int, token_bytes: int | None) -> str:
    return filesize.decimal(tokens * token_bytes) if token_bytes else counted(tokens, "token")


def _add(sent: receivers.RoutedTokens, node: int, assignments: np.ndarray, tokens: np.ndarray) -> int:
    """Add to the two [sender, receiver] matrices. Returns the tokens that leave their node, once per other node."""
    group, sender = len(assignments), sent.sender
    assignments += np.bincount(sender[sent.token] * group + sent.receiver, minlength=group**2).reshape(group, group)
    reached = np.zeros((group, len(sender)), bool)
    reached[sent.receiver, sent.token] = True
    tokens += np.stack([np.bincount(sender[arrived], minlength=group) for arrived in reached], 1)
    nodes = np.stack([reached[first : first + node].any(0) for first in range(0, group, node)])
    return int(nodes.sum() - nodes[sender // node, np.arange(len(sender))].sum())


def _token_bytes(source: Source) -> int | None:
    if source.run and source.run.sizes.hidden_size:
        return source.run.sizes.hidden_size * (source.run.sizes.activation_bytes or 2)
    match source.run and source.run.info:
        case {"model": {"hidden_size": int(width)}, "precision": precision} | {
            "config": {"model": {"hidden_size": int(width)}, "train": {"precision": precision}}
        }:
            return width * (4 if precision == "fp32" else 2)
    return None
