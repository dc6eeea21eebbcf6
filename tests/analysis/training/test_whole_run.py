"""Goodput and the findings across steps, on runs written by hand from the documented format."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from benchmarks import slow_steps as benchmark
from moescope.analysis.diagnosis.diagnose import diagnose
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.training.goodput import goodput
from moescope.analysis.training.loss_rises import loss_rises
from moescope.analysis.training.pace import fit_pace
from moescope.instrumentation import schema
from tests.support import ROOT, ask, moescope

RANKS, EXPERTS = 4, 8
STEPS = np.arange(1, 401)


def noisy(values, deviation=0.01):
    return values * np.random.default_rng(0).lognormal(0, deviation, len(STEPS))


def write_table(folder, table, columns, rank=0):
    columns = dict(zip(columns, np.broadcast_arrays(*columns.values()), strict=True))
    kinds = schema.arrow_schema(table)
    arrays = {
        name: pa.array(values.ravel()).cast(kinds.field(name).type, safe=False) for name, values in columns.items()
    }
    (folder / table).mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(arrays), folder / table / schema.part_name(int(columns["step"].min()), rank))


def write_run(run, seconds=1.0, tokens=4096, rank_steps=None, **columns):
    """One job of four ranks on two nodes. `rank_steps` gives a rank's columns."""
    metrics = {"step": STEPS, "step_time_s": seconds, "wall_s": seconds, "tokens_per_s": tokens / seconds}
    write_table(run, "metrics", metrics | columns)
    for rank in range(RANKS) if rank_steps else ():
        parts = {f"{part}_s": 0 for part in schema.STEP_PARTS} | rank_steps(rank)
        write_table(run, "rank_steps", {"step": STEPS, "rank": rank, "wall_s": seconds} | parts, rank)
    devices = [
        {"rank": rank, "node": rank // 2, "memory_bytes": 80e9, "host_memory_bytes": 100e9} for rank in range(RANKS)
    ]
    about = {"status": "finished", "devices": devices, "jobs": [{"job": 1, "first_step": 1, "ranks": RANKS}]}
    about["routing"] = {"num_layers": 3, "num_experts": EXPERTS, "top_k": 1}
    schema.write_run(run, about | {"segments": [{"first_step": 1, "mesh": {"dp": RANKS}, "job": 1}]})
    return run


def findings(run, where=ALL):
    return diagnose(Source(run), where).rows


IS_STALL = (np.random.default_rng(1).random(400) < 0.15) & (STEPS > 120)
SLOWDOWNS = {
    "now and then": (IS_STALL * 19.0, STEPS[IS_STALL][0]),
    "period of 25": ((STEPS % 25 == 0) * 2.0, 25),
    "period of 2": ((STEPS % 2 == 0) * (STEPS > 100) * 0.5, 102),
    "shifts at": ((STEPS > 250) * 0.3, 251),
    "shifts at step 26": ((STEPS > 25) * 0.8, 26),
    "until step 200": ((STEPS > 100) * (STEPS <= 200) * 1.0, 101),
    "creeps up": (np.maximum(STEPS - 3, 0) / 100, 3),
}


@pytest.mark.parametrize("words", SLOWDOWNS)
def test_a_slowdown_is_named_with_its_onset_and_its_cost(tmp_path, words):
    added, onset = SLOWDOWNS[words]
    run = write_run(tmp_path, noisy(1 + added))
    (row,) = findings(run)
    assert row["cause"] == "slow_steps" and words in row["evidence"]
    assert row["step"] == approx(onset, abs=3 * (words == "creeps up"))
    assert row["cost_ms"] == approx(1e3 * added[2:].mean(), rel=0.03)
    assert goodput(Source(run)).rows[0]["share_pct"] == approx(100 / (1 + added.mean()), abs=1)


@pytest.mark.parametrize("first_s", [1, 90])
@pytest.mark.parametrize("stall", [4, 6])
def test_a_stall_that_follows_a_slow_start_is_no_part_of_it(tmp_path, first_s, stall):
    seconds = np.select([STEPS == 1, stall > STEPS, stall == STEPS], [first_s, 1.3, 41], 1)
    run = write_run(tmp_path, noisy(seconds))
    (row,) = findings(run)
    assert row["step"] == stall and f"Step {stall} took 4" in row["evidence"]
    (startup,) = [row for row in goodput(Source(run)).rows if row["part"] == "startup"]
    assert 3600 * startup["hours"] == approx(np.sum(seconds[: stall - 1] - 1), rel=0.02, abs=0.1)


def test_one_long_stall_on_the_beat_of_short_ones_is_told_apart(tmp_path):
    (row,) = findings(write_run(tmp_path, noisy(1 + (STEPS % 10 == 0) * 2.0 + (STEPS == 200) * 150)))
    assert row["evidence"].startswith("Step 200 took 15") and "every 10 steps" not in row["action"]
    assert re.search(r"period of 10, from step 10: 39 steps take (2\.9|3\.0)\d s", row["evidence"])


def test_selected_steps_are_judged_against_the_pace_before_them(tmp_path):
    run = write_run(tmp_path, noisy(1 + (STEPS > 250) * 0.3))
    assert findings(run, Selection(step="300-320"))[0]["cost_ms"] == approx(300, rel=0.05)
    assert findings(run, Selection(step="1-250")) == []


LENGTHS = 1 + STEPS / 400 + np.random.default_rng(2).random(400)
HARMLESS = {
    "a long compilation": {"seconds": noisy(1 + 9.0 * (STEPS <= 6))},
    "a compilation that ebbs unevenly": {"seconds": noisy(np.append([60, 2, 25, 35, 4, 6], np.ones(394)))},
    "steps that get quicker": {"seconds": noisy(1.3 - 0.3 * (STEPS > 150))},
    "a few quick steps": {"seconds": noisy(1 - 0.3 * (STEPS % 50 < 3))},
    "a batch that doubles": {"seconds": noisy(1 + 0.8 * (STEPS > 200)), "tokens": 4096 * (1 + (STEPS > 200))},
    "sequences that get longer": {"seconds": noisy(LENGTHS), "tokens": 4096 * LENGTHS},
    "a short rollout in every fourth step": {
        "seconds": noisy(1.0) + (STEPS % 4 == 0),
        "rollout_s": 1.0 * (STEPS % 4 == 0),
    },
    "a policy's loss": {"loss": STEPS / 4000 + np.random.default_rng(3).normal(0, 0.02, 400) * (STEPS > 1) - 1e-3},
}


@pytest.mark.parametrize("case", HARMLESS)
def test_what_loses_nothing_is_no_finding(tmp_path, case):
    assert findings(write_run(tmp_path, **HARMLESS[case])) == []


def test_a_rollout_that_takes_most_of_the_step_comes_first(tmp_path):
    rollout_s = 16.0 * (STEPS % 4 == 3)
    rows = findings(write_run(tmp_path, noisy(1 + (STEPS > 300) * 1.0) + rollout_s, rollout_s=rollout_s))
    assert [row["stage"] for row in rows] == ["rollout", None] and rows[0]["cost_ms"] == approx(4000, rel=0.01)


def late(part, ranks, added, also=()):
    """Ranks in lockstep: those that are not late wait for as long."""

    def columns(rank):
        own = added * np.isin(rank, ranks) if isinstance(ranks, list) else added * (ranks == rank)
        waiting = {"compute_s": noisy(0.9), "comm_s": 0.1 + added - own}
        return waiting | {f"{name}_s": waiting.get(f"{name}_s", 0) + own for name in (part, *also)}

    return columns


@pytest.mark.parametrize(
    ("part", "ranks", "also", "rank", "words"),
    [
        ("data", [2], (), 2, "waiting for data, by 2.00 s, on rank 2."),
        ("compute", [0, 1, 2, 3], (), None, "compute, by 2.00 s, on every rank."),
        ("comm", [0, 1, 2, 3], (), None, "waiting for transfers"),
        ("compute", STEPS % 4, ("gc",), None, "on one rank or another. With it moved garbage collection, by 2,000 ms."),
    ],
)
def test_stalls_name_the_part_and_the_rank_that_grew(tmp_path, part, ranks, also, rank, words):
    added = 2.0 * IS_STALL
    (row,) = findings(write_run(tmp_path, noisy(1.0) + added, rank_steps=late(part, ranks, added, also)))
    assert (row["stage"], row["rank"]) == (part, rank) and words in row["evidence"]


def test_a_shift_names_the_imbalance_and_the_clock_that_moved_with_it(tmp_path):
    added = 0.4 * (STEPS > 200)
    run = write_run(tmp_path, noisy(1.0) + added, rank_steps=late("compute", [1], added))
    assert "moved" not in findings(run)[0]["evidence"]
    loads = 100 + 80 * (STEPS[:, None] > 200) * np.array([1, -1, 0, 0, 0, 0, 0, 0])
    write_table(
        run, "load", {"step": STEPS[:, None], "layer": 0, "expert": np.arange(8), "assignments": loads, "tokens": 800}
    )
    write_table(run, "machine", {"step": STEPS[::10], "rank": 1, "sm_clock_mhz": 1980 - 600 * (STEPS[::10] > 200)}, 1)
    evidence = findings(run)[0]["evidence"]
    assert "from 1.00 to 1.80" in evidence and "from 1,980 to 1,380 MHz" in evidence


@pytest.mark.parametrize(
    ("column", "leaking", "words", "runs_out"),
    [("allocated_bytes", [3], "GPU memory on rank 3", 2500), ("rss_bytes", range(4), "host memory on ranks 0-3", 625)],
)
def test_a_leak_has_its_rate_and_the_step_at_which_it_runs_out(tmp_path, column, leaking, words, runs_out):
    """Each rank begins at 40 GB. A GPU has 80, and the two ranks of a node share 100."""
    run = write_run(tmp_path, rank_steps=lambda rank: {column: 40e9 + 16e6 * STEPS * (rank in leaking)})
    (row,) = findings(run)
    assert row["cause"] == "memory_pressure" and f"{words} grows by 16.0 MB per step" in row["evidence"]
    assert int(re.search(r"about step ([\d,]+)", row["evidence"])[1].replace(",", "")) == approx(runs_out, rel=0.01)
    assert "microbatch" not in row["action"]


@pytest.mark.parametrize("held", [20e9 * np.sqrt(STEPS / 400), 5e9 * (STEPS > 200), 9e9 * (STEPS % 7 == 0)])
def test_a_cache_that_fills_or_a_peak_that_comes_and_goes_is_no_leak(tmp_path, held):
    assert (
        findings(write_run(tmp_path, rank_steps=lambda rank: {"allocated_bytes": 40e9 + np.minimum(held, 15e9)})) == []
    )


def test_a_loss_that_climbs_slowly_is_found_where_it_began(tmp_path):
    falling = 2 + 8 / np.sqrt(STEPS)
    (row,) = findings(write_run(tmp_path, loss=noisy(falling + np.maximum(STEPS - 200, 0) / 100, 0.02)))
    assert row["cause"] == "loss_spike" and "climbs slowly" in row["evidence"] and row["step"] == approx(200, abs=20)


def test_a_nan_is_traced_to_its_first_layer_and_the_routing_after_it_is_no_collapse(tmp_path):
    run = write_run(tmp_path, loss=np.where(STEPS < 300, 3.0, np.nan))
    loads = np.where(STEPS[:, None] < 300, 100, 800 * (np.arange(EXPERTS) == 0))
    write_table(
        run, "load", {"step": STEPS[:, None], "layer": 2, "expert": np.arange(8), "assignments": loads, "tokens": 800}
    )
    faults = {"step": [300, 300, 301], "rank": [0, 3, 0], "layer": [2, 1, 0]}
    write_table(run, "faults", faults | {"kind": "non_finite", "stage": "output"})
    (row,) = findings(run)
    assert (row["cause"], row["step"], row["layer"], row["rank"]) == ("loss_spike", 300, 1, 3)
    assert "output of layer 1" in row["evidence"]
    assert Source(run).query("metrics", "FROM metrics WHERE isnan(loss)").num_rows == 101


def test_recomputed_tokens_that_route_otherwise_are_counted_by_layer(tmp_path):
    run = write_run(tmp_path)
    faults = {"step": [4, 5, 9], "rank": [0, 1, 0], "layer": [1, 1, 2], "tokens": [3, 5, 1], "of_tokens": 400}
    write_table(run, "faults", faults | {"kind": "routing_mismatch"})
    (row,) = findings(run)
    assert (row["cause"], row["step"], row["layer"]) == ("routing_mismatch", 4, 1) and "8 tokens (1.00%" in row[
        "evidence"
    ]
    assert findings(run, Selection(step="10-400")) == []


def test_the_parts_of_a_run_with_a_restart_add_up_to_its_wall_clock(tmp_path):
    """Four ranks are killed in step 261, when the rows up to 250 are saved. Eight go on from 200, twice as fast."""
    seconds = np.where(STEPS <= 200, 2.0, 1.0) + 30 * (STEPS == 1) + 40 * (STEPS == 100) + 10 * (STEPS == 201)
    pauses = {"checkpoint_s": 25.0 * (STEPS % 200 == 0), "eval_s": 5.0 * (STEPS % 100 == 0)}
    run = write_run(tmp_path, seconds, wall_s=seconds + sum(pauses.values()), **pauses)
    write_table(schema.superseded_folder(run, 1), "metrics", {"step": STEPS[200:250], "step_time_s": 2, "wall_s": 2})
    first = {"job": 1, "ranks": 4, "last_step": 260, "process_started": 1000, "started": 1060, "ended": 1985}
    second = {"job": 2, "ranks": 8, "last_step": 400, "process_started": 2585, "started": 2625, "ended": 2870}
    segments = [
        {"first_step": 1, "last_step": 200, "mesh": {"dp": 4}, "job": 1},
        {"first_step": 201, "mesh": {"dp": 8}, "job": 2},
    ]
    schema.write_run(run, schema.read_run(run) | {"jobs": [first, second], "segments": segments})
    parts = {row["part"]: row for row in ask("diagnose", run, "--by=time")["rows"]}
    assert {part: 3600 * row["hours"] for part, row in parts.items()} == approx(
        {"training": 600, "startup": 140, "checkpoints": 50, "evaluation": 20, "slow_steps": 40, "redone": 120}
        | {"between_jobs": 600, "after_last_step": 300}
    )
    assert 3600 * parts["training"]["gpu_hours"] == approx(400 * 4 + 200 * 8)
    assert ask("summary", run)["rows"][0]["goodput_pct"] == approx(100 * 600 / 1870)
    assert re.search(r"between_jobs +0\.167 +1\.333", moescope("diagnose", run).stdout)
    over_time = ask("metrics", run, "--by=time", "--buckets=50")["rows"]
    for part, row in parts.items():
        assert sum(stretch["hours"] for stretch in over_time if stretch["part"] == part) == approx(row["hours"])
    (gap,) = (stretch for stretch in over_time if stretch["part"] == "between_jobs")
    assert (3600 * gap["from_h"], 3600 * gap["to_h"], 3600 * over_time[-1]["to_h"]) == approx((985, 1585, 1870))
    assert [(stretch["job"], stretch["step"]) for stretch in over_time if stretch["part"] == "slow_steps"] == [(1, 100)]


def test_a_run_that_the_release_wrote_says_what_its_goodput_lacks():
    report = goodput(Source(ROOT / "tests/fixtures/format-1/run"))
    assert "at most" in report.notes[0] and "checkpoints" not in report.table["part"].to_pylist()
    with_heartbeats = goodput(Source(ROOT / "tests/fixtures/heartbeats-1"))
    assert with_heartbeats.rows[-1]["part"] == "unrecorded"


@given(st.lists(st.sampled_from([1e-3, 1.0, 1.0, 1.01, 2.0, 50.0]), min_size=1, max_size=120))
def test_any_step_times_have_a_level_within_their_range(seconds):
    pace = fit_pace(np.array(seconds))
    assert np.all(pace.best_yet >= min(seconds) / 2) and np.all(np.isfinite(pace.level))


@given(st.lists(st.sampled_from([0.0, 2.0, 2.1, 2.2, 9.0, np.nan, np.inf]), min_size=1, max_size=120))
def test_any_loss_that_is_not_finite_lies_in_a_rise(losses):
    rises = loss_rises(np.array(losses), np.zeros(len(losses)))
    for row in np.flatnonzero(~np.isfinite(losses)):
        assert any(rise.kind == "non_finite" and rise.start <= row < rise.end for rise in rises)


@pytest.mark.exhaustive
def test_simulated_runs_with_real_noise_meet_their_targets(shared):
    outcomes = benchmark.simulate(200, seed=0)
    healthy = outcomes.pop("healthy")
    assert np.mean([named for of_kind in outcomes.values() for _, named in of_kind]) >= 0.95
    assert np.mean([found for found, _ in healthy]) <= 0.02
