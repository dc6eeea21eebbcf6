"""In transformers' own Trainer on two ranks, the command that `diagnose` advises cures a skewed router."""

import pytest

from benchmarks.cure import follow_the_advice, train, write_skewed_model
from moescope.analysis.questions import Source, validate, whatif
from moescope.analysis.routing.batches import batch_imbalance
from moescope.analysis.routing.churn import churn
from tests.routing_files import column


@pytest.mark.exhaustive
def test_the_advised_renumbering_evens_the_ranks_and_trains_alike(tmp_path):
    model, renumbered = tmp_path / "model", tmp_path / "renumbered"
    write_skewed_model(model)
    train(model, tmp_path / "before")
    follow_the_advice(tmp_path / "before", model, renumbered)
    train(renumbered, tmp_path / "after")
    before, after = Source(tmp_path / "before"), Source(tmp_path / "after")
    assert min(column(batch_imbalance(before), "rank_imbalance")) > 1.7
    assert max(column(batch_imbalance(after), "rank_imbalance")) < 1.05
    (prediction,) = whatif(before, changes=[f"parallel.placement={renumbered / 'placement.json'}"]).rows
    assert prediction["predicted_ms"] < prediction["measured_ms"]
    report = validate(before, after)
    assert report.passed and max(column(report, "routing_moved_pct")) < 0.1
    assert max(column(churn(before, after), "changed_pct")) < 0.1
