"""Find a pipeline in a `timing` table: its stages, which ranks hand a microbatch to which, and by which rows.

No schedule is assumed. A microbatch goes through the layers in order and back, and each rank's order is as recorded.
"""

from typing import NamedTuple

import numpy as np

from moescope.analysis.sources.columns import take
from moescope.analysis.sources.grouping import GroupBy, asof_join, changes, join, shared_keys
from moescope.analysis.step.pieces import BACKWARD, COUNTING, FORWARD, WEIGHTS, Pieces, Role, query
from moescope.analysis.step.timing_rows import COMPUTE_STREAM

# The wait at a step's end may have the same name as those of the microbatches, and outweigh them.
_BEFORE_CONSUMERS = """
    WITH weighed AS (
        SELECT *, CASE WHEN microbatch >= 0 OR max(microbatch) OVER (PARTITION BY stage) < 0 THEN blocked END AS ns
        FROM waits)
    SELECT stage FROM weighed GROUP BY stage
    HAVING 2 * count(DISTINCT next_work) FILTER (is_before_consumer) >= {consumers}
       AND 2 * sum(ns) FILTER (is_before_consumer) > sum(ns)"""


class Handovers(NamedTuple):
    """For each activation or gradient that crosses ranks, four rows. A send or a receive that was not traced is -1."""

    producer: np.ndarray
    send: np.ndarray
    receive: np.ndarray
    consumer: np.ndarray


class _Passes(NamedTuple):
    """A pass is one microbatch's way through one chunk of layers, forward or backward."""

    first: np.ndarray  # Rows.
    last: np.ndarray
    makes: np.ndarray  # A number that its output shares with the next chunk's input, in every pipeline.
    needs: np.ndarray


