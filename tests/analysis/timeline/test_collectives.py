"""What communicates, with whom, and what waited for what."""

import json
import random
import sqlite3

import pytest

from moescope.analysis.sources import workers
from moescope.analysis.sources.derived.classes import kernel_class
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.breakdown import breakdown
from moescope.analysis.timeline.kernels import heavy_kernels
from moescope.instrumentation.nsys import scrub
from tests.analysis.traces import ALL_REDUCE, GEMM, SEND_RECV, Process, microseconds, nsight, write


def rows(source, table, columns, rest=""):
    return [tuple(row.values()) for row in source.query(table, f"SELECT {columns} FROM {table} {rest}").to_pylist()]


def group(name, ranks, description="undefined"):
    stated = {"Process Group Name": name, "Process Group Ranks": str(ranks), "Group size": len(ranks)}
    return stated | {"Process Group Description": description}


def lockstep(name, groups, skews_us=None, local="local_kernel", calls=20):
    """Each rank computes for a random time, runs a local kernel, and meets its group. Returns the late peers' waits."""
    draw, size = random.Random(0), sum(map(len, groups))
    ranks = [Process(100 + r, r, r, size, 5_000_000 + (skews_us[r] if skews_us else 0)) for r in range(size)]
    waits = [0] * size
    for members in groups:
        now = 0
        for _ in range(calls):
            arrivals = {rank: now + draw.randrange(500, 900) for rank in members}
            for rank, arrival in arrivals.items():
                ranks[rank].kernel(GEMM, now, arrival - 100, launch=-1).kernel(local, arrival - 100, arrival, launch=-1)
                ranks[rank].kernel(name, arrival, max(arrivals.values()) + 50, launch=-1)
                waits[rank] += max(arrivals.values()) - arrival
            now = max(arrivals.values()) + 50
    return ranks, waits


@pytest.mark.parametrize("name", ["acme::swap_tokens<8>(int*)", "fp8_gather_rows", ALL_REDUCE])
@pytest.mark.parametrize("skews_us", [None, [0, 70_000, -3_000, 200]])
def test_kernels_that_end_together_are_a_collective_of_the_ranks_that_do(tmp_path, name, skews_us):
    ranks, waits = lockstep(name, [[0, 1], [2, 3]], skews_us, local="my_reduce_scatter_sum")
    made = Source(write(tmp_path, "kineto", *ranks))
    assert rows(made, "collectives", "DISTINCT name, members, complete") == [(name, 2, True)]
    found = [microseconds(row, "exposed_late_peer_ms", "exposed_transfer_ms") for row in breakdown(made).rows]
    assert found == [(wait, 20 * 50) for wait in waits]


@pytest.mark.parametrize(("far_us", "offsets_us"), [(0, [0, 0, 0]), (7_000, [0, -30, -7_000])])
def test_a_small_skew_is_applied_only_beside_one_that_is_beyond_doubt(tmp_path, far_us, offsets_us):
    """One collective cannot tell 30 µs of skew from ends that differ by as much."""
    ranks = [Process(100 + r, r, r, 3, 5_000_000 + skew) for r, skew in enumerate([0, 30, far_us])]
    for rank in ranks:
        rank.kernel(ALL_REDUCE, 0, 500, Seq=1, **group("0", [0, 1, 2]))
    made = Source(write(tmp_path, "kineto", *ranks))
    assert rows(made, "clocks", "offset_ns", "ORDER BY rank") == [(1000 * offset,) for offset in offsets_us]


@pytest.mark.parametrize(("world_size", "communicates"), [(1, False), (8, True)])
def test_a_job_of_one_rank_has_no_custom_collective(tmp_path, world_size, communicates):
    job = Process(rank=0, world_size=world_size).kernel("fused_allreduce_rmsnorm", 0, 10)
    assert (breakdown(Source(write(tmp_path, "kineto", job))).rows[0]["comm_ms"] > 0) == communicates


