"""Parallel jobs whose captures hold only kernels and steps: no stage, process group or peer. Times are microseconds."""

import pytest
from pytest import approx

from moescope.analysis.questions import Source, diagnose
from tests.analysis.traces import ALL_REDUCE, FORMATS, GEMM, SEND_RECV, Process, write

ATTENTION = "flash_fwd_kernel"


class Job:
    """Each rank has one stream, and a host that has launched a whole step before the step begins."""

    def __init__(self, size):
        self.ranks = range(size)
        self.hosts = [Process(100 + 10 * rank, rank, rank, size) for rank in self.ranks]
        self.free, self.launched, self.opens = [0.0] * size, [0.0] * size, 0.0

    def run(self, rank, name, length, end=None):
        start = self.free[rank]
        self.free[rank] = end or start + length
        self.launched[rank] += 0.01
        self.hosts[rank].kernel(name, start, self.free[rank], launch=(self.launched[rank] - 0.005, self.launched[rank]))

    def meet(self, ranks, name, length):
        end = max(self.free[rank] for rank in ranks) + length
        for rank in ranks:
            self.run(rank, name, None, end)

    def steps(self, count):
        for number in range(count):
            self.launched, self.free = [self.opens] * len(self.ranks), [self.opens + 20] * len(self.ranks)
            yield number
            self.meet(self.ranks, ALL_REDUCE, 100)
            for host in self.hosts:
                host.call("cudaDeviceSynchronize", self.opens + 19, self.free[0] + 1)
                host.range(f"iteration {number}", self.opens, self.free[0] + 2)
            self.opens = self.free[0] + 2


def diagnosed(folder, job, format="kineto"):
    return diagnose(Source(write(folder, format, *job.hosts)))


def found(report):
    return [(row["cause"], row["cost_ms"], row["rank"]) for row in report.rows]


def pipelined(layers, microbatches):
    """A layer takes 1,000 forward and 2,000 backward."""
    job, last = Job(len(layers)), len(layers) - 1
    for _ in job.steps(3):
        for length, stages, onward in ((500, job.ranks, 1), (1000, job.ranks[::-1], -1)):
            for rank in [*stages] * microbatches:
                for _ in range(layers[rank]):
                    job.run(rank, GEMM, length)
                    job.run(rank, ATTENTION, length)
                if 0 <= rank + onward <= last:
                    job.meet([rank, rank + onward], SEND_RECV, 30)
    return job


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("stages", [2, 4])
def test_sends_that_lie_layers_apart_are_a_pipeline_s(tmp_path, format, stages):
    report = diagnosed(tmp_path, pipelined([4] * stages, microbatches=3), format)
    assert found(report) == [("pipeline_bubble", approx(12 * (stages - 1), rel=0.02), None)]


def test_a_stage_with_more_layers_is_no_slow_device(tmp_path):
    assert [(cause, rank) for cause, _, rank in found(diagnosed(tmp_path, pipelined([4, 4, 4, 7], 24)))] == [
        ("uneven_stages", 3)
    ]


def test_calls_that_are_not_the_same_do_not_bend_the_clocks(tmp_path):
    """With one layer a stage, nothing tells these sends from an all-to-all. The middle ranks have twice as many."""
    source = Source(write(tmp_path, "kineto", *pipelined([1] * 4, microbatches=32).hosts))
    assert source.row("clocks", "SELECT max(abs(offset_ns)), max(abs(drift)), max(error_ns) FROM clocks") == [0, 0, 0]
    assert "slow_rank" not in diagnose(source).table["cause"].to_pylist()


def with_experts(load, exchange=SEND_RECV):
    """The experts run a kernel of no known class, for `load(rank, layer)` times 2,000."""
    job = Job(4)
    for _ in job.steps(4):
        for layer in range(8):
            for rank in job.ranks:
                job.run(rank, GEMM, 500)
                job.run(rank, ATTENTION, 500)
            job.meet(job.ranks, exchange, 50)
            for rank in job.ranks:
                job.run(rank, "acme_ffn", 2000 * load(rank, layer))
            job.meet(job.ranks, exchange, 50)
    return job


@pytest.mark.parametrize("exchange", [SEND_RECV, ALL_REDUCE])
def test_ranks_that_are_late_in_turn_within_a_step_are_not_healthy(tmp_path, exchange):
    job = with_experts(lambda rank, layer: 2.5 if rank == layer % 4 else 0.5, exchange)
    assert found(diagnosed(tmp_path, job)) == [("unexplained", approx(8 * 3, rel=0.02), None)]


def test_a_rank_whose_products_and_attention_keep_pace_is_no_slow_device(tmp_path):
    [finding] = diagnosed(tmp_path, with_experts(lambda rank, layer: 2 if rank == 3 else 1)).rows
    assert (finding["cause"], finding["rank"]) == ("unexplained", 3)
    assert "only some kernels are slower" in finding["action"]


def test_a_wait_for_another_group_in_the_gradients_reduction_is_no_transfer(tmp_path):
    """Pairs of ranks reduce after each layer, with the kernel in which all ranks then reduce their gradients."""
    job = Job(8)
    for _ in job.steps(4):
        for _ in range(12):
            for rank in job.ranks:
                job.run(rank, GEMM, 1300 if rank == 5 else 1000)
                job.run(rank, ATTENTION, 650 if rank == 5 else 500)
            for pair in range(4):
                job.meet([2 * pair, 2 * pair + 1], ALL_REDUCE, 80 + 7 * pair)
    assert found(diagnosed(tmp_path, job)) == [("slow_rank", approx(12 * 0.45, rel=0.03), 5)]
