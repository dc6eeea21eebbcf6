"""The simulator that judges `diagnose` is itself held to closed forms, and `diagnose` to a few of its jobs."""

from dataclasses import replace

import pytest

from benchmarks.simulator.jobs import Fault, Job
from benchmarks.simulator.timeline import Playback, true_costs
from tests.support import ROOT

QUIET = Job(0, 4, 2, 1, 8, (2,) * 4, 16, steps=1, attention_ms=50, experts_ms=50, noise=0, gap_ms=0)


def test_a_pipeline_takes_as_long_as_the_formula_for_1f1b_says():
    forward_and_backward_ms = 3 * 2 * (50 + 50)
    assert Playback(QUIET).step_ms == pytest.approx((8 + 4 - 1) * forward_and_backward_ms, rel=0.02)


def test_of_two_slow_ranks_the_slower_costs_only_its_excess_and_the_other_the_rest():
    slower, slow = Fault("slow_rank", 2, (0,)), Fault("slow_rank", 1.5, (5,))
    job = replace(QUIET, pp=1, dp=8, stage_layers=(2,), faults=(slow, slower))
    half_a_step = 0.5 * 8 * 3 * 2 * (50 + 50)
    assert list(true_costs(job)) == [slower, slow]
    assert list(true_costs(job).values()) == pytest.approx([half_a_step] * 2, rel=0.03)


def test_the_simulator_shares_no_code_with_the_product():
    files = list((ROOT / "benchmarks/simulator").glob("*.py"))
    lines = [line for file in files for line in file.read_text().splitlines() if "import " in line]
    assert len(files) > 3 and [line for line in lines if "moescope" in line] == []
