"""Label a point in time from all that a trace states: the user's ranges, then a library's, then autograd's and FSDP's.

A later source only fills in what the earlier ones leave open.
"""

import re

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import map_names, named, numbers, take, without_unused_names
from moescope.analysis.sources.derived.range_labels import (
    BACKWARD,
    COMBINE,
    DISPATCH,
    WHOLE_BLOCK,
    LabelledRanges,
    Labels,
    UserRanges,
)
from moescope.analysis.sources.derived.vocabulary import NameRules
from moescope.analysis.sources.grouping import asof_join, join, order_by

_BACKWARD_NODE = re.compile(r"autograd::engine::evaluate_function: |\w+Backward\d*$")
# FSDP2 opens short ranges at the edges of a layer. Those of a layer's submodules are no edges of it.
_FSDP_EDGE = re.compile(
    r"FSDP::(pre|post)_(forward|backward)\w* \((?:\w+\.)*(?:layers|blocks|h)\.(\d{1,9})(?:\._\w+)*\)", re.ASCII
)


def label_carriers(ranges: pa.Table, is_inner: np.ndarray, vocabulary: NameRules) -> pa.Table:
    """Those of the operators and library ranges that `Labeller` needs."""
    names = ranges["name"].combine_chunks().dictionary.to_pylist()
    meanings = dict(zip(names, vocabulary.meanings(names), strict=True))

    def labels(name: str) -> object:
        return meanings[name].stage or meanings[name].phase or name.startswith("FSDP::") or _BACKWARD_NODE.match(name)

    is_carrier = is_inner & (named(ranges, "name", labels) | (numbers(ranges, "sequence") >= 0))
    ranges = ranges.select(["process", "thread", "name", "start_ns", "end_ns", "sequence", "bytes"])
    return without_unused_names(ranges.filter(is_carrier))


class Labeller:
    def __init__(self, user_ranges: UserRanges, inner: pa.Table, vocabulary: NameRules) -> None:
        """`inner` are the ranges that `label_carriers` chooses."""
        self._user_ranges, self._axis = user_ranges, user_ranges.axis
        self._inner = LabelledRanges(inner, self._axis, vocabulary, user_ranges.stages)
        self._sequences = np.where(numbers(inner, "bytes") < 0, numbers(inner, "sequence"), -1)
        self._is_node = named(inner, "name", _BACKWARD_NODE.match)
        is_nested = self._inner.stacks(self._is_node).parents() >= 0
        self._outermost = self._inner.stacks(self._is_node & ~is_nested)
        self._backward_threads = self._find_backward_threads()

    def at(self, points: np.ndarray) -> Labels:
        outermost_node = self._outermost.innermost(points)
        in_backward = (outermost_node >= 0) | np.isin(self._axis.thread(points), self._backward_threads)
        labels = self._user_ranges.at(points, in_backward)
        if len(self._inner.starts):
            is_complete = self._user_ranges.is_complete(self._axis.process(points))
            self._fill_from_libraries(labels, points, (outermost_node >= 0) & ~is_complete)
            self._fill_from_forward(labels, points, outermost_node)
            self._fill_from_fsdp(labels, points, is_complete)
        return labels

    def _find_backward_threads(self) -> np.ndarray:
        """Automodel's backward has the names of its forward. Without operators, only the thread tells them apart."""
        stated = self._user_ranges.stated
        threads = np.unique(self._axis.thread(stated.starts[stated.values("stage") >= 0]))
        main = self._user_ranges.main_threads[threads]
        has_nodes = np.isin(self._axis.processes[threads], self._inner.process[self._is_node])
        return threads[(threads != main) & np.isin(main, threads) & ~has_nodes]

    def _fill_from_libraries(self, labels: Labels, points: np.ndarray, in_node: np.ndarray) -> None:
        inner = self._inner
        phases = inner.at("phase", points)
        # A backward node may be computing weight gradients.
        unstated = (labels.phase < 0) | (in_node & (labels.phase == BACKWARD) & (phases > BACKWARD))
        labels.phase[unstated] = phases[unstated]
        labels.layer[:] = np.where(labels.layer < 0, inner.at("layer", points), labels.layer)
        call = inner.innermost("stage", points)
        stages = take(inner.values("stage"), call)
        swapped = (take(inner.values("swaps"), call) > 0) & (labels.phase >= BACKWARD)
        stages[swapped] = DISPATCH + COMBINE - stages[swapped]
        unstated = (stages >= 0) & ((labels.stage < 0) | (labels.stage == WHOLE_BLOCK))
        labels.stage[unstated] = stages[unstated]

    def _fill_from_forward(self, labels: Labels, points: np.ndarray, outermost_node: np.ndarray) -> None:
        """Give a backward node the labels of the forward operator that has its sequence number."""
        stated = self._user_ranges.stated
        fields = [field for field in ("stage", "layer", "microbatch") if (stated.values(field) >= 0).any()]
        unstated = np.any([getattr(labels, field) < 0 for field in fields], axis=0)
        rows = np.flatnonzero(unstated & (outermost_node >= 0))
        if not len(rows):
            return
        inner, numbered = self._inner, self._sequences >= 0
        wanted = take(self._sequences, inner.stacks(numbered & self._is_node).innermost(points[rows]))
        operators = np.flatnonzero(numbered & ~self._is_node)
        operators = operators[order_by(inner.times[operators])]  # Of operators with one number, the last made the node.
        # Each thread counts for itself, so a forward that is recomputed inside a node serves only that node.
        recomputed_in = self._outermost.innermost(inner.starts[operators])
        keys = [inner.process[operators], recomputed_in, self._sequences[operators]]
        process = self._axis.process(points[rows])
        recomputed = join(keys, [process, outermost_node[rows], wanted])
        original = join(keys, [process, np.full(len(rows), -1), wanted])
        forward = take(operators, np.where(recomputed >= 0, recomputed, original))

        rows, forward = rows[forward >= 0], forward[forward >= 0]
        forward_labels = self._user_ranges.at(inner.starts[forward], np.zeros(len(rows), bool))
        labels.phase[rows[(labels.phase[rows] < 0) & (forward_labels.stage >= 0)]] = BACKWARD
        for field in fields:
            known = getattr(labels, field)
            known[rows] = np.where(known[rows] < 0, getattr(forward_labels, field), known[rows])

    def _fill_from_fsdp(self, labels: Labels, points: np.ndarray, is_complete: np.ndarray) -> None:
        """What is launched between the range before a layer and the range after it is that layer's."""
        inner = self._inner
        layers = map_names(inner.table, "name", lambda name: int(edge[3]) if (edge := _FSDP_EDGE.match(name)) else -1)
        rows = np.flatnonzero(layers >= 0)
        if not len(rows):
            return
        rows = rows[order_by(inner.process[rows], inner.times[rows])]
        opens = named(inner.table, "name", lambda name: name.startswith("FSDP::pre_"))
        backward = named(inner.table, "name", lambda name: "_backward" in name.partition(" ")[0])
        opened = np.maximum.accumulate(np.where(opens[rows], np.arange(len(rows)), -1))
        rows = rows[take(layers[rows], opened) == layers[rows]]  # A layer may be closed after the next has opened.
        last = asof_join(inner.process[rows], inner.times[rows], self._axis.process(points), self._axis.time(points))
        edge = take(rows, last)
        inside = (edge >= 0) & opens[edge] & ~is_complete
        labels.layer[:] = np.where(inside & (labels.layer < 0), layers[edge], labels.layer)
        labels.phase[inside & (labels.phase < 0) & backward[edge]] = BACKWARD
