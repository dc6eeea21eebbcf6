"""PyTorch's memory snapshots as sources, worked by hand."""

import pickle

import pytest

from moescope.analysis.diagnosis.diagnose import diagnose
from moescope.analysis.sources.source import Source
from moescope.analysis.training.memory import memory
from moescope.planning.errors import InputError
from tests.analysis.training.logs import write_snapshot

# Weights of 20 GB are older than the history. Two activations come and go, and a gradient stays.
SEGMENTS = [[(20, 10)], [(4, 40), (26, None)]]
STEP = [
    ("segment_alloc", 30, 20, 20), ("alloc", 18, 24, 20), ("alloc", 8, 42, 30), ("free_requested", 8, 42, 99),
    ("free_completed", 8, 42, 99), ("alloc", 4, 20, 40), ("free_requested", 18, 24, 99),
]  # fmt: skip


def test_the_peak_is_found_in_the_history_with_the_lines_that_hold_it(tmp_path):
    source = Source(write_snapshot(tmp_path / "dump_snapshot.pickle", SEGMENTS, STEP, device=3))
    (row,) = memory(source).rows
    assert (row["rank"], row["peak_gb"], row["reserved_gb"], row["fragmented_gb"]) == (3, 46, 50, 26)
    assert row["out_of_memory"] is False
    holders = {row["holder"]: row["size_gb"] for row in memory(source, by="holder").rows}
    assert holders == {"model.py:10 forward": 20, "model.py:20 forward": 18, "model.py:30 forward": 8}
    assert [row["allocated_gb"] for row in memory(source, by="time").rows] == [20, 20, 38, 46, 38, 38, 42, 24]
    assert diagnose(source).rows == []


@pytest.mark.parametrize(("asked", "advice"), [(6, "expandable_segments"), (12, "smaller microbatch")])
def test_the_allocation_that_failed_is_named_and_the_advice_follows_what_was_free(tmp_path, asked, advice):
    events = [*STEP[:6], ("oom", asked, 1, 77), STEP[6]]  # 42 GB are allocated of 50.
    source = Source(write_snapshot(tmp_path / "oom.pickle", SEGMENTS, events))
    assert memory(source).rows[0]["failed_gb"] == asked
    (row,) = diagnose(source).rows
    assert row["cause"] == "memory_pressure" and advice in row["action"]
    assert (
        f"allocate {asked}.00 GB at model.py:77 forward, with 42.00 GB allocated, 50.00 GB reserved" in row["evidence"]
    )


def test_without_a_history_it_shows_the_moment_and_its_fragments(tmp_path):
    source = Source(
        write_snapshot(tmp_path / "now.pickle", [[(1, 10), (3, None), (1, 11), (2, None)]] * 4 + [[(2, None)]])
    )
    (row,) = (report := memory(source)).rows
    assert (row["peak_gb"], row["fragmented_gb"], row["largest_free_gb"]) == (8, 20, 3)
    assert "no history" in " ".join(report.notes) and "fragmented" in diagnose(source).rows[0]["action"]


def test_a_folder_has_the_ranks_and_steps_that_its_names_state(tmp_path):
    names = [
        "step_000000000010/000009_step_10.pickle",
        "iteration_20/rank3_memory_snapshot.pickle",
        "snapshot_5.pickle",
    ]
    for name in names:
        write_snapshot(tmp_path / name, SEGMENTS, STEP)
    assert {(row["step"], row["rank"]) for row in memory(Source(tmp_path)).rows} == {(10, 9), (20, 3), (None, 5)}


class Code:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize(
    ("segments", "cause"), [([Code()], "runs no code"), ([{"blocks": 3}], "no whole memory snapshot")]
)
def test_a_snapshot_with_code_or_of_another_shape_is_refused(tmp_path, monkeypatch, segments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.pickle").write_bytes(pickle.dumps({"segments": segments}))
    with pytest.raises(InputError, match=f"bad.pickle.*{cause}"):
        memory(Source(tmp_path / "bad.pickle"))
    assert not (tmp_path / "ran").exists()