@pytest.mark.parametrize(
    ("name", "communicates"),
    [
        ("void deep_ep::elastic::hybrid_combine_impl<4>(void*)", True),
        ("void deep_ep::elastic::barrier_impl<4>()", True),
        ("void deep_ep::elastic::pp_send_impl<4>()", True),
        ("void deep_ep::elastic::dispatch_copy_epilogue_impl<4>()", False),
        ("void deep_ep::legacy::internode_ll::dispatch<4>()", True),
        ("void hybrid_ep::rdma_sync_kernel<8>()", True),
        ("void hybrid_ep::unpermute_kernel<8>()", False),
        ("void ag_nvl_kernel<8>()", True),
        ("kuserbuffers_pushsend(int*)", True),
        ("_copy_rows_to_peer_ptrs_kernel", True),
        ("void mori::moe::EpDispatchIntraNodeKernel<bf16>(Args)", True),
        ("triton_poi_fused_all_gather_into_tensor_wait_tensor_3", False),
        ("_matmul_reduce_scatter_partials_sum_kernel", False),
        ("void flash::flash_fwd_splitkv_combine_kernel<64>()", False),
    ],
)
def test_todays_communication_kernels_are_known_by_name(name, communicates):
    assert (kernel_class(name) == "communication") == communicates


def test_sequence_numbers_match_and_align_where_timing_would_mislead(tmp_path):
    """The job is periodic, and rank 1's capture begins 50 calls later, on a clock that is 7 ms ahead."""
    early, late = Process(rank=0, world_size=2), Process(200, 1, 1, 2, origin_us=5_007_000)
    stated = group("4", [0, 1], "EXPERT_DATA_PARALLEL_GROUP")
    for call in range(60):
        early.kernel(ALL_REDUCE, 100 * call, 100 * call + 50, Seq=call, **stated)
        late.kernel(ALL_REDUCE, 100 * call + 5040, 100 * call + 5050, Seq=call + 50, **stated)
    made = Source(write(tmp_path, "kineto", early, late))
    assert rows(made, "clocks", "offset_ns", "ORDER BY rank") == [(0,), (-7_000_000,)]
    matched = rows(made, "collectives", "DISTINCT sequence, matched_by, axis, stage", "WHERE members = 2 ORDER BY 1")
    assert matched == [(call, "sequence", "dp", "reduce_grads") for call in range(50, 60)]
    assert rows(made, "ranks", "dp, dp_size") == [(0, 2), (1, 2)]


@pytest.mark.parametrize("format", ["kineto", "nsight"])
def test_peers_pair_sends_with_receives_that_end_at_the_same_time_in_other_pipelines(tmp_path, format):
    ranks = [Process(100 + rank, rank, rank, 4) for rank in range(4)]
    for rank, process in enumerate(ranks):
        peer, way = (rank + 2) % 4, "send" if rank < 2 else "recv"
        for at in (0, 1000):
            stated = {"Collective name": way, "Dst Rank" if way == "send" else "Src Rank": peer}
            payload = {"NCCL communicator ID": 9, "Message size [bytes]": 64, "Peer rank": peer}
            process.range("send_forward", at, at + 30)
            if format == "nsight":
                call = f"nccl{way.title()}", at + 1, at + 5, process.pid, {"payload": json.dumps(payload)}
                process.ranges.append(("user_annotation", *call))
            process.kernel(SEND_RECV, at + 100 + 10 * rank, at + 200, at + 10, **stated, **group("9", [0, 1, 2, 3]))
    made = Source(write(tmp_path, format, *ranks))
    pairs = rows(made, "collectives", "list(rank ORDER BY rank), min(matched_by)", "GROUP BY match ORDER BY 1")
    assert pairs == [([0, 2], "sequence")] * 2 + [([1, 3], "sequence")] * 2


def test_nccls_shard_of_an_all_gather_counts_as_the_whole_buffer(tmp_path):
    ranks = [Process(100 + rank, rank) for rank in range(4)]
    for process in ranks:
        payload = json.dumps({"NCCL communicator ID": 7, "Message size [bytes]": 1000})
        process.ranges.append(("user_annotation", "ncclAllGather", 0, 20, process.pid, {"payload": payload}))
        process.kernel("ncclDevKernel_AllGather_RING_LL", 100, 150, launch=10)
    assert rows(Source(nsight(tmp_path / "four.sqlite", *ranks)), "collectives", "DISTINCT bytes") == [(4000,)]


