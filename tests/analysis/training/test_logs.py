"""Printed logs as sources: their figures, their jobs, and how they end."""

import gzip
import json
import os
import re
import time
from datetime import datetime

import pytest
from pytest import approx

from moescope.analysis.diagnosis.diagnose import diagnose
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.diff import diff
from moescope.analysis.timeline.steps import summary
from moescope.analysis.training.goodput import goodput
from moescope.analysis.training.validate import validate
from moescope.analysis.watch.watcher import Watcher
from moescope.planning.errors import CannotAnswer, InputError
from tests.analysis.training.logs import OUT_OF_MEMORY, TIMEOUT, Megatron, Titan


def rows(log, sql="FROM metrics ORDER BY step"):
    return Source(log).query("metrics", sql).to_pylist()


def seconds_by_part(log):
    return {row["part"]: row["hours"] * 3600 for row in goodput(Source(log)).rows}


def findings(log):
    return diagnose(Source(log)).rows


def test_a_real_megatron_log_gives_its_known_figures(shared):
    log = shared / "captures/megatron_stdout.log"
    steps = rows(log)
    assert [row["step"] for row in steps] == list(range(1, 21))
    assert (steps[0]["loss"], steps[-1]["loss"]) == approx((11.86, 5.12), abs=0.005)
    # The second line prints a running mean of 55 s.
    assert (steps[1]["step_time_s"], steps[5]["step_time_s"]) == approx((32.2, 39.3), abs=0.05)
    (row,) = summary(Source(log)).rows
    assert (row["ranks"], row["steps"], row["status"]) == (8, 20, "finished")
    report = diagnose(Source(log))
    assert not report.rows and "Step 6 took 39.3 s" in " ".join(report.notes)


@pytest.mark.parametrize(
    ("form", "prefix"),
    [
        ({"every": 10}, ""),
        ({"every": 10, "stamps": "seconds"}, " 15: "),
        ({"every": 10, "stamps": None, "unit": "s"}, "[default7]:"),
        ({"every": 1}, "2025-03-02T07:50:00.123456789Z \x1b[32m"),
    ],
)
def test_each_form_of_megatron_gives_the_planted_parts(tmp_path, form, prefix):
    printer = Megatron(**form).launch().train(100).save(30).train(40).evaluate(15).train(20)
    printer.wait(500).launch(loaded=100).train(100).save(30).mark("after training is done")
    log = printer.write(tmp_path / "out.txt", prefix)
    planted = {"training": 400, "startup": 200, "checkpoints": 60, "evaluation": 15, "redone": 120, "between_jobs": 500}
    assert seconds_by_part(log) == approx(planted)
    (row,) = summary(Source(log)).rows
    assert (row["steps"], row["ranks"], row["status"]) == (200, 16, "finished")
    assert (row["step_ms"], row["tokens_per_s"], row["goodput_pct"]) == approx((2000, 131072, 100 * 400 / 1295))
    assert sum(row["gpu_hours"] for row in goodput(Source(log)).rows) == approx(16 * 1295 / 3600)
    superseded = Source(log).query("superseded_metrics", "SELECT max(step), max(val_loss) FROM superseded_metrics")
    assert list(superseded.to_pylist()[0].values()) == [160, 3.25]
    assert findings(log) == []


def test_a_save_without_a_timer_takes_what_the_clock_has_left(tmp_path):
    log = Megatron().launch().train(20).save(45, timer=False).train(20).write(tmp_path / "log")
    assert seconds_by_part(log) == approx({"training": 80, "startup": 100, "checkpoints": 45})


@pytest.mark.parametrize("stamps", ["microseconds", None])
def test_a_log_cut_down_to_its_steps_still_shows_its_restart(tmp_path, stamps):
    printer = Megatron(stamps=stamps).launch().train(30).launch(loaded=20).train(30, seconds=2.01)
    printer.lines = [line for line in printer.lines if "elapsed time" in line for _ in range(2)]
    log = printer.write(tmp_path / "log")
    assert [row["step"] for row in rows(log)] == list(range(1, 51))
    assert seconds_by_part(log)["redone"] == approx(20)


