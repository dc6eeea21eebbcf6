"""Runs worked by hand, as `attach` records them: what is untimed, padding, the machine, and advice that fits."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pytest import approx

from moescope.analysis.questions import CannotAnswer, Selection, Source, diagnose, diff, routing_cost, whatif
from moescope.analysis.timeline.stages import stage_times
from moescope.instrumentation import schema
from moescope.planning.placement import Placement
from moescope.workflows.verdicts import verdict
from moescope.workflows.verdicts.diagnosis import check_diagnosis
from tests.analysis.diagnosis import runs
from tests.analysis.diagnosis.test_runs import causes
from tests.support import moescope

STEPS = range(1, runs.STEPS + 1)


def attached(run, *loads, **options):
    return runs.expert_parallel(run, *loads, settings=None, **options)


def put(run, table, rows):
    (run / table).mkdir(exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows, schema.arrow_schema(table)), run / table / schema.part_name(1, 0))


def rows_of(run, table):
    return pq.read_table(run / table).to_pylist()


def in_framework(run, framework):
    schema.write_run(run, schema.read_run(run) | {"framework": framework})
    return run


def leaning(step, microbatch, layer):
    """Rank 0 serves 300 of 400 assignments, or 1 ms above the mean, in each of 12 batches."""
    return 150, 150, 50, 50


def test_stages_leaves_out_the_warm_up_steps(tmp_path):
    run = attached(tmp_path, extra=lambda step, rank, layer, stage: 5 * (step <= 2 and stage == "attention"))

    def attention_ms(where):
        return next(row for row in stage_times(Source(run), where, ["stage"]).rows if row["stage"] == "attention")

    assert attention_ms(Selection())["per_step_ms"] == approx(12 * 2)
    assert attention_ms(Selection(step=2))["per_step_ms"] == approx(12 * 7)


def test_what_no_stage_holds_is_a_row_of_its_rank_and_a_finding(tmp_path):
    run = attached(tmp_path, extra=lambda step, rank, layer, stage: 20 * (stage == "data" and rank == 1))
    put(run, "timing", [row for row in rows_of(run, "timing") if row["stage"] != "data"])
    rows = stage_times(Source(run), by=["rank", "stage"]).rows
    untimed = {row["rank"]: row["per_step_ms"] for row in rows if row["stage"] == "untimed"}
    assert untimed == approx({0: 0.1, 1: 20.1})
    step_ms = 20.1 + 12 * (2 + 3 + 2 * runs.LINK_MS)
    assert [sum(row["per_step_ms"] for row in rows if row["rank"] == rank) for rank in (0, 1)] == approx([step_ms] * 2)
    assert causes(run) == [("unexplained", approx(20.1, abs=0.2), 1, None)]


@pytest.mark.parametrize("states_its_wait", [True, False])
def test_a_transfer_on_another_stream_is_exposed_while_compute_waits_for_it(tmp_path, states_its_wait):
    """A dispatch of 6 ms runs beside another microbatch's attention of 2 ms. Its experts start when it has ended."""
    timing = []
    for step, rank in np.ndindex(runs.STEPS, 2):
        for microbatch, stage, start, end, blocked in (
            (0, "attention", 0, 2, 0),
            (0, "dispatch", 2, 8, 4 * states_its_wait),
            (1, "attention", 2, 4, 0),
            (0, "mlp", 8, 10, 0),
        ):
            times = ((10 * step + start) * 10**6, (10 * step + end) * 10**6, blocked * 10**6)
            timing.append((step + 1, microbatch, 0, rank, stage, "f", *times))
    tables = {"timing": timing, "metrics": runs.metrics([5] * runs.STEPS, step_ms=10)}
    run = runs.write(tmp_path, tables, {"ep": 2}, settings=None, experts=0)
    (row,) = (row for row in stage_times(Source(run), by=["stage"]).rows if row["stage"] == "dispatch")
    assert (row["per_step_ms"], row["hidden_pct"]) == approx((4, 100 / 3))
    assert causes(run) == [("exposed_comm", approx(4), None, 0)]


