"""The step graph of a run's `timing` table."""

import numpy as np

from moescope.analysis.report import counted
from moescope.analysis.sources.columns import take
from moescope.analysis.sources.grouping import GroupBy, changes, join, order_by
from moescope.analysis.sources.source import Source
from moescope.analysis.step.gaps import find_gap_waits
from moescope.analysis.step.graph import RankLayout, StepGraph, started_ahead
from moescope.analysis.step.meetings import DATA, EP, TOGETHER, WORLD, Meetings
from moescope.analysis.step.pieces import SLIVER, Role, Rows, query
from moescope.analysis.step.pipeline import Handovers, find_handovers, pipeline_stages
from moescope.analysis.step.replay import Edges, Link
from moescope.analysis.step.times import StepTimes
from moescope.analysis.step.timing_clocks import clock_offsets
from moescope.analysis.step.timing_rows import COMPUTE_STREAM, read_timing

UNTRACED_WAIT = "untraced wait"
_LEFT_TOGETHER = f"""
    SELECT stage FROM (SELECT *, max("end") OVER (PARTITION BY meeting) - "end" AS early_ns FROM waits)
    GROUP BY stage HAVING sum(early_ns) < {TOGETHER} * sum("end" - start)"""


def timing_graph(source: Source, times: StepTimes) -> StepGraph:
    builder = _Builder(source, times)
    builder.align_clocks()
    builder.drop_impossible_handovers()
    builder.fill_gaps()
    builder.join_collectives()
    builder.recognise_collectives()
    builder.join_coupled_stages()
    builder.join_side_streams()
    builder.join_users()
    builder.join_pipeline()
    builder.join_prefetches()
    return builder.finish()


