"""Which ranks are slow: samples of equal work for the fit of paces, and what each slow rank loses, piece by piece."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from moescope.analysis.costs.pace import Paces, Samples, fit_paces
from moescope.analysis.selection import ranks_text
from moescope.analysis.sources.grouping import GroupBy
from moescope.analysis.sources.layout import USUAL_NODE
from moescope.analysis.step.pieces import BACKWARD, COUNTING, WEIGHTS, Rows, arrays
from moescope.analysis.step.replay import NOTHING, Share
from moescope.analysis.step.step import Step
from moescope.analysis.step.timing_rows import step_condition
from moescope.planning.counts import attention_work

SLOWER = 0.05  # Sound GPUs of one model differ by a few percent.
CPU_TIMES = 2  # The cores of a shared CPU differ, and vary, by so many times more.
_LONGER_DATA = (
    "the data may be longer there, since nothing shows work that no batch changes to be slower. Give the same batches "
    "to other ranks to tell"
)


class SlowRank(NamedTuple):
    rank: int
    times: float  # Its time over a sound rank's, in its slow steps.
    steps: list[int]  # Those steps. Empty for a capture that marks none.


@dataclass(slots=True)
class Devices:
    slow: list[SlowRank] = field(default_factory=list)
    excess: Share = NOTHING  # What the slow ranks would save at a sound pace.
    doubtful: Share = NOTHING  # What other ranks take longer, where their devices need not be why.
    doubt: str = ""  # Why not, and what would tell.
    had_more_tokens: bool = False  # Some of those did.
    suspects: set[int] = field(default_factory=set)  # The ranks that take longer over work that no batch changes.
    were_compared: bool = False
    run_same_layers: bool = True  # Otherwise some ranks were compared on layers that are only built alike.

    @property
    def slow_ranks(self) -> set[int]:
        return {slow.rank for slow in self.slow}


def find_slow_devices(step: Step, work: np.ndarray, is_evidence: np.ndarray) -> Devices:
    """`is_evidence` marks the pieces that should take equally long on all ranks. The others follow their rank."""
    compared = _Comparison(step, work, is_evidence)
    return compared.devices() if len(compared.evidence) else Devices()


class _Comparison:
    """An operation is one kernel or stage, in one layer and phase. Peers are the ranks that run the same ones."""

    def __init__(self, step: Step, work: np.ndarray, is_evidence: np.ndarray) -> None:
        self.step, self.work, self.pieces = step, work, step.graph.pieces
        self.least = np.log1p(SLOWER * (CPU_TIMES if step.on_cpu else 1))
        layout, ranks = step.graph.layout, step.graph.ranks
        self.run_same_layers = not self._may_lack_sound_peers()
        self.peers = layout.pp_stage if self.run_same_layers else np.zeros_like(layout.pp_stage)
        pipeline = layout.pipeline[ranks] if self.run_same_layers else ranks
        # The record may put several ranks of a stage in one pipeline.
        turn = GroupBy(self.peers[ranks], pipeline).row_number()
        self.place = np.zeros_like(layout.pipeline)
        self.place[ranks] = GroupBy(pipeline, turn).ids

        evidence = self.pieces[is_evidence]
        # A schedule may leave weight gradients for later, and does so more often on some stages than on others.
        is_delayed = (evidence.phase == WEIGHTS) & (step.record == "timing")
        operations = self._operations(evidence, is_delayed)
        has_peers = operations.min_over(evidence.rank) < operations.max_over(evidence.rank)
        self.evidence = evidence[has_peers]
        self.operation = operations.ids[has_peers]
        self.is_run = ~is_delayed[has_peers]

    def devices(self) -> Devices:
        step, ranks = self.step, self.step.graph.ranks
        paces = fit_paces(self._samples(), self.least)
        cells = self.peers[ranks], self.place[ranks]
        pace = np.zeros((len(self.peers), len(step.times.step)))
        pace[ranks] = paces.pace[cells]
        found = Devices(were_compared=True, run_same_layers=self.run_same_layers)
        found.suspects = set(ranks[paces.is_suspect[cells]].tolist())
        if not pace.any():
            return found
        excess, breadth = self._excess(pace)
        slowest = pace.max(axis=1)
        is_slow = slowest > 0
        # Attention's time follows the square of a sequence's length at most.
        by_tokens = is_slow & (slowest < 2 * self._more_tokens(pace))
        is_doubtful, found.doubt = self._doubts(paces, is_slow, breadth, by_tokens)
        for rank in np.flatnonzero(is_slow & ~is_doubtful).tolist():
            steps = step.times.step[pace[rank] > 0].tolist() if step.steps else []
            found.slow.append(SlowRank(rank, float(np.exp(slowest[rank])), steps))
        in_doubt = is_doubtful[self.pieces.rank[excess.pieces]]
        found.excess, found.doubtful = excess.only(~in_doubt), excess.only(in_doubt)
        found.had_more_tokens = bool(by_tokens.any())
        return found

    def _operations(self, evidence: Rows, is_delayed: np.ndarray) -> GroupBy:
        layer, pp_stage = evidence.layer, evidence.pp_stage
        if not self.run_same_layers:
            pp_stage = np.where(evidence.in_layer, -1, pp_stage)
            layer = np.where(evidence.in_layer, self._layer_kinds()[layer], -1)
        phase = np.where(is_delayed, np.int8(BACKWARD), evidence.phase)
        return evidence.group_by(pp_stage, layer, "stage", "name", phase)

    def _samples(self) -> Samples:
        evidence, microbatch, times = self.evidence, self._microbatches(), self.step.times
        samples = evidence.group_by(times.index_of(evidence.step), "rank", microbatch)
        actual = samples.sum(self.work[evidence.rows])
        usual = samples.sum(self._usual(np.ones(len(evidence), bool)))
        first, microbatch = evidence[samples.first], microbatch[samples.first]

        # A sample with little of its rank's work would be all noise.
        is_batched = microbatch >= 0
        is_small = is_batched & (usual <= np.median(usual[is_batched]) / 5)
        is_noise = is_small & (self.peers[first.rank] == 0)
        is_kept = (actual > 0) & (usual > 0) & ~is_noise
        kept = first[is_kept]

        column = GroupBy(np.append(microbatch, -1)).ids[:-1]  # The first is for the work of no microbatch.
        stages, pipelines = self.peers.max() + 1, self.place.max() + 1
        logs = np.full((stages, pipelines, len(times.step), column.max() + 2), np.nan)
        cells = self.peers[kept.rank], self.place[kept.rank], times.index_of(kept.step), column[is_kept]
        logs[cells] = np.log(actual[is_kept] / usual[is_kept])
        return Samples(logs[..., 1:], logs[..., 0])

    def _microbatches(self) -> np.ndarray:
        """Each row's, or -1 for work that no batch changes. Without labels, quarters of each kernel's runs stand in."""
        evidence = self.evidence
        microbatch = np.where(evidence.phase == COUNTING, -1, evidence.microbatch)
        if (microbatch >= 0).any():
            return microbatch
        runs = evidence.group_by("step", "rank", self.operation)
        quarter = 4 * runs.row_number() // runs.count[runs.ids]
        stages = np.array([*self.step.graph.stages, ""])
        is_optimizer = (stages == "optimizer")[evidence.stage]
        return np.zeros_like(quarter) if is_optimizer.all() else np.where(is_optimizer, -1, quarter)

    def _usual(self, is_sound: np.ndarray) -> np.ndarray:
        """For each row, its operation's mean time among the sound rows. A delayed part is counted with its pass."""
        total = np.bincount(self.operation, self.work[self.evidence.rows] * is_sound)
        runs = np.bincount(self.operation, self.is_run * is_sound)
        return (total / np.maximum(runs, 1))[self.operation] * self.is_run

    def _excess(self, pace: np.ndarray) -> tuple[Share, np.ndarray]:
        """What the slow steps lose, and for each rank the share of its usual work that is slower."""
        pieces = self.pieces
        slowness = np.exp(pace)[pieces.rank, self.step.times.index_of(pieces.step)]
        saved = np.where(pieces.computes, 1 - 1 / slowness, 0)

        # The loss lies in the operations that run longer than the rank's batches explain.
        is_slow = slowness[self.evidence.rows] > 1
        slow, usual = self.evidence[is_slow], self._usual(~is_slow)[is_slow]
        work, ranks, operations = self.work[slow.rows], GroupBy(slow.rank), GroupBy(slow.rank, self.operation[is_slow])
        usual_total = operations.sum_over(usual)
        ratio = operations.sum_over(work) / np.maximum(usual_total, 1)
        size = ranks.sum_over(work / slowness[slow.rows]) / np.maximum(ranks.sum_over(usual), 1)
        is_comparable = (usual_total > 0) & (ratio > 0)
        saved[slow.rows[is_comparable]] = 1 - size[is_comparable] / ratio[is_comparable]
        is_slower = saved[slow.rows] > self.least / 2
        breadth = np.zeros(len(pace))
        breadth[slow.rank] = self._breadth(slow, ranks, usual, is_slower)

        # Those who wait for it inside a stage gain as much.
        members = pieces[pieces.computes & pieces.meets]
        saved[members.rows] = GroupBy(members.meeting).max_over(saved[members.rows])
        rows = np.flatnonzero(saved)
        return Share(rows, self.work[rows] * saved[rows]), breadth

    def _breadth(self, slow: Rows, ranks: GroupBy, usual: np.ndarray, is_slower: np.ndarray) -> np.ndarray:
        """A slow GPU slows matrix products and attention alike, so the share is no more than that of either."""
        graph = self.step.graph
        classes = np.array(graph.kernel_classes or [None] * len(graph.names))
        shares = []
        for is_counted in (np.ones(len(classes), bool), classes == "gemm", classes == "attention"):
            counted_ns = usual * is_counted[slow.name]
            total = ranks.sum(counted_ns)
            shares.append(np.where(total > 0, ranks.sum(counted_ns * is_slower) / np.maximum(total, 1), 1))
        return np.min(shares, axis=0)[ranks.ids]

    def _doubts(
        self, paces: Paces, is_slow: np.ndarray, breadth: np.ndarray, by_tokens: np.ndarray
    ) -> tuple[np.ndarray, str]:
        """The ranks whose longer times have another explanation, and the first such in words."""
        step, config, ranks = self.step, self.step.source.config, self.step.graph.ranks
        is_confirmed = paces.is_confirmed[self.peers, self.place]
        is_contradicted = paces.is_contradicted[self.peers, self.place]
        is_rivalled = paces.is_rivalled[self.peers, self.place]
        rivals = ranks_text(ranks[(is_rivalled & ~is_slow)[ranks]].tolist())

        # In a pipeline, the other stages show how long the same data are.
        data_may_differ = self.peers.max() == 0 and (config is None or config.data.mask_documents)
        is_one_pass = len(step.times.step) == 1 and self.pieces.microbatch.max() <= 0
        is_against_one = 1 < is_slow.sum() == len(ranks) - 1
        may_be_data = is_contradicted & (paces.batches_vary or is_one_pass)
        may_be_data |= is_against_one & ~is_confirmed
        is_narrow = (breadth < 0.5) & ~is_confirmed & (step.record == "capture")
        doubts = [
            (by_tokens, "there were more tokens. Give each rank as many"),
            (is_rivalled, f"another stage's {rivals} may be slow instead, with shorter batches. More steps would tell"),
            (data_may_differ & may_be_data, _LONGER_DATA),
            (is_narrow, "only some kernels are slower, as they are with more work. Compare those kernels' shapes"),
        ]
        is_doubtful = is_slow & np.any([applies for applies, _ in doubts], axis=0)
        doubtful = ranks_text(np.flatnonzero(is_doubtful).tolist())
        for applies, reason in doubts:
            if (applies & is_slow).any():
                return is_doubtful, f"Work takes longer on {doubtful}, but {reason}."
        return is_doubtful, ""

    def _more_tokens(self, pace: np.ndarray) -> np.ndarray:
        """The logarithm of each rank's tokens in its slow steps over the other ranks', where the run counts them."""
        step, more = self.step, np.zeros(len(pace))
        if not step.steps or not step.source.has("rank_steps"):
            return more
        sql = f"""SELECT step, rank, (tokens + coalesce(padding_tokens, 0))::DOUBLE AS tokens FROM rank_steps
                  WHERE {step_condition(step.steps)} AND tokens > 0 AND rank < {len(pace)}"""
        rows = arrays(step.source.query("rank_steps", sql))
        is_slow = pace[rows.rank, np.searchsorted(step.steps, rows.step)] > 0
        if is_slow.any() and not is_slow.all():
            slow_ranks, usual = rows.rank[is_slow], rows.tokens[~is_slow].mean()
            more[slow_ranks] = np.log(GroupBy(slow_ranks).mean_over(rows.tokens[is_slow]) / usual)
        return more

    def _may_lack_sound_peers(self) -> bool:
        """All of a stage that fits one node may be slow. Our trainer's layers that are built alike then stand in."""
        step, stage_ranks = self.step, self.step.graph.stage_ranks
        fits_a_node = stage_ranks.max() <= (1 if step.on_cpu else USUAL_NODE)
        return bool(step.record == "timing" and step.source.config and len(stage_ranks) > 1 and fits_a_node)

    def _layer_kinds(self) -> np.ndarray:
        """Equal for two layers that our trainer builds alike."""
        config, kinds = self.step.source.config, dict[object, int]()
        assert config

        def built(layer: int) -> object:
            if layer >= config.model.num_layers:
                return layer
            flops = attention_work(config.model, layer, 1, config.train.seq_len).flops
            return config.model.is_moe(layer), flops, config.recompute(layer)

        layers = range(max(int(self.step.graph.pieces.layer.max()), 0) + 1)
        return np.array([kinds.setdefault(built(layer), len(kinds)) for layer in layers])
