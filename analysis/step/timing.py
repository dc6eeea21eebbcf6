"""The step graph of a run's `timing` table."""

from math import prod

import numpy as np

from moescope.analysis.sources.source import Source
from moescope.analysis.step import clocks, sync_points
from moescope.analysis.step.arrays import (
    find_row,
    first_row,
    group_count,
    group_ids,
    group_max,
    group_min,
    group_quantile,
    last_row,
)
from moescope.analysis.step.graph import RankLayout, Share, StepGraph, Windows, Wiring, slot_begins
from moescope.analysis.step.pieces import Pieces, Role, next_user
from moescope.analysis.step.pipeline import Handovers, find_handovers, pipeline_stages, pipelines_by_mesh
from moescope.analysis.step.sample import Sample
from moescope.analysis.step.timing_rows import WHOLE_STEP, rank_times, read_timing

UNTRACED_WAIT = "untraced wait"
_CLOCK_SAMPLES = 32  # All-to-alls of each rank and step that its clock is set by.
_COMPUTE_LANE, _EXCHANGE_LANE, _COLLECTIVE_LANE, _NO_LANE = range(4)


def timing_graph(source: Source, sample: Sample) -> StepGraph:
    builder = _Builder(source, sample)
    builder.align_clocks()
    builder.join_collectives()
    builder.join_side_streams()
    builder.join_pipeline()
    builder.join_untraced_waits()
    return builder.finish()


