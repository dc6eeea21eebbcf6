"""These benchmarks patch the trainer's private functions, so a change of those can break them unseen."""

import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("whatif slow-link slower-link skewed even slow-kernel fast-kernel --steps 4", "balance=perfect"),
        ("spares --repeats 1", "median gain"),
        ("overlap --pairs 1", "stages_hidden_pct"),
        ("throughput --steps 2 --set model.num_layers=1", "tokens_per_s"),
        ("recording --rounds 1", "%"),
        ("attach --rounds 1", "%"),
    ],
    ids=lambda value: value.split()[0],
)
def test_a_benchmark_reaches_its_figures(command, printed):
    """Whether they meet their targets is not for a test to say."""
    name, *options = command.split()
    done = subprocess.run(
        [sys.executable, "-m", f"benchmarks.{name}", *options], cwd=ROOT, capture_output=True, text=True
    )
    assert printed in done.stdout and "Traceback" not in done.stderr, done.stderr
