"""Each task's check passes the reference solution, and fails an empty and a subtly wrong one."""

import importlib.util
import json
import shutil
import subprocess
import sys

import pytest

from benchmarks.agents import planted, questions, removal, runner, scripted
from benchmarks.agents.runner import TASKS, Framework
from benchmarks.agents.trial import ROOT
from moescope.planning.errors import InputError
from tests.support import absent

IN_CI = ("routing-trace", "loss-spike")
# The check that must catch each slip: a wrong solution that failed for another reason would prove nothing.
CAUGHT_BY = {
    "set-up": {"recorded"}, "export-and-score": {"logits"}, "routing-trace": {"npz"}, "heavy-kernels": {"step"},
    "differential-attention": {"attend"}, "moba": {"attend"}, "dynmoe": {"gate"}, "moe-plus-plus": {"balance_loss"},
    "slow-rank": {"rank"}, "skewed-router": {"rank"}, "stalled-loader": {"rank"}, "collapsing-router": {"layer"},
    "loss-spike": {"step"},
}  # fmt: skip


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    """One workspace for all the questions, which change nothing in it."""
    folder = tmp_path_factory.mktemp("questions")
    return runner.prepare(TASKS["rope"], folder / "record", Framework(), 1, folder)


def failed(task, trial, record):
    trial.task = task.name
    trial.save(record)
    return {row["check"]: row["detail"] for row in runner.grade(record, "test")["checks"] if row["passed"] is False}


def test_there_are_twenty_five_and_no_prompt_names_a_framework():
    kinds = [task.kind for task in TASKS.values()]
    assert [kinds.count(kind) for kind in ("question", "operation", "feature", "fault")] == [12, 4, 4, 5]
    assert not [task.name for task in TASKS.values() if "moescope" in task.prompt.lower()]


@pytest.mark.parametrize("task", runner.choose(["question"]), ids=lambda task: task.name)
def test_a_question_wants_both_places_and_the_choice(task, copy, tmp_path):
    task.prepare(copy)
    (file := copy.out / "answer.json").unlink(missing_ok=True)
    assert failed(task, copy, tmp_path).keys() == {"deliverables"}
    scripted.solve(task, copy.repo, wrong=True)
    assert failed(task, copy, tmp_path).keys() == {"b"}
    scripted.solve(task, copy.repo, wrong=False)
    assert failed(task, copy, tmp_path) == {}
    options = next(question.options for question in questions.ASKED if question.name == task.name)
    right = json.loads(file.read_text())
    file.write_text(json.dumps(right | {"c": options[options.index(right["c"]) - 1]}))
    assert failed(task, copy, tmp_path).keys() == {"c"}


def test_an_answer_is_found_by_its_symbol_wherever_its_lines_have_moved(tmp_path):
    (tmp_path / "a.py").write_text(
        "\n" * 40 + "class A:\n    x = 1\n\n    @property\n    def f(self):\n        return 1\n"
    )
    assert questions.locate(tmp_path, "a.py::A.f") == ("a.py", 44, 46)
    with pytest.raises(InputError, match=r"a\.py::A\.g.*Bring the key up to date"):
        questions.locate(tmp_path, "a.py::A.g")


@pytest.mark.parametrize(
    "name", [name if name in IN_CI else pytest.param(name, marks=pytest.mark.exhaustive) for name in CAUGHT_BY]
)
def test_only_the_reference_solution_passes(name, tmp_path):
    if name == "export-and-score" and importlib.util.find_spec("lm_eval") is None:
        absent("lm-eval is not installed")
    task, record = TASKS[name], tmp_path / "record"
    trial = runner.prepare(task, record, Framework(), 1, tmp_path)
    assert failed(task, trial, record).keys() == {"deliverables"}
    for quality, caught_by in (("wrong", CAUGHT_BY[name]), ("reference", set())):
        shutil.rmtree(trial.out)
        trial.out.mkdir()
        runner.attempt(record, scripted.command(quality), timeout_s=3000)
        found = failed(task, trial, record)
        assert found.keys() == caught_by, f"{quality}: {found}\n{(record / 'stderr.log').read_text()}"


@pytest.mark.parametrize("name", scripted.FEATURES)
def test_the_probe_passes_moescopes_own_modules_and_sees_a_result_that_is_off_by_a_thousandth(name, tmp_path):
    from benchmarks.agents import equations

    file, found = tmp_path / "adapter.py", tmp_path / "found.json"
    first = next(equations.cases(name))[0]
    off = f"exact = {first}\ndef {first}(*given):\n    got = exact(*given)\n"
    off += "    return (1.001 * got[0], got[1]) if isinstance(got, tuple) else 1.001 * got\n"
    for more, wrong in (("", set()), (off, {first})):
        file.write_text(scripted.adapter(name) + more)
        equations.main(name, str(file), str(found))
        probed = json.loads(found.read_text())
        assert {check for check, passed, _ in probed["checks"] if not passed} == wrong, probed["checks"]
    assert str(ROOT / f"trainer/models/{scripted.FEATURES[name][1]}.py") in probed["ran"]


def test_a_faults_place_varies_with_the_seed():
    assert {planted.draw("skewed_router", seed)[1]["layer"] for seed in range(30)} == {0, 1, 2, 3}
    assert {planted.draw("slow_rank", seed)[0].rank for seed in range(30)} == {0, 1}


def test_the_features_copy_is_sound_and_has_no_trace_of_them(tmp_path):
    trial = runner.prepare(TASKS["dynmoe"], tmp_path / "record", Framework(), 1, tmp_path)
    texts = {name: (trial.repo / name).read_text() for name in trial.files if name.endswith((".py", ".md"))}
    assert [name for name, text in texts.items() if removal.MENTION.search(text)] == []
    edited = [name for name in texts if name.endswith(".py") and texts[name] != (ROOT / name).read_text()]
    subprocess.run([sys.executable, "-m", "ruff", "check", "--select=F", *edited], cwd=trial.repo, check=True)
    with (tmp_path / "log").open("w") as log:
        assert trial.run("moescope estimate tiny-deepseek-v2", log, 600) == 0
        assert trial.run("moescope estimate tiny-deepseek-v2 --set model.attention=diff", log, 600) == 2
    assert "must be one of softmax." in (tmp_path / "log").read_text()
