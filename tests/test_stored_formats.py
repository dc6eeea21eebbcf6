"""Files that an earlier version wrote must still open, whole."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from benchmarks.agents.results import tabulate
from moescope.analysis.routing.load import expert_load
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.stages import stage_times
from moescope.planning.config import load_config
from moescope.planning.placement import read_placement
from moescope.workflows.verdicts.optimization import check_optimization
from tests.support import ROOT, ask, moescope

FIXTURES = ROOT / "tests" / "fixtures"
STORED = FIXTURES / "format-1"
SPARES = FIXTURES / "spares-1" / "run"
ATTACHED = FIXTURES / "attached-1"
PROCEDURES = FIXTURES / "procedures-1"
TABLES = sorted({part.parent for run in (STORED / "run", SPARES, ATTACHED) for part in run.glob("*/*.parquet")})


@pytest.mark.parametrize("folder", TABLES, ids=lambda folder: str(folder.relative_to(FIXTURES)))
def test_every_row_of_every_run_is_read(folder):
    stored = pq.read_table(folder)
    read = Source(folder.parent).query(folder.name, f"FROM {folder.name}").select(stored.column_names)
    assert sorted(read.to_pylist(), key=str) == sorted(stored.to_pylist(), key=str) != []


@pytest.mark.parametrize(("run", "steps", "tokens"), [(SPARES, 4, 4 * 8), (ATTACHED, 8, 2 * 2 * 8)])
def test_a_stored_run_answers_the_main_questions(run, steps, tokens):
    source = Source(run)
    assert source.faults == []
    layers = expert_load(source, Selection()).rows
    assert [(row["tokens"], row["assignments"]) for row in layers] == [(steps * tokens, steps * tokens * 2)] * 2
    assert {"attention", "mlp", "optimizer"} <= {row["stage"] for row in stage_times(source, Selection()).rows}
    assert ask("summary", run)["rows"][0]["status"] == "finished"
    assert not {"crash", "hang", "bad_capture"} & {row["cause"] for row in ask("diagnose", run)["rows"]}


def test_the_routing_file_and_the_arrays_hold_the_runs_routing():
    run = Source(STORED / "run")
    alone, of_run = (Source(STORED / "routing.parquet"), Selection()), (run, Selection(rank=0))
    assert expert_load(*alone, by="expert").rows == expert_load(*of_run, by="expert").rows
    sql = "FROM routing WHERE step <= 2 ORDER BY step, layer, sample, position"
    assert Source(STORED / "arrays").query("routing", sql).to_pylist() == run.query("routing", sql).to_pylist()
    assert np.load(STORED / "arrays" / "step-00000001.npz")["expert_ids"].shape == (2, 32, 2)


def test_the_placement_and_the_config_are_those_of_the_run():
    assert read_placement(STORED / "placement.json").ranks(1, 4) == [0, 1, 1, 0]
    held = Source(STORED / "run").query("placement", "SELECT ep_rank FROM placement WHERE layer = 1 ORDER BY expert")
    assert held["ep_rank"].to_pylist() == [0, 1, 1, 0]
    config = load_config(STORED / "config.toml")
    assert (config.model.num_experts, config.optimizer.lr, config.balance.bias_rate) == (4, 0.01, 0.01)


def test_the_checkpoint_and_the_shards_resume_to_the_stored_losses(tmp_path):
    """Step 3 needs every weight and the same tokens, and step 4 the optimizer's state too."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    moescope("train", "config.toml", "--out", "run", "--resume", cwd=tmp_path)
    segments = json.loads((tmp_path / "run" / "run.json").read_text())["segments"]
    assert [segment["first_step"] for segment in segments] == [1, 3]
    ours, stored = (pq.read_table(folder / "run" / "metrics") for folder in (tmp_path, STORED))
    for name in ("loss", "grad_norm"):
        assert ours[name].to_pylist() == pytest.approx(stored[name].to_pylist(), rel=1e-4)


def test_a_checkpoint_with_spare_experts_resumes_to_the_stored_losses(tmp_path):
    shutil.copytree(STORED / "shards", tmp_path / "shards")
    shutil.copytree(SPARES, tmp_path / "run")
    shutil.copy(FIXTURES / "placement-2" / "placement.json", tmp_path)
    settings = ["parallel.ep=2", "parallel.spare_experts=1", "parallel.placement=placement.json"]
    options = [f"--set={setting}" for setting in settings]
    moescope("train", STORED / "config.toml", *options, "--out", "run", "--resume", cwd=tmp_path)
    ours, stored = (Source(run).query("metrics", "FROM metrics ORDER BY step") for run in (tmp_path / "run", SPARES))
    assert [segment.first_step for segment in Source(tmp_path / "run").segments] == [1, 3]
    for name in ("loss", "grad_norm"):
        assert ours[name].to_pylist() == pytest.approx(stored[name].to_pylist(), rel=1e-4)


def test_a_stored_search_is_judged_from_its_runs():
    checks = {name: (passed, detail) for name, passed, detail in check_optimization(PROCEDURES / "optimize", 50)}
    assert [(name, passed) for name, (passed, _) in checks.items()] == [
        ("config", True),
        ("trains alike", True),
        ("faster", True),
    ]
    (stored,) = json.loads((PROCEDURES / "optimize/report.json").read_text())["rows"]
    # The stored figure counted step 3, which is still start-up. Steps 4 to 7 take 14.1, 14.0, 15.8 and 14.3 ms.
    assert f"took {stored['before_ms']:.1f} ms and takes 14.5 ms" in checks["faster"][1]


def test_a_stored_agent_task_is_reported():
    (row,) = tabulate([PROCEDURES / "agent-task"]).rows
    assert (row["task"], row["success"], row["context_tokens"], row["shell_calls"]) == ("rope", False, 1000, None)
