"""Real jobs with a fault planted. Each is far larger than the noise of a busy machine."""

import gc
import time
from functools import partial

import pytest

from benchmarks.faults import Fault, plant
from moescope.analysis.diagnosis.diagnose import diagnose
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.stragglers import stragglers
from tests.trainer import jobs

DELAY_S = 0.4  # In each of two microbatches.


def delay(rank):
    import torch.distributed as dist

    from moescope.trainer.executor import Executor

    @jobs.wrap(Executor, "_route")
    def _(route, executor, layer, *args):
        if dist.get_rank() == rank and layer == 1 + rank:
            time.sleep(DELAY_S)
        return route(executor, layer, *args)


@pytest.mark.parametrize(
    ("axis", "late", "stage"), [("ep", 1, "dispatch"), ("dp", 0, "gather_params"), ("pp", 1, "pipeline")]
)
def test_a_delayed_peer_shows_as_the_others_blocked_time_and_is_named(tmp_path, axis, late, stage):
    batch = 2 if axis == "pp" else 4
    settings = f"parallel.{axis}=2 parallel.schedule=1f1b train.global_batch={batch} train.steps=6"
    run = jobs.train(tmp_path / "run", settings, plant=partial(delay, late))
    blocked = {0: 0, 1: 0}
    for row in run.rows("timing"):
        if row["step"] > 2 and row["stage"] in (stage, "reduce_grads"):
            blocked[row["rank"]] += row["blocked_ns"] / 1e9 / 4
    assert blocked[1 - late] - blocked[late] == pytest.approx(2 * DELAY_S, rel=0.4)

    named = stragglers(Source(run.path), Selection(step="3-6")).rows[0]
    assert (named["rank"], named["per_step_ms"]) == (late, pytest.approx(2000 * DELAY_S, rel=0.4))
    first = diagnose(Source(run.path)).rows[0]
    assert (first["cause"], first["rank"], first["layer"]) == ("slow_rank", late, 1 + late)
    assert first["cost_ms"] == pytest.approx(2000 * DELAY_S, rel=0.4)


@pytest.mark.parametrize(
    ("fault", "rank"),
    [
        (Fault("slow_link", 60), None),
        (Fault("stalled_loader", 800, rank=0), 0),
        pytest.param(Fault("collector_pauses", 2, rank=1), 1, marks=pytest.mark.exhaustive),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_a_planted_fault_is_the_first_cause(tmp_path, fault, rank):
    settings = "parallel.ep=2 model.num_layers=2 train.global_batch=2 train.steps=5"
    run = jobs.train(tmp_path / "run", settings, plant=partial(plant, fault))
    first = diagnose(Source(run.path)).rows[0]
    assert (first["cause"], first["rank"]) == (fault.cause, rank)


def test_a_loop_that_marks_only_its_steps_shows_its_pauses_and_its_spike(tmp_path):
    from moescope.instrumentation import Recorder

    with Recorder(tmp_path / "run", num_layers=1, num_experts=0, top_k=0) as recorder:
        for step in range(1, 9):
            with recorder.step(step):
                if step % 2:
                    gc.collect()
                recorder.metrics(loss=9 if step == 6 else 5 - step / 10)
    assert {row["cause"] for row in diagnose(Source(tmp_path / "run")).rows} == {"gc_pause", "loss_spike"}
