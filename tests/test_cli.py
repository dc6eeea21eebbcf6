"""What all commands share: formats, streams and exit statuses."""

import csv
import io
import json
import os
import pty
import re
import subprocess
import sys
import tomllib

import pyarrow as pa
import pytest
import typer

from moescope.analysis.report import Report
from moescope.cli.main import app, can_trim_startup
from moescope.cli.options import Format
from moescope.cli.output import emit
from moescope.cli.table import render
from tests.analysis.traces import Process, write
from tests.support import ROOT, ask, moescope

NAME = 'void k<1, "a">(\x1b[31m' + "x" * 300 + ")"


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return write(tmp_path_factory.mktemp("cli"), "kineto", Process().kernel(NAME, 0, 1000.001).kernel("b", 2000, 2001))


def test_csv_and_json_hold_the_same_whole_rows_and_notes_go_to_stderr(trace, tmp_path):
    done = moescope("kernels", trace, "--top", 1, "--format", "csv", "--verbose")
    assert list(csv.reader(io.StringIO(done.stdout))) == [
        ["kernel_name", "total_time_ms", "instances", "mean_time_ms"],
        [NAME, "1.000001", "1", "1.000001"],
    ]
    assert "NVIDIA H100" in done.stderr
    assert moescope("kernels", trace, "--top", 1, "--format", "json", "--out", tmp_path / "a/b.json").stdout == ""
    answer = json.loads((tmp_path / "a/b.json").read_text())
    assert done.stderr.startswith(answer.pop("headline").replace("\x1b", " "))
    assert answer == {
        "rows": [{"kernel_name": NAME, "total_time_ms": 1.000001, "instances": 1, "mean_time_ms": 1.000001}],
        "notes": [line.removeprefix("note: ") for line in done.stderr.splitlines() if line.startswith("note: ")],
    }


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["kernels", "nowhere"], 2, "nowhere: no such file"),
        (["kernels", "{trace}", "--step", "9-3"], 2, "7, 3-9 or 1,4"),
        (["experts", "{trace}"], 3, "cannot answer"),
        (["timeline", "{trace}", "--from-ms", "nan"], 2, "--from-ms nan is out of range"),
        (["roofline", "{trace}", "--peak-tflops", "inf"], 2, "--peak-tflops inf is out of range"),
        (["kernels", "{trace}", "--top", "9" * 40], 2, "--top 999"),
        (["sql", "{trace}", "SELECT 1 AS a, 2 AS a"], 2, "two columns named a"),
        (["kernels", "no\x1b[2Jwhere"], 2, "no [2Jwhere: no such file"),
    ],
)
def test_a_refusal_has_its_status_and_no_traceback(trace, arguments, status, said):
    done = moescope(*(argument.format(trace=trace) for argument in arguments), status=status)
    assert said in done.stderr and "Traceback" not in done.stderr and not done.stdout


def test_csv_starts_no_formula_and_quotes_a_carriage_return_while_json_stays_exact(tmp_path):
    texts = ["=SUM(A1)", "+1", "-x", "@a", "two\rlines", "plain"]
    report = Report(pa.table({"name": texts, "ms": [-1.5, float("-inf"), 0, 0, 0, 0]}))
    emit(report, Format.csv, tmp_path / "a.csv")
    with open(tmp_path / "a.csv", newline="") as file:
        _, *rows = csv.reader(file)
    assert [name for name, _ in rows] == ["'=SUM(A1)", "'+1", "'-x", "'@a", "two\rlines", "plain"]
    assert [ms for _, ms in rows[:2]] == ["-1.5", "-inf"]
    emit(report, Format.json, tmp_path / "a.json")
    assert [row["name"] for row in json.loads((tmp_path / "a.json").read_text())["rows"]] == texts


def test_two_notes_are_printed_and_the_rest_are_behind_verbose_and_in_json(capsys):
    report = Report(pa.table({"ms": [1]}), ("A.", "B.", "C."), headline="It takes 1 ms.")
    emit(report)
    assert capsys.readouterr().err == "It takes 1 ms.\nnote: A.\nnote: B.\n--verbose shows 1 more note.\n"
    emit(report, verbose=True)
    assert capsys.readouterr().err == "It takes 1 ms.\nnote: A.\nnote: B.\nnote: C.\n"
    emit(report, Format.json)
    assert json.loads(capsys.readouterr().out)["notes"] == ["A.", "B.", "C."]