def test_a_loss_that_megatron_leaves_out_is_not_finite(tmp_path):
    (row,) = findings(Megatron().launch().train(20).train(5, loss=None).write(tmp_path / "log"))
    assert (row["cause"], row["step"]) == ("loss_spike", 21) and "stops being finite" in row["evidence"]


def test_the_steps_shown_for_a_spike_are_ten_lines_on_either_side_however_seldom_they_are_printed(tmp_path):
    log = Megatron(every=100).launch().train(3000).train(100, loss=9).train(3000).write(tmp_path / "log")
    (row,) = findings(log)
    assert (row["cause"], row["step"]) == ("loss_spike", 3100) and row["command"].endswith("--step 2100-4200")


@pytest.mark.parametrize("form", ["2024", "2025"])
def test_torchtitans_ranks_give_one_row_with_the_last_stages_loss(tmp_path, form):
    printer = Titan(form, every=5).launch().train(50).wait(20)
    printer.info("Finished saving the checkpoint (or staging if async is enabled)in 20.00 seconds.").train(50)
    printer.wait(7).info("validate step: 100  loss:  3.1000  memory: 40.00GiB(50.00%)  tps: 9,999").train(50)
    log = printer.info("Training completed").write(tmp_path / "log")
    assert {(row["loss"], row["steps"]) for row in rows(log)} == {(3, 5)}
    assert seconds_by_part(log) == approx({"training": 300, "startup": 30, "checkpoints": 20, "evaluation": 7})
    (row,) = summary(Source(log)).rows
    assert (row["device"], row["ranks"], row["status"]) == ("NVIDIA H100 80GB HBM3", 4, "finished")
    assert (row["step_ms"], row["tokens_per_s"], row["mfu_pct"]) == approx((2000, 32768, 31.5))


def test_ranks_whose_output_comes_apart_or_in_files_of_their_own_are_no_restart(tmp_path):
    printer = Titan().launch().train(30).wait(60).launch(21).train(20)
    lines, whole = printer.lines, seconds_by_part(printer.write(tmp_path / "whole"))
    assert whole == approx({"training": 80, "startup": 60, "redone": 20, "between_jobs": 60})
    for rank in range(4):
        printer.lines = [line for line in lines if line.startswith(f"[rank{rank}]")]
        printer.write(tmp_path / f"ranks/{rank}.log")
    printer.lines = sorted(lines, key=lambda line: line[:8])
    assert seconds_by_part(tmp_path / "ranks") == seconds_by_part(printer.write(tmp_path / "joined")) == approx(whole)


def test_a_folder_is_the_jobs_of_one_run_or_is_refused(tmp_path):
    printer = Megatron().launch().train(30)
    printer.write(tmp_path / "slurm-9.out")
    printer.lines = []
    printer.wait(50).launch(loaded=20).train(20).write(tmp_path / "slurm-10.out")
    (tmp_path / "slurm-9.err").write_text("slurmstepd: error: *** JOB 9 ON n1 CANCELLED AT 2025-03-01T23:52:40 ***\n")
    assert seconds_by_part(tmp_path) == approx({"training": 80, "startup": 200, "redone": 20, "between_jobs": 50})
    printer.lines = []
    printer.launch().train(20, loss=4).write(tmp_path / "slurm-11.out")
    with pytest.raises(InputError, match="several runs"):
        summary(Source(tmp_path))


def test_compression_carriage_returns_stray_bytes_and_a_cut_last_line_change_nothing(tmp_path):
    plain = Megatron().launch().train(12).write(tmp_path / "plain")
    text = plain.read_bytes().replace(b"\n", b"\r\n 50%|\xff\xe2\x96\x88\0|\r").replace(b":  ", ":\xa0 ".encode())
    (tmp_path / "messy").write_bytes(gzip.compress(text + text.splitlines()[-2].replace(b"12/", b"13/")[:190]))
    assert rows(tmp_path / "messy") == rows(plain)


