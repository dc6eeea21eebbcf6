"""The held-out loss: what it measures, and that training goes on as if it had not been measured."""

import numpy as np
import pytest

from moescope.planning.config import from_dict
from moescope.trainer.data.loader import open_loader, read_batch
from moescope.trainer.evaluate import evaluate
from tests.support import ask
from tests.trainer.jobs import mesh, train, worst

# All state that an evaluation could move is in play: the bias, the last step's counts, the routing records.
BASE = (
    "train.global_batch=4 train.steps=3 balance.bias_rate=0.02 balance.scope=previous balance.weight=0.5 "
    "record.routing_every=1 data.weights.code=3 data.weights.prose=1"
)
VALIDATED = "train.eval_every=2 train.eval_batches=2"


def loss_of_last_checkpoint(run, sequences):
    """On the held-out sequences, by the plain model in one process."""
    loader, file = open_loader(from_dict(run.info["config"])), run.path.with_suffix(".npy")
    assert len(loader.order.held_out) == sequences
    held_out = read_batch(loader.corpus, loader.order.held_out, 32, range(sequences))
    np.save(file, np.hstack([held_out.tokens, held_out.targets[:, -1:]]))
    return evaluate(run.path, file)["loss"]


@pytest.mark.parametrize(
    "settings",
    [
        mesh("pp=2 ep=2"),
        *(
            pytest.param(settings, marks=pytest.mark.exhaustive)
            for settings in ("", mesh("dp=2 cp=2"), "train.precision=fp8", mesh("ep=2 spare_experts=1 spare_every=1"))
        ),
    ],
)
def test_the_held_out_loss_is_that_of_the_checkpoint_and_moves_no_training_state(tmp_path, settings):
    plain = train(tmp_path / "plain", f"{BASE} {settings}")
    run = train(tmp_path / "run", f"{BASE} {settings} {VALIDATED}")
    for name in ("loss", "aux_loss", "grad_norm"):
        assert run.metric(name) == plain.metric(name), name
    assert run.load() == plain.load()
    assert len(run.rows("routing")) == len(plain.rows("routing")) and len(run.rows("timing")) > 0
    assert {row["stage"] for row in run.rows("timing")} - {"eval"} == {row["stage"] for row in plain.rows("timing")}
    assert worst(run.tensors(), plain.tensors())[0] == 0

    expected = loss_of_last_checkpoint(run, sequences=8)
    rows = ask("sql", run.path, "SELECT step, val_loss FROM metrics WHERE val_loss IS NOT NULL ORDER BY step")["rows"]
    assert [row["step"] for row in rows] == [2, 3]
    assert rows[-1]["val_loss"] == pytest.approx(expected, rel=1e-2 if "fp8" in settings else 1e-5)


def test_padding_of_a_small_corpus_is_not_scored(tmp_path):
    (tmp_path / "a.txt").write_text("All happy families are alike. " * 24)  # 22 sequences, of which 2 are held out.
    ask("tokenize", tmp_path / "a.txt", "--out", tmp_path / "shards")
    run = train(
        tmp_path / "run", f"data.path={tmp_path / 'shards'} model.num_layers=1 train.steps=1 train.eval_every=1"
    )
    assert run.metric("val_loss") == [pytest.approx(loss_of_last_checkpoint(run, sequences=2), rel=1e-5)]
