"""Which ranks are slow: samples of equal work for the fit of paces, and what each slow rank loses, piece by piece."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from moescope.analysis.costs.pace import Paces, Samples, fit_paces
from moescope.analysis.report import counted
from moescope.analysis.selection import spans_text
from moescope.analysis.sources.grouping import GroupBy
from moescope.analysis.step.graph import NOTHING, Share
from moescope.analysis.step.pieces import BACKWARD, COUNTING, WEIGHTS, arrays
from moescope.analysis.step.step import Step
from moescope.analysis.step.timing_rows import step_condition
from moescope.planning.counts import attention_work

SLOWER = 0.05  # Sound GPUs of one model differ by a few percent.
CPU_TIMES = 2  # The cores of a shared CPU differ, and vary, by so many times more.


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
    were_compared: bool = False
    run_same_layers: bool = True  # Otherwise some ranks were compared on layers that are only built alike.


def find_slow_devices(step: Step, work: np.ndarray, is_evidence: np.ndarray) -> Devices:
    """`is_evidence` marks the pieces that should take equally long on all ranks. The others follow their rank."""
    compared = _Comparison(step, work, is_evidence)
    return compared.devices() if len(compared.rows) else Devices()


class _Comparison:
    """An operation is one kernel or stage, in one layer and phase. Peers are the ranks that run the same ones."""

    def __init__(self, step: Step, work: np.ndarray, is_evidence: np.ndarray) -> None:
        self.step, self.work, self.least = step, work, np.log1p(SLOWER * (CPU_TIMES if step.on_cpu else 1))
        graph, pieces = step.graph, step.graph.pieces
        self.peers, place, layer_kind = graph.layout.pp_stage, graph.layout.pipeline, None
        if step.record == "timing" and step.source.config and self.peers.max() > 0 and self._fits_a_node():
            layer_kind = self._layer_kinds()
            self.peers, place = np.zeros_like(self.peers), np.arange(len(place))
        self.run_same_layers = layer_kind is None
        self.place = np.zeros_like(place)
        self.place[graph.ranks] = GroupBy(place[graph.ranks], self._turn(place)).ids

        rows = np.flatnonzero(is_evidence)
        layer, pp_stage = pieces.layer[rows], graph.layout.pp_stage[pieces.rank[rows]]
        where = np.where(layer >= 0, -1 - layer_kind[layer], pp_stage) if layer_kind is not None else pp_stage
        # A schedule may leave weight gradients for later, and does so more often on some stages than on others.
        is_delayed = (pieces.phase[rows] == WEIGHTS) & (step.record == "timing")
        phase = np.where(is_delayed, np.int8(BACKWARD), pieces.phase[rows])
        operations = GroupBy(where, layer * (layer_kind is None), pieces.stage[rows], pieces.name[rows], phase)
        has_peers = (operations.min(pieces.rank[rows]) < operations.max(pieces.rank[rows]))[operations.ids]
        self.rows, self.operation, self.is_run = rows[has_peers], operations.ids[has_peers], ~is_delayed[has_peers]

    def devices(self) -> Devices:
        step, pieces, ranks = self.step, self.step.graph.pieces, self.step.graph.ranks
        paces = fit_paces(self._samples(), self.least)
        pace = np.zeros((len(self.peers), len(step.times.step)))
        pace[ranks] = paces.pace[self.peers[ranks], self.place[ranks]]
        if not pace.any():
            return Devices(were_compared=True, run_same_layers=self.run_same_layers)
        excess, breadth = self._excess(pace)
        # Attention's time follows the square of a sequence's length at most.
        by_tokens = pace.any(axis=1) & (pace.max(axis=1) < 2 * self._more_tokens(pace))
        is_doubtful, doubt = self._doubts(paces, pace, breadth, by_tokens)
        slow = [
            SlowRank(
                rank, float(np.exp(pace[rank].max())), step.times.step[pace[rank] > 0].tolist() if step.steps else []
            )
            for rank in np.flatnonzero(pace.any(axis=1) & ~is_doubtful).tolist()
        ]
        in_doubt = is_doubtful[pieces.rank[excess.pieces]]
        sure, doubtful = excess.only(~in_doubt), excess.only(in_doubt)
        return Devices(slow, sure, doubtful, doubt, bool(by_tokens.any()), True, self.run_same_layers)

    def _samples(self) -> Samples:
        step, pieces, rows = self.step, self.step.graph.pieces, self.rows
        microbatch = np.where(pieces.phase[rows] == COUNTING, -1, pieces.microbatch[rows])
        if (microbatch < 0).all():  # Quarters of each kernel's runs then stand in.
            runs = GroupBy(pieces.step[rows], pieces.rank[rows], self.operation)
            is_optimizer = np.array([stage == "optimizer" for stage in (*step.graph.stages, None)])[pieces.stage[rows]]
            microbatch = np.where(is_optimizer, -1, 4 * runs.row_number() // runs.count[runs.ids])
            microbatch = np.maximum(microbatch, 0) if is_optimizer.all() else microbatch
        turn = self._step_index(rows)
        samples = GroupBy(turn, pieces.rank[rows], microbatch)
        actual, usual = samples.sum(self.work[rows]), samples.sum(self._usual(np.ones(len(rows), bool)))
        turn, rank, microbatch = turn[samples.first], pieces.rank[rows[samples.first]], microbatch[samples.first]
        # A sample with little of its rank's work would be all noise.
        is_large = (microbatch < 0) | (usual > np.median(usual[microbatch >= 0]) / 5) | (self.peers[rank] > 0)
        kept = (actual > 0) & (usual > 0) & is_large
        part = GroupBy(np.append(microbatch, -1)).ids[:-1]
        logs = np.full((self.peers.max() + 1, self.place.max() + 1, len(step.times.step), part.max() + 2), np.nan)
        logs[self.peers[rank[kept]], self.place[rank[kept]], turn[kept], part[kept]] = np.log(
            actual[kept] / usual[kept]
        )
        return Samples(logs[..., 1:], logs[..., 0])

    def _usual(self, is_sound: np.ndarray) -> np.ndarray:
        """For each row, its operation's mean time among the sound rows. A delayed part is counted with its pass."""
        total = np.bincount(self.operation, self.work[self.rows] * is_sound)
        runs = np.bincount(self.operation, self.is_run * is_sound)
        return (total / np.maximum(runs, 1))[self.operation] * self.is_run

    def _excess(self, pace: np.ndarray) -> tuple[Share, np.ndarray]:
        """What the slow steps lose, and for each rank the share of their time that lies in slower operations."""
        graph, pieces = self.step.graph, self.step.graph.pieces
        slowness = np.exp(pace[pieces.rank, self._step_index(slice(None))])
        saved = np.where(pieces.computes, 1 - 1 / slowness, 0)

        # The loss lies in the operations that run longer than the rank's batches explain.
        is_slow = slowness[self.rows] > 1
        rows, usual = self.rows[is_slow], self._usual(~is_slow)[is_slow]
        operations, ranks = GroupBy(pieces.rank[rows], self.operation[is_slow]), GroupBy(pieces.rank[rows])
        ratio = (operations.sum(self.work[rows]) / np.maximum(operations.sum(usual), 1))[operations.ids]
        size = ranks.sum(self.work[rows] / slowness[rows]) / np.maximum(ranks.sum(usual), 1)
        is_comparable = (operations.sum(usual)[operations.ids] > 0) & (ratio > 0)
        saved[rows[is_comparable]] = 1 - size[ranks.ids[is_comparable]] / ratio[is_comparable]
        breadth = np.zeros(len(pace))
        in_slower = ranks.sum(self.work[rows] * (saved[rows] > self.least / 2))
        breadth[pieces.rank[rows[ranks.first]]] = in_slower / np.maximum(ranks.sum(self.work[rows]), 1)

        # Those who wait for it inside a stage gain as much.
        members = np.flatnonzero(pieces.computes & (graph.wiring.group >= 0))
        groups = GroupBy(graph.wiring.group[members])
        saved[members] = groups.max(saved[members])[groups.ids]
        rows = np.flatnonzero(saved)
        return Share(rows, self.work[rows] * saved[rows]), breadth

    def _doubts(
        self, paces: Paces, pace: np.ndarray, breadth: np.ndarray, by_tokens: np.ndarray
    ) -> tuple[np.ndarray, str]:
        """The ranks whose longer times have another explanation, and the first such in words."""
        step, config, ranks = self.step, self.step.source.config, self.step.graph.ranks
        is_slow, at = pace.any(axis=1), (self.peers, self.place)
        is_confirmed, is_rivalled = paces.is_confirmed[at], paces.is_rivalled[at]
        data_may_differ = self.peers.max() == 0 and (config is None or config.data.mask_documents)
        is_one_pass = len(step.times.step) == 1 and step.graph.pieces.microbatch.max() <= 0
        is_against_one = 1 < is_slow.sum() == len(ranks) - 1
        doubts = {
            "they had more tokens. Give each rank as many": by_tokens,
            f"ranks {spans_text(ranks[(is_rivalled & ~is_slow)[ranks]].tolist(), most=4)} of another stage may be the "
            "slow ones instead, with shorter batches. More steps would tell": is_rivalled,
            "their data may be longer, since nothing shows work that no batch changes to be slower. Give the same "
            "batches to other ranks to tell": data_may_differ
            & ((paces.is_contradicted[at] & (paces.batches_vary or is_one_pass)) | (is_against_one & ~is_confirmed)),
            "only some of their kernels are slower, as they are with more work. Compare those kernels' shapes": (
                (breadth < 0.5) & ~is_confirmed & (step.record == "capture")
            ),
        }
        is_doubtful = is_slow & np.any(list(doubts.values()), axis=0)
        reason = next((reason for reason, applies in doubts.items() if (applies & is_slow).any()), None)
        listed = (
            f"{counted(int(is_doubtful.sum()), 'rank')} ({spans_text(np.flatnonzero(is_doubtful).tolist(), most=4)})"
        )
        return is_doubtful, f"The work of {listed} takes longer than their peers', but {reason}." if reason else ""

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
            ranks = GroupBy(rows.rank[is_slow])
            tokens = ranks.mean(rows.tokens[is_slow])
            more[rows.rank[is_slow][ranks.first]] = np.log(tokens / rows.tokens[~is_slow].mean())
        return more

    def _step_index(self, rows: np.ndarray | slice) -> np.ndarray:
        steps = self.step.times.step
        return np.minimum(np.searchsorted(steps, self.step.graph.pieces.step[rows]), len(steps) - 1)

    def _turn(self, place: np.ndarray) -> np.ndarray:
        """Tells apart the ranks of a stage that the record puts in one pipeline."""
        ranks = self.step.graph.ranks
        return GroupBy(self.peers[ranks], place[ranks]).row_number()

    def _fits_a_node(self) -> bool:
        """Whether a stage is so small that all of it may be slow."""
        return bool(np.bincount(self.peers[self.step.graph.ranks]).max() <= (1 if self.step.on_cpu else 8))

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