@pytest.mark.parametrize(("unused", "advice"), [("300.00 MiB", "smaller microbatch"), ("17.00 GiB", "expandable")])
def test_running_out_of_memory_is_a_crash_of_the_first_rank(tmp_path, cache_folder, unused, advice):
    printer = Megatron().launch().train(12).say(f"[rank3]:[rank11]: {OUT_OF_MEMORY.format(unused)}")
    log = printer.say(f"[rank4]: {OUT_OF_MEMORY.format(unused)}", *map(TIMEOUT.format, range(3))).write(
        tmp_path / "log"
    )
    (row,) = findings(log)
    assert (row["cause"], row["rank"], row["step"]) == ("crash", 11, 13) and advice in row["action"]
    assert "Tried to allocate 2.00 GiB" in row["evidence"] and summary(Source(log)).rows[0]["status"] == "failed"
    kept = b"".join(file.read_bytes() for file in cache_folder.rglob("*") if file.is_file())
    assert b"Tried to allocate" in kept and not re.search(rb"EXAMPLE_SECRET|/ckpt", kept)


def test_a_timeout_names_its_first_rank_and_the_one_that_never_timed_out(tmp_path):
    ranks = [5, *(rank for rank in range(16) if rank not in (5, 9))]
    log = Megatron().launch().train(12).say(*map(TIMEOUT.format, ranks)).write(tmp_path / "log")
    (row,) = findings(log)
    assert (row["cause"], row["rank"]) == ("crash", 5) and "No timeout comes from rank 9." in row["evidence"]
    assert seconds_by_part(log)["after_last_step"] == approx(600.06)


def test_stderr_alone_gives_the_first_error_and_not_its_echoes(tmp_path):
    errors = {0: "RuntimeError: Connection closed by peer", 2: "KeyError: 'labels'"}
    lines = [
        f"[rank{n}]: {line}" for n, error in errors.items() for line in ("Traceback (most recent call last):", error)
    ]
    (row,) = findings(Megatron().say(*lines).write(tmp_path / "job.err"))
    assert (row["cause"], row["rank"]) == ("crash", 2) and "KeyError: 'labels'" in row["evidence"]


def torchrun_summary(rank, code):
    return [
        f"E0301 23:59:00.1 12 api.py:869] failed (exitcode: {code}) local_rank: {rank % 8} (pid: 12) of binary: python",
        "Traceback (most recent call last):",
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ",
        "Failures:",
        "  rank      : 8 (local_rank: 0)",
        "Root Cause (first observed failure):",
        f"  rank      : {rank} (local_rank: {rank % 8})",
    ]


@pytest.mark.parametrize(
    ("lines", "code", "words"),
    [
        ([], -11, "Rank 13 failed first.*exitcode: -11.*left no error"),
        ([], -9, "Rank 13 was killed"),
        (
            ["RuntimeError: CUDA out of memory. Tried to allocate 1.00 GiB (GPU 5; 79.35 GiB total capacity; 60.10 GiB "
             "already allocated; 200.00 MiB free; 77.00 GiB reserved in total by PyTorch)"],
            1, "Rank 13 ran out of memory.*fragmented",
        ),
        (
            ["[rank13]: DistBackendError: unhandled cuda error", "[rank13]: Cuda failure 2 'out of memory'"],
            1, "Rank 13 ran out of memory",
        ),
        (
            ["[rank8]:[E301 23:58:00.1 x.cpp:1] Received a dump signal due to a collective timeout from rank 13"],
            -6, "Rank 13 was the first to time out",
        ),
        (["[rank13]: RuntimeError: DeepEP error: CPU recv timeout"], 1, "Rank 13 was the first to time out"),
    ],
)  # fmt: skip
def test_other_endings_name_their_rank_if_only_torchrun_does(tmp_path, lines, code, words):
    (row,) = findings(Megatron().launch().train(12).say(*lines, *torchrun_summary(13, code)).write(tmp_path / "log"))
    assert row["rank"] == 13 and re.search(words, f"{row['evidence']} {row['action']}")


@pytest.mark.parametrize("fault", [OUT_OF_MEMORY.format("1.00 GiB"), "KeyError: 'labels'", None])
def test_with_a_file_for_each_rank_the_first_file_is_not_the_first_rank(tmp_path, fault):
    Megatron().launch().train(12).say(TIMEOUT.format(0)).write(tmp_path / "rank0.log")
    earlier = [TIMEOUT.format(2).replace("02:07:08", "02:07:05")]
    lines = [f"[rank2]: {line}" for line in ("Traceback (most recent call last):", fault)] if fault else earlier
    Megatron().say(*lines).write(tmp_path / "rank2.log")
    (row,) = findings(tmp_path)
    assert row["rank"] == 2 and ("time out" in row["evidence"]) == (fault is None)


