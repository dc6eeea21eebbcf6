"""Find work that two captures without step markers both repeat, so that equal amounts of it can be compared.

A repeat runs from one launch of a chosen kernel to the next. Only those that hold the usual kernels count.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import codes, numbers, split_by

FEWEST_REPEATS = 3
MIN_COVERAGE = 0.5  # The share of a capture's time that its repeats must cover.
MIN_ALIKE = 0.8  # The share of the common kernels' time that must run equally often per repeat in both captures.
_CANDIDATES = 64


@dataclass(frozen=True, slots=True)
class Repeats:
    marker: str
    numbers: np.ndarray  # For each kernel, which of its rank's repeats it is in, or −1.
    durations_ns: np.ndarray  # [ranks, repeats]
    covered: float


def find(a: pa.Table, b: pa.Table) -> tuple[Repeats, Repeats] | None:
    """Each table has `rank`, `name`, `start_ns` and `ns`, in order of rank and launch."""
    first_ranks = [kernels.filter(numbers(kernels, "rank") == numbers(kernels, "rank")[0]) for kernels in (a, b)]
    times = [_time_by_name(kernels) for kernels in first_ranks]
    shared = sorted(times[0].keys() & times[1].keys(), key=lambda name: (-times[0][name], name))
    found = []
    for marker in shared[:_CANDIDATES]:
        in_a, in_b = (_repeats(kernels, marker) for kernels in first_ranks)
        if in_a and in_b and min(in_a.covered, in_b.covered) >= MIN_COVERAGE:
            counts = [_calls_per_repeat(*side) for side in zip(first_ranks, (in_a, in_b), strict=True)]
            equal = sum(times[0][name] for name in shared if counts[0].get(name) == counts[1].get(name))
            if equal >= MIN_ALIKE * sum(times[0][name] for name in shared):
                found.append((round(min(in_a.covered, in_b.covered), 1), times[0][marker], marker))
    if not found:
        return None
    in_a, in_b = (_repeats(kernels, max(found)[-1]) for kernels in (a, b))
    assert in_a and in_b  # The first rank has them.
    return in_a, in_b


def _repeats(kernels: pa.Table, marker: str) -> Repeats | None:
    names = kernels["name"].combine_chunks()
    name_of_row, starts = codes(names), numbers(kernels, "start_ns")
    is_marker = name_of_row == names.dictionary.index(marker).as_py()
    # Sums of random numbers are equal only where the same kernels ran equally often.
    weights = np.random.default_rng(0).integers(0, 2**40, len(names.dictionary))
    sums = np.append(0, np.cumsum(weights[name_of_row]))
    bounds, spans = [], []
    for rows in split_by(np.arange(len(kernels)), numbers(kernels, "rank")):
        marks = rows[is_marker[rows]]
        contents, counts = np.unique(np.diff(sums[marks]), return_counts=True)
        if counts.max(initial=0) >= FEWEST_REPEATS:
            usual = np.diff(sums[marks]) == contents[counts.argmax()]
            bounds.append(np.array([marks[:-1][usual], marks[1:][usual]]))
            spans.append(np.ptp(starts[rows]))
    if not bounds:
        return None
    count = min(of_rank.shape[1] for of_rank in bounds)
    begins, ends = np.stack([of_rank[:, :count] for of_rank in bounds], axis=1)
    steps = np.zeros(len(kernels) + 1, np.int64)
    np.add.at(steps, begins, np.broadcast_to(np.arange(1, count + 1), begins.shape))
    np.subtract.at(steps, ends, np.broadcast_to(np.arange(1, count + 1), ends.shape))
    durations = starts[ends] - starts[begins]
    return Repeats(marker, np.cumsum(steps)[:-1] - 1, durations, durations.sum() / max(sum(spans), 1))


def _time_by_name(kernels: pa.Table) -> dict[str, float]:
    return sums_by_name(kernels, numbers(kernels, "ns"))


def _calls_per_repeat(kernels: pa.Table, repeats: Repeats) -> dict[str, float]:
    return sums_by_name(kernels, repeats.numbers == 0)


def sums_by_name(kernels: pa.Table, values: np.ndarray) -> dict[str, float]:
    names = kernels["name"].combine_chunks()
    sums = np.bincount(codes(names), values, len(names.dictionary))
    return {name: total for name, total in zip(names.dictionary.to_pylist(), sums.tolist(), strict=True) if total}
