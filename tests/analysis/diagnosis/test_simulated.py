"""Jobs from the benchmark's simulator, which shares no code with the product and knows each fault's true cost."""

import re
from dataclasses import replace

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pytest import approx

from benchmarks.simulator.jobs import Fault, Job, draw_job
from benchmarks.simulator.run_folder import write_run
from benchmarks.simulator.timeline import Playback, true_costs
from benchmarks.wide import Score, diagnose_job
from moescope.analysis.questions import Source, diagnose, routing_cost, stragglers, whatif
from moescope.analysis.step import timing
from moescope.analysis.timeline.stages import stage_times

SMALL_SEEDS = [seed for seed in range(60) if draw_job(seed).ranks <= 16]
PIPED = Job(1, pp=2, dp=6, ep=4, microbatches=12, stage_layers=(2, 2), experts=16)


@pytest.mark.parametrize(
    ("seed", "form"),
    [
        *((seed, "run") for seed in SMALL_SEEDS[:12]),
        *((seed, "capture") for seed in SMALL_SEEDS[:3]),
        *(pytest.param(seed, "capture", marks=pytest.mark.exhaustive) for seed in SMALL_SEEDS[3:]),
    ],
)
def test_faults_are_named_costs_fit_in_the_step_and_whatif_agrees(tmp_path, seed, form):
    job, rows = diagnose_job(draw_job(seed), form, tmp_path)
    score, source = Score(), Source(tmp_path / form)
    score.add(job, rows)
    assert score.named == score.faults and not score.accusing_jobs and not score.false_alarms

    causes = list(dict.fromkeys(row["cause"] for row in rows))
    for count in range(len(causes) + 1):
        (row,) = whatif(source, changes=[f"fix={cause}" for cause in causes[:count]]).rows
        costs = sum(found["cost_ms"] for found in rows if found["cause"] in causes[:count])
        assert row["replayed_ms"] - row["predicted_ms"] == approx(costs, abs=0.001)
    assert costs < row["measured_ms"] == approx(Playback(job).step_ms, rel=0.01)


def test_a_rank_that_a_slower_one_hides_has_a_row_and_their_peers_are_not_charged(tmp_path):
    job = replace(PIPED, faults=(Fault("slow_rank", 2.0, (5,)), Fault("slow_rank", 1.3, (40,))))
    source, truth = Source(write_run(Playback(job), tmp_path)), true_costs(job)
    found = [(row["rank"], row["cost_ms"]) for row in diagnose(source).rows]
    assert found == [(fault.ranks[0], approx(cost, rel=0.05)) for fault, cost in truth.items()]
    (alone,) = whatif(source, changes=["fix=slow_rank.5"]).rows
    assert alone["replayed_ms"] - alone["predicted_ms"] == approx(found[0][1])
    assert max(row["per_step_ms"] for row in stragglers(source).rows[2:]) < 0.02 * found[0][1]


def test_two_causes_that_hide_each_other_are_both_named(tmp_path):
    job, rows = diagnose_job(draw_job(1019), "capture", tmp_path)  # Alone, uneven batches and a pause gain 3% each.
    assert {row["cause"] for row in rows} == {fault.cause for fault in job.faults}
    assert sum(row["cost_ms"] for row in rows) == approx(sum(true_costs(job).values()), rel=0.05)


@pytest.mark.parametrize("form", ["run", "capture"])
@pytest.mark.parametrize(("seed", "fault"), [(1, Fault("slow_rank", 1.13, (2,))), (5, Fault("uneven_batches", 0.5))])
def test_two_causes_that_gain_nothing_alone_are_priced_together(tmp_path, form, seed, fault):
    job = Job(seed, pp=1, dp=8, ep=1, microbatches=6, stage_layers=(2,), experts=16, steps=1, faults=(fault,))
    job = replace(job, faults=(fault, Fault("gc_pause", true_costs(job)[fault])))
    step_ms = Playback(job).step_ms
    assert all(Playback(job, [one]).step_ms > 0.975 * step_ms for one in job.faults)
    _, (first, second) = diagnose_job(job, form, tmp_path)
    assert {first["cause"], second["cause"]} == {fault.cause, "gc_pause"}
    both_ms = first["cost_ms"] + second["cost_ms"]
    assert both_ms == approx(step_ms - Playback(job, job.faults).step_ms, rel=0.1)
    assert f"It and {second['cause']} hide each other: fixing both gains {both_ms:.1f} ms" in first["evidence"]


def test_a_small_cause_that_hides_nothing_gets_no_row_beside_two_that_do(tmp_path):
    faults = Fault("uneven_batches", 0.5), Fault("gc_pause", 58), Fault("input_stall", 8)
    job = Job(5, pp=1, dp=8, ep=1, microbatches=6, stage_layers=(2,), experts=16, steps=1, faults=faults)
    _, rows = diagnose_job(job, "run", tmp_path)
    assert {row["cause"] for row in rows} == {"uneven_batches", "gc_pause"}


