"""What the trainer's error and `diagnose` say when one of its ranks hangs, or its loss stops being finite."""

import os
import signal
import time
from functools import partial

import pytest

from moescope.analysis.diagnosis.diagnose import diagnose
from moescope.analysis.sources.source import Source
from moescope.instrumentation.labels import STAGE
from tests.trainer.jobs import mesh, train, wrap


def halt_in_the_experts(rank, fault):
    import torch.distributed as dist

    from moescope.instrumentation.timing import Span

    @wrap(Span, "__enter__")
    def enter(original, span):
        original(span)
        if (dist.get_rank(), span.labels[STAGE], span._timeline.position.read().step) == (rank, "mlp", 2):
            os.kill(os.getpid(), signal.SIGSTOP) if fault == "stop" else time.sleep(3600)
        return span


@pytest.mark.parametrize(
    ("axes", "rank", "fault", "words"),
    [
        ("pp=2 ep=2", 2, "sleep", "never arrived"),
        pytest.param("pp=2", 0, "sleep", "never arrived", marks=pytest.mark.exhaustive),
        pytest.param("ep=2", 1, "stop", "is stopped", marks=pytest.mark.exhaustive),
        pytest.param("dp=2 cp=2", 3, "sleep", "never arrived", marks=pytest.mark.exhaustive),
    ],
)
def test_a_timeout_names_the_rank_that_the_others_waited_for(tmp_path, axes, rank, fault, words):
    settings = f"{mesh(axes)} parallel.timeout_s=20 train.global_batch=8"
    run = train(tmp_path / "run", settings, plant=partial(halt_in_the_experts, rank, fault), status=1)
    error = run.output[run.output.index("error: ") :]
    assert error.startswith(f"error: rank {rank} {words}") and "in stage mlp" in error and "--resume" in error, error
    rows = [row for row in diagnose(Source(run.path)).rows if row["cause"] in ("hang", "crash")]
    assert [(row["cause"], row["rank"], row["stage"], row["step"]) for row in rows] == [("hang", rank, "mlp", 2)]


def test_a_loss_that_is_not_finite_is_a_crash_of_that_kind(tmp_path):
    run = train(tmp_path / "run", "optimizer.lr=1e18 train.steps=8 optimizer.warmup_steps=0", status=1)
    first = diagnose(Source(run.path)).rows[0]
    assert first["cause"] == "crash" and "non-finite" in first["evidence"] and "--resume" in first["action"]
