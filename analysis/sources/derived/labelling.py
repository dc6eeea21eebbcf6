"""Label a timestamp from all that a trace states: the user's ranges, then a library's, then autograd's and FSDP's.

A later source only fills in what the earlier ones leave open.
"""

import re

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import map_names, numbers, take
from moescope.analysis.sources.derived.intervals import RangeStacks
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

_BACKWARD_NODE = re.compile(r"autograd::engine::evaluate_function: |\w+Backward\d*$")
# FSDP2 opens short ranges at the edges of a layer. Those of a layer's submodules are no edges of it.
_FSDP_EDGE = re.compile(
    r"FSDP::(pre|post)_(forward|backward)\w* \((?:\w+\.)*(?:layers|blocks|h)\.(\d{1,9})(?:\._\w+)*\)", re.ASCII
)


def label_carriers(ranges: pa.Table, vocabulary: NameRules) -> pa.Table:
    """Those of the operators and library ranges that `Labeller` needs."""
    ranges = ranges.select(["thread", "name", "start_ns", "end_ns", "sequence", "bytes"])
    names = ranges["name"].combine_chunks().dictionary.to_pylist()
    meanings = zip(names, vocabulary.meanings(names), strict=True)
    labelling_names = {
        name for name, meaning in meanings if meaning.stage or meaning.phase or name.startswith("FSDP::")
    }
    named = map_names(
        ranges, "name", lambda name: name in labelling_names or bool(_BACKWARD_NODE.match(name)), missing=0
    )
    return ranges.filter((named > 0) | (numbers(ranges, "sequence") >= 0))


