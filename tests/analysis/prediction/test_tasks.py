"""The graph that is replayed against what the real trainer does."""

import pytest

from moescope.analysis.diagnosis.whatif import whatif
from moescope.analysis.sources.source import Source
from moescope.planning.config import from_dict
from moescope.planning.tasks import step_layout, step_tasks
from tests.trainer.jobs import mesh, train

LONG_TAIL = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("tiny-deepseek-v2", mesh("pp=2 ep=2")),
        ("tiny-qwen3", f"{mesh('pp=2 schedule=1f1b')} balance.scope=global"),
        pytest.param("tiny-qwen3", f"{mesh('ep=2')} balance.scope=global", marks=LONG_TAIL),
        pytest.param("tiny-qwen3", mesh("dp=2 ep=2 schedule=1f1b"), marks=LONG_TAIL),
        pytest.param("tiny-gpt-oss", mesh("pp=2 cp=2"), marks=LONG_TAIL),
        pytest.param("tiny-dense", "train.precision=bf16", marks=LONG_TAIL),
    ],
)
def test_the_graph_holds_the_trainers_stages_in_its_order_and_replays_its_step(tmp_path, preset, settings):
    run = train(tmp_path / "run", settings, preset)
    config = from_dict(run.info["config"])
    tasks = step_tasks(step_layout(config))
    rows = [row for row in run.rows("timing", "start_ns") if row["step"] == 3]
    for stage in range(config.mesh.pp):
        rank_rows = [row for row in rows if row["rank"] == stage * config.mesh.stage_size]
        labels = [(row["stage"], row["layer"], row["phase"], row["microbatch"]) for row in rank_rows]
        beside = [label for label in labels if label[0] in ("dispatch", "combine", "pipeline", "gc") and label[2]]
        computed = [label for label in labels if label not in beside and label[0] != "gc"]
        planned = [task for task in tasks if task.pp_rank == stage]
        assert [task.label for task in planned if task.stream == "compute"] == computed
        assert {task.label for task in planned if task.stream != "compute"} <= set(beside)
    # Twice the batch goes through the planned graph, and at most doubles the step.
    (row,) = whatif(Source(run.path), changes=[f"train.global_batch={2 * config.train.global_batch}"]).rows
    assert row["measured_ms"] >= 1e3 * run.metric("step_time_s")[2] * 0.999
    assert row["replayed_ms"] < row["predicted_ms"] < 2.5 * row["replayed_ms"]
