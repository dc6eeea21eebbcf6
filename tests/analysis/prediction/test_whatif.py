"""Predictions from timing tables that are small enough to replay by hand."""

import pytest

from moescope.analysis.diagnosis.whatif import whatif
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.planning.errors import CannotAnswer, InputError
from moescope.planning.placement import Placement, write_placement
from tests.analysis import traces
from tests.analysis.prediction.runs import lockstep, write_run
from tests.support import ask, moescope

ONE = "model.num_layers=4 train.global_batch=4"
EP = "model.num_layers=2 train.global_batch=4 parallel.ep=2 parallel.schedule=1f1b"
FREE = "faster.link=1e9"
H100 = {"device": "NVIDIA H100 80GB HBM3", "devices": [{"rank": 0, "memory_bytes": 80 * 10**9}]}


def predict(source, changes="", **options):
    return whatif(source, changes=changes.split(), **options).rows[0]


def ep_run(path, loads, mlp_ms, **more):
    """Each rank routes 128 assignments a microbatch, as `loads` says."""
    places = [(s, m, layer, rank) for s in (1, 2, 3, 4) for m in (0, 1) for layer in (0, 1) for rank in (0, 1)]
    dispatch = [
        {"step": s, "microbatch": m, "layer": layer, "ep_group": 0, "rank": rank, "expert": expert, "assignments": n}
        for s, m, layer, rank in places
        for expert, n in enumerate(loads)
    ]
    return write_run(path, EP, dispatch=dispatch, **lockstep(EP, mlp_ms), **more)


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    """Four microbatches through four layers, at 3 ms forward and 6 backward."""
    return write_run(tmp_path_factory.mktemp("one"), ONE, **lockstep(ONE))


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    """Rank 0 serves 192 assignments in 3 ms, and rank 1 serves 64 in 1 ms. A layer takes 1+1+3+1, then 1+3+3+2."""
    return ep_run(tmp_path_factory.mktemp("skewed"), [24] * 4 + [8] * 4, (3, 1))


@pytest.mark.parametrize(
    ("changes", "ms"),
    [
        ("", 4 * 4 * 9),
        ("train.global_batch=12", 12 * 4 * 9),
        ("faster.stage.mlp=2", 4 * 4 * 6),
        ("faster.rank.0=0.5", 4 * 4 * 18),
        ("train.recompute=mlp", 4 * 4 * 11),
        ("train.recompute=[full,none,none,none]", 4 * (12 + 3 * 9)),
        ("balance.scope=global", 4 * 4 * 9),
        # 1F1B takes (microbatches + pp − 1) turns of a stage's forward and backward.
        (f"parallel.pp=2 parallel.schedule=1f1b {FREE}", 5 * 18),
        (f"parallel.pp=4 parallel.schedule=1f1b {FREE}", 7 * 9),
        (f"parallel.pp=2 parallel.schedule=1f1b train.global_batch=1 {FREE}", 2 * 18),
        (f"parallel.dp=2 {FREE}", 2 * 4 * 9),
    ],
)
def test_one_rank_predicts_what_the_schedules_formula_gives(one, changes, ms):
    row = predict(one, changes)
    assert (row["measured_ms"], row["replayed_ms"]) == pytest.approx((144, 144))
    assert row["predicted_ms"] == pytest.approx(ms, abs=0.1)


def test_the_bubble_is_what_a_stage_waits(one):
    changes = f"parallel.pp=2 {FREE} parallel.schedule="
    assert predict(one, changes + "1f1b")["bubble_ms"] == pytest.approx(18, abs=0.1)
    assert predict(one, changes + "dualpipev")["bubble_ms"] < 9


def test_larger_microbatches_save_only_their_fixed_cost(one):
    assert 144 / 4 < predict(one, "train.micro_batch=4")["predicted_ms"] < 144


@pytest.mark.parametrize(
    ("changes", "layer_ms"),
    [
        ("", 15),
        ("balance=perfect", (1 + 1 + 2 + 1) + (1 + 2 + 2 + 2)),
        # The fourth all-to-all hides under the weights' gradients either way.
        (FREE, 15 - 3),
        ("faster.link=0.5", 15 + 3),
        ("faster.rank.1=2", 15),
    ],
)
def test_ep_ranks_wait_for_the_busiest_and_for_the_link(skewed, changes, layer_ms):
    assert predict(skewed, changes)["predicted_ms"] == pytest.approx(4 * layer_ms, abs=0.01)


def test_a_placement_gains_in_the_layers_that_it_evens_out(skewed, tmp_path):
    placement = Placement(2, {1: [[0, 1, 4, 5], [2, 3, 6, 7]]})
    write_placement(placement, tmp_path / "placement.json")
    assert predict(skewed, placement=placement)["predicted_ms"] == pytest.approx(2 * (15 + 12))
    assert predict(skewed, f"parallel.placement={tmp_path}/placement.json")["predicted_ms"] == pytest.approx(54)
    with pytest.raises(InputError, match="ep = 2 ranks, but ep is 4"):
        predict(skewed, "parallel.ep=4", placement=placement)


def test_spare_experts_even_out_what_copies_can(skewed):
    # Rank 1 takes 64 of rank 0's 192 assignments with copies of two of its experts, and 48 with a copy of one.
    split_ms = 0.2 + 4 * 0.015  # One more collective, and four launches.
    assert predict(skewed, "parallel.spare_experts=2")["predicted_ms"] == pytest.approx(4 * (12 + split_ms))
    assert predict(skewed, "parallel.spare_experts=1")["predicted_ms"] == pytest.approx(4 * (12.75 + split_ms))