def test_padding_that_overloads_a_rank_is_named_and_packing_is_advised(tmp_path):
    run = attached(tmp_path, lambda *_: (250, 50, 50, 50))
    for table, padding in (("dispatch", 200), ("load", 200 * runs.MICROBATCHES)):
        rows = [row | {"padding": padding * (row["expert"] == 0)} for row in rows_of(run, table)]
        put(run, table, [row | {"assignments": row["assignments"] - row["padding"]} for row in rows])
    (row,) = diagnose(Source(run)).rows
    assert (row["cause"], row["rank"], row["cost_ms"]) == ("expert_imbalance", 0, approx(12))
    assert "Padding is the imbalance: it is 50%" in row["evidence"] and row["action"].startswith("Pack ")


@pytest.mark.parametrize("ep", [None, 4])
def test_the_routing_that_follows_a_nan_is_no_imbalance(tmp_path, ep):
    run = attached(tmp_path, lambda step, *_: (400, 0, 0, 0) if step >= 5 else (100, 100, 100, 100))
    put(run, "metrics", [row | {"loss": 5 if row["step"] < 5 else np.nan} for row in rows_of(run, "metrics")])
    assert [row["cause"] for row in diagnose(Source(run), ep=ep).rows] == ["loss_spike"]


def test_a_placements_gain_is_predicted(tmp_path):
    evened = Placement(2, {layer: [[0, 2], [1, 3]] for layer in (0, 1)})
    (row,) = whatif(Source(attached(tmp_path, leaning)), placement=evened).rows
    assert row["measured_ms"] - row["predicted_ms"] == approx(2 * runs.MICROBATCHES)


def test_where_a_placement_pays_the_action_is_the_command_that_renumbers(tmp_path):
    (row,) = diagnose(Source(attached(tmp_path, leaning))).rows
    assert f"moescope placement {tmp_path} --ep 2 --for huggingface" in row["action"]
    assert "--set" not in row["action"] and row["settings"] is None


@pytest.mark.parametrize(
    ("framework", "remedy"),
    [("megatron", "--moe-aux-loss-coeff"), ("torchtitan", "load_balance_coeff"), ("transformers", "router_aux_loss")],
)
def test_where_the_busy_experts_change_the_action_is_the_trainers_own_remedy(tmp_path, framework, remedy):
    def wandering(step, microbatch, layer):
        return np.roll((250, 50, 50, 50), step + microbatch).tolist()

    (row,) = diagnose(Source(in_framework(attached(tmp_path, wandering), framework))).rows
    assert row["cause"] == "expert_imbalance" and remedy in row["action"] and "--for" not in row["action"]


def test_imbalance_is_priced_for_a_larger_ep_as_routing_cost_prices_it(tmp_path):
    """One process's experts take 4 ms for 400 assignments, of which the first of two ranks would serve 300."""
    timing = [(step, 0, 0, 0, "mlp", "f", step * 10**7, step * 10**7 + 4 * 10**6, 0) for step in STEPS]
    counts = [(step, 0, 0, 0, 0, expert, n, 400) for step in STEPS for expert, n in enumerate(leaning(step, 0, 0))]
    source = Source(runs.write(tmp_path, {"timing": timing, "dispatch": counts}, {}, settings=None))
    assert diagnose(source).rows == [] and "--ep N" in " ".join(diagnose(source).notes)
    (row,) = diagnose(source, ep=2).rows
    assert row["cost_ms"] == approx(routing_cost(source, ep=2).total_ms) == approx(2)
    assert "--ep 2 --for huggingface" in row["action"]


def with_readings(run, clocks_mhz, throttle=(None, None)):
    readings = [
        {"step": step, "rank": rank, "sm_clock_mhz": mhz, "throttle": throttle[rank]}
        for step in STEPS
        for rank, mhz in enumerate(clocks_mhz)
    ]
    put(run, "machine", readings)
    return Source(run)


