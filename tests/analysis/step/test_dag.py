"""The vectorised replay against one that takes a node at a time."""

import numpy as np
import pytest

from moescope.analysis.step.dag import Dag
from moescope.analysis.step.planned import PlannedGraph, modelled_step
from moescope.planning.config import load_config
from moescope.planning.tasks import step_layout


@pytest.mark.parametrize("seed", range(40))
def test_the_replay_agrees_with_one_node_at_a_time(seed):
    draw = np.random.default_rng(seed)
    count = int(draw.choice([2, 9, 60, 1500]))
    lanes = np.sort(draw.integers(0, draw.choice([1, 3, 40]), count))
    chained = np.append(False, lanes[1:] == lanes[:-1])
    times = draw.permutation(count)
    times = times[np.lexsort((times, lanes))]  # Rising along each lane, so that edges forward in time make no cycle.
    sources, targets = draw.integers(0, count, (2, int(draw.integers(0, 2 * count))))
    sources, targets = sources[times[sources] < times[targets]], targets[times[sources] < times[targets]]
    durations, cut = draw.integers(0, 10**9, count), draw.random(len(sources)) < 0.2

    def one_by_one(kept):
        ends = np.zeros(count, np.int64)
        for node in np.argsort(times):
            waited = [ends[node - 1] if chained[node] else 0, *ends[sources[kept & (targets == node)]]]
            ends[node] = max(waited) + durations[node]
        return ends

    dag, whole = Dag(chained, sources, targets), one_by_one(np.ones(len(cut), bool))
    assert dag.ends(durations).tolist() == whole.tolist()
    assert dag.ends(durations, cut).tolist() == one_by_one(~cut).tolist()
    assert durations[dag.longest_paths(durations, np.arange(count), np.zeros(count, int))].sum() == whole.max()


def test_a_cycle_is_broken_at_the_node_that_was_recorded_first():
    dag = Dag(np.array([False, False]), np.array([0, 1]), np.array([1, 0]), np.array([9, 2]).take)
    assert dag.ends(np.array([5, 3])).tolist() == [8, 3]


def attention_only(kind):
    return {"f": 1.0, "b": 2.0}.get(kind.phase, 0.0) if kind.name == "attention" else 0.0


@pytest.mark.parametrize(("pp", "microbatches"), [(1, 3), (2, 2), (4, 40)])
def test_a_modelled_1f1b_step_takes_what_the_formula_gives(pp, microbatches):
    settings = f"model.num_layers=8 parallel.pp={pp} parallel.schedule=1f1b train.global_batch={microbatches}"
    step = modelled_step(load_config("tiny-qwen3", settings.split()), attention_only)
    turn_ms = 3 * 8 / pp
    assert step == pytest.approx(((microbatches + pp - 1) * turn_ms, (pp - 1) * turn_ms, 0))


def test_a_long_dualpipev_step_is_extended_from_short_ones():
    settings = "model.num_layers=8 parallel.pp=2 parallel.ep=2 parallel.schedule=dualpipev train.global_batch=60"
    config = load_config("tiny-qwen3", settings.split())
    graph = PlannedGraph(step_layout(config))
    whole = graph.replay(np.array([[len(task.kind.name) for task in graph.tasks]], float))
    assert modelled_step(config, lambda kind: len(kind.name)) == pytest.approx(whole, rel=0.01)
