"""Decide from their timing which kernels communicate, where their names leave it open.

The members of a collective end together, whenever each began. A local kernel that begins late ends late.
"""

from itertools import pairwise

import numpy as np

from moescope.analysis.sources.columns import map_names, numbers, split_by, take
from moescope.analysis.sources.derived import classes
from moescope.analysis.sources.derived.clocks import SLACK_NS
from moescope.analysis.sources.derived.intervals import nearest
from moescope.analysis.sources.derived.ranks import RankSource, first_of_each_rank
from moescope.analysis.sources.readers.parts import read_parts
from moescope.analysis.sources.readers.trace import Trace

FEWEST_INSTANCES = 4
END_TIGHTNESS = 4  # Across ranks, a collective's ends lie this many times closer together than its starts.
NOTICEABLE_NS = 2_000  # Smaller differences are the profiler's own noise.
_SAMPLED_RANKS, _SAMPLED_RUNS, _SAMPLED_KERNELS = 48, 4, 20_000

Times = np.ndarray  # Three rows: when the device's previous kernel ended, when this one started, and when it ended.


def classify(traces: list[Trace], members: list[RankSource]) -> dict[str, bool]:
    """Whether each kernel communicates, for those where that is not what the name suggests."""
    surveys = [trace.survey("kernels") for trace in traces]
    ambiguous = sorted({name for survey in surveys for name in survey.ambiguous_ns})
    recorded = {name for survey in surveys for name in survey.recorded}
    suggested = {name: classes.kernel_class(name) == classes.COMMUNICATION for name in ambiguous}
    members = first_of_each_rank(members)
    if len(members) < 2:
        is_whole_job = len(members) == 1 and members[0].world_size == 1
        found = {name: name in recorded or (suggested[name] and not is_whole_job) for name in ambiguous}
    else:
        sampled = _sample(traces, members, ambiguous) if ambiguous else []
        times = {name: [of_rank.get(code) for of_rank in sampled] for code, name in enumerate(ambiguous)}
        found = {name: name in recorded or _communicates(name, suggested[name], times[name]) for name in ambiguous}
        # Ranks that arrive together leave little evidence. Less is asked of a kernel from a library that communicates.
        libraries = {_library(name) for name in ambiguous if found[name]} - {""}
        for name in ambiguous:
            if not found[name] and _library(name) in libraries:
                found[name] = _communicates(name, suggested[name], times[name], related=True)
    return {name: communicates for name, communicates in found.items() if communicates != suggested[name]}


def _sample(traces: list[Trace], members: list[RankSource], names: list[str]) -> list[dict[int, Times]]:
    """The times of each name's first kernels on some runs of neighbouring ranks, which are likely to share groups."""
    if len(members) > _SAMPLED_RANKS:
        length = _SAMPLED_RANKS // _SAMPLED_RUNS
        firsts = np.linspace(0, len(members) - length, _SAMPLED_RUNS).astype(int)
        members = [member for first in firsts for member in members[first : first + length]]
    places = {name: code for code, name in enumerate(names)}
    return [_by_name(*_first_kernels(traces[member.file], member, places)) for member in members]


def _first_kernels(trace: Trace, member: RankSource, places: dict[str, int]) -> np.ndarray:
    """Three rows: each kernel's place among the names, its start and its end."""
    found, base_ns = np.empty((3, 0), np.int64), trace.about["base_ns"]
    for part in trace.parts("kernels", member.process):
        batch = read_parts([trace.path(part)], "kernels", ["device", "name", "start_ns", "end_ns"])
        codes = map_names(batch, "name", lambda name: places.get(name, -1))
        rows = np.array([codes, numbers(batch, "start_ns") + base_ns, numbers(batch, "end_ns") + base_ns])
        found = np.concatenate((found, rows[:, numbers(batch, "device") == member.device]), axis=1)
        if found.shape[1] >= _SAMPLED_KERNELS:
            break
    return found[:, :_SAMPLED_KERNELS]


def _by_name(codes: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> dict[int, Times]:
    rows = np.argsort(ends, kind="stable")
    previous = np.searchsorted(ends[rows], starts, side="right") - 1
    times = np.array([np.where(previous >= 0, take(ends[rows], previous), starts), starts, ends])
    return {int(codes[same[0]]): times[:, same] for same in split_by(rows[codes[rows] >= 0], codes)}


def _library(name: str) -> str:
    """A function's namespace, if it has one. A first word such as `fused` or `moe` names no library."""
    return classes.function_name(name).rpartition("::")[0]


def _communicates(name: str, suggested: bool, ranks: list[Times | None], related: bool = False) -> bool:
    rank_times = [times for times in ranks if times is not None and times.shape[1] >= FEWEST_INSTANCES]
    if len(rank_times) < 2:
        return suggested
    # How far apart two ranks' kernels were ready, started and ended. Each is [pairs of ranks, ways to read the clocks].
    ready, starts, ends = np.array([_spreads(*pair) for pair in pairwise(rank_times)], float).transpose(2, 0, 1)
    durations = np.concatenate([times[2] - times[1] for times in rank_times])
    unknown = classes.kernel_class(name) == classes.UNCLASSIFIED
    hinted = suggested or classes.hints_at_communication(name) or (related and unknown)
    # An unknown kernel may also be held back before it starts. A known one that is, waits for something untraced.
    arrivals = np.maximum(ready, starts) if hinted or unknown or related else starts
    absorbs_skew = (arrivals > END_TIGHTNESS * ends + NOTICEABLE_NS).any(axis=1)
    if suggested:  # A collective sometimes waits, so one that never does and never ends together is none.
        return bool((ends <= SLACK_NS).any() or absorbs_skew.any() or durations.max() > 1.25 * durations.min())
    together = absorbs_skew | (ends[:, 0] <= min(SLACK_NS, float(np.median(durations)) / 10))
    # Neighbours at the border of two groups are no peers, so not all pairs have to agree. One in many may be chance.
    return bool(3 * together.sum() >= len(together) and (hinted or 8 * absorbs_skew.sum() >= len(absorbs_skew)))


def _spreads(first_rank: Times, second_rank: Times) -> tuple[np.ndarray, np.ndarray]:
    """The typical distance of the two ranks' times: on the stated clocks, and with any steady difference taken out."""
    if first_rank.shape[1] != second_rank.shape[1]:
        first_rank, second_rank = sorted((first_rank, second_rank), key=lambda times: times.shape[1])
        second_rank = second_rank[:, nearest(second_rank[2], first_rank[2])]
    differences = first_rank - second_rank
    count = differences.shape[1]
    centred = differences - np.sort(differences)[:, [count // 2]]
    stated, unsteady = (np.sort(np.abs(values))[:, 3 * count // 4] for values in (differences, centred))
    return stated, unsteady if count >= 4 * FEWEST_INSTANCES else stated  # A few steady differences may be chance.
