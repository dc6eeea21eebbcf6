"""`diagnose` and `routing-cost` on runs whose costs were worked by hand."""

import json
import math
import shlex

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pytest import approx
from typer.testing import CliRunner

from moescope.analysis.diagnosis.diagnose import diagnose
from moescope.analysis.diagnosis.finding import Ask, Finding
from moescope.analysis.diagnosis.routing_cost import routing_cost
from moescope.analysis.diagnosis.verdict import verdict
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.stages import stage_times
from moescope.cli.main import app
from moescope.instrumentation import schema
from moescope.planning.errors import CannotAnswer
from tests.analysis.diagnosis import runs
from tests.analysis.diagnosis.runs import expert_parallel, pipeline


def causes(run, **options):
    """Each finding's cause, cost, rank and layer, once the command in its evidence has been seen to answer."""
    rows = diagnose(Source(run), **options).rows
    for row in rows:
        shown = CliRunner().invoke(app, [*shlex.split(row["command"])[1:], "--format", "json"], catch_exceptions=False)
        assert shown.exit_code == 0 and json.loads(shown.stdout)["rows"], row["command"]
        assert row["evidence"].endswith(row["command"]) and row["action"]
    return [(row["cause"], row["cost_ms"], row["rank"], row["layer"]) for row in rows]


def skewed(step, microbatch, layer):
    """In layer 1, rank 1 serves 120 to 180 assignments above the mean of 200: 150 on average, or 1.5 ms."""
    moved = (120 + 20 * microbatch) * (layer == 1)
    return 100 - moved // 2, 100 - moved // 2, 100, 100 + moved


def test_a_wait_for_a_prefetch_that_a_peer_starts_late_is_no_transfer(tmp_path):
    """Rank 1 waits 20 ms in its last gather, which is over before rank 0 gets to its own."""
    assert causes(runs.prefetching(tmp_path, pause_ms=30)) == [("gc_pause", approx(30, abs=0.2), 0, 0)]


def test_a_healthy_run_has_no_rows_and_the_notes_name_what_it_cannot_show(tmp_path):
    report = diagnose(Source(expert_parallel(tmp_path)))
    assert report.table.column_names[:6] == ["cause", "cost_ms", "rank", "layer", "evidence", "action"]
    assert report.rows == []
    unseen = " ".join(note for note in report.notes if "cannot show" in note)
    assert all(cause in unseen for cause in ("launch_bound", "copy_bound", "pipeline_bubble", "bad_capture"))
    assert "slow_rank" not in unseen and unseen.count("cannot show") == 1
    assert report.notes[0].startswith("Healthy: ")


def test_routing_cost_recovers_the_line_the_rank_and_the_expert(tmp_path):
    quiet, costly, _ = routing_cost(Source(expert_parallel(tmp_path, skewed))).rows
    assert (costly["us_per_assignment"], costly["fixed_ms"], costly["r2"]) == approx((10, 1, 1))
    assert (costly["cost_ms"], costly["wait_ms"], costly["rank_imbalance"]) == approx((4 * 1.5, 4 * 1.5, 1.75))
    assert (costly["rank"], costly["experts"]) == (1, "3 (2.5×)")
    assert quiet["cost_ms"] == 0
    assert causes(tmp_path) == [("expert_imbalance", approx(6), 1, 1)]


def test_waiting_that_overlap_hides_costs_nothing(tmp_path):
    """Each rank is the busiest once, by 2 ms, and computes on while its tokens travel back."""
    timing, counts = [], []
    for step, microbatch, rank in np.ndindex(6, 2, 2):
        began, place = 100 * step + (2 + 2 * rank) * microbatch, (step + 1, microbatch, 0, rank)
        busy = microbatch != rank
        for stage, start, end in (
            ("mlp", began, began + 2 + 2 * busy),
            ("combine", began + 2 + 2 * busy, 100 * step + 4 + 2 * microbatch),
        ):
            timing.append((*place, stage, "f", start * 10**6, end * 10**6, 0))
        counts.append((*place[:3], 0, rank, 2 * rank, 200 + 200 * busy, 300))
    (row,) = routing_cost(
        Source(runs.write(tmp_path, {"timing": timing, "dispatch": counts}, {"ep": 2}, settings=None))
    ).rows
    assert (row["wait_ms"], row["cost_ms"]) == approx((2, 0))