def waiting_job():
    """Stream 9 waits for stream 8, which has itself only waited for `first` on stream 7."""
    job = Process().kernel("first", 10, 20, launch=1).call("cudaEventRecord", 2, 3).kernel("later", 20, 60, launch=4)
    for at, name in enumerate(["cudaStreamWaitEvent", "cudaEventRecord", "cudaStreamWaitEvent"], 5):
        job.call(name, at, at + 1)
    waits = [(8, 4, 7, 2), (9, 6, 8, 5)]  # The stream, the waiting call, the event's stream and the recording call.
    return job.kernel("waiter", 61, 70, launch=9, stream=9), waits


def waited(source):
    names = dict(rows(source, "activity", "id, name"))
    return [(names[waiter], names.get(after)) for waiter, after in rows(source, "waits", "id, after_id")]


def test_the_profilers_stream_waits_are_followed_through_a_stream_that_runs_nothing(tmp_path):
    job, waits = waiting_job()
    events = job.events()
    for stream, call, event_stream, recording in waits:
        args = {"device": 0, "stream": stream, "correlation": call, "wait_on_stream": event_stream}
        args["wait_on_cuda_event_record_corr_id"] = recording
        events.append(events[-1] | {"cat": "cuda_sync", "name": "Stream Wait Event", "args": args})
    (tmp_path / "trace.json").write_text(json.dumps(events))
    assert waited(Source(tmp_path)) == [("waiter", "first")]


@pytest.mark.parametrize("traced_events", [True, False])
def test_nsights_stream_waits_name_what_was_awaited_if_events_were_traced(tmp_path, traced_events):
    job, waits = waiting_job()
    common, pid = "deviceId, streamId, correlationId, globalPid, eventSyncId", (1 << 48) | (job.pid << 24)
    with sqlite3.connect(nsight(tmp_path / "profile.sqlite", job)) as db:
        db.execute(f"CREATE TABLE CUPTI_ACTIVITY_KIND_SYNCHRONIZATION (start, end, syncType, {common})")
        db.execute(f"CREATE TABLE CUPTI_ACTIVITY_KIND_CUDA_EVENT ({common})")
        for event, (stream, call, event_stream, recording) in enumerate(waits):
            db.execute(
                f"INSERT INTO CUPTI_ACTIVITY_KIND_SYNCHRONIZATION VALUES {(5, 6, 2, 0, stream, call, pid, event)}"
            )
            if traced_events:
                db.execute(
                    f"INSERT INTO CUPTI_ACTIVITY_KIND_CUDA_EVENT VALUES {(0, event_stream, recording, pid, event)}"
                )
    assert waited(Source(tmp_path)) == [("waiter", "first" if traced_events else None)]


@pytest.mark.parametrize("prefixed", [False, True])
def test_a_trace_of_merged_ranks_is_split_and_each_keeps_its_launches(tmp_path, prefixed):
    ranks = [Process(100 + r, 0 if prefixed else r, 0, 3).range(f"rank{r}'s", 0, 9) for r in range(3)]
    events = []
    for rank, process in enumerate(ranks):
        for event in process.kernel(GEMM, 10, 20 + rank, launch=5).events():
            events.append(event | {"pid": f"[TP0{rank}-DP00] {event['pid']}"} if prefixed else event)
    (tmp_path / "merged.json").write_text(json.dumps(ranks[0].document() | {"traceEvents": events}))
    found = rows(Source(tmp_path), "kernels", "rank, range_name, end_ns - start_ns", "ORDER BY rank")
    assert found == [(rank, f"rank{rank}'s", 10_000 + 1000 * rank) for rank in range(3)]


@pytest.mark.parametrize("format", ["kineto", "nsight"])
def test_a_duration_that_overruns_its_stream_is_cut_and_flagged(tmp_path, format):
    job = Process().kernel("long", 0, 50_000).kernel("beside", 0, 50_000, stream=8)
    for at in range(1000, 10_000, 1000):
        job.kernel(GEMM, at, at + 1005)  # Each overlaps the next a little, as dependent launches do.
    report = heavy_kernels(Source(write(tmp_path, format, job)))
    assert [microseconds(row, "total_time_ms") for row in report.rows] == [(50_000,), (9045,), (1000,)]
    assert any("1 kernel overruns" in note for note in report.notes)


