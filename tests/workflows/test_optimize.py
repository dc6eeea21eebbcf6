import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from moescope.cli.main import app
from moescope.planning.config import load_config, to_dict
from moescope.planning.errors import InputError
from moescope.workflows import training
from moescope.workflows.candidates import alterations
from moescope.workflows.optimize import optimize
from tests.analysis.prediction.runs import even_routing, lockstep, write_run
from tests.workflows.fixed_times import fix_times

SMALL = ["model.num_layers=2", "train.global_batch=2"]

# Faster, since the experts do nothing, and wrong for the same reason.
PLANT = """
import sys
if any(word.endswith(".toml") and "micro_batch = 32" in open(word).read() for word in sys.orig_argv):
    from moescope.trainer.models.layer import Layer
    Layer.mlp = lambda self, rows, weights, group_ends: rows * weights[:, None]
"""


def test_a_poor_config_gains_and_a_faster_but_wrong_change_is_rejected(tmp_path, monkeypatch):
    """The trials really train. Their times are then made up: a fixed cost per stage, whatever the microbatch's size."""
    train = training.start

    def train_and_fix_times(words, settings, run, log):
        assert train(words, settings, run, log) == 0, log.read_text()
        fix_times(run)
        return 0

    monkeypatch.setattr(training, "start", train_and_fix_times)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    (tmp_path / "sitecustomize.py").write_text(PLANT)
    poor = ["model.num_layers=2", "train.seq_len=8", "train.global_batch=32", "record.memory_step=0"]
    out = tmp_path / "out"
    words = [*(f"--set={word}" for word in poor), "--trials=2", "--steps=10", "--format=json"]
    done = CliRunner().invoke(app, ["optimize", "tiny-qwen3", f"--out={out}", *words], catch_exceptions=False)
    wrong, right = json.loads(done.stdout)["rows"]
    assert (wrong["change"], wrong["verdict"]) == ("train.micro_batch=32 balance.scope=sequence", "trains_differently")
    assert (right["change"], right["verdict"]) == ("train.micro_batch=16 balance.scope=sequence", "kept")
    assert wrong["measured_ms"] < wrong["before_ms"] and right["measured_ms"] < right["before_ms"] / 2
    assert load_config(out / "best.toml") == load_config("tiny-qwen3", [*poor, *right["change"].split()])
    stored = json.loads((out / "report.json").read_text())
    assert (stored["baseline"], stored["best"], stored["rows"]) == ("trials/00-baseline", "trials/02", [wrong, right])
    assert "trains_differently" in (out / "report.md").read_text()


@pytest.fixture
def search(tmp_path, monkeypatch):
    """Optimize with a stand-in for the trainer. `speeds` gives each run's speed by name, and None makes it fail."""

    def run(speeds, settings=(), losses=None, **options):
        def start(words, _, folder, log):
            if (factor := speeds[folder.name]) is None:
                log.write_text("step 1\nerror: rank 0 was killed by SIGKILL.\n")
                return 1
            config = load_config(words[1])
            sizes = f"{' '.join(SMALL)} train.global_batch={config.microbatches}"
            tables = lockstep(sizes, slowed=[factor * 2 / config.microbatches * (1 + n % 2 / 100) for n in range(8)])
            for row in tables["metrics"]:
                row["loss"] = (losses or {}).get(folder.name, 1.0)
            write_run(folder, info={"config": to_dict(config)}, **tables, **even_routing(sizes, range(1, 9)))
            return 0

        monkeypatch.setattr(training, "start", start)
        return optimize("tiny-qwen3", [*SMALL, *settings], tmp_path / "out", **options)

    return run


TRIES = ["record.routing_tokens=0", "record.routing_tokens=1", "record.routing_tokens=2"]


def test_nothing_helped_is_a_result(search, tmp_path):
    report = search({"00-baseline": 1, "01": 0.999, "02": 1.5, "03": None}, tries=TRIES, trials=3)
    assert [row["verdict"] for row in report.rows] == ["no_gain", "slower", "failed"]
    assert "SIGKILL" in report.rows[2]["reason"] and report.notes[0].startswith("Nothing helped")
    assert load_config(tmp_path / "out/best.toml") == load_config("tiny-qwen3", SMALL)


@pytest.mark.parametrize(("control", "verdict"), [(1, "kept"), (0.9, "no_gain")])
def test_a_small_gain_must_hold_against_a_second_run_of_the_config_before(search, control, verdict):
    report = search({"00-baseline": 1, "01": 0.9, "01-control": control}, tries=TRIES, trials=1)
    assert [row["verdict"] for row in report.rows] == [verdict]


def test_small_departures_do_not_add_up_over_kept_changes(search):
    report = search({"00-baseline": 1, "01": 0.5, "02": 0.2}, losses={"01": 1.004, "02": 1.008}, tries=TRIES, trials=2)
    assert [row["verdict"] for row in report.rows] == ["kept", "trains_differently"]


def test_a_gain_that_alters_the_balance_loss_is_only_named(search):
    report = search({"00-baseline": 1}, ["train.global_batch=4", "train.micro_batch=2"])
    assert report.rows == []
    assert any("train.micro_batch=4" in note and "--allow balance" in note for note in report.notes)


def test_it_is_tried_once_allowed(search):
    report = search(
        {"00-baseline": 1, "01": 0.5}, ["train.global_batch=4", "train.micro_batch=2"], allow=["balance"], trials=1
    )
    assert [(row["change"], row["verdict"]) for row in report.rows] == [("train.micro_batch=4", "kept")]


def test_another_batch_is_measured_but_never_kept(search):
    report = search({"00-baseline": 1, "01": 1}, allow=["batch"], tries=["train.global_batch=4"], trials=1)
    assert report.rows[0]["verdict"] == "unverified" and "-50.0%" in report.rows[0]["reason"]


@pytest.mark.parametrize(
    ("before", "change", "altered"),
    [
        ("", "parallel.ep=2 parallel.schedule=1f1b train.recompute=full", set()),
        ("", "train.micro_batch=2", {"balance"}),
        ("", "train.micro_batch=2 balance.scope=sequence", set()),
        ("balance.weight=0", "train.micro_batch=2", set()),
        ("balance.scope=global", "train.micro_batch=2", set()),
        ("balance.scope=global", "balance.scope=previous", {"balance"}),
        ("", "train.precision=bf16 train.seq_len=32", {"precision", "batch"}),
        ("", "optimizer.lr=0.1", {"experiment"}),
    ],
)
def test_what_alters_the_mathematics(before, change, altered):
    configs = (load_config("tiny-qwen3", words.split()) for words in (before, f"{before} {change}"))
    assert alterations(*configs) == altered


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"tries": ["train.precision=bf16"]}, "--allow precision"),
        ({"tries": ["train.seed=1"], "allow": ["batch"]}, "alters the experiment"),
        ({"tries": ["train.microbatch=2"]}, "Did you mean"),
        ({"allow": ["everything"]}, "batch, precision, balance"),
        ({"steps": 3}, "too few"),
    ],
)
def test_a_wrong_request_is_refused_before_any_work(search, tmp_path, options, said):
    with pytest.raises(InputError, match=said):
        search({}, **options)
    assert not (tmp_path / "out").exists()


def test_earlier_trials_are_never_overwritten(search, tmp_path):
    Path(tmp_path, "out/trials").mkdir(parents=True)
    with pytest.raises(InputError, match="not an empty folder"):
        search({})