def test_on_one_process_the_cost_of_a_larger_ep_is_predicted_from_the_time_per_assignment(tmp_path):
    # The experts take 4 ms for 400 assignments, of which the second of two ranks would serve 300.
    rows = [(step, 0, 0, 0, "mlp", "f", step * 10**7, step * 10**7 + 4 * 10**6, 0) for step in range(1, 7)]
    counts = [
        (step, 0, 0, 0, 0, expert, (50, 50, 100, 200)[expert], 400) for step in range(1, 7) for expert in range(4)
    ]
    run = Source(runs.write(tmp_path, {"timing": rows, "dispatch": counts}, {}, settings=None))
    assert routing_cost(run).rows[0]["cost_ms"] == 0
    (row,) = routing_cost(run, ep=2).rows
    assert (row["us_per_assignment"], row["rank_imbalance"], row["cost_ms"], row["rank"]) == approx((10, 1.5, 2, 1))


def test_a_slow_rank_is_blamed_once_and_not_as_communication(tmp_path):
    # Twelve times attention and mlp, which take 2 + 3 ms, at half as long again.
    assert causes(expert_parallel(tmp_path, speed=(1.5, 1))) == [("slow_rank", approx(30), 0, None)]


def test_a_rank_that_is_slow_and_has_more_tokens_is_charged_for_each_apart(tmp_path):
    def throttled(step, rank, layer, stage):
        return 4 * (rank == 1 and layer == 1 and stage == "mlp")

    run = expert_parallel(tmp_path, skewed, throttled)
    assert causes(run) == [("slow_rank", approx(16), 1, 1), ("expert_imbalance", approx(6), 1, 1)]
    costly = routing_cost(Source(run)).rows[1]
    assert (costly["slowest_rank"], costly["slowest_extra_ms"]) == (1, approx(16))


def test_a_skew_that_never_varies_is_still_told_from_a_slow_rank(tmp_path):
    run = expert_parallel(tmp_path, lambda *_: (50, 50, 150, 150))
    assert causes(run) == [("expert_imbalance", approx(12), 1, 0)]


def test_time_that_is_not_linear_in_tokens_does_not_make_the_overloaded_rank_slow(tmp_path):
    """In layer 2 the slope near either rank's load explains 0.7 ms too little of the way from the mean."""

    def loads(step, microbatch, layer):
        more = 10 * ((step + microbatch) % 4)
        return (30, 35 - more, 170, 165 + more) if layer == 2 else runs.even(step, microbatch, layer)

    run = runs.expert_parallel(tmp_path, loads, lambda _, rank, *place: (-0.7, 0.7)[rank] * (place == (2, "mlp")))
    assert [(cause, rank, layer) for cause, _, rank, layer in causes(run)] == [("expert_imbalance", 1, 2)]


def test_without_token_counts_experts_that_alone_run_long_are_imbalance(tmp_path):
    run = expert_parallel(tmp_path, skewed, without=["dispatch", "load"], settings=None)
    assert causes(run) == [("expert_imbalance", approx(6), 1, 1)]
    with pytest.raises(CannotAnswer, match="dispatch"):
        routing_cost(Source(run))


def test_one_bad_step_does_not_make_a_slow_rank(tmp_path):
    run = expert_parallel(tmp_path, extra=lambda step, rank, layer, stage: 10 * (step == 5 and rank and stage == "mlp"))
    assert causes(run) == []


def test_a_slow_link_is_exposed_communication_with_settings_to_try(tmp_path):
    run = expert_parallel(tmp_path, link_ms=1, settings=["parallel.schedule=1f1b"])
    assert causes(run) == [("exposed_comm", approx(24), None, None)]
    assert diagnose(Source(run)).findings[0].changes == (
        ("parallel.schedule=dualpipev",), ("parallel.ep=1", "parallel.dp=2"), ("train.micro_batch=2",),
    )  # fmt: skip


def test_between_cpu_processes_an_ordinary_exchange_is_no_fault(tmp_path):
    assert causes(expert_parallel(tmp_path / "a", link_ms=1, device="cpu")) == []
    assert causes(expert_parallel(tmp_path / "b", link_ms=9, device="cpu"))[0][0] == "exposed_comm"


def test_a_stalled_loader_costs_its_stall_whichever_rank_it_strikes(tmp_path):
    def on_one(step, rank, layer, stage):
        return 20 * (stage == "data" and rank == 1)

    def by_turns(step, rank, layer, stage):
        return 20 * (stage == "data" and rank == step % 2)

    assert causes(expert_parallel(tmp_path / "a", extra=on_one)) == [("input_stall", approx(20.1), 1, None)]
    assert causes(expert_parallel(tmp_path / "b", extra=by_turns)) == [("input_stall", approx(20.1), None, None)]


@pytest.mark.parametrize("device", ["cpu", runs.GPU])
def test_pauses_count_once_when_together_and_twice_when_apart(tmp_path, device):
    def together(step, rank, layer, stage):
        return 30 * (stage == "gc" and layer == 2 and step % 2)

    def apart(step, rank, layer, stage):
        return 30 * (stage == "gc" and layer == rank and step % 2)

    assert causes(expert_parallel(tmp_path / "a", extra=together, device=device)) == [("gc_pause", approx(15), None, 2)]
    assert causes(expert_parallel(tmp_path / "b", extra=apart, device=device)) == [("gc_pause", approx(30), None, None)]


