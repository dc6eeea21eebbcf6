"""Number a rank's layers where no label gives the model's own numbers: by the order in which its kernels repeat."""

import re

import numpy as np

from moescope.analysis.sources.columns import named, split_by
from moescope.analysis.sources.derived.range_labels import LabelledRanges
from moescope.analysis.sources.grouping import GroupBy, order_by

_WITHIN_CHUNK = re.compile(r"layer_\d+[fb](-layer_\d+b)?$")


def by_repeats(names: np.ndarray, durations: np.ndarray, is_norm: np.ndarray) -> np.ndarray:
    """For one pass's kernels in order of launch, which repeat of a layer each is in, or -1. It needs no kernel's class.

    There are as many layers as the largest count of which most kernels' counts are multiples. A layer has a norm.
    """
    kernels, layers = GroupBy(names), np.full(len(names), -1)
    counts = np.unique(kernels.count[(kernels.count > 1) & (kernels.count <= is_norm.sum())])
    multiples = kernels.count / counts[:, None]
    is_multiple = (np.abs(multiples - np.rint(multiples)) < 0.1) & (multiples > 0.5)
    covered = is_multiple @ kernels.sum(durations) / max(durations.sum(), 1)
    if covered.max(initial=0) < 0.5:
        return layers
    count = counts[covered > 0.9 * covered.max()].max()
    once_a_layer = np.flatnonzero(kernels.count[kernels.ids] == count)
    starts = np.flatnonzero(names == names[once_a_layer[0]])
    # A layer begins with its norm, which may be a kernel that runs twice in it.
    starts -= is_norm[np.maximum(starts - 1, 0)] & (starts > 0)
    inside = np.arange(starts[0], once_a_layer[-1] + 1)
    layers[inside] = np.searchsorted(starts, inside, side="right") - 1
    return layers


def number_virtual_stages(ranges: LabelledRanges, positions: list[tuple[int, int | None]]) -> None:
    """Megatron's ranges count layers within a model chunk. Its interleaved schedule tells which chunk a pass is of.

    `positions` has each process's pipeline stage, and the number of stages.
    """
    in_chunk = np.flatnonzero(named(ranges.table, "name", _WITHIN_CHUNK.match))
    is_backward = named(ranges.table, "name", lambda name: name.endswith("b"))
    for rows in split_by(in_chunk[order_by(ranges.times[in_chunk])], ranges.process):
        stage, stages = positions[ranges.process[rows[0]]]
        if stages and stages > 1:
            _number_chunks(ranges, rows, is_backward[rows], stage, stages)


def _number_chunks(ranges: LabelledRanges, rows: np.ndarray, is_backward: np.ndarray, stage: int, stages: int) -> None:
    """A rank takes its chunks in turn, for as many microbatches as there are stages.

    Their number follows from how many passes it warms up with. Where that does not fit, the layers are withdrawn,
    since they would pool the chunks'.
    """
    first, second = ranges.values("layer"), ranges.values("backward_layer")
    forward = np.where(is_backward & (second[rows] < 0), -1, first[rows])
    backward = np.where(is_backward & (second[rows] < 0), first[rows], second[rows])

    warm_up = np.count_nonzero(forward[: is_backward.argmax()] == 0)
    later_chunks, misfit = divmod(warm_up - 2 * (stages - 1 - stage) - 1, stages)
    chunks, per_chunk = later_chunks + 1, int(max(forward.max(), backward.max())) + 1
    forward_pass, backward_pass = np.cumsum(forward == 0) - 1, np.cumsum(np.append(0, backward[:-1] == 0))
    fits = misfit == 0 and chunks > 0 and forward[0] == 0 and (forward == 0).sum() % (stages * chunks) == 0

    def in_the_model(layer: np.ndarray, chunk: np.ndarray) -> np.ndarray:
        return np.where((layer >= 0) & fits, (chunk % max(chunks, 1) * stages + stage) * per_chunk + layer, -1)

    forward = in_the_model(forward, forward_pass // stages)
    backward = in_the_model(backward, -1 - backward_pass // stages)
    second[rows] = np.where(second[rows] >= 0, backward, -1)
    first[rows] = np.where(forward >= 0, forward, backward)
