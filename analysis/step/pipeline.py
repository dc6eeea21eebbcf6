"""Find a pipeline in a `timing` table: its stages, which ranks hand a microbatch to which, and by which rows.

No schedule is assumed. A microbatch goes through the layers in order and back, and each rank's order is as recorded.
"""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from moescope.analysis.sources.columns import take
from moescope.analysis.sources.grouping import GroupBy, asof_join, changes, join, shared_keys
from moescope.analysis.step.pieces import BACKWARD, COUNTING, FORWARD, WEIGHTS, Pieces, Role, Rows, query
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

    first: Rows
    last: Rows
    makes: np.ndarray  # A number that its output shares with the next chunk's input, in every pipeline.
    needs: np.ndarray


def pipeline_stages(pieces: Pieces, mesh: Mapping[str, int]) -> tuple[np.ndarray, np.ndarray]:
    """Each rank's stage, by the layers that it holds or else by the mesh, and its place among that stage's ranks."""
    stage_size = prod(size for axis, size in mesh.items() if axis != "pp")
    by_rank = GroupBy(pieces.rank)
    ranks = pieces.rank[by_rank.first]
    no_layer = np.iinfo(pieces.layer.dtype).max
    first_layer = by_rank.min(np.where(pieces.computes & pieces.in_layer, pieces.layer, no_layer))
    stage, by_mesh = GroupBy(first_layer).ids, ranks // stage_size
    if stage.max() == 0 and mesh.get("pp", 1) > 1:
        stage = by_mesh
    agrees_with_mesh = GroupBy(by_mesh, stage).size == GroupBy(stage).size == GroupBy(by_mesh).size
    stages, places = np.full((2, ranks[-1] + 1), -1)
    stages[ranks] = stage
    places[ranks] = ranks % stage_size if agrees_with_mesh else GroupBy(stage).row_number()
    return stages, places


def find_handovers(pieces: Pieces, pp_stage: np.ndarray, pipelines: np.ndarray) -> tuple[Handovers, np.ndarray]:
    """The pieces stand by step and rank in order of time. Also returns `pipelines`, corrected if times disprove it."""
    passes = _passes(pieces)
    _recognise_transfers(pieces, consumers=passes.first.rows[np.isin(passes.needs, passes.makes)])
    send, receive = _transfer_rows(pieces, passes)
    pipelines = _by_times(pp_stage, pipelines, passes, pieces[send], pieces[receive])

    rank = passes.first.rank
    taker = join([passes.needs, pipelines[rank]], [passes.makes, pipelines[rank]])
    crosses_ranks = (taker >= 0) & (rank[taker] != rank)
    taker = taker[crosses_ranks]
    send, receive = send[crosses_ranks], receive[taker]
    # A row can be one end of only one transfer.
    uses = np.bincount(np.append(send, receive) + 1, minlength=len(pieces) + 1)
    send[uses[send + 1] > 1] = -1
    receive[GroupBy(receive).row_number() > 0] = -1
    return Handovers(passes.last.rows[crosses_ranks], send, receive, passes.first.rows[taker]), pipelines


def _passes(pieces: Pieces) -> _Passes:
    is_plain_exchange = (pieces.role == Role.EXCHANGE) & (pieces.stream == COMPUTE_STREAM)
    is_labelled = pieces.in_microbatch & pieces.in_pass & (pieces.phase != WEIGHTS)
    work, chunk = _chunks(pieces[is_labelled & (pieces.computes | is_plain_exchange)])
    # A forward that is run again during the backward sends nothing.
    visits = work.group_by("rank_step", "microbatch", chunk)
    backward_from = visits.min_over(np.where(work.phase == BACKWARD, work.rows, len(pieces)))
    is_original = (work.phase != FORWARD) | (work.rows < backward_from)
    work, chunk = work[is_original], chunk[is_original]

    passes = work.group_by(visits.ids[is_original], "phase")
    first, chunk = work[passes.first], chunk[passes.first]
    next_chunk = chunk + np.where(first.phase == BACKWARD, -1, 1)
    labels = [first.step, first.microbatch, first.phase]
    makes, needs = shared_keys([*labels, next_chunk], [*labels, chunk])
    return _Passes(first, pieces[passes.max(work.rows)], makes, needs)


def _chunks(work: Rows) -> tuple[Rows, np.ndarray]:
    """The rows that have a place in the model, and their chunk: a stretch of layers that one stage holds."""
    layered = work[work.in_layer]
    layers = GroupBy(layered.layer)
    holder = layers.min(layered.pp_stage)
    is_shared = holder != layers.max(layered.pp_stage)
    if not layers.size or is_shared.any():  # Each stage counts its own layers, or none does.
        return work, work.pp_stage
    chunk_of_layer = np.zeros(layered.layer.max() + 1, np.int32)
    chunk_of_layer[layered.layer[layers.first]] = np.cumsum(changes(holder)) - 1
    holds_only_the_head = ~np.isin(work.pp_stage, holder)
    work = work[work.in_layer | holds_only_the_head]
    return work, take(chunk_of_layer, work.layer, chunk_of_layer.max() + 1)