def test_two_slow_ranks_among_eight_do_not_pass_for_noise(tmp_path):
    faults = Fault("slow_rank", 2.0, (1,)), Fault("slow_rank", 1.6, (4,))
    job = Job(1, pp=1, dp=8, ep=1, microbatches=8, stage_layers=(2,), experts=16, faults=faults)
    _, rows = diagnose_job(job, "capture", tmp_path)
    assert [(row["cause"], row["rank"]) for row in rows] == [("slow_rank", 1), ("slow_rank", 4)]


def test_ranks_with_hot_experts_are_not_slow_for_an_optimizer_that_ran_long_by_chance(tmp_path):
    _, rows = diagnose_job(draw_job(7125), "capture", tmp_path)
    assert [row["cause"] for row in rows] == ["expert_imbalance"]


def test_a_node_whose_ranks_are_slow_together_is_named(tmp_path):
    job = replace(PIPED, faults=(Fault("slow_rank", 1.5, tuple(range(8, 16))),))
    rows = diagnose(Source(write_run(Playback(job), tmp_path))).rows
    assert sorted(row["rank"] for row in rows) == list(range(8, 16))
    assert all("node of ranks 8-15" in row["action"] for row in rows)
    assert sum(row["cost_ms"] for row in rows) == approx(*true_costs(job).values(), rel=0.05)


def test_one_very_slow_rank_does_not_share_its_cost_with_slightly_slow_neighbours(tmp_path):
    job = replace(PIPED, faults=(Fault("slow_rank", 4.0, (8,)), Fault("slow_rank", 1.2, tuple(range(9, 16)))))
    first, *others = diagnose(Source(write_run(Playback(job), tmp_path))).rows
    assert first["rank"] == 8 and "node" not in first["action"]
    assert first["cost_ms"] > 5 * sum(row["cost_ms"] for row in others)


def test_a_heavy_stage_comes_with_the_layers_to_move(tmp_path):
    (row,) = diagnose(Source(write_run(Playback(replace(PIPED, dp=1, stage_layers=(5, 3))), tmp_path))).rows
    assert (row["cause"], row["rank"]) == ("uneven_stages", 0) and "4, 4 layers instead of 5, 3" in row["action"]


def test_a_wait_that_nothing_explains_is_a_finding_of_its_own(tmp_path):
    """In one step of four, all ranks stand still for 400 ms before the optimizer."""
    run = write_run(Playback(replace(PIPED, dp=1)), tmp_path)
    for part in (run / "timing").iterdir():
        rows = pq.read_table(part)
        late = pc.and_(pc.equal(rows["step"], 12), pc.equal(rows["stage"], "optimizer")).to_numpy()
        for name in ("start_ns", "end_ns"):
            rows = rows.set_column(rows.column_names.index(name), name, [rows[name].to_numpy() + 400_000_000 * late])
        pq.write_table(rows, part)
    (part,) = (run / "metrics").iterdir()
    rows = pq.read_table(part)
    seconds = rows["step_time_s"].to_numpy() + 0.4 * (rows["step"].to_numpy() == 12)
    pq.write_table(rows.set_column(rows.column_names.index("step_time_s"), "step_time_s", [seconds]), part)
    (finding,), (row,) = diagnose(Source(run)).rows, whatif(Source(run)).rows
    assert (finding["cause"], finding["cost_ms"]) == ("unexplained", approx(100, rel=0.05))
    assert row["replay_error_pct"] == approx(-finding["share_pct"], abs=1)


@pytest.mark.parametrize("slow", [True, False])
def test_uneven_batches_neither_hide_a_slow_rank_nor_make_one_of_a_busy_rank(tmp_path, slow):
    """A capture has no token counts, and attention varies with the batch. The optimizer's time tells the two apart."""
    fault = Fault("slow_rank", 1.7, (7,)) if slow else Fault("expert_imbalance", 2.0, (7,))
    faults = (Fault("uneven_batches", 0.5), fault)
    job = Job(2, pp=1, dp=1, ep=16, microbatches=4, stage_layers=(3,), experts=64, experts_ms=4, faults=faults)
    _, rows = diagnose_job(job, "capture", tmp_path)
    assert {(row["cause"], row["rank"]) for row in rows if row["cause"] != "uneven_batches"} == {(fault.cause, 7)}


@pytest.mark.parametrize("seed", [7015, 7155])
def test_a_slow_rank_that_happens_to_get_short_batches_is_told_by_its_optimizer(tmp_path, seed):
    job, rows = diagnose_job(draw_job(seed), "capture", tmp_path)
    slow = {rank for fault in job.faults if fault.cause == "slow_rank" for rank in fault.ranks}
    assert {row["rank"] for row in rows if row["cause"] == "slow_rank"} == slow
    assert "expert_imbalance" not in [row["cause"] for row in rows]


