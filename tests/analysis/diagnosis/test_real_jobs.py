"""Three real GPU jobs with known causes, as published and made messier. The figures are those of their README."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pytest import approx

from moescope.analysis.questions import Selection, Source, critical_path, diagnose, stage_times, stragglers, whatif
from moescope.instrumentation.schema import part_name

# The causes with their ranks, and the step in seconds: measured, and replayed without the first of them.
JOBS = {
    "slow_worker": ({"slow_rank": [0]}, 46.6, 23.03),
    "uneven_sequences": ({"uneven_batches": [None], "uneven_stages": range(32, 64)}, 9.24, 6.78),
    "heavy_last_stage": ({"uneven_stages": [6, 7], "pipeline_bubble": [None]}, 2.21, 1.92),
}


def altered(job, folder, renumber=False, skew_ms=0, without=(), shuffle_stages=False):
    """A copy of the job, and each rank's number in it."""
    draw, mesh = np.random.default_rng(0), json.loads((job / "run.json").read_text())["segments"][0]["mesh"]
    numbers = np.arange(mesh["pp"] * mesh["dp"]).reshape(mesh["pp"], -1)
    numbers = numbers[:, draw.permutation(mesh["dp"])].ravel() if renumber else numbers.ravel()
    numbers = draw.permutation(numbers) if shuffle_stages else numbers
    (folder / "timing").mkdir()
    (folder / "run.json").write_text((job / "run.json").read_text())
    (folder / "metrics").symlink_to(job / "metrics")
    for part, number in zip(sorted((job / "timing").iterdir()), numbers.tolist(), strict=True):
        rows, skew = pq.read_table(part), int(draw.normal() * skew_ms * 1e6)
        changed = {name: rows[name].to_numpy() + skew for name in ("start_ns", "end_ns")}
        changed["rank"] = np.full(len(rows), number, np.int32)
        rows = pa.table({name: changed.get(name, rows[name]) for name in rows.column_names})
        kept = ~np.isin(rows["stage"].to_numpy(), without)
        pq.write_table(rows.filter(kept), folder / "timing" / part_name(3, number))
    return Source(folder), numbers


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize(
    "mess",
    [{}, {"renumber": True, "skew_ms": 700}, {"shuffle_stages": True}, {"without": ["pipeline"]}],
    ids=["as_published", "renumbered_with_skewed_clocks", "ranks_in_any_order", "no_pipeline_rows"],
)
def test_the_causes_and_ranks_are_right_and_the_replay_agrees(shared, tmp_path, name, mess):
    causes, measured_s, mended_s = JOBS[name]
    source, numbers = altered(shared / "jobs" / name, tmp_path, **mess)
    rows = diagnose(source).rows
    assert sorted(row["cause"] for row in rows) == sorted(causes)
    for row in rows:
        assert row["rank"] in [None if rank is None else numbers[rank] for rank in causes[row["cause"]]]
        assert "--set" not in row["action"]
    (row,) = whatif(source, changes=[f"fix={next(iter(causes))}"]).rows
    assert row["measured_ms"] == approx(1e3 * measured_s, rel=0.01) and abs(row["replay_error_pct"]) < 5
    assert row["replayed_ms"] - row["predicted_ms"] == approx(1e3 * (measured_s - mended_s), rel=0.15)


def test_a_step_or_two_of_varying_batches_accuse_no_rank(shared):
    source = Source(shared / "jobs/uneven_sequences")
    for steps in [*range(3, 25, 2), "4-5", "10-12", "16-19"]:
        causes = diagnose(source, Selection(step=steps)).table["cause"].to_pylist()
        assert causes[0] == "uneven_batches" and "slow_rank" not in causes, steps


def test_stragglers_and_the_critical_path_charge_the_slow_rank_alone(shared):
    source = Source(shared / "jobs/slow_worker")
    slow, *healthy = stragglers(source).rows
    assert (slow["rank"], slow["per_step_ms"]) == (0, approx(diagnose(source).rows[0]["cost_ms"]))
    assert sum(row["per_step_ms"] for row in healthy) < 0.05 * slow["per_step_ms"]
    first = critical_path(source, by="rank").rows[0]
    assert first["rank"] == 0 and first["share_pct"] > 90


def test_the_pipelines_waits_are_the_same_where_they_show_only_as_gaps(shared, tmp_path):
    def waits_ms(source, rank=2):
        rows = stage_times(source, Selection(step=9, rank=rank), by=["stage"]).rows
        return {row["stage"]: row["per_step_ms"] for row in rows if row["kind"] != "compute"}

    job = shared / "jobs/heavy_last_stage"
    without_rows = altered(job, tmp_path, without=["pipeline"])[0]
    traced, inferred = waits_ms(Source(job)), waits_ms(without_rows)
    # Rank 2 waits 75 + 425 + 130 + 194 + 208 ms for its microbatches, and 175 more at the step's end.
    assert traced["bubble"] + traced["pipeline"] == approx(1212, abs=10)
    assert inferred["bubble"] + inferred["pipeline"] + inferred["untraced wait"] == approx(1212, rel=0.05)
    assert waits_ms(without_rows, None)["bubble"] == approx(traced["bubble"], rel=0.05)
