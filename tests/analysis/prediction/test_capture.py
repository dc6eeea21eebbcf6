"""Predictions from captures of other trainers. Times are microseconds."""

import pytest

from moescope.analysis.diagnosis.whatif import whatif
from moescope.analysis.sources.source import Source
from moescope.planning.errors import CannotAnswer
from tests.analysis.traces import ALL_REDUCE, FORMATS, GEMM, Process, microseconds, write


def predict(folder, changes, *processes, format="kineto"):
    (row,) = whatif(Source(write(folder, format, *processes)), changes=changes.split()).rows
    return microseconds(row, "measured_ms", "predicted_ms")


@pytest.mark.parametrize("format", FORMATS)
def test_a_queued_kernel_saves_its_time_until_the_host_is_the_limit(tmp_path, format):
    job = Process().kernel(GEMM, 100, 500, launch=90).kernel("norm", 500, 600, launch=250)
    assert predict(tmp_path / "a", "faster.kernel.gemm=2", job, format=format) == (500, 300)
    assert predict(tmp_path / "b", "faster.kernel.gemm=100", job, format=format) == (500, 250)


def test_a_launch_bound_job_gains_from_its_host_and_not_from_its_kernels(tmp_path):
    job = Process().kernel(GEMM, 100, 110, launch=100).kernel(GEMM, 300, 310, launch=300).kernel("x", 500, 510, 500)
    assert predict(tmp_path / "a", "faster.kernel.gemm=10", job) == (410, 410)
    assert predict(tmp_path / "b", "faster.host=4", job) == (410, 110)
    report = whatif(Source(write(tmp_path / "c", "kineto", job)), changes=["faster.kernel.gemm=10"])
    assert "The step hardly changes" in " ".join(report.notes)


def test_a_sync_passes_the_gain_on_to_later_launches(tmp_path):
    job = Process().kernel(GEMM, 100, 500, launch=90).call("cudaStreamSynchronize", 95, 505)
    assert predict(tmp_path, "faster.kernel.gemm=2", job.kernel("norm", 600, 700, launch=590)) == (600, 400)


def test_hidden_communication_comes_out_from_under_faster_compute(tmp_path):
    job = Process().kernel(GEMM, 100, 500, launch=10).kernel(ALL_REDUCE, 100, 400, launch=20, stream=9)
    job.kernel("norm", 500, 600, launch=30)
    assert predict(tmp_path / "a", "faster.link=3", job) == (500, 500)
    report = whatif(Source(write(tmp_path / "b", "kineto", job)), changes=["faster.kernel.gemm=4"])
    assert microseconds(report.rows[0], "predicted_ms") == (400,)
    assert "the step takes 0.300 ms" in " ".join(report.notes)


@pytest.mark.parametrize(
    ("changes", "predicted"), [("faster.rank.0=2", 600), ("faster.rank.1=4", 475), ("faster.link=2", 550)]
)
def test_a_collective_waits_for_its_last_member(tmp_path, changes, predicted):
    ranks = [
        Process(100 + rank, rank, rank, 2)
        .kernel(GEMM, 100, arrives, launch=10)
        .kernel(ALL_REDUCE, arrives, 600, launch=20)
        .kernel("copy", 600, 700, launch=30)
        for rank, arrives in enumerate((375, 500))
    ]
    assert predict(tmp_path, changes, *ranks) == (600, predicted)


def test_on_a_cpu_an_operator_saves_its_own_time(tmp_path):
    job = Process().operator("aten::linear", 100, 600).operator("aten::mm", 150, 550)
    assert predict(tmp_path, "faster.kernel.aten::mm=2", job) == (500, 300)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("parallel.pp=2", "only the faster"),
        ("faster.kernel.attention=2", "moescope kernels"),
        ("faster.link=2", "no communication kernels"),
        ("faster.stage.mlp=2", "no such labels"),
        ("faster.host=2", "no launch records"),
    ],
)
def test_a_change_to_what_the_capture_lacks_is_refused(tmp_path, changes, message):
    with pytest.raises(CannotAnswer, match=message):
        predict(tmp_path, changes, Process().kernel(GEMM, 100, 500))


def test_real_captures_gain_only_where_their_time_goes(shared):
    def change_pct(name, change):
        return whatif(Source(shared / "traces/kineto" / name), changes=[change]).rows[0]["change_pct"]

    # It exposes 8.2 ms of real transfers in 299.8, so halving them saves up to 1.4%.
    assert -1.4 < change_pct("../nsight/h100_before.sqlite", "faster.link=2") < -0.5
    assert change_pct("h800_deepseek_dualpipe.json.gz", "faster.link=2") > -5  # 96% of it is hidden.
    assert change_pct("b200_eager.json.gz", "faster.host=2") < -30  # It is idle for 86% of the time.
