"""Find a pipeline in a `timing` table: its stages, which ranks hand a microbatch to which, and by which rows.

No schedule is assumed. A microbatch goes through the layers in order and back, and each rank's order is as recorded.
"""

from dataclasses import dataclass

import numpy as np

from moescope.analysis.step.arrays import find_row, first_row, group_ids, group_max, group_min, last_row, occurrence
from moescope.analysis.step.pieces import BACKWARD, COUNTING, FORWARD, WEIGHTS, Pieces, Role

_SIGNATURE = 64  # How many transfers' times tell a rank's neighbour from its neighbour's peers.


@dataclass(slots=True)
class Handovers:
    """For each activation or gradient that crosses ranks, four rows. A send or a receive that was not traced is -1."""

    producer: np.ndarray
    send: np.ndarray
    receive: np.ndarray
    consumer: np.ndarray


def pipeline_stages(pieces: Pieces, pp: int, stage_size: int) -> np.ndarray:
    """Each rank's stage: by the layers that it holds, or where those do not differ, by the mesh."""
    ranks = int(pieces.rank.max()) + 1
    present = np.bincount(pieces.rank, minlength=ranks) > 0
    layered = np.flatnonzero(pieces.computes & (pieces.layer >= 0))
    first_layers = group_min(pieces.rank[layered], pieces.layer[layered], ranks)
    stages = np.full(ranks, -1)
    stages[present] = np.unique(first_layers[present], return_inverse=True)[1]
    if stages.max() == 0 and pp > 1:
        stages[present] = np.flatnonzero(present) // stage_size
    return stages


