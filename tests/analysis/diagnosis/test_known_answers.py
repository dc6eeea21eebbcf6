"""Public captures and retimed jobs. The expected figures are those of their folders' READMEs."""

import pytest
from pytest import approx

from benchmarks import retimed
from moescope.analysis.questions import Source, diagnose, diff, stage_times, stragglers
from moescope.analysis.timeline.steps import step_times, summary


@pytest.fixture(scope="module")
def capture(shared):
    return lambda name, **options: Source(shared / "captures" / name, **options)


def of_cause(report, cause):
    return [row for row in report.rows if row["cause"] == cause]


def advice(report):
    return " ".join(row["action"] for row in report.rows)


def layers(source):
    return sorted({row["layer"] for row in stage_times(source, by=["layer"]).rows} - {None})


def test_a_slow_loader_without_a_label_is_a_stall_in_the_system_call(capture):
    (row,) = diagnose(capture("unlabelled_loader.sqlite")).rows
    assert (row["cause"], row["cost_ms"]) == ("host_stall", approx(9600, rel=0.02))
    assert "in poll" in row["evidence"] and "loader" in row["action"] and "graphs" not in row["action"]


def test_an_operator_that_holds_the_host_is_named_with_the_late_rank(capture):
    source = capture("slow_operator")
    first = diagnose(source).rows[0]
    assert first["cause"] == "host_stall" and "aten::split_with_sizes" in first["evidence"]
    late = stragglers(source).rows[0]
    assert (late["rank"], late["times_last"], late["collectives"]) == (1, 12, 12)


@pytest.mark.parametrize("name", ["h200_one_graph", "h200_deepep_overlap", "b300_qwen3_moe"])
def test_a_job_that_is_a_graph_is_not_told_to_use_graphs(capture, name):
    report = diagnose(capture(name))
    assert not of_cause(report, "launch_bound") and "CUDA graphs" not in advice(report)


def test_two_overlapping_microbatches_pass_through_one_set_of_layers(capture):
    source = capture("h200_deepep_overlap")
    assert layers(source) == list(range(61))
    assert len({row["layer"] for row in stage_times(source).rows if row["stage"] == "mlp"}) == 58
    report = diagnose(source)
    assert not of_cause(report, "bad_capture") and "every rank" not in " ".join(report.notes)


def test_layers_are_found_among_kernels_of_unknown_names(capture):
    source = capture("b300_qwen3_moe")
    assert layers(source) == list(range(48))
    times = {row["stage"]: row["time_ms"] for row in stage_times(source, by=["stage"]).rows}
    assert times["mlp"] == approx(3.38 + 0.23, abs=0.01)  # With the kernel that sums each token's experts.


def test_a_sleeping_rank_costs_what_the_next_run_gained(capture):
    before, after = capture("sleeping_rank/before"), capture("sleeping_rank/after")
    (first,) = diagnose(before).rows
    assert (first["cause"], first["rank"], first["cost_ms"]) == ("host_stall", 2, approx(978, rel=0.03))
    assert diff(before, after, by="step").rows[0]["change_ms"] == approx(-978, rel=0.01)


def test_steps_that_overlap_on_the_gpu_have_their_period(capture):
    steady = [row["time_ms"] for row in step_times(capture("sleeping_rank/after")).rows if row["steady"]]
    assert steady == approx([139, 159], rel=0.02)


def test_two_runs_in_one_folder_are_answered_one_at_a_time(capture):
    last, first = summary(capture("sleeping_rank")), summary(capture("sleeping_rank", capture=1))
    assert last.rows == summary(capture("sleeping_rank/after")).rows and "--capture" in last.notes[0]
    assert first.rows == summary(capture("sleeping_rank/before")).rows


def test_only_the_hosts_that_freeze_are_named(capture):
    source = capture("a100_megatron_tp8")
    assert {(row["cause"], row["rank"]) for row in diagnose(source).rows} == {("host_stall", r) for r in (0, 6, 2)}
    assert {"attention", "dense_mlp"} <= set(stage_times(source).table["stage"].to_pylist())


def test_loading_a_model_is_start_up_and_fp32_products_are_named(capture):
    report = diagnose(capture("model_loading.sqlite"))
    assert report.rows[0]["cause"] == "fp32_compute" and "upper bound" in report.rows[0]["evidence"]
    assert not of_cause(report, "copy_bound")


def test_an_allocation_for_every_tensor_is_a_pool_that_is_off(capture):
    (row,) = diagnose(capture("no_allocator_pool")).rows
    assert "1,460" in row["evidence"] and "1,360" in row["evidence"]
    assert "caching allocator" in row["action"] and "ecompute" not in row["action"]


def test_three_slow_nodes_are_named_though_they_are_most_of_their_stage(shared):
    rows = of_cause(diagnose(Source(shared / "retimed/three_slow_nodes")), "slow_rank")
    assert sorted(row["rank"] for row in rows) == list(range(32, 56))


@pytest.mark.parametrize(
    ("name", "rank", "step", "share_pct"), [("turns_slow", 14, 20, 29), ("renamed_stage", 0, None, 51)]
)
def test_a_slow_rank_is_named_with_the_step_at_which_it_began(shared, name, rank, step, share_pct):
    (row,) = diagnose(Source(shared / "retimed" / name)).rows
    assert (row["cause"], row["rank"], row["step"]) == ("slow_rank", rank, step)
    assert row["share_pct"] == approx(share_pct, abs=1)


@pytest.mark.parametrize(
    ("job", "fault"),
    [
        ("uneven_sequences", retimed.Fault((22, 28, 37), 1.3, (4, 5, 7, 9, 12, 14, 15, 22, 24), slows_optimizer=False)),
        ("heavy_last_stage", retimed.Fault((2, 3), 1.6, tuple(range(12, 19)))),
    ],
    ids=["on_and_off_in_two_stages", "a_whole_stage_turns_slow"],
)
def test_ranks_that_are_slow_in_some_steps_are_named_and_no_others(shared, tmp_path, job, fault):
    retimed.write_job(shared / "jobs" / job, fault, {"pipeline": "idle", "layers": "blocks"}, tmp_path)
    rows = of_cause(diagnose(Source(tmp_path)), "slow_rank")
    assert {row["rank"]: row["step"] for row in rows} == dict.fromkeys(fault.ranks, fault.steps[0])
