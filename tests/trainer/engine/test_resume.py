"""Whatever ends a job, its run opens, and a resume ends as the unbroken run does."""

import errno
import json
import os
import random
import shutil
import signal
import threading
from collections import Counter, defaultdict
from functools import partial
from itertools import count, product
from math import prod
from pathlib import Path
from types import SimpleNamespace

import pytest

from moescope.analysis.sources.source import Source
from moescope.instrumentation import schema
from moescope.planning.errors import CannotAnswer, InputError
from moescope.trainer.checkpoint import CheckpointWeights
from moescope.trainer.checkpoint_index import steps
from tests.support import ask, moescope
from tests.trainer.jobs import mesh, start, train, worst, wrap

# All that a resume could forget is in play: moments, the bias, the last step's counts, the place in the data.
BASE = (
    "model.num_layers=2 train.global_batch=4 train.steps=6 train.checkpoint_every=2 balance.bias_rate=0.02 "
    "balance.scope=previous balance.weight=0.5 record.routing_every=2"
)
RESUME = ["--resume"]


def assert_same(run, unbroken):
    assert run.info["status"] == "finished"
    for name in ("step", "loss", "aux_loss", "grad_norm", "lr"):
        assert run.metric(name) == unbroken.metric(name), name
    assert run.load() == unbroken.load()
    for table, order in (("dispatch", "step layer microbatch rank expert"), ("routing", "step layer sample position")):
        assert run.rows(table, *order.split()) == unbroken.rows(table, *order.split()) != [], table
    assert worst(run.tensors(), unbroken.tensors())[0] == 0


def kill_job(*_):
    os.killpg(0, signal.SIGKILL)


def kill_after(seconds):
    threading.Thread(target=lambda: kill_job(threading.Event().wait(seconds)), daemon=True).start()


def kill_in_write(kind, number):
    """Cut the `number`-th file of this kind in half just before it would have been whole, and kill the job."""
    seen = count(1)

    @wrap(os, "fsync")
    def _(fsync, descriptor):
        path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        if kind in path.name and next(seen) == number:
            os.truncate(path, path.stat().st_size // 2)
            kill_job()
        fsync(descriptor)


def kill_in_backward(number):
    from moescope.trainer.parallel.segment import AutogradSegment

    seen = count(1)
    wrap(AutogradSegment, "backward")(lambda backward, *args: kill_job() if next(seen) == number else backward(*args))


def moment(seed):
    draw = random.Random(seed)
    return [
        partial(kill_in_write, ".safetensors", draw.randint(1, 3)),
        partial(kill_in_write, ".parquet", draw.randint(1, 8)),
        partial(kill_in_backward, draw.randint(1, 24)),
        partial(kill_in_write, "rank-0000", draw.randint(1, 6)),
        partial(kill_after, draw.uniform(0.05, 0.5)),
    ][seed % 5]


# The first four kill at a counted point. A kill by the clock lands elsewhere in each run, so it is exhaustive.
@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(4, 50))])
def test_a_killed_job_resumes_to_the_unbroken_runs_losses_and_load(trained, tmp_path, seed):
    settings = f"{BASE} {mesh(['', 'ep=2', '', 'pp=2', '', 'dp=2', 'ep=2 pp=2 schedule=1f1b'][seed % 7])}".strip()
    killed = train(tmp_path / "run", settings, plant=moment(seed), status=None)
    # Only a clock can miss: on a fast machine the job may have ended by then.
    assert killed.process.exitcode in ((-signal.SIGKILL, 0) if seed % 5 == 4 else (-signal.SIGKILL,))
    if schema.is_run(killed.path):
        killed.wait_until(lambda: is_idle(killed.path))
        assert_opens(killed)
    assert_same(train(killed.path, settings, options=RESUME), trained(settings))


