"""Replay a capture of any job, with some of its kernels or its host made faster.

Each activity is three moments: its launch, its start and its end. A moment follows the latest of those that it depends
on by as long as it did in the capture, unless that stretch is what was made faster.
"""

import numpy as np

from moescope.analysis.prediction.changes import Changes
from moescope.analysis.selection import Selection
from moescope.analysis.sources.columns import fetch, numbers, take
from moescope.analysis.sources.derived.chain import BACK_TO_BACK_NS
from moescope.analysis.sources.derived.intervals import NEVER
from moescope.analysis.sources.source import Source

Edges = tuple[np.ndarray, np.ndarray]  # From these moments to those.

_ACTIVITY = """
    SELECT a.rank, a.stream, a.step, a.start_ns + k.offset_ns AS start_ns, a.end_ns + k.offset_ns AS end_ns,
           least(launch_end_ns, CASE WHEN launch_end_ns IS NOT NULL THEN a.start_ns END) + k.offset_ns AS launched_ns,
           sync_end_ns + k.offset_ns AS synced_ns, match, speed
    FROM (SELECT *, ({speed})::DOUBLE AS speed FROM activity) a JOIN clocks k USING (file, rank)
         LEFT JOIN (SELECT DISTINCT ON (rank, stream, start_ns, end_ns) * FROM collectives WHERE members > 1)
         USING (rank, stream, start_ns, end_ns)
    ORDER BY a.rank, end_ns, start_ns"""


def replay_capture(source: Source, where: Selection, changes: Changes) -> tuple[float, float, float]:
    """The longest rank's span in milliseconds: as captured, as predicted, and with streams as free as they may be."""
    with source.open(["activity", "clocks", "collectives"], where) as db:
        activity = fetch(db, _ACTIVITY.format(speed=changes.activity_speed()))
    ranks, streams, match = (numbers(activity, column) for column in ("rank", "stream", "match"))
    starts, ends = numbers(activity, "start_ns"), numbers(activity, "end_ns")
    launched, synced = numbers(activity, "launched_ns", NEVER), numbers(activity, "synced_ns", NEVER)
    count, by_rank = len(starts), np.split(np.arange(len(starts)), np.flatnonzero(np.diff(ranks)) + 1)
    # Moment i is a start, count + i an end, 2·count + i a launch, and the rest are when each collective was complete.
    members = np.flatnonzero(match >= 0)
    gathering = 3 * count + np.unique(match[members], return_inverse=True)[1]
    times = np.concatenate([starts, ends, np.where(launched > NEVER, launched, starts), np.full(len(members), NEVER)])
    np.maximum.at(times, gathering, starts[members])

    own = np.arange(count)
    queued = np.lexsort((starts, streams, ranks))
    calls = np.flatnonzero(launched > NEVER)
    calls = calls[np.lexsort((launched[calls], ranks[calls]))]
    chains = [np.column_stack((queued, count + queued)).ravel(), 2 * count + calls]
    certain = [(own, count + own), (2 * count + calls, calls), (members, gathering), (gathering, count + members)]
    for order, same, origin, target in ((queued, (ranks, streams), count, 0), (calls, (ranks,), 2 * count, 2 * count)):
        follows = np.all([key[order[1:]] == key[order[:-1]] for key in same], axis=0)
        certain.append((origin + order[:-1][follows], target + order[1:][follows]))
    # A trace does not say what a stream or the host waited for, so it is taken to be what ended last.
    awaited = np.concatenate([take(each, np.searchsorted(ends[each], synced[each], "right") - 1) for each in by_rank])
    waits = calls[awaited[calls] >= 0]
    certain.append((count + awaited[waits], 2 * count + waits))
    ended = np.concatenate([take(each, _ended_elsewhere(starts[each], ends[each], streams[each])) for each in by_rank])
    crossing = np.flatnonzero(ended >= 0)
    unexplained = _latest(times, _forward(times, certain))[crossing]
    evident = crossing[(ends[ended[crossing]] > unexplained) & (starts[crossing] - unexplained > BACK_TO_BACK_NS)]

    speeds = np.ones(len(times))
    speeds[count : 2 * count], speeds[2 * count : 3 * count] = activity["speed"].to_numpy(), changes.host
    spans = []
    for waiting in (crossing, evident):
        edges = _forward(times, [*certain, (count + ended[waiting], waiting)])
        moved = times - earlier_by(times, edges, speeds, np.concatenate(chains))
        spans.append(max(moved[count + each].max() - moved[each].min() for each in by_rank) / 1e6)
    return max(ends[each].max() - starts[each].min() for each in by_rank) / 1e6, spans[0], spans[1]


