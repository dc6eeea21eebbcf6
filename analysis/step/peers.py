"""Find the ranks that are steadily slower than their peers on work that must be equal."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from moescope.analysis.step.arrays import first_row, group_ids, group_mean, group_quantile, occurrence
from moescope.analysis.step.graph import Durations, Share, StepGraph
from moescope.analysis.step.pieces import BACKWARD, COUNTING, WEIGHTS, Role

# Sound GPUs of one model differ by a few percent, and the cores of a shared CPU by more.
SLOWER_ON_GPU, SLOWER_ON_CPU = 0.06, 0.12
STANDARD_ERRORS = 3  # Of the rank's own scatter: one bad step is not a slow rank.
DEVIATIONS = 4.5  # Of the scatter of all ranks. Among thousands, some are far out by chance.
NODE_RANKS = 8
FEWEST_AGREEING = 8  # Among fewer ranks, work that varies can look fixed by chance.

LayerClass = Callable[[int], Hashable]  # Equal for two layers that are built alike.


@dataclass(frozen=True, slots=True)
class SlowRank:
    rank: int
    slower: float  # Its time over its peers', less 1.
    excess: Share  # What it would save at its peers' pace.
    has_stage_peers: bool  # Its peers run the very same layers, and not only ones built alike.
    on_host: bool  # The time goes between its kernels or stages, and not in them.


class Comparison:
    """Each rank's compute beside its peers'. A cell is one rank's runs of one kernel or stage in one layer and step.

    `uneven` marks pieces that need not take equally long: experts whose tokens were not counted, and stages in which
    a rank waits for another. They are no evidence, and are taken to be as slow as the rank's other work.
    """

    def __init__(self, graph: StepGraph, durations: Durations, uneven: np.ndarray, alike: LayerClass | None) -> None:
        self.graph, self.durations, pieces = graph, durations, graph.pieces
        self.rows = rows = np.flatnonzero(pieces.computes)
        self.size, self.uneven = len(graph.layout.pp_stage), uneven[rows]
        if durations.work[rows[~self.uneven]].sum() < 0.1 * durations.work[rows].sum():
            self.uneven = self.uneven & (pieces.role[rows] == Role.EXPERTS)
        # A schedule may leave weight gradients for later, and it does so more often on some stages than on others.
        phase = np.where(pieces.phase[rows] == WEIGHTS, np.int8(BACKWARD), pieces.phase[rows])
        what = group_ids(pieces.layer[rows], pieces.stage[rows], pieces.name[rows], phase)
        self.cell = cell = group_ids(pieces.step[rows], pieces.rank[rows], what)
        first = first_row(cell)
        self.cell_rank, step, layer = (label[rows[first]] for label in (pieces.rank, pieces.step, pieces.layer))
        self.actual = np.bincount(cell, durations.work[rows])
        self.counted = (pieces.phase[rows] != WEIGHTS) | (graph.record == "capture")
        self.runs = np.maximum(np.bincount(cell, self.counted), 1)
        self.same_over_steps = group_ids(self.cell_rank, what[first])

        stage = graph.layout.pp_stage[self.cell_rank]
        self.ranks_per_stage = np.bincount(graph.layout.pp_stage[graph.ranks]).max()
        place = group_ids(stage, layer)
        # A stage so small may lie on one slow node.
        if alike and self.ranks_per_stage <= (1 if graph.on_cpu else NODE_RANKS):
            classes: dict[Hashable, int] = {}
            of_layer = [
                classes.setdefault(alike(index), len(classes)) for index in range(int(layer.max(initial=0)) + 1)
            ]
            place = np.where(layer >= 0, -1 - np.array(of_layer)[layer], place)
        runs = self.runs.astype(np.int64) if graph.record == "capture" else np.zeros_like(place)
        self.kind = group_ids(step, place, pieces.stage[rows[first]], pieces.name[rows[first]], phase[first], runs)
        self.batches_vary = False
        self.usual, self.has_peers = _peers_value(self.kind, self.cell_rank, self.actual)

    @property
    def possible(self) -> bool:
        return bool(self.has_peers.any())

    def slow_ranks(self) -> list[SlowRank]:
        """The slowest first."""
        slower = self._slower_in_compute()
        found = [
            SlowRank(rank, slower[rank], self._excess(rank, slower), self.ranks_per_stage > 1, False) for rank in slower
        ]
        found += self._slow_hosts(set(slower))
        return sorted(found, key=lambda slow: -slow.excess.total.sum())

    def _slower_in_compute(self) -> dict[int, float]:
        pieces, layout = self.graph.pieces, self.graph.layout
        judged = np.flatnonzero(self.has_peers[self.cell] & ~self.uneven)
        if not len(judged):
            return {}
        rows, cell = self.rows[judged], self.cell[judged]
        # A sample is a microbatch, or where none is labelled, a quarter of each kernel's runs.
        part = np.where(pieces.phase[rows] == COUNTING, -1, pieces.microbatch[rows])
        if (part < 0).all():
            part = (4 * occurrence(group_ids(cell)) // self.runs[cell]).astype(np.int32)
        sample = group_ids(pieces.step[rows], pieces.rank[rows], part)
        actual = np.bincount(sample, self.durations.work[rows])
        usual = np.bincount(sample, (self.usual / self.runs)[cell] * self.counted[judged])
        first = first_row(sample)
        rank, step, part = pieces.rank[rows[first]], pieces.step[rows[first]], part[first]
        slower = np.bincount(rank, actual, self.size) / np.maximum(np.bincount(rank, usual, self.size), 1) - 1

        sized = np.flatnonzero((usual > 0.2 * group_mean(rank, usual)[rank]) & (actual > 0))
        ratio, of_rank = np.log(actual[sized] / usual[sized]), rank[sized]
        count, mean, scatter = _statistics(of_rank, ratio, self.size)
        pooled = float(np.median(scatter[count > 0])) if len(sized) else 0.0
        least = SLOWER_ON_CPU if self.graph.on_cpu else SLOWER_ON_GPU
        ranks = np.unique(rank)
        slow = slower > least
        if len(ranks) >= 8:
            apart = np.abs(slower[ranks] - np.quantile(slower[ranks], 0.5, method="lower"))
            slow &= slower > DEVIATIONS * 1.4826 * np.quantile(apart, 0.5, method="lower") * min(1, 8 / count.max())
        # Microbatches that vary in size leave the median of a cell's totals above that of their logarithms.
        # In a stage of two, each rank is held against the other, which has no such bias.
        centre = np.quantile(mean[ranks], 0.5, method="lower") if len(ranks) > 2 and self.ranks_per_stage != 2 else 0
        errors = np.maximum(STANDARD_ERRORS * scatter, DEVIATIONS * pooled) / np.sqrt(np.maximum(count, 1))
        steady = mean - min(centre, 0) > errors

        by_step = group_ids(step, rank)
        step_ratio = np.bincount(by_step, actual) / np.maximum(np.bincount(by_step, usual), 1) - 1
        steps, step_mean, step_scatter = _statistics(rank[first_row(by_step)], step_ratio, self.size)
        step_steady = step_mean > STANDARD_ERRORS * step_scatter / np.sqrt(np.maximum(steps, 1))
        # What runs once a step is in no microbatch, and a CPU's pace drifts from one microbatch to the next.
        steady |= step_steady & (steps >= 3) & (self.graph.on_cpu or pooled < least)
        slow &= steady & (step_steady | (steps < 3))

        self.batches_vary = pooled > least and not self.graph.on_cpu
        if layout.pp_stage.max() > 0 and self.ranks_per_stage > 1 and self.batches_vary:
            slow = self._against_its_pipeline(slow, slower, of_rank, group_ids(step[sized], part[sized]), ratio, least)
        elif self.batches_vary:
            on_fixed_work = self._slower_on_fixed_work(least)
            hidden = ~slow & (on_fixed_work > 2 * least)
            slower[hidden] = on_fixed_work[hidden]
            slow |= hidden
        return {int(rank): float(slower[rank]) for rank in np.flatnonzero(slow)}

    def _against_its_pipeline(
        self, slow: np.ndarray, slower: np.ndarray, rank: np.ndarray, batch: np.ndarray, ratio: np.ndarray, least: float
    ) -> np.ndarray:
        """A long microbatch is long on every stage. So a slow rank is also slow against the others of its pipeline."""
        layout = self.graph.layout
        shared, has_others = _peers_value(group_ids(layout.pipeline[rank], batch), rank, ratio)
        count, mean, scatter = _statistics(rank[has_others], (ratio - shared)[has_others], self.size)
        if self.ranks_per_stage > 2:
            # A slow rank moves its stage's median to another pipeline's batches, and so shifts the whole stage.
            judged = np.flatnonzero(count)
            stage = layout.pp_stage[judged]
            mean[judged] -= group_quantile(stage, mean[judged])[stage]
        stands_out = mean > 2 * least + DEVIATIONS * scatter / np.sqrt(np.maximum(count, 1))
        if self.ranks_per_stage == 2 and layout.pp_stage.max() == 1:
            # With 2 stages × 2 pipelines, a slow rank and its diagonal opposite look alike, so ask for more evidence.
            in_no_batch = self.has_peers & (np.bincount(self.cell, self.graph.pieces.microbatch[self.rows] >= 0) == 0)
            stands_out &= self._slower_in(in_no_batch) > np.expm1(mean) / 2 if in_no_batch.any() else slow
        # That is far more exact, so it also finds what the varying batches hide.
        slower[stands_out] = np.expm1(mean[stands_out])
        return np.where(count > 0, stands_out, slow)

    def _slower_on_fixed_work(self, least: float) -> np.ndarray:
        """Each rank's slow-down on the work that no batch changes, such as the optimizer's, on which its peers agree.

        That may be a single kernel, so it counts only where the rank's whole compute is slower too, by half as much.
        """
        deviation = np.abs(self.actual / np.maximum(self.usual, 1) - 1)
        peers_agree = (group_quantile(self.kind, deviation) < least / 2) & (np.bincount(self.kind) >= FEWEST_AGREEING)
        fixed = self.has_peers & peers_agree[self.kind] & (np.bincount(self.cell, self.uneven) == 0)
        on_fixed_work = self._slower_in(fixed)
        return np.where(self._slower_in(self.has_peers) > on_fixed_work / 2, on_fixed_work, 0)

    def _slower_in(self, cells: np.ndarray) -> np.ndarray:
        """Each rank's time in these cells over its peers', less 1."""
        actual, usual = (np.bincount(self.cell_rank, times * cells, self.size) for times in (self.actual, self.usual))
        return actual / np.maximum(usual, 1) - 1

    def _excess(self, rank: int, slower: dict[int, float]) -> Share:
        pieces, group = self.graph.pieces, self.graph.wiring.group
        of_rank = np.flatnonzero(self.cell_rank[self.cell] == rank)
        kind, overall = self.same_over_steps[self.cell[of_rank]], 1 - 1 / (1 + slower[rank])
        totals = [np.bincount(self.same_over_steps, times * self.has_peers) for times in (self.usual, self.actual)]
        saved = 1 - totals[0][kind] / np.maximum(totals[1][kind], 1)
        saved = np.where((totals[1][kind] > 0) & ~self.uneven[of_rank] & (not self.batches_vary), saved, overall)
        rows = self.rows[of_rank]
        # Those who wait for it inside a stage gain as much.
        with_it = self.rows[np.isin(group[self.rows], group[rows][group[rows] >= 0])]
        with_it = with_it[~np.isin(pieces.rank[with_it], list(slower))]
        rows, saved = np.append(rows, with_it), np.append(saved, np.full(len(with_it), overall))
        return Share(rows, self.durations.work[rows] * saved)

    def _slow_hosts(self, known: set[int]) -> list[SlowRank]:
        """Ranks whose device stands idle for the host far longer than their peers' do."""
        graph, pieces = self.graph, self.graph.pieces
        if graph.record == "capture":
            rows = np.flatnonzero(pieces.role == Role.LAUNCH)
            launched, host_ns = graph.marks["launched_piece"], self.durations.work[rows]
            idle_ns = np.minimum(np.append(graph.marks["starved"], 0)[launched], host_ns)
        else:
            rows = np.flatnonzero(self.durations.gap > 0)
            idle_ns = host_ns = self.durations.gap[rows]
        slot = graph.windows.slot
        first = first_row(slot)
        rank, peers = (
            pieces.rank[first],
            group_ids(graph.windows.window_of_slot, graph.layout.pp_stage[pieces.rank[first]]),
        )
        idle, host = (np.bincount(slot[rows], times, len(first)) for times in (idle_ns, host_ns))
        # A rank that only makes up for quicker work by waiting longer is not slow.
        busy = idle + np.bincount(slot[self.rows], self.durations.work[self.rows], len(first))
        (usual_idle, has_peers), (usual_busy, _), (usual_host, _) = (
            _peers_value(peers, rank, v) for v in (idle, busy, host)
        )
        over = np.minimum(idle - usual_idle, busy - usual_busy) * has_peers / np.maximum(usual_busy, 1)
        windows, mean, scatter = _statistics(rank, over, self.size)
        least = SLOWER_ON_CPU if graph.on_cpu else SLOWER_ON_GPU
        found = []
        for slow in np.flatnonzero(
            (mean > least) & (mean > STANDARD_ERRORS * scatter / np.sqrt(np.maximum(windows, 1)))
        ):
            if slow not in known:
                of_rank = pieces.rank[rows] == slow
                whole = host[rank == slow].sum()
                saved = host_ns[of_rank] * max(
                    1 - usual_host[rank == slow].sum() / whole, (idle - usual_idle)[rank == slow].sum() / whole
                )
                excess = (
                    Share(rows[of_rank], saved) if graph.record == "capture" else Share(rows[of_rank], 0 * saved, saved)
                )
                found.append(SlowRank(int(slow), float(mean[slow]), excess, False, True))
        return found


