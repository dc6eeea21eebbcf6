"""What the dashboard may open, and the answers that it keeps."""

import shutil

import pyarrow as pa
import pytest

from moescope.analysis.diagnosis.run_list import list_runs
from moescope.analysis.report import Report
from moescope.analysis.sources.answers import cached_report
from moescope.analysis.sources.cache import stamp
from moescope.analysis.sources.catalog import catalog, is_job, require_inside
from moescope.instrumentation import schema
from moescope.planning.errors import InputError
from tests.analysis.traces import GEMM, Process, write


def test_a_folder_offers_its_runs_its_files_and_its_folders_of_ranks(tmp_path):
    root = tmp_path / "work"
    for run in ("a", "a/fixed", "deep/b", ".hidden"):
        schema.write_run(root / run, {})
    write(root / "a/profiles", "kineto", Process().kernel(GEMM, 0, 1))
    write(root / "ranks", "kineto", Process().kernel(GEMM, 0, 1), Process(pid=200).kernel(GEMM, 0, 1))
    (root / "notes.txt").write_text("not a source")
    names = ["work/a", "work/a/fixed", "work/deep/b", "work/ranks", "work/ranks/trace0.json", "work/ranks/trace1.json"]
    assert catalog([root, root / "a"]) == {name: tmp_path / name for name in names}


def test_sources_of_one_name_stay_apart(tmp_path):
    runs = [tmp_path / side / "run" for side in "ab"]
    for run in runs:
        schema.write_run(run, {})
    assert list(catalog(runs).values()) == runs


def test_a_link_out_of_the_sources_is_not_followed_but_for_checkpoints(tmp_path):
    run, outside = tmp_path / "work/run", write(tmp_path / "outside", "kineto", Process().kernel(GEMM, 0, 1))
    schema.write_run(run, {})
    (run.parent / "elsewhere").symlink_to(outside)
    (run / "checkpoints").symlink_to(outside)
    assert list(catalog([run.parent])) == ["work/run"]
    require_inside(run, [run.parent])
    (run / "profiles").symlink_to(outside)
    with pytest.raises(InputError, match="profiles is a link"):
        require_inside(run, [run.parent])
    require_inside(run, [run.parent, outside])


def test_the_stamp_changes_with_the_content_alone(tmp_path):
    folder = write(tmp_path / "ranks", "kineto", Process().kernel(GEMM, 0, 1))
    first = stamp(folder)
    assert stamp(folder) == first
    shutil.copy(folder / "trace0.json", folder / "trace1.json")
    assert stamp(folder) != first


def test_a_slow_answer_is_kept_whole_and_a_quick_one_is_not():
    old, new = Report(pa.table({"time_ms": [1.5, None]}), ("A note.",), False), Report(pa.table({"time_ms": [2.0]}))
    cached_report([], "slow", lambda: old, slow_s=0)
    cached_report([], "quick", lambda: old, slow_s=3600)
    assert cached_report([], "slow", lambda: new) == old and cached_report([], "quick", lambda: new) == new


def test_the_dumps_of_a_hung_job_are_one_source_and_one_row_of_runs(shared, tmp_path):
    schema.write_run(tmp_path / "a_run", {})
    for job in ("gpu_error", "host_frozen"):
        shutil.copytree(shared / "hangs" / job, tmp_path / job)
    sources = list(catalog([tmp_path]).values())
    assert [source.name for source in sources if is_job(source)] == ["a_run", "gpu_error", "host_frozen"]
    assert len(sources) == 3
    listed = list_runs(sources[1:])
    assert listed.headline == "2 jobs: 2 stalled."
    assert {(row["top_finding"], row["rank"], row["ranks"]) for row in listed.rows} == {
        ("hang", 12, 16),
        ("hang", 9, 16),
    }