class _Builder:
    """Adds one kind of dependency after another. Rows stand by step and rank until `finish` puts them lane by lane."""

    def __init__(self, source: Source, times: StepTimes) -> None:
        assert source.run
        self.source, self.times, self.devices = source, times, source.run.devices
        self.segment = source.run.segment_at(int(times.step[-1]))
        self.pieces, self.pauses, self.stages = read_timing(source, times.step.tolist())
        pieces, mesh = self.pieces, self.segment.mesh

        self.pp_stage, places = pipeline_stages(pieces, mesh)
        pieces.pp_stage = self.pp_stage.astype(np.int16)[pieces.rank]
        self.handovers, self.pipelines = Handovers(*[np.arange(0)] * 4), places
        if self.pp_stage.max() > 0:
            self.handovers, self.pipelines = find_handovers(pieces, self.pp_stage, places)
        if mesh.get("ep", 1) == 1 and source.config:  # Our trainer then marks its all-to-alls, and sends nothing.
            pieces.role[pieces.role == Role.EXCHANGE] = Role.COMPUTE
        self.meetings = Meetings(mesh, self.pp_stage, places)
        is_handover = pieces.in_pipeline & pieces.in_microbatch
        is_handover[self.handovers.receive[self.handovers.receive >= 0]] = True
        self.collectives = np.flatnonzero(pieces.communicates & ~is_handover)

        pieces.meeting = np.full(len(pieces), -1, np.int32)
        self.offsets = np.zeros(pieces.rank_step[-1] + 1, np.int64)
        self.edges: list[Edges] = []
        self.warnings: list[str] = []
        self.notes: list[str] = []

    def align_clocks(self) -> None:
        if self.source.device == "CPU" and not any(device.node for device in self.devices):
            return  # One machine's processes share a clock.
        pieces = self.pieces
        self.offsets = clock_offsets(pieces, pieces[self.collectives], self.handovers, self.meetings)
        offset = self.offsets[pieces.rank_step]
        pieces.start, pieces.end = pieces.start + offset, pieces.end + offset
        largest_ms = np.abs(self.offsets).max() / 1e6
        if largest_ms > self.times.ms.mean() / SLIVER:
            self.notes.append(f"The ranks' clocks were aligned by their transfers, by up to {largest_ms:,.3f} ms.")

    def drop_impossible_handovers(self) -> None:
        pieces, found = self.pieces, self.handovers
        is_possible = pieces[found.producer].middle <= pieces[found.consumer].start
        if not is_possible.all():
            self.warnings.append(
                f"{(~is_possible).sum():,} of {len(is_possible):,} pipeline transfers would arrive before they were "
                "sent, and are left out. Check the run's mesh, and the labels of layers and microbatches."
            )
        self.handovers = Handovers(*(rows[is_possible] for rows in found))

    def fill_gaps(self) -> None:
        """Give each wait that shows only as a gap a row of its own."""
        pieces, has_receive = self.pieces, self.handovers.receive >= 0
        waits = find_gap_waits(pieces, self.handovers, self.meetings, step_ns=1e6 * self.times.ms.mean())
        if not len(waits.before):
            return
        self.notes.append("Gaps that end just as another rank gets there count as waits for it.")
        self.stages += [stage for stage in ("pipeline", UNTRACED_WAIT) if stage not in self.stages]
        is_receive = np.arange(len(waits.before)) < np.count_nonzero(~has_receive)
        stage = np.where(is_receive, self.stages.index("pipeline"), self.stages.index(UNTRACED_WAIT))
        role = np.where(is_receive, Role.PIPELINE, Role.COLLECTIVE)
        times = {"start": waits.start, "end": waits.end, "blocked": waits.end - waits.start}
        added = pieces.take(waits.before, stage=stage, name=stage, role=role, meeting=waits.meeting, **times)

        new_row, added_rows = pieces.insert(added, waits.before)
        self.collectives = new_row[self.collectives]
        self.handovers = Handovers(*(new_row[rows[has_receive]] for rows in self.handovers))
        awaited = new_row[waits.awaited]
        self.edges.append(Edges.of(awaited[is_receive], added_rows[is_receive], Link.PIPELINE))
        self.edges.append(Edges.of(awaited[~is_receive], added_rows[~is_receive]))

    def join_collectives(self) -> None:
        members, meetings = self.pieces[self.collectives], self.meetings
        axis = meetings.likely_axis(members)
        is_unsure = (axis != EP) & (axis != WORLD)
        axes = [WORLD] if self.pp_stage.max() > 0 else []
        shown = meetings.shown_axis(members[is_unsure], [*axes, DATA, *meetings.inner_axes])
        axis[is_unsure] = np.where(shown >= 0, shown, axis[is_unsure])
        self._meet(members.rows, meetings.numbered(members, axis))

    def recognise_collectives(self) -> None:
        """A wait of no known name is a collective if its ranks leave it together."""
        pieces = self.pieces
        waits = pieces[(pieces.role == Role.WAIT) & pieces.meets]
        stages = query(_LEFT_TOGETHER, waits=waits.columns("stage", "start", "end", "meeting"))
        pieces.role[np.isin(pieces.stage, stages["stage"].to_numpy())] = Role.COLLECTIVE
        pieces.meeting[pieces.role == Role.WAIT] = -1

    def join_coupled_stages(self) -> None:
        """Compute stages that hold a collective, as ring attention does."""
        pieces, meetings = self.pieces, self.meetings
        work = pieces[pieces.computes | (pieces.role == Role.APART)]
        axis = meetings.shown_axis(work, [DATA, *meetings.inner_axes])
        coupled = work[axis >= 0]
        self._meet(coupled.rows, meetings.numbered(coupled, axis[axis >= 0]))

    def join_side_streams(self) -> None:
        """A transfer beside compute follows what ended last before it. Compute that stood still waited for it."""
        pieces = self.pieces.on_one_axis()
        on_compute = pieces.stream == COMPUTE_STREAM
        main, side = pieces[on_compute], pieces[~on_compute]
        nearly_ended = np.maximum.accumulate(main.end - main.sliver)
        ended_last = np.searchsorted(nearly_ended, side.start, "right") - 1
        before = pieces[main.row_of(ended_last)]
        self.edges.append(Edges.of(np.where(before.rank_step == side.rank_step, before.rows, -1), side.rows))

        starts_next = np.searchsorted(np.maximum.accumulate(main.under_way), side.end)
        after, previous = pieces[main.row_of(starts_next)], pieces[main.row_of(starts_next - 1)]
        was_idle = (previous.end <= side.end) | (previous.rows < 0)
        did_nothing_meanwhile = (previous.rows == before.rows) & ~side.in_pipeline
        stood = was_idle & ((side.blocked > 0) | did_nothing_meanwhile)
        stood &= after.rank_step == side.rank_step
        self.edges.append(Edges.of(side.rows[stood], after.rows[stood]))

    def join_users(self) -> None:
        """Tokens are needed by the next stage of their pass, weights by their layer, and gradients by the optimizer."""
        pieces = self.pieces
        work = pieces[pieces.computes]
        transfers = pieces[(pieces.stream != COMPUTE_STREAM) & ~pieces.in_pipeline]
        of_gradients = self._is_named("grad", transfers)
        gradients, others = transfers[of_gradients], transfers[~of_gradients]
        tokens, weights = others[others.in_microbatch], others[~others.in_microbatch]
        self.edges.append(Edges.of(tokens.rows, tokens.next_user(work, "rank_step", "microbatch", "phase")))
        self.edges.append(Edges.of(weights.rows, weights.next_user(work, "rank_step", "layer")))
        self.edges.append(Edges.of(gradients.rows, gradients.next_user(work[~work.in_microbatch], "rank_step")))

    def join_pipeline(self) -> None:
        """A send meets its receive. Where it has no row, the receive waits for the pass that would have sent."""
        pieces, (producer, send, receive, consumer) = self.pieces, self.handovers
        self.edges.append(Edges.of(np.where(send < 0, producer, -1), receive, Link.PIPELINE))
        runs_beside = pieces.stream[receive] != COMPUTE_STREAM
        self.edges.append(Edges.of(receive[runs_beside], consumer[runs_beside]))
        sends, receives = pieces[send[send >= 0]], pieces[receive[send >= 0]]
        self._meet(np.append(sends.rows, receives.rows), np.tile(np.arange(len(sends)), 2))
        pieces.leaves_early = np.zeros(len(pieces), bool)
        pieces.leaves_early[sends.rows] = sends.end <= receives.start

    def join_prefetches(self) -> None:
        collectives = self.pieces[self.collectives]
        gathers = collectives[self._is_named("gather", collectives) & ~collectives.in_microbatch]
        self.edges.append(started_ahead(gathers, self.meetings.along(gathers, DATA)))

    def finish(self) -> StepGraph:
        pieces, pauses, rank_steps = self.pieces, self.pauses, GroupBy(self.pieces.rank_step)
        rank, step = pieces.rank[rank_steps.first], pieces.step[rank_steps.first]
        offsets = take(self.offsets, join([rank, step], [pauses.rank, pauses.step]), 0)
        present, expected = len(np.unique(rank)), self.segment.ranks or 0
        if present < expected:
            self.warnings.append(f"It has {present:,} of {counted(expected, 'rank')}, so some waits have no cause.")
        pieces.lacks_peers = pieces.communicates & (present < expected)
        begin = self._begin(rank_steps, step)
        return StepGraph(
            pieces=pieces,
            edges=self._lane_by_lane(),
            window=GroupBy(step).ids,
            begin=begin,
            layout=self._layout(rank),
            stages=self.stages,
            names=self.stages,
            warnings=self.warnings,
            notes=self.notes,
            pauses=pauses.replace(start=pauses.start + offsets, end=pauses.end + offsets),
        )

    def _lane_by_lane(self) -> Edges:
        """Reorder and chain the pieces, and return the edges in the new order."""
        pieces, order = self.pieces, order_by(self.pieces.stream)
        pieces.rearrange(order)
        opens_lane = changes(pieces.rank_step) | changes(pieces.stream)
        # A pipeline's sends and receives stand open side by side, and so may other transfers.
        in_turn = (np.roll(pieces.end, 1) <= pieces.end) & ~pieces.in_pipeline
        pieces.chained = ~opens_lane & ((pieces.stream == COMPUTE_STREAM) | in_turn)

        new_row = np.empty(len(order), np.int32)
        new_row[order] = np.arange(len(order))
        awaited, waiting, link = Edges.joined(*self.edges)
        return Edges(new_row[awaited], new_row[waiting], link)

    def _begin(self, rank_steps: GroupBy, step: np.ndarray) -> np.ndarray:
        """Each rank's step begins with the first rank's, unless it ends a whole step later than that.

        So a rank that begins late because it ended the step before late is not also given a gap for it.
        """
        pieces, steps = self.pieces, GroupBy(step)
        first, last = rank_steps.min(pieces.start), rank_steps.max(pieces.end)
        apart_ns = rank_steps.sum(pieces.ns * (pieces.role == Role.APART))
        step_ns = 1e6 * self.times.ms[self.times.index_of(step)] + steps.max_over(apart_ns)
        return np.clip(last - step_ns.astype(np.int64), steps.min_over(first), first)

    def _layout(self, rank: np.ndarray) -> RankLayout:
        node = np.full(len(self.pp_stage), -1)
        for device in self.devices:
            if device.node is not None and device.rank is not None and 0 <= device.rank < len(node):
                node[device.rank] = device.node
        ep_group = self.meetings.peers[EP] if EP in self.meetings.inner_axes else np.full(len(node), -1)
        offsets = np.zeros(len(node), np.int64)
        offsets[rank] = self.offsets
        return RankLayout(self.pp_stage, self.pipelines, ep_group, node, offsets, self.meetings.sizes["tp"])

    def _is_named(self, word: str, chosen: Rows) -> np.ndarray:
        return np.array([word in stage for stage in self.stages])[chosen.stage]

    def _meet(self, rows: np.ndarray, meeting: np.ndarray) -> None:
        first_free = self.pieces.meeting.max() + 1
        self.pieces.meeting[rows] = np.where(meeting >= 0, first_free + meeting, -1)
