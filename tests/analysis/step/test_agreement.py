"""All questions about time answer from one Step, and the measure of its graph fails where the graph is wrong."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from moescope.analysis.questions import Source, critical_path, diagnose, diff, stragglers, whatif
from moescope.analysis.selection import ALL
from moescope.analysis.step.replay import Edges
from moescope.analysis.step.step import EXPLAINED_PCT, Step
from moescope.analysis.timeline.stages import grouped_stages
from moescope.analysis.timeline.steps import summary
from moescope.planning.errors import CannotAnswer
from tests.support import SHARED

PATTERNS = ("jobs/*", "retimed/*", "captures/*", "captures/sleeping_rank/*", "traces/kineto/*", "traces/nsight/*")
CASES = ("cublas_experts", "deepep_v2", "hot_rank_by_layer", "hybridep_sync", "megatron_ranges", "real_loads")
CASES += ("profilers_start_apart", "*.json.gz")
WITHOUT_A_STEP = ("README.md", "megatron_stdout.log", "cpu_only.json.gz")
SOURCES = [
    str(path.relative_to(SHARED))
    for pattern in (*PATTERNS, *(f"cases/{case}" for case in CASES))
    for path in sorted(SHARED.glob(pattern))
    if path.name not in WITHOUT_A_STEP
]


def total(rows, column, **wanted):
    return sum(row[column] or 0 for row in rows if all(row[key] == value for key, value in wanted.items()))


@pytest.mark.parametrize("name", SOURCES or ["none"])
def test_all_questions_agree_on_the_step_the_bubble_and_the_waiting(shared, name):
    source = Source(shared / name)
    (predicted,), stages = whatif(source).rows, grouped_stages(source, ALL, ["stage"]).rows
    step_ms, findings = predicted["measured_ms"], diagnose(source).rows
    same = {"rel": 1e-3, "abs": step_ms / 1e4}

    assert predicted["predicted_ms"] == approx(step_ms, **same)
    assert total(stages, "per_step_ms") == approx(step_ms, **same)
    assert total(critical_path(source, by="kind").rows, "max_saving_ms") == approx(step_ms, **same)
    if (summarised := summary(source).rows[0]["step_ms"]) is not None:
        assert summarised == approx(step_ms, **same)
        assert diff(source, source, by="step").rows[0]["a_ms"] == approx(step_ms, **same)
    for row in (row for row in findings if row["cost_ms"] and row["cause"] != "slow_steps"):
        assert 100 * row["cost_ms"] / row["share_pct"] == approx(step_ms, **same)

    bubble_ms = total(stages, "per_step_ms", stage="bubble")
    assert predicted["bubble_ms"] == approx(bubble_ms, **same)
    if findings and findings[0]["cause"] == "pipeline_bubble":
        assert findings[0]["cost_ms"] == approx(bubble_ms, **same)

    waits, step = Step.of(source).waits, Step.of(source)
    rank_steps = len(step.graph.ranks) * len(step.times.step)
    exposed_ms = total(stages, "exposed_ms") / rank_steps
    pipeline_ms = waits.exposed_ns[waits.in_pipeline].sum() / 1e6 / rank_steps
    assert predicted["exposed_comm_ms"] == approx(exposed_ms - pipeline_ms, **same)
    try:
        ranks, collectives = stragglers(source).rows, stragglers(source, by="collective").rows
    except CannotAnswer:
        return
    assert total(ranks, "own_wait_ms") == approx(total(collectives, "cost_ms"), **same)
    assert total(ranks, "own_wait_ms") / rank_steps <= exposed_ms + step_ms / 1e4
    if [row["cause"] for row in findings] == ["slow_rank"]:
        assert (ranks[0]["rank"], ranks[0]["per_step_ms"]) == (findings[0]["rank"], approx(findings[0]["cost_ms"]))


@pytest.mark.parametrize(
    "name", ["jobs/slow_worker", "jobs/uneven_sequences", "jobs/heavy_last_stage", "captures/a100_megatron_tp8"]
)
def test_a_graph_without_its_edges_between_ranks_does_not_explain_the_step(shared, name):
    whole, cut = Step.of(Source(shared / name)), Step.of(Source(shared / name))
    graph, edges = whole.graph, whole.graph.edges
    within_a_rank = graph.pieces.rank[edges.awaited] == graph.pieces.rank[edges.waiting]
    edges = Edges(*(column[within_a_rank] for column in edges))
    cut.graph = replace(graph, edges=edges, pieces=graph.pieces.replace(meeting=np.full_like(graph.pieces.meeting, -1)))
    assert whole.explained_pct > 95 and cut.explained_pct < EXPLAINED_PCT
    assert "explains the step poorly" in cut.replay_notes[0]