def test_a_pause_that_the_gpu_works_through_costs_nothing(tmp_path):
    stages = [(step, m, 0, 0, "attention", "f", (step * 10 + m) * 10**7, (step * 10 + m + 1) * 10**7, 0)
              for step in range(1, 7) for m in range(10)]  # fmt: skip
    pauses = [(step, None, None, 0, "gc", None, step * 10**8, step * 10**8 + 2 * 10**7, 0) for step in range(1, 7)]
    tables = {"timing": stages + pauses, "metrics": runs.metrics([5] * 6)}
    assert causes(runs.write(tmp_path / "gpu", tables, {})) == []
    assert causes(runs.write(tmp_path / "cpu", tables, {}, "cpu")) == [("gc_pause", approx(20), 0, 0)]


def test_too_few_microbatches_are_a_bubble_and_enough_are_not(tmp_path):
    few = pipeline(tmp_path / "few", 2, settings=["train.micro_batch=16", "parallel.schedule=1f1b"])
    assert causes(few) == [("pipeline_bubble", approx(10, abs=0.01), None, None)]
    assert diagnose(Source(few)).rows[0]["settings"] == "train.micro_batch=4"
    assert causes(pipeline(tmp_path / "enough", 8)) == []


def test_in_a_pipeline_a_slow_stage_differs_from_a_heavy_one(tmp_path):
    slow = pipeline(tmp_path / "slow", 8, layer_ms=(10, 20))
    assert causes(slow) == [("slow_rank", approx(80, abs=0.01), 1, None)]
    # The step takes 170 ms. With 15 ms on either stage it would take nine turns of that.
    heavy = pipeline(tmp_path / "heavy", 8, head_ms=10)
    assert causes(heavy) == [("uneven_stages", approx(35, abs=0.01), 1, None)]


def test_a_slow_stage_with_time_to_spare_is_not_blamed(tmp_path):
    assert causes(pipeline(tmp_path, 8, layer_ms=(14, 10), head_ms=4)) == []


def test_a_collapse_takes_over_the_imbalance_that_it_causes(tmp_path):
    def collapsing(step, microbatch, layer):
        return (400, 0, 0, 0) if layer == 2 and step >= 5 else runs.even(step, microbatch, layer)

    run = expert_parallel(tmp_path, collapsing)
    assert causes(run) == [("router_collapse", approx(4 * 2 * 4 / 6), 0, 2)]  # 2 ms a microbatch, in 4 of 6 steps.
    assert diagnose(Source(run)).rows[0]["step"] == 5


@pytest.mark.parametrize(("since", "found"), [(5, []), (2, [2])])
def test_young_routers_that_dip_together_have_not_collapsed_unless_one_is_stuck(tmp_path, since, found):
    def dipping(step, microbatch, layer):
        if step == 1:
            return runs.even(step, microbatch, layer)
        return (400, 0, 0, 0) if layer == 2 and step >= since else (395, 0, 5, 0)

    report = diagnose(Source(expert_parallel(tmp_path, dipping)))
    assert [row["layer"] for row in report.rows if row["cause"] == "router_collapse"] == found
    assert any("too early" in note for note in report.notes)


def noisy_curve(steps):
    return 3 + 8 / np.sqrt(1 + np.arange(steps) / 5) + np.random.default_rng(0).normal(0, 0.05, steps)


def test_a_spike_costs_the_steps_until_the_loss_is_back(tmp_path):
    losses = noisy_curve(1000)
    assert causes(runs.write(tmp_path / "calm", {"metrics": runs.metrics(losses)}, {})) == []
    losses[599:619] += 2
    run = runs.write(tmp_path / "spiked", {"metrics": runs.metrics(losses)}, {})
    assert causes(run) == [("loss_spike", approx(20 * 100 / 1000), None, None)]
    assert diagnose(Source(run)).rows[0]["step"] == 600
    assert causes(run, where=Selection(step="700-1000")) == []


@pytest.mark.parametrize(("norm", "found"), [(2, []), (38, ["loss_spike"])])
def test_a_jump_of_the_gradient_bears_out_a_rise_in_a_curve_too_rough_to_show_it(tmp_path, norm, found):
    losses = [5.56, 5.56, 5.54, 6.39, 5.27, 5.0, 5.15, 5.31, 5.39]
    rows = [(*row[:3], norm if row[0] == 4 else 2, *row[4:]) for row in runs.metrics(losses)]
    assert [row[0] for row in causes(runs.write(tmp_path, {"metrics": rows}, {}))] == found


