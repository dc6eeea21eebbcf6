"""`diagnose` on real captures, and on traces worked by hand for what only a GPU shows. Times are microseconds."""

import json
from unittest.mock import ANY

import pytest
from pytest import approx

from moescope.analysis.diagnosis.diagnose import diagnose
from moescope.analysis.diagnosis.routing_cost import routing_cost
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.stragglers import stragglers
from moescope.instrumentation.schema import PROFILES
from moescope.planning.errors import CannotAnswer
from tests.analysis.diagnosis import runs
from tests.analysis.diagnosis.test_runs import causes
from tests.analysis.traces import ALL_REDUCE, FORMATS, GEMM, SEND_RECV, Process, write


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("nsight/h100_2gpu.sqlite", "copy_bound"),
        ("kineto/b200_eager.json.gz", "launch_bound"),
        ("kineto/v100_input_stall.json.gz", "input_stall"),
        ("kineto/a100_nccl.json.gz", "launch_bound"),
        ("kineto/h800_deepseek_dualpipe.json.gz", "bad_capture"),
        ("kineto/h100_qwen_shapes.json.gz", None),
        ("kineto/cuda_graph_decode.json.gz", None),
    ],
)
def test_the_first_cause_of_a_real_capture(shared, name, first):
    found = causes(shared / "traces" / name)
    assert (found[0][0] if found else None) == first
    assert sum(row["share_pct"] or 0 for row in diagnose(Source(shared / "traces" / name)).rows) <= 100


def test_a_capture_without_steps_has_no_cost_per_step(shared):
    report = diagnose(Source(shared / "traces" / "nsight/h100_2gpu.sqlite"))
    for text in (report.verdict.detail, report.rows[0]["evidence"]):
        assert " ms in the capture" in text and "per step" not in text


@pytest.mark.parametrize(
    ("case", "cost_ms", "rank"), [("hot_rank_by_layer", 12, ANY), ("cublas_experts", 12, 2), ("real_loads", 185, ANY)]
)
def test_imbalance_is_found_whichever_rank_is_busiest_and_whatever_its_kernels_are_called(shared, case, cost_ms, rank):
    assert causes(shared / "cases" / case) == [("expert_imbalance", approx(cost_ms, rel=0.01), rank, ANY)]


def test_start_up_is_no_straggling_and_no_lack_of_memory(shared):
    assert stragglers(Source(shared / "cases/profilers_start_apart")).rows[0]["cost_ms"] < 1
    report = diagnose(Source(shared / "traces/kineto/a100_stream_waits.json.gz"))
    assert "memory_pressure" not in report.table["cause"].to_pylist() and "start-up" in " ".join(report.notes)


def test_waits_for_ranks_that_were_not_captured_are_no_finding(shared):
    found = {row["cause"]: row for row in diagnose(Source(shared / "traces/kineto/two_ranks")).rows}
    assert "exposed_comm" not in found and "2 of the job's 128 ranks" in found["bad_capture"]["evidence"]


def test_a_capture_without_a_gpu_cannot_be_called_healthy(shared):
    with pytest.raises(CannotAnswer, match="capture the job on a GPU"):
        diagnose(Source(shared / "traces/kineto/cpu_only.json.gz"))


def with_a_gap(process=None):
    """Two kernels of 1,000 with a gap of 1,000, which ends as the second is launched."""
    return (process or Process()).kernel(GEMM, 100, 1100, launch=50).kernel(GEMM, 2100, 3100, launch=2100)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("cause", "meanwhile"),
    [
        ("host_stall", lambda host: host),
        ("host_sync", lambda host: host.call("cudaStreamSynchronize", 60, 1101)),
        ("memory_pressure", lambda host: host.call("cudaFree", 60, 1500).call("cudaMalloc", 1500, 2100)),
        ("input_stall", lambda host: host.range("enumerate(DataLoader)#_DataLoaderIter.__next__", 900, 2100)),
        ("host_stall", lambda host: host.range("load_batch", 900, 2100, thread=1)),
        ("gc_pause", lambda host: host.range("stage=data", 900, 2100).range("stage=gc", 1000, 2100)),
    ],
)  # fmt: skip
def test_an_idle_gpu_is_blamed_on_what_the_host_was_doing(tmp_path, format, cause, meanwhile):
    assert causes(write(tmp_path, format, meanwhile(with_a_gap()))) == [(cause, approx(1), 0, None)]


def test_a_batch_that_is_awaited_before_the_first_kernel_counts(tmp_path):
    host = Process().range("ProfilerStep#3", 0, 3000).range("data_loading", 0, 1900).kernel(GEMM, 2000, 3000, 1990)
    assert causes(write(tmp_path, "kineto", host)) == [("input_stall", approx(1.9), 0, None)]


def test_costs_are_by_step_and_the_time_between_two_captures_is_not_idle(tmp_path):
    def step(number, origin_us):
        return with_a_gap(Process(rank=0, world_size=1, origin_us=origin_us)).range(f"step={number}", 0, 3100)

    assert causes(write(tmp_path, "kineto", step(7, 10**6), step(90, 10**8))) == [("host_stall", approx(1), 0, None)]


def test_only_copies_that_no_kernel_covers_are_blamed(tmp_path):
    covered = Process().kernel(GEMM, 0, 1000, -10).copy("HtoD", 0, 1000, -5, stream=8)
    assert causes(write(tmp_path / "a", "kineto", covered)) == []
    bare = Process().kernel(GEMM, 0, 1000, -10).copy("HtoD", 500, 3000, -5, stream=8)
    assert causes(write(tmp_path / "b", "kineto", bare)) == [("copy_bound", approx(2), 0, None)]