class Labeller:
    def __init__(self, user_ranges: UserRanges, inner: pa.Table, vocabulary: NameRules) -> None:
        """`inner` are the ranges that `label_carriers` chooses."""
        self.user_ranges = user_ranges
        self._inner = stated = LabelledRanges(inner, vocabulary, user_ranges.stages)
        self._sequences = np.where(numbers(inner, "bytes") < 0, numbers(inner, "sequence"), -1)
        self._is_node = stated.where_name(_BACKWARD_NODE.match)
        nodes = np.flatnonzero(self._is_node)
        self._outermost = self._stacks(nodes[self._stacks(nodes).parents() < 0])

    def at(self, threads: np.ndarray, times: np.ndarray) -> Labels:
        outermost_node = self._outermost.innermost(threads, times)
        labels = self.user_ranges.at(threads, times, (outermost_node >= 0) | self._on_backward_thread(threads))
        if len(self._inner.starts):
            self._fill_from_libraries(labels, threads, times, outermost_node >= 0)
            self._fill_from_forward(labels, threads, times, outermost_node)
            self._fill_from_fsdp(labels, threads, times)
        return labels

    def _stacks(self, rows: np.ndarray) -> RangeStacks:
        return RangeStacks(self._inner.threads[rows], self._inner.starts[rows], self._inner.ends[rows])

    def _on_backward_thread(self, threads: np.ndarray) -> np.ndarray:
        """Automodel's backward has the names of its forward. Without operators, only the thread tells them apart."""
        stated, main = self.user_ranges.stated, self.user_ranges.main_thread
        labelling = np.unique(stated.threads[stated.stating("stage")])
        if self._is_node.any() or main not in labelling or len(labelling) == 1:
            return np.zeros(len(threads), bool)
        return np.isin(threads, labelling[labelling != main])

    def _fill_from_libraries(self, labels: Labels, threads: np.ndarray, times: np.ndarray, in_node: np.ndarray) -> None:
        inner = self._inner
        phases = inner.at("phase", threads, times)
        unstated = labels.phase < 0
        if not self.user_ranges.complete:  # A backward node may be computing weight gradients.
            unstated |= in_node & (labels.phase == BACKWARD) & (phases > BACKWARD)
        labels.phase[unstated] = phases[unstated]
        labels.layer[:] = np.where(labels.layer < 0, inner.at("layer", threads, times), labels.layer)
        if not len(inner.stating("stage")):
            return
        call = inner.innermost("stage", threads, times)
        stages = take(inner.values("stage"), call)
        swapped = (take(inner.per_range("swaps"), call, 0) > 0) & (labels.phase >= BACKWARD)
        stages[swapped] = DISPATCH + COMBINE - stages[swapped]
        unstated = (stages >= 0) & ((labels.stage < 0) | (labels.stage == WHOLE_BLOCK))
        labels.stage[unstated] = stages[unstated]

    def _fill_from_forward(
        self, labels: Labels, threads: np.ndarray, times: np.ndarray, outermost_node: np.ndarray
    ) -> None:
        """Give a backward node the labels of the forward operator that has its sequence number."""
        fields = [field for field in ("stage", "layer", "microbatch") if len(self.user_ranges.stated.stating(field))]
        unstated = np.zeros(len(times), bool)
        for field in fields:
            unstated |= getattr(labels, field) < 0
        rows = np.flatnonzero(unstated & (outermost_node >= 0))
        if not len(rows):
            return
        inner, numbered = self._inner, self._sequences >= 0
        nodes, operators = np.flatnonzero(numbered & self._is_node), np.flatnonzero(numbered & ~self._is_node)
        wanted = take(self._sequences[nodes], self._stacks(nodes).innermost(threads[rows], times[rows]))
        # Each thread counts for itself, so a forward that is recomputed inside a node serves only that node.
        recomputed_in = self._outermost.innermost(inner.threads[operators], inner.starts[operators])
        keys = (recomputed_in + 1) << 40 | self._sequences[operators]
        order = np.lexsort((inner.starts[operators], keys))  # Of operators with one number, the last made the node.
        forward = np.full(len(rows), -1)
        for key in (wanted, (outermost_node[rows] + 1) << 40 | wanted):
            place = take(order, np.searchsorted(keys[order], key, side="right") - 1)
            forward = np.where((wanted >= 0) & (take(keys, place) == key), take(operators, place), forward)
        rows, forward = rows[forward >= 0], forward[forward >= 0]
        forward_labels = self.user_ranges.at(inner.threads[forward], inner.starts[forward], np.zeros(len(rows), bool))
        labels.phase[rows] = np.where(
            (labels.phase[rows] < 0) & (forward_labels.stage >= 0), BACKWARD, labels.phase[rows]
        )
        for field in fields:
            known = getattr(labels, field)
            known[rows] = np.where(known[rows] < 0, getattr(forward_labels, field), known[rows])

    def _fill_from_fsdp(self, labels: Labels, threads: np.ndarray, times: np.ndarray) -> None:
        """What is launched between the range before a layer and the range after it is that layer's."""
        inner = self._inner
        edges = {name: match for name in inner.names if (match := _FSDP_EDGE.match(name))}
        if not edges or self.user_ranges.complete:
            return
        rows = np.flatnonzero(inner.where_name(edges.get))
        rows = rows[np.argsort(inner.starts[rows], kind="stable")]
        layers = inner.per_name(lambda name: int(edges[name][3]) if name in edges else -1)[rows]
        opens = inner.where_name(lambda name: name.startswith("FSDP::pre_"))[rows]
        backward = inner.where_name(lambda name: "_backward" in name.partition(" ")[0])[rows]
        opened = np.maximum.accumulate(np.where(opens, np.arange(len(rows)), -1))
        counting = opens | (take(layers, opened) == layers)  # A layer may be closed after the next has opened.
        current = np.where(opens, layers, -1)[counting]
        edge = np.searchsorted(inner.starts[rows[counting]], times, side="right") - 1
        inside = (take(current, edge) >= 0) & (threads >= 0)
        labels.layer[:] = np.where(inside & (labels.layer < 0), take(current, edge), labels.layer)
        labels.phase[inside & (labels.phase < 0) & (take(backward[counting], edge) > 0)] = BACKWARD