def test_progress_is_one_bar_that_a_terminal_erases_and_a_quick_command_logs_none(tmp_path):
    trace = write(tmp_path, "kineto", Process().kernel("first", 0, 1))
    assert "Reading" not in moescope("kernels", trace).stderr
    controller, terminal = pty.openpty()
    command = [sys.executable, "-m", "moescope.cli", "kernels", trace]
    environment = os.environ | {"TERM": "xterm", "MOESCOPE_CACHE": str(tmp_path / "cache")}
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=terminal, env=environment, check=True)
    drawn = os.read(controller, 1 << 16).decode()
    bar, erase_line, answer = drawn.rpartition("\x1b[2K")
    assert "Reading trace0.json" in bar and bar.count("\n") == 1 and erase_line
    assert "NVIDIA H100" in answer and "Reading" not in answer


def test_help_leads_with_eight_commands():
    first_panel = moescope("--help").stdout.split("Start here")[1].split("╰")[0]
    assert re.findall(r"^│ (\w+)", first_panel, re.MULTILINE) == [
        "demo", "train", "profile", "diagnose", "whatif", "diff", "watch", "dashboard",
    ]  # fmt: skip


def test_the_version_is_printed_and_a_shell_can_complete_commands():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert moescope("--version").stdout == f"moescope {version}\n"
    typed = {"_MOESCOPE_COMPLETE": "complete_bash", "COMP_WORDS": "moescope diagn", "COMP_CWORD": "1"}
    assert moescope(env=os.environ | typed).stdout.split() == ["diagnose"]


def test_a_question_removes_the_spill_of_one_that_was_killed_long_ago(trace, tmp_path):
    for name in ("old", "in-use"):
        (tmp_path / f"moescope-spill-{name}").mkdir()
        (tmp_path / f"moescope-spill-{name}/rows.tmp").touch()
        os.utime(tmp_path / f"moescope-spill-{name}", (0, 0))
    os.utime(tmp_path / "moescope-spill-old/rows.tmp", (0, 0))
    moescope("sql", trace, "SELECT 1", env=os.environ | {"TMPDIR": str(tmp_path)})
    assert [folder.name for folder in tmp_path.glob("moescope-spill-*")] == ["moescope-spill-in-use"]


def test_a_table_cuts_only_names_and_passes_no_control_character():
    shown = render(["kernel_name", "time_ms"], [(NAME, 1234.5)], terminal=False)
    assert "…" in shown and "1,234.500" in shown and "\x1b" not in shown
    assert "\x1b" not in render([NAME], [(1,)], terminal=False)
    advice = "Try --set " + "train.micro_batch=4 " * 12 + "next."
    assert advice in render(["cause", "action"], [("slow", advice)], terminal=False)
    columns = [f"some_long_column_{index}_ms" for index in range(12)]
    turned = render(columns, [tuple(range(12)), tuple(range(100, 112))], terminal=False)
    assert turned.splitlines()[-1].split() == [columns[-1], "11", "111"]


def test_options_of_one_name_agree_across_commands():
    commands = typer.main.get_command(app).commands
    assert {"kernels", "report"} <= commands.keys()
    for name, command in commands.items():
        options = {flag: option for option in command.params for flag in option.opts}
        assert command.help, name
        assert all(option.help for flag, option in options.items() if flag.startswith("--")), name
        assert "--format" not in options or "--out" in options, name
        if "source" in options and name not in ("report", "dashboard"):
            assert {"--format", "--out"} <= set(options), name


def test_every_command_that_loads_neither_torch_nor_streamlit_starts_trimmed():
    commands = typer.main.get_command(app).commands
    lines = [[name] for name in commands] + [["check", name] for name in commands["check"].commands]
    assert {" ".join(line) for line in lines if not can_trim_startup(line)} == {
        "train", "profile", "demo", "optimize", "evaluate", "export", "dashboard",
        "check setup", "check data", "check export", "check model", "check operator",
    }  # fmt: skip
    assert not can_trim_startup(["check", "run", "RUN", "--checkpoint"])


def test_the_doctor_says_how_to_get_what_is_missing(monkeypatch):
    monkeypatch.setenv("PATH", "")
    rows = {row["ability"]: row for row in ask("doctor")["rows"]}
    assert rows["train"]["available"] and "torch" in rows["train"]["found"]
    assert not rows["read .nsys-rep files"]["available"] and "PATH" in rows["read .nsys-rep files"]["to_get_it"]