@pytest.mark.parametrize("keeps_host", [True, False])
def test_scrubbed_exports_keep_their_nodes_apart(tmp_path, keeps_host):
    (tmp_path / "shared").mkdir()
    for node in range(2):
        ranks = [Process(100 + device, device).kernel(GEMM, 0, 10 + 2 * node + device) for device in range(2)]
        clean = tmp_path / f"shared/node{node}.sqlite"
        scrub(nsight(tmp_path / f"{node}.sqlite", *ranks, host=f"secret-host{node}", epoch_ns=10**18 + node), clean)
        assert b"secret-host" not in clean.read_bytes()
        if not keeps_host:  # As the first release scrubbed it.
            with sqlite3.connect(clean) as db:
                db.execute("DELETE FROM TARGET_INFO_SYSTEM_ENV")
    made = Source(tmp_path / "shared")
    assert [microseconds(row, "busy_ms") for row in breakdown(made).rows] == [(10,), (11,), (12,), (13,)]
    assert rows(made, "ranks", "count(DISTINCT host)") == [(2 if keeps_host else 0,)]


def test_an_export_with_shifted_times_lies_on_the_same_axis(tmp_path):
    nsight(tmp_path / "a.sqlite", Process().kernel(GEMM, 0, 10), host="a")
    with sqlite3.connect(
        nsight(tmp_path / "b.sqlite", Process(origin_us=9_000_000).kernel(GEMM, 0, 10), host="b")
    ) as db:
        db.execute("CREATE TABLE META_DATA_EXPORT AS SELECT 'EXPORT_CONFIG_TIME_SHIFT' AS name, '4000000000' AS value")
    assert rows(Source(tmp_path), "kernels", "count(DISTINCT start_ns), count(*)") == [(1, 2)]


def test_many_ranks_are_converted_by_workers_into_few_files_with_the_same_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "CORES", 2)
    monkeypatch.setattr(workers, "WORTH_A_WORKER_BYTES", 1)
    groups = [list(range(first, first + 8)) for first in range(0, 40, 8)]
    ranks, waits = lockstep(SEND_RECV, groups, [1234 * rank for rank in range(40)], calls=10)
    made = Source(write(tmp_path, "kineto", *ranks))
    assert [microseconds(row, "exposed_late_peer_ms")[0] for row in breakdown(made).rows] == waits
    assert made.definition("activity").count(".parquet") <= 10


@pytest.mark.parametrize(
    ("case", "column", "wanted"),
    [
        ("deepep_v2", "exposed_comm_ms", 76.7),
        ("hybridep_sync", "exposed_comm_ms", 76.7),
        ("merged_ranks.json.gz", "rank", 0),
        ("profilers_start_apart", "exposed_late_peer_ms", 0),
        ("local_kernel_named_collective.json.gz", "comm_ms", 0),
        ("library_range_in_backward.json.gz", "exposed_unknown_ms", 1),
    ],
)
def test_the_shared_cases_have_their_stated_breakdown(shared, case, column, wanted):
    found = breakdown(Source(shared / "cases" / case)).rows
    assert found[0][column] == pytest.approx(wanted, abs=0.05)
    assert case != "merged_ranks.json.gz" or len(found) == 4


@pytest.mark.parametrize(
    ("waits", "follows", "is_related"), [("acme::wait", "acme::move", True), ("fused_wait", "fused_move", False)]
)
def test_an_unknown_kernel_that_never_waits_communicates_only_if_its_library_does(tmp_path, waits, follows, is_related):
    ranks = [Process(100 + rank, rank, rank, 2) for rank in range(2)]
    for at in range(0, 8000, 1000):
        for rank, process in enumerate(ranks):
            process.kernel(GEMM, at, at + 100 + 300 * rank).kernel(waits, at + 100 + 300 * rank, at + 410)
            process.kernel(follows, at + 410, at + 600).kernel("other::work", at + 600, at + 800)
    found = rows(Source(write(tmp_path, "kineto", *ranks)), "collectives", "DISTINCT name", "ORDER BY 1")
    assert found == [(follows,)] * is_related + [(waits,)]
