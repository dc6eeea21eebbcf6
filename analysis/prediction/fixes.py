"""What removing each cause would take out of a step graph's durations.

The causes are peeled off the recorded times one after another: named stalls, then what tokens explain, then slow ranks,
and so on. So each nanosecond belongs to one cause at most, and any of them can be removed in any order.
"""

from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from weakref import WeakValueDictionary

import numpy as np

from moescope.analysis.prediction import loads
from moescope.analysis.prediction.expert_fit import ExpertFit, counted_steps, fit_experts
from moescope.analysis.prediction.uneven import uneven_batches, uneven_experts, uneven_stages
from moescope.analysis.sources.source import Source
from moescope.analysis.step.arrays import group_ids, group_mean, group_quantile
from moescope.analysis.step.graph import Durations, Share, StepGraph
from moescope.analysis.step.peers import Comparison, LayerClass
from moescope.analysis.step.pieces import Role
from moescope.planning.config import Config
from moescope.planning.counts import attention_work
from moescope.planning.errors import CannotAnswer

BUBBLE = "pipeline_bubble"
GPU_CAUSES = ("launch_bound", "host_sync", "copy_bound", "small_gemms", "memory_pressure")
# A kernel spends some microseconds starting and draining whatever its size. Under this, they are a large part of it.
SMALL_GEMM_US = 20
# Between processes on a CPU an exchange takes the cores that compute: threads are woken and bytes are copied. That is
# no fault of a link, so each is allowed about twice what it takes in healthy runs. Parameters are the larger messages.
CPU_TOKENS_MS, CPU_PARAMETERS_MS = 2.0, 10.0
_STALLS = {"gc": "gc_pause", "data": "input_stall", "allocator": "memory_pressure", "sync": "host_sync"}
NOTHING = Share(np.arange(0), np.zeros(0))


