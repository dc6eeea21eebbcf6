"""The step graph of a run's `timing` table."""

from math import prod

import numpy as np

from moescope.analysis.report import counted
from moescope.analysis.sources.columns import take
from moescope.analysis.sources.derived import clocks
from moescope.analysis.sources.grouping import GroupBy, changes, join, order_by
from moescope.analysis.sources.source import Source
from moescope.analysis.step.gaps import GapWaits, find_gap_waits
from moescope.analysis.step.graph import RankLayout, Spans, StepGraph, on_one_axis, started_ahead
from moescope.analysis.step.meetings import DATA, EP, TOGETHER, WORLD, Meetings
from moescope.analysis.step.pieces import SLIVER, Role, query
from moescope.analysis.step.pipeline import Handovers, find_handovers, pipeline_stages
from moescope.analysis.step.replay import Edges, Link, Wiring
from moescope.analysis.step.times import StepTimes
from moescope.analysis.step.timing_rows import COMPUTE_STREAM, read_timing

UNTRACED_WAIT = "untraced wait"
_BY_CAUSALITY = f"""
    WITH routes AS (SELECT sender, receiver, min(delay) AS quickest FROM messages GROUP BY sender, receiver),
    both_ways AS (
        SELECT routes.*, coalesce(opposite.quickest, -least(routes.quickest, 0)) AS back
        FROM routes LEFT JOIN routes opposite
             ON opposite.sender = routes.receiver AND opposite.receiver = routes.sender)
    SELECT sender, receiver, CASE WHEN least(quickest, back) < 0 THEN (quickest - back) >> 1 ELSE 0 END AS ahead_ns,
           0::DOUBLE AS drift, abs(quickest + back) / 2 + {clocks.SLACK_NS} AS error_ns
    FROM both_ways ORDER BY sender, receiver"""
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
        self.rank_steps = GroupBy(pieces.step, pieces.rank)

        stage_size = prod(size for axis, size in mesh.items() if axis != "pp")
        self.pp_stage, places = pipeline_stages(pieces, mesh.get("pp", 1), stage_size)
        self.handovers, self.pipelines = Handovers(*[np.arange(0)] * 4), places
        if self.pp_stage.max() > 0:
            self.handovers, self.pipelines = find_handovers(pieces, self.rank_steps.ids, self.pp_stage, places)
        if mesh.get("ep", 1) == 1 and source.config:  # Our trainer then marks its all-to-alls, and sends nothing.
            pieces.role[pieces.role == Role.EXCHANGE] = Role.COMPUTE
        self.meetings = Meetings(pieces, mesh, self.pp_stage, places)
        is_handover = (pieces.role == Role.PIPELINE) & (pieces.microbatch >= 0)
        is_collective = pieces.communicates & ~is_handover
        is_collective[self.handovers.receive[self.handovers.receive >= 0]] = False
        self.collectives = np.flatnonzero(is_collective)

        self.offsets = np.zeros(self.rank_steps.size, np.int64)
        self.group = np.full(len(pieces), -1, np.int32)
        self.buffered_sends = np.arange(0)
        self.edges: list[Edges] = []
        self.warnings: list[str] = []
        self.notes: list[str] = []

    def align_clocks(self) -> None:
        """Hosts' clocks drift, so each step is aligned by itself."""
        if self.source.device == "CPU" and not any(device.node for device in self.devices):
            return  # One machine's processes share a clock.
        pieces, evidence = self.pieces, [self._by_ends(), self._by_causality()]
        self.offsets = clocks.align(self.rank_steps.size, evidence).offset_ns
        pieces.start = pieces.start + self.offsets[self.rank_steps.ids]
        pieces.end = pieces.end + self.offsets[self.rank_steps.ids]
        largest_ms = np.abs(self.offsets).max() / 1e6
        if largest_ms > self.times.ms.mean() / SLIVER:
            self.notes.append(f"The ranks' clocks were aligned by their transfers, by up to {largest_ms:,.3f} ms.")

    def _by_ends(self) -> clocks.Ties:
        """The members of a collective end together, and so do a send and its receive."""
        pieces, clock, handovers = self.pieces, self.rank_steps.ids, self.handovers
        rows = self.collectives[pieces.microbatch[self.collectives] <= 0]
        # Of the rows that end a pipeline's step, only the last is sure to hold all ranks.
        is_last = np.roll(changes(clock[rows]), -1)
        rows = rows[is_last | (pieces.role[rows] != Role.PIPELINE)]
        groups = self.meetings.along(rows, self.meetings.likely_axis(rows))
        is_traced = (handovers.send >= 0) & (handovers.receive >= 0)
        earlier, later = np.sort([handovers.send[is_traced], handovers.receive[is_traced]], axis=0)
        first = np.append(rows[groups.first][groups.ids], earlier)
        second = np.append(rows, later)
        # A stage that nothing shows to be a transfer may well end apart, as a slow loader does.
        may_end_apart = (pieces.role[first] == Role.WAIT) & (pieces.microbatch[first] >= 0)
        is_reading = (first != second) & ~may_end_apart
        first, second = first[is_reading], second[is_reading]
        ahead_ns = pieces.end[second] - pieces.end[first]
        return clocks.ending_together(clock[first], clock[second], ahead_ns, None)

    def _by_causality(self) -> clocks.Ties:
        """No message arrives before it is sent. Where one seems to, the quickest each way are taken to be as quick."""
        pieces, clock = self.pieces, self.rank_steps.ids
        producer, _, receive, consumer = self.handovers
        arrived = np.where(receive >= 0, pieces.end[receive], pieces.start[consumer])
        messages = {"sender": clock[producer], "receiver": clock[consumer], "delay": arrived - pieces.end[producer]}
        ties = query(_BY_CAUSALITY, messages=messages)
        return clocks.Ties(*(column.to_numpy() for column in ties.columns))

    def drop_impossible_handovers(self) -> None:
        pieces, found = self.pieces, self.handovers
        is_possible = pieces.middle(found.producer) <= pieces.start[found.consumer]
        if not is_possible.all():
            self.warnings.append(
                f"{(~is_possible).sum():,} of {len(is_possible):,} pipeline transfers would arrive before they were "
                "sent, and are left out. Check the run's mesh, and the labels of layers and microbatches."
            )
        self.handovers = Handovers(*(rows[is_possible] for rows in found))

    def fill_gaps(self) -> None:
        """Give each wait that shows only as a gap a row of its own."""
        pieces, found = self.pieces, self.handovers
        step_ns = 1e6 * self.times.ms.mean()
        waits = find_gap_waits(pieces, self.rank_steps.ids, found, self.meetings, step_ns)
        if not len(waits.before):
            return
        self.notes.append("Gaps that end just as another rank gets there count as waits for it.")
        is_receive = np.arange(len(waits.before)) < (found.receive < 0).sum()
        new_row, added_rows = self._insert(waits, is_receive)
        self.rank_steps = GroupBy(pieces.step, pieces.rank)
        self.collectives = new_row[self.collectives]
        self.group = np.full(len(pieces), -1, np.int32)
        self.handovers = Handovers(*(new_row[rows][found.receive >= 0] for rows in found))
        self._meet(added_rows, waits.group)
        for link, chosen in ((Link.PIPELINE, is_receive), (Link.SEEN, ~is_receive)):
            self.edges.append(Edges.of(new_row[waits.awaited[chosen]], added_rows[chosen], link))

    def _insert(self, waits: GapWaits, is_receive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns where each old row now stands, with -1 for row -1, and where each wait does."""
        self.stages += [stage for stage in ("pipeline", UNTRACED_WAIT) if stage not in self.stages]
        stage = np.where(is_receive, self.stages.index("pipeline"), self.stages.index(UNTRACED_WAIT))
        added = self.pieces.take(
            waits.before,
            stage=stage,
            name=stage,
            role=np.where(is_receive, Role.PIPELINE, Role.COLLECTIVE),
            start=waits.start,
            end=waits.end,
            blocked=waits.end - waits.start,
        )
        count = len(self.pieces)
        places = np.append(2 * np.arange(count) + 1, 2 * waits.before)
        order = np.argsort(places, kind="stable")
        self.pieces.rearrange(order, [added])
        new_row = np.argsort(order)
        return np.append(new_row[:count], -1), new_row[count:]

    def join_collectives(self) -> None:
        pieces, rows, meetings = self.pieces, self.collectives, self.meetings
        start, end = pieces.start[rows], pieces.end[rows]
        axis = meetings.likely_axis(rows)
        unsure = np.flatnonzero((axis != EP) & (axis != WORLD))
        axes = [WORLD] if self.pp_stage.max() > 0 else []
        axes += [DATA, *meetings.inner_axes]
        shown = meetings.shown_axis(rows[unsure], start[unsure], end[unsure], axes)
        axis[unsure] = np.where(shown >= 0, shown, axis[unsure])
        self._meet(rows, meetings.groups(rows, axis, start, end))

    def recognise_collectives(self) -> None:
        """A wait of no known name is a collective if its ranks leave it together."""
        pieces = self.pieces
        rows = np.flatnonzero((pieces.role == Role.WAIT) & (self.group >= 0))
        waits = pieces.columns(rows, "stage", "start", "end") | {"meeting": self.group[rows]}
        stages = query(_LEFT_TOGETHER, waits=waits)["stage"].to_numpy()
        pieces.role[np.isin(pieces.stage, stages)] = Role.COLLECTIVE
        self.group[pieces.role == Role.WAIT] = -1

    def join_coupled_stages(self) -> None:
        """Compute stages that hold a collective, as ring attention does."""
        pieces = self.pieces
        rows = np.flatnonzero(pieces.computes | (pieces.role == Role.APART))
        axes = [DATA, *self.meetings.inner_axes]
        axis = self.meetings.shown_axis(rows, pieces.start[rows], pieces.end[rows], axes)
        rows, axis = rows[axis >= 0], axis[axis >= 0]
        self._meet(rows, self.meetings.groups(rows, axis, pieces.start[rows], pieces.end[rows]))

    def join_side_streams(self) -> None:
        """A transfer beside compute follows what ended last before it. Compute that stood still waited for it."""
        pieces, rank_step = self.pieces, self.rank_steps.ids
        main = np.flatnonzero(pieces.stream == COMPUTE_STREAM)
        side = np.flatnonzero(pieces.stream != COMPUTE_STREAM)
        start, end = on_one_axis(self.rank_steps, pieces.timeline)
        sliver = (end[main] - start[main]) // SLIVER
        nearly_ended = np.maximum.accumulate(end[main] - sliver)
        before = take(main, np.searchsorted(nearly_ended, start[side], "right") - 1)
        self.edges.append(Edges.of(np.where(rank_step[before] == rank_step[side], before, -1), side))

        under_way = np.maximum.accumulate(start[main] + sliver)
        following = np.searchsorted(under_way, end[side])
        after, previous = take(main, following), take(main, following - 1)
        was_idle = (end[previous] <= end[side]) | (previous < 0)
        did_nothing_meanwhile = (previous == before) & (pieces.role[side] != Role.PIPELINE)
        stood = was_idle & ((pieces.blocked[side] > 0) | did_nothing_meanwhile)
        stood &= rank_step[after] == rank_step[side]
        self.edges.append(Edges.of(side[stood], after[stood]))

    def join_users(self) -> None:
        """Tokens are needed by the next stage of their pass, weights by their layer, and gradients by the optimizer."""
        pieces, rank_step = self.pieces, self.rank_steps.ids
        work = np.flatnonzero(pieces.computes)
        transfers = np.flatnonzero((pieces.stream != COMPUTE_STREAM) & (pieces.role != Role.PIPELINE))
        of_gradients = self._is_named("grad", transfers)
        of_a_pass = ~of_gradients & (pieces.microbatch[transfers] >= 0)
        for rows, users, keys in (
            (transfers[of_a_pass], work, [pieces.microbatch, pieces.phase]),
            (transfers[~of_a_pass & ~of_gradients], work, [pieces.layer]),
            (transfers[of_gradients], work[pieces.microbatch[work] < 0], []),
        ):
            self.edges.append(Edges.of(rows, pieces.next_user(rows, users, [rank_step, *keys])))

    def join_pipeline(self) -> None:
        """A send meets its receive. Where it has no row, the receive waits for the pass that would have sent."""
        pieces, (producer, send, receive, consumer) = self.pieces, self.handovers
        self.edges.append(Edges.of(np.where(send < 0, producer, -1), receive, Link.PIPELINE))
        runs_beside = pieces.stream[receive] != COMPUTE_STREAM
        self.edges.append(Edges.of(receive[runs_beside], consumer[runs_beside]))
        send, receive = send[send >= 0], receive[send >= 0]
        self._meet(np.append(send, receive), np.tile(np.arange(len(send)), 2))
        self.buffered_sends = send[pieces.end[send] <= pieces.start[receive]]

    def join_prefetches(self) -> None:
        rows = self.collectives
        gathers = rows[self._is_named("gather", rows) & (self.pieces.microbatch[rows] < 0)]
        self.edges.append(started_ahead(self.pieces, gathers, self.meetings.along(gathers, DATA)))

    def finish(self) -> StepGraph:
        pieces, pauses = self.pieces, self.pauses
        rank, step = pieces.rank[self.rank_steps.first], pieces.step[self.rank_steps.first]
        windows = GroupBy(step)
        begin = self._begin(windows, np.searchsorted(self.times.step, step))
        offsets = take(self.offsets, join([rank, step], [pauses.rank, pauses.step]), 0)
        present, expected = len(np.unique(rank)), self.segment.ranks or 0
        if present < expected:
            self.warnings.append(f"It has {present:,} of {counted(expected, 'rank')}, so some waits have no cause.")

        rank_steps, wiring = self._lane_by_lane()
        return StepGraph(
            pieces=pieces,
            wiring=wiring,
            rank_steps=rank_steps,
            window=windows.ids,
            begin=begin,
            layout=self._layout(rank),
            stages=self.stages,
            names=self.stages,
            lacks_peers=pieces.communicates & (present < expected),
            warnings=self.warnings,
            notes=self.notes,
            pauses=Spans(pauses.rank, pauses.start + offsets, pauses.end + offsets, pauses.step),
        )

    def _lane_by_lane(self) -> tuple[GroupBy, Wiring]:
        """Reorder the pieces, and return their rank's steps and their wiring in the new order."""
        pieces, order = self.pieces, order_by(self.pieces.stream)
        pieces.rearrange(order)
        new_row = np.empty(len(order), np.int32)
        new_row[order] = np.arange(len(order))
        rank_steps = GroupBy(self.rank_steps.ids[order])

        same_lane = ~changes(rank_steps.ids) & ~changes(pieces.stream)
        # A pipeline's sends and receives stand open side by side, and so may other transfers.
        in_turn = (np.roll(pieces.end, 1) <= pieces.end) & (pieces.role != Role.PIPELINE)
        chained = same_lane & ((pieces.stream == COMPUTE_STREAM) | in_turn)
        awaited, waiting, link = Edges.joined(*self.edges)
        edges = Edges(new_row[awaited], new_row[waiting], link)
        leaves_early = np.zeros(len(order), bool)
        leaves_early[new_row[self.buffered_sends]] = True
        in_pipeline = pieces.role == Role.PIPELINE
        return rank_steps, Wiring(chained, edges, self.group[order], leaves_early, in_pipeline, pieces.timeline)

    def _begin(self, windows: GroupBy, step_index: np.ndarray) -> np.ndarray:
        """Each rank's step begins with the first rank's, unless it ends a whole step later than that.

        So a rank that begins late because it ended the step before late is not also given a gap for it.
        """
        pieces, rank_steps = self.pieces, self.rank_steps
        first, last = rank_steps.min(pieces.start), rank_steps.max(pieces.end)
        apart_ns = rank_steps.sum((pieces.end - pieces.start) * (pieces.role == Role.APART))
        length = 1e6 * self.times.ms[step_index] + windows.max(apart_ns)[windows.ids]
        return np.clip(last - length.astype(np.int64), windows.min(first)[windows.ids], first)

    def _layout(self, rank: np.ndarray) -> RankLayout:
        node = np.full(len(self.pp_stage), -1)
        for device in self.devices:
            if device.node is not None and device.rank is not None and 0 <= device.rank < len(node):
                node[device.rank] = device.node
        ep_group = self.meetings.peers[EP] if EP in self.meetings.inner_axes else np.full(len(node), -1)
        offsets = np.zeros(len(node), np.int64)
        offsets[rank] = self.offsets
        return RankLayout(self.pp_stage, self.pipelines, ep_group, node, offsets, self.meetings.sizes["tp"])

    def _is_named(self, word: str, rows: np.ndarray) -> np.ndarray:
        return np.array([word in stage for stage in self.stages])[self.pieces.stage[rows]]

    def _meet(self, rows: np.ndarray, group: np.ndarray) -> None:
        self.group[rows] = np.where(group >= 0, self.group.max() + 1 + group, -1)
