"""A note keeps its fact apart from the option that it advises, also in the cache."""

import copy

import pyarrow as pa

from moescope.analysis.report import Note, Report, counted
from moescope.analysis.sources.answers import cached_report

NOTE = Note("Only step 7 is shown.", "step", "Choose another with {}.")


def test_a_note_names_the_flag_the_control_or_nothing():
    assert copy.deepcopy(NOTE) == "Only step 7 is shown. Choose another with --step."
    assert NOTE.naming({"step": "“Step”"}) == "Only step 7 is shown. Choose another with “Step”."
    assert NOTE.naming({"rank": "“Rank”"}) == "Only step 7 is shown."


def test_a_cached_answer_keeps_its_headline_and_its_notes_as_data(tmp_path):
    (source := tmp_path / "source").write_text("anything")
    report = Report(pa.table({"rank": [0]}), (NOTE, "A plain note."), True, "Rank 0 is last.")
    cached_report([source], "question", lambda: report, slow_s=0)
    again = cached_report([source], "question", lambda: None, slow_s=0)
    assert again == report
    assert again.notes[0].naming({}) == "Only step 7 is shown."


def test_a_count_agrees_with_its_noun():
    assert [counted(1, "rank"), counted(1024, "rank"), counted(0, "batch", "batches")] == [
        "1 rank",
        "1,024 ranks",
        "0 batches",
    ]