def test_a_checkpoints_trainer_state_is_no_hang_and_times_each_evaluation_set(tmp_path):
    history = []
    for step in range(10, 210, 10):
        history.append({"step": step, "loss": 2.0, "train_runtime": 2.0 * step + 30 * (step > 100)})
        if step == 100:
            history += [{"step": 100, "eval_wiki_runtime": 10.0}, {"step": 100, "eval_code_runtime": 20.0}]
    state = tmp_path / "trainer_state.json"
    state.write_text(json.dumps({"log_history": history, "global_step": 200, "max_steps": 800}))
    os.utime(state, (time.time() - 7200,) * 2)
    assert not findings(state) and seconds_by_part(state) == approx({"training": 400, "evaluation": 30})


def test_an_error_that_the_run_got_over_is_no_crash(tmp_path):
    error = f"[rank1]: {OUT_OF_MEMORY.format('1.00 GiB')}"
    printer = Megatron().launch().train(5).say(error).train(10).say(error).launch(loaded=10).train(10)
    printer.mark("after training is done").say("Traceback (most recent call last):", "OSError: in atexit")
    report = diagnose(Source(printer.write(tmp_path / "log")))
    assert not report.rows and "Rank 1 ran out of memory, after step 15" in " ".join(report.notes)


def test_the_status_of_a_log_without_an_ending_follows_its_age(tmp_path):
    printer = Megatron()
    assert summary(Source(printer.launch().train(12).write(tmp_path / "old"))).rows[0]["status"] is None
    printer.now = datetime.now()
    log = printer.launch(loaded=12).train(12).write(tmp_path / "fresh")
    assert summary(Source(log)).rows[0]["status"] == "running" and not findings(log)
    os.utime(log, (time.time() - 3600,) * 2)
    assert summary(Source(log)).rows[0]["status"] == "stalled" and findings(log)[0]["cause"] == "hang"


def test_reserved_memory_that_grows_is_a_leak(tmp_path):
    (row,) = findings(Titan().launch().train(100, gib=lambda step: 40 + step / 10).write(tmp_path / "log"))
    assert row["cause"] == "memory_pressure" and "107.4 MB per step" in row["evidence"]
    assert int(re.search(r"about step (\d+)", row["evidence"])[1]) == approx(400, abs=1)


def test_two_logs_are_compared_for_speed_and_for_loss(tmp_path):
    forms = {"a": (10, 2, 3), "slow": (10, 2.5, 3), "worse": (10, 2, 3.1), "often": (1, 2, 3)}
    logs = {
        name: Source(Megatron(every).launch().train(every, 9).train(100, seconds, loss).write(tmp_path / name))
        for name, (every, seconds, loss) in forms.items()
    }
    assert diff(logs["a"], logs["slow"]).rows[0]["change_pct"] == approx(25)
    assert validate(logs["a"], logs["slow"]).passed and not validate(logs["a"], logs["worse"]).passed
    with pytest.raises(CannotAnswer, match="same interval"):
        validate(logs["a"], logs["often"])


def test_watch_follows_a_log_as_it_grows(tmp_path, monkeypatch):
    monkeypatch.setattr("moescope.analysis.watch.watcher.BUSY_SHARE", float("inf"))
    printer, watcher = Megatron().launch(), Watcher(tmp_path / "log")

    def events():
        printer.write(tmp_path / "log")
        return [(event["event"], event["cause"]) for event in watcher.poll().events]

    printer.train(40)
    assert events() == []
    printer.train(10, seconds=3)
    assert events() == [("alert", "slow_steps")]
    printer.say(TIMEOUT.format(2))
    assert events() == [("alert", "crash")]
    printer.launch(loaded=50).train(20)
    assert events() == [("recovered", "crash"), ("recovered", "slow_steps")]


def test_other_text_is_refused_by_name(tmp_path):
    (tmp_path / "notes.txt").write_text("epoch 1, loss 2.5\n")
    with pytest.raises(InputError, match=r"notes\.txt: .* trainer's log"):
        Source(tmp_path / "notes.txt")