def test_a_slow_rank_cites_its_machines_readings(tmp_path):
    source = with_readings(attached(tmp_path, speed=(1, 1.5)), (1980, 1320), (None, "hw_thermal"))
    (row,) = diagnose(source).rows
    assert (row["cause"], row["rank"]) == ("slow_rank", 1)
    assert "1,320 MHz (1,980)" in row["evidence"] and "hw_thermal" in row["evidence"]


def test_runs_under_other_clocks_get_no_verdict(tmp_path):
    throttled = with_readings(attached(tmp_path / "a", speed=(1.5, 1.5)), (1320, 1320), ("hw_thermal",) * 2)
    cool = with_readings(attached(tmp_path / "b"), (1980, 1980))
    report = diff(throttled, cool)
    assert "1,320 MHz in A" in report.headline and {row["verdict"] for row in report.rows} == {None}
    with pytest.raises(CannotAnswer, match="conditions differ"):
        diff(throttled, cool, fail_above=5)
    slower_code = with_readings(attached(tmp_path / "c", speed=(1.5, 1.5)), (1980, 1980))
    assert diff(slower_code, cool).rows[0]["verdict"] == "faster"


def test_a_run_on_a_busier_machine_gets_no_verdict_and_is_not_healthy(tmp_path):
    def waiting_for_a_core(run, cpu_wait_s):
        put(run, "rank_steps", [{"step": s, "rank": rank, "cpu_wait_s": cpu_wait_s} for s in STEPS for rank in (0, 1)])
        return Source(run)

    busy = waiting_for_a_core(attached(tmp_path / "a", speed=(2, 2), device="cpu"), 0.06)
    report = diff(busy, waiting_for_a_core(attached(tmp_path / "b", device="cpu"), 0))
    assert report.rows[0]["verdict"] is None and "waited 60.0 ms a step for a core" in report.headline
    assert diagnose(busy).verdict.tone == "unchecked" and "for a core" in diagnose(busy).headline


def test_a_change_that_no_stage_holds_is_called_unexplained(tmp_path):
    slower = attached(tmp_path / "b", extra=lambda step, rank, layer, stage: 20 * (stage == "data"))
    put(slower, "timing", [row for row in rows_of(slower, "timing") if row["stage"] != "data"])
    report = diff(Source(attached(tmp_path / "a")), Source(slower))
    assert "Most of that is unexplained" in report.headline
    assert [row["change_ms"] for row in report.rows if row["kind"] == "idle"] == [approx(20.1)]


def test_a_diagnosis_carries_the_goodput_and_the_steps_that_stall(tmp_path):
    """Of 100 steps of 100 ms, every tenth takes a second more."""
    rows = [(*row[:5], 0.1 + (row[0] % 10 == 0), 1) for row in runs.metrics([5] * 100)]
    report = diagnose(Source(runs.write(tmp_path, {"metrics": rows}, {}, settings=None)))
    assert [(row["cause"], row["step"]) for row in report.rows] == [("slow_steps", 10)]
    assert "Goodput is 50%" in report.goodput.headline and report.goodput.headline in report.notes


def test_a_run_that_is_not_known_to_be_healthy_passes_no_check(tmp_path):
    assert verdict(check_diagnosis(Source(attached(tmp_path / "timed")))).passed
    untimed = attached(tmp_path / "untimed", without=["timing"])
    assert "not known to be healthy" in moescope("check", "diagnosis", untimed, status=3).stderr


def test_a_faster_link_is_not_predicted_where_no_transfer_was_timed(tmp_path):
    run = attached(tmp_path)
    put(run, "timing", [row for row in rows_of(run, "timing") if row["stage"] not in ("dispatch", "combine")])
    with pytest.raises(CannotAnswer, match="no timed transfers"):
        whatif(Source(run), changes=["faster.link=2"])