class _Builder:
    """Adds one kind of dependency after another. Rows keep their numbers until `finish` puts them lane by lane."""

    def __init__(self, source: Source, sample: Sample) -> None:
        self.source, self.sample, mesh = source, sample, sample.segment.mesh
        self.pieces, self.blocked, self.on_compute, self.pauses, self.stages = read_timing(source, sample)
        pieces = self.pieces
        self.devices = source.run.devices if source.run else ()
        self.slot = group_ids(pieces.step, pieces.rank)
        self.slot_rows = first_row(self.slot)
        self.window_of_slot = group_ids(pieces.step[self.slot_rows])
        self.notes = [f"Measured on {source.device}, from the run's `timing` table.", *sample.notes]

        stage_size = prod(size for axis, size in mesh.items() if axis != "pp")
        self.pp_stage = pipeline_stages(pieces, mesh.get("pp", 1), stage_size)
        self.pipelines = places = pipelines_by_mesh(self.pp_stage, stage_size)
        self.handovers = Handovers(*[np.arange(0)] * 4)
        if self.pp_stage.max() > 0:
            self.handovers, self.pipelines = find_handovers(pieces, self.slot, self.on_compute, self.pp_stage, places)
        self.process_groups = sync_points.ProcessGroups(mesh, self.pp_stage, places)
        unpaired = pieces.communicates & ~((pieces.role == Role.PIPELINE) & (pieces.microbatch >= 0))
        unpaired[self.handovers.receive[self.handovers.receive >= 0]] = False
        self.collectives = np.flatnonzero(unpaired)
        self.collective = sync_points.collective_groups(
            pieces, self.slot, self.collectives, self.stages, self.process_groups
        )

        self.offsets = np.zeros(len(self.slot_rows), np.int64)
        self.group = np.full(len(pieces), -1, np.int32)
        self.edges: list[tuple[np.ndarray, np.ndarray]] = [(np.arange(0), np.arange(0))]
        self.added: list[tuple[Pieces, np.ndarray, np.ndarray, int]] = []  # With their groups, places and lane.
        self.group_total = 0
        self.ready = pieces.start
        self.receives = np.arange(0)
        self.prefetches = np.arange(0), np.arange(0)

    def align_clocks(self) -> None:
        if self.source.device == "CPU" and not any(device.node for device in self.devices):
            return  # One machine's processes share a clock.
        pieces, slot, rows, handovers = self.pieces, self.slot, self.collectives, self.handovers
        least_ns = 0.001 * self._typical_step_ns()

        def ties(members: np.ndarray, group: np.ndarray, least_ns: float, fewest: int) -> clocks.Ties:
            return clocks.ending_together(slot[members], pieces.end[members], group, least_ns, fewest)

        frequent = pieces.microbatch[rows] >= 0
        stride = int(frequent.sum()) // (_CLOCK_SAMPLES * len(self.slot_rows)) | 1
        frequent &= self.collective % stride == 0
        by_exchanges = ties(rows[frequent], self.collective[frequent], 0, clocks.FEWEST_SAMPLES)

        traced = (handovers.send >= 0) & (handovers.receive >= 0)
        pairs = np.sort([handovers.send[traced], handovers.receive[traced]], axis=0)
        by_pairs = ties(pairs.ravel(), np.tile(np.arange(pairs.shape[1]), 2), 0, clocks.FEWEST_SAMPLES)
        # A buffered send ends at no steady time before its receive. That must not keep other evidence from counting.
        by_pairs = clocks.Ties(*(column[by_pairs.ahead_ns != 0] for column in by_pairs))

        # A collective that was started early shows only a wait. A step's last one never is, so it aligns clocks.
        closing = last_row(slot[rows])
        closing = closing[closing >= 0]
        by_closing = ties(rows[closing], self.collective[closing], least_ns, 1)

        arrived = np.where(handovers.receive >= 0, pieces.end[handovers.receive], pieces.start[handovers.consumer])
        delay = arrived - pieces.end[handovers.producer]
        by_causality = clocks.arriving_after(slot[handovers.producer], slot[handovers.consumer], delay)
        evidence = [by_exchanges, by_pairs, by_closing, by_causality]
        self.offsets = clocks.clock_offsets(pieces, slot, self.window_of_slot, evidence)
        pieces.start += self.offsets[slot]
        pieces.end += self.offsets[slot]
        if (largest := int(np.abs(self.offsets).max())) > least_ns:
            self.notes.append(f"The ranks' clocks were aligned by their transfers, by up to {largest / 1e6:,.3f} ms.")

    def join_collectives(self) -> None:
        pieces = self.pieces
        coupled = sync_points.coupled_compute(pieces, self.slot, self.process_groups)
        for rows, group in ((self.collectives, self.collective), coupled):
            self.group[rows] = self._new_groups(sync_points.split_by_time(pieces.start[rows], pieces.end[rows], group))
        gathers = self._named("gather", self.collectives) & (pieces.microbatch[self.collectives] < 0)
        self.prefetches = sync_points.prefetches(pieces, self.slot, self.collectives[gathers], self.collective[gathers])
        del self.collectives, self.collective

    def join_side_streams(self) -> None:
        """A transfer beside compute follows what ended last before it, and is needed by the next stage of its pass."""
        pieces, slot = self.pieces, self.slot
        main, side = np.flatnonzero(self.on_compute), np.flatnonzero(~self.on_compute)
        start, end = rank_times(pieces)
        sliver = (end[main] - start[main]) // 50
        before = np.append(main, -1)[
            np.searchsorted(np.maximum.accumulate(end[main] - sliver), start[side], "right") - 1
        ]
        self._add_edges(before, side, slot[before] == slot[side])

        following = np.searchsorted(np.maximum.accumulate(start[main] + sliver), end[side])
        after, previous = np.append(main, -1)[following], np.append(main, -1)[following - 1]
        # Compute stood idle when the transfer ended, and either was blocked or did nothing at all during it.
        stood = (end[previous] <= end[side]) | (previous < 0)
        stood &= (self.blocked[side] > 0) | ((previous == before) & (pieces.role[side] != Role.PIPELINE))
        self._add_edges(side, after, stood & (slot[after] == slot[side]))

        work = main[pieces.computes[main]]
        transfers = side[pieces.role[side] != Role.PIPELINE]
        gathers = self._named("gather", transfers) & (pieces.layer[transfers] >= 0)
        reduces = self._named("grad", transfers)
        for rows, labels in (
            (transfers[gathers], [pieces.layer]),
            (transfers[reduces & ~gathers], []),
            (transfers[~gathers & ~reduces], [pieces.microbatch, pieces.phase]),
        ):
            users = work if labels else work[pieces.microbatch[work] < 0]
            self._add_edges(rows, next_user(pieces, rows, users, [slot, *labels]))

        # When each piece on the compute stream could have begun, by what the table shows on its own rank.
        self.ready = pieces.start.copy()
        continues = slot[main[1:]] == slot[main[:-1]]
        self.ready[main[1:][continues]] = pieces.end[main[:-1][continues]]
        for awaited, waiting in self.edges[2:]:
            np.maximum.at(self.ready, waiting, pieces.end[awaited])

    def join_pipeline(self) -> None:
        """Pair each send with its receive. Where the table has no row for one, it is added where the gap shows it."""
        pieces, found = self.pieces, self.handovers
        produced, began = pieces.end[found.producer], pieces.start[found.consumer]
        possible = (pieces.start[found.producer] + produced) // 2 <= began
        if not possible.all():
            self.notes.append(
                f"{(~possible).sum():,} of {len(possible):,} pipeline transfers would arrive before they were sent, "
                "and are left out. Check the run's mesh, and the labels of layers and microbatches."
            )
        producer, send, receive, consumer = (
            rows[possible] for rows in (found.producer, found.send, found.receive, found.consumer)
        )
        produced, began, group = produced[possible], began[possible], self._new_groups(np.arange(int(possible.sum())))
        posted = np.minimum(self.ready[consumer], began)
        arrived = np.where(receive >= 0, pieces.end[receive], np.clip(produced, posted, began))
        self.group[send[send >= 0]], self.group[receive[receive >= 0]] = group[send >= 0], group[receive >= 0]
        self._add_edges(receive, consumer, ~self.on_compute[receive])
        self.receives = receive[receive >= 0]

        labels = {"stage": self._stage("pipeline"), "name": self._stage("pipeline"), "role": Role.PIPELINE}
        lacking = np.flatnonzero(send < 0)
        sends = pieces.take(producer[lacking], start=produced[lacking], layer=-1, **labels)
        self._add_edges(producer[lacking], self._add(sends, group[lacking], producer[lacking], _NO_LANE))
        lacking = np.flatnonzero(receive < 0)
        receives = pieces.take(consumer[lacking], start=posted[lacking], end=arrived[lacking], **labels)
        self.receives = np.append(self.receives, self._add(receives, group[lacking], consumer[lacking], _COMPUTE_LANE))
        self.ready[consumer] = np.maximum(self.ready[consumer], arrived)
        if len(lacking):
            self.notes.append(
                "Waits for the pipeline that have no `pipeline` row were inferred from the layers' order."
            )

    def join_untraced_waits(self) -> None:
        pieces, main = self.pieces, np.flatnonzero(self.on_compute)
        continues = self.slot[main[1:]] == self.slot[main[:-1]]
        rows, before = main[1:][continues], main[:-1][continues]
        met, group, until = sync_points.untraced_waits(pieces, self.slot, rows, self.ready[rows], self.process_groups)
        if len(met):
            stage = self._stage(UNTRACED_WAIT)
            waits = pieces.take(met, start=self.ready[met], end=until, stage=stage, name=stage, role=Role.UNTRACED_WAIT)
            added = self._add(waits, self._new_groups(group), met, _COMPUTE_LANE)
            renumbered = np.arange(added[-1] + 1, dtype=np.int32)
            renumbered[met] = added  # What the piece waited for on its own rank comes before the wait for the others.
            self.edges = [(awaited, renumbered[waiting]) for awaited, waiting in self.edges]
            self.ready[met] = until
        least_ns = sync_points.WORTH_A_LOOK * self._typical_step_ns()
        awaited, waiting = sync_points.awaited_elsewhere(pieces, self.slot, rows, before, self.ready[rows], least_ns)
        self._add_edges(awaited, waiting)
        if stages := [self.stages[stage] for stage in np.unique(pieces.stage[np.append(met, waiting)])]:
            self.notes.append(
                f"Gaps before {', '.join(stages)} end when another rank gets there, and count as waits for it."
            )

    def finish(self) -> StepGraph:
        pieces, count = self.pieces, len(self.pieces)
        self._add_edges(*self.prefetches)  # Only now, since until here an edge stands for a wait before a piece.
        lanes = {Role.EXCHANGE: _EXCHANGE_LANE, Role.COLLECTIVE: _COLLECTIVE_LANE}
        side_lane = np.array([lanes.get(role, _NO_LANE) for role in Role], np.int8)[pieces.role]
        lane = [np.where(self.on_compute, np.int8(_COMPUTE_LANE), side_lane)]
        lane += [np.full(len(added), its_lane, np.int8) for added, _, _, its_lane in self.added]
        # An added piece stands before the row that it was made for, and behind those that were added earlier.
        place = [np.arange(count) * 4 + 3, *(rows * 4 + turn for turn, (_, _, rows, _) in enumerate(self.added))]
        order = np.argsort(np.concatenate(lane).astype(np.int64) * (4 * count) + np.concatenate(place), kind="stable")
        del place, self.ready
        lanes_in_order = np.concatenate(lane)[order]
        slot = np.concatenate([self.slot, *(self.slot[rows] for _, _, rows, _ in self.added)])[order]
        group = np.concatenate([self.group, *(group for _, group, _, _ in self.added)], dtype=np.int32)[order]
        pieces.rearrange(order, [added for added, _, _, _ in self.added])
        new_row = np.empty(len(order), np.int32)
        new_row[order] = np.arange(len(order), dtype=np.int32)
        del order
        awaited, waiting = (new_row[np.concatenate(side)] for side in zip(*self.edges, strict=True))

        chained = np.append(False, (slot[1:] == slot[:-1]) & (lanes_in_order[1:] == lanes_in_order[:-1]))
        in_turn = np.append(False, pieces.end[:-1] <= pieces.end[1:]) & (lanes_in_order != _NO_LANE)
        chained &= (lanes_in_order == _COMPUTE_LANE) | in_turn
        leaves_early = np.zeros(len(pieces), bool)
        paired = np.flatnonzero((group >= 0) & (pieces.role == Role.PIPELINE) & (pieces.microbatch >= 0))
        pair = group_ids(group[paired])
        # An added send, or one that was buffered, ends without waiting for its receive.
        leaves_early[paired] = pieces.end[paired] <= group_max(pair, pieces.start[paired])[pair]
        leaves_early[new_row[self.receives]] = False
        wiring = Wiring(chained, group, leaves_early, awaited, waiting, np.zeros(len(waiting), bool))

        steps = np.unique(pieces.step[first_row(slot)]).tolist()
        graph = StepGraph(
            "timing", pieces, wiring, self._windows(slot, steps), self._layout(), self.stages, self.stages, steps,
            self.source.device == "CPU", self.notes,
        )  # fmt: skip
        graph.marks["clock_offset"] = group_quantile(pieces.rank[first_row(slot)], self.offsets)
        graph.stalls["gc"] = self._pauses(graph)
        graph.derive_waits()
        self._say_what_is_missing(graph)
        return graph

    def _windows(self, slot: np.ndarray, steps: list[int]) -> Windows:
        window, pieces = self.window_of_slot, self.pieces
        first, last = group_min(slot, pieces.start), group_max(slot, pieces.end)
        longest, wall = group_max(window, last - first), group_max(window, last) - group_min(window, first)
        stated = np.array([round(self.sample.step_ms.get(step, 0) * 1e6) for step in steps])
        # `metrics` has one rank's time, which is short by as much as that rank began the step late.
        measured = np.where(stated > 0, np.maximum(stated, longest), wall)
        traced = np.minimum(wall, measured)
        return Windows(slot, window, slot_begins(slot, window, pieces, traced), measured, measured - traced, len(steps))

    def _layout(self) -> RankLayout:
        node = np.full(len(self.pp_stage), -1)
        for device in self.devices:
            if device.node is not None and device.rank is not None and 0 <= device.rank < len(node):
                node[device.rank] = device.node
        has_exchanges = self.process_groups.sizes["ep"] > 1
        ep_group = self.process_groups.along("ep") if has_exchanges else np.full(len(node), -1)
        return RankLayout(self.pp_stage, self.pipelines, ep_group, node, self.process_groups.sizes["tp"])

    def _say_what_is_missing(self, graph: StepGraph) -> None:
        present, expected = len(graph.ranks), self.sample.segment.ranks or 0
        graph.lacks_ranks = present < expected and WHOLE_STEP not in self.stages
        if graph.lacks_ranks:
            graph.notes.append(
                f"It has {present:,} of {expected:,} ranks, and cannot tell a wait for the others from a transfer."
            )
        if (outside_ms := graph.per_step_ms(graph.windows.outside_ns.sum())) > 0.05 * graph.measured_ms:
            graph.notes.append(
                f"{outside_ms:,.1f} ms of a step lie before its first stage or after its last, where loading data and "
                "logging usually are. A stage named `data` would tell them apart."
            )

    def _pauses(self, graph: StepGraph) -> Share:
        """The time that the garbage collector took of each piece."""
        pauses, pieces = self.pauses, graph.pieces
        if not len(pauses):
            return Share(np.arange(0), np.zeros(0))
        rows = first_row(graph.windows.slot)
        slots = find_row(pieces.rank[rows], pieces.step[rows], pauses.rank, pauses.step)
        offsets = np.append(self.offsets, 0)[slots]
        lost = graph.overlap(pauses.rank, pauses.start + offsets, pauses.end + offsets, np.arange(len(pieces)))
        if not len(lost.pieces):
            return lost
        work, gap = np.zeros((2, len(pieces)))
        work[lost.pieces], gap[lost.pieces] = lost.work, lost.gap
        # A member that pauses during a transfer holds up all of them.
        members = np.flatnonzero((graph.wiring.group >= 0) & pieces.communicates)
        group = graph.wiring.group[members]
        work[members] = np.minimum(group_max(group, work[members])[group], graph.durations.work[members])
        if not graph.on_cpu and WHOLE_STEP not in graph.stages:
            # A GPU works through its queue while the host is paused, so a pause counts only as far as a piece ran long.
            kind, struck = group_ids(pieces.rank, pieces.layer, pieces.stage, pieces.phase), np.flatnonzero(work)
            spared = work == 0
            usual = np.bincount(kind, graph.durations.work * spared) / np.maximum(np.bincount(kind, spared), 1)
            work[struck] = np.clip(graph.durations.work[struck] - usual[kind[struck]], 0, work[struck])
        struck = np.flatnonzero(work + gap)
        return Share(struck, work[struck], gap[struck])

    def _named(self, word: str, rows: np.ndarray) -> np.ndarray:
        """Whether each row's stage has this word in its name."""
        return np.array([word in stage for stage in self.stages], bool)[self.pieces.stage[rows]]

    def _typical_step_ns(self) -> float:
        return float(np.median(group_max(self.slot, self.pieces.end) - self.pieces.start[self.slot_rows]))

    def _stage(self, name: str) -> int:
        if name not in self.stages:
            self.stages.insert(len(self.stages), name)
        return self.stages.index(name)

    def _new_groups(self, group: np.ndarray) -> np.ndarray:
        numbered = np.full(len(group), -1, np.int32)
        numbered[group >= 0] = self.group_total + group_ids(group[group >= 0])
        self.group_total = max(self.group_total, group_count(numbered))
        return numbered

    def _add(self, pieces: Pieces, group: np.ndarray, rows: np.ndarray, lane: int) -> np.ndarray:
        """Add pieces that the table has no rows for, and return their numbers."""
        first = len(self.pieces) + sum(len(added) for added, _, _, _ in self.added)
        self.added.append((pieces, group, rows, lane))
        return first + np.arange(len(pieces))

    def _add_edges(self, awaited: np.ndarray, waiting: np.ndarray, kept: np.ndarray | bool = True) -> None:
        kept = kept & (awaited >= 0) & (waiting >= 0)
        self.edges.append((awaited[kept].astype(np.int32), waiting[kept].astype(np.int32)))
