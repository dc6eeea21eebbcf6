"""What a loop does between its steps' ranges is part of the step. Times are microseconds."""

import pytest
from pytest import approx

from moescope.analysis.questions import Source, diagnose, diff, whatif
from moescope.analysis.timeline.steps import summary
from tests.analysis.traces import FORMATS, GEMM, Process, write

WORK = 20_000


def loop(load, numbers=range(10, 16), loader=None, origin_us=10**6):
    """`for batch in loader:` opens a range, launches one product, and reads the loss back."""
    host = Process(rank=0, world_size=1, origin_us=origin_us)
    for index, number in enumerate(numbers):
        opens = index * (load + WORK) + load
        if loader:
            host.range(loader, opens - load, opens)
        host.range(f"iteration {number}", opens, opens + WORK)
        host.kernel(GEMM, opens + 10, opens + WORK - 10, launch=opens + 10)
        host.call("cudaStreamSynchronize", opens + 20, opens + WORK - 5)
    return host


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("loader", "cause"), [("data", "input_stall"), (None, "host_stall")])
def test_a_batch_that_is_loaded_before_the_range_opens_counts(tmp_path, format, loader, cause):
    source = Source(write(tmp_path, format, loop(30_000, loader=loader)))
    summarised = summary(source)
    assert summarised.rows[0]["step_ms"] == approx(50) == whatif(source).rows[0]["measured_ms"]
    assert any("includes the 30.000 ms" in note for note in summarised.notes)
    [finding] = diagnose(source).rows
    assert (finding["cause"], finding["cost_ms"]) == (cause, approx(30, rel=0.01))


def test_a_stall_in_no_named_place_is_not_guessed_at(tmp_path):
    [finding] = diagnose(Source(write(tmp_path, "kineto", loop(30_000)))).rows
    assert finding["action"].startswith("The capture does not show whether it loads a batch")


def test_a_loader_that_slows_down_fails_the_gate(tmp_path):
    quick, slow = (Source(write(tmp_path / str(load), "kineto", loop(load))) for load in (2_000, 30_000))
    report = diff(quick, slow, fail_above=5)
    rows = {row["kind"]: (row["a_ms"], row["b_ms"]) for row in report.rows}
    assert (rows["step"], rows["idle"]) == (approx((22, 50)), approx((2.02, 30.02)))
    assert report.passed is False


def test_the_time_between_two_files_is_the_profiler_s(tmp_path):
    cycles = loop(0, range(1, 4)), loop(0, range(4, 7), origin_us=10**8)
    source = Source(write(tmp_path, "kineto", *cycles))
    assert summary(source).rows[0]["step_ms"] == approx(20)
    assert diagnose(source).rows == []
