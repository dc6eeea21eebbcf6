"""The sentence that leads an answer is of the whole selection, however few rows are shown."""

import pytest

from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.kernels import heavy_kernels, kernel_callers, kernel_spread
from moescope.analysis.timeline.ranges import range_times
from moescope.planning.errors import CannotAnswer
from tests.analysis.traces import Process, write


@pytest.fixture
def source(tmp_path):
    """`gemm` takes 30 and 10 µs, and `copy` 60 µs with no launch record."""
    process = Process().range("forward", 0, 8).kernel("gemm", 10, 40, launch=5).kernel("gemm", 50, 60, launch=45)
    process.activity.append(("kernel", "copy", 100, 160, 9, 99, {}))
    return Source(write(tmp_path, "kineto", process))


def test_a_ranking_gives_the_share_of_all_kernel_time(source):
    assert heavy_kernels(source, top=1).headline == "The heaviest is copy: 0.060 ms, or 60% of the total."
    assert heavy_kernels(source, match="GE").headline == "The heaviest is gemm: 0.040 ms, or 40% of the total."
    assert heavy_kernels(source, by="stream").headline.startswith("The heaviest is rank 0, stream 9: 0.060 ms")


def test_one_kernel_has_its_median_and_its_largest_caller(source):
    assert kernel_spread(source, "gemm").headline == "In 2 calls the median is 20.0 µs, and the longest 30.0 µs."
    assert kernel_callers(source, "gemm", top=1).headline.endswith("forward, with 75% of its time.")
    with pytest.raises(CannotAnswer, match="no kernel named gem "):
        kernel_spread(source, "gem")


def test_kernels_in_no_range_are_not_called_the_heaviest_range_and_get_a_note_that_shows(source):
    report = range_times(source)
    assert report.headline == "The heaviest range is forward: 0.030 ms of kernels in 1 instance."
    assert report.notes[1].startswith("1 of 3 kernels have no launch record")