def test_a_cost_that_the_causes_above_hide_says_what_it_gains_alone(tmp_path):
    job, rows = diagnose_job(draw_job(2047), "capture", tmp_path)  # A pause falls while all wait for a slow node.
    truth = {fault.cause: cost for fault, cost in true_costs(job).items()}
    assert list(dict.fromkeys(row["cause"] for row in rows)) == list(truth) == ["exposed_comm", "gc_pause", "slow_rank"]
    slow = [row for row in rows if row["cause"] == "slow_rank"]
    assert sum(row["cost_ms"] for row in slow) == approx(truth["slow_rank"], rel=0.05)
    alone_ms = Playback(job).step_ms - Playback(job, job.faults[-1:]).step_ms
    assert f"Removing only this cause gains {alone_ms:.2f} ms" in slow[0]["evidence"]
    assert "Removing only" not in rows[0]["evidence"]


@pytest.mark.parametrize("slow", range(4))
def test_with_two_stages_and_two_pipelines_a_slow_ranks_diagonal_opposite_is_not_accused(tmp_path, slow):
    faults = (Fault("uneven_batches", 0.5), Fault("slow_rank", 1.6, (slow,)))
    job = Job(slow, pp=2, dp=2, ep=1, microbatches=12, stage_layers=(2, 2), experts=16, faults=faults)
    _, rows = diagnose_job(job, "run", tmp_path)
    assert [row["rank"] for row in rows if row["cause"] == "slow_rank"] == [slow]


def test_a_slow_rank_that_moves_its_stages_median_accuses_no_other_stage(tmp_path):
    _, rows = diagnose_job(draw_job(4183), "capture", tmp_path)
    (row,) = (row for row in rows if row["cause"] == "slow_rank")
    assert row["rank"] == 3 and float(re.search(r"takes ([\d.]+)×", row["evidence"])[1]) == approx(1.85, rel=0.05)


@pytest.mark.parametrize(
    ("stage_layers", "fault", "suspected"),
    [((2, 2, 2, 2), Fault("slow_rank", 1.9, (4, 5)), True), ((2, 2, 4, 2), Fault("uneven_stages", 1, (4, 5)), False)],
)
def test_a_stage_whose_every_layer_is_slow_has_its_devices_suspected(tmp_path, stage_layers, fault, suspected):
    job = Job(0, pp=4, dp=2, ep=1, microbatches=36, stage_layers=stage_layers, experts=16, faults=(fault,))
    _, rows = diagnose_job(job, "run", tmp_path)
    assert (rows[0]["cause"], rows[0]["rank"]) == ("uneven_stages", 4)
    assert ("its devices are slow" in rows[0]["action"]) == suspected


def test_a_cause_under_its_threshold_does_not_hide_a_large_one(tmp_path):
    job, rows = diagnose_job(draw_job(4063), "capture", tmp_path)  # A short pause falls beside the longest batch.
    truth = {fault.cause: cost for fault, cost in true_costs(job).items()}
    assert {row["cause"]: row["cost_ms"] for row in rows} == approx(truth, rel=0.05)


def test_slow_ranks_do_not_bend_the_cost_of_an_assignment_and_so_accuse_a_busy_rank(tmp_path):
    faults = (Fault("slow_rank", 2.2, (1,)), Fault("slow_rank", 2.0, (6,)), Fault("expert_imbalance", 1.6, (5,)))
    job = Job(3, pp=1, dp=1, ep=8, microbatches=7, stage_layers=(3,), experts=32, faults=faults)
    _, rows = diagnose_job(job, "run", tmp_path)
    assert {(row["cause"], row["rank"]) for row in rows} == {(fault.cause, *fault.ranks) for fault in faults}
    true_us = 1e3 * 3 * 0.9 * job.experts_ms / (job.tokens * job.top_k)  # Forward and backward, less the fixed tenth.
    slopes = routing_cost(Source(tmp_path / "run")).table["us_per_assignment"].to_pylist()
    assert slopes == approx([true_us] * 3, rel=0.05)


def test_the_questions_to_one_source_share_its_graph(tmp_path, monkeypatch):
    run = write_run(Playback(replace(PIPED, dp=1, faults=(Fault("slow_rank", 2.0, (5,)),))), tmp_path)
    questions, source = (stragglers, stage_times, whatif), Source(run)
    alone = [ask(Source(run)).rows for ask in questions]
    diagnose(source)
    monkeypatch.setattr(timing, "read_timing", lambda *_: pytest.fail("the graph was built again"))
    for ask, fresh in zip(questions, alone, strict=True):
        assert ask(source).rows == [approx(row) for row in fresh] != []