def assert_opens(killed):
    """No part is damaged, and every row is read, but for those of a sampled step that some rank had not written."""
    source, mesh_sizes = Source(killed.path), killed.info["segments"][-1]["mesh"]
    assert not any("damaged" in fault for fault in source.faults)
    written = {table: killed.rows(table) for table in schema.TABLES if schema.parts(killed.path, table)}
    expected, everyone, ep = dict(written), set(range(prod(mesh_sizes.values()))), mesh_sizes["ep"]
    for table in written.keys() & {"timing", "dispatch"}:
        ranks = defaultdict(set)
        for row in written[table]:
            ranks[row["step"]] |= set() if row.get("stage") == "gc" else {row["rank"]}
        if whole := {step for step in ranks if ranks[step] == everyone}:
            expected[table] = [row for row in written[table] if row["step"] in whole]
        elif table == "dispatch":  # With no whole step, a group's counts stand if all its ranks wrote.
            missing = set().union(*(everyone - present for present in ranks.values()))
            routed = {row["rank"] for row in written.get("routing", ())}
            for counted in written.keys() & ({"dispatch"} if missing <= routed else {"dispatch", "routing"}):
                expected[counted] = [
                    row for row in written[counted] if row["ep_group"] not in {n // ep for n in missing}
                ]
    for table, rows in expected.items():
        assert Counter(map(str, read_rows(source, table, written[table][0]))) == Counter(map(str, rows)), table
    return expected


def read_rows(source, table, columns):
    try:
        return source.query(table, f"FROM {table}").select(list(columns)).to_pylist()
    except CannotAnswer:
        return []


def rank_1_writes_nothing_after_step_2_and_the_job_dies_after_step_4():
    from moescope.instrumentation import Recorder
    from moescope.trainer.executor import Executor

    now = {}
    wrap(Executor, "run")(lambda run, self, step: now.update(rank=self.groups.rank, step=step) or run(self, step))

    @wrap(os, "fsync")
    def _(fsync, descriptor):
        if now.get("rank") == 1 and now["step"] > 2 and ".parquet" in os.readlink(f"/proc/self/fd/{descriptor}"):
            threading.Event().wait()
        fsync(descriptor)

    @wrap(Recorder, "stage")
    def _(stage, recorder, name, *labels, **named):
        if name == "checkpoint":
            recorder.flush()
            if now == {"rank": 0, "step": 4}:
                kill_job()
        return stage(recorder, name, *labels, **named)


def test_of_a_killed_job_whose_ranks_wrote_unequal_parts_exactly_the_whole_steps_are_read(tmp_path):
    plant = rank_1_writes_nothing_after_step_2_and_the_job_dies_after_step_4
    killed = train(tmp_path / "run", f"{BASE} {mesh('ep=2')}", plant=plant, status=-signal.SIGKILL)
    killed.wait_until(lambda: is_idle(killed.path))
    assert {(row["rank"], row["step"]) for row in killed.rows("timing") if row["step"] > 2} == {(0, 3), (0, 4)}
    assert {(row["rank"], row["step"]) for row in assert_opens(killed)["timing"]} == set(product((0, 1), (1, 2)))


def is_idle(run):
    try:
        schema.require_idle(run)
    except schema.RecordingError:
        return False
    return True


def test_a_kill_before_the_first_checkpoint_resumes_from_the_start(trained, tmp_path):
    run = train(tmp_path / "run", BASE, plant=partial(kill_in_write, ".safetensors", 1), status=-signal.SIGKILL)
    assert run.metric("step")[:2] == [1, 2]
    run = train(run.path, BASE, options=RESUME)
    assert "has no usable checkpoint, so training starts again from step 1" in run.output
    assert [row["step"] for row in ask("sql", run.path, "FROM superseded_metrics ORDER BY step")["rows"]][:2] == [1, 2]
    assert_same(run, trained(BASE))


def flip_a_bit(path, place=0.5):
    raw = bytearray(path.read_bytes())
    raw[int(place * len(raw))] ^= 1
    path.write_bytes(raw)


DAMAGE = {
    "flipped bit": lambda folder: flip_a_bit(folder / "rank-00000.safetensors"),
    "cut short": lambda folder: os.truncate(folder / "rank-00000.safetensors", 1000),
    "no tensors": lambda folder: (folder / "rank-00000.safetensors").unlink(),
    "no index": lambda folder: (folder / "rank-00000.json").unlink(),
    "web page": lambda folder: (folder / "rank-00000.json").write_text("<html>"),
    "other rows": lambda folder: (index := folder / "rank-00000.json").write_text(
        index.read_text().replace("[0, 8]", "[1, 9]")
    ),
}


@pytest.fixture
def copy(trained, tmp_path):
    return Path(shutil.copytree(trained(BASE).path, tmp_path / "run"))


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_passed_over_with_a_note(copy, capsys, damage):
    DAMAGE[damage](copy / "checkpoints/step-00000006")
    assert CheckpointWeights(copy).step == 4
    assert "step-00000006 is" in capsys.readouterr().err
    with pytest.raises(InputError, match="step-00000006 is"):
        CheckpointWeights(copy, 6)


def test_any_flipped_bit_in_an_index_is_noticed(copy):
    index, draw = copy / "checkpoints/step-00000006/rank-00000.json", random.Random(0)
    for place in [draw.random() for _ in range(200)] + [n / 10_000 for n in range(30)]:
        flip_a_bit(index, place)
        with pytest.raises(InputError):
            CheckpointWeights(copy, 6)
        flip_a_bit(index, place)


def test_a_resume_falls_back_from_a_damaged_checkpoint_and_is_not_moved_by_evaluation(trained, copy, tmp_path):
    import numpy as np

    from moescope.trainer.evaluate import evaluate

    DAMAGE["flipped bit"](copy / "checkpoints/step-00000006")
    np.save(tmp_path / "tokens.npy", np.arange(64).reshape(2, 32))
    evaluate(copy, tmp_path / "tokens.npy")
    run = train(copy, BASE, options=RESUME)
    assert "step-00000006 is damaged" in run.output
    assert "resuming after step 4" in run.output
    assert_same(run, trained(BASE))


def test_a_checkpoint_of_a_later_format_is_refused_and_not_passed_over(copy):
    index = copy / "checkpoints/step-00000006/rank-00000.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format": 3}))
    assert "Upgrade moescope" in train(copy, BASE, options=RESUME, status=2).output


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_checkpoint_loads_into_other_meshes(trained, tmp_path, optimizer):
    settings = f"{BASE} optimizer.name={optimizer}"
    meshes = {"adamw": ("pp=2 ep=2 schedule=1f1b", "dp=2", ""), "muon": ("", "ep=2", "cp=2")}[optimizer]
    for until, axes in zip((2, 4, 6), meshes, strict=True):
        run = train(tmp_path / "run", f"{settings} {mesh(axes)}", options=[*RESUME, "--until", until])
    unbroken = trained(settings)
    assert run.metric("loss") == pytest.approx(unbroken.metric("loss"), rel=1e-5)
    assert run.load() == unbroken.load()
    assert [segment["first_step"] for segment in run.info["segments"]] == [1, 3, 5]
    assert steps(run.path) == [4, 6]