def above_peers(graph: StepGraph, durations: Durations, alike: LayerClass | None) -> Share:
    """All that any rank takes longer than its peers, steadily or not: in compute, for its batch, and on its host."""
    pieces = graph.pieces
    compared = Comparison(graph, durations, np.zeros(len(pieces), bool), alike)
    above = np.where(compared.has_peers, np.maximum(1 - compared.usual / np.maximum(compared.actual, 1), 0), 0)
    work = np.zeros(len(pieces))
    work[compared.rows] = durations.work[compared.rows] * above[compared.cell]

    slot, first = graph.windows.slot, first_row(graph.windows.slot)
    peers = group_ids(graph.windows.window_of_slot, graph.layout.pp_stage[pieces.rank[first]])
    on_host = durations.work * np.isin(pieces.role, (Role.DATA, Role.COPY, Role.LAUNCH))
    gap = np.maximum(durations.gap, 0)
    for times in (on_host, gap):
        totals = np.bincount(slot, times)
        usual, has_peers = _peers_value(peers, pieces.rank[first], totals)
        times *= np.where(has_peers, np.maximum(1 - usual / np.maximum(totals, 1), 0), 0)[slot]
    late = Share(np.arange(len(pieces)), work + on_host, gap)
    return late.only(late.total > 0)


def _peers_value(kind: np.ndarray, rank: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the median of its kind over the ranks, and whether there are others. Of two, it is the other's."""
    of_rank = group_ids(kind, rank)
    typical, kind_of = group_quantile(of_rank, values), kind[first_row(of_rank)]
    ranks = np.bincount(kind_of)[kind_of]
    other = np.bincount(kind_of, typical)[kind_of] - typical
    return np.where(ranks == 2, other, group_quantile(kind_of, typical)[kind_of])[of_rank], (ranks > 1)[of_rank]


def _statistics(rank: np.ndarray, values: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each rank's count, mean and standard deviation."""
    count, mean = np.bincount(rank, minlength=size), group_mean(rank, values, size)
    return count, mean, np.sqrt(np.bincount(rank, (values - mean[rank]) ** 2, size) / np.maximum(count - 1, 1))
