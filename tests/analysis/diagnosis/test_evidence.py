"""What `diagnose` may and may not conclude from a capture. Times are microseconds."""

import gzip
import random
import re

import pytest
from pytest import approx

from moescope.analysis.questions import Source, diagnose, stragglers
from moescope.analysis.timeline.steps import summary
from tests.analysis.diagnosis.test_captures import in_turns
from tests.analysis.traces import ALL_REDUCE, GEMM, Process, write


def diagnosed(folder, *processes):
    return diagnose(Source(write(folder, "kineto", *processes)))


def on_a_wrong_clock(ahead_us, seconds=20):
    """In each second rank 0 reaches a collective 1 ms after rank 1, whose clock is `ahead_us(second)` ahead."""
    ranks = [Process(100 + rank, rank, rank, 2) for rank in range(2)]
    for second in range(seconds):
        for process, at, arrives in ((ranks[0], 0, 900_000), (ranks[1], ahead_us(second), 899_000)):
            at += second * 10**6
            process.kernel(GEMM, at, at + arrives, launch=at - 20)
            process.kernel(ALL_REDUCE, at + arrives, at + 950_000, launch=at - 10)
    return ranks


def test_a_clock_that_drifts_is_fitted(tmp_path):
    report = stragglers(Source(write(tmp_path, "kineto", *on_a_wrong_clock(lambda second: 7000 + 200 * second))))
    late = report.rows[0]
    assert (late["rank"], late["times_last"], late["others_wait_ms"]) == (0, 20, approx(20, rel=0.02))
    assert "by up to 200 µs a second" in " ".join(report.notes)


def test_a_clock_that_wanders_is_said_to_be_beyond_fitting(tmp_path):
    ranks = on_a_wrong_clock(lambda second: random.Random(second).randrange(20_000))
    assert "cannot be aligned" in " ".join(diagnosed(tmp_path, *ranks).notes[:2])


def test_a_healthy_job_is_told_where_its_time_goes(tmp_path):
    job = Process().kernel(GEMM, 0, 6000, -9).kernel("flash_fwd", 6000, 9000, -5).kernel("nvjet", 9000, 10_000, -1)
    report = diagnosed(tmp_path, job)
    assert report.rows == [] and "gemm, with 70%" in report.headline and f"{GEMM}, with 60%" in report.headline


def test_fp32_products_are_priced_from_the_peaks(tmp_path):
    """An H100 has 67 TFLOP/s in fp32, and 989.5 in bf16."""
    job = Process().kernel("ampere_sgemm_128x64_tn", 0, 8000, -9).kernel(GEMM, 8000, 10_000, -5)
    (row,) = diagnosed(tmp_path, job).rows
    assert (row["cause"], row["cost_ms"]) == ("fp32_compute", approx(8 * (1 - 67 / 989.5), rel=0.01))


def test_a_gpu_without_tensor_cores_is_not_told_to_leave_fp32(tmp_path):
    assert diagnosed(tmp_path, Process().kernel("maxwell_sgemm_128x64_tn", 0, 8000, -9)).rows == []


def test_a_launch_that_stalls_is_not_blamed_on_the_job_s_python(tmp_path):
    job = Process().kernel(GEMM, 0, 1000, launch=-9).kernel(GEMM, 6000, 7000, launch=(1000, 6000))
    (row,) = diagnosed(tmp_path, job).rows
    assert row["cause"] == "host_stall" and "first launch loads it" in row["action"]


@pytest.mark.parametrize(("format", "states_its_size"), [("kineto", True), ("nsight", False)])
def test_where_the_job_s_size_is_unknown_a_transfer_may_be_a_wait_for_other_nodes(tmp_path, format, states_its_size):
    ranks = in_turns(lambda rank, turn: [(GEMM, 1000, 0)], transfer=500)
    (row,) = diagnose(Source(write(tmp_path, format, *ranks))).rows
    assert row["cause"] == "exposed_comm"
    assert ("waiting for the others instead" in row["evidence"]) != states_its_size


@pytest.mark.parametrize("reads_counts_back", [True, False])
def test_experts_in_a_python_loop_want_a_grouped_gemm(tmp_path, reads_counts_back):
    layer = ["rms_norm", GEMM, "flash_fwd", GEMM, "rms_norm", GEMM, "gatherTopK"]
    layer += ["indexSelect", GEMM, "silu_kernel", GEMM, "index_add"] * 16
    job = Process()
    for index, name in enumerate(layer * 4):
        job.kernel(name, 50 * index, 50 * index + 25, launch=50 * index)
        if reads_counts_back and name == "index_add":
            job.call("cudaStreamSynchronize", 50 * index + 1, 50 * index + 26)
    actions = [row["action"] for row in diagnosed(tmp_path, job).rows]
    assert "as one grouped GEMM" in actions[0] and "--set" not in " ".join(actions)


@pytest.mark.parametrize(
    ("name", "renamed", "layers"),
    [
        ("b300_qwen3_moe", "fmhaSm100fKernel_Qkv|PagedKv|bmm_Bfloat16_", 48),
        ("h200_deepep_overlap", "(?i)flash|attn|attention|_mla_", 0),  # Its two microbatches make 122 repeats.
    ],
)
def test_under_new_names_layers_are_found_by_their_repeats_or_withdrawn(shared, tmp_path, name, renamed, layers):
    text = gzip.decompress((shared / "captures" / name / "rank0.json.gz").read_bytes()).decode()
    (tmp_path / "renamed.json").write_text(re.sub(renamed, "new", text))
    found = Source(tmp_path / "renamed.json").query("kernels", "SELECT DISTINCT layer FROM kernels WHERE layer >= 0")
    assert sorted(found["layer"].to_pylist()) == list(range(layers))


def test_of_two_profiler_cycles_in_one_file_the_last_is_answered_for(tmp_path):
    job = Process()
    for step, at, length in ((3, 0, 2000), (4, 2000, 2000), (13, 10**6, 1000), (14, 10**6 + 1000, 1000)):
        job.range(f"ProfilerStep#{step}", at, at + length).kernel(GEMM, at + 10, at + length, launch=at + 5)
    source = Source(write(tmp_path, "kineto", job))
    report = summary(source)
    assert report.rows[0]["step_ms"] == approx(1) and "(3-4)" in report.notes[0] and "--step" in report.notes[0]
    assert diagnose(source).rows == []


def test_waits_for_a_rank_whose_file_is_missing_are_no_finding(tmp_path):
    waiting, _ = in_turns(lambda rank, turn: [(GEMM, 1000 + 900 * rank, 0)])
    assert [row["cause"] for row in diagnosed(tmp_path, waiting).rows] == ["bad_capture"]