def _recognise_transfers(pieces: Pieces, consumers: np.ndarray) -> None:
    """Whatever it is called, a stage is the pipeline's if compute waits in it just before passes that need an input."""
    waits = pieces[(pieces.role > Role.EXCHANGE) & (pieces.blocked > 0)]
    work = pieces[pieces.computes]
    next_work = pieces[work.row_of(np.searchsorted(work.rows, waits.rows))]
    is_before_consumer = np.isin(next_work.rows, consumers) & (next_work.rank_step == waits.rank_step)
    table = waits.columns("stage", "microbatch", "blocked")
    table |= {"next_work": next_work.rows, "is_before_consumer": is_before_consumer}
    stages = query(_BEFORE_CONSUMERS.format(consumers=len(consumers)), waits=table)["stage"].to_numpy()
    pieces.role[np.isin(pieces.stage, stages)] = Role.PIPELINE


def _transfer_rows(pieces: Pieces, passes: _Passes) -> tuple[np.ndarray, np.ndarray]:
    """For each pass, the row that sent its output, and the one that received its input."""
    first, transfers = passes.first, pieces[pieces.in_pipeline & pieces.in_microbatch]
    has_phases = transfers.in_pass.any()

    def keys(chosen: Rows) -> list[np.ndarray]:
        phase = np.where(chosen.phase == COUNTING, FORWARD, chosen.phase)
        return [chosen.rank_step, chosen.microbatch, phase * has_phases]

    of_transfer, of_pass = shared_keys(keys(transfers), keys(first))
    # Our recorder's convention: a receive names the layer that waits for it, and a send names none.
    follows_convention = has_phases and transfers.in_layer.any() and not transfers.in_layer.all()
    may_send = ~transfers.in_layer | (not follows_convention)
    may_receive = transfers.in_layer | (not follows_convention)
    sends, receives = transfers[may_send], transfers[may_receive]
    send = sends.row_of(asof_join(of_transfer[may_send], sends.start, of_pass, passes.last.middle, later=True))
    receive = receives.row_of(asof_join(of_transfer[may_receive], receives.end, of_pass, first.middle))

    # A row with no labels that stands just before a pass is its receive.
    before = pieces[np.maximum(first.rows - 1, 0)]
    is_bare = before.in_pipeline & ~before.in_microbatch & (before.rank_step == first.rank_step)
    return send, np.where((receive < 0) & is_bare, before.rows, receive)


def _by_times(pp_stage: np.ndarray, pipelines: np.ndarray, passes: _Passes, sends: Rows, receives: Rows) -> np.ndarray:
    """A send and its receive end together. Where other pairs of ranks fit that far better, ranks were renumbered."""
    pipelines = pipelines.copy()
    for stage in range(int(pp_stage.max())):
        senders, receivers = np.flatnonzero(pp_stage == stage), np.flatnonzero(pp_stage == stage + 1)
        is_sent = (sends.rows >= 0) & (sends.pp_stage == stage)
        is_received = (receives.rows >= 0) & (receives.pp_stage == stage + 1)
        messages = np.intersect1d(passes.makes[is_sent], passes.needs[is_received])
        if len(messages) < 4 or not 1 < len(senders) == len(receivers):
            continue
        sent = _ends(sends[is_sent], passes.makes[is_sent], senders, messages)
        received = _ends(receives[is_received], passes.needs[is_received], receivers, messages)
        misfit = _misfit(sent, received)
        best_sender = misfit.argmin(axis=0)
        is_one_to_one = len(np.unique(best_sender)) == len(best_sender)
        as_assumed = misfit[pipelines[senders, None] == pipelines[receivers]].sum()
        if is_one_to_one and misfit.min(axis=0).sum() < as_assumed / 16:
            pipelines[receivers] = pipelines[senders][best_sender]
    return pipelines


def _ends(transfers: Rows, message: np.ndarray, ranks: np.ndarray, messages: np.ndarray) -> np.ndarray:
    """[ranks, messages]: when each rank's transfer of each message ended, or NaN."""
    is_wanted = np.isin(message, messages)
    transfers, column = transfers[is_wanted], np.searchsorted(messages, message[is_wanted])
    ends = np.full((len(ranks), len(messages)), np.nan)
    ends[np.searchsorted(ranks, transfers.rank), column] = transfers.end - transfers.whole.start[0]
    return ends


def _misfit(sent: np.ndarray, received: np.ndarray) -> np.ndarray:
    """[senders, receivers]: the sum of squared differences of their ends, over the messages that all have."""
    ends = np.array([sent, received])
    ends = ends[:, :, ~np.isnan(ends).any(axis=(0, 1))]
    if ends.size:
        ends -= ends.mean(axis=(0, 1))
        ends -= ends.mean(axis=2, keepdims=True)  # Which takes out each rank's clock.
    squares = np.add.outer(*np.square(ends).sum(axis=2))
    products = ends[0] @ ends[1].T
    return np.maximum(squares - 2 * products, 0)