def pipeline_stages(pieces: Pieces, pp: int, stage_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each rank's stage, by the layers that it holds or else by the mesh, and its place among that stage's ranks."""
    by_rank = GroupBy(pieces.rank)
    ranks = pieces.rank[by_rank.first]
    has_layer = pieces.computes & (pieces.layer >= 0)
    first_layer = by_rank.min(np.where(has_layer, pieces.layer, np.iinfo(pieces.layer.dtype).max))
    stage, by_mesh = GroupBy(first_layer).ids, ranks // stage_size
    if stage.max() == 0 and pp > 1:
        stage = by_mesh
    agrees_with_mesh = GroupBy(by_mesh, stage).size == GroupBy(stage).size == GroupBy(by_mesh).size
    stages, places = np.full((2, ranks[-1] + 1), -1)
    stages[ranks] = stage
    places[ranks] = ranks % stage_size if agrees_with_mesh else GroupBy(stage).row_number()
    return stages, places


def find_handovers(
    pieces: Pieces, rank_step: np.ndarray, stages: np.ndarray, pipelines: np.ndarray
) -> tuple[Handovers, np.ndarray]:
    """The pieces stand by step and rank in order of time. Also returns `pipelines`, corrected if times disprove it."""
    passes = _passes(pieces, rank_step, stages)
    _recognise_transfers(pieces, rank_step, passes.first[np.isin(passes.needs, passes.makes)])
    send, receive = _transfer_rows(pieces, rank_step, passes)
    pipelines = _by_times(pieces, stages, pipelines, passes, send, receive)

    rank = pieces.rank[passes.first]
    taker = join([passes.needs, pipelines[rank]], [passes.makes, pipelines[rank]])
    giver = np.flatnonzero((taker >= 0) & (rank[taker] != rank))
    send, receive = send[giver], receive[taker[giver]]
    # A row can be one end of only one transfer.
    uses = np.bincount(np.append(send, receive) + 1, minlength=len(pieces) + 1)
    send = np.where(uses[send + 1] > 1, -1, send)
    receive = np.where(GroupBy(receive).row_number() > 0, -1, receive)
    return Handovers(passes.last[giver], send, receive, passes.first[taker[giver]]), pipelines


def _passes(pieces: Pieces, rank_step: np.ndarray, stages: np.ndarray) -> _Passes:
    in_pass = pieces.computes | ((pieces.stream == COMPUTE_STREAM) & (pieces.role == Role.EXCHANGE))
    in_pass &= (pieces.microbatch >= 0) & (pieces.phase > 0) & (pieces.phase != WEIGHTS)
    rows, chunk = _chunks(pieces, stages, in_pass)
    # A forward that is run again during the backward sends nothing.
    visits = GroupBy(rank_step[rows], pieces.microbatch[rows], chunk)
    backward_from = visits.min(np.where(pieces.phase[rows] == BACKWARD, rows, len(pieces)))[visits.ids]
    is_original = (pieces.phase[rows] != FORWARD) | (rows < backward_from)
    rows, chunk = rows[is_original], chunk[is_original]
    passes = GroupBy(visits.ids[is_original], pieces.phase[rows])
    first, chunk = rows[passes.first], chunk[passes.first]
    next_chunk = chunk + np.where(pieces.phase[first] == BACKWARD, -1, 1)
    labels = pieces.columns(first, "step", "microbatch", "phase").values()
    return _Passes(first, passes.max(rows), *shared_keys([*labels, next_chunk], [*labels, chunk]))


def _chunks(pieces: Pieces, stages: np.ndarray, in_pass: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows that have a place in the model, and their chunk: a stretch of layers that one stage holds."""
    layered = np.flatnonzero(in_pass & (pieces.layer >= 0))
    layers, stage = GroupBy(pieces.layer[layered]), stages[pieces.rank[layered]]
    holder = layers.min(stage)
    if not layers.size or (holder != layers.max(stage)).any():  # Each stage counts its own layers, or none does.
        rows = np.flatnonzero(in_pass)
        return rows, stages[pieces.rank[rows]]
    chunk_of_layer = np.zeros(int(pieces.layer.max()) + 1, np.int32)
    chunk_of_layer[pieces.layer[layered[layers.first]]] = np.cumsum(changes(holder)) - 1
    holds_only_the_head = ~np.isin(stages, holder)
    rows = np.flatnonzero(in_pass & ((pieces.layer >= 0) | holds_only_the_head[pieces.rank]))
    return rows, take(chunk_of_layer, pieces.layer[rows], chunk_of_layer.max() + 1)


def _recognise_transfers(pieces: Pieces, rank_step: np.ndarray, consumers: np.ndarray) -> None:
    """Whatever it is called, a stage is the pipeline's if compute waits in it just before passes that need an input."""
    rows = np.flatnonzero((pieces.role > Role.EXCHANGE) & (pieces.blocked > 0))
    work = np.flatnonzero(pieces.computes)
    next_work = take(work, np.searchsorted(work, rows))
    is_before_consumer = np.isin(next_work, consumers) & (rank_step[next_work] == rank_step[rows])
    waits = pieces.columns(rows, "stage", "microbatch", "blocked")
    waits |= {"next_work": next_work, "is_before_consumer": is_before_consumer}
    stages = query(_BEFORE_CONSUMERS.format(consumers=len(consumers)), waits=waits)["stage"].to_numpy()
    pieces.role[np.isin(pieces.stage, stages)] = Role.PIPELINE


def _transfer_rows(pieces: Pieces, rank_step: np.ndarray, passes: _Passes) -> tuple[np.ndarray, np.ndarray]:
    """For each pass, the row that sent its output, and the one that received its input."""
    first, last = passes.first, passes.last
    rows = np.flatnonzero((pieces.role == Role.PIPELINE) & (pieces.microbatch >= 0))
    has_phases = pieces.phase[rows].any()
    phase = np.where(pieces.phase == COUNTING, FORWARD, pieces.phase)
    keys = [rank_step, pieces.microbatch, phase] if has_phases else [rank_step, pieces.microbatch]
    of_row, of_pass = shared_keys([key[rows] for key in keys], [key[first] for key in keys])
    # Our recorder's convention: a receive names the layer that waits for it, and a send names none.
    has_layer = pieces.layer[rows] >= 0
    follows_convention = has_phases and has_layer.any() and not has_layer.all()
    sends, receives = (~has_layer, has_layer) if follows_convention else (slice(None), slice(None))
    sent_next = asof_join(of_row[sends], pieces.start[rows[sends]], of_pass, pieces.middle(last), later=True)
    received_last = asof_join(of_row[receives], pieces.end[rows[receives]], of_pass, pieces.middle(first))
    send, receive = take(rows[sends], sent_next), take(rows[receives], received_last)
    # A row with no labels that stands just before a pass is its receive.
    before = np.maximum(first - 1, 0)
    is_bare = (pieces.role[before] == Role.PIPELINE) & (pieces.microbatch[before] < 0)
    is_bare &= rank_step[before] == rank_step[first]
    return send, np.where((receive < 0) & is_bare, before, receive)


def _by_times(
    pieces: Pieces, stages: np.ndarray, pipelines: np.ndarray, passes: _Passes, send: np.ndarray, receive: np.ndarray
) -> np.ndarray:
    """A send and its receive end together. Where other pairs of ranks fit that far better, ranks were renumbered."""
    pipelines, rank = pipelines.copy(), pieces.rank[passes.first]

    def ends(ranks: np.ndarray, rows: np.ndarray, message: np.ndarray, messages: np.ndarray) -> np.ndarray:
        """[ranks, messages]: when each rank's transfer of each message ended, or NaN."""
        chosen = np.isin(rank, ranks) & (rows >= 0) & np.isin(message, messages)
        places = np.searchsorted(ranks, rank[chosen]), np.searchsorted(messages, message[chosen])
        found = np.full((len(ranks), len(messages)), np.nan)
        found[places] = pieces.end[rows[chosen]] - pieces.start[0]
        return found

    for stage in range(int(stages.max())):
        senders, receivers = np.flatnonzero(stages == stage), np.flatnonzero(stages == stage + 1)
        sent = passes.makes[(stages[rank] == stage) & (send >= 0)]
        received = passes.needs[(stages[rank] == stage + 1) & (receive >= 0)]
        messages = np.intersect1d(sent, received)
        if len(messages) < 4 or not 1 < len(senders) == len(receivers):
            continue
        misfit = _misfit(ends(senders, send, passes.makes, messages), ends(receivers, receive, passes.needs, messages))
        best_sender = misfit.argmin(axis=0)
        is_one_to_one = len(np.unique(best_sender)) == len(best_sender)
        is_assumed = pipelines[senders][:, None] == pipelines[receivers]
        if is_one_to_one and 16 * misfit.min(axis=0).sum() < misfit[is_assumed].sum():
            pipelines[receivers] = pipelines[senders][best_sender]
    return pipelines


def _misfit(sent: np.ndarray, received: np.ndarray) -> np.ndarray:
    """[senders, receivers]: the sum of squared differences of their ends, over the messages that all have."""
    ends = np.array([sent, received])
    ends = ends[:, :, ~np.isnan(ends).any(axis=(0, 1))]
    if ends.size:
        ends -= ends.mean(axis=(0, 1))
        ends -= ends.mean(axis=2, keepdims=True)  # Which takes out each rank's clock.
    squares = (ends**2).sum(axis=2)
    return np.maximum(squares[0][:, None] + squares[1] - 2 * ends[0] @ ends[1].T, 0)