def fill_the_disk_after_step_2():
    @wrap(os, "fsync")
    def _(fsync, descriptor):
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        if "checkpoints" in path and "step-00000002" not in path and "rank-00001" in path:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)


def test_a_full_disk_on_one_rank_stops_the_job_and_leaves_the_last_good_checkpoint(trained, tmp_path):
    settings = f"{BASE} {mesh('ep=2')} train.steps=8"
    run = train(tmp_path / "run", f"{settings} train.keep_checkpoints=1", plant=fill_the_disk_after_step_2, status=1)
    assert "error: rank 1 could not save" in run.output and "No space left on device" in run.output
    assert "Traceback" not in run.output
    assert (run.info["status"], steps(run.path)) == ("failed", [2])
    assert len(run.metric("loss")) in (5, 6)  # As soon as the write has failed, and at the latest at the next one.
    assert "could not save" in moescope("watch", run.path, "--once", "--format=json", status=1).stdout
    assert_same(train(run.path, settings, options=RESUME), trained(settings))


def test_a_job_without_checkpoint_every_saves_by_the_clock_at_the_same_step_on_every_rank(trained, tmp_path):
    settings = f"{BASE} {mesh('ep=2')} train.checkpoint_every=0 train.keep_checkpoints=0"
    run = train(tmp_path / "run", settings, plant=half_an_hour_passes_on_rank_1_in_step_3)
    assert steps(run.path) == [3, 6]
    assert worst(run.tensors(3), trained(f"{settings} train.checkpoint_every=3").tensors(3))[0] == 0


