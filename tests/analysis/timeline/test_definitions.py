"""Each definition on a trace small enough to work by hand, in both formats."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.breakdown import breakdown
from moescope.analysis.timeline.critical_path import critical_path
from moescope.analysis.timeline.kernels import heavy_kernels, kernel_callers, kernel_spread
from moescope.analysis.timeline.perfetto import export_perfetto
from moescope.analysis.timeline.ranges import UNATTRIBUTED, range_times
from moescope.analysis.timeline.roofline import roofline
from moescope.analysis.timeline.stages import stage_times
from moescope.analysis.timeline.stragglers import stragglers
from moescope.analysis.timeline.window import CRITICAL_LANE, window
from moescope.planning.errors import CannotAnswer
from tests.analysis.traces import ALL_REDUCE, FORMATS, GEMM, SEND_RECV, Process, microseconds, nsight, write

EXPOSED = ("exposed_pipeline_ms", "exposed_late_peer_ms", "exposed_transfer_ms", "exposed_unknown_ms")
IDLE = ("idle_launch_ms", "idle_sync_ms", "idle_between_ms", "idle_unknown_ms")


@pytest.fixture(params=FORMATS)
def source(request, tmp_path):
    return lambda *processes: Source(write(tmp_path / "trace", request.param, *processes))


def under(report):
    return {row["range_name"]: (row["kernels"], *microseconds(row, "gpu_time_ms")) for row in report.rows}


def test_a_thread_with_no_user_range_borrows_the_main_threads(source):
    job = Process().range("step=3", 0, 100).range("layer=1 stage=mlp phase=b", 10, 60)
    job.operator("MmBackward0", 20, 30, thread=1).kernel("borrowed", 200, 203, launch=25, thread=1)
    job.range("layer=2 stage=combine phase=b", 40, 50, thread=1).kernel("own", 210, 215, launch=45, thread=1)
    job.kernel("late", 220, 227, launch=70).kernel("lost", 230, 241)
    made = source(job)
    ranges = under(range_times(made))
    assert ranges["layer=1 stage=mlp phase=b"] == (1, 3)
    assert ranges["layer=2 stage=combine phase=b"] == (1, 5)
    assert ranges["step=3"] == (2, 10)  # Not `own`, whose thread had a range of its own.
    assert ranges[UNATTRIBUTED] == (1, 11)
    assert under(range_times(made, operators=True))["MmBackward0"] == (1, 3)
    labels = made.query("kernels", "SELECT name, step, layer, stage FROM kernels ORDER BY start_ns").to_pylist()
    assert [tuple(row.values()) for row in labels] == [
        ("borrowed", 3, 1, "mlp"),
        ("own", 3, 2, "combine"),  # The step comes from the main thread all the same.
        ("late", 3, None, None),
        ("lost", None, None, None),
    ]
    assert [row["kernel_name"] for row in heavy_kernels(made, Selection(layer="2-9")).rows] == ["own"]
    assert kernel_callers(made, "borrowed").rows[0]["operator"] == "MmBackward0"


def test_colliding_correlation_ids_stay_in_their_process_and_ranks_go_by_device(source):
    first = Process(pid=100, device=1).range("first", 0, 10).kernel(GEMM, 20, 30, launch=5)
    second = Process(pid=200, device=0).range("second", 0, 10).kernel(GEMM, 20, 50, launch=5)
    made = source(first, second)
    assert under(range_times(made)) == {"second": (1, 30), "first": (1, 10)}
    assert under(range_times(made, Selection(rank=1))) == {"first": (1, 10)}


def test_every_kernel_of_a_graph_belongs_to_its_one_launch(source):
    job = Process().range("decode", 0, 10).graph([("a", 20, 22), ("b", 22, 27), ("a", 30, 34)], launch=5)
    made = source(job)
    assert under(range_times(made)) == {"decode": (3, 11)}
    row = heavy_kernels(made, by="kernel", match="A").rows[0]
    assert microseconds(row, "total_time_ms", "median_time_ms", "p99_time_ms") == (6, 3, 3.98)
    assert row["share_pct"] == pytest.approx(600 / 11)
    assert [row["instances"] for row in kernel_spread(made, "a").rows] == [1, 1]


def test_the_first_and_last_steps_are_kept_and_an_absent_one_is_explained(source):
    job = Process()
    for step in (1, 2, 3):
        job.range(f"ProfilerStep#{step}", 100 * step, 100 * step + 90)
        job.kernel(GEMM, 100 * step + 95, 100 * step + 95 + step, launch=100 * step + 5)  # Runs after its range ends.
    made = source(job)
    assert [(row["step"], *microseconds(row, "busy_ms")) for row in breakdown(made, by="step").rows] == [
        (1, 1), (2, 2), (3, 3),
    ]  # fmt: skip
    assert microseconds(breakdown(made, Selection(step="1,3")).rows[0], "span_ms", "busy_ms") == (203, 4)
    with pytest.raises(CannotAnswer, match="steps from 1 to 3"):
        heavy_kernels(made, Selection(step=9))


def test_idle_time_is_split_by_cause(source):
    job = Process().kernel(GEMM, 10, 20, launch=2).kernel(GEMM, 23, 30, launch=4)  # Queued: 3 between.
    job.kernel(GEMM, 52, 60, launch=50)  # 20 until launched, then 2.
    job.call("cudaStreamSynchronize", 51, 61).kernel(GEMM, 71, 80, launch=70)  # 10 after a sync, then 1.
    job.copy("DtoH", 80, 82, launch=(72, 83)).kernel(GEMM, 90, 95, launch=90)  # 8 after a blocking copy.
    job.kernel(GEMM, 100, 110)  # 5, with no launch to tell why.
    row = breakdown(source(job)).rows[0]
    assert microseconds(row, "span_ms", "busy_ms", "compute_ms", "copy_ms") == (100, 51, 49, 2)
    assert microseconds(row, *IDLE) == (20, 18, 6, 5)
    assert (row["overlap_pct"], row["copy_gb_s"]) == (None, 0.5)


def late_pair(skew_us=0, world_size=2):
    """Rank 1 reaches three all-reduces 30, 50 and 20 late. Compute covers rank 0's first for 10. Each moves for 10."""
    early, late = Process(rank=0, world_size=world_size), Process(200, 1, 1, world_size, 5_000_000 + skew_us)
    early.kernel(GEMM, 0, 110, launch=-5)
    for start, delay in ((100, 30), (300, 50), (700, 20)):
        size = {"In msg nelems": 25_000, "dtype": "Float"}
        early.kernel(ALL_REDUCE, start, start + delay + 10, launch=start - 1, stream=9, **size)
        late.kernel(GEMM, start - 50, start + delay, launch=-10)
        late.kernel(ALL_REDUCE, start + delay, start + delay + 10, launch=-8, stream=9, **size)
    return early, late