def test_a_gpu_that_is_busy_with_tiny_products(tmp_path):
    host = Process().graph([(GEMM, start, start + 5) for start in range(0, 1000, 5)], launch=-5)
    assert causes(write(tmp_path, "kineto", host.kernel(GEMM, 1000, 2000, -1))) == [("small_gemms", approx(1), 0, None)]


def in_turns(work, transfer=10, turns=4, labels=False):
    """Ranks that each run `work(rank, turn)`, a list of (kernel, length, idle before it), and then a collective."""
    ranks, now = [Process(100 + rank, rank, rank, 2) for rank in range(2)], 0
    for turn in range(turns):
        arrivals = []
        for rank, process in enumerate(ranks):
            at = now
            for name, length, idle in work(rank, turn):
                process.kernel(name, at + idle, at + idle + length, launch=at + idle)
                if labels:
                    stage = "mlp" if "grouped" in name else "attention"
                    process.range(f"microbatch={turn} layer=0 stage={stage} phase=f", at + idle - 2, at + idle + 1)
                at += idle + length
            arrivals.append(at)
        now = max(arrivals) + transfer
        for process, at in zip(ranks, arrivals, strict=True):
            process.kernel(ALL_REDUCE, at, now, launch=at)
            if labels:
                process.range(f"microbatch={turn} layer=0 stage=combine phase=f", at - 2, at + 1)
    return [process.range("step=3", -10, now) for process in ranks]


@pytest.mark.parametrize("format", FORMATS)
def test_ranks_that_wait_for_a_straggler_are_not_exposed_communication(tmp_path, format):
    ranks = in_turns(lambda rank, turn: [(GEMM, 1000 + 500 * rank, 0)])
    assert causes(write(tmp_path, format, *ranks)) == [("slow_rank", approx(2), 1, None)]


def test_a_slow_transfer_is_exposed_communication(tmp_path):
    ranks = in_turns(lambda rank, turn: [(GEMM, 1000, 0)], transfer=500)
    assert causes(write(tmp_path, "kineto", *ranks)) == [("exposed_comm", approx(2), None, None)]


def test_a_slow_host_is_named_only_if_the_others_are_quicker(tmp_path):
    one = in_turns(lambda rank, turn: [(GEMM, 500, 0), (GEMM, 500, 400 * (rank == 0))])
    assert causes(write(tmp_path / "one", "kineto", *one)) == [("launch_bound", approx(1.6, abs=0.02), 0, None)]
    both = in_turns(lambda rank, turn: [(GEMM, 500, 0), (GEMM, 500, 400)])
    assert causes(write(tmp_path / "both", "kineto", *both)) == [("launch_bound", approx(1.6, abs=0.02), None, None)]


def test_a_rank_whose_experts_alone_run_long_has_more_tokens(tmp_path):
    ranks = in_turns(lambda rank, turn: [("flash_fwd", 1000, 0), ("m_grouped_gemm", 500 + 1000 * rank, 0)])
    assert causes(write(tmp_path, "kineto", *ranks)) == [("expert_imbalance", approx(2), 1, ANY)]


def test_routing_is_priced_from_a_capture_where_there_is_no_timing(tmp_path):
    def served(rank, turn):
        return 200 + (50 + 20 * turn) * (1 if rank else -1)

    ranks = in_turns(
        lambda rank, turn: [("flash_fwd", 1000, 0), ("m_grouped_gemm", 100 + 5 * served(rank, turn), 0)], labels=True
    )
    write(tmp_path / PROFILES, "kineto", *ranks)
    dispatch = [(3, turn, 0, 0, rank, 2 * rank, served(rank, turn), 400) for turn in range(4) for rank in range(2)]
    (row,) = routing_cost(Source(runs.write(tmp_path, {"dispatch": dispatch}, {"ep": 2}, settings=None))).rows
    assert (row["us_per_assignment"], row["fixed_ms"], row["cost_ms"], row["rank"]) == approx((5, 0.1, 1.6, 1))


def test_a_pipeline_that_waits_for_its_transfers_has_a_bubble(tmp_path):
    first, second = Process(100, 0, 0, 2), Process(101, 1, 1, 2)
    first.kernel("embed_gemm", 0, 1000, -9).kernel(SEND_RECV, 1000, 1010, -5).range("send_forward", -7, -4)
    first.kernel(SEND_RECV, 1010, 2020, -1).range("recv_backward", -3, 0)
    second.kernel(SEND_RECV, 0, 1010, -9).range("recv_forward", -11, -8).kernel("head_gemm", 1010, 2010, -5)
    second.kernel(SEND_RECV, 2010, 2020, -1).range("send_backward", -3, 0)
    assert causes(write(tmp_path, "kineto", first, second)) == [("pipeline_bubble", approx(1), None, None)]


def test_a_capture_that_is_cut_short_or_lacks_launches_is_bad(tmp_path):
    host = Process().kernel(GEMM, 0, 1000, -9).kernel(GEMM, 1000, 2000, -5).kernel(GEMM, 2000, 3000, -1)
    (tmp_path / "cut.json").write_text(json.dumps(host.document())[:-80])
    assert causes(tmp_path / "cut.json") == [("bad_capture", None, None, None)]
    unlaunched = write(tmp_path / "bare", "nsight", Process().kernel(GEMM, 0, 1000).kernel(GEMM, 5000, 6000))
    assert causes(unlaunched) == [("unexplained", approx(4), 0, None), ("bad_capture", None, None, None)]
    assert "launch_bound, host_stall, host_sync (needs" in " ".join(diagnose(Source(unlaunched)).notes)


def test_a_step_that_the_capture_cuts_off_is_bad(tmp_path):
    host = Process().range("step=7", -20, None).kernel(GEMM, 0, 1000, -9)
    assert causes(write(tmp_path, "nsight", host)) == [("bad_capture", None, 0, None)]
