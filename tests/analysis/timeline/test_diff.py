import pytest

from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.diff import diff
from moescope.planning.errors import CannotAnswer
from tests.analysis.traces import GEMM, Process, microseconds, write
from tests.support import moescope

NOISY = [100, 112, 94, 105, 89, 100]


def stepped(lengths, extra=None, marked=True):
    """Each step is idle for 5, runs one GEMM of that length, and then 10 of an extra kernel."""
    job, ends = Process(), 0
    for index, length in enumerate(lengths):
        at, ends = ends, ends + 5 + length + (10 if extra else 0)
        job.range("stage=mlp phase=f", at + 1, at + 4).kernel(GEMM, at + 5, at + 5 + length, launch=at + 3)
        if marked:
            job.range(f"step={index + 1}", at, ends)
        if extra:
            job.range("extra work", at + 5, at + 9).kernel(extra, at + 5 + length, at + 15 + length, launch=at + 7)
    return job


@pytest.fixture
def pair(tmp_path):
    return lambda a, b: (Source(write(tmp_path / "a", "nsight", a)), Source(write(tmp_path / "b", "kineto", b)))


def test_changes_are_per_step_by_kernel_range_and_stage(pair):
    report = diff(*pair(stepped([100] * 2, "old"), stepped([150] * 4, "new")), fail_above=10)
    rows = {(row["kind"], row["name"]): (*microseconds(row, "a_ms", "b_ms"), row["verdict"]) for row in report.rows}
    assert rows == {
        ("step", "step"): (115, 165, "slower"),
        ("idle", "idle"): (5, 5, "same"),
        ("stage", "mlp f"): (100, 150, "slower"),
        ("stage", "unlabelled"): (10, 10, "same"),
        ("range", "extra work"): (10, 10, "same"),
        ("kernel", GEMM): (100, 150, "slower"),
        ("kernel", "old"): (10, None, "vanished"),
        ("kernel", "new"): (None, 10, "appeared"),
    }
    assert report.passed is False


def test_noise_is_welchs_interval_and_fails_no_gate(pair):
    report = diff(*pair(stepped(NOISY), stepped([length + 4 for length in NOISY])), by="step", fail_above=1)
    # Both variances are 326 / 5, so there are 10 degrees of freedom.
    assert report.rows[0]["noise_ms"] * 1000 == pytest.approx(2.228139 * (2 * 326 / 5 / 6) ** 0.5)
    assert (report.rows[0]["verdict"], report.passed) == ("noise", True)


def test_too_few_steps_to_tell_noise_from_change_pass_no_gate(pair):
    with pytest.raises(CannotAnswer, match="more steps"):
        diff(*pair(stepped([100, 140]), stepped([130, 190])), by="step", fail_above=5)


def test_unlike_captures_are_refused_until_forced(pair):
    a, b = pair(stepped([100] * 3), stepped([100] * 3, marked=False))
    with pytest.raises(CannotAnswer, match="only A marks its steps"):
        diff(a, b, by="step")
    assert "They are unlike: only A marks its steps." in diff(a, b, by="step", force=True).notes


def test_other_devices_and_rank_counts_are_unlike(tmp_path):
    one = Source(write(tmp_path / "one", "kineto", stepped([100])))
    second = stepped([100])
    second.pid, second.device = 200, 1
    with pytest.raises(CannotAnswer, match="1 rank and B has 2"):
        diff(one, Source(write(tmp_path / "two", "kineto", stepped([100]), second)), by="step")
    other = tmp_path / "other.json"
    other.write_text((tmp_path / "one/trace0.json").read_text().replace("H100 80GB HBM3", "B200"))
    with pytest.raises(CannotAnswer, match="B on NVIDIA B200"):
        diff(one, Source(other), by="step")


def test_a_step_that_the_capture_cut_off_is_named_and_left_out(tmp_path):
    job = stepped([100, 100]).range("step=3", 210, None).kernel(GEMM, 215, 220, launch=213)
    cut = Source(write(tmp_path / "cut", "nsight", job))
    report = diff(cut, cut, by="kernel")
    assert [microseconds(row, "a_ms") for row in report.rows] == [(105,), (100,)]
    assert any("Left out 1 step (3)" in note for note in report.notes)


def test_the_gate_exits_with_its_verdict(pair):
    a, b = (source.path for source in pair(stepped([100] * 3), stepped([120] * 3)))
    assert moescope("diff", a, b, "--by", "step", "--fail-above", 10, status=1).stdout.endswith("FAIL\n")
    assert moescope("diff", a, b, "--by", "step", "--fail-above", 25).stdout.endswith("PASS\n")


def test_captures_without_steps_are_compared_by_their_repeats_and_not_by_their_length(pair):
    def window(gemm_us):
        job = Process()
        for at in range(0, 3000 - gemm_us, gemm_us + 20):
            job.kernel(GEMM, at, at + gemm_us).kernel("norm", at + gemm_us, at + gemm_us + 20)
        return job

    report = diff(*pair(window(100), window(130)), fail_above=10)
    rows = {(row["kind"], row["name"], row["per"]): microseconds(row, "a_ms", "b_ms") for row in report.rows}
    assert rows == {
        ("repeat", "repeat", "repeat"): (120, 150),
        ("kernel", GEMM, "repeat"): (100, 130),
        ("kernel", "norm", "repeat"): (20, 20),
    }
    assert report.passed is False


def test_unequal_work_gets_no_verdict_and_passes_no_gate(pair):
    a, b = pair(stepped([100] * 3, marked=False), stepped([120] * 2, marked=False))
    whole, kernel = diff(a, b).rows
    assert (whole["kind"], whole["verdict"]) == ("capture", None)
    assert (kernel["per"], *microseconds(kernel, "a_ms", "b_ms"), kernel["verdict"]) == ("call", 100, 120, "slower")
    with pytest.raises(CannotAnswer, match="no equal work"):
        diff(a, b, fail_above=5)


def test_whole_captures_of_the_same_kernels_are_equal_work(pair):
    whole = diff(*pair(stepped([100], marked=False), stepped([120], marked=False))).rows[0]
    assert (whole["kind"], whole["verdict"]) == ("capture", "slower")


def test_a_real_window_that_holds_fewer_layers_is_slower(shared):
    before, after = (Source(shared / f"traces/nsight/h100_{name}.sqlite") for name in ("before", "after"))
    whole = diff(before, after).rows[0]
    # The same 300 ms hold 4,010 kernels before and 3,587 after.
    assert (whole["verdict"], whole["change_pct"]) == ("slower", pytest.approx(100 * (4010 / 3587 - 1), abs=2))