def test_exposed_communication_is_a_late_peer_and_then_transfer(source):
    made = source(*late_pair())
    first, second = breakdown(made).rows
    assert microseconds(first, "comm_ms", "exposed_comm_ms", *EXPOSED) == (130, 120, 0, 90, 30, 0)
    assert first["overlap_pct"] == pytest.approx(100 * 10 / 130)
    assert microseconds(second, "exposed_comm_ms", *EXPOSED) == (30, 0, 0, 30, 0)
    blamed, other = stragglers(made).rows
    assert (blamed["rank"], blamed["times_last"], *microseconds(blamed, "others_wait_ms")) == (1, 3, 100)
    assert (other["times_last"], *microseconds(other, "own_wait_ms")) == (0, 90)
    assert microseconds(stragglers(made, by="collective").rows[0], "late_ms") == (50,)


def test_without_all_peers_the_rest_is_unknown(tmp_path):
    report = breakdown(Source(write(tmp_path / "some", "kineto", *late_pair(world_size=8))))
    assert microseconds(report.rows[0], *EXPOSED) == (0, 90, 0, 30)
    assert any("peers that are not in the capture" in note for note in report.notes)
    alone = Source(write(tmp_path / "one", "kineto", late_pair()[0]))
    assert microseconds(breakdown(alone).rows[0], *EXPOSED) == (0, 0, 0, 120)
    with pytest.raises(CannotAnswer, match="two ranks"):
        stragglers(alone)