def pipelines_by_mesh(stages: np.ndarray, stage_size: int) -> np.ndarray:
    """Each rank's place among those of its stage."""
    ranks, places = np.flatnonzero(stages >= 0), np.full(len(stages), -1)
    blocks = group_ids(ranks // stage_size, stages[ranks])
    in_blocks = blocks.max() == len(np.unique(stages[ranks])) - 1 == len(np.unique(ranks // stage_size)) - 1
    places[ranks] = ranks % stage_size if in_blocks else occurrence(stages[ranks])
    return places


def find_handovers(
    pieces: Pieces, slot: np.ndarray, on_compute: np.ndarray, stages: np.ndarray, pipelines: np.ndarray
) -> tuple[Handovers, np.ndarray]:
    """The pieces stand slot by slot in order of time. Also returns `pipelines`, corrected if the times disprove it."""
    in_pass = pieces.computes | (on_compute & (pieces.role == Role.EXCHANGE))
    in_pass &= (pieces.microbatch >= 0) & (pieces.phase > 0) & (pieces.phase != WEIGHTS)
    rows, chunk = _chunks(pieces, stages, in_pass)
    passes = group_ids(slot[rows], pieces.microbatch[rows], pieces.phase[rows], chunk)
    # A forward that is run again during the backward sends nothing.
    backward = np.flatnonzero(pieces.phase[rows] == BACKWARD)
    visit = group_ids(slot[rows], pieces.microbatch[rows], chunk)
    backward_from = group_min(visit[backward], rows[backward], len(rows))
    original = np.flatnonzero((pieces.phase[rows] != FORWARD) | (rows < backward_from[visit]))
    rows, chunk, passes = rows[original], chunk[original], group_ids(passes[original])
    first, last, chunk = rows[first_row(passes)], rows[last_row(passes)], chunk[first_row(passes)]
    send, receive = _transfer_rows(pieces, slot, first, last)

    # A pass and the pass that takes its output share a key, but for the pipeline that they belong to.
    direction = np.where(pieces.phase[first] == BACKWARD, -1, 1)
    labels = (np.tile(label[first], 2) for label in (pieces.step, pieces.microbatch, pieces.phase))
    message = group_ids(*labels, np.concatenate([chunk + direction, chunk]))
    rank = pieces.rank[first]

    def linked(pipelines: np.ndarray) -> Handovers:
        sent, taken = group_ids(message, np.tile(pipelines[rank], 2)).reshape(2, -1)
        taker = last_row(taken, 2 * len(taken))[sent]
        giver = np.flatnonzero((taker >= 0) & (rank[taker] != rank))
        return Handovers(last[giver], send[giver], receive[taker[giver]], first[taker[giver]])

    pipelines = _by_times(pieces, stages, pipelines, rank, message.reshape(2, -1), send, receive)
    found = linked(pipelines)
    # A row can be one end of only one transfer.
    used = np.bincount(np.concatenate([found.send, found.receive]) + 1, minlength=len(pieces) + 1)
    found.send[used[found.send + 1] > 1] = -1
    found.receive[np.flatnonzero(occurrence(found.receive + 1) > 0)] = -1
    return found, pipelines


def _chunks(pieces: Pieces, stages: np.ndarray, in_pass: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows that have a place in the model, and their chunk: a stretch of layers that one stage holds."""
    layered = np.flatnonzero(in_pass & (pieces.layer >= 0))
    layer, stage = pieces.layer[layered], stages[pieces.rank[layered]]
    holder, last_holder = group_min(layer, stage), group_max(layer, stage)
    held = np.flatnonzero(last_holder >= 0)
    if not len(held) or (holder[held] != last_holder[held]).any():  # Each stage counts its own layers, or none does.
        rows = np.flatnonzero(in_pass)
        return rows, stages[pieces.rank[rows]]
    chunk_of_layer = np.zeros(len(holder), np.int32)
    chunk_of_layer[held[1:]] = np.cumsum(np.diff(holder[held]) != 0)
    head_only = ~np.isin(stages, holder[held])
    rows = np.flatnonzero(in_pass & ((pieces.layer >= 0) | head_only[pieces.rank]))
    return rows, np.append(chunk_of_layer, chunk_of_layer.max() + 1)[pieces.layer[rows]]


def _transfer_rows(pieces: Pieces, slot: np.ndarray, first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each pass, the `pipeline` row that sent its output, and the one that received its input."""
    rows = np.flatnonzero(pieces.role == Role.PIPELINE)
    labelled = rows[pieces.microbatch[rows] >= 0]
    asking = np.concatenate([labelled, first])
    phase = np.where(pieces.phase[asking] == COUNTING, FORWARD, pieces.phase[asking])
    if len(labelled) and not pieces.phase[labelled].any():
        phase = np.zeros_like(phase)
    keys = group_ids(slot[asking], pieces.microbatch[asking], phase)
    row_keys, pass_keys = keys[: len(labelled)], keys[len(labelled) :]
    # Our recorder's convention: a receive names the layer that waits for it, and a send names none.
    has_layer = pieces.layer[labelled] >= 0
    sends, receives = (~has_layer, has_layer) if has_layer.any() else (~has_layer, ~has_layer)
    if has_layer.all() or not (pieces.phase[labelled].any()):
        sends = receives = np.ones(len(labelled), bool)
    middle_of_last, middle_of_first = ((pieces.start[at] + pieces.end[at]) // 2 for at in (last, first))
    send = find_row(row_keys[sends], pieces.start[labelled[sends]], pass_keys, middle_of_last, later=True)
    receive = find_row(row_keys[receives], pieces.end[labelled[receives]], pass_keys, middle_of_first)
    send, receive = np.append(labelled[sends], -1)[send], np.append(labelled[receives], -1)[receive]
    # A row with no labels that stands just before a pass is its receive.
    before = np.maximum(first - 1, 0)
    bare = (pieces.role[before] == Role.PIPELINE) & (pieces.microbatch[before] < 0) & (slot[before] == slot[first])
    return send, np.where((receive < 0) & bare, before, receive)


def _by_times(
    pieces: Pieces, stages: np.ndarray, pipelines: np.ndarray, rank: np.ndarray, message: np.ndarray,
    send: np.ndarray, receive: np.ndarray,
) -> np.ndarray:  # fmt: skip
    """A send and its receive end together. Where other pairs of ranks fit that far better, ranks were renumbered."""
    pipelines = pipelines.copy()
    stage, count = stages[rank], int(message.max(initial=0)) + 1
    for upper in range(int(stages.max())):
        ranks = [np.flatnonzero(stages == upper + side) for side in (0, 1)]
        if not 1 < len(ranks[0]) == len(ranks[1]):
            continue
        sides = []
        for side in (0, 1):
            sent, taken = (np.flatnonzero((stage == upper + side) & (rows >= 0)) for rows in (send, receive))
            keys = np.concatenate([2 * message[0, sent] + side, 2 * message[1, taken] + 1 - side])
            owners = np.searchsorted(ranks[side], rank[np.concatenate([sent, taken])])
            sides.append((keys, owners, pieces.end[np.concatenate([send[sent], receive[taken]])]))
        complete = [np.bincount(keys, minlength=2 * count) == len(ranks[0]) for keys, _, _ in sides]
        shared = np.flatnonzero(complete[0] & complete[1])
        shared = shared[:: max(len(shared) // _SIGNATURE, 1)]
        if len(shared) < 4:
            continue
        times = np.zeros((2, len(ranks[0]), len(shared)))
        for side, (keys, owners, ends) in enumerate(sides):
            kept = np.flatnonzero(np.isin(keys, shared))
            times[side, owners[kept], np.searchsorted(shared, keys[kept])] = ends[kept] - pieces.start[0]
        times -= times.mean(axis=(0, 1), keepdims=True)
        times -= times.mean(axis=2, keepdims=True)  # Which takes out each rank's clock.
        squares = (times**2).sum(axis=2)
        misfit = np.maximum(squares[0][:, None] + squares[1] - 2 * times[0] @ times[1].T, 0)
        best, assumed = misfit.argmin(axis=0), pipelines[ranks[0]][:, None] == pipelines[ranks[1]]
        if len(set(best.tolist())) == len(best) and 16 * misfit.min(axis=0).sum() < misfit[assumed].sum():
            pipelines[ranks[1]] = pipelines[ranks[0]][best]
    return pipelines