def earlier_by(times: np.ndarray, edges: Edges, speeds: np.ndarray, chain: np.ndarray) -> np.ndarray:
    """How much earlier each moment comes: what it saves itself, plus the least gain and slack of what it follows.

    This is a shortest path, found by policy iteration so that no loop runs over the events. Each moment follows one
    other, and changes to a better one until none is better. `chain` lists the moments stream by stream: a gain is
    passed down it in one go, where it would otherwise take a round for each kernel.
    """
    origins, targets = edges
    latest = _latest(times, edges)
    saved = np.where(latest > NEVER, np.rint((times - latest) * (1 - 1 / speeds)), 0).astype(np.int64)
    weights = latest[targets] - times[origins] + saved[targets]
    chosen = np.full(len(times), -1)
    binding = np.flatnonzero(times[origins] == latest[targets])
    chosen[targets[binding]] = binding

    place = np.full(len(times), -2)
    place[chain] = np.arange(len(chain))
    links = np.full(len(chain), -1)
    along = np.flatnonzero(place[origins] + 1 == place[targets])
    links[place[targets[along]]] = along
    pieces = [piece for piece in np.split(np.arange(len(chain)), np.flatnonzero(links < 0)) if len(piece) > 1]
    travelled = np.cumsum(take(weights, links, 0))
    while True:
        gains, parents = np.append(take(weights, chosen, 0), 0), np.append(take(origins, chosen), -1)
        while parents.max() >= 0:
            gains, parents = gains + gains[parents], parents[parents]
        offers, best = gains[origins] + weights, gains.copy()
        np.minimum.at(best, targets, offers)
        better = np.flatnonzero((offers < gains[targets]) & (offers == best[targets]))
        if not len(better):
            return gains[:-1]
        chosen[targets[better]] = better
        for piece in pieces:
            own = best[chain[piece]] - travelled[piece]
            passed = piece[np.minimum.accumulate(own) < own]
            chosen[chain[passed]] = links[passed]


def _ended_elsewhere(starts: np.ndarray, ends: np.ndarray, streams: np.ndarray) -> np.ndarray:
    """For activities in order of their ends: the last one of another stream to end before each starts, or −1."""
    last = np.searchsorted(ends, starts, "right") - 1
    first_of_its_run = np.maximum.accumulate(np.where(streams != np.roll(streams, 1), np.arange(len(streams)), 0))
    return np.where((last >= 0) & (streams[last] == streams), first_of_its_run[last] - 1, last)


def _forward(times: np.ndarray, groups: list[Edges]) -> Edges:
    """Join edges, keeping those that go forward in time. A fixed order among equal times rules out cycles."""
    origins, targets = (np.concatenate(side) for side in zip(*groups, strict=True))
    count = len(groups[0][0])  # The first group joins each start to its end.
    moments = np.arange(len(times))
    # At one instant: the ends of work that took time, then launches, starts, collectives, and the other ends.
    turn = np.array([2, 4, 1, 3])[np.minimum(moments // count, 3)]
    turn[count : 2 * count][times[count : 2 * count] > times[:count]] = 0
    order = np.empty_like(moments)
    order[np.lexsort((turn, times))] = moments
    kept = order[origins] < order[targets]
    return origins[kept], targets[kept]


def _latest(times: np.ndarray, edges: Edges) -> np.ndarray:
    latest = np.full(len(times), NEVER)
    np.maximum.at(latest, edges[1], times[edges[0]])
    return latest