@pytest.mark.parametrize(("format", "skew_us"), [("kineto", 200), ("kineto", -3_000_000), ("nsight", 40_000)])
def test_skewed_clocks_are_aligned_before_anyone_is_blamed(tmp_path, format, skew_us):
    early, late = late_pair(skew_us)
    if format == "kineto":
        write(tmp_path, format, early, late)
    else:
        nsight(tmp_path / "a.sqlite", early, host="a")
        nsight(tmp_path / "b.sqlite", late, host="b")
    blamed = stragglers(Source(tmp_path)).rows[0]
    assert (blamed["rank"], *microseconds(blamed, "others_wait_ms", "clock_offset_ms")) == (1, 100, -skew_us)


def test_a_rank_whose_capture_starts_a_collective_later_is_still_aligned(tmp_path):
    early, late = Process(rank=0, world_size=2), Process(200, 1, 1, 2, origin_us=5_007_000)
    for turn, start in enumerate([0, 300, 700, 900, 1500, 1800, 2400]):
        early.kernel(ALL_REDUCE, start, start + 50)
        if turn:
            late.kernel(ALL_REDUCE, start + 40, start + 50)
    blamed = stragglers(Source(write(tmp_path, "kineto", early, late))).rows[0]
    assert (blamed["rank"], *microseconds(blamed, "others_wait_ms", "clock_offset_ms")) == (1, 240, -7000)


