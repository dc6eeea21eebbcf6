"""Match communication kernels across ranks, align the ranks' clocks by them, and say what each one waited for."""

from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from moescope.analysis.sources.columns import among, each, fetch, nullable, numbers, times_by_rank
from moescope.analysis.sources.derived.intervals import Cover, reach_before

SLACK_NS = 50_000  # Members of a collective overlap in time, or end this close: clocks keep some error.
MAX_SHIFT = 32  # Ranks may start their captures this many collectives apart.
_SAMPLE = 512

# Which kernels can meet is told by the communicator; failing that, by the stage and the mesh; failing that, by name.
_COMMUNICATION = """
    SELECT rank, file, stream, step, microbatch, layer, stage, phase, name, collective, communicator, bytes,
           start_ns, end_ns,
           coalesce(stage = 'pipeline', collective = 'point_to_point' AND NOT regexp_matches(
               concat(range_name, operator), '(?i)all.?to.?all|a2a|dispatch|combine|\\bring|attn|attention'), false
           ) AS pipeline,
           concat_ws(' ', coalesce(collective, name), coalesce(communicator, CASE
               WHEN stage IN ('dispatch', 'combine') THEN concat_ws(' ', 'ep', pp, dp, cp)
               WHEN stage = 'attention' THEN concat_ws(' ', 'cp', pp, dp, ep)
               WHEN stage IN ('gather_params', 'reduce_grads') THEN concat_ws(' ', 'dp', pp) END)) AS team,
           coalesce(group_size, CASE
               WHEN communicator IS NOT NULL AND world_size > (SELECT count(DISTINCT rank) FROM ranks) THEN world_size
               WHEN communicator IS NOT NULL THEN NULL
               WHEN stage IN ('dispatch', 'combine') THEN coalesce(ep_size, world_size)
               WHEN stage = 'attention' THEN coalesce(cp_size, world_size)
               WHEN stage IN ('gather_params', 'reduce_grads') THEN coalesce(world_size // pp_size, world_size)
               ELSE world_size END) AS group_size
    FROM activity JOIN (SELECT DISTINCT ON (rank) * EXCLUDE (file, process, device) FROM ranks) USING (rank)
    WHERE class = 'communication' ORDER BY rank, start_ns"""


def derive(db: duckdb.DuckDBPyConnection, folder: Path) -> None:
    """Write `collectives.parquet` and `clocks.parquet` into a new folder, from the views `activity` and `ranks`."""
    folder.mkdir()
    comm = fetch(db, _COMMUNICATION)
    ranks, files, starts, ends = (numbers(comm, column) for column in ("rank", "file", "start_ns", "end_ns"))
    pipeline = numbers(comm, "pipeline") > 0
    pairwise = pipeline & ~among(comm, "collective", "all_reduce", "broadcast")
    ids: dict[str, int] = {}
    team_of = each(comm, "team", lambda team: ids.setdefault(team, len(ids)))
    teams = [_split(members, ranks) for members in _split(np.flatnonzero(~pairwise), team_of)]

    # Files of one host share a clock, which goes by the first of them.
    clocks = fetch(
        db,
        """
        SELECT DISTINCT file, rank, min(file) OVER (PARTITION BY coalesce(host, file::VARCHAR)) AS clock
        FROM ranks ORDER BY rank, file""",
    )
    clock_of = np.zeros(numbers(clocks, "file").max(initial=0) + 1, np.int64)
    clock_of[numbers(clocks, "file")] = numbers(clocks, "clock")
    skews = _align(teams, clock_of[files], numbers(clocks, "clock")[:1].tolist(), ends)
    by_file = np.array([skews.get(clock, 0) for clock in clock_of], np.int64)
    offsets = by_file[files]

    match = _match(teams, np.flatnonzero(pairwise), ranks, starts + offsets, ends + offsets)
    order = np.lexsort((starts + offsets, match))
    last_of_match = np.full(len(match), -1)
    last_of_match[match[order]] = order  # Of several writes to a place, the last stays.
    last = last_of_match[match]
    seen = np.bincount(match, minlength=len(match))[match]
    expected = np.where(pairwise, 2, numbers(comm, "group_size"))
    complete = (seen >= expected) & ((seen > 1) | (expected == 1))
    all_there = np.clip((starts + offsets)[last] - offsets, starts, ends)

    hidden, exposed, late = _exposure(db, ranks, starts, ends, all_there, pipeline)
    rest = exposed - late
    added = {
        "match": match,
        "members": seen,
        "complete": complete,
        "last_rank": nullable(ranks[last], seen < 2),
        "offset_ns": offsets,
        "wait_ns": all_there - starts,
        "hidden_ns": hidden,
        "exposed_ns": exposed,
        "pipeline_ns": exposed * pipeline,
        "late_peer_ns": late * ~pipeline,
        "transfer_ns": rest * (complete & ~pipeline),
        "unknown_ns": rest * (~complete & ~pipeline),
    }
    kept = {name: comm[name] for name in comm.column_names if name != "team"}
    pq.write_table(pa.table(kept | added), folder / "collectives.parquet")
    skew = {"offset_ns": by_file[numbers(clocks, "file")], "aligned": np.isin(numbers(clocks, "clock"), list(skews))}
    pq.write_table(pa.table({"file": clocks["file"], "rank": clocks["rank"]} | skew), folder / "clocks.parquet")


