import math

import pytest

from moescope.analysis.selection import Selection
from moescope.analysis.training.validate import validate
from moescope.planning.errors import CannotAnswer, InputError
from tests.analysis.prediction.runs import write_run
from tests.support import moescope

LOSSES = (5.0, 4.0, 3.0, 2.0)


@pytest.fixture
def run(tmp_path):
    """`moved` is how many of 1,000 assignments go from expert 0 to expert 1 in each step."""

    def make(losses=LOSSES, norms=None, moved=None, first=1, settings="", info=None):
        steps = range(first, first + len(losses))
        metrics = zip(steps, losses, norms or [1.0] * len(losses), strict=True)
        load = [
            {"step": step, "layer": 0, "expert": expert, "assignments": 500 + sign * count}
            for step, count in zip(steps, moved or [0] * len(losses), strict=True)
            for expert, sign in ((0, -1), (1, 1))
        ]
        rows = [{"step": step, "loss": loss, "grad_norm": norm} for step, loss, norm in metrics]
        return write_run(tmp_path / f"run{len(list(tmp_path.iterdir()))}", settings, info, metrics=rows, load=load)

    return make


def test_runs_within_the_tolerance_pass_in_any_mesh(run):
    report = validate(run(), run((5.0, 4.0, 3.0, 2.009), settings="parallel.ep=2"))
    assert report.passed
    assert [row["loss_diff_pct"] for row in report.rows] == pytest.approx([0, 0, 0, 0.45])
    assert "parallel.ep is 1 in A and 2 in B" in " ".join(report.notes)


def test_the_first_step_that_departs_is_named_even_if_later_ones_agree(run):
    a, b = run(), run((5.0, 4.021, 3.0, 2.0))
    report = validate(a, b)
    assert report.passed is False and "depart at step 2" in report.notes[0]
    assert [row["departs"] for row in report.rows] == [None, "loss", None, None]
    assert validate(a, b, tolerance=6e-3).passed
    assert validate(a, b, Selection(step="3-4")).passed


def test_a_wrong_gradient_that_the_loss_hides_fails(run):
    report = validate(run(), run(norms=[1.0, 1.04, 1.06, 1.0]))
    assert report.passed is False and "step 3: the gradient norm" in report.notes[0]


@pytest.mark.parametrize(
    ("moved", "note"),
    [((0, 11, 50, 90), "departed first, at step 2"), ((0, 9, 50, 90), "same step"), ((0, 0, 0, 90), "only later")],
)
def test_it_says_whether_routing_departed_first(run, moved, note):
    report = validate(run(), run((5.0, 4.0, 3.5, 2.5), moved=moved))
    assert note in report.notes[1]
    assert [row["routing_moved_pct"] for row in report.rows] == pytest.approx([count / 10 for count in moved])


@pytest.mark.parametrize(
    "other",
    [
        {"settings": "train.seed=1"},
        {"settings": "model.top_k=3"},
        {"settings": "train.global_batch=16"},
        {"settings": "data.mask_documents=true"},
        {"info": {"data": {"fingerprint": "another"}}},
        {"info": {"init": "/models/released"}},
        {"info": {"status": "failed"}},
    ],
)
def test_equal_losses_do_not_pass_another_experiment_or_a_crash(run, other):
    assert validate(run(), run(**other)).passed is False


def test_another_trainers_runs_are_compared_as_far_as_they_say(run):
    a, b, c = (run(norms=[None] * 4, info={"config": {"seed": seed}}) for seed in (1, 1, 2))
    assert validate(a, b).passed and "no gradient norm" in validate(a, b).notes[0]
    assert validate(a, c).passed is False


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_loss_that_is_not_finite_never_agrees(run, value):
    assert validate(run((5.0, value)), run((5.0, value))).passed is False


def test_no_gate_passes_for_lack_of_data(run):
    with pytest.raises(CannotAnswer, match="share none"):
        validate(run(), run(first=5))
    with pytest.raises(CannotAnswer, match="no losses"):
        validate(run(), run([None] * 4))
    with pytest.raises(InputError, match="--tolerance"):
        validate(run(), run(), tolerance=math.nan)


def test_a_long_run_is_judged_whole_and_shown_around_the_departure(run):
    report = validate(run([1.0] * 500), run([1.0] * 299 + [2.0] * 201), top=4)
    assert [row["step"] for row in report.rows] == [298, 299, 300, 301]


def test_the_command_exits_with_its_verdict(run):
    a = run().path
    assert moescope("validate", a, run().path).stdout.endswith("PASS\n")
    assert moescope("validate", a, run(settings="train.seed=3").path, status=1).stdout.endswith("FAIL\n")