class Fixes:
    """`shares` has each cause that this graph can show. Imbalance in `collapsed` layers is the collapse's."""

    def __init__(self, source: Source, graph: StepGraph, collapsed: Collection[int] = ()) -> None:
        self.graph = graph
        self.shares = {_STALLS[name]: share for name, share in graph.stalls.items()}
        self._replayed_ms: dict[frozenset[str], float] = {}
        self._bubble_ms: dict[frozenset[str], float] = {}
        self._chains: dict[frozenset[str], np.ndarray] = {}
        with ThreadPoolExecutor(1) as pool:  # Preparing the replay takes about as long as the rest.
            fidelity = pool.submit(lambda: graph.fidelity)
            self._peel(source, collapsed)
            self._replayed_ms[frozenset()] = fidelity.result().replayed_ms

    def _peel(self, source: Source, collapsed: Collection[int]) -> None:
        graph, pieces, config = self.graph, self.graph.pieces, source.config
        self._left = graph.durations.without(*graph.stalls.values())
        if (pieces.role == Role.DATA).any():
            self._take_all("input_stall", pieces.role == Role.DATA)

        self.fit = _fit(source, graph, self._left.work)
        uncounted = (pieces.role == Role.EXPERTS) & (graph.layout.ep_group >= 0)[pieces.rank]
        if self.fit and uncounted.any():
            self._take("expert_imbalance", self.fit.surplus)
            uncounted[self.fit.pieces] = False
        self.alike = _layer_class(config) if config and graph.record == "timing" else None
        comparison = Comparison(graph, self._left, uncounted | (graph.wiring.group >= 0), self.alike)
        self.slow_ranks = comparison.slow_ranks()
        if comparison.possible or self.slow_ranks:
            self._take("slow_rank", joined(slow.excess for slow in self.slow_ranks))
        del comparison
        if share := uneven_experts(graph, self._left.work, uncounted):
            counted = self.shares.get("expert_imbalance", NOTHING)
            self._take("expert_imbalance", share)
            self.shares["expert_imbalance"] = Share(
                np.append(counted.pieces, share.pieces), np.append(counted.work, share.work)
            )
        if collapsed and (share := self.shares.get("expert_imbalance")):
            inside = np.isin(pieces.layer[share.pieces], list(collapsed))
            self.shares |= {"router_collapse": share.only(inside), "expert_imbalance": share.only(~inside)}

        # Our trainer's sequences are all equally long, and so is their work unless documents are masked.
        equal_batches = config is not None and not config.data.mask_documents
        self.batches = None if equal_batches else uneven_batches(graph, self._left.work)
        if self.batches or equal_batches:
            self._take("uneven_batches", self.batches.excess if self.batches else NOTHING)
        self.stages = uneven_stages(graph, self._left.work)
        if self.stages:
            self._take("uneven_stages", self.stages.excess)
        self._take_transfers()
        if graph.record == "capture":
            self._take_gpu_causes()
        del self._left

    def durations(self, removed: Iterable[str]) -> Durations:
        return self.graph.durations.without(*(self.shares[cause] for cause in sorted(removed)))

    def step_ms(self, removed: Collection[str]) -> float:
        """The replayed step without these causes."""
        changed = self._changing(removed)
        if changed not in self._replayed_ms:
            self._replayed_ms[changed] = self.graph.step_ms(self.durations(changed))
        if BUBBLE in removed and changed not in self._bubble_ms:
            self._bubble_ms[changed] = self.bubble_ms(self.durations(changed))
        return self._replayed_ms[changed] - (self._bubble_ms[changed] if BUBBLE in removed else 0)

    def longest_chain(self, removed: Collection[str]) -> np.ndarray:
        """The pieces on the critical path of the replay without these causes."""
        if not (changed := self._changing(removed)):
            return self.graph.critical_path[0]
        if changed not in self._chains:
            self._chains[changed] = self.graph.longest_chains(self.durations(changed))[0]
        return self._chains[changed]

    def _changing(self, causes: Collection[str]) -> frozenset[str]:
        return frozenset(cause for cause in causes if len(self.shares[cause].pieces))

    def bubble_ms(self, durations: Durations) -> float:
        """What filling and draining take: the gain if no rank waited for the pipeline, with all microbatches alike.

        Were they left as they are, the bubble would be charged for every late microbatch and every slow link.
        """
        gap, work = (group_mean(self._kinds, times)[self._kinds] for times in durations)
        work[self.graph.pieces.role == Role.PIPELINE] = 0
        smooth = Durations(gap, work)
        return self.graph.step_ms(smooth) - self.graph.step_ms(smooth, "pipeline")

    @cached_property
    def _kinds(self) -> np.ndarray:
        graph, pieces = self.graph, self.graph.pieces
        what = group_ids(pieces.name, pieces.role, pieces.layer, pieces.phase, graph.wiring.chained)
        return group_ids(graph.layout.pp_stage[pieces.rank], what).astype(np.intp)

    def _take(self, cause: str, share: Share) -> None:
        self.shares[cause] = share
        self._left.work[share.pieces] = np.maximum(self._left.work[share.pieces] - share.work, 0)

    def _take_all(self, cause: str, chosen: np.ndarray) -> None:
        rows = np.flatnonzero(chosen)
        self._take(cause, Share(rows, self._left.work[rows]))

    def _take_transfers(self) -> None:
        graph, pieces = self.graph, self.graph.pieces
        in_pipeline = pieces.role == Role.PIPELINE
        if in_pipeline.any():
            # Where the other end is not in the record, all that can be said is that the rank waited.
            self._take_all(BUBBLE, in_pipeline & (graph.wiring.group < 0) & (graph.record == "capture"))
        transfers = pieces.communicates & (pieces.role != Role.UNTRACED_WAIT)
        if graph.lacks_ranks or not transfers.any():
            return
        if not graph.on_cpu:
            self._take_all("exposed_comm", transfers)
            return
        # A slow link delays every message, and a busy machine only some.
        rows = np.flatnonzero(transfers)
        labels = (pieces.rank, pieces.layer, pieces.stage, pieces.phase, pieces.microbatch)
        kind, took = group_ids(*(label[rows] for label in labels)), self._left.work[rows]
        allowed = 1e6 * np.where(pieces.role[rows] == Role.COLLECTIVE, CPU_PARAMETERS_MS, CPU_TOKENS_MS)
        self._take("exposed_comm", Share(rows, np.clip(group_quantile(kind, took, 0.25)[kind] - allowed, 0, took)))

    def _take_gpu_causes(self) -> None:
        graph, pieces = self.graph, self.graph.pieces
        self._take_all("copy_bound", pieces.role == Role.COPY)
        is_gemm = np.zeros(len(pieces), bool)
        is_gemm[: len(graph.marks["is_gemm"])] = graph.marks["is_gemm"]
        self._take_all("small_gemms", is_gemm & (pieces.end - pieces.start < SMALL_GEMM_US * 1000))
        if (pieces.role == Role.LAUNCH).any():
            self._take_all("launch_bound", pieces.role == Role.LAUNCH)
            self.shares.setdefault("memory_pressure", NOTHING)
        if graph.began_in_start_up:  # The allocator is then still filling its cache.
            self.shares.pop("memory_pressure", None)


_in_use: WeakValueDictionary[tuple[StepGraph, frozenset[int]], Fixes] = WeakValueDictionary()


def shared_fixes(source: Source, graph: StepGraph, collapsed: Collection[int] = ()) -> Fixes:
    """A graph's causes are peeled off once, for as long as something holds the result."""
    key = graph, frozenset(collapsed)
    if (fixes := _in_use.get(key)) is None:
        fixes = _in_use[key] = Fixes(source, graph, collapsed)
    return fixes


def joined(shares: Iterable[Share]) -> Share:
    listed = [NOTHING, *shares]
    pieces, index = np.unique(np.concatenate([share.pieces for share in listed]), return_inverse=True)
    work = np.bincount(index, np.concatenate([share.work for share in listed]), len(pieces))
    if all(share.gap is None for share in listed):
        return Share(pieces, work)
    gaps = [0 * share.work if share.gap is None else share.gap for share in listed]
    return Share(pieces, work, np.bincount(index, np.concatenate(gaps), len(pieces)))


def _fit(source: Source, graph: StepGraph, work: np.ndarray) -> ExpertFit | None:
    if not (graph.steps and (graph.layout.ep_group >= 0).any() and source.run and source.definition("dispatch")):
        return None
    try:
        return fit_experts(graph, work, loads.served(source, counted_steps(source, graph)))
    except CannotAnswer:
        return None


def _layer_class(config: Config) -> LayerClass:
    def built(layer: int) -> object:
        if layer >= config.model.num_layers:
            return layer
        flops = attention_work(config.model, layer, 1, config.train.seq_len).flops
        return config.model.is_moe(layer), flops, config.recompute(layer)

    return built