def _split(members: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
    """The members by key, each group in its order."""
    members = members[np.argsort(keys[members], kind="stable")]
    return np.split(members, np.flatnonzero(np.diff(keys[members])) + 1) if len(members) else []


def _align(teams: list[list[np.ndarray]], clocks: np.ndarray, first: list[int], ends: np.ndarray) -> dict[int, int]:
    """What to add to each clock's times. Members of a collective end together, so any steady difference is skew."""
    offsets = dict.fromkeys(first, 0)
    while True:
        differences: dict[int, list[np.ndarray]] = {}
        for team in teams:
            if (known := next((own for own in team if clocks[own[0]] in offsets), None)) is None:
                continue
            reference = ends[known] + offsets[clocks[known[0]]]
            for own in team:
                if clocks[own[0]] not in offsets:
                    differences.setdefault(clocks[own[0]], []).append(_paired(reference, ends[own]))
        if not differences:
            return offsets
        for clock, found in differences.items():
            every = np.concatenate(found)
            middle = int(np.median(every - every[0])) + int(every[0])
            # A difference within the scatter of the ends is no evidence against the clocks.
            offsets[clock] = middle if abs(middle) > 3 * np.median(np.abs(every - middle)) else 0


def _paired(reference: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The differences of end times, pairing two ranks' collectives in order from where they agree best."""
    reference, ends = reference[:_SAMPLE], ends[:_SAMPLE]
    reach = min(MAX_SHIFT, min(len(reference), len(ends)) // 4) + abs(len(reference) - len(ends))
    best: tuple[float, np.ndarray] | None = None
    for shift in sorted(range(-min(reach, MAX_SHIFT), min(reach, MAX_SHIFT) + 1), key=abs):
        ours, theirs = reference[max(shift, 0) :], ends[max(-shift, 0) :]
        pairs = min(len(ours), len(theirs))
        if shift and pairs < max(3, min(len(reference), len(ends)) // 2):
            continue
        differences = ours[:pairs] - theirs[:pairs]
        relative = differences - differences[0]
        scatter = float(np.abs(relative - np.sort(relative)[pairs // 2]).mean())  # From their median.
        if best is None or scatter < best[0] / 2:  # In a periodic job a wrong shift fits nearly as well.
            best = scatter, differences
    assert best is not None  # A shift of 0 is always tried.
    return best[1]


def _match(
    teams: list[list[np.ndarray]], transfers: np.ndarray, ranks: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    """For each kernel, the position of one member of its collective, the same for all members."""
    match = np.arange(len(starts))

    def overlap(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        together = np.maximum(starts[ours], starts[theirs]) < np.minimum(ends[ours], ends[theirs])
        return together | (np.abs(ends[ours] - ends[theirs]) <= SLACK_NS)

    for team in teams:
        reference = max(team, key=len)
        for own in team:
            partner = _nearest(reference, ends, own)
            agreed = (_nearest(own, ends, partner) == own) & overlap(own, partner)
            match[own[agreed]] = partner[agreed]

    # A send and its receive end together too, but have no third member to agree with.
    transfers = transfers[np.argsort(ends[transfers], kind="stable")]
    first, second = transfers[:-1], transfers[1:]
    apart = np.where((ranks[first] != ranks[second]) & overlap(first, second), ends[second] - ends[first], np.inf)
    around = np.concatenate(([np.inf], apart, [np.inf]))
    paired = (apart < around[:-2]) & (apart <= around[2:])
    match[second[paired]] = first[paired]
    return match


def _nearest(candidates: np.ndarray, ends: np.ndarray, asking: np.ndarray) -> np.ndarray:
    candidates = candidates[np.argsort(ends[candidates], kind="stable")]
    after = np.minimum(np.searchsorted(ends[candidates], ends[asking]), len(candidates) - 1)
    later, earlier = candidates[after], candidates[np.maximum(after - 1, 0)]
    return np.where(np.abs(ends[later] - ends[asking]) <= np.abs(ends[asking] - ends[earlier]), later, earlier)


def _exposure(
    db: duckdb.DuckDBPyConnection,
    ranks: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    all_there: np.ndarray,
    pipeline: np.ndarray,
) -> np.ndarray:
    """Each kernel's time under compute, its share of the exposed time, and the part of that before its last peer came.

    Where communication overlaps, the share goes to the kernel that started first. Pipeline transfers come last, since
    a receive is posted early and waits through everything.
    """
    hidden, exposed, late = result = np.zeros((3, len(ranks)), np.int64)
    compute = times_by_rank(db, "class <> 'communication' AND kind IN ('kernel', 'graph')", np.unique(ranks))
    for on_rank in _split(np.arange(len(ranks)), ranks):
        taken_starts, taken_ends = compute.pop(ranks[on_rank[0]])
        hidden[on_rank] = Cover(taken_starts, taken_ends).within(starts[on_rank], ends[on_rank])
        for own in (on_rank[~pipeline[on_rank]], on_rank[pipeline[on_rank]]):
            taken = Cover(taken_starts, taken_ends)
            begin = np.clip(reach_before(ends[own]), starts[own], ends[own])
            joined = np.maximum(all_there[own], begin)
            exposed[own] = ends[own] - begin - taken.within(begin, ends[own])
            late[own] = joined - begin - taken.within(begin, joined)
            taken_starts, taken_ends = np.append(taken_starts, starts[own]), np.append(taken_ends, ends[own])
    return result