def test_communicators_keep_simultaneous_collectives_apart_and_sizes_give_bandwidth(tmp_path):
    ranks = [Process(100 + rank, rank) for rank in range(4)]
    for rank, (process, start) in enumerate(zip(ranks, (100, 110, 130, 100), strict=True)):
        payload = json.dumps({"NCCL communicator ID": {"uint64": 7 + rank // 2}, "Message size [bytes]": 20_000})
        process.ranges.append(("user_annotation", "ncclAllReduce", 0, 20, process.pid, {"payload": payload}))
        process.kernel(ALL_REDUCE, start, 150, launch=10)
    made = Source(nsight(tmp_path / "four.sqlite", *ranks))
    blamed = stragglers(made, by="collective").rows
    assert [(row["rank"], *microseconds(row, "cost_ms")) for row in blamed] == [(2, 30), (1, 10)]
    assert [row["comm_gb_s"] for row in breakdown(made).rows] == [0.5, 0.5, 1, 1]
    assert breakdown(Source(write(tmp_path / "two", "kineto", *late_pair()))).rows[0]["comm_gb_s"] == 10


def test_a_send_recv_kernel_is_pipeline_wait_only_where_its_launch_says_so(source):
    job = Process().range("nccl:all_to_all", 0, 10).kernel(SEND_RECV, 100, 110, launch=5)
    job.range("nccl:recv 0<-1", 20, 30).kernel(SEND_RECV, 110, 150, launch=25)
    assert microseconds(breakdown(source(job)).rows[0], *EXPOSED) == (40, 0, 0, 10)


@pytest.mark.parametrize(
    ("outer", "attention", "dispatch"),
    [
        ("rank=5 pp=1/2 dp=0/1 cp=0/1 ep=1/4", "layer=3 stage=attention phase=f", "layer=3 stage=dispatch phase=b"),
        ("rank=5; pp=1/2 dp=0/1 cp=0/1 ep=1/4; mbs=1 seq=2048", "layer03.stage1_f", "layer03.stage2_b"),
    ],
)
def test_stages_show_what_is_hidden_and_the_bubble(source, outer, attention, dispatch):
    job = Process().range(outer, 0, 100).range(attention, 10, 20).range(dispatch, 20, 30).range("recv_forward", 30, 40)
    job.kernel(GEMM, 200, 230, launch=15).kernel(SEND_RECV, 215, 235, launch=25, stream=9)
    job.kernel(SEND_RECV, 225, 300, launch=35, stream=11).range(attention, 50, 60).kernel(GEMM, 304, 310, launch=55)
    made = source(job)
    rows = {row["stage"]: row for row in stage_times(made, Selection(rank=5)).rows}
    assert (rows["attention"]["layer"], rows["attention"]["phase"], rows["dispatch"]["phase"]) == (3, "f", "b")
    assert microseconds(rows["dispatch"], "time_ms", "hidden_ms", "exposed_ms") == (20, 15, 5)
    assert rows["dispatch"]["hidden_pct"] == pytest.approx(75)
    assert microseconds(rows["bubble"], "time_ms") == (65,)  # The 4 idle after the receive are no wait for it.
    assert microseconds(rows["idle"], "time_ms") == (4,)
    assert sum(row["per_step_ms"] or 0 for row in rows.values()) == pytest.approx(0.110)
    assert microseconds(breakdown(made).rows[0], "exposed_comm_ms", "exposed_pipeline_ms") == (70, 65)


def test_the_critical_path_crosses_streams_a_sync_and_ranks(source):
    waiting = Process(rank=0, world_size=2).kernel("short", 0, 10, launch=-5)
    waiting.kernel(ALL_REDUCE, 10, 220, launch=-3).kernel("last", 220, 260, launch=-1)
    slow = Process(200, 1, 1, 2).kernel("first", 0, 50, launch=-5).kernel("beside", 0, 20, launch=-3, stream=8)
    slow.call("cudaDeviceSynchronize", 0, 51).operator("aten::mm", 60, 85).kernel("long", 80, 200, launch=80)
    slow.kernel(ALL_REDUCE, 208, 220, launch=90, stream=9)
    made = source(waiting, slow)
    chain = critical_path(made, by="event").rows
    assert [(row["kind"], row["name"], *microseconds(row, "max_saving_ms")) for row in chain] == [
        ("kernel", "first", 50),
        ("launch", "aten::mm", 30),
        ("kernel", "long", 120),
        ("wait", ALL_REDUCE, 8),
        ("communication", ALL_REDUCE, 12),
        ("kernel", "last", 40),
    ]
    assert critical_path(made).rows[0]["name"] == "long"


def test_the_roofline_counts_a_call_once_however_many_kernels_it_launches(tmp_path):
    shapes = {"Input Dims": [[1000, 2000], [2000, 500]], "Input type": ["c10::BFloat16"] * 2}
    job = Process().operator("aten::linear", 0, 30).operator("aten::mm", 1, 20, **shapes)
    job.kernel(GEMM, 100, 103, launch=5).kernel("splitKreduce_kernel", 103, 104, launch=9)
    made = Source(write(tmp_path, "kineto", job))
    (row,) = roofline(made).rows
    assert (row["tflop_s"], row["gb_s"]) == (500, 1750)  # 2 GFLOP and 7 MB in 4 µs.
    assert (row["compute_pct"], row["memory_pct"]) == pytest.approx((50000 / 989.5, 175000 / 3350))
    assert roofline(made, device="b200").rows[0]["peak_tflop_s"] == 2250


def test_on_a_cpu_an_operator_counts_its_own_time_alone(tmp_path):
    job = Process().operator("aten::linear", 0, 100).operator("aten::mm", 10, 70).operator("aten::empty", 20, 25)
    report = heavy_kernels(Source(write(tmp_path, "kineto", job.operator("aten::mm", 70, 90))))
    times = [(row["kernel_name"], *microseconds(row, "total_time_ms")) for row in report.rows]
    assert times == [("aten::mm", 75), ("aten::linear", 20), ("aten::empty", 5)]
    assert "CPU" in report.notes[0]


def test_a_window_merges_pieces_without_losing_any_time(source):
    job = Process()
    for index in range(100):
        job.kernel(GEMM, 10 * index, 10 * index + 4, launch=-200 + 2 * index)
    made = source(job)
    merged = [row for row in window(made, limit=20).rows if row["lane"] != CRITICAL_LANE]
    assert len(merged) <= 10 and sum(row["pieces"] for row in merged) == 100
    assert sum(row["busy_ms"] for row in merged) == pytest.approx(0.4)
    zoomed = [row for row in window(made, start_ms=0.095, end_ms=0.125, limit=20).rows if row["lane"] != CRITICAL_LANE]
    assert [microseconds(row, "start_ms", "end_ms") for row in zoomed] == [(100, 104), (110, 114), (120, 124)]


def test_the_perfetto_export_holds_the_selection_and_no_slices_that_cross(source, tmp_path):
    job = Process().range("step=1", 0, 50).kernel("other", 60, 70, launch=5).range("step=2", 50, 100)
    job.kernel('say "hi"', 110, 130.001, launch=55).kernel("crossing", 120, 140, launch=60)
    export_perfetto(source(job), tmp_path / "out.json", Selection(step=2))
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    lanes = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    on_stream = [
        (e["ph"], e["name"], e["ts"], e.get("dur")) for e in events if e["ph"] != "M" and e["tid"] == lanes["stream 7"]
    ]
    assert sorted(on_stream) == [
        ("X", 'say "hi"', 60, 20.001),
        ("b", "crossing", 70, None),
        ("e", "crossing", 90, None),
    ]
    assert {event["name"] for event in events if event.get("cat") == "moescope:range"} == {"step=2"}


WORK = st.tuples(
    st.sampled_from([GEMM, ALL_REDUCE, SEND_RECV, "copy"]),
    st.integers(0, 150),
    st.integers(0, 40),
    st.none() | st.integers(0, 30),
)


@settings(max_examples=12)
@given(st.lists(st.lists(WORK, min_size=1, max_size=14), min_size=2, max_size=2), st.integers(0, 150))
def test_unions_match_a_count_of_microseconds_and_every_split_adds_up(tmp_path_factory, ranks, sync_at):
    processes, cells = [], []
    for rank, work in enumerate(ranks):
        process = Process(100 + rank, rank).call("cudaStreamSynchronize", sync_at, sync_at + 20)
        held = {GEMM: {0}, ALL_REDUCE: set(), SEND_RECV: set(), "copy": set()}
        process.kernel(GEMM, 0, 1).range("stage=pipeline", -50, 300, thread=1)
        for stream, (name, start, length, lead) in enumerate(work):
            launch = None if lead is None and name != SEND_RECV else start - (lead or 0)
            held[name] |= set(range(start, start + length))
            if name == "copy":
                process.copy("HtoD", start, start + length, launch, stream=stream % 3)
            else:
                process.kernel(name, start, start + length, launch, thread=name == SEND_RECV, stream=stream % 3)
        processes.append(process)
        cells.append((held, max(1, *(start + length for _, start, length, _ in work))))
    made = Source(write(tmp_path_factory.mktemp("random"), "nsight", *processes))
    both_ways = breakdown(made).rows + breakdown(made, Selection(rank="0-1")).rows  # A selection is sorted afresh.
    for row, (held, span) in zip(both_ways, cells * 2, strict=True):
        comm, busy = held[ALL_REDUCE] | held[SEND_RECV], len(set().union(*held.values()))
        wanted = span, busy, span - busy, len(held[GEMM]), len(comm), len(comm - held[GEMM])
        assert microseconds(row, "span_ms", "busy_ms", "idle_ms", "compute_ms", "comm_ms", "exposed_comm_ms") == wanted
        assert sum(microseconds(row, *IDLE)) == span - busy and min(microseconds(row, *IDLE, *EXPOSED)) >= 0
        assert sum(microseconds(row, *EXPOSED)) == wanted[-1]
    path = critical_path(made, top=0).rows
    assert sum(microseconds(row, "max_saving_ms")[0] for row in path) == max(span for _, span in cells)
