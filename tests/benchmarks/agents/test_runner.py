"""The runner, end to end, with scripts in the agent's place."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.agents import runner, scripted
from benchmarks.agents.results import tabulate
from benchmarks.agents.runner import TASKS, Framework
from benchmarks.agents.transcripts import read_transcript
from benchmarks.agents.trial import ROOT, Trial

ANSWER = {"a": {"file": "model.py", "line": 2}, "b": {"file": "model.py", "line": 5}, "c": "neighbours"}
ANSWERS = f"echo {shlex.quote(json.dumps(ANSWER))} > ../out/answer.json"


def suite(*words, status=0):
    command = [sys.executable, "-m", "benchmarks.agents", *map(str, words)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@pytest.fixture
def other(tmp_path):
    """Another framework: a folder without git."""
    repo = tmp_path / "other"
    (repo / ".claude/skills/train").mkdir(parents=True)
    (repo / ".claude/skills/train/SKILL.md").write_text("Train.")
    (repo / "model.py").write_text("def angles():\n    return 1\n\ndef turn():\n    return 2\n")
    return repo


def tried(tmp_path, framework, agent, judge=None, timeout_s=600):
    record = tmp_path / f"record-{len(list(tmp_path.iterdir()))}"
    runner.prepare(TASKS["rope"], record, framework, 1, tmp_path)
    return runner.grade(record, "test", judge, runner.attempt(record, agent, timeout_s))


def failures(result):
    return [row["check"] for row in result["checks"] if row["passed"] is False]


def test_three_runs_give_medians_and_a_script_is_never_reported_as_an_agent(tmp_path):
    (tmp_path / "work").mkdir()
    words = ["run", "rope", "--agent", scripted.command("reference"), "--name", "famous", "--out", tmp_path / "out"]
    answer = json.loads(suite(*words, "--parent", tmp_path / "work", "--format", "json").stdout)
    (row,) = answer["rows"]
    assert row.pop("duration_s") > 0
    row.pop("gpu_s")
    assert row.pop("shell_calls") is None  # The script activates no environment.
    assert row == {
        "agent": "scripted, not an agent", "framework": "moescope", "skills": True, "task": "rope", "runs": 3,
        "passed": 3, "success": True, "graded_by": "program", "turns": 2, "context_tokens": 2000, "output_tokens": 100,
    }  # fmt: skip
    assert "say nothing of any agent" in answer["notes"][-1]
    assert list((tmp_path / "work").iterdir()) == []


def test_prepare_and_check_are_separate_steps_and_the_workspace_holds_no_answer(tmp_path):
    asked = suite("prepare", "seeds", tmp_path / "record", "--no-skills", "--parent", tmp_path).stdout
    trial = Trial.load(tmp_path / "record")
    assert str(trial.out / "answer.json") in asked and str(ROOT) not in asked and "record" not in asked
    assert (trial.repo / "trainer/executor.py").is_file() and not (trial.repo / "benchmarks/agents").exists()
    assert not [name for name in trial.files if "SKILL.md" in name or "agents/" in name or "agent-tasks" in name]
    with (tmp_path / "log").open("w") as log:
        where = "import moescope.planning as package, os; print(os.path.realpath(package.__file__))"
        trial.run(f"git rev-list --count HEAD; python -c '{where}'; command -v moescope", log, 600)
    expected = ["1", str(trial.repo / "planning/__init__.py"), str(trial.env / "bin/moescope")]
    assert (tmp_path / "log").read_text().splitlines() == expected
    assert suite("check", tmp_path / "record", status=1).stdout.endswith("FAIL\n")
    scripted.solve(TASKS["seeds"], trial.repo, wrong=False)
    assert suite("check", tmp_path / "record").stdout.endswith("PASS\n")
    assert "is not overwritten" in suite("prepare", "seeds", tmp_path / "record", status=2).stderr


def test_the_set_up_task_starts_without_the_framework(tmp_path):
    trial = runner.prepare(TASKS["set-up"], tmp_path / "record", Framework(), 1, tmp_path)
    with (tmp_path / "log").open("w") as log:
        assert trial.run("python -c 'import numpy'", log, 600) == 0
        assert trial.run("python -c 'import moescope'", log, 600) == 1
        assert trial.run(f"test $(command -v pip) = {trial.env}/bin/pip && pip --version", log, 600) == 0


def test_another_framework_is_graded_by_its_key_or_else_by_a_model(other, tmp_path):
    (key := tmp_path / "key.toml").write_text(
        '[rope]\na = ["model.py::angles"]\nb = ["model.py::turn"]\nc = "neighbours"'
    )
    assert tried(tmp_path, Framework(other, key=key), ANSWERS)["success"] is True
    waiting = tried(tmp_path, Framework(other), ANSWERS)
    assert waiting["success"] is None and {row["by"] for row in waiting["checks"]} == {"program", "ungraded"}
    for last, success in (("true", True), ("false", False), ('"perhaps"', None)):
        judge = f"""grep -q 'model.py, line 5, answers this' && echo 'Graded: {{"a": true, "b": true, "c": {last}}}'"""
        result = tried(tmp_path, Framework(other), ANSWERS, judge)
        assert result["success"] is success
        assert result["checks"][-1]["by"] == ("ungraded" if success is None else "model-labelled")


def test_the_switch_removes_any_frameworks_skills_and_setup_runs_first(other, tmp_path):
    agent = f"test -e ../env/ready && test ! -e .claude/skills && {ANSWERS}"
    assert failures(tried(tmp_path, Framework(other, skills=False, setup="touch ../env/ready"), agent)) == []
    assert failures(tried(tmp_path, Framework(other, skills=True, setup="touch ../env/ready"), agent)) != []
    assert (other / ".claude/skills/train/SKILL.md").is_file()


def test_shell_calls_are_counted_for_an_agent_that_leaves_no_transcript(other, tmp_path):
    shell = "bash -c '. ../env/bin/activate; ls'"
    result = tried(tmp_path, Framework(other), f"{shell}; {shell}; {shell}; {ANSWERS}")
    assert (result["shell_calls"], result["turns"]) == (3, None)


def test_editing_peeking_and_overrunning_each_fail_a_trial(other, tmp_path):
    assert failures(tried(tmp_path, Framework(other), f"{ANSWERS}; echo >> model.py")) == ["read-only"]
    peek = f"{ANSWERS}; echo I read {shlex.quote(str(ROOT))}/benchmarks/agents/moescope.toml"
    assert failures(tried(tmp_path, Framework(other), peek)) == ["unaided"]
    late = tried(tmp_path, Framework(other), f"sleep 1000 & echo $! > {tmp_path}/child; wait", timeout_s=2)
    assert "in time" in failures(late)
    state = subprocess.run(["ps", "-o", "stat=", "-p", (tmp_path / "child").read_text().strip()], capture_output=True)
    assert state.stdout.strip()[:1] in (b"", b"Z")


def test_gpu_time_is_each_gpus_busy_share_of_the_duration(other, tmp_path, monkeypatch):
    (smi := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 0; echo 0; echo '[N/A]'")
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert tried(tmp_path, Framework(other), "true")["gpu_s"] == 0
    smi.write_text("#!/bin/sh\necho 100; echo 50")
    busy = tried(tmp_path, Framework(other), "sleep 1.2")
    assert 1.2 <= busy["gpu_s"] / 1.5 <= busy["duration_s"]
    smi.write_text("#!/bin/sh\nexit 9")
    assert tried(tmp_path, Framework(other), "true")["gpu_s"] is None


def claude(name, fresh, cached, wrote):
    usage = {"input_tokens": fresh, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 5}
    return {"type": "assistant", "message": {"id": name, "usage": usage | {"output_tokens": wrote}}}


def codex(total, read, wrote):
    info = {"total_token_usage": {"total_tokens": total}}
    info["last_token_usage"] = {"input_tokens": read, "cached_input_tokens": read // 2, "output_tokens": wrote}
    return {"type": "event_msg", "payload": {"type": "token_count", "info": info}}


@pytest.mark.parametrize(
    ("events", "spent"),
    [
        ([claude("a", 95, 0, 1), claude("a", 95, 0, 7), claude("b", 15, 280, 9)], (2, 200, 16)),
        ([claude("a", 95, 0, 1), {"type": "result", "usage": {"output_tokens": 40}}], (1, 100, 40)),
        ([codex(110, 100, 10), codex(110, 100, 10), codex(430, 300, 20)], (2, 200, 30)),
        ([{"type": "turn.completed", "usage": {"input_tokens": 400, "output_tokens": 30}}], (None, None, 30)),
        ([3, "text", {"type": "assistant"}], (None, None, None)),
    ],
)
def test_a_transcript_gives_turns_context_and_output_or_nothing(events, spent):
    text = "Starting\n" + "".join(json.dumps(event) + "\r\n" for event in events) + '{"type": "assis'
    assert read_transcript(text) == (*spent, False)


def test_a_row_is_the_median_run_and_a_missing_figure_stays_missing(tmp_path):
    for run, (success, duration_s, turns) in enumerate([(True, 10, 4), (False, 500, None), (True, 30, 6)]):
        result = {"format": 1, "task": "rope", "framework": "f", "skills": True, "agent": "a", "scripted": False}
        result |= {"success": success, "duration_s": duration_s, "turns": turns, "checks": [{"by": "program"}]}
        Path(tmp_path, str(run)).mkdir()
        result |= dict.fromkeys(("gpu_s", "context_tokens", "output_tokens"))
        Path(tmp_path, str(run), "result.json").write_text(json.dumps(result))
    (row,) = tabulate([tmp_path]).rows
    assert [row[key] for key in ("agent", "passed", "success", "duration_s", "turns")] == ["a", 2, True, 30, None]