def half_an_hour_passes_on_rank_1_in_step_3():
    from moescope.trainer import checkpoint, executor

    now = [0.0]
    checkpoint.time = SimpleNamespace(monotonic=lambda: now[0])

    @wrap(executor.Executor, "run")
    def _(run, self, step):
        now[0] += 1800 if (self.groups.rank, step) == (1, 3) else 1
        return run(self, step)


def poison_the_weights_in_step(poisoned):
    from moescope.trainer.optimizer import Optimizer

    @wrap(Optimizer, "step")
    def _(update, optimizer, norm, lr, step):
        update(optimizer, norm, lr, step)
        if step == poisoned:
            optimizer.parameters["norm.weight"].values.fill_(float("nan"))


@pytest.mark.parametrize("poisoned", [3, 4])  # Step 4 has a checkpoint, which comes before the loss can tell.
def test_a_loss_that_is_not_finite_stops_the_job_and_leaves_the_last_good_checkpoint(tmp_path, poisoned):
    plant = partial(poison_the_weights_in_step, poisoned)
    run = train(tmp_path / "run", f"{BASE} train.keep_checkpoints=1", plant=plant, status=1)
    assert f"error: loss is nan at step {poisoned + 1}" in run.output
    assert "Traceback" not in run.output
    assert (run.info["status"], steps(run.path)) == ("failed", [2])
    assert all(tensor.isfinite().all() for tensor in run.tensors().values())


def hold_writes_until_step_4():
    from moescope.trainer import checkpoint, executor

    reached = threading.Event()
    wrap(executor.Executor, "run")(lambda run, self, step: (step == 4 and reached.set()) or run(self, step))

    @wrap(checkpoint, "_write_safetensors")
    def _(write, *args):
        assert reached.wait(60), "training waited for the checkpoint"
        return write(*args)


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(trained, tmp_path):
    settings = f"{BASE} train.keep_checkpoints=0"
    run = train(tmp_path / "run", settings, plant=hold_writes_until_step_4)
    plain = train(tmp_path / "plain", settings, options=["--until", 2])
    assert worst(run.tensors(2), plain.tensors(2))[0] == 0


def test_a_run_is_never_overwritten_and_a_resume_keeps_its_model_and_data(trained, copy):
    assert "never overwritten" in train(copy, BASE, status=2).output
    for change in ("train.seed=1", "model.hidden_size=32", "train.global_batch=8"):
        assert change.partition("=")[0] in train(copy, f"{BASE} {change}", options=RESUME, status=2).output
    assert_same(train(copy, BASE, options=RESUME), trained(BASE))  # With no step left to do.


def test_two_jobs_cannot_share_a_run(tmp_path):
    first = start(tmp_path / "run", f"{BASE} train.steps=100000")
    first.wait_until(lambda: schema.is_run(first.path) and "loss" in first.output)
    (tmp_path / "link").symlink_to(first.path)
    try:
        assert "another job" in train(tmp_path / "link", BASE, options=RESUME, status=2).output
    finally:
        first.process.kill()
