"""Captures of ordinary loops, which work between their steps' ranges and whose steps differ. Times are microseconds."""

import pytest
from pytest import approx

from moescope.analysis.questions import Source, critical_path, diagnose, diff, whatif
from moescope.analysis.selection import Selection
from moescope.analysis.timeline.steps import summary
from tests.analysis.traces import ALL_REDUCE, FORMATS, GEMM, Process, write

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


def queued(extra=lambda number: 0, extra_range=None, between=False, load=0):
    """Steps 10 to 17 launch two products of 1,000, and `extra` more. The host never waits for the GPU."""
    host, now, free = Process(rank=0, world_size=1), 0, 0

    def launch(count, name=GEMM):
        nonlocal now, free
        for _ in range(count):
            now += 10
            start = max(now, free)
            free = start + 1000
            host.kernel(name, start, free, launch=now)
        now += 1

    for number in range(10, 18):
        opens = now = now + load
        launch(2)
        closes = now
        launch(extra(number), "update")
        if extra_range and extra(number):
            host.range(extra_range, closes, now)
        host.range(f"ProfilerStep#{number}", opens, closes if between else now)
    return host


def test_steps_that_only_accumulate_gradients_are_whole(tmp_path):
    source = Source(write(tmp_path, "kineto", queued(lambda number: 8 * (number % 4 == 1))))
    summarised = summary(source)
    assert summarised.headline.endswith("the mean of 8 steps.")
    assert summarised.rows[0]["step_ms"] == approx(4, rel=0.01)
    assert diagnose(source).rows == []


@pytest.mark.parametrize("format", FORMATS)
def test_what_lies_between_the_chosen_steps_is_no_stall(tmp_path, format):
    source, chosen = Source(write(tmp_path, format, loop(0))), Selection(step="11,13-14")
    assert diagnose(source, chosen).rows == []
    on_path = {row["kind"]: row["max_saving_ms"] for row in critical_path(source, chosen, by="kind").rows}
    assert on_path["kernel"] == approx(19.98) and sum(on_path.values()) == approx(20)


@pytest.mark.parametrize("between", [False, True])
def test_an_evaluation_is_no_part_of_a_step(tmp_path, between):
    job = queued(lambda number: 30 * (number == 13), "stage=eval", between)
    source = Source(write(tmp_path, "kineto", job))
    assert summary(source).headline.endswith("the mean of 7 steps.")
    assert whatif(source).rows[0]["measured_ms"] == approx(2, rel=0.01)
    assert diagnose(source).rows == []


def test_one_long_step_is_named_beside_the_mean(tmp_path):
    source = Source(write(tmp_path, "kineto", queued(lambda number: 32 * (number == 13))))
    summarised = summary(source)
    assert summarised.rows[0]["step_ms"] == approx(6, rel=0.01)
    for report in (summarised, diagnose(source)):
        assert any(note.startswith("Step 13 takes 34.0 ms and the others 2.0.") for note in report.notes)


def test_kernels_that_are_launched_between_two_ranges_belong_to_the_next_step(tmp_path):
    a, b = (Source(write(tmp_path / str(n), "kineto", queued(lambda _, n=n: n, between=True))) for n in (1, 3))
    rows = {row["name"]: (row["a_ms"], row["b_ms"]) for row in diff(a, b).rows}
    assert (rows["step"], rows["update"]) == (approx((3, 5), rel=0.01), approx((1, 3)))


def test_the_gpu_is_not_idle_while_it_works_on_a_step_that_is_left_out(tmp_path):
    [finding] = diagnose(Source(write(tmp_path, "kineto", queued(load=5000)))).rows
    assert finding["cost_ms"] == approx(3, abs=0.05) and "idles for 3.0 ms per step" in finding["evidence"]


def test_a_wait_for_a_rank_that_marks_no_steps_is_no_slow_transfer(tmp_path):
    marking, late = Process(rank=0, world_size=2), Process(pid=200, device=1, rank=1, world_size=2)
    for number in range(4):
        at = 1000 * number
        marking.range(f"iteration {number}", at, at + 1000)
        for host, arrives in ((marking, at + 400), (late, at + 980)):
            host.kernel(GEMM, at + 5, arrives, launch=at + 5).kernel(ALL_REDUCE, arrives, at + 1000, launch=at + 9)
    [finding] = diagnose(Source(write(tmp_path, "kineto", marking, late))).rows
    assert finding["cause"] == "bad_capture" and "No step is marked on rank 1" in finding["evidence"]


def data_parallel(kernels, then=lambda host, at: at):
    """Four ranks run `kernels(rank, step)`, as pairs of name and length. They reduce gradients and wait for the GPU."""
    hosts, opens = [Process(pid=100 + 10 * rank, device=rank, rank=rank, world_size=4) for rank in range(4)], 0
    for number in range(8):
        arrivals = []
        for rank, host in enumerate(hosts):
            at = opens + 10
            for index, (name, length) in enumerate(kernels(rank, number)):
                host.kernel(name, at, at + length, launch=opens + 2 + 2 * index)
                at += length
            arrivals.append(at)
        reduced = max(arrivals) + 100
        for host, arrives in zip(hosts, arrivals, strict=True):
            host.kernel(ALL_REDUCE, arrives, reduced, launch=opens + 90)
            host.call("cudaStreamSynchronize", opens + 91, reduced + 1)
            closes = then(host, reduced + 2)
            host.range(f"iteration {number}", opens, closes)
        opens = closes
    return hosts


@pytest.mark.parametrize(
    ("kernels", "cost_ms", "rank"),
    [
        (lambda rank, step: [(GEMM, 1000)] * 10 + [("accuracy_kernel", 1000)] * 4 * (rank == 2), 4, 2),
        (lambda rank, step: [(GEMM, 1400 if rank == step % 4 else 1000)] * 10, 14 - 11, None),
    ],
    ids=["code of one rank", "long batches in turn"],
)
def test_ranks_that_wait_for_each_other_s_work_are_not_healthy(tmp_path, kernels, cost_ms, rank):
    [finding] = diagnose(Source(write(tmp_path, "kineto", *data_parallel(kernels)))).rows
    assert (finding["cause"], finding["cost_ms"], finding["rank"]) == ("unexplained", approx(cost_ms, rel=0.01), rank)
    assert finding["action"].startswith("No slow device explains it.")


def test_batches_that_are_long_on_all_ranks_at_once_cost_nothing(tmp_path):
    job = data_parallel(lambda rank, step: [(GEMM, 1000 + 400 * (step % 2))] * 10)
    assert diagnose(Source(write(tmp_path, "kineto", *job))).rows == []


def test_a_sync_s_finding_names_what_the_host_does_after_it_and_no_step_s_marker(tmp_path):
    def logs(host, at):
        host.range("log_metrics", at, at + 4000)
        return at + 4000

    job = data_parallel(lambda rank, step: [(GEMM, 1000)] * 10, logs)
    finding = diagnose(Source(write(tmp_path, "kineto", *job))).rows[0]
    assert finding["cause"] == "host_sync"
    assert f"before {GEMM} take longest" in finding["evidence"] and "above all in log_metrics" in finding["evidence"]