@pytest.mark.parametrize("losses", [[5, 4.9, 4.8, math.nan], [math.inf]])
def test_a_loss_that_is_not_finite_is_a_spike(tmp_path, losses):
    (row,) = diagnose(Source(runs.write(tmp_path, {"metrics": runs.metrics(losses)}, {}))).rows
    assert (row["cause"], row["step"]) == ("loss_spike", len(losses))


@pytest.mark.parametrize(
    ("stage", "peak", "found"), [("mlp", 60e9, False), ("mlp", 78e9, True), ("out_of_memory", 60e9, True)]
)
def test_memory_that_is_nearly_full_or_ran_out_is_pressure(tmp_path, stage, peak, found):
    memory = [(2, 0, 0, 1, "mlp", "f", 1, 0, int(40e9), None), (2, 1, 0, 2, stage, "f", 1, 0, int(peak), None)]
    run = runs.write(tmp_path, {"memory": memory}, {"dp": 2})
    assert causes(run) == [("memory_pressure", None, 1, 2)] * found


def test_a_run_whose_only_times_are_the_collectors_has_no_stages(tmp_path):
    pause = (3, None, None, 0, "gc", None, 0, 10**6, 10**6)
    run = runs.write(tmp_path, {"timing": [pause], "metrics": runs.metrics([5, 4, 3])}, {})
    with pytest.raises(CannotAnswer, match="no stage labels"):
        stage_times(Source(run))


def test_warm_up_is_judged_only_when_asked_for(tmp_path):
    run = expert_parallel(tmp_path, extra=lambda step, rank, layer, stage: 500 * (step == 1 and stage == "data"))
    assert causes(run) == []
    assert causes(run, where=Selection(step=1)) == [("input_stall", approx(500.1), None, None)]


def test_rank_and_layer_choose_among_the_findings(tmp_path):
    run = expert_parallel(tmp_path, skewed)
    assert causes(run, where=Selection(layer=1)) and not causes(run, where=Selection(rank=0))
    with pytest.raises(CannotAnswer, match="rank 99 selects nothing"):
        diagnose(Source(run), Selection(rank=99))
    with pytest.raises(CannotAnswer, match="step 99"):
        diagnose(Source(run), Selection(step=99))


def routing_file(file, choose):
    """Two layers of 8 experts, top 1, over ten steps of 400 tokens."""
    rows = [(step, layer, step, position, [choose(step, layer, position)], [1.0])
            for step in range(1, 11) for layer in range(2) for position in range(400)]  # fmt: skip
    kinds = pa.schema([*schema.arrow_schema("routing")][:6], schema.routing_metadata(8, 1))
    pq.write_table(pa.table(list(zip(*rows, strict=True)), schema=kinds), file)
    return file


def test_a_routing_file_alone_shows_collapse_and_imbalance_without_a_price(tmp_path):
    collapsing = routing_file(tmp_path / "a.parquet", lambda step, layer, at: 5 if layer and step > 6 else at % 8)
    assert causes(collapsing) == [("router_collapse", None, None, 1)]
    leaning = routing_file(tmp_path / "b.parquet", lambda step, layer, at: at % 8 if layer or at % 3 else 4 + at % 4)
    assert causes(leaning) == [] and "--ep" in " ".join(diagnose(Source(leaning)).notes)
    assert causes(leaning, ep=2) == [("expert_imbalance", None, 1, 0)]
    with pytest.raises(CannotAnswer, match="no times"):
        routing_cost(Source(leaning))


def test_the_table_is_followed_by_evidence_and_settings_that_can_be_copied(tmp_path):
    run = expert_parallel(tmp_path / "my run", skewed)
    lines = [line.strip() for line in CliRunner().invoke(app, ["diagnose", str(run)]).stdout.splitlines()]
    assert f"moescope routing-cost '{run}' --step 3-8" in lines
    assert "--set parallel.ep=1 --set parallel.dp=2" in lines


@pytest.mark.parametrize(
    ("cause", "places", "words"),
    [
        ("router_collapse", {"rank": 0, "layer": 3, "step": 12}, "router_collapse in layer 3 from step 12."),
        ("expert_imbalance", {"rank": 1, "layer": 2}, "expert_imbalance in layer 2 on rank 1."),
        ("loss_spike", {"step": 13}, "loss_spike in step 13."),
    ],
)
def test_the_first_sentence_says_where_and_when(cause, places, words):
    finding = Finding(cause=cause, cost_ms=None, evidence="", action="", ask=Ask("sql", Selection()), **places)
    assert verdict(None, None, [finding], 0, None).detail == f"First comes {words}"