def test_balance_does_not_cure_a_rank_that_is_simply_slow(tmp_path):
    assert predict(ep_run(tmp_path, [16] * 8, (3, 1)), "balance=perfect")["predicted_ms"] == pytest.approx(60)


def test_dualpipev_hides_the_all_to_alls_of_its_overlapped_pairs(tmp_path):
    # Two forwards of 5, two pairs of 9 that are all compute, a backward of 7, and a delayed one that hides nothing.
    row = predict(ep_run(tmp_path, [16] * 8, (2, 2)), "parallel.schedule=dualpipev")
    assert (row["measured_ms"], row["predicted_ms"]) == pytest.approx((48, 2 * 5 + 2 * 9 + 7 + 8))
    assert row["exposed_comm_ms"] == pytest.approx(43 - 4 * 9)


def test_a_thousand_gpus_are_marked_as_extrapolation_with_its_assumptions(tmp_path):
    source = ep_run(tmp_path, [16] * 8, (2, 2), info=H100)
    changes = "parallel.dp=512 train.global_batch=2048"
    report = whatif(source, changes=changes.split())
    (row,) = report.rows
    assert (row["ranks"], row["extrapolated"], row["fits"]) == (1024, True, True)
    notes = " ".join(report.notes)
    assert "Extrapolation from 2 ranks to 1,024" in notes and "50 GB/s beyond" in notes
    assert 48 <= row["predicted_ms"] < predict(source, f"{changes} assume.network_gb_s=0.01")["predicted_ms"]
    assert not predict(source, "parallel.schedule=dualpipev")["extrapolated"]


def test_a_kernel_saves_its_captured_time_in_each_stage(tmp_path):
    write_run(tmp_path, ONE, H100, **lockstep(ONE))
    job = traces.Process(rank=0, world_size=1).range("step=2", 0, 50_000).range("layer=0 stage=mlp phase=f", 5, 50)
    job.kernel("grouped_gemm", 100, 16_100, launch=10).kernel("swiglu", 16_100, 20_100, launch=20)
    traces.write(tmp_path / "profiles", "kineto", job)
    assert predict(Source(tmp_path), "faster.kernel.GEMM=4")["predicted_ms"] == pytest.approx(144 - 12)


def test_warm_up_is_left_out_unless_it_is_asked_for(tmp_path):
    source = write_run(tmp_path, ONE, **lockstep(ONE, slowed=(5, 3, 1)))
    assert predict(source)["predicted_ms"] == pytest.approx(144)
    assert predict(source, where=Selection(step=2))["predicted_ms"] == pytest.approx(3 * 144)


def test_a_step_that_a_rank_did_not_write_is_left_out(tmp_path):
    tables = lockstep(EP, (2, 2), slowed=(1, 1, 1, 9))
    tables["timing"] = [row for row in tables["timing"] if (row["step"], row["rank"]) != (4, 1)]
    assert predict(write_run(tmp_path, EP, **tables))["predicted_ms"] == pytest.approx(48)


def test_a_table_that_is_not_of_the_stored_config_is_replayed_but_not_planned_anew(tmp_path):
    source = write_run(tmp_path, f"{ONE} train.global_batch=8", **lockstep(ONE))
    assert predict(source, "faster.stage.mlp=2")["predicted_ms"] == pytest.approx(4 * 4 * 6)
    with pytest.raises(CannotAnswer, match="no embed f"):
        predict(source, "train.recompute=mlp")


def test_a_plan_that_misses_its_own_run_predicts_nothing(tmp_path):
    """Each step ends with 72 ms in a stage that the plan does not know."""
    tables = lockstep(ONE)
    logging = {"rank": 0, "stage": "logging", "start_ns": 144 * 10**6, "end_ns": 216 * 10**6, "blocked_ns": 0}
    tables["timing"] += [logging | {"step": row["step"]} for row in tables["metrics"]]
    tables["metrics"] = [row | {"step_time_s": 0.216} for row in tables["metrics"]]
    with pytest.raises(CannotAnswer, match="takes 67% of its measured step"):
        predict(write_run(tmp_path, ONE, **tables), "train.recompute=mlp")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ("parallel.ep=3", InputError, "does not divide"),
        ("parallel.pq=2", InputError, "parallel.pq is not a setting"),
        ("link=2", InputError, "faster.link"),
        ("faster.link", InputError, "KEY=VALUE"),
        ("faster.link=0", InputError, "twice as fast"),
        ("faster.link=nan", InputError, "twice as fast"),
        ("train.global_batch=100000000", InputError, "too large"),
        ("train.precision=bf16", CannotAnswer, "faster.stage"),
        ("faster.stage.experts=2", CannotAnswer, "Use one of aggregate, attention"),
        ("faster.link=2", CannotAnswer, "no timed transfers"),
        ("faster.rank.1=2", CannotAnswer, "no rank 1"),
        ("faster.kernel.gemm=2", CannotAnswer, "no captured kernels"),
        ("fix=slowness", InputError, "names no cause"),
        ("fix=hang", CannotAnswer, "no part of a step"),
        ("fix=launch_bound", CannotAnswer, "cannot show launch_bound"),
    ],
)
def test_what_cannot_be_predicted_is_refused_with_the_way_out(one, changes, error, message):
    with pytest.raises(error, match=message):
        predict(one, changes)


def test_the_command_answers_and_refuses(one):
    (row,) = ask("whatif", one.path, "--set", "faster.stage.attention=3")["rows"]
    assert (row["measured_ms"], row["predicted_ms"]) == pytest.approx((144, 112))
    assert "model.top_k" in moescope("whatif", one.path, "--set", "model.top_k=4", status=3).stderr
